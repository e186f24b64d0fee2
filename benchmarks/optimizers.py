"""Each optimizer's run, stopped and resumed through layouts of four ranks, beside its library in one process.

The errors are of the worst weight, over how far the library moved it. `same gradients` feeds the library the run's own
gradients, which tests the update and its state alone. `plain loop` also computes them, on the untouched model, and
`noise` is how far that loop ends from itself when each of its gradients changes by one part in 10^7.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

os.environ |= {"HF_HUB_OFFLINE": "1", "STAGELOOM_BACKEND": "cpu"}
sys.path.append(str(Path(__file__).parents[1]))
import torch
import transformers

from packages.trainer.tests.conftest import TINY, run_cases
from packages.trainer.tests.forked import start_server
from packages.trainer.tests.optimizer_runs import (
    SETTINGS,
    distance,
    final_weights,
    library_run,
    recorded,
    settings_for,
    through,
)
from stageloom.core.testing import run_ranks

LAYOUTS = [
    "pipeline2 data2",
    "data2 tensor2 weights",
    "pipeline2 data2 optimizer",
    "data2 expert2 tensor2",
    "pipeline2 tensor2",
    "data4 expert2 optimizer",
    "data2 context2 weights",
]
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def compare(folder, name, dtype, layouts):
    model, run = folder / "model", folder / f"{name}-{dtype}"
    settings = [*settings_for(name, model, 2 * len(layouts)), f"precision.dtype={dtype}"]
    settings += ["precision.loss_scale=256"] * (dtype == "fp16")
    *_, last = run_ranks(run_cases, 4, recorded, folder / "tiny.yaml", through(layouts, run, settings), timeout=900)[
        0
    ].values()
    found, batches = final_weights(run), last.value
    figures = [distance(found, *library_run(name, model, batches, replaying=run, dtype=DTYPES[dtype]))]
    if dtype == "fp32":
        plain = library_run(name, model, batches)
        figures += [distance(found, *plain), distance(library_run(name, model, batches, noise=1e-7)[1], *plain)]
    print(f"{name:<20} {dtype:<6}", *(f"{figure:>14.1e}" for figure in figures), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--optimizers", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=list(DTYPES))
    parser.add_argument("--layouts", type=int, default=len(LAYOUTS), help="how many of them to go through")
    arguments = parser.parse_args()
    transformers.logging.disable_progress_bar()
    start_server()
    print("Two steps in each of:", ", ".join(layouts := LAYOUTS[: arguments.layouts]))
    print(f"{'':<27}", *(f"{title:>14}" for title in ("same gradients", "plain loop", "noise")))
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "tiny.yaml").write_text(TINY)
        for dtype in arguments.dtypes:
            for name in arguments.optimizers:
                compare(Path(folder), name, dtype, layouts)
