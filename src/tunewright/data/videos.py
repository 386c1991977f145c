"""Choosing and decoding a video's frames with PyAV, within limits that are checked before anything is decoded.

FFmpeg is given only the video's bytes, and neither a protocol nor a playlist format with which to open anything else.
"""

import hashlib
import io
import re
import struct
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from itertools import count
from types import SimpleNamespace
from typing import Any, NamedTuple

from PIL.GifImagePlugin import GifImageFile
from PIL.Image import Image, Transpose

from tunewright.errors import DataError

DEFAULT_FRAMES = 8  # as in Megatron-Bridge
MAX_SECONDS, MAX_FRAMES, MAX_FRAME_PIXELS, MAX_DECODED_PIXELS = 3600, 216_000, 4096**2, 40_000_000_000
MAX_ASPECT = 32  # a thinner frame would exceed its budget of patches
VIDEO_SUFFIX = re.compile(r"(?i)\.(mp4|m4v|mov|mkv|webm|avi|mpe?g|m2ts|flv|wmv)$")  # .ts is also TypeScript
VIDEO_START = re.compile(  # MP4, Matroska, AVI, WMV, FLV, and MPEG's program and transport streams
    rb"(?s)....ftyp|\x1aE\xdf\xa3|RIFF....AVI |0&\xb2u|FLV\x01|\0\0\x01\xba|(G.{187}){3}|(....G.{187}){3}"
)
_FORMATS = "MP4, MOV, MKV, WebM, AVI, MPEG, FLV, WMV and GIF"
_DAMAGED = "is damaged or cut short"
_TIMED = ("mov", "matroska")  # FFmpeg's names for the formats that store when each frame is shown
_STREAMED = ("mpeg", "mpegts", "asf")  # those in which only the decoder may notice that a frame lacks its end
_TS_PACKETS = {188: 0, 192: 0, 204: 16}  # each size, and how far before such a packet FFmpeg says that it starts
_CONFINED = {
    "format_whitelist": ",".join([*_TIMED, "avi", "mpeg", "mpegts", "flv", "asf", "gif"]),
    "protocol_whitelist": "none",
}
_DECODING = {"max_pixels": str(2 * MAX_FRAME_PIXELS)}  # whatever the header claims, with room for a decoder's padding


class Frame(NamedTuple):
    number: int  # among all of the video's, from 0
    seconds: float  # after the first
    rate: float  # the frames per second that the video's header states
    image: Image


class Outline(NamedTuple):
    """What a prompt's tokens depend on."""

    numbers: tuple[int, ...]  # of the chosen frames
    seconds: tuple[float, ...]
    rate: float | None  # None if their times do not follow the header's rate, as in a screen recording
    size: tuple[int, int]  # the width and the height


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
    def outline(self) -> Outline:
        """Decoding the chosen frames also finds any damage that would stop training."""
        numbers, seconds, (rate, *_), sizes = zip(*((*one[:3], one.image.size) for one in self.frames()), strict=True)
        is_steady = all(abs(time * rate - number) < 1.5 for number, time in zip(numbers, seconds, strict=True))
        return Outline(numbers, seconds, rate if is_steady else None, sizes[0])

    def frames(self) -> Iterator[Frame]:
        """Yield evenly spaced frames, as a player shows them. transformers takes the same for `num_frames`."""
        with _opened(content := self.read(), self.name) as container:
            stream = _picture_stream(container)
            packets, seconds = _packets(container, stream)
            _check_end(content, container, stream, packets, seconds)
            if container.format.name == "gif":
                del packets[_count_gif_frames(content) :]  # FFmpeg takes a closing comment for one more
            rate = float(stream.average_rate or stream.guessed_rate)
            is_timed = container.format.name.startswith(_TIMED)
            times = _times(container.format.name, packets, 1 / (rate * stream.time_base))
            order = times if is_timed else range(len(times))
            for number, frame in _decode(stream.codec_context, packets, order, self.most):
                seconds = float((times[number] - times[0]) * stream.time_base)
                yield Frame(number, seconds, rate, _as_shown(frame, _square_size(stream)))
            if container.format.name in _STREAMED and _is_last_frame_broken(stream.codec_context, packets):
                raise DataError(f"{_DAMAGED}: its last frame is incomplete")


