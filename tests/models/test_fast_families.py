"""The mixtures of experts that run packed, against transformers with PEFT."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import tunewright
from tunewright.inference.trained import TrainedRun
from tunewright.models.common.context import KvCache
from tunewright.models.generation import Completion, Request, Scheduler
from tunewright.models.hf.family import FUSED
from tunewright.models.hf.layers import FusedDecoder
from tunewright.models.registry import read_shape
from tunewright.training.identity import changed_settings

from support import moe_families, tiny, vision_moe
from support.oracle import assert_near, stock_model
from support.peft_judge import peft_loss_and_gradients

FAST = [family for family in moe_families.FAMILIES if family in FUSED]
# Experts with a norm, and with a gate of their own; names that PEFT would garble
UNUSUAL = ["ergo", "deepseek_v4", "laguna"]


def loss_and_gradients(model, adapters, micro_batches):
    return {"loss": tiny.run_batch(model.train(), micro_batches).means[0]} | tiny.gradients(adapters)


def assert_equals_peft_however_packed(folder, file, *settings):
    model, (examples, pack) = tiny.load(folder), tiny.packer(folder, file)
    adapters, examples = tiny.adapt(model, *settings), examples[:4]
    assert any(target.experts for target in adapters)
    want = peft_loss_and_gradients(stock_model(folder), adapters, pack(examples), folder / "peft")
    assert_near(loss_and_gradients(model, adapters, [pack([example]) for example in examples]), want, 2e-4)
    for model.recompute in ("none", "selective", "full"):
        assert_near(loss_and_gradients(model, adapters, [pack(examples)]), want, 2e-4)


def test_the_fast_families_are_found():
    assert {"qwen3_moe", "qwen3_5_moe_text", "gpt_oss", "glm4_moe", "mixtral", "granitemoe"} <= {*FAST}


@pytest.mark.parametrize("experts", ["shared", "per_expert"])
@pytest.mark.parametrize("family", [*FAST, *UNUSUAL])
def test_the_loss_and_gradients_are_pefts(family, experts, text_file, tmp_path):
    moe_families.write_tiny(tmp_path, family)
    assert_equals_peft_however_packed(tmp_path, text_file, f"lora.experts={experts}")


@pytest.mark.parametrize("family", ["qwen3_5_moe", "qwen3_vl_moe"])  # the second takes the general path
def test_rows_with_and_without_images_are_pefts(family, image_file, tmp_path):
    vision_moe.write_tiny(tmp_path, family)
    assert [len(example.images) for example in tiny.packer(tmp_path, image_file)[0][:4]] == [1, 0, 0, 1]
    assert_equals_peft_however_packed(tmp_path, image_file, "lora.tower=true", "lora.projector=true")


class NeverWaiting(TorchDispatchMode):
    """Refuses what a CUDA graph cannot hold: reading a value, a shape that depends on values, and data from Python."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        name, indices = operation.overloadpacket.__name__, args[1] if "index" in operation.name() else None
        has_mask = isinstance(indices, list | tuple) and any(x is not None and x.dtype == torch.bool for x in indices)
        depends = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operation.tags)
        assert not (has_mask or name == "lift_fresh" or (depends and name != "index")), operation
        return operation(*args, **kwargs or {})


def decode_without_waiting(*arguments, decode=FusedDecoder.decode):
    with NeverWaiting():
        return decode(*arguments)


