"""`bench`: train on a workload or a recipe and measure the speed from the run's events, or time decoding."""

import json
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import mean
from typing import Any

import torch

from tunewright.benchmark.debug_model import shrink
from tunewright.benchmark.workloads import DECODE, WORKLOADS
from tunewright.config import hub, recipes
from tunewright.config import spec as spec_module
from tunewright.config.conditions import Facts, unmet
from tunewright.config.quantization import read_quantization
from tunewright.config.spec import Spec, WeightFormat, keys_in
from tunewright.data.columns import Columns
from tunewright.data.packing import make_micro_batch
from tunewright.data.questions import prompt_of
from tunewright.data.schemas import parse_row
from tunewright.errors import RunError, SpecError
from tunewright.inference.engine import Engine, tokens_at_once
from tunewright.models.generation import Completion
from tunewright.models.lora import add_adapters
from tunewright.models.registry import find_family
from tunewright.plan.memory import GIB
from tunewright.plan.validate import check_acting
from tunewright.runs.folder import Event, Run
from tunewright.training import hardware
from tunewright.training.launch import train_untracked
from tunewright.training.objectives import objective_of

_DEFAULTS = {"model.init": "random", "train.max_steps": 23, "train.save": False}
_MOCK = {"data": {"format": "mock", "fill": False}, "objective": "pretrain", "full.tower": False}
WARM_UP_STEPS = 3


def bench(
    workload: str, *settings: str, tiny: bool = False, on_event: Callable[[Event], None] | None = None
) -> dict[str, Any]:
    """Time a workload or a recipe, changed by `KEY=VALUE` settings. Only the config.json of `model.path` is used.

    Under a launcher every process calls this, and all but the main rank get an empty result.
    """
    if workload in WORKLOADS and tiny:
        raise SpecError(f"--tiny shrinks a recipe, and {workload} is not one.")
    with tempfile.TemporaryDirectory(prefix="tunewright-bench-") as name:
        folder = Path(name)
        if workload == DECODE:
            return {"workload": workload} | _time_decoding(write_workload(workload, folder, *settings), WARM_UP_STEPS)
        if workload in WORKLOADS:
            spec, about = write_workload(workload, folder, *settings), dict[str, Any]()
        else:
            spec, about = _from_recipe(workload, folder if tiny else None, settings)
        run = train_untracked(spec, folder / "run", on_event=on_event)
        return {"workload": workload} | measure(run) | about if run.exists() else {}


def write_workload(workload: str, folder: Path, *settings: str) -> Spec:
    """Write a workload's model folder and rows, and return the spec that trains on them."""
    work, given = WORKLOADS[workload], keys_in(*settings)
    spec = Spec().updated(_DEFAULTS, work.settings, *settings)
    weights = {} if "model.weights" in given else _released_weights(spec)
    spec = spec.updated(weights)
    defaults, own = spec_module.settings(Spec()), {*work.settings, *weights} - given
    # Drop the workload's own settings that do not suit the method that was asked for.
    spec = spec.updated({key: defaults[key] for key, _ in unmet(spec, Facts()) if key in own})
    check_acting(spec, Facts())
    if spec.data.path or spec.model.init != "random" or spec.train.epochs:
        raise SpecError(
            "The benchmark makes its own rows and weights: leave out data.path, model.init and train.epochs."
        )
    steps = _check_steps(spec)
    return work.write(folder, spec, spec.train.batch_size * (1 if workload == DECODE else steps))


def _released_weights(spec: Spec) -> dict[str, WeightFormat]:
    """Return the setting that holds random weights in the format of a quantized release."""
    stored = read_quantization(hub.locate_config(spec.model)).weight_format if spec.model.path else "bf16"
    return {} if stored == "bf16" else {"model.weights": stored}


def measure(run: Run) -> dict[str, Any]:
    """Summarize the steps after the warm-up, in which kernels compile. A step's time includes any wait for data."""
    (start,), all_steps, spec = run.events("start"), run.events("step"), run.spec
    if len(all_steps) < start["steps"]:
        raise RunError(f"The benchmark was stopped after {len(all_steps)} of {start['steps']} steps.")
    steps = all_steps[_warm_up_steps(spec) : -1 if spec.train.trace else None]  # the profiler slows the last
    seconds, tokens, computed, rows, images = (
        sum(step[key] for step in steps) for key in ("seconds", "tokens", "computed_tokens", "rows", "images")
    )

    def average(key: str) -> float | None:
        return round(mean(step[key] for step in steps), 4) if key in steps[0] else None

    config = hub.read_json(hub.locate_config(spec.model))
    depth = spec.train.mtp_depth if spec.train.mtp_weight else 0
    per_gpu = tokens / seconds / start["world_size"]
    flops = find_family(config).model_flops(tokens / rows, depth) if spec.recipe.name else None
    return {
        "device": start["device"],
        "tokens_per_s": round(tokens / seconds, 1),
        "computed_tokens_per_s": round(computed / seconds, 1),
        "processes": start["world_size"],
        "step_s": round(seconds / len(steps), 4),
        **(_sampling(steps) if objective_of(spec).sampling(spec) else {}),
        "tokens_per_s_per_gpu": round(per_gpu, 1),
        "tflops_per_gpu": flops and float(f"{per_gpu * computed / tokens * flops / 1e12:.4g}"),
        "rows_per_s": round(rows / seconds, 2),
        "peak_gib": steps[-1].get("peak_gib"),
        "layers": start["layers"],
        "parameters": start["parameters"],
        "parameters_trained": start["parameters_trained"],
        **{key: start[key] for key in ("storage", "compressed", "streamed_layers", "host_gib", "host_gbs")},
        "matmul": spec.train.matmul,
        "mtp_depth": depth,
        "forced_balance": spec.moe.force_balance,
        **({"products": start["products"]} if "products" in start else {}),
        "recompute": spec.train.recompute,
        "steps": len(steps),
        "rows": rows,
        "images": images,
        "mean_row_length": round(tokens / rows, 1),
        "idle_experts": average("idle_experts"),
        "max_over_mean_expert_load": average("max_over_mean_expert_load"),
        "first_step_s": all_steps[0]["seconds"],
    }


