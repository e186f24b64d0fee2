"""Finds the fastest path for each product by timing them."""

from __future__ import annotations

import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import TYPE_CHECKING

import torch

from stageloom.backends.cpu._kernels import DTYPES, PRODUCTS, paths

if TYPE_CHECKING:
    from collections.abc import Callable, Mapping

    from stageloom.core.devices import Kernels

# Rows, inputs and outputs. The first shape only weeds out emulated paths, which can be fifty times slower.
_PROBE, _SHAPE = (64, 128, 128), (256, 256, 512)
_HOPELESS = 4.0
# A path must win clearly to displace a simpler one, or noise would decide, and with it the run's last bits.
_MARGIN = 1.15
_PROBE_ROUNDS, _ROUNDS = 4, 6


@cache
def tune(dtype: torch.dtype) -> dict[str, str]:
    if dtype not in DTYPES:
        return {}
    # A new thread has none of the caller's autocast, dispatch modes or default device.
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(_tune_on_one_core, dtype).result()


def _tune_on_one_core(dtype: torch.dtype) -> dict[str, str]:
    """On a busy machine a pool's time is that of its unluckiest thread, which says nothing of the kernel."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        return {f"{DTYPES[dtype]}.{product}": _fastest(dtype, product) for product in PRODUCTS}
    finally:
        torch.set_num_threads(threads)


def pick(seconds: Mapping[str, float]) -> str:
    """The first path that is within the margin of the fastest."""
    return next(name for name, each in seconds.items() if each <= min(seconds.values()) * _MARGIN)


@cache
def _fastest(dtype: torch.dtype, product: str) -> str:
    hopeful = paths(dtype)
    if dtype is not torch.float32:
        # Of the paths that compute in float32, only the one that won there.
        widened = f"{_fastest(torch.float32, product)}-float32"
        hopeful = {name: path for name, path in hopeful.items() if name == widened or not name.endswith("-float32")}
        probed = _time(hopeful, dtype, product, _PROBE, _PROBE_ROUNDS)
        hopeful = {name: path for name, path in hopeful.items() if probed[name] <= min(probed.values()) * _HOPELESS}
    if len(hopeful) == 1:
        return next(iter(hopeful))
    seconds = _time(hopeful, dtype, product, _SHAPE)
    if pick(seconds) != next(iter(hopeful)):
        # A wrong choice is kept for the whole run, so a win has to hold up under a longer trial.
        again = _time(hopeful, dtype, product, _SHAPE, 2 * _ROUNDS)
        seconds = {name: min(each, again[name]) for name, each in seconds.items()}
    return pick(seconds)


def _time(
    candidates: Mapping[str, Kernels],
    dtype: torch.dtype,
    product: str,
    shape: tuple[int, int, int],
    rounds: int = _ROUNDS,
) -> dict[str, float]:
    """Each path's best time. They take turns, so that a busy spell does not fall on one alone."""
    calls = {name: _call(path, dtype, product, shape) for name, path in candidates.items()}
    best = dict.fromkeys(calls, float("inf"))
    for _ in range(rounds):
        for name, call in calls.items():
            start = time.perf_counter()
            call()
            best[name] = min(best[name], time.perf_counter() - start)
    return best


def _call(path: Kernels, dtype: torch.dtype, product: str, shape: tuple[int, int, int]) -> Callable[[], object]:
    rows, fan_in, fan_out = shape
    sizes = (rows, fan_in), (fan_out, fan_in), (rows, fan_out)
    inputs, weight, gradient = (torch.full(size, 0.125, dtype=dtype) for size in sizes)
    if product == "linear":
        return partial(path.linear, inputs, weight, None)
    if product == "input_gradient":
        return partial(path.input_gradient, gradient, weight)
    return partial(path.add_weight_gradient, weight, gradient, inputs)
