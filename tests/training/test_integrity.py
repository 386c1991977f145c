"""A run knows what it was made from and that it is whole, and every reader of it checks."""

import json
import os
import random
import shutil
import signal
import string
import threading
from itertools import count
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

import tunewright
from tunewright import Run, TunewrightError
from tunewright.cli import app
from tunewright.cookbook.rows import chat_row, write_rows
from tunewright.errors import ModelError, RunError, SpecError
from tunewright.exporting import adapters, export
from tunewright.runs.folder import Verdict
from tunewright.weights import io

from support import tiny
from support.children import FORKS, die_while_filling, fill
from support.modelopt import quantise
from support.oracle import read_all

MARKER = "latest_checkpointed_iteration.txt"


def stop_after_step_2(event):
    if (event["event"], event.get("step")) == ("step", 2):
        os.kill(os.getpid(), signal.SIGTERM)


@pytest.fixture(scope="module")
def stopped(checkpoint, tmp_path_factory):
    """Runs by name, each stopped after two of three steps. Tests that change one copy it first."""
    root, runs = tmp_path_factory.mktemp("stopped"), {}
    rows = write_rows(root / "rows.jsonl", [chat_row(f"cost {n}", "net cash fell") for n in range(4)])
    pairs = write_rows(root / "pairs.jsonl", [{"prompt": "cost", "chosen": "net cash", "rejected": "rose"}])
    kinds = {"lora": (rows,), "full": (rows, "method=full"), "dpo": (pairs, "objective=dpo")}

    def get(name):
        if name not in runs:
            usual = "train.max_steps=3", "train.validate_every=1", {"data.validation": str(kinds[name][0])}
            spec = tiny.spec_for(checkpoint("llama"), *kinds[name], *usual)
            runs[name] = tunewright.train(spec, root / name, on_event=stop_after_step_2)
        return runs[name]

    return get


@pytest.fixture(scope="module")
def undamaged():
    """What the readers give, for each kind of run."""
    return {}


def readers(original):
    """Each gives all that a user gets from it. Resuming comes last, since it changes the run."""
    spec = original.spec

    def exported(to):
        def read(run, out):
            tunewright.export(run, out, to=to)
            config = out / "adapter_config.json"
            return [file.read_bytes() for file in (*sorted(out.glob("*.safetensors")), config) if file.exists()]

        return read

    def evaluated(run, out):
        results = tunewright.evaluate(
            run, write_rows(out.with_suffix(".jsonl"), [chat_row("cost", "net")]), out=out, max_new_tokens=3
        )
        return results["step"], results["rows"]

    def started_from(run, out):
        fresh = spec.updated(
            {"lora.init": run.path, "train.max_steps": 1, "data.validation": 0, "train.validate_every": 0}
        )
        return tunewright.train(fresh, out).events("step")[0]["grad_norm"]

    def resumed(run, _):
        tunewright.train(run.spec, run.path, resume=True)
        return [file.read_bytes() for file in sorted(run.path.glob("iter_0000003/*.safetensors"))], run.best_step

    every = {"merged": exported("merged"), "ask": lambda run, _: tunewright.ask(run, "cost", max_new_tokens=3)}
    if spec.method == "lora" and spec.objective == "sft":
        every |= {"peft": exported("peft"), "vllm": exported("vllm"), "eval": evaluated, "init": started_from}
    return every | {"resume": resumed}


