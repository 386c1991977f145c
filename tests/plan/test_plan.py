"""The planner, held to the built models, to measured runs and to NVIDIA's recipes."""

import json
import math
import random
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from datetime import date
from pathlib import Path

import pytest
import torch

from tunewright import Spec, plan_training, recipe
from tunewright.benchmark import debug_model
from tunewright.benchmark.bench import write_workload
from tunewright.benchmark.debug_model import LLAMA_8B, super_vl_config
from tunewright.data import loader
from tunewright.errors import ModelError, SpecError
from tunewright.models import lora, registry
from tunewright.models.hf.stock import measured_shape
from tunewright.models.registry import open_model
from tunewright.plan.job import GPUS, BatchStats, JobProfile, read_gpus
from tunewright.plan.layout import Layout
from tunewright.plan.memory import GIB, local_weights
from tunewright.training import planning
from tunewright.training.hardware import Resources
from tunewright.training.objectives import objective_of

from support import tiny
from support.outside import SMOL_VLM, command, hub_model, shared

SUPER_VL, SUPER = "nemotron-3.5-super-vl-120b-a12b.reconstructed", "nemotron-3-super-120b-a12b"
NANO, LIGHTNING = "nemotron-3-nano-30b-a3b", "nemotron-3.5-lightning-30b-a3b"
QWEN, QWEN_3_5 = "qwen3-30b-a3b.reconstructed", "qwen3.5-35b-a3b.reconstructed"
ULTRA, DENSE = "nemotron-3-ultra-550b-a55b", "nemotron-h-56b"


def real(name):
    return shared(f"reference/configs/{name}.json")


