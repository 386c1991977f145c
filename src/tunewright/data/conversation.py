"""Parsing a conversation from the dialects of OpenAI, ShareGPT, TRL, Axolotl and Hermes into what chat templates take.

The last section reads a column's value as text, a list or messages, however its file format stored it.
"""

import ast
import json
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any

from tunewright.data.files import Cell, ImageRoot, TypedNumber, column_name, is_utf8
from tunewright.data.images import refuse_video_options, resolve_image, resolve_video
from tunewright.errors import DataError

MAX_DEPTH = 64
_TAG_LINES = {kind: re.compile(f"(?m)^<{kind}>$") for kind in ("image", "video")}  # within a line, it may be quoted
Message = dict[str, Any]
_REASONING = ("reasoning_content", "reasoning", "thinking")
# Keys that say whether a turn carries loss, each with the value that means that it does.
_LOSS_KEYS = dict.fromkeys(
    ("weight", "train", "training", "trainable", "loss", "loss_mask", "step_loss_mask", "loss_weight", "loss_scale"),
    True,
) | dict.fromkeys(("masked", "no_loss", "ignore_loss", "skip_loss"), False)
_KEYS = {"role", "from", "content", "value", "text", "name", "tool_call_id", *_LOSS_KEYS}
_KEYS |= {"images", "image", "videos", "video"}
_ASSISTANT_KEYS = {*_KEYS, *_REASONING, "tool_calls", "function_call"}
_UNSUPPORTED_KEYS = ("audio", "audios", "train_detail", "training_detail")
_THOUGHT = re.compile(r"\s*<think>.*?</think>", re.DOTALL)
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "bot", "ai", "chatgpt", "bard", "bing"), "assistant"),
    "function_call": "assistant",
    **dict.fromkeys(("tool", "function", "observation", "ipython", "function_response"), "tool"),
}
_LIST_AS_TEXT = re.compile(r"""\[\s*[]{'"]""")
_OPENING = re.compile(r"\s*(\[\s*)?\{")
_CONTENT_KEY = re.compile(r"""['"](content|value|text|tool_calls|function_call)['"]\s*:""", re.IGNORECASE)
_VIDEO_PARTS, _VIDEO_KEYS = ("video", "video_url", "input_video"), ("video", "video_url", "url", "path")
_PARTS = ("text", "input_text", "image", "image_url", "input_image", *_VIDEO_PARTS)
_JSON_NUMBER = re.compile(r"-?(0|[1-9]\d*)(\.\d+)?([eE][-+]?\d+)?")
_FLAGS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}
_SWITCHES = {"on", "off", "yes", "no", "enabled", "disabled", "none", "auto", "minimal", "low", "medium", "high"}
_MAX_LITERAL = 2**20  # characters


@dataclass(frozen=True)
class Conversation:
    """A parsed chat. Each message's content is a string, or a list of text, image and video parts."""

    messages: list[Message]
    tools: list[dict[str, Any]] | None
    images: tuple[str, ...]  # the locations of its images and videos, whose parts hold only their type
    trained: frozenset[int]  # the assistant messages that carry loss
    plain: bool = False  # a prompt and any answer, to be joined as they are, with no chat template
    had_tool_tags: frozenset[int] = frozenset()  # the calls and replies that the row wrote between Hermes's tags
    unread: frozenset[str] = frozenset()  # keys of the row's messages that were ignored

    def with_tool_tags(self) -> "Conversation":
        """Restore the row's Hermes tags, for a chat template that cannot write tool calls and replies itself."""
        messages = [
            _write_tool_tags(turn) if index in self.had_tool_tags else turn for index, turn in enumerate(self.messages)
        ]
        return replace(self, messages=messages, had_tool_tags=frozenset())