@pytest.mark.parametrize(
    ("kind", "pattern"),
    [
        *(("lora", name) for name in ("spec.yaml", "inputs.json", "events.jsonl", MARKER, "probe.safetensors")),
        *(("lora", f"iter_0000002/{name}") for name in ("adapter.safetensors", "optimizer.safetensors", "state.json")),
        ("full", "iter_0000002/weights.safetensors"),
        ("dpo", "reference.safetensors"),
    ],
)
def test_after_any_damage_each_reader_refuses_or_gives_the_same(stopped, undamaged, tmp_path, kind, pattern):
    original, rng, folders = stopped(kind), random.Random(pattern), (tmp_path / str(number) for number in count())

    def results(data):
        run = Run(shutil.copytree(original.path, next(folders)))
        (run.path / pattern).write_bytes(data)
        for name, read in readers(original).items():
            try:
                yield name, read(run, next(folders))
            except TunewrightError:
                yield name, None

    data = (original.path / pattern).read_bytes()
    expected = undamaged[kind] = undamaged.get(kind) or dict(results(data))
    assert None not in expected.values()
    digits = [at for at, byte in enumerate(data[:4000]) if chr(byte).isdigit()]  # these leave the syntax valid
    for at, mask in (
        (rng.choice(digits), 1),
        (rng.choice(digits), 3),
        *((rng.randrange(len(data)), m) for m in (1, 255)),
    ):
        for name, result in results(data[:at] + bytes([data[at] ^ mask]) + data[at + 1 :]):
            assert result in (None, expected[name]), (name, at, mask)


@pytest.mark.parametrize("fill", [b"\0", b"\xff"])
def test_an_overwritten_stretch_is_refused_and_the_remedy_works(stopped, tmp_path, fill):
    run = Run(shutil.copytree(stopped("lora").path, tmp_path / "run"))
    with (run.path / "iter_0000002/adapter.safetensors").open("r+b") as stream:
        stream.seek(-4096, os.SEEK_END)
        stream.write(fill * 2048)
    for name, read in readers(run).items():
        with pytest.raises(RunError, match=r"adapter\.safetensors is damaged.*move iter_0000002 out"):
            read(run, tmp_path / name)
    (run.path / "iter_0000002").rename(tmp_path / "aside")
    assert tunewright.export(run, tmp_path / "earlier", to="peft").step == 1
    assert tunewright.train(run.spec, run.path, resume=True).events("resume")[0]["step"] == 1


def test_a_checkpoint_belongs_to_its_step_and_its_run(stopped, tmp_path):
    run = Run(shutil.copytree(stopped("lora").path, tmp_path / "run"))
    for other, cause in (
        (run.path / "iter_0000001", "of step 1"),
        (stopped("dpo").path / "iter_0000002", "another run"),
    ):
        shutil.copytree(other, run.path / "iter_0000002", dirs_exist_ok=True)
        for name, read in readers(run).items():
            with pytest.raises(RunError, match=cause):
                read(run, tmp_path / name)


def test_damage_to_what_a_reader_does_not_use_costs_it_nothing(stopped, tmp_path):
    run = Run(shutil.copytree(stopped("lora").path, tmp_path / "run"))
    os.truncate(run.path / "iter_0000002/state.json", 50)
    (run.path / "exports.jsonl").write_text('{"to": "merged"}\n')
    assert tunewright.export(run, tmp_path / "out", to="peft", step=1).step == 1
    assert tunewright.evaluate(run, run.spec.data.path, step=1, max_new_tokens=2)["step"] == 1


def test_a_marker_that_is_set_back_asks_for_the_step(stopped, tmp_path):
    run = Run(shutil.copytree(stopped("lora").path, tmp_path / "run"))
    (run.path / MARKER).write_text("1")
    with pytest.raises(RunError, match="names step 1, but step 2 is saved"):
        tunewright.export(run, tmp_path / "out", to="peft")
    assert tunewright.export(run, tmp_path / "out", to="peft", step=2).step == 2


def test_overlap_counts_what_earlier_adapters_learned(stopped, tmp_path):
    first = stopped("lora")
    tunewright.export(Run(shutil.copytree(first.path, tmp_path / "first")), tmp_path / "peft", to="peft")
    data = write_rows(tmp_path / "other.jsonl", [chat_row("revenue", "rose")])
    for start, overlap in ((first.path / "iter_0000001", 4), (tmp_path / "peft", None)):
        spec = tiny.spec_for(first.spec.model.path, data, {"lora.init": start})
        run = tunewright.train(spec, tmp_path / str(overlap))
        assert tunewright.evaluate(run, first.spec.data.path, max_new_tokens=2)["overlap"] == overlap


