"""A setting acts or is refused, by one rule, wherever a job starts."""

import json
import re
import shutil
from fnmatch import filter as matching

import pytest

import tunewright
from tunewright import Spec
from tunewright.benchmark.bench import write_workload
from tunewright.config.conditions import CONDITIONS
from tunewright.config.spec import settings
from tunewright.errors import SpecError
from tunewright.models import lora
from tunewright.models.registry import open_model
from tunewright.plan import validate
from tunewright.service.child_tasks import vet

from support import tiny
from support.outside import ROOT

# The first setting of each would do nothing beside the others.
IDLE = [
    "train.lr=0",
    "train.min_lr=1e-06 train.schedule=constant",
    "model.revision=main",
    "data.split_by=id",
    "lora.rank=8 method=full",
    "lora.dropout=0.1 method=full",
    "lora.init=earlier method=full",
    "full.language=false",
    "dpo.beta=0.5",
    "dpo.beta=0.5 objective=dpo dpo.preference_weight=0 dpo.sft_weight=1",
    "dpo.average_sft=true objective=dpo",
    "distill.ratio=0.1",
    "distill.revision=main objective=distill distill.teacher=/models/teacher",
    "model.init_std=0.1",
    "model.weights=fp8 method=full",
    "data.truncate=true objective=pretrain data.format=text train.max_steps=1",
    "train.decay=0.5",
    "train.warmup=0.5 train.warmup_steps=2",
    "train.save_every=5 train.save=false",
    "train.keep_checkpoints=5 train.save=false",
    "train.validate_every=5",
    "train.validate_epochs=0.5",
    "train.patience=2",
    "train.min_gain=0.1 data.validation=0.2",
    "train.mtp_depth=3 train.mtp_weight=0",
    "train.pack_tokens=512 data.packing=false",
    "train.matmul=nvfp4",
    "moe.bias_rate=0.1",
    "moe.capacity=1.1 objective=dpo",
]


def refusal(action):
    with pytest.raises(SpecError) as caught:
        action()
    return str(caught.value)


def cookbook(folder, model, rows, *steps, **keys):
    keys = {"WORKSPACE": "work", "HF_MODEL": model, "TRAIN_FILE": rows} | keys
    (folder / "config.env").write_text("".join(f'{key}="{value}"\n' for key, value in keys.items()))
    return tunewright.run_cookbook(folder / "config.env", *steps)


@pytest.mark.parametrize("given", IDLE)
def test_every_way_to_start_a_job_refuses_alike(checkpoint, text_file, tmp_path, given):
    model = checkpoint("moe")
    spec = Spec().updated({"model.path": model, "data.path": text_file}, *given.split())
    message = refusal(lambda: tunewright.train(spec, tmp_path / "run"))
    assert message.startswith(f"{given.split()[0]} ") and "would have no effect" in message
    assert refusal(lambda: tunewright.plan_training(spec, "H100")) == refusal(lambda: vet(spec)) == message
    if "split_by" not in given:  # which chooses the cookbook's test rows
        assert refusal(lambda: cookbook(tmp_path, model, text_file, SETTINGS=given)).endswith(message)
    assert not (tmp_path / "run").exists() and not (tmp_path / "work").exists()


@pytest.mark.parametrize(
    "given",
    [
        "train.mtp_depth=3",
        "parallel.reduce_dtype=bfloat16",
        "train.attention_dropout=0.1",
        "full.tower=true method=full",
    ],
)
def test_plan_and_train_refuse_what_the_model_or_the_processes_leave_idle(checkpoint, text_file, tmp_path, given):
    spec = tiny.spec_for(checkpoint("moe"), text_file, *given.split())
    message = refusal(lambda: tunewright.train(spec, tmp_path / "run"))
    assert (
        message.startswith(given.partition("=")[0])
        and refusal(lambda: tunewright.plan_training(spec, "H100")) == message
    )


def test_the_cookbook_refuses_its_own_idle_keys(checkpoint, text_file, tmp_path):
    assert "HF_REVISION would" in refusal(lambda: cookbook(tmp_path, checkpoint("moe"), text_file, HF_REVISION="v2"))
    mapping = "data.columns.prompt=q"
    assert "data.columns would" in refusal(lambda: cookbook(tmp_path, checkpoint("moe"), "", SETTINGS=mapping))


def test_the_cookbook_divides_its_rows_without_validation_and_gives_the_verdict(checkpoint, image_file, tmp_path):
    def result(name, given):
        keys = {"EXPERIMENT_NAME": name, "SETTINGS": f"train.device=cpu data.split_by=image {given}"}
        return cookbook(tmp_path, checkpoint("vision"), image_file, "dataprep", "train", **keys)

    assert result("plain", "")["verdict"] is None
    done = result("validated", "data.validation=0.2 train.lr=0.003")
    before, after = (event["loss"] for event in tunewright.Run(done["run"]).events("validation"))
    assert {"before": before, "after": after, "helped": True}.items() <= done["verdict"].items()


