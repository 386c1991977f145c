"""What the planner chooses for LoRA on one GPU: the weight format, the offloaded layers and their schedule."""

import json
import random
import re
from dataclasses import astuple, replace

import pytest
import torch
from safetensors.torch import save_file

from tunewright import Spec, plan_training
from tunewright.benchmark.debug_model import super_vl_config
from tunewright.errors import SpecError
from tunewright.models.registry import open_model
from tunewright.plan import search
from tunewright.plan.job import GPUS, BatchStats, JobProfile
from tunewright.plan.memory import GIB
from tunewright.plan.offloading import forward_schedule, waiting_seconds
from tunewright.training.planning import plan_generation

from support import tiny
from support.outside import command

STEP = "train.batch_size=16", "data.max_length=720"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    (folder := tmp_path_factory.mktemp("super_vl")).joinpath("config.json").write_text(json.dumps(super_vl_config()))
    return folder


@pytest.fixture(scope="module")
def super_vl(folder):
    return open_model(folder, Spec().updated("model.init=random"), tiny.CPU)


def job_for(model, gib, *settings, host_gib=0, host_gbs=55):
    spec, gpu = Spec().updated("train.device=cuda", *settings), replace(GPUS["H200"], host_gbs=host_gbs)
    batches = BatchStats([[2500] * 6], [[2500] * 6], longest=2600, steps=1)
    return JobProfile(spec, model.shape(spec), batches, gpu, gib * GIB, host_gib * GIB)


def plan_for(*given, **options):
    return search.plan_single_process(job_for(*given, **options)).plan


def forecast(folder, gpu, *settings, **options):
    return plan_training(Spec().updated({"model.path": folder}, *STEP, *settings), gpu, **options)


def test_weights_are_compressed_and_offloaded_only_where_that_helps(super_vl):
    assert astuple(plan_for(super_vl, 800, host_gib=1000))[:3] == ("bf16", "none", 15000)
    assert not plan_for(super_vl, 800, host_gib=1000).offloaded
    assert astuple(plan_for(super_vl, 240))[:3] == ("compressed", "selective", 15000)
    exact = plan_for(super_vl, 139, host_gib=125)
    assert (exact.weight_format, exact.storage, exact.micro_batch_tokens) == ("bf16", "compressed", 15000)
    assert {super_vl.architecture.language.layers[layer] for layer in exact.offloaded} == {"moe"}


@pytest.mark.parametrize(
    ("gib", "host_gib", "host_gbs", "weight_format"),
    [
        (139, 125, 55, "bf16"),
        (139, 125, 10, "fp8"),
        (139, 40, 55, "fp8"),
        (178, 0, 55, "fp8"),
        (110, 0, 55, "nvfp4"),
        (78, 125, 55, "fp8"),
        (78, 250, 55, "bf16"),
        (110, 250, 3, "nvfp4"),
    ],
)
def test_auto_is_the_most_exact_format_that_fits_and_is_not_three_times_slower(
    super_vl, gib, host_gib, host_gbs, weight_format
):
    job = job_for(super_vl, gib, host_gib=host_gib, host_gbs=host_gbs)
    seconds = {name: option.seconds for name, option in search.fastest_by_format(job).items()}
    assert search.plan_single_process(job).plan.weight_format == weight_format
    assert weight_format == next(name for name in seconds if seconds[name] <= 3 * min(seconds.values()))


def test_a_format_that_is_asked_for_is_kept_however_slow(super_vl):
    assert plan_for(super_vl, 139, "model.weights=bf16", host_gib=125, host_gbs=2).weight_format == "bf16"


def test_slower_copies_are_traded_for_recomputation(super_vl):
    quick, slow = (plan_for(super_vl, 139, "model.weights=fp8", host_gib=125, host_gbs=rate) for rate in (55, 12))
    assert (quick.recompute, slow.recompute) == ("selective", "full") and slow.host_bytes < quick.host_bytes


@pytest.mark.parametrize("gib", [139, 78, 44, 23])
def test_a_resumed_run_gets_the_plan_that_it_had(super_vl, gib):
    plan = plan_for(super_vl, gib, host_gib=250)
    resolved = f"model.weights={plan.weight_format}", f"train.recompute={plan.recompute}"
    assert plan_for(super_vl, gib, *resolved, host_gib=250) == plan


