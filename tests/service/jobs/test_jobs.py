"""Jobs through their routes, with the real commands."""

import json
from types import SimpleNamespace

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from tunewright import Run, export, train
from tunewright.errors import DiskFull

from support.cluster import wait_for
from support.jobs import JOBS, ROWS, completed, fork_commands, lines, request, said, submit, until, upload
from support.service import serving
from support.tiny import spec_for


@pytest.fixture(scope="module")
def home(tmp_path_factory, new_database):
    return tmp_path_factory.mktemp("home")


@pytest.fixture(scope="module")
def api(home, new_database, tiny_models):
    with pytest.MonkeyPatch.context() as patch, serving(home, database=new_database(), models=tiny_models) as client:
        fork_commands(patch)
        yield client


def download(api, job, folder):
    repository, version = job["output_model"].split("@")
    folder.mkdir()
    for entry in api.get(f"/v1/hf/api/models/{repository}/tree/{version}").json():
        (folder / entry["path"]).write_bytes(api.get(f"/v1/hf/{repository}/resolve/{version}/{entry['path']}").content)
    return folder


def test_a_job_reports_its_run_and_publishes_its_best_checkpoint(api, home, checkpoint, tmp_path):
    unlike = [{"prompt": row["prompt"], "completion": "ZQ" * 40} for row in ROWS[:3]]
    files = {"training/a.jsonl": lines(ROWS[:8]), "training/b.jsonl": lines(ROWS[8:]) + b"{broken\n"}
    data = upload(api, files | {"validation/c.jsonl": lines(unlike), "testing/d.jsonl": lines(ROWS)})
    options = {"epochs": 4, "batch_size": 6, "learning_rate": 0.05, "log_every_n_steps": 3}
    job = completed(api, submit(api, data, fields={"output_model": "team/tuned"}, **options))
    status, run = job["status_details"], Run(home / "jobs" / job["id"] / "run")

    assert job["output_model"] == f"team/tuned@{job['id']}"
    assert [status[key] for key in ("steps_completed", "steps_per_epoch", "epochs_completed")] == [16, 4, 4]
    assert status["percentage_done"] == 100 and status == api.get(f"{JOBS}/{job['id']}/status").json()
    losses = {event["step"]: event["loss"] for event in run.events("step")}
    curves = {key: [(p["step"], p["value"]) for p in points] for key, points in status["metrics"]["metrics"].items()}
    assert curves["train_loss"] == [(step - 1, losses[step]) for step in (3, 6, 9, 12, 15, 16)]
    assert [step for step, _ in curves["val_loss"]] == [3, 7, 11, 15]
    assert status["best_step"] == run.best_step < 16 and status["best_epoch"] == run.best_step // 4
    assert (status["val_loss"], status["train_loss"]) == (min(x for _, x in curves["val_loss"]), losses[run.best_step])
    assert any(
        f"{data}" in warning["message"] and "Skipping 1 of 21" in warning["message"] for warning in job["warnings"]
    )
    logs = api.get(f"{JOBS}/{job['id']}/container-logs").text
    assert "step 16/16" in logs and str(home.parent) not in logs + json.dumps(job)

    adapter = download(api, job, tmp_path / "adapter")
    export(run, tmp_path / "best", to="peft", step="best")
    name = "adapter_model.safetensors"
    assert (adapter / name).read_bytes() == (tmp_path / "best" / name).read_bytes()
    assert json.loads((adapter / "adapter_config.json").read_text())["base_model_name_or_path"] == "test/tiny"
    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(checkpoint("llama")), adapter)
    assert model.peft_config["default"].lora_alpha == 16
    registered = api.get(f"/v1/models/{job['output_model']}").json()
    assert (registered["artifact"]["status"], registered["base_model"]) == ("upload_completed", "test/tiny")


def test_a_job_that_would_leave_out_many_rows_fails_unless_that_is_allowed(api):
    data = upload(api, {"training/rows.jsonl": lines(ROWS) + b"{broken\n" * 5})
    failed = until(api, submit(api, data, max_steps=1))
    assert failed["status"] == "failed" and "5 of 25 rows" in json.dumps(failed["status_details"])
    assert "dataset_parameters.max_skipped=0.2 " in json.dumps(failed["status_details"])
    completed(api, submit(api, data, fields={"dataset_parameters": {"max_skipped": 0.2}}, max_steps=1))


PAIRS = [{"prompt": row["prompt"], "chosen_response": row["completion"], "rejected_response": "no"} for row in ROWS]


@pytest.mark.parametrize(
    ("rows", "options", "field"),
    [
        (PAIRS, {"training_type": "dpo", "finetuning_type": "lora_merged"}, "reward_accuracy"),
        (ROWS, {"training_type": "distillation", "distillation": {"teacher": "test/tiny"}}, "sft_loss"),
    ],
)
def test_the_other_objectives_give_a_checkpoint(api, home, checkpoint, tmp_path, rows, options, field):
    data = upload(api, {"training/rows.jsonl": lines(rows)})
    job = completed(api, submit(api, data, **{"finetuning_type": "all_weights"} | options))
    assert field in Run(home / "jobs" / job["id"] / "run").events("step")[-1]
    assert bool(job["status_details"]["metrics"]["metrics"].get("val_accuracy")) == (field == "reward_accuracy")
    tuned, base = map(AutoModelForCausalLM.from_pretrained, (download(api, job, tmp_path / "out"), checkpoint("llama")))
    tokens = torch.arange(5, 15)[None]
    assert not torch.allclose(tuned(tokens).logits, base(tokens).logits, atol=1e-3)
    assert "peft" not in api.get(f"/v1/models/{job['output_model']}").json()


