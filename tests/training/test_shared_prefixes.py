"""A step that shares prefixes, against the same step without sharing."""

import json
from dataclasses import replace
from datetime import date

import pytest
import torch

import tunewright
from tunewright.benchmark.debug_model import super_vl_config
from tunewright.data.loader import read_data
from tunewright.kernels.attention import attend
from tunewright.kernels.sequences import SequenceBoundaries
from tunewright.models.registry import read_shape
from tunewright.plan.job import GPUS, BatchStats, JobProfile
from tunewright.plan.memory import GIB
from tunewright.plan.search import plan_single_process
from tunewright.training import trainer as training
from tunewright.training.objectives import objective_of
from tunewright.training.planning import describe_batches
from tunewright.training.trainer import Trainer

from support import moe_families, ranks, tiny, vision_moe
from support.kernel_cases import TREE_LENGTHS, TREE_PARENTS, Cases, assert_fast_equals_reference
from support.oracle import assert_near, stock_model
from support.peft_judge import peft_loss_and_gradients
from support.prefixes import Pages, step, write_pages

RECOMPUTE = "none", "selective", "full"


@pytest.fixture(scope="module")
def image_pages(tmp_path_factory):
    return write_pages(tmp_path_factory.mktemp("pages"))


@pytest.fixture(scope="module")
def text_pages(tmp_path_factory):
    return write_pages(tmp_path_factory.mktemp("texts"), images=False)


def assert_sharing_changes_nothing(model, pages, seed, mtp_depth=0):
    examples, model.recompute = pages.tree(seed), "none"
    want, want_loads = step(model, pages.micro_batch(examples, shared=False), mtp_depth)
    model.recompute = RECOMPUTE[seed % 3]
    shared = pages.micro_batch(examples, shared=True, mtp_depth=mtp_depth, padding=seed % 2 * 3)
    got, loads = step(model, shared, mtp_depth)
    assert shared.computed_tokens < 0.8 * shared.tokens and len(want) > 4 and torch.equal(loads, want_loads)
    return assert_near(got, want, 1e-5)


@pytest.mark.parametrize("seed", range(12))
def test_random_trees_with_images_mtp_and_recomputation(checkpoint, image_pages, text_pages, seed):
    """Half of the cases train adapters, and the others every weight, with the vision encoder's."""
    model = tiny.load(checkpoint("vision"))
    if seed < 6:
        tiny.adapt(model)
    else:
        for weight in model.trainable():
            weight.tensor.requires_grad_()
    pages = Pages(checkpoint("vision"), text_pages if seed % 6 == 5 else image_pages)
    assert_sharing_changes_nothing(model, pages, seed, mtp_depth=seed % 4)


@pytest.mark.parametrize(
    ("seed", "name"), list(enumerate(["llama", "mistral_sliding", "gpt_oss", "qwen3_moe", "qwen3_5_moe"]))
)
def test_the_packed_transformers_families(checkpoint, image_pages, text_pages, tmp_path, seed, name):
    folder, has_images = checkpoint(name) if name in tiny.CONFIGS else tmp_path, name in vision_moe.FAMILIES
    if folder is tmp_path:
        (vision_moe if has_images else moe_families).write_tiny(folder, name)
    tiny.adapt(model := tiny.load(folder))
    assert model.shares_prefixes
    assert_sharing_changes_nothing(model, Pages(folder, image_pages if has_images else text_pages), seed)


def test_a_shared_step_is_that_of_transformers_and_peft(checkpoint, text_pages, tmp_path):
    model, pages = tiny.load(checkpoint("qwen3")), Pages(checkpoint("qwen3"), text_pages)
    adapters, batch = tiny.adapt(model), pages.micro_batch(pages.rows, shared=True)
    want = peft_loss_and_gradients(stock_model(checkpoint("qwen3")), adapters, batch, tmp_path / "peft")
    assert_near({"loss": tiny.run_batch(model, [batch]).means[0]} | tiny.gradients(adapters), want)
    assert batch.computed_tokens < batch.tokens / 2


def test_the_vision_encoder_sees_each_page_once(checkpoint, image_pages):
    model, pages, seen = tiny.load(checkpoint("vision")), Pages(checkpoint("vision"), image_pages), []
    model.vision_encoder.register_forward_pre_hook(lambda _, inputs: seen.extend(inputs[1]))
    model(pages.micro_batch(pages.rows, shared=True, mtp_depth=2), 2)
    assert (len(pages.rows), len(seen)) == (9, 3)


@pytest.mark.skipif(torch.cuda.is_available(), reason="tests/gpu runs these kernels on the GPU")
@pytest.mark.parametrize("case", [("scan", 2, 5, 1, 7, False), ("conv", 9, False)], ids=str)
def test_fast_equals_reference(case):
    pytest.importorskip("triton")
    cases = Cases(TREE_LENGTHS, torch.float32, "cpu", TREE_PARENTS)
    assert_fast_equals_reference(*getattr(cases, case[0])(*case[1:]), 2e-5)


