"""The real command, and real workers, under SIGKILL."""

import signal
from contextlib import suppress

import psutil

from tunewright import Run, Spec, train
from tunewright.service.jobs.commands import JobFolder

from support.cluster import wait_for
from support.jobs import JOBS, MIME, completed, said, submit, upload
from support.service import served

HALTS_AFTER = """
import time
from tunewright.launch import local as launcher
from tunewright.service.jobs import queue
from tunewright.service.datastore import local

def halting(*arguments, work={function}, **options):
    result = work(*arguments, **options)
    if {when}:
        print("halted", flush=True)
        time.sleep(600)
    return result

launcher.COMMAND, {function} = {mime}, halting
"""


def processes_of(folder, word):
    """The task's supervisor, then the task, as far as they run."""
    found = []
    for process in psutil.process_iter(["cmdline"]):
        line = process.info["cmdline"] or []
        if word in line and any(argument.startswith(str(folder.path)) for argument in line):
            found.append(process)
    return sorted(found, key=lambda process: "tunewright.launch.local" not in process.info["cmdline"])


def kill(*processes):
    assert processes
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(signal.SIGKILL)


def test_a_job_outlives_its_server_and_its_worker_at_every_stage(tmp_path, postgres_server, tiny_models):
    home, flags = tmp_path / "home", ["--models", tiny_models, "--database", postgres_server.new_database()]

    def running(word):
        """A supervisor forks as it starts, so two processes may both be supervisors."""

        def both():
            with suppress(ValueError):
                supervisor, task = processes_of(folder, word)
                return "tunewright.launch.local" not in task.info["cmdline"] and (supervisor, task)

        return wait_for(both, 300, 0.02)

    with served(home, *flags) as api:
        data = upload(api)
        kill(api.process)
    with served(home, *flags) as api:
        job = submit(api, data, max_steps=150, val_check_interval=10, lora={"adapter_dropout": 0.1})
        kill(api.process)
    folder = JobFolder(home, job)
    with served(home, *flags) as api:
        kill(*running("vet"), api.process)
    with served(home, *flags) as api:
        wait_for(lambda: folder.run.last_step, 300, 0.01)
        kill(running("train")[1])
        wait_for(lambda: folder.run.events("resume"), 300, 0.05)
        kill(api.process)
    wait_for(lambda: folder.run.events("end"))  # with no server
    with served(home, *flags) as api:
        kill(running("export-job")[0], api.process)
    with served(home, *flags) as api:
        status = completed(api, job)["status_details"]
        assert said(api, job).count("Restarting") == 3
        assert "hidden-password" not in api.log.read_text() + api.get(f"{JOBS}/{job}/container-logs").text

    unbroken = train(Spec.load(folder.spec), tmp_path / "unbroken")
    losses = [[event["loss"] for event in run.events("step")] for run in (Run(folder.run.path), unbroken)]
    assert losses[0] == losses[1] and status["steps_completed"] == len(losses[0])
    assert 0 < folder.run.events("resume")[0]["step"] < len(losses[0])


def test_a_server_killed_while_publishing_publishes_once(tmp_path, new_database, tiny_models):
    home, database = tmp_path / "home", new_database()
    flags = ["--models", tiny_models, *(["--database", database] if database else [])]
    moments = {  # within the Data Store's transaction, after it, and once the model is registered
        "local.add_commit": "arguments[-1].summary == 'Publish'",
        "queue.publish": "True",
        "queue.register_output": "'upload_completed' in arguments",
    }
    job = None
    for function, when in moments.items():
        with served(home, *flags, prelude=HALTS_AFTER.format(function=function, when=when, mime=MIME)) as api:
            job = job or submit(api, upload(api))
            wait_for(lambda: "halted" in api.log.read_text(), pause=0.05)
            kill(api.process)
    with served(home, *flags) as api:
        name = completed(api, job)["output_model"]
        assert said(api, job).count("ModelPublished") == 1
        assert api.get(f"/v1/models/{name}").json()["artifact"]["status"] == "upload_completed"
        stored = api.get("/v1/hf/{}/resolve/{}/adapter_config.json".format(*name.split("@")), follow_redirects=True)
    assert stored.content == (JobFolder(home, job).output / "adapter_config.json").read_bytes()
    assert len((JobFolder(home, job).path / "starts").read_text().splitlines()) == 3  # no command ran twice