def parse_conversation(row: dict[str, Any], folder: ImageRoot) -> Conversation:
    """Parse a row's "messages", with any "system", "tools", "images", "videos" and "page".

    Paths are relative to `folder`. The row's "default_system" is the system prompt if the conversation has no other.
    """
    if not isinstance(row["messages"], list) or not row["messages"]:
        raise DataError('"messages" must be a list of turns')
    tools, had_tags = _parse_tools(row.get("tools")), set[int]()
    turns: list[tuple[Message, bool]] = []  # each message, and whether it carries loss
    for number, given in enumerate(row["messages"], start=1):
        try:
            message, loss = parse_message(given)
            sent = _parse_tool_tags(message, has_tools=bool(tools))
        except DataError as error:
            raise DataError(f"message {number}: {error}") from None
        turns += [(one, loss) for one in sent]
        had_tags |= {id(one) for one in sent if one is not message}
    if row.get("system") and turns[0][0]["role"] != "system":
        turns.insert(0, parse_message({"role": "system", "content": row["system"]}))
    if default := row.get("default_system"):
        turns = _with_system(turns, default)
    messages = [message for message, _ in turns]
    if row.get("videos") and not (row.get("images") or any(map(images_in, messages))):
        _retag_as_video(messages)
    for kind in ("video", "image"):
        _attach_images(messages, ensure_list(row.get(f"{kind}s")), kind)
    images = []
    for message in messages:
        for part in images_in(message):
            if message["role"] == "assistant":
                raise DataError("an assistant turn cannot hold an image or a video")
            if part["type"] == "video":
                images.append(resolve_video(part.pop("video"), folder))
            else:
                images.append(resolve_image(part.pop("image"), folder, part.pop("page", None), row.get("page")))
    check_json_values([messages, tools])
    return Conversation(
        with_real_numbers(messages),
        with_real_numbers(tools),
        tuple(images),
        trained=frozenset(index for index, (_, loss) in enumerate(turns) if loss),
        had_tool_tags=frozenset(index for index, message in enumerate(messages) if id(message) in had_tags),
        unread=frozenset().union(*map(unread_keys, row["messages"])),
    )


def check_json_values(value: Any, depth: int = 0) -> None:
    """Refuse values that are not JSON's own, text that is not valid Unicode, and nesting beyond `MAX_DEPTH`."""
    if depth > MAX_DEPTH:
        raise DataError(f"nested more than {MAX_DEPTH} deep")
    if isinstance(value, str):
        if not is_utf8(value):
            raise DataError("holds half of a surrogate pair, as when an emoji is cut in two")
    elif isinstance(value, dict | list):
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            check_json_values(item, depth + 1)
    elif not isinstance(value, int | float | None):
        raise DataError(f"holds a value of type {type(value).__name__}, where text should be")


def _with_system(turns: list[tuple[Message, bool]], system: str) -> list[tuple[Message, bool]]:
    """Add a system prompt if there is none. An empty one, which many exports write in every row, does not count."""
    if any(turn["role"] == "system" and (text_of(turn).strip() or images_in(turn)) for turn, _ in turns):
        return turns
    return [({"role": "system", "content": system}, False), *(turn for turn in turns if turn[0]["role"] != "system")]


def _parse_tools(given: Any) -> list[dict[str, Any]] | None:
    """Parse tool definitions. A bare function is wrapped as in OpenAI's API, which is how a server shows it."""
    tools = [parse_structure(tool, '"tools"') for tool in ensure_list(parse_structure(given, '"tools"'))]
    if not all(isinstance(tool, dict) for tool in tools):
        raise DataError('"tools" must be a list of objects')
    wrapped = [tool if {"type", "function"} & {*tool} else {"type": "function", "function": tool} for tool in tools]
    return wrapped or None


def _retag_as_video(messages: list[Message]) -> None:
    """LLaVA's rows mark a video's place with an `<image>` line."""
    if not any("<video>" in text_of(message) for message in messages):
        for message in messages:
            if message["role"] == "user" and isinstance(message["content"], str):
                message["content"] = _TAG_LINES["image"].sub("<video>", message["content"])


