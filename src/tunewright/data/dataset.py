"""Data sets that are encoded in advance: encoding them into a cache, and holding out validation examples.

The cache is on disk, so that memory does not grow with the data and a second run need not encode it. Each entry is a
SQLite file, named by a hash of everything that decides its content.

The rows also decide some chat template arguments, so that a model is later prompted as it was trained.
"""

import hashlib
import json
import logging
import os
import sqlite3
import tempfile
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any, Self, get_args, overload

import numpy as np

from tunewright.config.spec import Spec
from tunewright.data.chat_template import SWITCH_NAME, USE_PROMPT_TEMPLATE
from tunewright.data.encoder import Encoder, Example, flatten_examples
from tunewright.data.files import cache_folder, file_digest, file_signature
from tunewright.data.images import is_video
from tunewright.data.report import DataReport, SkippedRow, is_too_many, skip_reasons
from tunewright.data.rows import RowCounts, RowKind, encode_source
from tunewright.data.sources import DataSource, find_rows, validation_setting
from tunewright.data.supervision import AnswerStyle
from tunewright.errors import DataError, SpecError
from tunewright.runs.folder import seed_for
from tunewright.training.objectives import objective_of

_PERCENTILES = {"shortest": 0, "median": 50, "p90": 90, "p99": 99, "longest": 100}
_PROGRESS_SECONDS = 30
_log = logging.getLogger("tunewright")
_CHATS = {"with_reasoning", "without_reasoning"}

_SCHEMA = """
    PRAGMA journal_mode = OFF;
    PRAGMA synchronous = OFF;
    CREATE TABLE sequences (example INTEGER, is_rejected INTEGER, ids BLOB, loss_mask BLOB, details TEXT);
    CREATE INDEX sequences_by_example ON sequences (example);
    CREATE TABLE keys (origin TEXT, prompt BLOB, document BLOB);
    CREATE TABLE images (path BLOB PRIMARY KEY, status TEXT);
    CREATE TABLE summary (content TEXT);
"""
_DETAILS = ("line", "file", "images", "image_digest", "text", "learns_from_images", "scoring")
MAX_CACHE_BYTES, _MAX_IDLE_DAYS = 20 * 2**30, 30
_LIBRARIES = ("transformers", "tokenizers", "jinja2", "pillow", "av", "pypdfium2", "pyarrow", "openpyxl")


class CachedExamples(Sequence[Example]):
    """A view of some of a cache entry's examples, each of which is read from disk on demand."""

    def __init__(self, store: "_ExampleStore", indices: Sequence[int]) -> None:
        self._store, self._indices = store, indices

    def __len__(self) -> int:
        return len(self._indices)

    @overload
    def __getitem__(self, index: int) -> Example: ...

    @overload
    def __getitem__(self, index: slice) -> list[Example]: ...

    def __getitem__(self, index: int | slice) -> Example | list[Example]:
        if isinstance(index, slice):
            return list(map(self._store.example, self._indices[index]))
        return self._store.example(self._indices[index])

    def subset(self, indices: Iterable[int]) -> "CachedExamples":
        return CachedExamples(self._store, [self._indices[index] for index in indices])

    def keys(self, kind: str) -> list[Any]:
        """Return each example's "origin", or the hash of its "prompt" or "document"."""
        rows = self._store.query(f"SELECT {kind} FROM keys ORDER BY rowid")
        return [rows[index][0] for index in self._indices]


@dataclass(frozen=True)
class DataSplit:
    training: CachedExamples
    validation: CachedExamples
    report: DataReport  # with the overlap, and any validation file's own report


def read_split(spec: Spec, encoder: Encoder) -> DataSplit:
    """Encode a job's training and validation data, and report any prompts or documents that the two share."""
    held_out, split_by = validation_setting(spec.data), spec.data.split_by
    training, report = _read_for_objective(spec, encoder, spec.data.path, "train")
    report = with_template_args(report, encoder)
    if split_by and training and not any(training.keys("document")):
        raise DataError(f"data.split_by={split_by}, but no row of {spec.data.path} has a value for it.")
    if not (held_out and training):
        return DataSplit(training, training.subset([]), report)
    if isinstance(held_out, str):
        validation, validation_report = _read_for_objective(spec, encoder, held_out, "validation")
        if held_out == spec.data.path:
            validation_report = replace(validation_report, path=f"{held_out} (validation)")
        report = replace(report, validation=validation_report)
    else:
        training, validation = _hold_out(training, held_out, spec.train.seed)

    shared, notes = _shared_keys(training, validation, "prompt"), list(report.notes)
    leaks = {"ask what a training row asks": shared}
    if split_by:
        leaks[f"share their {split_by} with a training row"] = _shared_keys(training, validation, "document")
    for what, lines in leaks.items():
        if lines:
            counts, (line, match) = f"{len(lines):,} of {len(validation):,}", lines[0]
            notes.append(f"{counts} validation rows {what}, which flatters the model: {line} matches {match}.")
    return DataSplit(training, validation, replace(report, overlap=len(shared), notes=tuple(notes)))


