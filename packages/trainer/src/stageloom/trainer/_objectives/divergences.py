"""A student's divergence from its teacher, and its next-token loss, over one slice of the vocabulary at a time.

Each slice gives a few numbers a row: log-sum-exps, and a sum or a mean. They are merged over the slices, and then in
the same way over the tensor ranks. The backward makes each slice again, and its gradient from those numbers alone.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from math import log
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stageloom.core import weight_products
from stageloom.core._internal import refuse_create_graph
from stageloom.trainer._model.sliced_logits import SlicedLogits


class TopK(NamedTuple):
    """A teacher's likeliest tokens, at a temperature."""

    #: [rows, k]
    tokens: Tensor
    #: [rows, k + 1]. The last is that of all the other tokens together.
    log_probs: Tensor


@dataclass(frozen=True)
class Divergence:
    """What is measured."""

    #: forward_kl, reverse_kl or js.
    kind: str
    temperature: float
    #: The teacher's share in the mixture of js.
    beta: float
    #: Both distributions are over so many first tokens, which both heads have.
    shared: int


class _Figures(NamedTuple):
    """Of some tokens, each as [rows]. All but the last are log-sum-exps of logits."""

    #: With no temperature, for the next-token loss.
    every: Tensor
    label: Tensor
    student: Tensor
    #: With a `TopK`, of the student's tokens outside it.
    teacher: Tensor
    #: With a `TopK`, the student's logits weighted by it. Or else the mean gap between the logits that a KL takes.
    gap: Tensor


def distillation_losses(
    student: SlicedLogits, teacher: SlicedLogits | TopK, labels: Tensor, divergence: Divergence
) -> Tensor:
    """[3, rows]: the divergence times the square of the temperature, the labels' cross-entropy, and the z-loss."""
    given = teacher if isinstance(teacher, TopK) else teacher.operands
    losses: Tensor = _Losses.apply(_Sweep(student, teacher, labels, divergence), *student.operands, *given)  # type: ignore[no-untyped-call]
    return losses


def top_k(teacher: SlicedLogits, k: int, temperature: float, shared: int) -> TopK:
    """Of a teacher that is whole on this rank."""
    like = teacher.operands[0]
    best, tokens = like.new_empty(len(like), 0, dtype=teacher.wide), like.new_empty(len(like), 0, dtype=torch.long)
    rest = best.new_full((len(like), 1), _nothing(best))
    for part in (part for part in teacher.slices(shared) if part.start < shared):
        logits = torch.cat([best, teacher.at(part).div_(temperature)], 1)
        named = torch.cat([tokens, torch.arange(part.start, part.stop, device=like.device).expand(len(like), -1)], 1)
        best, places = logits.topk(min(k, logits.shape[1]))
        tokens = named.gather(1, places)
        rest = rest.logaddexp(logits.scatter_(1, places, _nothing(best)).logsumexp(1, keepdim=True))
    return TopK(tokens, torch.cat([best, rest], 1).log_softmax(1))


def _nothing(like: Tensor) -> float:
    """The logit of no probability. Unlike an infinity, it gives no NaN in a difference or in a product with zero."""
    return torch.finfo(like.dtype).min / 4


