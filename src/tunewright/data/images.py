"""Locating and opening a row's images, including pages of PDFs, as a viewer would display them, and its videos.

An image's location is an absolute path or a `data:` URL, followed by `#page=N` if it is one page of a file. A video's
has `video:` before it, or `video@START+SIZE:` if it is part of a shard. A row's `images` hold both kinds, in order.
"""

import base64
import hashlib
import io
import re
import threading
import unicodedata
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from PIL import Image, ImageOps, UnidentifiedImageError

from tunewright.data.files import ConfinedFolder, ImageRoot, is_utf8
from tunewright.data.videos import DEFAULT_FRAMES, VIDEO_START, Video
from tunewright.errors import DataError

MAX_PIXELS, MAX_ROW_PIXELS, MAX_BYTES = 64_000_000, 128_000_000, 2**29
MAX_ROW_VIDEOS = 16
IMAGE_SUFFIX = re.compile(r"(?i)\.(png|jpe?g|jpe|jfif|webp|gif|bmp|tiff?|pdf)$")
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")
BASE64_IMAGE = re.compile(r"(?:iVBOR|/9j/|UklGR|R0lGOD|Qk|SUkq|TU0A|JVBER)[A-Za-z0-9+/\r\n]{60,}=*\s*")
_PAGE = re.compile(r"#page=(\d{1,9})$")
_FILE_KEYS = {"bytes", "path", "url", "detail"}  # of an object that stands for a file
_VIDEO = re.compile(r"video(?:@(\d+)\+(\d+))?:")
DPI = 150
_PDFIUM = threading.Lock()  # PDFium allows one call at a time, even for different files


warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # our own limit is lower


@dataclass(frozen=True)
class ShardVideo:
    """A video inside a shard, which is too large to put inline. No value in a row's file can stand for one."""

    shard: Path
    start: int
    size: int


def resolve_image(given: Any, folder: ImageRoot, page: Any = None, row_page: Any = None) -> str:
    """Return the location of an image as a row gives it. `row_page` applies only to formats that have pages."""
    if not isinstance(given := _as_text(given), str):
        raise DataError("an image must be a path, a file:// URL, base64 or bytes")
    name, number = split_page(given.strip())
    location = _locate(name, folder, "image")
    is_inline_pdf = location.startswith("data:") and ",JVBER" in location[:60]
    has_pages = is_inline_pdf or location.lower().endswith((".pdf", ".tif", ".tiff"))
    number = next((n for n in (number, page, row_page if has_pages else None) if n is not None), None)
    if number is not None and not re.fullmatch(r"\d{1,9}", digits := str(number).strip().removesuffix(".0")):
        raise DataError(f"the page {str(number)[:20]!r} is not a whole number")
    return location if number is None else f"{location}#page={digits}"


def resolve_video(given: Any, folder: ImageRoot) -> str:
    """Return the location of a video as a row gives it."""
    if isinstance(given, ShardVideo):
        return f"video@{given.start}+{given.size}:{given.shard.absolute()}"
    if isinstance(given, dict):
        refuse_video_options(given, _FILE_KEYS, "a video")
    if not isinstance(given := _as_text(given), str):
        raise DataError("a video must be one file, given as a path, a file:// or data: URL, or bytes")
    return f"video:{_locate(given.strip(), folder, 'video')}"


def refuse_video_options(given: dict[str, Any], read: set[str], what: str) -> None:
    """Refuse any other key than those that are `read`, such as a start time, which would be ignored."""
    if options := sorted(key for key in given.keys() - read if given[key] not in (None, "")):
        raise DataError(f'"{options[0][:40]}" is not supported in {what}; cut the file, or set data.video_frames')


def is_video(location: str) -> bool:
    return bool(_VIDEO.match(location))


def _as_text(given: Any) -> Any:
    if isinstance(given, dict):  # as the datasets library stores a file, or as OpenAI's API takes one
        given = given.get("bytes") or given.get("path") or given.get("url")
    return f"data:;base64,{base64.b64encode(given).decode()}" if isinstance(given, bytes) else given