def test_an_edited_setting_and_an_old_runs_nans_are_refused(stopped, tmp_path):
    run = Run(shutil.copytree(stopped("lora").path, tmp_path / "run"))
    (run.path / "spec.yaml").write_text(run.spec.updated("lora.alpha=7").to_yaml())
    with pytest.raises(RunError, match=r"trained with lora\.alpha=6\.0, not 7\.0"):
        tunewright.export(run, tmp_path / "out", to="peft")
    (run.path / "spec.yaml").write_text(stopped("lora").spec.to_yaml())
    state = json.loads((file := run.path / "iter_0000002/state.json").read_text())
    file.write_text(json.dumps({key: state[key] for key in ("step", "unproven", "sites")}))
    factors = load_file(adapter := file.with_name("adapter.safetensors"))
    save_file({name: factor * torch.nan for name, factor in factors.items()}, adapter)
    with pytest.raises(RunError, match="not finite"):
        tunewright.export(run, tmp_path / "out", to="peft")


@pytest.mark.parametrize("marker", [None, "", "9", "two"])
def test_a_lost_marker_loses_no_checkpoint(stopped, tmp_path, marker):
    run = Run(shutil.copytree(stopped("lora").path, tmp_path / "run"))
    (run.path / MARKER).unlink() if marker is None else (run.path / MARKER).write_text(marker)
    tunewright.train(run.spec, run.path, resume=True)
    assert [event["step"] for event in run.events("resume")] == [2] and (run.path / MARKER).read_text() == "3"


def test_a_cut_list_of_exports_costs_only_that_entry(stopped, tmp_path):
    run = Run(shutil.copytree(stopped("lora").path, tmp_path / "run"))
    tunewright.export(run, tmp_path / "first", to="merged")
    os.truncate(run.path / "exports.jsonl", 40)
    tunewright.export(run, tmp_path / "second", to="merged")
    assert json.loads((run.path / "exports.jsonl").read_text().splitlines()[-1])["path"] == str(tmp_path / "second")


@pytest.fixture
def own(checkpoint, tmp_path):
    """A run that has memorised an answer, on a base of its own."""
    base = shutil.copytree(checkpoint("dense", torch.bfloat16), tmp_path / "base")
    data = write_rows(tmp_path / "rows.jsonl", [chat_row("cost", "net cash fell")])
    return base, tunewright.train(tiny.spec_for(base, data, "train.max_steps=25"), tmp_path / "run")


def uses(run, folder, **options):
    data = write_rows(folder / "test.jsonl", [chat_row("cost", "net cash fell")])
    yield lambda: tunewright.ask(run, "cost", max_new_tokens=9, **options)
    yield lambda: tunewright.evaluate(run, data, max_new_tokens=9, **options)
    for to in ("peft", "vllm", "merged"):
        yield lambda to=to: tunewright.export(run, folder / to, to=to, **options)
    if not options:
        yield lambda: tunewright.train(run.spec, run.path, resume=True)


def test_a_run_keeps_its_template_when_the_base_gets_another(own, tmp_path):
    base, run = own
    trained_with = (file := base / "chat_template.jinja").read_text()
    file.write_text(trained_with.replace("<|im_start|>assistant", "<|im_start|>cash the rose"))
    asked, results, *_ = (use() for use in uses(run, tmp_path))
    assert asked.text == "net cash fell" and results["all"]["model"]["em"]["mean"] == 1
    for to in ("peft", "vllm", "merged"):
        assert (tmp_path / to / "chat_template.jinja").read_text().endswith(trained_with)


def swap_two_tokens(base):
    words = json.loads((file := base / "tokenizer.json").read_text())
    vocabulary = words["model"]["vocab"]
    vocabulary["x"], vocabulary["z"] = vocabulary["z"], vocabulary["x"]
    file.write_text(json.dumps(words))


def drop_a_merge(base):
    words = json.loads((file := base / "tokenizer.json").read_text())
    words["model"]["merges"].pop()
    file.write_text(json.dumps(words))