@contextmanager
def _opened(content: bytes, name: str) -> Iterator[Any]:
    import av

    try:
        container = _open(io.BytesIO(content))
    except (av.FFmpegError, OSError, ValueError):
        raise DataError(f"{name} is damaged, or is none of {_FORMATS}") from None
    try:
        with container:
            yield container
    except DataError as error:
        raise DataError(f"{name} {error}") from None
    except Exception as error:  # a damaged file may fail anywhere in PyAV
        raise DataError(f"cannot decode {name}: {getattr(error, 'strerror', None) or error}") from None


def _open(file: Any) -> Any:
    import av

    return av.open(file, "r", options=_CONFINED | _DECODING, metadata_errors="ignore")


def _picture_stream(container: Any) -> Any:
    """Return the first video stream that is not cover art, if its header is within the limits."""
    streams = (one for one in container.streams.video if not one.disposition & one.disposition.attached_pic)
    if (stream := next(streams, None)) is None:
        raise DataError("has no pictures" if container.streams.audio else _DAMAGED)
    if stream.codec_context is None:
        raise DataError("is in a codec that PyAV cannot decode; convert it to H.264")
    if not 0 < stream.width * stream.height <= MAX_FRAME_PIXELS:
        raise DataError(f"has frames of no known size, or of more than the limit of {MAX_FRAME_PIXELS:,} pixels")
    if max(size := _square_size(stream)) > MAX_ASPECT * min(size):
        raise DataError(f"is too thin: one side is more than the limit of {MAX_ASPECT} times the other")
    _check_length(_stated_seconds(container, stream), stream.frames)
    stream.codec_context.options, stream.codec_context.thread_count = dict(_DECODING), 1  # rows have a thread each
    return stream


def _square_size(stream: Any) -> tuple[int, int]:
    """Return the size at which pixels are square, which on a DVD they are not. No side grows."""
    aspect = Fraction(stream.sample_aspect_ratio or 1)
    return round(stream.width * min(1, aspect)), round(stream.height / max(1, aspect))


def _as_shown(frame: Any, size: tuple[int, int]) -> Image:
    """Return the frame in RGB, turned and mirrored as its display matrix says."""
    image: Image = frame.to_image().resize(size)
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return image
    a, b, _, c, d = struct.unpack_from("5i", matrix)  # the pixel at (x, y) is shown at (a x + c y, b x + d y)
    if abs(b) > abs(a):
        image, a, d = image.transpose(Transpose.TRANSPOSE), c, b
    image = image.transpose(Transpose.FLIP_LEFT_RIGHT) if a < 0 else image
    return image.transpose(Transpose.FLIP_TOP_BOTTOM) if d < 0 else image


def _stated_seconds(container: Any, stream: Any) -> float:
    """Return the header's duration. Some formats count it from 0, and FFmpeg shortens an AVI's to what is left."""
    if container.format.name == "avi":
        return float(stream.frames * stream.time_base)
    return float((container.duration or 0) - max(container.start_time or 0, 0)) / 1e6


def _check_length(seconds: float, frames: int) -> None:
    if seconds > MAX_SECONDS or frames > MAX_FRAMES:
        raise DataError(f"is over the limit of {MAX_SECONDS // 60} minutes or {MAX_FRAMES:,} frames; cut it into clips")


def _packets(container: Any, stream: Any) -> tuple[list[Any], float]:
    """Return the stream's encoded frames and the file's length in seconds, which a header may lack or have wrong."""
    packets, start, seconds = [], (container.start_time or 0) / 1e6, 0.0
    for packet in container.demux():
        if packet.pts is not None:
            seconds = max(seconds, float((packet.pts + (packet.duration or 0)) * packet.time_base) - start)
        if packet.size and packet.stream is stream:
            packets.append(packet)
        _check_length(seconds, len(packets))
    if not packets:
        raise DataError(_DAMAGED)
    return packets, seconds


