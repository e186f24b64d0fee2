"""Fits a pretrained model's embedding and head to a run's tokens and adapters, before any rank starts."""

from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from torch import nn

from stageloom.core import UsageError
from stageloom.core._internal import one_thread
from stageloom.trainer._data.prepare import TokenData
from stageloom.trainer._model.architecture import empty_model
from stageloom.trainer._model.config import ModelConfig
from stageloom.trainer._model.lora_plan import PEFT_ROWS, LoraPlan, plan_lora
from stageloom.trainer._model.lora_targets import Structure, is_within
from stageloom.trainer._model.model import ModelSpec
from stageloom.trainer._model.token_rows import new_tokens
from stageloom.trainer._model.vocabulary import Edit, edited, stored_key, with_setting
from stageloom.trainer._run.saved import saved_value

S = TypeVar("S", bound=ModelSpec)


def fitted(spec: S, data: TokenData, run: Path) -> S:
    """With the rows that its tokens need, and with model.lora_tokens filled in."""
    config, tokenizer = spec.config, data.tokenizer
    asked = [token for token, text in tokenizer.added.items() if text in config.new_tokens]
    rows = spec.vocabulary
    # Some tokenizers end with tokens for which their own model has no row, and which no text uses.
    if (
        tokenizer.vocabulary > rows
        and max(tokenizer.eos_id, tokenizer.bos_id or 0, *asked, *data.used_tokens()) >= rows
    ):
        rows = tokenizer.vocabulary
    if config.language_model == "frozen" and rows > spec.vocabulary:
        raise UsageError("the data has tokens that the model has no rows for, and model.language_model=frozen")
    if not config.lora_rank and rows == spec.vocabulary:
        return spec
    model = empty_model(spec.settings, spec.head)
    if not config.lora_rank:
        return _edit(spec, model, Structure(model), rows, None)

    plan = plan_lora(model, config)
    structure, adapter = plan.structure, plan.adapter
    given, theirs = _given_ends(plan), _adapters_tokens(plan)
    if max(theirs, default=0) >= rows:
        rows = max(tokenizer.vocabulary, max(theirs) + 1)
    covered = max((adapter.files.entries[key].shape[0] for key in given.values()), default=0) if adapter else 0
    rows = max(rows, covered)
    new = range(max(spec.vocabulary, covered), rows)
    untie = structure.is_tied and _parts_the_ends(plan, given)
    spec = _edit(spec, model, structure, rows, plan, untie=untie)

    tokens = [] if config.language_model == "frozen" else config.lora_tokens
    if tokens is None and (saved := saved_value(run, "config", "model")) is not None:
        tokens = list(saved.get("lora_tokens") or ())
    elif tokens is None:  # An adapter has had its chance to learn its tokens.
        matrices = [model.get_submodule(path).weight for path in structure.ends]
        tokens = [] if adapter else new_tokens(spec, data, [(rows, each.shape[1]) for each in matrices])
    tokens = sorted({*tokens, *asked, *theirs, *new}) if plan.changed_ends != structure.ends else []
    if tokens and tokens[-1] >= rows:
        raise UsageError(f"model.lora_tokens has {tokens[-1]}, and the model has {rows:,} tokens")
    if tokens:
        with_rows = set(structure.ends).difference(plan.changed_ends)
        structure.check_usual(with_rows, f"the token {tokenizer.decode(tokens[:1])} is new, and needs a row in")
    if tokens and untie:
        raise UsageError(
            f"the token {tokenizer.decode(tokens[:1])} is new, and peft cannot train its row in only one of the tied "
            f"{' and '.join(structure.ends)}. Adapt both of them, or neither."
        )
    return replace(spec, config=replace(config, lora_tokens=tokens), unadapted=_unadapted(plan, config, run))


def _unadapted(plan: LoraPlan, config: ModelConfig, run: Path) -> frozenset[str]:
    """A run keeps the default targets that it began with. Release 0.1.0 left out a mixture's dense layers."""
    shapes, chosen = saved_value(run, "shapes"), saved_value(run, "config", "model", "lora_targets")
    if config.lora_targets or chosen or plan.adapter or not isinstance(shapes, dict):
        return frozenset()
    adapted = {name.partition(".lora_A.")[0] for name in shapes if ".lora_A." in name}
    return frozenset(plan.modules) - adapted if adapted and adapted <= set(plan.modules) else frozenset()


