"""A frozen model in a run's own pipeline. Its blocks come after the student's layers, and hand the student's on.

So the profiler measures them and the planner places them like any others. A stage recomputes its first blocks, and
these are its last.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import torch
from torch import nn

from stageloom.schedules import TensorSplit
from stageloom.trainer._data.microbatch import Microbatch
from stageloom.trainer._model.expert_load import loads_in
from stageloom.trainer._model.model import Model, ModelSpec
from stageloom.trainer._model.own_values import own_tensors

Initialize = Callable[[str, nn.Module], None]
#: Its name beside the student's modules, which no attribute of a user's can have.
TEACHER = "(teacher)"
#: Marks each of its modules.
_OWNER = "_teacher"


@dataclass(frozen=True)
class Teacher:
    """A copy of a block needs no copy of it."""

    model: Model

    def __deepcopy__(self, _: object) -> Self:
        return self


class TeacherBlock(nn.Module):
    """From the student's last hidden state and the teacher's state, to the same and the teacher's next."""

    def __init__(self, block: nn.Module, *, is_first: bool) -> None:
        super().__init__()
        self.block, self._is_first = block, is_first
        self.profile_label = "teacher embedding" if is_first else "teacher layer"

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.block.eval()
        return self

    def forward(self, state: Any, batch: Microbatch) -> Any:
        if "labels" not in batch:  # The student writes a sample.
            return state
        student, own = (state, batch) if self._is_first else state
        with torch.no_grad():
            return student, self.block(own, batch=batch)


def is_teachers(name: str) -> bool:
    return name.startswith(f"{TEACHER}.")


def build_teacher(spec: ModelSpec) -> Model:
    """Frozen and in eval mode, with a head that stops before its product. It is not yet cast."""
    model = spec.build()
    model.module.requires_grad_(False)
    for name, _ in loads_in(model.module):
        del vars(model.module.get_submodule(name))["finish_step"]
    head: Any = model.blocks[-1]
    head.gives_hidden, owner = True, Teacher(model)
    for module in nn.ModuleList(model.blocks).eval().modules():
        vars(module)[_OWNER] = owner
    return model


class WithTeacher:
    """What a Pipeline is built from. `model.module` never has the teacher, so nothing saves or exports it."""

    def __init__(self, model: Model) -> None:
        self._model, self._head = model, model.blocks[-1]
        teacher = getattr(getattr(self._head, "teacher_head", None), _OWNER, None)
        self.teacher: Model | None = teacher and teacher.model
        self.module = model.module
        if self.teacher:
            self.module = nn.Module()
            for name, part in (*model.module.named_children(), *model.module.named_parameters(recurse=False)):
                setattr(self.module, name, part)
            for name, buffer in model.module.named_buffers(recurse=False):
                self.module.register_buffer(name, buffer)
            self.module.add_module(TEACHER, self.teacher.module)

    def tensor_plan(self, given: Mapping[str, str], *, sequence: bool = False) -> Mapping[str, str | TensorSplit]:
        """The teacher keeps no activations, so its layers have no use for a share of the tokens."""
        plan = self._model.tensor_plan(given, sequence=sequence)
        if not self.teacher:
            return plan
        heads: Any = [self._head.get_submodule(name).lm_head for name in ("student_head", "teacher_head")]
        own, modules = dict(self.teacher.tensor_plan({})), dict(self.teacher.module.named_modules())
        is_split = any(module is heads[0] and name in plan for name, module in self._model.module.named_modules())
        # A rank needs the teacher's logits for the student's tokens that it has, so unlike shares would not serve.
        if not is_split or heads[0].out_features != heads[1].out_features:
            holders = (name for name, module in modules.items() if getattr(module, "weight", None) is heads[1].weight)
            for name in holders:
                own.pop(name, None)
        return {**plan, **{f"{TEACHER}.{name}": split for name, split in own.items()}}

    def initializer(self, student: Initialize | None, *, randomly: bool = False) -> Initialize | None:
        if not self.teacher:
            return student
        if student:
            return partial(_initialize, student, randomly)
        for module in nn.ModuleList(self.teacher.blocks).modules():  # A user's modules fill themselves.
            if own_tensors(module):
                vars(module)["reset_parameters"] = partial(_initialize, None, randomly, TEACHER, module)
        return None


def _initialize(student: Any, randomly: bool, name: str, module: nn.Module) -> None:
    if teacher := vars(module).get(_OWNER):
        (teacher.model.initialize_randomly if randomly else teacher.model.initialize)(name, module)
    else:
        student(name, module)