def assert_generates_as_transformers(folder, file):
    """Three slots serve eight answers of several lengths, so prompts join while others are being decoded."""
    model, stock, (examples, pack) = tiny.load(folder).eval(), stock_model(folder), tiny.packer(folder, file)
    requests = [Request(pack([one]), [Completion(2 + n), Completion(9)]) for n, one in enumerate(examples[:4])]
    waiting, caches, resize = iter(requests), [], KvCache.resize
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(KvCache, "resize", lambda cache, *sizes: caches.append(cache) or resize(cache, *sizes))
        patch.setattr(FusedDecoder, "decode", decode_without_waiting)
        list(model.complete(Scheduler(lambda: next(waiting, None), lambda _: 3, 1000)))
    held = sum(x.nbytes for tensors in caches[-1].layers.values() for x in tensors) / len(caches[-1].lengths)
    assert held <= model.cache_bytes(torch.float32, caches[-1].max_length) <= 2.1 * held

    options = {"max_new_tokens": 9, "eos_token_id": None, "output_logits": True, "return_dict_in_generate": True}
    for request in requests:
        ids, (media,) = request.prompt.ids[None], request.prompt.media
        made = stock.generate(input_ids=ids, attention_mask=torch.ones_like(ids), do_sample=False, **media, **options)
        logprobs, tokens = torch.cat(made.logits).log_softmax(1).max(1)
        for one in request.completions:
            assert one.tokens == tokens[: one.max_tokens].tolist()
            assert one.logprobs == pytest.approx(logprobs[: one.max_tokens].tolist(), abs=2e-5)


@pytest.mark.parametrize("family", FAST)
def test_continuous_batching_gives_transformers_answers(family, text_file, tmp_path):
    moe_families.write_tiny(tmp_path, family)
    assert_generates_as_transformers(tmp_path, text_file)


def test_answers_about_images_are_transformers(image_file, tmp_path):
    vision_moe.write_tiny(tmp_path, "qwen3_5_moe")
    assert_generates_as_transformers(tmp_path, image_file)


@pytest.mark.parametrize(
    ("family", "settings", "experts"),
    [
        ("granitemoe", (), "none"),
        ("qwen3_moe", (), "none"),
        ("qwen3_moe", ("lora.targets=q_proj,down_proj",), "shared"),
        ("qwen3_moe", ("lora.experts=shared",), "shared"),
        ("nemotron_h", (), "shared"),
    ],
)
def test_by_default_only_nemotrons_experts_get_adapters(family, settings, experts, checkpoint, text_file, tmp_path):
    folder = checkpoint("moe") if family == "nemotron_h" else tmp_path
    if family != "nemotron_h":
        moe_families.write_tiny(folder, family)
    spec = tunewright.Spec().updated({"model.path": folder, "data.path": text_file}, "train.max_steps=1", *settings)
    run = tunewright.train(spec, tmp_path / "run")
    assert run.spec.lora.experts == experts and not changed_settings(spec, run)
    assert any(target.experts for target in TrainedRun.open(run).factors) == (experts == "shared")
    planned = read_shape(folder / "config.json", spec, str).trained_values(spec)
    assert planned == run.events("start")[0]["parameters_trained"]


def test_a_micro_batch_is_one_sequence_without_padding(text_file, tmp_path):
    moe_families.write_tiny(tmp_path, "qwen3_5_moe_text")
    model, (examples, pack), seen = tiny.load(tmp_path), tiny.packer(tmp_path, text_file), []
    model.blocks()[0].register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].shape[:2]))
    model(pack(examples))
    assert seen == [(1, sum(map(len, examples)))]


@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_5_moe_text"])
@pytest.mark.parametrize("setting", ["train.matmul=fp8", "train.dtype=bfloat16", "train.dtype=bfloat16 method=full"])
def test_lower_precision_gives_about_the_same_step(family, setting, text_file, tmp_path):
    moe_families.write_tiny(tmp_path, family)
    spec = tiny.spec_for(tmp_path, text_file, "train.max_steps=1", "train.save=false", *setting.split())
    (got,), (want,) = (
        tunewright.train(one, tmp_path / name).events("step")
        for name, one in (("low", spec), ("exact", spec.updated("train.matmul=bf16", "train.dtype=float32")))
    )
    assert got["loss"] != want["loss"] and got["loss"] == pytest.approx(want["loss"], rel=0.02)
    assert got["grad_norm"] == pytest.approx(want["grad_norm"], rel=0.15)
