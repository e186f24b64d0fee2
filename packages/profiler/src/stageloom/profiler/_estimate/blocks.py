"""A decoder's blocks, kernel by kernel, as Megatron divides them among tensor ranks."""

from __future__ import annotations

from collections import defaultdict

from stageloom.profiler._estimate.roofline import Roofline
from stageloom.profiler._estimate.shape import Layer, Projection, Shape
from stageloom.profiler._network import Link
from stageloom.profiler._profile import BlockProfile, Setting

# Bytes a parameter: zero the fp32 gradient, take its norm, clip it, and run Adam on it and three fp32 tensors.
_UPDATE_TRAFFIC = 4 + 4 + 8 + 28
_COPY_BACK, _UNSCALE = 6, 8
_SIDES = ("inputs", "outputs")


class BlockCounter:
    """Adds up one block's kernels and tensors. `passes` are reads and writes of a whole tensor."""

    def __init__(self, shape: Shape, setting: Setting, roofline: Roofline, link: Link, dtype: str) -> None:
        self.shape, self.setting, self.roofline, self.dtype = shape, setting, roofline, dtype
        self.tokens, self.ways, self.width = (
            setting.micro_batch * setting.sequence_length,
            setting.tensor,
            roofline.width,
        )
        #: One device's part of the hidden state between the tensor-parallel regions.
        self.hidden = self.tokens * shape.hidden / (self.ways if setting.sequence_parallel else 1)
        self.all_reduce = link.all_reduce(self.tokens * shape.hidden * self.width, self.ways)
        self.parameters = 0.0
        self.sums: dict[str, float] = defaultdict(float)
        self.transient = self.hidden * self.width

    def add(self, **amounts: float) -> None:
        for name, amount in amounts.items():
            self.sums[name] += amount

    def elementwise(self, elements: float, forward: float, backward: float, kept: float = 0) -> None:
        passes = self.roofline.passes
        self.add(forward=passes(forward, elements), backward_input=passes(backward, elements))
        self.add(activation=kept * elements * self.width)

    def linear(self, projection: Projection, *, experts: int = 1, rows: float | None = None) -> tuple[float, float]:
        """Returns the times of its input gradient and its weight gradient."""
        inputs, outputs = (
            getattr(projection, side) / (self.ways if projection.divided == side else 1) for side in _SIDES
        )
        rows, product = (rows or self.tokens) / experts, self.roofline.product
        backward = product(rows, outputs, inputs, experts), product(inputs, rows, outputs, experts, accumulates=True)
        self.add(
            forward=product(rows, inputs, outputs, experts), backward_input=backward[0], backward_weight=backward[1]
        )
        # Under sequence parallelism, the side that is whole is kept in parts and gathered again.
        whole = self.ways if self.setting.sequence_parallel else 1
        kept_in = experts * rows * inputs / (1 if projection.divided == "inputs" else whole) * self.width
        kept_out = experts * rows * outputs / (1 if projection.divided == "outputs" else whole) * self.width
        self.add(activation=kept_in, weight_stash=kept_in + kept_out)
        self.transient = max(self.transient, experts * rows * (inputs + outputs) * self.width)
        self.parameters += experts * inputs * outputs
        return backward

    def enter_region(self, input_gradient: float, weight_gradient: float) -> None:
        """Into a tensor-parallel region. Its first product's gradients hide the backward's traffic, unless split."""
        gather = self.all_reduce / 2 if self.setting.sequence_parallel else 0
        reduce = self.all_reduce - gather
        hidden = min(reduce, weight_gradient)
        self.add(forward=gather, backward_input=reduce - hidden + max(0, gather - input_gradient))
        self.add(split_overhead=hidden + min(gather, input_gradient))

    def leave_region(self) -> None:
        gather = self.all_reduce / 2 if self.setting.sequence_parallel else 0
        self.add(forward=self.all_reduce - gather, backward_input=gather)

    def norm(self) -> None:
        self.elementwise(self.hidden, 2, 5, kept=1)
        self.parameters += self.shape.hidden

    def residual(self) -> None:
        mask = self.shape.residual_dropout / self.width
        self.elementwise(self.hidden, 3 + mask, 3 + (2 + mask) * bool(mask), kept=mask)

    def profile(self, *, hands_on: bool = True) -> BlockProfile:
        narrow = self.width < 4
        traffic = _UPDATE_TRAFFIC + _COPY_BACK * narrow + _UNSCALE * (self.dtype == "fp16")
        sums: dict[str, float] = {"backward_weight": 0, **self.sums}
        return BlockProfile(
            **sums,  # type: ignore[arg-type]
            recompute=sums["forward"],
            optimizer=self.roofline.stream(self.parameters * traffic),
            weights=self.parameters * self.width,
            gradients=self.parameters * 4,
            deferred_gradients=self.parameters * 4,
            optimizer_state=self.parameters * (12 if narrow else 8),
            output=self.hidden * self.width * hands_on,
            transient_forward=self.transient,
            transient_backward=self.transient,
            transient_input=self.transient + sums.get("weight_stash", 0) / 2,
        )


