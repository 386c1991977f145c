"""Which chat template a job uses: the checkpoint's, one that the spec names, or a plain default."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jinja2

from tunewright.errors import SpecError

PLAIN = """\
{{- bos_token or "" -}}
{%- for message in messages -%}
  {%- set end = eos_token if message.role == "assistant" else "" -%}
  {{- (message.role | capitalize) ~ ": " ~ message.content ~ end ~ "\\n" -}}
{%- endfor -%}
{{- "Assistant:" if add_generation_prompt -}}
"""


def template_text(setting: str | None) -> str | None:
    """`data.template` is a file, or the template itself, which is how a run stores it."""
    if setting is None or "{%" in setting:
        return setting
    try:
        text = Path(setting).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise SpecError(f"data.template: cannot read {setting}: {getattr(error, 'strerror', error)}.") from None
    if "{%" not in text or re.match(r'\s*\{\s*"', text):  # a tokenizer's JSON holds one too
        raise SpecError(f"data.template: {setting} should hold a Jinja chat template and nothing else.")
    return text


def with_defaults(template: str, arguments: Mapping[str, Any]) -> str:
    """The arguments become the template's own defaults, so whatever serves it needs no flag to keep them."""
    try:
        names = {word for _, kind, word in jinja2.Environment().lex(template) if kind == "name"}
    except jinja2.TemplateSyntaxError as error:
        raise SpecError(f"The chat template is not valid Jinja: {error}.") from None
    for name, value in arguments.items():
        if name not in names:
            raise SpecError(f"data.template_args.{name} would do nothing: the chat template never reads it.")
        if not isinstance(value, str | int | float):
            raise SpecError(f"data.template_args.{name} must be text, a number, true or false.")
    lines = (f"{{%- set {name} = {name} | default({value!r}) %}}\n" for name, value in arguments.items())
    return "".join(lines) + template