def test_attention_keeps_no_copy_of_a_prefix():
    q, k, v = (torch.randn(320, 2, 8, requires_grad=True) for _ in range(3))
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        attend(q, k, v, SequenceBoundaries([300, *[1] * 20], q.device, [-1, *[0] * 20]), causal=True)
    assert {x.untyped_storage().data_ptr() for x in saved if x.numel() and x.is_floating_point()} == {
        x.data_ptr() for x in (q, k, v)
    }


# Whole runs


def unshared(spec, out):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Trainer, "_find_prefixes", lambda *_: [])
        return tunewright.train(spec, out)


def computed_share(run):
    return max(event["computed_tokens"] / event["tokens"] for event in run.events("step"))


def spec_for(folder, file, *settings):
    return tiny.spec_for(folder, file, "train.batch_size=9", "train.max_steps=2", "train.lr=1e-3", *settings)


@pytest.fixture(scope="module")
def job(checkpoint, image_pages, tmp_path_factory):
    settings = "method=full", "moe.bias_rate=0.01", "train.lr=1e-4", f"data.validation={image_pages}"
    spec = spec_for(checkpoint("even_vision"), image_pages, *settings)
    return spec, unshared(spec, tmp_path_factory.mktemp("unshared") / "run")


@pytest.mark.parametrize("layout", ["processes=1", "processes=2 ep=2", "processes=4 tp=2 pp=2", "processes=2 cp=2"])
def test_every_layout_gives_the_unshared_result(job, tmp_path, layout):
    spec, alone = job
    run = ranks.train(spec.updated(*(f"parallel.{part}" for part in layout.split())), tmp_path / "run")
    ranks.assert_same(run, alone)
    assert computed_share(alone) == 1 and (computed_share(run) == 1 if "cp" in layout else computed_share(run) < 0.7)


def test_the_planner_offloads_less_for_pairs_that_share(tmp_path):
    """It would otherwise make room for tokens that are never computed, and the step would wait for the copies."""
    shared = BatchStats([[1100] * 32], [[1100] * 32], 1100, 100, packed_share=0.625)
    (tmp_path / "config.json").write_text(json.dumps(super_vl_config()))
    spec = tunewright.Spec().updated(
        {"model.path": tmp_path}, "objective=dpo", "model.weights=nvfp4", "train.mtp_weight=0"
    )
    job = JobProfile(
        spec,
        read_shape(tmp_path / "config.json", spec, str),
        shared,
        GPUS["H200"],
        139 * GIB,
        120 * GIB,
        objective_of(spec),
    )
    at_once = replace(job, spec=spec.updated("train.pack_tokens=35200"), batches=replace(shared, packed_share=1))
    plan, whole = plan_single_process(job).plan, plan_single_process(at_once).plan
    assert whole.micro_batch_tokens == 35_200
    assert plan.micro_batch_tokens == 22_000 <= plan.capacity and len(plan.offloaded) < len(whole.offloaded)


def test_the_planner_is_told_what_sharing_leaves(checkpoint, text_pages, text_file):
    def packed_share(file):
        spec = spec_for(checkpoint("moe"), file)
        return describe_batches(spec, read_data(spec, checkpoint("moe"), date.today())[0]).packed_share

    assert packed_share(text_pages) < 0.8 and packed_share(text_file) == 1


def test_a_step_that_runs_out_of_memory_is_split(job, tmp_path, monkeypatch):
    (spec, alone), run_micro_batches = job, training.run_micro_batches

    def limited(runner, batches, *rest):
        if torch.is_grad_enabled() and any(batch.computed_tokens > 600 for batch in batches):
            raise torch.OutOfMemoryError
        return run_micro_batches(runner, batches, *rest)

    monkeypatch.setattr(training, "run_micro_batches", limited)
    ranks.assert_same(run := tunewright.train(spec, tmp_path / "run"), alone)
    last = run.events("step")[-1]
    assert last["packs"] > 1 and last["computed_tokens"] < last["tokens"]


@pytest.mark.parametrize(
    ("settings", "teacher", "shares"),
    [
        (["objective=dpo"], None, True),
        (["objective=distill"], "llama", True),
        (["objective=distill"], "gemma2", False),
        (["lora.dropout=0.1"], None, False),
        (["moe.balance_weight=0.1"], None, False),
    ],
    ids=str,
)
def test_objectives_and_settings(checkpoint, tmp_path, settings, teacher, shares):
    file = write_pages(tmp_path, images=False)
    if "objective=dpo" in settings:
        file = tiny.as_pairs(file)
    spec = spec_for(checkpoint("moe"), file, *settings, *[f"distill.teacher={checkpoint(teacher)}"] if teacher else [])
    ranks.assert_same(run := tunewright.train(spec, tmp_path / "run"), unshared(spec, tmp_path / "unshared"))
    assert computed_share(run) < 0.5 if shares else computed_share(run) == 1
