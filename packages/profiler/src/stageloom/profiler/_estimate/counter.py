"""Adds up one block's kernels and tensors, as Megatron divides them among tensor ranks."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from stageloom.profiler._estimate.recipe import Recipe
from stageloom.profiler._estimate.roofline import Roofline
from stageloom.profiler._estimate.shape import Projection, Shape
from stageloom.profiler._network import Link, exposed
from stageloom.profiler._profile import BlockProfile, Setting
from stageloom.schedules import Saving

# Bytes a parameter: zero the fp32 gradient, take its norm, and clip it.
_GRADIENT_TRAFFIC = 4 + 4 + 8
#: Bytes a parameter: the optimizer's state, and what its step reads and writes.
_UPDATES = {"adamw": (8, 28), "adamw-8bit": (2 + 8 / 256, 16), "sgd": (4, 32), "muon": (4, 48)}
_NEWTON_SCHULZ_STEPS = 5
_COPY_BACK, _UNSCALE = 6, 8
#: For the host to queue one operator, which a small block waits for. Its backward has two.
_HOST_SECONDS = 25e-6
#: A weight's bytes when packed, with its share of the scales, and those that unpacking it moves before the last write.
_PACKED = {"nf4": (0.5 + 4 / 64, 0.6), "fp4": (0.5 + 4 / 64, 0.6), "int8": (1, 9)}
LORA_TARGETS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")


class Linear(NamedTuple):
    """A linear layer's three times, and the bytes of its input that it keeps."""

    forward: float
    input_gradient: float
    weight_gradient: float
    kept: float


