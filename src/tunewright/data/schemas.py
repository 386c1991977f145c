"""The schemas, or row layouts, and how each becomes a conversation, a preference pair or plain text.

`SCHEMAS`, at the end, is the table. To add a layout, add an entry to it, and any new column names to `columns.py`.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from tunewright.data.columns import (
    MEDIA,
    QUESTION,
    QUESTION_NAMES,
    Columns,
    RowFields,
    apply_loss_mask,
    check_label,
    class_column,
    is_blank,
)
from tunewright.data.conversation import (
    Conversation,
    as_list,
    as_text,
    check_json_values,
    check_supported_keys,
    ensure_list,
    is_reasoning_switch,
    messages_in,
    parse_conversation,
    parse_structure,
    prompt_messages_in,
    role_of,
    without_reasoning,
)
from tunewright.data.files import ImageRoot, column_name
from tunewright.errors import DataError, ExcludedRow

Messages = list[Any]

BUILT_FROM = "built_from"  # a column that marks messages which the templates have already built
GYM_REQUEST = "responses_create_params"  # the column in which NeMo Gym keeps a row's prompt
_PAIR = ("chosen", "rejected")
_SCORED = ("response1", "response2", "overall_preference")
_REFERENCES = {"answer", "solution"}  # beside messages, these are for scoring


@dataclass(frozen=True)
class PlainText:
    """Text that is trained on as it is, with no chat template."""

    pieces: tuple[tuple[str, bool], ...]  # each with whether it carries loss


@dataclass(frozen=True)
class ParsedRow:
    content: Conversation | PlainText  # of a preference pair, the one with the chosen answer
    rejected: Conversation | PlainText | None
    fields: RowFields

    def require_answer(self) -> None:
        """Refuse a row that is only a question, which is of no use for training."""
        if isinstance(self.content, PlainText) or self.content.trained:
            return
        fields, template = self.fields, self.fields.columns.turn_templates.get("completion")
        if template and "messages" not in fields.read:
            for name in template.columns:
                if name not in fields.values:
                    raise DataError(fields.lacks(name, template))
        raise DataError("no assistant turn to learn from")


@dataclass(frozen=True)
class Schema:
    """One layout that a row may have."""

    name: str  # as it appears in messages
    fits: Callable[[RowFields], bool]
    build: Callable[[RowFields, ImageRoot], ParsedRow]
    picked_by: tuple[str, ...] = ()  # the fields whose mapping prefers it to others that fit, if it needs any

    def is_picked(self, fields: RowFields) -> bool:
        if self.picked_by == _PAIR:
            return _wants_pairs(fields)
        return not self.picked_by or any(map(fields.holds_mapped, self.picked_by))

    def setting(self, fields: RowFields) -> str:
        """Return the setting that would pick this schema for the row."""
        if self.picked_by == _PAIR:
            return "objective=dpo"
        names = {field: fields.names(field) for field in self.picked_by}
        if "prompt" in names:  # it needs mapping only to override messages
            names["prompt"] = [*names["prompt"], *fields.names("input")] if _is_chat(fields) else []
        return " ".join(f"data.columns.{field}={found[0]}" for field, found in names.items() if found)


def parse_row(given: Any, folder: ImageRoot, columns: Columns) -> ParsedRow:
    """Parse a row by the schema that fits it, or raise `DataError`. A conversation may lack an answer, as in eval.

    For an untrusted row, pass a `ConfinedFolder`. With `ConfinedFolder()`, images can only be inline.
    """
    try:
        fields = RowFields(_as_object(given, columns), columns)
        check_supported_keys(fields.values)
        row = _build(fields, folder)
    except RecursionError:
        raise DataError("nested too deeply") from None
    if isinstance(row.content, Conversation) and row.content.trained:
        check_label(row.fields, may_be_class=not (row.rejected or row.content.plain))
    return row


def _as_object(given: Any, columns: Columns) -> dict[Any, Any]:
    if isinstance(given, list) and given and isinstance(given[0], dict):
        return {"messages": given}
    if not isinstance(given, dict):
        kind = "float" if isinstance(given, float) else type(given).__name__
        raise DataError(f"a row must be an object, but it is a {kind}")
    if _is_numbered(given) or (given and all(map(_is_numbered, given.values()))):
        raise DataError('it is a whole table; with pandas, save it with to_json(orient="records")')
    if isinstance(inner := given.get("input"), dict) and "messages" in inner:  # OpenAI's preference pairs
        return {key: value for key, value in given.items() if key != "input"} | inner
    return _from_gym(given, columns) if GYM_REQUEST in given and "messages" not in given else given


def _from_gym(given: dict[Any, Any], columns: Columns) -> dict[Any, Any]:
    """Read NeMo Gym's row, which is a request to OpenAI's Responses API. Other columns may repeat its question."""
    request = parse_structure(given[GYM_REQUEST], f'"{GYM_REQUEST}"')
    if not (isinstance(request, dict) and (asked := request.get("input"))):
        raise DataError(f'"{GYM_REQUEST}" needs an "input", which is text or a list of messages')
    others = {key: value for key, value in given.items() if column_name(key) not in (GYM_REQUEST, *QUESTION_NAMES)}
    if mapped := {*columns.mapped.get("completion", ())} & {*map(column_name, others)}:
        others = {key: value for key, value in others.items() if column_name(key) not in {"answer"} - mapped}
    elif "expected_answer" in others:
        others["answer"] = others.pop("expected_answer")
    turns = [{"role": "user", "content": asked}] if isinstance(asked, str) else _as_chat_turns(ensure_list(asked))
    tools = list(map(_as_chat_tool, ensure_list(parse_structure(request.get("tools"), '"tools"'))))
    return others | {"messages": turns, "system": request.get("instructions"), "tools": tools}


def _as_chat_turns(items: list[Any]) -> Messages:
    """The Responses API has an item for each call and each reply. In a chat, calls belong to an assistant's turn."""
    turns: Messages = []
    for item in items:
        kind = item.get("type") if isinstance(item, dict) else None
        if kind == "function_call":
            turn = turns.pop() if turns and role_of(turns[-1]) == "assistant" else {"role": "assistant"}
            turns.append(turn | {"tool_calls": [*(turn.get("tool_calls") or ()), item | {"id": item.get("call_id")}]})
        elif kind == "function_call_output":
            turns.append({"role": "tool", "content": item.get("output"), "tool_call_id": item.get("call_id")})
        else:
            turns.append(item)
    return turns


