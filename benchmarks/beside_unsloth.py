"""Train with Tunewright and with Unsloth on one GPU: the same config, weights, rows, rank and targets.

    python benchmarks/beside_unsloth.py [CASE...] [--path FOLDER] [KEY=VALUE...]

Unsloth needs an older transformers than Tunewright, so each case runs it in a process of its own, whose PYTHONPATH is
`--path`. It gets its own trainer and loss, and its fastest set-up with a finite loss counts. Its expert adapters are
always one for each expert, so Tunewright runs with both `per_expert` and `shared` adapters.

All the cases compile at once, and are then timed one at a time. Together they need an H200, and 50 GB in TMPDIR.
Each result is printed as one line of JSON.
"""

import argparse
import json
import multiprocessing
import os
import shutil
import subprocess
import sys
import tempfile
import time
import traceback
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import date
from itertools import product
from pathlib import Path
from queue import Queue
from threading import Lock
from typing import Any

import numpy as np
import psutil
import torch
from safetensors.torch import save_file

import tunewright
from tunewright.benchmark.bench import WARM_UP_STEPS, measure, write_workload
from tunewright.benchmark.debug_model import LLAMA_8B, QWEN3_30B
from tunewright.data.loader import read_data
from tunewright.models import lora
from tunewright.models.registry import open_model
from tunewright.training import hardware
from tunewright.weights.io import INDEX_FILE, write_json

QWEN3_5_35B = {
    "model_type": "qwen3_5_moe_text",
    "architectures": ["Qwen3_5MoeForCausalLM"],
    "vocab_size": 248320,
    "hidden_size": 2048,
    "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 10,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_key_head_dim": 128,
    "linear_num_value_heads": 32,
    "linear_value_head_dim": 128,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "max_position_embeddings": 32768,
}
GPT_OSS_20B = {
    "model_type": "gpt_oss",
    "architectures": ["GptOssForCausalLM"],
    "vocab_size": 201088,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "layer_types": ["sliding_attention", "full_attention"] * 12,
    "sliding_window": 128,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "num_local_experts": 32,
    "num_experts_per_tok": 4,
    "max_position_embeddings": 131072,
}
LLAMA = LLAMA_8B | {"architectures": ["LlamaForCausalLM"]}


@dataclass(frozen=True)
class Case:
    model: str  # Unsloth reads the family from the folder's name as well as from the config
    config: dict[str, Any]
    layers: int
    workloads: tuple[str, ...]
    experts: tuple[str | None, ...]  # the values of `lora.experts` to time. Unsloth gets the targets of the first.
    padding_free: tuple[bool, ...] = (True, False)  # Unsloth's set-ups for equal rows; ragged rows get the first
    warm_up_rows: int = 2  # few, to leave memory for the other cases; Unsloth compiles its layers for any shape
    fills_gpu: bool = False  # if so, it is timed after the other cases have ended


