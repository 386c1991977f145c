"""Downloads that fail, through the hub's real client: the cause is named, and the next try continues."""

import os
import shutil
import subprocess
import threading
import time

import pytest
from huggingface_hub import constants

import tunewright
from tunewright import TunewrightError
from tunewright.config.hub import downloading
from tunewright.errors import ModelError

from support import hub_server, tiny
from support.outside import absent, command
from support.workspace import configure

SHARD = "model-00002-of-00003.safetensors"


@pytest.fixture
def hub(checkpoint, text_file, tmp_path, monkeypatch):
    (rows := tmp_path / "rows").mkdir()
    shutil.copy(text_file, rows / "train.jsonl")
    hub_server.without_pauses(monkeypatch)
    repositories = {"owner/model": checkpoint("vision"), "owner/rows": rows}
    with hub_server.serving(monkeypatch, tmp_path / "cache", repositories) as server:
        yield server


def fetched(hub):
    return {path.rpartition("/")[2] for method, path in hub.requests if method == "GET" and "/resolve/" in path}


def tried(kind, checkpoint, text_file, tmp_path):
    """A way to download, and the last file that it needs."""
    spec = tiny.spec_for(checkpoint("vision"), text_file, "train.max_steps=1")
    if kind == "cookbook":
        config = configure(tmp_path, HF_MODEL="owner/model", TRAIN_FILE=text_file)
        return lambda: tunewright.run_cookbook(config, "download"), SHARD
    settings, file = {
        "model": (["model.path=owner/model"], SHARD),
        "teacher": (["objective=distill", "distill.teacher=owner/model"], SHARD),
        "data": (["data.path=hf://datasets/owner/rows"], "train.jsonl"),
    }[kind]
    return lambda: tunewright.train(spec.updated(*settings), tmp_path / "run"), file


@pytest.mark.parametrize("kind", ["model", "teacher", "data", "cookbook"])
def test_a_time_out_is_named_and_the_download_continues(kind, hub, checkpoint, text_file, tmp_path, monkeypatch):
    work, file = tried(kind, checkpoint, text_file, tmp_path)
    mended = threading.Event()
    hub.before = lambda request: request.command == "GET" and request.path.endswith(file) and mended.wait()
    with monkeypatch.context() as patch, pytest.raises(TunewrightError, match=r"timed out.*continues") as raised:
        patch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 0.3)
        work()
    assert "HF_TOKEN" not in str(raised.value)
    had = {path.name for path in tmp_path.rglob("model-*.safetensors")}
    mended.set()
    hub.requests.clear()
    work()
    assert file in fetched(hub) and not had & fetched(hub) and (had or kind == "data")


def test_a_full_disk_is_named_and_the_download_continues(hub, checkpoint, text_file, tmp_path, monkeypatch):
    size = sum(file.stat().st_size for file in checkpoint("vision").iterdir())
    (cache := tmp_path / "cache").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={size * 3 // 4}", "tmpfs", cache]).returncode:
        absent("only root can mount a small disk")
    try:
        arguments = ["--model", "owner/model", "--data", str(text_file), "--out", str(tmp_path / "run")]
        variables = {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(cache)}
        failed = command("train", *arguments, env=os.environ | variables)
        assert failed.returncode == 2 and f"to {cache}: the disk is full" in " ".join(failed.stderr.split())
        assert "Traceback" not in failed.stderr and "HF_TOKEN" not in failed.stderr
        subprocess.run(["mount", "-o", f"remount,size={4 * size}", cache], check=True)
        had = {file.name for file in cache.glob("*/snapshots/*/*")}
        hub.requests.clear()
        tried("model", checkpoint, text_file, tmp_path)[0]()
        assert had and fetched(hub) and not had & fetched(hub)
    finally:
        subprocess.run(["umount", "--lazy", cache], check=True)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("silent", "timed out"),
        ("offline", "HF_HUB_OFFLINE is set"),
        ("cut", "the connection broke"),
        (429, "limiting requests"),
        (503, "HTTP 503"),
        ("revision", "not that revision"),
    ],
)
@pytest.mark.parametrize("kind", ["model", "data"])
def test_only_a_refusal_is_blamed_on_the_token(fault, cause, kind, hub, checkpoint, text_file, tmp_path, monkeypatch):
    def spoil(request):
        if fault == "silent":
            time.sleep(0.5)
        elif fault != "cut":
            request._send(
                *((404, b"", {"X-Error-Code": "RevisionNotFound"}) if fault == "revision" else (fault, b"", {}))
            )
        raise ConnectionAbortedError

    hub.before = spoil
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", fault == "offline")
    monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 0.05 if fault == "silent" else 10)
    with pytest.raises(TunewrightError, match=cause) as raised:
        tried(kind, checkpoint, text_file, tmp_path)[0]()
    assert "HF_TOKEN" not in str(raised.value)


def test_the_storage_clients_full_disk_is_recognised():
    with pytest.raises(ModelError, match="the disk is full"), downloading("owner/model", ModelError):
        raise RuntimeError("Data processing error: CAS service error : IO Error: No space left on device (os error 28)")
