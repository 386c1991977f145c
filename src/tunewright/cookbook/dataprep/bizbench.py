"""BizBench's two program tasks. The program is the trace, and is never run."""

from collections.abc import Iterator
from pathlib import Path

from tunewright.cookbook.dataprep.items import Dropped, Item
from tunewright.data.files.reader import read_file
from tunewright.errors import DataError

NAME, REVISION = "kensho/bizbench", "0a793f2f886156902c72b4a22cab82bb9dceaecf"
_OTHER_TASK = "it belongs to another of BizBench's tasks"

_TASKS = ("CodeFinQA", "CodeTAT-QA")
_COLUMNS = ("task", "question", "context", "program", "answer")
_REQUEST = "In your working, write Python that computes the answer and could be run as it stands."


def is_wanted(name: str) -> bool:
    return name.endswith(".parquet")


def absent_splits(folder: Path) -> list[str]:
    return [split for split, files in _splits(folder).items() if not files]


def local_files(folder: Path) -> list[Path]:
    return [file for files in _splits(folder).values() for file in files]


def read(folder: Path) -> Iterator[Item | Dropped]:
    records = ((split, r) for split, files in _splits(folder).items() for f in files for r in read_file(f, _COLUMNS))
    for index, (split, record) in enumerate(records):
        row, name = record.value if isinstance(record.value, dict) else {}, f"bizbench:{index}"
        task, question, context, program, answer = ("" if row.get(k) is None else str(row[k]).strip() for k in _COLUMNS)
        if record.problem or task not in _TASKS:
            yield Dropped(name, record.problem or (_OTHER_TASK if task else "it has no task"))
        elif not (question and program and answer):
            yield Dropped(name, "its question, program or answer is empty")
        else:
            request = f"{_REQUEST}\n\n{context or 'The question has all that is needed.'}"
            yield Item(name, task, split, context or question, question, request, program, answer)


def _splits(folder: Path) -> dict[str, list[Path]]:
    """The hub's Parquet files, or else the same rows as JSONL."""
    for pattern in ("data/{}*.parquet", "{}*.parquet", "data/{}*.jsonl", "{}*.jsonl"):
        splits = {split: sorted(folder.glob(pattern.format(split))) for split in ("train", "test")}
        if any(splits.values()):
            return splits
    raise DataError(f"{folder} is not a copy of {NAME}: it has no data/train-*.parquet or data/test-*.parquet.")
