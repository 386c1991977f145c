"""The dataprep step, which writes a workspace's training and test rows from the finance data sets or the user's files.

The user's own rows are rewritten in the cookbook's schema, and their images are copied so that the workspace can move.
Rows are made in a draft folder, and replace the old ones only once they are complete. `summary.json` records their
inputs, so that they are made again only when one changes.
"""

import hashlib
import json
import logging
import re
from collections import Counter
from dataclasses import asdict, dataclass, field
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from tunewright.config.spec import DataSpec
from tunewright.cookbook import finance
from tunewright.cookbook.config import CookbookConfig
from tunewright.cookbook.finance import DroppedRow, FinanceQuestion, is_held_out
from tunewright.cookbook.rows import Progress, Row, write_rows
from tunewright.data.columns import Columns
from tunewright.data.conversation import Conversation, images_in, text_of
from tunewright.data.dataset import related_rows
from tunewright.data.files import RawRow, column_name, file_digest
from tunewright.data.images import image_bytes, image_file, split_page
from tunewright.data.questions import parse_question
from tunewright.data.report import SkippedRow, check_skipped, describe_skipped
from tunewright.data.rows import document_of, notes_on
from tunewright.data.schemas import BUILT_FROM, ParsedRow, PlainText, parse_row, template_values
from tunewright.data.sources import DataSource, HubRepository, find_source
from tunewright.errors import DataError, RunError, SpecError
from tunewright.runs import atomic

FORMAT_VERSION = 1
TRAIN, TEST = "train.jsonl", "test.jsonl"
_SUMMARY, _DROPPED, _IMAGES = "summary.json", "dropped.jsonl", "images"
_BOOKKEEPING = ("format_version", "inputs", "outputs", "image_files")
_RULES = 1  # increase this whenever the same sources would give different rows
_IMAGE_BYTES = 2 * 10**9  # of the whole of TAT-DQA, with a margin
_TRAIN_KEY, _TEST_KEY = "TRAIN_FILE", "TEST_FILE"
_FINANCE = {"TATDQA_DIR": finance.TATDQA, "BIZBENCH_DIR": finance.BIZBENCH}
_TEMPLATES = ("user_template", "completion_template", "prompt_template")
_KNOWN = Columns({}).known
_log = logging.getLogger("tunewright")


@dataclass(frozen=True)
class UserRow:
    """One row, as it would be trained on and as it would be scored. Either may be impossible.

    The names of the first four fields are part of `_UserRows.digest`, which workspaces store.
    """

    training: Row | None
    test: Row | None
    questions: tuple[str, ...]  # a hash of each user turn
    document: str | None
    scoring: Row  # the columns that a reward needs, and that `training` lacks


@dataclass
class PreparedRows:
    """The rows of both splits, with what must be reported about them."""

    training: list[Row] = field(default_factory=list)
    test: list[Row] = field(default_factory=list)
    dropped: list[DroppedRow] = field(default_factory=list)
    leaks: dict[str, int] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def count_user_leaks(self, training: list[UserRow], test: list[UserRow]) -> None:
        """Count the test rows whose question or document is also in training."""
        asked = {question for row in training for question in row.questions}
        repeats = [row for row in test if asked.intersection(row.questions[-1:])]
        self.leaks["test rows whose question is also in training"] = len(repeats)
        documents = {row.document for row in training if row.document}
        if documents and any(row.document for row in test):
            self.leaks["test rows whose document is also in training"] = sum(r.document in documents for r in test)
        elif documents:
            self.notes.append("No test row has a value for data.split_by, so any leak of documents is unknown.")

    def summary(self) -> dict[str, Any]:
        """Return the counts for `summary.json`. Raise if either split is empty."""
        reasons = Counter(row.reason for row in self.dropped).most_common()
        if not (self.training and self.test):
            detail = "".join(f"\n  {count:,} dropped: {reason}" for reason, count in reasons[:5])
            raise DataError(f"dataprep is left with no {'test' if self.training else 'training'} rows.{detail}")
        return {
            "train_rows": len(self.training),
            "test_rows": len(self.test),
            "train_rows_with_images": sum(bool(_images_of(row)) for row in self.training),
            "test_tasks": dict(sorted(Counter(row["task"] for row in self.test).items())),
            "dropped": dict(reasons),
            "leaks": self.leaks,
            "notes": self.notes,
        }


