"""One real run, followed by every tracker through an outage of MLflow, a crash and a resume."""

import hashlib
import json
import logging
import os
import shutil
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
from safetensors.torch import load_file, save_file
from tensorboard.plugins.hparams import plugin_data_pb2

import tunewright
from tunewright import Run
from tunewright.runs.folder import dumps_with_checksum, read_with_checksum
from tunewright.tracking import uploader

from support import otlp, tiny, trackers
from support.cluster import wait_for
from support.trackers import losses

KEY, PASSWORD, HEADER = "k" * 40, "hidden-password", "hidden-header"
PARENT = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"


class Crash(Exception):
    pass


def upload_state(run, name):
    file = run.path / "tracking" / f"{name}.json"
    return json.loads(file.read_text()) if file.exists() else {}


@pytest.fixture(scope="module")
def story(checkpoint, text_file, mlflow, tmp_path_factory):
    folder, notes = tmp_path_factory.mktemp("story"), []
    run, handler, experiment = Run(folder / "my run"), logging.Handler(), folder.name
    handler.emit = lambda record: notes.append(record.getMessage())
    settings = ("train.max_steps=9", "train.save_every=3", "train.validate_every=3", "data.validation=0.2")
    spec = tiny.spec_for(checkpoint("llama"), text_file, *settings)

    def first(event):
        if (event["event"], event.get("step")) == ("step", 2):
            wait_for(
                lambda: len(mlflow.series(experiment, "live/loss")) == 2 and upload_state(run, "wandb").get("link")
            )
            mlflow.stop()
        if (event["event"], event.get("step")) == ("step", 5):
            wait_for(lambda: any("MLflow is behind" in note for note in notes))
            mlflow.start()
            wait_for(lambda: len(mlflow.series(experiment, "live/loss")) == 5)
            raise Crash

    def second(event):
        if (event["event"], event.get("step")) == ("step", 8):
            wait_for(
                lambda: (
                    "unfinished" in upload_state(run, "wandb")["place"]
                    and upload_state(run, "mlflow")["sent"]["live"] == 8
                )
            )
            assert mlflow.runs(experiment)[0]["info"]["status"] == "RUNNING"

    with otlp.receiving() as receiver, mock.patch.object(uploader, "_GRACE_SECONDS", 60):
        variables = trackers.wandb_offline(folder) | {
            "MLFLOW_TRACKING_URI": mlflow.url.replace("://", f"://me:{PASSWORD}@"),
            "MLFLOW_EXPERIMENT_NAME": experiment,
            "WANDB_PROJECT": "finance",
            "WANDB_API_KEY": KEY,
            "TENSORBOARD_LOGGING_DIR": str(folder / "boards"),
            "OTEL_EXPORTER_OTLP_ENDPOINT": receiver.grpc,
            "OTEL_EXPORTER_OTLP_HEADERS": f"x-key={HEADER}",
            "TRACEPARENT": f"00-{PARENT[0]}-{PARENT[1]}-01",
        }
        with (
            mock.patch.dict(os.environ, variables),
            mock.patch.object(logging.getLogger("tunewright"), "handlers", [handler]),
        ):
            with pytest.raises(Crash):
                tunewright.train(spec, run.path, on_event=first)
            # On a GPU, the steps after the checkpoint now come out a little differently. A nudge does that here.
            before = losses(run)
            nudged(run)
            tunewright.train(spec.updated("train.save_every=2"), run.path, resume=True, on_event=second)
    assert before[:3] == losses(run)[:3] and before[3:] != losses(run)[3:5]
    return SimpleNamespace(run=run, folder=folder, notes=notes, receiver=receiver, experiment=experiment)


def nudged(run):
    file = run.path / "iter_0000003" / "adapter.safetensors"
    save_file({name: 1.01 * tensor for name, tensor in load_file(file).items()}, file)
    state = read_with_checksum(file.with_name("state.json"))
    state["checksums"][file.name] = hashlib.sha256(file.read_bytes()).hexdigest()
    file.with_name("state.json").write_text(dumps_with_checksum(state))