def _as_chat_tool(tool: Any) -> Any:
    """Chat templates look for a tool's name and parameters under "function", and would print its `strict`."""
    if not (isinstance(tool, dict) and tool.get("type") == "function" and tool.get("name")):
        return tool
    return {key: value for key, value in tool.items() if key not in ("type", "strict") and value is not None}


def _is_numbered(value: Any) -> bool:
    return isinstance(value, dict) and bool(value) and all(str(key).isdigit() for key in value)


def _build(fields: RowFields, folder: ImageRoot) -> ParsedRow:
    if not _is_ranked(fields):  # a ranked pair has no `chosen` to map until it is built
        fields.require_mapped()
    if not (fitting := [schema for schema in SCHEMAS if schema.fits(fields)]):
        raise DataError(_explain_missing(fields, "prompt", "completion"))
    picked = [schema for schema in fitting if schema.is_picked(fields)]
    if len(fitting) > 1 and not picked:
        choices = ", or ".join(f"{schema.setting(fields)} for {schema.name}" for schema in fitting)
        raise DataError(f"it can be read in more than one way; set {choices}")
    return (picked or fitting)[0].build(fields, folder)


def _explain_missing(fields: RowFields, *lacking: str) -> str:
    if "input_ids" in fields.values:
        return "it is already tokenized; give its text, so that the tokens are sure to be this model's"
    if isinstance(fields.values.get("data"), list):
        return 'its rows seem to be under "data"; keep only that array'
    if "prompt" in lacking and any(map(fields.has, (*QUESTION, "messages", "text"))):
        return "its prompt is empty"
    labels = {"completion": name} if (name := class_column(fields)) else {}
    example = " ".join(f"data.columns.{field}={labels.get(field, 'NAME')}" for field in lacking)
    example += ", or plain text with data.columns.text=NAME" if len(lacking) > 1 else ""
    return f"its keys are {fields.listing}, and none is known as a {' or a '.join(lacking)}; map them with {example}"


# Columns joined by data.prompt_template


