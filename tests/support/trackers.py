"""A real MLflow server, and readers of what W&B and TensorBoard keep."""

import copy
import json
import os
import struct
import subprocess
import sys
from collections import defaultdict
from contextlib import contextmanager
from pathlib import Path

import httpx2

from tunewright import Run, Spec
from tunewright.runs.folder import RunWriter

from support.cluster import wait_for
from support.outside import absent
from support.postgres import free_port


class MLflow:
    """Its Flask application in one process, which starts in a third of the time that `mlflow server` takes."""

    def __init__(self, folder, workspaces):
        self._workspaces = workspaces
        self._python, self._folder, self._port = Path(sys.prefix, "mlflow/bin/python"), folder, free_port()
        if not self._python.exists():
            absent("MLflow is not installed; `make test` does that")
        self.url = f"http://127.0.0.1:{self._port}"
        self._client = httpx2.Client(base_url=self.url, trust_env=False, timeout=120)

    def start(self):
        variables = {
            "_MLFLOW_SERVER_FILE_STORE": f"sqlite:///{self._folder}/mlflow.db",
            "_MLFLOW_SERVER_ARTIFACT_ROOT": "mlflow-artifacts:/",
            "_MLFLOW_SERVER_ARTIFACT_DESTINATION": str(self._folder / "artifacts"),
            "_MLFLOW_SERVER_SERVE_ARTIFACTS": "true",
            "MLFLOW_ENABLE_WORKSPACES": str(self._workspaces),
            "MLFLOW_DISABLE_TELEMETRY": "true",
            "DO_NOT_TRACK": "true",
            "PATH": os.environ["PATH"],
        }
        command = [
            self._python,
            "-m",
            "flask",
            "--app=mlflow.server",
            "run",
            "--host=127.0.0.1",
            f"--port={self._port}",
        ]
        with (self._folder / "log").open("a") as log:
            self.process = subprocess.Popen(command, cwd=self._folder, env=variables, stdout=log, stderr=log)
        wait_for(self._answers)

    def stop(self):
        self.process.kill()
        self.process.wait()

    def call(self, route, **body):
        return self._client.post(f"/api/2.0/mlflow/{route}", json=body).raise_for_status().json()

    def new_workspace(self, name):
        """The server as that workspace sees it."""
        self._client.post("/api/3.0/mlflow/workspaces", json={"name": name}).raise_for_status()
        view, headers = copy.copy(self), {"X-MLFLOW-WORKSPACE": name}
        view._client = httpx2.Client(base_url=self.url, headers=headers, trust_env=False, timeout=120)
        return view

    def runs(self, experiment):
        found = self._client.get("/api/2.0/mlflow/experiments/get-by-name", params={"experiment_name": experiment})
        ids = [found.json()["experiment"]["experiment_id"]] if found.is_success else []
        return self.call("runs/search", experiment_ids=ids).get("runs", []) if ids else []

    def series(self, experiment, key):
        """Of the experiment's one run."""
        if not (runs := self.runs(experiment)):
            return []
        (run,) = runs
        query = {"run_id": run["info"]["run_id"], "metric_key": key}
        points = self._client.get("/api/2.0/mlflow/metrics/get-history", params=query).json().get("metrics", [])
        return sorted((point["step"], point["value"]) for point in points)

    def report(self, experiment, path="report.html"):
        query = {"run_id": self.runs(experiment)[0]["info"]["run_id"], "path": path}
        return self._client.get("/get-artifact", params=query).raise_for_status().content

    def _answers(self):
        assert self.process.poll() is None, (self._folder / "log").read_text()
        try:
            return self._client.get("/api/2.0/mlflow/experiments/get?experiment_id=0").is_success
        except httpx2.TransportError:
            return False


@contextmanager
def mlflow(folder, workspaces=False):
    server = MLflow(folder, workspaces)
    try:
        server.start()
        yield server
    finally:
        server.stop()


def use(monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))


def made_up(folder, steps=5, ending="end"):
    folder.mkdir(exist_ok=True)
    writer = RunWriter(Run(folder))
    writer.begin(Spec(), {})
    writer.log("start", steps=steps)
    for step in range(1, steps + 1):
        writer.log("step", step=step, loss=1 / step, tokens=10, seconds=0.5)
    if ending:
        writer.log(ending, step=steps, message="The loss is not finite.")
    return writer.run


def losses(run, kind="step"):
    return [(event["step"], event["loss"]) for event in run.events(kind)]


def wandb_offline(folder):
    """Variables that keep the client off the network, and out of the home folder."""
    places = {f"WANDB_{name}_DIR": str(folder / name.lower()) for name in ("CONFIG", "CACHE", "DATA")}
    return places | {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}


def wandb_records(folder):
    """By kind, from every offline session under the folder. The files are LevelDB logs of the client's messages."""
    from wandb.proto.wandb_internal_pb2 import Record

    records, block = defaultdict(list), 32768
    for file in sorted(folder.glob("**/offline-run-*/*.wandb")):
        data, at, pieces = file.read_bytes(), 7, b""
        while at < len(data):
            at += left if (left := block - at % block) < 7 else 0
            _, size, kind = struct.unpack_from("<IHB", data, at)
            pieces, at = pieces + data[at + 7 : at + 7 + size], at + 7 + size
            if kind in (1, 4):  # a whole record, or the last piece of one
                record, pieces = Record.FromString(pieces), b""
                records[name := record.WhichOneof("record_type")].append(getattr(record, name))
    return records


def wandb_values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def wandb_series(folder, series):
    rows = [wandb_values(row.item) for row in wandb_records(folder)["history"]]
    return [(row[f"{series}/step"], row[f"{series}/loss"]) for row in rows if f"{series}/loss" in row]


def tensorboard_events(folder):
    """With its reader's own removal of repeated steps switched off."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    (run,) = folder.iterdir()
    return EventAccumulator(str(run), size_guidance={"scalars": 0}, purge_orphaned_data=False).Reload()