def _attach_images(messages: list[Message], images: list[Any], kind: str) -> None:
    """Put a row's images or videos in parts that name none, or else at their tags, or else in the first question."""
    tag, asked = f"<{kind}>", [text_of(message) for message in messages if message["role"] == "user"]
    if parts := [part for message in messages for part in images_in(message) if part["type"] == kind]:
        empty = [part for part in parts if not part[kind]]
        if len(images) not in ((len(empty),) if empty else (0, len(parts))):
            raise DataError(f'{len(empty)} {kind} part(s) with no path in "{kind}", and {len(images)} in "{kind}s"')
        for part, image in zip(empty, images, strict=False):
            part[kind] = image
    elif images:
        counts = [text_of(message).count(tag) * (message["role"] != "assistant") for message in messages]
        if not any(counts):
            counts[next((i for i, message in enumerate(messages) if message["role"] == "user"), 0)] = len(images)
        if sum(counts) != len(images):
            raise DataError(f"{len(images)} {kind}(s), but {sum(counts)} {tag} in the text")
        for message, count in zip(messages, counts, strict=True):
            if count:
                message["content"], images = with_images(message["content"], images[:count], kind), images[count:]
    elif any(_TAG_LINES[kind].search(text) and (kind == "image" or "</video>" not in text) for text in asked):  # HTML
        line = f"{'an' if kind == 'image' else 'a'} {tag} line"
        raise DataError(f"it has {line} but no {kind}; if a column holds one, set data.columns.{kind}s=NAME")


# Messages


def text_of(message: Message) -> str:
    content = message["content"]
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)


def images_in(message: Message) -> list[dict[str, Any]]:
    """Return a message's image and video parts."""
    return [] if isinstance(message["content"], str) else [part for part in message["content"] if "text" not in part]


def parse_message(given: Any) -> tuple[Message, bool]:
    """Return the message and whether it carries loss. The files that its parts name stay unresolved."""
    if not isinstance(given, dict):
        raise DataError('must be an object with "role" and "content"')
    given = {column_name(key): value for key, value in given.items() if value is not None}
    check_supported_keys(given)
    speaker, content = given.get("role", given.get("from")), given.get("content", given.get("value", given.get("text")))
    if not (role := role_of(given)):
        raise DataError(f"the role {str(speaker)[:40]!r} is none of system, user, assistant and tool")
    if role == "assistant" and "mask" in given:
        raise DataError('"mask" means no loss in some tools and loss in others; write "loss": true or false instead')
    trained = _carries_loss(given) and role == "assistant"
    calls = given.get("tool_calls") or given.get("function_call")
    if column_name(speaker) == "function_call":
        thought = _THOUGHT.match(content) if isinstance(content, str) else None
        content, calls = (thought.group(), content[thought.end() :]) if thought else ("", content)
    message = {"role": role, "content": _parse_content(content, role)}
    message |= {key: given[key] for key in ("name", "tool_call_id") if given.get(key)}
    for kind in ("video", "image"):
        if pictures := ensure_list(given.get(f"{kind}s") or given.get(kind)):
            message["content"] = with_images(message["content"], pictures, kind)
    if role != "assistant":
        return message, False
    if reasoning := next((said for said in map(given.get, _REASONING) if said and not is_reasoning_switch(said)), None):
        if not isinstance(reasoning, str):
            raise DataError("reasoning must be text")
        message["reasoning_content"] = reasoning
    if calls:
        message["tool_calls"] = list(map(_parse_tool_call, ensure_list(parse_structure(calls, "the tool call"))))
    if trained and not (text_of(message).strip() or reasoning or calls):
        raise DataError("the assistant's turn is empty")
    return message, trained


def unread_keys(given: dict[Any, Any]) -> set[str]:
    """Return the keys of a message that hold a value which `parse_message` ignores."""
    read = _ASSISTANT_KEYS if role_of(given) == "assistant" else _KEYS
    return {column_name(key) for key, value in given.items() if value not in (None, "", [], {})} - read


