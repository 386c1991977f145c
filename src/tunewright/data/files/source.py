"""What a name such as rows.csv, folder:test or owner/name stands for."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from tunewright.config.spec import DataSpec
from tunewright.data.files import customizer, reader, splits
from tunewright.data.files.record import Record
from tunewright.data.images import IMAGE_SUFFIX
from tunewright.errors import DataError, SpecError

_HUB_NAME = re.compile(r"(?:hf://datasets/)?(?P<name>\w[\w.-]*/\w[\w.-]*)(?:@(?P<revision>[\w./-]+))?")
_PARTED = re.compile(r"(.+):((?:[\w.-]+/)*[\w.-]+)")
_CARD = "README.md"


@dataclass(frozen=True)
class Source:
    name: str  # finds the same rows from any directory, and after the hub's copy changes
    files: dict[str, Path]  # by their names within it
    left_out: tuple[str, ...] = ()  # its other files of rows
    root: Path | None = None  # the folder that they are in

    def records(self, columns: Collection[str]) -> Iterator[Record]:
        for name, file in self.files.items():
            for found in reader.read_file(file, columns):
                yield replace(found, file=name if len(self.files) > 1 else "", root=self.root)


def find(name: str | Path, split: str = "train", cache: Path | None = None, token: str | None = None) -> Source:
    """`split` is the part to take of a folder or a hub data set, unless the name ends in :SPLIT or :SUBSET/SPLIT."""
    if not (name := str(name)):
        raise SpecError("No data is named. Give --data, or data.path: a file, a folder or a hub data set.")
    parted = None if local_path(name).exists() else _PARTED.fullmatch(name)
    place, part = parted.groups() if parted else (name, "")
    path = local_path(place)
    if path.is_file() and not part:
        return Source(str(path), {path.name: path})
    subset, _, wanted = (part or split).rpartition("/")

    def choose(names: Collection[str], folder: Path | None) -> tuple[list[str], tuple[str, ...]]:
        if not (files := splits.data_files(names)):
            remedy = "".join(f" Save {name} as one." for name in splits.unreadable_files(names)[:1])
            raise DataError(f"{place} holds no JSONL, JSON, CSV, TSV, Excel, Parquet or text file.{remedy}")
        card = (folder / _CARD).read_text("utf-8-sig", errors="replace") if folder else ""
        chosen = splits.choose(place, files, card, subset, wanted, named=bool(part))
        return chosen, tuple(sorted({*files, *splits.unreadable_files(names)} - {*chosen}))

    if path.is_dir():
        names = _names_in(path)
        pinned, folder, (chosen, left_out) = str(path), path, choose(names, path if _CARD in names else None)
    elif is_on_hub(name) and (hub_name := _HUB_NAME.fullmatch(place)):
        from tunewright.data.files.hub import Repository

        hub = Repository(hub_name["name"], "dataset", hub_name["revision"], cache, token)
        chosen, left_out = choose(hub.sizes, hub.fetch([_CARD]) if _CARD in hub.sizes else None)
        images = {f"*{suffix.group()}" for suffix in filter(None, map(IMAGE_SUFFIX.search, hub.sizes))}
        pinned, folder = f"hf://datasets/{hub.name}@{hub.commit}", hub.fetch(chosen, images)
    else:
        state = "is not a file that can be read twice" if local_path(name).exists() else "does not exist"
        raise DataError(f"{name} {state}. Name a file of rows, a folder or a hub data set.")
    files = {name: folder / name for name in chosen}
    return Source(f"{pinned}:{part}" if part else pinned, files, left_out, folder.absolute())


def find_rows(name: str, kind: str, split: str = "train") -> Source:
    """As `find` does, but a folder of the `kind` "customizer" is read by that layout's rules."""
    if kind != "customizer" or not (name and (path := local_path(name)).is_dir()):
        return find(name, split)
    names = _names_in(path)
    chosen = customizer.choose_in(path, names, split)
    others = {*splits.data_files(names), *splits.unreadable_files(names)}
    if not chosen:
        found, folder = ", ".join(sorted(others)[:8]) or "no files of rows", "training" if split == "train" else split
        raise DataError(f"{name} has no .jsonl file under {folder}/. It has {found}.")
    return Source(str(path), {name: path / name for name in chosen}, tuple(sorted(others - {*chosen})), path)


def held_out(data: DataSpec) -> float | str:
    """`data.validation`, but that in Customizer's layout a share gives way to the folder's validation files."""
    share = data.format == "customizer" and data.path and data.validation and not isinstance(data.validation, str)
    has_files = share and customizer.choose_in(path := local_path(data.path), _names_in(path), "validation")
    return data.path if has_files else data.validation


def _names_in(folder: Path) -> list[str]:
    """A linked folder is not entered, and ends in a slash so that it is named."""
    entries = (entry for entry in folder.rglob("*") if entry.is_symlink() or not entry.is_dir())
    return [entry.relative_to(folder).as_posix() + "/" * entry.is_dir() for entry in entries]


def is_on_hub(name: str, home: Path = Path()) -> bool:
    """owner/name is, unless it is a path from `home` or is named like a file of rows."""
    place = parted[1] if (parted := _PARTED.fullmatch(name)) else name
    return bool(_HUB_NAME.fullmatch(place)) and not (home / place).exists() and not splits.data_files([place])


def local_path(name: str) -> Path:
    try:
        path = Path(name).expanduser().absolute()
        path.exists()
    except (OSError, RuntimeError) as error:
        raise DataError(f"Cannot read {name}: {getattr(error, 'strerror', error)}.") from None
    return path
