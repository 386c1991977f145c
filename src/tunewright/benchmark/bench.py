"""`bench`: train on a workload or a recipe and measure the speed from the run's events, or time decoding.

A workload is a model's shape without weights, and made-up rows of set lengths.
"""

import json
import math
import random
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from statistics import NormalDist, fmean, mean
from typing import Any, NamedTuple

import torch

from tunewright.benchmark import debug_model
from tunewright.config import hub, recipes
from tunewright.config import spec as spec_module
from tunewright.config.conditions import Facts, unmet
from tunewright.config.hub import read_quantization
from tunewright.config.spec import Spec, WeightFormat, keys_in
from tunewright.cookbook.rows import Row, chat_row, draw_table, made_up_table, write_rows
from tunewright.data import stars
from tunewright.data.columns import Columns
from tunewright.data.packing import make_micro_batch
from tunewright.data.questions import prompt_of
from tunewright.data.schemas import parse_row
from tunewright.errors import RunError, SpecError
from tunewright.inference.engine import Engine, tokens_at_once
from tunewright.models.generation import Completion
from tunewright.models.lora import add_adapters
from tunewright.models.nemotron_h.family import NemotronHFamily
from tunewright.models.registry import find_family
from tunewright.plan.memory import GIB
from tunewright.plan.validate import check_acting
from tunewright.runs.folder import Event, Run
from tunewright.training import hardware
from tunewright.training.launch import train_untracked
from tunewright.training.objectives import objective_of

_DECODE = "decode"  # the workload that generates, a token for each sequence in each step
_CROP_WIDTH, _CROP_HEIGHTS = 1275, (432, 580)  # pixels; about 650 tokens on average
_TEMPLATE_TOKENS = 9  # that the chat template adds to a prompt, with two more around an image
_LONGEST = 3  # times the mean, for log-normal lengths

_DEFAULTS = {"model.init": "random", "train.max_steps": 23, "train.save": False}
_MOCK = {"data": {"format": "mock", "fill": False}, "objective": "pretrain", "full.tower": False}
WARM_UP_STEPS = 3


class RowKind(NamedTuple):
    share: float  # of the rows
    prompt: int  # mean tokens of text
    answer: int
    image: bool = False


@dataclass(frozen=True)
class Workload:
    """A model's config, its settings, and the mix of rows to train it on."""

    config: dict[str, Any]
    settings: Mapping[str, Any]
    kinds: tuple[RowKind, ...]
    spread: float = 0.0  # lengths lie within this share of their mean
    sigma: float = 0.0  # if set, the rows' lengths are log-normal, and this is their logarithm's standard deviation

    def write(self, folder: Path, spec: Spec, count: int) -> Spec:
        """Write a model folder and `count` rows, and return `spec` with their paths."""
        config = hub.read_json(hub.locate_config(spec.model)) if spec.model.path else self.config
        family = find_family(config)
        architecture = family.architecture if isinstance(family, NemotronHFamily) else None
        if not architecture and "text_config" in config:  # such as Qwen3.5's, whose language model is timed alone
            config = config["text_config"]
        if not architecture and ("vision_config" in config or "vocab_size" not in config):
            raise SpecError("The benchmark is for Nemotron-H, and for other families' text models.")
        config = {key: value for key, value in config.items() if key != "quantization_config"}
        vocabulary = architecture.language.vocab_size if architecture else config["vocab_size"]
        words = [f"w{rank}" for rank in range(vocabulary - debug_model.ADDED_TOKENS)]
        vision = bool(architecture and architecture.vision)
        model = debug_model.write_debug_model(folder / "model", config, debug_model.word_tokenizer(words))
        rows = self._rows(folder, words, count, vision, random.Random(spec.train.seed))
        file = write_rows(folder / "rows.jsonl", rows)
        return spec.updated({"model.path": model, "model.revision": None, "data.path": file})

    def _rows(self, folder: Path, words: list[str], count: int, vision: bool, rng: random.Random) -> Iterator[Row]:
        text, limits = self._writer(words, rng), list(accumulate(kind.share for kind in self.kinds))
        for number in range(count):
            kind = next(kind for kind, limit in zip(self.kinds, limits, strict=True) if number / count < limit)
            image = f"{number}.png" if kind.image and vision else None
            if image:
                draw_table(made_up_table(rng, 9, 4), _CROP_WIDTH, rng.randint(*_CROP_HEIGHTS)).save(folder / image)
            scale = self._scale((number + 0.5) / count)
            prompt = text(scale * kind.prompt - _TEMPLATE_TOKENS - 2 * kind.image)
            yield chat_row(prompt, f"<think>\n{text(scale * kind.answer - 5)}</think>{text(3)}", image)

    def _writer(self, words: list[str], rng: random.Random) -> Callable[[float], str]:
        """Words follow Zipf's law, as in real text, so the experts are loaded unevenly."""
        frequencies = list(accumulate(1 / rank for rank in range(1, len(words) + 1)))

        def text(mean: float) -> str:
            length = round(mean * rng.uniform(1 - self.spread, 1 + self.spread))
            return " ".join(rng.choices(words, cum_weights=frequencies, k=length))

        return text

    def _scale(self, quantile: float) -> float:
        """Return a row's length over the mean. Even quantiles keep the mean near 1, and training shuffles the rows."""
        return min(_LONGEST, math.exp(self.sigma * NormalDist().inv_cdf(quantile) - self.sigma**2 / 2))


