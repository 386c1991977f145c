"""Choosing and decoding a video's frames with PyAV, within limits that are checked before anything is decoded.

FFmpeg is given only the video's bytes, and neither a protocol nor a playlist format with which to open anything else.
"""

import hashlib
import io
import re
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from typing import Any, NamedTuple

from PIL.Image import Image

from tunewright.errors import DataError

DEFAULT_FRAMES = 8  # as in Megatron-Bridge
MAX_SECONDS, MAX_FRAMES, MAX_FRAME_PIXELS, MAX_DECODED_PIXELS = 3600, 216_000, 4096**2, 40_000_000_000
MAX_ASPECT = 32  # a thinner frame would exceed its budget of patches
VIDEO_SUFFIX = re.compile(r"(?i)\.(mp4|m4v|mov|mkv|webm|avi|mpe?g|flv|wmv)$")
VIDEO_START = re.compile(rb"(?s)....ftyp|\x1aE\xdf\xa3|RIFF....AVI ")
_FORMATS = "MP4, MOV, MKV, WebM, AVI, MPEG, FLV, WMV and GIF"
_TIMED = ("mov", "matroska")  # FFmpeg's names for the formats that store when each frame is shown
_CONFINED = {
    "format_whitelist": ",".join([*_TIMED, "avi", "mpeg", "mpegts", "flv", "asf", "gif"]),
    "protocol_whitelist": "none",
}
_DECODING = {"max_pixels": str(2 * MAX_FRAME_PIXELS)}  # whatever the header claims, with room for a decoder's padding


class Frame(NamedTuple):
    number: int  # among all of the video's, from 0
    rate: float  # the video's frames per second
    image: Image


@dataclass(frozen=True)
class Video:
    """A row's video, of which `most` frames are shown at most. Only its hash and its outline stay in memory."""

    read: Callable[[], bytes]
    name: str  # for messages
    most: int

    @cached_property
    def digest(self) -> bytes:
        """A hash of the file. Decoded pixels would not do, since they may differ from one machine to another."""
        return hashlib.sha256(self.read()).digest()

    @cached_property
    def outline(self) -> tuple[list[int], float, tuple[int, int]]:
        """The chosen frames' numbers, the frame rate, and the width and height. Decoding them all finds any damage."""
        numbers, rates, sizes = zip(*((one.number, one.rate, one.image.size) for one in self.frames()), strict=True)
        return list(numbers), rates[0], sizes[0]

    def frames(self) -> Iterator[Frame]:
        """Yield evenly spaced frames, upright and in RGB. They are those that transformers takes for `num_frames`."""
        with _opened(self.read(), self.name) as container:
            stream = _picture_stream(container)
            packets, rate = _packets(container, stream), float(stream.average_rate or stream.guessed_rate)
            is_timed = container.format.name.startswith(_TIMED)
            for number, frame in _decode(stream.codec_context, packets, self.most, is_timed):
                yield Frame(number, rate, frame.to_image().rotate(frame.rotation, expand=True))


@contextmanager
def _opened(content: bytes, name: str) -> Iterator[Any]:
    import av

    try:
        container = av.open(io.BytesIO(content), "r", options=_CONFINED | _DECODING, metadata_errors="ignore")
    except (av.FFmpegError, OSError, ValueError):
        raise DataError(f"{name} is damaged, or is none of {_FORMATS}") from None
    try:
        with container:
            yield container
    except DataError as error:
        raise DataError(f"{name} {error}") from None
    except Exception as error:  # a damaged file may fail anywhere in PyAV
        raise DataError(f"cannot decode {name}: {getattr(error, 'strerror', None) or error}") from None


