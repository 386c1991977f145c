"""`config.env` is read as bash reads it, and never run."""

import shutil
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tunewright.cookbook.config import DEFAULTS, ShellAssignments, read_config
from tunewright.cookbook.experiment import choose_layout
from tunewright.errors import SpecError

from support.outside import ROOT, shared
from support.workspace import configure

ENVIRONMENT = {"HOME": "/home/someone", "SET": "a b", "EMPTY": ""}
plain = st.sampled_from(
    ["x", "/", "#", "=", "é", "*", "$SET/", "${SET}", "$EMPTY.", "${A:-d}", "${EMPTY-d}", "\\$", "$/"]
)
inner = plain | st.sampled_from([" ", "'", '\\"', "\\n", "\\\\", ";", "\n", "~", "${NO:-$SET x}", "${SET:-$NO}"])
quoted = st.lists(inner).map(lambda pieces: f'"{"".join(pieces)}"')
literal = st.text('x $`"\\#\n(').map("'{}'".format)
words = st.lists(plain | quoted | literal | st.sampled_from(["\\ ", "\\\n", "${NO:-~/x}"]), max_size=4).map("".join)
lines = st.tuples(
    st.sampled_from(["", "export ", "  ", "# it's a note\n", "\n"]),
    st.sampled_from("ABC"),
    st.sampled_from(["=", "=~/"]),
    words,
    st.sampled_from(["\n", "  # a note\n", "; ", " \n"]),
).map("".join)


@given(st.lists(lines, max_size=4), st.sampled_from(["\n", "\r\n"]), st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))
def test_values_are_those_that_bash_gives(tmp_path_factory, lines, ending, encoding):
    text, file = "".join(lines), tmp_path_factory.getbasetemp() / "config.env"
    file.write_bytes(text.replace("\n", ending).encode(encoding))
    script = f'{text}\nprintf "%s\\0" "$A" "$B" "$C"'
    printed = subprocess.run(["bash", "--norc", "-c", script], env=ENVIRONMENT, capture_output=True, check=True).stdout
    values = ShellAssignments(file, ENVIRONMENT).values
    assert [values.get(name, "") for name in "ABC"] == printed.decode().split("\0")[:3]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("HF_TOKEN=$(echo hf_secret > ran)", "line 2: .*never commands"),
        ('HF_TOKEN="`echo hf_secret > ran`"', "line 2: .*never commands"),
        ("HF_TOKEN=hf_secret touch ran", "line 2: expected NAME=value"),
        ("HF_TOKEN=hf_secret>ran", "line 2: .*never commands"),
        ("HF_TOKEN = hf_secret", "line 2: expected NAME=value"),
        ('HF_TOKEN="hf_secret', "never closed"),
        ("source hf_secret.env", "line 2: expected NAME=value"),
        ("MODEL_DIR=$WORKSPCE/model", r"\$WORKSPCE is not set"),
        ("A=xx\n" + "A=$A$A\n" * 40, "longer than the limit"),
        ("A=" + "${B:-" * 5000, "nested too deeply"),
        ("HF_TOKEN=$hf_secret", "is not set"),
        ("DATA_MODE=official TRAIN_FILE=a.csv", "Remove one"),
        ("SETTINGS=data.validation=owner/name", "uses no network"),
        ("MAX_STEP=3", "Did you mean MAX_STEPS"),
        ("EPOCHS=1.5", "EPOCHS must be a whole number"),
        ("EXPERIMENT_NAME=../other", "no slash"),
        ("WORKSPACE=/path/to/workspace", "set WORKSPACE"),
        ("DATA_MODE=strict", "cookbook or official"),
        ("SETTINGS=data.path=rows.jsonl", "Use HF_MODEL and TRAIN_FILE"),
    ],
    ids=lambda value: value[:30],
)
def test_a_mistake_is_named_and_nothing_is_run_or_revealed(tmp_path, monkeypatch, line, message):
    monkeypatch.chdir(tmp_path)
    (file := tmp_path / "config.env").write_text(f"WORKSPACE=work\n{line}\n")
    with pytest.raises(SpecError, match=message) as refusal:
        read_config(file)
    assert "hf_secret" not in str(refusal.value) and list(tmp_path.iterdir()) == [file]


