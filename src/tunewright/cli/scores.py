"""An evaluation's result, on the terminal."""

from typing import Any

from rich.table import Column, Table

from tunewright.cli.output import plain, results, say
from tunewright.data.report import SkipReason


def without_rows(result: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in result.items() if key != "rows"}


def say_skipped(result: dict[str, Any]) -> None:
    for reason in result["skipped_reasons"]:
        say(f"Not scored: {result['data']}, {SkipReason(**reason)}", "yellow", aside=True)


def say_scores(result: dict[str, Any]) -> None:
    for sentence in filter(None, (result["verdict"] and result["verdict"]["text"], result["conclusion"])):
        say(sentence)
    unseen = [("not in training", result["unseen"])] if result["unseen"] else []
    scores = (Column(name, no_wrap=True) for name in ("rows", "", "exact match, %", "F1, %", "cut off"))
    table = Table(Column("task (metric)", overflow="fold"), *scores, box=None, padding=(0, 1, 0, 0))
    for task, summary in [*result["tasks"].items(), ("all", result["all"]), *unseen]:
        heading = [plain(f"{task} ({', '.join(summary['metrics'])})"), plain(str(summary["rows"]))]
        for side in (side for side in ("base", "model", "gain") if side in summary):
            cut_off = f"{summary[side]['cut_off']:.0%}" if side != "gain" else ""
            table.add_row(*heading, side, _interval(summary[side]["em"]), _interval(summary[side]["f1"]), cut_off)
            heading = [plain(""), plain("")]
    results.print(table)
    if result["overlap"]:
        say(f"Rows that overlap with training: {result['overlap']:,} of {result['all']['rows']:,}.", "yellow")
    if cut_off_share := max(result["all"][side]["cut_off"] for side in ("base", "model") if side in result["all"]):
        limit = f"{'up to ' if result['longer_rows'] else ''}{result['max_new_tokens']} new tokens"
        say(f"Up to {cut_off_share:.0%} of the answers reached the limit of {limit}, and count as wrong.", "yellow")
    say(f"In brackets are 95% intervals. The report is {result['report']}.")


def _interval(score: dict[str, Any]) -> str:
    return "{:.1f} ({:.1f} to {:.1f})".format(*(100 * score[key] for key in ("mean", "low", "high")))
