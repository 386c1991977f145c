"""Opening a job's corpora and previewing their first samples, which is all that is checked before training."""

from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from datetime import date
from functools import cached_property
from itertools import islice
from pathlib import Path

from tunewright.config.hub import read_json
from tunewright.config.spec import Spec
from tunewright.data import readers, sources
from tunewright.data.columns import Columns
from tunewright.data.corpus import streams
from tunewright.data.corpus.blocks import Blocks, BlockShuffler, row_blocks, shard_blocks, text_blocks
from tunewright.data.corpus.streams import Corpus, MegatronCorpus, MockCorpus, RowCorpus, Sample
from tunewright.data.dataset import build_report
from tunewright.data.encoder import Encoder, Example
from tunewright.data.files import reading
from tunewright.data.report import DataReport, TooManySkipped, check_skipped, require_rows
from tunewright.data.rows import RowCounts
from tunewright.data.sources import find_corpus, format_of, validation_format
from tunewright.errors import DataError, ModelError, SpecError
from tunewright.models.registry import find_family
from tunewright.training.objectives import objective_of

_PASSAGE_CHARACTERS, _LONGEST_PASSAGE = 16, 2**20  # characters per token of a sample, and at most
_LINES_TO_TELL = 10_000  # that are read to tell rows from prose
# The most samples and tokens read for each purpose. Stored runs' fingerprints depend on the first and the last.
TRAINING_BUDGET, CHECK_BUDGET, _VALIDATION_BUDGET = (64, 2**20), (1024, 2**23), (256, 2**22)
_EXPECTED = ("the text is longer than", "plain text is trained on")  # notes that are normal for a corpus


@dataclass(frozen=True)
class Preview:
    """A corpus, its first samples, and the counts of the rows that were read for them."""

    name: str
    corpus: Corpus
    first: list[Sample]
    counts: RowCounts
    held_out: Sequence[Sample] = ()  # its share of the validation samples


