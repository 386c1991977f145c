"""Joining a job's processes, and what its user is told when one of them fails. The processes are real."""

import re
import socket
from functools import partial

import pytest

from tunewright.distributed import rendezvous
from tunewright.errors import DISK_FULL_STATUS, EXIT_CODES_VARIABLE, RANK_KILLED_STATUS, RunError
from tunewright.launch.dist_env import read_dist_env

from support import mishaps
from support.mishaps import launch, on_own_nodes, one_fails

HERE = socket.gethostname()
SRUN = {"SLURM_JOB_ID": 7, "SLURM_STEP_ID": 0, "SLURM_STEP_NUM_TASKS": 4, "SLURM_STEP_NODELIST": "n[0-1]"}


def as_srun(rank):
    place = {"SLURM_PROCID": rank, "SLURM_LOCALID": rank % 2, "SLURMD_NODENAME": f"n{rank // 2}"}
    return SRUN | place | {"RANK": None, "WORLD_SIZE": None}


def test_the_environment_says_whether_there_is_a_launcher(monkeypatch):
    def env(**variables):
        monkeypatch.setattr("os.environ", {name: str(value) for name, value in variables.items()})
        return read_dist_env()

    task = SRUN | {"SLURM_PROCID": 3, "SLURM_LOCALID": 1, "SLURM_STEP_NODELIST": "gpu[08-09,12]a,r[1-2]n[3],login"}
    found = env(**task)
    assert (found.rank, found.size, found.local_rank, found.host, found.hosts_store) == (3, 4, 1, "gpu08a", False)
    assert found.nodes == ("gpu08a", "gpu09a", "gpu12a", "r1n3", "r2n3", "login")
    assert env(**task | {"SLURM_STEP_ID": 1}).port != found.port != env(**task | {"SLURM_JOB_ID": 8}).port
    assert env(**task | {"SLURM_STEP_NODELIST": "n1"}).host == "127.0.0.1"
    assert env(**task, RANK=0, WORLD_SIZE=1, MASTER_ADDR="localhost", MASTER_PORT=1).size == 1
    assert env(SLURM_NTASKS=8, SLURM_PROCID=0, SLURM_JOB_ID=7) is None
    assert env(**task | {"SLURM_STEP_NUM_TASKS": 1}) is None and env(**task, SLURM_PTY_PORT=1) is None
    with pytest.raises(RunError, match="did not set 'MASTER_ADDR'"):
        env(RANK=0, WORLD_SIZE=2)


def test_tasks_on_two_nodes_gather_from_two_threads_and_leak_no_keys(tmp_path):
    ended = launch(mishaps.cooperate, tmp_path, 4, variables=as_srun)
    assert ended.said == [f"rank {rank} of 4, 2 here\n" for rank in range(4)] and ended.statuses == [0] * 4


def test_the_callers_process_group_is_used_and_left(tmp_path):
    program = partial(mishaps.cooperate_in_the_callers_group, tmp_path / "store")
    assert launch(program, tmp_path, 2).said == ["2.0\n"] * 2


def test_a_fake_process_group_waits_for_nobody(tmp_path):
    assert launch(mishaps.play_one_of_many, tmp_path, 1).said == ["3 True True\n"]


def test_a_refusal_is_shown_once_and_names_a_rank_only_if_it_stands_alone(tmp_path):
    ended = launch(mishaps.refuse_and_go_on, tmp_path)
    errors = f"Error: A bad setting.\nError: A bad row.\nError: Rank 2 on {HERE}: No such file here.\n"
    assert ended.said == [f"{errors * (rank == 0)}rank {rank} of 3, 3 here\n" for rank in range(3)]


@pytest.mark.parametrize(
    ("mishap", "culprit", "statuses", "words"),
    [
        (mishaps.fail_a_check, 1, [2, 2, 2], ": The loss is nan.\n$"),
        (mishaps.fail_a_check, 0, [2, 2, 2], ": The loss is nan.\n$"),
        (mishaps.have_a_bug, 2, [2, 2, 2], " failed:\nTraceback.*in have_a_bug.*ZeroDivisionError: a bug\n$"),
        (mishaps.be_killed, 1, [2, -9, 2], " died .*SIGKILL.*run out of memory"),
    ],
)
def test_ranks_in_a_collective_stop_and_show_the_cause(tmp_path, mishap, culprit, statuses, words):
    ended = launch(partial(one_fails, mishap, culprit), tmp_path)
    assert re.match(f"Error: Rank {culprit} on {HERE}{words}", ended.said[0], re.DOTALL), ended
    assert ended.statuses == statuses and "by peer" not in "".join(ended.said)
    assert "".join(ended.said).count("Error: Rank") == 1


