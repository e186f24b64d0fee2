"""What a device has to offer. Only an implementation of these protocols names a device."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from collections.abc import Collection, Iterable, Mapping, Sequence
    from contextlib import AbstractContextManager

    import torch
    from torch import Tensor
    from torch._C._distributed_c10d import Store

    from stageloom.core._channel import Channel
    from stageloom.core.devices._host_copies import HostCopier
    from stageloom.core.devices._kernels import Groups
    from stageloom.core.devices._softmax import SlicedSoftmax


class Kernels(Protocol):
    """The products of a linear layer and an embedding. Called with autograd and autocast off.

    A weight is `[out, in]`, and may be the transpose of a contiguous matrix. Derive yours from `TorchKernels`.
    """

    def linear(self, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """`inputs @ weight.T + bias`, for `inputs` of shape `[rows, in]`."""

    def input_gradient(self, gradient: Tensor, weight: Tensor) -> Tensor:
        """`gradient @ weight`, for `gradient` of shape `[rows, out]`."""

    def lora_linear(self, inputs: Tensor, weight: Tensor, bias: Tensor | None, low: Tensor, up: Tensor) -> Tensor:
        """`linear(inputs, weight, bias) + low @ up.T`, for a narrow `low`."""

    def lora_input_gradient(self, gradient: Tensor, weight: Tensor, low: Tensor, down: Tensor) -> Tensor:
        """`gradient @ weight + low @ down`, for a narrow `low`."""

    def new_gradient(self, weight: Tensor) -> Tensor:
        """Zeros to add the weight's gradient to, with its layout and in its `grad_dtype`."""

    def add_weight_gradient(self, into: Tensor, gradient: Tensor, inputs: Tensor) -> None:
        """`into += gradient.T @ inputs`. `into` may have a wider dtype than the factors."""

    def grouped_linear(self, inputs: Tensor, weights: Tensor, groups: Groups) -> Tensor:
        """`inputs[rows] @ weights[group].T` for each group, as one matrix. `weights` is `[groups, out, in]`."""

    def add_grouped_weight_gradient(self, into: Tensor, gradient: Tensor, inputs: Tensor, groups: Groups) -> None:
        """`into[group] += gradient[rows].T @ inputs[rows]`, in a repeatable order. `into` may have a wider dtype."""

    def add_embedding_gradient(self, into: Tensor, gradient: Tensor, indices: Tensor) -> None:
        """`into[indices[i]] += gradient[i]`, in a repeatable order. `into` may have a wider dtype."""


class Mark(Protocol):
    """A moment on the device's own timeline."""

    def seconds_since(self, earlier: Mark) -> float:
        """Waits until the device has passed both marks."""


class MemoryMeter(Protocol):
    """Bytes of this process's tensors on the device, those made before the meter included."""

    @property
    def live(self) -> int: ...

    @property
    def peak(self) -> int: ...

    def reset_peak(self) -> None: ...


