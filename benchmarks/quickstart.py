"""The quickstart's start-up and step, beside those of another checkout.

git worktree add ../release c8eea70
./dev bench quickstart -- ../release
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from _rounds import ratio

SHORT = ["sample.tokens=0", "evaluation.tokens=256", "pipeline.kernels=torch"]


def train(root, steps):
    """The command's seconds, and the median of its steps'."""
    sources = os.pathsep.join(map(str, [*root.glob("packages/*/src"), *root.glob("backends/*/src")]))
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "stageloom.trainer", "train", root / "examples/quickstart.yaml", *SHORT]
        start = time.perf_counter()
        subprocess.run(
            [*command, f"run.dir={folder}", f"train.steps={steps}"],
            env=os.environ | {"PYTHONPATH": sources},
            check=True,
            stdout=subprocess.DEVNULL,
        )
        seconds = time.perf_counter() - start
        return seconds, json.loads(Path(folder, "summary.json").read_text())["measured_step_seconds"]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("other", type=Path)
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    roots = [Path(__file__).parents[1].resolve(), arguments.other.resolve()]
    for root in roots:
        train(root, 1)  # Compiles the sources, and fills the data cache.
    for title, steps, figure in (("starting and exiting", 1, 0), ("a step", 16, 1)):
        times = {root: [] for root in roots}
        for turn in range(arguments.rounds):
            for root in roots[:: -1 if turn % 2 else 1]:
                times[root].append(train(root, steps)[figure])
        own, other = times.values()
        print(f"{title}: {statistics.median(own):.3g} s, over the other's {ratio(own, other)}", flush=True)


if __name__ == "__main__":
    main()
