"""What `advance` gains in time and `bubble` in memory, on two real ranks of the interleaved schedule."""

import argparse
import statistics
from functools import partial

import torch.distributed as dist
from _contestants import Ours, state_bytes, warmed
from _rounds import alternate, everyones, ratio, say
from _transformer import Job

from stageloom.core import get_backend
from stageloom.core.testing import run_ranks
from stageloom.schedules import RECOMPUTE_MODES, simulate
from stageloom.schedules._internal import format_bytes


def compare(microbatches, rounds):
    get_backend().claim(dist.get_rank(), 2)
    job = Job(microbatches=microbatches)
    costs = Ours(job, "interleaved").pipe.costs
    chunk = sum(block.activation for block in costs.blocks[1:3])
    runs, lines = {}, {}
    for mode in RECOMPUTE_MODES:
        run, gauge = warmed(partial(Ours, job, "interleaved", mode, costs=costs, split=[3, 2, 2, 3]))
        predicted = simulate(run.pipe.schedule_for(microbatches), costs)
        peaks, states = gauge.peaks(run), everyones(state_bytes(run))
        memory = [
            f"{format_bytes(peak)} ({peak / simulated:.3f} of simulated, {(peak - state) / chunk:.2f} chunks)"
            for peak, simulated, state in zip(peaks, predicted.peak_memory, states, strict=True)
        ]
        runs[mode], lines[mode] = run, (predicted.step_time, ", ".join(memory))
    seconds = alternate(runs, rounds)
    say(f"{job}; a chunk's activations are {format_bytes(chunk)}")
    for mode, (step_time, memory) in lines.items():
        gain = lines["full"][0] / step_time
        say(f"  {mode}: {statistics.median(seconds[mode]) * 1e3:.0f} ms; peaks {memory}")
        say(f"    speed against full: {ratio(seconds['full'], seconds[mode])}; simulated {gain:.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--microbatches", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    run_ranks(compare, 2, options.microbatches, options.rounds, timeout=3600)
