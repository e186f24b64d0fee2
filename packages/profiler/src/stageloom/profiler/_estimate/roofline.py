"""How long a device takes over one kernel."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from stageloom.profiler._estimate.devices import Device
from stageloom.profiler._network import Link, Network

#: The outputs that one processor computes at a time.
_TILE = 256 * 128
# Where a sheet leaves them out, as shares of its peak: about those of the A100 and the H100.
_USUAL_MATMUL_SHARE, _USUAL_ATTENTION_SHARE = 0.83, 0.55


class Efficiency(NamedTuple):
    """The shares of a sheet's rates that training gets. These are all of the estimate's fitted constants."""

    compute: float
    #: Of memory and of links. The published runs cannot tell the two apart.
    bandwidth: float


#: From benchmarks/estimate_fit.py.
FITTED = Efficiency(compute=1.0, bandwidth=0.85)


@dataclass(frozen=True)
class Roofline:
    """A kernel's time on a device, from its arithmetic and its memory traffic."""

    device: Device
    efficiency: Efficiency
    #: The bytes of a weight or an activation.
    width: int

    @property
    def network(self) -> Network:
        device, share = self.device, self.efficiency.bandwidth
        return Network(
            devices_per_node=device.devices_per_node,
            within_node=Link.of(share * device.within_node_bandwidth, latency=device.within_node_latency),
            between_nodes=Link.of(share * device.between_nodes_bandwidth, latency=device.between_nodes_latency),
        )

    def stream(self, size: float) -> float:
        """A kernel that only reads and writes this many bytes."""
        return self.device.kernel_latency + size / (self.device.memory_bandwidth * self.efficiency.bandwidth)

    def passes(self, count: float, elements: float) -> float:
        return self.stream(count * elements * self.width)

    def product(
        self, rows: float, inner: float, columns: float, batch: float = 1, *, accumulates: bool = False
    ) -> float:
        """Its arithmetic, on average half a wave of idle processors, and one pass over its operands.

        A weight gradient `accumulates`: it reads and writes its result in fp32.
        """
        outputs = batch * rows * columns
        padded = outputs + min(outputs, self.device.processors * _TILE / 2)
        traffic = batch * inner * (rows + columns) * self.width + outputs * (8 if accumulates else self.width)
        rate = self._product_rate(self.width) * self.efficiency.compute
        return 2 * padded * inner / rate + self.stream(traffic)

    def attention(self, operations: float, elements: float) -> float:
        narrow = self.device.attention_flops or _USUAL_ATTENTION_SHARE * self.device.peak_flops
        rate = narrow * self._product_rate(self.width) / self._product_rate(2) * self.efficiency.compute
        return operations / rate + self.passes(1, elements)

    def _product_rate(self, width: int) -> float:
        device = self.device
        if width > 2:
            return _USUAL_MATMUL_SHARE * (device.fp32_flops or device.peak_flops / 16)
        return device.matmul_flops or _USUAL_MATMUL_SHARE * device.peak_flops
