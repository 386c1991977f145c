"""Reading videos: the frames, the limits, rows and shards."""

import base64
import ctypes
import io
import json
import os
import socket
from fractions import Fraction
from types import SimpleNamespace

import av
import numpy as np
import pyarrow.parquet
import pytest
import webdataset
import yaml
from PIL import Image, ImageOps

import tunewright
from tunewright.cookbook.rows import write_rows
from tunewright.data import images, videos
from tunewright.data.columns import Columns
from tunewright.data.dataset import fingerprint, read_examples
from tunewright.data.encoder import Encoder
from tunewright.data.files import ConfinedFolder
from tunewright.data.images import open_image, open_images, resolve_video
from tunewright.data.loader import read_data
from tunewright.data.schemas import parse_row
from tunewright.errors import DataError, SpecError

from support import tiny
from support.videos import video_row, write_video

SMALL = "data.image_tokens=16"


def frames_of(file, count=8):
    (video,) = open_images([resolve_video(file.name, file.parent)], count)
    return list(video.frames())


def outline_of(file):
    return open_images([resolve_video(file.name, file.parent)])[0].outline


def assert_same_as_playing(file, count):
    with av.open(file) as container:
        played = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
    found, count = frames_of(file, count), min(count, len(played))
    assert [frame.number for frame in found] == (np.arange(count) * len(played) // count).tolist()
    assert all(np.array_equal(frame.image, played[frame.number]) for frame in found)
    return played


@pytest.mark.parametrize(
    ("name", "codec", "options"),
    [
        ("a.mp4", "libx264", {"g": 7, "bf": 3}),
        ("open.mp4", "libx264", {"g": 9, "bf": 3, "x264-params": "open-gop=1:b-adapt=0"}),
        ("refresh.mp4", "libx264", {"g": 9, "intra-refresh": 1}),
        ("fragments.mp4", "libx264", {"g": 7, "movflags": "frag_keyframe+empty_moov"}),
        ("a.mov", "libx265", {"x265-params": "keyint=9:min-keyint=9:log-level=none"}),
        ("a.mkv", "libx264", {"g": 7}),
        ("8.webm", "libvpx", {"g": 7}),
        ("9.webm", "libvpx-vp9", {"g": 7}),
        ("a.avi", "mpeg4", {"bf": 2}),
        ("h264.avi", "libx264", {"g": 7, "bf": 3}),
        ("a.mpg", "mpeg2video", {"bf": 2}),
        ("a.ts", "libx264", {}),
        ("a.flv", "flv", {}),
        ("a.wmv", "wmv2", {}),
        ("a.gif", "gif", {}),
    ],
)
def test_the_chosen_frames_are_those_of_playing_it_from_the_start(tmp_path, name, codec, options):
    file = write_video(tmp_path / name, 47, codec=codec, rate=25, **options)
    for count in (1, 5, 20, 100):
        assert len(assert_same_as_playing(file, count)) == 47
    assert outline_of(file).rate == 25 and frames_of(file, 47)[-1].seconds == pytest.approx(46 / 25)


@pytest.mark.parametrize(
    ("name", "codec", "rate"),
    [("a.mp4", "libx264", 30), ("a.mkv", "libx264", 30), ("browser.webm", "libvpx", 1000), ("a.gif", "gif", 30)],
)
def test_a_recording_without_a_steady_rate_has_its_frames_own_times(checkpoint, tmp_path, name, codec, rate):
    file = write_video(tmp_path / name, 8, codec=codec, rate=rate, times=[0, 40, 80, 120, 2000, 2040, 9500, 9540])
    with av.open(file) as container:
        assert outline_of(file).seconds == pytest.approx([frame.time for frame in container.decode(video=0)])
    rows = write_rows(tmp_path / "rows.jsonl", [video_row("Q", "A", file)])
    vision = Encoder(checkpoint("vision"), tiny.spec_for(checkpoint("vision"), rows).data).vision
    labels = vision._labels(*open_images([resolve_video(name, tmp_path)]))
    assert labels[-1] == "Frame 7 sampled at 9.50 seconds and frame 8 sampled at 9.54 seconds: "


@pytest.mark.parametrize(
    ("name", "codec", "options"),
    [
        ("late.mkv", "libx264", {"times": range(5_000_000, 5_001_000, 40), "rate": 25}),
        ("slides.flv", "flv", {"rate": Fraction(1, 5)}),
        ("slides.wmv", "wmv2", {"rate": Fraction(1, 5)}),
    ],
)
def test_a_late_start_or_a_long_last_frame_is_no_fault(tmp_path, name, codec, options):
    file = write_video(tmp_path / name, 5, codec=codec, **options)
    assert len(assert_same_as_playing(file, 8)) == 5
    assert outline_of(file).seconds == pytest.approx([n / options["rate"] for n in range(5)])


def test_a_clip_that_was_copied_from_an_open_group_of_pictures(tmp_path):
    """Its first keyframe is followed by frames from before it, which Matroska stores without a time."""
    options = {"g": 10, "bf": 3, "x264-params": "open-gop=1:b-adapt=0:scenecut=0"}
    with av.open(write_video(tmp_path / "a.mp4", 40, **options)) as whole, av.open(tmp_path / "cut.mkv", "w") as cut:
        stream = cut.add_stream_from_template(whole.streams.video[0])
        packets = [packet for packet in whole.demux() if packet.size]
        start = [at for at, packet in enumerate(packets) if packet.is_keyframe][1]
        shift = packets[start].pts
        assert packets[start + 1].pts < shift
        for packet in packets[start:]:
            packet.pts, packet.dts, packet.stream = packet.pts - shift, packet.dts - shift, stream
            cut.mux(packet)
    assert len(assert_same_as_playing(tmp_path / "cut.mkv", 8)) == 30


def test_frames_that_a_trim_hides_are_not_shown(tmp_path):
    with av.open(write_video(tmp_path / "a.mp4", 40, g=15)) as whole, av.open(tmp_path / "cut.mp4", "w") as cut:
        stream = cut.add_stream_from_template(whole.streams.video[0])
        for packet in (packet for packet in whole.demux() if packet.size):
            shift = int(6 / 30 / packet.time_base)
            packet.pts, packet.dts, packet.stream = packet.pts - shift, packet.dts - shift, stream
            cut.mux(packet)
    assert len(assert_same_as_playing(tmp_path / "cut.mp4", 8)) == 34


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("rotation", [0, 90, -90, 180])
def test_a_phones_video_is_turned_and_mirrored_as_in_a_player(tmp_path, rotation, mirrored):
    (flat,) = frames_of(write_video(tmp_path / "flat.mp4"), 1)
    (shown,) = frames_of(write_video(tmp_path / "a.mp4", rotation=rotation, mirrored=mirrored), 1)
    turned = flat.image.rotate(rotation, expand=True)
    assert shown.image == (ImageOps.mirror(turned) if mirrored else turned)
    assert open_image(resolve_video("a.mp4", tmp_path)) == shown.image  # which is the thumbnail


@pytest.mark.parametrize(("aspect", "size"), [(Fraction(4, 3), (80, 36)), (Fraction(1, 2), (40, 48))])
def test_pixels_are_made_square(tmp_path, aspect, size):
    assert outline_of(write_video(tmp_path / "a.mp4", aspect=aspect)).size == size


def write_sound(container, seconds):
    stream = container.add_stream("aac", 8000, layout="mono")
    silence = av.AudioFrame.from_ndarray(np.zeros((1, 8000 * seconds), np.float32), "fltp", "mono")
    silence.sample_rate, silence.pts = 8000, 0
    return [*stream.encode(silence), *stream.encode()]


def test_sound_is_ignored_even_if_it_goes_on_for_longer(tmp_path):
    with av.open(write_video(tmp_path / "a.mp4")) as silent, av.open(tmp_path / "b.mp4", "w") as both:
        stream = both.add_stream_from_template(silent.streams.video[0])
        both.mux(write_sound(both, 5))
        for packet in (packet for packet in silent.demux() if packet.size):
            packet.stream = stream
            both.mux(packet)
    assert frames_of(tmp_path / "b.mp4") == frames_of(tmp_path / "a.mp4")
    with av.open(tmp_path / "sound.mp4", "w") as alone:
        alone.mux(write_sound(alone, 1))
    with pytest.raises(DataError, match=r"sound\.mp4 has no pictures"):
        frames_of(tmp_path / "sound.mp4")


def test_an_avi_that_ends_between_two_frames_is_refused(tmp_path):
    file = write_video(tmp_path / "a.avi", 60, codec="mpeg4", rate=5)
    with av.open(file) as container:
        last = list(container.demux())[30]
    file.write_bytes(file.read_bytes()[: last.pos + last.size])
    with pytest.raises(DataError, match="cut short"):
        frames_of(file)


@pytest.mark.parametrize(
    ("name", "codec", "cause"),
    [
        ("a.gif", "gif", "lacks the trailer"),
        ("a.ts", "libx264", "middle of an MPEG-TS packet"),
        ("a.m2ts", "libx264", "middle of an MPEG-TS packet"),
        ("a.wmv", "wmv2", r"ends after \d\.\d of the 4\.0 seconds that its header states"),
    ],
)
def test_a_download_that_stopped_early_is_refused_with_the_cause(tmp_path, name, codec, cause):
    file = write_video(tmp_path / name, 100, (160, 96), codec, 25)
    whole = file.read_bytes()
    assert len(assert_same_as_playing(file, 8)) == 100
    for share in (0.3, 0.5, 0.7, 0.9):
        file.write_bytes(whole[: int(share * len(whole)) | 1])
        with pytest.raises(DataError, match=f"{name} is damaged or cut short: .*{cause}"):
            frames_of(file)


def test_a_gif_needs_its_trailer_whatever_is_beside_it(tmp_path):
    first, *rest = (Image.new("RGB", (40, 30), (9 * number, 0, 0)) for number in range(20))
    first.save(file := tmp_path / "a.gif", save_all=True, append_images=rest, duration=40)
    frames = file.read_bytes().removesuffix(b";")
    for end in (b";", b";\r\n", b";" + bytes(3000), b";<!-- one, two -->", b"!\xfe\x07comment\0;"):
        file.write_bytes(frames + end)
        assert [frame.image.getpixel((0, 0))[0] for frame in frames_of(file, 100)] == list(range(0, 180, 9))
    file.write_bytes(frames)
    with pytest.raises(DataError, match="lacks the trailer"):
        frames_of(file)


@pytest.mark.parametrize(("codec", "options"), [("libx264", {"qp": 5}), ("mpeg2video", {})])
def test_a_transport_stream_of_whole_packets_is_refused_only_if_it_ends_within_a_frame(tmp_path, codec, options):
    file = write_video(tmp_path / "a.ts", 47, (320, 192), codec, 25, g=10, bf=0, sc_threshold=10**9, **options)
    whole = file.read_bytes()
    with av.open(file) as container:
        frame = list(container.demux())[30]
    file.write_bytes(whole[: frame.pos + 2 * 188])
    with pytest.raises(DataError, match="cut short: its last frame is incomplete"):
        frames_of(file)
    file.write_bytes(whole[: frame.pos])  # which is just what a shorter recording holds
    assert len(assert_same_as_playing(file, 8)) == 30
    file.write_bytes(b"".join(whole[at : at + 188] + bytes(16) for at in range(0, len(whole), 188)))  # as in DVB
    assert len(assert_same_as_playing(file, 8)) == 47


def test_a_wmv_need_not_have_its_size_in_its_header(tmp_path):
    file = write_video(tmp_path / "a.wmv", 47, codec="wmv2", rate=25)
    pipe = io.BytesIO()
    with av.open(file) as stored, av.open(SimpleNamespace(write=pipe.write), "w", format="asf") as live:
        stream = live.add_stream_from_template(stored.streams.video[0])
        for packet in (packet for packet in stored.demux() if packet.size):
            packet.stream = stream
            live.mux(packet)
    (tmp_path / "live.wmv").write_bytes(pipe.getvalue())
    (tmp_path / "padded.wmv").write_bytes(file.read_bytes() + bytes(5000))
    assert frames_of(tmp_path / "live.wmv") == frames_of(tmp_path / "padded.wmv") == frames_of(file)


@pytest.mark.parametrize("name", ["a.mp4", "fast.mp4", "a.mkv", "a.avi"])
def test_a_damaged_video_is_refused_and_never_crashes(tmp_path, name):
    file = write_video(tmp_path / name, 60, rate=5, g=10, **({"movflags": "faststart"} if "fast" in name else {}))
    whole, noise = file.read_bytes(), np.random.default_rng(0)
    for share in (0, 0.01, 0.5, 0.7):
        file.write_bytes(whole[: int(share * len(whole))])
        with pytest.raises(DataError, match=name):
            frames_of(file)
    outcomes = set()
    for _ in range(40):
        changed = np.frombuffer(whole, np.uint8).copy()
        changed[noise.integers(len(whole), size=8)] = noise.integers(256, size=8)
        file.write_bytes(changed)
        try:
            outcomes.add(bool(frames_of(file)))
        except DataError:
            outcomes.add(False)
    assert False in outcomes


def test_what_is_past_a_limit_is_refused_before_any_frame_is_decoded(tmp_path, monkeypatch):
    with (tmp_path / "large.mp4").open("wb") as sparse:
        sparse.truncate(images.MAX_BYTES + 1)
    write_video(tmp_path / "long.mp4", 62, rate=Fraction(1, 60))
    write_video(tmp_path / "wide.avi", 1, (8000, 2112), "mpeg4")
    with av.open(write_video(tmp_path / "a.mp4", 2, (1920, 1088), preset="ultrafast")) as short:
        key, change = (bytes(packet) for packet in short.demux() if packet.size)
        with av.open(tmp_path / "one_keyframe.mp4", "w") as long:
            stream = long.add_stream_from_template(short.streams.video[0])
            for number in range(24_000):
                packet = av.Packet(change[:8] if number else key)
                packet.pts = packet.dts = number
                packet.stream, packet.time_base, packet.is_keyframe = stream, Fraction(1, 30), not number
                long.mux(packet)
    limits = {"large.mp4": "512 MiB", "long.mp4": "60 minutes", "wide.avi": "16,777,216 pixels"}
    limits[write_video(tmp_path / "thin.mp4", 1, (66, 2)).name] = "32 times"
    for name, limit in (limits | {"one_keyframe.mp4": "40,000,000,000 pixels decoded.*keyframe"}).items():
        with pytest.raises(DataError, match=limit):
            frames_of(tmp_path / name)
    with pytest.raises(DataError, match="16 videos"):
        open_images([resolve_video("absent.mp4", tmp_path)] * 17)
    monkeypatch.setattr(videos, "MAX_FRAMES", 19)
    with pytest.raises(DataError, match="19 frames"):
        frames_of(write_video(tmp_path / "uncounted.mkv", 20))


def test_a_video_cannot_make_the_decoder_open_anything_else(tmp_path, monkeypatch):
    """Linux's inotify sees any opening of the other file, and our own socket sees any connection."""
    monkeypatch.chdir(tmp_path)
    other, libc = write_video(tmp_path / "other.ts"), ctypes.CDLL(None)
    with socket.create_server(("127.0.0.1", 0)) as server, io.FileIO(libc.inotify_init1(os.O_NONBLOCK)) as watch:
        server.setblocking(False)
        assert libc.inotify_add_watch(watch.fileno(), bytes(other), 0x20) > 0  # IN_OPEN
        url = f"http://127.0.0.1:{server.getsockname()[1]}/other.ts"
        listing = "ffconcat version 1.0\nfile other.ts\n"
        hls = "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXT-X-MEDIA-SEQUENCE:0\n#EXTINF:1,\n{}\n#EXT-X-ENDLIST\n"
        for text in (listing, hls.format(other), hls.format(url), url, str(other)):
            for name in ("a.mp4", "a.m3u8", "a.ffconcat"):
                (tmp_path / name).write_text(text)
                with pytest.raises(DataError, match="is none of MP4"):
                    frames_of(tmp_path / name)
        for given in (url, "concat:other.ts", "file:other.ts", "other%d.ts"):
            with pytest.raises(DataError, match=r"not fetched|No such file"):
                open_image(resolve_video(given, tmp_path))
        assert watch.read(99) is None
        with pytest.raises(BlockingIOError):
            server.accept()
        (tmp_path / "a.mp4").write_text(listing)
        av.open("a.mp4").close()  # as PyAV does by default
        assert watch.read(99)


def test_an_untrusted_row_names_only_videos_of_its_own_data_set(tmp_path):
    (root := tmp_path / "data").mkdir()
    inside, outside = write_video(root / "a.mp4"), write_video(tmp_path / "b.mp4")
    (root / "link.mp4").symlink_to(outside)
    inline = f"data:video/mp4;base64,{base64.b64encode(outside.read_bytes()).decode()}"

    def opened(name, folder, kind="video"):
        row = parse_row({"prompt": "Q", "completion": "A", kind: name}, folder, Columns({}))
        return open_image(row.content.images[0])

    assert opened("a.mp4", ConfinedFolder(root)) == opened(inline, ConfinedFolder())
    for name in (str(outside), "../b.mp4", "link.mp4", outside.as_uri(), f"video:{outside}", f"video@0+9999:{outside}"):
        for kind in ("video", "image"):
            with pytest.raises(DataError, match=r"must be a file of the data set|No such file"):
                opened(name, ConfinedFolder(root), kind)
    with pytest.raises(DataError, match="must be a data: URL"):
        opened(str(inside), ConfinedFolder())


def encoded(model, file, *settings):
    return read_examples(str(file), Encoder(model, tiny.spec_for(model, file, SMALL, *settings).data))


def test_every_way_to_give_a_video_makes_the_same_example(checkpoint, tmp_path, monkeypatch):
    model, content = checkpoint("vision"), write_video(tmp_path / "a.mp4").read_bytes()
    inline, answer = f"data:video/mp4;base64,{base64.b64encode(content).decode()}", {"from": "gpt", "value": "rose"}

    def asking(*parts, **more):
        return {"messages": [{"role": "user", "content": [*parts, {"type": "text", "text": "\nnet"}]}, answer]} | more

    rows = [
        video_row("\nnet", "rose", "a.mp4"),
        asking({"type": "video"}, videos=["a.mp4"]),
        asking({"type": "video_url", "video_url": {"url": inline}}),
        asking({"type": "video", "path": (tmp_path / "a.mp4").as_uri(), "text": None}),
        {"messages": [{"role": "user", "content": "\nnet", "video": "a.mp4"}, answer]},
        {"conversations": [{"from": "human", "value": "<video>\nnet"}, answer], "videos": ["a.mp4"]},
        {"conversations": [{"from": "human", "value": "<image>\nnet"}, answer], "video": "a.mp4"},
        {"question": "<video>\nnet", "answer": "rose", "Video": "a.mp4"},
    ]
    examples, report = encoded(model, write_rows(tmp_path / "rows.jsonl", rows))
    assert (report.rows, report.videos, report.images, report.duplicates) == (8, 8, 0, 7)
    stored = {"question": "<video>\nnet", "answer": "rose", "clip": {"bytes": content, "path": None}}
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([stored]), tmp_path / "rows.parquet")
    assert fingerprint(encoded(model, tmp_path / "rows.parquet", "data.columns.videos=clip")[0]) == fingerprint(
        examples[:1]
    )
    monkeypatch.chdir(tmp_path)
    given = [*rows, rows[-1] | {"Video": content}]
    assert tunewright.check_data(tiny.spec_for(model, "", SMALL), given).duplicates == 8


