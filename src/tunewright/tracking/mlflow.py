"""MLflow, through its own client. Only the uploader imports this.

Its SQL stores ignore a point that they already have, so one whose reply was lost can be sent again.
"""

import base64
import configparser
import json
import os
import re
import time
from collections.abc import Sequence
from contextlib import suppress
from urllib.parse import quote, unquote, urlsplit

from tunewright.errors import RunError, SpecError
from tunewright.runs.folder import REPORT
from tunewright.tracking import Busy, Outcome, Point, Tracker

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"  # the client reads this as it is imported
os.environ["MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT"] = "true"  # that pipe is broken once training is killed

from mlflow import MlflowClient, MlflowException, entities
from mlflow.utils.credentials import get_default_host_creds, read_mlflow_creds
from mlflow.utils.rest_utils import http_request_safe

_STATUS = {"running": "RUNNING", "finished": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}
_LONGEST_VALUE = 500  # that every release takes
_ID_TAG = "tunewright.id"
# The client's own pauses add up to four minutes, in which nobody would be told. The uploader does the long waiting.
_REQUEST_LIMITS = {"TIMEOUT": "30", "MAX_RETRIES": "3", "BACKOFF_FACTOR": "0"}
_TRANSIENT_STATUS = re.compile(r"(?:too many|error code) (408|429|50[234])\b")


class MLflow(Tracker):
    def locate(self) -> str:
        _set_request_limits()
        self._url, self._given_id = _address(), os.environ.get("MLFLOW_RUN_ID", "")
        self._secrets, self._client = _secrets(), MlflowClient(self._url)
        workspace = os.environ.get("MLFLOW_WORKSPACE", "").strip()
        self._workspace_query = "" if workspace in ("", "default") else f"?workspace={quote(workspace, safe='')}"
        return f"{self._url}{self._workspace_query} {self._given_id}".strip()

    def open(self) -> None:
        found = self._client.get_run(self._given_id) if self._given_id else self._existing_run() or self._new_run()
        self._id, self._artifacts, self._parameters = found.info.run_id, found.info.artifact_uri, found.data.params
        if self.state.place.get("run_id") != self._id:
            self.state.forget()
        self.state.place = {"run_id": self._id}
        page = f"experiments/{found.info.experiment_id}/runs/{self._id}"
        self.state.link = f"{self._url}/#/{page}{self._workspace_query}"

    def send_parameters(self) -> None:
        """Log the settings as parameters. Those cannot change, so one that a resume has changed becomes a tag."""
        texts = {
            key: (value if isinstance(value, str) else json.dumps(value))[:_LONGEST_VALUE]
            for key, value in self.history.parameters().items()
        }
        known = self._parameters
        params = [entities.Param(key, text) for key, text in texts.items() if key not in known]
        tags = [entities.RunTag(key, text) for key, text in texts.items() if known.get(key, text) != text]
        self._client.log_batch(self._id, params=params, tags=tags, synchronous=True)
        if self.history.outcome(training=True) == "running":
            self._client.update_run(self._id, status="RUNNING")

    def send(self, points: Sequence[Point]) -> None:
        metrics = [
            entities.Metric(key, value, round(1000 * point.time), point.step)
            for point in points
            for key, value in point.metrics.items()
        ]
        self._client.log_batch(self._id, metrics, synchronous=True)
        # A store that refuses files must not hold up the curves. Sending the report will name its fault.
        with suppress(Exception):
            for point in (point for point in points if point.answers):
                self._store(f"answers/step_{point.step:07d}.txt", point.answers.encode())

    def send_report(self, page: bytes) -> None:
        self._store(REPORT, page)

    def _store(self, path: str, content: bytes) -> None:
        """Ask the server to store the file first, since the client would write to a place that we may not see."""
        if urlsplit(self._artifacts).scheme not in ("mlflow-artifacts", "http", "https"):
            with suppress(MlflowException):
                route, query = "/ajax-api/2.0/mlflow/upload-artifact", {"run_uuid": self._id, "path": path}
                http_request_safe(get_default_host_creds(self._url), route, "POST", params=query, data=content)
                return
        self._client.log_text(self._id, content.decode(), path)

    def close(self, outcome: Outcome) -> None:
        if outcome != "running":
            self._client.set_terminated(self._id, _STATUS[outcome], self._time(-1))

    def explain(self, error: Exception) -> Exception:
        if not isinstance(error, MlflowException):
            return error
        said = error.message
        for secret in self._secrets:
            said = said.replace(secret, "***")
        if status := _TRANSIENT_STATUS.search(said):
            return Busy(f"{self._url} keeps answering with status {status[1]}.")
        if cause := re.search(r"\[(?:Errno -?\d+|SSL[^]]*)][^\"')]*|timed out", said):
            return RunError(f"{self._url} gave no answer ({cause[0].strip()}).")
        return RunError(f"{self._url}: {said[:400]}")

    def _existing_run(self) -> entities.Run | None:
        if not (run_id := self.state.place.get("run_id")):
            return None
        try:
            found = self._client.get_run(run_id)
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return None
        return None if found.info.lifecycle_stage == "deleted" else found

    def _new_run(self) -> entities.Run:
        """Create the tracked run, unless an earlier attempt did so and never got the reply."""
        experiment = self._experiment()
        if made := self._client.search_runs([experiment], f"tags.`{_ID_TAG}` = '{self.state.id}'"):
            return made[0]
        self.history.read()
        name = os.environ.get("MLFLOW_RUN_NAME") or self.name
        return self._client.create_run(experiment, self._time(0), {_ID_TAG: self.state.id}, name)

    def _experiment(self) -> str:
        name, number = os.environ.get("MLFLOW_EXPERIMENT_NAME"), os.environ.get("MLFLOW_EXPERIMENT_ID")
        if not name and (number or not self._workspace_query):  # only the default workspace has experiment 0
            return number or "0"
        if not (found := self._client.get_experiment_by_name(name := name or "Default")):
            try:
                return self._client.create_experiment(name)
            except MlflowException:  # another job of a sweep may have just made it
                if not (found := self._client.get_experiment_by_name(name)):
                    raise
        if found.lifecycle_stage == "deleted":
            raise SpecError(f"The experiment {name!r} was deleted. Restore it, or change MLFLOW_EXPERIMENT_NAME.")
        return found.experiment_id

    def _time(self, index: int) -> int:
        """Return the time of the first (0) or the last (-1) event, in milliseconds."""
        milestones, latest = self.history.milestones, self.history.latest
        seconds = milestones[index]["time"] if milestones else time.time()
        return round(1000 * (max(seconds, latest.time) if index and latest else seconds))


