"""`tunewright run`, on a tiny Super VL."""

import json
import os
import shlex
import shutil
import signal
import socket

import pytest
import torch
import transformers

import tunewright
from tunewright import Run
from tunewright.cookbook.rows import write_rows
from tunewright.data.encoder import Encoder
from tunewright.errors import DataError, ModelError, RunError, SpecError
from tunewright.weights import loading

from support import hub_server, tiny
from support.outside import command
from support.workspace import configure, finance_sources

STEPS = ["download", "dataprep", "convert", "train", "merge", "try"]
QUICK = "train.batch_size=4 train.lr=0.01 lora.rank=4"


@pytest.fixture
def own(checkpoint, tmp_path):
    """A function that runs steps on the user's own rows and a local model."""
    (tmp_path / "rows").mkdir()
    tiny.write_data(tmp_path / "rows", images=True)
    write_rows(
        tmp_path / "test.json", [{"question": "Net cash?", "answer": 7.5, "image": "rows/0.png", "task": "cash"}]
    )
    usual = {"HF_MODEL": checkpoint("vision"), "TRAIN_FILE": "rows", "TEST_FILE": "test.json", "SETTINGS": QUICK}

    def run(*steps, on_event=None, **keys):
        config = configure(tmp_path, **usual | {"MAX_NEW_TOKENS": 3} | keys)
        return tunewright.run_cookbook(config, *steps, on_event=on_event)

    return run


@pytest.mark.long
def test_every_step_runs_from_nvidias_keys_on_the_real_samples(checkpoint, tmp_path, monkeypatch):
    """A three-step smoke run of a BF16 model with the cookbook's own settings, by the command."""
    secret, work, run = "hf_secret0123456789", tmp_path / "work", tmp_path / "work/trained/finance-lora"
    config = configure(tmp_path, **finance_sources(), MAX_STEPS=3, MAX_NEW_TOKENS=4, HF_TOKEN=secret)
    with hub_server.serving(
        monkeypatch, tmp_path, {"owner/tiny-super-vl": checkpoint("vision", torch.bfloat16)}
    ) as hub:
        hub.token, environment = secret, os.environ | {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}"}
        first = command("run", config, "--json", env=environment)
        assert first.returncode == 0, first.stderr
    result = json.loads(first.stdout)
    assert result["steps"] == dict.fromkeys(STEPS, "done")
    assert (result["data"]["train_rows"], result["data"]["test_rows"], result["evaluation"]["all"]["rows"]) == (
        875,
        71,
        71,
    )
    assert set(result["evaluation"]["tasks"]) == {"CodeFinQA", "CodeTAT-QA"} and "gain" in result["evaluation"]["all"]
    assert "asks for GPUS_PER_NODE=8 TRAIN_TP=2" in first.stderr and "TAT-DQA documents 1/1" in first.stderr
    for name in ("model/config.json", "base/latest_checkpointed_iteration.txt", "dataprep/images"):
        assert (work / name).exists(), name
    assert (run / "latest_checkpointed_iteration.txt").read_text() == "3" and (run / "iter_0000003").is_dir()
    assert {f.name for f in (run / "merged_hf").glob("*.safetensors")} == {
        f.name for f in work.glob("model/*.safetensors")
    }
    assert transformers.AutoConfig.from_pretrained(run / "merged_hf").model_type == "nemotron_h_omni"
    stored = b"".join(file.read_bytes() for file in work.rglob("*") if file.is_file())
    assert secret.encode() not in stored + (first.stdout + first.stderr).encode()

    again = command("run", config, env=environment)  # the hub has gone
    assert again.stderr.count("Nothing to do") == 6 and again.stdout.count("reference:") == 8
    assert "exact match" in again.stdout and str(run / "report.html") in again.stdout


def test_a_smoke_run_is_never_served_as_the_full_run(own, tmp_path):
    own(MAX_STEPS=2)
    for steps in ([], ["train"], ["merge"], ["try"]):
        with pytest.raises(RunError, match=r"MAX_STEPS was 2 and is now unset.*new EXPERIMENT_NAME"):
            own(*steps)
    assert own(EXPERIMENT_NAME="full")["steps"] == {s: "skipped" if s in STEPS[:3] else "done" for s in STEPS}
    assert [Run(tmp_path / "work/trained" / name).last_step for name in ("finance-lora", "full")] == [2, 3]


def test_all_weights_can_be_trained_if_there_is_room_for_their_checkpoints(own, checkpoint, tmp_path, monkeypatch):
    keys = {"SETTINGS": "method=full train.batch_size=4", "MAX_STEPS": 1}
    own("dataprep", **keys)
    with monkeypatch.context() as patch:
        usage = shutil.disk_usage(tmp_path)
        weights = sum(file.stat().st_size for file in checkpoint("vision").glob("*.safetensors"))
        patch.setattr("shutil.disk_usage", lambda _: usage._replace(free=3 * weights))  # one checkpoint
        with pytest.raises(RunError, match="for train"):
            own("train", **keys)
    result = own("train", "merge", "try", **keys)
    assert set(result["steps"].values()) == {"done"} and Run(result["run"]).spec.method == "full"