def test_the_smallest_gpu_offloads_every_kind_of_layer(super_vl):
    plan = plan_for(super_vl, 23, "model.weights=nvfp4", host_gib=250)
    assert {super_vl.architecture.language.layers[layer] for layer in plan.offloaded} == {"moe", "mamba", "attention"}
    assert plan.recompute == "full" and 2600 <= plan.micro_batch_tokens < 15000


@pytest.mark.parametrize(
    ("gib", "setting", "remedy"),
    [
        (139, "model.weights=bf16", "weights=auto"),
        (139, "lora.experts=per_expert", "experts=shared"),
        (40, "train.seed=0", "larger"),
    ],
)
def test_a_job_that_cannot_fit_is_refused(super_vl, gib, setting, remedy):
    with pytest.raises(SpecError, match=f"does not fit.*{remedy}"):
        plan_for(super_vl, gib, setting)


def test_the_host_keeps_a_reserve(super_vl):
    assert plan_for(super_vl, 78, host_gib=40).host_bytes <= 36 * GIB
    with pytest.raises(SpecError, match=r"does not fit.*host's 50.0 GiB.*only 11 of its layers"):
        plan_for(super_vl, 139, "model.weights=bf16", host_gib=50)
    assert plan_for(super_vl, 139, "model.weights=bf16", host_gib=125).host_bytes <= 0.9 * 125 * GIB


@pytest.mark.parametrize(("gib", "host_gib"), [(139, 125), (139, 500), (78, 125)])
def test_offloaded_activations_fit_beside_the_layers_and_borrow_no_buffer(super_vl, gib, host_gib):
    job = job_for(super_vl, gib, "train.offload=true", host_gib=host_gib)
    plan, usual = search.plan_single_process(job).plan, job_for(super_vl, gib, host_gib=host_gib)
    every_layers_input = 88 * 4096 * 2 * plan.micro_batch_tokens
    assert plan.host_bytes + 2 * every_layers_input < 0.9 * host_gib * GIB and plan.offloading.buffers == 2
    assert search.fastest_by_format(job)["nvfp4"].seconds > search.fastest_by_format(usual)["nvfp4"].seconds


def test_a_host_that_is_too_small_for_the_activations_is_named_as_the_cause(folder):
    answer = forecast(folder, "B300", "train.offload=true", "train.recompute=none", "data.max_length=32768")
    assert not answer.fits and answer.host_gib > 128 and "GiB of host memory, and only 115.2" in answer.reason
    assert "It would fit with train.recompute=auto" in answer.reason


def test_a_run_that_cannot_resume_is_told_the_host_memory_that_it_needs(super_vl):
    job = replace(job_for(super_vl, 139, "model.weights=bf16", host_gib=40), resumes=True)
    with pytest.raises(SpecError, match="keeps its weight format") as refusal:
        search.plan_single_process(job)
    needed = int(re.search(r"resume it with (\d+) GiB", str(refusal.value))[1])
    assert search.plan_single_process(replace(job, host_bytes=needed * GIB)).plan.micro_batch_tokens == 15000


def test_after_running_out_of_memory_activations_take_every_buffer_that_they_can(super_vl):
    offloading = plan_for(super_vl, 78, "model.weights=nvfp4", host_gib=125).offloading
    assert offloading.lent(8000, 0)[-1] < offloading.lent(8000, None)[-1]


def test_the_other_formats_are_named_with_their_times(folder):
    exact = forecast(folder, "H200")
    assert (exact.storage, exact.compressed) == ("bf16", True)
    assert [one.weights for one in exact.formats] == ["bf16", "fp8", "nvfp4"]
    for choice in exact.formats:
        asked = forecast(folder, "H200", f"model.weights={choice.weights}")
        assert (asked.hours, asked.tokens_per_s) == (choice.hours, choice.tokens_per_s)
    minutes = [round(60 * choice.hours) for choice in exact.formats]
    told = r"{} minutes in BF16, against {} minutes \(-\d+%\) with model.weights=fp8 and {} minutes .* with .*nvfp4"
    assert re.search(told.format(*minutes), exact.notes[-1])
    assert (
        "More exact weights would fit too, but take over three times" in forecast(folder, "H200", host_gbs=10).notes[-1]
    )