class Dataprep:
    """The `dataprep` folder of a workspace."""

    def __init__(self, config: CookbookConfig) -> None:
        self.path, self._config = config.dataprep_dir, config
        self.sources = DataprepSources(config)
        self._draft = self.path / f".next{atomic.PARTIAL}"
        for key in config.sources:
            source = config.source_path(key)
            if source and source.resolve().is_relative_to(self.path.resolve()):
                raise RunError(f"{source} lies in {self.path}, which dataprep rewrites. Move it elsewhere.")
            if source and key.endswith("_FILE") and self.path.resolve().is_relative_to(source.resolve()):
                raise RunError(f"{key} holds the workspace, so dataprep would read its own rows. Name a file.")

    def pending(self) -> str | None:
        """Return why the rows must be made, or None. Rows that the user put or edited here are never replaced."""
        summary = _read_json(self.path / _SUMMARY)
        if _read_json(self._draft / _SUMMARY) or (not summary and atomic.is_vacant(self.path)):
            return "it has not finished"
        if not summary:
            if self._config.official or self.sources.user_keys:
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
        """Make the rows. Images that an interrupted attempt drew from the same inputs are kept."""
        self._adopt_draft()
        if not self.pending():
            return
        draft, inputs = self._draft, self.sources.inputs
        with atomic.writing(self.path):
            if not (begun := _read_json(draft / "inputs.json")) or self.sources.changes(begun["inputs"]):
                atomic.remove(draft)
            (draft / _IMAGES).mkdir(parents=True, exist_ok=True)
        _write_json(draft / "inputs.json", {"inputs": inputs})
        built = self.sources.build(draft, progress)
        summary = built.summary()
        for name, rows in ((_DROPPED, map(asdict, built.dropped)), (TEST, built.test), (TRAIN, built.training)):
            with atomic.writing(self.path / name):
                atomic.sync(write_rows(draft / name, rows))
        images = {name.partition("#")[0] for row in [*built.training, *built.test] for name in _images_of(row)}
        outputs = {name: file_digest(draft / name) for name in (TRAIN, TEST)}
        _write_json(draft / _SUMMARY, summary | {"inputs": inputs, "outputs": outputs, "image_files": sorted(images)})
        self._adopt_draft()

    def describe(self) -> dict[str, Any]:
        """Log the counts of rows, drops and leaks, and return them."""
        summary = _read_json(self.path / _SUMMARY)
        if not summary or self._edited(summary):
            note = f"The rows in {self.path} were put or edited there. They are used as they are; any leak is unknown."
            _log.warning(note)
            return {"notes": [note]}
        training, with_images, test = summary["train_rows"], summary["train_rows_with_images"], summary["test_rows"]
        _log.info(f"{training:,} training rows ({with_images:,} with images), {test:,} test rows.")
        dropped = sum(summary["dropped"].values())
        _log.info(f"Dropped {dropped:,} rows{f', which {self.path / _DROPPED} names' if dropped else ''}.")
        for reason, count in list(summary["dropped"].items())[:8]:
            _log.warning(f"  {count:,}: {reason}")
        for leak, count in summary["leaks"].items():
            _log.log(logging.WARNING if count else logging.INFO, f"Leaks: {count:,} {leak}.")
        for note in summary["notes"]:
            _log.warning(note)
        return {key: value for key, value in summary.items() if key not in _BOOKKEEPING}

    def _adopt_draft(self) -> None:
        """Move a complete draft into place. Its summary moves last, so this is safe to interrupt and repeat."""
        if not (new := _read_json(self._draft / _SUMMARY)):
            return
        old = _read_json(self.path / _SUMMARY) or {"image_files": []}
        with atomic.writing(self.path):
            (self.path / _IMAGES).mkdir(exist_ok=True)
            for name in {*old["image_files"]} - {*new["image_files"]}:
                (self.path / _IMAGES / Path(name).name).unlink(missing_ok=True)
            for name in (*new["image_files"], _DROPPED, TEST, TRAIN, _SUMMARY):
                if (self._draft / name).exists():
                    (self._draft / name).replace(self.path / name)
            atomic.remove(self._draft)

    def _edited(self, summary: dict[str, Any]) -> list[str]:
        """Return the files of rows that have changed since dataprep wrote them."""
        files = {name: digest for name, digest in summary["outputs"].items() if (self.path / name).exists()}
        return [name for name, digest in files.items() if file_digest(self.path / name) != digest]


