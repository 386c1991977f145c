"""Opening a job's corpora and previewing their first samples, which is all that is checked before training."""

from collections import Counter, deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from datetime import date
from functools import cached_property
from itertools import islice
from pathlib import Path

from tunewright.config.hub import read_json
from tunewright.config.spec import Spec
from tunewright.data import dataset, readers, sources
from tunewright.data.columns import Columns
from tunewright.data.corpus import streams
from tunewright.data.corpus.blocks import Blocks, BlockShuffler, row_blocks, shard_blocks, text_blocks
from tunewright.data.corpus.streams import Corpus, MegatronCorpus, MockCorpus, RowCorpus, Sample
from tunewright.data.encoder import Encoder, Example, flatten_examples
from tunewright.data.files import reading
from tunewright.data.report import DataReport, TooManySkipped, check_skipped, require_rows, skip_reasons
from tunewright.data.rows import RowCounts
from tunewright.data.sources import DataSource, find_corpus, format_of, validation_format
from tunewright.errors import DataError, ModelError, SpecError
from tunewright.models.registry import find_family
from tunewright.training.objectives import objective_of

_PASSAGE_CHARACTERS, _LONGEST_PASSAGE = 16, 2**20  # characters per token of a sample, and at most
_LINES_TO_TELL = 10_000  # that are read to tell rows from prose
# The most samples and tokens read for each purpose. Stored runs' fingerprints depend on the first and the last.
TRAINING_BUDGET, CHECK_BUDGET, _VALIDATION_BUDGET = (64, 2**20), (1024, 2**23), (256, 2**22)
_EXPECTED = ("the text is longer than", "plain text is trained on")  # notes that are normal for a corpus


class CorpusOpener:
    """Opens corpora for the model in `folder`, whose tokenizer is loaded only if a corpus needs it."""

    def __init__(self, spec: Spec, folder: Path, today: date) -> None:
        self._spec, self._folder, self._today = spec, folder, today
        self.encoder: Encoder | None = None
        self.sizes: list[list[int]] = []  # of the files of each corpus opened

    def open(self, name: str, counts: RowCounts, split: str = "train", share: float = 0) -> Corpus:
        data, seed = self._spec.data, self._spec.train.seed
        named = validation_format(name, data.format) if split == "validation" else data.format
        if (kind := format_of(name, named)) == "mock":
            return MockCorpus(self._vocabulary, data.max_length, seed)
        source = find_corpus(name, kind, split)
        self.sizes.append(sizes := [_file_size(file) for file in source.files.values()])
        if kind == "megatron":
            return MegatronCorpus(list(source.files.values()), self._vocabulary, data.max_length, seed, share)
        self.encoder = encoder = self.encoder or Encoder(self._folder, data, self._today)
        summary = f"{len(sizes):,} file(s) of {sum(sizes):,} bytes"
        if kind == "webdataset":
            metadata = sources.read_energon_metadata(_root(source))
            files = {name: shard_blocks(name, file, metadata) for name, file in source.files.items()}
            summary += ", read by their members' names, as no sample_loader is run" if metadata.has_loader else ""
        else:
            files = {name: self._blocks(file, kind, encoder) for name, file in source.files.items()}
        every_token = objective_of(self._spec).trains_on_every_token or kind == "text"
        unfilled = streams.concatenate_and_split if every_token else streams.one_per_sample
        pack = streams.pack_whole if data.fill else unfilled
        return RowCorpus(source.name, summary, BlockShuffler(files, seed, share), encoder, pack, every_token, counts)

    def _blocks(self, file: Path, kind: str, encoder: Encoder) -> Blocks:
        is_prose = (
            kind == "auto"
            and objective_of(self._spec).trains_on_every_token
            and readers.suffix_of(file.name) == readers.TEXT
        )
        if kind == "text" or is_prose:
            return text_blocks(file, min(_PASSAGE_CHARACTERS * encoder.max_length, _LONGEST_PASSAGE))
        columns = Columns.of(encoder.data).known
        if kind == "auto" and objective_of(self._spec).trains_on_every_token:
            _check_is_rows(file, columns)
        return row_blocks(file, columns)

    @cached_property
    def _vocabulary(self) -> int:
        """Read the vocabulary size from config.json, and check that the model's context fits a full sample."""
        config = read_json(self._folder / "config.json")
        language = config.get("llm_config") or config.get("text_config") or config
        context = find_family(config).context_length
        if context and context < (length := self._spec.data.max_length):
            raise SpecError(f"data.max_length={length}, but this model's context is {context} tokens. Lower it.")
        if not isinstance(size := language.get("vocab_size"), int):
            raise ModelError(f"{self._folder / 'config.json'} gives no vocab_size.")
        return size


def _check_is_rows(file: Path, columns: Collection[str]) -> None:
    """Refuse prose under a name such as notes.md, which would otherwise be read as JSON."""
    if readers.suffix_of(file.name) in readers.ROWS:
        return
    remedy = "To train on it as running text, set data.format=text."
    try:
        rows = islice(readers.read_file(file, columns), _LINES_TO_TELL)
        has_rows = any(isinstance(row.value, dict | list) for row in rows)
    except DataError as error:
        raise DataError(f"{error} {remedy}") from None
    if not has_rows:
        raise DataError(f"{file} does not hold rows of JSON. {remedy}")


