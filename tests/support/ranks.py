"""Training on several gloo processes that start at once, and comparing runs."""

import json
import multiprocessing
import multiprocessing.connection
import os
import signal
import tempfile
import warnings
from collections import Counter
from functools import partial

import torch
import torch.distributed as dist
from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam

import tunewright
from tunewright.distributed import mesh, world
from tunewright.distributed.mesh import all_to_all
from tunewright.models.common.layers import Attention
from tunewright.plan.search import Plan
from tunewright.runs.folder import checkpoint_folder
from tunewright.training import checkpoint as checkpoint_module
from tunewright.training.predictions import Predictions
from tunewright.training.trainer import Trainer
from tunewright.weights.io import Checkpoint, ShardedCheckpoint

from support.children import FORKS


def train(spec, out, *, before=None, **options):
    """As under a launcher. Each rank first calls `before` with `out`."""
    size = spec.parallel.processes
    if size == 1 and not before:
        return tunewright.train(spec, out, **options)
    starts = FORKS if spec.train.device == "cpu" else multiprocessing.get_context("spawn")  # CUDA survives no fork
    with tempfile.TemporaryDirectory() as folder:
        shared = size, f"{folder}/store", dict(os.environ), spec, out, before, options
        left = everyone = [starts.Process(target=_rank, args=(rank, *shared), daemon=True) for rank in range(size)]
        try:
            for process in left:
                process.start()
            while left:
                assert multiprocessing.connection.wait([process.sentinel for process in left], 300), "the ranks hang"
                left = [process for process in left if process.exitcode is None]
            assert not any(process.exitcode for process in everyone), "a rank failed"
        finally:
            for process in filter(multiprocessing.Process.is_alive, left):
                process.kill()
    return tunewright.Run(out)


def _rank(rank, size, store, environment, spec, out, before, options):
    os.environ |= environment | {"GLOO_SOCKET_IFNAME": "lo"}
    torch.set_num_threads(1)
    torch.manual_seed(rank)
    warnings.filterwarnings("error", module="torch.distributed")
    dist.init_process_group("gloo", store=dist.FileStore(store, size), rank=rank, world_size=size)
    if before:
        before(out)
    tunewright.train(spec, out, **options)


def stopping_at(step):
    """The last rank alone is told to stop, during that step."""
    return partial(_stop_last_rank, step)


def _stop_last_rank(step, out):
    train_step = Trainer.train_step

    def stopping(trainer, *batch):
        if trainer.step == step and dist.get_rank() == dist.get_world_size() - 1:
            os.kill(os.getpid(), signal.SIGTERM)
        return train_step(trainer, *batch)

    Trainer.train_step = stopping


def fill_last_rank(out):
    def fail(*_):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has 1.00 GiB free.")

    if dist.get_rank() == dist.get_world_size() - 1:
        Attention.forward = fail


def leave_room_on_first_rank(out):
    """Selective recomputation then keeps all that it may on that rank, and nothing on the others."""
    Plan.spare_bytes = lambda plan, tokens: 0 if dist.get_rank() else 2**40


def go_apart(folder, out):
    (own := folder / str(dist.get_rank())).mkdir()
    os.chdir(own)
    checkpoint_module._GRACE_SECONDS = 0.1


def share_the_gpu(out):
    """Several ranks on one GPU are otherwise refused. On CUDA tensors, gloo crashes in DTensor's gather, so that and
    the scatter are made of its all-to-all."""
    world.take_gpu = lambda *_: None
    mesh.all_gather = lambda x, group: all_to_all(torch.cat([x] * group.size()), group)
    mesh.reduce_scatter = lambda x, group: all_to_all(x, group).unflatten(0, (group.size(), -1)).sum(0)


def compare_copies(out):
    """Before and after every step, each rank must have the same trained tensors."""
    train_step = Trainer.train_step

    def compare(trainer):
        own = torch.cat([held.parameter.detach().flatten() for held in trainer.parallel.parameters.values()])
        dist.all_gather(everyone := [torch.empty_like(own) for _ in range(dist.get_world_size())], own)
        assert all(torch.equal(own, other) for other in everyone)

    def comparing(trainer, *batch):
        compare(trainer)
        fields = train_step(trainer, *batch)
        compare(trainer)
        return fields

    Trainer.train_step = comparing


def expect_progress(out):
    """Each step must report progress to the watchdog, which would otherwise end the job after `parallel.timeout`."""
    train_step = Trainer.train_step

    def watching(trainer, batch):
        before = trainer.world._watchdog.progress
        fields = train_step(trainer, batch)
        assert trainer.world._watchdog.progress > before
        return fields

    Trainer.train_step = watching


def count_reads(out):
    """Leave, beside the run, how many bytes of weights this rank read."""
    read, sizes = Checkpoint._read, []

    def counting(checkpoint, name, info, *rest):
        sizes.append(info.nbytes)
        return read(checkpoint, name, info, *rest)

    def report(trainer):
        (out.parent / f"read-{dist.get_rank()}.json").write_text(str(sum(sizes)))

    Checkpoint._read, Trainer.train = counting, report


def count_gathers(before, out):
    """Leave, beside the run, how often a step gathered each of the stacks of experts that rank 0 has."""
    before(out)
    train_step, gather, counts = Trainer.train_step, FSDPParam.init_unsharded_param, Counter()

    def counting(param):
        if param.sharded_param.dim() == 3:
            counts[id(param)] += 1
        return gather(param)

    def reporting(trainer, batch):
        counts.clear()
        queued = train_step(trainer, batch)
        if dist.get_rank() == 0 and len(batch.micro_batches) > 1:
            (out.parent / "gathers.json").write_text(json.dumps([*counts.values()]))
        return queued

    Trainer.train_step, FSDPParam.init_unsharded_param = reporting, counting


def saved(run, stem=None):
    stem = stem or ("adapter" if run.spec.method == "lora" else "weights")
    pieces = ShardedCheckpoint(checkpoint_folder(run, run.last_step), stem)
    return {name: pieces.read(name) for name in pieces.shapes}


def assert_same(got, want):
    """Every step's figures, each validation, and the final weights and predictions."""
    for kind, keys in (("step", ("loss", "mtp_loss", "grad_norm")), ("validation", ("loss",))):
        ours, theirs = ([{key: event.get(key, 0) for key in keys} for event in run.events(kind)] for run in (got, want))
        torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=0)
    counts = "step", "rows", "images", "tokens", "supervised_tokens", "idle_experts", "max_over_mean_expert_load"
    ours, theirs = ([[event.get(key) for key in counts] for event in run.events("step")] for run in (got, want))
    assert ours == theirs
    torch.testing.assert_close(saved(got), saved(want), rtol=0, atol=1e-4)
    ours, theirs = (Predictions.read(run, run.last_step) for run in (got, want))
    torch.testing.assert_close(ours.log_probs, theirs.log_probs, rtol=0, atol=2e-3)