def embedding(counter: BlockCounter) -> BlockProfile:
    whole = counter.tokens * counter.shape.hidden
    counter.parameters += counter.shape.vocabulary * counter.shape.hidden / counter.ways
    counter.add(
        forward=counter.roofline.passes(2, whole), backward_input=0, weight_stash=counter.hidden * counter.width
    )
    counter.add(backward_weight=counter.roofline.stream(whole * (counter.width + 8)), activation=8 * counter.tokens)
    counter.leave_region()
    return counter.profile()


def layer(counter: BlockCounter, kind: Layer, attention: str) -> BlockProfile:
    shape = counter.shape
    counter.norm()
    counter.enter_region(*[counter.linear(projection) for projection in shape.projections][-1])
    if shape.rotary:
        counter.elementwise(counter.tokens * (shape.heads + shape.key_heads) * shape.key_size / counter.ways, 2, 2)
    _attention(counter, kind.window, attention)
    counter.linear(Projection(shape.heads * shape.value_size, shape.hidden, "inputs"))
    counter.leave_region()
    counter.residual()
    counter.norm()
    if kind.experts:
        rows = counter.tokens * shape.chosen_experts
        counter.linear(Projection(shape.hidden, shape.experts, None))
        counter.elementwise(rows * shape.hidden, 4, 4, kept=1)  # sorting the tokens by expert, and back
        counter.enter_region(*_mlp(counter, shape.expert_intermediate, shape.experts, rows))
        if shape.shared_intermediate:
            _mlp(counter, shape.shared_intermediate, 1, counter.tokens)
    else:
        counter.enter_region(*_mlp(counter, shape.intermediate, 1, counter.tokens))
    counter.leave_region()
    counter.residual()
    return counter.profile()


def head(counter: BlockCounter) -> BlockProfile:
    counter.norm()
    counter.enter_region(*counter.linear(Projection(counter.shape.hidden, counter.shape.vocabulary, "outputs")))
    logits, wide = counter.tokens * counter.shape.vocabulary / counter.ways, 4 / counter.width
    counter.elementwise(logits, 1 + 4 * wide, 1 + 3 * wide, kept=wide)  # the loss, in fp32
    return counter.profile(hands_on=False)


def _mlp(counter: BlockCounter, size: int, experts: int, rows: float) -> tuple[float, float]:
    hidden, inputs = counter.shape.hidden, 1 + counter.shape.gated
    first = counter.linear(Projection(hidden, inputs * size, "outputs"), experts=experts, rows=rows)
    counter.elementwise(rows * size / counter.ways, inputs + 1, 2 * inputs + 1, kept=inputs)
    counter.linear(Projection(size, hidden, "inputs"), experts=experts, rows=rows)
    return first


def _attention(counter: BlockCounter, window: int | None, mode: str) -> None:
    shape, length, roofline = counter.shape, counter.setting.sequence_length, counter.roofline
    heads = counter.setting.micro_batch * shape.heads / counter.ways
    width = shape.heads * shape.key_size + shape.key_heads * (shape.key_size + shape.value_size)
    inputs, outputs = counter.tokens * width / counter.ways, heads * length * shape.value_size
    counter.add(activation=inputs * counter.width)
    if mode == "flash":
        reach = min(window or length, length)
        operations = 2 * heads * (length - reach / 2) * reach * (shape.key_size + shape.value_size)
        # The backward has five products to the forward's two, since it computes the scores again.
        counter.add(forward=roofline.attention(operations, inputs + outputs), activation=4 * heads * length)
        counter.add(backward_input=roofline.attention(2.5 * operations, 2 * (inputs + outputs)))
        return
    scores, mask = heads * length**2, shape.attention_dropout / counter.width
    dropout = (2 + mask) * bool(mask)
    products = sum(roofline.product(length, size, length, heads) for size in (shape.key_size, shape.value_size))
    forward = products + roofline.passes(2 + dropout, scores)
    kept = scores * counter.width * (1 + (1 + mask) * bool(mask))
    counter.add(forward=forward, backward_input=2 * products + roofline.passes(3 + dropout, scores))
    counter.elementwise(inputs + outputs, 2 * outputs / (inputs + outputs), 2)  # heads are moved in and out of place
    counter.transient += scores * counter.width
    if mode == "selective":
        counter.add(backward_input=forward)
        counter.transient += kept
    else:
        counter.add(activation=kept)
