"""How a job is spread over its processes, and which layouts a model allows. `docs/scaling.md` explains each degree."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from tunewright.config import recipes
from tunewright.config.spec import UNSET_LAYOUT, ParallelSpec, Spec
from tunewright.errors import SpecError

_DEGREES = ("tp", "pp", "cp", "ep")
_SUGGESTIONS = 3


@dataclass(frozen=True)
class Layout:
    """The degree of each kind of parallelism.

    Ranks count through tp first, then cp, the data-parallel groups, and the stages. A group of `ep` or `shard` is a
    run of neighbouring ranks within a stage.
    """

    processes: int = 1
    tp: int = 1
    pp: int = 1
    cp: int = 1
    ep: int = 1
    shard: int = 1  # over how many processes a matrix is spread, unless tp or ep spreads it further
    stages: tuple[int, ...] | None = None  # each one's number of layers, when there are several

    @classmethod
    def given(cls, parallel: ParallelSpec) -> "Layout":
        """Read the settings without checking them. `auto` means 1, except that FSDP2 shards over a whole stage."""
        tp, pp, cp, ep = (1 if n == "auto" else n for n in (parallel.tp, parallel.pp, parallel.cp, parallel.ep))
        pp = len(parallel.stages) if parallel.stages and parallel.pp == "auto" else pp
        shard = parallel.processes // pp if parallel.shard == "auto" else parallel.shard
        return cls(parallel.processes, tp, pp, cp, ep, shard, parallel.stages)

    @property
    def stage_size(self) -> int:
        return self.processes // self.pp

    @property
    def dp(self) -> int:
        """The number of data-parallel groups."""
        return self.stage_size // (self.tp * self.cp)

    @property
    def degrees(self) -> dict[str, int]:
        """Those of tp, pp, cp and ep that are above 1."""
        return {key: degree for key in _DEGREES if (degree := getattr(self, key)) > 1}

    def shards(self, split: int = 1) -> int:
        """Return how many shards FSDP2 makes of a matrix that is already split so many ways."""
        return self.shard // math.gcd(self.shard, split)

    def settings(self) -> dict[str, Any]:
        return {f"parallel.{key}": value for key, value in asdict(self).items()}

    def __str__(self) -> str:
        """Return the shortest settings that give these processes this layout."""
        settings: dict[str, object] = {**self.degrees}
        if self.shard != self.stage_size or not settings:
            settings["shard"] = self.shard
        if self.stages:
            settings["stages"] = ",".join(map(str, self.stages))
        return " ".join(f"parallel.{key}={value}" for key, value in settings.items())


@dataclass(frozen=True)
class ShardingRules:
    """What a model requires of a layout, in a family that has more than FSDP2."""

    layers: int
    tp_divides: Mapping[str, int] = field(default_factory=dict)  # each size, by the words for it in a message
    experts: int = 0  # routed experts in a layer
    degrees: tuple[str, ...] = _DEGREES  # the kinds of parallelism that it has


def requested_layout(spec: Spec, rules: ShardingRules | None, note: Callable[[str], object] = str) -> Layout | None:
    """Return the layout that the spec asks for, or None if it is left to the planner. Refuse one that cannot run."""
    parallel = spec.parallel
    if spec.updated(UNSET_LAYOUT) == spec:
        return None
    layout = Layout.given(parallel)
    if rules is None or rules.degrees != _DEGREES:
        lacking, kept = _lacking(layout, rules), {key: getattr(layout, key) for key in (rules.degrees if rules else ())}
        layout = Layout.given(ParallelSpec(processes=parallel.processes, shard=parallel.shard, **kept))
        if lacking:
            uses = f"FSDP2 and {_named(layout.degrees)}" if layout.degrees else "FSDP2"
            note(f"This model cannot be split by {lacking}, so it uses {uses} over the same processes.")
    if _process_obstacle(layout) and _is_recipe_layout(spec):
        note(f"The recipe's layout does not fit parallel.processes={parallel.processes}, so the planner's is used.")
        return None
    if cause := obstacle(layout, rules):
        raise SpecError(f"{cause} {_remedy(layout, rules)}")
    return layout if layout.pp > 1 else replace(layout, stages=None)


def note_idle_sharding(parallel: ParallelSpec, layout: Layout, note: Callable[[str], object]) -> None:
    splits = {1, layout.tp, layout.ep} - {layout.stage_size}
    if parallel.shard_optimizer and layout.processes > 1 and all(layout.shards(ways) > 1 for ways in splits):
        note(f"parallel.shard_optimizer changes nothing here, since parallel.shard={layout.shard} shards every matrix.")


def obstacle(layout: Layout, rules: ShardingRules | None) -> str | None:
    """Return why the layout cannot run, whatever the memory, or None if it can."""
    return _model_obstacle(layout, rules) or _process_obstacle(layout)


def possible_layouts(processes: int, rules: ShardingRules | None) -> Iterator[Layout]:
    """Yield every choice of tp, pp, cp and ep that can run, with weights sharded over a whole stage."""
    if rules is None:
        yield Layout(processes, shard=processes)
        return
    for pp in divisors(processes):
        stage_size = processes // pp
        for tp, ep in itertools.product(divisors(stage_size), repeat=2):
            layout = Layout(processes, tp=tp, pp=pp, ep=ep, shard=stage_size)
            if not _model_obstacle(layout, rules):
                spans = divisors(stage_size // tp) if "cp" in rules.degrees else [1]
                yield from (replace(layout, cp=cp) for cp in spans)


def divisors(number: int) -> list[int]:
    small = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)})


def _is_recipe_layout(spec: Spec) -> bool:
    """Whether the layout is still a recipe's own, which may have been for another number of processes."""
    if not spec.recipe.name or spec.recipe.name not in recipes.recipes():
        return False
    usual = recipes.find(spec.recipe.name).spec.parallel
    return Layout.given(usual) == Layout.given(spec.parallel.model_copy(update={"processes": usual.processes}))


