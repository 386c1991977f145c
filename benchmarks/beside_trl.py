"""GRPO with Tunewright and with TRL's `GRPOTrainer` on one GPU: the same weights, prompts, rank, targets and reward.

    python benchmarks/beside_trl.py [--config FILE] [--continuous-batching] [KEY=VALUE...]

The model is Qwen3-30B-A3B's first 12 layers with random weights, and the step is that of `tunewright bench stars` for a
text model: 16 prompts of 1,024 tokens, with 8 answers of 256 tokens each. TRL samples with transformers, not with vLLM.
It gets grouped matmuls for the experts, no recomputation, no balancing loss, and the largest micro-batch that fits.
Each result is printed as one line of JSON.
"""

import argparse
import gc
import json
import tempfile
import time
from contextlib import redirect_stdout, suppress
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from sys import stderr
from typing import Any

import datasets
import peft
import torch
import transformers
import trl
from beside_unsloth import describe_job, show

import tunewright
from tunewright.benchmark.bench import mean_token_id, measure, write_workload
from tunewright.benchmark.debug_model import QWEN3_30B
from tunewright.models.registry import open_model
from tunewright.plan.memory import GIB
from tunewright.training import hardware

DEFAULTS = "model.weights=bf16", "lora.experts=none", "train.max_steps=3"
SHOWN = "device", "step_s", "sampling_s", "sampled_tokens_per_step", "sampler_kl", "recompute", "parameters_trained"


def clock() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def stock_model(spec: tunewright.Spec, device: torch.device) -> Any:
    """Return transformers' model with the run's random weights."""
    folder, dtype = Path(spec.model.path), getattr(torch, spec.train.dtype)
    source, config = open_model(folder, spec, device).source, transformers.AutoConfig.from_pretrained(folder)
    with device:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype, experts_implementation="grouped_mm")
    for name, parameter in model.named_parameters():
        parameter.data.copy_(source.read(name, device))
    return model


def largest_micro_batch(model: Any, answers: int, length: int) -> int:
    """Try the layers' forward and backward passes on ever fewer rows. A tenth more tokens leave room for the head."""
    for size in (size for size in range(answers, 0, -1) if answers % size == 0):
        ids = torch.randint(model.config.vocab_size, (size, length + length // 10), device=model.device)
        with suppress(torch.OutOfMemoryError):
            with torch.autocast(model.device.type, torch.bfloat16, model.dtype == torch.bfloat16):
                model.get_decoder()(ids, use_cache=False).last_hidden_state.sum().backward()
            model.zero_grad()
            return size
        gc.collect()
        torch.cuda.empty_cache()
    raise MemoryError("One row does not fit without recomputation.")


def time_trl(spec: tunewright.Spec, out: Path, continuous_batching: bool) -> dict[str, Any]:
    device, grpo = hardware.choose_device(spec.train.device), spec.grpo
    adapters, optimizer, batches = describe_job(spec)
    tokenizer = transformers.AutoTokenizer.from_pretrained(spec.model.path, eos_token="<|im_end|>", pad_token="<img>")
    prompts = [row["input_ids"] for rows in batches for row in rows]
    texts = tokenizer.batch_decode(prompts)
    assert tokenizer(texts)["input_ids"] == prompts
    model = peft.get_peft_model(stock_model(spec, device), peft.LoraConfig(task_type="CAUSAL_LM", **adapters))
    answers = spec.train.batch_size * grpo.generations
    size = largest_micro_batch(model, answers, max(map(len, prompts)) + grpo.max_new_tokens)
    settings = trl.GRPOConfig(
        str(out),
        use_cpu=device.type == "cpu",
        bf16=spec.train.dtype == "bfloat16",
        max_steps=len(batches),
        per_device_train_batch_size=size,
        gradient_accumulation_steps=answers // size,
        activation_checkpointing=False,
        router_aux_loss_coef=0.0,
        num_generations=grpo.generations,
        max_completion_length=grpo.max_new_tokens,
        generation_kwargs={"eos_token_id": -1},
        use_transformers_continuous_batching=continuous_batching,
        shuffle_dataset=False,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        **optimizer,
    )
    ticks, sampling = list[float](), list[float]()

    class Ticks(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            ticks.append(clock())

    class Trainer(trl.GRPOTrainer):
        def _generate_single_turn(self, *arguments: Any, **options: Any) -> Any:
            started, result = clock(), super()._generate_single_turn(*arguments, **options)
            sampling.append(clock() - started)
            return result

    rows = datasets.Dataset.from_dict({"prompt": texts})
    trainer = Trainer(model, mean_token_id, settings, rows, processing_class=tokenizer, callbacks=[Ticks()])
    trainer.eos_token_ids = [-1]  # or it would cut the answers short after sampling them
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    ticks.append(clock())
    with redirect_stdout(stderr):
        trainer.train()
    seconds = [round(end - start, 4) for start, end in pairwise(ticks)]
    logs = [log for log in trainer.state.log_history if "reward" in log]
    assert all(log["frac_reward_zero_std"] == 0 < log["grad_norm"] for log in logs)
    return {
        "step_s": round(fmean(seconds[1:]), 4),
        "sampling_s": round(fmean(sampling[1:]), 4),
        "sampled_tokens_per_step": answers * fmean(log["completions/mean_length"] for log in logs),
        "micro_batch": size,
        "parameters_trained": model.get_nb_trainable_parameters()[0],
        "peak_gib": round(torch.cuda.max_memory_allocated() / GIB, 2) if device.type == "cuda" else None,
        "seconds": seconds,
        "entropy": [round(log["entropy"], 3) for log in logs],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--config", type=Path, help="another text model's config.json")
    parser.add_argument("--continuous-batching", action="store_true", help="TRL samples with `generate_batch`")
    arguments = parser.parse_intermixed_args()
    config = json.loads(arguments.config.read_text()) if arguments.config else QWEN3_30B | {"num_hidden_layers": 12}
    with tempfile.TemporaryDirectory() as name:
        (folder := Path(name)).joinpath("config.json").write_text(json.dumps({"dtype": "bfloat16"} | config))
        spec = write_workload("stars", folder, f"model.path={folder}", *DEFAULTS, *arguments.settings)
        run = tunewright.train(spec, folder / "run")
        ours, steps = measure(run), run.events("step")
        each = {key: [round(step[key], 3) for step in steps] for key in ("seconds", "entropy")}
        show(side="tunewright", **{key: ours[key] for key in (*SHOWN, "peak_gib")}, **each)
        hardware.free_bytes(hardware.choose_device(spec.train.device))
        theirs = time_trl(run.spec, folder / "trl", arguments.continuous_batching)
        show(side=f"trl {trl.__version__}, without vLLM", **theirs)
    assert all(ours[key] == theirs[key] for key in ("sampled_tokens_per_step", "parameters_trained"))
    show(times_as_fast=round(theirs["step_s"] / ours["step_s"], 2))


if __name__ == "__main__":
    main()