class DataprepSources:
    """The sources of the rows: TRAIN_FILE or else the finance data sets, and TEST_FILE if it is set."""

    def __init__(self, config: CookbookConfig) -> None:
        self._config = config
        self._user_rows = cache(self._read_user_rows)
        self.user_keys = [key for key in (_TRAIN_KEY, _TEST_KEY) if key in config.sources]
        self._finance_keys = [] if _TRAIN_KEY in config.sources else list(_FINANCE)

    @cached_property
    def inputs(self) -> dict[str, list[str | None]]:
        """Each input's name and, if it is on this machine, a hash of its content. This needs no network."""
        config = self._config
        inputs: dict[str, list[str | None]] = {"DATA_MODE": [f"rules {_RULES}, official: {config.official}", None]}
        for key in ("system", *_TEMPLATES):
            if text := getattr(config.data, key):
                inputs[f"data.{key}"] = [text, None]
        for key in self.user_keys:
            reading = f"{config.sources[key]} {config.data.columns} {config.data.split_by}"
            inputs[key] = [reading, self._user_rows(key).digest if config.has_source(key) else None]
        for key in self._finance_keys:
            folder, dataset = config.source_path(key), _FINANCE[key]
            digest = dataset.digest(folder) if folder and folder.exists() else None
            inputs[key] = [config.sources.get(key, dataset.revision), digest]
        return inputs

    def changes(self, earlier: dict[str, Any]) -> list[str]:
        """Return the inputs that differ from the `earlier` ones. One that has only moved, or is gone, does not."""

        def same(key: str) -> bool:
            (name, digest), (old_name, old_digest) = self.inputs[key], earlier[key]
            return digest == old_digest if digest else name == old_name

        return sorted({*self.inputs, *earlier} - {key for key in self.inputs if key in earlier and same(key)})

    def disk_needs(self) -> dict[Path, int]:
        """Return the bytes to be written in each folder, and check that every source can be reached."""
        self._check()
        size = sum(self._user_rows(key).size for key in self.user_keys)
        for key in self._finance_keys:
            folder = self._config.source_path(key)
            size += sum(file.stat().st_size for file in _FINANCE[key].local_files(folder)) if folder else _IMAGE_BYTES
        fetched = sum(hub.sizes[name] for hub, names in self._repositories.values() for name in names)
        return {self._config.hub_cache: fetched, self._config.dataprep_dir: size}

    def build(self, out: Path, progress: Progress) -> PreparedRows:
        """Read every source and split its rows, writing their images under `out`."""
        self._check()
        built = self._build_finance(out, progress) if self._finance_keys else PreparedRows()
        for key in self.user_keys:
            user_rows = self._user_rows(key)
            user_rows.copy_images(out)
            built.dropped += user_rows.dropped
            built.notes += user_rows.notes
            if user_rows.source.left_out and len(self.user_keys) == 1:
                built.notes.append(f"{key} does not take {', '.join(user_rows.source.left_out[:5])}, of another split.")
        test = self._user_rows(_TEST_KEY).rows if _TEST_KEY in self.user_keys else []
        if _TRAIN_KEY in self.user_keys:
            own = self._user_rows(_TRAIN_KEY)
            training, test = (own.rows, test) if test else own.hold_out()
            built.training = [row.training for row in training if row.training]
            built.count_user_leaks(training, test)
        elif test:
            reason = "it is held out, and TEST_FILE is scored instead"
            built.dropped += [DroppedRow(row["id"], reason) for row in built.test]
            built.leaks = {}
            built.notes.append("TEST_FILE is not compared with the finance training rows, so any leak is unknown.")
        built.test = [row.test for row in test if row.test] or built.test
        return built

    def training_rows(self) -> list[UserRow]:
        """Return the rows of TRAIN_FILE, including any that were held out."""
        return self._user_rows(_TRAIN_KEY).rows if _TRAIN_KEY in self.user_keys else []

    def _check(self) -> None:
        """Check the templates and the share of skipped rows. Rows that were already made are not checked again."""
        for key in _TEMPLATES:
            needed = [_TRAIN_KEY] if key == "prompt_template" else [_TRAIN_KEY, _TEST_KEY]
            if getattr(self._config.data, key) and not {*needed} & {*self.user_keys}:
                raise SpecError(
                    f"SETTINGS has data.{key}, which joins columns, but the finance data sets have none. "
                    f"Name your own rows in {' or '.join(needed)}, or remove the setting."
                )
        for key in self.user_keys:
            self._user_rows(key).require_enough()

    def _build_finance(self, out: Path, progress: Progress) -> PreparedRows:
        config = self._config
        fetched = {key: hub.fetch(files) for key, (hub, files) in self._repositories.items()}
        reports, programs = (config.source_path(key) or fetched[key] for key in _FINANCE)
        read = [*finance.read_tatdqa(reports, out, config.official, progress), *finance.read_bizbench(programs)]
        items = [item for item in read if isinstance(item, FinanceQuestion)]
        training, test, shared = (finance.split_by_official if config.official else finance.split_by_cookbook)(items)
        notes = []
        for dataset, folder in ((finance.TATDQA, reports), (finance.BIZBENCH, programs)):
            if absent := [split for split, files in dataset.splits(folder).items() if not files]:
                notes.append(f"The copy of {dataset.name} has no {' or '.join(absent)} split.")
        if missing := sum(item.evidence_missing for item in items):
            notes.append(
                f"In {missing:,} rows, some of the marked evidence is not on the page that the model is given."
            )
        system = [{"role": "system", "content": config.data.system}] if config.data.system else []
        return PreparedRows(
            training=[item.training_row(*system) for item in training],
            test=[item.test_row(*system) for item in test],
            dropped=[*(item for item in read if isinstance(item, DroppedRow)), *shared],
            leaks=finance.count_leaks(items, training, test),
            notes=notes,
        )

    @cached_property
    def _repositories(self) -> dict[str, tuple[HubRepository, list[str]]]:
        """The data sets of which there is no local copy, each with the files to fetch."""
        config, found = self._config, {}
        for key in (key for key in self._finance_keys if key not in config.sources):
            dataset = _FINANCE[key]
            try:
                hub = HubRepository(dataset.repository, "dataset", dataset.revision, config.hub_cache, config.token)
            except DataError as error:
                raise DataError(f"{error} Or name a local copy in {key}.") from None
            found[key] = hub, list(filter(dataset.is_wanted, hub.sizes))
        return found

    def _read_user_rows(self, key: str) -> "_UserRows":
        config, split = self._config, "train" if key == _TRAIN_KEY else "test"
        source = find_source(config.source_path(key) or config.sources[key], split, config.hub_cache, config.token)
        return _UserRows(source, key == _TRAIN_KEY, config.data)