def _read_for_objective(spec: Spec, encoder: Encoder, path: str, split: str) -> tuple[CachedExamples, DataReport]:
    """Read a data set, skipping rows of the wrong kind for the objective if they are few. The caller refuses more."""
    pairs = objective_of(spec).takes_pairs
    examples, report = read_examples(path, encoder, split, RowKind.of(spec))
    unsuitable = report.rows - report.preference_pairs if pairs else report.preference_pairs
    if 0 < unsuitable < report.rows and not is_too_many(unsuitable, report.rows, spec.data.max_skipped):
        return read_examples(path, encoder, split, RowKind(pairs, only=True))
    return examples, report


def objective_mismatch(spec: Spec, report: DataReport) -> str | None:
    """Explain why the rows do not suit the objective, or return None if they do."""
    pairs, others = report.preference_pairs, report.rows - report.preference_pairs
    if not objective_of(spec).takes_pairs and pairs:
        return (
            f"{report.path} holds {pairs:,} preference pairs, which need objective=dpo. "
            "To imitate the preferred answers, set data.columns.completion=chosen."
        )
    if objective_of(spec).takes_pairs and others:
        return (
            f"objective=dpo needs a chosen and a rejected answer in each row, and {others:,} of {report.rows:,} in "
            f"{report.path} have only one. Remove them, or set data.columns.chosen and data.columns.rejected."
        )
    return None


def _hold_out(examples: CachedExamples, share: float, seed: int) -> tuple[CachedExamples, CachedExamples]:
    """Move groups of related rows to validation in a seeded order, while each brings its size nearer the target."""
    groups, held = related_rows(examples.keys("document"), examples.keys("prompt")), set[int]()
    wanted = max(1, round(share * len(examples)))
    for number in shuffled_indices(len(groups), seed, "validation"):
        if len(groups[number]) < 2 * (wanted - len(held)):
            held.update(groups[number])
    held = held or {*min(groups, key=len)}
    if len(held) == len(examples):
        kind = "documents" if any(examples.keys("document")) else "different prompts"
        kind = "rows" if len(groups) == len(examples) else kind
        raise DataError(f"data.validation={share} leaves none of the {len(groups)} {kind} to train on. Lower it.")
    return examples.subset(index for index in range(len(examples)) if index not in held), examples.subset(sorted(held))


def related_rows(documents: Sequence[Hashable], prompts: Sequence[Hashable]) -> list[list[int]]:
    """Group the rows that share a document or a prompt, directly or through other rows, by union-find."""
    leaders = list(range(len(documents)))

    def leader(row: int) -> int:
        while leaders[row] != row:
            leaders[row] = leaders[leaders[row]]
            row = leaders[row]
        return row

    for keys in (documents, prompts):
        first = dict[Hashable, int]()
        for row, key in enumerate(keys):
            if key:
                leaders[leader(row)] = leader(first.setdefault(key, row))
    groups = defaultdict(list)
    for row in range(len(documents)):
        groups[leader(row)].append(row)
    return list(groups.values())


def _shared_keys(training: CachedExamples, validation: CachedExamples, kind: str) -> list[tuple[str, str]]:
    """Return the origin of each validation row whose key a training row also has, with the origin of that row."""
    lines = dict(zip(reversed(training.keys(kind)), reversed(training.keys("origin")), strict=True))
    pairs = zip(validation.keys(kind), validation.keys("origin"), strict=True)
    return [(line, lines[key]) for key, line in pairs if key and key in lines]


