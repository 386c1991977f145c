"""Tiny models on the card: the paths that the true-width slice does not take."""

import numpy as np
import pytest
import torch

import tunewright
from tunewright.data.encoder import Example
from tunewright.models.families import open_model

from support import tiny

pytestmark = pytest.mark.gpu
CUDA = torch.device("cuda")


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("vision", ("lora.experts=per_expert", "lora.rank=8", "lora.tower=true", "train.recompute=full")),
        ("latent", ("model.weights=fp8", "train.recompute=selective")),
        ("llama", ("model.weights=nvfp4", "train.recompute=full")),
    ],
)
def test_the_card_follows_the_cpu_and_resumes(checkpoint, text_file, image_file, tmp_path, name, settings):
    spec = tiny.spec_for(
        checkpoint(name), image_file if name == "vision" else text_file, "train.max_steps=6", *settings
    )
    cpu = tunewright.train(spec, tmp_path / "cpu")
    spec = spec.updated("train.device=auto", "train.save_every=3")
    card = tunewright.train(spec, tmp_path / "card")
    losses = [step["loss"] for step in card.events("step")]
    assert card.spec.train.dtype == "bfloat16"
    assert losses == pytest.approx([step["loss"] for step in cpu.events("step")], rel=0.03)

    (card.path / "latest_checkpointed_iteration.txt").write_text("3")
    tunewright.train(spec, card.path, resume=True)
    assert [step["loss"] for step in card.events("step")] == pytest.approx(losses, rel=1e-3)
    assert len(tunewright.generate(card, [{"messages": [{"role": "user", "content": "net"}]}], max_new_tokens=3)) == 1


@torch.no_grad()
def test_cached_generation_picks_the_best_token_to_within_rounding(checkpoint, text_file):
    folder = checkpoint("dense")
    model, (examples, pack) = open_model(folder, tiny.spec_for(folder), CUDA), tiny.packer(folder, text_file)
    model.load(None, torch.bfloat16, CUDA)
    for example, answer in zip(examples, model.generate(pack(examples), 12, stop=()), strict=True):
        ids = np.append(example.ids, answer[:-1])
        logits = model.logits(model(pack([Example(ids, np.zeros(len(ids), bool))])).hidden[-12:]).float()
        assert (logits.amax(1) - logits[range(12), answer]).max() < 0.1
