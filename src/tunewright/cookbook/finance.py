"""The finance data sets, TAT-DQA and BizBench: reading their questions, and splitting them for training and testing.

TAT-DQA asks about pages of annual reports. Its zip files are read in place, and never extracted. Of BizBench, the two
tasks that are answered by a program are used. The program becomes the reasoning, and is never run.
"""

import hashlib
import json
import random
import re
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from zipfile import BadZipFile, ZipFile

from PIL import Image

from tunewright.cookbook.rows import Progress, Row, chat_row
from tunewright.data.files import check_unzipped_size, file_digest, threaded_map
from tunewright.data.images import MAX_BYTES, MAX_PIXELS, count_pages, render_page
from tunewright.data.readers import read_file
from tunewright.errors import DataError
from tunewright.runs import atomic

OcrPage = dict[str, Any]  # {"bbox": ..., "blocks": [{"uuid": ..., "bbox": ..., "text": ...}]}
RawQuestion = dict[str, Any]  # as in TAT-DQA's JSON

# The parts of the prompts.
_INSTRUCTION = "Work it out between <think> and </think>. Then give the answer alone, with its unit or scale."
_READ = "Read the answer off the image, exactly as it is printed."
_CALCULATE = "Calculate or count from this evidence."
_FROM_PAGES = "Answer from the pages. Quote their wording, or calculate or count, as the question requires."
_WRITE_PYTHON = "In your working, write Python that computes the answer and could be run as it stands."

TATDQA_FILES = {
    split: (f"tatdqa_dataset_{questions}.json", f"tatdqa_docs_{split}.zip")
    for split, questions in (("train", "train"), ("dev", "dev"), ("test", "test_gold"))
}
_ABOVE, _BELOW, _MIN_HEIGHT = 130, 100, 420  # of the band around the evidence, in the OCR's units
_MALFORMED = (KeyError, TypeError, IndexError, AttributeError, ValueError, ZeroDivisionError, RecursionError)
_BIZBENCH_TASKS = ("CodeFinQA", "CodeTAT-QA")
_BIZBENCH_COLUMNS = ("task", "question", "context", "program", "answer")
_OTHER_TASK = "it belongs to another of BizBench's tasks"


@dataclass(frozen=True)
class FinanceQuestion:
    """A question from either data set, which becomes a training row or a test row."""

    id: str
    task: str
    official_split: str  # the split that its authors put it in: train, dev or test
    document: str  # the report's name or, in BizBench, the passage
    question: str
    request: str  # what the model is asked to do, with any evidence
    reasoning: str
    answer: str
    images: tuple[str, ...] = ()
    heading: str | None = None  # the task's name in the prompt, if that differs from `task`
    cropped: bool = False  # to the gold evidence
    evidence_missing: bool = False  # some of the marked evidence is on a page that the model is not shown

    @property
    def prompt(self) -> tuple[str, ...]:
        """Everything that the model is given, for finding questions that are the same."""
        return (self.heading or self.task, self.request, self.question, *self.images)

    @property
    def normalized(self) -> str:
        """The question without case, spacing, punctuation, or an instruction after the question mark."""
        return re.sub(r"\W", "", self.question.rpartition("?")[0].casefold() or self.question.casefold())

    def training_row(self, *earlier_turns: Row) -> Row:
        text = f"Task: {self.heading or self.task}\n{_INSTRUCTION}\n{self.request}\n\nQuestion: {self.question}"
        row = chat_row(text, f"<think>\n{self.reasoning}</think>{self.answer}", *self.images)
        return {"messages": [*earlier_turns, *row["messages"]]}

    def test_row(self, *earlier_turns: Row) -> Row:
        prompt = self.training_row(*earlier_turns)["messages"][:-1]
        return {"messages": prompt, "id": self.id, "task": self.task, "answer": self.answer}


@dataclass(frozen=True)
class DroppedRow:
    """A row that is neither trained on nor tested, as `dropped.jsonl` lists it."""

    what: str  # an id, or a file and line
    reason: str


DataSplit = tuple[list[FinanceQuestion], list[FinanceQuestion], list[DroppedRow]]  # training, test and dropped


@dataclass(frozen=True)
class FinanceDataset:
    """A data set's pinned place on the Hub, and how to find its files in a copy."""

    name: str
    repository: str
    revision: str
    is_wanted: Callable[[str], bool]  # whether a file of the repository must be fetched
    splits: Callable[[Path], dict[str, list[Path]]]  # the files of each split in a copy, which may lack some splits

    def local_files(self, folder: Path) -> list[Path]:
        return [file for files in self.splits(folder).values() for file in files]

    def digest(self, folder: Path) -> str:
        return hashlib.sha256("".join(map(file_digest, self.local_files(folder))).encode()).hexdigest()


