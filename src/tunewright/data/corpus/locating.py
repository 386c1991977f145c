"""Which kind of data a name stands for, and its files."""

import re
from collections.abc import Collection
from pathlib import Path

from tunewright.config.spec import DataSpec, Spec
from tunewright.data.corpus import energon
from tunewright.data.files import reader, splits
from tunewright.data.files.source import Source, find_rows, local_path
from tunewright.errors import DataError, SpecError
from tunewright.training.objectives import objective_of

_WANTED = {"megatron": "Megatron .idx file", "webdataset": "WebDataset .tar shard"}


def streams(spec: Spec) -> bool:
    """Whether the data is read as training goes. It need not be there, if the settings say so."""
    data = spec.data
    if objective_of(spec).trains_on_every_token or data.fill or data.blend:
        return True
    return format_of(data.path, data.format) not in ("auto", "rows", "customizer")


def check_streaming(data: DataSpec) -> None:
    """Refuse settings that do not suit data that streams."""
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


def format_of(name: str, named: str = "auto") -> str:
    """Stays "auto" for files of rows or text. A folder that holds rows beside its archives is taken for rows."""
    if named != "auto" or not name:
        return named
    path, _ = _parted(name)
    if not path.is_dir():
        if path.suffix == ".tar":
            return "webdataset"
        is_pair = path.suffix in (".bin", ".idx") or not path.exists()
        return "megatron" if is_pair and _index_of(path).is_file() else "auto"
    names = {entry.name for entry in path.glob("*")}
    shards = {name.removesuffix(".tar") for name in names if name.endswith(".tar")}
    rows = [name for name in splits.data_files(names) if re.sub(r"(_stats)?\.\w+$", "", name) not in shards]
    if energon.FOLDER in names or (shards and not rows):
        return "webdataset"
    return "megatron" if not rows and _indices(names) else "auto"


def validation_format(name: str, training: str) -> str:
    """The training data's format applies only where the name does not show another."""
    if (shown := format_of(name)) != "auto":
        return shown
    is_text = training == "text" and reader.suffix_of(name) == reader.TEXT
    return "auto" if splits.data_files([Path(name).name]) and not is_text else training


def locate(name: str, named: str = "auto", split: str = "train") -> Source:
    """As `find` does, for any format. Megatron's files are given by their .idx."""
    if (kind := format_of(name, named)) not in _WANTED or not name:
        return find_rows(name, named, split)
    path, part = _parted(name)
    if not path.is_dir():
        if part or not (file := _index_of(path) if kind == "megatron" else path).is_file():
            raise DataError(f"{name} is no {_WANTED[kind]} on this machine, nor a folder of them.")
        return Source(str(path), {file.name: file})
    names = [file.relative_to(path).as_posix() for file in path.rglob("*")]
    names = _indices(set(names)) if kind == "megatron" else sorted(name for name in names if name.endswith(".tar"))
    if not names:
        raise DataError(f"{path} holds no {_WANTED[kind]}.")
    declared = energon.shards_of(path, part or split) if kind == "webdataset" else None
    chosen = declared or splits.choose(str(path), names, "", "", part or split, named=bool(part))
    left_out = tuple(sorted({*names} - {*chosen}))
    return Source(f"{path}:{part}" if part else str(path), {name: path / name for name in chosen}, left_out)


def _parted(name: str) -> tuple[Path, str]:
    place, colon, part = name.rpartition(":")
    if colon and not local_path(name).exists() and local_path(place).is_dir():
        return local_path(place), part
    return local_path(name), ""


def _index_of(path: Path) -> Path:
    """Megatron names a pair by what the two names share."""
    return path.with_suffix(".idx") if path.suffix in (".bin", ".idx") else Path(f"{path}.idx")


def _indices(names: Collection[str]) -> list[str]:
    return sorted(name for name in names if name.endswith(".idx") and f"{name.removesuffix('.idx')}.bin" in names)
