"""Every MoE language model whose experts transformers keeps behind its common interface, in a tiny size."""

import pytest
import torch

import tunewright

from support import tiny
from support.moe_families import FAMILIES, write_tiny
from support.oracle import stock_logits, stock_loss


def test_the_families_are_found():
    assert len(FAMILIES) > 50 and {"qwen3_moe", "gpt_oss", "glm4_moe", "mixtral", "granitemoe"} <= {*FAMILIES}


@pytest.mark.parametrize("family", FAMILIES)
def test_the_first_loss_is_that_of_each_row_alone_in_transformers(family, text_file, tmp_path):
    """The step also checks that a gradient reaches every default adapter."""
    stock = write_tiny(tmp_path, family)
    examples, pack = tiny.packer(tmp_path, text_file)
    with torch.no_grad():
        expected = stock_loss(stock_logits(stock, pack(examples)), pack(examples)).item()
    spec = tiny.spec_for(tmp_path, text_file, f"train.batch_size={len(examples)}", "train.max_steps=1")
    (step,) = tunewright.train(spec.updated("train.save=false"), tmp_path / "run").events("step")
    assert step["loss"] == pytest.approx(expected, rel=1e-4)
