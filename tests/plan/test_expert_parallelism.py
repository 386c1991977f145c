"""Planning expert parallelism for transformers' mixtures of experts."""

import json
import shutil

import pytest

from tunewright import Spec, plan_training
from tunewright.errors import SpecError
from tunewright.models.hf.stock import measured_shape
from tunewright.models.registry import find_family, open_model, read_shape
from tunewright.plan import memory, speed
from tunewright.plan.job import GPUS, BatchStats, JobProfile
from tunewright.plan.layout import Layout, possible_layouts
from tunewright.training.objectives import objective_of

from support import tiny
from support.outside import shared

QWEN, GPT_OSS = "qwen3-30b-a3b", "gpt-oss-20b"
SPREAD = Layout(8, ep=8, shard=8)


def config(name):
    return shared(f"reference/configs/{name}.reconstructed.json")


def spec_of(name, *settings):
    return Spec().updated({"model.path": config(name), "parallel.processes": 8}, "train.dtype=bfloat16", *settings)


def profile(spec, shape=None):
    shape, batches = shape or read_shape(config(QWEN), spec, str), BatchStats.alike(4096, 32, 10)
    return JobProfile(spec, shape, batches, GPUS["H100"], 78 * memory.GIB, 0, objective_of(spec))


def test_only_ep_is_offered_and_only_on_the_fast_path():
    settings = json.loads(config(QWEN).read_text())
    offered = possible_layouts(12, find_family(settings).sharding)
    assert [layout.degrees for layout in offered] == [{}, {"ep": 2}, {"ep": 4}]
    for change in {"model_type": "olmoe"}, {"attention_dropout": 0.1}:
        assert find_family(settings | change).sharding is None


def test_a_degree_that_the_family_lacks_is_left_out_and_ep_is_kept():
    answer = plan_training(spec_of(QWEN, "parallel.tp=2", "parallel.pp=2", "parallel.ep=4"), "8xH100")
    assert Layout(**answer.parallel) == Layout(8, ep=4, shard=8)
    assert any("parallel.tp=2 and parallel.pp=2, so it uses FSDP2 and parallel.ep=4" in note for note in answer.notes)
    assert not answer.calibrated["peak_gib"]


def test_ep_must_divide_the_experts():
    with pytest.raises(SpecError, match=r"(?s)does not divide the model's 128 routed experts.*parallel\.ep=2"):
        plan_training(spec_of(QWEN, "parallel.processes=6", "parallel.ep=3"), "6xH100")


def test_ep_divides_quantized_experts_which_fsdp_does_not():
    spec = spec_of("qwen3-235b-a22b", "model.weights=fp8")
    assert not plan_training(spec.updated("parallel.shard=8"), "8xH100").fits
    answer = plan_training(spec, "8xH100")
    assert answer.fits and answer.parallel["ep"] == 8 and answer.skew_margin_gib > 0
    assert answer.memory_gib["weights"] == pytest.approx(235e9 / 8 / memory.GIB, rel=0.15)


def test_the_experts_are_a_unit_of_their_own():
    job = profile(spec_of(QWEN))
    layer, experts = job.shape.layers[0], 128 * 3 * 2048 * 768
    sharded, spread = (memory.local_weights(job, one, "bf16", layer).experts for one in (Layout(8, shard=8), SPREAD))
    assert (sharded.used, sharded.fetched) == (experts, experts * 7 / 8)
    assert (spread.used, spread.fetched) == (experts / 8, 0)


def test_each_copy_of_a_token_travels_there_and_back():
    job = profile(spec_of(QWEN))
    layer = job.shape.layers[0]
    assert [one.values for one in layer.collectives(SPREAD, 4096, 1.5)] == 2 * [8 * 2048 * 7 / 8 * 1.5]
    rates = {
        (layout.ep, mode): speed.block_times(job, layout, "bf16", mode)[layer].collective_rate
        for layout in (Layout(8, shard=8), SPREAD)
        for mode in ("none", "selective")
    }
    assert rates[1, "none"] == 0 < rates[8, "none"] == pytest.approx(rates[8, "selective"] * 2 / 3)


def test_spare_memory_never_keeps_exchanged_tokens():
    job = profile(spec_of(QWEN))
    (sharded,), (spread,) = (memory.estimate(job, one, "bf16", "selective") for one in (Layout(8, shard=8), SPREAD))
    assert spread.optional_rate == 0 < sharded.optional_rate and spread.working_rate > sharded.working_rate


@pytest.mark.parametrize("setting", ["lora.experts=per_expert", "method=full"])
def test_the_opened_model_needs_what_its_config_says(tmp_path, setting):
    shutil.copy(config(GPT_OSS), tmp_path / "config.json")
    spec = spec_of(GPT_OSS, "model.init=random", setting)
    model = open_model(tmp_path, spec, tiny.CPU)
    shapes = read_shape(config(GPT_OSS), spec, str), measured_shape(model, model.net.config, spec)
    assert shapes[0].sharding == shapes[1].sharding and shapes[0].sharding.experts == 32
    read, measured = (memory.estimate(profile(spec, one), SPREAD, "bf16", "selective")[0] for one in shapes)
    assert measured.peak(16384).total == pytest.approx(read.peak(16384).total, rel=0.03)