def _sampling(steps: Sequence[Event]) -> dict[str, float]:
    """Return the means of a step that samples its own answers."""
    names = {"sampling_seconds": "sampling_s", "sampled_tokens": "sampled_tokens_per_step"}
    names |= {"computed_tokens": "computed_tokens_per_step", "packs": "packs_per_step"}
    values = {
        names.get(key, key): [step[key] for step in steps if key in step]
        for key in (*names, "sampler_kl", "equal_groups")
    }
    return {name: float(f"{mean(own):.6g}") for name, own in values.items() if own}


def _warm_up_steps(spec: Spec) -> int:
    """A step that samples is long, and runs every kernel many times, so one is enough."""
    return 1 if objective_of(spec).sampling(spec) else WARM_UP_STEPS


def _from_recipe(name: str, tiny: Path | None, settings: Sequence[str]) -> tuple[Spec, dict[str, Any]]:
    """Return a recipe's spec, on mock tokens unless it is given data, and the figures that NVIDIA publishes for it."""
    try:
        found = recipes.find(name)
    except SpecError as error:
        raise SpecError(f"There is no workload {name!r}. Choose from {', '.join(WORKLOADS)}. {error}") from None
    if objective_of(found.spec).sampling(found.spec):
        raise SpecError(f"With random weights, {name} would have no right answer to train on. Use `bench stars`.")
    spec, own_data = recipes.recipe(name, *settings), keys_in(*settings) & {"data.path", "data.blend"}
    spec = shrink(spec, tiny / "tiny") if tiny else spec
    spec = spec.updated(_DEFAULTS, recipes.NO_DATA, {} if own_data else _MOCK, *settings)
    _check_steps(spec)
    published = {f"nvidia_{key}_per_gpu": value for key, value in (found.published or {}).items()}
    return spec, published | {"nvidia_gpus": f"{found.spec.parallel.processes}x{found.gpu}"}


def _check_steps(spec: Spec) -> int:
    """Return the number of steps, which must leave at least one to time."""
    untimed = _warm_up_steps(spec) + bool(spec.train.trace)
    if (steps := spec.train.max_steps or 0) <= untimed:
        raise SpecError(f"train.max_steps must be more than {untimed}, to leave a step after warm-up and tracing.")
    return steps


def _time_decoding(spec: Spec, warm_up_steps: int) -> dict[str, Any]:
    """Decode `train.max_steps` tokens greedily for each of the spec's rows, and time those after the warm-up."""
    steps, file = spec.train.max_steps or 0, Path(spec.data.path)
    engine = Engine(spec, max_new_tokens=steps + 1, batch_size=spec.train.batch_size)
    rows = (parse_row(json.loads(line), file.parent, Columns.of(spec.data)) for line in file.read_bytes().splitlines())
    prompts = [engine.encode(prompt_of(row)) for row in rows]
    longest, times = max(map(len, prompts)) + steps + 1, dict[int, float]()

    def on_token(completion: Completion) -> None:
        """A sequence's first token comes from its prefill. Choosing one waits for the GPU, so the clock is right."""
        times[len(completion.tokens) - 1] = time.perf_counter()

    batch = make_micro_batch(prompts, engine.encoder.media)
    engine.choose_format(longest, len(prompts))
    with engine.loaded(longest, tuned=False) as (model, plan):
        adapters = add_adapters(model, spec.lora, spec.train.seed) if spec.method == "lora" else {}
        model.eval().generate(batch, steps + 1, (), tokens_at_once(plan, longest), on_token)
    seconds = (times[steps] - times[warm_up_steps]) / (steps - warm_up_steps)
    return {
        "device": hardware.describe(model.device),
        "tokens_per_s": round(len(prompts) / seconds, 1),
        "step_s": round(seconds, 6),
        "sequences": len(prompts),
        "steps": steps - warm_up_steps,
        "mean_prompt_length": round(sum(map(len, prompts)) / len(prompts), 1),
        "peak_gib": round(torch.cuda.max_memory_allocated() / GIB, 2) if model.device.type == "cuda" else None,
        "adapter_parameters": sum(adapter.a.numel() + adapter.b.numel() for adapter in adapters.values()),
        "storage": plan.weight_format,
        "streamed_layers": len(plan.offloaded),
    }
