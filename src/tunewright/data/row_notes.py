"""What a user should know about how a usable row was read, which `data check` and `train` count and report."""

import json
from collections.abc import Iterator

from tunewright.config.spec import DataSpec
from tunewright.data.columns import QUESTION_NAMES, is_blank
from tunewright.data.conversation import Conversation
from tunewright.data.files.record import column_name
from tunewright.data.images import IMAGE_SUFFIX
from tunewright.data.labels import MASK_NAMES
from tunewright.data.schemas import BUILT_FROM, Row, Text
from tunewright.data.turns import text_of
from tunewright.data.typography import oddities

_SUBSTANCE = {"context", "prompt", "instruction", "input", "chosen", "rejected", "reasoning", "chat_template_kwargs"}
_SUBSTANCE |= {"completion", "output", "response", "rejected_response", "rejected_messages", *MASK_NAMES}


def notes_on(row: Row, data: DataSpec) -> Iterator[str]:
    """What the user should know about how a usable row was read. Each is a clause, the same for all rows alike."""
    content, fields = row.content, row.fields
    if isinstance(content, Text):
        yield "plain text is trained on as it is, with no chat template" + " and no data.system" * bool(data.system)
        texts = ["".join(text for text, _ in content.pieces)]
    else:
        texts = [*map(text_of, content.messages), json.dumps(content.tools, ensure_ascii=False)]
        yield from _notes_on_turns(content, row.rejected)
        yield from _notes_on_templates(row, content, data)
    yield from (f"the text has {oddity}, tokenised as typed" for oddity in oddities(texts))
    unread = set(fields.unread) - {"id", "task", column_name(data.split_by)}
    if "messages" in fields.read:  # such rows carry all kinds of labels, so only what a model might need is named
        unread = {name for name in unread if name in _SUBSTANCE or IMAGE_SUFFIX.search(str(fields.values[name])[-9:])}
    if unread:
        yield f"these columns are not read: {_some(unread)}"
    for name in fields.missing:
        yield f"there is no column {name!r}, which data.columns names"


def _notes_on_turns(content: Conversation, rejected: Conversation | Text | None) -> Iterator[str]:
    if any(message["role"] == "user" and is_blank(message["content"]) for message in content.messages):
        yield "a user's turn is empty"
    if any("type" in list(tool)[1:] for tool in content.tools or []):
        yield "a tool's keys do not begin with \"type\", as a client's do, and their order may reach the tokens"
    if content.tools and content.messages[0]["role"] == "system" and "</tools>" in text_of(content.messages[0]):
        yield "the system prompt lists tools, and the chat template lists them again unless data.columns.tools= is set"
    unread = set(content.unread)
    if isinstance(rejected, Conversation):
        unread |= rejected.unread
        if _before_answer(rejected) != _before_answer(content):
            yield "the chosen and rejected sides differ before their last answers, which alone are compared"
    if unread:
        yield f"these keys of a message are not read: {_some(unread)}"


def _notes_on_templates(row: Row, content: Conversation, data: DataSpec) -> Iterator[str]:
    fields, template = row.fields, row.fields.columns.template
    if template and not (content.plain or row.rejected or "messages" in fields.read):
        yield "the prompt template does not apply, so the chat template is used"
    if content.plain and data.tools:
        yield "the prompt template has no place for the tools"
    if template and content.plain and {*template.columns[1:-1]} - QUESTION_NAMES:
        *asked, answer = (f"{{{name}}}" for name in template.columns)
        yield (
            f"the loss starts at {answer}, after {template.texts[-2][-40:]!r}, so {' and '.join(asked)} are given in "
            "the prompt, by eval too; for an answer of several columns, use data.user_template and "
            "data.completion_template"
        )
    for field, unused in fields.columns.turn_templates.items():
        if "messages" in fields.read and BUILT_FROM not in fields.values:
            yield f"the row is already messages, so {unused.key} does not apply unless data.columns.messages= is set"
        elif row.rejected and field == "completion":
            yield f"the row is a pair with its own two answers, so {unused.key} does not apply"


def _before_answer(side: Conversation) -> tuple[object, ...]:
    return side.messages[: max(side.trained, default=0)], side.images


def _some(names: set[str]) -> str:
    return ", ".join(sorted(name[:40] for name in names)[:12])