def read_examples(
    path: str, encoder: Encoder, split: str = "train", kind: RowKind | None = None
) -> tuple[CachedExamples, DataReport]:
    """Return a data set's examples and report, from the cache unless anything that decides them has changed."""
    source, kind = find_rows(path, encoder.data.format, split), kind or RowKind()
    files = [*source.files.values(), *encoder.files]
    entry = _entry_path(files, list(source.files), encoder.settings, asdict(kind))
    if not (store := _ExampleStore.open(entry)):
        try:
            with _writing_entry(entry) as store:
                _fill_store(store, source, encoder, kind)
        except (sqlite3.Error, OSError) as error:
            remedy = "Make room there, or name another folder in TUNEWRIGHT_CACHE"
            raise DataError(f"Cannot keep the encoded rows in {entry.parent}: {error}. {remedy}.") from None
    examples, summary = store.contents()
    notes = summary["notes"]
    if source.left_out or len(source.files) > 1:
        others = f", and not {_abbreviate(source.left_out, 10)}" if source.left_out else ""
        notes.append(f"Read {_abbreviate(list(source.files), 10)} from {path}{others}.")
    skipped = tuple(SkippedRow(**row) for row in summary["skipped"])
    summary.update(path=path, skipped=skipped, skipped_reasons=skip_reasons(skipped), notes=tuple(notes))
    return examples, DataReport(**summary)


def _fill_store(store: "_ExampleStore", source: DataSource, encoder: Encoder, kind: RowKind) -> None:
    counts = RowCounts()

    def store_rows() -> Iterator[list[Example]]:
        logged_at = time.monotonic()
        for number, row in enumerate(encode_source(source, encoder, kind), start=1):
            store.add_images(row.images)
            counts.add(row)
            if time.monotonic() > logged_at + _PROGRESS_SECONDS:
                _log.info(f"Encoded {number:,} rows of {source.name}.")
                logged_at = time.monotonic()
            for piece in row.pieces:  # a long text's pieces are one document, so they are held out together
                store.add(piece, row.prompt, row.document or (f"row {number}" if len(row.pieces) > 1 else None))
            if not row.skipped:
                yield row.pieces

    report = build_report(source.name, store_rows(), [counts])
    store.add_summary(asdict(report) | {"notes": [*counts.describe_notes(), *report.notes]})


def build_report(path: str, rows: Iterable[Sequence[Example]], counts: Sequence[RowCounts]) -> DataReport:
    """Report on the usable rows, each given as its pieces. `counts` are read only once `rows` is exhausted."""
    totals, lengths = Counter[str](), list[int]()
    origins, repeats = dict[str, str](), list[str]()
    for pieces in rows:
        for example in flatten_examples(pieces):
            lengths.append(len(example))
            totals["targets"] += int(example.loss_mask.sum())
        first = pieces[0]
        videos = sum(map(is_video, first.images))
        totals.update(rows=1, pairs=bool(first.rejected), images=len(first.images) - videos, videos=videos)
        if (key := fingerprint(pieces)[:24]) in origins:
            repeats.append(f"{first.origin} repeats {origins[key]}")
        origins.setdefault(key, first.origin)
    skipped = tuple(row for part in counts for row in part.skipped)
    columns = sum((Counter(dict(part.columns.most_common(8))) for part in counts), Counter[str]())
    answers = sum((part.answers for part in counts), Counter[str]())
    return DataReport(
        path=path,
        rows=totals["rows"],
        skipped=skipped,
        tokens=sum(lengths),
        supervised_tokens=totals["targets"],
        longest=max(lengths, default=0),
        images=totals["images"],
        videos=totals["videos"],
        notes=(f"Duplicates are kept, {len(repeats):,} in all: {_abbreviate(repeats)}.",) if repeats else (),
        lengths={name: int(np.percentile(lengths or [0], at, method="nearest")) for name, at in _PERCENTILES.items()},
        columns=dict(columns),
        preference_pairs=totals["pairs"],
        duplicates=len(repeats),
        answers=dict(sorted(answers.items())),
        skipped_reasons=skip_reasons(skipped),
    )


def fingerprint(examples: Sequence[Example]) -> str:
    """Hash only what the model and any reward see, so that a file may move or change its line endings."""
    digest = hashlib.sha256()
    for example in flatten_examples(examples):
        digest.update(f"{len(example)} {example.image_digest}".encode())
        digest.update(example.ids.astype("<i4").tobytes() + example.loss_mask.tobytes())
        if example.scoring:
            digest.update(json.dumps(example.scoring["columns"], sort_keys=True).encode())
    return digest.hexdigest()


def _abbreviate(names: Sequence[str], most: int = 3) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def shuffled_indices(rows: int, *seed: object) -> list[int]:
    """Shuffle `range(rows)` by sorting on a hash, since libraries may change their shuffles between releases."""
    return sorted(range(rows), key=lambda row: seed_for(*seed, row))


