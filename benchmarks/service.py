"""How soon `tunewright serve` is ready, and how it answers status and list requests with 100,000 jobs stored.

python benchmarks/service.py [DATABASE_URL]
"""

import gc
import http.client
import json
import os
import random
import socket
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from statistics import quantiles

from tunewright.service.api import new_id, now
from tunewright.service.catalogue.schemas import TrainingOption
from tunewright.service.db import open_home
from tunewright.service.jobs.job import JobInputs, JobRecord, columns_of, jobs
from tunewright.service.jobs.schemas import (
    AcceptedJob,
    ConfigSnapshot,
    Hyperparameters,
    MetricPoint,
    Metrics,
    Progress,
    StatusLog,
)

JOBS, RATE, SECONDS, CLIENTS = 100_000, 200, 30, 32
PATH = "/v1/customization/jobs"
LISTS = (
    "",
    "sort=-created_at",
    "sort=-created_at&page={page}",
    "filter[status]=completed&sort=-created_at",
    "filter[status]=running",
    "filter[namespace]=team-{team}&sort=-created_at",
    "filter[base_model]=meta/model-1&filter[finetuning_type]=lora",
    "filter[dataset]=data/set-{team}&filter[epochs]=2",
)


def finished_job(number: int) -> JobRecord:
    option = TrainingOption(training_type="sft", finetuning_type="lora", num_gpus=1, micro_batch_size=1)
    job_id, model = new_id("cust"), f"meta/model-{number % 5}"
    accepted = AcceptedJob(
        id=job_id,
        config=model,
        config_snapshot=ConfigSnapshot(base_model=model, precision="bf16", max_seq_length=4096, training_option=option),
        dataset=f"data/set-{number % 1000}",
        namespace=f"team-{number % 50}",
        hyperparameters=Hyperparameters(finetuning_type="lora", epochs=1 + number % 3).resolved(),
        output_model=f"team/tuned@{job_id}",
        created_at=now() - timedelta(minutes=JOBS - number),
    )
    return JobRecord(
        accepted=accepted,
        inputs=JobInputs(
            settings={}, export="peft", files_url="", target=model, teacher=None, parameters=1, origin=(model, None)
        ),
        status="failed" if number % 10 == 0 else "completed",
        stage="removed",
        progress=Progress(steps_completed=300, percentage_done=100),
        status_logs=[StatusLog(message="TrainingJobRunning")] * 12,
    )


def fill(folder: Path, url: str | None) -> list[str]:
    database, ids = open_home(folder, url), []
    curve = [MetricPoint(step=10 * step, value=1 / (step + 3), timestamp=now().isoformat()) for step in range(30)]
    metrics = Metrics(metrics={"train_loss": curve, "val_loss": curve[:3]}).model_dump()
    for start in range(0, JOBS, 1000):
        rows = [columns_of(finished_job(n)) | {"metrics": metrics} for n in range(start, start + 1000)]
        with database.write() as connection:
            connection.execute(jobs.insert(), rows)
        ids += [row["id"] for row in rows]
    if not database.is_sqlite:  # as autovacuum would have, long before there were so many
        with database.read() as connection:
            connection.exec_driver_sql("VACUUM ANALYZE")
    database.close()
    return ids


def load(port: int, ids: list[str]) -> dict[str, list[float]]:
    """Half are lists. Each is timed from when it was due, so a server that falls behind is charged for it."""
    rng, mine, times = random.Random(0), threading.local(), {"status": [], "list": []}

    def ask(kind: str, path: str, due: float) -> None:
        mine.connection = getattr(mine, "connection", None) or http.client.HTTPConnection("127.0.0.1", port)
        mine.connection.request("GET", path)
        with mine.connection.getresponse() as reply:
            assert reply.status == 200 and reply.read()
        times[kind].append(1000 * (time.perf_counter() - due))

    with ThreadPoolExecutor(CLIENTS) as clients:
        began, asked = time.perf_counter(), []
        for number in range(RATE * SECONDS):
            query = rng.choice(LISTS).format(page=rng.randint(1, JOBS // 10), team=rng.randrange(50))
            kind, path = ("list", f"{PATH}?{query}") if number % 2 else ("status", f"{PATH}/{rng.choice(ids)}/status")
            time.sleep(max(0, (due := began + number / RATE) - time.perf_counter()))
            asked.append(clients.submit(ask, kind, path, due))
    for one in asked:
        one.result()
    return times | {"all": times["status"] + times["list"]}


def is_ready(port: int) -> bool:
    with suppress(OSError):
        connection = http.client.HTTPConnection("127.0.0.1", port)
        connection.request("GET", "/v1/health/ready")
        return connection.getresponse().status == 200
    return False


def main(url: str | None = None) -> None:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    with tempfile.TemporaryDirectory() as name:
        (models := Path(name) / "models.yaml").write_text("models: {}")
        ids = fill(Path(name), url)
        os.sync()  # or writing them out would be timed too
        gc.freeze()
        flags = ["--home", name, "--port", str(port), "--models", models, *(["--database", url] if url else [])]
        began = time.perf_counter()
        with subprocess.Popen([sys.executable, "-m", "tunewright", "serve", *flags]) as server:
            try:
                while not is_ready(port):
                    assert server.poll() is None
                    time.sleep(0.02)
                result = {"ready_s": round(time.perf_counter() - began, 2)}
                for kind, times in load(port, ids).items():
                    cuts = quantiles(times, n=100)
                    result |= {f"{kind}_p50_ms": round(cuts[49], 1), f"{kind}_p99_ms": round(cuts[98], 1)}
            finally:
                server.terminate()
    print(json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
