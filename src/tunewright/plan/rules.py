"""Which layouts a model allows, whatever the memory."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import product

from tunewright.config import recipes
from tunewright.config.architecture import Architecture, Language
from tunewright.config.spec import UNSET_LAYOUT, ParallelSpec, Spec
from tunewright.errors import SpecError
from tunewright.plan.layout import Layout

_DEGREES = ("tp", "pp", "cp", "ep")
_SUGGESTIONS = 3


def given(spec: Spec, architecture: Architecture | None, note: Callable[[str], object] = str) -> Layout | None:
    """The layout that the spec asks for, or None if it leaves all of it to the planner. Refuses what cannot run."""
    parallel = spec.parallel
    if spec.updated(UNSET_LAYOUT) == spec:
        return None
    layout, language = Layout.given(parallel), architecture.language if architecture else None
    if language is None:
        lacking = [f"parallel.{key}={getattr(layout, key)}" for key in _DEGREES if getattr(layout, key) > 1]
        layout = Layout.given(ParallelSpec(processes=parallel.processes, shard=parallel.shard))
        if lacking:
            note(f"Only Nemotron-H has {' and '.join(lacking)}, so this model uses FSDP2 over the same processes.")
    if _count_obstacle(layout) and _is_rescaled(spec):
        note(f"The recipe's layout does not divide {parallel.processes} processes, so the planner's is used.")
        return None
    if cause := obstacle(layout, language):
        options = "\n".join(f"  {option}" for option in _nearest(layout, language))
        raise SpecError(f"{cause} {_remedy(layout, language)}\n{options}")
    return layout if layout.pp > 1 else replace(layout, stages=None)


def obstacle(layout: Layout, language: Language | None) -> str | None:
    """Why the layout cannot run, if it cannot."""
    return (language and _model_obstacle(layout, language)) or _count_obstacle(layout)


def possible(processes: int, language: Language | None) -> Iterator[Layout]:
    """Every choice of tp, pp, cp and ep that can run, with weights sharded over a whole stage."""
    if language is None:
        yield Layout(processes, shard=processes)
        return
    for pp in divisors(processes):
        for tp, ep in product(divisors(size := processes // pp), repeat=2):
            if not _model_obstacle(layout := Layout(processes, tp, pp, 1, ep, size), language):
                yield from (replace(layout, cp=cp) for cp in divisors(size // tp))


def divisors(number: int) -> list[int]:
    small = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)})


def _is_rescaled(spec: Spec) -> bool:
    """Whether its layout is still a recipe's, which was for another number of processes."""
    if not spec.recipe.name or spec.recipe.name not in recipes.recipes():
        return False
    usual = recipes.find(spec.recipe.name).spec.parallel
    return Layout.given(usual) == Layout.given(spec.parallel.model_copy(update={"processes": usual.processes}))


def _model_obstacle(layout: Layout, language: Language) -> str | None:
    kinds, layers = {*language.layers, *language.mtp_layers}, len(language.layers)
    if layout.ep > 1 and "moe" not in kinds:
        return f"parallel.ep={layout.ep} spreads routed experts, and this model has none."
    for kind, key, count, what in (
        ("mamba", "tp", language.n_groups, "Mamba groups (n_groups)"),
        ("attention", "tp", language.num_attention_heads, "query heads (num_attention_heads)"),
        ("mlp", "tp", language.intermediate_size, "MLP columns (intermediate_size)"),
        ("moe", "ep", language.n_routed_experts, "routed experts (n_routed_experts)"),
    ):
        if kind in kinds and count % getattr(layout, key):
            return f"parallel.{key}={getattr(layout, key)} does not divide the model's {count} {what}."
    if layout.pp > layers:
        return f"parallel.pp={layout.pp} is more than the model's {layers} layers."
    if layout.stages and len(layout.stages) != layout.pp:
        return f"parallel.pp={layout.pp} needs as many entries in parallel.stages, which has {len(layout.stages)}."
    if layout.stages and sum(layout.stages) != layers:
        return f"parallel.stages adds up to {sum(layout.stages)} layers, but the model has {layers}."
    return None


def _count_obstacle(layout: Layout) -> str | None:
    if layout.processes % (group := layout.tp * layout.pp * layout.cp):
        degrees = " x ".join(f"parallel.{key}={n}" for key in ("tp", "pp", "cp") if (n := getattr(layout, key)) > 1)
        return f"{degrees} needs a multiple of {group} processes, and there {_are(layout.processes)}."
    for key in ("ep", "shard"):
        if layout.stage_size % getattr(layout, key):
            among = "each stage's processes" if layout.pp > 1 else "the processes"
            return f"parallel.{key}={getattr(layout, key)} must divide {among}, and there {_are(layout.stage_size)}."
    return None


def _remedy(layout: Layout, language: Language | None) -> str:
    """Where only the count is at fault, more processes would do."""
    needed = layout.pp * math.lcm(layout.tp * layout.cp, layout.ep)
    if needed > layout.processes and not (language and _model_obstacle(layout, language)):
        return f"It could run with parallel.processes={needed}. In its place, these work on {layout.processes}:"
    return "In its place, these work:"


def _nearest(layout: Layout, language: Language | None) -> list[Layout]:
    """Those that change the fewest degrees, and by the least."""

    def distance(other: Layout) -> tuple[int, float]:
        ratios = [getattr(other, key) / getattr(layout, key) for key in _DEGREES]
        return sum(ratio != 1 for ratio in ratios), sum(abs(math.log(ratio)) for ratio in ratios)

    if language is None:
        return [Layout(layout.processes, shard=shard) for shard in divisors(layout.processes)[::-1][:_SUGGESTIONS]]
    return sorted(possible(layout.processes, language), key=distance)[:_SUGGESTIONS]


def _are(count: int) -> str:
    return "is 1" if count == 1 else f"are {count}"
