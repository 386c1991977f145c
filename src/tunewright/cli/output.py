"""Terminal output: text, JSON, progress bars and tables of scores.

Results go to standard output. Notes, progress and errors go to standard error.
"""

import json
import logging
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from statistics import median
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Column, Table
from rich.text import Text

from tunewright.data.report import SkipReason
from tunewright.runs.folder import Event, describe_figures, describe_speed, figures_of, has_rewards, label_of_answer

stdout = Console(soft_wrap=True, highlight=False)
stderr = Console(soft_wrap=True, highlight=False, stderr=True)

_MOST_DETAILS = 30  # fields or classes
_SHOWN_CHARACTERS = 200  # of a sampled answer or its prompt
_BOX_MEASURES = {"has_box": "has a box, %", "em_any_form": "right, boxed or not, %"}
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def plain(text: str, style: str = "") -> Text:
    """Escape control characters, so that neither rich nor the terminal reads the text as markup."""
    return Text(_CONTROLS.sub(lambda found: ascii(found.group())[1:-1], text), style)


def say(text: str, style: str = "", aside: bool = False) -> None:
    """Print plain text on standard output or, if it is an `aside`, on standard error."""
    (stderr if aside else stdout).print(plain(text, style))


def print_json(value: Any) -> None:
    print(json.dumps(value), flush=True)


def print_result(value: Any, as_json: bool, *lines: str) -> None:
    """Print the value as JSON, or else the lines that describe it."""
    if as_json:
        print_json(value)
    elif lines:
        say("\n".join(lines))


class NoteHandler(logging.Handler):
    """Prints log records on standard error, with warnings in yellow."""

    def emit(self, record: logging.LogRecord) -> None:
        say(self.format(record), "yellow" if record.levelno >= logging.WARNING else "", aside=True)


@contextmanager
def training_progress() -> Iterator[Callable[[Event], None]]:
    """Yield an event listener that shows a progress bar on a terminal, and otherwise prints a line for each step."""
    status_column = TextColumn("{task.description}", table_column=Column())  # which wraps, unlike the default
    bar = Progress(BarColumn(), MofNCompleteColumn(), status_column, console=stderr)
    task, seconds = bar.add_task(""), list[float]()

    def show(event: Event) -> None:
        logging.getLogger("tunewright").debug(json.dumps(event))
        if event["event"] in ("start", "resume"):
            layers = ", ".join(f"{count} {kind}" for kind, count in event["adapted_layers"].items())
            adapted = f" Layers adapted: {layers}." if layers else ""
            say(f"Training {event['parameters_trained']:,} parameters.{adapted}", aside=True)
            bar.update(task, total=event["steps"], completed=event.get("step", 0))
            if stderr.is_terminal:
                bar.start()
        elif event["event"] == "step":
            seconds.append(event["seconds"])
            steps = int(bar.tasks[0].total or 0)
            left = timedelta(seconds=round(median(seconds[-50:]) * (steps - event["step"])))
            status = f"{describe_figures(event, '  ')}  {describe_speed(event)}  {left} left"
            bar.update(task, completed=event["step"], description=status)
            if not stderr.is_terminal:
                say(f"step {event['step']}/{steps}  {status}", aside=True)
            _print_answers(event.get("answers", []))
        elif event["event"] == "validation" and has_rewards(event):
            say(f"Validation at step {event['step']}: {describe_figures(event)}", aside=True)
        elif event["event"] == "validation":
            say(f"Validation loss at step {event['step']}: {event['loss']:.4f}", aside=True)
        elif event["event"] == "end":
            bar.live.stop()

    try:
        yield show
    finally:
        bar.live.stop()


def _print_answers(answers: list[Event]) -> None:
    """Print the ends of a prompt and of its sampled answers. Each keeps to one line, so none can pass for ours."""
    texts = [(f"Prompt, {one['row']}", one["prompt"]) for one in answers[:1]]
    for label, text in (*texts, *((label_of_answer(one), one["answer"]) for one in answers)):
        line = " ".join(text.split())
        say(f"  {label}: {'…' * (len(line) > _SHOWN_CHARACTERS)}{line[-_SHOWN_CHARACTERS:]}", "dim", aside=True)