@pytest.mark.parametrize(
    ("mishap", "statuses"),
    [
        (mishaps.fail_a_check, [2, 2, 2]),
        (mishaps.fill_the_disk, [DISK_FULL_STATUS] * 3),
        (mishaps.be_killed, [RANK_KILLED_STATUS, -9, RANK_KILLED_STATUS]),
    ],
)
def test_every_rank_gives_a_launcher_the_status_of_the_cause(tmp_path, mishap, statuses):
    ended = launch(partial(one_fails, mishap), tmp_path, variables=lambda rank: {EXIT_CODES_VARIABLE: 1})
    assert ended.statuses == statuses, ended


def test_the_store_stays_until_a_slow_rank_has_done_with_it(tmp_path):
    ended = launch(mishaps.one_dies_and_another_is_slow, tmp_path)
    assert ended.said[0].startswith("Error: Rank 1") and ended.said[1:] == ["", ""], ended


def test_the_cause_outlasts_torchruns_sigterm(tmp_path):
    ended = launch(mishaps.one_dies_under_torchrun, tmp_path, 2)
    assert ended.said[0].startswith(f"Error: Rank 1 on {HERE} died") and ended.statuses == [2, -9], ended


def test_the_death_of_the_rank_that_holds_the_store_is_told_by_the_next(tmp_path):
    ended = launch(partial(one_fails, mishaps.be_killed, 0), tmp_path)
    assert re.search(f"Error: Rank 0 on {HERE} .*run out of memory", ended.said[1]), ended
    assert ended.statuses == [-9, 2, 2]


def test_a_rank_killed_on_another_node_is_named_and_not_its_broken_connection(tmp_path):
    ended = launch(partial(one_fails, mishaps.be_killed, silence=3), tmp_path, variables=on_own_nodes)
    assert ended.said[0].startswith("Error: Rank 1 on n1 has been silent") and ended.statuses == [2, -9, 2], ended


@pytest.mark.parametrize("culprit", [0, 2])
def test_a_frozen_rank_is_reported_with_its_last_stack(tmp_path, culprit):
    ended = launch(partial(one_fails, mishaps.freeze, culprit, silence=3), tmp_path, frozen=[culprit])
    words = f"Error: Rank {culprit} on {HERE} .*frozen.*mishaps.py:\\d+ in _steps\n$"
    assert re.match(words, ended.said[culprit == 0], re.DOTALL), ended
    assert ended.statuses == [None if rank == culprit else 2 for rank in range(3)]


def test_a_stall_is_reported_with_the_odd_rank_first(tmp_path):
    ended = launch(partial(one_fails, mishaps.dawdle, timeout=4), tmp_path)
    words = (
        f"Error: No rank has made progress for 4 s.*\nrank 1 on {HERE}:.*in dawdle\nranks 0, 2 on .*in all_reduce\n$"
    )
    assert re.match(words, ended.said[0], re.DOTALL) and ended.statuses == [2, 2, 2], ended


def test_a_rank_that_waits_at_the_store_is_not_the_odd_one():
    peers = [rendezvous.RankInfo(rank, "n0", rank, 0.0, 0) for rank in range(2)]
    stacks = [[f"  {rendezvous.__file__}:1 in poll"], ["  loader.py:1 in read"]]
    assert rendezvous._stalled(peers, stacks, 4).message.splitlines()[1] == "rank 1 on n0:"


def test_waiting_before_the_work_begins_is_no_stall(tmp_path):
    assert launch(mishaps.wait_long_before_working, tmp_path, 2).statuses == [0, 0]


def test_the_rendezvous_names_a_missing_node(tmp_path):
    ended = launch(partial(mishaps.join, 3), tmp_path, 4, absent=(2, 3), variables=as_srun)
    words = "ranks 2-3 did not join within 3 s. Nothing came from n1. Present: ranks 0-1 on n0."
    assert words in ended.said[0] and ended.statuses == [2, 2], ended


def test_a_rank_that_finds_no_main_rank_says_where_it_looked(tmp_path):
    (said,) = launch(partial(mishaps.join, 0.5), tmp_path, 2, absent=[0]).said
    assert said.startswith("Error: Rank 1 could not reach rank 0 at 127.0.0.1") and "MASTER_ADDR" in said


def test_a_node_that_passes_no_tensors_is_named(tmp_path):
    ended = launch(partial(mishaps.join_but_drop_tensors, 2, 3), tmp_path, variables=on_own_nodes)
    assert ended.said[0].startswith("Error: Rank 2 on n2 could not exchange a tensor with rank 0 on n0 within 3 s")
    assert ended.statuses == [2, 2, 2]
