"""From data.path to the files that it names, in a fixed order."""

import glob
import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from stageloom.core import UsageError
from stageloom.trainer._config.checks import user_path
from stageloom.trainer._data.config import DataConfig
from stageloom.trainer._data.files.file import File, PythonDocs, format_by_name
from stageloom.trainer._data.files.hub import Dataset
from stageloom.trainer._data.megatron.indexed import prefix_of, stem_of
from stageloom.trainer._text import counted, read_text

_HUB = "hf:"
_HUB_NAME = re.compile(r"[\w-][\w.-]*/[\w.-]+")
_ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e|notice|citation)(\..*)?|dataset_infos?\.json", re.IGNORECASE)
_HELD_OUT = {"test", "testing", "validation", "valid", "val", "dev", "eval", "evaluation", "heldout", "holdout"}
_SPLITS = {"train", "training", *_HELD_OUT}


@dataclass
class SourceSet:
    """What one path names."""

    sources: list[File | Dataset] = field(default_factory=list)
    #: The prefixes of Megatron files. These never come with other sources.
    indexed: list[Path] = field(default_factory=list)
    #: What the user should know about the choice.
    notes: list[str] = field(default_factory=list)

    def leave_out(self, held_out: "SourceSet") -> None:
        """A folder or a pattern may take in the held-out files too."""
        taken = {path.resolve() for path in held_out._paths()}
        shared = {path for path in self._paths() if path.resolve() in taken}
        if shared and shared != set(self._paths()):
            self.sources = [source for source in self.sources if source.files[0] not in shared]
            self.indexed = [prefix for prefix in self.indexed if stem_of(prefix) not in shared]
            self.notes.append(f"{counted(len(shared), 'held-out file')} left out, such as {min(shared)}")
        elif shared and len(taken) > len(shared):
            self.notes.append(f"{min(shared)} is both trained on and held out; narrow data.held_out_path")

    def is_within(self, held_out: "SourceSet") -> bool:
        own = {path.resolve() for path in self._paths()}
        return bool(own) and own <= {path.resolve() for path in held_out._paths()}

    def like_held_out(self) -> list[str]:
        """A note, if a pattern or a folder has taken in a file such as test.jsonl among others."""
        paths = set(self._paths())
        named = {path for path, name in _telling_words(list(paths)).items() if _HELD_OUT & set(name.split("_"))}
        return [f"{min(named)} is trained on too; data.held_out_path leaves it out"] if set() < named < paths else []

    def _paths(self) -> list[Path]:
        return [*map(stem_of, self.indexed), *(source.files[0] for source in self.sources if isinstance(source, File))]


def find(name: str, key: str, split: str | None, config: DataConfig) -> SourceSet:
    """`key` is the setting that holds `name`."""
    path = user_path(name)
    if os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises on a name that is too long)
        return _folder(path, key, split, config)
    if name.startswith(_HUB) or _names_a_dataset(name):
        return SourceSet([Dataset(name.removeprefix(_HUB), config.subset, split or "train", key)])
    if split or (config.subset and key == "data.path"):
        raise UsageError(f"{key} {name} has no splits or subsets, since it is not a folder or a data set")
    if name.startswith("builtin:"):
        return SourceSet([PythonDocs(name, key)])
    if os.path.lexists(path) or not re.search(r"[*?\[]", name):
        return _files([path], key, config)
    matches = [Path(match) for match in glob.glob(str(path), recursive=True)]  # noqa: PTH207 (it may be absolute)
    if not (files := [match for match in matches if not match.is_dir()]):
        raise UsageError(f"{key} {name} matches no file (looked from {Path.cwd()}); check the pattern")
    return _files(files, key, config)


def _names_a_dataset(name: str) -> bool:
    """owner/name, where there is no such folder as owner, and the name is not that of a file."""
    path = Path(name)
    is_file = format_by_name(path) or path.suffix.lower() in (".bin", ".idx", ".gz")
    return bool(_HUB_NAME.fullmatch(name)) and not is_file and not os.path.lexists(path.parent)


def _files(paths: list[Path], key: str, config: DataConfig) -> SourceSet:
    # Numbers count by value, so that part-2 comes before part-10.
    paths = sorted(paths, key=lambda path: (re.sub(r"\d+", lambda run: run[0].zfill(20), path.as_posix()), path))
    prefixes = [None if config.format else prefix_of(path) for path in paths]
    if not any(prefixes):
        return SourceSet([File(path, key, config.format) for path in paths])
    if None in prefixes:
        raise UsageError(f"{key} names Megatron files and also {paths[prefixes.index(None)]}; name one kind")
    return SourceSet(indexed=[prefix for prefix in dict.fromkeys(prefixes) if prefix])


