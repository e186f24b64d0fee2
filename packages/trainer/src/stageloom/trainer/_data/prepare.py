"""From the `data` section to the tokenizer and the splits. Byte tokens need neither torch nor transformers."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from stageloom.core import UsageError
from stageloom.trainer._config.checks import exists, spelling, user_path
from stageloom.trainer._data.base import Data
from stageloom.trainer._data.config import LONGEST, USUAL_LENGTH, DataConfig, SourceConfig, Task, cache_folder
from stageloom.trainer._data.dividing import SourceFiles, find_sources, mixed
from stageloom.trainer._data.split import TokenSplit
from stageloom.trainer._data.stores.cache import Cache
from stageloom.trainer._data.stores.store import BLOCK, Store
from stageloom.trainer._data.tokenising import StoreBuilder
from stageloom.trainer._data.tokens.tokenizer import ByteTokenizer, Tokenizer, bytes_for_transformers
from stageloom.trainer._run.saved import saved_value
from stageloom.trainer._text import read_text

_LONGEST_TEMPLATE = 1 << 20


@dataclass(frozen=True, kw_only=True)
class TokenData(Data):
    """Tokenised records."""

    train: TokenSplit
    held_out: TokenSplit | None
    tokenizer: Tokenizer
    #: data.sequence_length, given or fitted.
    length: int
    cache: Cache
    speed_unit: str = "tokens"
    #: `Task.images`, if it has any.
    images: Any = None

    def used_tokens(self) -> set[int]:
        """Every token that occurs. They are read only once."""
        found: set[int] = set()
        for store in {part.store for split in (self.train, self.held_out) if split for part in split.parts}:
            key, listing = ["tokens", store.entry.facts["content"]], partial(_list_tokens, store)
            facts = self.cache.entry(key, "a list of tokens", listing).facts if len(store) > BLOCK else listing(Path())
            found.update(facts["tokens"])
        return found


def tokenise(
    data: DataConfig, task: Task, tokenizer: Tokenizer, *, held_out: int, context: Callable[[], int | None], run: Path
) -> TokenData:
    """Any number of processes may call it at once.

    `held_out` is a number of tokens, `context` gives the model's positions, and `run` may hold an earlier run.
    """
    if not data.path and not data.sources:
        raise UsageError("data.path is not set. Pass data.path=VALUE, or add it to the config.")
    if data.packing and task.rows == 2:
        raise UsageError(f"pairs are not packed, so leave data.packing out with objective.kind={task.kind}")
    shared = StoreBuilder(data, task, tokenizer, Cache(cache_folder(data.cache_dir)))
    sources = find_sources(data.mixed() if data.sources else [SourceConfig("", None, data)], shared, held_out)
    earlier = saved_value(run, "config", "data", "sequence_length")
    earlier = earlier if type(earlier) is int and 0 < earlier <= LONGEST else None
    if earlier and not data.sources:  # A run goes on with the tokens that it began with.
        first = sources[0].at(length := data.sequence_length or earlier)
        with suppress(LookupError, UsageError):
            prepared = _prepared([replace(first, builder=replace(first.builder, first_rules=True))], length)
            if prepared.train.fingerprint == saved_value(run, "identity", "data"):
                return prepared
    widest = [each.at(data.sequence_length or min(LONGEST, context() or LONGEST)) for each in sources]
    shared.coming.extend((each.builder, *path) for each in widest for path in each.paths(own_name=True))
    if data.sequence_length:
        return _prepared(widest, data.sequence_length)
    # The length holds every record, up to the model's context.
    longest = [each.longest() for each in widest]
    length = earlier or min(widest[0].builder.config.length, max(USUAL_LENGTH, *longest))
    return _prepared(
        [each if most <= length else each.at(length) for each, most in zip(widest, longest, strict=True)], length
    )


def _prepared(sources: list[SourceFiles], length: int) -> TokenData:
    builder, divided = sources[0].builder, [source.divided(length) for source in sources]
    tokenizer, unit = builder.tokenizer, "pair" if builder.task.rows == 2 else "row"
    trained = [each for each, source in zip(divided, sources, strict=True) if source.config.weight != 0]
    tokenizer.plain_chat = any(each.statistics.used_template for each in trained) and tokenizer.chat_template is None
    if any(each.train.store.marks is not None for each in trained):
        ends = ([tokenizer.eos_id] if each.train.store.marks is None else each.statistics.end_ids for each in trained)
        tokenizer.end_ids = tuple(dict.fromkeys(chain(*ends)))
    train, held_out, lines = divided[0].train, divided[0].held_out, divided[0].lines
    if sources[0].config.name:
        train, held_out, lines = mixed([source.config for source in sources], divided, builder, unit)
    return TokenData(
        train=train,
        held_out=held_out,
        lines=tuple(lines),
        tokenizer=tokenizer,
        unit=unit,
        length=length,
        cache=builder.cache,
    )


def load_tokenizer(data: DataConfig, model: str | None, revision: str | None, new: Sequence[str] = ()) -> Tokenizer:
    """The one that data.tokenizer names, or else the named model's, or else bytes."""
    key, name = ("data.tokenizer", data.tokenizer) if data.tokenizer else ("model.name", model)
    is_bytes = name is None or spelling(name) == ByteTokenizer.name
    no_template = spelling(data.chat_template or "") == "none"
    template = None if no_template or not data.chat_template else _read_template(data.chat_template)
    if is_bytes and new:
        raise UsageError("model.new_tokens cannot be added to the byte tokenizer; name another in data.tokenizer")
    if is_bytes and template is None:
        return ByteTokenizer()

    from stageloom.trainer._data.tokens.pretrained import PretrainedTokenizer, open_pretrained, own_template

    if is_bytes or name is None:
        return PretrainedTokenizer(ByteTokenizer.name, bytes_for_transformers(), template)
    source = open_pretrained(name, key, data.tokenizer_revision if data.tokenizer else revision)
    source.add_tokens(list(new), special_tokens=True)
    return PretrainedTokenizer(name, source, None if no_template else template or own_template(source))


def _read_template(name: str) -> str:
    if not exists(user_path(name)):
        raise UsageError(
            f"data.chat_template {name[:200]} does not exist. It is the path of a Jinja file, not a template's name. "
            "Leave it out for the tokenizer's own."
        )
    template = read_text(user_path(name), "data.chat_template", _LONGEST_TEMPLATE)
    if "messages" not in template:
        raise UsageError(f"data.chat_template {name} is not a chat template: it should be Jinja that writes `messages`")
    return template


def _list_tokens(store: Store, _: Path) -> dict[str, list[int]]:
    return {"tokens": store.distinct_tokens()}


def tokenise_datasets(config: DataConfig, seed: int, read: Callable[[DataConfig], TokenData]) -> TokenData:
    """Their examples are records. `read` is given a section that names them as files."""
    from stageloom.trainer._data.datasets import open_datasets, write_records

    names = config.function or "", config.held_out_function or ""
    with TemporaryDirectory(prefix="stageloom-") as folder:
        paths = Path(folder, "train.jsonl"), Path(folder, "held-out.jsonl")
        train, held_out, *_ = *map(partial(write_records, seed=seed), open_datasets(config), names, paths), None

        def renamed(text: str) -> str:
            return text.replace(str(paths[0]), names[0]).replace(str(paths[1]), names[1])

        images = config.image_folder or "."
        try:
            data = read(replace(config, path=train or "", held_out_path=held_out, format=None, image_folder=images))
        except UsageError as error:
            raise UsageError(renamed(str(error))) from None
    return replace(data, lines=tuple(map(renamed, data.lines)))
