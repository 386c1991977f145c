"""Running requests one at a time, on a device that training does not need."""

import asyncio
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from types import TracebackType
from typing import Self

from fastapi import HTTPException

from tunewright.inference.orders import Order, Refusal, Report
from tunewright.service.chores import Chore
from tunewright.service.database import Database
from tunewright.service.devices import CPU, Devices
from tunewright.service.openai.child import Child, Seat

MOST_WAITING = 16
IDLE_SECONDS = 600.0
_WATCH_SECONDS = 0.5  # far less than another server's job takes to reach its GPU
_TAKEN = "A training job has taken the device that this model ran on. Ask again."
_STOPPING = "The server is stopping."


class Ticket:
    """One request. It waits in the server's event loop, and so takes no thread."""

    def __init__(self, prepare: Callable[[], Order]) -> None:
        """`prepare` is called when its turn comes, and may be slow."""
        self.prepare, self.abandoned = prepare, False
        self._loop, self._reports = asyncio.get_running_loop(), asyncio.Queue[Report | Exception]()

    async def next(self) -> Report:
        if isinstance(report := await self._reports.get(), Exception):
            raise report
        return report

    def post(self, report: Report | Exception) -> None:
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._reports.put_nowait, report)


class Inference:
    def __init__(self, database: Database, devices: Devices) -> None:
        self._database, self._devices = database, devices
        self._waiting = deque[Ticket]()
        self._child: Child | None = None  # only the thread that serves sets it
        self._seating = threading.Lock()
        self._last_used, self._stopping = time.monotonic(), False
        self._server = Chore("inference", self._serve, 1)
        self._chores = ExitStack()

    def __enter__(self) -> Self:
        self._chores.enter_context(self._server)
        self._chores.enter_context(Chore("inference's watch", self._watch, _WATCH_SECONDS))
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        with self._seating:
            self._stopping = True
            if child := self._child:
                child.dismiss(_STOPPING)
        self._chores.close()
        self._unload()

    def give_way(self, devices: Sequence[str]) -> None:
        """For devices that have been claimed. Returns once no model of ours is on any of them."""
        with self._seating:
            if (child := self._child) and child.seat.device in devices:
                child.dismiss(_TAKEN)

    def submit(self, ticket: Ticket) -> None:
        if len(self._waiting) >= MOST_WAITING:
            raise HTTPException(429, f"{MOST_WAITING} requests are already waiting. Ask again.", {"retry-after": "5"})
        self._waiting.append(ticket)
        self._server.wake()

    def abandon(self, ticket: Ticket) -> None:
        ticket.abandoned = True
        with suppress(ValueError):  # its turn has come
            self._waiting.remove(ticket)
        ticket.post(Refusal(fault="invalid_request", message="The request broke off."))

    def _serve(self) -> None:
        while ticket := self._next():
            try:
                self._answer(ticket)
            except Exception as error:
                ticket.post(error)
            self._last_used = time.monotonic()
        if self._child and (not self._child.alive or time.monotonic() - self._last_used > IDLE_SECONDS):
            self._unload()

    def _next(self) -> Ticket | None:
        with suppress(IndexError):
            return self._waiting.popleft()
        return None

    def _answer(self, ticket: Ticket) -> None:
        order, child = ticket.prepare(), self._seated()
        try:
            for report in child.ask(order, lambda: ticket.abandoned):
                ticket.post(report)
        except Exception:
            self._unload()  # what it says next would be taken for the next request's answer
            raise
        if isinstance(report, Refusal) and report.fault == "failure":  # a GPU's context may be spoilt
            self._unload()

    def _seated(self) -> Child:
        """Chosen as the database's only writer, so that a claim either is seen here or finds the child to dismiss."""
        while True:
            with self._database.write() as connection, self._seating:
                if self._stopping:
                    raise HTTPException(503, _STOPPING)
                seat = self._best(self._devices.free(connection))
                if not self._child:
                    self._child = Child(seat)
                    return self._child
                if self._child.seat == seat and self._child.alive:
                    return self._child
            self._unload()

    def _best(self, free: Sequence[str]) -> Seat:
        """Jobs take the first that are free."""
        if self._child and self._child.seat.device in free:
            return Seat(self._child.seat.device)
        return Seat(free[-1]) if free else Seat(CPU, beside_training=True)

    def _unload(self) -> None:
        if child := self._child:
            child.close()
            self._child = None

    def _watch(self) -> None:
        """For the claims of other servers on this machine."""
        if (child := self._child) and not child.seat.beside_training:
            with self._database.read() as connection:
                free = self._devices.free(connection)
            if child.seat.device not in free:
                child.dismiss(_TAKEN)