def _root(source: DataSource) -> Path:
    name, file = next(iter(source.files.items()))
    return file.parents[name.count("/")]


def _file_size(file: Path) -> int:
    with reading(file):
        return file.stat().st_size


# Previews


@dataclass(frozen=True)
class Preview:
    """A corpus, its first samples, and the counts of the rows that were read for them."""

    name: str
    corpus: Corpus
    first: list[Sample]
    counts: RowCounts
    held_out: Sequence[Sample] = ()  # its share of the validation samples


def examples_in(previews: Sequence[Preview]) -> list[Example]:
    return [example for preview in previews for sample in preview.first for example in sample]


def preview_corpora(spec: Spec, opener: CorpusOpener, budget: tuple[int, int]) -> list[Preview]:
    """Open each training corpus and read its first samples, within a total budget of samples and tokens."""
    names, previews = list(spec.data.blend) or [spec.data.path], []
    weights = list(spec.data.blend.values()) or [1]
    for name, weight in zip(names, weights, strict=True):
        corpus = opener.open(name, counts := RowCounts(), share=held_out_share(spec))
        # These come first, so that training passes over rows with the same prompts.
        count = _sample_count(spec, _VALIDATION_BUDGET, weight / sum(weights))
        held_out = list(islice(corpus.one_epoch(held_out=True), count)) if held_out_share(spec) else []
        first = list(islice(corpus.one_epoch(), _sample_count(spec, budget, 1 / len(names))))
        if held_out and not first:
            raise DataError(f"data.validation={held_out_share(spec)} leaves nothing of {name} to train on. Lower it.")
        previews.append(Preview(name or "The mock data", corpus, first, counts, held_out))
    return previews


def check_preview(spec: Spec, preview: Preview, begun: bool) -> None:
    """Refuse a corpus that begins with too many bad rows. A short preview may be unlucky, so more is read first."""
    require_rows(report_on([preview]))
    if begun or not isinstance(preview.corpus, RowCorpus):
        return
    try:
        _check_counts(spec, preview.name, preview.counts)
    except TooManySkipped:
        longer = replace(preview.corpus, counts=RowCounts())
        deque(islice(longer.one_epoch(), _sample_count(spec, CHECK_BUDGET)), maxlen=0)
        _check_counts(spec, preview.name, longer.counts)


def _check_counts(spec: Spec, name: str, counts: RowCounts) -> None:
    check_skipped(name, counts.kept, counts.skipped, spec.data.max_skipped)


def preview_validation(spec: Spec, opener: CorpusOpener, previews: Sequence[Preview], begun: bool) -> list[Preview]:
    """Read the validation samples: from the corpus that `data.validation` names, or held out of each training one."""
    validation = spec.data.validation
    if isinstance(validation, str):
        counts = RowCounts()
        corpus = opener.open(validation, counts, "validation")
        samples = list(islice(corpus.one_epoch(), _sample_count(spec, _VALIDATION_BUDGET)))
        preview = Preview(validation, corpus, samples, counts)
        check_preview(spec, preview, begun)
        return [preview]
    if validation and not any(preview.held_out for preview in previews):
        raise DataError(f"data.validation={validation} holds out nothing of so little data. Raise it, or name a file.")
    return [replace(preview, first=list(preview.held_out), counts=RowCounts()) for preview in previews if validation]


def held_out_share(spec: Spec) -> float:
    return 0 if isinstance(spec.data.validation, str) else spec.data.validation


def _sample_count(spec: Spec, budget: tuple[int, int], share: float = 1) -> int:
    samples, tokens = budget
    return max(1, round(share * min(samples, tokens // spec.data.max_length)))


def report_on(previews: Sequence[Preview]) -> DataReport:
    notes, columns = list[str](), Counter[str]()
    for preview in previews:
        counted = f"The counts are of the first {len(preview.first):,} samples"
        notes.append(f"{preview.name} is read as training goes: {preview.corpus.summary}. {counted}.")
        notes += preview.counts.describe_notes(ignoring=_EXPECTED)
        columns.update(dict(preview.counts.columns.most_common(8)))
    rows = examples_in(previews)
    examples = list(flatten_examples(rows))
    skipped = tuple(row for preview in previews for row in preview.counts.skipped)
    lengths = dataset.length_percentiles([len(example) for example in examples])
    return DataReport(
        path=", ".join(preview.name for preview in previews),
        rows=len(rows),
        skipped=skipped,
        tokens=sum(map(len, examples)),
        supervised_tokens=sum(int(example.loss_mask.sum()) for example in examples),
        longest=lengths["longest"],
        images=sum(len(row.images) for row in rows),
        notes=tuple(notes),
        lengths=lengths,
        columns=dict(columns),
        preference_pairs=0,
        duplicates=len(rows) - len({dataset.fingerprint([row]) for row in rows}),
        answers=dict(sum((preview.counts.answers for preview in previews), Counter[str]())),
        skipped_reasons=skip_reasons(skipped),
    )