def read_tatdqa(
    folder: Path, out: Path, whole_pages: bool, progress: Progress
) -> Iterator[FinanceQuestion | DroppedRow]:
    """Read TAT-DQA's questions, and draw their images in `out`/images. An image that is already there is kept."""
    with ExitStack() as stack:
        documents = []
        for split, (questions, pages) in TATDQA_FILES.items():
            if (folder / questions).exists():
                archive = stack.enter_context(_open_zip(folder / pages))
                documents += [(entry, split, archive) for entry in _tatdqa_entries(folder / questions)]
        results = threaded_map(lambda document: _TatDqaDocument(*document, out).items(whole_pages), documents)
        for done, items in enumerate(results, start=1):
            progress("TAT-DQA documents", done, len(documents))
            yield from items


def _tatdqa_splits(folder: Path) -> dict[str, list[Path]]:
    splits: dict[str, list[Path]] = {split: [] for split in TATDQA_FILES}
    for split, (questions, pages) in TATDQA_FILES.items():
        if (folder / questions).exists():
            if not (folder / pages).exists():
                raise DataError(f"{folder} lacks {pages}, which holds the pages for its questions.")
            splits[split] = [folder / questions, folder / pages]
    if not any(splits.values()):
        raise DataError(f"{folder} is not a copy of {TATDQA.repository}: it has no tatdqa_dataset_*.json with answers.")
    return splits


def _tatdqa_entries(file: Path) -> Iterator[dict[str, Any]]:
    for record in read_file(file, ()):
        entry = record.value if isinstance(record.value, dict) and not record.problem else {}
        questions = entry.get("questions")
        if not (isinstance(questions, list) and all(isinstance(one, dict) for one in [entry.get("doc"), *questions])):
            reason = record.problem or 'an entry must have a "doc" and a list of "questions"'
            raise DataError(f"{file}, line {record.line}: {record.explain(reason)}.")
        yield entry


def _open_zip(file: Path) -> ZipFile:
    try:
        return ZipFile(file)
    except (OSError, BadZipFile) as error:
        raise DataError(f"Cannot read {file}: {getattr(error, 'strerror', None) or error}.") from None


class _TatDqaDocument:
    """One excerpt of a report, with its PDF, its OCR and its questions."""

    def __init__(self, entry: dict[str, Any], split: str, archive: ZipFile, out: Path) -> None:
        self._doc, self._questions = entry["doc"], entry["questions"]
        self._split, self._archive, self._out = split, archive, out
        self._drawn: dict[int, Image.Image] = {}

    def items(self, whole_pages: bool) -> list[FinanceQuestion | DroppedRow]:
        names = [f"tatdqa:{question.get('uid')}" for question in self._questions]
        try:
            self._ocr, self._pdf = json.loads(self._unzip("json"))["pages"], self._unzip("pdf")
            self._page_count = count_pages(self._pdf)
        except (DataError, *_MALFORMED) as error:
            return [_dropped(name, error) for name in names]
        results: list[FinanceQuestion | DroppedRow] = []
        for name, question in zip(names, self._questions, strict=True):
            try:
                item = self._item(name, question)
                results.append(self._on_whole_pages(item) if whole_pages else self._on_band(item, question))
            except (DataError, *_MALFORMED) as error:
                results.append(_dropped(name, error))
        return results

    def _item(self, name: str, question: RawQuestion) -> FinanceQuestion:
        if question["answer"] in (None, "", []) or not question["question"].strip():
            raise DataError("its question or its answer is empty")
        return FinanceQuestion(
            id=name,
            task=f"TAT-DQA/{question['answer_type']}",
            official_split=self._split,
            document=str(self._doc["source"]),
            question=question["question"].strip(),
            request=_READ,
            reasoning=_reasoning(question),
            answer=answer_text(question),
        )

    def _on_band(self, item: FinanceQuestion, question: RawQuestion) -> FinanceQuestion:
        """Give the model the band of the page around the evidence: as text for a calculation, else as an image."""
        number = max(1, int(self._doc["page"]))
        sheet = self._ocr[min(number, len(self._ocr)) - 1]
        (top, bottom), height = evidence_band(sheet, question), sheet["bbox"][3]
        missing = _marked_blocks(question) - {block["uuid"] for block in sheet["blocks"]}
        item = replace(item, cropped=True, evidence_missing=bool(missing))
        if question["answer_type"] in ("arithmetic", "count"):
            touching = (block for block in sheet["blocks"] if block["bbox"][3] >= top and block["bbox"][1] <= bottom)
            text = "\n".join(block["text"].strip() for block in touching)
            return replace(item, request=f"{_CALCULATE}\n\n{text}")
        return replace(item, images=(self._save_band(question["uid"], number, top, bottom, height),))

    def _on_whole_pages(self, item: FinanceQuestion) -> FinanceQuestion:
        """Give the model every page. Neither the pages, the request nor the task's name depend on the answer."""
        images = tuple(self._save_band(f"{self._doc['uid']}_{n}", n, 0, 1, 1) for n in range(1, self._page_count + 1))
        return replace(item, request=_FROM_PAGES, images=images, heading="TAT-DQA")

    def _save_band(self, stem: str, number: int, top: float, bottom: float, height: float) -> str:
        """Save the band from `top` to `bottom` of a page whose height is `height`, and return the image's name."""
        if not re.fullmatch(r"[0-9A-Za-z][\w-]{0,99}", stem):
            raise DataError("its uid is not fit for a file's name")
        if (self._out / (name := f"images/{stem}.png")).exists():
            return name
        if number not in self._drawn:
            self._drawn[number] = render_page(self._pdf, min(number, self._page_count), MAX_PIXELS)
        page = self._drawn[number]
        crop = page.crop((0, round(top * page.height / height), page.width, round(bottom * page.height / height)))
        with atomic.staged(self._out / name) as draft:
            crop.save(draft, "PNG")
        return name

    def _unzip(self, suffix: str) -> bytes:
        name = f"{self._split}/{self._doc['uid']}.{suffix}"
        try:
            member = self._archive.getinfo(name)
            check_unzipped_size(member.file_size, member.compress_size, name)
            if member.file_size > MAX_BYTES:
                raise DataError(f"{name} is larger than the limit of {MAX_BYTES // 2**20} MiB")
            with self._archive.open(member) as stream:
                return stream.read(member.file_size + 1)  # a zip may understate a member's size
        except KeyError:
            raise DataError("its document is not in the zip") from None
        except (BadZipFile, zlib.error, EOFError, RuntimeError, OSError) as error:
            raise DataError(f"its document cannot be unzipped ({error})") from None


