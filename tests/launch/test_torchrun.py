"""Training in workers that `train` starts, and under torchrun."""

import json
import logging
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest

import tunewright
from tunewright import Run
from tunewright.cli.options import training_spec
from tunewright.errors import DataError, RankKilled, RunError, SpecError
from tunewright.runs.folder import claim
from tunewright.training import launch

from support import children, ranks, tiny
from support.children import FORKS
from support.cluster import on_loopback_only, wait_for
from support.outside import COMMAND


@pytest.fixture
def spec(checkpoint, text_file):
    return tiny.spec_for(checkpoint("moe"), text_file, "train.max_steps=4", "parallel.processes=2")


def started(role, parent=None):
    """The caller's launcher (`local`), or its workers."""
    found = []
    for child in psutil.Process(parent).children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if child.cmdline()[3:5] == ["tunewright.launch.torchrun", role]:
                found.append(child)
    return found


def workers(parent=None):
    """By rank."""
    found = started("worker", parent)
    return sorted(found, key=lambda child: child.environ()["RANK"])


def test_a_run_stopped_by_ctrl_c_continues_under_torchrun_with_other_processes(spec, tmp_path, caplog):
    seen, listening = [], set()

    def interrupt(event):
        seen.append(event)
        if event["event"] == "step" and event["step"] == 2:
            for process in (psutil.Process(), *started("local"), *workers()):  # as a scheduler does
                listening.update(c.laddr.ip for c in process.net_connections() if c.status == psutil.CONN_LISTEN)
                process.send_signal(signal.SIGINT)

    with caplog.at_level(logging.INFO, "tunewright"):
        run = tunewright.train(spec.updated("parallel.pp=2"), tmp_path / "run", on_event=interrupt)
    assert seen == run.events() and (seen[0]["world_size"], seen[-1]["signal"], run.last_step) == (2, "SIGINT", 2)
    assert caplog.text.count("over 2 processes") == 1 and listening == {"127.0.0.1"} and not workers()

    def resumed(*settings):
        return launch.with_usable_layout(training_spec(run.path, settings, None, None, None, True), run).parallel

    assert (resumed().pp, resumed("parallel.timeout=5").pp, resumed("parallel.cp=2").pp) == (2, 2, "auto")
    assert launch.with_usable_layout(run.spec.updated("parallel.processes=1"), run).parallel.pp == "auto"
    assert launch.with_usable_layout(run.spec.updated("parallel.processes=4"), run).parallel.pp == 2
    assert launch.with_world_size(run.spec.updated("parallel.processes=4"), run, 4).parallel.pp == 2  # as workers ask
    assert launch.with_world_size(run.spec, run, 4).parallel.pp == "auto"

    # torchrun's own store would listen on every interface, so it runs where there is only loopback.
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=3", "--master-addr=127.0.0.1"]
    command = [*torchrun, "-m", "tunewright", "train", "--out", run.path, "--resume", "--json"]
    done = subprocess.run([*on_loopback_only(), *command], capture_output=True, text=True)
    assert done.returncode == 0 and json.loads(done.stdout)["finished"], done.stderr
    assert done.stderr.count("parallel.processes is 2, but the job has 3") == done.stderr.count("step 4/4") == 1
    alone = tunewright.train(spec.updated("parallel.processes=1"), tmp_path / "alone")
    losses = [[step["loss"] for step in one.events("step")] for one in (run, alone)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4) and run.events("resume")[0]["world_size"] == 3


def test_a_launchers_only_rank_is_not_taken_for_stalled(spec, tmp_path):
    run = ranks.train(spec.updated("parallel.processes=1"), tmp_path, before=ranks.expect_progress)
    assert run.events()[-1]["event"] == "end"


def test_a_killed_worker_is_named_to_the_caller_and_in_the_run(spec, tmp_path):
    seen = []

    def kill(event):
        seen.append(event)
        if event["event"] == "step" and event["step"] == 1:
            workers()[1].kill()

    with pytest.raises(RankKilled, match=r"Rank 1 on .* died without a word, as by SIGKILL.*out of memory") as failure:
        tunewright.train(spec, tmp_path, on_event=kill)
    assert seen == Run(tmp_path).events() and seen[-1]["message"] == str(failure.value) and not workers()


