"""Each of Customizer's hyperparameters takes effect, or is refused by name."""

import itertools
import json
import re
from types import SimpleNamespace

import pytest
import torch
from pydantic import ValidationError
from safetensors.torch import load_file

import tunewright
from tunewright import Spec
from tunewright.config.spec import TrainSpec, settings
from tunewright.cookbook.rows import write_rows
from tunewright.errors import SpecError
from tunewright.models import lora
from tunewright.models.registry import open_model, read_shape
from tunewright.plan.validate import check_settings
from tunewright.service.api import Invalid
from tunewright.service.catalogue.schemas import TrainingOption
from tunewright.service.jobs.schemas import DatasetParameters, Hyperparameters
from tunewright.service.jobs.submissions import _with_own_layout, translate, translation_warnings
from tunewright.training.optimizer import Validations, learning_rate

from support import tiny
from support.oracle import assert_near, read_all, stock_logits, stock_loss, stock_model
from support.outside import ROOT

CONFIG = {
    "max_seq_length": 64,
    "training_precision": "bf16-mixed",
    "prompt_template": None,
    "chat_prompt_template": None,
}
TOOL = {"function": {"parameters": {"properties": {"b": {"type": "string"}}}, "name": "f", "description": "d"}}
DPO = {"training_type": "dpo"}
GRPO = {"training_type": "grpo"}
NO_PREFERENCE = {"preference_loss_weight": 0, "sft_loss_weight": 1}


def translated(given, data=None, **config):
    hyperparameters = Hyperparameters.model_validate({"finetuning_type": "lora", "seed": 1} | given)
    return translate(
        hyperparameters.resolved(), DatasetParameters.model_validate(data or {}), SimpleNamespace(**CONFIG | config)
    )


EFFECTS = [
    ({"finetuning_type": "all_weights"}, "method", "full"),
    ({"finetuning_type": "all_weights"}, "train.lr", 1e-5),
    (DPO, "train.lr", 9e-6),
    ({"training_type": "distillation", "distillation": {"teacher": "a/b"}}, "objective", "distill"),
    ({"epochs": 3}, "train.epochs", 3),
    ({"max_steps": 7}, "train.max_steps", 7),
    ({"batch_size": 5}, "train.batch_size", 5),
    ({"learning_rate": 0.003}, "train.min_lr", 0.0003),
    ({"min_learning_rate": 1e-6}, "train.min_lr", 1e-6),
    ({"warmup_steps": 0}, "train.warmup_steps", 0),
    ({"optimizer": "adam_with_cosine_annealing"}, "train.optimizer", "adam"),
    ({"optimizer": "adamw_with_flat_lr"}, "train.schedule", "constant"),
    ({"adam_beta1": 0}, "train.beta1", 0),
    ({"adam_beta2": 0.99}, "train.beta2", 0.99),
    ({"weight_decay": 0}, "train.weight_decay", 0),
    ({"seed": 0}, "train.seed", 0),
    ({"val_check_interval": 20.0}, "train.validate_every", 20),
    ({"val_check_interval": 0.25}, "train.validate_epochs", 0.25),
    ({"sequence_packing_enabled": False}, "data.packing", False),
    ({"lora": {"adapter_dim": 8}}, "lora.rank", 8),
    ({"lora": {"rank": 8, "use_dora": False}}, "lora.rank", 8),
    ({"lora": {"use_dora": True}}, "lora.dora", True),
    ({"lora": {"alpha": 64}}, "lora.alpha", 64),
    ({"lora": {"adapter_dropout": 0.1}}, "lora.dropout", 0.1),
    ({"lora": {"target_modules": ["*_proj"]}}, "lora.targets", ("megatron:*_proj",)),
    ({"sft": {"hidden_dropout": 0.1}}, "train.hidden_dropout", 0.1),
    ({"sft": {"attention_dropout": 0.1}}, "train.attention_dropout", 0.1),
    (DPO | {"dpo": {"max_grad_norm": 0}}, "train.max_grad_norm", 0),
    (DPO | {"dpo": {"ref_policy_kl_penalty": 0.5}}, "dpo.beta", 0.5),
    (DPO | {"dpo": {"preference_loss_weight": 2}}, "dpo.preference_weight", 2),
    (DPO | {"dpo": {"sft_loss_weight": 2}}, "dpo.sft_weight", 2),
    (DPO | {"dpo": {"preference_average_log_probs": True}}, "dpo.average_preference", True),
    (DPO | {"dpo": {"sft_average_log_probs": True, "sft_loss_weight": 1}}, "dpo.average_sft", True),
    (GRPO, "objective", "grpo"),
    (GRPO | {"grpo": {"reward": "boxed"}}, "grpo.reward", ("boxed",)),
    (GRPO | {"grpo": {"reward": ["json", "exact"], "reward_weights": [1, 2]}}, "grpo.reward_weights", (1, 2)),
    (GRPO | {"grpo": {"max_new_tokens": 9}}, "grpo.max_new_tokens", 9),
    (GRPO | {"grpo": {"loss": "cispo"}}, "grpo.loss", "cispo"),
    (GRPO | {"grpo": {"num_generations_per_prompt": 3}}, "grpo.generations", 3),
    (GRPO | {"grpo": {"num_prompts_per_step": 3}}, "train.batch_size", 3),
    (GRPO | {"grpo": {"generation_temperature": 0.5}}, "grpo.temperature", 0.5),
    (GRPO | {"grpo": {"ref_policy_kl_penalty": 0.5}}, "grpo.beta", 0.5),
    (GRPO | {"grpo": {"max_grad_norm": 0}}, "train.max_grad_norm", 0),
    (GRPO | {"grpo": {"normalize_rewards": False}}, "grpo.scale_rewards", "none"),
]


