"""Runs the real command in a real process, forked from a server that has already done the slow imports."""

import json
import multiprocessing
import multiprocessing.forkserver
import os
import signal
import textwrap
import time
from contextlib import suppress
from pathlib import Path

PRELOAD = [
    "stageloom.core.testing._server",
    *(
        f"stageloom.trainer.{name}"
        for name in ("_cli", "_train.recovery.supervisor", "_train.loop", "_train.check", "_train.trainer")
    ),
    *(f"stageloom.trainer.{name}" for name in ("_data.tokens.pretrained", "_model.pretrained", "_model.lora")),
    "stageloom.trainer._latent.spec",
    *(f"transformers.models.{family}.modeling_{family}" for family in ("llama", "gemma2", "gpt2", "mixtral")),
    *("stageloom.core.testing", "torch._dynamo", "torch.distributed.tensor", "pytest"),
    *("pydantic.type_adapter", "stageloom.trainer._model.transformer", "stageloom.trainer._model.operators"),
    *("stageloom.backends.cpu", "stageloom.trainer._train.auto.resolve", "numpy.ma", "encodings.idna"),
]
CHILD = """
import faulthandler, os, signal, sys, tempfile
import gc; gc.freeze()  # A look at the server's objects would copy every page.
os.setsid()
signal.signal(signal.SIGINT, signal.default_int_handler)  # A script's background job starts with it ignored.
os.chdir(folder)
os.environ.clear()
os.environ.update(environment)
tempfile.tempdir = None
for descriptor, path in outputs.items():
    os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
faulthandler.enable(2)  # Or a crash in a kernel would leave no trace.
os.environ['PYTHONFAULTHANDLER'] = '1'
if "TIME_IN_FULL" not in environment:  # Repeated timings would take half of a tiny run.
    from stageloom.trainer._train.pipeline.measure import BRIEFLY
    vars(BRIEFLY).update(count=1)
exec(fault, {})
sys.argv = ["stageloom", *arguments]
from stageloom.trainer._cli import main
main()
"""


def start_server():
    """A process has one fork server, and `run_ranks` would start it without the trainer's imports."""
    multiprocessing.set_forkserver_preload(PRELOAD)
    multiprocessing.forkserver.ensure_running()


def read_metrics(run):
    path = run / "metrics.jsonl"
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


class Command:
    def __init__(self, folder, number, arguments, fault, environment):
        self.folder = folder
        self._outputs = {1: folder / f"{number}.out", 2: folder / f"{number}.err"}
        variables = {"folder": folder, "outputs": self._outputs, "arguments": [str(each) for each in arguments]}
        variables |= {"fault": textwrap.dedent(fault), "environment": {**os.environ, **environment}}
        self.process = multiprocessing.get_context("forkserver").Process(target=exec, args=(CHILD, variables))
        self.process.start()

    def wait(self):
        self.process.join(120)
        assert self.process.exitcode is not None, "the command hung"
        self.status = self.process.exitcode
        self.out, self.err = (path.read_text() for path in self._outputs.values())
        return self

    def kill(self):
        if self.process.is_alive():
            os.killpg(self.process.pid, signal.SIGKILL)

    def succeeds(self):
        assert self.wait().status == 0, self.err
        return self

    def metrics(self, run="run"):
        return read_metrics(self.folder / run)

    def wait_for_steps(self, steps, run="run"):
        deadline = time.monotonic() + 120
        while len(self.metrics(run)) < steps:
            assert self.process.is_alive(), self.wait().err
            assert time.monotonic() < deadline
            time.sleep(0.05)
        return self

    def processes(self):
        """The command's living processes, from its session in /proc."""
        found = []
        for stat in Path("/proc").glob("[0-9]*/stat"):
            with suppress(OSError):
                state, _, _, session = stat.read_text().rpartition(") ")[2].split()[:4]
                if int(session) == self.process.pid and state != "Z":
                    found.append(int(stat.parent.name))
        return sorted(found)