def without_reasoning(given: Any) -> Any:
    """Drop the reasoning keys of an unparsed message. `<think>` tags in its content stay."""
    if not isinstance(given, dict):
        return given
    return {key: value for key, value in given.items() if column_name(key) not in _REASONING}


def _parse_tool_tags(message: Message, has_tools: bool) -> list[Message]:
    """Convert a message with Hermes's tags into the messages that a client would send instead.

    The chat template wraps each tool's reply in its own way, so the tags around replies always go. Calls are left as
    text unless the row has tools, since only then does the template tell the model how to write a call.
    """
    text = text_of(message)
    if message["role"] == "tool" and not images_in(message) and (replies := _between_tags(text, "tool_response")):
        return [message | {"content": reply} for reply in replies]
    if message["role"] == "assistant" and has_tools and "tool_calls" not in message and not images_in(message):
        start = text.find("<tool_call>", max(text.rfind("</think>"), 0))
        calls = _between_tags(text[start:], "tool_call") if start >= 0 else []
        if calls and all(call.startswith("{") for call in calls):
            parsed = [_parse_tool_call(parse_structure(call, "the text in <tool_call>")) for call in calls]
            return [message | {"content": text[:start].rstrip(), "tool_calls": parsed}]
    return [message]


def _write_tool_tags(message: Message) -> Message:
    """Write a tool call or a tool's reply as text between Hermes's tags. This reverses `_parse_tool_tags`."""
    if message["role"] == "tool":
        return message | {"content": f"<tool_response>\n{text_of(message)}\n</tool_response>"}
    calls = [f"<tool_call>\n{as_json(call['function'])}\n</tool_call>" for call in message["tool_calls"]]
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return rest | {"content": "\n".join(filter(None, [text_of(message), *calls]))}


def with_images(content: str | list[dict[str, Any]], images: list[Any], kind: str) -> list[dict[str, Any]]:
    """Replace each `<image>`, or each `<video>`, with the next of `images`. Without such tags, they come first."""
    parts, tag = [{"type": "text", "text": content}] if isinstance(content, str) else content, f"<{kind}>"
    tags = sum(part.get("text", "").count(tag) for part in parts)
    if tags not in (0, len(images)):
        raise DataError(f"{len(images)} {kind}(s), but {tags} {tag} in the text")
    pictures = iter({"type": kind, kind: image} for image in images)
    placed = [] if tags else list(pictures)
    for part in parts:
        pieces = filter(None, re.split(f"({tag})", part.get("text", "")))
        texts = [next(pictures) if piece == tag else {"type": "text", "text": piece} for piece in pieces]
        placed += texts if "text" in part else [part]
    return placed


def check_supported_keys(holder: dict[str, Any]) -> None:
    """Refuse a row or message with audio or partial loss, since training on the rest would be wrong."""
    if found := list(filter(holder.get, _UNSUPPORTED_KEYS)):
        raise DataError(f'"{found[0]}" is not supported')


def _carries_loss(holder: dict[str, Any]) -> bool:
    flags = {key: as_flag(holder[key]) for key in _LOSS_KEYS if holder.get(key) is not None}
    for key, flag in flags.items():
        if flag is None:
            raise DataError(f'"{key}" must be 0 or 1, or true or false, since a turn is learned whole or not at all')
    return all(flag == _LOSS_KEYS[key] for key, flag in flags.items())


def _between_tags(text: str, tag: str) -> list[str]:
    """Return the text inside each pair of tags, or nothing if there is any text outside them."""
    *pairs, rest = text.split(f"</{tag}>")
    opening = f"<{tag}>"
    if rest.strip() or not all(pair.lstrip().startswith(opening) for pair in pairs):
        return []
    # Some of Hermes's own rows have a backslash and an n in place of the line break beside a tag.
    held = (pair.lstrip().removeprefix(opening) for pair in pairs)
    return [one[2:-2] if one.startswith("\\n") and one.endswith("\\n") else one.strip() for one in held]


