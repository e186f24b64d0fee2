"""Distillation: at each label, the student learns a teacher's whole distribution, or its likeliest tokens'."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from stageloom.core import UsageError, add_loss, add_metric
from stageloom.trainer._config.checks import user_path
from stageloom.trainer._data.microbatch import IGNORED, Microbatch
from stageloom.trainer._data.stores.cache import digest
from stageloom.trainer._model.model import Model, ModelSpec
from stageloom.trainer._objectives.config import ObjectiveConfig
from stageloom.trainer._objectives.objective import Objective, RunContext, SplitName

if TYPE_CHECKING:
    from torch import Tensor, nn

    from stageloom.precision import Policy
    from stageloom.trainer._objectives.divergences import Divergence
    from stageloom.trainer._objectives.unsplit import Document

_NEXT_TOKEN, _Z_LOSS = "nll_loss", "z_loss"
_CACHE = "teacher.cache"
_NAMES = {"forward_kl": "forward KL", "reverse_kl": "reverse KL", "js": "Jensen-Shannon"}
_JS_BETA = 0.5
_NOT_THE_MODEL = ("transformers_version", "_name_or_path")


class Distill(Objective):
    """`teacher` is set before anything but the data is built."""

    head, takes_flat_rows = "log_probs", True
    keys = (
        *("teacher", "teacher_revision", "teacher_dtype", "teacher_top_k", "teacher_cache"),
        *("records", "temperature", "divergence", "beta", "sft_weight", "z_loss"),
    )
    teacher: ModelSpec
    _attach: Callable[[list[Any]], list[Any]] | None = None

    def __init__(self, config: ObjectiveConfig) -> None:
        if not config.teacher:
            raise UsageError("objective.kind=distill needs objective.teacher, a model's name on the hub or its folder")
        if config.beta is not None and (config.divergence != "js" or config.beta >= 1):
            raise UsageError(
                f"objective.beta={config.beta} is the teacher's share in the mixture of objective.divergence=js, "
                "so it needs that, and has to be below 1"
            )
        self.config, self.records = config, config.records

    @property
    def teacher_blocks(self) -> int:
        """Its head is in the student's last block."""
        return self.teacher.blocks - 1 if live_teacher(self) else 0

    def teacher_fingerprint(self) -> str:
        """Of its weights and its settings, wherever its folder is."""
        settings = {key: value for key, value in self.teacher.settings.items() if key not in _NOT_THE_MODEL}
        return digest([self.teacher.fingerprint(), settings])

    def loss(self, output: Tensor, microbatch: Microbatch) -> tuple[Tensor, int]:
        if self.config.sft_weight:
            add_loss(_NEXT_TOKEN, output[1], microbatch["tokens"], weight=self.config.sft_weight)
        else:
            add_metric(_NEXT_TOKEN, output[1].detach(), microbatch["tokens"])
        if self.config.z_loss:
            add_loss(_Z_LOSS, output[2], weight=self.config.z_loss)
        return output[0], microbatch["tokens"]

    def count(self, microbatch: Microbatch) -> dict[str, int]:
        return dict.fromkeys(("loss", _NEXT_TOKEN) if self.config.sft_weight else ("loss",), microbatch["tokens"])

    def describe(self) -> str:
        config = self.config
        how = f"its top {config.teacher_top_k}, cached" if config.teacher_top_k else "live"
        parts = [f"distill from {config.teacher} ({how}{f', in {config.teacher_dtype}' * bool(config.teacher_dtype)})"]
        parts.append(f"{_NAMES[config.divergence]} at temperature {config.temperature:g}")
        parts += [f"next-token loss at weight {config.sft_weight:g}"] * bool(config.sft_weight)
        return ", ".join(parts + [f"z-loss {config.z_loss:g}"] * bool(config.z_loss))

    def attach_teacher(self, model: Model, policy: Policy, *, is_given: bool) -> None:
        from stageloom.trainer._model.sliced_logits import linear_of
        from stageloom.trainer._model.teacher import TeacherBlock
        from stageloom.trainer._objectives.distill_head import DistillHead

        teacher = self._built(policy, is_given, model.spec.is_reference) if live_teacher(self) else None
        blocks, head = (teacher.blocks[:-1], teacher.blocks[-1]) if teacher else ([], None)
        student: Any = model.blocks[-1]
        rows = linear_of(student).out_features if hasattr(student, "lm_head") else 0
        divergence = self._divergence(rows)
        last = DistillHead(student, head, divergence, min(self.config.teacher_top_k or 0, divergence.shared))
        model.blocks[-1:] = [*(TeacherBlock(block, is_first=not at) for at, block in enumerate(blocks)), last]

    @contextmanager
    def running(self, context: RunContext) -> Iterator[None]:
        if live_teacher(self):
            yield
            return
        from stageloom.trainer._objectives.teacher_cache import CachedTeacher, uncached
        from stageloom.trainer._objectives.teacher_scores import TeacherScores
        from stageloom.trainer._precision.build import build_policy

        policy, pipe = context.policy or build_policy(context.precision), context.pipeline
        own = (getattr(pipe.block(at), "divergence", None) for at in pipe.local_blocks)
        divergence = next(filter(None, pipe.gather(next(filter(None, own), None))))
        policy = self._policy(policy, context.policy is not None)
        k = self.config.teacher_top_k or 0
        scores = TeacherScores(self.teacher, policy, divergence, k, kernels=pipe.kernels, timeout=context.timeout)
        with ExitStack() as cleanup:
            cleanup.callback(scores.close)
            if context.folder:
                folder = user_path(named) if (named := self.config.teacher_cache) else context.folder / _CACHE
                self._attach = CachedTeacher(context, folder, scores, self.teacher_fingerprint).attach
                scores.close()
            else:
                self._attach = partial(uncached, scores)
            cleanup.callback(delattr, self, "_attach")
            yield

    def prepare(self, microbatches: list[Any], split: SplitName) -> list[Any]:
        return self._attach(microbatches) if self._attach else microbatches

    def unsplit(
        self, model: Model, blocks: Sequence[nn.Module], microbatches: Sequence[Microbatch]
    ) -> Callable[[], float]:
        """Both models' own forwards, on one document at a time, with all their logits."""
        import torch
        from torch.nn.functional import cross_entropy

        from stageloom.precision import Policy
        from stageloom.trainer._model.own_values import own_tensors
        from stageloom.trainer._objectives.unsplit import by_document, labelled

        dtype = next(each.dtype for each in model.module.parameters() if each.requires_grad)
        teacher = self._built(Policy(dtype), True, True)
        assert teacher.initialize
        for name, module in teacher.module.eval().to_empty(device="cpu").named_modules():
            if own_tensors(module):
                teacher.initialize(name, module)

        def sums(documents: list[Document], _: int) -> tuple[list[Tensor], Tensor | float]:
            inputs, labels = [each.inputs for each in documents], torch.cat([each.labels for each in documents])
            (own, balancing), theirs = model.run_documents(inputs), teacher.run_documents(inputs)[0]
            logits, counted = torch.cat(own), labels != IGNORED
            divergence = self._plainly(logits[counted], torch.cat(theirs)[counted])
            z_loss = logits[counted].logsumexp(1).square().sum()
            return [divergence, cross_entropy(logits, labels, reduction="sum"), z_loss], balancing

        weights = {"loss": 1, _NEXT_TOKEN: self.config.sft_weight, _Z_LOSS: self.config.z_loss}
        own = [*blocks[: model.spec.blocks - 1], blocks[-1].get_submodule("student_head")]
        return partial(by_document, own, microbatches, weights, lambda each: [labelled(each)] * 3, sums)

    def _plainly(self, student: Tensor, teacher: Tensor) -> Tensor:
        import torch

        divergence, k = self._divergence(student.shape[1]), self.config.teacher_top_k
        q, p = ((each[:, : divergence.shared] / divergence.temperature).softmax(1) for each in (student, teacher))
        if k and k < divergence.shared:
            order = p.argsort(1, descending=True)
            q, p = (each.gather(1, order) for each in (q, p))
            q, p = (torch.cat([each[:, :k], each[:, k:].sum(1, keepdim=True)], 1) for each in (q, p))

        def kl(first: Tensor, second: Tensor) -> Tensor:
            return (torch.xlogy(first, first) - torch.xlogy(first, second)).sum() * divergence.temperature**2

        if divergence.kind != "js":
            return kl(p, q) if divergence.kind == "forward_kl" else kl(q, p)
        mixture = divergence.beta * p + (1 - divergence.beta) * q
        return divergence.beta * kl(p, mixture) + (1 - divergence.beta) * kl(q, mixture)

    def _divergence(self, student_rows: int) -> Divergence:
        from stageloom.trainer._objectives.divergences import Divergence

        config, shared = self.config, min(student_rows, self.teacher.vocabulary)
        return Divergence(config.divergence, config.temperature, config.beta or _JS_BETA, shared)

    def _policy(self, students: Policy, is_given: bool) -> Policy:
        """The patterns of the `precision` section are for the student's modules."""
        from stageloom.precision import Policy

        return Policy(students.dtype if is_given else self.config.teacher_dtype or students.dtype)

    def _built(self, policy: Policy, is_given: bool, is_reference: bool) -> Model:
        from stageloom.trainer._model.teacher import build_teacher
        from stageloom.trainer._precision.build import cast_model

        teacher = build_teacher(replace(self.teacher, is_reference=is_reference))
        cast_model(teacher.module, teacher.blocks, self._policy(policy, is_given))
        return teacher


def live_teacher(objective: Objective) -> ModelSpec | None:
    """The one that runs in the student's pipeline, on its microbatches. `stageloom prepare` describes none."""
    is_live = isinstance(objective, Distill) and not objective.config.teacher_top_k
    return getattr(objective, "teacher", None) if is_live else None