@contextmanager
def counting_progress() -> Iterator[Callable[[str, int, int], None]]:
    """Yield a callback that shows a progress bar on a terminal, and otherwise prints a line every 5%."""
    columns = TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    bar = Progress(*columns, console=stderr, transient=True)

    def show(what: str, done: int, total: int) -> None:
        if stderr.is_terminal:
            bar.update(bar.task_ids[0] if bar.tasks else bar.add_task(what, total=total), completed=done)
            bar.start()
            if done == total:
                bar.stop()
                bar.remove_task(bar.task_ids[0])
        elif 20 * done // total > 20 * (done - 1) // total:
            say(f"{what} {done}/{total}", aside=True)

    try:
        yield show
    finally:
        bar.live.stop()


def without_rows(result: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in result.items() if key != "rows"}


def print_skipped(result: dict[str, Any]) -> None:
    for reason in result["skipped_reasons"]:
        say(f"Not scored: {result['data']}, {SkipReason(**reason)}", "yellow", aside=True)


def print_scores(result: dict[str, Any]) -> None:
    """Print an evaluation's verdicts, its table of scores, and any warnings."""
    for sentence in filter(None, (result["verdict"] and result["verdict"]["text"], result["conclusion"])):
        say(sentence)
    unseen = [("not in training", result["unseen"])] if result["unseen"] else []
    measures, rows = _measures(result["all"]), []
    for task, summary in [*result["tasks"].items(), ("all", result["all"]), *unseen]:
        heading = [f"{task} ({', '.join(summary['metrics'])})", str(summary["rows"])]
        for role in (role for role in ("base", "model", "gain") if role in summary):
            cut_off = f"{summary[role]['cut_off']:.0%}" if role != "gain" else ""
            rows.append([*heading, role, *(_interval(summary[role], key) for key in measures), cut_off])
            heading = ["", ""]
    print_table(["task (metric)", "rows", "", *measures.values(), "cut off"], rows)
    print_details({role: result["all"][role] for role in ("base", "model") if role in result["all"]})
    if "has_box" in result["all"]["model"]:
        roles = [role for role in ("base", "model", "gain") if role in result["all"]]
        rows = [[role, *(_interval(result["all"][role], key) for key in _BOX_MEASURES)] for role in roles]
        _print_first(["", *_BOX_MEASURES.values()], rows)
    if result["overlap"]:
        say(f"Rows that overlap with training: {result['overlap']:,} of {result['all']['rows']:,}.", "yellow")
    if cut_off_share := max(result["all"][role]["cut_off"] for role in ("base", "model") if role in result["all"]):
        limit = f"{'up to ' if result['longer_rows'] else ''}{result['max_new_tokens']} new tokens"
        cost = "" if "reward" in measures else ", and count as wrong"
        say(f"Up to {cut_off_share:.0%} of the answers reached the limit of {limit}{cost}.", "yellow")
    for note in result["notes"]:
        say(note)
    say(f"The brackets show 95% confidence intervals. The report is {result['report']}.")


def print_stages(comparison: dict[str, Any], grpo: dict[str, Any]) -> None:
    """Print the cookbook's three models side by side. `grpo` is the evaluation of the last."""
    rows = []
    for task, summary in [*comparison["tasks"].items(), ("all", comparison["all"])]:
        heading = [task, str(summary["rows"])]
        for role in ("base", "supervised", "grpo", "gain"):
            rows.append([*heading, role, _interval(summary[role], "em")])
            heading = ["", ""]
    say("")
    print_table(["task", "rows", "", "exact match, %"], rows)
    for note in grpo["notes"]:
        say(note)
    say(f"The gain is GRPO's over the supervised model. GRPO's report is {grpo['report']}.")


