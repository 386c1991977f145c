"""Finding the files that a name such as `rows.csv`, `folder:test` or `owner/name` stands for.

A folder or a hub data set may hold several splits, and its test rows must never be taken for training rows.
"""

import glob
import json
import os
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Literal, Self

import yaml

from tunewright.config.hub import downloading
from tunewright.config.spec import JOINER, DataSpec, Spec
from tunewright.data import readers, stars
from tunewright.data.conversation import ensure_list
from tunewright.data.files import RawRow, TypedNumber
from tunewright.data.images import IMAGE_SUFFIX
from tunewright.data.in_memory import Data, plain_rows
from tunewright.data.videos import VIDEO_SUFFIX
from tunewright.errors import DataError, SpecError
from tunewright.training.objectives import objective_of

_HUB_NAME = re.compile(r"(?:hf://datasets/)?(?P<name>\w[\w.-]*/\w[\w.-]*)(?:@(?P<revision>[\w./-]+))?")
_WITH_SPLIT = re.compile(r"(.+):((?:[\w.-]+/)*[\w.-]+)")
_README = "README.md"
_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "tests", "eval", "evaluation", "holdout", "heldout", "held"), "test"),
}
_NOT_ROWS = re.compile(  # hidden files, the lock file of an open workbook, and what describes a data set
    r"(?i)(?:^|/)(?:\.|~\$|__MACOSX/|(?:dataset_infos?|dataset_dict|state)\.json$|(?:readme|licen[cs]e)\.)"
    r"|(?:^|/)cache-\w+\.arrow$"  # and what `Dataset.map` leaves beside one
)
# The file that marks a run, an evaluation, Slurm jobs or a model, then one beside it, and then what is not rows there.
_OUTPUTS = {
    "spec.yaml": ("inputs.json", "**/*"),
    "answers.jsonl": (".lock", "*"),
    "jobs.json": (".lock", "**/*"),
    "config.json": ("*.safetensors", "*.json"),
    "adapter_config.json": ("*.safetensors", "*.json"),
}
ROLES = ".roles.json"  # the console's record of the split that its user gave each file
_CUSTOMIZER_FOLDERS = {
    "train": r"(?is)(training|train)/.+",
    "validation": r"(?is)(validation|valid|val|dev)/.+",
    "test": r"(?is)(testing|test)/.+",
}
_CUSTOMIZER_FILES = {"train": r"(?i)train[^/]*", "validation": r"(?i)(val|dev)[^/]*", "test": r"(?i)test[^/]*"}
_CORPUS_FILES = {"megatron": "Megatron .idx file", "webdataset": "WebDataset .tar shard"}
_ENERGON_FOLDER = ".nv-meta"
_BRACES = re.compile(r"\{(\d+)\.\.(\d+)\}|\{([^{}]*,[^{}]*)\}")


@dataclass(frozen=True)
class DataSource:
    """The files of one split of a data set."""

    name: str  # pinned: it finds the same rows from any directory, and after the hub's copy changes
    files: dict[str, Path]  # by their names within the data set
    root: Path  # the data set's folder
    left_out: tuple[str, ...] = ()  # the data set's other files of rows

    @classmethod
    def of(cls, name: str, root: Path, chosen: Sequence[str], among: Iterable[str] = ()) -> Self:
        return cls(name, {file: root / file for file in chosen}, root, tuple(sorted({*among} - {*chosen})))

    def rows(self, columns: Collection[str]) -> Iterator[RawRow]:
        for name, file in self.files.items():
            for row in readers.read_file(file, columns):
                yield replace(row, file=name if len(self.files) > 1 else "", root=self.root)


@dataclass(frozen=True)
class _Joined(DataSource):
    """Several data sets, one after another."""

    parts: tuple[DataSource, ...] = ()

    def rows(self, columns: Collection[str]) -> Iterator[RawRow]:
        return (replace(row, file=row.file or part.name) for part in self.parts for row in part.rows(columns))


@dataclass(frozen=True)
class _InMemory(DataSource):
    """Rows that were given in Python."""

    lines: tuple[str, ...] = ()  # as JSON

    def rows(self, columns: Collection[str]) -> Iterator[RawRow]:
        for number, line in enumerate(self.lines, start=1):
            yield RawRow(number, json.loads(line, parse_float=TypedNumber), folder=self.root)