@pytest.mark.parametrize(("given", "key", "value"), EFFECTS)
def test_a_hyperparameter_reaches_the_spec(given, key, value):
    usual, changed = (settings(Spec().updated(json.loads(json.dumps(translated(x))))) for x in ({}, given))
    assert usual[key] != changed[key] == value


@pytest.mark.parametrize(
    ("given", "data", "config", "name"),
    [
        ({"finetuning_type": "p_tuning", "p_tuning": {"virtual_tokens": 5}}, {}, {}, "p_tuning"),
        ({"grpo": {"reward": "boxed"}}, {}, {}, "grpo: these hyperparameters would do nothing"),
        (GRPO | {"grpo": {"environment": {"name": "comp_coding"}}}, {}, {}, "grpo.environment"),
        (GRPO | {"grpo": {"use_rloo": True}}, {}, {}, "use_rloo"),
        (GRPO | {"batch_size": 2, "grpo": {"num_prompts_per_step": 3}}, {}, {}, "num_prompts_per_step"),
        (GRPO | {"batch_size": 10_000}, {}, {}, "over 65,536"),
        ({"finetuning_type": "all_weights", "lora": {"alpha": 8}}, {}, {}, "lora"),
        ({"dpo": {"sft_loss_weight": 1}}, {}, {}, "dpo"),
        (DPO | {"sft": {"hidden_dropout": 0.1}}, {}, {}, "sft"),
        (DPO | {"dpo": {"preference_loss_weight": 0}}, {}, {}, "dpo.preference_loss_weight"),
        (DPO | {"dpo": {"sft_average_log_probs": True}}, {}, {}, "dpo.sft_average_log_probs would do nothing"),
        (DPO | {"dpo": NO_PREFERENCE | {"ref_policy_kl_penalty": 0.5}}, {}, {}, "dpo.ref_policy_kl_penalty would"),
        (DPO | {"dpo": NO_PREFERENCE | {"preference_average_log_probs": True}}, {}, {}, "dpo.preference_average"),
        ({"lora": {"r": 8}}, {}, {}, "lora.r would do nothing.*adapter_dim"),
        ({"lora": {"quantize_base": True}}, {}, {}, "lora.quantize_base"),
        ({"lora": {"rank": 8, "adapter_dim": 16}}, {}, {}, "lora.rank"),
        ({"training_type": "distillation"}, {}, {}, "distillation.teacher"),
        ({"min_learning_rate": 0.5}, {}, {}, "min_learning_rate"),
        ({"optimizer": "adam_with_flat_lr", "min_learning_rate": 1e-6}, {}, {}, "min_learning_rate"),
        ({"val_check_interval": 2.5}, {}, {}, "val_check_interval"),
        ({}, {"num_hard_negatives": 4}, {}, "num_hard_negatives"),
        ({}, {}, {"training_precision": "int8"}, "precision"),
        ({}, {}, {"prompt_template": "{prompt!r} {completion}"}, "^prompt_template"),
        ({}, {}, {"chat_prompt_template": str(ROOT / "README.md")}, "chat_prompt_template"),
        ({"learning_rate": float("nan")}, {}, {}, "learning_rate"),
        ({"epoch": 2}, {}, {}, "epoch"),
        ({}, {"tools": [{"function": {"name": "f"}}]}, {}, "function.description"),
    ],
)
def test_what_cannot_take_effect_is_refused_by_name(given, data, config, name):
    with pytest.raises((SpecError, ValidationError), match=name):
        translated(given, data, **config)


