"""The record of an import: each key of the other tool's config, and what became of it.

The report is made from the keys that were read, and not from those that were converted, so none can be dropped.
"""

import re
import shlex
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

import yaml
from pydantic_core import to_jsonable_python

from tunewright.config.conditions import Facts, unmet
from tunewright.config.other_tools import look_up, tables
from tunewright.config.spec import Spec, settings
from tunewright.errors import SpecError

Status = Literal["carried over", "not needed", "unsupported"]
_DATASET = re.compile(r"^\w+\[[^\]]*\]\.")  # as in datasets[0].path


@dataclass(frozen=True)
class ImportedKey:
    """What became of one key. Its value is left out, since it may be a secret."""

    key: str
    status: Status
    settings: dict[str, Any] = field(default_factory=dict)  # ours, if it was carried over
    note: str = ""

    @property
    def explanation(self) -> str:
        ours = " ".join(f"{key}={_as_typed(value)}" for key, value in self.settings.items())
        return ". ".join(filter(None, (ours, self.note)))


@dataclass(frozen=True)
class ImportedConfig:
    tool: str
    settings: dict[str, Any]  # by dotted key
    keys: list[ImportedKey]  # all that the file has, in its order
    defaults: list[ImportedKey]  # the tool's defaults that the file relies on, where they differ from ours

    @property
    def spec(self) -> Spec:
        return Spec().updated(self.settings)

    def to_yaml(self) -> str:
        """Return the settings as a file for `--config`, with a comment for each key that is unsupported."""
        tree: dict[str, Any] = {}
        for key, value in self.settings.items():
            *sections, name = key.split(".")
            branch = tree
            for section in sections:
                branch = branch.setdefault(section, {})
            branch[name] = value
        lacking = [f"Unsupported: {ascii(key.key)[1:-1]}" for key in self.keys if key.status == "unsupported"]
        comments = "".join(f"# {line}\n" for line in (f"Imported from {self.tool}.", *lacking))
        return comments + yaml.safe_dump(tree, sort_keys=False, allow_unicode=True)

    def report(self) -> str:
        """List every key under what became of it. What needs attention comes last."""
        groups = {f"Defaults of {self.tool} that the file relies on": self.defaults}
        groups |= {kind.capitalize(): [key for key in self.keys if key.status == kind] for kind in get_args(Status)}
        lines = []
        for title, keys in groups.items():
            lines += [f"{title} ({len(keys)}):"] if keys else []
            for text in dict.fromkeys(key.explanation for key in keys):
                lines.append(f"  {', '.join(key.key for key in keys if key.explanation == text)}: {text}")
        return "\n".join(lines)