def _parse_content(content: Any, role: str) -> str | list[dict[str, Any]]:
    is_parts = isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content)
    if role == "tool" and isinstance(content, dict | list | int | float) and not is_parts:
        return as_json(content)
    if isinstance(content, list):
        return [_parse_part(part) for part in content] or ""
    if isinstance(content, str) or (content is None and role == "assistant"):
        return content or ""
    if isinstance(content, int | float) and not isinstance(content, bool):
        return as_text([content])
    raise DataError(f'"content" must be text or a list of parts, not {json.dumps(content, default=str)[:40]}')


def _parse_part(given: Any) -> dict[str, Any]:
    part = {column_name(key): value for key, value in given.items()} if isinstance(given, dict) else {}
    kind, text = column_name(part.get("type")), part.get("text", part.get("content"))
    if not _carries_loss(part):
        raise DataError("a turn is learned whole or not at all, so a part of it cannot be marked")
    if kind in ("text", "input_text", "output_text") and isinstance(text, str):
        return {"type": "text", "text": text}
    if kind in _VIDEO_PARTS:
        refuse_video_options(part, {"type", *_VIDEO_KEYS, *_LOSS_KEYS}, "a video part")
        return {"type": "video", "video": next(filter(None, map(part.get, _VIDEO_KEYS)), None)}
    if kind not in ("image", "image_url", "input_image"):
        found = json.dumps(given, default=str)[:60]
        raise DataError(f'a part must be {{"type": "text", "text": ...}}, an image or a video, not {found}')
    image = next(filter(None, map(part.get, ("image", "image_url", "url", "path", "base64"))), None)
    return {"type": "image", "image": image, "page": part.get("page")}


def _parse_tool_call(call: Any) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise DataError("a tool call needs a function name")
    given = function.get("arguments") or function.get("parameters") or {}
    arguments = parse_structure(given, f"the arguments of {function['name']}")
    if not isinstance(arguments, dict):
        raise DataError(f"the arguments of {function['name']} must be an object")
    identity = {"id": call["id"]} if call.get("id") else {}
    return identity | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}


# Column values


def role_of(given: Any) -> str | None:
    """Return the standard name of an unparsed message's role, or None if it is not a message."""
    values = {column_name(key): value for key, value in given.items()} if isinstance(given, dict) else {}
    return _ROLES.get(column_name(values.get("role") or values.get("from")))


def messages_in(values: list[Any], *, in_any_text: bool = False) -> list[dict[str, Any]]:
    """Return the messages that a field's one value holds, or an empty list.

    Outside a table, text that looks like messages stays text, since a model may be taught to write it. Pass
    `in_any_text` for a column where that cannot be meant.
    """
    value = values[0] if len(values) == 1 else None
    value = _parse_if_messages(value) if in_any_text or isinstance(value, Cell) else value
    turns = ensure_list(value)
    return turns if any(map(role_of, turns)) and all(isinstance(turn, dict) for turn in turns) else []


def prompt_messages_in(value: Any) -> list[dict[str, Any]]:
    """Return the messages that a prompt column holds, or an empty list. A list of parts is one user message.

    Messages with unknown roles count too, so that they are refused by name and never shown to the model as JSON.
    """
    value = _parse_if_messages(value)
    value = value["messages"] if isinstance(value, dict) and list(value) == ["messages"] else value
    if isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
        if all(map(_has_message_keys, value)):
            return value
        if all(item.get("type") in _PARTS and item.keys() <= {"type", *_PARTS} for item in value):
            return [{"role": "user", "content": value}]
    return messages_in([value])


def as_flag(value: Any) -> bool | None:
    """Read true or false in any of the ways that files spell them. Return None for any other value."""
    if isinstance(value, str):
        return _FLAGS.get(value.strip().lower())
    return bool(value) if isinstance(value, int | float) and value in (0, 1) else None


