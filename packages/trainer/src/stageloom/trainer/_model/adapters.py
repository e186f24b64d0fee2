"""What a run does to a frozen model: it adds adapters, and may quantize the rest."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from stageloom.core import UsageError
from stageloom.trainer._model.architecture import empty_model
from stageloom.trainer._model.computed import presenting
from stageloom.trainer._model.config import PARTS, ModelConfig
from stageloom.trainer._model.lora_plan import PEFT_ROWS, LoraPlan, peft_key, plan_lora
from stageloom.trainer._model.lora_targets import is_within
from stageloom.trainer._model.model import ModelSpec
from stageloom.trainer._model.quantization import LIKE, check_installed, forms_of, packed_name, quantize
from stageloom.trainer._model.quantized_files import Dequantized
from stageloom.trainer._model.token_rows import ROWS, add_token_rows
from stageloom.trainer._model.vocabulary import EditedFiles, stored_key
from stageloom.trainer._model.weights import DTYPES, WeightFiles
from stageloom.trainer._text import counted

Initialize = Callable[[str, nn.Module], None]
# Kept on the modules, since a block may be copied before it is filled.
_KEYS, _LAYER = "_adapter_keys", "_adapted_layer"


def check_adapters(model: Any, config: ModelConfig) -> None:
    """Before any weights are downloaded. `model` is untouched."""
    if config.quantize:
        check_installed(f"model.quantize={config.quantize}")
    if config.lora_rank and not any(getattr(config, part) for part in PARTS):  # Those are found later.
        plan_lora(model, config)


def beyond_plain_lora(spec: ModelSpec) -> str | None:
    """The setting that tensor ranks and muP have no rule for, if there is one."""
    config = spec.config
    if config.quantize or config.lora_dora:
        return "model.quantize" if config.quantize else "model.lora_dora"
    if not (config.lora_targets or config.lora_adapter) or spec.settings.get("model_type") == "t5":
        return None
    plan = plan_lora(empty_model(spec.settings, spec.head), config)
    others = [name for name in (*plan.modules, *plan.parameters) if name not in plan.structure.linears]
    return f"LoRA on {others[0]}" if others else None


class Adapters:
    """Changes the model in place. Without LoRA it does nothing, and peft, which is slow to import, stays out."""

    def __init__(self, model: Any, spec: ModelSpec) -> None:
        self._spec, self._plan = spec, plan_lora(model, spec.config) if spec.config.lora_rank else None
        self._settings: dict[str, Any] = {}
        self._quantized: list[str] = []
        self._transposed: list[str] = []
        files = spec.checkpoint
        self._exported = _ends_to_export(model, self._plan, files, spec.config.lora_tokens or []) if self._plan else {}
        self._stored = files.base if isinstance(files, EditedFiles) else files
        if self._plan:
            self._adapt(model, self._plan)
        self._trained = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)

    def around(self, initialize: Initialize) -> Initialize:
        """`initialize` fills the base model's tensors. It sees each module as the untouched model has it."""
        return partial(self._fill, initialize) if self._plan else initialize

    def describe(self) -> list[str]:
        config = self._spec.config
        if not self._plan:
            return []
        kind = f"{'rs' * config.lora_rslora}{'DoRA' if config.lora_dora else 'LoRA'}"
        parts = [f"frozen in {config.quantize}"] if config.quantize else []
        origin = f" from {config.lora_adapter}" if config.lora_adapter else ""
        parts.append(f"{kind} of rank {config.lora_rank}{origin} trains {self._trained:,}")
        if config.lora_tokens:
            parts.append(f"with the rows of {counted(len(config.lora_tokens), 'new token')}")
        return parts

    def record(self) -> dict[str, Any]:
        files = self._spec.checkpoint
        record: dict[str, Any] = {"edits": files.record()} if isinstance(files, EditedFiles) else {}
        if not self._plan:
            return record
        from stageloom.trainer._model.lora import lora_record

        if self._exported:
            record["edits"]["exported"] = self._exported
        if self._quantized:
            record["quantized"] = {"kind": self._spec.config.quantize, "weights": self._quantized}
        return record | lora_record(self._spec, self._settings) | {"transposed": self._transposed}

    def _adapt(self, model: Any, plan: LoraPlan) -> None:
        from stageloom.trainer._model.lora import adapt, adapt_parameter, is_transposed

        plan = replace(plan, modules=[path for path in plan.modules if path not in self._spec.unadapted])
        config, structure = self._spec.config, plan.structure
        if structure.is_tied and set(structure.ends) & set(plan.modules):
            raise RuntimeError("a tied embedding or head is to be adapted, and the spec has not been fitted to that")
        weights = {name: model.get_parameter(name) for name in (*structure.experts, *structure.routers)}
        weights |= {f"{p}.weight": model.get_parameter(f"{p}.weight") for p in (*structure.linears, *structure.ends)}
        owners = {name: model.get_submodule(name.rpartition(".")[0]) for name in weights}
        self._transposed = [name for name, weight in weights.items() if is_transposed(owners[name], weight)]

        self._settings = adapt(model, plan.modules, config, plan.adapter)
        self._settings |= {
            k: v for k, v in (("target_parameters", plan.parameters), ("modules_to_save", plan.saved)) if v
        }
        for path in plan.saved:
            model.get_submodule(path).requires_grad_(True)
        for path in plan.modules if config.lora_dora else ():
            layer = model.get_submodule(path)
            vars(layer.lora_magnitude_vector["default"])[_LAYER] = layer
        # Code that reads a weight from outside would keep it whole for the backward, or even write to it.
        called = [f"{path}.weight" for path in structure.quantizable if path not in structure.bypassed]
        called += [name for name in structure.experts if name not in structure.bypassed]
        for name in called if config.quantize else ():
            # A checkpoint that is quantized already has chosen what stays as it is.
            is_kept = isinstance(self._stored, Dequantized) and not self._stored.is_quantized(name)
            if not is_kept and not is_within(name, plan.saved):
                owner = owners[name]
                quantize(owner, name.rpartition(".")[2], str(config.quantize), transposed=isinstance(owner, Conv1D))
                self._quantized.append(name)
        for name in plan.parameters:
            adapt_parameter(model, name, weights[name], self._settings)
        if config.lora_tokens:
            ends = [model.get_submodule(path) for path in structure.ends if path not in plan.changed_ends]
            add_token_rows(ends, config.lora_tokens)
        if plan.adapter:
            _mark_adapters_weights(model, plan)

    @torch.no_grad()
    def _fill(self, initialize: Initialize, name: str, module: nn.Module) -> None:
        own = dict(module.named_parameters(recurse=False))
        if _LAYER in vars(module):
            own["weight"].copy_(_magnitude(vars(module)[_LAYER]))
        elif ".lora_" in name:
            for parameter in own.values():
                _draw(name, parameter)
        else:
            self._fill_base(initialize, name, module, own)
        if self._plan and self._plan.adapter:
            _load(module, self._plan.adapter.files)

    def _fill_base(self, initialize: Initialize, name: str, module: nn.Module, own: dict[str, nn.Parameter]) -> None:
        forms = forms_of(module)
        packed = {key: own.pop(packed_name(key)) for key in forms}
        rows, like = own.pop(ROWS, None), own.pop(LIKE, None)
        if like is not None:
            like.zero_()
            # Not in the run's dtype, so that every run and every export has the same base.
            dtype = _widest(self._stored)
            own |= {key: nn.Parameter(like.new_empty(form.shape, dtype=dtype), False) for key, form in forms.items()}
        with presenting(module, own):
            initialize(name, module)
        for key, form in forms.items():
            packed[key].copy_(form.pack(own[key]))
        if rows is not None:
            rows.copy_(own["weight"][list(vars(module)["token_ids"])])


