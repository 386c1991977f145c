"""What an unknown setting is answered with."""

import re

import pytest

from tunewright import Spec
from tunewright.config.other_tools import tables
from tunewright.config.spec import settings
from tunewright.errors import SpecError


@pytest.mark.parametrize(
    ("key", "answer"),
    [
        ("learning_rate", "Use train.lr."),
        ("train.learning_rate", "Use train.lr."),
        ("learning_rat", "Use train.lr."),
        ("gradient_accumulation_steps", "Use train.batch_size, which counts"),
        ("load_in_4bit", "Use model.weights=nvfp4."),
        ("save_steps", "Use train.save_every."),
        ("num_generations", "Use grpo.generations."),
        ("grpo.max_completion_length", "Use grpo.max_new_tokens."),
        ("reward_funcs", "Use grpo.reward."),
        ("loss_type", "Use grpo.loss."),
        ("use_vllm", "It is not needed. Answers are sampled"),
        ("lora.r", "Use lora.rank."),
        ("output_dir", "It is not needed. Give the run's folder as --out"),
        ("train_on_inputs", "Only assistant turns carry loss."),
        ("trian.lr", "Did you mean train.lr?"),
        ("train_lr", "Did you mean train.lr?"),
        ("train.epoch", "Did you mean train.epochs?"),
        ("distill.revison", "Did you mean distill.revision?"),
        ("train.banana", "docs/reference.md lists"),
        ("data.file", "docs/reference.md lists"),
        ("model.name", "docs/reference.md lists"),
        ("parallel.dp", "docs/reference.md lists"),
    ],
)
def test_an_unknown_setting_is_answered(key, answer):
    with pytest.raises(SpecError, match=re.escape(f"Unknown setting {key!r}. {answer}")):
        Spec().updated(f"{key}=1")


def test_all_unknown_keys_are_named_at_once():
    with pytest.raises(SpecError) as refusal:
        Spec().updated({"base_model": "m", "train": {"lr": 1, "num_epochs": 2}}, "lora.rnak=8")
    *lines, last = str(refusal.value).splitlines()
    assert [line.split("'")[1] for line in lines] == ["base_model", "train.num_epochs", "lora.rnak"]
    assert "tunewright import" in last


def test_the_answers_name_only_settings_that_exist():
    named = re.findall(
        r"\b(?:model|data|lora|train|dpo|grpo|moe|parallel)\.[a-z_0-9]+", " ".join(map(" ".join, tables().values()))
    )
    assert len(named) > 50 and {*named} <= {*settings(Spec())}