def _locate(name: str, folder: ImageRoot, kind: str) -> str:
    location = _find(name, folder, kind)
    if "\0" in location or not is_utf8(name):
        raise DataError(f"the {kind}'s path holds a character that no file's name can")
    return f"./{location}" if is_video(location) else location  # a file's own name may begin like that


def _find(name: str, folder: ImageRoot, kind: str) -> str:
    if name.startswith("data:"):
        return name
    if name.lower().startswith(("http://", "https://")):
        raise DataError(f"{kind}s are not fetched from the web; download them and give their paths")
    if BASE64_IMAGE.fullmatch(name):
        return f"data:;base64,{name}"
    if isinstance(folder, ConfinedFolder):
        return folder.locate(path_spellings(name))
    if name.startswith("file://"):
        name = unquote(name.removeprefix("file://").removeprefix("localhost"))
    try:
        return str(next(filter(Path.exists, (folder / spelling for spelling in path_spellings(name))), folder / name))
    except OSError as error:
        raise DataError(f"cannot read the {kind} {name[:80]}: {error.strerror}") from None


def path_spellings(name: str) -> list[str]:
    """Return the ways a path may be spelled on disk. Windows uses backslashes, and macOS decomposes accents."""
    forward = name.replace("\\", "/")
    return [name, forward, unicodedata.normalize("NFC", forward), unicodedata.normalize("NFD", forward)]


def split_page(location: str) -> tuple[str, int | None]:
    found = _PAGE.search(location, max(0, len(location) - 20))
    return (location[: found.start()], int(found[1])) if found else (location, None)


def image_file(location: str) -> Path | None:
    """Return the file of an image or a video, or None if it is inline."""
    location = _without_kind(location)
    return None if location.startswith("data:") else Path(split_page(location)[0])


def image_bytes(location: str) -> bytes:
    """Return the stored bytes of an image or a video. For a page, that is the whole PDF."""
    try:
        if not (file := image_file(location)):
            return base64.b64decode(split_page(location)[0].partition(",")[2])
        part = _VIDEO.match(location)
        start, size = map(int, part.groups()) if part and part[1] else (0, file.stat().st_size)
        if size > MAX_BYTES or not file.is_file():
            raise DataError(f"{_describe(location)} is not a file of at most {MAX_BYTES // 2**20} MiB")
        with file.open("rb") as stream:
            stream.seek(start)
            return stream.read(size)
    except (OSError, ValueError) as error:
        raise DataError(f"cannot read {_describe(location)}: {getattr(error, 'strerror', None) or error}") from None


def open_images(locations: Sequence[str], video_frames: int | None = None) -> list[Image.Image | Video]:
    """Open all of a row's images, within a limit on their total pixels. Its videos are read only when they are used."""
    if sum(map(is_video, locations)) > MAX_ROW_VIDEOS:
        raise DataError(f"it has more than the limit of {MAX_ROW_VIDEOS} videos")
    images, pixels = list[Image.Image | Video](), 0
    for location in locations:
        if is_video(location):
            images.append(_video(location, video_frames or DEFAULT_FRAMES))
            continue
        images.append(image := open_image(location))
        if (pixels := pixels + image.width * image.height) > MAX_ROW_PIXELS:
            raise DataError(f"its images have more than the limit of {MAX_ROW_PIXELS:,} pixels together")
    return images


