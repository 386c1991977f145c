"""The process in which a server runs models. It reads orders from its input, and reports on its output."""

import os
import sys
import threading
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue

from tunewright.inference.orders import BESIDE_TRAINING, CANCEL, Order, Report
from tunewright.runs.child import collect_less

_Orders = SimpleQueue[tuple[bytes, threading.Event]]


def main() -> None:
    collect_less()
    output = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever a library prints goes to the server's log
    with suppress(OSError):  # when memory runs out, Linux is to end this process and not a job
        Path("/proc/self/oom_score_adj").write_text("1000")
    orders = _Orders()
    threading.Thread(target=_listen, args=[orders], daemon=True).start()

    from tunewright.inference.chatting import Host  # only now, since importing torch takes seconds

    def send(report: Report) -> None:
        output.write(report.model_dump_json().encode() + b"\n")
        output.flush()

    host = Host(beside_training=BESIDE_TRAINING in sys.argv)
    while True:
        line, cancelled = orders.get()
        send(host.answer(Order.model_validate_json(line), send, cancelled.is_set))


def _listen(orders: _Orders) -> None:
    cancelled = threading.Event()
    for line in os.fdopen(os.dup(0), "rb"):  # Python cannot shut down while a thread reads `sys.stdin`
        if line == CANCEL:
            cancelled.set()
        else:
            orders.put((line, cancelled := threading.Event()))
    os._exit(0)


if __name__ == "__main__":
    main()