class Backend(Protocol):
    """One kind of device. An entry point in the group `stageloom.backends` names a class that takes no arguments.

    It may name a function instead, which can raise `BackendError` before it imports what the machine lacks.
    The class must derive from `stageloom.core.devices.TorchOperators`, where any member that is added gets a default.
    """

    @property
    def name(self) -> str: ...

    @property
    def priority(self) -> int:
        """Of the backends that can run, the highest is chosen. The CPU's is 0.

        It must be above 0 for any device but the host. Ties go to the first name in the alphabet.
        """

    @property
    def device(self) -> torch.device:
        """This rank's device."""

    @property
    def process_group_backend(self) -> str:
        """What to pass to `torch.distributed.init_process_group`."""

    @property
    def dtypes(self) -> Collection[torch.dtype]:
        """The floating-point types that the device computes in."""

    def unavailable(self) -> str | None:
        """Why the backend cannot run on this machine, or None if it can."""

    def describe(self) -> str:
        """The hardware, in a few words."""

    def device_count(self) -> int:
        """How many accelerators this machine shows. It is 0 where ranks compute on the host. Claims nothing."""

    def claim(self, local_rank: int, local_ranks: int) -> None:
        """Take this rank's share of the machine: its device, or its cores."""

    def synchronize(self) -> None: ...

    def mark(self) -> Mark:
        """Record the present moment without blocking the host."""

    def seed(self, seed: int) -> None:
        """Seed the host's generator and the device's. Called for every block, so it has to be cheap."""

    def random_state(self) -> tuple[Tensor, ...]:
        """The state of every generator that `seed` sets."""

    def set_random_state(self, state: tuple[Tensor, ...]) -> None: ...

    def make_deterministic(self) -> None:
        """Have torch, in this whole process, take only kernels that repeat to the bit. Call it before any work."""

    def track_memory(self) -> AbstractContextManager[MemoryMeter]:
        """Count tensor bytes while the context is open. Contexts may nest. Outside one, counting costs nothing."""

    def memory_capacity(self) -> int:
        """The bytes that this rank's tensors can take now: what is free, and what they hold already."""

    def workspace_bytes(self) -> int:
        """Have the device's libraries take the workspaces that they keep, and count those that a meter sees."""

    def expect_memory(self, peak: int) -> None:
        """This rank's tensors will take up to `peak` bytes. If that is tight, an allocator may trade speed for room."""

    def release_memory(self) -> None:
        """Give back what the allocator has cached. It may wait for the device, so no step calls it."""

    def host_copier(self) -> HostCopier:
        """A new copier from the device to host memory that the caller owns."""

    def sliced_softmax(self) -> SlicedSoftmax:
        """What the trainer's head does to each slice of its logits."""

    def is_out_of_memory(self, error: BaseException) -> bool: ...

    def open_channel(self, store: Store, *, sending: bool, timeout: float) -> Channel:
        """Connect to the one other rank that opens the other end on `store`, within `timeout` seconds.

        Blocks until both have called it, so ranks must open their channels in one order. Transfers never time out.
        """

    def tune_kernels(self, dtypes: Collection[torch.dtype]) -> dict[str, str]:
        """Measure the candidate kernels for these dtypes and name the fastest. The result can be stored as JSON.

        A pipeline passes a mapping, from each dtype to the shapes of the weight matrices that it has in it.
        """

    def kernels(self, choices: Mapping[str, str]) -> Kernels:
        """The kernels that `choices` names. What it leaves out is torch's default, so `{}` is plain torch."""

    def clear_overflow(self) -> None:
        """Forget earlier overflows. Call it before a step whose gradients `found_overflow` will judge."""

    def found_overflow(self, tensors: Iterable[Tensor]) -> Tensor:
        """One float32 on the device, nonzero if a value is not finite or the hardware has flagged an overflow."""

    def adamw_options(self) -> dict[str, Any]:
        """The keywords that make `torch.optim.AdamW` fastest here."""

    def attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        *,
        mask: Tensor | None = None,
        causal: bool = False,
        scale: float | None = None,
        dropout: float = 0.0,
    ) -> Tensor:
        """Differentiable attention on `[batch, heads, sequence, dim]`. Keys and values may have fewer heads.

        The arguments mean what they do in `scaled_dot_product_attention`, but `mask` and `causal` may be combined.
        """

    def varlen_attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        lengths: Sequence[Sequence[int]] | None = None,
        *,
        window: int | None = None,
        scale: float | None = None,
        dropout: float = 0.0,
    ) -> Tensor:
        """Causal self-attention within packed documents, on the shapes that `attention` takes.

        `lengths` has those of each row's documents, and the rest of a row continues its last. With None a row is one
        document. A token sees at most `window` tokens, itself included.

        Every layer passes the same lengths again, so an implementation should cache what it copies to the device.
        """

    def prefix_attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        groups: Sequence[Sequence[int]],
        *,
        window: int | None = None,
        scale: float | None = None,
        dropout: float = 0.0,
    ) -> Tensor:
        """Causal self-attention on one row whose answers share their prompts, on the shapes that `attention` takes.

        Each group has the lengths of a prompt and then of its answers, if any, and together they fill the row. An
        answer sees its prompt and itself, as if it came straight after the prompt. `window` counts in that way too.
        """

    def expect_varying_shapes(self) -> None:
        """Have torch, in this whole process, avoid kernels that are planned or compiled for each new shape."""

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        """`weight * x / sqrt(mean(x ** 2) + eps)` over the last dimension, with the mean in at least float32."""

    def swiglu(self, gate: Tensor, up: Tensor) -> Tensor:
        """`silu(gate) * up`."""

    def rotary(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """`x * cos + cat(-x2, x1) * sin`, where x1 and x2 are the halves of the last dimension, in the promoted dtype.

        `x` is `[batch, heads, sequence, dim]` with any strides. `cos` and `sin` are `[batch or 1, sequence, dim]`, and
        their halves may differ.
        """
