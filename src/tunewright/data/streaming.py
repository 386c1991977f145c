"""A job's data, where it is read as training goes. Only its first samples are looked at beforehand."""

import hashlib
import json
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import date
from itertools import chain, islice
from pathlib import Path

from tunewright.config.spec import Spec
from tunewright.data import dataset
from tunewright.data.corpus.blend import Blend
from tunewright.data.corpus.documents import Documents, Tally
from tunewright.data.corpus.locating import check_streaming, locate, validation_format
from tunewright.data.corpus.opening import Opener
from tunewright.data.corpus.protocol import Corpus, Sample
from tunewright.data.dataset import DataReport
from tunewright.data.encoder import Example, sides_of
from tunewright.data.files.source import Source
from tunewright.data.loader import Data, Streamed
from tunewright.data.skipped import TooManySkipped, check_skipped, group_reasons
from tunewright.data.template_arguments import check_given_args, with_template_args
from tunewright.errors import DataError, SpecError
from tunewright.training.objectives import objective_of

# The most samples and tokens read for each purpose. Stored runs' fingerprints depend on the first and the last.
_BEFORE_TRAINING, _TO_CHECK, _TO_VALIDATE = (64, 2**20), (1024, 2**23), (256, 2**22)
_EXPECTED = ("the text is longer than", "plain text is trained on")  # notes that tell nothing of a corpus


@dataclass(frozen=True)
class _Part:
    name: str
    corpus: Corpus
    first: list[Sample]
    tally: Tally
    held_out: Sequence[Sample] = ()  # its share for validation


def sources(spec: Spec) -> dict[str, Source]:
    """What each name of training data stands for. The settings are checked first, since this may download."""
    check_streaming(data := spec.data)
    if data.format == "mock":
        return {}
    return {name: locate(name, data.format) for name in data.blend or [data.path]}


def pinned(spec: Spec) -> Spec:
    data, names = spec.data, {name: source.name for name, source in sources(spec).items()}
    if len(set(names.values())) < len(names):
        raise SpecError("data.blend names the same data twice. Name it once, with the sum of its weights.")
    if isinstance(held_out := data.validation, str):
        held_out = locate(held_out, validation_format(held_out, data.format), "validation").name
    return spec.updated(
        {
            "data.path": names.get(data.path, ""),
            "data.blend": {names[name]: weight for name, weight in data.blend.items()},
            "data.validation": held_out,
        }
    )


def read_data(spec: Spec, folder: Path, today: date, begun: bool) -> tuple[Data, list[DataReport]]:
    if not spec.train.max_steps or spec.train.epochs:
        raise SpecError("Data that streams is not counted first, so set train.max_steps, and not train.epochs.")
    opener, weights = Opener(spec, folder, today), list(spec.data.blend.values())
    parts = _look(spec, opener, _BEFORE_TRAINING)
    reports = [_report([part]) for part in parts]
    for part in parts:
        _judge(spec, part, begun)
    if opener.encoder and not objective_of(spec).trains_on_every_token:
        whole = with_template_args(_report(parts), opener.encoder)
        reports[0] = replace(reports[0], answers=whole.answers, template_args=whole.template_args)
        if not begun:
            check_given_args(whole, opener.encoder)
    first = [sample for part in parts for sample in part.first]
    rows = list(chain.from_iterable(first))
    digest = hashlib.sha256(json.dumps([opener.sizes, weights, dataset.fingerprint(rows)]).encode()).hexdigest()
    stream = Blend([part.corpus for part in parts], weights) if weights else parts[0].corpus
    validation = [row for part in _validation(spec, opener, parts, begun) for sample in part.first for row in sample]
    feed = Streamed(stream, digest, [[len(example) for example in sides_of(sample)] for sample in first])
    return Data(opener.encoder, rows, validation, feed), reports


def check_data(spec: Spec, folder: Path) -> DataReport:
    opener = Opener(spec, folder, date.today())
    parts = _look(spec, opener, _TO_CHECK)
    if len(parts) > 1:  # the sum would hide one that has none
        for part in parts:
            _judge(spec, part, begun=False)
    held_out = _validation(spec, opener, parts, begun=True) if parts[0].first else []
    report = _report(parts)
    if opener.encoder and not objective_of(spec).trains_on_every_token:
        report = with_template_args(report, opener.encoder)
    return replace(report, validation=_report(held_out) if held_out else None)


