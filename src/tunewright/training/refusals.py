"""What `plan` and `train` both refuse, before they look at the model."""

from collections.abc import Callable

from tunewright.config.conditions import Facts
from tunewright.config.spec import Spec
from tunewright.data.corpus.locating import check_streaming, format_of, streams
from tunewright.errors import SpecError
from tunewright.plan import objectives
from tunewright.plan.settings import check_settings
from tunewright.runs.folder import Run


def checked(
    spec: Spec, note: Callable[[str], object] = str, run: Run | None = None, processes: int | None = None
) -> Spec:
    """With the objective's own defaults. Refuses what no model, rows or machine could put right.

    If the `run` exists, it keeps whatever settings it began with. `processes` is their number, once that is settled.
    """
    if is_streamed := streams(spec):
        check_streaming(spec.data)
        if spec.objective == "dpo":
            raise SpecError("objective=dpo takes a file of pairs, not a corpus, a blend or data.fill, which stream.")
    facts = Facts(processes, format_of(spec.data.path, spec.data.format), is_streamed)
    check_settings(spec, note, facts, run.spec if run and run.exists() else None)
    return objectives.checked(spec)