def find_source(data: Data, split: str = "train", cache: Path | None = None, token: str | None = None) -> DataSource:
    """Find a file, or a split of a folder or hub data set. A final :SPLIT or :SUBSET/SPLIT overrides `split`."""
    if not isinstance(data, str | os.PathLike):
        lines = tuple(map(json.dumps, plain_rows(data, split)))
        return _InMemory(f"the given {type(data).__name__}", {}, Path.cwd(), lines=lines)
    if not (name := os.fspath(data)):
        raise SpecError("No data is named. Give --data, or data.path: a file, a folder or a hub data set.")
    if JOINER in name and not _path_and_split(name)[0].exists():
        parts = tuple(find_source(one, split, cache, token) for one in name.split(JOINER))
        joined = {f"{n}/{key}": file for n, part in enumerate(parts, start=1) for key, file in part.files.items()}
        return _Joined(JOINER.join(part.name for part in parts), joined, parts[0].root, parts=parts)
    if name in stars.SEEDS:
        file = stars.cached_rows(name).absolute()
        return DataSource.of(name, file.parent, [file.name])
    with_split = None if local_path(name).exists() else _WITH_SPLIT.fullmatch(name)
    location, part = with_split.groups() if with_split else (name, "")
    path = local_path(location)
    if path.is_file() and not part:
        return DataSource.of(str(path), path.parent, [path.name])
    subset, _, wanted = (part or split).rpartition("/")

    def choose(names: Collection[str], folder: Path | None) -> list[str]:
        if not (files := data_files(names)):
            remedy = "".join(f" Save {name} as one." for name in unreadable_files(names)[:1])
            raise DataError(f"{location} holds no JSONL, JSON, CSV, TSV, Excel, Parquet, Arrow or text file.{remedy}")
        readme = (folder / _README).read_text("utf-8-sig", errors="replace") if folder else ""
        return choose_split(location, files, readme, subset, wanted, named=bool(part))

    if path.is_dir():
        names = _names_in(path)
        chosen = choose(names, path if _README in names else None)
        pinned, folder = str(path), path
    elif is_on_hub(name) and (hub_name := _HUB_NAME.fullmatch(location)):
        hub = HubRepository(hub_name["name"], "dataset", hub_name["revision"], cache, token)
        names = list(hub.sizes)
        chosen = choose(names, hub.fetch([_README]) if _README in names else None)
        suffixes = (IMAGE_SUFFIX.search(name) or VIDEO_SUFFIX.search(name) for name in names)
        images = {f"*{suffix.group()}" for suffix in suffixes if suffix}
        pinned, folder = f"hf://datasets/{hub.name}@{hub.commit}", hub.fetch(chosen, images)
    else:
        state = "is not a file that can be read twice" if local_path(name).exists() else "does not exist"
        raise DataError(f"{name} {state}. Name a file of rows, a folder or a hub data set.")
    among = [*data_files(names), *unreadable_files(names)]
    return DataSource.of(f"{pinned}:{part}" if part else pinned, folder.absolute(), chosen, among)


def find_rows(name: str, data_format: str, split: str = "train") -> DataSource:
    """Like `find_source`, but if `data_format` is "customizer", a folder is read in NeMo Customizer's layout."""
    if data_format != "customizer" or not (name and (path := local_path(name)).is_dir()):
        return find_source(name, split)
    names = _names_in(path)
    chosen = customizer_files(path, names, split)
    others = {*data_files(names), *unreadable_files(names)}
    if not chosen:
        found = ", ".join(sorted(others)[:8]) or "no files of rows"
        folder = "training" if split == "train" else split
        raise DataError(f"{name} has no .jsonl file under {folder}/. It has {found}.")
    return DataSource.of(str(path), path, chosen, others)


def validation_setting(data: DataSpec) -> float | str:
    """Return `data.validation`. In Customizer's layout, a folder's own validation files replace a fraction."""
    if data.format == "customizer" and data.path and data.validation and not isinstance(data.validation, str):
        folder = local_path(data.path)
        if customizer_files(folder, _names_in(folder), "validation"):
            return data.path
    return data.validation


def is_on_hub(name: str, home: Path = Path()) -> bool:
    """Return whether a name has the form owner/name, and is neither a path from `home` nor named like a data file."""
    location = with_split[1] if (with_split := _WITH_SPLIT.fullmatch(name)) else name
    return bool(_HUB_NAME.fullmatch(location)) and not (home / location).exists() and not data_files([location])