def _set_request_limits() -> None:
    for setting, default in _REQUEST_LIMITS.items():
        name = f"MLFLOW_HTTP_REQUEST_{setting}"
        os.environ[name] = os.environ.get(name) or default
        if not os.environ[name].isdecimal():
            raise SpecError(f"{name} must be a whole number.")
    if not int(os.environ["MLFLOW_HTTP_REQUEST_TIMEOUT"]):
        os.environ["MLFLOW_HTTP_REQUEST_TIMEOUT"] = str(24 * 3600)  # 0 asks for no limit, which the client lacks


def _address() -> str:
    """Return the server's address. A user and a password move to their own variables, since the client quotes it."""
    try:
        parts = urlsplit(os.environ["MLFLOW_TRACKING_URI"].strip())
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and "@" not in parts.path
    except ValueError:
        valid = False
    if not valid:
        raise SpecError("MLFLOW_TRACKING_URI must be a server's address, such as http://localhost:5000.")
    for name, value in (("MLFLOW_TRACKING_USERNAME", parts.username), ("MLFLOW_TRACKING_PASSWORD", parts.password)):
        if value and not os.environ.get(name):
            os.environ[name] = unquote(value)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path.rstrip('/')}"


def _secrets() -> list[str]:
    """Return the credentials that the client will send, in each form that a server could quote."""
    token = os.environ["MLFLOW_TRACKING_TOKEN"] = os.environ.get("MLFLOW_TRACKING_TOKEN", "").strip()
    if not (token.isascii() and token.isprintable()):
        raise SpecError("MLFLOW_TRACKING_TOKEN holds a character that cannot be sent in a header.")
    try:
        user, password = read_mlflow_creds()
    except configparser.Error:  # whose message quotes the line
        raise SpecError("~/.mlflow/credentials is not a valid INI file. Write a % in a password as %%.") from None
    basic = user and password and base64.b64encode(f"{user}:{password}".encode()).decode()
    return [secret for secret in (basic, token, password) if secret]