def written(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def spec_of(model, settings=""):
    return Spec().updated({"model.path": model}, *settings.split())


def plan(model, gpus, settings="", **options):
    return plan_training(spec_of(model, settings), gpus, **options)


def profile(spec, model, data, room, resumes=False):
    batches = planning.describe_batches(spec, data)
    return planning.profile_job(planning.as_data_allows(spec, data), model, batches, room, objective_of(spec), resumes)


def planned(spec, model, data, room, note, resumes=False):
    """What `train` would choose."""
    return planning.plan_job(profile(spec, model, data, room, resumes), note)


def pasted(text):
    return " ".join(re.findall(r"\b(?:parallel|model|train)\.\w+=[\w,]+", text))


@pytest.fixture(scope="module")
def super_vl(tmp_path_factory):
    return written(tmp_path_factory.mktemp("super_vl"), super_vl_config())


# Sizes


@pytest.mark.parametrize("name", [SUPER_VL, SUPER, NANO, LIGHTNING, ULTRA, DENSE, "llama-3.1-8b", "llama-3.1-70b"])
def test_parameters_are_those_of_the_built_model(tmp_path, name):
    shutil.copy(real(name), tmp_path / "config.json")
    spec = spec_of(tmp_path, "model.init=random")
    model, shape = open_model(tmp_path, spec, tiny.CPU), registry.read_shape(real(name), spec, pytest.fail)
    assert shape.values == sum(parameter.numel() for parameter in model.parameters())
    assert shape.trained_values(spec) == lora.count_values(lora.select(model.lora_targets(), spec.lora), spec.lora)


@pytest.mark.parametrize(
    "settings",
    [
        "lora.experts=per_expert lora.rank=3",
        "lora.experts=none train.mtp_weight=0",
        "lora.targets=experts.up_proj,fc1_latent_proj,layers.2.mixer.in_proj",
        "lora.tower=true lora.projector=true",
    ],
)
def test_adapters_are_counted_as_lora_places_them(tmp_path, settings):
    spec = spec_of(written(tmp_path, tiny.VISION), f"model.init=random {settings}")
    targets = lora.select(open_model(tmp_path, spec, tiny.CPU).lora_targets(), spec.lora)
    assert plan_training(spec, "H100").parameters_trained == lora.count_values(targets, spec.lora)


@pytest.mark.parametrize(
    ("settings", "frozen"), [("", ("vision_encoder.", "e_score")), ("full.tower=true", ("e_score",))]
)
def test_full_training_leaves_out_what_is_frozen(tmp_path, settings, frozen):
    spec = spec_of(written(tmp_path, tiny.VISION), f"model.init=random method=full {settings}")
    named = open_model(tmp_path, spec, tiny.CPU).named_parameters()
    trained = sum(parameter.numel() for name, parameter in named if not any(part in name for part in frozen))
    assert plan_training(spec, "H100").parameters_trained == trained


@pytest.mark.parametrize("name", ["llama", "phi3", "qwen2", "gemma2", "mixtral", "lfm2"])
def test_other_families_are_measured_exactly_and_estimated_closely(checkpoint, name):
    spec = spec_of(checkpoint(name))
    model = open_model(checkpoint(name), spec, tiny.CPU)
    values = sum(parameter.numel() for parameter in model.parameters())
    adapters = lora.count_values(lora.select(model.lora_targets(), spec.lora), spec.lora)
    shape, answer = measured_shape(model, model.net.config, spec), plan_training(spec, "H100")
    assert (shape.values, shape.trained_values(spec), len(shape.layers)) == (values, adapters, 2)
    if name == "lfm2":
        assert "does not know the family 'lfm2'" in answer.notes[0]
    else:
        assert (answer.parameters, answer.parameters_trained) == (pytest.approx(values, rel=0.01), adapters)


def test_a_real_vision_family_is_measured_exactly_and_estimated_closely():
    folder = hub_model(SMOL_VLM)
    spec = spec_of(folder, "model.init=random method=full")
    model = open_model(folder, spec, tiny.CPU)
    trained = sum(math.prod(weight.shape) for weight, part in model.trainable().items() if part != "tower")
    shape = measured_shape(model, model.net.config, spec)
    assert (shape.values, shape.trained_values(spec)) == (256_484_928, trained)
    assert plan(SMOL_VLM, "H100").parameters == pytest.approx(shape.values, rel=0.05)


@pytest.mark.parametrize(
    ("layout", "copies"),
    [
        (Layout(8, shard=8), 1),
        (Layout(8, tp=2, ep=4, shard=8), 1),
        (Layout(8, cp=2, ep=2, shard=4), 2),
        (Layout(8, shard=1), 8),
    ],
)
def test_the_ranks_together_hold_each_matrix_once_for_each_copy(super_vl, layout, copies):
    spec = spec_of(super_vl, "method=full full.tower=true")
    shape = registry.read_shape(super_vl / "config.json", spec, pytest.fail)
    job = JobProfile(spec, shape, BatchStats.alike(8, 1, 1), GPUS["H100"], 0)
    for block in shape.blocks:
        held = local_weights(job, layout, "bf16", block).trained - block.small
        assert 8 * held == pytest.approx(copies * sum(matrix.values for matrix in block.matrices))


# Against measurements: docs/performance.md


@pytest.fixture(scope="module")
def workload(tmp_path_factory):
    specs = {}

    def get(name):
        if name not in specs:
            steps = [] if name == "finance" else ["train.max_steps=4"]
            specs[name] = write_workload(name, tmp_path_factory.mktemp(name), *steps)
        return specs[name]

    return get


@pytest.mark.parametrize(
    ("name", "settings", "recompute", "streamed", "peak_gib", "tokens_per_s"),
    [
        ("finance", "model.weights=nvfp4", "selective", 0, 128.5, 7722),
        ("finance", "model.weights=nvfp4 train.matmul=fp8", "selective", 0, 128.9, 10290),
        ("eighth", "", "none", 0, 55.1, 82193),
        ("lightning", "", "none", 0, 112.5, 27373),
        ("llama", "", "none", 0, 85.3, 18761),
    ],
)
def test_one_gpu_is_predicted(workload, record_property, name, settings, recompute, streamed, peak_gib, tokens_per_s):
    answer = plan_training(workload(name).updated(*settings.split()), "1xH200")
    record_property("predicted", f"{answer.peak_gib} GiB, {answer.tokens_per_s} tokens/s, {answer.streamed_layers}")
    assert (answer.recompute, answer.streamed_layers) == (recompute, pytest.approx(streamed, abs=2))
    assert answer.peak_gib == pytest.approx(peak_gib, rel=0.1)
    assert answer.tokens_per_s == pytest.approx(tokens_per_s, rel=0.15)
    assert answer.calibrated["peak_gib"] and answer.calibrated["hours"]


@pytest.mark.parametrize(
    ("gpu", "host_gbs", "weights", "choices", "peak_gib", "host_gib", "tokens_per_s"),
    [
        ("H200", 54.7, "auto", ("bf16", "full"), 129.32, 68.88, 4529),
        ("H200", 55.0, "fp8", ("fp8", "selective"), 130.45, 43.56, 6484),
        ("H100", 52.8, "nvfp4", ("nvfp4", "selective"), 72.97, 56.67, 5757),
    ],
)
def test_offloaded_runs_are_predicted(workload, gpu, host_gbs, weights, choices, peak_gib, host_gib, tokens_per_s):
    spec = workload("finance").updated({"model.weights": weights})
    answer = plan_training(spec, gpu, host_gib=125, host_gbs=host_gbs)
    assert (answer.storage, answer.recompute) == choices
    predicted = answer.peak_gib, answer.host_gib, answer.tokens_per_s
    assert predicted == pytest.approx((peak_gib, host_gib, tokens_per_s), rel=0.1)


def test_a_step_of_grpo_is_predicted_and_its_weights_stay_on_the_gpu(workload, record_property):
    spec = workload("stars").updated("model.weights=auto")
    answer, alone = plan_training(spec, "H200"), plan_training(spec.updated("grpo.generations=2"), "H200")
    seconds = 3600 * answer.hours / answer.steps
    record_property("predicted", f"{answer.peak_gib} GiB, {seconds:.1f} s, a cache of {answer.cache_gib} GiB")
    assert (answer.storage, answer.streamed_layers) == ("nvfp4", 0) and answer.formats[0].weights == "bf16"
    assert (answer.peak_gib, seconds) == pytest.approx((128.8, 19.56), rel=0.15)
    assert answer.cache_gib == pytest.approx(4 * alone.cache_gib, rel=0.01) and 20 < answer.cache_gib < 30

    several = plan_training(spec, "4xH200")
    assert several.fits and several.dp == 4 and several.parallel["shard"] == 1 and several.hours < answer.hours
    for degree in "shard", "tp", "ep":
        with pytest.raises(SpecError, match=f"cannot use parallel.{degree}=2.*must hold the whole model"):
            plan_training(spec.updated(f"parallel.{degree}=2"), "2xH200")


@pytest.mark.parametrize(("matmul", "peak_gib"), [("bf16", 18.05), ("fp8", 15.96)])
def test_the_five_layer_slice_is_predicted(tmp_path, record_property, matmul, peak_gib):
    longest_step = "train.batch_size=11 data.max_length=743"  # 8,173 tokens
    settings = f"model.weights=nvfp4 train.recompute=selective train.matmul={matmul} {longest_step}"
    answer = plan(written(tmp_path, super_vl_config("MEM*E")), "H200", settings)
    record_property("predicted", f"{answer.peak_gib} GiB")
    assert answer.peak_gib == pytest.approx(peak_gib, rel=0.1)


@pytest.mark.parametrize(
    ("name", "settings", "peak_gib"),
    [
        ("super", "", 130.29),
        ("super", "train.matmul=fp8", 125.62),
        ("lightning", "", 129.65),
        ("lightning", "train.matmul=fp8", 126.89),
        ("super", "data.max_length=131072 train.batch_size=1", 118.46),
    ],
)
def test_slices_that_train_all_weights_are_predicted(tmp_path, record_property, name, settings, peak_gib):
    first_13 = debug_model.LIGHTNING | {
        "hybrid_override_pattern": debug_model.LIGHTNING["hybrid_override_pattern"][:13]
    }
    config = super_vl_config("MEM*E")["llm_config"] if name == "super" else first_13
    alone = "method=full data.max_length=8192 train.batch_size=8 train.mtp_weight=0"
    answer = plan(written(tmp_path, config | {"vocab_size": 8192}), "H200", f"{alone} {settings}")
    predicted = answer.peak_gib - answer.memory_gib["spare"] * ("131072" in settings)  # no expert's cast fits in that
    record_property("predicted", f"{predicted:.2f} GiB, {answer.tokens_per_s} tokens/s")
    assert predicted == pytest.approx(peak_gib, rel=0.1) and answer.calibrated["peak_gib"]


def nine_layers(folder):
    pattern = debug_model.LIGHTNING["hybrid_override_pattern"][:9]
    return written(folder, debug_model.LIGHTNING | {"hybrid_override_pattern": pattern, "num_nextn_predict_layers": 0})


def test_the_peak_counts_the_masters_casts_which_take_only_what_is_left(tmp_path):
    ample = plan(nine_layers(tmp_path), "H200", short := "method=full data.max_length=512 train.batch_size=8")
    assert 0.9 < ample.memory_gib["spare"] / (2 * ample.parameters_trained / GIB) < 1
    tight = plan(tmp_path, "H200", f"{short} train.memory_gib={ample.peak_gib:.0f}")
    assert 0 < tight.memory_gib["spare"] < ample.memory_gib["spare"] and tight.peak_gib <= tight.usable_gib
    assert not plan(tmp_path, "H200", f"{short} train.recompute=none train.dtype=float32").memory_gib["spare"]


@pytest.mark.parametrize("offload", ["experts", "true"])
def test_full_fine_tuning_offloads_no_more_than_the_host_has_room_for(tmp_path, offload):
    job = f"method=full data.max_length=8192 train.batch_size=8 train.offload={offload}"
    ample, tight, none = (plan(nine_layers(tmp_path), "H200", job, host_gib=gib) for gib in (128, 7, 1))
    assert tight.fits and tight.host_gib <= 7 - 4 < ample.host_gib and tight.pack_tokens < ample.pack_tokens
    assert f"train.offload={offload} needs" in none.reason and "would fit with train.offload=false" in none.reason


def test_a_sharded_optimizer_that_changes_nothing_is_noted_in_the_planners_own_layout(tmp_path):
    job = "method=full data.max_length=512 parallel.shard_optimizer=true"
    answer = plan(written(tmp_path, debug_model.LLAMA_8B), "2xH100", job)
    assert answer.parallel["shard"] == 2 and "changes nothing here" in " ".join(answer.notes)


# Against NVIDIA's recipes


@pytest.mark.parametrize(
    ("name", "gpus", "degrees", "length", "rows", "settings"),
    [
        (SUPER_VL, "64xGB200", (2, 1, 1, 64), 8192, 512, "method=full full.tower=true"),
        (SUPER_VL, "64xGB200", (2, 1, 1, 64), 4096, 1280, "method=full"),
        (SUPER_VL, "128xGB200", (1, 2, 32, 64), 131072, 8, "method=full parallel.stages=38,50"),
        (SUPER_VL, "16xGB200", (2, 1, 1, 16), 4096, 16, ""),
        (SUPER_VL, "64xH100", (1, 2, 1, 32), 4096, 1280, "method=full full.tower=true parallel.stages=38,50"),
        (SUPER_VL, "64xH100", (1, 2, 1, 32), 4096, 1280, "method=full parallel.stages=44,44"),
        (SUPER_VL, "16xH100", (4, 2, 1, 8), 4096, 16, "parallel.stages=38,50"),
        (SUPER_VL, "8xH100", (1, 1, 1, 8), 4096, 16, "lora.rank=64 lora.experts=none train.mtp_weight=0"),
        (SUPER_VL, "4xH200", (4, 1, 1, 4), 4096, 16, ""),
        (SUPER_VL, "8xH200", (2, 1, 1, 8), 4096, 16, ""),
        (SUPER_VL, "8xH200", (4, 1, 1, 8), 4096, 16, ""),
        (DENSE, "64xGB200", (2, 1, 1, 1), 8192, 192, "method=full"),
        (SUPER, "64xGB200", (2, 1, 1, 64), 8192, 512, "method=full"),
        (ULTRA, "256xGB200", (2, 1, 1, 64), 8192, 256, "method=full parallel.shard=64"),
        (NANO, "8xGB200", (1, 1, 1, 8), 8192, 512, "method=full"),
        (LIGHTNING, "8xGB200", (1, 1, 1, 8), 8192, 512, "method=full"),
    ],
)
def test_nvidias_layouts_fit_their_own_hardware(name, gpus, degrees, length, rows, settings):
    layout = dict(zip(("tp", "pp", "cp", "ep"), degrees, strict=True))
    spec = spec_of(real(name), f"data.max_length={length} train.batch_size={rows} {settings}")
    answer = plan_training(spec.updated({"parallel": layout}), gpus)
    assert (answer.fits, answer.storage) == (True, "bf16"), answer.reason
    assert layout.items() <= answer.parallel.items()
    assert answer.calibrated == {"peak_gib": "tower" not in settings, "skew_margin_gib": False, "hours": False}


def test_ultra_s_recipe_needs_each_of_its_savings():
    """A rank has 8 experts in each of 49 layers, which run 50 times on 22 copies of 4,096 tokens."""
    spec = recipe("ultra-perf-mxfp8", {"model.path": real(ULTRA)})
    changes = {}, {"train.offload": False}, {"train.offload": False, "train.recompute": "none"}
    whole, kept, plain = (plan_training(spec.updated(change), "256xGB200") for change in changes)
    copied = plan_training(spec.updated("parallel.shard_optimizer=false"), "256xGB200")
    assert whole.fits and not (kept.fits or plain.fits or copied.fits)
    hidden, experts = 4096 * 22 * 5120 * 2 / GIB, 49 * 8 * 2 * 2048 * 5120 / GIB
    assert plain.peak_gib - kept.peak_gib == pytest.approx(49 * hidden, rel=0.01)
    assert kept.peak_gib - whole.peak_gib == pytest.approx(48 * hidden, rel=0.01)
    assert 50 * hidden < whole.host_gib < 101 * hidden and not kept.host_gib
    assert copied.peak_gib - whole.peak_gib == pytest.approx(experts * (16 - 16 / 4 - 2), rel=0.01)
    assert whole.hours < 1.1 * kept.hours
    sharded = plan_training(spec.updated("parallel.shard=256"), "256xGB200")
    assert ["changes nothing here" in " ".join(one.notes) for one in (whole, sharded)] == [False, True]


def test_tensor_parallelism_divides_a_llama_s_activations_and_costs_traffic():
    settings = "data.max_length=8192 train.batch_size=8 train.pack_tokens=8192 train.recompute=none parallel.shard=1"
    whole, split = (plan(real("llama-3.1-8b"), "8xH100", f"{settings} parallel.tp={tp}") for tp in (1, 4))
    assert split.parallel["tp"] == 4 and not any("cannot be split" in note for note in split.notes)
    for part in "weights", "activations":
        assert 0.25 < split.memory_gib[part] / whole.memory_gib[part] < 0.45
    assert split.hours > whole.hours


def test_automodels_long_layout_is_valid_but_needs_a_wider_split():
    settings = "method=full data.max_length=262144 train.batch_size=2 parallel.cp=8 parallel.ep=16"
    answer = plan(real(SUPER_VL), "16xGB200", settings)
    assert not answer.fits and "parallel.cp=16" in answer.reason


# Refusals


@pytest.mark.parametrize(
    ("config", "processes", "settings", "cause"),
    [
        (tiny.MOE, 4, "parallel.tp=2", "tp=2 does not divide the model's 3 Mamba groups"),
        (tiny.MOE | {"hybrid_override_pattern": "*E"}, 4, "parallel.tp=4", "6 query heads"),
        (tiny.DENSE, 3, "parallel.tp=3", "80 MLP columns"),
        (tiny.MOE, 4, "parallel.ep=2", "7 routed experts"),
        (tiny.DENSE, 2, "parallel.ep=2", "this model has none"),
        (tiny.MOE, 14, "parallel.ep=7 parallel.pp=7", "more than the model's 5 layers"),
        (tiny.MOE, 8, "parallel.ep=7", "ep=7 must divide the processes, and there are 8"),
        (tiny.MOE, 4, "parallel.pp=2 parallel.shard=4", "shard=4 must divide each stage's processes"),
        (tiny.MOE, 4, "parallel.tp=3 parallel.cp=2", "multiple of 6 processes.*parallel.processes=6"),
        (tiny.MOE, 1, "parallel.pp=2", "multiple of 2 processes, and there is 1"),
        (tiny.MOE, 2, "parallel.pp=2 parallel.stages=1,1,3", "which has 3"),
        (tiny.MOE, 2, "parallel.stages=1,3", "adds up to 4 layers, but the model has 5"),
        (tiny.LLAMA, 4, "parallel.tp=4", "6 query heads"),
        (tiny.LLAMA, 3, "parallel.tp=3", "80 MLP columns"),
        (tiny.LLAMA, 4, "parallel.shard=3", "shard=3 must divide"),
    ],
)
def test_an_impossible_layout_is_refused_with_some_that_work(tmp_path, config, processes, settings, cause):
    spec = spec_of(written(tmp_path, config), f"parallel.processes={processes}")
    with pytest.raises(SpecError, match=cause) as refusal:
        planning.check_layout(spec.updated(*settings.split()), tmp_path)
    _, *options = str(refusal.value).splitlines()
    assert options
    for option in options:
        assert plan_training(spec.updated(*option.split()), "H100").fits


@pytest.mark.parametrize(
    ("gpus", "settings", "cause"),
    [
        ("H100", "method=full model.weights=nvfp4", "method=full trains them"),
        ("H100", "train.matmul=nvfp4", "is for method=full"),
        ("A100", "train.matmul=fp8", "not the A100"),
        ("H100", "lora.targets=in_porj", "'in_porj' matches nothing"),
        ("H100", "lora.tower=true", "no vision encoder"),
        ("H100", "train.mtp_weight=0.3", "no MTP block"),
        ("H100", "objective=dpo data.fill=true", "file of pairs"),
        ("H100", "objective=pretrain data.split_by=id", "split_by needs every row"),
        ("H100", "train.patience=2", "counts validations"),
        ("8xH1000", "", "names no GPU.*H200"),
        ("H100", "train.batch_size=4000000", "rows, not tokens"),
        ("8", "", "names no GPU"),
        ("0xH100", "", "from 1 to"),
    ],
)
def test_bad_input_is_named(tmp_path, gpus, settings, cause):
    with pytest.raises(SpecError, match=cause):
        plan(written(tmp_path, tiny.MOE), gpus, settings)


def test_data_needs_more_than_a_config(tmp_path, text_file):
    (tmp_path / "moe.json").write_text(json.dumps(tiny.MOE))
    with pytest.raises(SpecError, match="needs the model's folder"):
        plan_training(spec_of(tmp_path / "moe.json").updated({"data.path": text_file}), "H100")


def test_a_config_without_sizes_is_refused(tmp_path):
    with pytest.raises(ModelError, match=r"cannot be told from config.json. hidden_size"):
        plan(written(tmp_path, {"model_type": "novel"}), "H100")


@pytest.mark.parametrize(
    ("text", "count", "name"),
    [
        ("8xH100", 8, "H100"),
        ("8 x h100", 8, "H100"),
        ("H200", None, "H200"),
        ("2XA100-40GB", 2, "A100-40GB"),
        ("a100 80gb", None, "A100"),
        ("4x4090", 4, "RTX 4090"),
        ("rtx6000", None, "RTX 6000 Ada"),
        ("64*gb200", 64, "GB200"),
        ("NVIDIA H100 80GB HBM3", None, "H100"),
        ("NVIDIA A100-SXM4-40GB", None, "A100-40GB"),
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition", None, "RTX PRO 6000"),
    ],
)
def test_gpus_may_be_spelled_many_ways(text, count, name):
    assert read_gpus(text) == (count, GPUS[name])


# Choices


@pytest.mark.parametrize(
    ("gpus", "settings", "remedy"),
    [
        ("8xH100", "parallel.shard=1 model.weights=bf16", "It would fit with parallel"),
        ("8xH100", "train.recompute=none train.pack_tokens=65536 train.batch_size=128", "train.recompute=auto"),
        ("8xH100", "method=full", r"on (\d+) such GPUs"),
        ("1xRTX4090", "data.max_length=65536", r"on (\d+) such GPUs"),
    ],
)
def test_a_job_that_does_not_fit_is_told_what_would(super_vl, gpus, settings, remedy):
    answer = plan(super_vl, gpus, settings)
    assert not answer.fits and answer.peak_gib > answer.usable_gib
    advice = answer.reason.partition("It would fit")[2]
    if more := re.search(remedy, answer.reason).groups():
        gpus = f"{more[0]}x{gpus.partition('x')[2]}"
    assert plan(super_vl, gpus, f"{settings} {pasted(advice)}").fits


def test_the_choice_is_the_most_exact_storage_that_fits(super_vl):
    assert [plan(super_vl, f"{count}xH100").storage for count in (2, 3, 4)] == ["nvfp4", "fp8", "bf16"]
    assert not plan(super_vl, "H100", host_gib=0).fits


def test_experts_and_tensors_stay_within_a_node(super_vl):
    chosen = plan(super_vl, "64xH100", "method=full train.batch_size=1280").parallel
    assert 1 < chosen["ep"] <= 8 and chosen["tp"] <= 8


def test_long_rows_are_split_and_few_rows_leave_no_group_idle(super_vl):
    long = plan(super_vl, "64xH100", "data.max_length=131072 train.batch_size=64")
    assert long.fits and long.parallel["tp"] * long.parallel["cp"] > 1
    assert plan(super_vl, "8xH200", "train.batch_size=2 data.max_length=16384").dp <= 2
    assert "some are idle" in plan(super_vl, "8xH200", "train.batch_size=2 parallel.ep=8").notes[-1]


def test_stages_are_balanced_around_the_head_and_mtp(super_vl):
    *others, last = plan(super_vl, "16xH100", "parallel.pp=4").parallel["stages"]
    assert sum(others) + last == 88 and max(others) - min(others) <= 2 and 0 < last < min(others)
    assert plan(super_vl, "88xH100", "parallel.pp=88").parallel["stages"] == (1,) * 88


def test_skew_is_stated_apart_from_the_peak(super_vl):
    answers = [plan(super_vl, "64xH200", f"parallel.ep={ep} train.batch_size=64") for ep in (1, 8, 64)]
    assert 0 == answers[0].skew_margin_gib < answers[1].skew_margin_gib < answers[2].skew_margin_gib
    for answer in answers:
        assert answer.peak_gib == pytest.approx(sum(answer.memory_gib.values()), abs=0.03)
        assert answer.peak_gib + answer.skew_margin_gib <= answer.usable_gib + 0.01


def test_disk_counts_the_checkpoints_that_are_kept(tmp_path):
    settings = "method=full train.max_steps=450"
    every, few = (
        plan(written(tmp_path, LLAMA_8B), "8xH100", s) for s in (settings, f"{settings} train.keep_checkpoints=1")
    )
    assert every.disk_parts_gb == {"model": 16.06, "checkpoints": 481.82, "merged": 16.06}
    assert few.disk_parts_gb["checkpoints"] == pytest.approx(2 * 12 * 8.030261248, abs=0.01)


# One estimate


def test_qwen3s_experts_count_on_one_h200():
    answer = plan(real(QWEN), "1xH200")
    assert answer.fits and answer.memory_gib["weights"] > 56 and answer.peak_gib <= answer.usable_gib


@pytest.mark.parametrize("seed", range(4))
def test_a_plan_never_contradicts_its_own_peak(seed):
    rng, verdicts = random.Random(seed), set()
    configs = sorted(file for file in real(QWEN).parent.glob("*.json") if "quant" not in file.name)
    choices = [
        [f"data.max_length={length}" for length in (200, 1024, 4096, 32768)],
        [f"train.batch_size={rows}" for rows in (1, 16, 100)],
        ["", "", "method=full", "lora.rank=256", "lora.experts=none", "objective=dpo", "train.offload=true"],
        [
            "",
            "",
            "train.recompute=none",
            "train.recompute=selective",
            "train.recompute=full parallel.shard=1 parallel.tp=1",
        ],
        ["", "", "train.pack_tokens=3000", "train.pack_tokens=65536", "data.packing=false", "train.memory_gib=60"],
    ]
    for file in configs * 3:
        gpus, settings = f"{rng.choice((1, 1, 1, 2, 4))}x{rng.choice(list(GPUS))}", " ".join(map(rng.choice, choices))
        answer = plan(file, gpus, settings, host_gib=(host_gib := rng.choice((0, 128, 1000))))
        room = answer.usable_gib - answer.peak_gib - answer.skew_margin_gib
        if host_gib and gpus.startswith("1x") and "method=full" not in settings:  # the host's memory is planned too
            room = min(room, 0.9 * host_gib - answer.host_gib)
        assert room >= -0.011 if answer.fits else room <= 0.011, (file.name, gpus, settings)  # each figure is rounded
        assert not answer.fits or answer.peak_gib <= answer.usable_gib
        verdicts.add(answer.fits)
    assert verdicts == {True, False}


@pytest.mark.parametrize("name", [QWEN, QWEN_3_5, "gpt-oss-20b.reconstructed", "llama-3.1-8b"])
def test_train_chooses_what_plan_chose_for_other_families(tmp_path, name):
    shutil.copy(real(name), tmp_path / "config.json")
    given = f"model.path={tmp_path}", "train.max_steps=4", "train.device=cuda", "train.dtype=bfloat16"
    spec = write_workload("llama", tmp_path, *given, "train.batch_size=32")
    folder = Path(spec.model.path)
    data, _ = loader.read_data(spec, folder, date.today())
    assert {len(row) for row in data.training} == {1024}
    model = open_model(folder, spec, tiny.CPU)
    for gpu in ("H200", "RTX PRO 6000"):
        room = Resources(GPUS[gpu].gib * GIB, 128 * GIB, gpu, 1)
        _, chosen = planned(spec, model, data, room, pytest.fail)
        answer = plan_training(spec, gpu)
        assert (answer.fits, answer.recompute, answer.pack_tokens) == (
            True,
            chosen.recompute,
            chosen.micro_batch_tokens,
        )

    stored = spec.updated("train.recompute=none", "train.pack_tokens=32768")  # as an earlier estimate allowed
    ample = Resources(int(model.weight_bytes("bf16", torch.bfloat16) / 0.95) + 7 * GIB, 0, "H200", 1)
    _, resumed = planned(stored, model, data, ample, pytest.fail, resumes=True)
    assert 1024 <= resumed.micro_batch_tokens <= resumed.capacity < 32768


# What `train` asks


@pytest.fixture
def ask(checkpoint, text_file):
    def prepare(name, settings, gib=1.0):
        folder = checkpoint(name)
        spec = tiny.spec_for(folder, text_file, "train.dtype=float32", *settings.split())
        data, _ = loader.read_data(spec, folder, date.today())
        notes, room = [], Resources(int(gib * GIB), 0, "CPU", spec.parallel.processes)
        planning.check_layout(spec, folder)
        layout, chosen = planned(spec, open_model(folder, spec, tiny.CPU), data, room, notes.append)
        return layout, chosen, notes

    return prepare


@pytest.mark.parametrize("name", ["vision", "lfm2"])
@pytest.mark.parametrize("method", ["lora", "full"])
def test_processes_on_a_cpu_use_fsdp_and_say_so(ask, name, method):
    layout, chosen, (note,) = ask(name, f"parallel.processes=4 method={method}")
    assert (layout, chosen.weight_format, chosen.recompute) == (Layout(4, shard=4), "bf16", "none")
    assert "parallel.shard=4" in note


def test_a_projector_without_images_is_not_counted(checkpoint, text_file, image_file):
    spec = spec_of(checkpoint("vision"), "method=full")
    text, images = (plan_training(spec.updated({"data.path": file}), "H100") for file in (text_file, image_file))
    frozen = plan_training(spec.updated("full.projector=false"), "H100")
    assert text.parameters_trained == frozen.parameters_trained < images.parameters_trained


def test_a_given_layout_is_kept_and_its_stages_filled_in(ask):
    layout, _, notes = ask("latent", "parallel.processes=12 parallel.pp=2 parallel.tp=3 parallel.shard=2")
    assert (replace(layout, stages=None), len(layout.stages), sum(layout.stages)) == (Layout(12, 3, 2, shard=2), 2, 5)
    assert not notes


@pytest.mark.parametrize(
    ("name", "settings", "shard"),
    [("mixtral", "parallel.tp=2 parallel.pp=2", 4), ("llama", "parallel.ep=2 parallel.shard=2", 2)],
)
def test_another_family_falls_back_to_fsdp(ask, name, settings, shard):
    layout, _, (note,) = ask(name, f"parallel.processes=4 {settings}")
    assert layout == Layout(4, shard=shard) and "FSDP2 over the same processes" in note


def test_train_refuses_what_does_not_fit(ask):
    with pytest.raises(SpecError, match=r"does not fit\. With parallel.shard=2"):
        ask("moe", "parallel.processes=2 method=full", gib=0.0001)


@pytest.mark.parametrize("gib", [139, 78, 44])
def test_plan_and_train_choose_alike_on_one_gpu(workload, gib):
    spec = workload("finance").updated("train.device=cuda", "train.dtype=bfloat16", f"train.memory_gib={gib}")
    folder = Path(spec.model.path)
    data, _ = loader.read_data(spec, folder, date.today())
    room = Resources(gib * GIB, 128 * GIB, "NVIDIA H200", 1)
    _, chosen = planned(spec, open_model(folder, spec, tiny.CPU), data, room, pytest.fail)
    answer = plan_training(spec, "H200")
    assert (answer.recompute, answer.pack_tokens) == (chosen.recompute, chosen.micro_batch_tokens)
    assert answer.streamed_layers == len(chosen.offloaded)


@pytest.mark.parametrize("name", ["finance", "llama"])
def test_after_running_out_of_memory_smaller_settings_are_named(workload, name):
    spec = workload(name).updated("train.device=cuda", "model.weights=auto", "parallel.processes=8")
    before, folder = plan_training(spec, "H100"), Path(spec.model.path)
    resolved = spec.updated(
        {"parallel": before.parallel, "model.weights": before.storage},
        {"train.recompute": before.recompute, "train.pack_tokens": before.pack_tokens},
    )
    data, _ = loader.read_data(spec, folder, date.today())
    room = Resources(78 * GIB, 0, "NVIDIA H100 80GB HBM3", 8)
    sentence = planning.suggest_smaller(profile(spec, open_model(folder, spec, tiny.CPU), data, room), resolved)
    after = plan_training(resolved.updated(*pasted(sentence).split()), "H100")
    assert after.fits and after.peak_gib <= 0.8 * before.peak_gib


# The command


@pytest.mark.parametrize("objective", ["sft", "dpo", "distill distill.teacher={}"])
def test_the_command_needs_only_a_config_and_never_imports_torch(super_vl, objective):
    arguments = ["plan", "--model", super_vl, "--gpus", "8xH100", "--json", "method=full"]
    arguments += f"objective={objective}".format(super_vl).split()
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "tunewright", *arguments], capture_output=True, text=True
    )
    answer = json.loads(done.stdout)
    assert (done.returncode, answer["fits"], answer["parallel"]["processes"]) == (0, False, 8)
    assert min(answer["peak_gib"], answer["disk_gb"], answer["hours"]) > 0
    assert "tunewright.plan.search" in done.stderr and not re.search(r"\| +(torch|transformers)$", done.stderr, re.M)


def test_the_command_reads_data_and_explains_itself(checkpoint, text_file):
    done = command("plan", "--model", checkpoint("moe"), "--gpus", "2xH200", "--data", text_file, "train.batch_size=5")
    assert "fits on 2xH200" in done.stdout and "(not calibrated): 3 steps" in done.stdout
    assert "Without data" not in done.stderr


def test_generation_after_fp8_training_has_room_to_dequantize_to_bf16(super_vl):
    spec = spec_of(super_vl, "model.init=random model.weights=nvfp4 train.device=cuda")
    model = open_model(super_vl, spec, tiny.CPU)
    bf16, fp8 = (
        planning.plan_generation(one, model, 4096, 139 * GIB, 0) for one in (spec, spec.updated("train.matmul=fp8"))
    )
    assert bf16 == fp8
