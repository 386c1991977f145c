"""TAT-DQA: questions on pages of annual reports. Its zips are read in place, and never extracted."""

import json
import re
import zlib
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any
from zipfile import BadZipFile, ZipFile

from PIL import Image

from tunewright.cookbook.dataprep import evidence
from tunewright.cookbook.dataprep.items import Dropped, Item
from tunewright.cookbook.dataprep.recipe import Progress
from tunewright.data import pdf
from tunewright.data.files.reader import read_file
from tunewright.data.files.record import check_unzipped_size
from tunewright.data.images import MAX_BYTES, MAX_PIXELS
from tunewright.data.threads import in_order
from tunewright.errors import DataError
from tunewright.runs import atomic

NAME, REVISION = "next-tat/TAT-DQA", "bc46208b22f0bfe47152c98fd0938d238ce868c2"
FILES = {
    split: (f"tatdqa_dataset_{questions}.json", f"tatdqa_docs_{split}.zip")
    for split, questions in (("train", "train"), ("dev", "dev"), ("test", "test_gold"))
}

_READ = "Read the answer off the image, exactly as it is printed."
_CALCULATE = "Calculate or count from this evidence."
_FROM_PAGES = "Answer from the pages. Quote their wording, or calculate or count, as the question requires."
_MALFORMED = (KeyError, TypeError, IndexError, AttributeError, ValueError, ZeroDivisionError, RecursionError)


def is_wanted(name: str) -> bool:
    return any(name in pair for pair in FILES.values())


def absent_splits(folder: Path) -> list[str]:
    return [split for split, (questions, _) in FILES.items() if not (folder / questions).exists()]


def local_files(folder: Path) -> list[Path]:
    """A copy may hold only some of the splits."""
    files = [folder / name for split, pair in FILES.items() if split not in absent_splits(folder) for name in pair]
    if not files:
        raise DataError(f"{folder} is not a copy of {NAME}: it has no tatdqa_dataset_*.json with answers.")
    if lacking := [file.name for file in files if not file.exists()]:
        raise DataError(f"{folder} lacks {lacking[0]}, which holds the pages for its questions.")
    return files


def read(folder: Path, out: Path, whole_pages: bool, progress: Progress) -> Iterator[Item | Dropped]:
    """Images go to `out`/images. One that is there already is kept."""
    with ExitStack() as stack:
        documents = []
        for split, (questions, pages) in FILES.items():
            if (folder / questions).exists():
                archive = stack.enter_context(_open_zip(folder / pages))
                documents += [(entry, split, archive) for entry in _entries(folder / questions)]
        results = in_order(lambda document: _Document(*document, out).items(whole_pages), documents)
        for done, items in enumerate(results, start=1):
            progress("TAT-DQA documents", done, len(documents))
            yield from items


def _entries(file: Path) -> Iterator[dict[str, Any]]:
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


class _Document:
    def __init__(self, entry: dict[str, Any], split: str, archive: ZipFile, out: Path) -> None:
        self._doc, self._questions = entry["doc"], entry["questions"]
        self._split, self._archive, self._out = split, archive, out
        self._drawn: dict[int, Image.Image] = {}

    def items(self, whole_pages: bool) -> list[Item | Dropped]:
        names = [f"tatdqa:{question.get('uid')}" for question in self._questions]
        try:
            self._ocr, self._pdf = json.loads(self._member("json"))["pages"], self._member("pdf")
            self._page_count = pdf.count_pages(self._pdf)
        except (DataError, *_MALFORMED) as error:
            return [_dropped(name, error) for name in names]
        results: list[Item | Dropped] = []
        for name, question in zip(names, self._questions, strict=True):
            try:
                item = self._item(name, question)
                results.append(self._on_whole_pages(item) if whole_pages else self._on_band(item, question))
            except (DataError, *_MALFORMED) as error:
                results.append(_dropped(name, error))
        return results

    def _item(self, name: str, question: evidence.Question) -> Item:
        if question["answer"] in (None, "", []) or not question["question"].strip():
            raise DataError("its question or its answer is empty")
        return Item(
            id=name,
            task=f"TAT-DQA/{question['answer_type']}",
            official=self._split,
            document=str(self._doc["source"]),
            question=question["question"].strip(),
            request=_READ,
            trace=evidence.trace(question),
            answer=evidence.answer_text(question),
        )

    def _on_band(self, item: Item, question: evidence.Question) -> Item:
        number = max(1, int(self._doc["page"]))
        sheet = self._ocr[min(number, len(self._ocr)) - 1]
        (top, bottom), height = evidence.band(sheet, question), sheet["bbox"][3]
        missing = evidence.marked_blocks(question) - {block["uuid"] for block in sheet["blocks"]}
        item = replace(item, cropped=True, evidence_missing=bool(missing))
        if question["answer_type"] in ("arithmetic", "count"):
            return replace(item, request=f"{_CALCULATE}\n\n{evidence.band_text(sheet, top, bottom)}")
        return replace(item, images=(self._saved(question["uid"], number, top, bottom, height),))

    def _on_whole_pages(self, item: Item) -> Item:
        """Nothing that the model is given depends on the answer: not the pages, the request or the task's name."""
        images = tuple(self._saved(f"{self._doc['uid']}_{n}", n, 0, 1, 1) for n in range(1, self._page_count + 1))
        return replace(item, request=_FROM_PAGES, images=images, heading="TAT-DQA")

    def _saved(self, stem: str, number: int, top: float, bottom: float, height: float) -> str:
        """The name of a band of a page that is `height` high."""
        if not re.fullmatch(r"[0-9A-Za-z][\w-]{0,99}", stem):
            raise DataError("its uid is not fit for a file's name")
        if (self._out / (name := f"images/{stem}.png")).exists():
            return name
        if number not in self._drawn:
            self._drawn[number] = pdf.render_page(self._pdf, min(number, self._page_count), MAX_PIXELS)
        page = self._drawn[number]
        crop = page.crop((0, round(top * page.height / height), page.width, round(bottom * page.height / height)))
        with atomic.staged(self._out / name) as draft:
            crop.save(draft, "PNG")
            atomic.sync(draft)
        return name

    def _member(self, suffix: str) -> bytes:
        name = f"{self._split}/{self._doc['uid']}.{suffix}"
        try:
            member = self._archive.getinfo(name)
            check_unzipped_size(member.file_size, member.compress_size, name)
            if member.file_size > MAX_BYTES:
                raise DataError(f"{name} is larger than the limit of {MAX_BYTES // 2**20} MiB")
            with self._archive.open(member) as stream:
                return stream.read(member.file_size + 1)  # never more than it declared
        except KeyError:
            raise DataError("its document is not in the zip") from None
        except (BadZipFile, zlib.error, EOFError, RuntimeError, OSError) as error:
            raise DataError(f"its document cannot be unzipped ({error})") from None


def _dropped(name: str, error: Exception) -> Dropped:
    return Dropped(name, str(error) if isinstance(error, DataError) else f"it is malformed ({error!r})")
