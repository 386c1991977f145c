"""Sampling on the GPU, in CUDA graphs, from the weights that are being trained."""

import pytest

import tunewright

from support import moe_families, tiny, toy_rewards
from support.kernel_cases import needs_fp8

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("vision", ("grpo.beta=0.1", "train.recompute=full", "lora.projector=true")),
        ("latent", ("model.weights=nvfp4", "train.recompute=selective", "grpo.temperature=0.8")),
        ("latent", ("method=full", "train.lr=1e-3", "grpo.beta=0.1")),
        ("qwen3_moe", ()),
        ("gemma2", ()),
        pytest.param("latent", ("train.matmul=fp8",), marks=needs_fp8),
    ],
)
def test_the_sampler_follows_the_trainer_as_it_learns(
    checkpoint, text_file, image_file, tmp_path, record_property, name, settings
):
    """A sampler that kept stale weights, in a graph or in a cast copy, would drift away from the trainer."""
    if name not in tiny.CONFIGS:
        moe_families.write_tiny(tmp_path / name, name)
    folder = checkpoint(name) if name in tiny.CONFIGS else tmp_path / name
    grpo = {"reward": f"{toy_rewards.__file__}:even", "max_new_tokens": 24}
    spec = tiny.spec_for(
        folder, image_file if name == "vision" else text_file, "objective=grpo", {"grpo": grpo}, *settings
    )
    run = tunewright.train(
        spec.updated("train.device=auto", "train.max_steps=16", "data.validation=0.2"), tmp_path / "run"
    )
    rewards, mismatch = ([step[key] for step in run.events("step")] for key in ("reward", "sampler_kl"))
    record_property("sampler_kl", max(mismatch))
    assert run.spec.train.dtype == "bfloat16" and sum(rewards[-4:]) > sum(rewards[:4])
    assert max(mismatch) < (0.02 if spec.frozen_fp8 else 0.002)
