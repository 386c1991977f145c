"""The workspace's `dataprep` folder. Rows are made in a draft inside it, and replace the old only when whole."""

import json
import logging
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Any

from tunewright.cookbook.dataprep.recipe import Progress, Recipe
from tunewright.cookbook.dataprep.sources import Built, Sources
from tunewright.cookbook.rows import Row, write_rows
from tunewright.data.cache import file_digest
from tunewright.data.turns import images_in
from tunewright.errors import DataError, RunError
from tunewright.runs import atomic

FORMAT_VERSION = 1
TRAIN, TEST = "train.jsonl", "test.jsonl"
_SUMMARY, _DROPPED, _IMAGES = "summary.json", "dropped.jsonl", "images"
_BOOKKEEPING = ("format_version", "inputs", "outputs", "image_files")
_log = logging.getLogger("tunewright")


class Dataprep:
    def __init__(self, path: Path, recipe: Recipe) -> None:
        self.path, self._recipe, self.sources = path, recipe, Sources(recipe)
        self._draft = path / f".next{atomic.PARTIAL}"
        for key in recipe.names:
            source = recipe.path(key)
            if source and source.resolve().is_relative_to(path.resolve()):
                raise RunError(f"{source} lies in {path}, which dataprep rewrites. Move it elsewhere.")
            if source and key.endswith("_FILE") and path.resolve().is_relative_to(source.resolve()):
                raise RunError(f"{key} holds the workspace, so dataprep would read its own rows. Name a file.")

    def pending(self) -> str | None:
        """Why the rows must be made, if they must. Rows that somebody else put or edited here are never replaced."""
        summary = _read(self.path / _SUMMARY)
        if _read(self._draft / _SUMMARY) or (not summary and atomic.is_vacant(self.path)):
            return "it has not finished"
        if not summary:
            if self._recipe.official or self._recipe.names.keys() & {"TRAIN_FILE", "TEST_FILE"}:
                raise RunError(f"{self.path} holds files that Tunewright did not make. Move them, to keep them.")
            if not all((self.path / name).exists() for name in (TRAIN, TEST)):
                raise RunError(
                    f"{self.path} was not made by Tunewright, and lacks {TRAIN} or {TEST}. Add it, or move it."
                )
            return None
        changes = self.sources.changes(summary["inputs"])
        lost = [name for name in (TRAIN, TEST, *summary["image_files"]) if not (self.path / name).exists()]
        if not (changes or lost):
            return None
        if edited := self._edited(summary):
            raise RunError(f"{self.path / edited[0]} was edited, and dataprep must make it again. Move it, to keep it.")
        return f"{' and '.join(changes)} changed" if changes else f"{lost[0]} is gone"

    def make(self, progress: Progress) -> None:
        """Images that an interrupted attempt drew from the same inputs are kept."""
        self._adopt_draft()
        if not self.pending():
            return
        draft, inputs = self._draft, self.sources.inputs
        with atomic.writing(self.path):
            if not (begun := _read(draft / "inputs.json")) or self.sources.changes(begun["inputs"]):
                atomic.remove(draft)
            (draft / _IMAGES).mkdir(parents=True, exist_ok=True)
        _write(draft / "inputs.json", {"inputs": inputs})
        built = self.sources.build(draft, progress)
        _require_both_sides(built)
        for name, rows in ((_DROPPED, map(asdict, built.dropped)), (TEST, built.test), (TRAIN, built.training)):
            with atomic.writing(self.path / name):
                atomic.sync(write_rows(draft / name, rows))
        images = {name.partition("#")[0] for row in [*built.training, *built.test] for name in _images_of(row)}
        outputs = {name: file_digest(draft / name) for name in (TRAIN, TEST)}
        _write(draft / _SUMMARY, _counts(built) | {"inputs": inputs, "outputs": outputs, "image_files": sorted(images)})
        self._adopt_draft()

    def describe(self) -> dict[str, Any]:
        """Say what the rows hold, and return the same."""
        summary = _read(self.path / _SUMMARY)
        if not summary or self._edited(summary):
            note = f"The rows in {self.path} were put or edited there. They are used as they are; any leak is unknown."
            _log.warning(note)
            return {"notes": [note]}
        pictured, dropped = summary["train_rows_with_images"], sum(summary["dropped"].values())
        _log.info(
            f"{summary['train_rows']:,} training rows ({pictured:,} with images), {summary['test_rows']:,} test rows."
        )
        _log.info(f"Dropped {dropped:,} rows{f', which {self.path / _DROPPED} names' if dropped else ''}.")
        for reason, count in list(summary["dropped"].items())[:8]:
            _log.warning(f"  {count:,}: {reason}")
        for leak, count in summary["leaks"].items():
            _log.log(logging.WARNING if count else logging.INFO, f"Leaks: {count:,} {leak}.")
        for note in summary["notes"]:
            _log.warning(note)
        return {key: value for key, value in summary.items() if key not in _BOOKKEEPING}

    def _adopt_draft(self) -> None:
        """If it is whole. Its summary moves last, so this can be cut short and done again."""
        if not (new := _read(self._draft / _SUMMARY)):
            return
        old = _read(self.path / _SUMMARY) or {"image_files": []}
        with atomic.writing(self.path):
            (self.path / _IMAGES).mkdir(exist_ok=True)
            for name in {*old["image_files"]} - {*new["image_files"]}:
                (self.path / _IMAGES / Path(name).name).unlink(missing_ok=True)
            for name in (*new["image_files"], _DROPPED, TEST, TRAIN, _SUMMARY):
                if (self._draft / name).exists():
                    (self._draft / name).replace(self.path / name)
            atomic.remove(self._draft)

    def _edited(self, summary: dict[str, Any]) -> list[str]:
        files = {name: digest for name, digest in summary["outputs"].items() if (self.path / name).exists()}
        return [name for name, digest in files.items() if file_digest(self.path / name) != digest]


def _counts(built: Built) -> dict[str, Any]:
    return {
        "train_rows": len(built.training),
        "test_rows": len(built.test),
        "train_rows_with_images": sum(bool(_images_of(row)) for row in built.training),
        "test_tasks": dict(sorted(Counter(row["task"] for row in built.test).items())),
        "dropped": dict(Counter(row.reason for row in built.dropped).most_common()),
        "leaks": built.leaks,
        "notes": built.notes,
    }


def _require_both_sides(built: Built) -> None:
    if not (built.training and built.test):
        reasons = Counter(row.reason for row in built.dropped).most_common(5)
        detail = "".join(f"\n  {count:,} dropped: {reason}" for reason, count in reasons)
        raise DataError(f"dataprep is left with no {'test' if built.training else 'training'} rows.{detail}")


def _images_of(row: Row) -> list[str]:
    return [part["image"] for message in row.get("messages", []) for part in images_in(message)]


def _write(file: Path, content: dict[str, Any]) -> None:
    atomic.write_text(file, json.dumps({"format_version": FORMAT_VERSION} | content, indent=2) + "\n")


def _read(file: Path) -> dict[str, Any] | None:
    try:
        content = json.loads(file.read_bytes())
        version = content["format_version"]
    except (OSError, ValueError, KeyError, TypeError):
        return None
    if version != FORMAT_VERSION:
        raise RunError(f"{file} has format version {version}, but this release reads {FORMAT_VERSION}. Upgrade.")
    return content
