import gc
import io
import os
from contextlib import nullcontext, redirect_stdout
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import pytest

from packages.trainer.tests.forked import Command, read_metrics, start_server
from stageloom.core import UsageError

TINY = """\
run: {dir: run}
model: {num_hidden_layers: 2, hidden_size: 16, num_attention_heads: 2}
data: {path: "builtin:python-docs", sequence_length: 16}
train: {steps: 5, global_batch: 7, micro_batch: 2}
optimizer: {lr: 1e-2}
parallel: {pipeline: 2}
pipeline: {schedule: zb-v, kernels: torch}
evaluation: {every: 2, tokens: 100}
recovery: {memory_dir: memory, snapshot_every: 1}
"""


@pytest.fixture(scope="session", autouse=True)
def _server(request):
    if any({"stageloom", "on_ranks"} & set(item.fixturenames) for item in request.session.items):
        start_server()


@pytest.fixture
def config_file(tmp_path):
    path = tmp_path / "tiny.yaml"
    path.write_text(TINY)
    return path


@pytest.fixture
def stageloom(tmp_path, config_file):
    """Start `stageloom VERB tiny.yaml ...` in `tmp_path`. `fault` is code to run in that process first."""
    started, numbers = [], count()

    def start(verb, *overrides, fault="", **environment):
        environment = {"STAGELOOM_BACKEND": "cpu", "TMPDIR": str(tmp_path), **environment}
        started.append(Command(tmp_path, next(numbers), [verb, config_file, *overrides], fault, environment))
        return started[-1]

    yield start
    for command in started:
        command.kill()


def measure_less():
    """Time each size of model once, and count no step's memory. Those take most of a tiny run's time."""
    from stageloom.trainer._train.pipeline import choosing, typical
    from stageloom.trainer._train.summary import StepMeter

    gc.freeze()  # The profiler looks through every object that is not frozen, once for each block.
    vars(choosing.BRIEFLY).update(count=1)
    typical.FirstSteps.typical = lambda *_: None
    measure, profiles = choosing.profile_model, {}

    def once(jobs, model, blocks, rows, *others, **options):
        config = jobs[0].config
        tuned_for = config.pipeline.kernels == "auto" and config.precision.dtype
        axes = (getattr(config.parallel, name) for name in ("tensor", "sequence", "expert", "context"))
        key = len(blocks), *rows, config.data.sequence_length, *axes, tuned_for
        if key not in profiles:
            profiles[key] = measure(jobs, model, blocks, rows, *others, **options)
        return profiles[key]

    choosing.profile_model, StepMeter.watching = once, lambda *_: nullcontext()


def run_cases(work, config, cases):
    from stageloom.trainer._log import show_log
    from stageloom.trainer._train.check import check_rank
    from stageloom.trainer._train.configs.load import load_config
    from stageloom.trainer._train.loop import train_rank
    from stageloom.trainer._train.trainer import prepare_job

    os.chdir(config.parent)
    show_log()
    measure_less()
    work, outcomes = {"train": train_rank, "check": check_rank}.get(work, work), {}
    for name, overrides in cases.items():
        if isinstance(overrides[0], Path):
            job = prepare_job(load_config(overrides[0], overrides[1:]))
        else:
            job = prepare_job(
                load_config(config, [f"run.dir={name}", f"parallel.pipeline={os.environ['WORLD_SIZE']}", *overrides])
            )
        outcome = outcomes[name] = SimpleNamespace(value=None, refusal=None)
        with redirect_stdout(io.StringIO()) as out:
            try:
                outcome.value = work(job)
            except UsageError as error:
                if not name.startswith("refused"):
                    raise
                outcome.refusal = str(error)
        outcome.out = out.getvalue()
        outcome.metrics = read_metrics(job.config.run.folder) if os.environ["RANK"] == "0" else None
    return outcomes


@pytest.fixture
def on_ranks(config_file, monkeypatch):
    """Many runs on one set of ranks, which is quicker than a command each. Gives the first rank's outcomes by name.

    `work` is "train", "check" or a function of the job. `cases` has each run's overrides of tiny.yaml, or of the
    config whose path comes before them. Only a run whose name starts with "refused" may be refused.
    """
    from stageloom.core.testing import run_ranks

    monkeypatch.setenv("STAGELOOM_BACKEND", "cpu")
    return lambda work, ranks, cases: run_ranks(run_cases, ranks, work, config_file, cases, timeout=170)[0]


@pytest.fixture
def forked_ranks():
    """Planted faults reach the ranks by fork."""
    from stageloom.trainer._launch.ranks import _start_method

    if _start_method() != "fork":
        pytest.skip("with this build of torch the ranks are spawned, so a planted fault does not reach them")
