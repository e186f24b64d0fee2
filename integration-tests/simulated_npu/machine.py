"""A machine with simulated NPUs, for subprocesses. As a script it runs a command on one, and prints the violations:

    python integration-tests/simulated_npu/machine.py --devices 4 stageloom train examples/quickstart.yaml

A violation starts with the name of its rule:

    stream   a tensor is used or freed while another stream may be using it
    thread   HCCL is called from a thread other than the main one, apart from an abort and from autograd's thread
    order    ranks disagree on a call, or could deadlock on devices that run one communication kernel at a time
    receive  a receive does not follow the products queued on the compute stream
    device   a kernel comes from a thread whose current device is another
    context  a process makes a context on a second device, or holds one and starts ranks
    copy     the host touches the memory of a non-blocking copy that it has not waited for, or its target is not pinned
"""

import argparse
import importlib.util
import json
import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

SITE = Path(__file__).parent / "site"
disorders = runpy.run_path(str(SITE.with_name("replay.py")))["disorders"]


def is_possible():
    """torch can have one accelerator. A build for CUDA will do, where there is no GPU."""
    import torch

    return not (torch.accelerator.is_available() or importlib.util.find_spec("torch_npu"))


class Machine:
    """`folder` takes the processes' logs. `memory` is each device's, in bytes, and its processes share it."""

    #: For a process that imported torch before it had the variables. Its ranks are forked, which saves their imports.
    LOAD = f"""
import sys
sys.path.insert(0, {str(SITE)!r})
import torch_npu
torch_npu.autoload()
from stageloom.trainer._launch import ranks
ranks._start_method = lambda: "fork"
"""

    def __init__(self, folder, devices=2, memory=2**34):
        self._logs = Path(tempfile.mkdtemp(prefix="npu-", dir=folder))
        self.variables = {
            "PYTHONPATH": os.pathsep.join(filter(None, [str(SITE), os.environ.get("PYTHONPATH")])),
            "TORCH_DEVICE_BACKEND_AUTOLOAD": "1",
            "STAGELOOM_BACKEND": "",
            "SIMULATED_NPUS": str(devices),
            "SIMULATED_NPU_MEMORY": str(memory),
            "SIMULATED_NPU_LOG": str(self._logs),
        }

    @property
    def environment(self):
        return os.environ | self.variables

    def entries(self, kind):
        """Each process's log entries that have the key `kind`, by its process id."""
        # What follows the last newline is empty, or a line that a kill cut short.
        lines = {int(path.stem): path.read_text().split("\n")[:-1] for path in sorted(self._logs.glob("*.jsonl"))}
        found = {pid: [entry for entry in map(json.loads, own) if kind in entry] for pid, own in lines.items()}
        return {pid: entries for pid, entries in found.items() if entries}

    def violations(self, *, ignore=()):
        """Of every process so far, killed or hung ones too."""
        found = [
            f"{entry['violation']} (rank {entry['rank']})"
            for own in self.entries("violation").values()
            for entry in own
        ]
        contexts = self.entries("context")
        launchers = {own[0]["parent"] for own in contexts.values()} & set(contexts)
        found += [f"context: the process that starts the ranks made one, at {contexts[p][0]['at']}" for p in launchers]
        found += disorders({f"rank {own[0]['rank']} (pid {pid})": own for pid, own in self.entries("calls").items()})
        return [each for each in found if each.partition(":")[0] not in ignore]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--devices", type=int, default=2)
    parser.add_argument("--memory", type=int, default=2**34, help="each device's, in bytes")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        machine = Machine(folder, options.devices, options.memory)
        try:
            status = subprocess.run(options.command, env=machine.environment).returncode
        finally:
            print(*(violations := machine.violations()) or ["No violations."], sep="\n", file=sys.stderr)
    return status or bool(violations)


if __name__ == "__main__":
    sys.exit(main())