@dataclass(frozen=True)
class _Sweep:
    """One call's operands."""

    student: SlicedLogits
    teacher: SlicedLogits | TopK
    labels: Tensor
    divergence: Divergence

    def with_tensors(self, tensors: Sequence[Tensor], count: int) -> _Sweep:
        """The student has the first `count`."""
        own, rest = tensors[:count], tensors[count:]
        if isinstance(self.teacher, SlicedLogits):
            return replace(self, student=self.student.with_operands(own), teacher=self.teacher.with_operands(rest))
        return replace(self, student=self.student.with_operands(own), teacher=TopK(*rest) if rest else self.teacher)

    def forward(self) -> tuple[Tensor, _Figures, Tensor]:
        """The losses, and what the gradient needs: the figures, and the student's KL from the teacher or mixture."""
        kind, teacher, group = self.divergence.kind, self.teacher, self.student.group
        found = self._merged(torch.stack([torch.stack(self._figures(part)) for part in self._slices()]))
        if group:
            found = self._merged(group.stack(torch.stack(found)))
        if isinstance(teacher, TopK):
            probs = teacher.log_probs.exp()
            own = loss = (probs * teacher.log_probs).sum(1) - found.gap - probs[:, -1] * found.teacher + found.student
        elif kind == "js":
            from_teacher, own = self._from_mixture(found)
            loss = torch.lerp(own, from_teacher, self.divergence.beta)
        else:
            loss = found.gap + (found.student - found.teacher)
            own = loss = loss if kind == "forward_kl" else -loss
        losses = loss * self.divergence.temperature**2, found.every - found.label, found.every.square()
        return torch.stack(losses), found, own

    def gradients(self, found: _Figures, own: Tensor, factors: Tensor) -> Iterator[tuple[slice, Tensor]]:
        """Each slice's rows of the weights, and the gradient of its sum of products."""
        temperature, of_softmax = self.divergence.temperature, factors[1] + 2 * found.every * factors[2]
        for part in self._slices():
            logits = self.student.at(part)
            gradient = (logits - found.every[:, None]).exp_().mul_(of_softmax[:, None])
            places, inside = _within(self.labels[:, None], part)
            gradient.scatter_add_(1, places, -factors[1, :, None] * inside)
            if part.start < self.divergence.shared:
                toward = self._toward(logits / temperature, part, found, own)
                gradient.addcmul_(toward, factors[0, :, None], value=temperature)
                del toward
            gradient.mul_(self.student.slope(logits))
            del logits
            yield self.student.rows(part), gradient
            del gradient

    def _slices(self) -> list[range]:
        return self.student.slices(self.divergence.shared)

    def _teachers(self, part: range) -> Tensor:
        assert isinstance(self.teacher, SlicedLogits)
        return self.teacher.at(part).to(self.student.wide).div_(self.divergence.temperature)

    def _listed(self, part: range, like: Tensor) -> tuple[Tensor, Tensor]:
        """A `TopK`'s probability for each of these tokens, and whether it lists it."""
        assert isinstance(self.teacher, TopK)
        places, inside = _within(self.teacher.tokens, part)
        places = places.masked_fill_(~inside, len(part))  # A spare column takes the others.
        spread = like.new_full((len(like), len(part) + 1), -1)
        spread = spread.scatter_(1, places, self.teacher.log_probs[:, :-1].exp())[:, :-1]
        listed = spread >= 0
        return spread.clamp_(min=0), listed

    def _figures(self, part: range) -> _Figures:
        logits = self.student.at(part)
        places, inside = _within(self.labels[:, None], part)
        every, label = logits.logsumexp(1), logits.gather(1, places).masked_fill_(~inside, _nothing(logits))[:, 0]
        if part.start >= self.divergence.shared:
            nothing = torch.full_like(every, _nothing(logits))
            return _Figures(every, label, nothing, nothing, torch.zeros_like(every))
        student = every if self.divergence.temperature == 1 else logits.div_(self.divergence.temperature).logsumexp(1)
        if isinstance(self.teacher, TopK):
            probs, listed = self._listed(part, logits)
            gap = probs.mul_(logits).sum(1)
            return _Figures(every, label, student, logits.masked_fill_(listed, _nothing(logits)).logsumexp(1), gap)
        teachers = self._teachers(part)
        teacher = teachers.logsumexp(1)
        if self.divergence.kind == "js":
            return _Figures(every, label, student, teacher, torch.zeros_like(every))
        weights = (teachers if self.divergence.kind == "forward_kl" else logits).softmax(1)
        return _Figures(every, label, student, teacher, teachers.sub_(logits).mul_(weights).sum(1))

    def _merged(self, parts: Tensor) -> _Figures:
        """From [parts, figures, rows]."""
        sums, gaps = parts[:, :-1].logsumexp(0), parts[:, -1]
        if isinstance(self.teacher, SlicedLogits):
            at = _Figures._fields.index("teacher" if self.divergence.kind == "forward_kl" else "student")
            gaps = gaps * parts[:, at].softmax(0)
        return _Figures._make((*sums, gaps.sum(0)))

    def _mixture(self, teachers: Tensor, students: Tensor) -> Tensor:
        return (teachers + log(self.divergence.beta)).logaddexp(students + log(1 - self.divergence.beta))

    def _from_mixture(self, found: _Figures) -> Tensor:
        """The teacher's KL and the student's. They take a sweep of their own, after the normalisers are known."""
        sums = found.gap.new_zeros(2, len(found.gap))
        for part in (part for part in self._slices() if part.start < self.divergence.shared):
            students = self.student.at(part).div_(self.divergence.temperature).sub_(found.student[:, None])
            teachers = self._teachers(part).sub_(found.teacher[:, None])
            mixture = self._mixture(teachers, students)
            for total, log_probs in zip(sums, (teachers, students), strict=True):
                total += (log_probs - mixture).mul_(log_probs.exp_()).sum(1)
            del students, teachers, mixture, log_probs
        return self.student.group.sum_(sums) if self.student.group else sums

    def _toward(self, logits: Tensor, part: range, found: _Figures, own: Tensor) -> Tensor:
        """The divergence's gradient in these tempered logits, which it overwrites."""
        if isinstance(self.teacher, TopK):
            probs, listed = self._listed(part, logits)
            # The remaining mass is shared out as the student's own is.
            others = (logits - found.teacher[:, None]).masked_fill_(listed, _nothing(logits)).exp_()
            probs.addcmul_(others, self.teacher.log_probs[:, -1:].exp())
            return logits.sub_(found.student[:, None]).exp_().sub_(probs)
        students, teachers = logits.sub_(found.student[:, None]), self._teachers(part).sub_(found.teacher[:, None])
        if self.divergence.kind == "forward_kl":
            return students.exp_().sub_(teachers.exp_())
        is_js = self.divergence.kind == "js"
        gap = (self._mixture(teachers, students) if is_js else teachers).neg_().add_(students).sub_(own[:, None])
        return gap.mul_(students.exp_()).mul_(1 - self.divergence.beta if is_js else 1)