def _images_of(row: Row) -> list[str]:
    return [part[part["type"]] for message in row.get("messages", []) for part in images_in(message)]


def _write_json(file: Path, content: dict[str, Any]) -> None:
    atomic.write_text(file, json.dumps({"format_version": FORMAT_VERSION} | content, indent=2) + "\n")


def _read_json(file: Path) -> dict[str, Any] | None:
    """Read one of dataprep's own JSON files, or return None if it is missing or unreadable."""
    try:
        content = json.loads(file.read_bytes())
        version = content["format_version"]
    except (OSError, ValueError, KeyError, TypeError):
        return None
    if version != FORMAT_VERSION:
        raise RunError(f"{file} has format version {version}, but this release reads {FORMAT_VERSION}. Upgrade.")
    return content


class _UserRows:
    """The rows of TRAIN_FILE or TEST_FILE."""

    def __init__(self, source: DataSource, for_training: bool, data: DataSpec) -> None:
        self.source = source
        self._for_training, self._data = for_training, data
        self.rows: list[UserRow] = []
        self._prompts: list[str | None] = []  # a hash of each row's prompt, or None for plain text
        self._skipped: list[SkippedRow] = []
        self._notes = Counter[str]()
        self._copies: dict[str, str] = {}  # each image's name in the workspace
        columns = Columns.of(data.model_copy(update={"tools": ()}))  # the train and try steps add the tools
        for record in source.rows(columns.known):
            try:
                self._add(record, columns)
            except DataError as error:
                self._skipped.append(SkippedRow.of(record.line, record.explain(error), error))
        if not self.rows:
            reasons = describe_skipped(source.name, self._skipped)
            raise DataError(f"{source.name} has no usable row.{reasons or ' It is empty.'}")
        if data.split_by and for_training and not any(row.document for row in self.rows):
            raise DataError(f"data.split_by={data.split_by}, but no row of {source.name} has a value for it.")

    @property
    def dropped(self) -> list[DroppedRow]:
        return [DroppedRow(f"{self.source.name}, line {row.line}", row.reason) for row in self._skipped]

    @property
    def notes(self) -> list[str]:
        """What was left unread in the rows. Training cannot report this, since it sees only the rewritten rows."""
        among = f"of {len(self.rows):,} rows of {self.source.name}"
        return [f"In {count:,} {among}, {note}." for note, count in sorted(self._notes.most_common(20))]

    @property
    def digest(self) -> str:
        """A hash of the rows. It covers their images too, which are named by their hashes."""
        fields = ({name: value for name, value in vars(row).items() if name != "scoring"} for row in self.rows)
        return _hash([len(self._skipped), *fields])

    @property
    def size(self) -> int:
        """Roughly how many bytes the rows and their images will take in the workspace."""
        images = sum(file.stat().st_size if (file := image_file(place)) else len(place) for place in self._copies)
        return images + sum(len(str(row.training or row.test)) for row in self.rows)

    def require_enough(self) -> None:
        """Raise if more rows were skipped than `data.max_skipped` allows."""
        check_skipped(self.source.name, len(self.rows), self._skipped, self._data.max_skipped)

    def copy_images(self, out: Path) -> None:
        for place, name in self._copies.items():
            if not (out / name).exists():
                with atomic.staged(out / name) as draft:
                    draft.write_bytes(image_bytes(place))

    def hold_out(self) -> tuple[list[UserRow], list[UserRow]]:
        """Split the rows for training and testing by the cookbook's rule, on each row's document or question.

        Equal prompts stay in one split. A row that cannot be scored is trained on, and so is every group in which a row
        has the same prompt as that one.
        """
        rows = list(zip(self.rows, self._groups(), self._prompts, strict=True))
        trained = {prompt for row, _, prompt in rows if not row.test}
        bound = {group for row, group, prompt in rows if row.test and prompt in trained}
        scorable = sorted({group for row, group, _ in rows if row.test} - bound, key=_hash)
        held = set(filter(is_held_out, scorable)) or set(scorable[:1])
        if not held or held == {group for _, group, _ in rows}:
            raise DataError(f"{self.source.name} has too few questions to hold some out. Give a TEST_FILE.")
        training = [row for row, group, _ in rows if not (row.test and group in held)]
        return training, [row for row, group, _ in rows if row.test and group in held]

    def _groups(self) -> list[str]:
        """Return each row's group: its document or its last question. Groups that share a prompt are merged."""
        keys = [row.document or _hash(row.questions[-1:]) for row in self.rows]
        for group in related_rows(keys, self._prompts):
            first = min(keys[row] for row in group)
            for row in group:
                keys[row] = first
        return keys

    def _add(self, record: RawRow, columns: Columns) -> None:
        """Parse one record, and add it in its training and test forms."""
        row, split_by = parse_row(record.row(), record.folder, columns), self._data.split_by
        as_turns = self._as_row(row.content)
        written = _as_stored(row, as_turns)
        if self._for_training and row.rejected:
            raise DataError("it is a preference pair; to train on its better side, set data.columns.completion=chosen")
        if self._for_training:
            row.require_answer()
        try:
            test = self._test_row(record, columns, row)
        except DataError:
            if not self._for_training:
                raise
            test = None
        document = document_of(row, split_by) if split_by else None
        if document and str(split_by).lower() in ("image", "video"):
            document = Path(self._copy_of(document)).stem
        elif document and column_name(split_by) not in written:  # for data.validation
            written[str(split_by)] = document
        training, scoring = written if self._for_training else None, _scoring_columns(row, test)
        self.rows.append(UserRow(training, test, _turn_keys(as_turns, "user"), document, scoring))
        self._prompts.append(_hash(_turn_keys(as_turns, "system", "user", "tool")) if "messages" in as_turns else None)
        self._notes.update(set(notes_on(row, self._data)))

    def _test_row(self, record: RawRow, columns: Columns, row: ParsedRow) -> Row:
        question = parse_question(record, columns)
        labels = {"id": str(row.fields.values.get("id") or record.explain(record.line)), "task": question.task}
        if question.prompt.plain:
            return labels | template_values(row.fields)
        return _as_stored(row, self._as_row(question.prompt)) | labels | {"answer": question.reference}

    def _as_row(self, content: Conversation | PlainText) -> Row:
        """Write parsed content as a row whose images are named by their copies."""
        if isinstance(content, PlainText):
            return {"segments": [{"text": text, "label": loss} for text, loss in content.pieces]}
        content = content.with_tool_tags()  # how they are rendered depends on the model's template
        images, messages = map(self._copy_of, content.images), []
        for index, message in enumerate(content.messages):
            if not isinstance(parts := message["content"], str):
                parts = [part if "text" in part else part | {part["type"]: next(images)} for part in parts]
            unlearned = {"weight": 0} if message["role"] == "assistant" and index not in content.trained else {}
            messages.append(message | {"content": parts} | unlearned)
        return {"messages": messages} | ({"tools": content.tools} if content.tools else {})

    def _copy_of(self, place: str) -> str:
        """Return the name that an image will have in the workspace, and note it for `copy_images`."""
        (whole, page), file = split_page(place), image_file(place)
        if whole not in self._copies:
            suffix = file.suffix.lower() if file and file.suffix[1:].isalnum() else ""
            self._copies[whole] = f"images/{hashlib.sha256(image_bytes(whole)).hexdigest()[:32]}{suffix}"
        return self._copies[whole] + ("" if page is None else f"#page={page}")