def _suits_template(fields: RowFields) -> bool:
    """Return whether `data.prompt_template` applies. Plain text cannot hold messages, images, tools or a pair."""
    if not (template := fields.columns.template) or _is_chat(fields):
        return False
    named = [fields.values[name] for name in template.columns if name in fields.values]
    if not (named or any(name in fields.mapped and fields.holds(name) for name in template.columns)):
        return False
    others = [name for name in template.columns if name not in fields.values or name in fields.mapped]
    named += [value for name in others if fields.has(name) for value in fields.peek(name)]
    has_turns = any(messages_in([value]) for value in named)
    # A question that is messages counts if the template reads it, or has no other question to read.
    for field in QUESTION:
        if {field, *fields.names(field)} & {*template.columns} or not all(map(fields.has, others)):
            has_turns |= bool(_turns_in_question(fields, field))
    return not (has_turns or _has_pair(fields) or _is_ranked(fields) or any(map(fields.holds, (*MEDIA, "tools"))))


def template_values(fields: RowFields) -> dict[str, str]:
    """Return the row's text for each name in `data.prompt_template`.

    A name that is not a column may be a field, so `{completion}` also finds a "response" column.
    """
    assert fields.columns.template
    found = {}
    for name in fields.columns.template.columns:
        if name in fields.values and name not in fields.mapped:
            found[name] = "" if fields.values[name] is None else as_text([fields.values[name]])
            fields.read[name] = [name]
        elif fields.has(name):
            found[name] = as_text(fields.take(name))
    return found


def _from_template(fields: RowFields, _: ImageRoot) -> ParsedRow:
    assert fields.columns.template
    prompt, answer = fields.columns.template.join(template_values(fields))
    if not prompt.strip():
        raise DataError("its prompt is empty")
    turns = [{"role": "user", "content": prompt}]
    if answer:
        turns.append({"role": "assistant", "content": answer})
    check_json_values(turns)
    return ParsedRow(Conversation(turns, None, (), frozenset([1] if answer else []), plain=True), None, fields)


# Messages


def _is_chat(fields: RowFields) -> bool:
    """Return whether the row has messages that no mapped prompt or text overrides."""
    return fields.holds("messages") and not (fields.holds_mapped("prompt") or fields.holds_mapped("text"))


def _is_answered(fields: RowFields) -> bool:
    turns = messages_in(fields.peek("messages")[:1], in_any_text=True)
    return bool(turns) and role_of(turns[-1]) == "assistant"


def _fits_messages(fields: RowFields) -> bool:
    """Messages fit unless they stop at the question and are the prompt of a pair beside them."""
    return _is_chat(fields) and (not _has_pair(fields) or fields.holds_mapped("completion") or _is_answered(fields))


def _messages(fields: RowFields) -> tuple[Messages, Messages]:
    """Split the row's messages into those before a final answer, and that answer if there is one."""
    if fields.holds_mapped("context") or fields.holds_mapped("input"):
        raise DataError("a mapped context or input cannot be added to messages")
    turns = ensure_list(parse_structure(fields.one("messages"), '"messages"'))
    return (turns[:-1], turns[-1:]) if turns and role_of(turns[-1]) == "assistant" else (turns, [])


def _from_messages(fields: RowFields, folder: ImageRoot) -> ParsedRow:
    question, answer = _messages(fields)
    if fields.holds_mapped("completion"):
        return ParsedRow(_with_answer(question, "completion", fields, folder), None, fields)
    return ParsedRow(_conversation([*question, *answer], fields, folder), None, fields)


def _conversation(turns: Messages, fields: RowFields, folder: ImageRoot) -> Conversation:
    """Parse messages together with the row's loss mask, system prompt, tools and images."""
    turns = apply_loss_mask(list(map(without_reasoning, turns)) if fields.is_off("reasoning") else turns, fields)
    images, videos = ([one for value in fields.take(field) for one in as_list(value)] for field in MEDIA)
    system = messages_in(fields.take("system"))
    is_message = len(system) == 1 and role_of(system[0]) == "system"
    if is_message and turns and role_of(turns[0]) != "system":
        turns = [*system, *turns]
    row = {"messages": turns, "images": images, "videos": videos, "page": fields.one("page") if images else None}
    row["tools"] = fields.one("tools") or fields.columns.tools
    parts = next((value for value in fields.take("system") if isinstance(value, list)), None)
    row |= {"system": None if is_message else parts or fields.text("system"), "default_system": fields.columns.system}
    return parse_conversation(row, folder)


# A question and its answer