def test_every_format_can_be_given_as_bytes(checkpoint, tmp_path):
    codecs = {"wmv": "wmv2", "flv": "flv", "mpg": "mpeg2video", "gif": "gif", "ts": "libx264", "m2ts": "libx264"}
    files = [write_video(tmp_path / f"a.{suffix}", codec=codec) for suffix, codec in codecs.items()]
    rows = [{"prompt": "Q", "completion": "A", "video": file.read_bytes()} for file in files]
    assert tunewright.check_data(tiny.spec_for(checkpoint("vision"), "", SMALL), rows).videos == len(files)


def test_a_column_of_videos_that_is_not_read_is_named_with_its_setting(checkpoint, tmp_path):
    write_video(tmp_path / "a.mp4")
    file = write_rows(tmp_path / "rows.jsonl", [{"prompt": "Q", "completion": "A", "clip": "a.mp4"}])
    _, report = encoded(checkpoint("vision"), file)
    assert "data.columns.videos=clip" in str(report.notes)
    assert encoded(checkpoint("vision"), file, "data.columns.videos=clip")[1].videos == 1


def test_a_video_path_column_is_read_unless_it_is_turned_off(checkpoint, tmp_path):
    write_video(tmp_path / "a.mp4")

    def tokens(columns, *settings):
        file = write_rows(tmp_path / "rows.jsonl", [{"prompt": "Q", "completion": "A"} | columns])
        (example,), _ = encoded(checkpoint("vision"), file, *settings)
        return example.ids.tolist()

    assert tokens({"video_path": "a.mp4"}) == tokens({"video": "a.mp4"}) != tokens({})
    assert tokens({"video_path": "a.mp4"}, "data.columns.videos=") == tokens({})


