"""Speed, read from a run's own events."""

from statistics import mean
from typing import Any

from tunewright.config import hub
from tunewright.errors import RunError
from tunewright.models.registry import find_family
from tunewright.runs.folder import Run

WARM_UP_STEPS = 3


def measure(run: Run) -> dict[str, Any]:
    """Over the steps after the warm-up, which compiles kernels. A step's time includes any wait for its data."""
    (start,), all_steps, spec = run.events("start"), run.events("step"), run.spec
    if len(all_steps) < start["steps"]:
        raise RunError(f"The benchmark was stopped after {len(all_steps)} of {start['steps']} steps.")
    steps = all_steps[WARM_UP_STEPS : -1 if spec.train.trace else None]  # the profiler slows the last
    seconds, tokens, rows, images = (
        sum(step[key] for step in steps) for key in ("seconds", "tokens", "rows", "images")
    )

    def average(key: str) -> float | None:
        return round(mean(step[key] for step in steps), 4) if key in steps[0] else None

    config = hub.read_json(hub.locate(spec.model, weights=False) / "config.json")
    depth = spec.train.mtp_depth if spec.train.mtp_weight else 0
    each = tokens / seconds / start["world_size"]
    flops = find_family(config).model_flops(tokens / rows, depth) if spec.recipe.name else None
    return {
        "device": start["device"],
        "tokens_per_s": round(tokens / seconds, 1),
        "processes": start["world_size"],
        "step_s": round(seconds / len(steps), 4),
        "tokens_per_s_per_gpu": round(each, 1),
        "tflops_per_gpu": flops and float(f"{each * flops / 1e12:.4g}"),
        "rows_per_s": round(rows / seconds, 2),
        "peak_gib": steps[-1].get("peak_gib"),
        "layers": start["layers"],
        "parameters": start["parameters"],
        "parameters_trained": start["parameters_trained"],
        "storage": start["storage"],
        "streamed_layers": start["streamed_layers"],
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