def test_keys_become_the_cookbooks_settings(tmp_path):
    lines = [
        "ROOT=here",
        "WORKSPACE=$ROOT/space",
        "EPOCHS=2",
        "MAX_STEPS=",
        "TRAIN_FILE=data/a.csv",
        "TEST_FILE=org/set",
    ]
    (file := tmp_path / "config.env").write_text("\n".join([*lines, "SETTINGS='lora.rank=8 train.lr=2e-4'"]))
    config = read_config(file)
    assert (config.run.path, config.model_dir) == (
        tmp_path / "here/space/trained/finance-lora",
        tmp_path / "here/space/model",
    )
    assert (config.source_path("TRAIN_FILE"), config.source_path("TEST_FILE")) == (tmp_path / "data/a.csv", None)
    train = config.spec.train
    assert (train.epochs, train.max_steps, train.batch_size, train.lr, config.spec.lora.rank) == (2, None, 16, 2e-4, 8)


@pytest.mark.parametrize(
    ("gpus", "keys", "settings", "note"),
    [
        (8, {}, {"processes": 8, "tp": 2, "pp": 1, "ep": 8}, None),
        (8, {"GPUS_PER_NODE": 4, "TRAIN_EP": 4}, {"processes": 4, "tp": 2, "pp": 1, "ep": 4}, None),
        (4, {}, {"processes": 4}, "uses 4 GPUs, in the layout that the planner chooses"),
        (1, {}, {"processes": 1}, "uses one GPU."),
        (8, {"TRAIN_EP": 3}, {"processes": 8}, "cannot work here"),
        (8, {"SETTINGS": "parallel.cp=2"}, {"processes": 8}, "SETTINGS wins"),
        (8, {"SETTINGS": "parallel.processes=1"}, {"processes": 1}, "uses one GPU."),
        (8, dict.fromkeys(["GPUS_PER_NODE", "TRAIN_TP", "TRAIN_PP", "TRAIN_EP"], ""), {"processes": 1}, None),
    ],
)
def test_the_files_layout_is_used_if_it_can_be(checkpoint, tmp_path, monkeypatch, caplog, gpus, keys, settings, note):
    monkeypatch.setattr("torch.cuda.device_count", lambda: gpus)
    layout = choose_layout(read_config(configure(tmp_path, HF_MODEL=checkpoint("even_vision"), **keys)))
    assert layout == {f"parallel.{key}": value for key, value in settings.items()}
    said = " ".join(record.getMessage() for record in caplog.records if record.name == "tunewright")
    assert note in said if note else not said


def test_two_stages_of_super_vl_hold_38_and_50_layers(checkpoint, tmp_path, monkeypatch):
    def stages(model, **keys):
        keys = {"HF_MODEL": model, "TRAIN_TP": 2, "TRAIN_PP": 2, "TRAIN_EP": 4} | keys
        layout = choose_layout(read_config(configure(tmp_path, **keys)))
        assert layout["parallel.pp"] == keys["TRAIN_PP"]
        return layout.get("parallel.stages")

    monkeypatch.setattr("torch.cuda.device_count", lambda: 8)
    (whole := tmp_path / "whole").mkdir()
    shutil.copy(shared("reference/configs/nemotron-3.5-super-vl-120b-a12b.reconstructed.json"), whole / "config.json")
    assert stages(whole) == (38, 50)
    assert (
        stages(whole, TRAIN_PP=1) is stages(whole, TRAIN_PP=4, TRAIN_EP=2) is stages(checkpoint("even_vision")) is None
    )


def test_the_guide_explains_every_key():
    guide = (ROOT / "docs/recipes.md").read_text()
    assert [key for key in DEFAULTS if f"`{key}`" not in guide] == []