def _ends_to_export(model: nn.Module, plan: LoraPlan, files: WeightFiles | None, tokens: list[int]) -> dict[str, str]:
    """The frozen parameters that an adapter must carry, since the base lacks them: peft's name and the checkpoint's."""
    if not isinstance(files, EditedFiles):
        return {}
    found = {}
    for path in (path for path in plan.structure.ends if not is_within(path, plan.saved)):
        for own, parameter in model.get_submodule(path).named_parameters(recurse=False):
            key = stored_key(files, f"{path}.{own}", parameter.shape) or ""
            if not (edit := files.edits.get(key)):
                continue
            trained = set() if path in plan.modules else set(tokens)
            if edit["in_adapter"] or set(range(files.base.entries[edit["source"]].shape[0], edit["rows"])) - trained:
                wrapper = ".base_layer" if path in plan.modules else ".token_adapter.base_layer" * bool(tokens)
                found[f"{path}{wrapper}.{own}"] = key
    return found


def _draw(name: str, parameter: Tensor) -> None:
    """As peft would. Drawn on the host in fp32, so a seed gives the same weights everywhere."""
    if ".lora_A" in name:
        bound = parameter.shape[1] ** -0.5
        parameter.copy_(torch.empty(parameter.shape).uniform_(-bound, bound))
    elif ".lora_embedding_B" in name:
        parameter.copy_(torch.randn(parameter.shape))
    else:
        parameter.zero_()


