"""A hiddens module as one block of a pipeline."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from stageloom.core import UsageError, add_loss, add_metric
from stageloom.hiddens._module import HiddensModule
from stageloom.hiddens._options import WrongTypeError
from stageloom.hiddens._tensors import MASK, mask_of, shape_of


class HiddensBlock(nn.Module):
    """Runs on any stage, and reports its loss and diagnostics through `add_loss` and `add_metric`.

    It takes `(hiddens, mask)` and gives `(enc_output, mask)`. Or it takes and gives the activation alone, and finds the
    mask in the microbatch under `mask_key`, which is None if nothing is padded. The microbatch is the `batch_data`.

    The mean is over the step's examples, so `count_fn` gives their number under `hiddens_loss`.
    """

    def __init__(self, hiddens: HiddensModule, *, mask_key: str | None = MASK, diagnostics: bool = True) -> None:
        super().__init__()
        if not isinstance(hiddens, HiddensModule):
            raise WrongTypeError(f"HiddensBlock takes what get_hiddens_module returns, not {shape_of(hiddens)}")
        self.hiddens = hiddens
        self._mask_key, self._diagnostics = mask_key, diagnostics
        self._loss_name = f"{hiddens.loss_prefix or 'hiddens_'}loss"

    def forward(self, value: Tensor | tuple[Tensor, Tensor], batch: Any = None) -> Tensor | tuple[Tensor, Tensor]:
        is_pair = isinstance(value, tuple | list) and len(value) == 2
        hiddens, mask = value if is_pair else (value, self._mask_in(batch))
        outputs = self.hiddens(hiddens, mask, batch)
        if len(self.hiddens.hidden_loss_transforms):
            self._report(outputs[f"{self.hiddens.loss_prefix}loss"], mask_of(outputs))
        for name, (total, count) in self.hiddens.diagnostics(outputs).items() if self._diagnostics else ():
            add_metric(name, total, count)
        output: Tensor = outputs["enc_output"]
        return (output, outputs[MASK]) if is_pair else output

    def _report(self, loss: Tensor, mask: Tensor) -> None:
        if self.hiddens.reduction == "sum":
            add_loss(self._loss_name, loss, mean="microbatch")
        else:
            examples = mask.any(1).sum()
            add_loss(self._loss_name, loss * examples, examples)

    def _mask_in(self, batch: Any) -> Any:
        if self._mask_key is None:
            return None
        if not isinstance(batch, Mapping) or self._mask_key not in batch:
            raise UsageError(
                f"HiddensBlock found no {self._mask_key!r} in the microbatch. Name the mask with mask_key=, have the "
                "block before return (hiddens, mask), or pass mask_key=None if nothing is padded."
            )
        return batch[self._mask_key]
