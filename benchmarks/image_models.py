"""`stageloom check` on tiny image-text models: each family and objective, and then parts and layouts. Then exports.

    python benchmarks/image_models.py [WORD ...]

With words, only the cases whose names have one of them. Each step has conversations with no image, one and two.
"""

import io
import os
import re
import shutil
import sys
from contextlib import redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from peft import PeftModel
from transformers import AutoModelForImageTextToText, AutoTokenizer

from packages.trainer.tests.conftest import measure_less
from packages.trainer.tests.forked import read_metrics
from packages.trainer.tests.image_samples import FAMILIES, loss_of, save_model, write_records
from stageloom.core import UsageError
from stageloom.core.testing import run_ranks
from stageloom.trainer import load_config
from stageloom.trainer._data.images.processor import Processor
from stageloom.trainer._export.writers import ExportOptions
from stageloom.trainer._log import show_log
from stageloom.trainer._train.check import check_rank
from stageloom.trainer._train.loop import train_rank
from stageloom.trainer._train.pipeline import build
from stageloom.trainer._train.trainer import prepare_job
from stageloom.trainer._workflows.export import export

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
    "experts": "qwen3_vl_moe parallel.data=2 parallel.expert=2 model.tower=full train.micro_batch=1",
    "mixture": f"qwen3_vl_moe {PIPELINE} model.balancing_weight=0.01",
    "tiles": f"llava_next {PIPELINE} model.tower=full",
    "halves": f"qwen2_5_vl {PIPELINE} model.tower=full",
    "quantized": f"llava {PIPELINE} {ADAPTED} model.quantize=nf4",
    "export, projector": f"llava {PIPELINE} model.language_model=frozen",
    "export, steps of text": f"llava {PIPELINE} model.language_model=frozen train.global_batch=1 train.steps=6",
    "export, adapters": f"gemma3 {PIPELINE} {ADAPTED}",
    "export, scratch": f"llava {PIPELINE} model.from_scratch=true",
    "export, fp32 tower": f"qwen2_5_vl {PIPELINE} model.tower=full precision.dtype=bf16 precision.keep_fp32=tower",
    "export, bf16": f"mistral3 {PIPELINE} precision.dtype=bf16 precision.overrides=tower:fp32",
    "export, auto": "qwen3_vl parallel.pipeline=2 pipeline.schedule=auto optimizer.lr_scales=projector:2",
}
TRAINING = "train.steps=3 optimizer.lr=3e-3 data.held_out_path=again.jsonl sample.tokens=2 recovery.memory_dir=memory"


def checked(job, out):
    is_right = check_rank(job)
    figure = re.search(r"float\d+:\n +(.*)", out.getvalue())
    return is_right, f"at worst {figure and ' '.join(figure[1].split())}"


def exported(job, _):
    """The run's last held-out loss, against transformers' own on each export."""
    train_rank(job)
    if os.environ["RANK"] != "0":
        return True, ""
    run, family = job.config.run.folder, job.config.model.name
    expected, found = read_metrics(run)[-1]["held_out_loss"], []
    for apart in [False, True] if job.config.model.lora_rank else [False]:
        export(run, out := run / f"export-{apart}", ExportOptions(adapters_apart=apart, dtype=torch.float32))
        model = AutoModelForImageTextToText.from_pretrained(family if apart else out)
        model = PeftModel.from_pretrained(model, out) if apart else model
        # Without torchvision, AutoProcessor cannot load Qwen's or Pixtral's.
        processor = Processor(out, family, AutoTokenizer.from_pretrained(out), {})._own
        found.append(loss_of(model, processor, Path("chats.jsonl")))
    tolerance = 1e-5 if job.config.precision.dtype == "fp32" else 1e-2
    return all(abs(each / expected - 1) < tolerance for each in found), f"{expected} in the run, and {found}"


def run(folder, cases):
    os.chdir(folder)
    show_log()
    measure_less()
    passed, whole = True, build.choose_cut

    def halved(job, model, choose):
        return choose(job, model.halved(dropout=False))

    for name, settings in cases.items():
        build.choose_cut = halved if name == "halves" else whole
        with redirect_stdout(io.StringIO()) as out:
            try:
                trains = name.startswith("export")
                own = f"{TRAINING} run.dir=run-{name.split()[-1]}" if trains else ""
                job = prepare_job(load_config(None, f"{COMMON} {own} model.name={settings}".split()))
                is_right, result = (exported if trains else checked)(job, out)
                result = f"{'ok' if is_right else 'WRONG'}, {result}"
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
        shutil.copy(Path(temporary, "chats.jsonl"), Path(temporary, "again.jsonl"))
        sys.exit(not run_ranks(run, 2, temporary, chosen, timeout=900)[0])
