"""Train one workload with Tunewright and with a peer: the same weights, rows and LoRA targets, in one process.

    python benchmarks/peers.py eighth [KEY=VALUE...]   # transformers and PEFT; needs mamba-ssm's Triton kernels
    python benchmarks/peers.py llama [KEY=VALUE...]    # TRL; needs trl and liger-kernel

The peer runs each of its set-ups that fits, and the fastest counts.
"""

import json
import sys
import tempfile
import time
from collections.abc import Callable
from datetime import date
from functools import cache
from pathlib import Path

import peft
import torch
import transformers

import tunewright
from tunewright.benchmark.bench import WARM_UP_STEPS, measure, write_workload
from tunewright.kernels.mamba import causal_conv
from tunewright.kernels.sequences import SequenceBoundaries
from tunewright.models import lora
from tunewright.training import hardware
from tunewright.training.job import PreparedJob, prepare
from tunewright.weights.loading import expert_name

SET_UPS = [(16, False), (8, False), (16, True)]  # rows in a pass, and whether layers are recomputed


def stock_model(job: PreparedJob) -> transformers.PreTrainedModel:
    config, device = transformers.AutoConfig.from_pretrained(job.spec.model.path), torch.device(job.spec.train.device)
    with device:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=getattr(torch, job.spec.train.dtype))
    for name, parameter in model.named_parameters():
        name = name.replace("model.", "backbone.") if config.model_type == "nemotron_h" else name
        if name in job.model.source.tensors:
            parameter.data.copy_(job.model.source.read(name, device))
        else:
            for expert, matrix in enumerate(parameter.data):
                matrix.copy_(job.model.source.read(f"{expert_name(name, expert)}.weight", device))
    return model


def adapters(job: PreparedJob) -> peft.LoraConfig:
    targets = [path for site in lora.select(job.model.lora_targets(), job.spec.lora) for path in site.modules]
    return peft.LoraConfig(r=job.spec.lora.rank, lora_alpha=job.spec.lora.alpha, target_modules=targets)


def use_mamba_kernels() -> None:
    """mamba-ssm's scan and gated norm. Its fully fused path would skip the adapter on out_proj. causal-conv1d needs a
    CUDA compiler, so the peer borrows our convolution."""
    from mamba_ssm.ops.triton.layernorm_gated import rmsnorm_fn
    from mamba_ssm.ops.triton.ssd_combined import mamba_chunk_scan_combined
    from transformers.models.nemotron_h import modeling_nemotron_h as stock

    documents = cache(lambda rows, length, device: SequenceBoundaries([length] * rows, device))

    def convolve(x, weight, bias, **_):
        rows, _, length = x.shape
        y, _ = causal_conv(x.mT.flatten(0, 1), weight, bias, documents(rows, length, x.device))
        return y.unflatten(0, (rows, length)).mT

    def scan(mixer, x, b, c, dt, *_, **__):
        x, (b, c) = x.unflatten(2, (mixer.num_heads, -1)), (m.unflatten(2, (mixer.n_groups, -1)) for m in (b, c))
        options = {"D": mixer.D, "dt_bias": mixer.dt_bias, "dt_softplus": True}
        return mamba_chunk_scan_combined(x, dt, -mixer.A_log.float().exp(), b, c, mixer.chunk_size, **options).flatten(
            2
        )

    def norm(layer, x, gate):
        return rmsnorm_fn(x, layer.weight, None, gate, layer.variance_epsilon, layer.group_size, norm_before_gate=False)

    stock.mamba2_split_conv1d_scan_combined = lambda *_, **__: None
    stock.causal_conv1d_fn, stock.mamba2_scan_forward, stock.NemotronHRMSNormGated.forward = convolve, scan, norm


