"""`stageloom check` on tiny image-text models: each family and objective, and then parts and layouts.

    python benchmarks/image_models.py [WORD ...]

With words, only the cases whose names have one of them. Each step has conversations with no image, one and two.
"""

import io
import os
import re
import sys
from contextlib import redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory

from packages.trainer.tests.conftest import measure_less
from packages.trainer.tests.image_samples import FAMILIES, save_model, write_records
from stageloom.core import UsageError
from stageloom.core.testing import run_ranks
from stageloom.trainer import load_config
from stageloom.trainer._log import show_log
from stageloom.trainer._train.check import check_rank
from stageloom.trainer._train.trainer import prepare_job

COMMON = "data.path=chats.jsonl data.cache_dir=cache objective.kind=sft train.global_batch=6 pipeline.kernels=torch"
PIPELINE, PAIRS = "parallel.pipeline=2 pipeline.schedule=zb-v", "objective.kind=dpo data.path=pairs.jsonl"
ADAPTED = "model.lora_rank=2 model.tower=lora model.projector=full"
CASES = {
    **{f"{each} sft": f"{each} {PIPELINE} model.tower=full train.micro_batch=3" for each in FAMILIES},
    **{f"{each} dpo": f"{each} {PIPELINE} {PAIRS} {ADAPTED}" for each in FAMILIES},
    "projector alone": f"llava {PIPELINE} model.language_model=frozen",
    "from scratch": f"qwen2_5_vl {PIPELINE} model.from_scratch=true",
    "recomputed": "qwen3_vl parallel.pipeline=2 pipeline.schedule=1f1b pipeline.recompute=full model.tower=full",
    "simpo": f"idefics3 {PIPELINE} {PAIRS} objective.kind=simpo",
    "replicas": "gemma3 parallel.data=2 model.tower=full train.micro_batch=1",
    "sharded weights": "qwen3_vl parallel.data=2 parallel.shard=weights model.tower=full train.micro_batch=1",
    "tensor": "qwen3_vl parallel.tensor=2 model.tower=full",
    "tensor with adapters": f"mistral3 parallel.tensor=2 {ADAPTED}",
    "quantized": f"llava {PIPELINE} {ADAPTED} model.quantize=nf4",
}


def run(folder, cases):
    os.chdir(folder)
    show_log()
    measure_less()
    passed = True
    for name, settings in cases.items():
        with redirect_stdout(io.StringIO()) as out:
            try:
                is_right = check_rank(prepare_job(load_config(None, f"{COMMON} model.name={settings}".split())))
                figure = re.search(r"float\d+:\n +(.*)", out.getvalue())
                result = f"{'ok' if is_right else 'WRONG'}, at worst {figure and ' '.join(figure[1].split())}"
            except UsageError as error:
                is_right, result = False, f"REFUSED: {error}"
        passed &= is_right
        if os.environ["RANK"] == "0":
            print(f"{name:22} {result}", flush=True)
    return passed


if __name__ == "__main__":
    chosen = {name: each for name, each in CASES.items() if any(word in name for word in sys.argv[1:] or [""])}
    with TemporaryDirectory() as temporary:
        for family in {each.split()[0] for each in chosen.values()}:
            save_model(Path(temporary, family), family)
        for pairs in (False, True):
            write_records(Path(temporary), pairs=pairs)
        sys.exit(not run_ranks(run, 2, temporary, chosen, timeout=900)[0])