@pytest.mark.parametrize("kind", ["lora", "lora_merged", "all_weights"])
def test_the_translation_sets_nothing_that_the_spec_would_refuse(kind):
    cases = [given for given, _, _ in EFFECTS if kind != "all_weights" or "lora" not in given]
    for given, precision in itertools.product([*cases, DPO | {"dpo": NO_PREFERENCE}], ("bf16", "fp32", "fp8-mixed")):
        spec, notes = Spec().updated(translated(given | {"finetuning_type": kind}, training_precision=precision)), []
        teacher = given.get("distillation", {}).get("teacher")  # which the service adds
        check_settings(spec.updated({"distill.teacher": teacher}), notes.append)
        assert not spec.data.truncate and not [note for note in notes if "no effect" in note]


def test_every_hyperparameter_is_tried_and_documented():
    page = (ROOT / "docs/reference.md").read_text().partition("### Hyperparameters")[2].partition("\n### ")[0]
    names = set(Hyperparameters.model_fields)
    untried = names - {name for given, _, _ in EFFECTS for name in given}
    assert untried == {"p_tuning", "log_every_n_steps"}  # the last is the queue's
    for schema in Hyperparameters.model_json_schema()["$defs"].values():
        names |= set(schema["properties"])
    assert [name for name in (*names, *DatasetParameters.model_fields) if not re.search(f"[`.]{name}`", page)] == []


def test_what_is_stored_means_the_same_when_it_is_read_back():
    given = Hyperparameters.model_validate({"finetuning_type": "lora_merged", "lora": {"lora_attn_modules": ["q"]}})
    stored = given.resolved()
    assert Hyperparameters.model_validate_json(stored.model_dump_json()).resolved() == stored
    assert len({given.resolved().seed for _ in range(3)}) > 1
    assert stored.export == "merged" and "lora.lora_attn_modules" in next(translation_warnings(stored)).message
    keys = translate(stored, DatasetParameters(tools=[TOOL]), SimpleNamespace(**CONFIG))
    assert json.dumps(keys["data.tools"]) == json.dumps([{"type": "function"} | TOOL])


def test_a_job_trains_as_customizers_does(checkpoint, tmp_path):
    """Its steps, and its warm-up and validations, on a folder in its layout."""
    (tmp_path / "training").mkdir()
    rows = [
        {"prompt": f"{word} {n}", "completion": "net cash " * 20 * n or "fell"} for word in tiny.WORDS for n in (0, 1)
    ]
    write_rows(tmp_path / "training" / "rows.jsonl", rows)
    given = {"epochs": 2, "batch_size": 4, "learning_rate": 0.01, "warmup_steps": 4, "val_check_interval": 0.5}
    adapters = {"lora": {"adapter_dim": 4, "adapter_dropout": 0.1, "target_modules": ["*.layers.1.*.linear_qkv"]}}
    asked = translated(given | adapters, prompt_template="{prompt} {completion}", max_seq_length=256)
    spec = Spec().updated(asked, {"model.path": checkpoint("llama"), "data.path": tmp_path, "train.device": "cpu"})
    run = tunewright.train(spec, tmp_path / "run")
    assert run.events("start")[0]["rows"] == 22 and run.last_step == 12
    assert [event["lr"] for event in run.events("step")[:4]] == pytest.approx([0.0025, 0.005, 0.0075, 0.01])
    assert [event["step"] for event in run.events("validation")] == [0, 3, 6, 9, 12]
    tunewright.export(run, tmp_path / "peft", to="peft", step="best")
    assert json.loads((tmp_path / "peft" / "adapter_config.json").read_text())["lora_dropout"] == 0.1
    names = {
        name.split("layers.")[1].split(".lora")[0] for name in load_file(tmp_path / "peft/adapter_model.safetensors")
    }
    assert names == {f"1.self_attn.{letter}_proj" for letter in "qkv"}


@pytest.mark.parametrize("kind", ["Adam", "AdamW"])
def test_the_optimizers_are_torchs(checkpoint, text_file, tmp_path, kind):
    folder, common = checkpoint("llama"), ("method=full", "train.max_grad_norm=0", "train.schedule=constant")
    spec = tiny.spec_for(folder, text_file, *common, "train.batch_size=12", "train.epochs=2", "train.lr=1e-3")
    run = tunewright.train(spec.updated(f"train.optimizer={kind.lower()}", "train.warmup_steps=0"), tmp_path / "run")
    tunewright.export(run, tmp_path / "merged", to="merged", float32=True)

    stock, (rows, pack) = stock_model(folder), tiny.packer(folder, text_file)
    groups = [{"params": [weight], "weight_decay": 0.1 * (weight.dim() > 1)} for weight in stock.parameters()]
    optimizer, whole = getattr(torch.optim, kind)(groups, 1e-3, (0.9, 0.95)), pack(list(rows))
    for _ in range(2):
        optimizer.zero_grad()
        stock_loss(stock_logits(stock, whole), whole).backward()
        optimizer.step()
    assert_near(read_all(tmp_path / "merged"), dict(stock.named_parameters()))