EXPERTS = "per_expert", "shared"
CASES = {
    "qwen3": Case("Qwen3-30B-A3B", QWEN3_30B, 12, ("moe", "moe-ragged"), ("none",)),
    "qwen3-experts": Case("Qwen3-30B-A3B", QWEN3_30B, 12, ("moe", "moe-ragged"), EXPERTS),
    "qwen3.5": Case("Qwen3.5-35B-A3B", QWEN3_5_35B, 4, ("moe",), EXPERTS, padding_free=(False,)),
    "gpt-oss": Case("gpt-oss-20b", GPT_OSS_20B, 4, ("moe",), EXPERTS, padding_free=(False,), warm_up_rows=4),
    "llama": Case("Llama-3.1-8B", LLAMA, 32, ("llama",), (None,), fills_gpu=True),
}
DEFAULTS = "model.weights=bf16", "train.max_steps=13"
TOKENIZER = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|im_end|>", "pad_token": "<img>"}
ENVIRONMENT = {"UNSLOTH_DISABLE_STATISTICS": "1", "HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
SHOWN = "device", "tokens_per_s", "recompute", "parameters_trained", "peak_gib"
STARTED, PRINTING, WRITERS, WARM_UP_ATTEMPTS = time.perf_counter(), Lock(), 8, 4


def show(**fields: Any) -> None:
    with PRINTING:
        print(json.dumps(fields | {"at_s": round(time.perf_counter() - STARTED)}), flush=True)


@contextmanager
def surviving(**about: Any) -> Iterator[None]:
    try:
        yield
    except Exception:
        show(**about, error=traceback.format_exc()[-1200:])


def write_spec(case: Case, layers: int, workload: str, folder: Path, *settings: str) -> tunewright.Spec:
    config = case.config | {"num_hidden_layers": layers, "dtype": "bfloat16"}
    config |= {"layer_types": config["layer_types"][:layers]} if "layer_types" in config else {}
    folder.mkdir(parents=True, exist_ok=True)
    write_json(folder / "config.json", config)
    return write_workload(workload, folder, f"model.path={folder}", *settings)


def with_experts(experts: str | None) -> list[str]:
    return [f"lora.experts={experts}"] if experts else []


def describe_job(spec: tunewright.Spec) -> tuple[dict, dict, list]:
    """Return PEFT's settings, the trainer's, and the rows of each step, that match this spec."""
    folder, train = Path(spec.model.path), spec.train
    targets = lora.select(open_model(folder, spec, torch.device("cpu")).lora_targets(), spec.lora)
    # Unsloth adapts the experts if the targets include an MLP's names.
    names = {path.rpartition(".")[2] for target in targets if not target.experts for path in target.modules}
    names |= {"gate_proj", "up_proj", "down_proj"} if any(target.experts for target in targets) else set()
    adapters = {"r": spec.lora.rank, "lora_alpha": spec.lora.alpha, "target_modules": sorted(names)}
    optimizer = {
        "learning_rate": train.lr,
        "lr_scheduler_type": train.schedule,
        "warmup_steps": train.warmup,
        "weight_decay": train.weight_decay,
        "adam_beta2": train.beta2,
        "max_grad_norm": train.max_grad_norm,
    }
    data, _ = read_data(spec, folder, date.today())
    batches = [
        [{"input_ids": row.ids.tolist(), "labels": np.where(row.loss_mask, row.ids, -100).tolist()} for row in one.rows]
        for one in data.loader.batches(train, 0)
    ]
    return adapters, optimizer, batches


def hub_layout(model_type: str, name: str, tensor: torch.Tensor) -> dict[str, torch.Tensor]:
    """Split a stack of Qwen3's experts into the hub's matrices. Qwen3.5 and gpt-oss are released with stacks."""
    stack, _, leaf = name.rpartition(".")
    if model_type != "qwen3_moe" or tensor.dim() != 3:
        return {name: tensor}
    leaves = ("gate_proj", "up_proj") if leaf == "gate_up_proj" else (leaf,)
    return {
        f"{stack}.{number}.{part}.weight": matrix
        for number, expert in enumerate(tensor)
        for part, matrix in zip(leaves, expert.chunk(len(leaves)), strict=True)
    }


def write_checkpoint(spec: tunewright.Spec, folder: Path) -> None:
    """Write the run's random weights. If the disk is short, wait for Unsloth to load the earlier checkpoints."""
    source = Path(spec.model.path)
    weights = open_model(source, spec, hardware.choose_device(spec.train.device)).source
    size = sum(info.nbytes for info in weights.tensors.values())
    while shutil.disk_usage(folder.parent).free < 1.2 * size and any(folder.parent.glob("*/*.safetensors")):
        time.sleep(1)
    shutil.copytree(source, folder)
    write_json(folder / "tokenizer_config.json", TOKENIZER)
    names, model_type = list(weights.tensors), json.loads((source / "config.json").read_text())["model_type"]

    def write(number: int) -> dict[str, str]:
        file = f"model-{number + 1:05d}-of-{len(names):05d}.safetensors"
        tensors = hub_layout(model_type, names[number], weights.read(names[number], torch.device("cpu")))
        save_file(tensors, folder / file, {"format": "pt"})
        return dict.fromkeys(tensors, file)

    with ThreadPoolExecutor(WRITERS) as pool:
        files = {name: file for shard in pool.map(write, range(len(names))) for name, file in shard.items()}
    write_json(folder / INDEX_FILE, {"metadata": {"total_size": size}, "weight_map": files})
    torch.cuda.empty_cache()


def time_tunewright(spec: tunewright.Spec) -> dict[str, Any]:
    try:
        with tempfile.TemporaryDirectory() as name:
            run = tunewright.train(spec, Path(name, "run"))
            result, steps = measure(run), run.events("step")
    finally:
        hardware.free_bytes(hardware.choose_device(spec.train.device))
    losses, seconds = ([round(step[key], 4) for step in steps] for key in ("loss", "seconds"))
    return {key: result[key] for key in SHOWN} | {"losses": losses, "seconds": seconds}


class Unsloth:
    """A process that runs `unsloth_worker.py`."""

    def __init__(self, python: str, path: str, folder: Path, log: Path) -> None:
        self._connection, theirs = multiprocessing.Pipe()
        command = [python, "-P", Path(__file__).absolute().with_name("unsloth_worker.py"), str(theirs.fileno())]
        self._log, options = log, {"cwd": folder, "env": os.environ | ENVIRONMENT | {"PYTHONPATH": path}}
        with theirs, log.open("w") as output:
            self._process = psutil.Popen(
                command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, pass_fds=[theirs.fileno()], **options
            )

    def call(self, method: str, *arguments: Any) -> dict[str, Any]:
        with suppress(EOFError, OSError):
            self._connection.send((method, arguments))
            while not self._connection.poll(1) and self._process.poll() is None:
                pass
            if self._connection.poll():  # its children may keep the connection open after it has ended
                result, failure = self._connection.recv()
                if failure:
                    raise (MemoryError if "out of memory" in failure else RuntimeError)(failure)
                return result
        raise RuntimeError(f"Unsloth's process has ended. Its log ends:\n{self._log.read_text()[-1000:]}")

    def signal(self, action: str) -> None:
        """Call `suspend`, `resume` or `kill` on the process and on the compilers that it has started."""
        with suppress(psutil.NoSuchProcess):
            for process in [self._process, *self._process.children(recursive=True)]:
                with suppress(psutil.NoSuchProcess):
                    getattr(process, action)()

    def close(self) -> None:
        self.signal("kill")
        self._process.wait()


class Comparison:
    """One case. Tunewright has a process of its own too, so that a fault on the GPU ends only that case."""

    def __init__(self, name: str, arguments: argparse.Namespace, scratch: Path) -> None:
        self.name, self.case, self.folder = name, CASES[name], scratch / name
        self.layers, self.settings = arguments.layers or self.case.layers, (*DEFAULTS, *arguments.settings)
        self.checkpoint, self.batches = scratch / self.case.model, {}
        self.folder.mkdir()
        log = (arguments.logs or scratch) / f"{name}.log"
        self.theirs = Unsloth(arguments.python, arguments.path, self.folder, log)
        self.ours = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))

    def spec(self, workload: str, experts: str | None, layers: int | None = None) -> tunewright.Spec:
        settings = *self.settings, *with_experts(experts)
        layers, folder = layers or self.layers, self.folder / workload
        return self.ours.submit(write_spec, self.case, layers, workload, folder, *settings).result()

    def set_ups(self) -> Iterator[tuple[str, bool]]:
        for workload in self.case.workloads:
            yield from product([workload], self.case.padding_free[: 1 if "ragged" in workload else None])

    def write_job(self, writing: ThreadPoolExecutor, written: dict[str, Future]) -> tuple[dict, dict]:
        """Make the rows, and the checkpoint if no other case has. Return PEFT's and the trainer's settings."""
        for workload in self.case.workloads:
            spec = self.spec(workload, self.case.experts[0])
            adapters, optimizer, self.batches[workload] = self.ours.submit(describe_job, spec).result()

        def write() -> None:
            if not self.checkpoint.exists():
                self.ours.submit(write_checkpoint, spec, self.checkpoint).result()
                show(case=self.name, stage="The checkpoint is written.")

        written.setdefault(self.case.model, writing.submit(write)).result()
        return adapters, optimizer

    def load(self, adapters: dict, optimizer: dict) -> None:
        longest = max(len(row["labels"]) for batches in self.batches.values() for rows in batches for row in rows)
        show(case=self.name, loaded=self.theirs.call("load", str(self.checkpoint), longest, adapters, optimizer))

    def warm_up_theirs(self) -> None:
        for workload, padding_free in self.set_ups():
            by_length = (sorted(rows, key=lambda row: len(row["labels"])) for rows in self.batches[workload])
            batches = [rows[: self.case.warm_up_rows] for rows in by_length][:WARM_UP_STEPS]
            with surviving(case=self.name, stage="Unsloth's warm-up", workload=workload, padding_free=padding_free):
                for _ in range(WARM_UP_ATTEMPTS):
                    with suppress(MemoryError):
                        self.theirs.call("train", batches, padding_free)
                        break
                    time.sleep(5)
        show(case=self.name, stage="Unsloth has warmed up.")

    def warm_up_ours(self) -> None:
        """Compile the kernels on the fewest layers that have every kind of attention."""
        kinds = self.case.config.get("layer_types", [None])
        for experts in self.case.experts:
            with surviving(case=self.name, stage="Tunewright's warm-up", experts=experts):
                spec = self.spec(self.case.workloads[0], experts, 1 + max(map(kinds.index, kinds)))
                spec = spec.updated(f"train.max_steps={WARM_UP_STEPS + 1}", "train.batch_size=2")
                self.ours.submit(time_tunewright, spec).result()

    def time_theirs(self, workload: str, padding_free: bool) -> dict[str, Any]:
        batches, recompute = self.batches[workload], False
        try:
            result = self.theirs.call("train", batches, padding_free)
        except MemoryError:
            result = self.theirs.call("train", batches, padding_free, recompute := True)
        if result["graphs"][-1] > result["graphs"][WARM_UP_STEPS - 1]:  # it compiled during the timed steps
            result = self.theirs.call("train", batches, padding_free, recompute)
        tokens = sum(len(row["labels"]) for rows in batches[WARM_UP_STEPS:] for row in rows)
        del result["graphs"]
        return {"tokens_per_s": round(tokens / sum(result["seconds"][WARM_UP_STEPS:]), 1)} | result

    def compare(self, loaded: bool) -> None:
        best = {}
        for workload, padding_free in self.set_ups() if loaded else ():
            about = {"case": self.name, "workload": workload, "side": "unsloth"}
            with surviving(**about, padding_free=padding_free):
                show(**about, **(result := self.time_theirs(workload, padding_free)))
                if result["finite"] and result["tokens_per_s"] > best.get(workload, {}).get("tokens_per_s", 0):
                    best[workload] = result
        self.theirs.close()
        for workload, experts in product(self.case.workloads, self.case.experts):
            about = {"case": self.name, "workload": workload, "side": "tunewright", "experts": experts}
            with surviving(**about):
                result = self.ours.submit(time_tunewright, self.spec(workload, experts)).result()
                if peer := best.get(workload):
                    about["ratio"] = round(result["tokens_per_s"] / peer["tokens_per_s"], 3)
                    about["first_loss_gap"] = round(result["losses"][0] - peer["losses"][0], 4)
                show(**about, **result)
        self.ours.shutdown()