def train_with_peft(job: PreparedJob, rows: int, recompute: bool, tick: Callable[[float], None]) -> None:
    """Adapters stay in BF16 and only the answers reach the head, which is the most that a plain loop can do."""
    use_mamba_kernels()
    model = stock_model(job)
    model.set_experts_implementation("grouped_mm")
    if recompute:
        model.activation_checkpointing_enable()
    model.config.model_type = "unfused"  # PEFT refuses this family's out_proj, for fear of the fused path
    model = peft.get_peft_model(model, adapters(job), autocast_adapter_dtype=False).train()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], job.spec.train.lr, fused=True)
    ids = torch.stack([torch.tensor(row.ids).long() for row in job.data.training]).to(model.device)
    first = int(job.data.training[0].loss_mask.argmax())
    for batch in ids.split(job.spec.train.batch_size):
        for part in batch.split(rows):
            logits = model(input_ids=part, use_cache=False, logits_to_keep=part.shape[1] - first + 1).logits
            loss = torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1).float(), part[:, first:].flatten())
            (loss * len(part) / len(batch)).backward()
        optimizer.step()
        optimizer.zero_grad()
        tick(loss.item())


def train_with_trl(job: PreparedJob, rows: int, recompute: bool, tick: Callable[[float], None]) -> None:
    import datasets
    import trl

    class Clock(transformers.TrainerCallback):
        def on_log(self, *_, logs, **__):
            if "loss" in logs:
                tick(float(logs["loss"]))

    table = [
        {"input_ids": r.ids.tolist(), "completion_mask": r.loss_mask.astype(int).tolist()} for r in job.data.training
    ]
    tokenizer = transformers.AutoTokenizer.from_pretrained(job.spec.model.path, eos_token="<|im_end|>")
    settings = trl.SFTConfig(
        output_dir=Path(job.spec.data.path).with_name("trl"),
        per_device_train_batch_size=rows,
        gradient_accumulation_steps=job.spec.train.batch_size // rows,
        max_steps=job.spec.train.max_steps,
        learning_rate=job.spec.train.lr,
        max_length=None,
        completion_only_loss=True,
        gradient_checkpointing=recompute,
        use_liger_kernel=True,
        use_cpu=job.spec.train.device == "cpu",
        bf16=job.spec.train.dtype == "bfloat16",
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    trainer = trl.SFTTrainer(
        stock_model(job),
        settings,
        train_dataset=datasets.Dataset.from_list(table),
        processing_class=tokenizer,
        peft_config=adapters(job),
        callbacks=[Clock()],
    )
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()


def time_peer(train: Callable[..., None], job: PreparedJob, rows: int, recompute: bool) -> dict:
    hardware.free_bytes(torch.device(job.spec.train.device))
    ticks, result = [], {"rows_a_pass": rows, "recompute": recompute}
    try:
        train(job, rows, recompute, lambda loss: ticks.append((time.perf_counter(), loss)))
    except torch.OutOfMemoryError:
        return result | {"tokens_per_s": 0, "note": "out of memory"}
    tokens = (len(ticks) - WARM_UP_STEPS) * job.spec.train.batch_size * len(job.data.training[0])
    speed = tokens / (ticks[-1][0] - ticks[WARM_UP_STEPS - 1][0])
    return result | {"tokens_per_s": round(speed, 1), "first_loss": ticks[0][1], "last_loss": ticks[-1][1]}


def main(workload: str, *settings: str) -> None:
    train = {"eighth": train_with_peft, "llama": train_with_trl}[workload]
    with tempfile.TemporaryDirectory() as name:
        spec = write_workload(workload, Path(name), *settings)
        run = tunewright.train(spec, Path(name) / "run")
        steps = run.events("step")
        ours = measure(run) | {"first_loss": steps[0]["loss"], "last_loss": steps[-1]["loss"]}
        print(json.dumps(ours), flush=True)
        job, best = prepare(spec, date.today(), from_checkpoint=False), 0
        for set_up in SET_UPS:
            print(json.dumps(theirs := time_peer(train, job, *set_up)), flush=True)
            best = max(best, theirs["tokens_per_s"])
    print(f"Tunewright is {ours['tokens_per_s'] / best:.2f} times as fast as the peer's fastest set-up.")


if __name__ == "__main__":
    main(*sys.argv[1:])