def test_each_turn_is_trained_after_its_own_prompt(checkpoint, tmp_path):
    """The first answer has reasoning, which the template drops later, so it becomes an example of its own."""
    model, files = checkpoint("vision"), [write_video(tmp_path / f"{frames}.mp4", frames) for frames in (3, 4, 5)]
    answers = "<think>\nnet</think>rose", "fell", "cash"
    turns = [turn for pair in zip(answers, files, strict=True) for turn in video_row("what", *pair)["messages"]]
    (row,), _ = encoded(model, write_rows(tmp_path / "rows.jsonl", [{"messages": turns}]))
    encoder = Encoder(model, tiny.spec_for(model, "", SMALL).data)
    found = [
        (encoder.decode(one.ids[one.loss_mask]), len(encoder.media(one)["video_grid_hw"]))
        for one in (*row.earlier, row)
    ]
    assert found == [("net</think>rose<|im_end|>", 2), ("fell<|im_end|>cash<|im_end|>", 7)]


def test_bad_rows_are_skipped_with_the_cause(checkpoint, tmp_path):
    write_video(tmp_path / "a.mp4")
    answer = {"role": "assistant", "content": "A"}

    def asking(part):
        return {"messages": [{"role": "user", "content": [{"type": "video"} | part]}, answer]}

    rows = {
        "cannot read the video": video_row("Q", "A", "absent.mp4"),
        "rows.jsonl is damaged, or is none of MP4": video_row("Q", "A", "rows.jsonl"),
        "if it is a video, give it as one": {"prompt": "Q", "completion": "A", "image": "a.mp4"},
        "a video must be one file": asking({"video": ["1.png", "2.png"]}),
        '"video_end" is not supported': asking({"video": "a.mp4", "video_end": 3}),
        "1 video(s), but 2 <video>": {"prompt": "<video><video>", "completion": "A", "videos": ["a.mp4"]},
        "1 video(s), but 2 <video> once rendered": video_row("Q", "<video>", "a.mp4"),
        "a <video> line but no video": {"prompt": "<video>\nQ", "completion": "A", "clip": "a.mp4"},
        "plain text cannot hold an image or a video": {"text": "A", "video": "a.mp4"},
        "data.video_frames shows fewer": video_row("Q", "A", "a.mp4", "a.mp4"),
    }
    kept = [video_row("what is <image>", "A", "a.mp4"), {"prompt": "<video>\n</video>", "completion": "HTML"}]
    file = write_rows(tmp_path / "rows.jsonl", [*rows.values(), *kept])
    _, report = encoded(checkpoint("vision"), file, "data.max_length=500")
    assert report.rows == 2
    for cause, skipped in zip(rows, report.skipped, strict=True):
        assert cause in skipped.reason


