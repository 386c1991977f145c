"""The corpus that a name and a spec stand for."""

from collections.abc import Collection
from datetime import date
from functools import cached_property
from itertools import islice
from pathlib import Path

from tunewright.config.hub import read_json
from tunewright.config.spec import Spec
from tunewright.data.columns import Columns
from tunewright.data.corpus import energon, joining
from tunewright.data.corpus.blocks import Blocks, row_blocks, text_blocks
from tunewright.data.corpus.documents import Documents, Tally
from tunewright.data.corpus.locating import format_of, locate, validation_format
from tunewright.data.corpus.megatron import Megatron
from tunewright.data.corpus.mock import Mock
from tunewright.data.corpus.protocol import Corpus
from tunewright.data.corpus.shards import shard_blocks
from tunewright.data.corpus.shuffling import Shuffle
from tunewright.data.encoder import Encoder
from tunewright.data.files import reader
from tunewright.data.files.source import Source
from tunewright.errors import DataError, ModelError, SpecError
from tunewright.models.registry import read_architecture
from tunewright.training.objectives import objective_of

_PASSAGE_CHARACTERS, _LONGEST_PASSAGE = 16, 2**20  # for each token of a sample, and in all
_LINES_TO_TELL = 10_000


class Opener:
    """For the model in `folder`, whose tokenizer is loaded only if a corpus needs it."""

    def __init__(self, spec: Spec, folder: Path, today: date) -> None:
        self._spec, self._folder, self._today = spec, folder, today
        self.encoder: Encoder | None = None
        self.sizes: list[list[int]] = []  # of the files of each corpus opened

    def open(self, name: str, tally: Tally, split: str = "train", share: float = 0) -> Corpus:
        data, seed = self._spec.data, self._spec.train.seed
        named = validation_format(name, data.format) if split == "validation" else data.format
        if (kind := format_of(name, named)) == "mock":
            return Mock(self._vocabulary, data.max_length, seed)
        source = locate(name, kind, split)
        self.sizes.append(sizes := [_size(file) for file in source.files.values()])
        if kind == "megatron":
            return Megatron(list(source.files.values()), self._vocabulary, data.max_length, seed, share)
        self.encoder = encoder = self.encoder or Encoder(self._folder, data, self._today)
        summary = f"{len(sizes):,} file(s) of {sum(sizes):,} bytes"
        if kind == "webdataset":
            described = energon.describe(_root(source))
            files = {name: shard_blocks(name, file, described) for name, file in source.files.items()}
            summary += ", read by their members' names, as no sample_loader is run" if described.has_loader else ""
        else:
            files = {name: self._blocks(file, kind, encoder) for name, file in source.files.items()}
        every_token = objective_of(self._spec).trains_on_every_token or kind == "text"
        join = joining.filled if data.fill else joining.cut if every_token else joining.alone
        return Documents(source.name, summary, Shuffle(files, seed, share), encoder, join, every_token, tally)

    def _blocks(self, file: Path, kind: str, encoder: Encoder) -> Blocks:
        is_prose = (
            kind == "auto"
            and objective_of(self._spec).trains_on_every_token
            and reader.suffix_of(file.name) == reader.TEXT
        )
        if kind == "text" or is_prose:
            return text_blocks(file, min(_PASSAGE_CHARACTERS * encoder.max_length, _LONGEST_PASSAGE))
        columns = Columns.of(encoder.data).known
        if kind == "auto" and objective_of(self._spec).trains_on_every_token:
            _check_is_rows(file, columns)
        return row_blocks(file, columns)

    @cached_property
    def _vocabulary(self) -> int:
        """From config.json alone, which must also allow samples of the full length."""
        config = read_json(self._folder / "config.json")
        language = config.get("llm_config") or config.get("text_config") or config
        context = None if read_architecture(config) else language.get("max_position_embeddings")
        if context and context < (length := self._spec.data.max_length):
            raise SpecError(f"data.max_length={length}, but this model's context is {context} tokens. Lower it.")
        if not isinstance(size := language.get("vocab_size"), int):
            raise ModelError(f"{self._folder / 'config.json'} gives no vocab_size.")
        return size


def _check_is_rows(file: Path, columns: Collection[str]) -> None:
    """A file with a name that tells nothing, such as notes.md, is read as JSON, and may well be prose."""
    if reader.suffix_of(file.name) in reader.ROWS:
        return
    remedy = "To train on it as running text, set data.format=text."
    try:
        records = islice(reader.read_file(file, columns), _LINES_TO_TELL)
        has_rows = any(isinstance(record.value, dict | list) for record in records)
    except DataError as error:
        raise DataError(f"{error} {remedy}") from None
    if not has_rows:
        raise DataError(f"{file} does not hold rows of JSON. {remedy}")


def _root(source: Source) -> Path:
    name, file = next(iter(source.files.items()))
    return file.parents[name.count("/")]


def _size(file: Path) -> int:
    try:
        return file.stat().st_size
    except OSError as error:
        raise DataError(f"Cannot read {file}: {error.strerror}.") from None