def _fits_question(fields: RowFields) -> bool:
    answers = fields.holds("completion")
    if _is_chat(fields):
        asks = fields.holds("prompt") or fields.holds("input")
        return asks and answers and not fields.holds_mapped("completion") and not _repeats_messages(fields)
    if _has_pair(fields) or _is_ranked(fields):
        return answers
    return answers or any(map(fields.holds, QUESTION)) or (_has_media(fields) and not fields.holds("text"))


def _has_media(fields: RowFields) -> bool:
    return any(map(fields.holds, MEDIA))


def _repeats_messages(fields: RowFields) -> bool:
    """Return whether the question and answer beside messages only repeat them, as in many hub data sets."""
    turns = messages_in(fields.peek("messages")[:1], in_any_text=True)
    for field in ("prompt", "input", "completion"):
        said = _comparable_text([turn for turn in turns if (role_of(turn) == "assistant") == (field == "completion")])
        for value in (fields.values[name] for name in fields.names(field) if name not in _REFERENCES):
            given = prompt_messages_in(value)
            if not (all(turn in turns for turn in given) if given else _comparable_text([{"content": value}]) in said):
                return False
    return True


def _comparable_text(turns: Messages) -> str:
    """Join the text of unparsed messages, in a form that is only good for comparing."""
    said = ({column_name(key): value for key, value in turn.items()} for turn in turns)
    contents = (turn.get("content", turn.get("value", turn.get("text"))) for turn in said)
    parts = (part for content in contents for part in (content if isinstance(content, list) else [content]))
    return "\n".join(str(part.get("text", part) if isinstance(part, dict) else part).strip() for part in parts)


def _from_question(fields: RowFields, folder: ImageRoot) -> ParsedRow:
    question = _question(fields, QUESTION if any(map(fields.has, QUESTION)) else ("text",))
    if fields.holds("completion"):
        return ParsedRow(_with_answer(question, "completion", fields, folder), None, fields)
    if not question:
        raise DataError(_explain_missing(fields, "prompt", "completion"))
    unanswered = _conversation(question, fields, folder)
    is_named = fields.has("completion") or "completion" in fields.columns.turn_templates
    switch = {"reasoning"} if is_reasoning_switch(fields.values.get("reasoning")) else set()
    if not is_named and fields.unread - {"id", "task", *switch}:
        raise DataError(_explain_missing(fields, "completion"))
    return ParsedRow(unanswered, None, fields)


def _turns_in_question(fields: RowFields, field: str) -> Messages:
    values = fields.peek(field)
    return prompt_messages_in(values[0]) if values and (len(values) == 1 or field not in fields.mapped) else []


def _question(fields: RowFields, sources: tuple[str, ...]) -> Messages:
    """Return any history and the user's message. Answers within a prompt carry no loss, but Alpaca's history does."""
    holders = sorted((field for field in sources if _turns_in_question(fields, field)), key="prompt".__ne__)
    if not holders:
        text = _question_text(fields, sources)
        return [*_history(fields), {"role": "user", "content": text}] if text or _has_media(fields) else []
    holder, others = holders[0], tuple(field for field in sources if field != holders[0])
    turns = [turn | {"weight": 0} for turn in prompt_messages_in(fields.one(holder))]
    if holder == "prompt" or not (text := _question_text(fields, others)):
        return turns
    if text.strip() == _comparable_text(turns[-1:]):  # the question again, as text
        return turns
    if holder == "context" and role_of(turns[-1]) != "user":
        return [*turns, {"role": "user", "content": text}]
    ignoring = " ".join(f"data.columns.{field}=" for field in (*others, "choices") if fields.holds(field))
    raise DataError(
        f"its {holder} holds messages, and it has another question as text; "
        f"set {ignoring} to read the messages, or data.columns.{holder}= to read the text"
    )


def _question_text(fields: RowFields, sources: tuple[str, ...]) -> str:
    texts = {field: fields.text(field) for field in sources}
    choices = [as_text([choice]) for choice in as_list(fields.one("choices"))]
    context = texts.pop("context", "")
    return as_text([context, "\n".join(filter(None, [*texts.values(), *choices]))])


def _history(fields: RowFields) -> Messages:
    history = ensure_list(parse_structure(fields.one("history"), '"history"'))
    if turns := messages_in([history]):
        return turns
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise DataError('"history" must be a list of [question, answer] pairs')
    return [
        {"role": role, "content": said} for pair in history for role, said in zip(("user", "gpt"), pair, strict=True)
    ]


