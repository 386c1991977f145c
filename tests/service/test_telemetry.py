"""Jobs as MLflow, W&B, a collector and Prometheus see them."""

import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tunewright import Run
from tunewright.service.db import Database
from tunewright.service.jobs import commands, queue, submissions
from tunewright.service.jobs.commands import JobFolder
from tunewright.service.jobs.schemas import JobRequest
from tunewright.tracking.otel import make_exporters

from support import otlp, trackers
from support.cluster import wait_for
from support.jobs import (
    JOBS,
    ROWS,
    completed,
    fork_commands,
    lines,
    mime_commands,
    request,
    said,
    stop_commands,
    submit,
    until,
    upload,
)
from support.postgres import free_port
from support.service import serving
from support.trackers import use
from support.wandb_server import wandb_server

KEY, TRACE, CALLER = "k" * 40, "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
TRACED = {"traceparent": f"00-{TRACE}-{CALLER}-01"}
HELD = {"training/rows.jsonl": lines(ROWS), "hold": b""}


@pytest.fixture
def home(tmp_path):
    yield (home := tmp_path / "home")
    stop_commands(home)


@pytest.fixture(autouse=True)
def logging_as_the_command_does(caplog):
    caplog.set_level("INFO", "tunewright")


def settled(api, job):
    wait_for(lambda: api.services.jobs.get(job).stage == "kept", pause=0.1)


def scraped(api):
    samples = (
        sample for family in text_string_to_metric_families(api.get("/metrics").text) for sample in family.samples
    )
    return {(sample.name.removeprefix("tunewright_"), *sample.labels.values()): sample.value for sample in samples}


def tree(spans):
    """Each span's name, with its children's in order, from the caller's down."""

    def under(parent):
        found = sorted((s for s in spans if s.parent_span_id == parent), key=lambda s: s.start_time_unix_nano)
        return [(span.name, children) if (children := under(span.span_id)) else span.name for span in found]

    return under(bytes.fromhex(CALLER))


def test_a_real_job_reaches_every_tracker_though_mlflow_was_away(home, tiny_models, mlflow, tmp_path, monkeypatch):
    fork_commands(monkeypatch)
    integration = {"project": "filings", "entity": "bank", "tags": ["a", "b,c"]}
    fields = {"integrations": [{"type": "wandb", "wandb": integration}], "description": "$(HOME)", "name": "First"}
    with otlp.receiving() as receiver, wandb_server() as wandb:
        use(monkeypatch, trackers.wandb_offline(tmp_path) | {"WANDB_BASE_URL": wandb.url})
        monkeypatch.delenv("WANDB_MODE")
        use(monkeypatch, {"MLFLOW_TRACKING_URI": f"http://127.0.0.1:{free_port()}"})
        use(monkeypatch, {"OTEL_EXPORTER_OTLP_ENDPOINT": receiver.grpc, "OTEL_SERVICE_NAME": "customizer"})
        with serving(home, models=tiny_models) as api:
            reply = api.post(JOBS, json=request(upload(api), fields=fields), headers=TRACED | {"wandb-api-key": KEY})
            completed(api, job := reply.json()["id"])
            wait_for(lambda: any(b"MLflow does not have" in body for body in receiver.bodies))
            assert scraped(api)["jobs_awaiting_trackers",] == 1
            monkeypatch.setenv("MLFLOW_TRACKING_URI", mlflow.url)
            settled(api, job)

    run = Run(home / "jobs" / job / "run")
    assert mlflow.series(job, "train/loss") == wandb.losses(job) == trackers.losses(run) != []
    assert mlflow.report(job) == (run.path / "report.html").read_bytes()
    told = [wandb.runs[job][name] for name in ("project", "entity", "tags", "notes", "displayName")]
    assert (told, wandb.keys) == (["filings", "bank", ["a", "b;c"], "$(HOME)", "First"], {KEY})
    kept = [file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()]
    assert not any(KEY.encode() in data for data in kept + receiver.bodies)

    phases = ["queue", "fetch", "download", "queue", "check", "queue", ("train", ["training"]), "queue", "export"]
    spans = [span for span in receiver.traces if span.trace_id.hex() == TRACE]
    assert tree(spans) == [(f"POST {JOBS}", [("job", [*phases, "publish"])])]
    assert {resource["service.name"] for resource in receiver.resources} == {"customizer"}
    assert [log.body.string_value for log in receiver.logs if log.trace_id.hex() == TRACE] == [
        f"The job {job} has ended as completed."
    ]
    counts = {otlp.attributes(point)["status"]: point.as_int for point in receiver.points("tunewright.jobs")}
    assert counts["completed"] == sum(counts.values()) == 1
    assert JOBS in {otlp.attributes(point)["http.route"] for point in receiver.points("http.server.request.duration")}