# Template arguments


def with_template_args(report: DataReport, encoder: Encoder) -> DataReport:
    """Add to the report the template arguments that most of its rows are trained under, unless the user set them."""
    reasoned, direct, plain = _style_counts(report)
    chosen: dict[str, Any] = {}
    if (switch := encoder.format.switch) and (reasoned or direct):
        chosen |= switch.arguments(switch.is_on if reasoned == direct else reasoned > direct)
    if USE_PROMPT_TEMPLATE in encoder.template.text and (plain or not encoder.data.prompt_template):
        chosen[USE_PROMPT_TEMPLATE] = plain > reasoned + direct
    return replace(report, template_args={k: v for k, v in chosen.items() if k not in encoder.data.template_args})


def describe_template_args(report: DataReport) -> Iterator[str]:
    reasoned, direct, _ = _style_counts(report)
    for name, value in report.template_args.items():
        if name == USE_PROMPT_TEMPLATE:
            reason = f"Most rows are {'joined by data.prompt_template' if value else 'chats'}, so the model is"
        elif reasoned and direct:
            reason = (
                f"{reasoned:,} rows have reasoning and {direct:,} have none. Each is trained, and asked by eval, as "
                "it is written. Otherwise the model is"
            )
        else:
            reason = f"The answers have {'reasoning' if reasoned else 'no reasoning'}, so the model is"
        yield f"{reason} asked with {name}={_as_setting(value)}. The run and its exports keep that value."


def check_given_args(report: DataReport, encoder: Encoder) -> None:
    """Refuse a template argument that would prompt the model in a way that no row trains."""
    given, switch, answers = encoder.data.template_args, encoder.format.switch, report.answers
    if switch and switch.name in given and answers.keys() & _CHATS:
        asked, others = ("with", "none") if switch.is_on else ("without", "all")
        if f"{asked}_reasoning" not in answers:
            raise SpecError(
                f"data.template_args.{switch.name}={_as_setting(given[switch.name])} asks for answers {asked} "
                f"reasoning, but {others} of the rows have reasoning. "
                "Remove the setting, and it is chosen from the rows."
            )


def arguments_for(style: AnswerStyle | None, trained: Collection[str], encoder: Encoder) -> dict[str, Any]:
    """Return the template arguments that ask for this style of answer, if the model was trained in several."""
    if style not in trained or style not in _CHATS:
        return {}
    as_chat = {USE_PROMPT_TEMPLATE: False} if "plain_text" in trained else {}
    return as_chat | (encoder.format.arguments(style == "with_reasoning") if {*trained} >= _CHATS else {})


def may_be_chosen(name: str) -> bool:
    """Return whether the rows can decide a template argument of this name."""
    return name == USE_PROMPT_TEMPLATE or bool(SWITCH_NAME.fullmatch(name))


def _style_counts(report: DataReport) -> list[int]:
    return [report.answers.get(style, 0) for style in get_args(AnswerStyle)]


def _as_setting(value: Any) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


# The cache


