"""The user's own rows, rewritten in the cookbook's schema. Their images are copied, so that the workspace can move."""

import hashlib
import json
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from tunewright.config.spec import DataSpec
from tunewright.cookbook.finance import DroppedRow, is_held_out
from tunewright.cookbook.rows import Row
from tunewright.data.columns import Columns
from tunewright.data.conversation import Conversation, images_in, text_of
from tunewright.data.files import RawRow, column_name
from tunewright.data.images import image_bytes, image_file, split_page
from tunewright.data.questions import parse_question
from tunewright.data.report import SkippedRow, check_skipped, describe_skipped
from tunewright.data.rows import document_of, notes_on
from tunewright.data.schemas import BUILT_FROM, ParsedRow, PlainText, parse_row, template_values
from tunewright.data.sources import DataSource
from tunewright.errors import DataError
from tunewright.runs import atomic

_KNOWN = Columns({}).known


@dataclass(frozen=True)
class UserRow:
    """One row, as it would be trained on and as it would be scored. Either may be impossible.

    The names of the first four fields are part of `UserRows.digest`, which workspaces store.
    """

    training: Row | None
    test: Row | None
    questions: tuple[str, ...]  # a hash of each user turn
    document: str | None
    scoring: Row  # the columns that a reward needs, and that `training` lacks


class UserRows:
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
        parents, first_asked = {key: key for key in keys}, dict[str, str]()

        def root(key: str) -> str:
            while parents[key] != key:
                parents[key] = parents[parents[key]]
                key = parents[key]
            return key

        for key, prompt in zip(keys, self._prompts, strict=True):
            if prompt:
                low, high = sorted((root(key), root(first_asked.setdefault(prompt, key))))
                parents[high] = low
        return list(map(root, keys))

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
