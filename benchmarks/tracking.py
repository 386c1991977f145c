"""What tracking costs, in processor time: /metrics with 100,000 jobs stored, counting a request, and following a run.

python benchmarks/tracking.py
"""

import asyncio
import json
import os
import tempfile
import time
from pathlib import Path

import psutil
from service import fill

from tunewright import Run, Spec
from tunewright.runs.folder import MARKER, RunWriter
from tunewright.service.db import open_home
from tunewright.service.job_metrics import JobMetrics, Prometheus, RequestMetricsMiddleware
from tunewright.tracking.uploader import uploading

REQUESTS, STEPS = 100_000, 300


def scrape_ms(home: Path) -> float:
    fill(home, None)
    database, began = open_home(home, None), time.process_time()
    for _ in range(10):
        assert b'jobs{status="completed"} 90000' in Prometheus(JobMetrics(database)).scrape().body
    return 100 * (time.process_time() - began)


async def counting_us(home: Path) -> float:
    async def send(message):
        pass

    async def app(scope, receive, send):
        await send({"type": "http.response.start", "status": 200})

    counting, began = RequestMetricsMiddleware(app, Prometheus(JobMetrics(open_home(home, None)))), time.process_time()
    for _ in range(REQUESTS):
        await counting({"type": "http", "method": "GET"}, None, send)
    return 1e6 * (time.process_time() - began) / REQUESTS


def uploader_percent(folder: Path) -> float:
    """Of a core, once it has started, at ten steps a second, with TensorBoard and any tracker that is set."""
    os.environ["TENSORBOARD_LOGGING_DIR"] = str(folder / "boards")
    (folder / "run").mkdir()
    (writer := RunWriter(Run(folder / "run"))).begin(Spec(), {})
    fields = dict.fromkeys(("loss", "grad_norm", "lr", "rows", "images", "tokens", "packs", "seconds"), 0.5)
    with uploading(writer.run, lambda event: None) as listen:
        listen(writer.log("start"))
        (uploader,) = psutil.Process().children()
        time.sleep(15)
        uploader.cpu_percent()
        for step in range(1, STEPS + 1):
            listen(writer.log("step", step=step, **fields))
            if step % 100 == 50:
                (writer.run.path / MARKER).write_text(str(step))
            time.sleep(0.1)
        return uploader.cpu_percent()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        result = {"scrape_ms": scrape_ms(Path(name)), "counting_us": asyncio.run(counting_us(Path(name)))}
        result["sender_percent"] = uploader_percent(Path(name))
    print(json.dumps({key: round(value, 1) for key, value in result.items()}))