class _ExampleStore:
    """One cache entry. An example has a row in "keys", and one in "sequences" for each of its sequences."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self.connection, self._lock = connection, threading.Lock()

    @classmethod
    def open(cls, file: Path) -> Self | None:
        """Open an entry. Return None if it is absent or damaged, or if any image has changed since it was written."""
        with suppress(sqlite3.Error, ValueError):
            uri = f"{file.absolute().as_uri()}?mode=ro&immutable=1"
            store = cls(sqlite3.connect(uri, uri=True, check_same_thread=False))
            images = store.query("SELECT * FROM images")
            is_intact = store.query("PRAGMA quick_check") == [("ok",)]
            if is_intact and all(file_signature(path) == old for path, old in images):
                with suppress(OSError):
                    os.utime(file)  # the cache evicts what was used longest ago
                return store
        return None

    def __del__(self) -> None:
        self.connection.close()

    def add(self, example: Example, prompt: str | None, document: str | None) -> None:
        """Store an example, with short hashes of its prompt (or else its tokens) and its document."""
        origin = example.origin.encode(errors="replace").decode()  # a file's name need not be UTF-8
        asked = _short_hash(prompt.encode() if prompt else example.ids.astype("<i4").tobytes())
        keys = origin, asked, document and _short_hash(ascii(document).encode())
        number = self.connection.execute("INSERT INTO keys VALUES (?, ?, ?)", keys).lastrowid
        values = ((number, one is example.rejected, *_serialize(one)) for one in flatten_examples([example]))
        self.connection.executemany("INSERT INTO sequences VALUES (?, ?, ?, ?, ?)", values)

    def add_images(self, signatures: dict[str, str]) -> None:
        values = ((os.fsencode(path), signature) for path, signature in signatures.items())
        self.connection.executemany("INSERT OR IGNORE INTO images VALUES (?, ?)", values)

    def add_summary(self, summary: dict[str, Any]) -> None:
        self.connection.execute("INSERT INTO summary VALUES (?)", (json.dumps(summary),))

    def contents(self) -> tuple[CachedExamples, dict[str, Any]]:
        ((count, summary),) = self.query("SELECT (SELECT count(*) FROM keys), content FROM summary")
        return CachedExamples(self, range(count)), json.loads(summary)

    def example(self, index: int) -> Example:
        rows = self.query("SELECT * FROM sequences WHERE example = ? ORDER BY rowid", index + 1)
        *earlier, own = (_deserialize(*columns) for _, is_rejected, *columns in rows if not is_rejected)
        rejected = next((_deserialize(*columns) for _, is_rejected, *columns in rows if is_rejected), None)
        return replace(own, earlier=tuple(earlier), rejected=rejected)

    def query(self, statement: str, *values: object) -> list[Any]:
        with self._lock:
            return self.connection.execute(statement, values).fetchall()


def _entry_path(files: Iterable[Path], *settings: object) -> Path:
    """Return the entry for these files and settings. A change to this package or its libraries gives a new one."""
    parts = [[(str(file), file_digest(file)) for file in files], settings, _code_version()]
    return cache_folder() / "rows" / f"{hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]}.sqlite"


@contextmanager
def _writing_entry(entry: Path) -> Iterator[_ExampleStore]:
    """Yield an empty store, which stays open. Its file becomes the entry, or is deleted if the cache is read-only."""
    try:
        entry.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        _evict(entry.parent)
        descriptor, name = tempfile.mkstemp(".partial", dir=entry.parent)
    except OSError:
        descriptor, name = tempfile.mkstemp(".partial")
    draft = Path(name)
    try:
        store = _ExampleStore(sqlite3.connect(draft, check_same_thread=False))
        store.connection.executescript(_SCHEMA)
        yield store
        store.connection.commit()
        os.fsync(descriptor)
        with suppress(OSError):
            draft.replace(entry)
    finally:
        os.close(descriptor)
        draft.unlink(missing_ok=True)


def _evict(folder: Path) -> None:
    """Remove old entries and abandoned partial files. A process that has one open can still read it."""
    total = 0
    with suppress(FileNotFoundError):  # another process is evicting too
        files = [(file, file.stat()) for kind in ("*.sqlite", "*.partial") for file in folder.glob(kind)]
        for file, status in sorted(files, key=lambda item: -item[1].st_mtime):
            total += status.st_size
            days = (time.time() - status.st_mtime) / 86_400
            is_stale = days > 1 if file.suffix == ".partial" else (total > MAX_CACHE_BYTES or days > _MAX_IDLE_DAYS)
            if is_stale:
                file.unlink()


@cache
def _code_version() -> list[str]:
    here = Path(__file__).parent
    files = [*here.rglob("*.py"), *here.parent.glob("models/*/vision.py")]  # a family may prepare its own images
    digests = [file_digest(file) for file in sorted(files)]
    for library in _LIBRARIES:
        with suppress(PackageNotFoundError):
            digests.append(version(library))
    return digests


def _serialize(example: Example) -> tuple[bytes, bytes, str]:
    details = json.dumps([getattr(example, name) for name in _DETAILS])
    return example.ids.astype("<i4").tobytes(), np.packbits(example.loss_mask).tobytes(), details


def _deserialize(tokens: bytes, loss_mask: bytes, details: str) -> Example:
    ids = np.frombuffer(tokens, "<i4").astype(np.int32)
    mask = np.unpackbits(np.frombuffer(loss_mask, np.uint8), count=len(ids)).astype(bool)
    fields = dict(zip(_DETAILS, json.loads(details), strict=True))
    return Example(ids, mask, images=tuple(fields.pop("images")), **fields)


def _short_hash(content: bytes) -> bytes:
    return hashlib.blake2b(content, digest_size=12).digest()