def test_a_run_that_stopped_early_goes_on_once_it_may(own, tmp_path):
    stalled, run = (
        "train.lr=1e-30 data.validation=0.2 train.validate_every=1",
        Run(tmp_path / "work/trained/finance-lora"),
    )
    own("dataprep", "train", EPOCHS=4, SETTINGS=f"{stalled} train.patience=1")
    with pytest.raises(RunError, match="has not finished"):
        own("try", EPOCHS=4, SETTINGS=stalled)
    assert run.last_step == 2 and own("train", EPOCHS=4, SETTINGS=stalled)["steps"] == {"train": "done"}
    assert run.last_step == 4


def test_a_run_killed_in_its_first_checkpoint_starts_again_even_with_other_settings(own, tmp_path):
    run = Run(own("dataprep", "train")["run"])
    (run.path / "latest_checkpointed_iteration.txt").unlink()
    with pytest.raises(RunError, match="changed settings"):  # the checkpoint is whole, and is never thrown away
        own("train", MAX_STEPS=1)
    (run.path / "iter_0000003").rename(run.path / ".iter_0000003.partial")
    result = own("train", MAX_STEPS=1, SETTINGS=f"{QUICK} data.max_length=100 data.max_skipped=0.5")
    assert run.saved_steps == [1] and result["trained_rows"] + result["skipped_rows"] == 12 > result["trained_rows"]


def test_changed_rows_images_or_weights_are_never_served_the_old_result(own, checkpoint, tmp_path):
    own("dataprep", "train")
    with pytest.raises(RunError, match=r"the model's weights changed.*EXPERIMENT_NAME"):
        own("try", HF_MODEL=checkpoint("vision", torch.bfloat16))
    shutil.copy(tmp_path / "rows/6.png", tmp_path / "rows/3.png")
    with pytest.raises(RunError, match=r"TRAIN_FILE changed. Run the dataprep step"):
        own("merge")
    with pytest.raises(RunError, match=r"the training data .* changed"):
        own()


def test_a_stopped_run_continues_in_a_moved_workspace_with_no_network(own, checkpoint, tmp_path, monkeypatch):
    def stop(event):
        if event["event"] == "step":
            os.kill(os.getpid(), signal.SIGTERM)

    own("dataprep", "train", WORKSPACE="straight")
    shutil.copytree(checkpoint("vision"), tmp_path / "work/model")
    stopped = own(on_event=stop, HF_MODEL="owner/copied-by-hand")
    assert list(stopped["steps"].items())[-1] == ("train", "stopped") and stopped["signal"] == "SIGTERM"
    with pytest.raises(RunError, match="has not finished training"):
        own("merge", HF_MODEL="owner/copied-by-hand")

    shutil.rmtree(tmp_path / "rows")
    (tmp_path / "test.json").unlink()
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("it used the network"))
    for old, new, steps in (("work", "moved", ["train"]), ("moved", "moved again", ["try base", "merge", "try"])):
        (tmp_path / old).rename(tmp_path / new)
        result = own(*steps, WORKSPACE=new, HF_MODEL="owner/copied-by-hand")
        assert set(result["steps"].values()) == {"done"}
    losses = [
        [step["loss"] for step in Run(tmp_path / name / "trained/finance-lora").events("step")]
        for name in ("straight", "moved again")
    ]
    assert losses[0] == losses[1]
    assert result["base_evaluation"]["rows"][0]["model"] == result["evaluation"]["rows"][0]["base"]
    monkeypatch.delattr(loading, "load_weights")
    assert set(own(WORKSPACE=new, HF_MODEL="owner/copied-by-hand")["steps"].values()) == {"skipped"}


def test_a_download_continues_and_is_never_mistaken_for_another_model(own, checkpoint, tmp_path, monkeypatch):
    shard, name = "model-00002-of-00003.safetensors", "owner/model"
    with hub_server.serving(monkeypatch, tmp_path / "unused", {name: checkpoint("vision")}) as hub:
        hub.failing = {shard}
        with pytest.raises(DataError, match="fetching it from the hub failed"):
            own("download", HF_MODEL=name)
        with pytest.raises(RunError, match="Run the download step"):
            own("convert", HF_MODEL=name)
        hub.failing, hub.requests, had = set(), [], {file.name for file in (tmp_path / "work/model").iterdir()}
        own("download", "convert", HF_MODEL=name)
        fetched = {path.rpartition("/")[2] for method, path in hub.requests if method == "GET"}
        assert shard in fetched and not fetched & had
        os.truncate(tmp_path / "work/model" / shard, 999)
        edited = tmp_path / "work/model/chat_template.jinja"
        edited.write_text("{#- mine -#}" + edited.read_text())
        assert own("download", "convert", HF_MODEL=name)["steps"] == {"download": "done", "convert": "skipped"}
        assert "mine" in edited.read_text()
        with pytest.raises(RunError, match="holds owner/model"):
            own("download", HF_MODEL="owner/other")


