"""Distillation: the peak memory of its head beside that of a loss on whole logits, or with --sweep every combination.

The sweep runs `stageloom check`, or a few steps in 16 bits, on tiny models.
"""

import argparse
import os
import sys
import tempfile
import time
import traceback
from functools import partial
from pathlib import Path

import torch
from torch import nn
from torch.nn.functional import kl_div

sys.path.append(str(Path(__file__).parents[1]))
from packages.trainer.tests import conftest, model_samples
from packages.trainer.tests.forked import start_server
from stageloom.core import get_backend
from stageloom.core.testing import run_ranks
from stageloom.trainer._model.heads import HeadBlock
from stageloom.trainer._model.sliced_logits import SlicedLogits
from stageloom.trainer._objectives.divergences import Divergence, distillation_losses, top_k
from stageloom.trainer._train.check import check_rank
from stageloom.trainer._train.loop import train_rank
from stageloom.trainer._train.pipeline import choosing

CHATS = (
    f"objective.records=answers data.path={Path(__file__).parents[1]}/examples/data/chat.jsonl data.sequence_length=60"
)
COMMON = "objective.kind=distill objective.teacher=gemma2 data.tokenizer=bytes objective.temperature=1.5 "
COMMON += "objective.sft_weight=0.2 objective.z_loss=0.01 parallel.pipeline=1 pipeline.schedule=1f1b train.steps=2"
TOP, LORA = "objective.teacher_top_k=7", "model.name=qwen3 model.lora_rank=2"
JS, REVERSE = "objective.divergence=js", "objective.divergence=reverse_kl"
PIPELINE, DATA, TENSOR, CONTEXT = (f"parallel.{axis}=2" for axis in ("pipeline", "data", "tensor", "context"))
WEIGHTS, EXPERT = "parallel.shard=weights", f"{DATA} parallel.expert=2"
OWN = """
from torch import nn
def blocks(): return [nn.Embedding(256, 8), nn.Sequential(nn.Linear(8, 8), nn.Tanh()), nn.Linear(8, 256, bias=False)]
"""
#: By their number of ranks. Those whose name ends in 16 are trained, and the others checked.
CASES = {
    2: {
        "zb-v": f"{PIPELINE} pipeline.schedule=zb-v pipeline.recompute=full {JS}",
        "auto": f"{PIPELINE} pipeline.schedule=auto train.micro_batch=null {CHATS}",
        "data": f"{DATA} parallel.shard=optimizer model.name=gemma2 objective.teacher=gpt2 {REVERSE}",
        "sharded": f"{DATA} {WEIGHTS} pipeline.schedule=zb-h1 model.name=llama {CHATS}",
        "sharded-cached": f"{DATA} {WEIGHTS} {TOP} {CHATS}",
        "tensor": f"{TENSOR} model.name=qwen3 objective.teacher=llama {REVERSE}",
        "sequence": f"{TENSOR} parallel.sequence=true model.name=qwen3 {JS} {CHATS}",
        "context-cached": f"{CONTEXT} {TOP} {CHATS} data.packing=true",
        "experts": f"{EXPERT} model.name=mixtral objective.teacher=mixtral {CHATS}",
        "teachers-experts": f"{EXPERT} objective.teacher=mixtral",
        "lora": f"{TENSOR} {LORA} model.lora_tokens=[32,101] objective.teacher=llama",
        "lora-head": f"{DATA} {LORA} model.lora_targets=[q_proj,lm_head] objective.teacher=llama",
        "qlora": f"{PIPELINE} {LORA} model.quantize=nf4 {TOP}",
        "biases": f"{TENSOR} model.name=phi objective.teacher=phi model.from_scratch=true",
        "scales": f"{PIPELINE} model.name=cohere objective.teacher=granite",
        "mup": f"{PIPELINE} mup.base_width=8 mup.base_heads=2",
        "tensor-cached": f"{TENSOR} {TOP} model.name=llama",
        "own": f"{PIPELINE} model.function=own.py:blocks",
        "all-cached": f"{PIPELINE} objective.teacher_top_k=1000",
        "bf16": f"{PIPELINE} precision.dtype=bf16 {JS} mup.base_width=8 mup.base_heads=2",
        "fp16": f"{TENSOR} precision.dtype=fp16 objective.teacher_dtype=bf16 {LORA}",
        "cached-bf16": f"{DATA} precision.dtype=bf16 {TOP} objective.teacher_dtype=fp32 optimizer.name=muon",
    },
    4: {
        "pipeline-tensor": f"{PIPELINE} {TENSOR} parallel.sequence=true pipeline.schedule=zb-v model.name=llama "
        "objective.teacher=qwen3 pipeline.recompute=full",
        "context-sharded": f"{CONTEXT} {DATA} {WEIGHTS} {JS} {CHATS}",
        "cached-replicas-bf16": f"{PIPELINE} {DATA} precision.dtype=bf16 {TOP} objective.teacher=phi",
    },
}