def test_mlflow_has_each_loss_once_after_its_outage_and_a_resume(story, mlflow):
    assert mlflow.series(story.experiment, "train/loss") == losses(story.run)
    assert mlflow.series(story.experiment, "validation/loss") == losses(story.run, "validation")
    assert [step for step, _ in mlflow.series(story.experiment, "live/loss")] == list(range(1, 10))
    (tracked,) = mlflow.runs(story.experiment)
    parameters, tags = ({pair["key"]: pair["value"] for pair in tracked["data"][kind]} for kind in ("params", "tags"))
    assert (tracked["info"]["run_name"], tracked["info"]["status"]) == ("my run", "FINISHED")
    assert (parameters["train.lr"], parameters["run.steps"], parameters["method"]) == ("0.01", "9", "lora")
    assert (parameters["train.save_every"], tags["train.save_every"]) == ("3", "2")
    assert mlflow.report(story.experiment) == (story.run.path / "report.html").read_bytes()


def test_wandb_has_each_loss_once_under_one_id(story):
    assert trackers.wandb_series(story.run.path, "train") == losses(story.run)
    assert trackers.wandb_series(story.run.path, "validation") == losses(story.run, "validation")
    records = trackers.wandb_records(story.run.path)
    assert {(run.run_id, run.project, run.display_name) for run in records["run"]} == {
        (upload_state(story.run, "wandb")["id"], "finance", "my run")
    }
    assert len(records["exit"]) == 2
    assert trackers.wandb_values(item for change in records["config"] for item in change.update)["lora.rank"] == 4
    pages = [page.read_bytes() for page in story.run.path.glob("tracking/wandb/offline-*/files/media/html/*")]
    assert (story.run.path / "report.html").read_bytes() in pages


def test_tensorboard_has_each_loss_once(story):
    events = trackers.tensorboard_events(story.folder / "boards")
    for series, kind in (("train", "step"), ("validation", "validation")):
        wanted = [(step, np.float32(loss)) for step, loss in losses(story.run, kind)]
        assert [(point.step, point.value) for point in events.Scalars(f"{series}/loss")] == wanted
    (content,) = events.PluginTagToContent("hparams").values()
    assert (
        plugin_data_pb2.HParamsPluginData.FromString(content).session_start_info.hparams["lora.rank"].number_value == 4
    )
    assert next(story.folder.glob("boards/*/report.html")).read_bytes() == (story.run.path / "report.html").read_bytes()


def test_each_attempt_is_a_span_of_the_callers_trace(story):
    receiver = story.receiver
    assert [(span.trace_id.hex(), span.parent_span_id.hex()) for span in receiver.traces] == [PARENT, PARENT]
    facts = [otlp.attributes(span) for span in receiver.traces]
    told = [[fact[f"tunewright.{name}"] for name in ("first_step", "last_step", "outcome")] for fact in facts]
    assert told == [[1, 5, "killed"], [4, 9, "finished"]]
    assert receiver.points("tunewright.train.loss")[0].as_double == losses(story.run)[-1][1]
    assert receiver.points("tunewright.train.tokens")[0].as_int == sum(e["tokens"] for e in story.run.events("step"))
    assert {resource["service.name"] for resource in receiver.resources} == {"tunewright"}
    assert {headers["x-key"] for headers in receiver.headers} == {HEADER}


def test_no_secret_is_written_or_said(story):
    written = b"".join(file.read_bytes() for file in story.folder.rglob("*") if file.is_file())
    assert [
        secret for secret in (KEY, PASSWORD, HEADER) if secret.encode() in written + str(story.notes).encode()
    ] == []
    assert not [note for note in story.notes if "tunewright track" in note]


def test_a_new_report_follows_an_evaluation(story, text_file, tmp_path, monkeypatch):
    run = Run(shutil.copytree(story.run.path, tmp_path / "copy", symlinks=True))
    monkeypatch.setenv("TENSORBOARD_LOGGING_DIR", str(tmp_path / "boards"))
    monkeypatch.setattr(uploader, "_GRACE_SECONDS", 60)
    tunewright.evaluate(run, text_file, max_new_tokens=1)
    page = next(tmp_path.glob("boards/*/report.html")).read_bytes()
    assert page == (run.path / "report.html").read_bytes() != (story.run.path / "report.html").read_bytes()


def test_a_benchmark_is_not_tracked(monkeypatch, tmp_path):
    monkeypatch.setenv("TENSORBOARD_LOGGING_DIR", str(tmp_path / "boards"))
    assert tunewright.bench("nano-perf-bf16", "train.max_steps=4", "parallel.processes=1", tiny=True)["tokens_per_s"]
    assert not (tmp_path / "boards").exists()
