"""Images, as the person who made the row sees them."""

import base64
import hashlib
import io
import warnings
from collections.abc import Iterable
from pathlib import Path
from urllib.parse import unquote, urlsplit

from PIL import Image, ImageOps, UnidentifiedImageError

from tunewright.errors import DataError

MAX_PIXELS = 64_000_000
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")


def resolve_image(place: str, folder: Path) -> str:
    """An absolute path, or a `data:` URL."""
    if place.startswith("data:"):
        return place
    if place.startswith(("http://", "https://")):
        raise DataError("images are not fetched from the web; download them and give their paths")
    if place.startswith("file://"):
        return unquote(urlsplit(place).path)
    path = folder / place
    return str(folder / place.replace("\\", "/") if "\\" in place and not path.exists() else path)


def pixel_digest(images: Iterable[Image.Image]) -> str:
    return hashlib.sha256(b"".join(image.tobytes() for image in images)).hexdigest()


def open_image(place: str) -> Image.Image:
    """Upright and in RGB, with transparent areas white."""
    inline = place.startswith("data:")
    name = "an inline image" if inline else f"the image {place}"
    try:
        file = io.BytesIO(base64.b64decode(place.partition(",")[2])) if inline else Path(place)
        with warnings.catch_warnings(action="ignore"), Image.open(file, formats=_FORMATS) as stored:
            if stored.width * stored.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            image = ImageOps.exif_transpose(stored)
    except Image.DecompressionBombError:
        raise DataError(f"{name} has more than the limit of {MAX_PIXELS:,} pixels") from None
    except UnidentifiedImageError:
        raise DataError(f"{name} is none of {', '.join(_FORMATS)}") from None
    except (OSError, ValueError, SyntaxError) as error:
        raise DataError(f"cannot read {name}: {getattr(error, 'strerror', None) or error}") from None
    if image.mode.startswith("I;16"):  # converting would clip all but the darkest greys to white
        image = image.convert("I").point(lambda value: value * (1 / 257))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
