"""Our models against transformers, packed against alone, and cached against uncached."""

import sys
from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest
import torch
from torch.nn import functional as F
from transformers.models.nemotron_h.modeling_nemotron_h import NemotronHBlock

from tunewright.data.encoder import Example
from tunewright.data.packing import make_micro_batch

from support import tiny
from support.kernel_cases import forced
from support.modelopt import quantise
from support.oracle import add_to_weights, assert_near, read_all, stock_logits, stock_loss, stock_model
from support.tiny import run_batch

EVERYTHING = ("lora.tower=true", "lora.projector=true")
on_both_paths = pytest.mark.parametrize(
    "fast",
    [
        False,
        pytest.param(
            True,
            marks=pytest.mark.skipif(sys.platform != "linux" or torch.cuda.is_available(), reason="no interpreter"),
        ),
    ],
    ids=["reference", "triton"],
)


def logits_of(model, pack):
    return model.logits(model(pack).hidden)


def random_row(length, loss_mask):
    return Example(
        np.random.default_rng(length).integers(0, 320, length, np.int32), np.arange(length) >= length - loss_mask
    )


@pytest.fixture
def rows(checkpoint, text_file, image_file):
    return lambda name: tiny.packer(checkpoint(name), image_file if "vision" in name else text_file)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        *[(name, ()) for name in tiny.CONFIGS],
        ("moe", ("lora.experts=per_expert",)),
        ("latent", ("lora.experts=none",)),
        ("latent", ("lora.targets=fc1_latent_proj,fc2_latent_proj,experts.down_proj",)),
        ("vision", (*EVERYTHING, "lora.experts=per_expert")),
        ("vision_without_mtp", EVERYTHING),
    ],
)
def test_logits_and_adapter_gradients_equal_transformers(checkpoint, rows, name, settings):
    examples, pack = rows(name)
    pack, model, stock = (
        pack(examples[:4]),
        tiny.load(checkpoint(name), "train.mtp_weight=0"),
        stock_model(checkpoint(name)),
    )
    torch.testing.assert_close(logits_of(model, pack), stock_logits(stock, pack), atol=1e-4, rtol=1e-4)

    adapters = tiny.adapt(model, *settings)
    add_to_weights(stock, adapters)
    want = stock_logits(stock, pack)
    torch.testing.assert_close(logits_of(model, pack), want, atol=1e-4, rtol=1e-4)
    stock_loss(want, pack).backward()
    theirs = tiny.gradients(adapters)
    assert run_batch(model, [pack]).loss == pytest.approx(stock_loss(want, pack).item(), rel=1e-5)
    assert_near(tiny.gradients(adapters), theirs)


def test_a_vision_model_without_images_equals_transformers(checkpoint, text_file):
    examples, pack = tiny.packer(checkpoint("vision"), text_file)
    pack, folder = pack(examples[:3]), checkpoint("vision")
    assert_near(logits_of(tiny.load(folder), pack), stock_logits(stock_model(folder), pack), 1e-5)


@pytest.mark.parametrize("name", ["dense", "latent"])
def test_gradients_of_the_weights_themselves_equal_transformers(checkpoint, rows, name):
    examples, pack = rows(name)
    pack, model, stock = (
        pack(examples[:3]),
        tiny.load(checkpoint(name), "train.mtp_weight=0"),
        stock_model(checkpoint(name)),
    )
    run_batch(model.requires_grad_(), [pack])
    stock_loss(stock_logits(stock, pack), pack).backward()
    ours = {
        path.replace("backbone", "model").removesuffix(".parts.0").removesuffix(".weight"): weight.grad
        for path, weight in model.named_parameters()
        if weight.grad is not None
    }
    assert_near(ours, {path.removesuffix(".weight"): weight.grad for path, weight in stock.named_parameters()})