def documents(spec: Spec, folder: Path) -> Iterator[Example]:
    """Of the first epoch, of one corpus after another."""
    opener = Opener(spec, folder, date.today())
    for name in spec.data.blend or [spec.data.path]:
        samples = opener.open(name, Tally(), share=_share(spec)).once()
        yield from chain.from_iterable(islice(samples, _TO_CHECK[0] if spec.data.format == "mock" else None))


def _look(spec: Spec, opener: Opener, budget: tuple[int, int]) -> list[_Part]:
    names, parts = list(spec.data.blend) or [spec.data.path], []
    weights = list(spec.data.blend.values()) or [1]
    for name, weight in zip(names, weights, strict=True):
        corpus = opener.open(name, tally := Tally(), share=_share(spec))
        # These come first, so that training passes over rows with the same prompts.
        count = _count(spec, _TO_VALIDATE, weight / sum(weights))
        held_out = list(islice(corpus.once(held_out=True), count)) if _share(spec) else []
        first = list(islice(corpus.once(), _count(spec, budget, 1 / len(names))))
        if held_out and not first:
            raise DataError(f"data.validation={_share(spec)} leaves nothing of {name} to train on. Lower it.")
        parts.append(_Part(name or "The mock data", corpus, first, tally, held_out))
    return parts


def _judge(spec: Spec, part: _Part, begun: bool) -> None:
    """Refuse a corpus whose opening has too many bad rows. A few samples may be unlucky, so more are read first."""
    dataset.require_rows(_report([part]))
    if begun or not isinstance(part.corpus, Documents):
        return
    try:
        _check_tally(spec, part.name, part.tally)
    except TooManySkipped:
        longer = replace(part.corpus, tally=Tally())
        deque(islice(longer.once(), _count(spec, _TO_CHECK)), maxlen=0)
        _check_tally(spec, part.name, longer.tally)


def _check_tally(spec: Spec, name: str, tally: Tally) -> None:
    check_skipped(name, tally.columns.total(), tally.skipped, spec.data.max_skipped)


def _validation(spec: Spec, opener: Opener, parts: Sequence[_Part], begun: bool) -> list[_Part]:
    """A blend's corpora each give their share."""
    if isinstance(name := spec.data.validation, str):
        corpus = opener.open(name, tally := Tally(), "validation")
        _judge(spec, part := _Part(name, corpus, list(islice(corpus.once(), _count(spec, _TO_VALIDATE))), tally), begun)
        return [part]
    if name and not any(part.held_out for part in parts):
        raise DataError(f"data.validation={name} holds out nothing of so little data. Raise it, or name a file.")
    return [replace(part, first=list(part.held_out), tally=Tally()) for part in parts if name]


def _share(spec: Spec) -> float:
    return 0 if isinstance(spec.data.validation, str) else spec.data.validation


def _count(spec: Spec, budget: tuple[int, int], share: float = 1) -> int:
    samples, tokens = budget
    return max(1, round(share * min(samples, tokens // spec.data.max_length)))


def _report(parts: Sequence[_Part]) -> DataReport:
    rows = [row for part in parts for sample in part.first for row in sample]
    notes, columns = list[str](), dict[str, int]()
    for part in parts:
        counted = f"The counts are of the first {len(part.first):,} samples"
        notes.append(f"{part.name} is read as training goes: {part.corpus.summary}. {counted}.")
        common = [(note, count) for note, count in part.tally.notes.most_common(20) if not note.startswith(_EXPECTED)]
        notes += [f"In {count:,} of {part.tally.columns.total():,} rows, {note}." for note, count in sorted(common)]
        columns |= {read: columns.get(read, 0) + count for read, count in part.tally.columns.most_common(8)}
    examples, skipped = list(sides_of(rows)), tuple(row for part in parts for row in part.tally.skipped)
    lengths = dataset.spread_of([len(example) for example in examples])
    return DataReport(
        path=", ".join(part.name for part in parts),
        rows=len(rows),
        skipped=skipped,
        tokens=sum(map(len, examples)),
        supervised_tokens=sum(int(example.loss_mask.sum()) for example in examples),
        longest=lengths["longest"],
        images=sum(len(row.images) for row in rows),
        notes=tuple(notes),
        lengths=lengths,
        columns=columns,
        preference_pairs=0,
        duplicates=len(rows) - len({dataset.fingerprint([row]) for row in rows}),
        answers=dict(sum((part.tally.answers for part in parts), Counter[str]())),
        skipped_reasons=group_reasons(skipped),
    )
