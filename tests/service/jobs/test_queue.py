"""The queue's own rules, with stand-ins for the commands. test_jobs.py and test_crashes.py run the real ones."""

import inspect
import itertools
import json
import os
import signal
import subprocess
import time
from contextlib import contextmanager
from datetime import timedelta

import psutil
import pytest
from sqlalchemy import exc

from tunewright import Spec, TunewrightError
from tunewright.errors import DISK_FULL_STATUS, RANK_KILLED_STATUS
from tunewright.service.db import Database
from tunewright.service.devices import Devices
from tunewright.service.jobs import queue

from support.cluster import wait_for
from support.jobs import (
    JOBS,
    ROWS,
    completed,
    lines,
    mime_commands,
    request,
    said,
    stop_commands,
    submit,
    until,
    upload,
)
from support.outside import absent
from support.service import serving

HELD = {"training/rows.jsonl": lines(ROWS), "hold": b""}


@pytest.fixture(autouse=True)
def mimed(monkeypatch):
    mime_commands(monkeypatch)


@pytest.fixture
def home(tmp_path):
    yield (home := tmp_path / "a home's files")
    stop_commands(home)


@pytest.fixture
def two_gpus(tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho GPU-a; echo GPU-b\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def starts(home, job, command="train"):
    file = home / "jobs" / job / "starts"
    return [
        one
        for one in map(json.loads, file.read_text().splitlines() if file.exists() else [])
        if one["command"] == command
    ]


def training(home, job, count=1):
    wait_for(lambda: len(starts(home, job)) >= count, pause=0.02)
    return starts(home, job)[-1]


def release(home, job, text="", status=2):
    (home / "jobs" / job / "exit-status").write_text(str(status))
    (home / "jobs" / job / "draft").write_text(text)
    (home / "jobs" / job / "draft").rename(home / "jobs" / job / "release")


def gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def on(gpus, **option):
    option |= {"training_type": "sft", "finetuning_type": "lora", "num_gpus": gpus, "micro_batch_size": 1}
    return {"target": "test/tiny", "max_seq_length": 64, "training_options": [option]}


def test_gpus_go_to_jobs_in_order_and_cancelling_frees_them(home, new_database, tiny_models, two_gpus):
    with serving(home, database=new_database(), models=tiny_models) as api:
        data = upload(api, HELD)
        first = submit(api, data)
        assert training(home, first)["variables"]["CUDA_VISIBLE_DEVICES"] == "GPU-a"
        large, small = submit(api, data, on(8, tensor_parallel_size=8)), submit(api, data)
        for job in (large, small):  # a GPU is free, but the older job is waiting for it
            wait_for(lambda job=job: said(api, job)[-2:] == ["DatasetCheckCompleted", "NotEnoughResources"], pause=0.05)
            assert starts(home, job, "vet")[0]["variables"]["CUDA_VISIBLE_DEVICES"] == ""
        assert "asks for 8 GPUs, and the job gets 2" in api.get(f"{JOBS}/{large}").json()["warnings"][0]["message"]

        assert api.post(f"{JOBS}/{first}/cancel").json()["status"] == "cancelled"
        assert training(home, large)["variables"]["CUDA_VISIBLE_DEVICES"] == "GPU-a,GPU-b"
        assert gone(training(home, first)["pid"]) and not starts(home, small)
        parallel = Spec.load(home / "jobs" / large / "spec.yaml").parallel
        assert (parallel.processes, parallel.tp) == (2, "auto")

        assert api.post(f"/v1/customizations/{small}/cancel").json()["status"] == "cancelled"
        release(home, large)
        completed(api, large)
        assert not starts(home, small)
        assert api.post(f"{JOBS}/{first}/cancel").status_code == 200
        assert api.post(f"{JOBS}/{large}/cancel").status_code == 409
        model = f"/v1/models/{until(api, first)['output_model']}"
        wait_for(lambda: api.get(model).json()["artifact"]["status"] == "upload_failed")


def test_two_servers_never_start_a_job_twice(home, postgres_server, tiny_models, two_gpus):
    options = {"database": postgres_server.new_database(), "models": tiny_models}
    with serving(home, **options) as one, serving(home, **options) as other:
        data = upload(one)
        jobs = [submit(api, data) for api in (one, other) * 4]
        for job in jobs:
            completed(other, job)
            assert [len(starts(home, job, command)) for command in ("vet", "train", "export")] == [1, 1, 1]


def test_a_job_keeps_its_data_and_its_key_to_itself(home, tiny_models, monkeypatch):
    monkeypatch.setenv("TUNEWRIGHT_TOKEN", "the-servers-token")
    with serving(home, models=tiny_models) as api:
        data = upload(api, HELD, name="changing")
        reply = api.post(JOBS, json=request(data), headers={"wandb-api-key": "a-private-key"})
        upload(api, {"training/rows.jsonl": b"other rows"}, name="changing")
        variables = training(home, job := reply.json()["id"])["variables"]
        assert (home / "jobs" / job / "data/training/rows.jsonl").read_bytes() == lines(ROWS)
        assert variables["WANDB_API_KEY"] == "a-private-key" and "TUNEWRIGHT_TOKEN" not in variables
        assert api.delete("/v1/customization/targets/test/tiny").status_code == 409
        holders = [file.name for file in home.rglob("*") if file.is_file() and b"a-private-key" in file.read_bytes()]
        assert sorted(holders) == ["starts", "wandb.key"]
        assert (home / "jobs" / job / "wandb.key").stat().st_mode & 0o077 == 0
        assert "a-private-key" not in reply.text + api.get(f"{JOBS}/{job}/container-logs").text
        api.post(f"{JOBS}/{job}/cancel")
        wait_for(lambda: not (home / "jobs" / job / "wandb.key").exists())


def test_a_job_fails_of_its_own_error_but_is_started_again_after_a_kill(home, tiny_models, monkeypatch):
    monkeypatch.setattr(queue, "_BACKOFF", (0, 0))
    with serving(home, models=tiny_models) as api:
        data = upload(api, HELD)
        training(home, job := submit(api, data))
        younger = submit(api, data)
        wait_for(lambda: "NotEnoughResources" in said(api, younger), pause=0.05)
        os.kill(training(home, job)["pid"], signal.SIGKILL)
        training(home, job, 2)
        assert not starts(home, younger) and api.post(f"{JOBS}/{younger}/cancel").is_success
        release(home, job, f"step 1\nError: {home}/jobs/{job}/data has\n  a bad row.")
        assert until(api, job)["status_details"]["status_logs"][-1]["detail"] == f"{data} has\n  a bad row."
        assert api.get(f"{JOBS}/{job}/container-logs").json()["error"]["message"] == f"{data} has\n  a bad row."

        job = submit(api, data)
        for count in (1, 2, 3):
            process = psutil.Process(training(home, job, count)["pid"])
            (process.parent() if count == 2 else process).send_signal(signal.SIGKILL)
            wait_for(lambda process=process: gone(process.pid), pause=0.02)
        assert until(api, job)["status"] == "failed" and said(api, job)[-1] == "BackoffLimitExceeded"


def test_a_retry_is_decided_by_the_exit_status_and_not_by_the_message(home, tiny_models):
    with serving(home, models=tiny_models) as api:
        training(home, job := submit(api, upload(api, HELD)))
        release(home, job, "Error: A row is bad.", RANK_KILLED_STATUS)
        training(home, job, 2)
        release(home, job, "Error: A row says: No space left on device. Rank 0 got SIGKILL.")
        assert until(api, job)["status"] == "failed" and said(api, job)[-1] == "TrainingJobFailed"
        assert len(starts(home, job)) == 2


def test_timeouts_and_retention(home, tiny_models):
    with serving(home, models=tiny_models, timeout_hours=3 / 3600, keep_days=0) as api:
        slow, quick = submit(api, upload(api, HELD)), submit(api, upload(api))
        assert until(api, slow)["status"] == "failed" and said(api, slow)[-1] == "DeadlineExceeded"
        model = completed(api, quick)["output_model"]
        assert gone(training(home, slow)["pid"])
        wait_for(lambda: api.services.jobs.get(quick).stage == "kept", pause=0.05)
        api.services.retention.remove_old()
        assert not (home / "jobs" / quick).exists()
        repository, version = model.split("@")
        assert (
            api.get(f"/v1/hf/{repository}/resolve/{version}/adapter_config.json").json()["base_model_name_or_path"]
            == "test/tiny"
        )
        assert api.get(f"{JOBS}/{quick}/container-logs").json()["entries"][quick]["logs"] == {}


def test_the_limit_counts_every_try_and_no_outage_of_the_server(home, tiny_models):
    def set_back(api, **time):
        with api.services.jobs.editing(job) as (stored, _):
            stored.attempt.counted_to -= timedelta(**time)

    def minutes(api):
        return 60 * api.services.jobs.get(job).attempt.hours_used

    with serving(home, models=tiny_models, timeout_hours=1) as api:
        until(api, job := submit(api, upload(api, HELD)), "running")
        set_back(api, minutes=65)
        wait_for(lambda: minutes(api) >= 2, pause=0.05)
        os.kill(training(home, job)["pid"], signal.SIGKILL)
        training(home, job, 2)
        wait_for(lambda: api.services.jobs.get(job).attempt.counted_to, pause=0.05)
        assert minutes(api) < 10
        set_back(api, minutes=1.5)
        wait_for(lambda: minutes(api) >= 3.5, pause=0.05)
        release(home, job)
        completed(api, job)


def test_a_job_goes_on_while_the_database_is_away(home, postgres_server, tiny_models):
    with serving(home, database=postgres_server.new_database(), models=tiny_models) as api:
        data = upload(api, HELD)
        pid = training(home, job := submit(api, data))["pid"]
        postgres_server.stop()
        try:
            for reply in api.get("/v1/health/ready"), api.get(JOBS), api.post(JOBS, json=request(data)):
                assert reply.status_code == 503 and "database is not answering" in reply.json()["detail"]
            assert api.get("/v1/health/live").status_code == 200
            release(home, job)
            wait_for(lambda: gone(pid))
        finally:
            postgres_server.start()
        completed(api, job)
        assert len(starts(home, job)) == 1


@pytest.mark.parametrize("lost", ["transaction", "reply"])
def test_the_queue_may_lose_the_database_at_any_write(home, tiny_models, monkeypatch, lost):
    write, places = Database.write, set()

    @contextmanager
    def failing_once(database):
        """At each place in the queue's code, for each stage."""
        frames = itertools.takewhile(
            bool, itertools.accumulate(range(12), lambda f, _: f.f_back, initial=inspect.currentframe())
        )
        frames = list(frames)
        place = tuple((f.f_lineno, f.f_locals.get("stage")) for f in frames if "jobs/" in f.f_code.co_filename)
        new = any(f.f_code.co_name == "_work_on" for f in frames) and place not in places
        places.add(place)
        with write(database) as connection:
            yield connection
            if new and lost == "transaction":
                raise exc.OperationalError("", None, Exception())
        if new:
            raise exc.OperationalError("", None, Exception())

    monkeypatch.setattr(Database, "write", failing_once)
    with serving(home, models=tiny_models) as api:
        completed(api, job := submit(api, upload(api)))
        assert [len(starts(home, job, command)) for command in ("vet", "train", "export")] == [1, 1, 1]
        assert said(api, job).count("Waiting") > 6


@pytest.fixture
def small_disk(tmp_path):
    (folder := tmp_path / "disk").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=40m", "tmpfs", folder], capture_output=True).returncode:
        absent("a small disk needs the right to mount")
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


def test_a_full_disk_is_named_and_outlasted(small_disk, tiny_models):
    home = small_disk / "home"
    with serving(home, models=tiny_models) as api:
        data = upload(api, HELD)
        pid = training(home, job := submit(api, data))["pid"]
        with pytest.raises(OSError, match="No space"):
            (small_disk / "filler").write_bytes(bytes(50 * 2**20))
        refused = api.post(JOBS, json=request(data, fields={"description": "x" * 900_000}))
        assert refused.status_code == 507 and "disk is full" in refused.json()["detail"]
        os.kill(pid, signal.SIGKILL)
        time.sleep(1.5)
        assert api.get(f"{JOBS}/{job}").status_code == 200 and len(starts(home, job)) == 1
        (small_disk / "filler").unlink()
        release(home, job)
        completed(api, job)
        assert api.get(JOBS).json()["pagination"]["total_results"] == 1


def test_a_step_that_lacks_room_waits_until_there_is_more(small_disk, tiny_models, monkeypatch):
    monkeypatch.setattr(queue, "_BACKOFF", ())
    home, filler = small_disk / "home", small_disk / "filler"
    filler.write_bytes(bytes(18 * 2**20))
    with serving(home, models=tiny_models) as api:
        job = submit(api, upload(api, HELD))
        for count in (1, 2):
            training(home, job, count)
            release(home, job, "Error: The merged model needs 0.3 GB, but here has 0.0 GB free.", DISK_FULL_STATUS)
        wait_for(lambda: said(api, job).count("Restarting") == 2, pause=0.05)
        time.sleep(1.5)
        assert len(starts(home, job)) == 2
        filler.unlink()
        release(home, job)
        completed(api, job)


def test_an_output_model_keeps_what_its_users_do_to_it(home, tiny_models):
    with serving(home, models=tiny_models) as api:
        data, model = upload(api, HELD), "/v1/models/team/mine@v1"
        fields = {"output_model": "team/mine@v1", "custom_fields": {"from": "job"}, "colour": 2}
        first = api.post(JOBS, json=request(data, fields=fields)).json()
        assert first["warnings"] == [{"message": "Ignored, since there is no such field: colour."}]
        training(home, first["id"])
        api.post(f"{JOBS}/{first['id']}/cancel")
        training(home, job := submit(api, data, fields=fields))
        api.patch(model, json={"description": "Mine"}).raise_for_status()
        release(home, job)
        completed(api, job)
        found = api.get(model).json()
        assert [found["description"], *map(found["custom_fields"].get, ("from", "job"))] == ["Mine", "job", job]

        training(home, job := submit(api, data, fields={"output_model": "team/mine@v2"}))
        api.delete("/v1/models/team/mine@v2").raise_for_status()
        api.post(f"{JOBS}/{job}/cancel")
        wait_for(lambda: api.services.jobs.get(job).stage == "kept", pause=0.05)
        assert api.get("/v1/models/team/mine@v2").status_code == 404


def test_a_broken_driver_does_not_send_jobs_to_the_cpu(tmp_path, two_gpus, monkeypatch):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho Driver/library version mismatch; exit 18\n")
    with pytest.raises(TunewrightError, match="version mismatch"):
        Devices()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert Devices().all == ("cpu",)


def test_a_home_is_used_only_with_its_own_database(home, tmp_path, postgres_server, no_models):
    url = postgres_server.new_database()
    with serving(home, database=url, models=no_models):
        pass
    for folder, database in (home, None), (home, postgres_server.new_database()), (tmp_path / "other", url):
        with pytest.raises(TunewrightError, match="do not belong together") as refusal:
            serving(folder, database=database, models=no_models).__enter__()
        assert "hidden-password" not in str(refusal.value)