def _picture_stream(container: Any) -> Any:
    """Return the first video stream that is not cover art, if its header is within the limits."""
    streams = (one for one in container.streams.video if not one.disposition & one.disposition.attached_pic)
    if (stream := next(streams, None)) is None:
        raise DataError("has no pictures")
    if stream.codec_context is None:
        raise DataError("is in a codec that PyAV cannot decode; convert it to H.264")
    if not 0 < stream.width * stream.height <= MAX_FRAME_PIXELS:
        raise DataError(f"has frames of no known size, or of more than the limit of {MAX_FRAME_PIXELS:,} pixels")
    if max(stream.width, stream.height) > MAX_ASPECT * min(stream.width, stream.height):
        raise DataError(f"is too thin: one side is more than the limit of {MAX_ASPECT} times the other")
    _check_length((container.duration or 0) / 1e6, stream.frames)
    stream.codec_context.options, stream.codec_context.thread_count = dict(_DECODING), 1  # rows have a thread each
    return stream


def _check_length(seconds: float, frames: int) -> None:
    if seconds > MAX_SECONDS or frames > MAX_FRAMES:
        raise DataError(f"is over the limit of {MAX_SECONDS // 60} minutes or {MAX_FRAMES:,} frames; cut it into clips")


def _packets(container: Any, stream: Any) -> list[Any]:
    """Return the stream's encoded frames. They are counted, since a header may lack their number or be wrong."""
    packets, start, seconds = [], (container.start_time or 0) / 1e6, 0.0
    for packet in container.demux():
        if packet.pts is not None:
            seconds = max(seconds, float((packet.pts + (packet.duration or 0)) * packet.time_base) - start)
        if packet.size and packet.stream is stream:
            packets.append(packet)
        _check_length(seconds, len(packets))
    stated = (container.duration or 0) / 1e6 - max(start, 0)  # some formats count it from 0
    if (
        all(packet.is_discard for packet in packets)
        or seconds < stated - 1
        or any(packet.is_corrupt for packet in packets)
    ):
        raise DataError("is damaged or cut short")
    return packets


def _decode(decoder: Any, packets: Sequence[Any], most: int, is_timed: bool) -> Iterator[tuple[int, Any]]:
    """Yield the chosen frames with their numbers. If `is_timed`, decoding skips to the keyframe before each."""
    shown = [packet for packet in packets if not packet.is_discard]  # trimming an MP4 may leave others in it
    times = sorted(packet.pts for packet in shown) if is_timed else range(len(shown))
    keys = [0, *(at for at, packet in enumerate(packets) if at and is_timed and packet.is_keyframe)]
    chosen = min(most, len(times))
    numbers = [step * len(times) // chosen for step in range(chosen)]
    starts = [bisect_right(keys, times[number], 1, key=lambda at: packets[at].pts) - 1 for number in numbers]
    size, spent = (decoder.width, decoder.height), count(1)

    def check_work(frames: int) -> None:
        if frames * size[0] * size[1] > MAX_DECODED_PIXELS:
            raise DataError(
                f"needs more than the limit of {MAX_DECODED_PIXELS:,} pixels decoded; "
                "save it as an MP4 with a keyframe every few seconds, or with smaller frames"
            )

    def frames_from(key: int) -> Iterator[Any]:
        decoder.flush_buffers()
        for packet in [*packets[keys[key] :], None]:
            check_work(next(spent))  # in case the file's times belie the estimate
            for frame in decoder.decode(packet):
                if (frame.width, frame.height) != size:
                    raise DataError("changes the size of its frames; save it with one size")
                yield frame

    def first_at(number: int, frames: Iterator[tuple[int, Any]]) -> Any:
        return next((frame for order, frame in frames if (frame.pts if is_timed else order) >= times[number]), None)

    check_work(sum(last + 1 - keys[key] for key, last in dict(zip(starts, numbers, strict=True)).items()))
    for step, (number, key) in enumerate(zip(numbers, starts, strict=True)):
        if not step or key != starts[step - 1]:
            frames = enumerate(frames_from(key))
        frame = first_at(number, frames)
        if key and (frame is None or frame.pts != times[number]):  # intra refresh needs several frames for a picture
            frame = first_at(number, frames := enumerate(frames_from(key - 1)))
        if frame is None or frame.is_corrupt:
            raise DataError(f"is damaged at frame {number + 1:,}")
        yield number, frame
