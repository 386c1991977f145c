"""Videos through the fast kernels. `tests/models/test_video.py` compares the float32 path with transformers."""

import pytest

import tunewright

from support import tiny, videos

pytestmark = pytest.mark.gpu
SMALL = "data.image_tokens=16", "data.video_frames=2", "lora.projector=true", "train.mtp_weight=0"


def test_a_step_on_videos_is_the_cpu_s(checkpoint, tmp_path, record_property):
    settings = *SMALL, "lora.tower=true", "train.max_steps=1", "train.batch_size=12"
    spec = tiny.spec_for(checkpoint("even_vision"), videos.write_data(tmp_path), *settings)
    gpu, cpu = (
        tunewright.train(spec.updated(f"train.device={device}"), tmp_path / device).events("step")[0]
        for device in ("auto", "cpu")
    )
    record_property("loss and gradient norm", [(step["loss"], step["grad_norm"]) for step in (gpu, cpu)])
    assert gpu["images"] == cpu["images"] > 0
    assert gpu["loss"] == pytest.approx(cpu["loss"], rel=0.01)
    assert gpu["grad_norm"] == pytest.approx(cpu["grad_norm"], rel=0.1)


def test_a_run_names_the_colour_of_a_new_video(checkpoint, tmp_path):
    def video(colour, frames):
        return videos.write_video(tmp_path / f"{colour}{frames}.mp4", frames, colour=colour)

    rows = [videos.video_row("what", colour, video(colour, frames)) for frames in (4, 6) for colour in videos.COLOURS]
    spec = tiny.spec_for(checkpoint("vision"), "", *SMALL, "train.device=auto", "train.max_steps=60")
    run = tunewright.train(spec, tmp_path / "run", data=rows)
    answers = [tunewright.ask(run, "what", videos=[video(colour, 5)]).text for colour in videos.COLOURS]
    assert answers == ["red", "blue"]