def is_reasoning_switch(value: Any) -> bool:
    """Return whether a value under "reasoning" only says whether, or how hard, the model should think."""
    return as_flag(value) is not None or (isinstance(value, str) and value.strip().lower() in _SWITCHES)


def as_text(values: list[Any]) -> str:
    """Join values with blank lines, writing lists and objects as JSON."""
    return "\n\n".join(filter(None, map(_value_text, values)))


def as_json(value: Any) -> str:
    """Like `json.dumps`, but each number is written as it was typed."""
    if isinstance(value, dict):
        names = (key if isinstance(key, str) else as_json(key).strip('"') for key in value)
        items = (f"{as_json(name)}: {as_json(item)}" for name, item in zip(names, value.values(), strict=True))
        return "{" + ", ".join(items) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(as_json, value)) + "]"
    return value.text if isinstance(value, TypedNumber) else json.dumps(value, ensure_ascii=False, default=str)


def with_real_numbers(value: Any) -> Any:
    """Replace each `TypedNumber` with a float, as a server gives tools and their arguments to the chat template."""
    if isinstance(value, dict):
        return {key: with_real_numbers(item) for key, item in value.items()}
    if isinstance(value, list):
        return [with_real_numbers(item) for item in value]
    return float(value) if isinstance(value, TypedNumber) else value


def as_list(value: Any) -> list[Any]:
    """Like `ensure_list`, but text that spells out a list is parsed."""
    if isinstance(value, str) and _LIST_AS_TEXT.match(value):
        value = parse_structure(value, repr(value[:40]))
    return ensure_list(value)


def ensure_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value] if value else []


def parse_structure(value: Any, what: str) -> Any:
    """Parse text that holds JSON, or a Python literal as pandas writes one. `what` names the value in an error."""
    if not isinstance(value, str) or not value.strip():
        return value
    with suppress(ValueError, RecursionError):
        return json.loads(value, parse_float=TypedNumber)
    # NumPy puts no comma between items, and Python would join two such texts into one.
    literal = value.strip().replace("}\n {", "}, {")
    if len(literal) <= _MAX_LITERAL and not re.search(r"""['"]\s+['"]""", literal):
        with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            return _python_literal(literal)
    raise DataError(f"{what} cannot be read as JSON")


def _python_literal(text: str) -> Any:
    """Evaluate a Python literal as JSON values, keeping each number as it was typed."""
    tree, lines = ast.parse(text, mode="eval"), text.encode().splitlines()
    json.dumps(ast.literal_eval(tree))  # refuses what JSON cannot hold, such as a set

    class KeepNumbers(ast.NodeTransformer):
        def visit(self, node: ast.AST) -> ast.AST:
            if isinstance(node, ast.Constant | ast.UnaryOp) and isinstance(ast.literal_eval(node), float):
                typed = lines[node.lineno - 1][node.col_offset : node.end_col_offset].decode()
                return ast.Constant(TypedNumber(typed)) if _JSON_NUMBER.fullmatch(typed) else node
            return self.generic_visit(node)

    return json.loads(as_json(ast.literal_eval(KeepNumbers().visit(tree))), parse_float=TypedNumber)


def _has_message_keys(item: dict[Any, Any]) -> bool:
    return {"role", "content"} <= item.keys() or (item.keys() == {"from", "value"} and isinstance(item["value"], str))


def _parse_if_messages(value: Any) -> Any:
    """Parse text that looks like messages or their parts, and return any other value as it is."""
    if isinstance(value, str) and _OPENING.match(value) and _CONTENT_KEY.search(value):
        with suppress(DataError):
            return parse_structure(value, "")
    return value


def _value_text(value: Any) -> str:
    if isinstance(value, bytes):
        raise DataError("a column holds bytes, where text should be")
    if isinstance(value, dict | list | bool | TypedNumber):
        return as_json(value)
    return f"{Decimal(repr(value)):f}" if isinstance(value, float) else str(value)
