"""What a resumed run must share with the one that saved: the model, the data and the order of samples."""

import hashlib
import json
import re
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from stageloom.core import UsageError
from stageloom.mup import Scaling
from stageloom.trainer._checkpoint.chunks import Record
from stageloom.trainer._config.load import values_of
from stageloom.trainer._model.model import Model
from stageloom.trainer._model.peft_adapter import adapter_fingerprint
from stageloom.trainer._mup.scaling import scaling_record
from stageloom.trainer._objectives.distill import Distill
from stageloom.trainer._objectives.objective import Objective
from stageloom.trainer._train.configs.load import config_text
from stageloom.trainer._train.configs.schema import Config
from stageloom.trainer._train.job import Job
from stageloom.trainer._user_code import settings_of

_ALWAYS_THE_SAME = ("run.seed", "objective.kind", "objective.mtp_depth", "hiddens.transform", "hiddens.enc_output_name")
# The weights and the architecture are compared themselves, so a model's folder may move.
_FREE_IN_A_MODEL = tuple(
    f"model.{key}"
    for key in (
        "name",
        "revision",
        "function",
        "dropout",
        "lora_dropout",
        "balancing_weight",
        "bias_rate",
        "compile",
        "lora_adapter",
        "lora_adapter_revision",
    )
)
# A run that did not record these has not changed them by recording them.
_FILLED_IN = ("model.revision", "data.tokenizer_revision", "model.lora_tokens")
_NOT_THE_ARCHITECTURE = ("transformers_version", "_name_or_path")
_PART_OF_THE_SCALING = {
    f"mup.{key}"
    for key in ("base_heads", "base_layers", "depth_alpha", "output_mult", "scale_weight_decay", "scale_eps")
}
_BEARS_ON_THE_RESULT = (
    *("optimizer.", "precision.", "hiddens.", "mup.", "train.global_batch"),
    *("model.function", "model.dropout", "model.lora_dropout", "model.balancing_weight", "model.bias_rate"),
    *(
        f"objective.{key}"
        for key in ("args", "reduction", "mtp_", "beta", "gamma", "loss_type", "label_", "sft_weight", "z_loss")
    ),
    *(f"objective.{key}" for key in ("teacher_dtype", "teacher_top_k", "temperature", "divergence")),
)
#: What a run may change of the architecture that it starts from: positions, and what only training reads.
_FREE_IN_A_NEW_RUN = re.compile(r"rope|rotary|max_pos|n_positions|n_ctx|max_seq|sliding_window|drop|aux_loss|use_cache")
_TEACHER_CHANGED = "the weights or the config of objective.teacher have changed"
_SAMPLES, _SAMPLE_BYTES = 256, 1024


def config_record(config: Config) -> Record:
    record: Record = yaml.safe_load(config_text(config))
    return record


def identify(job: Job) -> Record:
    """Only the user's own files, so that no later release's code can make a run look like another."""
    settings = job.model.settings if job.config.model.name else {}
    kept = {key: value for key, value in settings.items() if key not in _NOT_THE_ARCHITECTURE}
    return {
        "architecture": {key: json.dumps(value, sort_keys=True) for key, value in kept.items()},
        "weights": _sample_weights(job),
        "whole_weights": job.model.fingerprint(),
        "adapter": adapter_fingerprint(job.config.model),
        "data": job.data.train.fingerprint,
        "given": _identify_given(job),
        **({"teacher": job.objective.teacher_fingerprint()} if isinstance(job.objective, Distill) else {}),
        "probe": list(job.probe),
    }


def _identify_given(job: Job) -> dict[str, str]:
    """The config has only the names of a script's parts."""
    model, objective = job.config.model, job.config.objective.given
    found = {"model": settings_of(model.given), "optimizer": settings_of(job.config.optimizer.given)}
    if model.is_built:
        module = model.given_module()
        kinds, shapes = (type(each).__name__ for each in module.modules()), (p.shape for p in module.parameters())
        found["model"] = repr([*kinds, *map(tuple, shapes)])
    if objective is not None:
        # The attributes of one with state change as it trains.
        own = settings_of(objective) if type(objective).state_dict is Objective.state_dict else ""
        found["objective"] = own + settings_of(type(objective).loss)
    return {name: hashlib.sha256(text.encode()).hexdigest()[:16] for name, text in found.items()}


