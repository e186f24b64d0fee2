"""The best checkpoint, timed saves, samples and `stageloom eval`, in each layout and for each kind of run.

A run that has them all must give the losses of one that has none. Its best checkpoint is then scored in its own layout
and in another, and compared with the line that the run logged.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

sys.path.append(str(ROOT := Path(__file__).parents[1]))
from packages.trainer.tests.conftest import TINY, run_cases
from packages.trainer.tests.forked import start_server
from packages.trainer.tests.image_samples import save_model, write_records
from packages.trainer.tests.model_samples import pretrained
from packages.trainer.tests.test_eval import held_out, scoring, train_or_score
from stageloom.core.testing import run_ranks

USUAL = "train.steps=3 evaluation.every=1 train.global_batch=4 pipeline.schedule=1f1b checkpoint.keep=1"
# The highest loss counts as the best, so that the best step is not the last.
WATCHING = "evaluation.best=loss evaluation.direction=max checkpoint.minutes=1e-6"
SAMPLES = "sample.every=1 sample.tokens=3"
PIPELINE, DATA, TENSOR = (
    "parallel.pipeline=2",
    "parallel.pipeline=1 parallel.data=2",
    "parallel.pipeline=1 parallel.tensor=2",
)
CONTEXT, SHARDED = "parallel.pipeline=1 parallel.context=2", f"{DATA} parallel.shard=weights"
LLAMA, MIXTRAL = (f"model.name={name} data.tokenizer=bytes" for name in ("llama", "mixtral"))
PAIRS = f"data.path={ROOT}/examples/data/pairs.jsonl data.sequence_length=64 evaluation.tokens=300"
MIX = f"data.path= data.sources.docs.path=builtin:python-docs data.sources.readme.path={ROOT}/README.md"
IMAGES = "model.name=llava objective.kind=sft data.path=chats.jsonl data.sequence_length=null"
LATENT = "hiddens.enc_output_name=z hiddens.transform.z.cls_name=cond_gaussian hiddens.transform.z.latent_size=4"
LATENT += (
    " hiddens.loss.kl.cls_name=vae hiddens.loss.kl.weight_schedule.kind=linear hiddens.loss.kl.weight_schedule.steps=4"
)
#: By the number of ranks: the settings, the layout that trains, and the other one that scores.
CASES = {
    2: {
        "dropout": ("model.dropout=0.2 model.tie_word_embeddings=true", PIPELINE, TENSOR),
        "sharded": ("precision.dtype=bf16", SHARDED, PIPELINE),
        "sequence": ("", f"{TENSOR} parallel.sequence=true", CONTEXT),
        "context": ("", CONTEXT, f"{DATA} parallel.shard=optimizer"),
        "experts": (MIXTRAL, f"{DATA} parallel.expert=2", PIPELINE),
        "qlora": (f"{LLAMA} model.lora_rank=2 model.quantize=nf4", PIPELINE, DATA),
        "muon": (f"{LLAMA} optimizer.name=muon", TENSOR, SHARDED),
        "mup": ("mup.base_width=8 mup.base_heads=2", DATA, PIPELINE),
        "multi-token": ("objective.mtp_depth=1", PIPELINE, SHARDED),
        "reward": (f"{PAIRS} objective.kind=orm", PIPELINE, DATA),
        "distill": (f"{LLAMA} objective.kind=distill objective.teacher=mixtral", PIPELINE, DATA),
        "mix": (MIX, DATA, PIPELINE),
        "images": (IMAGES, PIPELINE, DATA),
        "latent": (LATENT, PIPELINE, DATA),
    },
    4: {"2x2": ("", f"{PIPELINE} parallel.tensor=2", f"{SHARDED} {PIPELINE}")},
}


def difference(found, logged):
    assert found.keys() == held_out(logged).keys()
    return max(abs(value - logged[name]) / max(abs(logged[name]), 1) for name, value in found.items())


def measure(config, ranks, name, settings, layout, other):
    plain = f"{USUAL} {settings} {layout}".split()
    watched = [*plain, *WATCHING.split(), *SAMPLES.split() * (name != "reward")]
    cases = {f"{name}-plain": plain, name: watched, "own": scoring(name, "best", *watched)}
    cases["other"] = scoring(name, "best", *f"{USUAL} {settings} {other}".split())
    runs = run_ranks(run_cases, ranks, train_or_score, config, cases, timeout=300)[0]
    lines, best = runs[name].metrics, runs[name].value["best_step"]
    is_same = [line["loss"] for line in lines] == [line["loss"] for line in runs[f"{name}-plain"].metrics]
    own, elsewhere = (difference(runs[each].value, lines[best - 1]) for each in ("own", "other"))
    samples = len(list(config.parent.glob(f"{name}/samples/*")))
    print(f"{name:12} {is_same!s:12} {samples:<8} {best:<5} {own:<11.1e} {elsewhere:.1e}", flush=True)
    return is_same and not own and elsewhere < (1e-2 if "bf16" in settings else 1e-5)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="the cases to run, by default all")
    names = parser.parse_args().names
    with tempfile.TemporaryDirectory() as scratch:
        os.environ |= {"STAGELOOM_BACKEND": "cpu", "STAGELOOM_CACHE": f"{scratch}/cache"}
        os.environ |= {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "TRANSFORMERS_VERBOSITY": "error"}
        start_server()
        (config := Path(scratch, "tiny.yaml")).write_text(TINY)
        for family in ("llama", "mixtral"):
            pretrained(family, Path(scratch, family))
        save_model(Path(scratch, "llava"), "llava")
        write_records(Path(scratch))
        print("run          same losses  samples  best  own layout  another layout")
        chosen = [(ranks, name) for ranks, cases in CASES.items() for name in cases if name in (names or cases)]
        passed = [measure(config, ranks, name, *CASES[ranks][name]) for ranks, name in chosen]
        sys.exit(not all(passed))
