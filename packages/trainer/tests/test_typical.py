import json

import torch

from stageloom.trainer._train.configs.load import load_config
from stageloom.trainer._train.pipeline.typical import typical_examples
from stageloom.trainer._train.trainer import prepare_job

HOST = torch.device("cpu")


def test_even_rows_need_no_second_profile(config_file):
    assert typical_examples(prepare_job(load_config(config_file, []))) is None


def test_one_long_record_does_not_set_the_predicted_time(config_file, tmp_path):
    records = [{"prompt": f"{number:03}", "completion": "a" * (150 if number == 7 else 5)} for number in range(200)]
    (tmp_path / "records.jsonl").write_text("\n".join(map(json.dumps, records)))
    settings = ["objective.kind=sft", "data.sequence_length=256", "evaluation.tokens=0"]
    job = prepare_job(load_config(config_file, [f"data.path={tmp_path / 'records.jsonl'}", *settings]))
    typical, largest = job.data.train.microbatch(typical_examples(job), HOST), job.data.train.largest(2, HOST)
    assert typical["input_ids"].shape == (2, largest["input_ids"].shape[1] - 145)
