"""What a job publishes and says of it, what is kept, and what inference refuses."""

import json
import shlex
import shutil
from contextlib import contextmanager
from dataclasses import asdict
from datetime import datetime

import pytest
import torch
import yaml
from peft import PeftModel
from safetensors.torch import load_file, save_file

from tunewright import Run, Spec, export
from tunewright.errors import ModelError
from tunewright.runs.folder import MARKER, Verdict
from tunewright.service.catalogue import storage
from tunewright.service.jobs import outputs
from tunewright.service.jobs.commands import JobFolder
from tunewright.service.jobs.job import jobs

from support import clients, tiny
from support.cluster import wait_for
from support.jobs import JOBS, ROWS, completed, fork_commands, lines, mime_commands, request, submit, until, upload
from support.oracle import stock_model
from support.service import serving
from support.stores import file_line, files_in

HELD = {"training/rows.jsonl": lines(ROWS), "hold": b""}
WEIGHTS = "adapter_model.safetensors"


@pytest.fixture(scope="module")
def base(tmp_path_factory, checkpoint):
    return shutil.copytree(checkpoint("latent"), tmp_path_factory.mktemp("models") / "the operator's copy")


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("home")


@pytest.fixture(scope="module")
def api(home, base):
    options = [{"training_type": kind, "finetuning_type": "lora", "num_gpus": 1} for kind in ("sft", "dpo")]
    model = {"model_uri": str(base), "num_parameters": 1, "max_seq_length": 128, "training_options": options}
    (catalogue := base.with_name("models.yaml")).write_text(yaml.safe_dump({"test/tiny": model}))
    with serving(home, models=catalogue) as client:
        yield client


@pytest.fixture(scope="module")
def job(api):
    """A real one on a mixture of experts, with one answer that is too long. It ends worse than its base."""
    unlike = [{"prompt": row["prompt"], "completion": "ZQ" * 30} for row in ROWS[:3]]
    rows = [*ROWS, {"prompt": "net", "completion": "net cash " * 200}]
    data = upload(api, {"training/a.jsonl": lines(rows), "validation/b.jsonl": lines(unlike)})
    with pytest.MonkeyPatch.context() as patch:
        fork_commands(patch)
        return completed(api, submit(api, data, learning_rate=0.05, max_steps=2))


def published(api, url, folder):
    (store := api.services.data_store).fetch(store.pin(url), folder)
    return files_in(folder)


def commit(api, model, files):
    repository, version = model.split("@")
    api.post("/v1/hf/api/repos/create", json=dict(zip(("organization", "name"), repository.split("/"), strict=True)))
    api.post(f"/v1/hf/api/models/{repository}/branch/{version}", json={})
    content = b"".join(file_line(*file) for file in files.items())
    api.post(f"/v1/hf/api/models/{repository}/commit/{version}", content=content).raise_for_status()


def settled(api, job_id):
    wait_for(lambda: api.services.jobs.get(job_id).stage == "kept", pause=0.05)
    return api.get(f"{JOBS}/{job_id}").json()


@contextmanager
def altered(file, change):
    """In place, so that its hard links change too."""
    original, mode = file.read_bytes(), file.stat().st_mode
    file.chmod(0o600)
    file.write_bytes(change(original))
    try:
        yield
    finally:
        file.write_bytes(original)
        file.chmod(mode)


def flipped(content):
    return content[:-5000] + bytes([content[-5000] ^ 1]) + content[-4999:]


def test_a_job_that_is_worse_than_its_base_opens_with_that(api, home, job):
    verdict, status = Verdict.of(Run(home / "jobs" / job["id"] / "run")), api.get(f"{JOBS}/{job['id']}/status").json()
    assert verdict.after > verdict.before and "worse than the base" in verdict.text
    listed = next(one for one in api.get(JOBS).json()["data"] if one["id"] == job["id"])
    assert [next(iter(reply.items())) for reply in (job, status, listed)] == [("verdict", asdict(verdict))] * 3
    assert job["warnings"][0]["message"] == verdict.text == status["status_logs"][-2]["detail"]
    assert api.get(f"/v1/models/{job['output_model']}").json()["custom_fields"]["verdict"] == verdict.text
    assert clients.sdk()(api.url).customization.jobs.status(job["id"]).verdict["text"] == verdict.text


