"""The transforms and the losses, wired together."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn

from stageloom.core import Step, UsageError, current_step
from stageloom.hiddens._codebook import Codebook
from stageloom.hiddens._loss import BaseHiddenLoss
from stageloom.hiddens._options import WrongTypeError, choice, flag, number, text
from stageloom.hiddens._schedule import WeightSchedule
from stageloom.hiddens._tensors import MASK, Values, cleared, example_means, mask_of, shape_of, swapped, wide
from stageloom.hiddens._transform import BaseHiddenTransform, Diagnostics, title
from stageloom.hiddens._updates import UpdateWatch
from stageloom.hiddens._wiring import ENC_OUTPUT, check_wiring

Member = TypeVar("Member", bound=nn.Module)


class HiddensModule(nn.Module):
    """Applies transforms to an encoder's output, and losses to what they give.

    Activations are [sequence, batch, hidden], or with `batch_first` [batch, sequence, hidden]. The mask is
    [batch, sequence] in both, and positive where a position is real. Padding reaches no loss and no gradient, so it may
    hold NaN, and outputs at padded positions have no meaning.

    Args:
        hidden_transforms: Each adds its outputs, in order, to a dict that starts with `hiddens` and `hiddens_mask`.
        hidden_loss_transforms: The losses on that dict's entries.
        enc_output_name: The entry that becomes `enc_output`, in the dtype of `hiddens`.
        tokens_loss_weight: It is only returned, for the caller's token loss.
        loss_prefix: Starts the key of each entry of each loss, as in `hiddens_NAME_KEY`.
        reduction: "mean" is over the examples that have a real position. "sum" is NeMo's.
        batch_first: Every entry of two or more axes but the mask is then transposed for the transforms and losses.
    """

    def __init__(
        self,
        hidden_transforms: Iterable[BaseHiddenTransform] = (),
        hidden_loss_transforms: Iterable[BaseHiddenLoss] = (),
        enc_output_name: str = "hiddens",
        tokens_loss_weight: float = 1.0,
        loss_prefix: str | None = "hiddens_",
        *,
        reduction: str = "mean",
        batch_first: bool = False,
    ) -> None:
        super().__init__()
        transforms = _members("hidden_transforms", hidden_transforms, BaseHiddenTransform)
        losses = _members("hidden_loss_transforms", hidden_loss_transforms, BaseHiddenLoss)
        self.enc_output_name = text("enc_output_name", enc_output_name)
        self.tokens_loss_weight = number("tokens_loss_weight", tokens_loss_weight, 0)
        self.loss_prefix = "" if loss_prefix in (None, "") else text("loss_prefix", loss_prefix)
        self.reduction = choice("reduction", reduction, ("mean", "sum"))
        self.batch_first = flag("batch_first", batch_first)
        self._outdated = check_wiring(transforms, losses, enc_output_name)
        for loss in losses:
            loss.reduction = self.reduction
        self.hidden_transforms = nn.ModuleList(transforms)
        self.hidden_loss_transforms = nn.ModuleList(losses)
        # Our own members clear what they read, and more cheaply.
        self._is_ours = all(type(each).__module__.startswith("stageloom.hiddens._") for each in (*transforms, *losses))
        self._clears_input = enc_output_name == "hiddens" or not self._is_ours
        self._is_in_pipeline = False
        needs_steps = any(isinstance(part, Codebook | WeightSchedule) for part in self.modules())
        #: Until the first `step()`, if one is needed.
        self._unstepped = UpdateWatch() if needs_steps else None

    @property
    def hidden_outputs(self) -> list[str]:
        return list(
            dict.fromkeys(["hiddens", MASK, *(name for each in self._transforms for name in each.output_names)])
        )

    @property
    def loss_inputs(self) -> list[str]:
        return list(dict.fromkeys(name for loss in self._losses for name in loss.input_names))

    def forward(
        self,
        hiddens: Tensor | Mapping[str, Any],
        hiddens_mask: Tensor | None = None,
        batch_data: Any = None,
        *,
        examples: Tensor | float | None = None,
    ) -> Values:
        """The transforms' outputs and the losses, in one dict. Without a mask, every position is real."""
        inputs = dict(hiddens) if isinstance(hiddens, Mapping) else {"hiddens": hiddens}
        if hiddens_mask is not None:
            inputs[MASK] = hiddens_mask
        elif MASK not in inputs:
            inputs[MASK] = self._full_mask(inputs.get("hiddens"))
        given = inputs[MASK]
        if self._is_ours:  # They all want it as booleans. A user's class gets it as it came.
            inputs[MASK] = mask_of(inputs)
        outputs = self.apply_hidden_transforms(inputs, batch_data)
        outputs |= self.apply_loss_transforms(outputs, batch_data, examples=examples)
        if self._is_ours:
            outputs[MASK] = given if outputs[MASK] is inputs[MASK] else outputs[MASK].to(given.dtype)
        return outputs

    def apply_hidden_transforms(self, inputs: Mapping[str, Any], batch_data: Any = None) -> Values:
        """`inputs` has `hiddens` and `hiddens_mask`. The result adds each transform's outputs, and `enc_output`."""
        if not isinstance(inputs, Mapping):
            raise WrongTypeError(f"inputs must be a dict with hiddens and {MASK}, not {shape_of(inputs)}")
        self._count_call()
        outputs = self._turned(inputs)
        given = outputs.get("hiddens")
        if self._clears_input and given is not None and MASK in outputs:
            outputs["hiddens"] = cleared(outputs, "hiddens")
        for transform in self._transforms:
            try:
                outputs.update(transform.transform(outputs, batch_data=batch_data))
            except UsageError as error:
                raise _within(transform, error) from None
        output = outputs[self.enc_output_name]
        # Latents are fp32, and the decoder expects what the encoder gave.
        is_activation = given is not None and isinstance(output, Tensor) and output.is_floating_point()
        outputs[ENC_OUTPUT] = output.to(given.dtype) if is_activation and given is not None else output
        return self._turned(outputs)

    def apply_loss_transforms(
        self, outputs: Mapping[str, Any], batch_data: Any = None, *, examples: Tensor | float | None = None
    ) -> Values:
        """Each loss's entries under its name, `hiddens_loss`, and `tokens_loss_weight`.

        `examples` is what the mean divides by, in place of this call's own count. To accumulate, pass the step's.
        """
        found: Values = {}
        outputs, weighted = self._turned(outputs), []
        for loss in self._losses:
            try:
                entries = dict(loss.loss(outputs, batch_data=batch_data))
            except UsageError as error:
                raise _within(loss, error) from None
            weighted.append(entries.pop("weighted_loss"))
            prefix = f"{self.loss_prefix}{loss.name}_" if loss.name else self.loss_prefix
            if clashes := [prefix + key for key in entries if prefix + key in found]:
                raise UsageError(f"{title(loss)} gives duplicate keys: {', '.join(clashes)}. Rename it.")
            found.update((prefix + key, value) for key, value in entries.items())
        total = sum(weighted[1:], weighted[0]) if weighted else _zero(outputs)
        if examples is not None and self.reduction == "mean" and weighted:
            # A step without examples has a loss of zero, as it has without `examples`.
            total = total * mask_of(outputs).any(1).sum() / (examples + (examples == 0))
        found[f"{self.loss_prefix}loss"] = total
        found["tokens_loss_weight"] = total.new_full((), self.tokens_loss_weight)
        return found

    @torch.no_grad()
    def diagnostics(self, outputs: Mapping[str, Any]) -> Diagnostics:
        """A total and a count for each figure, to be summed over a step. `outputs` is what `forward` returned."""
        mask, turned = mask_of(outputs), self._turned(outputs)
        names = Counter(transform.name for transform in self._transforms)
        found: Diagnostics = {}
        for at, transform in enumerate(self._transforms):
            if self._outdated.isdisjoint(transform.output_names):
                name = transform.name if transform.name and names[transform.name] == 1 else f"{transform.name}{at}"
                found |= {f"{self.loss_prefix}{name}_{k}": v for k, v in transform.diagnostics(turned).items()}
        prefixes = tuple(f"{self.loss_prefix}{loss.name}{'_' * bool(loss.name)}" for loss in self._losses)
        others = {*self.hidden_outputs, ENC_OUTPUT, f"{self.loss_prefix}loss", "tokens_loss_weight"}
        is_real = mask.any(1)
        examples = is_real.sum()
        for key, value in outputs.items():
            if key.startswith(prefixes) and key not in others and isinstance(value, Tensor | int | float):
                values = _by_example(wide(torch.as_tensor(value, device=mask.device)), mask)
                found[key] = values.where(is_real, 0).sum(), examples
        for prefix, loss in zip(prefixes, self._losses, strict=True):
            for key, marks in loss._counted_by.items():
                if prefix + key in found:
                    count = outputs[prefix + marks].sum()
                    found[prefix + key] = outputs[prefix + key] * count, count
        return found

    @torch.no_grad()
    def sample_prior(self, positions: int, examples: int, generator: torch.Generator | None = None) -> Tensor:
        """An `enc_output` whose latents come from their priors. `generator` is one of the host's."""
        held = next((tensor for tensor in (*self.parameters(), *self.buffers())), torch.empty(0))
        outputs: Values = {MASK: torch.ones(examples, positions, dtype=torch.bool, device=held.device)}
        for transform in self._transforms:
            if drawn := transform.sample_prior(positions, examples, generator):
                outputs |= {name: tensor.to(held.device) for name, tensor in drawn.items()}
            elif all(name in outputs for name in transform.input_names):
                outputs |= transform.transform(outputs)
        if self.enc_output_name not in outputs:
            raise UsageError(
                f"{self.enc_output_name} does not come from a transform with a prior, such as cond_gaussian or vq, "
                "so there is nothing to sample from"
            )
        output: Tensor = self._turned(outputs)[self.enc_output_name]
        return output

    def step(self, group: dist.ProcessGroup | None = None) -> None:
        """Update codebooks and advance weight schedules. Call it after the step's last backward, outside a Pipeline.

        Every rank of `group` calls it. By default that is all ranks, if torch.distributed is initialised.
        A module that needs it raises an error if training goes on without it.
        """
        if self._is_in_pipeline:
            raise UsageError("a Pipeline steps its hiddens module itself, so leave out this call of step()")
        self._unstepped = None
        step = Step(replicas=dist.group.WORLD if group is None and dist.is_initialized() else group)
        for part in self.modules():
            if part is not self and (finish := getattr(part, "finish_step", None)):
                finish(step)

    def finish_step(self, step: Step) -> None:
        """A Pipeline calls this here, and on each part."""
        self._is_in_pipeline, self._unstepped = True, None

    @property
    def _transforms(self) -> Iterator[BaseHiddenTransform]:
        return cast("Iterator[BaseHiddenTransform]", iter(self.hidden_transforms))

    @property
    def _losses(self) -> Iterator[BaseHiddenLoss]:
        return cast("Iterator[BaseHiddenLoss]", iter(self.hidden_loss_transforms))

    def _turned(self, values: Mapping[str, Any]) -> Values:
        """Members always see the sequence first, so that a class written for NeMo works in either layout."""
        return swapped(values) if self.batch_first else dict(values)

    def _full_mask(self, hiddens: object) -> Tensor:
        if not isinstance(hiddens, Tensor) or hiddens.dim() != 3:
            raise UsageError(f"hiddens must have three axes, and is {shape_of(hiddens)}; a single position needs one")
        return hiddens.new_ones(hiddens.shape[:2] if self.batch_first else hiddens.shape[1::-1], dtype=torch.bool)

    def _count_call(self) -> None:
        if self._unstepped is None or not self.training or torch.compiler.is_compiling() or current_step():
            return
        if torch.is_grad_enabled() and self._unstepped.has_trained(self):
            raise UsageError(
                "the model is being trained, and this hiddens module's codebooks and weight schedules have not moved. "
                "Call its step() beside the optimizer's."
            )


def _members(key: str, given: object, kind: type[Member]) -> list[Member]:
    members = list(given) if isinstance(given, Iterable) else [None]
    if not all(isinstance(member, kind) for member in members):
        raise WrongTypeError(f"{key} must be a list of {kind.__name__}, not {given!r}")
    return cast("list[Member]", members)


def _within(member: nn.Module, error: UsageError) -> UsageError:
    """The same error, saying whose it is."""
    if not str(error).startswith(title(member)):
        error.args = (f"{title(member)}: {error}",)
    return error


def _zero(outputs: Mapping[str, Any]) -> Tensor:
    floats = (value for value in outputs.values() if isinstance(value, Tensor) and value.is_floating_point())
    return wide(next(floats, torch.empty(0)).new_zeros(()))


def _by_example(values: Tensor, mask: Tensor) -> Tensor:
    if values.shape[:2] == mask.shape:
        return example_means(values.reshape(*mask.shape, -1).mean(2), mask)
    return values if values.shape == mask.shape[:1] else values.mean()
