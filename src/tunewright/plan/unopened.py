"""Planning a job from its model's config."""

from collections.abc import Callable
from pathlib import Path

from tunewright.config import hub
from tunewright.config.conditions import Facts
from tunewright.config.spec import Spec
from tunewright.plan import objectives, precision, rules, suitability
from tunewright.plan.cards import Card
from tunewright.plan.families import read_shape
from tunewright.plan.forecast import Forecast, forecast
from tunewright.plan.job import Job
from tunewright.plan.memory import GIB
from tunewright.plan.rows import Rows
from tunewright.plan.settings import check_acting
from tunewright.plan.shapes import Shape

# From the spec, the model's config and the notes so far: the spec as the rows allow it, and the rows.
CountRows = Callable[[Spec, Path, list[str]], tuple[Spec, Rows]]


def plan_unopened(spec: Spec, card: Card, host_bytes: int, count_rows: CountRows) -> Forecast:
    """The rows are counted last, since that can take minutes."""
    asked, spec = spec, spec.updated({"train.device": "cuda"})
    file, notes = _config_file(spec), list[str]()
    shape = read_shape(file, spec, notes.append)
    check_acting(asked, Facts(has_mtp=shape.has_mtp))
    suitability.check_shape(spec, shape, card)
    given = rules.given(spec, shape.architecture, notes.append)
    spec, rows = count_rows(spec, file, notes)
    shape = precision.with_formats(read_shape(file, spec, lambda _: None), spec)  # a projector may now be frozen
    if any(precision.is_emulated(matrix.matmul, card) for block in shape.blocks for matrix in block.matrices):
        notes.append(f"Low-precision products are emulated on the {card.name}, which is slower than these times allow.")
    free = min(card.gib, spec.train.memory_gib or card.gib)
    host_bytes = 0 if card.shares_memory else host_bytes
    teacher = _teacher(spec, shape, notes) if spec.objective == "distill" else None
    return forecast(Job(spec, shape, rows, card, int(free * GIB), host_bytes, teacher), given, notes)


def _teacher(spec: Spec, student: Shape, notes: list[str]) -> Shape:
    own = objectives.teacher_spec(spec)
    teacher = objectives.frozen(read_shape(_config_file(own), own, notes.append))
    objectives.check_vocabulary(spec, student.vocabulary, teacher.vocabulary)
    return teacher


def _config_file(spec: Spec) -> Path:
    path = Path(spec.model.path).expanduser()
    return path if path.is_file() else hub.locate(spec.model, weights=False) / "config.json"
