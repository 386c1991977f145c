"""Looking up other tools' keys in `other_tools.yaml`, and suggesting a setting for a key that we do not know."""

import difflib
from collections.abc import Collection
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Any, Literal

import yaml

_CLOSE = 0.85  # below this, max_tokens would suggest data.image_tokens


@cache
def tables() -> dict[str, dict[str, Any]]:
    return yaml.safe_load(Path(__file__).with_name("other_tools.yaml").read_bytes())


def look_up(table: Literal["renamed", "converted", "not_needed", "unsupported"], key: str) -> str | None:
    """Return the setting or the reason under which a table lists the key."""
    entries = tables()[table].items()
    return next((found for found, keys in entries if any(fnmatchcase(key, one) for one in keys.split())), None)


def suggest(key: str, known: Collection[str]) -> str:
    """Return a sentence on what to write in place of an unknown key, or nothing if no setting is like it."""
    section, _, name = key[:200].lower().replace("-", "_").lstrip("_").rpartition(".")
    known = [one for one in known if section == "recipe" or not one.startswith("recipe.")]  # which are only records
    alike = [one for one in known if one.rpartition(".")[2] == name or one.startswith(f"{key}.")]
    if not alike:
        if setting := look_up("renamed", name) or look_up("converted", name):
            return f"Use {setting}." if setting.startswith(tuple(known)) else ""
        if reason := look_up("not_needed", name):
            return f"It is not needed. {reason}"
        if reason := look_up("unsupported", name):
            return reason
        spellings = [(text, one) for one in known for text in (one.rpartition(".")[2], one.replace(".", "_"))]
        close = difflib.get_close_matches(name, [text for text, _ in spellings], 1, _CLOSE)
        alike = [one for text, one in spellings if text in close or sorted(text) == sorted(name)]
        if not alike and (meant := difflib.get_close_matches(name, _foreign_keys(), 1, _CLOSE)):
            return suggest(meant[0], known)
    alike.sort(key=lambda one: not one.startswith(f"{section}."))
    return f"Did you mean {alike[0]}?" if alike else ""


def _foreign_keys() -> list[str]:
    return [key for table in ("renamed", "converted") for keys in tables()[table].values() for key in keys.split()]
