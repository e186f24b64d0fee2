"""The teacher of `objective.kind=distill`: found, and compared with the student and the data before a rank starts."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from stageloom.core import UsageError
from stageloom.trainer._data.config import DataConfig
from stageloom.trainer._data.prepare import TokenData
from stageloom.trainer._data.tokens.tokenizer import Tokenizer, tokens_of
from stageloom.trainer._model.config import ModelConfig
from stageloom.trainer._model.model import ModelSpec
from stageloom.trainer._model.revisions import Commits, pin_revisions
from stageloom.trainer._model.supported import EXPERTS, text_settings
from stageloom.trainer._model.transformer_spec import TransformerSpec, describe_transformer
from stageloom.trainer._train.configs.parallel import ParallelConfig
from stageloom.trainer._train.configs.pretrained import run_with_commits
from stageloom.trainer._train.configs.schema import Config

_KEY = "objective.teacher"
_PROBE = "It's 12345 degrees, isn't it?\n\n    x = f(e, 10)  # \u4e16\u754c"
_OR_CACHED = "A teacher that is cached with objective.teacher_top_k has no such limit."


def pin_teacher(config: Config) -> Commits:
    """Afterwards it is at a commit. A student with no tokenizer of its own has the teacher's."""
    objective, data = config.objective, config.data
    if not objective.teacher:
        return {}
    with _named():
        teacher = _section(config)
        commits = pin_revisions(teacher, DataConfig(), run_with_commits(config), config.pipeline.timeout)
    objective.teacher_revision = teacher.revision
    if not (data.tokenizer or config.model.name or config.model.lora_adapter) and _has_tokenizer(teacher):
        data.tokenizer, data.tokenizer_revision = teacher.name, teacher.revision
    return commits


def describe_teacher(config: Config, student: ModelSpec, tokenizer: Tokenizer, *, weights: bool) -> ModelSpec:
    """The tokenizers are compared first, so that no weights are downloaded for a teacher that will be refused."""
    section = _section(config)
    if _has_tokenizer(section):
        _check_tokenizer(section, tokenizer)
    section.from_scratch = not weights
    with _named():
        sizes: dict[str, Any] = {"vocabulary": tokenizer.needed_rows, "length": config.data.sequence_length or 1}
        teacher = describe_transformer(section, head="log_probs", seed=0, cache_dir=config.data.cache_dir, **sizes)
    if not (_has_tokenizer(section) or config.data.tokenizer):  # Llama 2's and Mistral's have one size.
        raise UsageError(
            f"{_KEY}={section.name} has no tokenizer files, so nothing shows that its tokens are the student's. "
            "Save its tokenizer there, or name the one that both models were trained with in data.tokenizer."
        )
    for key, spec in (("model.name", student), (_KEY, teacher)):
        if isinstance(spec, TransformerSpec) and spec.config.name and not _has_readout(spec):
            raise UsageError(
                f"{key}={spec.config.name} does more to its head's product than scale it and cap it, so "
                "objective.kind=distill cannot make its logits a slice at a time"
            )
    return teacher


def check_teacher_data(teacher: ModelSpec, data: TokenData) -> None:
    """Added tokens that only the student has must not occur."""
    import torch

    from stageloom.trainer._model.pretrained import context_length

    name, tokenizer = teacher.config.name, data.tokenizer
    if any("images" in split.largest(1, torch.device("cpu")) for split in (data.train, data.held_out) if split):
        raise UsageError("objective.kind=distill gives its teacher only tokens, and the data has images")
    if data.length > (context := context_length(teacher.config) or data.length):
        raise UsageError(
            f"data.sequence_length={data.length} is more than the {context:,} positions of {_KEY}={name}; lower it"
        )
    if not tokenizer.added:
        return
    known = tokens_of(_tokenizer(teacher.config)) if _has_tokenizer(teacher.config) else tokenizer.added
    unknown = {token for token in tokenizer.added if token not in known or token >= teacher.vocabulary}
    if unknown and (used := sorted(unknown.intersection(data.used_tokens()))):
        raise UsageError(
            f"the data has the token {tokenizer.added[used[0]]}, which {_KEY}={name} does not know. Take it out, or "
            "use a teacher that has it."
        )