def local_path(name: str) -> Path:
    try:
        path = Path(name).expanduser().absolute()
        path.exists()
    except (OSError, RuntimeError) as error:
        raise DataError(f"Cannot read {name}: {getattr(error, 'strerror', error)}.") from None
    return path


def data_files(names: Collection[str]) -> list[str]:
    """Return the names that hold rows. Arrow files may be caches and .txt files notes, so they count only alone."""
    suffixes = {name: readers.suffix_of(name) for name in sorted(names) if not _NOT_ROWS.search(name)}
    kinds = {*readers.ROWS} - {readers.ARROW}, {readers.ARROW}, {readers.TEXT}
    return next(filter(None, ([name for name in suffixes if suffixes[name] in kind] for kind in kinds)), [])


def unreadable_files(names: Collection[str]) -> list[str]:
    """Return the names that may hold rows in a format that is not read."""
    return [name for name in names if re.search(r"(?i)(\.(xls[bm]?|ods|arrow|zst|bz2|xz|zip)|/)$", name)]


def _names_in(folder: Path) -> list[str]:
    """List a folder's files at any depth. A linked folder is not entered, and is listed with a final slash."""
    found = [entry for entry in folder.rglob("*") if entry.is_symlink() or not entry.is_dir()]
    marks = (entry for entry in found if entry.name in _OUTPUTS and entry.parent != folder)
    outputs = {output for mark in marks for output in _outputs_beside(mark)}
    found = [entry for entry in found if entry not in outputs]
    for state in [entry for entry in found if entry.name == "state.json"]:
        if shards := _saved_shards(state):  # `save_to_disk` leaves behind the shards of an earlier save
            found = [one for one in found if one in shards or (one.parent, one.suffix) != (state.parent, readers.ARROW)]
            if missing := shards - {*found}:
                raise DataError(f"{state} lists {min(missing).name}, which is missing. Copy the whole folder.")
    return [entry.relative_to(folder).as_posix() + "/" * entry.is_dir() for entry in found]


def _outputs_beside(file: Path) -> Iterable[Path]:
    """Return the files that are not rows, if this one shows that its folder is a run, a model or the like."""
    beside, outputs = _OUTPUTS[file.name]
    return file.parent.glob(outputs) if any(file.parent.glob(beside)) else ()


def _saved_shards(state: Path) -> set[Path]:
    """Return the files that a `state.json` lists, if `save_to_disk` wrote it."""
    try:
        return {state.with_name(shard["filename"]) for shard in json.loads(state.read_bytes())["_data_files"]}
    except (OSError, ValueError, TypeError, KeyError, RecursionError):
        return set()


class HubRepository:
    """A Hugging Face hub repository, pinned to one commit.

    Opening it lists its files, which proves that the hub serves it. A commit that was fetched before needs no network.
    """

    def __init__(
        self,
        name: str,
        kind: Literal["model", "dataset"],
        revision: str | None = None,
        cache: Path | None = None,
        token: str | None = None,
    ) -> None:
        import huggingface_hub  # slow to import, and local data does not need it
        from huggingface_hub import errors

        self.name, self._kind, self._cache, self._token = name, kind, cache, token
        with suppress(OSError, ValueError, errors.CachedRepoTreeNotFoundError):
            if revision and huggingface_hub.file_download.REGEX_COMMIT_HASH.fullmatch(revision):
                files = huggingface_hub.get_cached_repo_tree(name, repo_type=kind, revision=revision, cache_dir=cache)
                self.commit, self.sizes = revision, {file.path: file.size for file in files}
                return
        with downloading(name, DataError, cache):
            api = huggingface_hub.HfApi(token=token)
            self.commit = str(api.repo_info(name, repo_type=kind, revision=revision).sha)
            tree = api.list_repo_tree(name, recursive=True, revision=self.commit, repo_type=kind)
            self.sizes = {file.path: file.size for file in tree if isinstance(file, huggingface_hub.RepoFile)}

    def fetch(self, names: Iterable[str], patterns: Iterable[str] = (), into: Path | None = None) -> Path:
        """Download these files and any that match the patterns, unless they are cached, and return their folder."""
        import huggingface_hub

        with downloading(self.name, DataError, into or self._cache):
            folder = huggingface_hub.snapshot_download(
                self.name,
                repo_type=self._kind,
                revision=self.commit,
                allow_patterns=[*map(glob.escape, names), *patterns],
                cache_dir=self._cache,
                local_dir=into,
                token=self._token,
            )
        return Path(folder)