class CorpusOpener:
    """Opens corpora for the model in `folder`, whose tokenizer is loaded only if a corpus needs it."""

    def __init__(self, spec: Spec, folder: Path, today: date) -> None:
        self._spec, self._folder, self._today = spec, folder, today
        self.held_out_share = 0 if isinstance(spec.data.validation, str) else spec.data.validation
        self._every_token = objective_of(spec).trains_on_every_token
        self.encoder: Encoder | None = None
        self.sizes: list[list[int]] = []  # of the files of each corpus opened

    def open(self, name: str, counts: RowCounts, split: str = "train", share: float = 0) -> Corpus:
        data, seed = self._spec.data, self._spec.train.seed
        named = validation_format(name, data.format) if split == "validation" else data.format
        if (kind := format_of(name, named)) == "mock":
            return MockCorpus(self._vocabulary, data.max_length, seed)
        source = find_corpus(name, kind, split)
        with reading(name):
            sizes = [file.stat().st_size for file in source.files.values()]
        self.sizes.append(sizes)
        if kind == "megatron":
            return MegatronCorpus(list(source.files.values()), self._vocabulary, data.max_length, seed, share)
        self.encoder = encoder = self.encoder or Encoder(self._folder, data, self._today)
        summary = f"{len(sizes):,} file(s) of {sum(sizes):,} bytes"
        if kind == "webdataset":
            metadata = sources.EnergonMetadata(source.root)
            files = {name: shard_blocks(name, file, metadata) for name, file in source.files.items()}
            summary += ", read by their members' names, as no sample_loader is run" if metadata.has_loader else ""
        else:
            files = {name: self._blocks(file, kind, encoder) for name, file in source.files.items()}
        every_token = self._every_token or kind == "text"
        unfilled = streams.concatenate_and_split if every_token else streams.one_per_sample
        pack = streams.pack_whole if data.fill else unfilled
        return RowCorpus(source.name, summary, BlockShuffler(files, seed, share), encoder, pack, every_token, counts)

    def preview_training(self, budget: tuple[int, int]) -> list[Preview]:
        """Open each training corpus and read its first samples, within a total budget of samples and tokens."""
        spec, share = self._spec, self.held_out_share
        weights, previews = spec.data.blend or {spec.data.path: 1}, []
        for name, weight in weights.items():
            corpus = self.open(name, counts := RowCounts(), share=share)
            # These come first, so that training passes over rows with the same prompts.
            count = _sample_count(spec, _VALIDATION_BUDGET, weight / sum(weights.values()))
            held_out = list(islice(corpus.one_epoch(held_out=True), count)) if share else []
            first = list(islice(corpus.one_epoch(), _sample_count(spec, budget, 1 / len(weights))))
            if held_out and not first:
                raise DataError(f"data.validation={share} leaves nothing of {name} to train on. Lower it.")
            previews.append(Preview(name or "The mock data", corpus, first, counts, held_out))
        return previews

    def preview_validation(self, previews: Sequence[Preview], begun: bool) -> list[Preview]:
        """Read the samples of the corpus that `data.validation` names, or else those held out of each training one."""
        validation = self._spec.data.validation
        if isinstance(validation, str):
            counts = RowCounts()
            corpus = self.open(validation, counts, "validation")
            samples = list(islice(corpus.one_epoch(), _sample_count(self._spec, _VALIDATION_BUDGET)))
            preview = Preview(validation, corpus, samples, counts)
            check_preview(self._spec, preview, begun)
            return [preview]
        if validation and not any(preview.held_out for preview in previews):
            raise DataError(
                f"data.validation={validation} holds out nothing of so little data. Raise it, or name a file."
            )
        return [
            replace(preview, first=list(preview.held_out), counts=RowCounts()) for preview in previews if validation
        ]

    def _blocks(self, file: Path, kind: str, encoder: Encoder) -> Blocks:
        may_be_prose = kind == "auto" and self._every_token
        if kind == "text" or (may_be_prose and readers.suffix_of(file.name) == readers.TEXT):
            return text_blocks(file, min(_PASSAGE_CHARACTERS * encoder.max_length, _LONGEST_PASSAGE))
        columns = Columns.of(encoder.data).known
        if may_be_prose and readers.suffix_of(file.name) not in readers.ROWS:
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
    remedy = "To train on it as running text, set data.format=text."
    try:
        rows = islice(readers.read_file(file, columns), _LINES_TO_TELL)
        has_rows = any(isinstance(row.value, dict | list) for row in rows)
    except DataError as error:
        raise DataError(f"{error} {remedy}") from None
    if not has_rows:
        raise DataError(f"{file} does not hold rows of JSON. {remedy}")


def examples_in(previews: Sequence[Preview]) -> list[Example]:
    return [example for preview in previews for sample in preview.first for example in sample]


def check_preview(spec: Spec, preview: Preview, begun: bool) -> None:
    """Refuse a corpus that begins with too many bad rows. A short preview may be unlucky, so more is read first."""
    require_rows(report_on([preview]))
    if begun or not isinstance(preview.corpus, RowCorpus):
        return
    try:
        check_skipped(preview.name, preview.counts.kept, preview.counts.skipped, spec.data.max_skipped)
    except TooManySkipped:
        longer = replace(preview.corpus, counts=RowCounts())
        deque(islice(longer.one_epoch(), _sample_count(spec, CHECK_BUDGET)), maxlen=0)
        check_skipped(preview.name, longer.counts.kept, longer.counts.skipped, spec.data.max_skipped)


def _sample_count(spec: Spec, budget: tuple[int, int], share: float = 1) -> int:
    samples, tokens = budget
    return max(1, round(share * min(samples, tokens // spec.data.max_length)))


def report_on(previews: Sequence[Preview]) -> DataReport:
    notes = []
    for preview in previews:
        counted = f"The counts are of the first {len(preview.first):,} samples"
        notes.append(f"{preview.name} is read as training goes: {preview.corpus.summary}. {counted}.")
        notes += preview.counts.describe_notes(ignoring=_EXPECTED)
    path = ", ".join(preview.name for preview in previews)
    rows = [[row] for row in examples_in(previews)]
    return replace(build_report(path, rows, [preview.counts for preview in previews]), notes=tuple(notes))
