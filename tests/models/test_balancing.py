"""Balancing the experts, beside its equations; and the recipes' other settings."""

import math

import pytest
import torch

import tunewright
from tunewright.config.spec import MoeSpec, TrainSpec
from tunewright.errors import SpecError
from tunewright.models.common.moe import LoadBalancer, Router
from tunewright.training import optimizer

from support import ranks, tiny
from support.oracle import assert_near, read_all
from support.tiny import run_batch

FULL = "method=full", "train.lr=1e-3", "train.max_steps=3"
ALL = "moe.balance_weight=0.1", "moe.bias_rate=0.01", "moe.capacity=1.1"


def routed(model, pack):
    """Each router with its scores, choices and weights, for each time that it is used."""
    seen = []

    def watch(router, inputs, output):
        seen.append((router, (inputs[0] @ router.weight.T).sigmoid(), output[0].chosen, output[1]))

    hooks = [router.register_forward_hook(watch) for router in model.modules() if isinstance(router, Router)]
    model(pack, 2)
    for hook in hooks:
        hook.remove()
    return seen


@pytest.mark.parametrize("recompute", ["none", "full"])
def test_the_balancing_loss_is_megatrons_for_each_row(checkpoint, text_file, recompute):
    model, (examples, pack) = tiny.load(checkpoint("latent")), tiny.packer(checkpoint("latent"), text_file)
    adapters, want = tiny.adapt(model), 0
    for row in examples[:3]:
        for _, scores, *_ in routed(model, pack([row])):
            (tokens, experts), counts = scores.shape, scores.topk(3).indices.flatten().bincount(minlength=7)
            want += experts / (3 * tokens**2) * (counts * (scores / scores.sum(1, keepdim=True)).sum(0)).sum() / 3
    (0.5 * want).backward()
    run_batch(model, [pack(examples[:3])], 0.3, 2)
    gradients = tiny.gradients(adapters)

    model.recompute, model.balancer = recompute, LoadBalancer(MoeSpec(balance_weight=0.5), sequences=3)
    run_batch(model, [pack(examples[:2], padding=5), pack(examples[2:3])], 0.3, 2)
    assert sum(model.balancer.losses).item() == pytest.approx(want.item(), rel=1e-5)
    assert_near(tiny.gradients(adapters), gradients)


def test_an_expert_drops_its_lightest_choices_beyond_its_capacity(checkpoint, text_file):
    model, (examples, pack) = tiny.load(checkpoint("latent")), tiny.packer(checkpoint("latent"), text_file)
    _, _, chosen, weights = routed(model, rows := pack(examples[:3]))[0]
    model.balancer, want = LoadBalancer(MoeSpec(capacity=1.1), sequences=3), weights.clone()
    for own, own_weights in zip(chosen.split(rows.lengths), want.split(rows.lengths), strict=True):
        for expert in range(7):
            lighter = own_weights[own == expert].sort(descending=True).values[math.ceil(len(own) * 3 / 7 * 1.1) :]
            own_weights[(own == expert) & torch.isin(own_weights, lighter)] = 0
    assert torch.equal(routed(model, rows)[0][3], want) and 0.02 < (want == 0).float().mean() < 0.5


def test_the_bias_moves_against_the_load_and_is_exported(checkpoint, text_file, tmp_path):
    folder, settings = checkpoint("latent"), ("moe.bias_rate=0.01", "train.max_steps=1", "train.batch_size=12")
    run = tunewright.train(tiny.spec_for(folder, text_file, *FULL, *settings, "train.recompute=full"), tmp_path / "run")
    tunewright.export(run, tmp_path / "merged", to="merged")
    model, (examples, pack), merged = tiny.load(folder), tiny.packer(folder, text_file), read_all(tmp_path / "merged")
    seen = routed(model, pack(examples))
    biases = [bias for bias in model.weight_specs() if bias.attribute == "e_score_correction_bias"]
    for bias in biases:
        load = (
            torch.cat([chosen for router, _, chosen, _ in seen if router is bias.owner]).flatten().bincount(minlength=7)
        )
        torch.testing.assert_close(merged[bias.name], bias.tensor + 0.01 * (load.double().mean() - load).sign().float())
    assert len(biases) == 3


