"""Unsloth's side of `beside_unsloth.py`, which starts this with a path of its own and the descriptor of a connection.

Each request names a method of `Peer` and its arguments. Each reply is a result, or the traceback of a failure.
"""

import gc
import math
import sys
import time
import traceback
from importlib.metadata import version
from itertools import pairwise
from multiprocessing.connection import Connection

import unsloth  # isort: skip (it patches the others as they are imported)
import datasets
import torch
import transformers
import trl

Batches = list[list[dict[str, list[int]]]]  # the `input_ids` and `labels` of each step's rows


class Recorder(transformers.TrainerCallback):
    """Notes when each step's loss reaches the host, and how many graphs have been compiled by then."""

    def __init__(self) -> None:
        self.times, self.losses, self.graphs = [time.perf_counter()], [], []

    def on_log(self, *_, logs, **__) -> None:
        if "loss" in logs:
            self.times.append(time.perf_counter())
            self.losses.append(float(logs["loss"]))
            self.graphs.append(torch._dynamo.utils.counters["stats"]["unique_graphs"])


class Peer:
    def load(self, folder: str, longest: int, lora: dict, optimizer: dict) -> dict:
        self.optimizer = optimizer
        model, self.tokenizer = unsloth.FastLanguageModel.from_pretrained(
            folder,
            max_seq_length=longest,
            dtype=torch.bfloat16,
            load_in_4bit=False,
            use_gradient_checkpointing=False,
            device_map={"": 0 if torch.cuda.is_available() else "cpu"},  # or it plans around the other processes
            offload_embedding=False,
        )
        self.model = unsloth.FastLanguageModel.get_peft_model(model, use_gradient_checkpointing=False, **lora)
        self.initial = {one: one.detach().to("cpu", copy=True) for one in self.model.parameters() if one.requires_grad}
        return {name: version(name) for name in ("unsloth", "unsloth_zoo", "transformers", "trl", "peft", "torch")}

    def train(self, batches: Batches, padding_free: bool, recompute: bool = False) -> dict:
        """Train the initial adapters on these batches, in order."""
        for parameter, initial in self.initial.items():
            parameter.data.copy_(initial)
        self.model._unsloth_gradient_checkpointing = recompute  # which overrides the trainer's setting
        settings = trl.SFTConfig(
            output_dir="trainer",
            per_device_train_batch_size=len(batches[0]),
            gradient_accumulation_steps=1,
            max_steps=len(batches),
            max_length=None,
            padding_free=padding_free,
            gradient_checkpointing=recompute,
            train_sampling_strategy="sequential",
            router_aux_loss_coef=0.0,
            optim="adamw_torch_fused",
            bf16=True,
            use_cpu=not torch.cuda.is_available(),
            dataset_num_proc=1,
            logging_steps=1,
            logging_nan_inf_filter=False,  # it would log a NaN as the mean of earlier losses
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            **self.optimizer,
        )
        rows = datasets.Dataset.from_list([row for batch in batches for row in batch])
        trainer = trl.SFTTrainer(model=self.model, args=settings, train_dataset=rows, processing_class=self.tokenizer)
        if list(trainer.train_dataset["input_ids"]) != list(rows["input_ids"]):
            raise ValueError("The trainer has cut or reordered the rows.")
        first_batch = next(iter(trainer.get_train_dataloader()))
        if torch.cuda.is_available():
            torch.cuda.reset_peak_memory_stats()
        trainer.add_callback(recorder := Recorder())
        trainer.train()
        return {
            "padding_free": "attention_mask" not in first_batch and len(first_batch["input_ids"]) == 1,
            "recompute": any(getattr(module, "gradient_checkpointing", False) for module in self.model.modules()),
            "first_batch": list(first_batch["input_ids"].shape),
            "parameters_trained": sum(one.numel() for one in self.initial),
            "peak_gib": round(torch.cuda.max_memory_allocated() / 2**30, 2) if torch.cuda.is_available() else None,
            "finite": all(map(math.isfinite, recorder.losses)),
            "losses": [round(loss, 4) for loss in recorder.losses],
            "seconds": [round(end - start, 4) for start, end in pairwise(recorder.times)],
            "graphs": recorder.graphs,
        }


def main() -> None:
    peer, parent = Peer(), Connection(int(sys.argv[1]))
    while True:
        method, arguments = parent.recv()
        try:
            reply = getattr(peer, method)(*arguments), None
        except Exception:
            reply = None, traceback.format_exc()
            print(reply[1], flush=True)
        for parameter in getattr(peer, "initial", ()):
            parameter.grad = None
        gc.collect()
        torch.cuda.empty_cache()
        parent.send(reply)


if __name__ == "__main__":
    main()