class _StarCounting(Workload):
    """The first kind of row has a picture of stars. A text model gets the second, with words in the picture's place."""

    def _rows(self, folder: Path, words: list[str], count: int, vision: bool, rng: random.Random) -> Iterator[Row]:
        text, kind, first = self._writer(words, rng), self.kinds[not vision], rng.getrandbits(32)
        for row in stars.draw_rows(folder, range(first, first + count)) if vision else [{}] * count:
            yield row | {"prompt": text(kind.prompt - _TEMPLATE_TOKENS - 2 * kind.image)}


WORKLOADS = {
    "finance": Workload(
        debug_model.super_vl_config(),
        {},
        (
            RowKind(0.364, 82, 58, image=True),
            RowKind(0.294, 367, 62),
            RowKind(0.217, 1067, 64),
            RowKind(0.125, 408, 90),
        ),
        spread=0.5,
    ),
    _DECODE: Workload(
        debug_model.super_vl_config(), {"model.weights": "nvfp4", "train.max_steps": 131}, (RowKind(1, 512, 8),)
    ),
    "eighth": Workload(
        debug_model.super_vl_config("MEMEMEM*EME")["llm_config"] | {"num_nextn_predict_layers": 0},
        {"model.weights": "bf16", "lora.experts": "none"},
        (RowKind(1, 960, 64),),
    ),
    "lightning": Workload(
        debug_model.LIGHTNING, {"model.weights": "bf16", "train.batch_size": 4}, (RowKind(1, 2048, 2048),)
    ),
    "llama": Workload(debug_model.LLAMA_8B, {"model.weights": "bf16"}, (RowKind(1, 512, 512),)),
    "moe": Workload(
        debug_model.QWEN3_30B, {"train.batch_size": 4, "lora.experts": "shared"}, (RowKind(1, 2048, 2048),)
    ),
    "moe-ragged": Workload(
        debug_model.QWEN3_30B,
        {"train.batch_size": 4, "lora.experts": "shared", "data.max_length": _LONGEST * 4096},
        (RowKind(1, 2048, 2048),),
        sigma=0.5,
    ),
    "stars": _StarCounting(
        debug_model.super_vl_config(),
        {"objective": "grpo", "model.weights": "nvfp4", "train.max_steps": 4}
        | {"grpo.reward": f"{__file__}:mean_token_id", "grpo.max_new_tokens": 256, "grpo.ignore_eos": True},
        (RowKind(1, 40, 0, image=True), RowKind(1, 1024, 0)),
    ),
}


def mean_token_id(completion_ids: list[list[int]], **_: object) -> list[float]:
    """A reward on which the answers of a model with random weights differ, so that every group is trained on."""
    return [fmean(ids) for ids in completion_ids]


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
        if workload == _DECODE:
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
    return work.write(folder, spec, spec.train.batch_size * (1 if workload == _DECODE else steps))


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
        "cuda_graphs": start["cuda_graphs"],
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
    spec = debug_model.shrink(spec, tiny / "tiny") if tiny else spec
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
