"""Predicted step time and peak memory against real two-rank training.

A shared machine's speed drifts within seconds, so each run's steps alternate with brief profiles of its blocks.
"""

import argparse
import gc
import tempfile
from statistics import fmean

import _planned_runs
from _rounds import everyones, say
from _trainer import quickstart

from stageloom.core.testing import run_ranks
from stageloom.profiler import Layout, Repeats, find_plans, price

BATCH = 16
BRIEFLY = Repeats(seconds=0.4)
#: Model, dtype, microbatch size, schedule, recomputation, and a limit as a share of the peak that it has without one.
RUNS = (
    ("llama", "fp32", 4, "zb-v", "none", None),
    ("wide llama", "fp32", 2, "1f1b", "none", None),
    ("deep llama", "fp32", 2, "interleaved", "none", None),
    ("multi-token", "fp32", 4, "1f1b", "none", None),
    ("gpt2", "fp32", 2, "zb-h1", "none", None),
    ("mixtral", "fp32", 4, "1f1b", "none", None),
    ("llama", "bf16", 2, "1f1b", "full", None),
    ("wide llama", "bf16", 4, "zb-v", "advance", None),
    ("deep llama", "bf16", 4, "auto", None, 0.7),
    ("multi-token", "bf16", 2, "zb-h2", "none", None),
    ("gpt2", "bf16", 4, "dualpipe-v", "none", None),
    ("mixtral", "bf16", 2, "gpipe", "full", None),
    ("llama", "fp16", 8, "gpipe", "none", None),
    ("wide llama", "fp32", 8, "auto", None, 0.9),
    ("deep llama", "fp32", 4, "1f1b", "bubble", 0.6),
    ("gpt2", "fp32", 4, "auto", None, 0.8),
    ("llama", "fp32", 1, "v-min", "none", None),
    ("deep llama", "fp32", 8, "v-half", "advance", None),
    ("multi-token", "fp32", 4, "interleaved", "bubble", 0.8),
    ("gpt2", "fp32", 1, "1f1b", "advance", None),
)


def plan_for(profile, rows, schedule, recompute, share):
    layout = Layout(pipeline=2, micro_batch=rows, schedule=schedule, recompute=None if share else recompute)
    free = price(profile, layout, global_batch=BATCH)
    if share is None:
        return free
    limit = round(share * max(free.peak_bytes))
    options = {"pipeline": [2], "schedules": [schedule], "recompute": recompute, "memory_limit": limit}
    return find_plans(profile, devices=2, global_batch=BATCH, **options).plans[0]


def alternating(job, plan, trainer, rounds):
    """The plan's mean price over the profiles, and the mean time of the steps that ran amid them."""
    profile, prices = _planned_runs.profiler(job), []

    def step_between_kinds(doing):
        if not doing.endswith(("embedding", "links")):
            trainer()

    for _ in range(rounds):
        fresh = profile([plan.layout.micro_batch], BRIEFLY, progress=step_between_kinds)
        prices.append(price(fresh, plan.layout, global_batch=BATCH, schedule=plan.schedule).step_seconds)
    return fmean(prices), everyones(fmean(step["step_seconds"] for step in trainer.steps[2:]))[0]


def run_all(runs, rounds, scratch):
    gc.freeze()  # as the command does
    times, starts, peaks, limits = [], [], [], []
    for model, dtype, rows, schedule, recompute, share in runs:
        overrides = _planned_runs.settings(model, dtype, scratch)
        profile = _planned_runs.profiler(quickstart(overrides))([rows], BRIEFLY)
        plan = plan_for(profile, rows, schedule, recompute, share)
        job, trainer, measured_peaks = _planned_runs.start(overrides, plan, scratch)
        predicted, measured = alternating(job, plan, trainer, rounds)
        times.append(predicted / measured - 1)
        starts.append(trainer.pipe.prediction.step_seconds / measured - 1)
        peaks += [planned / real - 1 for planned, real in zip(plan.peak_bytes, measured_peaks, strict=True)]
        limits += [max(measured_peaks) / plan.memory_limit] if share else []
        say(
            f"{model:12} {dtype} x{rows} {schedule:11} {recompute or '':7} {measured * 1e3:4.0f} ms {times[-1]:+6.1%} "
            f"(at the start {starts[-1]:+6.1%})  memory {peaks[-2]:+5.1%} {peaks[-1]:+5.1%}"
            + (f"  {limits[-1]:.1%} of its limit" if share else "")
        )
        trainer.pipe.close()
        del trainer
    for title, errors in (("step time", times), ("step time from the run's start alone", starts), ("peaks", peaks)):
        sizes = list(map(abs, errors))
        say(f"{title}: mean error {fmean(sizes):.1%}, worst {max(sizes):.1%}, bias {fmean(errors):+.1%}")
    say(f"{sum(share > 1 for share in limits)} of {len(limits)} runs with a limit exceeded it")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", type=int, nargs="+", default=range(len(RUNS)), help="which runs, counted from 0")
    parser.add_argument("--rounds", type=int, default=7, help="how many profiles each run alternates with")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        run_ranks(run_all, 2, [RUNS[index] for index in arguments.only], arguments.rounds, scratch, timeout=3600)
