"""Rendering an untrusted chat template in a child process whose CPU time and memory are limited.

Jinja's own sandbox keeps a template from files and code, but not from `"x" * 10**12` or nested loops. The child runs
this module, which gives a template what transformers would, but does not import it and so starts quickly.
"""

import json
import resource
import signal
import sys
import threading
import weakref
from contextlib import suppress
from datetime import datetime
from functools import cache
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from tunewright.errors import DataError, ModelError
from tunewright.runs.child import Child, connect_to_parent

MAX_SECONDS, MAX_BYTES = 5, 2**30  # CPU time for one rendering, and memory
_ALLOWANCE, _GROWTH = 2**20, 8  # characters of output allowed: a base, plus this many per byte of input


class Sandbox:
    """The child starts when it is first needed, and ends with this object or with our own process."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._child: Child | None = None

    def render(self, template: str, variables: dict[str, Any]) -> str:
        """Render a template. Exceeding a limit raises `ModelError`, since it might happen on every row."""
        with self._lock:
            if self._child is None:
                self._child = Child(__name__, MAX_SECONDS)
                self._close_child = weakref.finalize(self, self._child.close)
            reply = None
            try:
                self._child.send([template, variables])
                reply = self._child.receive()
            finally:
                if reply is None:
                    self._close_child()
                    self._child = None
        if reply is None:
            raise ModelError(
                f"The chat template needs more than the limit of {MAX_SECONDS} s or {MAX_BYTES // 2**30} GiB to render "
                "one conversation. Use a simpler template."
            )
        text, problem = reply
        if problem:
            raise DataError(problem)
        return text


# The child


class _Generation(Extension):
    """`{% generation %}` marks an answer for transformers, and changes no text."""

    tags = {"generation"}  # noqa: RUF012, as Jinja declares it

    def parse(self, parser: Parser) -> jinja2.nodes.Node:
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _refuse(reason: str) -> NoReturn:
    raise jinja2.TemplateError(reason)


@cache
def _compiled(template: str) -> jinja2.Template:
    jinja = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols])
    jinja.filters["tojson"] = _to_json
    jinja.globals.update(raise_exception=_refuse, strftime_now=lambda layout: datetime.now().strftime(layout))
    return jinja.from_string(template)


def _render(template: str, variables: dict[str, Any]) -> str:
    limit = _ALLOWANCE + _GROWTH * len(json.dumps([template, variables]))
    for message in variables["messages"]:
        if "reasoning_content" in message:
            message.setdefault("thinking", message["reasoning_content"])  # gpt-oss's name for it
    text = _compiled(template).render(variables)
    if len(text) > limit:
        _refuse(f"it makes {len(text):,} characters of this conversation, over the limit of {limit:,}")
    return text


def _serve(max_seconds: float) -> None:
    """Answer each request with its text or its error, and exit if one exceeds a limit."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # a job that is being stopped may still be reading rows
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    with suppress(ValueError, OSError):  # macOS has no such limit, and a lower one may be in force
        resource.setrlimit(resource.RLIMIT_AS, (MAX_BYTES, MAX_BYTES))
    parent = connect_to_parent()
    for template, variables in parent:
        signal.setitimer(signal.ITIMER_PROF, max_seconds)  # its signal ends the process, even within a C function
        try:
            reply = [_render(template, variables), None]
        except MemoryError:
            return
        except Exception as error:  # a template is a program, and may raise anything
            reply = [None, str(error)[:500] or type(error).__name__]
        parent.send(reply)


if __name__ == "__main__":
    _serve(float(sys.argv[1]))
