"""The recipes beside the tables that they come from, at full size in the planner, and tiny in training."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest

import tunewright
from tunewright.benchmark import debug_model
from tunewright.config import recipes
from tunewright.config.hub import read_json
from tunewright.data import stars
from tunewright.errors import SpecError
from tunewright.models.registry import find_family
from tunewright.plan.layout import Layout
from tunewright.training.optimizer import learning_rate

from support import megatron, ranks
from support.outside import command, shared

# NVIDIA's name; GPUs and their kind; tp, pp, cp, ep; stages; length; batch; steps and warm-up; rates;
# recomputation; what learns, of Language, Tower and Projector; the experts' capacity
SUPER_VL = """
pretrain_64gpu_gb200          64  GB200 2,1,1,64  -     8192   512  100,10  6e-6,6e-7 none      LTP -
sft_64gpu_gb200               64  GB200 2,1,1,64  -     4096   1280 2000,50 6e-6,6e-7 none      LP  1.1
sft_long_context_128gpu_gb200 128 GB200 1,2,32,64 38,50 131072 8    100,10  5e-6,0    full      LP  -
peft_16gpu_gb200              16  GB200 2,1,1,16  -     4096   16   100,10  1e-4,0    none      -   -
pretrain_64gpu_h100           64  H100  1,2,1,32  38,50 4096   1280 100,10  6e-6,6e-7 selective LTP -
sft_64gpu_h100                64  H100  1,2,1,32  44,44 4096   1280 2000,50 6e-6,6e-7 selective LP  1.1
peft_16gpu_h100               16  H100  4,2,1,8   38,50 4096   16   100,10  1e-4,0    none      -   -
"""
# NVIDIA's name; GPUs; tp, ep; batch; precision; MTP; rates; schedule; weight decay; deviation
PERFORMANCE = """
nemotronh_56b_pretrain_64gpu_gb200_fp8cs               64  2,1  192 fp8   0   3e-4,3e-5     cosine 0.033 0.02
nemotron_3_super_pretrain_64gpu_gb200_bf16             64  2,64 512 bf16  0.3 4.5e-4,4.5e-6 wsd    0.1   0.014
nemotron_3_super_pretrain_64gpu_gb200_fp8mx            64  2,64 512 mxfp8 0.3 4.5e-4,4.5e-6 wsd    0.1   0.014
nemotron_3_super_pretrain_64gpu_gb200_nvfp4            64  2,64 512 nvfp4 0.3 4.5e-4,4.5e-6 wsd    0.1   0.014
nemotron_3_ultra_pretrain_256gpu_gb200_fp8mx           256 2,64 256 mxfp8 0.3 8e-4,8e-6     wsd    0.1   0.0099
nemotron_3_nano_pretrain_8gpu_gb200_bf16               8   1,8  512 bf16  0   1.6e-3,1.6e-5 cosine 0.033 0.0173
nemotron_3_nano_pretrain_8gpu_gb200_fp8mx              8   1,8  512 mxfp8 0   1.6e-3,1.6e-5 cosine 0.033 0.0173
nemotron_3_nano_pretrain_8gpu_gb200_nvfp4              8   1,8  512 nvfp4 0   1.6e-3,1.6e-5 cosine 0.033 0.0173
nemotron_3_5_lightning_pretrain_8gpu_gb200_bf16        8   1,8  512 bf16  0.3 1.6e-3,1.6e-5 cosine 0.033 0.0173
nemotron_3_5_lightning_pretrain_8gpu_gb200_fp8mx       8   1,8  512 mxfp8 0.3 1.6e-3,1.6e-5 cosine 0.033 0.0173
nemotron_3_5_lightning_pretrain_8gpu_gb200_fp8mx_fsdp  8   1,8  384 mxfp8 0.3 1.6e-3,1.6e-5 cosine 0.033 0.0173
nemotron_3_5_lightning_pretrain_8gpu_gb200_nvfp4       8   1,8  512 nvfp4 0.3 1.6e-3,1.6e-5 cosine 0.033 0.0173
"""
STARS = "super-vl-grpo-stars"
BRIDGES = [name for name in tunewright.recipes() if name != STARS]
CONFIGS = {
    "nvidia/Nemotron-H-56B-Base-8K": "nemotron-h-56b",
    "nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": "nemotron-3-nano-30b-a3b",
    "nvidia/NVIDIA-Nemotron-3.5-Lightning-30B-A3B-BF16": "nemotron-3.5-lightning-30b-a3b",
    "nvidia/NVIDIA-Nemotron-3-Super-120B-A12B-BF16": "nemotron-3-super-120b-a12b",
    "nvidia/NVIDIA-Nemotron-3.5-Super-VL-120B-A12B-BF16": "nemotron-3.5-super-vl-120b-a12b.reconstructed",
    "nvidia/NVIDIA-Nemotron-3-Ultra-550B-A55B-BF16": "nemotron-3-ultra-550b-a55b",
}


def table(text):
    return [
        pytest.param(*row, id=row[0])
        for row in ([line.split()[0], line.split()[1:]] for line in text.strip().splitlines())
    ]


def numbers(cell):
    return None if cell == "-" else tuple(map(float, cell.split(",")))


def config_of(spec):
    return shared(f"reference/configs/{CONFIGS[spec.model.path]}.json")


def check_common(spec, batch, rates):
    train = spec.train
    assert train.batch_size == int(batch) and "no fixed micro batch" in " ".join(spec.recipe.differences)
    assert (train.lr, train.min_lr) == numbers(rates)
    assert (train.beta1, train.beta2, train.max_grad_norm, train.mtp_depth) == (0.9, 0.95, 1, 2)


@pytest.mark.parametrize(("name", "cells"), table(SUPER_VL))
def test_a_super_vl_recipe_is_nvidias(name, cells):
    gpus, gpu, degrees, stages, length, batch, steps, rates, recompute, learning, capacity = cells
    found = recipes.find(f"nemotron_35_super_vl_{name}_bf16_config")
    spec, train, layout = found.spec, found.spec.train, Layout.given(found.spec.parallel)
    check_common(spec, batch, rates)
    assert (layout.processes, found.gpu, spec.data.max_length) == (int(gpus), gpu, int(length))
    assert ((layout.tp, layout.pp, layout.cp, layout.ep), layout.stages) == (numbers(degrees), numbers(stages))
    assert (train.max_steps, train.max_steps * train.warmup) == numbers(steps)
    assert (train.recompute, train.schedule, train.weight_decay, train.mtp_weight) == (recompute, "cosine", 0.1, 0.3)
    parts = [part for part in ("language", "tower", "projector") if getattr(spec.full, part)]
    assert ("".join(part[0].upper() for part in parts) if spec.method == "full" else "-") == learning
    experts = "shared" if spec.method == "lora" else "auto"
    assert (spec.lora.rank, spec.lora.alpha, spec.lora.experts, spec.lora.tower) == (32, 32, experts, False)
    assert spec.moe.capacity == (None if capacity == "-" else float(capacity)) and not spec.moe.force_balance
    assert (spec.moe.balance_weight, spec.moe.bias_rate) == (1e-4, 1e-3 if spec.method == "full" else 0)
    assert (spec.parallel.reduce_dtype, spec.parallel.overlap, train.offload) == ("float32", False, False)
    assert (train.seed, spec.parallel.timeout) == ((5678, 3600) if "long" in name else (1234, 600))
    assert train.save_every == (200 if name.startswith("sft_64") else 100)
    said = " ".join(spec.recipe.differences)
    assert ("HybridEP" in said) == ("peft" not in name and "long" not in name)
    assert ("CUDA graphs" in said) == (name == "pretrain_64gpu_gb200") and ("biases" in said) == ("peft" in name)


@pytest.mark.parametrize(("name", "cells"), table(PERFORMANCE))
def test_a_performance_recipe_is_nvidias(name, cells):
    gpus, degrees, batch, matmul, mtp, rates, schedule, decay, deviation = cells
    spec = tunewright.recipe(f"{name}_config")
    train, layout, dense = spec.train, Layout.given(spec.parallel), "56b" in name
    check_common(spec, batch, rates)
    assert (layout.processes, layout.tp, layout.ep, layout.pp, layout.cp) == (int(gpus), *numbers(degrees), 1, 1)
    assert (train.matmul, train.schedule, train.weight_decay, train.mtp_weight) == (
        matmul,
        schedule,
        float(decay),
        float(mtp),
    )
    assert (spec.model.init, spec.model.init_std, spec.method) == ("random", float(deviation), "full")
    assert (spec.data.format, spec.data.max_length, train.max_steps, train.warmup) == ("mock", 8192, 50, 0.2)
    assert (spec.parallel.reduce_dtype, train.save, spec.moe.force_balance) == ("bfloat16", False, not dense)
    saving = train.recompute, train.offload, layout.shard, spec.parallel.shard_optimizer
    ultra = "expert_activation", "experts", 64, True
    assert saving == (ultra if "ultra" in name else ("none", False, layout.processes, False))
    assert bool(train.matmul_exceptions.keys() - {"mtp"}) == name.endswith("super_pretrain_64gpu_gb200_nvfp4")
    assert train.matmul_exceptions.get("mtp") == ("bf16" if float(mtp) and matmul != "bf16" else None)
    said = " ".join(spec.recipe.differences)
    assert ("HybridEP" in said) != dense and ("CUDA graphs" in said) == dense
    assert train.cuda_graphs == (not dense and "ultra" not in name and "fsdp" not in name)
    assert ("Attention's core" in said) == (name.endswith("fp8mx") and "ultra" not in name)


def test_seeds_revisions_and_mtp_are_as_in_bridges_source():
    common, performance = map(megatron.bridge, ("recipes/common.py", "perf_recipes/nemotronh/gb200/nemotronh.py"))
    for name, base in (("super-vl-lora-h100", "_sft_common_vlm"), ("super-perf-bf16", "_pretrain_common")):
        assert f"RNGConfig(seed={tunewright.recipe(name).train.seed})" in megatron.definition(common, base)
    (revision,) = re.findall(r'LIGHTNING_MODEL_REVISION = "(\w+)"', performance)
    for name in tunewright.recipes():
        assert tunewright.recipe(name).model.revision == (revision if "lightning" in name else None)
    for name in ("lightning-perf-nvfp4", "nano-perf-nvfp4"):
        found = recipes.find(name)
        in_bf16 = "keep_mtp_spec_in_bf16 = True" in megatron.definition(performance, found.alias)
        assert found.spec.train.matmul_exceptions == ({"mtp": "bf16"} if in_bf16 else {})


@pytest.mark.parametrize("kind", ["peft", "sft", "pretrain"])
def test_a_name_without_hardware_is_the_h100_recipe(kind):
    found = recipes.find(f"nemotron_35_super_vl_{kind}_config")
    assert re.fullmatch(rf"nemotron_35_super_vl_{kind}_\d+gpu_h100_bf16_config", found.alias)
    assert tunewright.recipes()[found.spec.recipe.name] == [found.alias, f"nemotron_35_super_vl_{kind}_config"]


@pytest.mark.parametrize("name", BRIDGES)
def test_the_schedule_is_megatrons_without_its_first_step(name):
    assert "lr_wsd_decay_iters = self.scheduler.lr_decay_iters" in megatron.bridge("training/config.py")
    (style,) = set(re.findall(r'lr_wsd_decay_style="(\w+)"', megatron.bridge("recipes/utils/optimizer_utils.py")))
    train, group = tunewright.recipe(name).train, {}
    steps = train.max_steps + 1
    theirs = megatron.core("optimizer_param_scheduler.py", "OptimizerParamScheduler")(
        SimpleNamespace(param_groups=[group]), 0, train.lr, train.min_lr, train.max_steps * train.warmup, steps,
        {"wsd": "WSD", "cosine": "cosine"}[train.schedule], 0, 0, steps, "constant",
        wsd_decay_steps=steps, lr_wsd_decay_style=style,
    )  # fmt: skip
    assert group["lr"] == 0
    for step in range(1, steps):
        theirs.step(1)
        assert learning_rate(step, train.max_steps, train) == pytest.approx(group["lr"], rel=1e-9)


def test_what_went_with_a_changed_setting_goes():
    assert tunewright.recipe("super-vl-lora-h100", "parallel.pp=1").parallel.stages is None
    assert not tunewright.recipe("super-perf-nvfp4", "train.matmul=bf16").train.matmul_exceptions
    assert not tunewright.recipe("super-vl-long-gb200", "data.format=mock").data.path
    assert tunewright.recipe("nano-perf-bf16", "data.path=corpus").data.format == "auto"
    assert tunewright.recipe("lightning-perf-bf16", "model.path=a/b").model.revision is None
    assert not tunewright.recipe("lightning-perf-mxfp8", "train.mtp_weight=0").train.matmul_exceptions


def test_a_plan_refuses_what_training_would():
    with pytest.raises(SpecError, match=r"above train\.lr"):
        tunewright.plan_training(tunewright.recipe("super-vl-sft-h100", "train.lr=1e-7"), "64xH100")


def test_tiny_models_share_a_folder_and_follow_a_launcher(tmp_path, monkeypatch):
    with ThreadPoolExecutor(3) as pool:
        names = "super-vl-sft-h100", "super-vl-sft-gb200", "nano-perf-bf16"
        first, second, text = pool.map(lambda name: tunewright.shrink(tunewright.recipe(name), tmp_path), names)
    assert first.model == second.model and len(list(tmp_path.iterdir())) == 2
    assert "vision_config" not in read_json(Path(text.model.path, "config.json"))
    monkeypatch.setattr(debug_model, "launched_size", lambda: 2)
    parallel = tunewright.shrink(tunewright.recipe("super-vl-sft-h100"), tmp_path).parallel
    assert (first.parallel.processes, parallel.processes, parallel.ep) == (4, 2, "auto")


def test_there_are_no_others():
    assert len(tunewright.recipes()) - 1 == len(BRIDGES) == len(table(SUPER_VL)) + len(table(PERFORMANCE)) == 19
    with pytest.raises(SpecError, match="Did you mean super-vl-sft-h100"):
        tunewright.recipe("super-vl-stf-h100")


@pytest.mark.parametrize("name", BRIDGES)
def test_it_fits_its_own_hardware(name):
    found = recipes.find(name)
    spec = found.spec.updated({"model.path": config_of(found.spec), "data.path": ""})
    plan = tunewright.plan_training(spec, f"{spec.parallel.processes}x{found.gpu}")
    assert plan.fits, plan.reason
    assert Layout(**plan.parallel) == Layout.given(spec.parallel)


@pytest.mark.parametrize(("gpus", "kept"), [("128xH100", True), ("96xH200", False)])
def test_a_recipe_rescales_at_the_same_batch(gpus, kept):
    spec = tunewright.recipe("super-vl-sft-h100")
    plan = tunewright.plan_training(spec.updated({"model.path": config_of(spec)}), gpus)
    assert plan.fits and plan.parallel["processes"] == int(gpus.partition("x")[0])
    assert any("the planner's is used" in note for note in plan.notes) != kept
    assert not kept or (plan.parallel["pp"], plan.parallel["ep"]) == (2, 32)
    with pytest.raises(SpecError, match="must divide"):  # the user's own layout is never replaced
        tunewright.plan_training(spec.updated({"model.path": config_of(spec), "parallel.ep": 64}), "96xH200")


@pytest.mark.parametrize(("name", "published"), [("super-vl-sft-gb200", 83.7), ("super-perf-bf16", 84.7)])
def test_model_flops_are_counted_as_nvidia_does(name, published):
    spec = tunewright.recipe(name)
    family = find_family(read_json(config_of(spec)))
    assert family.model_flops(spec.data.max_length, 2) / 1e9 == pytest.approx(published, rel=0.005)


@pytest.mark.parametrize("name", BRIDGES)
def test_it_takes_steps_when_tiny(name, tmp_path):
    whole = tunewright.recipe(name)
    run = ranks.train(tunewright.shrink(whole, tmp_path / "tiny"), tmp_path / "run")
    spec, steps = run.spec, run.events("step")
    assert len(steps) == 3 and all(step["grad_norm"] > 0 for step in steps)
    assert all(
        (getattr(spec.parallel, key) > 1) == (getattr(Layout.given(whole.parallel), key) > 1)
        for key in ("tp", "pp", "cp", "ep")
    )
    assert (spec.moe, spec.full, spec.train.matmul) == (whole.moe, whole.full, whole.train.matmul)
    assert ("mtp_loss" in steps[0]) == bool(whole.train.mtp_weight) and ("balance_loss" in steps[0]) != ("56b" in name)
    if whole.train.matmul in ("mxfp8", "nvfp4"):
        formats = [one["format"] for one in run.events("start")[0]["products"]]
        assert ("bf16" in formats) == bool(whole.train.mtp_weight)
    assert any(step["images"] for step in steps) == (name.startswith("super-vl") and "long" not in name)


def test_the_star_recipe_has_nvidias_step_and_fits_one_h200_in_nvfp4():
    spec = tunewright.recipe("grpo-star-count-nemo-gym")
    assert (spec.train.batch_size, spec.grpo.generations, spec.grpo.max_new_tokens) == (16, 8, 256)
    assert (spec.train.max_steps, spec.train.validate_every, spec.grpo.reward) == (10, 2, ("boxed",))
    assert (spec.data.path, spec.data.validation) == (stars.TRAINING, stars.VALIDATION)
    longest = {"model.path": config_of(spec), "data.path": "", "data.max_length": 1444 + 64}
    plan = tunewright.plan_training(spec.updated(longest), "1xH200")
    assert (plan.fits, plan.storage, plan.streamed_layers) == (True, "nvfp4", 0)
    assert not tunewright.recipe(STARS, "data.path=mine.jsonl").data.validation
    with pytest.raises(SpecError, match="bench stars"):
        tunewright.bench(STARS)


def test_the_star_recipe_learns_from_its_own_reward_when_tiny(tmp_path):
    run = tunewright.train(tunewright.shrink(tunewright.recipe(STARS), tmp_path / "tiny"), tmp_path / "run")
    steps, validations = run.events("step"), run.events("validation")
    assert run.spec.grpo.reward == ("boxed",) and [event["step"] for event in validations] == [0, 2, 4, 6, 8, 10]
    assert all(step["equal_groups"] < 1 and step["grad_norm"] > 0 and step["images"] == 16 for step in steps[:3])
    assert sum(step["reward"] for step in steps[-3:]) / 3 > steps[0]["reward"] + 0.3
    assert validations[-1]["reward"] > validations[0]["reward"] + 0.3


def answer(*arguments):
    done = command(*arguments, "--json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_the_commands(tmp_path):
    alias = "nemotron_35_super_vl_peft_16gpu_gb200_bf16_config"
    assert answer("recipes")["super-vl-lora-gb200"] == [alias]
    shown = answer("recipes", alias, "lora.rank=8")
    assert (shown["lora"]["rank"], shown["parallel"]["ep"], shown["recipe"]["name"]) == (8, 16, "super-vl-lora-gb200")
    done = answer(
        "train", "--recipe", alias, "--tiny", "--out", tmp_path / "run", "parallel.processes=1", "lora.rank=8"
    )
    assert done["finished"] and tunewright.Run(tmp_path / "run").spec.lora.rank == 8


def test_bench_sets_a_recipe_beside_nvidias_figure_and_writes_a_trace(tmp_path):
    settings = "parallel.processes=1", "train.max_steps=6", f"train.trace={tmp_path / 'trace.json'}"
    result = tunewright.bench("lightning-perf-bf16", *settings, tiny=True)
    assert (result["steps"], result["forced_balance"], result["max_over_mean_expert_load"]) == (2, True, 1)
    assert (result["nvidia_tokens_per_s_per_gpu"], result["nvidia_gpus"]) == (28750, "8xGB200")
    assert result["tokens_per_s_per_gpu"] == pytest.approx(4 * 128 / result["step_s"], rel=0.01)
    assert any(
        "aten::mm" in event["name"] for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    )