class Conversion:
    """A config's values over its tool's defaults, and the settings that they have become so far."""

    def __init__(self, tool: str, given: Mapping[Any, Any], defaults: Mapping[str, Any]) -> None:
        self.tool, self._defaults = tool, dict(defaults)
        self.given = {str(key): _as_meant(value) for key, value in given.items()}
        self.settings: dict[str, Any] = {}
        self._outcomes: dict[str, ImportedKey] = {}

    def __getitem__(self, key: str) -> Any:
        return self._defaults.get(key) if self.given.get(key) is None else self.given[key]

    def number(self, key: str) -> float:
        """Return a value to compute with, or 0 if the key has none."""
        with suppress(TypeError, ValueError, OverflowError):
            if abs(value := float(self[key] or 0)) < 2**53:
                return int(value) if value.is_integer() else value
        raise SpecError(f"{key} should be a number. Correct it, and import the file again.")

    def expand(self, key: str) -> list[str]:
        """Replace a mapping by its entries, as KEY.NAME, or a list by its items, as KEY[0]. Return their keys."""
        if isinstance(value := self.given.get(key), dict):
            inner = {f"{key}.{name}": item for name, item in value.items()}
        else:
            inner = {f"{key}[{index}]": item for index, item in enumerate(value)} if isinstance(value, list) else {}
        if inner:
            pieces = (inner if name == key else {name: item} for name, item in self.given.items())
            self.given = {name: _as_meant(item) for piece in pieces for name, item in piece.items()}
        return list(inner)

    # Each of these takes keys with spaces between them, and passes over any that have no value or are settled.

    def carry(self, keys: str, ours: Mapping[str, Any], note: str = "") -> None:
        """Give the keys these settings, or call them unsupported if `Spec` refuses those."""
        if not (unsettled := self._unsettled(keys)):
            return
        try:
            Spec().updated(ours)
        except SpecError as error:
            self.refuse(keys, "Tunewright has no equivalent." if "Unknown setting" in str(error) else str(error))
            return
        self.settings |= (ours := to_jsonable_python(ours))
        self._outcomes |= {key: ImportedKey(key, "carried over", ours, note) for key in unsettled}

    def skip(self, keys: str, reason: str) -> None:
        self._outcomes |= {key: ImportedKey(key, "not needed", note=reason) for key in self._unsettled(keys)}

    def refuse(self, keys: str, reason: str) -> None:
        self._outcomes |= {key: ImportedKey(key, "unsupported", note=reason) for key in self._unsettled(keys)}

    def _unsettled(self, keys: str) -> list[str]:
        names = [keys] if keys in self.given else keys.split()
        return [key for key in names if self[key] is not None and key not in self._outcomes]

    def finish(self) -> ImportedConfig:
        """Settle the remaining keys by the tables, and take out the settings that this job would not use."""
        for key in self._defaults | self.given:
            self._settle(key)
        idle = self._idle_settings()
        for key, outcome in self._outcomes.items():
            used = {name: value for name, value in outcome.settings.items() if name not in idle}
            if outcome.settings and not used:
                reason = f"It is only for {idle[next(iter(outcome.settings))]}."
                self._outcomes[key] = ImportedKey(key, "not needed", note=reason)
            else:
                self._outcomes[key] = ImportedKey(key, outcome.status, used, outcome.note)
        keys = [self._outcomes.get(key, ImportedKey(key, "not needed", note="It has no value.")) for key in self.given]
        relied_on = [self._outcomes[key] for key in self._defaults if self.given.get(key) is None]
        ours, shown = settings(Spec()), [key.settings for key in keys]
        defaults = [one for one in relied_on if one.settings not in shown and not one.settings.items() <= ours.items()]
        names = [name for key in ours for name in self.settings if f"{name}.".startswith(f"{key}.")]  # in our order
        used = {name: self.settings[name] for name in names if name not in idle}
        return ImportedConfig(self.tool, used, keys, defaults)

    def _settle(self, key: str) -> None:
        name, value = _DATASET.sub("dataset.", key), self[key]
        usual, setting = tables()["only"].get(name, ()), look_up("renamed", name) or ""
        if value in usual or (isinstance(value, list) and usual and all(item in usual for item in value)):
            self.skip(key, "Tunewright does the same without it.")
        elif reason := look_up("not_needed", name):
            self.skip(key, reason)
        elif setting in self.settings and self.settings[setting] != value:
            self.skip(key, f"Another key overrides it as {setting}.")
        elif setting and (value is not False or setting.startswith("data.template_args")):
            self.carry(key, {setting: value})
        elif not value and not usual and (setting or look_up("unsupported", name)):
            self.skip(key, "It is turned off.")
        else:
            only = usual and f"Tunewright always works as with {' or '.join(map(_as_typed, usual))}."
            self.refuse(key, look_up("unsupported", name) or only or "Tunewright has no equivalent.")

    def _idle_settings(self) -> dict[str, str]:
        """Return the settings that training would refuse for having no effect, each with the jobs that it is for."""
        switches = {"lora": "method=lora", "full": "method=full", "dpo": "objective=dpo", "grpo": "objective=grpo"}
        chosen = {f"{key}={self.settings.get(key)}" for key in ("method", "objective")}
        sections = {name: switches.get(name.partition(".")[0]) for name in self.settings}
        idle = {name: switch for name, switch in sections.items() if switch and switch not in chosen}
        try:
            spec = Spec().updated({name: value for name, value in self.settings.items() if name not in idle})
        except SpecError:  # its method or objective is unsupported
            return idle
        return idle | {name: condition.purpose for name, condition in unmet(spec, Facts())}


def _as_meant(value: Any) -> Any:
    """Read a quoted true or false, and 2e-4, which PyYAML takes for text, as the other tools do."""
    if not isinstance(value, str):
        return value
    is_number = re.fullmatch(r"\d+\.?\d*[eE]-\d{1,2}", value)
    return float(value) if is_number else {"true": True, "false": False}.get(value.lower(), value)


def _as_typed(value: Any) -> str:
    if isinstance(value, list):
        return ",".join(map(str, value))
    text = str(value).lower() if isinstance(value, bool) else str(value)
    return shlex.quote(text) if text.isprintable() else f"{' '.join(text.split())[:40]}..."