def compare_all(comparisons: list[Comparison], patience: float) -> None:
    writing, warming, threads = ThreadPoolExecutor(1), ThreadPoolExecutor(2), ThreadPoolExecutor(len(comparisons))
    readers, written, our_warm_ups = Counter(one.checkpoint for one in comparisons), {}, Queue()

    def prepare(one: Comparison) -> bool:
        loaded = False
        with surviving(case=one.name, stage="loading"):
            try:
                settings = one.write_job(writing, written)
            finally:
                our_warm_ups.put(warming.submit(one.warm_up_ours))
            one.load(*settings)
            loaded = True
        readers[one.checkpoint] -= 1
        for file in () if readers[one.checkpoint] else one.checkpoint.glob("*.safetensors"):
            file.unlink(missing_ok=True)
        if loaded:
            one.warm_up_theirs()
        return loaded

    waiting = {one: threads.submit(prepare, one) for one in comparisons}
    wait(waiting.values(), patience)
    wait([our_warm_ups.get() for _ in comparisons])
    while waiting:
        candidates = [one for one in waiting if not one.case.fills_gpu] or list(waiting)
        wait([waiting[one] for one in candidates], return_when="FIRST_COMPLETED")
        ready = next(one for one in candidates if waiting[one].done())
        loaded = waiting.pop(ready).result()
        for one in waiting:  # nothing else may run while a case is timed
            one.theirs.signal("suspend")
        ready.compare(loaded)
        for one in waiting:
            one.theirs.signal("resume")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("words", nargs="*", metavar="CASE", help=f"by default all of {', '.join(CASES)}")
    parser.add_argument("--path", default="", help="the PYTHONPATH that holds Unsloth")
    parser.add_argument("--python", default=sys.executable, help="the interpreter that runs Unsloth")
    parser.add_argument("--layers", type=int, help="in place of each case's own number")
    parser.add_argument("--logs", type=Path, help="a folder for Unsloth's output")
    parser.add_argument("--patience", type=float, default=240, help="seconds to wait before timing the ready cases")
    arguments = parser.parse_intermixed_args()
    arguments.settings = [word for word in arguments.words if "=" in word]
    arguments.path = os.pathsep.join(str(Path(one).absolute()) for one in arguments.path.split(os.pathsep) if one)
    names = list(dict.fromkeys(word for word in arguments.words if "=" not in word) or CASES)
    if unknown := [name for name in names if name not in CASES]:
        parser.error(f"There is no case {unknown[0]!r}. Choose from {', '.join(CASES)}.")
    with tempfile.TemporaryDirectory() as scratch:
        comparisons = [Comparison(name, arguments, Path(scratch)) for name in names]
        try:
            compare_all(comparisons, arguments.patience)
        finally:
            for one in comparisons:
                one.theirs.close()


if __name__ == "__main__":
    main()