def _dropped(name: str, error: Exception) -> DroppedRow:
    return DroppedRow(name, str(error) if isinstance(error, DataError) else f"it is malformed ({error!r})")


def evidence_band(page: OcrPage, question: RawQuestion) -> tuple[float, float]:
    """Return the top and bottom of the band around a question's evidence, or of the page if it has none."""
    height, marked = page["bbox"][3], _marked_blocks(question)
    if not (boxes := [block["bbox"] for block in page["blocks"] if block["uuid"] in marked]):
        return 0, height
    top, bottom = max(0, min(box[1] for box in boxes) - _ABOVE), min(height, max(box[3] for box in boxes) + _BELOW)
    growth = max(0, _MIN_HEIGHT - (bottom - top)) / 2
    return max(0, top - growth), min(height, bottom + growth)


def _marked_blocks(question: RawQuestion) -> set[str]:
    return {uuid for mapping in question.get("block_mapping") or [] for uuid in mapping}


def answer_text(question: RawQuestion) -> str:
    """Return the answer, followed by its scale unless it already ends with that."""
    answer, scale = question["answer"], question.get("scale") or ""
    text = " | ".join(str(item).strip() for item in (answer if isinstance(answer, list) else [answer]))
    suffix, gap = ("%", "") if scale == "percent" else (scale, " ")
    return text if text.lower().endswith(suffix.lower()) else f"{text}{gap}{suffix}"


def _reasoning(question: RawQuestion) -> str:
    """Write the reasoning that the model is trained on, from the question's facts and derivation."""
    facts = " ; ".join(filter(None, (str(fact).strip() for fact in question.get("facts") or [])))
    labelled = {"Facts": facts, "Derivation": str(question.get("derivation") or "").strip()}
    lines = [f"{label}: {text}" for label, text in labelled.items() if text] or ["The page states the answer."]
    return "\n".join([*lines, f"Scale: {question.get('scale') or 'none'}", f"Answer: {answer_text(question)}"])


def read_bizbench(folder: Path) -> Iterator[FinanceQuestion | DroppedRow]:
    files = [(split, file) for split, files in _bizbench_splits(folder).items() for file in files]
    records = ((split, record) for split, file in files for record in read_file(file, _BIZBENCH_COLUMNS))
    for index, (split, record) in enumerate(records):
        row, name = record.value if isinstance(record.value, dict) else {}, f"bizbench:{index}"
        task, question, context, program, answer = (
            "" if row.get(k) is None else str(row[k]).strip() for k in _BIZBENCH_COLUMNS
        )
        if record.problem or task not in _BIZBENCH_TASKS:
            yield DroppedRow(name, record.problem or (_OTHER_TASK if task else "it has no task"))
        elif not (question and program and answer):
            yield DroppedRow(name, "its question, program or answer is empty")
        else:
            request = f"{_WRITE_PYTHON}\n\n{context or 'The question has all that is needed.'}"
            yield FinanceQuestion(name, task, split, context or question, question, request, program, answer)