def test_no_layout_or_resume_changes_any_of_it(checkpoint, text_file, tmp_path):
    spec = tiny.spec_for(checkpoint("even_vision"), text_file, *FULL, *ALL, "train.pack_tokens=150")
    alone, layout = tunewright.train(spec, tmp_path / "alone"), {"processes": 4, "pp": 2, "cp": 2, "ep": 2}
    others = {"parallel": layout, "train.recompute": "full", "train.offload": True, "parallel.overlap": False}
    ranks.train(spec.updated(others), tmp_path / "run", before=ranks.stopping_at(2))
    ranks.assert_same(run := tunewright.train(spec, tmp_path / "run", resume=True), alone)
    got, want = ([step["balance_loss"] for step in one.events("step")] for one in (run, alone))
    assert got == pytest.approx(want, rel=1e-4) and all(1 <= loss < 2 for loss in want)


def test_gradients_can_be_summed_in_bf16(checkpoint, text_file, tmp_path):
    spec = tiny.spec_for(
        checkpoint("dense"), text_file, *FULL, "train.max_steps=1", "train.max_grad_norm=0", "train.beta1=0"
    )
    alone = ranks.saved(tunewright.train(spec, tmp_path / "alone"), "optimizer")
    run = ranks.train(spec.updated("parallel.processes=2", "parallel.reduce_dtype=bfloat16"), tmp_path / "run")
    gradients = {name: x for name, x in ranks.saved(run, "optimizer").items() if name.endswith("exp_avg")}
    assert all(torch.equal(x, x.bfloat16().float()) for x in gradients.values())
    assert_near(gradients, {name: alone[name] for name in gradients}, 0.02)


def test_a_frozen_language_model_leaves_the_projector_to_learn(checkpoint, image_file, tmp_path):
    spec = tiny.spec_for(checkpoint("vision"), image_file, *FULL, "full.language=false", "data.packing=false")
    assert set(ranks.saved(tunewright.train(spec, tmp_path))) == {f"mlp1.{number}.weight" for number in (0, 1, 3)}


def test_pretraining_starts_from_the_stated_deviation(checkpoint):
    model = tiny.load(checkpoint("moe"), "model.init=random", "model.init_std=0.014")
    for weight in model.weight_specs():
        if weight.tensor.numel() > 2000:
            writes = any(name in weight.name for name in ("out_proj", "o_proj", "down_proj"))
            assert weight.tensor.float().std() == pytest.approx(0.014 / (math.sqrt(5) if writes else 1), rel=0.1), (
                weight.name
            )


def test_wsd_holds_and_then_falls_by_the_root():
    train = TrainSpec(lr=1.1, min_lr=0.1, schedule="wsd", warmup=0.2, decay=0.3)
    rates = [optimizer.learning_rate(step, 10, train) for step in range(1, 11)]
    assert rates == pytest.approx([0.55, *[1.1] * 6, *(1.1 - math.sqrt(done / 4) for done in (1, 2, 3))])


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("moe", ["moe.bias_rate=0.1"], "an adapter"),
        ("dense", ["moe.capacity=1.1"], "routed experts"),
        ("dense", ["model.init_std=0.02"], "model.init=random"),
        ("dense", ["train.min_lr=1"], "above train.lr"),
        ("dense", ["method=full", "full.language=false"], "only a projector"),
        ("dense", ["train.trace=/no/such/trace.json"], "no folder"),
    ],
)
def test_what_could_not_take_effect_is_refused(checkpoint, text_file, tmp_path, name, settings, message):
    with pytest.raises(SpecError, match=message):
        tunewright.train(tiny.spec_for(checkpoint(name), text_file, *settings), tmp_path)
