"""The settings whose defaults depend on the model's weights. A run that is resumed keeps those that it had."""

import zlib
from typing import TYPE_CHECKING

from stageloom.core import UsageError
from stageloom.trainer._data.prepare import Data
from stageloom.trainer._distributed.threads import one_thread
from stageloom.trainer._model.model import ModelSpec
from stageloom.trainer._run.saved import saved_value
from stageloom.trainer._train.schema import Config

if TYPE_CHECKING:
    from torch import nn

_MATRICES = ("embed_tokens.weight", "wte.weight", "lm_head.weight")
_SEEDS = (0x5EED0001, 0x5EED0002)


def fill_defaults(config: Config, model: ModelSpec, data: Data) -> None:
    run = config.run.folder
    if config.optimizer.lr is None:
        saved = saved_value(run, "config", "optimizer", "lr")
        config.optimizer.lr = saved if isinstance(saved, float) else _rate_for_own(config, model.vocabulary)
    if config.model.lora_rank and config.model.lora_tokens is None and not config.hiddens.enabled:
        if (section := saved_value(run, "config", "model")) is not None:
            config.model.lora_tokens = list(section.get("lora_tokens") or ())
        else:
            config.model.lora_tokens = _new_tokens(model, data)


def check_tokens(config: Config, model: ModelSpec, data: Data) -> None:
    """A tokenizer may have added tokens for which its own model has no row. They must then not be used."""
    tokenizer = data.tokenizer
    is_foreign = config.model.name and config.data.tokenizer not in (None, config.model.name)
    if is_foreign and saved_value(config.run.folder, "identity") is None:
        from stageloom.trainer._data.tokens.pretrained import check_loads_beside

        check_loads_beside(tokenizer, model.settings["model_type"])
    if tokenizer.vocabulary > model.vocabulary:
        if beyond := [token for token in data.used_tokens() if token >= model.vocabulary]:
            raise UsageError(
                f"the data has the token {tokenizer.decode(beyond[:1])}, and model.name={config.model.name} has no "
                "embedding for it. Take it out, or resize the embeddings with transformers' resize_token_embeddings."
            )
        tokenizer.vocabulary = model.vocabulary


def _new_tokens(model: ModelSpec, data: Data) -> list[int]:
    """The added tokens in the data that the base's own chat template lacks, or whose rows show no training."""
    from stageloom.trainer._model.token_rows import never_learnt

    tokenizer, weights = data.tokenizer, model.checkpoint
    if weights is None or not (used := set(tokenizer.added).intersection(data.used_tokens())):
        return []
    template, own = tokenizer.chat_template or "", tokenizer.own_templates
    found = {token for token in used if tokenizer.added[token] in template and tokenizer.added[token] not in own}
    found -= {tokenizer.eos_id, tokenizer.bos_id}
    spare = [*tokenizer.added, *range(tokenizer.vocabulary, model.vocabulary)]
    with one_thread():
        for key in (key for key in weights.entries if key.endswith(_MATRICES)):
            found |= never_learnt(weights.read(key), used, [token for token in spare if token < model.vocabulary])
    return sorted(found)


def _rate_for_own(config: Config, vocabulary: int) -> float:
    """Weights that come out the same under two seeds were loaded, unless the function has seeded them itself."""
    (first, is_seeded), (second, _) = (_matrices(config, vocabulary, seed) for seed in _SEEDS)
    same = [(size, trained) for key, (mark, size, trained) in first.items() if mark and second.get(key) == first[key]]
    total = sum(size for _, size, _ in first.values())
    if 2 * sum(size for size, _ in same) > total and not is_seeded:
        return config.usual_rate(pretrained=True)
    if any(trained for _, trained in same) or 2 * sum(size for size, _ in same) > total:
        raise UsageError(
            f"some of the weights of model.function={config.model.function} do not depend on run.seed, so they may be "
            f"pretrained, and no learning rate is safe to assume. Set optimizer.lr. The usual ones are "
            f"{config.usual_rate(pretrained=True):g} for pretrained weights, and "
            f"{config.usual_rate(pretrained=False):g} from scratch."
        )
    return config.usual_rate(pretrained=False)


def _matrices(config: Config, vocabulary: int, seed: int) -> tuple[dict[str, tuple[int, int, bool]], bool]:
    """Each one's checksum, size and whether it is trained, and whether the function has set a seed of its own."""
    import torch

    from stageloom.trainer._model.custom import call_function

    with one_thread(), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        named = call_function(config, vocabulary).named_parameters()
        found = {name: (_checksum(p), p.numel(), p.requires_grad) for name, p in named if p.dim() > 1}
        return found, torch.initial_seed() != seed


def _checksum(parameter: "nn.Parameter") -> int:
    """0 for one that has no values yet, or that is a constant or a pattern of two values, as the identity is."""
    if parameter.is_meta:
        return 0
    sample = parameter.detach().to_dense().reshape(-1)[:: parameter.numel() // 4096 | 1].float().cpu()
    return zlib.crc32(sample.contiguous().numpy().data) + 1 if len(sample.unique()) > 2 else 0