def _given_ends(plan: LoraPlan) -> dict[str, str]:
    """The adapter's keys for the parameters of the embedding and the head. peft saves them once they are resized."""
    keys = plan.adapter.keys if plan.adapter else {}
    plain = {name.replace(".token_adapter", "").replace(".base_layer", ""): key for name, key in keys.items()}
    return {name: plain[name] for p in plan.structure.ends for name in (f"{p}.weight", f"{p}.bias") if name in plain}


def _adapters_tokens(plan: LoraPlan) -> list[int]:
    if not (adapter := plan.adapter):
        return []
    ends, keys = plan.structure.ends, adapter.keys
    found = {path: keys[name] for path in ends if (name := f"{path}.{PEFT_ROWS}") in keys}
    is_shared = list(found) == ends[:1] or (
        list(found) == ends
        and adapter.tokens_of(ends[0]) == adapter.tokens_of(ends[-1])
        and adapter.files.same(found[ends[0]], found[ends[-1]])
    )
    if found and plan.structure.is_tied and not is_shared:
        raise UsageError(
            f"the trainable_token_indices of {adapter.files.folder} differ between the tied {' and '.join(ends)}, "
            "which stageloom does not implement"
        )
    return [token for path in found for token in adapter.tokens_of(path)]


def _parts_the_ends(plan: LoraPlan, given: dict[str, str]) -> bool:
    """Whether a tied embedding and head come to differ. peft adapts or copies each on its own."""
    ends = plan.structure.ends
    whole = [given.get(f"{path}.weight") for path in ends if is_within(path, plan.saved)]
    if any(path in plan.modules for path in ends) or len(whole) == 1:
        return True
    with one_thread():
        return bool(plan.adapter and whole and all(whole) and not plan.adapter.files.same(*map(str, whole)))


def _edit(spec: S, model: Any, structure: Structure, rows: int, plan: LoraPlan | None, *, untie: bool = False) -> S:
    given, saved = (_given_ends(plan), plan.saved) if plan else ({}, [])
    settings, files, grows = spec.settings, spec.checkpoint, rows > spec.vocabulary
    if grows:
        _check_can_grow(model, structure, spec.vocabulary)
        settings = with_setting(settings, "vocab_size", rows)
    if untie:
        settings = with_setting(settings, "tie_word_embeddings", False)
    if files and (grows or untie or given):
        edits: dict[str, Edit] = {}
        frozen = [key for name, key in given.items() if name.endswith(".weight") and not is_within(name, saved)]
        for path in structure.ends:
            for name, parameter in model.get_submodule(path).named_parameters(path, recurse=False):
                key, is_tied = stored_key(files, name, parameter.shape), structure.is_tied and parameter.dim() == 2
                shared = [stored_key(files, f"{each}.weight", parameter.shape) for each in structure.ends if is_tied]
                if (source := key or next(filter(None, shared), None)) is None:
                    raise UsageError(f"{name} cannot be found in {files.folder}, so it cannot be resized or untied")
                # Where peft has resized a tied matrix, either name gives the one that both modules share.
                own = given.get(name) or (next(iter(frozen), None) if is_tied else None)
                if key or untie:
                    edits[key or name] = Edit(source=own or source, in_adapter=bool(own), rows=rows)
        files = edited(files, edits, plan.adapter.files if plan and plan.adapter else None)
    return replace(spec, settings=settings, checkpoint=files, vocabulary=rows)


def _check_can_grow(model: nn.Module, structure: Structure, rows: int) -> None:
    for path, module in model.named_modules():
        is_by_token = isinstance(module, nn.Embedding) and module.num_embeddings == rows and "token" in path
        if is_by_token and path not in structure.ends:
            raise UsageError(
                f"the tokenizer has new tokens, and {path} would need rows for them too. Resize the model with "
                "transformers' resize_token_embeddings, and name the result."
            )
