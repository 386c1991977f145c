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


def test_on_policy_distillation_nears_its_teacher(checkpoint, text_file, tmp_path, record_property):
    distill = {"teacher": checkpoint("moe"), "on_policy": True, "max_new_tokens": 24}
    settings = "objective=distill", {"distill": distill}, "train.device=auto", "train.max_steps=16"
    steps = tunewright.train(tiny.spec_for(checkpoint("latent"), text_file, *settings), tmp_path / "run").events("step")
    kls = [step["kl"] for step in steps]
    record_property("first and last KL", (kls[0], kls[-1]))
    assert sum(kls[-4:]) < 0.9 * sum(kls[:4])


def test_top_p_narrows_sampling_to_the_greedy_answer(checkpoint, text_file, tmp_path):
    run = tunewright.train(tiny.spec_for(checkpoint("latent"), text_file, "train.device=auto"), tmp_path / "run")
    rows = [{"messages": [{"role": "user", "content": word}]} for word in tiny.WORDS]

    def answers(**sampling):
        return [one.text for one in tunewright.generate(run, rows, max_new_tokens=8, **sampling)]

    greedy, wide = answers(), answers(temperature=1, top_p=0.9, seed=1)
    assert wide == answers(temperature=1, top_p=0.9, seed=1) != greedy
    narrow = answers(temperature=1, top_p=1e-6, seed=1)
    assert sum(one == other for one, other in zip(narrow, greedy, strict=True)) >= 10  # BF16 logits can tie