def test_warm_up_in_steps_replaces_the_share():
    def rates(steps):
        train = TrainSpec(lr=1, schedule="constant", warmup=0.5, warmup_steps=steps)
        return [learning_rate(step, 4, train) for step in range(1, 5)]

    assert (rates(0), rates(4), rates(8)) == ([1] * 4, [0.25, 0.5, 0.75, 1], [0.125, 0.25, 0.375, 0.5])


@pytest.mark.parametrize(
    ("share", "steps"), [(0.25, [3, 6, 9, 11, 14]), (1, [11]), (0.01, list(range(1, 15))), (None, [])]
)
def test_validating_by_the_epoch(share, steps):
    validations = Validations.of(TrainSpec(validate_epochs=share, batch_size=2), 21, {})
    assert [step for step in range(1, 15) if validations.is_due(step)] == steps


@pytest.mark.parametrize(
    ("rule", "last"),
    [
        ({"patience_epochs": 2}, None),
        ({"patience_epochs": 2, "min_gain": 0.025}, None),  # three small gains make one
        ({"patience_epochs": 2, "min_gain": 0.1}, 30),
        ({"patience": 2, "min_gain": 0.025}, 20),
    ],
)
def test_small_gains_do_not_renew_patience(rule, last):
    losses = [(5, 3.0), *((10 + 5 * n, 2 - n / 100) for n in range(12))]
    so_far = (Validations(TrainSpec(**rule), 10, dict(losses[: n + 1])) for n in range(len(losses)))
    assert next((max(seen.losses) for seen in so_far if seen.out_of_patience), None) == last


@pytest.mark.parametrize(
    ("name", "target", "reached"),
    [
        ("llama", "*.layers.0.*.linear_qkv", "0.self_attn.q_proj 0.self_attn.k_proj 0.self_attn.v_proj"),
        ("llama", "megatron:*_proj", "0.self_attn.o_proj 1.self_attn.o_proj"),
        (
            "llama",
            "1.*_proj",
            "1.self_attn.q_proj 1.self_attn.k_proj 1.self_attn.v_proj 1.self_attn.o_proj "
            "1.mlp.gate_proj 1.mlp.up_proj 1.mlp.down_proj",
        ),
        ("llama", "decoder.layers.1.mlp.linear_fc1", "1.mlp.gate_proj 1.mlp.up_proj"),
        ("llama", "model.layers.1.*.down_proj", "1.mlp.down_proj"),
        ("phi3", "linear_qkv", "0.self_attn.qkv_proj 1.self_attn.qkv_proj"),
        ("phi3", "*.1.*.linear_fc*", "1.mlp.gate_up_proj 1.mlp.down_proj"),
        ("dense", "linear_proj", "3.mixer.o_proj"),
        (
            "dense",
            "megatron:*_proj",
            "0.mixer.in_proj 0.mixer.out_proj 2.mixer.in_proj 2.mixer.out_proj 3.mixer.o_proj",
        ),
        ("moe", "*.layers.1.*.linear_fc2", "1.mixer.experts.down_proj 1.mixer.shared_experts.down_proj"),
        ("moe", "shared_experts.linear_fc1", "1.mixer.shared_experts.up_proj 4.mixer.shared_experts.up_proj"),
    ],
)
def test_megatrons_targets(checkpoint, name, target, reached):
    spec = tiny.spec_for(checkpoint(name), "", f"lora.targets={target}")
    sites = lora.select(open_model(checkpoint(name), spec, tiny.CPU).lora_targets(), spec.lora)
    assert {site.name.split("layers.")[1] for site in sites} == set(reached.split())
    planned = read_shape(checkpoint(name) / "config.json", spec, print).trained_values(spec)
    assert planned == lora.count_values(sites, spec.lora) and tunewright.plan_training(spec, "1xH100").fits


def test_a_jobs_own_layout_replaces_the_configs_and_its_gpus_fill_whole_nodes():
    def placed(gpus, nodes, **layout):
        usual = {"training_type": "sft", "finetuning_type": "lora", "micro_batch_size": 1}
        option = TrainingOption(**usual, num_gpus=gpus, num_nodes=nodes, tensor_parallel_size=gpus)
        own = _with_own_layout(option, {f"parallel.{key}": value for key, value in layout.items()}, None)
        assert own.tensor_parallel_size == 1
        return own.num_gpus, own.num_nodes

    assert placed(4, 2, tp="1") == (4, 2) and placed(4, 2, processes="16") == (4, 4)
    assert placed(1, 1, processes="4") == (4, 1) and placed(2, 1, processes="32") == (8, 4)
    with pytest.raises(Invalid, match="9 GPUs cannot be spread evenly over 2 nodes"):
        placed(1, 1, processes="9")
    with pytest.raises(Invalid, match="can have 10000"):
        placed(1, 1, processes="9" * 400)
