"""One row of chat data, checked and put in the form that chat templates expect."""

import json
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

from tunewright.data.images import resolve_image
from tunewright.errors import DataError

Message = dict[str, Any]

MAX_DEPTH = 64
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}
_REASONING = ("reasoning_content", "reasoning", "thinking")


@dataclass(frozen=True)
class Conversation:
    """A message's content is a string, or a list of {"type": "text", "text": ...} and {"type": "image"}."""

    messages: list[Message]
    tools: list[dict[str, Any]] | None
    images: tuple[str, ...]
    trained: frozenset[int]  # the assistant messages that carry loss


def text_of(message: Message) -> str:
    content = message["content"]
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)


def has_image(message: Message) -> bool:
    return not isinstance(message["content"], str) and {"type": "image"} in message["content"]


def parse_conversation(row: Any, folder: Path) -> Conversation:
    """Image paths are relative to `folder`. The error says what is wrong with the row."""
    if not isinstance(row, dict) or not isinstance(row.get("messages"), list) or not row["messages"]:
        found = f"its keys are {', '.join(list(row)[:8])}" if isinstance(row, dict) else f"it is a {type(row).__name__}"
        raise DataError(f'a row must be an object with a list of "messages", but {found}')
    messages, images = [], list[str]()
    for number, given in enumerate(row["messages"], start=1):
        try:
            messages.append(_message(given, folder, images))
        except DataError as error:
            raise DataError(f"message {number}: {error}") from None
    tools = _maybe_json(row.get("tools"), '"tools"') or None
    if tools and not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
        raise DataError('"tools" must be a list of objects')
    _check_plain([messages, tools])
    _check_nothing_is_left(row, messages, images)
    answers = (index for index, message in enumerate(messages) if message["role"] == "assistant")
    trained = frozenset(index for index in answers if row["messages"][index].get("weight") != 0)
    return Conversation(messages, tools, tuple(images), trained)


def _message(given: Any, folder: Path, images: list[str]) -> Message:
    if not isinstance(given, dict):
        raise DataError('must be an object with "role" and "content"')
    role = _ROLES.get(str(given.get("role")).strip().lower())
    if role is None:
        raise DataError(f"the role {given.get('role')!r} is none of system, user, assistant and tool")
    if given.get("weight") not in (None, 0, 1):
        raise DataError('"weight" must be 0 or 1')
    if given.get("function_call"):
        raise DataError('write "function_call" as "tool_calls"')
    content = given.get("content")
    if isinstance(content, list):
        content = [_part(part, folder, images) for part in content] or ""
    elif content is None and role == "assistant":
        content = ""
    elif isinstance(content, dict) and role == "tool":
        content = json.dumps(content, ensure_ascii=False)
    elif not isinstance(content, str):
        raise DataError(f'"content" must be text or a list of parts, not {json.dumps(content)[:40]}')
    message = {"role": role, "content": content} | {
        key: given[key] for key in ("name", "tool_call_id") if given.get(key)
    }
    return _with_answer_fields(message, given) if role == "assistant" else message


def _with_answer_fields(message: Message, given: dict[str, Any]) -> Message:
    if has_image(message):
        raise DataError("an assistant turn cannot hold an image")
    if reasoning := next(filter(None, map(given.get, _REASONING)), None):
        if not isinstance(reasoning, str):
            raise DataError("reasoning must be text")
        message["reasoning_content"] = reasoning
    if calls := given.get("tool_calls"):
        if not isinstance(calls, list):
            raise DataError('"tool_calls" must be a list')
        message["tool_calls"] = [_tool_call(call) for call in calls]
    if not (text_of(message).strip() or reasoning or calls) and given.get("weight") != 0:
        raise DataError("the assistant's turn is empty")
    return message


def _part(part: Any, folder: Path, images: list[str]) -> dict[str, str]:
    kind = str(part.get("type")).strip().lower() if isinstance(part, dict) else None
    if kind == "text" and isinstance(part.get("text"), str):
        return {"type": "text", "text": part["text"]}
    if kind not in ("image", "image_url"):
        raise DataError(f'a part must be {{"type": "text", "text": ...}} or an image, not {json.dumps(part)[:60]}')
    place = next(filter(None, map(part.get, ("image", "image_url", "url", "path"))), None)
    place = place.get("url") if isinstance(place, dict) else place
    if not isinstance(place, str):
        raise DataError('an image part needs its path in "image"')
    images.append(resolve_image(place, folder))
    return {"type": "image"}


def _tool_call(call: Any) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise DataError("a tool call needs a function name")
    arguments = _maybe_json(function.get("arguments") or {}, f"the arguments of {function['name']}")
    if not isinstance(arguments, dict):
        raise DataError(f"the arguments of {function['name']} must be an object")
    identity = {"id": call["id"]} if call.get("id") else {}
    return identity | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _maybe_json(value: Any, what: str) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) and value else value
    except (ValueError, RecursionError):
        raise DataError(f"{what} cannot be read as JSON") from None


def _check_nothing_is_left(row: dict[str, Any], messages: list[Message], images: list[str]) -> None:
    """Other tools keep images and the system prompt beside the text. Training without them would be wrong."""
    for holder, key in product([row, *row["messages"]], ("image", "images", "video", "videos", "audio", "audios")):
        if holder.get(key) and not (images and key.startswith("image")):
            raise DataError(f'"{key}" is not read; an image must be a part of a message\'s "content"')
    if row.get("system") and messages[0]["role"] != "system":
        raise DataError('"system" is not read; make it the first message')


def _check_plain(value: Any, depth: int = 0) -> None:
    if depth > MAX_DEPTH:
        raise DataError(f"nested more than {MAX_DEPTH} deep")
    if isinstance(value, str):
        try:
            value.encode()
        except UnicodeError:
            raise DataError("holds half of a surrogate pair, as when an emoji is cut in two") from None
    elif isinstance(value, dict | list):
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            _check_plain(item, depth + 1)