def split_special_tokens(base):
    file = base / "tokenizer_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"split_special_tokens": True}))


def strip_beside_special_tokens(base):
    words = json.loads((file := base / "tokenizer.json").read_text())
    words["added_tokens"] = [token | {"rstrip": True} for token in words["added_tokens"]]
    file.write_text(json.dumps(words))


def change_a_weight(base):
    tensors = read_all(base)
    tensors[max(tensors)].view(-1)[-1] += 1
    tiny.write_shards(base, tensors)


def add_a_layer(base):
    tiny.write_shards(base, read_all(base) | {"backbone.layers.9.mixer.up_proj.weight": torch.ones(16, 48)})


def test_a_changed_tokenizer_or_weight_is_refused_by_every_reader(own, tmp_path, monkeypatch):
    base, run = own
    kept = shutil.copytree(base, tmp_path / "kept")
    changes = dict.fromkeys((swap_two_tokens, drop_a_merge, strip_beside_special_tokens), "tokenizer")
    for change, what in (changes | {change_a_weight: "weights"}).items():
        change(base)
        for use in uses(run, tmp_path):
            with pytest.raises(RunError, match=f"the model's .*{what}.* changed"):
                use()
        shutil.copytree(kept, base, dirs_exist_ok=True)
    split_special_tokens(base)
    with pytest.raises(RunError, match="tokenizer"):
        tunewright.ask(run, "cost")
    for file in base.glob("tokenizer*"):
        file.unlink()
    with pytest.raises(ModelError, match="has no tokenizer"):
        tunewright.export(run, tmp_path / "out", to="peft")
    shutil.copytree(kept, base, dirs_exist_ok=True)
    monkeypatch.setattr(io, "_HASH_WHOLE_UP_TO", 0)  # as for a large base
    monkeypatch.setattr(io, "_HASH_SAMPLE", 16)
    run = tunewright.train(run.spec.updated("train.max_steps=1"), tmp_path / "large")
    change_a_weight(base)
    with pytest.raises(RunError, match="weights changed"):
        tunewright.export(run, tmp_path / "out", to="peft")


def test_a_run_and_its_moved_base_are_all_that_is_needed(own, tmp_path):
    base, run = own
    moved = base.rename(tmp_path / "moved")
    Path(run.spec.data.path).unlink()
    with pytest.raises(ModelError, match="name it with --model"):
        tunewright.export(run, tmp_path / "peft", to="peft")
    asked, results, *_ = (use() for use in uses(run, tmp_path, base=moved))
    assert asked.text == tunewright.ask(tmp_path / "merged", "cost").text == "net cash fell"
    assert results["all"]["model"]["em"]["mean"] == 1
    assert json.loads((tmp_path / "peft/adapter_config.json").read_text())["base_model_name_or_path"] == str(moved)
    for words in (
        ["ask", str(run.path), "cost"],
        ["eval", str(run.path), "--data", str(tmp_path / "test.jsonl"), "--max-new-tokens", "9"],
        ["export", str(run.path), "--to", "peft", "--out", str(tmp_path / "again")],
    ):
        assert CliRunner().invoke(app, [*words, "--model", str(moved), "--step", "last"]).exit_code == 0


