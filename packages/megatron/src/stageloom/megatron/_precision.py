"""A precision policy in the place of Megatron's Float16Module."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from megatron.core import parallel_state
from megatron.core.transformer import module as megatron_module
from stageloom.core import UsageError
from stageloom.megatron._flags import megatrons_arguments
from stageloom.megatron._modules import wrappers_of
from stageloom.precision import Policy, apply_policy
from stageloom.precision._internal import Paths, pattern_text
from stageloom.schedules.stages import map_tensors

_KEY = "stageloom/matched/"


class Float16Module(megatron_module.Float16Module):  # type: ignore[misc]
    """Megatron's wrapper, with a policy's casts for its own. It is a subclass, so that `unwrap_model` sees through it.

    Args:
        config: Megatron's. Without a policy, its `bf16` or `fp16` gives the dtype.
        module: One model chunk.
        policy: The dtypes of the whole model. Patterns that name a part on another stage are passed over.
        settings: MindSpeed-MM's model settings, an object or a mapping, for their `ae.dtype`. By default they
            are looked for in `config`, in `config.mm.model`, and in `mm.model` of Megatron's arguments.
    """

    def __init__(self, config: Any, module: nn.Module, policy: Policy | None = None, *, settings: Any = None) -> None:
        megatron_module.MegatronModule.__init__(self, config)
        self.fp16, self.bf16 = config.fp16, config.bf16
        self.vp_size = config.virtual_pipeline_model_parallel_size
        self.vp_stage = getattr(module, "vp_stage", None)
        self.pg_collection = getattr(module, "pg_collection", None)
        group = self._group()
        rank, ranks = (0, 1) if group is None else (group.rank(), group.size())
        stage, stages = (self.vp_stage or 0) * ranks + rank, (self.vp_size or 1) * ranks
        self._last = stage == stages - 1
        policy, paths = _checked(policy, config), Paths(module)
        if getattr(config, "fp32_residual_connection", False) and policy.dtype.itemsize < 4:
            raise UsageError(
                "fp32_residual_connection would have no effect, since a policy rounds each layer's input. "
                "Turn it off, or use Megatron's own Float16Module."
            )
        patterns = (*policy.keep_fp32, *(pair[0] for pair in policy.overrides), *policy.cast_buffers)
        self._matches = [(pattern_text(pattern), bool(paths.find(pattern))) for pattern in patterns]
        # Megatron's own schedule gives the ranks no place to meet, so the last stage reads these from their store.
        self._unchecked = self._last and ranks > 1 and bool(patterns)
        if ranks > 1 and (keys := [_KEY + text for text, found in self._matches if found]):
            store = group.get_group_store()
            for key in keys:
                store.set(key, "matched")
            store.wait(keys)
        # Megatron's own wrapper leaves these alone.
        marked = (name for name, parameter in module.named_parameters() if getattr(parameter, "keep_in_fp32", False))
        policy = replace(policy, keep_fp32=(*policy.keep_fp32, *marked))
        #: What was applied to this chunk.
        self.policy = _for_chunk(policy, paths, _autoencoder(config, settings), stages)
        module.register_forward_pre_hook(_unwrap_mask, prepend=True, with_kwargs=True)  # the policy's goes before it
        self.add_module("module", apply_policy(module, self.policy, first=stage == 0, last=False))

    def forward(self, *inputs: Any, fp32_output: bool = True, **kwargs: Any) -> Any:
        if self._unchecked:  # every earlier stage has been built by now
            store = self._group().get_group_store()
            refuse_unmatched([[(text, store.check([_KEY + text])) for text, _ in self._matches]])
            self._unchecked = False
        if isinstance(mask := kwargs.get("loss_mask"), Tensor):
            kwargs["loss_mask"] = _Uncast(mask)
        outputs = self.module(*inputs, **kwargs)
        return map_tensors(self._widened, outputs) if self._last and fp32_output else outputs

    def _group(self) -> Any:
        group = getattr(self.pg_collection, "pp", None)
        if group is None and parallel_state.model_parallel_is_initialized():
            return parallel_state.get_pipeline_model_parallel_group()
        return group

    def _widened(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.policy.output_dtype) if tensor.dtype in (torch.float16, torch.bfloat16) else tensor


class _Uncast:
    """Carries the loss mask past the policy's casts. The model sums it to count tokens, which 16 bits cannot do."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor


def _unwrap_mask(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    mask = kwargs.get("loss_mask")
    return (args, kwargs | {"loss_mask": mask.tensor}) if isinstance(mask, _Uncast) else None


def pattern_matches(chunks: Iterable[nn.Module]) -> list[tuple[str, bool]]:
    """Each pattern of each chunk's policy, and whether it names a part of that chunk."""
    wrappers = (each for chunk in chunks for each in wrappers_of(chunk) if isinstance(each, Float16Module))
    return [match for wrapper in wrappers for match in wrapper._matches]


def refuse_unmatched(ranks: Iterable[list[tuple[str, bool]]]) -> None:
    """Given every rank's `pattern_matches`. A wrapper cannot ask the others, since ranks may wrap unlike models."""
    matches = [match for rank in ranks for match in rank]
    if unmatched := sorted({text for text, _ in matches} - {text for text, found in matches if found}):
        raise UsageError(
            f"Float16Module's policy has {unmatched[0]!r}, which matches nothing on any stage. Check its spelling, "
            "and note that layers are numbered from 0 in each chunk."
        )


def _checked(policy: Policy | None, config: Any) -> Policy:
    configured = torch.float16 if config.fp16 else torch.bfloat16 if config.bf16 else None
    if policy is None:
        if configured is None:
            raise UsageError("Float16Module needs a dtype: set bf16 or fp16 in the config, or pass a policy")
        return Policy(dtype=configured)
    if not isinstance(policy, Policy):
        raise UsageError(f"policy must be a Policy, such as Policy(dtype='bf16'), not a {type(policy).__name__}")
    if configured not in (None, policy.dtype):
        raise UsageError(
            f"the policy computes in {policy.dtype}, but Megatron's config, which its optimizer and its loss scaling "
            f"follow, says {configured}. Make them agree."
        )
    return policy


def _for_chunk(policy: Policy, paths: Paths, autoencoder: Any, stages: int) -> Policy:
    """On a whole model a pattern that matches nothing stays, and is refused as a misspelling."""
    if stages > 1:
        policy = replace(
            policy,
            keep_fp32=tuple(filter(paths.find, policy.keep_fp32)),
            overrides=tuple(pair for pair in policy.overrides if paths.find(pair[0])),
            cast_buffers=tuple(filter(paths.find, policy.cast_buffers)),
        )
    dtype = _setting(autoencoder, "dtype")
    try:
        in_fp32 = dtype is not None and Policy(dtype=dtype).dtype is torch.float32
    except UsageError as error:
        raise UsageError(f"ae.{error}") from None
    # Only the first rank builds the autoencoder, and with cached latents none does.
    return replace(policy, keep_fp32=(*policy.keep_fp32, "ae")) if in_fp32 and paths.find("ae") else policy


def _autoencoder(config: Any, settings: Any) -> Any:
    nested = (_setting(_setting(each, "mm"), "model") for each in (config, megatrons_arguments()))
    found = (_setting(each, "ae") for each in ((config, *nested) if settings is None else (settings,)))
    return next((each for each in found if each is not None), None)


def _setting(section: Any, name: str) -> Any:
    return section.get(name) if isinstance(section, Mapping) else getattr(section, name, None)