def _check_end(content: bytes, container: Any, stream: Any, packets: Sequence[Any], seconds: float) -> None:
    """Refuse a file whose packets show that it lacks its end. An MPEG stream states no length to compare them with."""
    name, stated, slack = container.format.name, _stated_seconds(container, stream), 1
    if name == "asf":  # FFmpeg hides the duration of a file whose size is not the header's, unless it cannot seek
        with _open(SimpleNamespace(read=io.BytesIO(content).read)) as piped:
            if piped.streams[stream.index].duration not in (None, stream.duration):
                stated, slack = _stated_seconds(piped, stream), 0
    last_frame = seconds / max(1, len(packets) - 1)  # for which some formats give no duration
    if seconds + last_frame < stated - slack:
        raise DataError(f"{_DAMAGED}: it ends after {seconds:.1f} of the {stated:.1f} seconds that its header states")
    if name == "mpegts":
        starts = [packet.pos for packet in packets if packet.pos is not None][-4:]
        if not any(all((len(content) - at) % size == lead for at in starts) for size, lead in _TS_PACKETS.items()):
            raise DataError(f"{_DAMAGED}: it ends in the middle of an MPEG-TS packet")
    if any(one.is_corrupt for one in packets):
        raise DataError(f"{_DAMAGED}: a frame is incomplete")


def _count_gif_frames(content: bytes) -> int:
    """Have Pillow skip from frame to frame. It stops at the trailer, so it reads past the end only if there is none."""

    class Whole(io.BytesIO):
        def read(self, size: int | None = -1) -> bytes:
            if len(found := super().read(size)) < (size or 0):
                raise DataError(f"{_DAMAGED}: it lacks the trailer that ends a GIF")
            return found

    return GifImageFile(Whole(content)).n_frames


def _is_last_frame_broken(decoder: Any, packets: Sequence[Any]) -> bool:
    """Decode from the last keyframe but one, since frames after the last may refer to those before it."""
    import av

    start = [0, 0, *(at for at, one in enumerate(packets) if one.is_keyframe)][-2]
    decoder.flush_buffers()
    for packet in packets[start:-1]:
        if (len(packets) - start) * decoder.width * decoder.height > MAX_DECODED_PIXELS:
            return False
        with suppress(av.InvalidDataError):
            decoder.decode(packet)
    try:
        return any(frame.is_corrupt for packet in (packets[-1], None) for frame in decoder.decode(packet))
    except av.InvalidDataError:
        return True


def _times(format_name: str, packets: Sequence[Any], interval: float) -> list[float]:
    """Return when each frame is shown, in the stream's units. Trimming a file may leave frames that are not shown."""
    shown = [packet for packet in packets if not packet.is_discard]
    if format_name.startswith(_TIMED):
        times = sorted(packet.pts for packet in shown if packet.pts is not None)
    elif format_name.startswith("mpeg") or any(packet.dts is None for packet in shown):  # MPEG's are partly guesses
        times = [number * interval for number in range(len(shown))]
    else:
        times = sorted(packet.dts for packet in shown)
    if not times:
        raise DataError(_DAMAGED)
    return times


def _decode(decoder: Any, packets: Sequence[Any], times: Sequence[float], most: int) -> Iterator[tuple[int, Any]]:
    """Yield the chosen frames with their numbers. Decoding skips to the keyframe before each, if that has a time.

    `times` are those of the frames that are shown, or just a `range` if the format does not store them.
    """
    is_timed = not isinstance(times, range)
    keys = [0, *(at for at, one in enumerate(packets) if at and is_timed and one.is_keyframe and one.pts is not None)]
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
        timed = ((frame.pts if is_timed else order, frame) for order, frame in frames)
        return next((frame for time, frame in timed if time is not None and time >= times[number]), None)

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
