"""Which finance questions are held out, and how much of them training has seen anyway."""

import hashlib
import random
import re
from collections import defaultdict
from collections.abc import Sequence

from tunewright.cookbook.dataprep.items import Dropped, Item

Sides = tuple[list[Item], list[Item], list[Dropped]]  # training, test, and neither


def is_held_out(key: str) -> bool:
    """The cookbook's rule, which takes about a tenth."""
    return int.from_bytes(hashlib.sha256(key.encode(errors="replace")).digest()) % 10 == 0


def by_cookbook(items: Sequence[Item]) -> Sides:
    """Two reports may print the same passage, so training also gives up a row whose whole prompt is held out."""
    held = {document for document in {item.document for item in items} if is_held_out(document)}
    test, rest = [i for i in items if i.document in held], [i for i in items if i.document not in held]
    prompts = {item.prompt for item in test}
    dropped = [Dropped(item.id, "a test row has the same prompt") for item in rest if item.prompt in prompts]
    return _shuffled([item for item in rest if item.prompt not in prompts]), _shuffled(test), dropped


def by_official(items: Sequence[Item]) -> Sides:
    """The authors' test sets stay whole, so it is training that gives up what the two share."""
    test, training, dropped = [item for item in items if item.official == "test"], [], []
    reports = _reports(items)
    questions, held = {_wording(item) for item in test}, {name for item in test for name in reports[item.document]}
    for item in (item for item in items if item.official != "test"):
        if _wording(item) in questions:
            dropped.append(Dropped(item.id, "a test row asks the same question"))
        elif reports[item.document] & held:
            dropped.append(Dropped(item.id, "a test row comes from the same report"))
        else:
            training.append(item)
    return _shuffled(training), _shuffled(test), dropped


def leaks(items: Sequence[Item], training: Sequence[Item], test: Sequence[Item]) -> dict[str, int]:
    reports = _reports(items)
    questions, seen = {_wording(item) for item in training}, {n for item in training for n in reports[item.document]}
    return {
        "test rows whose question is also in training": sum(_wording(item) in questions for item in test),
        "test rows whose report is also in training": sum(bool(reports[item.document] & seen) for item in test),
        "training rows from an official test set": sum(item.official == "test" for item in training),
        "test rows cut to their gold evidence": sum(item.cropped for item in test),
    }


def _reports(items: Sequence[Item]) -> dict[str, set[str]]:
    """BizBench names no reports, but a passage comes from the one report of which TAT-DQA asks the same question."""
    sources = defaultdict(set)
    for item in (item for item in items if item.task.startswith("TAT-DQA")):
        sources[_wording(item)].add(item.document)
    reports = {item.document: {item.document} for item in items}
    for item in (item for item in items if item.task == "CodeTAT-QA"):
        if len(sources[_wording(item)]) == 1:
            reports[item.document] |= sources[_wording(item)]
    return reports


def _wording(item: Item) -> str:
    """Without case, spacing, punctuation, or an instruction after the question mark."""
    return re.sub(r"\W", "", item.question.rpartition("?")[0].casefold() or item.question.casefold())


def _shuffled(items: list[Item]) -> list[Item]:
    random.Random(1234).shuffle(items)
    return items
