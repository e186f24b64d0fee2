"""Breaks the machine for one of the doctor's checks. Each runs in that check's process, which inherits it by fork."""

import ctypes
import os
import shutil
import subprocess
import sys
import time
from importlib import import_module
from pathlib import Path

import torch.distributed as dist

from stageloom.core import get_backend
from stageloom.core.testing.conformance import BackendConformance
from stageloom.trainer._workflows.doctor.result import Result, Status

CHECKS = ("versions", "devices", "shared_memory", "conformance", "links", "training", "recovery")


def planted(**faults):
    """Code for the command to run first. It names a function of this module for each check; the others pass at once."""
    return f"import sys; sys.path.append({str(Path(__file__).parents[3])!r}); import {__name__} as f; f.plant({faults})"


def plant(faults):
    def broken(check, fault):
        def run(request):
            globals()[fault]()
            return check(request)

        return run if fault else lambda _: Result(Status.OK, "left out")

    for name in CHECKS:
        module = import_module(f"stageloom.trainer._workflows.doctor.{name}")
        module.check = broken(module.check, faults.get(name))


def nothing():
    """But a shorter profile."""
    from stageloom.trainer._train.pipeline.measure import BRIEFLY

    vars(BRIEFLY).update(count=1)


def old_torch():
    Path("site/stageloom_later-9.dist-info").mkdir(parents=True)
    needs = ("torch>=99", "absent-package", 'unwanted; extra == "more"')
    lines = ["Name: stageloom-later", "Version: 9", *(f"Requires-Dist: {each}" for each in needs)]
    Path("site/stageloom_later-9.dist-info/METADATA").write_text("\n".join(lines))
    sys.path.append("site")


def _scale(owner, name, factor):
    original = getattr(owner, name)
    setattr(owner, name, lambda *arguments: original(*arguments) * factor)


def wrong_products():
    _scale(type(get_backend().kernels({})), "input_gradient", 1.01)


def wrong_gradients():
    """Of the embedding alone, which leaves the first loss right."""
    kernels = type(get_backend().kernels({}))
    add = kernels.add_embedding_gradient
    kernels.add_embedding_gradient = lambda self, into, gradient, indices: add(self, into, gradient * 1.01, indices)
    nothing()


def small_shared_memory():
    usage = shutil.disk_usage("/")
    shutil.disk_usage = lambda _: usage._replace(free=2**20)


def few_tests():
    """The backend's own tests run all of them."""
    for name in dir(BackendConformance):
        if name.startswith("test_") and "swiglu" not in name and "rms_norm" not in name:
            setattr(BackendConformance, name, None)


def wrong_swiglu():
    few_tests()
    _scale(type(get_backend()), "swiglu", 1.01)


def wrong_sums():
    all_reduce = dist.all_reduce

    def flipping(tensor, *arguments, **options):
        work = all_reduce(tensor, *arguments, **options)
        if dist.get_rank() == 1 and tensor.numel() > 2**20:
            tensor[12345] += 1
        return work

    dist.all_reduce = flipping


def no_snapshots():
    from stageloom.trainer._workflows.doctor import training

    job = training._job
    training._job = lambda request, recovery: job(request, {"max_restarts": 1, "keep_last_step": False})
    nothing()


def crash():
    print(f"token {os.environ['HF_TOKEN']} in {Path.home()}/file for https://me:private@hub.invalid/x", flush=True)
    ctypes.string_at(0)


def hang():
    """In a rank, which has to be ended too."""
    from stageloom.trainer._workflows.doctor import links

    def sleeping_rank(*_, **__):
        Path(f"{os.getpid()}.pid").touch()
        time.sleep(1000)

    links.measure_messages = sleeping_rank


def hang_after_spawning():
    """As on an accelerator, whose ranks inherit nothing but the environment."""
    subprocess.run([sys.executable, "-S", "-c", "import time\ndef spawned_rank(): time.sleep(1000)\nspawned_rank()"])


def busy_links():
    """A message through shared memory is all the processors' work."""
    from stageloom.trainer._workflows.doctor import links

    links.measure_messages = lambda sizes, group: [(0.0, 1e-5), (0.0, 0.002)]
