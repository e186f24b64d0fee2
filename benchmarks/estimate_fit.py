"""Fit the estimate's two constants to eight published A100 runs, and try it on runs that it was not fitted to."""

from itertools import product
from statistics import fmean
from typing import NamedTuple

import numpy as np

from stageloom.profiler import Layout, price
from stageloom.profiler._estimate.estimate import estimate
from stageloom.profiler._estimate.roofline import FITTED, Efficiency
from stageloom.profiler._estimate.shape import read_shape
from stageloom.profiler._internal import DEVICES


class Run(NamedTuple):
    model: str
    config: dict
    device: str
    dtype: str
    attention: str
    length: int
    batch: int
    layout: Layout
    seconds: float


def gpt(heads, hidden, layers, vocabulary=51200, dropout=0.1):
    sizes = {"n_head": heads, "n_embd": hidden, "n_layer": layers, "vocab_size": vocabulary}
    return {"model_type": "gpt2", "attn_pdrop": dropout, "resid_pdrop": dropout, **sizes}


def llama(heads, hidden, layers, intermediate):
    sizes = {"hidden_size": hidden, "num_hidden_layers": layers, "intermediate_size": intermediate}
    return {
        "model_type": "llama",
        "num_attention_heads": heads,
        "num_key_value_heads": 8,
        "vocab_size": 128256,
        **sizes,
    }


def megatron(layers, pipeline, laps, **sizes):
    """Equal layers in each stage, with the embedding in the first and the head in the last."""
    split = [layers // (pipeline * laps)] * (pipeline * laps)
    split[0] += 1
    split[-1] += 1
    return Layout(pipeline=pipeline, schedule="interleaved" if laps > 1 else "1f1b", split=split, **sizes)


def korthikanti():
    """Table 5 of arXiv 2205.05198, as Calculon's validation files give it."""
    for name, heads, hidden, layers, pipeline, laps, batch, rows, full, selective in (
        ("22B", 64, 6144, 48, 1, 1, 4, 4, 1.42, 1.10),
        ("175B", 96, 12288, 96, 8, 3, 64, 1, 18.13, 13.75),
        ("530B", 128, 20480, 105, 35, 3, 280, 1, 49.05, 37.83),
        ("1T", 160, 25600, 128, 64, 1, 512, 1, 94.42, 71.49),
    ):
        for attention, mode, seconds in (("explicit", "layers", full), ("selective", "none", selective)):
            sizes = {"tensor": 8, "micro_batch": rows, "sequence_parallel": mode == "none", "recompute": mode}
            layout = megatron(layers, pipeline, laps, **sizes)
            yield Run(name, gpt(heads, hidden, layers), "a100", "fp16", attention, 2048, batch, layout, seconds)


def mosaic(device):
    """MPT with flash attention and FSDP, from scripts/train/benchmarking in mosaicml/llm-foundry."""
    shapes = {"1B": (16, 2048, 24), "3B": (20, 2560, 32), "7B": (32, 4096, 32), "13B": (40, 5120, 40)}
    rows = {
        "a100": (
            ("1B", 8192, 8, 3, 96, False, 110516),
            ("3B", 2048, 8, 10, 160, False, 86491),
            ("7B", 2048, 8, 6, 96, False, 37130),
            ("7B", 16384, 8, 4, 64, True, 19629),
            ("13B", 2048, 8, 2, 48, False, 18097),
            ("13B", 4096, 8, 10, 240, True, 16482),
        ),
        "h100": (
            ("1B", 2048, 64, 20, 1280, False, 2841754),
            ("3B", 2048, 64, 6, 1152, False, 1441663),
            ("7B", 2048, 8, 6, 48, False, 85144),
            ("7B", 8192, 8, 8, 128, True, 55481),
            ("13B", 2048, 64, 2, 128, False, 307209),
            ("13B", 4096, 8, 10, 240, True, 37740),
        ),
    }
    for name, length, devices, size, batch, recomputes, speed in rows[device]:
        config, mode = gpt(*shapes[name], 50368, 0), "layers" if recomputes else "none"
        layout = Layout(data=devices, micro_batch=size, shard="optimizer", schedule="1f1b", recompute=mode)
        yield Run(f"MPT {name}", config, device, "bf16", "flash", length, batch, layout, batch * length / speed)


def torchtitan():
    """Llama 3 70B with FSDP2 and full recomputation on 64 A100s, from docs/performance.md in pytorch/torchtitan."""
    layout = Layout(data=64, shard="optimizer", schedule="1f1b", recompute="layers")
    yield Run("Llama 3 70B", llama(64, 8192, 80, 28672), "a100", "bf16", "flash", 8192, 64, layout, 8192 / 331)


def errors(runs, efficiency):
    found = []
    for run in runs:
        sizes = [(run.length, run.layout.micro_batch)]
        profile = estimate(read_shape(run.config), DEVICES[run.device], sizes, run.dtype, run.attention, efficiency)
        found.append(price(profile, run.layout, global_batch=run.batch).step_seconds / run.seconds - 1)
    return np.array(found)


def fit(start, residuals, slopes):
    """Least squares. Times are all but linear in the constants' reciprocals, which cannot be below 1."""
    slowness, steps = 1 / np.array(start), []
    for free in map(np.array, product((True, False), repeat=len(start))):
        step = np.where(free, 0, 1 - slowness)
        step[free] = np.linalg.lstsq(slopes[:, free], -residuals - slopes @ step)[0]
        steps += [step] if (slowness + step >= 1 - 1e-9).all() else []
    best = min(steps, key=lambda step: np.linalg.norm(residuals + slopes @ step))
    return Efficiency(*(round(float(share), 2) for share in 1 / (slowness + best)))


def report(title, runs, found):
    print(f"{title}: mean error {fmean(abs(found)):.2%}, worst {max(abs(found)):.2%}")
    for run, error in zip(runs, found, strict=True):
        print(f"  {run.model:12} {run.length:6} {run.layout.recompute:7} {run.seconds:7.2f} s  {error:+.1%}")


def main():
    runs = list(korthikanti())
    residuals = errors(runs, FITTED)
    nudged = [FITTED._replace(**{name: 1 / (1 / share + 0.05)}) for name, share in FITTED._asdict().items()]
    slopes = np.stack([(errors(runs, each) - residuals) / 0.05 for each in nudged], axis=1)
    print(f"shipped {FITTED}\nfitted  {fit(FITTED, residuals, slopes)}")
    report("The eight runs", runs, residuals)
    held_out = []
    for model in dict.fromkeys(run.model for run in runs):
        rest = np.array([run.model != model for run in runs])
        held_out += list(errors([r for r in runs if r.model == model], fit(FITTED, residuals[rest], slopes[rest])))
    report("Leaving each model out of the fit", runs, np.array(held_out))
    others = {"MPT on A100s": mosaic("a100"), "MPT on H100s": mosaic("h100"), "Llama on A100s": torchtitan()}
    for title, source in others.items():
        report(f"Not fitted, {title}", unseen := list(source), errors(unseen, FITTED))


if __name__ == "__main__":
    main()
