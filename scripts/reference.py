"""Fill the generated parts of docs/reference.md: the settings from `Spec`, and the commands from the typer app.

python scripts/reference.py
"""

import ast
import inspect
import itertools
import json
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import typer
from pydantic import BaseModel

from tunewright.cli import app
from tunewright.config.spec import Spec

PAGE = Path(__file__).parents[1] / "docs" / "reference.md"


def render(page: str) -> str:
    """Return the page with the text between each pair of markers written afresh."""
    parts = {"settings": settings_lines(), "commands": command_lines(typer.main.get_command(app), "tunewright", {})}
    for name, lines in parts.items():
        begin, end = f"<!-- generated:{name} -->", f"<!-- end:{name} -->"
        before, _ = page.split(begin)
        _, after = page.split(end)
        text = "\n".join(lines).strip()
        page = f"{before}{begin}\n\n{text}\n\n{end}{after}"
    return page


def settings_lines() -> Iterator[str]:
    """List the top-level settings, and then each section's under a heading."""
    spec = Spec()
    yield from _section_lines(spec, "")
    for name, value in spec:
        if isinstance(value, BaseModel):
            yield f"\n### `{name}.*`\n"
            yield from _section_lines(value, f"{name}.")


def _section_lines(section: BaseModel, prefix: str) -> Iterator[str]:
    descriptions = _field_docstrings(type(section))
    for name, default in section:
        if isinstance(default, BaseModel):
            continue
        if name not in descriptions:
            raise SystemExit(f"Give {prefix}{name} a docstring in config/spec.py.")
        yield _entry(f"`{prefix}{name}`", default, descriptions[name])


def _field_docstrings(section: type[BaseModel]) -> dict[str, str]:
    """Read the string under each field. pydantic can do this too, but then every import of the spec pays for it."""
    (definition,) = ast.parse(inspect.getsource(section)).body
    return {
        field.target.id: following.value.value
        for field, following in itertools.pairwise(definition.body)
        if isinstance(field, ast.AnnAssign) and isinstance(following, ast.Expr)
    }


def command_lines(command: Any, name: str, described: dict[str, str]) -> Iterator[str]:
    """Describe a command and its subcommands. `described` holds each option's latest entry, which is not repeated."""
    subcommands = getattr(command, "commands", {})
    parameters = [parameter for parameter in command.params if not parameter.hidden]
    if parameters or not subcommands:
        yield f"\n### `{name}`\n"
        if (usage := _usage(name, parameters, bool(subcommands))) != name:
            yield f"`{usage}`\n"
        yield _wrap(command.help.split("\n\n")[0].removesuffix(" Begin with:"))
        yield ""
        yield from _parameter_lines(parameters, described)
    for word, subcommand in subcommands.items():
        if not subcommand.hidden:
            yield from command_lines(subcommand, f"{name} {word}", described)


def _usage(name: str, parameters: list[Any], has_subcommands: bool) -> str:
    """Return the command with its arguments and its required options."""
    words = [name]
    for parameter in parameters:
        if parameter.param_type_name == "argument":
            label = _label(parameter).strip("[]")
            words.append(label if parameter.required else f"[{label}]")
        elif parameter.required:
            words.append(f"{_label(parameter)} {parameter.name.upper()}")
    if has_subcommands:
        words.append("COMMAND")
    return " ".join(words)


def _label(parameter: Any) -> str:
    if parameter.param_type_name == "argument":
        return parameter.metavar or parameter.name.upper()
    return parameter.opts[0]


def _parameter_lines(parameters: list[Any], described: dict[str, str]) -> Iterator[str]:
    repeated = []
    for parameter in parameters:
        if parameter.param_type_name == "argument" and not parameter.help:
            continue  # the usage line already shows it
        label = f"`{_label(parameter)}`"
        if parameter.envvar:
            label += f" or `{parameter.envvar}`"
        default = None if parameter.default is False else parameter.default
        entry = _entry(label, default, parameter.help or "")
        if described.get(label) == entry:
            repeated.append(label)
        else:
            described[label] = entry
            yield entry
    if repeated:
        yield _wrap(f"- {', '.join(repeated)}: as above.")


def _entry(label: str, default: Any, description: str) -> str:
    if default not in (None, "", (), {}):
        default = ",".join(default) if isinstance(default, tuple) else default
        shown = json.dumps(default) if isinstance(default, bool) else re.sub(r"\.0$", "", str(default))
        label += f" ({shown})"
    return _wrap(f"- {label}: {description}" if description else f"- {label}")


def _wrap(text: str) -> str:
    indent = "  " if text.startswith("- ") else ""
    words = " ".join(text.split())
    return textwrap.fill(words, 120, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False)


if __name__ == "__main__":
    PAGE.write_text(render(PAGE.read_text()))
