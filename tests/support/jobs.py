"""Jobs for the service's tests, and two quicker ways to run their commands."""

import base64
import json
import os
import sys
import uuid
from pathlib import Path

from tunewright.launch import local

from support.children import FORKS
from support.cluster import wait_for

JOBS = "/v1/customization/jobs"
MIME = (sys.executable, "-I", "-S", str(Path(__file__).with_name("mime.py")))
ROWS = [{"prompt": f"the cost of {number} is", "completion": f"about {number * 7}"} for number in range(20)]


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def upload(api, files=None, name=None):
    """A registered dataset's name."""
    name = name or uuid.uuid4().hex
    api.post("/v1/hf/api/repos/create", json={"name": name, "organization": "team", "type": "dataset"})
    entries = [
        {"key": "file", "value": {"path": path, "encoding": "base64", "content": base64.b64encode(data).decode()}}
        for path, data in (files or {"training/rows.jsonl": lines(ROWS)}).items()
    ]
    commit = lines([{"key": "header", "value": {"summary": "Rows"}}, *entries])
    api.post(f"/v1/hf/api/datasets/team/{name}/commit/main", content=commit).raise_for_status()
    api.post("/v1/datasets", json={"name": name, "namespace": "team", "files_url": f"hf://datasets/team/{name}"})
    return f"team/{name}"


def request(dataset, config="test/tiny", fields=None, **hyperparameters):
    defaults = {"finetuning_type": "lora", "batch_size": 4, "learning_rate": 0.01, "seed": 1}
    return {"config": config, "dataset": dataset, "hyperparameters": defaults | hyperparameters, **(fields or {})}


def submit(api, dataset, config="test/tiny", fields=None, **hyperparameters):
    reply = api.post(JOBS, json=request(dataset, config, fields, **hyperparameters))
    assert reply.status_code == 200, reply.text
    return reply.json()["id"]


def said(api, job):
    return [entry["message"] for entry in api.get(f"{JOBS}/{job}/status").json()["status_logs"]]


def until(api, job, *states):
    """The job, once it is in one of these states or has ended."""
    awaited = (*states, "completed", "failed", "cancelled")
    wait_for(lambda: api.get(f"{JOBS}/{job}").json().get("status") in awaited, 400, 0.05)
    return api.get(f"{JOBS}/{job}").json()


def completed(api, job):
    found = until(api, job)
    assert found["status"] == "completed", (found["status_details"], api.get(f"{JOBS}/{job}/container-logs").text)
    return found


def stop_commands(home):
    """They outlive their server."""
    for lock in home.glob("jobs/*/*/.running"):
        local.LocalLauncher().stop(lock.parent)


def fork_commands(monkeypatch):
    """The real commands, in processes that have already imported torch. The queue waits while one runs."""

    def start(_, task, folder, variables):
        folder.mkdir(exist_ok=True)
        child = FORKS.Process(target=_run, args=(task.arguments, folder / f"{task.name}.log", dict(variables)))
        child.start()
        child.join()
        (folder / local.STATUS).write_text(str(child.exitcode))
        (folder / ".running").touch()

    monkeypatch.setattr(local.LocalLauncher, "start", start)


def _run(arguments, log, variables):
    from tunewright.cli import main

    with log.open("a") as stream:
        for descriptor in (1, 2):
            os.dup2(stream.fileno(), descriptor)
    os.environ.update(variables)
    sys.argv = ["tunewright", *arguments]
    main()


def mime_commands(monkeypatch):
    """The real launcher, with commands that only leave the right files. See `mime.py`."""
    monkeypatch.setattr(local, "COMMAND", MIME)