def test_a_trace_survives_a_restart_and_a_collector_that_was_away(home, tiny_models, monkeypatch):
    mime_commands(monkeypatch)
    use(monkeypatch, {"OTEL_EXPORTER_OTLP_PROTOCOL": "http/protobuf", "OTEL_EXPORTER_OTLP_TIMEOUT": 1})
    with otlp.receiving() as receiver:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", receiver.http)
        with serving(home, models=tiny_models) as api:
            until(api, job := api.post(JOBS, json=request(upload(api, HELD)), headers=TRACED).json()["id"], "running")
            api.get("/v1/health/live")
        (home / "jobs" / job / "release").write_text("Error: The loss is not finite.")
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{free_port()}")
        with serving(home, models=tiny_models) as api:
            wait_for(lambda: api.services.jobs.get(job).stage == "track", pause=0.05)
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", receiver.http)
        with serving(home, models=tiny_models) as api:
            settled(api, job)

    spans = [span for span in receiver.traces if span.trace_id.hex() == TRACE]
    phases = ["queue", "fetch", "download", "queue", "check", "queue", "train", "queue", "publish"]
    assert tree(spans) == [(f"POST {JOBS}", [("job", phases)])]
    whole, train = (next(span for span in spans if span.name == name) for name in ("job", "train"))
    assert (whole.status.code, whole.status.message) == (2, "The loss is not finite.")
    starts = [json.loads(line) for line in (home / "jobs" / job / "starts").read_text().splitlines()]
    assert starts[-1]["variables"]["TRACEPARENT"] == f"00-{TRACE}-{train.span_id.hex()}-01"
    assert not [span for span in receiver.traces if "health" in span.name]
    assert receiver.logs and receiver.metrics


def test_a_tracker_that_never_returns_is_given_up_with_its_key(home, tiny_models, monkeypatch, caplog):
    mime_commands(monkeypatch)
    monkeypatch.setattr(queue, "_UPLOAD_DEADLINE", -queue._UPLOAD_DEADLINE)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{free_port()}")
    with serving(home, models=tiny_models) as api:
        reply = api.post(JOBS, json=request(upload(api, HELD)), headers={"wandb-api-key": KEY}).json()
        until(api, reply["id"], "running")
        (folder := JobFolder(home, reply["id"])).run.path.mkdir()
        (folder.run.path / "spec.yaml").write_text("{}")
        api.post(f"{JOBS}/{reply['id']}/cancel")
        settled(api, reply["id"])
    assert "Giving up" in caplog.text and folder.wandb_key is None
    assert "It is disabled on this server." in [warning.get("explanation") for warning in reply["warnings"]]