# Splits


def choose_split(location: str, names: list[str], readme: str, subset: str, split: str, named: bool) -> list[str]:
    """Choose a split's files by the README's `configs`, or else by the words in their names.

    Unless the user `named` the split, files that name no split can stand in for it.
    """
    if declared := _declared_splits(readme):
        if not subset and len(declared) > 1 and "" not in declared:
            raise DataError(f"{location} has the subsets {', '.join(declared)}. Name one: {location}:SUBSET/{split}.")
        splits = declared.get(subset) or ({} if subset else next(iter(declared.values())))
        synonyms = (found for name, found in splits.items() if _SPLITS.get(name, name) == _SPLITS.get(split, split))
        patterns = splits.get(split) or next(synonyms, [])
        chosen = [name for name in names if any(_matches(name, pattern) for pattern in patterns)]
        offered = [f"{config}/{name}" for config, found in declared.items() if config for name in found]
    else:
        within = [name.removeprefix(f"{subset}/") for name in names if not subset or name.startswith(f"{subset}/")]
        chosen, offered = [name for name in within if _is_in_split(name, split)], names
        if len(groups := {_shard_group(name, split) for name in chosen}) > 1:
            raise DataError(f"{location} has {split} rows in {' and '.join(sorted(groups))}. Name one of them.")
        if not (chosen or named) and (split == "train" or not any(map(split_words, within))):
            chosen = [name for name in within if not split_words(name)]
        chosen = [f"{subset}/{name}" if subset else name for name in chosen]
    if not chosen:
        raise DataError(f"{location} has no {split} split. Name a file or add :SPLIT. It has {', '.join(offered[:8])}.")
    return chosen


def _declared_splits(readme: str) -> dict[str, dict[str, list[str]]]:
    """Read each subset's splits and their patterns from a README's front matter. The default subset is also ""."""
    subsets = {}
    try:
        for config in yaml.safe_load(readme.split("---")[1] if readme.startswith("---") else "")["configs"]:
            splits = dict[str, list[str]]()
            for entry in ensure_list(config["data_files"]):
                split, paths = (entry["split"], entry["path"]) if isinstance(entry, dict) else ("train", entry)
                splits.setdefault(str(split), []).extend(map(str, ensure_list(paths)))
            subsets[str(config["config_name"])] = splits
            if config.get("default") or config["config_name"] == "default":
                subsets[""] = splits
    except (yaml.YAMLError, RecursionError, TypeError, KeyError):
        return {}
    return {"": subsets[""]} | subsets if "" in subsets else subsets


def _matches(name: str, pattern: str) -> bool:
    """Match a glob in which `*` stays within a folder and `**` does not. A regex could take exponential time."""
    ends = {0}  # of the parts of the name that the pattern so far matches
    for piece in re.findall(r"\*\*/?|\[[\w-]++\]|[^*?\[]++|.", pattern.removeprefix("./")):
        if piece.startswith("*"):
            for at in range(min(ends), len(name)):
                within_folder = at in ends and name[at] != "/"
                if {"*": within_folder, "**": True, "**/": name[at] == "/"}[piece]:
                    ends.add(at + 1)
        elif piece == "?" or (piece.startswith("[") and piece != "["):
            ends = {at + 1 for at in ends if name[at : at + 1] != "/" and fnmatchcase(name[at : at + 1], piece)}
        else:
            ends = {at + len(piece) for at in ends if name.startswith(piece, at)}
        if not ends:
            return False
    return len(name) in ends


def _words(name: str) -> list[str]:
    """Split a name such as trainset, testData or train_sft into words, with synonyms of splits made standard."""
    words = re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
    return [_SPLITS.get(re.sub(r"(set|data|split)$", "", word), word) for word in words]


def split_words(name: str) -> list[str]:
    """Return the words of a name that are "train", "validation" or "test"."""
    return [word for word in _words(name) if word in _SPLITS.values()]


def _is_in_split(name: str, split: str) -> bool:
    """Match a file to a split by its last split word: training_data_test.jsonl and training/test.jsonl are tests."""
    same_split = not split_words(split) or split_words(name)[-1:] == split_words(split)[-1:]
    return same_split and bool(_words(split)) and set(_words(split)) <= set(_words(name))


