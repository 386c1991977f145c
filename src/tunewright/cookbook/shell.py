"""A file of shell assignments, read as bash would read it. Nothing in it is ever run."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

from tunewright.data.files.text import is_utf8, open_text
from tunewright.errors import SpecError

_MAX_SIZE = 2**20  # characters, of the file and of a value
_NAME = r"[A-Za-z_][A-Za-z_0-9]*"
_IDLE = re.compile(r"(?:[\s;]+|#.*|set[ \t]+[-+][a-z]+(?: pipefail)?(?=\s|$))*")
_ASSIGNMENT = re.compile(rf"(?:export[ \t]+)?({_NAME})=")
_EXPORT = re.compile(rf"export(?:[ \t]+{_NAME})+[ \t]*(?=[#;\n]|$)")
_VARIABLE = re.compile(rf"\$(?:(?P<bare>{_NAME})|\{{(?P<name>{_NAME})(?:(?P<operator>:?-)|\}}))")
_END = re.compile(r"[\s;]|$")


class Assignments:
    """Errors name a line and never quote it, since it may hold a token."""

    def __init__(self, path: Path, environment: Mapping[str, str] = os.environ) -> None:
        with open_text(path) as stream:
            self._text = stream.read(_MAX_SIZE + 1)
        self._path, self._environment, self._at = path, environment, 0
        self.values: dict[str, str] = {}
        self.used: set[str] = set()  # by other assignments
        if len(self._text) > _MAX_SIZE:
            raise SpecError(f"{path} is longer than the limit of {_MAX_SIZE:,} characters.")
        while self._take(_IDLE) and self._at < len(self._text):
            if self._take(_EXPORT):
                continue
            if not (assignment := self._take(_ASSIGNMENT)):
                raise self._error("expected NAME=value, with no space around = and quotes around a value that has any")
            try:
                self.values[assignment[1]] = self._home() + self._word(_END, quoted=False)
            except RecursionError:
                raise self._error("nested too deeply") from None
            if not is_utf8(self.values[assignment[1]]) or "\0" in self.values[assignment[1]]:
                raise self._error("not UTF-8 text")

    def _word(self, end: re.Pattern[str], quoted: bool, wanted: bool = True) -> str:
        """Up to `end`. A default that is not `wanted` may name variables that are not set."""
        pieces, size = [], 0
        while not end.match(self._text, self._at):
            if self._at >= len(self._text):
                raise self._error("a quote or a brace is never closed")
            pieces.append(self._piece(quoted, wanted))
            if (size := size + len(pieces[-1])) > _MAX_SIZE:
                raise self._error(f"a value is longer than the limit of {_MAX_SIZE:,} characters")
        return "".join(pieces)

    def _piece(self, quoted: bool, wanted: bool) -> str:
        if variable := self._take(_VARIABLE):
            return self._expanded(variable, quoted, wanted)
        if escape := self._take(re.compile(r'\\([$`"\\\n])' if quoted else r"(?s)\\(.)")):
            return escape[1].strip("\n")
        if not quoted and (literal := self._take(re.compile(r"'([^']*)'"))):
            return literal[1]
        if self._take(re.compile('"')):
            return self._closed('"', True, wanted)
        if self._take(re.compile(r"`|\$[\[({0-9@*#?$!-]" + ("" if quoted else r"""|\$['"]|[|&<>()']"""))):
            raise self._error("only text, $NAME and ${NAME:-default} are read, never commands; check its quotes too")
        self._at += 1
        return self._text[self._at - 1]

    def _expanded(self, variable: re.Match[str], quoted: bool, wanted: bool) -> str:
        name, operator = variable["bare"] or variable["name"], variable["operator"]
        self.used.add(name)
        value = self.values.get(name, self._environment.get(name))
        if operator:
            unset = value is None or (operator == ":-" and not value)
            default = ("" if quoted else self._home()) + self._closed("}", quoted, wanted and unset)
            return default if unset else str(value)
        if value is None and wanted and name != "HF_TOKEN":  # $WORKSPCE/model would be /model
            name = name if name.isupper() else "NAME"  # a token after a stray $ looks like one
            raise self._error(f"${name} is not set. If it may be empty, write ${{{name}:-}}")
        return value or ""

    def _closed(self, closer: str, quoted: bool, wanted: bool) -> str:
        word = self._word(re.compile(re.escape(closer)), quoted, wanted)
        self._at += 1
        return word

    def _home(self) -> str:
        return self._environment.get("HOME", "~") if self._take(re.compile(r"~(?=[/\s;}]|$)")) else ""

    def _take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if found := pattern.match(self._text, self._at):
            self._at = found.end()
        return found

    def _error(self, reason: str) -> SpecError:
        line = self._text.count("\n", 0, min(self._at, len(self._text) - 1)) + 1
        return SpecError(f"{self._path}, line {line}: {reason}.")
