"""On the quickstart: the time from a kill to the next finished step, and what keeping and saving a step cost."""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import count
from pathlib import Path

from benchmarks._rounds import alternate, ratio, say
from benchmarks._trainer import QUICKSTART, Trainer, quickstart
from packages.trainer.tests import faults
from stageloom.core.testing import run_ranks
from stageloom.trainer._checkpoint.state import TrainingState
from stageloom.trainer._train.recovery.checkpointer import InMemoryCheckpointer
from stageloom.trainer._train.recovery.resume import open_memory, open_start

KILLS = 6


def restart_times(folder):
    """In a new interpreter, so that the ranks import what a user's do."""
    plan = [("kill", number % 2, "optimizer", 7) for number in range(KILLS)]
    code = f"{faults.planted(*plan)}; from stageloom.trainer._cli import main; main()"
    settings = ["train.steps=25", "sample.tokens=0", f"recovery.max_restarts={KILLS}"]
    subprocess.run(
        [sys.executable, "-c", code, "train", QUICKSTART, *settings], cwd=folder, check=True, capture_output=True
    )
    events = faults.events(folder / "events")
    seconds = [
        next(each["time"] for each in events if "step" in each and each["attempt"] > kill["attempt"]) - kill["time"]
        for kill in events
        if "fault" in kill
    ]
    print(f"kill to the next finished step: median {statistics.median(seconds):.1f} s, most {max(seconds):.1f} s")


def costs(folder, rounds):
    job = quickstart([f"run.dir={folder}/costs", "checkpoint.every=0", "recovery.snapshot_every=1"])
    trainer, steps = Trainer(job), count(1)
    with open_start(job, open_memory(job), same_plan=False) as start:
        state = TrainingState(trainer.model.module, trainer.pipe, trainer.optimizer, start.hosts, frozen_too=True)
        about = {**start.about, "groups": state.groups}
        with InMemoryCheckpointer(
            job.config, trainer.pipe, state, about, start, job.config.train.steps, may_write=False
        ) as checkpointer:

            def keep():
                checkpointer.before_update()
                checkpointer.keep({"step": next(steps), "metrics": trainer.steps[-1]}, is_last=False)

            def kept():
                trainer()
                keep()

            def three_steps(every):
                job.config.checkpoint.every = every
                kept()
                job.config.checkpoint.every = 0
                trainer()
                trainer()
                checkpointer._saver.wait()

            for _ in range(3):
                kept()
            each = alternate({"plain": trainer, "kept": kept}, rounds)
            say(f"a step that is kept, over a plain one: {ratio(each['kept'], each['plain'])}")
            begun = time.perf_counter()
            for _ in range(20):
                keep()
            copy, plain = (time.perf_counter() - begun) / 20, statistics.median(each["plain"])
            say(f"the copy alone: {1000 * copy:.1f} ms, beside a step of {1000 * plain:.0f} ms")
            threes = alternate({"plain": lambda: three_steps(0), "saved": lambda: three_steps(1)}, rounds // 8)
            lost = [saved - unsaved for saved, unsaved in zip(threes["saved"], threes["plain"], strict=True)]
            say(f"time lost to a save, in steps: {ratio(lost, [plain] * len(lost))}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=120)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        restart_times(Path(folder))
        run_ranks(costs, 2, folder, arguments.rounds, timeout=900)
