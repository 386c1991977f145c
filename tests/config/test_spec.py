import subprocess
import sys

import pytest

import tunewright
from tunewright import Spec
from tunewright.config.hub import locate
from tunewright.config.spec import settings
from tunewright.errors import ModelError, SpecError

from support.outside import ROOT


def test_defaults_are_the_cookbooks():
    lora, train = Spec().lora, Spec().train
    assert (lora.rank, lora.alpha, lora.experts, Spec().data.max_length) == (32, 32, "auto", 4096)
    assert (train.lr, train.warmup, train.schedule, train.batch_size) == (1e-4, 0.1, "cosine", 16)
    assert (train.beta2, train.weight_decay) == (0.95, 0.1)


@pytest.mark.parametrize(
    ("changes", "key", "value"),
    [
        (["train.lr=1", {"train": {"lr": 2}}, "train.lr=3e-4"], "train.lr", 3e-4),
        (["lora.targets=q_proj, v_proj"], "lora.targets", ("q_proj", "v_proj")),
        (["lora.targets=[q_proj,v_proj]"], "lora.targets", ("q_proj", "v_proj")),
        (["lora.experts=none"], "lora.experts", "none"),
        (["data.path=007"], "data.path", "007"),
        (["data.path=a=b: c.jsonl"], "data.path", "a=b: c.jsonl"),
        (["data.validation=0.1"], "data.validation", 0.1),
        (["data.validation=0"], "data.validation", 0),
        (["data.validation=held.jsonl"], "data.validation", "held.jsonl"),
        (["data.packing=False"], "data.packing", False),
        (["train.max_steps=3", "train.max_steps=null"], "train.max_steps", None),
        (["train.matmul_exceptions={last:2: bf16}"], "train.matmul_exceptions", {"last:2": "bf16"}),
        (["train.matmul_exceptions.mtp=fp8"], "train.matmul_exceptions", {"mtp": "fp8"}),
        (["parallel.processes=1"], "parallel.processes", 1),
        (["data.image_processor.size.longest_edge=512"], "data.image_processor", {"size": {"longest_edge": 512}}),
    ],
)
def test_settings_are_read_and_survive_yaml(changes, key, value, tmp_path):
    spec = Spec().updated(*changes)
    assert settings(spec)[key] == value
    (tmp_path / "spec.yaml").write_text(spec.to_yaml())
    assert Spec.load(tmp_path / "spec.yaml") == spec


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("lora.rnak=8", "Did you mean lora.rank"),
        ("lr=8", "Did you mean train.lr"),
        ("train=8", "Unknown setting 'train'"),
        ("train.lr", "KEY=VALUE"),
        ("train.lr=nan", "train.lr=nan.*finite"),
        ("lora.rank=0", "lora.rank=0.*greater than or equal to 1"),
        ("model.weights=int4", "auto.*nvfp4"),
        ("data.validation=1.5", "share"),
        ("parallel.tp=0", "parallel.tp=0"),
        ("train.matmul_exceptions={last:0: bf16}", "last:0.*at least 1"),
        ("train.matmul_exceptions={mtp: int4}", "int4.*nvfp4"),
        ("method=dora", "'lora'"),
        ("lora.targets=[a", "brackets"),
    ],
)
def test_a_bad_setting_is_named(change, message):
    with pytest.raises(SpecError, match=message):
        Spec().updated(change)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_yaml_as_people_save_it(tmp_path, encoding):
    (tmp_path / "job.yaml").write_bytes("# née\r\nlora:\r\ntrain:\r\n  lr: 2e-4\r\nlora.rank: 8\r\n".encode(encoding))
    assert Spec.load(tmp_path / "job.yaml") == Spec().updated("train.lr=0.0002", "lora.rank=8")


@pytest.mark.parametrize(("text", "message"), [("format_version: 2", "Upgrade"), ("- a", "settings"), ("a: [", "YAML")])
def test_a_bad_yaml_file_is_named(tmp_path, text, message):
    (tmp_path / "job.yaml").write_text(text)
    with pytest.raises(SpecError, match=message):
        Spec.load(tmp_path / "job.yaml")


def test_a_mistyped_folder_is_not_looked_for_on_the_hub(tmp_path):
    with pytest.raises(ModelError, match="is not a folder"):
        locate(Spec().updated({"model.path": tmp_path / "absent"}).model, weights=False)


def test_every_setting_is_documented():
    page = (ROOT / "docs" / "reference.md").read_text()
    assert [key for key in settings(Spec()) if f"`{key}`" not in page] == []


def test_the_public_names_are_what_they_seem():
    assert all(callable(getattr(tunewright, name)) for name in tunewright.__all__)


def test_the_command_starts_without_torch():
    code = "import sys, tunewright.cli; sys.exit('torch' in sys.modules or 'transformers' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train: {lr: 0.5}\nlora: {rank: 4}\ntrain: {patience: 3}", "line 3: the key train is repeated"),
        ("train:\n  lr: 0.5\n  lr: 0.1", "line 3: the key lr is repeated"),
        ("train: {lr: 0.5}\n---\ntrain: {patience: 3}", "2 YAML documents"),
        ("train.lr: 0.5\ntrain: {lr: 0.1}", "gives train.lr twice"),
        ("data.columns.prompt: a\ndata: {columns: {completion: b}}", "gives data.columns twice"),
        ("lora: &a {rank: 4}\ntrain:\n  <<: *a\n  <<: *a", "the key << is repeated"),
        ("method: qlora", "model.weights=nvfp4"),
    ],
)
def test_a_config_loses_no_setting_silently(tmp_path, text, message):
    (file := tmp_path / "spec.yaml").write_text(text)
    with pytest.raises(SpecError, match=message):
        Spec.load(file)
    file.write_text("---\ntrain: {lr: 0.5}\n---\n")
    assert Spec.load(file).train.lr == 0.5