def test_what_would_fail_later_fails_first(own, checkpoint, tmp_path, monkeypatch):
    with hub_server.serving(monkeypatch, tmp_path / "unused", {"owner/model": checkpoint("vision")}) as hub:
        with pytest.raises(DataError, match=r"next-tat/TAT-DQA .* TATDQA_DIR"):
            own(HF_MODEL="owner/model", TRAIN_FILE="")
        with pytest.raises(DataError, match="HF_TOKEN") as refusal:
            own(HF_MODEL="owner/model", HF_TOKEN="hf_secret\nX")
        assert "hf_secret" not in str(refusal.value)
        size = sum(file.stat().st_size for file in checkpoint("vision").iterdir())
        monkeypatch.setattr(shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(0, 0, 1.5 * size))
        with pytest.raises(RunError, match=r"B free.*for download.*for merge"):
            own(HF_MODEL="owner/model")
        assert not any("resolve" in path for _, path in hub.requests) and not (tmp_path / "work").exists()
    with pytest.raises(SpecError, match="no step 'trian'"):
        own("trian")


def test_convert_finds_a_cut_shard(own, checkpoint, tmp_path):
    model = shutil.copytree(checkpoint("vision"), tmp_path / "model")
    own("convert", HF_MODEL=model)
    os.truncate(model / "model-00001-of-00003.safetensors", 50_000)
    with pytest.raises(ModelError, match="truncated"):
        own("convert", HF_MODEL=model)


@pytest.mark.parametrize(
    ("settings", "asked", "reference"),
    [
        (
            ["data.system=Sort it.", "data.user_template=Ticket: {Body}", 'data.completion_template={{"k": "{Kind}"}}'],
            "Sort it.<|im_end|>\n<|im_start|>user\nTicket: cash 0<|im_end|>\n",
            '{"k": "cost"}',
        ),
        (["data.prompt_template=Ticket: {prompt} Kind: {Kind}", "data.columns.prompt=Body"], "cash 0 Kind:", "cost"),
    ],
)
def test_templates_and_the_system_prompt_reach_train_and_try(own, tmp_path, monkeypatch, settings, asked, reference):
    (tmp_path / "tickets.csv").write_text("Body,Kind\n" + "".join(f"cash {n},cost\n" for n in range(4)))
    prompts, encode = [], Encoder.encode_prompt
    monkeypatch.setattr(Encoder, "encode_prompt", lambda *given: prompts.append(encode(*given)) or prompts[-1])
    keys = {"TRAIN_FILE": "tickets.csv", "TEST_FILE": "tickets.csv", "SETTINGS": f"{QUICK} {shlex.join(settings)}"}
    result = own("dataprep", "train", "try", **keys)
    spec = Run(result["run"]).spec
    (prompt, _), (answer, _), *_ = next(iter(tunewright.show_data(spec))).pieces
    assert asked in prompt and answer.strip() == f"{reference}<|im_end|>"
    assert not any("does not apply" in note for note in tunewright.check_data(spec).notes)
    assert [row["reference"] for row in result["evaluation"]["rows"]] == [reference] * 4
    assert any(asked in example.text for example in prompts)


def test_a_users_own_files_in_a_workspace_are_left_alone(own, checkpoint, tmp_path, monkeypatch):
    work, name = tmp_path / "work", "owner/model"
    theirs = [work / "model/model-00002-of-00003.safetensors", work / "trained/mine/spec.yaml", work / "demo.txt"]
    for file in theirs:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("method: lora")
    with (
        hub_server.serving(monkeypatch, tmp_path / "unused", {name: checkpoint("vision")}),
        pytest.raises(RunError, match="download would replace"),
    ):
        own("download", HF_MODEL=name)
    with pytest.raises(RunError, match="neither a run nor an empty folder"):
        own("dataprep", "convert", "train", EXPERIMENT_NAME="mine")
    with pytest.raises(RunError, match="the demo did not make"):
        tunewright.demo(work)
    assert [file.read_text() for file in theirs] == ["method: lora"] * 3

    (link := tmp_path / "link").symlink_to(checkpoint("llama"))
    own("download", MODEL_DIR=link)
    assert link.readlink() == checkpoint("llama")