def _lacking(layout: Layout, rules: ShardingRules | None) -> str:
    """Name the layout's degrees that the family does not have."""
    return _named({key: degree for key, degree in layout.degrees.items() if not (rules and key in rules.degrees)})


def _named(degrees: Mapping[str, int]) -> str:
    return " and ".join(f"parallel.{key}={degree}" for key, degree in degrees.items())


def _model_obstacle(layout: Layout, rules: ShardingRules | None) -> str | None:
    if lacking := _lacking(layout, rules):
        return f"Its family cannot be split by {lacking}."
    if rules is None:
        return None
    if layout.ep > 1 and not rules.experts:
        return f"parallel.ep={layout.ep} spreads routed experts, and this model has none."
    for what, count in rules.tp_divides.items():
        if count % layout.tp:
            return f"parallel.tp={layout.tp} does not divide the model's {count} {what}."
    if rules.experts % layout.ep:
        return f"parallel.ep={layout.ep} does not divide the model's {rules.experts} routed experts."
    if layout.pp > rules.layers:
        return f"parallel.pp={layout.pp} is more than the model's {rules.layers} layers."
    if layout.stages and len(layout.stages) != layout.pp:
        return f"parallel.pp={layout.pp} needs as many entries in parallel.stages, which has {len(layout.stages)}."
    if layout.stages and sum(layout.stages) != rules.layers:
        return f"parallel.stages adds up to {sum(layout.stages)} layers, but the model has {rules.layers}."
    return None


def _process_obstacle(layout: Layout) -> str | None:
    if layout.processes % (group := layout.tp * layout.pp * layout.cp):
        degrees = " x ".join(f"parallel.{key}={degree}" for key, degree in layout.degrees.items() if key != "ep")
        return f"{degrees} needs a multiple of {group} processes, and there {_are(layout.processes)}."
    for key in ("ep", "shard"):
        if layout.stage_size % getattr(layout, key):
            among = "each stage's processes" if layout.pp > 1 else "the processes"
            return f"parallel.{key}={getattr(layout, key)} must divide {among}, and there {_are(layout.stage_size)}."
    return None


def _remedy(layout: Layout, rules: ShardingRules | None) -> str:
    """List the possible layouts that change the fewest degrees, and by the least."""

    def distance(other: Layout) -> tuple[int, float]:
        ratios = [getattr(other, key) / getattr(layout, key) for key in _DEGREES]
        return sum(ratio != 1 for ratio in ratios), sum(abs(math.log(ratio)) for ratio in ratios)

    if rules is None:
        nearest = [Layout(layout.processes, shard=shard) for shard in reversed(divisors(layout.processes))]
    else:
        nearest = sorted(possible_layouts(layout.processes, rules), key=distance)
    listed = "".join(f"\n  {option}" for option in nearest[:_SUGGESTIONS])
    needed = layout.pp * math.lcm(layout.tp * layout.cp, layout.ep)
    if needed > layout.processes and not _model_obstacle(layout, rules):
        return f"It could run with parallel.processes={needed}. In its place, these work on {layout.processes}:{listed}"
    return f"In its place, these work:{listed}"


def _are(count: int) -> str:
    return "is 1" if count == 1 else f"are {count}"
