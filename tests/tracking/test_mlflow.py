"""What users of MLflow's own client expect, against a real server and a gateway in front of it."""

import base64
import json
import os
import ssl
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx2
import pytest

import tunewright
from tunewright import TunewrightError
from tunewright.runs.folder import REPORT, RunWriter

from support import trackers
from support.cluster import on_loopback_only
from support.trackers import losses, made_up, use

PAGE = "<p>The loss fell by ½.</p>\n".encode()


def basic(pair):
    return f"Basic {base64.b64encode(pair.encode()).decode()}"


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / ".mlflow").mkdir()
    ((run := made_up(tmp_path / "run")).path / REPORT).write_bytes(PAGE)
    return run


@contextmanager
def gateway(mlflow, refusal, tls=None):
    """`refusal` gives a request's status, or None to pass it on. A refusal quotes the credentials."""
    heard = set()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            heard.add(credentials := self.headers["Authorization"])
            body = self.rfile.read(int(self.headers["Content-Length"] or 0))
            status, content = refusal(self), f"Who is {credentials}?".encode()
            if not status:
                headers = {"Content-Type": self.headers["Content-Type"] or "text/plain"}
                reply = httpx2.request(
                    self.command, mlflow.url + self.path, content=body, headers=headers, trust_env=False, timeout=120
                )
                status, content = reply.status_code, reply.content
            self.send_response(status)
            self.send_header("Location", "/login")
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)

        do_GET = do_PUT = do_POST

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.socket = tls.wrap_socket(server.socket, server_side=True) if tls else server.socket
        threading.Thread(target=server.serve_forever, args=(0.05,)).start()
        try:
            yield f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}", heard
        finally:
            server.shutdown()


def test_a_run_goes_to_its_workspace(run, tmp_path, monkeypatch):
    with trackers.mlflow(tmp_path, workspaces=True) as server:
        team = server.new_workspace("team")
        use(monkeypatch, {"MLFLOW_TRACKING_URI": server.url, "MLFLOW_WORKSPACE": "team"})
        assert tunewright.track(run)["mlflow"].endswith("?workspace=team")
        assert (team.series("Default", "train/loss"), team.report("Default")) == (losses(run), PAGE)
        assert not server.runs("Default")


@pytest.mark.parametrize("kind", ["proxied", "folder"])
def test_the_report_goes_to_the_experiments_own_location(kind, mlflow, run, tmp_path, monkeypatch):
    location = "mlflow-artifacts:/teams/finance" if kind == "proxied" else str(tmp_path / "artifacts")
    mlflow.call("experiments/create", name=kind, artifact_location=location)
    use(monkeypatch, {"MLFLOW_TRACKING_URI": mlflow.url, "MLFLOW_EXPERIMENT_NAME": kind})
    tunewright.track(run)
    assert mlflow.report(kind) == PAGE


def test_the_credentials_file_is_used_and_a_busy_server_is_waited_for(mlflow, run, tmp_path, monkeypatch):
    lines = "[mlflow]\nmlflow_tracking_username = me\nmlflow_tracking_password = hidden\n"
    (tmp_path / ".mlflow/credentials").write_text(lines)
    refusals = {"runs/log-batch": [429], "runs/update": [429] * 5}  # the second, more than the client tries by itself

    def refusal(request):
        left = refusals.get(request.path.removeprefix("/api/2.0/mlflow/"))
        return left.pop() if left else None

    with gateway(mlflow, refusal) as (url, heard):
        use(monkeypatch, {"MLFLOW_TRACKING_URI": url, "MLFLOW_EXPERIMENT_NAME": "busy"})
        tunewright.track(run)
    assert heard == {basic("me:hidden")} and not any(refusals.values())
    assert (mlflow.series("busy", "train/loss"), mlflow.report("busy")) == (losses(run), PAGE)
    assert mlflow.runs("busy")[0]["info"]["status"] == "FINISHED"

    (tmp_path / ".mlflow/credentials").write_text(lines.replace("hidden", "%hidden"))
    with pytest.raises(TunewrightError, match="not a valid INI file") as raised:
        tunewright.track(run)
    assert "hidden" not in str(raised.value)