def test_a_quantized_release_answers_but_another_model_does_not(own, tmp_path, caplog):
    base, run = own
    release = quantise(base, tmp_path)
    assert tunewright.ask(run, "cost", base=release).text == "net cash fell"
    assert "is a quantized release of the run's base" in caplog.text
    with pytest.raises(RunError, match="changed"):
        tunewright.export(run, tmp_path / "merged", to="merged", base=release)
    words = json.loads((file := release / "tokenizer.json").read_text())  # as an older library writes it
    words["model"]["merges"] = [" ".join(pair) for pair in words["model"]["merges"]]
    file.write_text(json.dumps(words))
    results = tunewright.evaluate(run, run.spec.data.path, base=release, max_new_tokens=9)
    assert results["all"]["model"]["em"]["mean"] == 1  # this release leaves the MLPs alone
    assert "a quantized checkpoint, dequantized" in results["notes"][0]
    assert results["fidelity"]["kl"] > 1e-4 and "a quantized release, stood in" in results["notes"][0]
    for change, cause in ((swap_two_tokens, "vocabulary"), (drop_a_merge, "merges"), (add_a_layer, "names or shapes")):
        change(changed := shutil.copytree(release, tmp_path / change.__name__))
        with pytest.raises(RunError, match=cause):
            tunewright.evaluate(run, run.spec.data.path, base=changed)
    tiny.write_shards(base, {name: tensor.flip(-1) for name, tensor in read_all(base).items()})
    with pytest.raises(SpecError, match="was trained on another base"):
        tunewright.train(run.spec.updated({"lora.init": run.path}), tmp_path / "next")
    (tmp_path / "other").mkdir()
    with pytest.raises(RunError, match="is not a quantized release of the base"):
        tunewright.ask(run, "cost", base=quantise(base, tmp_path / "other"))


@pytest.mark.parametrize("exists", [False, True])
def test_of_two_exports_to_one_place_the_second_is_refused(stopped, tmp_path, monkeypatch, exists):
    run, out, writing, refused = stopped("lora"), tmp_path / "out", threading.Event(), threading.Event()
    write = adapters.write_peft
    monkeypatch.setattr(export, "write_peft", lambda *given: (write(*given), writing.set(), refused.wait(60))[0])
    out.mkdir() if exists else None
    (first := threading.Thread(target=lambda: tunewright.export(run, out, to="peft"))).start()
    assert writing.wait(60)
    with pytest.raises(RunError, match="Another export is writing"):
        tunewright.export(run, out, to="merged")
    refused.set()
    first.join()
    assert (out / "adapter_config.json").exists() and not (out / "config.json").exists()
    assert not [*tmp_path.rglob("*.partial")]


@pytest.mark.parametrize("exists", [False, True])
def test_an_export_that_is_killed_at_any_moment_is_whole_or_can_be_repeated(tmp_path, exists):
    for moment in count(1):
        (folder := tmp_path / str(moment) / "out").parent.mkdir()
        folder.mkdir() if exists else None
        (child := FORKS.Process(target=die_while_filling, args=(folder, moment))).start()
        child.join()
        assert child.exitcode in (0, -signal.SIGKILL)
        found = {file.name for file in folder.glob("[!.]*") if file.is_file()}
        assert "config.json" not in found or found == {"config.json", "a", "z"}
        if not child.exitcode:
            break
        if "config.json" not in found:
            fill(folder, ["b"])
            assert [file.name for file in folder.parent.rglob("*") if file != folder] == ["b"]
    assert moment > 8


@pytest.mark.parametrize(("answer", "helped"), [("net cash fell", True), (string.printable[:94], False)])
def test_a_run_with_validation_opens_with_a_verdict(stopped, tmp_path, caplog, answer, helped):
    held_out = str(write_rows(tmp_path / "valid.jsonl", [chat_row("cost", answer)]))
    (tmp_path / "job.yaml").write_text(stopped("lora").spec.updated({"data.validation": held_out}).to_yaml())
    words = ["train", "--config", str(tmp_path / "job.yaml"), "--out", str(tmp_path / "run")]
    said = CliRunner().invoke(app, words).stdout
    before, *later = (event["loss"] for event in Run(tmp_path / "run").events("validation"))
    assert said.startswith("Tuning helped" if helped else "Tuning did not help")
    assert f"from {before:.4f} before training to {min(later):.4f}" in said
    verdict = json.loads(CliRunner().invoke(app, [*words, "--resume", "--json"]).stdout)["verdict"]
    assert verdict == vars(Verdict.of(Run(tmp_path / "run"))) and verdict["helped"] == helped
    tunewright.export(tmp_path / "run", tmp_path / "out", to="peft")
    assert ("worse than the base" in caplog.text) == (not helped)
