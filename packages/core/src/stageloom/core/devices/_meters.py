"""Time and memory on a device with streams and a caching allocator."""

from __future__ import annotations

from contextlib import contextmanager
from typing import TYPE_CHECKING, cast

if TYPE_CHECKING:
    from collections.abc import Iterator

    import torch

    from stageloom.core._backend import Mark
    from stageloom.core.devices._streams import DeviceModule


class EventMark:
    """A time by the device's clock."""

    def __init__(self, module: DeviceModule, device: torch.device) -> None:
        self._event = module.Event(enable_timing=True)
        self._event.record(module.current_stream(device))

    def seconds_since(self, earlier: Mark) -> float:
        start = cast("EventMark", earlier)._event
        start.synchronize()
        self._event.synchronize()
        return float(start.elapsed_time(self._event)) / 1000


class AllocatorMeter:
    """The allocator has one peak for all, so a meter that resets it first hands the old one to the others."""

    def __init__(self, module: DeviceModule, device: torch.device, open_meters: list[AllocatorMeter]) -> None:
        self._module = module
        self._device = device
        self._open_meters = open_meters
        self._earlier_peak = 0
        self._final: int | None = None

    @property
    def live(self) -> int:
        return self._module.memory_allocated(self._device) if self._final is None else self._final

    @property
    def peak(self) -> int:
        if self._final is not None:
            return self._earlier_peak
        return max(self._earlier_peak, self._module.max_memory_allocated(self._device))

    def reset_peak(self) -> None:
        if self._final is None:
            for meter in self._open_meters:
                meter._earlier_peak = meter.peak
            self._module.reset_peak_memory_stats(self._device)
        self._earlier_peak = self.live

    @contextmanager
    def running(self) -> Iterator[AllocatorMeter]:
        self.reset_peak()
        self._open_meters.append(self)
        try:
            yield self
        finally:
            self._open_meters.remove(self)
            self._earlier_peak, self._final = self.peak, self.live