def test_a_job_of_the_last_release_is_judged_from_its_events(api, job):
    with api.services.jobs.editing(job["id"]) as (stored, _):
        stored.progress.verdict, stored.progress.last_train_loss, stored.warnings = None, None, stored.warnings[1:]
    api.services.queue.backfill_verdicts()
    assert api.get(f"{JOBS}/{job['id']}").json() == job


def test_an_answer_that_is_too_long_is_skipped_and_not_cut(home, job):
    start = Run(home / "jobs" / job["id"] / "run").events("start")[0]
    assert (start["rows"], start["data"][0]["skipped"]) == (len(ROWS), 1)
    assert any("Skipping 1 of 21" in warning["message"] for warning in job["warnings"])


def test_both_layouts_are_published_apart_and_name_none_of_the_servers_folders(api, home, base, job, tmp_path):
    urls = {"peft": f"hf://{job['output_model']}", "vllm": job["status_details"]["vllm_files_url"]}
    assert api.get(f"/v1/models/{job['output_model']}").json()["custom_fields"]["vllm_files_url"] == urls["vllm"]
    for layout, url in urls.items():
        export(home / "jobs" / job["id"] / "run", tmp_path / layout, to=layout, step="best")
        files, own = published(api, url, tmp_path / f"published {layout}"), files_in(tmp_path / layout)
        assert files.keys() == own.keys() and files[WEIGHTS] == own[WEIGHTS]
        assert (b"experts.6.up_proj" in files[WEIGHTS]) == (layout == "vllm")
        assert not [name for name, content in files.items() if str(home.parent).encode() in content]


def test_a_dora_job_answers_as_peft_does_and_offers_no_vllm_layout(api, base, tmp_path, monkeypatch):
    data = upload(api, {"training/a.jsonl": lines(ROWS)})
    refusal = api.post(JOBS, json=request(data, lora={"use_dora": "perhaps"}))
    assert refusal.status_code == 422 and "dora" in refusal.text
    fork_commands(monkeypatch)
    job = completed(api, submit(api, data, max_steps=3, lora={"use_dora": True, "target_modules": ["*in_proj"]}))
    assert WEIGHTS in published(api, f"hf://{job['output_model']}", tmp_path / "peft")
    assert not job["status_details"].get("vllm_files_url")
    stored = api.services.jobs.get(job["id"])
    assert api.services.job_tasks.formats(stored) == ["peft", "merged"]
    stored.inputs.settings["lora.dora"] = "false"  # as a client may spell it
    assert api.services.job_tasks.formats(stored) == ["peft", "vllm", "merged"]

    tuned, tokenizer = PeftModel.from_pretrained(stock_model(base), tmp_path / "peft").eval(), tiny.tokenizer()
    assert tuned.peft_config["default"].use_dora
    asked = {"model": job["output_model"], "prompt": "net cash", "temperature": 0, "max_tokens": 1, "logprobs": 1}
    (answer,) = api.post("/v1/completions", json=asked).json()["choices"][0]["logprobs"]["token_logprobs"]
    logits = tuned(**tokenizer("net cash", return_tensors="pt"), use_cache=False).logits[0, -1]
    assert answer == pytest.approx(logits.log_softmax(0).max().item(), abs=1e-4)


def test_a_model_card_names_the_base_as_its_users_know_it(api, home, base, job, tmp_path):
    stored, folder = api.services.jobs.get(job["id"]), JobFolder(home, job["id"])
    stored.inputs.origin = ("org/model", "abc")
    front, command = (
        yaml.safe_dump({"base_model": str(base)}),
        shlex.join(["vllm", "serve", str(base), "--enable-lora"]),
    )
    (tmp_path / "README.md").write_text(f"{front}From `{base}` on {folder.data}.\n{command}\n")
    for _ in range(2):
        outputs.hide_paths(stored, folder, tmp_path)
    assert (tmp_path / "README.md").read_text().splitlines() == [
        "base_model: org/model",
        f"From `org/model` on {job['dataset']}.",
        "vllm serve org/model --revision abc --enable-lora",
    ]