def _folder(folder: Path, key: str, split: str | None, config: DataConfig) -> SourceSet:
    if config.subset:
        folder /= config.subset
    if (folder / "dataset_dict.json").is_file() or ((folder / "state.json").is_file() and any(folder.glob("*.arrow"))):
        return SourceSet([File(path, key, "arrow") for path in _saved_dataset(folder, key, split)])
    everything = [path for path in _walk(folder, key) if not _ABOUT_THE_DATA.fullmatch(path.name)]
    readable = [path for path in everything if config.format or format_by_name(path) or prefix_of(path)]
    if not readable:
        raise UsageError(f"{key} {folder} holds no data file of a known type. Set data.format to read every file.")
    chosen = _of_split(readable, folder, key, split)
    texts = [path for path in chosen if not config.format and format_by_name(path) == "text"]
    if 0 < len(texts) < len(chosen):
        raise UsageError(
            f"{key} {folder} holds both records and text, such as {texts[0]}. "
            f"Choose with a pattern, as in '{key}={folder}/*.jsonl'."
        )
    found = _files(chosen, key, config)
    left_out = {"of no known type": set(everything) - set(readable), "of other splits": set(readable) - set(chosen)}
    for why, left in left_out.items():
        if left:
            found.notes.append(f"{counted(len(left), 'file')} {why} left out, such as {min(left)}")
    return found


def _walk(folder: Path, key: str) -> Iterator[Path]:
    def refuse(error: OSError) -> None:
        raise UsageError(f"{key}: the folder {error.filename} cannot be read: {error.strerror}")

    seen: set[Path] = set()
    for parent, folders, files in os.walk(folder, onerror=refuse, followlinks=True):
        # A link may lead back to a folder that has been read.
        if (real := Path(parent).resolve()) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__MACOSX")))
        yield from (Path(parent, name) for name in files if not name.startswith((".", "~$")))


def _of_split(paths: list[Path], folder: Path, key: str, split: str | None) -> list[Path]:
    """A folder that has train.jsonl beside test.jsonl must not be trained on whole."""
    if split and not re.fullmatch(r"[\w.-]+", split):
        raise UsageError(f"the split {split} is not a name. A slice needs the datasets library: {key}=hf:{folder}")
    names = _telling_words(paths)
    wanted = [_words(split)] if split else ["_train_", "_training_"]
    chosen = [path for path in paths if any(word in names[path] for word in wanted)]
    # test/train-0.parquet is not for training, if there is also a train/train-0.parquet.
    others = _SPLITS - set("".join(wanted).split("_"))
    chosen = [path for path in chosen if not others & set(names[path].split("_"))] or chosen
    if split and not chosen and _words(split) in _words(os.path.relpath(_common(paths), folder)):
        return paths
    if split and not chosen:
        raise UsageError(f"{key} {folder} has no file with {split} in its name; check the split")
    rest = set(paths) - set(chosen)
    divided = chosen and any(_SPLITS & set(names[path].split("_")) for path in rest)
    return chosen if split or divided else paths


def _common(paths: list[Path]) -> str:
    return os.path.commonpath([path.parent.absolute() for path in paths])


def _telling_words(paths: list[Path]) -> dict[Path, str]:
    """A folder that all of them are in tells none apart, whatever it is called."""
    common = _common(paths) if paths else ""
    return {path: _words(os.path.relpath(path, common)) for path in paths}


def _words(name: str) -> str:
    joined = re.sub(r"(h[eo]ld)[ _-]out|(train|test|val|dev|eval)set", lambda m: m[2] or f"{m[1]}out", name.lower())
    return "_{}_".format("_".join(re.findall(r"[^\W\d_]+|\d+", joined)))


def _saved_dataset(folder: Path, key: str, split: str | None) -> list[Path]:
    """The files that `save_to_disk` wrote."""
    try:
        if (splits := folder / "dataset_dict.json").is_file():
            names = json.loads(read_text(splits, key, 1 << 20))["splits"]
            if (split or "train") not in names:
                raise UsageError(f"{key} {folder} has no split {split or 'train'}; choose from {', '.join(names)}")
            folder /= split or "train"
        elif split:
            raise UsageError(f"{key} {folder} holds a single split, so leave data.split and data.held_out_split out")
        state = json.loads(read_text(folder / "state.json", key, 1 << 24))
        return [folder / Path(file["filename"]).name for file in state["_data_files"]]
    except (json.JSONDecodeError, KeyError, TypeError):
        raise UsageError(f"{key} {folder} is not as `save_to_disk` wrote it; save the data set again") from None