def _shard_group(name: str, split: str) -> str:
    """Return a pattern that shards of one split share, and that subsets or copies in another format do not."""
    parts = name.split("/")
    depth = next((index for index, part in enumerate(parts) if _is_in_split(part, split)), 0)
    return "/".join([*parts[:depth], f"*{readers.suffix_of(name)}"])


# NeMo Customizer's layout


def customizer_files(folder: Path, names: Collection[str], split: str) -> list[str]:
    """Choose a split's files by the folder's `.roles.json`, and by the layout for files that it does not name."""
    roles = _read_roles(folder / ROLES) if ROLES in names else {}
    by_layout = {name for name in customizer_layout(names, split) if name not in roles}
    return sorted(by_layout | {name for name in names if roles.get(name) == split})


def customizer_layout(names: Collection[str], split: str) -> list[str]:
    """Choose the files in the split's folders, or else the top-level files that begin with its name.

    A lone top-level file that names no split is for training. Other file formats count only if a split has no .jsonl.
    """
    found = [name for name in data_files(names) if "/." not in name and readers.suffix_of(name) != readers.TEXT]
    usual = set(_prefer_jsonl(found))
    named = [name for name in found if name in usual or split_words(name)]
    top = [name for name in usual if "/" not in name]
    lone = top if len(top) == 1 and not split_words(top[0]) else []
    in_folders = [name for name in found if re.fullmatch(_CUSTOMIZER_FOLDERS[split], name)]
    at_top = [name for name in named if name not in lone and re.fullmatch(_CUSTOMIZER_FILES[split], name)]
    return _prefer_jsonl(in_folders or at_top) or (lone if split == "train" else [])


def _prefer_jsonl(names: list[str]) -> list[str]:
    return [name for name in names if name.lower().endswith(".jsonl")] or names


def _read_roles(file: Path) -> dict[str, str]:
    try:
        roles = json.loads(file.read_bytes())
        if all(role in _CUSTOMIZER_FOLDERS for role in roles.values()):
            return roles
    except (OSError, ValueError, AttributeError, TypeError, RecursionError):
        pass
    raise DataError(f"{file} should map each file's path to train, validation or test. Correct it, or remove it.")


# Corpora, which are streamed


def is_streaming(spec: Spec) -> bool:
    """Return whether the data is streamed during training. The files need not exist if the settings decide it."""
    data = spec.data
    if objective_of(spec).trains_on_every_token or data.fill or data.blend:
        return True
    return format_of(data.path, data.format) not in ("auto", "rows", "customizer")


def check_streaming(data: DataSpec) -> None:
    if data.max_length < 2:
        raise SpecError("data.max_length=1 leaves no token to predict. Raise it.")
    if data.split_by:
        raise SpecError("data.split_by needs every row read first, and this data streams. Name data.validation files.")
    if data.format == "customizer":
        raise SpecError("data.format=customizer is for rows that are all read first, and this data streams.")
    if data.format == "mock" and (data.path or data.blend or data.validation):
        raise SpecError(
            "data.format=mock makes its own tokens, so it takes no data.path, data.blend or data.validation. "
            "To train on data, set data.format=auto."
        )
    if data.path and data.blend:
        raise SpecError("data.path and data.blend both name the training data. Leave one out.")


def find_corpus(name: str, named: str = "auto", split: str = "train") -> DataSource:
    """Like `find_rows`, but also for WebDataset shards and for Megatron files, which are listed by their .idx."""
    if (kind := format_of(name, named)) not in _CORPUS_FILES or not name:
        return find_rows(name, named, split)
    path, part = _path_and_split(name)
    if not path.is_dir():
        if part or not (file := _index_of(path) if kind == "megatron" else path).is_file():
            raise DataError(f"{name} is no {_CORPUS_FILES[kind]} on this machine, nor a folder of them.")
        return DataSource.of(str(path), file.parent, [file.name])
    names = [file.relative_to(path).as_posix() for file in path.rglob("*")]
    names = _indices(set(names)) if kind == "megatron" else sorted(name for name in names if name.endswith(".tar"))
    if not names:
        raise DataError(f"{path} holds no {_CORPUS_FILES[kind]}.")
    declared = EnergonMetadata(path).shards(part or split) if kind == "webdataset" else None
    chosen = declared or choose_split(str(path), names, "", "", part or split, named=bool(part))
    return DataSource.of(f"{path}:{part}" if part else str(path), path, chosen, names)