def _as_stored(row: ParsedRow, as_turns: Row) -> Row:
    """Return the row to store. For `data.prompt_template` that is its columns, as it does not apply to messages."""
    if isinstance(row.content, Conversation) and row.content.plain:
        return dict(template_values(row.fields))
    sources = [name for field in row.fields.built for name in row.fields.read[field]]
    return as_turns | ({BUILT_FROM: sources} if sources else {})


def _scoring_columns(row: ParsedRow, test: Row | None) -> Row:
    """Return the row's reference, and those of its columns that mean nothing to a reader of the rewritten row."""
    own = {name: value for name, value in row.fields.values.items() if name == "solution" or name not in _KNOWN}
    own = json.loads(json.dumps(own, default=lambda value: None if isinstance(value, bytes) else str(value)))
    return own | ({"answer": test["answer"]} if test and "messages" in test else {})


def _turn_keys(row: Row, *roles: str) -> tuple[str, ...]:
    """Hash each turn of these roles by its words and its images' content, ignoring case, punctuation and schema."""
    keys = []
    for turn in (message for message in row.get("messages", []) if message["role"] in roles):
        images = [re.sub(r"\.\w+", "", part[part["type"]]) for part in images_in(turn)]
        keys.append(_hash([re.findall(r"\w+", text_of(turn).casefold()), images]))
    return tuple(keys)


def _hash(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()