def test_inference_refuses_damaged_files_and_a_changed_target(api, home, base, job):
    def ask():
        asked = {"model": job["output_model"], "messages": [{"role": "user", "content": "net"}], "temperature": 0}
        reply = api.post("/v1/chat/completions", json=asked | {"max_tokens": 4}).json()
        return reply["choices"][0]["message"]["content"] if "choices" in reply else reply["error"]

    def swapped(content):
        words = json.loads(content)
        words["model"]["vocab"] |= {"a": words["model"]["vocab"]["b"], "b": words["model"]["vocab"]["a"]}
        return json.dumps(words).encode()

    output, answer = home / "jobs" / job["id"] / "output", ask()
    assert isinstance(answer, str)
    for file, change, cause in [
        (output / WEIGHTS, flipped, f"{WEIGHTS} of hf://"),
        (output / "adapter_config.json", lambda text: text.replace(b"16", b"61"), "is damaged"),
        (base / "model-00002-of-00003.safetensors", flipped, "its target's weights changed"),
        (base / "tokenizer.json", swapped, "its target's tokenizer changed"),
        (base / "config.json", lambda text: text.replace(b"2.5", b"1.5"), "its target's config.json changed"),
    ]:
        with altered(file, change):
            error = ask()
        assert error["code"] == "unusable_model" and cause in error["message"]
        assert str(home.parent) not in error["message"] and ask() == answer
    with altered(base / "chat_template.jinja", lambda text: b"Other words. " + text):
        assert (output / "chat_template.jinja").exists() and ask() == answer  # it has its own

    commit(api, job["output_model"], {WEIGHTS: flipped((output / WEIGHTS).read_bytes())})
    assert "not those that its job published" in ask()["message"]
    commit(api, job["output_model"], {WEIGHTS: (output / WEIGHTS).read_bytes()})
    assert ask() == answer


def test_an_adapter_without_a_template_needs_the_one_that_it_was_trained_with(api, base, monkeypatch):
    mime_commands(monkeypatch)
    library, model = api.services.model_resolver, completed(api, submit(api, upload(api)))["output_model"]
    with altered(base / "config.json", lambda text: json.dumps(json.loads(text), sort_keys=True).encode()):
        assert library.files(library.find(model)).template is None
    changing = altered(base / "chat_template.jinja", lambda text: b"Other words. " + text)
    with changing, pytest.raises(ModelError, match="its target's chat template changed"):
        library.files(library.find(model))


def test_an_adapter_of_the_last_release_is_checked_by_its_sample_of_weights(api, base, monkeypatch):
    mime_commands(monkeypatch)
    library, model = api.services.model_resolver, completed(api, submit(api, upload(api)))["output_model"]
    fields = {"target": "test/tiny", "base_weights": storage.weights_fingerprint(base)}
    api.patch(f"/v1/models/{model}", json={"custom_fields": fields}).raise_for_status()
    assert library.files(library.find(model)).weights == base
    with altered(base / "model-00002-of-00003.safetensors", flipped), pytest.raises(ModelError, match="other weights"):
        library.find(model)


def test_a_large_target_is_known_by_samples_of_every_tensor(tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "_HASH_WHOLE_UP_TO", 2**16)
    save_file({"large": torch.randn(2**21), "small": torch.randn(3)}, file := tmp_path / "model.safetensors")
    known = storage.digest_model_parts(tmp_path)
    assert storage.changed_model_parts(tmp_path, known, own_template=False) == []
    save_file(load_file(file) | {"small": torch.zeros(3)}, tmp_path / "next")
    (tmp_path / "next").replace(file)
    assert storage.changed_model_parts(tmp_path, known, own_template=False) == ["weights"]