def test_a_ledger_of_the_first_release_goes_on(mlflow, run, monkeypatch):
    """The server is left empty, so that whatever is sent again shows."""
    run_id = mlflow.call("runs/create", **mlflow.call("experiments/create", name="stored"))["run"]["info"]["run_id"]
    ledger = {"id": "0" * 32, "destination": mlflow.url, "place": {"run_id": run_id}, "sent": {"train": 3}}
    (run.path / "tracking").mkdir()
    (run.path / "tracking/mlflow.json").write_text(json.dumps(ledger | {"link": "", "report": None, "complete": None}))
    RunWriter(run).log("end", step=5)
    use(monkeypatch, {"MLFLOW_TRACKING_URI": mlflow.url.replace("://", "://me:hidden@") + "/"})
    assert tunewright.track(run)["mlflow"].endswith(run_id)
    assert mlflow.series("stored", "train/loss") == losses(run)[3:]


@pytest.mark.parametrize(
    ("status", "variables", "header"),
    [
        (302, {"MLFLOW_TRACKING_TOKEN": "hidden\n"}, "Bearer hidden"),
        (
            401,
            {"MLFLOW_TRACKING_USERNAME": "me", "MLFLOW_TRACKING_PASSWORD": "hidden", "MLFLOW_TRACKING_TOKEN": "other"},
            basic("me:hidden"),
        ),
    ],
)
def test_credentials_are_sent_and_never_shown(status, variables, header, run, monkeypatch):
    """A login page does not pass for success."""
    with gateway(None, lambda request: 200 if request.path == "/login" else status) as (url, heard):
        use(monkeypatch, variables | {"MLFLOW_TRACKING_URI": url})
        with pytest.raises(TunewrightError, match=r"Who is \w+ \*\*\*\?'$"):
            tunewright.track(run)
    assert heard == {header}


def test_certificates_are_checked_and_offered(run, tmp_path, monkeypatch):
    pem = tmp_path / "both.pem"
    options = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-addext", "subjectAltName=IP:127.0.0.1"]
    made = ["openssl", "req", "-x509", "-nodes", "-subj", "/CN=test", *options, "-keyout", "-"]
    pem.write_bytes(subprocess.run(made, check=True, capture_output=True).stdout)
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=pem)
    tls.load_cert_chain(pem)
    tls.verify_mode = ssl.CERT_REQUIRED
    with gateway(None, lambda _: 401, tls) as (url, _):
        use(monkeypatch, {"MLFLOW_TRACKING_URI": url, "MLFLOW_TRACKING_CLIENT_CERT_PATH": pem})
        monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
        for name, value, cause in (
            ("INSECURE_TLS", "false", "CERTIFICATE_VERIFY_FAILED"),
            ("INSECURE_TLS", "true", "code 401"),
            ("SERVER_CERT_PATH", pem, "code 401"),
            ("SERVER_CERT_PATH", tmp_path / "absent", "invalid path: .*absent"),
        ):
            with monkeypatch.context() as patch, pytest.raises(TunewrightError, match=cause):
                patch.setenv(f"MLFLOW_TRACKING_{name}", str(value))
                tunewright.track(run)


def test_the_client_is_not_imported_by_training_and_has_no_telemetry():
    code = """if True:
        import sys, tunewright.cli, tunewright.tracking.uploader
        assert "mlflow" not in sys.modules
        import os, tunewright.tracking.mlflow, mlflow.telemetry
        assert mlflow.telemetry.get_telemetry_client() is None and os.environ["MLFLOW_DISABLE_TELEMETRY"] == "true"
    """
    # MLflow switches its telemetry off by itself under pytest or CI, so none of their variables is passed on.
    variables = {"PYTHONPATH": os.pathsep.join(sys.path), "PATH": os.environ["PATH"]}
    subprocess.run([*on_loopback_only(), sys.executable, "-c", code], env=variables, check=True)
