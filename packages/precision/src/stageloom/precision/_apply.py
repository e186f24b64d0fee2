"""Puts a policy into effect on a model."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TypeVar

import torch.distributed as dist
from torch import jit, nn

from stageloom.core import UsageError
from stageloom.precision._planning import Plan
from stageloom.precision._policy import Policy
from stageloom.precision._rule import install
from stageloom.precision._settings import Settings
from stageloom.precision._survey import survey
from stageloom.precision._tensors import GradDtypes, cast_tensors

Model = TypeVar("Model", bound=nn.Module | Sequence[nn.Module])


def apply_policy(
    model: Model,
    policy: Policy,
    *,
    blocks: Iterable[nn.Module] | None = None,
    group: dist.ProcessGroup | None = None,
    first: bool = True,
    last: bool = True,
) -> Model:
    """Cast the model's parameters in place, make it cast at its ends and its islands' edges, and return it.

    Parameter objects, ties and `state_dict` keys stay as they were, and the model can still be copied and pickled.
    Whatever is in an island by any path stays in fp32. Where a module's own code gives a product, a convolution, a norm
    or attention both fp32 and 16-bit operands, that operator runs in the module's dtype.

    Casts reach keyword arguments, tuples, lists, mappings, dataclasses and namespaces, which keep their types. Integer,
    bool and complex tensors are never cast. What a module writes into a cast input is written back to the caller's.

    In a pipeline, a single floating tensor between blocks is 16-bit, unless it stays within an island or goes straight
    into another. Several tensors each keep their dtype. One that a block only hands on is never rounded, nor is one
    that reaches an island through `batch=`.

    Args:
        model: A module, which may be on the meta device, or a list of blocks.
        policy: The dtypes. It replaces any that was applied before.
        blocks: The pipeline blocks that the model has been cut into, if it is not itself a sequence of them.
        group: For ranks that each build only their own part. All of them call this, and a pattern may match on any.
        first: Whether this part takes the whole model's inputs, and casts them down.
        last: Whether this part gives the whole model's outputs, and casts them to `policy.output_dtype`.
    """
    if not isinstance(policy, Policy):
        raise UsageError(f"policy must be a Policy, such as Policy(dtype='bf16'), not a {type(policy).__name__}")
    root = model if isinstance(model, nn.Module) else nn.ModuleList(_modules(model, "model"))
    if blocks is None:
        blocks = root if isinstance(root, nn.Sequential | nn.ModuleList) else ()
    blocks = _modules(blocks, "blocks")
    _check_weights(root)
    settings = Settings(root, blocks, policy, group)
    cast_tensors(settings.tensors())
    plan = Plan(survey(settings.modules))
    output_dtype = policy.output_dtype if last else None
    plan.mark_blocks(blocks, first=first, output_dtype=output_dtype)
    plan.mark_ends(root, first=first, output_dtype=output_dtype)
    for module, rule in plan.rules.items():
        install(module, rule)
        if any(parameter.grad_dtype is not parameter.dtype for parameter in module.parameters(recurse=False)):
            vars(module)["_precision_grad_dtypes"] = GradDtypes(module)
    return model


def _modules(given: object, name: str) -> list[nn.Module]:
    if not isinstance(given, list | tuple | nn.Sequential | nn.ModuleList):
        raise UsageError(
            f"{name} must be {'a module or ' * (name == 'model')}a list of modules, not a {type(given).__name__}"
        )
    for index, block in enumerate(given):
        if not isinstance(block, nn.Module):
            raise UsageError(
                f"block {index} is a {type(block).__name__}, not a module. A policy has to see the whole model: "
                "in place of factories, build the blocks under `with torch.device('meta')`, which takes no memory."
            )
    return list(given)


def _check_weights(model: nn.Module) -> None:
    for name, parameter in model.named_parameters():
        if nn.parameter.is_lazy(parameter):
            raise UsageError(f"{name} has no shape yet: run the lazy module once before applying a policy")
    for name, module in model.named_modules():
        if isinstance(module, jit.ScriptModule) and any(True for _ in module.parameters()):
            raise UsageError(
                f"{name or 'the model'} is scripted or traced and has parameters, and TorchScript does not follow a "
                "policy's casts. Use the module that it was made from."
            )