def print_details(roles: dict[str, dict[str, Any]]) -> None:
    """Print the scores of each JSON field and each class, with a column for each role."""
    if details := [own["json"] for own in roles.values() if "json" in own]:
        rows = [["(valid JSON)", "", *(f"{100 * own['valid']:.1f}" for own in details)]]
        for name, field in details[0]["fields"].items():
            rows.append(
                [name, str(field["rows"]), *(f"{100 * own['fields'][name]['accuracy']:.1f}" for own in details)]
            )
        _print_first(["field", "rows", *(f"{role} accuracy, %".strip() for role in roles)], rows)
    if details := [own["label"] for own in roles.values() if "label" in own]:
        keys = ("precision", "recall")
        rows = [
            [name, str(one["rows"]), *(f"{100 * own['classes'][name][key]:.1f}" for key in keys for own in details)]
            for name, one in details[0]["classes"].items()
        ]
        _print_first(["class", "rows", *(f"{role}\n{key}, %".strip() for key in keys for role in roles)], rows)
        say("Macro F1: " + ", ".join(f"{role} {own['label']['macro_f1']:.1%}".strip() for role, own in roles.items()))


def print_comparison(result: dict[str, Any]) -> None:
    """Print a column for each run, with its results and then the settings that differ."""
    columns = list(map(_results_of, result["runs"]))
    names = dict.fromkeys(name for column in sorted(columns, key=len, reverse=True) for name in column)
    rows = [[name, *(column.get(name, "-") for column in columns)] for name in names]
    settings = [[key, *map(_setting, values)] for key, values in result["settings"].items()]
    print_table(["", *(run["run"] for run in result["runs"])], [*rows, [""], *settings], wrap=True)
    if not settings and len(columns) > 1:
        say("The settings are the same.")
    for note in result["notes"]:
        say(note, "yellow")


def _results_of(run: dict[str, Any]) -> dict[str, str]:
    shown = {
        "status": run["status"],
        "steps": f"{run['step']:,} of {run['steps'] or 0:,}",
        "tokens": f"{run['tokens']:,}",
        "time in steps": str(timedelta(seconds=round(run["seconds"]))),
    }
    if run["loss"] is not None:
        shown |= {f"last {label}": value for label, value in figures_of(run | run["sampling"]).items()}
    for measure in ("loss", "reward"):
        if (best := run[f"validation_{measure}"]) is not None:
            shown[f"best validation {measure}"] = f"{best:.4f} at step {run['best_step']:,}"
    if scores := run["evaluation"]:
        overlap = f", {scores['overlap']:,} trained on" if scores["overlap"] else ""
        shown["test rows"] = f"{scores['rows']:,} ({', '.join(scores['metrics'])}){overlap}"
        for key, title in (_measures(scores) | (_BOX_MEASURES if "has_box" in scores["model"] else {})).items():
            shown[title] = _interval(scores["model"], key)
            shown |= {f"base's {title}": _interval(scores["base"], key)} if "base" in scores else {}
        for metric, key, title in (("label", "macro_f1", "macro F1, %"), ("json", "valid", "valid JSON, %")):
            shown |= {title: f"{100 * scores['model'][metric][key]:.1f}"} if metric in scores["model"] else {}
    return shown


def _setting(value: Any) -> str:
    """Show a value as it would be typed. A long one, such as a chat template, keeps its two ends."""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 200 else f"{text[:100]}…{text[-100:]}"


def _measures(summary: dict[str, Any]) -> dict[str, str]:
    return {"reward": "reward"} if "reward" in summary["model"] else {"em": "exact match, %", "f1": "F1, %"}


def print_table(headings: list[str], rows: Iterable[list[str]], wrap: bool = False) -> None:
    """Print a table of plain text. Only its first column is folded to fit, unless all may `wrap`."""
    columns = (Column(plain(name), overflow="fold", no_wrap=at > 0 and not wrap) for at, name in enumerate(headings))
    table = Table(*columns, box=None, padding=(0, 1, 0, 0))
    for row in rows:
        table.add_row(*map(plain, row))
    stdout.print(table, soft_wrap=False)


def _print_first(headings: list[str], rows: list[list[str]]) -> None:
    say("")
    print_table(headings, rows[:_MOST_DETAILS])
    if len(rows) > _MOST_DETAILS:
        say(f"--json gives the other {len(rows) - _MOST_DETAILS:,}.")


def _interval(scores: dict[str, Any], key: str) -> str:
    if key not in scores:
        return ""
    values = (scores[key][end] for end in ("mean", "low", "high"))
    return "{} ({} to {})".format(*(f"{value:.4g}" if key == "reward" else f"{100 * value:.1f}" for value in values))
