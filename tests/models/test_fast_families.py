"""The mixtures of experts that run packed, against transformers with PEFT."""

import pytest

from tunewright.models.hf.family import FUSED

from support import tiny
from support.moe_families import FAMILIES, write_tiny
from support.oracle import add_to_weights, assert_near, stock_logits, stock_loss

FAST = [family for family in FAMILIES if family in FUSED]


def stock_loss_and_gradients(stock, adapters, pack):
    add_to_weights(stock, adapters)
    (loss := stock_loss(stock_logits(stock, pack), pack)).backward()
    return {"loss": loss.detach()} | tiny.gradients(adapters)


def loss_and_gradients(model, adapters, micro_batches):
    return {"loss": tiny.run_batch(model.train(), micro_batches).means[0]} | tiny.gradients(adapters)


@pytest.mark.parametrize("experts", ["shared", "per_expert"])
@pytest.mark.parametrize("family", [*FAST, "ergo", "deepseek_v4"])  # the last two have a norm or a gate of their own
def test_the_loss_and_gradients_are_the_same_however_rows_are_packed(family, experts, text_file, tmp_path):
    stock, model = write_tiny(tmp_path, family), tiny.load(tmp_path)
    adapters, (examples, pack) = tiny.adapt(model, f"lora.experts={experts}"), tiny.packer(tmp_path, text_file)
    examples = examples[:3]
    assert sum(bool(target.experts) for target in adapters) >= 6
    want = stock_loss_and_gradients(stock, adapters, pack(examples))
    assert_near(loss_and_gradients(model, adapters, [pack([example]) for example in examples]), want, 2e-4)
    for model.recompute in ("none", "selective", "full"):
        assert_near(loss_and_gradients(model, adapters, [pack(examples)]), want, 2e-4)
