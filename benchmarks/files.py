"""Time loading and merging a 26 GB slice of Super, beside a plain read and a plain copy, each with a cold page cache.

    python benchmarks/files.py FOLDER [KEY=VALUE...]

FOLDER must be on a disk with 55 GB free. Linux only.
"""

import json
import os
import shutil
import sys
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

import tunewright
from tunewright.benchmark.bench import write_workload
from tunewright.benchmark.debug_model import super_vl_config
from tunewright.models.registry import open_model
from tunewright.runs.atomic import sync
from tunewright.training import hardware
from tunewright.weights.io import write_index, write_tensors

DEVICE = hardware.choose_device()


def write_checkpoint(spec: tunewright.Spec, model: Path) -> None:
    source, shards = open_model(model, spec, DEVICE).source, defaultdict(dict)
    for name, info in source.tensors.items():
        shards[source.files[name]][name] = info
    for file, tensors in shards.items():
        write_tensors(model / file, tensors, partial(source.read, device=DEVICE))
    write_index(model, source.tensors, source.files)


def read(model: Path) -> None:
    buffer = bytearray(2**24)
    for file in model.iterdir():
        with file.open("rb", buffering=0) as stream:
            while stream.readinto(buffer):
                pass


def copy(model: Path, out: Path) -> None:
    """As far as the disk, which is where an export ends too."""
    for file in shutil.copytree(model, out).iterdir():
        sync(file)


def load(spec: tunewright.Spec, model: Path) -> None:
    open_model(model, spec, DEVICE).load(None, torch.bfloat16, DEVICE)
    torch.zeros(1, device=DEVICE).item()  # waits for the copies


def timed(label: str, action: Callable[[], object], model: Path) -> None:
    for file in model.iterdir():
        with file.open("rb") as stream:
            os.fsync(stream.fileno())
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    done, sizes = threading.Event(), [0]

    def watch() -> None:
        while not done.wait(0.05):
            status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
            sizes.append(sum(int(status[key].split()[0]) for key in ("RssAnon", "RssShmem")) * 1024)

    threading.Thread(target=watch, daemon=True).start()
    started = time.perf_counter()
    action()
    print(f"{label:<12}{time.perf_counter() - started:7.1f} s{max(sizes) / 1e9:7.1f} GB anonymous", flush=True)
    done.set()


def main(place: str, *settings: str) -> None:
    with tempfile.TemporaryDirectory(dir=place) as name:
        folder, config = Path(name), super_vl_config("MEMEMEM*E")["llm_config"] | {"num_nextn_predict_layers": 0}
        (folder / "config.json").write_text(json.dumps(config))
        spec = write_workload("eighth", folder, f"model.path={folder}", "lora.experts=shared", *settings)
        write_checkpoint(spec, model := Path(spec.model.path))
        spec = spec.updated("model.init=checkpoint", "train.max_steps=4", "train.batch_size=2", "train.lr=1e-3")
        run = tunewright.train(spec.updated("train.save=true"), folder / "run")
        print(f"{sum(file.stat().st_size for file in model.iterdir()) / 1e9:.1f} GB")
        timed("plain read", lambda: read(model), model)
        timed("load", lambda: load(spec, model), model)
        timed("plain copy", lambda: copy(model, folder / "out"), model)
        shutil.rmtree(folder / "out")
        timed("merge", lambda: tunewright.export(run, folder / "out", to="merged"), model)


if __name__ == "__main__":
    main(*sys.argv[1:])
