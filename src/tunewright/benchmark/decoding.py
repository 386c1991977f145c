"""`bench decode`: how fast a model with adapters generates, for a batch of sequences that never end early."""

import json
import time
from pathlib import Path
from typing import Any

import torch

from tunewright.config.spec import Spec
from tunewright.data.columns import Columns
from tunewright.data.packing import make_micro_batch
from tunewright.data.questions import prompt_of
from tunewright.data.schemas import parse_row
from tunewright.inference.engine import Engine, tokens_at_once
from tunewright.models.generation import Completion
from tunewright.models.lora import add_adapters
from tunewright.plan.memory import GIB
from tunewright.training import hardware


def time_decoding(spec: Spec, warm_up_steps: int) -> dict[str, Any]:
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