@pytest.mark.parametrize(("name", "cause"), [("dense", "the model takes only text"), ("llava", "only for Nemotron")])
def test_a_model_that_takes_no_video_refuses_it(checkpoint, tmp_path, name, cause):
    model, video = checkpoint(name), write_video(tmp_path / "a.mp4")
    spec = tiny.spec_for(model, write_rows(tmp_path / "rows.jsonl", [video_row("Q", "A", video)]))
    with pytest.raises(DataError, match=f"it has a video, but .*{cause}"):
        tunewright.train(spec, tmp_path / "run")
    with pytest.raises(DataError, match=f"it has a video, but .*{cause}"):
        tunewright.ask(model, "Q", videos=[video])
    with pytest.raises(SpecError, match=r"data\.video_frames is set"):
        Encoder(model, spec.updated("data.video_frames=4").data)


def test_the_cache_and_the_fingerprint_follow_the_videos_content(checkpoint, tmp_path):
    model, file = checkpoint("vision"), write_rows(tmp_path / "rows.jsonl", [video_row("Q", "A", "a.mp4")])
    found = []
    for colour, settings in (("red", ()), ("blue", ()), ("blue", ("data.video_frames=4",)), ("red", ())):
        write_video(tmp_path / "a.mp4", colour=colour)
        found.append(fingerprint(encoded(model, file, *settings)[0]))
    assert len({*found}) == 3 and found[0] == found[3]


