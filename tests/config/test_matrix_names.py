"""`lora.targets=all-linear`, against PEFT's."""

import peft
import pytest
import transformers

import tunewright
from tunewright.models import lora

from support import tiny

ALL = ("lora.targets=all-linear", "lora.experts=auto")


@pytest.mark.parametrize("name", ["llama", "phi3", "lfm2"])
def test_all_linear_adapts_what_peft_does(checkpoint, name):
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint(name))
    theirs = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear")).targeted_module_names
    ours = lora.select(tiny.load(checkpoint(name)).lora_targets(), tiny.spec_for("", "", *ALL).lora)
    assert sorted(module for target in ours for module in target.modules) == sorted(theirs)


@pytest.mark.parametrize(("name", "unusual"), [("latent", "fc1_latent_proj"), ("mixtral", "experts.down_proj")])
def test_all_linear_reaches_experts_but_no_router(checkpoint, text_file, name, unusual, tmp_path):
    spec = tiny.spec_for(checkpoint(name), text_file, *ALL, "train.max_steps=1")
    names = [target.name for target in lora.select(tiny.load(checkpoint(name)).lora_targets(), spec.lora)]
    assert any(one.endswith(unusual) for one in names) and not any(one.endswith((".gate", "head")) for one in names)
    (start,) = tunewright.train(spec, tmp_path).events("start")
    assert start["parameters_trained"] == tunewright.plan_training(spec, "1xH200").parameters_trained
