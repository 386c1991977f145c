"""Finding tool calls in an answer, as Nemotron, Llama, Qwen and Mistral models write them."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

_OPENERS = ("<tool_call>", "<TOOLCALL>", "[TOOL_CALLS]", "<|python_tag|>")
_END_THINK = "</think>"
_OPENER = re.compile("|".join(map(re.escape, _OPENERS)))
_BARE = re.compile(r"\s*[{\[]")  # Llama's calls are a whole answer of JSON, with no mark
_BETWEEN = re.compile(rf"(?:[\s;]|{_OPENER.pattern}|</tool_call>|</TOOLCALL>)*")
_FUNCTION = re.compile(r"<function=([^>\n]+)>(.*?)</function>", re.DOTALL)
_PARAMETER = re.compile(r"\s*<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>\s*", re.DOTALL)

Call = dict[str, str]  # a function's "name", and its "arguments" in JSON


class Sieve:
    """Lets an answer's text through until a call may have begun. What turns out to be no call stays text."""

    def __init__(self, tools: Sequence[Mapping[str, Any]]) -> None:
        functions = (tool.get("function", tool) for tool in tools)
        self._functions = {str(one.get("name")): one for one in functions if isinstance(one, dict)}
        self._text, self._passed = "", 0

    def add(self, piece: str) -> str:
        if not self._functions:
            return piece
        self._text += piece
        end = self._start(self._passed)
        if end is None:
            starts = (opener[:count] for opener in _OPENERS for count in range(1, len(opener)))
            end = len(self._text) - max(map(len, filter(self._text.endswith, starts)), default=0)
        passing = self._text[self._passed : end].rstrip()  # the space before a call is no part of the text
        self._passed += len(passing)
        return passing

    def finish(self) -> tuple[str, list[Call]]:
        """The rest of the text, and the calls. Those that the model only thought of are not made."""
        thought, mark, _ = self._text.rpartition(_END_THINK)
        if (start := self._start(len(thought + mark))) is not None:
            with suppress(ValueError, RecursionError):
                if calls := list(self._calls(self._text[start:])):
                    return self._text[self._passed : start].rstrip(), calls
        return self._text[self._passed :], []

    def _start(self, position: int) -> int | None:
        if position == 0 and _BARE.match(self._text):
            return 0
        return found.start() if (found := _OPENER.search(self._text, position)) else None

    def _calls(self, text: str) -> Iterator[Call]:
        """Raises `ValueError` unless it holds calls and nothing else."""
        while text := _BETWEEN.sub("", text, count=1):
            if tagged := _FUNCTION.match(text):
                found, end = {"name": tagged[1], "arguments": self._arguments(*tagged.groups())}, tagged.end()
            else:
                found, end = json.JSONDecoder().raw_decode(text)
            yield from map(self._call, found if isinstance(found, list) else [found])
            text = text[end:]

    def _call(self, found: Any) -> Call:
        if not isinstance(found, dict) or str(found.get("name")) not in self._functions:
            raise ValueError("not a function on offer")
        arguments = found.get("arguments", found.get("parameters", {}))
        if not isinstance(arguments := json.loads(arguments) if isinstance(arguments, str) else arguments, dict):
            raise ValueError("not arguments")
        return {"name": str(found["name"]), "arguments": json.dumps(arguments, ensure_ascii=False, allow_nan=False)}

    def _arguments(self, function: str, body: str) -> dict[str, Any]:
        if _PARAMETER.sub("", body).strip():
            raise ValueError("not parameters")
        return {name: _typed(text, self._type(function, name)) for name, text in _PARAMETER.findall(body)}

    def _type(self, function: str, parameter: str) -> Any:
        with suppress(KeyError, TypeError):
            return self._functions[function]["parameters"]["properties"][parameter]["type"]
        return None


def _typed(text: str, kind: Any) -> Any:
    """Between tags a string has no quotes, so only the schema tells "7" from 7. Templates print Python's True."""
    if kind == "string" or (isinstance(kind, list) and "string" in kind):
        return text
    with suppress(ValueError):
        return json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
    return text
