"""The child process in which the service runs models. The server imports this module, so only `main` imports torch."""

import os
import sys
import threading
from collections import deque
from contextlib import suppress
from functools import partial
from pathlib import Path
from weakref import WeakValueDictionary

from tunewright.inference.chat_messages import Call, GenerateRequest, WorkerMessage
from tunewright.runs.child import Channel, collect_less, connect_to_parent

BESIDE_TRAINING = "--beside-training"


def main() -> None:
    """Answer the server's requests, until it closes the channel."""
    collect_less()
    server = connect_to_parent()
    with suppress(OSError):  # when memory runs out, Linux should kill this process and not a job
        Path("/proc/self/oom_score_adj").write_text("1000")
    waiting, arrived = deque[Call](), threading.Event()
    threading.Thread(target=_listen, args=[server, waiting, arrived], daemon=True).start()

    from tunewright.inference.chat_engine import ChatEngine

    engine = ChatEngine(beside_training=BESIDE_TRAINING in sys.argv)
    while arrived.wait():
        arrived.clear()
        while waiting:
            engine.answer(waiting)


def _listen(server: Channel, waiting: deque[Call], arrived: threading.Event) -> None:
    """Read in a thread, so that a new request, a cancellation or the server's exit is noticed during generation.

    Every line, in either direction, is a request's number and a message. The server sends None to cancel.
    """
    calls = WeakValueDictionary[int, Call]()

    def reply(number: int, message: WorkerMessage) -> None:
        server.send([number, message.model_dump(mode="json")])

    try:
        for number, request in server:
            if request:
                calls[number] = new = Call(GenerateRequest.model_validate(request), partial(reply, number))
                waiting.append(new)
                arrived.set()
            elif call := calls.get(number):
                call.cancelled = True
    finally:
        os._exit(0)


if __name__ == "__main__":
    main()
