"""What a stranger's rows, chat template and model folder cannot do."""

import base64
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from safetensors.torch import load_file

import tunewright
from tunewright import Spec
from tunewright.cookbook.rows import write_rows
from tunewright.data import sandbox
from tunewright.data.columns import Columns
from tunewright.data.dataset import fingerprint
from tunewright.data.encoder import Encoder
from tunewright.data.files import ConfinedFolder
from tunewright.data.images import image_file, resolve_image
from tunewright.data.schemas import parse_row
from tunewright.errors import DataError, ModelError, TunewrightError

from support import tiny
from support.outside import SMOL_LM, SMOL_VLM, hub_model


def pictured(image):
    return {"prompt": "What is it?", "completion": "cash", "image": image}


@pytest.fixture(scope="module")
def data_set(tmp_path_factory):
    outside = tmp_path_factory.mktemp("outside")
    root = outside / "set"
    (root / "training").mkdir(parents=True)
    for file in outside / "secret.png", root / "own.png", root / "training" / "near.png":
        Image.new("RGB", (64, 64)).save(file)
    for name, target in {"link.png": "secret.png", "broken.png": "absent.png", "up": "."}.items():
        (root / "training" / name).symlink_to(outside / target)
    return root


def test_a_row_names_no_file_outside_its_data_set(checkpoint, data_set):
    inline = f"data:image/png;base64,{base64.b64encode((data_set / 'own.png').read_bytes()).decode()}"
    allowed, refused = (
        ["near.png", "../own.png", "..\\own.png", inline],
        ["link.png", "broken.png", "link.png#page=1/."],
    )
    for file in data_set.parent / "secret.png", data_set.parent / "absent.png":
        refused += [str(file), file.as_uri(), f"../../{file.name}", f"..\\..\\{file.name}", f"up/{file.name}"]
    refused += ["../../set/own.png", {"path": "../../secret.png#page=1"}]
    write_rows(data_set / "training" / "rows.jsonl", map(pictured, [*allowed, *refused]))
    spec = tiny.spec_for(checkpoint("vision"), data_set, "data.format=customizer")

    assert tunewright.check_data(spec).rows > len(allowed) + 5
    report = tunewright.check_data(spec.updated("data.confined=true"))
    assert [row.line for row in report.skipped] == [len(allowed) + n + 1 for n in range(len(refused))]
    (reason,) = {row.reason for row in report.skipped}
    assert "must be a file of the data set" in reason


@given(st.lists(st.sampled_from(["..", ".", "/", "\\", "up", "link.png", "set", "secret.png", "#page=1", " ", "\0"])))
def test_no_spelling_of_a_path_leads_out(data_set, parts):
    for name in "".join(parts), "/".join(parts):
        try:
            place = resolve_image(name, ConfinedFolder(data_set, Path("training")))
        except DataError:
            continue
        assert image_file(place).resolve().is_relative_to(data_set)


def test_a_row_in_a_request_has_only_inline_images(data_set):
    assert parse_row(pictured("data:;base64,AAAA"), ConfinedFolder(), Columns({})).content.images == (
        "data:;base64,AAAA",
    )
    for image in str(data_set / "own.png"), "README.md", (data_set / "own.png").as_uri(), "http://127.0.0.1/a.png":
        with pytest.raises(DataError, match=r"must be a data: URL|not fetched"):
            parse_row(pictured(image), ConfinedFolder(), Columns({}))


@pytest.mark.parametrize("name", ["llama", SMOL_LM, SMOL_VLM])
def test_the_sandbox_renders_as_transformers_does(checkpoint, name):
    folder = checkpoint(name) if name in tiny.CONFIGS else hub_model(name)
    turns = [{"role": "user", "content": "é <b> \u2028"}, {"role": "assistant", "content": "7"}]
    turns[1] |= {"reasoning": "So."} if name in tiny.CONFIGS else {}  # the others' templates have no place for it
    row = {"messages": turns * 2, "tools": [{"name": "price", "description": "<€>", "parameters": {"b": 1, "a": 2}}]}
    conversation = parse_row(row, ConfinedFolder(), Columns({})).content
    stock, confined = (Encoder(folder, Spec().updated({"data.confined": flag}).data) for flag in (False, True))
    for method in Encoder.encode, Encoder.encode_prompt:
        want, got = method(stock, conversation), method(confined, conversation)
        assert fingerprint([got]) == fingerprint([want])


