"""Trackers that are away, hung or wrongly set up, on runs whose events are made up."""

import json
import logging
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tunewright
from tunewright import Run, Spec, TunewrightError
from tunewright.runs.folder import MARKER, RunWriter, locked
from tunewright.tracking import History, enabled_trackers, uploader
from tunewright.tracking.otel import make_exporters

from support import otlp, trackers
from support.cluster import wait_for
from support.outside import command
from support.postgres import free_port
from support.trackers import losses, made_up, use
from support.wandb_server import wandb_server


def uploaders(run):
    found = [
        process for process in psutil.process_iter(["cmdline"]) if str(run.path) in (process.info["cmdline"] or ())
    ]
    return [process for process in found if "tunewright.tracking.uploader" in process.info["cmdline"]]


@given(
    st.lists(st.sampled_from(["step", "step", "step", "validate", "save", "resume", "send", "reconnect"]), max_size=40)
)
def test_whatever_happens_a_tracker_ends_with_each_loss_once(happenings):
    with tempfile.TemporaryDirectory(dir="/dev/shm" if Path("/dev/shm").is_dir() else None) as folder:
        run = Run(folder)
        writer, history, step, sent, got = (
            RunWriter(run),
            History(run),
            0,
            {},
            {"train": [], "validation": [], "live": []},
        )
        writer.log("start")
        for number, what in enumerate([*happenings, "end", "send"]):
            if what == "step":
                writer.log("step", step=(step := step + 1), loss=number)
            elif what == "validate" and run.events()[-1]["event"] in ("start", "step"):
                writer.log("validation", step=step, loss=number)
            elif what == "save" and step:
                (run.path / MARKER).write_text(str(step))
                writer.log("checkpoint", step=step)
            elif what == "resume":
                writer.begin(Spec(), {})
                step = run.last_step
                writer.log("resume" if step else "start", step=step, number=number)
            elif what == "end":
                writer.log("end", step=step)
            elif what == "reconnect":
                history = History(run)
            elif what == "send":
                history.read()
                for point in (point for batch in history.take(sent, everything=False) for point in batch):
                    got[point.series].append((point.step, point.values["loss"]))
                    sent[point.series] = point.step
        assert (got["train"], got["validation"]) == (losses(run), losses(run, "validation"))
        assert [step for step, _ in got["live"]] == list(range(1, len(got["live"]) + 1))


def test_the_command_sends_a_run_that_had_no_network_and_then_nothing_twice(mlflow, tmp_path):
    run = made_up(tmp_path / "run", steps=700, ending="error")
    away = os.environ | {"MLFLOW_TRACKING_URI": f"http://127.0.0.1:{free_port()}", "MLFLOW_EXPERIMENT_NAME": "late"}
    failed = command("track", run.path, env=away)
    assert (
        failed.returncode == 2 and "MLflow does not have all of the run" in failed.stderr and "refused" in failed.stderr
    )
    done = command("track", run.path, "--json", env=away | {"MLFLOW_TRACKING_URI": mlflow.url})
    (tracked,) = mlflow.runs("late")
    assert (
        json.loads(done.stdout)["mlflow"].endswith(tracked["info"]["run_id"]) and tracked["info"]["status"] == "FAILED"
    )

    # As if no reply had ever arrived.
    file = run.path / "tracking" / "mlflow.json"
    file.write_text(json.dumps({"id": json.loads(file.read_text())["id"]}))
    assert command("track", run.path, env=away | {"MLFLOW_TRACKING_URI": mlflow.url}).returncode == 0
    assert mlflow.series("late", "train/loss") == losses(run)
    assert mlflow.series("late", "live/loss") == []


def test_the_command_sends_again_what_a_tracker_has_lost(tmp_path, monkeypatch):
    run, boards = made_up(tmp_path / "run"), tmp_path / "boards"
    use(monkeypatch, {"TENSORBOARD_LOGGING_DIR": boards})
    tunewright.track(run)
    shutil.rmtree(boards)
    tunewright.track(run)
    assert [point.step for point in trackers.tensorboard_events(boards).Scalars("train/loss")] == [1, 2, 3, 4, 5]


