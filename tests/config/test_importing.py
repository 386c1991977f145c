"""Importing configs. Their keys and defaults are checked against the source of Axolotl and of LLaMA-Factory."""

import ast
import dataclasses
import json
import shutil
from fnmatch import filter as matching
from pathlib import Path

import peft
import pytest
import torch
import transformers
import trl
import yaml
from typer.testing import CliRunner

import tunewright
from tunewright import Spec
from tunewright.cli import app
from tunewright.config import importing
from tunewright.config.other_tools import tables
from tunewright.config.spec import settings
from tunewright.cookbook.rows import write_rows
from tunewright.errors import SpecError
from tunewright.training.optimizer import learning_rate

from support.clients import installed
from support.outside import command

HERE = Path(__file__).with_name("other_tools")
AXOLOTL = {"base_model": "model", "adapter": "lora", "learning_rate": 0.01}
FACTORY = {"model_name_or_path": "model", "stage": "sft"}


def fields_in(*files):
    """Each field of the files' classes, with its default where that is a constant."""
    found = {}
    for node in (node for file in files for node in ast.walk(ast.parse(file.read_bytes()))):
        for one in node.body if isinstance(node, ast.ClassDef) else ():
            if isinstance(one, ast.AnnAssign):
                options = {word.arg: word.value for word in getattr(one.value, "keywords", ())}
                found.setdefault(one.target.id, getattr(options.get("default", one.value), "value", None))
                found |= {options["alias"].value: None} if "alias" in options else {}
    return found


@pytest.fixture(scope="module")
def theirs():
    axolotl, factory = installed("axolotl", "0.19.0") / "axolotl", installed("llamafactory", "0.9.5") / "llamafactory"
    trainer = {one.name: one.default for one in dataclasses.fields(transformers.Seq2SeqTrainingArguments)}
    schemas = sorted(axolotl.glob("utils/schemas/*.py"))
    return {
        "axolotl": fields_in(*schemas, *axolotl.glob("integrations/*/args.py")),
        # transformers 4, which LLaMA-Factory also runs on, has warmup_ratio
        "llama_factory": {"warmup_ratio": 0} | fields_in(*sorted(factory.glob("hparams/*_args.py"))) | trainer,
        "dataset_info": fields_in(factory / "data/parser.py"),
    }


@pytest.fixture
def project(checkpoint, tmp_path, monkeypatch):
    """A user's folder, with the configs, a model and twelve rows for each data set."""
    shutil.copytree(HERE, tmp_path, dirs_exist_ok=True)
    (tmp_path / "model").symlink_to(checkpoint("llama"))
    monkeypatch.chdir(tmp_path)
    asked = [f"revenue in {year}" for year in range(12)]
    turns = [[{"from": "human", "value": text}, {"from": "gpt", "value": "rose"}] for text in asked]
    write_rows(tmp_path / "data/chats.jsonl", [{"dialogue": one} for one in turns])
    write_rows(tmp_path / "data/conversations.jsonl", [{"conversations": one} for one in turns])
    write_rows(tmp_path / "data/pairs.jsonl", [{"ask": text, "good": "rose", "bad": "fell"} for text in asked])
    rows = [{"instruction": f"cost {text}", "input": "", "output": "fell"} for text in asked]
    (tmp_path / "data/instructions.json").write_text(json.dumps(rows))
    return tmp_path


