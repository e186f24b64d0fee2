"""Device sheets. Rates are operations or bytes a second, and a link's is for one device in one direction."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from stageloom.core import UsageError
from stageloom.core._internal import PathLike, check_version, document, parse_json, show, spelling, suggestion
from stageloom.profiler._files.records import from_record
from stageloom.profiler._values import Bytes, Checked, Count, Rate, Seconds

_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class Device(Checked):
    """An accelerator's data sheet."""

    name: str = "a device"
    #: What a process can allocate, which is less than the maker's figure.
    memory: Bytes
    #: The maker's figure for dense 16-bit products.
    peak_flops: Rate
    #: The most that a benchmark gets from a large 16-bit product, and from fused attention.
    matmul_flops: Rate | None = None
    attention_flops: Rate | None = None
    #: Without tensor cores. By default a sixteenth of the peak.
    fp32_flops: Rate | None = None
    memory_bandwidth: Rate
    #: How many tiles of a product run at once.
    processors: Count = 108
    devices_per_node: Count = 8
    within_node_bandwidth: Rate
    between_nodes_bandwidth: Rate
    kernel_latency: Seconds = 5e-6
    within_node_latency: Seconds = 2e-6
    between_nodes_latency: Seconds = 10e-6

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("peak_flops", "matmul_flops", "attention_flops", "fp32_flops"):
            if (rate := getattr(self, name)) is not None and not rate >= 1e9:
                raise UsageError(f"{name} is {show(rate)}. It is in operations a second, so 312 TFLOPS is 312e12.")
        for name in ("memory", "memory_bandwidth", "within_node_bandwidth", "between_nodes_bandwidth"):
            if (size := getattr(self, name)) < 1e6:
                raise UsageError(f'{name} is {show(size)} bytes. Give a unit, as in "80 GiB" or "300 GB/s".')


# The memory is the total that torch reports, of which the driver has taken its part: an "80 GB" H100 has 81,559 MiB,
# and 79.1 to 79.2 GiB are left. The matmul rates are the maximum achievable ones in Stas Bekman's Machine
# Learning Engineering book.
DEVICES = {
    "a100": Device(
        name="A100 SXM 80 GB",
        memory=81_000 * 2**20,
        peak_flops=312e12,
        matmul_flops=271.2e12,
        memory_bandwidth=2039e9,
        within_node_bandwidth=300e9,
        between_nodes_bandwidth=25e9,
    ),
    "h100": Device(
        name="H100 SXM 80 GB",
        memory=81_000 * 2**20,
        peak_flops=989e12,
        matmul_flops=794.5e12,
        fp32_flops=67e12,
        memory_bandwidth=3350e9,
        processors=132,
        within_node_bandwidth=450e9,
        between_nodes_bandwidth=50e9,
    ),
    "ascend-910b": Device(
        name="Ascend 910B 64 GB",
        memory=62_400 * 2**20,
        peak_flops=320e12,
        fp32_flops=80e12,
        memory_bandwidth=1600e9,
        processors=24,
        within_node_bandwidth=196e9,
        between_nodes_bandwidth=25e9,
    ),
}


def read_device(name: PathLike) -> Device:
    """One of `DEVICES`, or the sheet in a JSON file."""
    for known, device in DEVICES.items():
        if spelling(str(name)) in (spelling(known), spelling(known.rpartition("-")[2])):
            return device
    if not Path(name).is_file():
        hint = suggestion(str(name), list(DEVICES))
        raise UsageError(
            f"{show(str(name))} is neither a device nor a sheet's file.{hint} "
            f"Use {', '.join(DEVICES)}, or write a sheet as docs/profiler.md shows."
        )
    with document(name, "the device sheet") as text:
        record = parse_json(text)
        if isinstance(record, dict):
            check_version(record.pop("version", _VERSION), _VERSION)
        return from_record(Device, record, defaults=True)
