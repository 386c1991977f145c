"""Noticing that any process of a job has failed, and ending this one even if it is stuck in a collective.

One thread talks to the store, where the first cause to be reported wins. Another keeps time, since the store may be
what has frozen. Both count their own beats and not the clock, so a job that is suspended as a whole can go on.
"""

import json
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import astuple
from itertools import count

import psutil
import torch.distributed as dist

from tunewright.distributed import failures
from tunewright.distributed.failures import Failure
from tunewright.distributed.roll import Member
from tunewright.distributed.store import leave, poll
from tunewright.errors import TunewrightError, exit_status

# All in seconds.
BEAT = 0.5
SILENCE = 30.0
_GRACE = 4.0  # for a rank to come out by itself
_EARLY_GRACE = 20.0  # for it to make the same refusal
_LINGERING = 2.0  # until all have spoken: a launcher may kill the rest when one ends, and the store ends with rank 0
_CLEANING_UP = 15.0

LastWords = Callable[[TunewrightError], None]


class Abandoned(Exception):
    """Raised in a rank that waits for others after one has failed."""


class Watch:
    def __init__(
        self, store: dist.Store, rank: int, members: Sequence[Member], timeout: float, last_words: LastWords
    ) -> None:
        """`last_words` gets the error if this process must be ended where it stands."""
        self.me, self.members = members[rank], members
        self.failure: Failure | None = None
        self.advances = 0
        self._store, self._timeout, self._last_words = store, timeout, last_words
        self._neighbours = {
            member: process for member in members if member.node == self.me.node and (process := member.process())
        }
        self._watched, self._its_stack = members[rank - 1], list[str]()  # a ring, so that the store's load is linear
        self._expected: tuple[float, str] | None = None
        self._waited = _Unchanged()
        self._unanswered, self._store_lost, self._leaving = 0.0, False, False
        self._main, self._closed, self._ending = threading.get_ident(), threading.Event(), threading.Lock()
        self._talker = threading.Thread(target=self._talk, daemon=True)
        self._threads = [self._talker, threading.Thread(target=self._keep_time, daemon=True)]
        for thread in self._threads:
            thread.start()

    def close(self) -> None:
        with self._ending:
            self._closed.set()
        for thread in self._threads:
            thread.join(BEAT if self._store_lost else _CLEANING_UP)

    @contextmanager
    def expecting(self, seconds: float, complaint: str) -> Iterator[None]:
        """Fail the job if the block takes longer."""
        self._expected = seconds, complaint
        try:
            yield
        finally:
            self._expected = None

    def report(self, error: BaseException) -> None:
        """Tell the others that this rank has raised. A broken connection waits for its cause to be found."""
        with self._ending:
            self._leaving = True
        if failures.is_symptom(error):
            poll(lambda: self.failure, SILENCE + _GRACE)
        own = failures.raised(self.me, error, self.advances > 0)
        with self._using_store():
            if not self._store_lost:
                self._propose(own)
                self._store.set(f"left/{self.me.rank}", json.dumps(astuple(own)))
                self._store.add("left", 1)

    def _others_left(self, seconds: float) -> bool:
        """Whether all that can still `report` do so in time."""
        with self._using_store():
            expected = len(self.members) - (self.failure.lost if self.failure else 0)
            return not self._store_lost and poll(lambda: self._store.add("left", 0) >= expected, seconds)
        return False

    def verdict(self) -> TunewrightError:
        """After `report`, and once the others have had time for theirs."""
        assert self.failure
        failure, reports = self.failure, list[Failure]()
        if not self._others_left(_grace(failure)):
            time.sleep(_LINGERING)
            return failures.conclude(failure, reports, self.me.rank)
        if not failure.lost:
            with self._using_store():
                left = self._store.multi_get([f"left/{member.rank}" for member in self.members])
                reports = [Failure(*json.loads(report)) for report in left]
        self._talker.join(_LINGERING)
        leave(self._store, self.me.rank, len(self.members) - failure.lost)
        return failures.conclude(failure, reports, self.me.rank)

    def _propose(self, failure: Failure) -> None:
        first = self._store.compare_set("failure", "", json.dumps(astuple(failure)))
        self.failure = self.failure or Failure(*json.loads(first))

    @contextmanager
    def _using_store(self) -> Iterator[None]:
        try:
            yield
        except dist.DistError:
            self._lose_store()

    def _lose_store(self) -> None:
        """Nothing can be agreed now, so rank 1 speaks, and the first rank of each other node."""
        first_here = next(member.rank for member in self.members if member.node == self.me.node)
        stack = self._its_stack if self._watched.rank == 0 else []
        self._store_lost = True
        self.failure = self.failure or failures.cut_off(self.members[0], first_here or 1, stack)

    def _talk(self) -> None:
        store, heard, progress, counted = self._store, _Unchanged(), _Unchanged(), 0
        with self._using_store(), suppress(KeyError):  # the watched thread has ended
            for beat in count():
                store.set(f"beat/{self.me.rank}", json.dumps([beat, failures.stack_of(self._main)]))
                fresh = self.advances - counted
                total, counted = store.add("advances", fresh), counted + fresh
                its_beat, self._its_stack = self._read_beat(self._watched)
                if store.check(["failure"]):
                    self.failure = self.failure or Failure(*json.loads(store.get("failure")))
                elif found := self._look(heard.seconds(its_beat), progress.seconds(total) if total else 0):
                    self._propose(found)
                self._unanswered = 0
                if self.failure or self._closed.wait(BEAT):
                    return

    def _look(self, silence: float, standstill: float) -> Failure | None:
        for member, process in self._neighbours.items():
            if not _is_alive(process):
                return failures.died(member, self.me.rank)
        if silence >= SILENCE:
            return failures.silent(self._watched, self.me.rank, SILENCE, self._its_stack)
        if standstill >= self._timeout:
            return failures.stalled(self.members, [self._read_beat(one)[1] for one in self.members], self._timeout)
        if (expected := self._expected) and self._waited.seconds(expected) >= expected[0]:
            return Failure(expected[1])
        return None

    def _read_beat(self, member: Member) -> tuple[int, list[str]]:
        key = f"beat/{member.rank}"
        return json.loads(self._store.get(key)) if self._store.check([key]) else (-1, [])

    def _keep_time(self) -> None:
        while not self.failure:
            if self._closed.wait(BEAT):
                return
            self._unanswered += BEAT
            if self._unanswered >= SILENCE and not self.failure:
                self._lose_store()
        if self._closed.wait(_grace(self.failure)) or (self._leaving and self._closed.wait(_CLEANING_UP)):
            return
        with self._ending:
            if self._closed.is_set():
                return
            error = failures.conclude(self.failure, [], self.me.rank)
            try:
                self._last_words(error)
                time.sleep(_LINGERING)
            finally:
                os._exit(exit_status(error))


class _Unchanged:
    """For how long a value, looked at once a beat, has stayed the same."""

    def __init__(self) -> None:
        self._value: object = None
        self._beats = 0

    def seconds(self, value: object) -> float:
        self._value, self._beats = value, self._beats + 1 if value == self._value else 0
        return self._beats * BEAT


def _grace(failure: Failure) -> float:
    return _EARLY_GRACE if failure.early else _GRACE


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
