"""Scoring and exporting an ended job."""

import time

import pytest
from PIL import Image

from support import tiny
from support.cluster import wait_for
from support.jobs import ROWS, completed, fork_commands, lines, mime_commands, submit, until, upload
from support.service import serving


@pytest.fixture(scope="module")
def server(tmp_path_factory, tiny_models):
    ((checkout := tmp_path_factory.mktemp("llama.cpp")) / "convert_hf_to_gguf.py").write_text("exit('Unknown model.')")
    with serving(tmp_path_factory.mktemp("home"), models=tiny_models, llama_cpp=checkout) as api:
        yield api


@pytest.fixture(scope="module")
def job(server, tmp_path_factory):
    """The address of a completed job's results. One of its test rows names an image outside its dataset."""
    Image.new("RGB", (64, 48)).save(outside := tmp_path_factory.mktemp("outside") / "a.png")
    test = [{"prompt": "unseen", "completion": "a"}, tiny.chat_row("look", "b", str(outside))]
    data = upload(server, {"training/a.jsonl": lines(ROWS), "test/b.jsonl": lines(test)})
    with pytest.MonkeyPatch.context() as patch:
        fork_commands(patch)
        return f"/_console/jobs/{completed(server, submit(server, data, max_steps=1))['id']}"


def settled(server, job):
    wait_for(lambda: not server.get(job).json()["busy"], pause=0.05)
    return server.get(job).json()


def test_test_rows_are_scored_and_cannot_name_a_file_outside_the_dataset(server, job, monkeypatch):
    fork_commands(monkeypatch)
    server.post(f"{job}/score", json={"split": "test", "metric": "exact", "longest": 8}).raise_for_status()
    results = settled(server, job)["score"]["results"]
    assert (results["all"]["rows"], results["all"]["metrics"], results["overlap"]) == (1, ["exact"], 0)
    assert "must be a file of the data set" in results["skipped_reasons"][0]["reason"]


def test_a_failure_names_its_cause_and_frees_the_device(server, job, monkeypatch):
    fork_commands(monkeypatch)
    server.post(f"{job}/score", json={"dataset": upload(server, {"a.jsonl": b'{"text": "plain"}'})}).raise_for_status()
    error = settled(server, job)["score"]["error"]
    assert "it is plain text, with no question" in error and str(server.services.settings.home) not in error
    with server.services.database.read() as connection:
        assert server.services.devices.free(connection)


def test_a_converter_that_fails_is_quoted_and_leaves_no_download(server, job, monkeypatch):
    fork_commands(monkeypatch)
    server.post(f"{job}/gguf").raise_for_status()
    assert "Unknown model." in settled(server, job)["exports"]["gguf"]["error"]
    assert server.get(f"{job}/gguf").status_code == 404


def test_only_built_in_metrics_and_offered_formats_are_taken(server, job):
    assert server.post(f"{job}/score", json={"metric": "mine.py:reward"}).status_code == 422
    for name in ("gguf-q2", "run", "data"):
        assert server.post(f"{job}/{name}").status_code == server.get(f"{job}/{name}").status_code == 404
        server.delete(f"{job}/{name}")
    assert settled(server, job)["obstacle"] is None


def test_a_task_waits_for_a_training_job_and_can_be_stopped(server, job, monkeypatch):
    mime_commands(monkeypatch)
    other = until(server, submit(server, upload(server, {"a.jsonl": lines(ROWS), "hold": b""})), "running")["id"]
    assert "has not ended" in server.post(f"/_console/jobs/{other}/merged").text
    server.post(f"{job}/merged").raise_for_status()
    assert server.post(f"{job}/merged").status_code == 409
    time.sleep(0.6)  # a round of the queue
    assert server.get(job).json()["exports"]["merged"]["state"] == "waiting"
    server.delete(f"{job}/merged")
    assert settled(server, job)["exports"]["merged"] is None
    server.services.queue.cancel(other)
