"""Rows that are given in Python: a list of dicts, a `datasets.Dataset`, a DataFrame or an Arrow table.

They become JSON Lines, so they are read exactly as a file's rows are. Neither pandas nor datasets is imported.
"""

import base64
import hashlib
import io
import json
import math
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import date, time
from decimal import Decimal
from pathlib import Path
from typing import Any
from uuid import UUID

import numpy as np
from PIL import Image

from tunewright.config.spec import Spec, settings
from tunewright.data.columns import Columns
from tunewright.data.files import column_name
from tunewright.data.images import BASE64_IMAGE, split_page
from tunewright.data.readers import arrow_rows
from tunewright.data.videos import VIDEO_START
from tunewright.errors import DataError, TunewrightError
from tunewright.runs import atomic
from tunewright.runs.folder import GIVEN_ROWS, Run

Data = str | os.PathLike[str] | Iterable[Any]  # the name of a data set, or its rows
_IMAGE_KEYS = ("image", "images", "image_url", "video", "videos", "video_url")


@contextmanager
def with_data(spec: Spec, run: Run, data: Data | None, validation: Data | float | None = None) -> Iterator[Spec]:
    """Yield the spec with this data. Rows are saved in the run's folder, and stay there if the run begins with them."""
    folder = run.path.absolute() / GIVEN_ROWS
    before = {*folder.glob("*"), *filter(Path.exists, (folder, folder.parent))}
    saved: list[Path] = []
    try:
        for key, split, given in (("data.path", "train", data), ("data.validation", "validation", validation)):
            named = Path(str(settings(spec)[key]))
            if given is None and named.parent.name == GIVEN_ROWS and folder / named.name in before:
                given = folder / named.name  # the run may have moved since it saved them
            if isinstance(given, os.PathLike):
                spec = spec.updated({key: os.fspath(given)})
            elif isinstance(given, str | int | float):
                spec = spec.updated({key: given})
            elif given is not None:
                saved.append(_save(given, split, Columns.of(spec.data), folder))
                spec = spec.updated({key: saved[-1]})
        yield spec
    finally:
        with suppress(OSError, TunewrightError):
            used = (run.spec.data.path, run.spec.data.validation) if saved and run.exists() else ()
            for file in {*saved} - before:
                if str(file) not in used:
                    file.unlink()
            for made in (folder, folder.parent):
                if made not in before:
                    made.rmdir()  # which fails unless it is empty


@contextmanager
def with_temporary_data(spec: Spec, data: Data) -> Iterator[Spec]:
    with tempfile.TemporaryDirectory() as folder, with_data(spec, Run(folder), data) as spec:
        yield spec


def _save(data: Iterable[Any], split: str, columns: Columns, folder: Path) -> Path:
    """Write a file that is named by its content, so that every rank and every resume names the same one."""
    digest = hashlib.sha256()
    with atomic.writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(atomic.PARTIAL, dir=folder) as drafts:
            with (draft := Path(drafts, split)).open("wb") as stream:
                for row in plain_rows(data, split):
                    row = {key: _locate_images(value, column_name(key) in columns.media) for key, value in row.items()}
                    line = f"{json.dumps(row, ensure_ascii=False)}\n".encode(errors="backslashreplace")
                    stream.write(line)
                    digest.update(line)
            atomic.sync(draft)
            return draft.replace(folder / f"{split}-{digest.hexdigest()[:16]}.jsonl")


def _locate_images(value: Any, is_image: bool) -> Any:
    """Make the paths of images and videos absolute. They start from the current directory, not the saved file's."""
    if isinstance(value, list):
        return [_locate_images(item, is_image) for item in value]
    if isinstance(value, dict) and (is_image or value.get("type") in (*_IMAGE_KEYS, "input_image", "input_video")):
        return {key: item if key == "type" else _locate_images(item, True) for key, item in value.items()}
    if isinstance(value, dict) and ("role" in value or "from" in value):
        inner = [key for key in ("content", "value", *_IMAGE_KEYS) if key in value]
        return value | {key: _locate_images(value[key], key in _IMAGE_KEYS) for key in inner}
    is_file = is_image and isinstance(value, str) and os.path.isfile(split_page(value)[0])  # noqa: PTH113, which may raise
    return str(Path.cwd() / value) if is_file else value


def plain_rows(data: Iterable[Any], split: str) -> Iterator[dict[str, Any]]:
    """Yield each row with only JSON's types in it. Of a `DatasetDict`, the rows are those of `split`."""
    for number, row in enumerate(_rows_of(data, split), start=1):
        if not isinstance(row, Mapping):
            raise DataError(
                f"Row {number} is a {type(row).__name__}. Give each row as a dict, such as {{'text': ...}}."
            )
        plain = {}
        for name, value in row.items():
            try:
                plain[str(name)] = _plain(value)
            except (TypeError, RecursionError, OSError) as error:
                raise DataError(f"Row {number}, column {name!r}: {error}. Convert or remove that column.") from None
        yield plain


def _rows_of(data: Any, split: str) -> Iterable[Any]:
    if isinstance(data, Mapping):
        if not hasattr(data, "with_format"):
            raise DataError("The data is a dict. Give a list of dicts, one for each row, a Dataset or a DataFrame.")
        if split not in data:
            raise DataError(f"The data has no {split} split. Give one of its splits: {', '.join(data)}.")
        data = data[split]
    if hasattr(data, "itertuples"):  # pandas, whose columns' arrays keep each value's own type
        if data.columns.has_duplicates:
            raise DataError(f"Two columns are named {data.columns[data.columns.duplicated()][0]!r}. Rename one.")
        values = zip(*(column.array for _, column in data.items()), strict=True)
        return (dict(zip(data.columns, row, strict=True)) for row in values)
    if not hasattr(data, "__len__"):
        raise DataError(f"The data ({type(data).__name__}) has no length, and may never end. Give a list of its rows.")
    if hasattr(data, "with_format") and data.format["type"] != "custom":  # a Dataset, whose images stay encoded
        tables = data.with_format("arrow", data.format["columns"]).iter(256)
        return (row for table in tables for row in arrow_rows(table))
    if hasattr(data, "__arrow_c_stream__"):
        import pyarrow

        return (row for batch in pyarrow.table(data).to_batches(256) for row in arrow_rows(batch))
    return (data[index] for index in range(len(data))) if hasattr(data, "with_format") else data


def _plain(value: Any) -> Any:
    if value is None or type(value).__name__ in ("NAType", "NaTType"):
        return None
    if isinstance(value, str | int):
        return value
    if isinstance(value, float | np.floating):
        return None if math.isnan(value) else float(str(value))  # a float32's 0.1 stays 0.1
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim):
        return list(map(_plain, value))
    if isinstance(value, date | time | Decimal | UUID | os.PathLike):
        return str(value).removesuffix(" 00:00:00")  # pandas holds a date as its midnight
    if isinstance(value, Image.Image):
        (value.convert("RGB") if value.mode in ("CMYK", "YCbCr") else value).save(
            stream := io.BytesIO(), "PNG", exif=value.getexif()
        )
        value = stream.getvalue()
    if isinstance(value, bytes):
        encoded = base64.b64encode(value).decode()
        if VIDEO_START.match(value) or BASE64_IMAGE.fullmatch(encoded):
            return f"data:;base64,{encoded}"
    if hasattr(value, "tolist"):  # a NumPy scalar, or a tensor
        return _plain(value.tolist())
    raise TypeError(f"its {type(value).__name__} value is not text, a number, an image, or a list or dict of those")