def _with_answer(question: Messages, field: str, fields: RowFields, folder: ImageRoot) -> Conversation:
    """Add the answer in `field`, which may be text, messages, or a whole conversation that repeats the question."""
    values = fields.take(field)
    if any(isinstance(value, list) and all(isinstance(item, str) for item in value) for value in values):
        raise DataError("its answer is a list of texts; keep one, or join them")
    if not (answer := _turns_in_answer(fields, field)):
        answer = [{"role": "assistant", "content": fields.text(field), "reasoning": fields.text("reasoning")}]
    if len(answer) > 1 and role_of(answer[0]) in ("system", "user"):
        if "prompt" not in fields.built:
            return _conversation([*_not_repeated(question, answer, fields), *answer], fields, folder)
        asked = [index for index, turn in enumerate(answer) if role_of(turn) == "user"]
        if len(asked) != 1:
            raise DataError("its answer is a conversation of several questions, and data.user_template builds one")
        question, answer = question and [*answer[: asked[0]], *question], answer[asked[0] + 1 :]
    if not question:
        raise DataError(_explain_missing(fields, "prompt"))
    return _conversation([*question, *answer], fields, folder)


def _not_repeated(question: Messages, answer: Messages, fields: RowFields) -> Messages:
    """Return the part of the question that must precede an answer which is a conversation of its own."""
    said = "".join(_comparable_text(answer).split())
    new = [turn for turn in question if "".join(_comparable_text([turn]).split()) not in said]
    if not new or ([*map(role_of, new)] == ["system"] and role_of(answer[0]) != "system"):
        return new
    if role_of(question[-1]) == "assistant" and role_of(answer[0]) == "user":
        return question
    ignoring = " ".join(f"data.columns.{field}=" for field in ("messages", *QUESTION) if field in fields.read)
    raise DataError(
        f"its answer is a conversation that does not repeat its question; set {ignoring} to read the answer alone"
    )


def _turns_in_answer(fields: RowFields, field: str) -> Messages:
    """Return an answer's messages. JSON text counts only in a preference pair, or if the question is such JSON too."""
    asked = [value for source in QUESTION for value in fields.peek(source) if isinstance(value, str)]
    is_in_pair = field != "completion" or fields.holds("rejected")
    return messages_in(fields.take(field), in_any_text=is_in_pair or any(map(prompt_messages_in, asked)))


# Preference pairs


def _has_pair(fields: RowFields) -> bool:
    return fields.holds("chosen") and fields.holds("rejected")


def _wants_pairs(fields: RowFields) -> bool:
    return fields.columns.pairs or fields.holds_mapped("chosen") or fields.holds_mapped("rejected")


def _fits_pair(fields: RowFields) -> bool:
    """A pair fits unless whole messages stand beside it for other objectives, as in UltraFeedback."""
    return _has_pair(fields) and (_wants_pairs(fields) or not _fits_messages(fields))


def _from_pair(fields: RowFields, folder: ImageRoot) -> ParsedRow:
    question = (_messages(fields)[0] if _is_chat(fields) else []) or _question(fields, QUESTION)
    if "prompt" in fields.built and not question:
        raise DataError("its prompt is empty")
    return ParsedRow(
        _compared(question, "chosen", fields, folder), _compared(question, "rejected", fields, folder), fields
    )


def _compared(question: Messages, field: str, fields: RowFields, folder: ImageRoot) -> Conversation | PlainText:
    """Parse the question with a pair's chosen or rejected answer, which alone carries loss."""
    if name := next(filter(fields.values.get, ("rejected_images", "rejected_videos")), None):
        raise DataError(f'"{name}" is not supported')
    if not (question or _turns_in_answer(fields, field)):
        return _plain_text(fields.take(field), fields)
    return _last_answer_only(_with_answer(question, field, fields, folder))


def _last_answer_only(chat: Conversation) -> Conversation:
    return replace(chat, trained=frozenset(sorted(chat.trained)[-1:]))


def _fits_rejected_answer(fields: RowFields) -> bool:
    """Recognize ms-swift's pairs, whose messages end with the chosen answer."""
    is_lone = fields.holds("rejected") and not fields.holds("chosen")
    return is_lone and _wants_pairs(fields) and _is_chat(fields) and _is_answered(fields)