def test_the_table_names_real_settings_and_is_documented():
    page = (ROOT / "docs/reference.md").read_text().partition("## Settings")[2].partition("\n## ")[0]
    for pattern in (pattern for condition in CONDITIONS for pattern in condition.keys.split()):
        assert matching(settings(Spec()), pattern) and f"`{pattern}`" in page


@pytest.mark.parametrize("name", tunewright.recipes())
def test_a_recipe_takes_another_method_or_objective(name):
    changes = ["method=lora", "method=full", "model.init=checkpoint", "train.schedule=constant", "train.warmup_steps=3"]
    changes += [f"objective={one} data.path=rows.jsonl" for one in ("sft", "dpo", "distill distill.teacher=a/b")]
    for change in changes:
        validate.validated(tunewright.recipe(name, *change.split()), processes=1)
    assert "train.decay=0.5 is for" in refusal(
        lambda: validate.validated(tunewright.recipe(name, "train.schedule=linear", "train.decay=0.5"))
    )


def test_what_a_recipe_leaves_out_is_said_and_the_users_own_value_is_refused():
    spec = tunewright.recipe("super-vl-sft-h100", "method=lora")
    assert not spec.moe.bias_rate and spec.recipe.differences[-1].startswith("moe.bias_rate is left out")
    asked = tunewright.recipe("super-vl-sft-h100", "method=lora", "moe.bias_rate=0.001")
    assert refusal(lambda: validate.validated(asked)).startswith("moe.bias_rate=0.001")


def test_a_workload_takes_another_method(tmp_path):
    spec = write_workload("eighth", tmp_path, "method=full", "train.max_steps=4", "train.batch_size=1")
    assert validate.validated(spec).lora == Spec().lora


def test_a_runs_own_spec_starts_another(checkpoint, text_file, tmp_path):
    spec = tiny.spec_for(checkpoint("llama"), text_file, "data.packing=false", "train.max_steps=1")
    first = tunewright.train(spec, tmp_path / "first")
    again = Spec.load(first.path / "spec.yaml").updated({"model.revision": "0123456789" * 4})  # as from the hub
    assert tunewright.train(again, tmp_path / "second").events("step")[0]["loss"] == first.events("step")[0]["loss"]


def test_a_stored_run_keeps_its_idle_settings_but_takes_no_new_one(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/stored_runs/format-1", tmp_path / "copy"))
    run = tunewright.Run("run")
    idle = "full.tower=true train.decay=0.5 model.revision=main train.min_gain=0.1 parallel.overlap=false"
    (run.path / "spec.yaml").write_text(run.spec.updated(*idle.split()).to_yaml())
    tunewright.export(run, "adapter", to="peft")
    assert tunewright.evaluate(run, "rows.jsonl", max_new_tokens=8)["step"] == 2
    assert "min_gain=0.2" in refusal(
        lambda: tunewright.train(run.spec.updated("train.min_gain=0.2"), "run", resume=True)
    )
    assert tunewright.train(run.spec, "run", resume=True).last_step == 4


def test_a_wildcard_means_the_checkpoints_names(checkpoint):
    spec = tiny.spec_for(checkpoint("llama"), "", "lora.targets=*_proj")
    targets = lora.select(open_model(checkpoint("llama"), spec, tiny.CPU).lora_targets(), spec.lora)
    names = {target.name.rpartition(".")[2].removesuffix("_proj") for target in targets}
    assert (len(targets), names) == (14, {"q", "k", "v", "o", "gate", "up", "down"})


@pytest.mark.parametrize("trained", ["megatron:*_proj", "*_proj"])
def test_a_run_resumes_with_the_adapters_that_its_wildcard_gave_it(checkpoint, text_file, tmp_path, trained):
    spec = tiny.spec_for(checkpoint("llama"), text_file, f"lora.targets={trained}", "train.save_every=1")
    run = tunewright.train(spec, tmp_path / "run")
    losses, file = [event["loss"] for event in run.events("step")], run.path / "spec.yaml"
    file.write_text(re.sub("megatron:(.*)", r"'\1'", file.read_text()))  # as release 0.1.0 wrote it
    inputs = json.loads((run.path / "inputs.json").read_text())
    (run.path / "inputs.json").write_text(json.dumps({k: inputs[k] for k in inputs.keys() - {"settings", "checksum"}}))
    shutil.rmtree(run.path / "iter_0000003")
    (run.path / "latest_checkpointed_iteration.txt").write_text("2")
    tunewright.train(spec.updated("lora.targets=*_proj"), run.path, resume=True)
    assert run.events("resume") and [event["loss"] for event in run.events("step")] == pytest.approx(losses)
    assert run.spec.lora.targets == (trained,)