def test_a_crash_is_told_from_a_kill(spec, tmp_path):
    def crash(event):
        if event["event"] == "step" and event["step"] == 1:
            workers()[1].send_signal(signal.SIGUSR2)  # as fatal as SIGSEGV, and it leaves no core file

    with pytest.raises(RunError, match=r"Rank 1 on .* was killed by SIGUSR2") as failure:
        tunewright.train(spec, tmp_path, on_event=crash)
    assert not isinstance(failure.value, RankKilled) and not workers()


def test_a_sigterm_to_every_process_saves_and_returns(spec, tmp_path):
    def warn(event):
        if event["event"] == "step" and event["step"] == 1:
            for process in (psutil.Process(), *started("local"), *workers()):  # as Slurm does before the time limit
                process.terminate()

    run = tunewright.train(spec, tmp_path, on_event=warn)
    assert (run.events()[-1]["signal"], run.last_step) == ("SIGTERM", 1) and not started("local") and not workers()


def test_ctrl_z_suspends_the_workers_too_and_the_job_then_finishes(spec, tmp_path):
    (tmp_path / "spec.yaml").write_text(spec.updated("parallel.timeout=12", "train.max_steps=20").to_yaml())
    run, arguments = Run(tmp_path / "run"), ["train", "--config", tmp_path / "spec.yaml", "--out", tmp_path / "run"]
    with subprocess.Popen([*COMMAND, *arguments], process_group=0) as caller:
        try:
            wait_for(lambda: run.exists() and run.events("step"), 200, 0.01)
            os.killpg(caller.pid, signal.SIGTSTP)
            everyone = [psutil.Process(caller.pid), *psutil.Process(caller.pid).children(recursive=True)]
            wait_for(lambda: {process.status() for process in everyone} == {psutil.STATUS_STOPPED}, 20)
            time.sleep(14)
        finally:
            os.killpg(caller.pid, signal.SIGCONT)
    assert (caller.returncode, len(everyone), run.last_step) == (0, 4, 20)


def test_a_killed_launcher_takes_its_workers_with_it(spec, tmp_path):
    begun = []

    def kill(event):
        if event["event"] == "start":
            begun.extend(workers())
            started("local")[0].kill()

    with pytest.raises(RankKilled, match="started the workers died"):
        tunewright.train(spec, tmp_path, on_event=kill)
    wait_for(lambda: not any(worker.is_running() and worker.status() != psutil.STATUS_ZOMBIE for worker in begun), 5)


def test_an_exception_from_the_listener_stops_the_workers(spec, tmp_path):
    with pytest.raises(ZeroDivisionError):
        tunewright.train(spec, tmp_path, on_event=lambda event: 1 / 0)
    assert not workers() and not Run(tmp_path).events("step")


def test_a_workers_refusal_keeps_its_class_even_off_the_main_thread(spec, tmp_path):
    with ThreadPoolExecutor() as pool, pytest.raises(DataError) as failure:
        pool.submit(tunewright.train, spec.updated({"data.path": tmp_path / "typo.jsonl"}), tmp_path / "run").result()
    assert "typo.jsonl" in str(failure.value) and "Rank" not in str(failure.value)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_workers_do_not_outlive_their_caller(spec, tmp_path, number):
    (caller := FORKS.Process(target=children.resume, args=(spec, tmp_path))).start()
    wait_for(lambda: len(workers(caller.pid)) == 2)
    begun = started("local", caller.pid) + workers(caller.pid)
    os.kill(caller.pid, number)
    caller.join()
    wait_for(lambda: not any(worker.is_running() and worker.status() != psutil.STATUS_ZOMBIE for worker in begun), 5)
    assert caller.exitcode == -number


def test_a_job_that_cannot_work_starts_no_worker(spec, tmp_path, monkeypatch):
    monkeypatch.setattr("tunewright.launch.torchrun._Workers", None)
    with claim(Run(tmp_path), resume=False), pytest.raises(RunError, match="in use"):
        tunewright.train(spec, tmp_path)
    with pytest.raises(SpecError, match="tp"):
        tunewright.train(spec.updated("parallel.tp=4"), tmp_path)
    with pytest.raises(SpecError, match="too many"):
        tunewright.train(spec.updated("parallel.processes=10000"), tmp_path)
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 1)
    with pytest.raises(SpecError, match="each needs a GPU"):
        tunewright.train(spec.updated("train.device=auto"), tmp_path)