@pytest.mark.parametrize(
    ("rows", "options", "cause"),
    [
        ([{"unknown": "column"}], {}, "no row to learn from"),
        (ROWS[:1], {}, "Add rows, or a file under validation/"),
        (ROWS, {"training_type": "dpo"}, "training_type dpo needs a chosen and a rejected answer"),
        (ROWS, {"lora": {"target_modules": ["nowhere"]}}, "nowhere"),
    ],
)
def test_a_job_that_cannot_train_never_takes_a_gpu(api, rows, options, cause):
    job = submit(api, upload(api, {"training/rows.jsonl": lines(rows)}), **options)
    assert cause in until(api, job)["status_details"]["status_logs"][-1]["detail"]
    assert said(api, job)[-1] == "DatasetCheckFailed" and "TrainingJobCreated" not in said(api, job)


def test_an_empty_validation_file_is_named(api):
    job = submit(api, data := upload(api, {"training/a.jsonl": lines(ROWS), "validation/b.jsonl": b""}))
    assert until(api, job)["status_details"]["status_logs"][-1]["detail"].startswith(f"{data} (validation) has no row")


def test_an_adapter_is_never_served_on_other_weights(api):
    data = upload(api)
    one, other = (completed(api, submit(api, data, finetuning_type="lora_merged", seed=seed)) for seed in (1, 2))
    target = {"name": "mine@v1", "num_parameters": 1, "precision": "bf16", "model_uri": f"hf://{one['output_model']}"}
    options = [{"training_type": "sft", "finetuning_type": "lora", "num_gpus": 1, "micro_batch_size": 1, "gpu": 1}]
    config = {"name": "mine", "target": target, "max_seq_length": 64, "training_options": options}
    assert "training_options.gpu" in api.post("/v1/customization/configs", json=config).json()["warning_message"]
    assert "names the target" in api.post(JOBS, json=request(data, fields={"output_model": "mine@v1"})).text
    adapter = completed(api, submit(api, data, "mine"))["output_model"]
    path = "/v1/customization/targets/default/mine@v1"
    wait_for(lambda: api.patch(path, json={"model_uri": f"hf://{other['output_model']}"}).is_success)
    wait_for(lambda: api.get(path).json()["status"] == "ready")
    assert "its target's weights changed" in api.post("/v1/completions", json={"model": adapter, "prompt": "the"}).text


def test_a_merge_without_room_is_known_for_that(checkpoint, text_file, tmp_path, monkeypatch):
    run = train(spec_for(checkpoint("llama"), text_file, "train.max_steps=1"), tmp_path / "run")
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=10))
    with pytest.raises(DiskFull):
        export(run, tmp_path / "merged", to="merged")


def test_images_come_from_the_dataset_and_from_nowhere_else(api, home, image_file):
    files = {f"training/{file.name}": file.read_bytes() for file in image_file.parent.iterdir()}
    outside = image_file.read_text().splitlines()[0].replace("0.png", str(image_file.parent / "0.png"))
    files["training/rows.jsonl"] += outside.encode() + b"\n"
    job = completed(api, submit(api, upload(api, files), "test/tiny-vl"))
    (report,) = Run(home / "jobs" / job["id"] / "run").events("start")[0]["data"]
    assert (report["images"], report["skipped"]) == (4, 1)


@pytest.mark.parametrize(
    ("change", "status", "cause"),
    [
        ({"config": "test/absent"}, 404, "test/absent"),
        ({"dataset": "team/absent"}, 404, "team/absent"),
        ({"dataset": {}}, 422, "name or a files_url"),
        ({"dataset": {"files_url": "file:///etc"}}, 422, "hf://"),
        ({"dataset": {"files_url": "http://127.0.0.1:1/rows.jsonl"}}, 422, "hf://"),
        ({"output_model": "../up"}, 422, "output_model"),
        ({"output_model": "a/b@c@d"}, 422, "output_model"),
        ({"output_model": "a/" + "b" * 190}, 422, "output_model"),
        ({"output_model": "a/b@" + "0" * 40}, 422, "names a commit"),
        ({"description": "\0"}, 422, "NUL"),
        ({"hyperparameters": {"finetuning_type": "p_tuning"}}, 422, "p_tuning"),
        ({"hyperparameters": {"finetuning_type": "lora", "epoch": 2}}, 422, "epoch"),
        ({"epochs": 2}, 422, "Put it in hyperparameters"),
        ({"output_model": "a/b@v1.vllm"}, 422, "kept for vLLM"),
        ({"description": "x" * 2**20}, 413, "at most"),
    ],
)
def test_a_request_is_refused_by_its_cause(api, change, status, cause):
    before = api.get(JOBS).json()["pagination"]["total_results"]
    reply = api.post(JOBS, json=request(upload(api)) | change)
    assert reply.status_code == status and cause in reply.text
    assert api.get(JOBS).json()["pagination"]["total_results"] == before


def test_a_version_of_ones_own_is_never_overwritten(api):
    asked = request(upload(api), fields={"output_model": "own@v1"})
    job = api.post(JOBS, json=asked).json()
    assert job["output_model"] == "default/own@v1" and api.post(JOBS, json=asked).status_code == 409
    completed(api, job["id"])
    again = api.post(JOBS, json=asked)
    assert (again.status_code, again.headers["x-should-retry"]) == (409, "false")