def changed_parts(saved: Record, now: Record) -> list[str]:
    """Of those that a script gives, in words."""
    was, given = (each["identity"].get("given", {}) for each in (saved, now))
    return [f"the script's {name} has changed" for name, mark in given.items() if was.get(name, mark) != mark]


def identify_model(model: Model) -> Record:
    """A user's own model has no config, so its modules' classes stand for one."""
    modules = model.module.named_modules() if model.spec.is_custom else ()
    # Sharding gives a module a class of its own, derived from the user's.
    classes = {name: type(module).__name__.removeprefix("FSDP") for name, module in modules}
    return {"classes": classes, "mup": scaling_record(model)}


def changed_settings(saved: Record, now: Record) -> dict[str, str]:
    """Each key of the config that differs, with the difference in words.

    A key that the release which saved did not have counts as its default, so a default must keep what was done before.
    """
    changed: dict[str, str] = {}
    for name, usual in values_of(Config()).items():
        if isinstance(usual, dict):
            changed |= _changed(usual | saved.get(name, {}), now[name], f"{name}.")
    if "bias_rate" not in saved.get("model", {}) and not now["model"]["bias_rate"]:  # It goes on at 0.
        changed.pop("model.bias_rate", None)
    return changed


def _changed(saved: Mapping[str, Any], now: Mapping[str, Any], prefix: str) -> dict[str, str]:
    changed = {}
    for key in (key for key in now if key in saved and saved[key] != now[key]):
        if prefix + key in _FILLED_IN and saved[key] is None:
            continue
        was, is_now = ("null" if value is None else value for value in (saved[key], now[key]))
        changed[prefix + key] = f"{prefix}{key} was {was} and is now {is_now}"
    return changed


def result_changes(changes: Iterable[str], *, by_token: bool) -> bool:
    """Whether the run would have trained other weights under these changed keys."""
    return any(key.startswith(_BEARS_ON_THE_RESULT) or (key == "train.micro_batch" and not by_token) for key in changes)


def check_same_job(saved: Record, config: Record, identity: Record, folder: Path) -> None:
    changed, was = changed_settings(saved["config"], config), saved["identity"]
    among = partial(_among, changed)
    began = (saved.get("origin") or {}).get("named")
    if (named := config["checkpoint"]["init_from"]) and not (began and Path(began) == Path(named)):
        raise UsageError(
            f"{folder} holds a run that began {f'from {began}' if began else 'afresh'}, and not from {named}. "
            "Start the new run with run.dir=..., or leave out checkpoint.init_from to resume this one."
        )
    _refuse(folder, "other settings", among("checkpoint.reset_step") if named else [])
    _check_same_base(changed, was, identity, partial(_refuse, folder))
    _refuse(folder, "other settings", among(*_ALWAYS_THE_SAME))
    if was.get("teacher") != identity.get("teacher"):
        _refuse(folder, "another teacher", [changed.get("objective.teacher", _TEACHER_CHANGED)])
    if was["data"] != identity["data"]:
        data = config["data"]
        contents = (
            f"the contents of {data['path'] or data['function'] or 'data.sources'}, or its tokenizer, have changed"
        )
        _refuse(folder, "other data", among("data.", "evaluation.tokens") or [contents])
    differences = _changed(was["architecture"], identity["architecture"], "its ")
    _refuse(folder, "another model", [words for key, words in differences.items() if "drop" not in key])


def check_origin_fits(saved: Record, config: Record, identity: Record, folder: Path) -> list[str]:
    """For the checkpoint that a new run starts from. Returns the changes to the architecture, in words."""
    changed, was = changed_settings(saved["config"], config), saved["identity"]
    among, refuse = partial(_among, changed), partial(_refuse, folder, is_origin=True)
    overrides = changed.pop("model.overrides", None)
    if (had := bool(saved["config"]["model"].get("tower"))) != bool(config["model"]["tower"]):
        words = "images, and this run's has none" if had else "no images, and this run's has"
        refuse("another model", [f"its data had {words}, which decides whether the vision tower is a part of it"])
    _check_same_base(changed, was, identity, refuse)
    refuse("other settings", among("objective.mtp_depth", "hiddens.transform", "hiddens.enc_output_name"))
    # A checkpoint of release 0.1.0 has only the tokenizer's name.
    if was["probe"] != identity["probe"] if "probe" in was else "data.tokenizer" in changed:
        refuse("another tokenizer", among("data.tokenizer") or ["a text gives other tokens"])
    if config["objective"]["kind"] == "dpo":
        advice = (
            "dpo's reference is the model before any run, and would not be the one that the checkpoint has learnt. "
        )
        refuse("other settings", among("objective.kind", "run.seed"), advice)
    before, now = (_flattened({k: json.loads(v) for k, v in each["architecture"].items()}) for each in (was, identity))
    differences = _changed(dict.fromkeys(now) | before, dict.fromkeys(before) | now, "")
    refuse(
        "another model", [f"its {words}" for key, words in differences.items() if not _FREE_IN_A_NEW_RUN.search(key)]
    )
    notes = [f"its {words}" for words in differences.values()] or ([overrides] if overrides else [])
    if "teacher" in was and was["teacher"] != identity.get("teacher", was["teacher"]):
        notes.append(f"it had another teacher: {changed.get('objective.teacher', _TEACHER_CHANGED)}")
    return notes


