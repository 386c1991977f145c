"""NVIDIA's recipes, as YAML over shared bases. A base's name begins with an underscore."""

import difflib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Literal

from tunewright.config.conditions import Facts, unmet
from tunewright.config.spec import Spec, keys_in, read_settings, settings
from tunewright.errors import SpecError

_FOLDER = Path(__file__).parent
NO_DATA = {"data.format": "auto", "data.path": "", "data.columns": {}}
_DEPENDENT: dict[str, Mapping[str, Any]] = {
    **dict.fromkeys(("data.path", "data.blend", "data.format"), NO_DATA | {"data.validation": 0}),
    "model.path": {"model.revision": None},
    "parallel.pp": {"parallel.stages": None},
    "train.matmul": {"train.matmul_exceptions": {}},
}
_ABOUT = ("alias", "short_alias", "gpu", "family", "published")  # keys of a file that are not settings


@dataclass(frozen=True)
class Recipe:
    spec: Spec
    alias: str  # NVIDIA's name
    gpu: str  # that it was made for
    family: Literal["dense", "moe", "latent", "vision"]
    published: Mapping[str, float] | None = None  # NVIDIA's figures for each GPU
    short_alias: str | None = None  # NVIDIA's name without the hardware, if that means this recipe


def recipes() -> dict[str, list[str]]:
    """Return each recipe's name, with its aliases."""
    return {name: [one.alias, *filter(None, [one.short_alias])] for name, one in _all().items()}


def recipe(name: str, *changes: str | Mapping[str, Any]) -> Spec:
    """Return a recipe's settings by its name or alias, changed as by `Spec.updated`.

    The recipe's settings that depended on a changed one return to their defaults.
    """
    dropped = [unset for key, unset in _DEPENDENT.items() if key in keys_in(*changes)]
    spec, asked, defaults = find(name).spec.updated(*dropped, *changes), keys_in(*changes), settings(Spec())
    for key, condition in list(unmet(spec, Facts())):
        if condition.harmful and not any(f"{one}.".startswith(f"{key}.") for one in asked):
            told = (*spec.recipe.differences, f"{key} is left out: it is for {condition.purpose}.")
            spec = spec.updated({key: defaults[key], "recipe.differences": told})
    return spec if any(key.startswith("train.matmul_exceptions") for key in asked) else _without_idle_exception(spec)


def find(name: str) -> Recipe:
    known = _all() | {alias: _all()[own] for own, aliases in recipes().items() for alias in aliases}
    if found := known.get(name) or known.get(f"{name}_config"):
        return found
    hint = "".join(f" Did you mean {close}?" for close in difflib.get_close_matches(name[:200], known, n=1))
    raise SpecError(f"There is no recipe {name[:200]!r}.{hint} `tunewright recipes` lists them.")


@cache
def _all() -> dict[str, Recipe]:
    return {file.stem: _resolve(file.stem) for file in sorted(_FOLDER.glob("[a-z]*.yaml"))}


def _resolve(name: str) -> Recipe:
    layers = list(_layers(name))
    about = {key: layer.pop(key) for layer in layers for key in _ABOUT if key in layer}
    differences = [text for layer in layers for text in layer.pop("differences", [])]
    spec = Spec().updated(*layers, {"recipe": {"name": name, "differences": differences}})
    return Recipe(_without_idle_exception(spec), **about)


def _without_idle_exception(spec: Spec) -> Spec:
    """Drop the MTP block's matmul format if that block is not trained, since it would match nothing."""
    given = spec.train.matmul_exceptions
    kept = {key: matmul for key, matmul in given.items() if key != "mtp" or spec.train.mtp_weight != 0}
    return spec.updated({"train.matmul_exceptions": kept})


def _layers(name: str) -> Iterator[dict[str, Any]]:
    """Yield a file's bases in order, then the file itself."""
    tree = read_settings(_FOLDER / f"{name}.yaml")
    for base in tree.pop("base", []):
        yield from _layers(base)
    yield tree