@pytest.fixture
def convert(tmp_path):
    def convert(config, **options):
        (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
        return tunewright.import_config(tmp_path / "config.yaml", **options)

    return convert


def statuses(imported):
    return {key.key: key.status for key in imported.keys}


def test_the_keys_and_defaults_are_the_tools_own(theirs):
    for tool, defaults in (
        ("axolotl", importing.AXOLOTL_DEFAULTS),
        ("llama_factory", importing.LLAMA_FACTORY_DEFAULTS),
    ):
        assert yaml.safe_load((HERE / f"{tool}.yaml").read_text()).keys() <= theirs[tool].keys()
        stated = {key: theirs[tool][key] for key in defaults if theirs[tool][key] is not None}
        assert len(stated) > 5 and stated.items() <= defaults.items()
    known = {name for fields in theirs.values() for name in fields}
    kinds = trl.SFTConfig, trl.GRPOConfig, trl.ModelConfig, peft.LoraConfig
    known |= {one.name for kind in kinds for one in dataclasses.fields(kind)}
    lists = [keys for name, table in tables().items() for keys in (table if name == "only" else table.values())]
    names = {key.removeprefix("dataset.").removeprefix("tags.") for one in lists for key in one.split()}
    names = {name.removeprefix("trl.").split(".")[0] for name in names}
    assert {name for name in names if not matching(known, name)} == {"max_seq_length"}  # Unsloth's, and once TRL's


@pytest.mark.parametrize("tool", ["axolotl", "llama_factory"])
@pytest.mark.parametrize("value", [None, False, 0, 1, 0.5])
def test_no_key_that_a_tool_has_is_dropped(theirs, convert, tool, value):
    config = dict.fromkeys([*theirs[tool], "a_later_key"], value) | (AXOLOTL if tool == "axolotl" else FACTORY)
    config.pop("base_model" if tool == "llama_factory" else "model_name_or_path", None)
    imported = convert(config)
    assert [key.key for key in imported.keys] == sorted(config)
    assert all(key.settings if key.status == "carried over" else key.note for key in imported.keys)
    assert [key for key in imported.keys if not key.settings.items() <= imported.settings.items()] == []


@pytest.mark.parametrize("config", [AXOLOTL | {"peft_use_dora": True}, FACTORY | {"use_dora": True}])
def test_dora_is_carried_over(convert, config):
    assert convert(config).spec.lora.dora


def test_an_axolotl_config_is_printed_and_trains(project):
    done = command("import", "axolotl.yaml")
    assert done.returncode == 0 and "not-to-be-printed" not in done.stdout + done.stderr
    assert [key for key in yaml.safe_load(Path("axolotl.yaml").read_text()) if key not in done.stderr] == []
    unsupported = done.stderr.partition("Unsupported (6):")[2]
    assert all(key in unsupported and key in done.stdout for key in ("train_on_inputs", "special_tokens.eos_token"))

    Path("spec.yaml").write_text(done.stdout)
    run = tunewright.train(Spec.load("spec.yaml"), "run")
    assert [step["rows"] for step in run.events("step")] == [6, 3, 6, 3]  # of nine rows, in two epochs
    losses = [event["loss"] for event in run.events("validation")]
    assert len(losses) == 5 and losses[-1] < losses[0] and run.spec.model.weights == "nvfp4"


def test_a_llama_factory_config_trains_on_all_its_datasets(project):
    printed = CliRunner().invoke(app, ["import", "llama_factory.yaml", "--json", "--gpus", "2"]).stdout
    result = json.loads(printed)
    unsupported = [key["key"] for key in result["keys"] if key["status"] == "unsupported"]
    assert unsupported == ["loraplus_lr_ratio", "max_samples"] and "not-to-be-printed" not in printed
    run = tunewright.train(Spec().updated(result["settings"]), "run")
    assert [step["rows"] for step in run.events("step")] == [16, 2, 16, 2]
    assert run.spec.data.path == f"{project}/data/instructions.json + {project}/data/conversations.jsonl"
    assert run.events("validation")[-1]["loss"] < run.events("validation")[0]["loss"]


CHATS = {"datasets": [{"path": "data/chats.jsonl", "type": "chat_template", "field_messages": "dialogue"}]}
PAIRS = {"path": "data/pairs.jsonl", "type": {"field_prompt": "ask", "field_chosen": "good", "field_rejected": "bad"}}


@pytest.mark.parametrize(
    ("config", "field"),
    [
        (FACTORY | {"stage": "dpo", "dataset": "pairs", "pref_beta": 0.2, "pref_ftx": 0.1}, "reward_margin"),
        (FACTORY | {"finetuning_type": "full", "dataset": "instructions", "lora_rank": 4, "eval_steps": 1}, "loss"),
        (AXOLOTL | {"rl": "dpo", "datasets": [PAIRS], "rl_beta": 0.2}, "reward_margin"),
        (AXOLOTL | CHATS | {"sample_packing": True, "num_epochs": 3, "sequence_len": 128}, "samples"),
        (AXOLOTL | {"pretraining_dataset": [{"path": "data/pairs.jsonl", "text_column": "ask"}]}, "samples"),
    ],
)
def test_other_kinds_of_job_train(project, convert, config, field):
    imported = convert(config | {"max_steps": 2})
    assert "unsupported" not in statuses(imported).values()
    steps = tunewright.train(imported.spec, "run").events("step")
    assert len(steps) == 2 and field in steps[-1]


def test_axolotls_grpo_trains_with_its_reward_and_counts_prompts(project, convert):
    Path("mine").mkdir()
    Path("mine/rewards.py").write_text("def short(completions, **_):\n    return [-len(str(x)) for x in completions]")
    own = {"reward_funcs": ["mine.rewards.short"], "num_generations": 4, "max_completion_length": 5, "beta": 0.01}
    own |= {"loss_type": "dr_grpo", "scale_rewards": False, "use_vllm": True, "num_iterations": 1, "epsilon": 0.2}
    config = AXOLOTL | CHATS | {"rl": "grpo", "trl": own, "micro_batch_size": 6, "max_steps": 1}
    imported = convert(config, gpus=2)
    assert "unsupported" not in statuses(imported).values()
    grpo = imported.spec.grpo
    assert (grpo.loss, grpo.scale_rewards, grpo.beta, grpo.max_new_tokens) == ("dr_grpo", "none", 0.01, 5)
    (step,) = tunewright.train(imported.spec, "run").events("step")
    assert step["rows"] == 3 and step["reward"] < 0 and step["sampled_tokens"] <= 12 * 5

    lacking = {"reward_funcs": ["org/judge"], "loss_type": "sapo", "num_iterations": 2, "top_p": 0.9}
    imported = convert(config | {"trl": lacking, "rl_beta": 0.3})
    assert {statuses(imported)[f"trl.{key}"] for key in lacking} == {"unsupported"} and imported.spec.grpo.beta == 0.3
    with pytest.raises(SpecError, match="'org/judge' is not a metric"):
        tunewright.train(imported.spec, "other")


@pytest.mark.parametrize(
    ("config", "ours"),
    [
        ({"base_model": "m"}, {"method": "full", "data.max_length": 512, "train.batch_size": 8, "train.warmup": 0.03}),
        (FACTORY, {"lora.rank": 8, "lora.alpha": 16, "train.epochs": 3, "train.lr": 5e-5, "train.schedule": "linear"}),
        (FACTORY, {"train.batch_size": 64, "train.warmup_steps": 0, "train.weight_decay": 0, "train.beta2": 0.999}),
        (AXOLOTL | {"micro_batch_size": 3, "tensor_parallel_size": 2}, {"train.batch_size": 12}),
        (AXOLOTL | {"micro_batch_size": 2, "batch_size": 6}, {"train.batch_size": 48}),
        (AXOLOTL | {"num_epochs": 1, "max_steps": 50}, {"train.epochs": None, "train.max_steps": 50}),
        (
            AXOLOTL | {"micro_batch_size": "2", "load_in_4bit": "false"},
            {"train.batch_size": 16, "model.weights": "auto"},
        ),
        (FACTORY | {"val_size": 0.1, "eval_strategy": "no", "eval_steps": 5}, {"train.validate_every": 0}),
        (FACTORY | {"max_steps": -1}, {"train.epochs": 3, "train.max_steps": None}),
        (AXOLOTL | {"warmup_steps": 0, "warmup_ratio": 0.2}, {"train.warmup_steps": 0}),
        (AXOLOTL | {"val_set_size": 0.1, "eval_steps": 0.25, "num_epochs": 2}, {"train.validate_epochs": 0.5}),
        (FACTORY | {"save_steps": 0.1, "max_steps": 70}, {"train.save_every": 7}),
        (FACTORY | {"quantization_bit": 8, "bf16": False}, {"model.weights": "fp8", "train.dtype": "float32"}),
        (FACTORY | {"lora_target": "q_proj,v_proj"}, {"lora.targets": ("q_proj", "v_proj")}),
        (
            AXOLOTL | {"val_set_size": 0, "test_datasets": [{"path": "a/b", "name": "en", "revision": "v1"}]},
            {"data.validation": "a/b@v1:en/test"},
        ),
        (
            AXOLOTL | {"datasets": [{"path": "json", "data_files": ["a.json", "b.json"]}]},
            {"data.path": "a.json + b.json"},
        ),
        (
            FACTORY | {"stage": "pt", "dataset": "on_the_hub", "dataset_dir": str(HERE / "data"), "max_steps": 9},
            {"data.path": "owner/name:en/train", "data.columns": {"text": "body"}},
        ),
    ],
)
def test_what_a_config_means_on_eight_gpus(convert, config, ours):
    imported = convert(config, gpus=8)
    assert {key: settings(imported.spec)[key] for key in ours} == ours
    assert "unsupported" not in statuses(imported).values()
    assert Spec().updated(yaml.safe_load(imported.to_yaml())) == imported.spec


@pytest.mark.parametrize("alpha", [None, 24])
@pytest.mark.parametrize("rslora", [False, True])
def test_the_adapters_scale_is_pefts(convert, alpha, rslora):
    lora = peft.LoraConfig(r=6, lora_alpha=alpha or 12, use_rslora=rslora, target_modules=["0"])
    layer = peft.inject_adapter_in_model(lora, torch.nn.Sequential(torch.nn.Linear(8, 8)))[0]
    imported = convert(FACTORY | {"lora_rank": 6, "lora_alpha": alpha, "use_rslora": rslora})
    assert imported.spec.lora.scale == pytest.approx(layer.scaling["default"])


@pytest.mark.parametrize("schedule", ["linear", "cosine", "constant", "constant_with_warmup"])
@pytest.mark.parametrize("warmup", [0, 0.1, 30])
def test_the_learning_rate_follows_transformers(convert, schedule, warmup):
    """transformers counts steps from 0, so it may be one step behind."""
    config = {"lr_scheduler_type": schedule, "warmup_steps": warmup, "learning_rate": 1.0}
    train, optimizer = convert(FACTORY | config).spec.train, torch.optim.SGD([torch.zeros(1)], 1.0)
    warmup_steps = transformers.TrainingArguments.get_warmup_steps(type("Arguments", (), config), 200)
    (rate,) = transformers.get_scheduler(schedule, optimizer, warmup_steps, 200).lr_lambdas
    assert [learning_rate(step, 200, train) for step in range(1, 201)] == pytest.approx(
        list(map(rate, range(1, 201))), abs=0.01
    )


@pytest.mark.parametrize(
    ("config", "key"),
    [
        (FACTORY | {"train_on_prompt": True}, "train_on_prompt"),
        (FACTORY | {"num_train_epochs": 1.5}, "num_train_epochs"),
        (FACTORY | {"dataset": "a", "dataset_dir": "nowhere"}, "dataset"),
        (FACTORY | {"dataset": "instructions,absent", "dataset_dir": str(HERE / "data")}, "dataset[absent]"),
        (FACTORY | {"dataset": "instructions,pairs", "dataset_dir": str(HERE / "data")}, "dataset[pairs].file_name"),
        (AXOLOTL | {"val_set_size": 200}, "val_set_size"),
        (AXOLOTL | {"optimizer": "schedule_free_adamw"}, "optimizer"),
        (AXOLOTL | {"chat_template": "chatml"}, "chat_template"),
        (AXOLOTL | {"shuffle_merged_datasets": False}, "shuffle_merged_datasets"),
        (AXOLOTL | {"lora_target_modules": r"layers\.\d+\.(q|v)_proj"}, "lora_target_modules"),
        (AXOLOTL | {"datasets": [{"path": "a/b", "split": "train[:10%]"}]}, "datasets[0].split"),
        (
            AXOLOTL | {"datasets": [{"path": "a/b", "roles_to_train": ["user", "assistant"]}]},
            "datasets[0].roles_to_train",
        ),
        (AXOLOTL | {"datasets": [{"path": "s3://bucket/rows"}]}, "datasets[0].path"),
        (AXOLOTL | {"plugins": ["axolotl.integrations.kd.KDPlugin"]}, "plugins[0]"),
    ],
)
def test_what_would_train_differently_is_unsupported(convert, config, key):
    imported = convert(config)
    assert statuses(imported)[key] == "unsupported" and f"# Unsupported: {key}\n" in imported.to_yaml()


@pytest.mark.parametrize(
    "config",
    [AXOLOTL | {"rl": "kto"}, FACTORY | {"finetuning_type": "freeze"}, FACTORY | {"stage": "dpo", "pref_loss": "orpo"}],
)
def test_a_job_that_we_lack_does_not_become_another(convert, config):
    with pytest.raises(SpecError, match=r"(kto|freeze|orpo): should be"):
        Spec().updated(yaml.safe_load(convert(config).to_yaml()))


@pytest.mark.parametrize(
    ("config", "message"),
    [({"train": {"lr": 1}}, "not a config of Axolotl"), (AXOLOTL | {"micro_batch_size": "two"}, "should be a number")],
)
def test_a_bad_config_is_refused(convert, config, message):
    with pytest.raises(SpecError, match=message):
        convert(config)


def test_a_repeated_key_has_the_value_that_axolotl_gives_it(tmp_path):
    (file := tmp_path / "config.yaml").write_text(yaml.safe_dump(AXOLOTL) + "lora_r: 4\nlora_r: 8\n")
    assert tunewright.import_config(file).spec.lora.rank == yaml.safe_load(file.read_text())["lora_r"] == 8


@pytest.mark.parametrize("count", [1, 2])
def test_completion_rows_train_on_their_text_whatever_else_they_have(project, convert, count):
    write_rows(project / "both.jsonl", [{"instruction": "cost", "output": "fell", "text": "cash rose"}])
    imported = convert(AXOLOTL | {"datasets": [{"path": "both.jsonl", "type": "completion"} for _ in range(count)]})
    shown = [" ".join(text for text, _ in row.pieces) for row in tunewright.show_data(imported.spec)]
    assert len(shown) == count and all("rose" in text and "fell" not in text for text in shown)


@pytest.mark.parametrize(
    ("entry", "path"),
    [
        ({"data_files": {"train": "a.jsonl", "test": "b.jsonl"}}, "a.jsonl"),
        ({"data_files": {"train": "a.jsonl", "more": ["b.jsonl", "c.jsonl"]}, "split": "more"}, "b.jsonl + c.jsonl"),
        ({"data_files": {"test": "b.jsonl"}}, ""),
        ({"data_files": [{"split": "train", "path": "a.jsonl"}]}, ""),
    ],
)
def test_data_files_by_split_give_the_split_or_are_refused(convert, entry, path):
    imported = convert(AXOLOTL | {"datasets": [{"path": "json"} | entry]})
    assert imported.spec.data.path == path
    assert statuses(imported)["datasets[0].data_files"] == ("carried over" if path else "unsupported")