def _within(tokens: Tensor, part: range) -> tuple[Tensor, Tensor]:
    """Their nearest places in the slice, and whether they are in it."""
    places = (tokens - part.start).clamp_(0, len(part) - 1)
    return places, places + part.start == tokens


class _Losses(torch.autograd.Function):
    """Its tensors are the student's operands, and then the teacher's."""

    @staticmethod
    def forward(ctx: Any, sweep: _Sweep, *tensors: Tensor) -> Tensor:
        ctx.count = count = len(sweep.student.operands)
        losses, found, own = sweep.with_tensors(tensors, count).forward()
        ctx.save_for_backward(*(each.detach() for each in tensors), torch.stack([*found, own]))
        ctx.sweep, ctx.weight = sweep.with_tensors((), 0), tensors[1]
        return losses

    @staticmethod
    def backward(ctx: Any, factors: Tensor) -> tuple[Tensor | None, ...]:
        refuse_create_graph("Distillation's loss", "Compute the logits yourself.")
        *tensors, figures = ctx.saved_tensors
        sweep: _Sweep = ctx.sweep.with_tensors(tensors, ctx.count)
        operands, kernels = sweep.student.operands, sweep.student.kernels
        wanted = [at for at in range(ctx.count) if ctx.needs_input_grad[1 + at]]
        returned = {at: torch.zeros_like(operands[at], dtype=sweep.student.wide) for at in wanted if at != 1}
        waiting = dict(returned)

        def add(for_weight: Tensor | None) -> None:
            """One sweep serves every gradient, unless the schedule leaves the weight's for later."""
            into = waiting | ({} if for_weight is None else {1: for_weight})
            waiting.clear()
            for rows, gradient in sweep.gradients(_Figures._make(figures[:-1]), figures[-1], factors) if into else ():
                for at, total in into.items():
                    if at % 2:
                        kernels.add_weight_gradient(total[rows], gradient.to(operands[at].dtype), operands[at - 1])
                    else:
                        kernels.add_weight_gradient(total, gradient.to(operands[at].dtype).t(), operands[at + 1][rows])
                del gradient

        if 1 in wanted and not ((products := weight_products(ctx.weight)) and products.defer(ctx.weight, add)):
            returned[1] = torch.zeros_like(operands[1], dtype=ctx.weight.grad_dtype)
        add(returned.get(1))
        return None, *map(returned.get, range(len(tensors)))