def test_what_a_user_commits_to_the_branch_while_the_job_runs_stays(api, home, tmp_path, monkeypatch):
    mime_commands(monkeypatch)
    job = until(api, submit(api, upload(api, HELD)), "running")
    theirs = {"notes/why.txt": b"an idea", "README.md": b"Their card"}
    commit(api, job["output_model"], theirs | {"adapter_config.json": b"theirs"})
    (home / "jobs" / job["id"] / "release").touch()
    warnings = json.dumps(completed(api, job["id"])["warnings"])
    files = published(api, url := f"hf://{job['output_model']}", tmp_path / "first")
    assert files.items() >= (theirs | {"replaced/adapter_config.json": b"theirs"}).items()
    assert files["MODEL_CARD.md"] == b"Trained by a mime." and b"test/tiny" in files["adapter_config.json"]
    assert "MODEL_CARD.md" in warnings and "replaced/" in warnings
    outputs.publish(api.services.jobs.get(job["id"]), JobFolder(home, job["id"]), api.services.data_store)
    assert published(api, url, tmp_path / "again") == files


def test_a_queued_job_of_the_last_release_drops_a_setting_that_does_nothing(api, home, monkeypatch):
    mime_commands(monkeypatch)
    job = api.services.jobs.get(settled(api, submit(api, upload(api), training_type="dpo"))["id"])
    given = job.accepted.hyperparameters
    dpo = given.dpo.model_copy(update={"sft_average_log_probs": True})
    job.accepted.hyperparameters, job.inputs.settings["dpo.average_sft"] = given.model_copy(update={"dpo": dpo}), True
    monkeypatch.setattr("tunewright.launch.local.LocalLauncher.start", lambda *_: None)
    api.services.commands.start(job, "check", folder := JobFolder(home, job.id))
    spec = Spec.load(folder.spec)
    assert not spec.dpo.average_sft
    folder.run.path.mkdir()
    (folder.run.path / "spec.yaml").write_text(spec.updated("dpo.average_sft=true").to_yaml())
    api.services.commands.start(job, "train", folder)
    assert Spec.load(folder.spec).dpo.average_sft  # or its run could not be resumed


def test_trained_work_that_is_nowhere_else_outlives_keep_days(tmp_path, tiny_models, new_database, monkeypatch):
    def ended(how, checkpoint=True):
        job = until(api, submit(api, data, fields={"output_model": f"team/kept@{len(made)}"}), "running")
        if checkpoint:
            (saved := tmp_path / "jobs" / job["id"] / "run" / "iter_0000003").mkdir(parents=True)
            (saved.parent / MARKER).write_text("3")
        assert api.delete(f"{JOBS}/{job['id']}/files").status_code == 409
        if how == "cancelled":
            api.post(f"{JOBS}/{job['id']}/cancel")
        else:
            (draft := tmp_path / "draft").write_text("Error: It broke." * (how == "failed"))
            draft.rename(tmp_path / "jobs" / job["id"] / "release")
        assert settled(api, job["id"])["status"] == how
        made.append(job["id"])
        return tmp_path / "jobs" / job["id"]

    mime_commands(monkeypatch)
    with serving(tmp_path, database=new_database(), models=tiny_models) as api:
        data, made = upload(api, HELD), []
        failed, cancelled, deleted, damaged = map(ended, ("failed", "cancelled", "completed", "completed"))
        needless = [ended("completed"), ended("failed", checkpoint=False)]
        api.delete("/v1/hf/api/models/team/kept/branch/2").raise_for_status()
        with api.services.jobs.database.write() as connection:
            connection.execute(jobs.update().values(updated_at=datetime(2000, 1, 1)))
        with altered(damaged / "output" / WEIGHTS, bytes.swapcase):
            api.services.retention.remove_old()
        assert not any(folder.exists() for folder in needless)
        for folder in (failed, cancelled, deleted, damaged):
            assert (folder / "run" / "iter_0000003").exists()
            assert api.delete(f"{JOBS}/{folder.name}/files").json()["id"] == folder.name and not folder.exists()
        assert api.get(f"/v1/hf/team/kept/resolve/3/{WEIGHTS}").text == damaged.name

        commit(api, "team/kept@1", {WEIGHTS: b"published as the job was cancelled"})
        assert api.post(JOBS, json=request(data, fields={"output_model": "team/kept@1"})).status_code == 409