class BlockCounter:
    """One block's sums. `passes` are reads and writes of a whole tensor."""

    def __init__(self, shape: Shape, setting: Setting, roofline: Roofline, link: Link, recipe: Recipe) -> None:
        self.shape, self.setting, self.roofline, self.recipe = shape, setting, roofline, recipe
        self.tokens = setting.micro_batch * setting.sequence_length * recipe.sequences / setting.context
        self.ways, self.width, self.software = setting.tensor, roofline.width, recipe.software
        #: One device's part of the hidden state between the tensor-parallel regions.
        self.hidden = self.tokens * shape.hidden / (self.ways if setting.sequence_parallel else 1)
        self.all_reduce = link.all_reduce(self.tokens * shape.hidden * self.width, self.ways)
        self.trained, self.weights, self.operators = 0.0, 0.0, 0
        self.sums: dict[str, float] = defaultdict(float)
        self.transient, self.unpacked, self.unpacked_experts = self.hidden * self.width, 0.0, 0.0

    def add(self, **amounts: float) -> None:
        self.operators += bool(amounts.get("forward"))
        for name, amount in amounts.items():
            self.sums[name] += amount

    def parameters(self, count: float, *, trained: bool | None = None) -> None:
        """By default, they are trained unless there are adapters."""
        self.weights += count * self.width
        self.trained += count * (not self.recipe.lora_rank if trained is None else trained)

    def elementwise(self, elements: float, forward: float, backward: float, kept: float = 0) -> float:
        """Returns the forward's time."""
        seconds = self.roofline.passes(forward, elements)
        self.add(forward=seconds, backward_input=self.roofline.passes(backward, elements))
        self.add(activation=kept * elements * self.width)
        return seconds

    def linear(
        self, projection: Projection, *, experts: int = 1, rows: float | None = None, routed: bool = False
    ) -> Linear:
        """One with no `parts`, such as the head or a router, is never adapted, quantised or in fp8."""
        recipe, product = self.recipe, self.roofline.product
        inputs = projection.inputs / (self.ways if projection.divided == "inputs" else 1)
        outputs = projection.outputs / (self.ways if projection.divided == "outputs" else 1)
        before, ranks = (self.weights, self.trained), self.setting.expert if routed else 1
        rows, fp8 = (rows or self.tokens) / experts, recipe.dtype == "fp8" and bool(projection.parts)
        forward = product(rows, inputs, outputs, experts, fp8=fp8)
        for_input, for_weight = product(rows, outputs, inputs, experts, fp8=fp8), 0.0
        # Under sequence parallelism, the side that is whole is kept in parts and gathered again.
        whole = self.ways if self.setting.sequence_parallel else 1
        size_in = experts * rows * inputs / (1 if projection.divided == "inputs" else whole)
        size_out = experts * rows * outputs / (1 if projection.divided == "outputs" else whole)
        width, count, adapted = 1 if fp8 else self.width, experts * inputs * outputs, self._adapted(projection)
        if fp8:  # Each operand is read, and written in 8 bits as it is and transposed.
            forward += self.roofline.passes(2, size_in)
            for_input += self.roofline.passes(2, size_out)
        if recipe.quantize and projection.parts:
            packed, traffic = _PACKED[recipe.quantize]
            unpacking = self.roofline.stream(count * (traffic + self.width))
            forward, for_input = forward + unpacking, for_input + unpacking
            self.weights += count * packed + 4 * experts * outputs * (recipe.quantize == "int8")
            if experts > 1:  # One module holds all their matrices, and unpacks them together.
                self.unpacked_experts += count * self.width
            largest = max(size for _, size in projection.parts) / projection.outputs
            self.unpacked = max(self.unpacked, self.unpacked_experts, count * largest * self.width)
        else:
            self.parameters(count)
        if ranks > 1:  # Their adapters stay whole.
            self.add(expert_weights=self.weights - before[0], expert_gradients=4 * (self.trained - before[1]))
        if not recipe.lora_rank:
            fused = routed or not projection.parts
            for size in [projection.outputs] if fused else [size for _, size in projection.parts]:
                self._matrices(
                    experts / (self.ways if projection.divided else 1),
                    projection.inputs,
                    size,
                    is_hidden=bool(projection.parts),
                )
            for_weight = product(inputs, rows, outputs, experts, sums=True, fp8=fp8)
            # From its I to its W, a Pipeline holds the side that it has gathered.
            factors = (
                experts * rows * (inputs + outputs) if recipe.is_ours and projection.divided else size_in + size_out
            )
            self.add(weight_stash=factors * width)
        for share in adapted:
            # An adapter's gradients are smaller than their factors, so they are made at once.
            rank, own = recipe.lora_rank, share * outputs
            thin = product(rows, inputs, rank, experts) + product(rows, own, rank, experts)
            forward, for_input = forward + thin, for_input + 2 * thin
            self.parameters(ranks * experts * rank * (inputs + own), trained=True)
            for side in (inputs, own):
                self._matrices(ranks * experts, rank, side, is_hidden=not routed)
            self.add(activation=experts * rows * rank * self.width, weight_stash=4 * experts * rank * (inputs + own))
            if recipe.lora_dropout:  # Each keeps a copy of its own, and a mask.
                self.elementwise(size_in, 2.5, 6.5, kept=1 + 1 / self.width)
        kept = size_in * width * (not recipe.lora_rank or (bool(adapted) and not recipe.lora_dropout))
        self.add(forward=forward, backward_input=for_input, backward_weight=for_weight, activation=kept)
        self.operators += 2 * len(adapted)
        self.transient = max(self.transient, experts * rows * (inputs + outputs) * self.width)
        return Linear(forward, for_input, for_weight, kept)

    def _matrices(self, count: float, rows: float, columns: float, *, is_hidden: bool) -> None:
        """Trained ones, of which this rank has `count` in all. Muon and the 8-bit AdamW leave the rest to AdamW."""
        name, (short, long) = self.recipe.optimizer, sorted((rows, columns))
        if name == "adamw-8bit" or (name == "muon" and is_hidden):
            self.add(matrices=count * rows * columns)
        if name == "muon" and is_hidden:  # It works in bf16, whatever the run's dtype.
            product, stack = replace(self.roofline, width=2).product, max(1, count)
            sizes = (long, short), (short, short), (short, long)
            self.add(
                orthogonalizing=_NEWTON_SCHULZ_STEPS
                * count
                / stack
                * sum(product(short, *each, stack) for each in sizes)
            )

    def _adapted(self, projection: Projection) -> list[float]:
        """Each adapted part's share of the outputs. With a target that is not known, all are taken to be adapted."""
        targets = self.recipe.lora_targets
        every = not targets or not set(targets) <= set(LORA_TARGETS)
        shares = [size / projection.outputs for name, size in projection.parts if every or name in targets]
        return shares if self.recipe.lora_rank else []

    def enter_region(self, first: Linear) -> None:
        """Into a tensor-parallel region. The first product may hide the backward's traffic, unless split."""
        gather = self.all_reduce / 2 if self.setting.sequence_parallel else 0
        reduce = self.all_reduce - gather
        left = self._exposed("backward", reduce, first.weight_gradient)
        left += self._exposed("backward", gather, first.input_gradient)
        self.add(forward=self._exposed("forward", gather, first.forward), backward_input=left)
        self.add(split_overhead=max(0, self.all_reduce - left))

    def leave_region(self, last: Linear | None = None) -> None:
        gather = self.all_reduce / 2 if self.setting.sequence_parallel else 0
        forward, backward = last[:2] if last and gather else (0, 0)
        self.add(forward=self._exposed("forward", self.all_reduce - gather, forward))
        self.add(backward_input=self._exposed("forward", gather, backward))

    def _exposed(self, overlap: str, traffic: float, product: float) -> float:
        beside = product if overlap in self.software.overlaps else 0
        return exposed(traffic, beside, self.roofline.efficiency.contention)

    def norm(self) -> float:
        """torch has one kernel for a LayerNorm. An RMSNorm that is written out goes through fp32, step by step."""
        self.parameters(self.shape.hidden)
        if "norm" in self.software.fused or not self.shape.gated:
            return self.elementwise(self.hidden, 2, 5, kept=1)
        return self.elementwise(self.hidden, 18, 40, kept=3)

    def residual(self) -> None:
        mask = self.shape.residual_dropout / self.width
        self.elementwise(self.hidden, 3 + mask, 3 + (2 + mask) * bool(mask), kept=mask)

    def profile(
        self, *, hands_on: bool = True, savings: Sequence[Saving] = (), unread: float = 0, mlp: Saving | None = None
    ) -> BlockProfile:
        """`unread` is the time of the forward's end, whose results no backward reads."""
        narrow, sums = self.width < 4, self.sums
        own = self.trained if self.recipe.optimizer == "sgd" else sums["matrices"]
        pairs = zip(_UPDATES[self.recipe.optimizer], _UPDATES["adamw"], strict=True)
        state, traffic = (own * its + (self.trained - own) * usual for its, usual in pairs)
        traffic += self.trained * (_GRADIENT_TRAFFIC + _COPY_BACK * narrow + _UNSCALE * (self.recipe.dtype == "fp16"))
        queueing, transient = self.operators * _HOST_SECONDS, self.transient + self.unpacked
        forward = max(sums["forward"], queueing)
        rebuild = forward * (1 - unread / sums["forward"]) if self.software.stops_early else None
        return BlockProfile(
            forward=forward * (1 + self.recipe.live_reference),
            backward_input=max(sums["backward_input"], 2 * queueing - sums["backward_weight"]),
            backward_weight=sums["backward_weight"],
            split_overhead=sums["split_overhead"],
            recompute=forward if rebuild is None else rebuild,
            rebuild=rebuild,
            savings=tuple(each for each in savings if each.bytes),
            mlp=mlp,
            optimizer=self.roofline.stream(traffic) + sums["orthogonalizing"] if self.trained else 0,
            weights=self.weights,
            gradients=self.trained * 4,
            deferred_gradients=self.trained * 4,
            expert_weights=sums["expert_weights"],
            expert_gradients=sums["expert_gradients"],
            dispatched=sums["dispatched"],
            attended=sums["attended"],
            optimizer_state=state + self.trained * 4 * narrow,
            activation=sums["activation"],
            weight_stash=sums["weight_stash"],
            output=self.hidden * self.width * hands_on,
            transient_forward=transient,
            transient_backward=transient,
            transient_input=transient + sums["weight_stash"] / 2,
        )