def test_wandbs_settings_have_customizers_precedence(home, tiny_models, monkeypatch):
    monkeypatch.delenv("WANDB_MODE")
    with serving(home, models=tiny_models) as api:
        data = upload(api)

        def draft(**fields):
            return submissions.draft(api.services, JobRequest(**request(data, fields=fields)))

        described = {"project": "team/loans", "description": "x" * 200_000}
        bare, job = draft(), draft(**described)
        full = draft(**described, integrations=[{"wandb": {"project": "own", "entity": "us", "notes": "mine"}}])

    def told(job, key=KEY):
        variables = commands.job_variables(job, SimpleNamespace(wandb_key=key, path=Path()))
        return [variables.get(f"WANDB_{name}") for name in ("MODE", "API_KEY", "PROJECT", "ENTITY", "NOTES")]

    assert told(bare) == [None, KEY, "nvidia-nemo-customizer", None, None]
    assert told(job) == [None, KEY, "team-loans", None, "x" * 16_000]
    use(monkeypatch, {"WANDB_PROJECT": "deployed", "WANDB_ENTITY": "firm", "WANDB_NOTES": "usual"})
    assert told(job) == [None, KEY, "deployed", "firm", "usual"]
    assert told(full) == [None, KEY, "own", "us", "mine"]
    assert told(full, None)[0] == "disabled" and "header" in next(commands.tracker_warnings(full, None)).explanation
    monkeypatch.setenv("WANDB_API_KEY", "the server's")
    assert (told(bare, None)[:2], told(bare)[1], list(commands.tracker_warnings(full, None))) == (
        [None, "the server's"],
        KEY,
        [],
    )


def test_prometheus_accepts_the_metrics_and_they_are_right(home, new_database, tiny_models, monkeypatch):
    mime_commands(monkeypatch)
    promtool = otlp.program("promtool")
    with serving(home, database=new_database(), models=tiny_models) as api:
        data = upload(api, HELD)
        until(api, running := submit(api, data), "running")
        waiting = submit(api, data)
        wait_for(lambda: said(api, waiting)[-2:] == ["DatasetCheckCompleted", "NotEnoughResources"])
        with api.services.jobs.editing(running) as (job, _):
            job.progress.tokens_per_second = 1234.5
        for number in range(3):
            api.get(f"{JOBS}/cust-{number}/status")
            api.request(f"ODD{'X' * number}", f"/nowhere/{number}")
        wait_for(lambda: scraped(api)["training_tokens_per_second",] == 1234.5)

        found, page = scraped(api), api.get("/metrics").text
        checked = subprocess.run([promtool, "check", "metrics"], input=page, capture_output=True, text=True)
        assert (checked.returncode, checked.stdout + checked.stderr) == (0, "")
        assert [found["jobs", status] for status in ("running", "pending", "failed")] == [1, 1, 0]
        assert [found["queued_jobs", stage] for stage in ("check", "train")] == [0, 1]
        assert found["oldest_queued_job_age_seconds",] > 0
        assert found["http_requests_total", "GET", JOBS + "/{job_id}/status", "404"] == 3
        assert found["http_requests_total", "other", "other", "404"] == 3
        assert "cust-" not in page and "nowhere" not in page

        monkeypatch.setattr(
            api.services.database, "_engine", Database(f"postgresql://127.0.0.1:{free_port()}", home)._engine
        )
        wait_for(lambda: scraped(api)["database_up",] == 0)
        assert ("jobs", "running") not in scraped(api)


def test_a_malformed_header_is_not_quoted(monkeypatch, caplog):
    use(
        monkeypatch,
        {"OTEL_EXPORTER_OTLP_ENDPOINT": "http://127.0.0.1:4318", "OTEL_EXPORTER_OTLP_HEADERS": f"Bearer {KEY}"},
    )
    assert make_exporters("logs")
    assert "Write NAME=VALUE" in caplog.text and KEY not in caplog.text


def test_a_server_without_opentelemetry_does_not_import_it(home, no_models):
    code = f"""if True:
        import sys
        from tunewright.service.app import Settings, make_app
        from pathlib import Path
        make_app(Settings(home={str(home)!r}, models=Path({str(no_models)!r})))
        heavy = ("opentelemetry.sdk", "grpc", "wandb", "tensorboard")
        print([name for name in sys.modules if name.startswith(heavy)])"""
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "[]\n"