def open_image(location: str) -> Image.Image:
    """Open an image upright and in RGB, with transparent areas white. A video gives its first frame."""
    if is_video(location):
        (first,) = _video(location, 1).frames()
        return first.image
    content, page, name = image_bytes(location), split_page(location)[1], _describe(location)
    if content.lstrip().startswith(b"%PDF"):
        return _open_page(content, page, name)
    try:
        with Image.open(io.BytesIO(content), formats=_FORMATS) as stored:
            if page is not None:
                stored.seek(page - 1)  # a scanner's TIFF has pages too
            if stored.width * stored.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            image = ImageOps.exif_transpose(stored)
    except Image.DecompressionBombError:
        raise DataError(f"{name} has more than the limit of {MAX_PIXELS:,} pixels") from None
    except UnidentifiedImageError:
        remedy = "; if it is a video, give it as one" if VIDEO_START.match(content) else ""  # HEIC begins alike
        raise DataError(f"{name} is none of {', '.join(_FORMATS)} and PDF{remedy}") from None
    except EOFError:
        raise DataError(f"{name} has no such page") from None
    except Exception as error:  # a decoder, or damaged EXIF, may raise anything
        raise DataError(f"cannot read {name}: {error}") from None
    if image.mode in ("I", "F"):
        raise DataError(f"{name} has 32-bit values, whose black and white are unknown; save it with 8 or 16 bits")
    if image.mode.startswith("I;16"):  # converting would clip all but the darkest greys to white
        image = image.convert("I").point(lambda value: value * (1 / 257))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def thumbnail(place: str, size: tuple[int, int]) -> str:
    """Return the image as a `data:` URL, no larger than `size`."""
    image = open_image(place)
    image.thumbnail(size)
    image.save(encoded := io.BytesIO(), "WEBP")
    return f"data:image/webp;base64,{base64.b64encode(encoded.getvalue()).decode()}"


def pixel_digest(images: Iterable[Image.Image | Video]) -> str:
    """Hash the pixels without the images' sizes, as the fingerprints that runs have stored do."""
    digest = hashlib.sha256()
    for image in images:
        digest.update(image.digest if isinstance(image, Video) else image.tobytes())
    return digest.hexdigest()


def sized_digest(images: Sequence[Image.Image | Video]) -> str:
    """Hash the images for a prompt, in which the same pixels in another shape may get another answer."""
    return pixel_digest(images) + "".join(f" {one.width}x{one.height}" for one in images if not isinstance(one, Video))


def _video(location: str, frames: int) -> Video:
    return Video(partial(image_bytes, location), _describe(location), frames)


def _without_kind(location: str) -> str:
    return location[found.end() :] if (found := _VIDEO.match(location)) else location


def _describe(location: str) -> str:
    kind, place = "video" if is_video(location) else "image", _without_kind(location)
    return f"an inline {kind}" if place.startswith("data:") else f"the {kind} {place}"


# PDF


def _open_page(content: bytes, page: int | None, name: str) -> Image.Image:
    try:
        count = count_pages(content)
        if (page is None and count > 1) or (page is not None and not 1 <= page <= count):
            raise DataError(f"choose one of its pages, from 1 to {count}, as in report.pdf#page=1")
        return render_page(content, page or 1, MAX_PIXELS)
    except DataError as error:
        raise DataError(f"{name}: {error}") from None


def count_pages(pdf: bytes) -> int:
    with _open_pdf(pdf, "the PDF is damaged or locked") as document:
        return len(document)


def render_page(pdf: bytes, number: int, max_pixels: int) -> Image.Image:
    """Draw a page of a PDF, counting from 1. Form fields are drawn with their values."""
    with _open_pdf(pdf, f"page {number} cannot be drawn") as document:
        document.init_forms()
        page, scale = document[number - 1], DPI / 72
        if page.get_width() * page.get_height() * scale**2 > max_pixels:
            raise DataError(f"page {number} has more than the limit of {max_pixels:,} pixels")
        # The library rounds sizes up, which would give a Letter page 1,651 rows.
        bitmap = page.render(scale=scale * (1 - 1e-9))
        image = bitmap.to_pil().convert("RGB")
        bitmap.close()
        return image


@contextmanager
def _open_pdf(pdf: bytes, failure: str) -> Iterator[Any]:
    import pypdfium2

    try:
        with _PDFIUM, pypdfium2.PdfDocument(pdf) as document:
            yield document
    except (pypdfium2.PdfiumError, ValueError) as error:
        raise DataError(f"{failure}: {error}") from None