def check_teacher_layout(parallel: ParallelConfig, teacher: ModelSpec) -> None:
    """A live teacher is split as its student is."""
    name, sizes = f"{_KEY}={teacher.config.name}", teacher.divided_sizes()
    for what, size in sizes.items():
        if size % parallel.tensor:
            raise UsageError(
                f"parallel.tensor={parallel.tensor} does not divide the {size} {what} of {name}. {_OR_CACHED}"
            )
    if parallel.context > 1:
        problem, ranks = teacher.context_problem(), parallel.context * parallel.tensor
        if not problem and sizes.get("attention heads", ranks) < ranks:
            problem = f"it has fewer attention heads than the {ranks} context and tensor ranks"
        if problem:
            raise UsageError(
                f"parallel.context={parallel.context} cannot split the rows of {name}, because {problem}. {_OR_CACHED}"
            )


def with_experts(student: ModelSpec, teacher: ModelSpec | None) -> ModelSpec:
    """Expert ranks also serve a dense student of a mixture."""
    is_dense = not student.is_custom and not any(text_settings(student.settings).get(key) for key in EXPERTS)
    has_experts = teacher and any(text_settings(teacher.settings).get(key) for key in EXPERTS)
    return teacher if teacher and is_dense and has_experts else student


def _section(config: Config) -> ModelConfig:
    return ModelConfig(name=config.objective.teacher, revision=config.objective.teacher_revision, balancing_weight=0)


@contextmanager
def _named() -> Iterator[None]:
    """What reads a model speaks of the `model` section."""
    try:
        yield
    except UsageError as error:
        text = str(error).partition(" To train its architecture anew")[0]
        raise UsageError(text.replace("model.name", _KEY).replace("model.revision", f"{_KEY}_revision")) from None


def _has_readout(spec: ModelSpec) -> bool:
    from stageloom.trainer._model.cutting import outline_of, training_settings

    return outline_of(training_settings(spec.settings, spec.config), spec.head).readout is not None


def _has_tokenizer(teacher: ModelConfig) -> bool:
    from stageloom.trainer._data.tokens.files import tokenizer_folder

    folder = tokenizer_folder(str(teacher.name), _KEY, teacher.revision)
    patterns = ("tokenizer*", "vocab.*", "*.model", "tekken.json")
    return any(path.is_file() for pattern in patterns for path in folder.glob(pattern))


def _tokenizer(teacher: ModelConfig) -> Any:
    from stageloom.trainer._data.tokens.pretrained import open_pretrained

    return open_pretrained(str(teacher.name), _KEY, teacher.revision)


def _check_tokenizer(teacher: ModelConfig, tokenizer: Tokenizer) -> None:
    """One of the two may have added tokens after all of the other's."""
    source = _tokenizer(teacher)
    own, theirs = tokenizer.tokens(), tokens_of(source)
    added = {*(tokenizer.added.keys() - theirs.keys()), *(source.added_tokens_decoder.keys() - own.keys())}
    differing = [index for index in sorted((own.keys() | theirs.keys()) - added) if own.get(index) != theirs.get(index)]
    if differing:
        at = differing[0]
        problem = f"{len(differing):,} ids differ, such as {at}, which is {theirs.get(at)!r} and {own.get(at)!r}"
    elif source.encode(_PROBE, add_special_tokens=False) != list(tokenizer.encode_batch([_PROBE])[0]):
        problem = "they cut the same text into other tokens"
    else:
        return
    raise UsageError(
        f"{_KEY}={teacher.name} has another tokenizer than the student's, {tokenizer.name}: {problem}. Use a teacher "
        f"of the student's family. For a student from scratch, set data.tokenizer={teacher.name}."
    )