def test_shards_give_the_examples_that_rows_do(checkpoint, tmp_path):
    model, content = checkpoint("vision"), write_video(tmp_path / "a.mp4").read_bytes()
    chat = video_row("Describe this video.", "rose", "a.mp4")
    (want,), _ = encoded(model, write_rows(tmp_path / "rows.jsonl", [chat]))
    turns = json.loads(json.dumps(chat["messages"]).replace(', "video": "a.mp4"', ""))

    def read(name, sample, fields=None, *settings):
        (tmp_path / name / ".nv-meta").mkdir(parents=True)
        (tmp_path / name / ".nv-meta/dataset.yaml").write_text(yaml.safe_dump({"field_map": fields}))
        with webdataset.TarWriter(str(tmp_path / name / "0.tar")) as writer:
            writer.write({"__key__": "0"} | sample)
        spec = tiny.spec_for(model, tmp_path / name, SMALL, "train.max_steps=1", "data.confined=true", *settings)
        return read_data(spec, model, None)[0]

    energon = {"conversation": "conversation.json", "videos": "video.mp4"}
    for data in (
        read("caption", {"mp4": content, "txt": "rose"}),
        read("guessed", {"video.mp4": content, "conversation.json": turns}),
        read("energon", {"video.mp4": content, "conversation.json": turns}, energon),
    ):
        got = data.training[0]
        assert fingerprint([got]) == fingerprint([want]) and len(got.images[0]) < 300  # not a copy of the video
        assert data.encoder.media(got)["video_patches"].equal(data.encoder.media(want)["video_patches"])
    with pytest.raises(DataError, match="without its mp4, since the field_map does not name it"):
        read("unnamed", {"mp4": content, "txt": "rose", "png": Image.new("RGB", (9, 9))}, {"image": "png"})
    data = read("pretraining", {"mp4": content, "txt": "rose"}, None, "objective=pretrain", "method=full")
    row, special = data.training[0], data.encoder.tokenizer.convert_tokens_to_ids(["<img>", "<image>", "</img>"])
    assert np.array_equal(row.loss_mask[1:], ~np.isin(row.ids[1:], special))