def test_the_host_memory_that_exact_weights_need_is_named(folder):
    needed = re.search(r"With (\d+) GiB, BF16 weights would be chosen", forecast(folder, "H100").notes[-1])
    assert forecast(folder, "H100", host_gib=int(needed[1])).storage == "bf16"


def test_the_command_takes_the_rate_of_copies(folder):
    given = "plan", "--model", folder, "--gpus", "H200", "--json", *STEP
    usual, slow = (json.loads(command(*given, *more).stdout) for more in ((), ("--host-gbs", 30)))
    assert slow["tokens_per_s"] < 0.8 * usual["tokens_per_s"]
    refused = command(*given, "--host-gbs", 0)
    assert refused.returncode == 2 and "GB/s above 0" in refused.stderr


@pytest.mark.parametrize(
    ("gib", "weights", "storage", "offloads"),
    [
        (267, "auto", "bf16", False),
        (200, "auto", "compressed", False),
        (139, "auto", "fp8", False),
        (93, "auto", "nvfp4", False),
        (78, "auto", "nvfp4", True),
        (139, "bf16", "compressed", True),
    ],
)
def test_generation_keeps_the_most_exact_weights_that_fit_on_the_gpu(super_vl, gib, weights, storage, offloads):
    spec = Spec().updated("train.device=cuda", f"model.weights={weights}")
    plan = plan_generation(spec, super_vl, 2000, gib * GIB, 125 * GIB)
    assert (plan.storage, bool(plan.offloaded), plan.offloading.buffers) == (storage, offloads, 2)


@pytest.mark.parametrize("zeros", [0, 0.5])
def test_the_compressed_size_is_known_before_loading(tmp_path, zeros):
    """A pruned model's zeros are all outliers, so compressing it would not help."""
    wide = tiny.MOE | {"moe_intermediate_size": 1024}
    (tmp_path / "config.json").write_text(json.dumps(wide))
    source = open_model(tmp_path, Spec().updated("model.init=random"), tiny.CPU).source
    tensors = {name: source.read(name, tiny.CPU) for name in source.tensors}
    save_file({name: x * (torch.rand(x.shape) >= zeros) for name, x in tensors.items()}, tmp_path / "model.safetensors")
    model = open_model(tmp_path, Spec(), tiny.CPU)
    sizes = model.shape(Spec()).measured
    model.load("compressed", torch.bfloat16, tiny.CPU)
    assert sizes["compressed"].total == pytest.approx(sum(one.nbytes for one in model.parameters()), rel=0.01)
    assert (sizes["compressed"].total < 0.8 * sizes["bf16"].total) == (not zeros)


@pytest.mark.parametrize("seed", range(50))
def test_a_schedule_keeps_within_its_buffers_and_wastes_no_copy(seed):
    rng = random.Random(seed)
    count = rng.randint(3, 30)
    buffers = rng.randint(2, count - 1)
    lent = sorted(rng.randint(0, buffers - 2) for _ in range(count))
    schedule = forward_schedule(buffers, lent)
    for layer, held in enumerate(schedule):
        assert held[:2] == [layer, layer + 1 if layer + 1 < count else layer - 1]
        assert len(set(held)) == len(held) <= buffers - lent[layer]
        assert all({one} <= set(schedule[layer + 1]) for one in held if one > layer)
        assert all({one} <= set(schedule[layer - 1]) for one in held if one < layer)


def test_waiting_is_the_time_of_the_copies_that_arithmetic_does_not_hide():
    def waited(buffers, lent, between):
        return waiting_seconds(buffers, lent, [1.0] * 10, [between * visit for visit in range(20)])

    assert waited(2, [0] * 10, between=1.0) == 0
    assert waited(2, [0] * 10, between=0.0) == 8 + 8
    assert waited(6, [0, 0, 0, 0, 0, 1, 2, 3, 4, 4], between=0.0) == 4 + 8
