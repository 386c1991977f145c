"""Small programs that go wrong in chosen ways, and a launcher for them that does nothing but start them."""

import errno
import os
import signal
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from unittest import mock

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from tunewright.distributed import rendezvous
from tunewright.distributed.rendezvous import poll
from tunewright.distributed.world import joined, print_error, validating_together
from tunewright.errors import CheckError, DataError, SpecError, TunewrightError, exit_status

from support.children import FORKS

CPU = torch.device("cpu")


@dataclass
class Ended:
    statuses: list
    said: list  # by each rank


def launch(program, folder, size=3, *, absent=(), frozen=(), variables=lambda rank: {}):
    """All but the `frozen` ranks must end within a minute. They are forked, since importing torch takes seconds."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        usual = {"WORLD_SIZE": size, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": probe.getsockname()[1]}
    ranks = {
        rank: FORKS.Process(
            target=_rank, args=(program, folder / f"{rank}.log", usual | {"RANK": rank} | variables(rank))
        )
        for rank in range(size)
        if rank not in absent
    }
    try:
        for process in ranks.values():
            process.start()
        deadline = time.monotonic() + 60
        for rank in ranks.keys() - {*frozen}:
            ranks[rank].join(max(0, deadline - time.monotonic()))
        statuses = [process.exitcode for process in ranks.values()]
    finally:
        for process in ranks.values():
            process.kill()
            process.join()
    return Ended(statuses, [(folder / f"{rank}.log").read_text() for rank in ranks])


def on_own_nodes(rank):
    return {"SLURMD_NODENAME": f"n{rank}"}


def _rank(program, log, variables):
    with log.open("w") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    os.environ.update({name: str(value) for name, value in variables.items()})
    for name in (name for name, value in variables.items() if value is None):
        del os.environ[name]
    rendezvous.HEARTBEAT, rendezvous._GRACE, rendezvous._LINGER = 0.1, 1.5, 0.5
    try:
        program()
    except TunewrightError as error:
        print_error(error)
        sys.exit(exit_status(error))


def _steps(world, mishap, culprit):
    for step in range(3):
        world.advance()
        if (step, world.rank) == (2, culprit):
            time.sleep(0.5)  # the others are in the collective by now
            mishap()
        dist.all_reduce(torch.ones(1))


def one_fails(mishap, culprit=1, timeout=600, silence=30):
    rendezvous.SILENCE = silence
    with joined(CPU, timeout) as world:
        _steps(world, mishap, culprit)


def one_dies_and_another_is_slow():
    """Rank 2 is late for each look at the store."""
    if os.environ["RANK"] == "2":
        rendezvous.poll = lambda condition, seconds: poll(lambda: time.sleep(0.4) or condition(), seconds)
    rendezvous._GRACE = 20
    one_fails(be_killed)


def one_dies_under_torchrun():
    """It sends SIGTERM to the rest, at about the time that they leave."""
    os.environ["TORCHELASTIC_RUN_ID"] = "test"
    try:
        one_fails(be_killed)
    finally:
        os.kill(os.getpid(), signal.SIGTERM)


def fail_a_check():
    raise CheckError("The loss is nan.")


def fill_the_disk():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def have_a_bug():
    raise ZeroDivisionError("a bug")


def be_killed():
    os.kill(os.getpid(), signal.SIGKILL)


def freeze():
    os.kill(os.getpid(), signal.SIGSTOP)


def dawdle():
    time.sleep(600)


def refuse_and_go_on():
    """Each refusal is shown once, and leaves the processes fit for more."""

    def alike():
        with joined(CPU, 600) as world:
            time.sleep(0.2 * (world.size - world.rank))
            raise SpecError("A bad setting.")

    def by_the_main_rank():
        with joined(CPU, 600) as world, world.main_first():
            raise DataError("A bad row.")

    def before_joining():
        with validating_together():
            if os.environ["RANK"] == "2":
                raise SpecError("No such file here.")
        with joined(CPU, 600):
            raise AssertionError("they should never get here")

    for attempt, kind in ((alike, SpecError), (by_the_main_rank, DataError), (before_joining, SpecError)):
        try:
            attempt()
        except kind as error:
            print_error(error)
    cooperate()


def cooperate():
    with joined(CPU, 600) as world, ThreadPoolExecutor() as pool:
        assert dist.get_world_size() == world.size
        assert "tunewright-triton" in os.environ["TRITON_CACHE_DIR"] and os.environ["GLOO_SOCKET_IFNAME"] == "lo"
        group = dist.new_group()
        assert group._get_backend(CPU).options._timeout.total_seconds() > 3600
        keys = _keys(world)
        for turn in range(20):
            aside = pool.submit(world.gather, -world.rank, "aside")
            assert world.gather([turn, world.rank]) == [[turn, rank] for rank in range(world.size)]
            assert aside.result() == [-rank for rank in range(world.size)]
        assert _keys(world) <= keys + world.size + 1  # a heartbeat each, and the count of advances, may be new
        print(f"rank {world.rank} of {world.size}, {world.local_size} here", flush=True)
    assert "TRITON_CACHE_DIR" not in os.environ


def _keys(world):
    dist.barrier()
    count = world._store.num_keys()
    dist.barrier()
    return count


def cooperate_in_the_callers_group(file):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{file}", rank=int(os.environ.pop("RANK")), world_size=2)
    for _ in range(2):
        with joined(CPU, 600) as world:
            assert world.gather(world.rank) == [0, 1]
    dist.all_reduce(total := torch.ones(1))
    print(total.item(), flush=True)


def play_one_of_many():
    dist.init_process_group("fake", store=FakeStore(), rank=3, world_size=64)
    with joined(CPU, 600) as world:
        print(world.rank, dist.is_initialized(), world.gather("echo") == ["echo"] * 64, flush=True)


def wait_long_before_working():
    with joined(CPU, 3) as world:
        with world.main_first():
            time.sleep(4 * world.is_main)
        world.advance()


def join(timeout):
    with joined(CPU, timeout):
        raise AssertionError("they should never get here")


def join_but_drop_tensors(culprit, timeout):
    if int(os.environ["RANK"]) == culprit:
        mock.patch("tunewright.distributed.world._test_all_reduce", lambda device: dawdle()).start()
    join(timeout)
