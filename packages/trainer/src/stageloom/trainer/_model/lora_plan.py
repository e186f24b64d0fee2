"""What a run with LoRA trains: what its config names, or what the adapter that it goes on from has."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from stageloom.core import UsageError
from stageloom.trainer._model.config import ModelConfig
from stageloom.trainer._model.lora_targets import Structure, ending_in, is_within
from stageloom.trainer._model.peft_adapter import PeftAdapter
from stageloom.trainer._model.token_rows import ROWS

PEFT_ROWS = "token_adapter.trainable_tokens_delta"


@dataclass(frozen=True)
class LoraPlan:
    """Paths in the untouched model."""

    structure: Structure
    #: Those that peft wraps.
    modules: list[str]
    #: Those that are adapted where they are, as the experts' are.
    parameters: list[str]
    #: The modules that are trained whole.
    saved: list[str]
    adapter: PeftAdapter | None

    @property
    def changed_ends(self) -> list[str]:
        """Of the embedding and the head, those that are adapted or trained whole."""
        return [path for path in self.structure.ends if path in self.modules or is_within(path, self.saved)]


def plan_lora(model: Any, config: ModelConfig) -> LoraPlan:
    """Refuses what cannot be trained."""
    parts = config.parts or {}
    adapted, whole = (
        [p for part in parts for p in parts[part] if getattr(config, part) == w] for w in ("lora", "full")
    )
    structure, adapter = Structure(model, adapted if parts else None), PeftAdapter.of(config)
    paths = [
        path
        for path, module in model.named_modules()
        if (is_within(path, adapted + whole) if parts else structure.is_in_language_model(path))
        and list(module.parameters())
    ]
    if bare := next((path for path in whole if path not in paths), None):
        raise UsageError(f"{bare} is in no module of its own, so peft cannot train it whole beside adapters")
    if adapter:
        # peft matches these without a dot before them.
        saved = [path for path in paths if path.endswith(tuple(adapter.settings.get("modules_to_save", ())))]
        targets = structure.checked(_adapted(adapter, model), f"the adapter in {adapter.files.folder}")
    else:
        saved = [*whole, *_named(paths, config.lora_modules_to_save)]
        if structure.is_tied and any(is_within(path, saved) for path in structure.ends):
            saved = [path for path in paths if path in saved or path in structure.ends]
        targets = [name for name in structure.targets(config.lora_targets) if not is_within(name, saved)]
    for part, own in parts.items():
        way, has_adapters = getattr(config, part), any(is_within(name, own) for name in targets)
        if has_adapters != (way == "lora") or (way == "full" and not all(is_within(path, saved) for path in own)):
            where = f"the adapter in {adapter.files.folder}" if adapter else "model.lora_targets"
            raise UsageError(
                f"model.{part}={way} does not fit {where}, which adapts {'' if has_adapters else 'none of '}it"
            )
    if not targets:
        raise UsageError("LoRA has nothing to adapt: every target is trained whole, or there is none")
    parameters = [name for name in targets if name in (*structure.experts, *structure.routers)]
    for key in ("lora_dropout", "lora_dora"):
        if parameters and getattr(config, key):
            raise UsageError(f"model.{key} is for modules, and {parameters[0]} is a parameter. Leave out one of them.")
    outermost = [path for path in saved if not is_within(path.rpartition(".")[0], saved)]
    return LoraPlan(structure, [name for name in targets if name not in parameters], parameters, outermost, adapter)


def peft_key(name: str, parameters: Sequence[str]) -> str:
    """Where peft's file has one of a run's weights. `parameters` are the adapted ones, in the model's order."""
    path, _, own = name.partition(".lora_")
    half, _, parameter = own.partition(".")
    if (target := f"{path}.{parameter}") in parameters:
        # peft wraps a module once for each of its parameters, and the first is innermost.
        later = [each for each in parameters[parameters.index(target) + 1 :] if each.rpartition(".")[0] == path]
        return f"{path}{'.base_layer' * len(later)}.lora_{half}.weight"
    name = name.replace("lora_magnitude_vector.default.weight", "lora_magnitude_vector")
    return name.replace(".default", "").replace(ROWS, PEFT_ROWS)


def _named(paths: list[str], names: Sequence[str]) -> list[str]:
    for name in (name for name in names if not ending_in(paths, name)):
        raise UsageError(
            f"model.lora_modules_to_save has {name!r}, and the language model has no such module with weights"
        )
    return [path for path in paths if any(ending_in([path], name) for name in names)]


def _adapted(adapter: PeftAdapter, model: nn.Module) -> set[str]:
    paths = {key.partition(".lora_")[0].replace(".base_layer", "") for key in adapter.keys if ".lora_" in key}
    wanted = adapter.settings.get("target_parameters", ())
    names = (name for name, _ in model.named_parameters() if name.rpartition(".")[0] in paths)
    parameters = {name for name in names if any(ending_in([name], each) for each in wanted)}
    return parameters | (paths - {name.rpartition(".")[0] for name in parameters})
