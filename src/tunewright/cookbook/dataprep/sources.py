"""Where dataprep's rows come from, and whether that has changed."""

import hashlib
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from tunewright.cookbook.dataprep import bizbench, holdout, tatdqa
from tunewright.cookbook.dataprep.items import Dropped, Item
from tunewright.cookbook.dataprep.own_rows import Own, OwnRows
from tunewright.cookbook.dataprep.recipe import Progress, Recipe
from tunewright.cookbook.rows import Row
from tunewright.data.cache import file_digest
from tunewright.data.files.hub import Repository
from tunewright.data.files.source import find
from tunewright.errors import DataError, SpecError

_RULES = 1  # raise it when the same sources would give other rows
_IMAGE_BYTES = 2 * 10**9  # of the whole of TAT-DQA, with a margin
_TRAIN, _TEST = "TRAIN_FILE", "TEST_FILE"
_FINANCE = {"TATDQA_DIR": tatdqa, "BIZBENCH_DIR": bizbench}
_TEMPLATES = ("user_template", "completion_template", "prompt_template")


@dataclass
class Built:
    training: list[Row] = field(default_factory=list)
    test: list[Row] = field(default_factory=list)
    dropped: list[Dropped] = field(default_factory=list)
    leaks: dict[str, int] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


class Sources:
    def __init__(self, recipe: Recipe) -> None:
        self._recipe, self._own_rows = recipe, dict[str, OwnRows]()
        self._own_keys = [key for key in (_TRAIN, _TEST) if key in recipe.names]
        self._finance_keys = [] if _TRAIN in recipe.names else list(_FINANCE)

    @cached_property
    def inputs(self) -> dict[str, list[str | None]]:
        """Each input's name and, if it is on this machine, a hash of its content. It needs no network."""
        recipe = self._recipe
        inputs: dict[str, list[str | None]] = {"DATA_MODE": [f"rules {_RULES}, official: {recipe.official}", None]}
        inputs |= {
            f"data.{key}": [text, None] for key in ("system", *_TEMPLATES) if (text := getattr(recipe.data, key))
        }
        for key in self._own_keys:
            reading = f"{recipe.names[key]} {recipe.data.columns} {recipe.data.split_by}"
            inputs[key] = [reading, self._own(key).digest if recipe.is_here(key) else None]
        for key in self._finance_keys:
            folder, kind = recipe.path(key), _FINANCE[key]
            digests = "".join(map(file_digest, kind.local_files(folder))) if folder and folder.exists() else None
            inputs[key] = [
                recipe.names.get(key, kind.REVISION),
                digests and hashlib.sha256(digests.encode()).hexdigest(),
            ]
        return inputs

    def changes(self, earlier: dict[str, Any]) -> list[str]:
        """An input may move, or may be gone once it has been read."""

        def same(key: str) -> bool:
            (name, digest), (old_name, old_digest) = self.inputs[key], earlier[key]
            return digest == old_digest if digest else name == old_name

        return sorted({*self.inputs, *earlier} - {key for key in self.inputs if key in earlier and same(key)})

    def needs(self, out: Path) -> dict[Path, int]:
        """Bytes to be written, by folder. Asking shows that each source is there, or that the hub serves it."""
        self._check()
        size = sum(self._own(key).size for key in self._own_keys)
        for key in self._finance_keys:
            folder = self._recipe.path(key)
            size += sum(file.stat().st_size for file in _FINANCE[key].local_files(folder)) if folder else _IMAGE_BYTES
        fetched = sum(hub.sizes[name] for hub, names in self._repositories.values() for name in names)
        return {self._recipe.hub_cache: fetched, out: size}

    def build(self, out: Path, progress: Progress) -> Built:
        self._check()
        built = self._finance(out, progress) if self._finance_keys else Built()
        for key in self._own_keys:
            own = self._own(key)
            own.copy_images(out)
            built.dropped += own.dropped
            built.notes += own.notes
            if own.source.left_out and len(self._own_keys) == 1:
                built.notes.append(f"{key} does not take {', '.join(own.source.left_out[:5])}, of another split.")
        test = self._own(_TEST).rows if _TEST in self._own_keys else []
        if _TRAIN in self._own_keys:
            training, test = (self._own(_TRAIN).rows, test) if test else self._own(_TRAIN).hold_out()
            built.training = [row.training for row in training if row.training]
            _count_leaks(built, training, test)
        elif test:
            built.dropped += [
                Dropped(row["id"], "it is held out, and TEST_FILE is scored instead") for row in built.test
            ]
            built.leaks = {}
            built.notes.append("TEST_FILE is not compared with the finance training rows, so any leak is unknown.")
        built.test = [row.test for row in test if row.test] or built.test
        return built

    def _check(self) -> None:
        """Before any row is made. Rows that an earlier run made from the same inputs are not judged again."""
        for key in _TEMPLATES:
            needed = [_TRAIN] if key == "prompt_template" else [_TRAIN, _TEST]
            if getattr(self._recipe.data, key) and not {*needed} & {*self._own_keys}:
                raise SpecError(
                    f"SETTINGS has data.{key}, which joins columns, but the finance data sets have none. "
                    f"Name your own rows in {' or '.join(needed)}, or remove the setting."
                )
        for key in self._own_keys:
            self._own(key).require_enough()

    def _finance(self, out: Path, progress: Progress) -> Built:
        recipe = self._recipe
        fetched = {key: hub.fetch(files) for key, (hub, files) in self._repositories.items()}
        reports, programs = (recipe.path(key) or fetched[key] for key in _FINANCE)
        read = [*tatdqa.read(reports, out, recipe.official, progress), *bizbench.read(programs)]
        items = [item for item in read if isinstance(item, Item)]
        training, test, shared = (holdout.by_official if recipe.official else holdout.by_cookbook)(items)
        absent = {"TAT-DQA": tatdqa.absent_splits(reports), "BizBench": bizbench.absent_splits(programs)}
        notes = [f"The copy of {name} has no {' or '.join(lacks)} split." for name, lacks in absent.items() if lacks]
        if blind := sum(item.evidence_missing for item in items):
            notes.append(f"In {blind:,} rows, some of the marked evidence is not on the page that the model is given.")
        system = [{"role": "system", "content": recipe.data.system}] if recipe.data.system else []

        def with_system(row: Row) -> Row:
            return row | {"messages": [*system, *row["messages"]]}

        return Built(
            training=[with_system(item.training_row()) for item in training],
            test=[with_system(item.test_row()) for item in test],
            dropped=[*(item for item in read if isinstance(item, Dropped)), *shared],
            leaks=holdout.leaks(items, training, test),
            notes=notes,
        )

    @cached_property
    def _repositories(self) -> dict[str, tuple[Repository, list[str]]]:
        """The data sets of which there is no local copy, each with the files to fetch."""
        recipe, found = self._recipe, {}
        for key in (key for key in self._finance_keys if key not in recipe.names):
            kind = _FINANCE[key]
            try:
                hub = Repository(kind.NAME, "dataset", kind.REVISION, recipe.hub_cache, recipe.token)
            except DataError as error:
                raise DataError(f"{error} Or name a local copy in {key}.") from None
            found[key] = hub, list(filter(kind.is_wanted, hub.sizes))
        return found

    def _own(self, key: str) -> OwnRows:
        if key not in self._own_rows:
            recipe, split = self._recipe, "train" if key == _TRAIN else "test"
            source = find(recipe.path(key) or recipe.names[key], split, recipe.hub_cache, recipe.token)
            self._own_rows[key] = OwnRows(source, key == _TRAIN, recipe.data)
        return self._own_rows[key]


def _count_leaks(built: Built, training: list[Own], test: list[Own]) -> None:
    asked = {question for row in training for question in row.questions}
    built.leaks["test rows whose question is also in training"] = sum(bool(asked & {*r.questions[-1:]}) for r in test)
    if documents := {row.document for row in training if row.document}:
        if any(row.document for row in test):
            built.leaks["test rows whose document is also in training"] = sum(r.document in documents for r in test)
        else:
            built.notes.append("No test row has a value for data.split_by, so any leak of documents is unknown.")