def test_mtp_follows_its_definition_built_from_transformers_layers(checkpoint, rows):
    folder, (examples, pack) = checkpoint("latent"), rows("latent")
    stock, w = (
        stock_model(folder),
        {k.removeprefix("mtp.layers."): v for k, v in read_all(folder).items() if "mtp" in k},
    )
    blocks = [NemotronHBlock(stock.config, 3), NemotronHBlock(stock.config, 4)]  # attention, then MoE
    for projection in ("up_proj", "down_proj"):
        stack = [w[f"1.mixer.experts.{expert}.{projection}.weight"] for expert in range(7)]
        w[f"1.mixer.experts.{projection}"] = torch.stack(stack)
    for number, block in enumerate(blocks):
        block.load_state_dict({key: w[f"{number}.{key}"] for key in block.state_dict()})

    def norm(x, name):
        return F.rms_norm(x, (48,), w[f"{name}.weight"], 1e-5)

    losses = {1: [], 2: []}
    for example in examples[:3]:
        ids, loss_mask = torch.from_numpy(example.ids).long(), torch.from_numpy(example.loss_mask)
        hidden = stock.model(ids[None]).last_hidden_state
        for depth in (1, 2):
            embedded = stock.model.embeddings(F.pad(ids[depth:], (0, depth)))[None]
            x = torch.cat([norm(embedded, "0.enorm"), norm(hidden, "0.hnorm")], -1) @ w["0.eh_proj.weight"].T
            hidden = norm(blocks[1](blocks[0](x)), "1.final_layernorm")
            each = F.cross_entropy(stock.lm_head(hidden[0, : -depth - 1]), ids[depth + 1 :], reduction="none")
            losses[depth].append(each[loss_mask[depth + 1 :]])
    want = sum(torch.cat(parts).mean().item() for parts in losses.values()) / 2
    results = run_batch(tiny.load(folder), [pack(examples[:3])], 0.3, 2).results
    assert results["mtp_loss"].item() == pytest.approx(want, rel=1e-5)


def test_the_mtp_weight_scales_its_gradient(checkpoint, rows):
    model, (examples, pack) = tiny.load(checkpoint("latent")), rows("latent")
    adapters, found = tiny.adapt(model), {}
    for weight in (0, 0.3, 1):
        run_batch(model, [pack(examples[:2])], weight, 2)
        found[weight] = tiny.gradients(adapters)["backbone.layers.0.mixer.in_proj.b"]
    assert_near(found[0.3] - found[0], 0.3 * (found[1] - found[0]))


@on_both_paths
@pytest.mark.parametrize("lengths", [(5, 7), (23, 67)])
def test_packed_rows_do_not_leak(checkpoint, lengths, fast):
    model = tiny.load(checkpoint("latent"))
    adapters, first, second = tiny.adapt(model), random_row(lengths[0], 0), random_row(lengths[1], 5)
    changed = Example(np.append(first.ids[:-1], (first.ids[-1] + 1) % 320), first.loss_mask)

    def of_second(*examples):
        pack = make_micro_batch(examples, None)
        run_batch(model, [pack], 0.3, 2)
        with torch.no_grad():
            return tiny.gradients(adapters) | {"logits": logits_of(model, pack)[-len(second) :]}

    alone = of_second(second)
    with forced(fast=fast):
        assert_near(of_second(changed, second), alone)
    assert_near(of_second(first, second), alone)


def test_a_rows_last_position_is_not_trained_to_predict_the_next_row():
    pack = make_micro_batch([random_row(5, 5), random_row(7, 7)], None)
    assert pack.targets()[0].tolist() == [0, 1, 2, 3, 5, 6, 7, 8, 9, 10]
    assert pack.targets(3)[0].tolist() == [0, 1, 5, 6, 7, 8]


@pytest.mark.parametrize("name", ["vision", "llama", "lfm2"])
def test_the_loss_does_not_depend_on_packing_or_filler(checkpoint, rows, name):
    model, (examples, pack) = tiny.load(checkpoint(name)), rows(name)
    adapters, examples, results = tiny.adapt(model, *(EVERYTHING if name == "vision" else ())), examples[:4], []
    for packs in (
        [pack(examples)],
        [pack([example]) for example in examples],
        [pack(examples[2:], padding=37), pack([], padding=8), pack(examples[:2], padding=1)],
    ):
        losses = run_batch(model, packs, 0.3 * model.has_mtp, 2)
        results.append(tiny.gradients(adapters) | {"losses": losses.means})
        results[-1] |= {"tokens": torch.tensor(sum(pack.tokens for pack in packs))}
        results[-1] |= {"loads": losses.expert_loads} if name == "vision" else {}
    assert_near(results[1], results[0])
    assert_near(results[2], results[0])


def test_padding_does_not_switch_a_rows_position_encoding(checkpoint):
    model, rows = tiny.load(checkpoint("longrope")), [random_row(59, 9), random_row(66, 9)]
    alone = torch.cat([logits_of(model, make_micro_batch([row], None)) for row in rows])
    assert_near(logits_of(model, make_micro_batch(rows, None)), alone, 1e-6)


def test_rows_with_one_and_nine_targets_are_divided_by_ten_once(checkpoint):
    model, examples = tiny.load(checkpoint("moe")), [random_row(12, 1), random_row(14, 9)]
    adapters, packs = tiny.adapt(model), [make_micro_batch([example], None) for example in examples]
    total = sum(F.cross_entropy(logits_of(model, p)[p.targets()[0]], p.targets()[1], reduction="sum") for p in packs)
    (total / 10).backward()
    want = tiny.gradients(adapters)
    for cut in (packs, [make_micro_batch(examples, None)]):
        assert run_batch(model, cut).loss == pytest.approx(total.item() / 10, rel=1e-6)
        assert_near(tiny.gradients(adapters), want)