def format_of(name: str, named: str = "auto") -> str:
    """Detect Megatron or WebDataset files, unless a format is `named`. Rows stay "auto", even beside archives."""
    if named != "auto" or not name:
        return named
    path, _ = _path_and_split(name)
    if not path.is_dir():
        if path.suffix == ".tar":
            return "webdataset"
        is_pair = path.suffix in (".bin", ".idx") or not path.exists()
        return "megatron" if is_pair and _index_of(path).is_file() else "auto"
    names = {entry.name for entry in path.glob("*")}
    shards = {name.removesuffix(".tar") for name in names if name.endswith(".tar")}
    rows = [name for name in data_files(names) if re.sub(r"(_stats)?\.\w+$", "", name) not in shards]
    if _ENERGON_FOLDER in names or (shards and not rows):
        return "webdataset"
    return "megatron" if not rows and _indices(names) else "auto"


def validation_format(name: str, training: str) -> str:
    """Return the format that the validation data's name shows, or else the `training` data's format."""
    if (shown := format_of(name)) != "auto":
        return shown
    is_text = training == "text" and readers.suffix_of(name) == readers.TEXT
    return "auto" if data_files([Path(name).name]) and not is_text else training


def _path_and_split(name: str) -> tuple[Path, str]:
    folder, colon, part = name.rpartition(":")
    if colon and not local_path(name).exists() and local_path(folder).is_dir():
        return local_path(folder), part
    return local_path(name), ""


def _index_of(path: Path) -> Path:
    """Return the .idx file of a Megatron pair, which may be named by either file or by their common prefix."""
    return path.with_suffix(".idx") if path.suffix in (".bin", ".idx") else Path(f"{path}.idx")


def _indices(names: Collection[str]) -> list[str]:
    return sorted(name for name in names if name.endswith(".idx") and f"{name.removesuffix('.idx')}.bin" in names)


class EnergonMetadata:
    """What `energon prepare` writes beside WebDataset shards. Any code that it names is never run."""

    def __init__(self, folder: Path) -> None:
        dataset, split = _read_energon_file(folder, "dataset"), _read_energon_file(folder, "split")
        self._folder, self._parts = folder, split.get("split_parts")
        self.excluded = set(_expand_braces(split.get("exclude")))  # shards, and samples as SHARD/KEY
        self.has_loader = "sample_loader" in dataset
        self.fields = dataset.get("field_map") or {}  # each field's member, as in `caption: json[text]`
        if not (isinstance(self.fields, dict) and all(isinstance(member, str) for member in self.fields.values())):
            raise DataError(
                f"{folder / _ENERGON_FOLDER}: field_map should give each field the name of a member, such as jpg."
            )

    def shards(self, split: str) -> list[str] | None:
        """Return the shards of a split, or None if the folder declares no splits."""
        if not isinstance(self._parts, dict):
            return None
        listed = _expand_braces(self._parts.get("val" if split == "validation" else split))
        if not (shards := [name for name in listed if name not in self.excluded]):
            offered = ", ".join(str(name) for name, names in self._parts.items() if names) or "none"
            raise DataError(f"{self._folder} has no {split} split. Add :SPLIT. It has {offered}.")
        return shards


def _read_energon_file(folder: Path, stem: str) -> dict[str, Any]:
    for file in filter(Path.exists, (folder / _ENERGON_FOLDER / f"{stem}.{suffix}" for suffix in ("yaml", "json"))):
        try:
            content = yaml.safe_load(file.read_bytes())
        except (OSError, yaml.YAMLError, RecursionError) as error:
            raise DataError(f"Cannot read {file}: {error}") from None
        if not isinstance(content, dict):
            raise DataError(f"{file} is not as `energon prepare` writes it.")
        return content
    return {}


def _expand_braces(patterns: Any) -> Iterator[str]:
    """Expand patterns such as shard-{000..127}.tar."""
    for pattern in map(str, patterns if isinstance(patterns, list) else []):
        if not (found := _BRACES.search(pattern)):
            yield pattern
            continue
        first, last, listed = found.groups()
        width = len(first) if first and first.startswith("0") else 0
        choices = listed.split(",") if listed else (str(n).zfill(width) for n in range(int(first), int(last) + 1))
        yield from _expand_braces([pattern[: found.start()] + choice + pattern[found.end() :] for choice in choices])
