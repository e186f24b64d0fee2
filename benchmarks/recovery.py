"""On the quickstart: the time from a kill to the next finished step, and what keeping and saving a step cost."""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from dataclasses import replace
from itertools import count
from pathlib import Path

from benchmarks._rounds import alternate, ratio, say
from benchmarks._trainer import QUICKSTART, Trainer, quickstart
from packages.trainer.tests import faults
from stageloom.core.testing import run_ranks
from stageloom.trainer._checkpoint.state import TrainingState
from stageloom.trainer._recovery.protection import Protection
from stageloom.trainer._recovery.resume import open_start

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
    job = quickstart([f"run.dir={folder}/costs", "checkpoint.every=0"])
    trainer, steps = Trainer(job), count(1)
    state = TrainingState(trainer.model, trainer.pipe, trainer.optimizer)
    with open_start(job, print, same_plan=False) as start:
        about = {**start.about, "groups": state.groups}
        saving = replace(job.config, checkpoint=replace(job.config.checkpoint, every=1))
        keeper, saver = (Protection(config, state, about, start, overlap=False) for config in (job.config, saving))

        def step(protection=None):
            trainer()
            if protection:
                protection.keep({"step": next(steps), "metrics": trainer.steps[-1].record()})

        def save_and_go_on():
            step(saver)
            trainer()
            trainer()
            saver.wait()

        with closing(keeper), closing(saver):
            for _ in range(3):
                step(keeper)
            each = alternate({"plain": step, "kept": lambda: step(keeper)}, rounds)
            say(f"a step that is kept, over a plain one: {ratio(each['kept'], each['plain'])}")
            begun = time.perf_counter()
            for _ in range(20):
                keeper.keep({"step": next(steps)})
            copy, plain = (time.perf_counter() - begun) / 20, statistics.median(each["plain"])
            say(f"the copy alone: {1000 * copy:.1f} ms, beside a step of {1000 * plain:.0f} ms")
            threes = alternate(
                {"plain": lambda: [step(keeper), trainer(), trainer()], "saved": save_and_go_on}, rounds // 8
            )
            lost = [saved - unsaved for saved, unsaved in zip(threes["saved"], threes["plain"], strict=True)]
            say(f"time lost to a save, in steps: {ratio(lost, [plain] * len(lost))}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=120)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        restart_times(Path(folder))
        run_ranks(costs, 2, folder, arguments.rounds, timeout=900)