@pytest.mark.parametrize("mode", ["selective", "full"])
@pytest.mark.parametrize("name", ["vision", "llama"])
def test_recomputation_keeps_the_gradients_and_saves_memory(checkpoint, rows, name, mode):
    model, (examples, pack) = tiny.load(checkpoint(name)).train(), rows(name)
    adapters, kept, gradients = tiny.adapt(model, *(EVERYTHING if name == "vision" else ())), {}, {}

    def count(sizes, saved):
        if torch._C._current_graph_task_id() < 0:  # what is saved within the backward pass is not kept
            sizes.append(saved.numel())
        return saved

    for model.recompute in ("none", mode):
        sizes = kept[model.recompute] = []
        with torch.autograd.graph.saved_tensors_hooks(partial(count, sizes), lambda x: x):
            run_batch(model, [pack(examples[:4])], 0.3 * model.has_mtp, 2)
        gradients[model.recompute] = tiny.gradients(adapters)
    assert_near(gradients[mode], gradients["none"], 1e-6)
    share = 2 / 3 if (name, mode) == ("llama", "selective") else 1 / 2  # which recomputes only its MLPs
    assert sum(kept[mode]) < share * sum(kept["none"])


@on_both_paths
@pytest.mark.parametrize("setting", ["lora.experts=shared", "lora.experts=none", "lora.experts=per_expert"])
def test_selective_recomputation_spends_spare_memory_and_keeps_the_gradients(checkpoint, setting, fast):
    model, pack, kept = tiny.load(checkpoint("moe")), make_micro_batch([random_row(9, 4)], None), []
    adapters, one_layer = tiny.adapt(model, setting), 9 * 4 * sum(model.backbone.layers[0].mixer.in_proj.weight.shape)
    run_batch(model, [pack])
    want, model.recompute = tiny.gradients(adapters), "selective"
    for layers in (0, 1, 2):
        model.spare_bytes, sizes = lambda tokens, layers=layers: layers * one_layer, []
        hooks = torch.autograd.graph.saved_tensors_hooks(lambda x, s=sizes: s.append(x.numel()) or x, lambda x: x)
        with forced(fast=fast), hooks:
            run_batch(model, [pack])
        assert_near(tiny.gradients(adapters), want)
        kept.append(sum(sizes))
    assert kept[0] < kept[1] < kept[2]


@on_both_paths
@pytest.mark.parametrize("storage", [None, "nvfp4"])
def test_no_path_skips_an_adapter_on_out_proj(checkpoint, tmp_path, storage, fast):
    folder = quantise(checkpoint("dense"), tmp_path, lambda name: storage if "out_proj" in name else None)
    model, pack = tiny.load(folder), make_micro_batch([random_row(21, 6)], None)
    base = logits_of(model, pack)
    adapters, results = tiny.adapt(model, "lora.targets=out_proj"), []
    for path in (nullcontext(), forced(fast=fast)):
        with path:
            run_batch(model.train(), [pack])
            results.append(tiny.gradients(adapters) | {"logits": logits_of(model, pack)})
            assert torch.equal(logits_of(model.eval(), pack), results[-1]["logits"])
    assert_near(results[1], results[0])
    assert all(value.any() for value in results[1].values()) and (results[1]["logits"] - base).abs().max() > 0.01


@pytest.mark.parametrize("name", ["dense", "vision", "llama", "gemma2"])
def test_cached_generation_equals_uncached(checkpoint, rows, name):
    model, (examples, pack) = tiny.load(checkpoint(name)), rows(name)
    tiny.adapt(model)
    prompts = [*examples[:4], random_row(1, 0), random_row(2, 0)]

    def uncached(example):
        ids = example.ids
        for _ in range(9):
            row = Example(ids, np.zeros(len(ids), bool), images=example.images)
            ids = np.append(ids, np.int32(logits_of(model, pack([row]))[-1].argmax()))
        return ids[len(example) :].tolist()

    with torch.no_grad():
        want = [uncached(example) for example in prompts]
    assert model.generate(pack(prompts), 9, stop=()) == want
    stop = {want[0][2], want[4][5]}  # rows now leave the batch at different times
    cut = [ids[: next((n + 1 for n, token in enumerate(ids) if token in stop), None)] for ids in want]
    assert model.generate(pack(prompts), 9, stop) == cut
    assert model.generate(pack(prompts), 9, stop, prefill_tokens=100) == cut