def _from_rejected_answer(fields: RowFields, folder: ImageRoot) -> ParsedRow:
    question, answer = _messages(fields)
    chosen = _last_answer_only(_conversation([*question, *answer], fields, folder))
    return ParsedRow(chosen, _compared(question, "rejected", fields, folder), fields)


def _is_ranked(fields: RowFields) -> bool:
    """Recognize NVIDIA's data sets that score or rank two answers instead of naming the chosen one."""
    ranks = "completions" in fields.values or all(name in fields.values for name in _SCORED)
    others = any(map(fields.names, ("messages", "prompt", "completion", "text", "chosen")))
    return "context" in fields.values and ranks and not others


def _from_ranking(fields: RowFields, folder: ImageRoot) -> ParsedRow:
    values = dict(fields.values)
    if all(name in values for name in _SCORED):
        first, second, score = map(values.pop, _SCORED)
        lead = -_number(score, '"overall_preference"')  # HelpSteer3's is below 0 if the first is better
    else:
        ranked = parse_structure(values.pop("completions"), '"completions"')
        if not (isinstance(ranked, list) and len(ranked) == 2 and all(isinstance(one, dict) for one in ranked)):
            raise DataError('"completions" must be a list of two {"rank": ..., "completion": ...}')
        first, second = (one.get("completion") for one in ranked)
        lead = _number(ranked[1].get("rank"), '"rank"') - _number(ranked[0].get("rank"), '"rank"')
    if not (lead > 0 or lead < 0):
        raise (ExcludedRow if lead == 0 else DataError)("neither of its answers is preferred")
    if any(map(is_blank, (values["context"], first, second))):
        raise DataError("its context or one of its two answers is empty")
    chosen, rejected = (first, second) if lead > 0 else (second, first)
    return _build(RowFields(values | {"chosen": chosen, "rejected": rejected}, fields.columns), folder)


def _number(value: Any, what: str) -> float:
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        raise DataError(f"{what} must be a number") from None


# Plain text


def _fits_text(fields: RowFields) -> bool:
    """Plain text fits if it stands alone. Beside a question, as in Alpaca, it repeats the row in another template."""
    others = any(map(fields.holds, (*QUESTION, "completion", "messages"))) or _has_pair(fields)
    return fields.holds_mapped("text") or (fields.holds("text") and not others)


def _from_text(fields: RowFields, _: ImageRoot) -> ParsedRow:
    if template := fields.columns.turn_templates.get("completion"):
        raise DataError(fields.lacks(template.columns[0], template))
    text = _plain_text(fields.take("text"), fields)
    if fields.read["text"] == ["text"] and "text" not in fields.mapped and (label := class_column(fields)):
        raise DataError(
            f"it is a text with a class; to train a classifier, set data.columns.prompt=text "
            f"data.columns.completion={label}, or to learn the text alone, set data.columns.text=text"
        )
    return ParsedRow(text, None, fields)


def _plain_text(values: list[Any], fields: RowFields) -> PlainText:
    if _has_media(fields):
        raise DataError("plain text cannot hold an image or a video; for a caption, set data.columns.completion=text")
    if any(messages_in([value], in_any_text="text" not in fields.mapped) for value in values):
        raise DataError("its text is a list of messages; name that column in data.columns.messages=NAME")
    segments = values[0] if len(values) == 1 and isinstance(values[0], list) else [{"text": as_text(values)}]
    for segment in segments:
        has_text = isinstance(segment, dict) and isinstance(segment.get("text"), str)
        if not has_text or segment.get("label", 1) not in (0, 1):
            raise DataError('"text" must be text, or a list of {"text": ..., "label": true or false}')
    check_json_values(segments)
    pieces = tuple((segment["text"], bool(segment.get("label", True))) for segment in segments)
    if not any(text.strip() and loss for text, loss in pieces):
        raise DataError("it has no text to learn from")
    return PlainText(pieces)


# If the settings pick several that fit, the first is taken.
SCHEMAS = (
    Schema("joined columns", _suits_template, _from_template),
    Schema("a preference pair", _fits_pair, _from_pair, _PAIR),
    Schema("a rejected answer", _fits_rejected_answer, _from_rejected_answer, _PAIR),
    Schema("a ranked pair", _is_ranked, _from_ranking, _PAIR),
    Schema("plain text", _fits_text, _from_text, ("text",)),
    Schema("a question and answer", _fits_question, _from_question, ("prompt", "completion")),
    Schema("messages", _fits_messages, _from_messages, ("messages",)),
)