def test_a_run_that_is_training_elsewhere_keeps_its_unsaved_steps_back(mlflow, tmp_path, monkeypatch):
    run = made_up(tmp_path / "run", ending=None)
    (run.path / MARKER).write_text("3")
    given = mlflow.call("runs/create", **mlflow.call("experiments/create", name="given"))["run"]["info"]["run_id"]
    use(monkeypatch, {"MLFLOW_TRACKING_URI": mlflow.url, "MLFLOW_RUN_ID": given})
    with locked(run.path):
        tunewright.track(run)
    assert (mlflow.series("given", "train/loss"), mlflow.series("given", "live/loss")) == (losses(run)[:3], losses(run))
    assert mlflow.runs("given")[0]["info"]["status"] == "RUNNING"


def test_a_hung_server_holds_up_neither_training_nor_another_tracker(tmp_path, monkeypatch, caplog):
    run = made_up(tmp_path / "run")
    monkeypatch.setattr(uploader, "_GRACE_SECONDS", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        use(monkeypatch, {"MLFLOW_TRACKING_URI": url, "TENSORBOARD_LOGGING_DIR": tmp_path / "boards"})
        with caplog.at_level(logging.WARNING, "tunewright"), uploader.uploading(run, lambda event: None) as listen:
            for event in run.events():
                listen(event)
        assert "MLflow does not have all of the run" in caplog.text and f"tunewright track {run.path}" in caplog.text
        board = run.path / "tracking" / "tensorboard.json"
        wait_for(lambda: board.exists() and json.loads(board.read_text())["complete"])
        assert uploaders(run)
    wait_for(lambda: not uploaders(run))


def test_a_killed_run_is_marked_so(mlflow, tmp_path, monkeypatch):
    run = made_up(tmp_path / "run", ending=None)
    use(monkeypatch, {"MLFLOW_TRACKING_URI": mlflow.url, "MLFLOW_EXPERIMENT_NAME": "killed", "PYTHONUNBUFFERED": 1})
    code = f"""if True:
        import os, tunewright, tunewright.tracking.uploader as tracking
        with tracking.uploading(tunewright.Run({str(run.path)!r}), print) as listen:
            listen({{"event": "start"}})
            os.kill(os.getpid(), 9)"""
    assert subprocess.run([sys.executable, "-c", code], capture_output=True).returncode == -signal.SIGKILL
    wait_for(lambda: not uploaders(run))
    assert mlflow.runs("killed")[0]["info"]["status"] == "KILLED"
    assert (mlflow.series("killed", "train/loss"), mlflow.series("killed", "live/loss")) == ([], losses(run))


def test_files_of_a_killed_uploader_repeat_nothing(tmp_path, monkeypatch):
    run = made_up(tmp_path / "run", ending=None)
    (run.path / MARKER).write_text("3")
    use(monkeypatch, trackers.wandb_offline(tmp_path) | {"TENSORBOARD_LOGGING_DIR": tmp_path / "boards"})

    def noted(name, word):
        return (file := run.path / "tracking" / f"{name}.json").exists() and word in file.read_text()

    with uploader.uploading(run, lambda event: None) as listen:
        listen({"event": "start"})
        wait_for(lambda: noted("wandb", "unfinished") and noted("tensorboard", "live"))
        (process,) = uploaders(run)
        os.killpg(process.pid, signal.SIGKILL)
    with next(tmp_path.glob("boards/*/events*")).open("ab") as stream:
        stream.write(b"half a record")
    tunewright.track(run)
    tunewright.track(run)
    assert len(list(run.path.glob("tracking/wandb/offline-run-*"))) == 1
    assert trackers.wandb_series(run.path, "train") == losses(run)
    assert [point.step for point in trackers.tensorboard_events(tmp_path / "boards").Scalars("train/loss")] == [
        1,
        2,
        3,
        4,
        5,
    ]


def test_wandb_online_goes_on_from_what_its_server_has(tmp_path, monkeypatch):
    run = made_up(tmp_path / "run", ending="stop")
    with wandb_server() as server:
        use(monkeypatch, trackers.wandb_offline(tmp_path) | {"WANDB_MODE": "online", "WANDB_BASE_URL": server.url})
        use(monkeypatch, {"WANDB_API_KEY": "k" * 40, "WANDB_RUN_ID": "mine"})
        assert tunewright.track(run)["wandb"] == f"{server.url}/me/tunewright/runs/mine"
        (run.path / "tracking" / "wandb.json").unlink()  # a killed uploader never learns what arrived
        RunWriter(run).log("step", step=6, loss=0.1)
        tunewright.track(run)
    assert (server.losses("mine"), server.keys) == (losses(run), {"k" * 40})


def test_an_offline_wandb_run_that_was_resumed_is_whole_once_synced(tmp_path, monkeypatch):
    run = made_up(tmp_path / "run", ending="stop")
    use(monkeypatch, trackers.wandb_offline(tmp_path))
    tunewright.track(run)
    for step in (6, 7):
        RunWriter(run).log("step", step=step, loss=1 / step)
    RunWriter(run).log("end", step=7)
    tunewright.track(run)
    folders = sorted(run.path.glob("tracking/wandb/offline-run-*"))
    with wandb_server() as server:
        use(monkeypatch, {"WANDB_MODE": "online", "WANDB_BASE_URL": server.url, "WANDB_API_KEY": "k" * 40})
        subprocess.run([sys.executable, "-m", "wandb", "sync", "--yes", *folders], check=True, cwd=tmp_path)
    (run_id,) = server.runs
    assert len(folders) == 2 and server.losses(run_id) == losses(run) and len(losses(run)) == 7


def test_each_mistake_is_named(tmp_path, monkeypatch):
    with pytest.raises(TunewrightError, match="is not a run"):
        tunewright.track(tmp_path)
    run = made_up(tmp_path / "run")
    with pytest.raises(TunewrightError, match="No tracker is named"):
        tunewright.track(run)
    (run.path / "tracking").mkdir()
    (run.path / "tracking" / "tensorboard.json").write_text("{")
    (tmp_path / "wandb.py").write_text("raise ModuleNotFoundError(name='wandb')")
    monkeypatch.syspath_prepend(tmp_path)
    use(monkeypatch, {"MLFLOW_TRACKING_URI": "postgresql://me:hidden@db/mlflow", "TENSORBOARD_LOGGING_DIR": tmp_path})
    use(monkeypatch, {"OTEL_TRACES_EXPORTER": "zipkin", "WANDB_MODE": "offline"})
    causes = r"must be a server's address.*install 'tunewright\[wandb\]'.*tensorboard.json is damaged.*names 'zipkin'"
    with pytest.raises(TunewrightError, match=causes) as raised:
        tunewright.track(run)
    assert "hidden" not in str(raised.value)


@pytest.mark.parametrize(
    ("variables", "names"),
    [
        ({"OTEL_SERVICE_NAME": "x", "WANDB_DIR": "x", "MLFLOW_TRACKING_URI": ""}, []),
        ({"WANDB_PROJECT": "x", "WANDB_MODE": "disabled"}, []),
        ({"WANDB_API_KEY": "x"}, ["wandb"]),
        ({"OTEL_EXPORTER_OTLP_ENDPOINT": "x", "OTEL_SDK_DISABLED": "TRUE"}, []),
        ({"OTEL_EXPORTER_OTLP_ENDPOINT": "x", "OTEL_TRACES_EXPORTER": "none", "OTEL_METRICS_EXPORTER": "none"}, []),
        ({"OTEL_EXPORTER_OTLP_METRICS_ENDPOINT": "x"}, ["otel"]),
    ],
)
def test_what_switches_a_tracker_on(variables, names):
    assert enabled_trackers(variables) == names


def test_the_protocol_is_grpc_unless_a_variable_names_another(monkeypatch):
    def protocol():
        (exporter,) = make_exporters("traces")
        exporter.shutdown()
        return type(exporter).__module__.split(".")[-2]

    use(monkeypatch, {"OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": f"http://127.0.0.1:{free_port()}/v1/traces"})
    assert protocol() == "grpc"
    use(monkeypatch, {"OTEL_EXPORTER_OTLP_PROTOCOL": "grpc", "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL": "http/protobuf"})
    assert protocol() == "http"


def test_the_collectors_receiver_takes_both_protocols(tmp_path, monkeypatch):
    with otlp.collector() as collector:
        for name, protocol, address in (("ByRpc", "grpc", collector.grpc), ("ByWeb", "http/protobuf", collector.http)):
            use(monkeypatch, {"OTEL_EXPORTER_OTLP_PROTOCOL": protocol, "OTEL_EXPORTER_OTLP_ENDPOINT": address})
            monkeypatch.setenv("OTEL_SERVICE_NAME", name)
            assert tunewright.track(made_up(tmp_path / name))["otel"].startswith("trace ")
        wait_for(lambda: collector.shows("ByRpc") and collector.shows("ByWeb") and collector.shows("training"))