def peaks(rows, vocabulary, width):
    backend = get_backend()
    heads = [HeadBlock(nn.Identity(), nn.Linear(size, vocabulary, False)) for size in (width, 2 * width)]
    student, teacher = (each.to(backend.device) for each in heads)
    teacher.requires_grad_(False)
    own, theirs = (torch.randn(rows, size, device=backend.device) for size in (width, 2 * width))
    labels, own = torch.randint(vocabulary, (rows,), device=backend.device), own.requires_grad_()

    def whole():
        q, p = student.logits(own).log_softmax(1), teacher.logits(theirs).log_softmax(1)
        kl_div(q, p, reduction="sum", log_target=True).backward()

    def sliced(kind, k=0):
        given = SlicedLogits.of(teacher, theirs)
        given, divergence = top_k(given, k, 1, vocabulary) if k else given, Divergence(kind, 1, 0.5, vocabulary)
        distillation_losses(SlicedLogits.of(student, own), given, labels, divergence)[0].sum().backward()

    print(
        f"{rows:,} tokens of {vocabulary:,}, in fp32. One model's logits take {rows * vocabulary * 4 / 2**20:,.0f} MiB."
    )
    runs = {"whole logits": whole, **{kind: partial(sliced, kind) for kind in ("forward_kl", "reverse_kl", "js")}}
    for name, run in (runs | {"top 64, with its scoring": partial(sliced, "forward_kl", 64)}).items():
        student.zero_grad()
        with backend.track_memory() as meter:
            before, start = meter.live, time.perf_counter()
            run()
            backend.synchronize()
            peak = meter.peak - before - student.lm_head.weight.nbytes
        print(f"  {name:<26}{peak / 2**20:8.1f} MiB beside the head's gradient, {time.perf_counter() - start:.2f} s")


def run_case(job):
    name = job.config.run.folder.name
    result = train_rank(job).summary is not None if name.endswith("16") else check_rank(job)
    if os.environ["RANK"] == "0":
        print(f"{name}: {'ok' if result else 'FAILED'}", file=sys.stderr, flush=True)
    return result


def run_cases(config, cases):
    """It leaves word of how far the ranks have come, since an error ends them."""
    runs = {}
    for name, overrides in cases.items():
        if os.environ["RANK"] == "0":
            (config.parent / "last").write_text(name)
        measure = choosing.profile_model
        runs |= conftest.run_cases(run_case, config, {name: overrides})
        choosing.profile_model = measure  # Or a case would take another's profile.
    return runs


def sweep(folder, only):
    families = model_samples.FAMILIES
    families |= {"phi": {"intermediate_size": 24, "num_hidden_layers": 1}, "cohere": {"intermediate_size": 24}}
    families["granite"] = {"intermediate_size": 24, "logits_scaling": 3.0}
    for family in ("llama", "qwen3", "gpt2", "mixtral", "phi", "cohere", "granite"):
        model_samples.pretrained(family, folder / family, **({"hidden_size": 64} if family == "qwen3" else {}))
    model_samples.pretrained("gemma2", folder / "gemma2", hidden_size=24, vocab_size=640)
    (folder / "own.py").write_text(OWN)
    (config := folder / "tiny.yaml").write_text(conftest.TINY)
    start_server()
    failed = []
    for ranks, cases in CASES.items():
        left = {name: f"{COMMON} {each}".split() for name, each in cases.items() if not only or name in only}
        while left:
            try:
                runs = run_ranks(run_cases, ranks, config, left, timeout=600)[0]
            except Exception:
                last = (folder / "last").read_text()
                print(f"{last}: FAILED", traceback.format_exc()[-2500:], sep="\n", flush=True)
                failed.append(last)
                left = dict(list(left.items())[list(left).index(last) + 1 :])
                continue
            failed += [name for name, run in runs.items() if not run.value]
            print(*(run.out for run in runs.values() if not run.value))
            break
    print(f"Failed: {', '.join(failed) or 'none'}")
    return bool(failed)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sweep", nargs="*", metavar="CASE", help="all of them, unless some are named")
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--vocabulary", type=int, default=49152)
    parser.add_argument("--width", type=int, default=128, help="the student's, and half the teacher's")
    options = parser.parse_args()
    if options.sweep is None:
        sys.exit(peaks(options.tokens, options.vocabulary, options.width))
    with tempfile.TemporaryDirectory() as scratch:
        os.environ |= {"STAGELOOM_BACKEND": "cpu", "STAGELOOM_CACHE": f"{scratch}/cache"}
        os.environ |= {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "TRANSFORMERS_VERBOSITY": "error"}
        sys.exit(sweep(Path(scratch), options.sweep))