def _magnitude(layer: Any) -> Tensor:
    """DoRA's, with which a new adapter changes nothing."""
    base = layer.base_layer
    weight: Tensor = base.weight
    wide = torch.promote_types(weight.dtype, torch.float32)
    norms: Tensor = torch.linalg.vector_norm(weight, dim=1 if isinstance(base, nn.Linear) else 0, dtype=wide)
    return norms


def _widest(files: WeightFiles | None) -> torch.dtype:
    """A dtype that holds each of the matrices exactly."""
    found = {entry.dtype for entry in files.entries.values() if len(entry.shape) > 1} if files else set()
    return DTYPES[min(found)] if found in ({"BF16"}, {"F16"}) else torch.float32


def _mark_adapters_weights(model: nn.Module, plan: LoraPlan) -> None:
    """Says on each module which of the adapter's weights are its own. None may be missing, and none left over."""
    assert plan.adapter
    adapter, ends, keys = plan.adapter, plan.structure.ends, plan.adapter.keys
    where = f"the adapter in {adapter.files.folder}"
    # The checkpoint has been edited to give those of the embedding and the head.
    left = {name for name in keys if not (is_within(name, ends) and name.endswith((".weight", ".bias")))}
    left |= {name for name in keys if ".lora_" in name}
    for name, tensor in model.state_dict(keep_vars=True).items():
        path, _, own = name.rpartition(".")
        key, places, shape = peft_key(name, plan.parameters), None, tuple(tensor.shape)
        module = model.get_submodule(path)
        if own == ROWS:
            key = f"{ends[0] if plan.structure.is_tied else path}.{PEFT_ROWS}"
            left.discard(f"{path}.{PEFT_ROWS}")
            if key not in keys:
                continue
            places = [vars(module)["token_ids"].index(token) for token in adapter.tokens_of(path)]
            shape = len(places), shape[1]
        elif ".lora_" not in name and not is_within(name, plan.saved) and not (path == "score" and key in keys):
            continue
        if key not in keys:
            raise UsageError(f"{where} lacks {key}")
        entry = adapter.files.entries[keys[key]]
        if path in ends and own in ("weight", "bias"):
            continue
        if entry.shape != shape or (tensor.is_floating_point() and entry.dtype not in DTYPES):
            raise UsageError(
                f"{key} of {where} is {entry.dtype} {list(entry.shape)}, and the model needs {list(shape)}"
            )
        vars(module).setdefault(_KEYS, {})[own] = keys[key], places
        left.discard(key)
    if left:
        raise UsageError(f"{where} has {min(left)}, for which this model has no place")


def _load(module: nn.Module, files: WeightFiles) -> None:
    tensors = dict((*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)))
    for own, (key, places) in vars(module).get(_KEYS, {}).items():
        values = files.read(key).to(tensors[own])
        if not values.isfinite().all():
            raise UsageError(f"{key} in {files.folder} has values that are not finite in {values.dtype}")
        tensors[own][... if places is None else places] = values