def test_a_template_cannot_reach_out_or_run_on(monkeypatch):
    assert sandbox.MAX_SECONDS == 5
    monkeypatch.setattr(sandbox, "MAX_SECONDS", 0.3)
    box, variables = sandbox.Sandbox(), {"messages": []}
    for template, error, message in [
        ("{{ ''.__class__.__mro__ }}", DataError, "unsafe"),
        (f"{{% include '{__file__}' %}}", DataError, "no loader"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", DataError, "recursion"),
        ("{{ 'x' * 2000000 }}", DataError, "over the limit"),
        ("{{ 'x' | center(10 ** 10) }}", ModelError, "limit of 0.3 s or 1 GiB"),
        ("{{ 9 ** (9 ** 10) }}", ModelError, "limit"),
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", ModelError, "limit"),
    ]:
        with pytest.raises(error, match=message):
            box.render(template, variables)
        assert box.render("{% generation %}{{ messages | tojson }}{% endgeneration %}", variables) == "[]"
    child = box._child.process
    del box
    assert child.returncode is not None


def test_the_sandboxs_child_imports_little():
    heavy = "{'numpy', 'pydantic', 'torch', 'transformers'}"
    script = f"import sys, tunewright.data.sandbox; assert not {heavy} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_template_that_runs_away_on_a_row_ends_the_job(checkpoint, text_file):
    own = (checkpoint("llama") / "chat_template.jinja").read_text()
    greedy = "{% if 'probe' not in messages | string %}{{ messages | string | center(10 ** 10) }}{% endif %}" + own
    spec = tiny.spec_for(checkpoint("llama"), text_file, "data.confined=true", {"data.template": greedy})
    with pytest.raises(ModelError, match="chat template needs more than"):
        tunewright.check_data(spec)


class Marking:
    """Unpickling it leaves a mark."""

    def __init__(self, mark):
        self.mark = mark

    def __reduce__(self):
        return os.mkdir, (str(self.mark),)


def update(file, **changes):
    file.write_text(json.dumps((json.loads(file.read_text()) if file.exists() else {}) | changes))


@pytest.fixture
def suspect(checkpoint, tmp_path, monkeypatch):
    """A model's folder, with code and pickles that leave a mark if they are ever run."""
    mark, loaded = tmp_path / "mark", []
    monkeypatch.setattr(torch, "load", lambda *given, **_: loaded.append(given))

    def make(name):
        folder = shutil.copytree(checkpoint(name), tmp_path / "model")
        (folder / "custom_generate").mkdir()
        for file in "own.py", "custom_generate/generate.py":
            (folder / file).write_text(f"import os\nos.mkdir({str(mark)!r})\n")
        for file in "pytorch_model.bin", "adapter_model.bin":
            torch.save(Marking(mark), folder / file)
        kinds = ("Config", "ModelForCausalLM", "ModelForImageTextToText", "Processor", "ImageProcessor")
        classes = {f"Auto{kind}": "own.Own" for kind in kinds} | {"AutoTokenizer": ["own.Own", "own.Own"]}
        for file in folder.glob("*config.json"):
            update(file, auto_map=classes, trust_remote_code=True)
        return folder

    yield make
    assert not mark.exists() and not loaded


@pytest.mark.parametrize("name", ["llama", "llava", "vision"])
def test_a_models_own_code_and_pickles_are_passed_over(suspect, text_file, tmp_path, name):
    run = tunewright.train(tiny.spec_for(suspect(name), text_file, "train.max_steps=1"), tmp_path / "run")
    tunewright.export(run, tmp_path / "merged", to="merged", float32=True)
    assert tunewright.ask(tmp_path / "merged", "cash", max_new_tokens=2) == tunewright.ask(
        run, "cash", max_new_tokens=2
    )
    assert not list((tmp_path / "merged").glob("*.bin"))


def indexed(shard):
    def change(folder):
        names = load_file(folder / "model.safetensors")
        (folder / "model.safetensors").rename(folder / str(shard))
        update(folder / "model.safetensors.index.json", weight_map=dict.fromkeys(names, shard))

    return change


def stating(file, **changes):
    return lambda folder: update(folder / file, **changes)


AUDIO = {"audio_tokenizer_class": "DacModel", "audio_tokenizer_name_or_path": "."}


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("llama", lambda folder: (folder / "model.safetensors").unlink(), "Only safetensors"),
        ("llama", indexed("../outside.safetensors"), "lacks the shard"),
        ("llama", indexed("weights.bin"), "Only safetensors"),
        ("llama", indexed(7), "Only safetensors"),
        ("llama", stating("config.json", model_type="own"), "transformers cannot"),
        ("llama", stating("config.json", transformers_weights="adapter_model.bin"), "transformers_weights"),
        ("llama", stating("config.json", configuration_files=["config.4.0.0.json"]), "configuration_files"),
        ("llama", stating("config.json", attn_implementation="someone/kernel"), "attn_implementation"),
        ("llama", stating("adapter_config.json", base_model_name_or_path=".", peft_type="LORA"), "adapter_config"),
        ("llama", stating("tokenizer_config.json", fast_tokenizer_files=["../tokenizer.4.json"]), "fast_tokenizer"),
        ("llama", stating("tokenizer_config.json", merges_file=__file__), "merges_file"),
        ("llama", stating("special_tokens_map.json", tokenizer_file=__file__), "tokenizer_file"),
        ("llava", stating("processor_config.json", audio_tokenizer=AUDIO), "audio_tokenizer"),
        ("llava", stating("audio_tokenizer_config.json", **AUDIO), "audio_tokenizer"),
    ],
)
def test_a_model_that_needs_them_is_refused(suspect, text_file, tmp_path, name, change, message):
    change(folder := suspect(name))
    with pytest.raises(TunewrightError, match=message):
        tunewright.train(tiny.spec_for(folder, text_file), tmp_path / "run")
    with pytest.raises(TunewrightError, match=message):
        tunewright.ask(Spec().updated({"model.path": folder}), "cash", max_new_tokens=1)