def _flattened(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in settings.items():
        found |= _flattened(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return found


def _among(changed: Mapping[str, str], *prefixes: str) -> list[str]:
    return [words for key, words in changed.items() if key.startswith(prefixes)]


def _check_same_base(changed: Mapping[str, str], was: Record, now: Record, refuse: Callable[..., None]) -> None:
    """The model's keys, and the weights that it loads, of which a checkpoint has only the trained ones."""
    among = partial(_among, changed)
    refuse(
        "another model",
        [text for key, text in changed.items() if key.startswith("model.") and key not in _FREE_IN_A_MODEL],
    )
    # A checkpoint of release 0.1.0 has only the samples.
    if any(was.get(key, now[key]) != now[key] for key in ("weights", "whole_weights")):
        refuse("another model", among("model.name", "model.revision") or ["the pretrained weights have changed"])
    if was.get("adapter", "") != now["adapter"]:
        refuse("another model", among("model.lora_adapter") or ["the adapter that it began from has changed"])


def check_same_model(saved: Record, now: Record, folder: Path, *, is_origin: bool = False) -> None:
    """What is known only once the model is built."""
    refuse = partial(_refuse, folder, is_origin=is_origin)
    was, shapes = saved["shapes"], now["shapes"]
    refuse("another model", [f"{name} is gone" for name in was if name not in shapes])
    refuse("another model", [f"{name} is new" for name in shapes if name not in was])
    refuse("another model", _changed(was, shapes, "the shape of ").values())
    if (optimizer := saved.get("optimizer", "AdamW")) != now["optimizer"]:
        refuse("another optimizer", [f"it was {optimizer} and is now {now['optimizer']}"])
    if now["config"]["checkpoint"]["check_classes"]:
        renamed = "If a class has only been renamed, pass checkpoint.check_classes=false. "
        refuse("another model", _changed(saved["classes"], now["classes"], "module ").values(), renamed)
    changed = {key: words for key, words in changed_settings(saved["config"], now["config"]).items() if "mup." in key}
    # A latent model's scaling leaves out what is absorbed in its weights.
    if _scaling(saved["mup"]) != _scaling(now["mup"]) or changed.keys() & _PART_OF_THE_SCALING:
        refuse("another muP scaling", changed.values() or ["the multipliers differ"])


def _scaling(record: Record | None) -> Scaling | None:
    """As a value, since a later release may write the same scaling in another form."""
    return None if record is None else Scaling.from_dict(record)


def _refuse(folder: Path, what: str, differences: Iterable[str], advice: str = "", *, is_origin: bool = False) -> None:
    if found := list(differences):
        listed = "; ".join(found[:3]) + (f"; and {len(found) - 3} more" if len(found) > 3 else "")
        advice += (
            "Change that back to start from it. For its weights alone, export it and name the result in model.name."
            if is_origin
            else "Change that back to resume it, or start a new run with run.dir=..."
        )
        raise UsageError(f"{folder} holds a run with {what}: {listed}. {advice}")


def _sample_weights(job: Job) -> str:
    """A hash of some places in each file."""
    digest = hashlib.sha256()
    if stored := job.model.checkpoint:
        for name in sorted({entry.file for entry in stored.entries.values()}):
            with (stored.folder / name).open("rb") as file:
                size = file.seek(0, 2)
                for sample in range(_SAMPLES):
                    file.seek(size * sample // _SAMPLES)
                    digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()