def _bizbench_splits(folder: Path) -> dict[str, list[Path]]:
    """Return the files of each split: the Hub's Parquet files, or else the same rows as JSONL."""
    for pattern in ("data/{}*.parquet", "{}*.parquet", "data/{}*.jsonl", "{}*.jsonl"):
        splits = {split: sorted(folder.glob(pattern.format(split))) for split in ("train", "test")}
        if any(splits.values()):
            return splits
    raise DataError(
        f"{folder} is not a copy of {BIZBENCH.repository}: it has no data/train-*.parquet or data/test-*.parquet."
    )


TATDQA = FinanceDataset(
    name="TAT-DQA",
    repository="next-tat/TAT-DQA",
    revision="bc46208b22f0bfe47152c98fd0938d238ce868c2",
    is_wanted=lambda name: any(name in pair for pair in TATDQA_FILES.values()),
    splits=_tatdqa_splits,
)
BIZBENCH = FinanceDataset(
    name="BizBench",
    repository="kensho/bizbench",
    revision="0a793f2f886156902c72b4a22cab82bb9dceaecf",
    is_wanted=lambda name: name.endswith(".parquet"),
    splits=_bizbench_splits,
)


def split_by_cookbook(items: Sequence[FinanceQuestion]) -> DataSplit:
    """Hold out about a tenth of the documents.

    Two reports may print the same passage, so a training row is dropped if a test row has the same prompt.
    """
    test = [item for item in items if is_held_out(item.document)]
    rest = [item for item in items if not is_held_out(item.document)]
    prompts = {item.prompt for item in test}
    dropped = [DroppedRow(item.id, "a test row has the same prompt") for item in rest if item.prompt in prompts]
    return _shuffled([item for item in rest if item.prompt not in prompts]), _shuffled(test), dropped


def split_by_official(items: Sequence[FinanceQuestion]) -> DataSplit:
    """Hold out the authors' test sets, and drop the training rows that share a question or a report with them."""
    test, training, dropped = [item for item in items if item.official_split == "test"], [], []
    reports = _reports(items)
    questions = {item.normalized for item in test}
    held = {name for item in test for name in reports[item.document]}
    for item in (item for item in items if item.official_split != "test"):
        if item.normalized in questions:
            dropped.append(DroppedRow(item.id, "a test row asks the same question"))
        elif reports[item.document] & held:
            dropped.append(DroppedRow(item.id, "a test row comes from the same report"))
        else:
            training.append(item)
    return _shuffled(training), _shuffled(test), dropped


def is_held_out(key: str) -> bool:
    """Apply the cookbook's rule, which holds out about a tenth of all keys."""
    return int.from_bytes(hashlib.sha256(key.encode(errors="replace")).digest()) % 10 == 0


def count_leaks(
    items: Sequence[FinanceQuestion], training: Sequence[FinanceQuestion], test: Sequence[FinanceQuestion]
) -> dict[str, int]:
    """Count the rows that make a test score look better than it should, by cause."""
    reports = _reports(items)
    questions = {item.normalized for item in training}
    seen = {name for item in training for name in reports[item.document]}
    return {
        "test rows whose question is also in training": sum(item.normalized in questions for item in test),
        "test rows whose report is also in training": sum(bool(reports[item.document] & seen) for item in test),
        "training rows from an official test set": sum(item.official_split == "test" for item in training),
        "test rows cut to their gold evidence": sum(item.cropped for item in test),
    }


def _reports(items: Sequence[FinanceQuestion]) -> dict[str, set[str]]:
    """Return the reports that each document comes from.

    BizBench names no reports. A passage is traced to a report if that is the only one of which TAT-DQA asks the same
    question.
    """
    sources = defaultdict(set)
    for item in (item for item in items if item.task.startswith("TAT-DQA")):
        sources[item.normalized].add(item.document)
    reports = {item.document: {item.document} for item in items}
    for item in (item for item in items if item.task == "CodeTAT-QA"):
        if len(sources[item.normalized]) == 1:
            reports[item.document] |= sources[item.normalized]
    return reports


def _shuffled(items: list[FinanceQuestion]) -> list[FinanceQuestion]:
    random.Random(1234).shuffle(items)
    return items
