"""Remedies that the server words for the command line, followed in the console. `test_own_task.py` has the data's."""

import json
import re
import shutil
from urllib.parse import unquote_plus

import pytest
import yaml
from playwright.sync_api import expect

from tunewright import Spec
from tunewright.runs.folder import locked
from tunewright.service.jobs.commands import in_api_terms

from support.browser import button, figure, link, visiting
from support.events import append, event, step, write_run
from support.jobs import JOBS, ROWS, lines, mime_commands, request, submit, until, upload
from support.outside import ROOT
from support.service import serving

pytestmark = pytest.mark.usefixtures("quick_checks")
EIGHT_BILLION = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 36, "num_attention_heads": 32}
OUT_OF_MEMORY = "Set train.recompute=full and --resume, or lower data.max_length."


@pytest.fixture
def large(browser, checkpoint, tmp_path, monkeypatch):
    """A page of a server with four GPUs, and that server. Its config gives a large model one of them."""
    folder = shutil.copytree(checkpoint("llama"), tmp_path / "large")
    config = json.loads((folder / "config.json").read_text()) | EIGHT_BILLION | {"head_dim": 128}
    (folder / "config.json").write_text(json.dumps(config))
    options = [{"training_type": "sft", "finetuning_type": kind, "num_gpus": 1} for kind in ("lora", "all_weights")]
    entry = {"model_uri": str(folder), "num_parameters": 8 * 10**9, "max_seq_length": 512, "training_options": options}
    (tmp_path / "models.yaml").write_text(yaml.safe_dump({"test/large": entry}))
    monkeypatch.setattr("tunewright.service.devices._visible_gpus", lambda: tuple("abcd"))
    mime_commands(monkeypatch)
    with serving(tmp_path / "home", models=tmp_path / "models.yaml") as api, visiting(browser, f"{api.url}/") as page:
        yield page, api


def test_a_job_gets_the_gpus_that_its_plan_advises_or_is_led_to_need_fewer(large):
    page, server = large
    page.goto(f"#/new?dataset={(data := upload(server))}&finetuning=all_weights")
    page.get_by_label("GPU", exact=True).select_option("RTX 4090")
    expect(page.locator(".notice.bad")).to_contain_text("It needs 8 such GPUs, and a job here can have 4.")
    link(page, "a LoRA method").click()
    expect(page.get_by_text("parameters on 1xRTX 4090")).to_be_visible()
    expect(page.locator(".notice.bad")).to_have_count(0)

    page.go_back()
    page.get_by_label("GPU", exact=True).select_option("H100")
    link(page, "2 such GPUs").click()
    expect(page.get_by_text("parameters on 2xH100")).to_be_visible()
    expect(page.locator(".notice.bad")).to_have_count(0)
    button(page, "Start the job").click()
    expect(page.locator(".heading .state")).to_have_text("Completed")
    (folder,) = (server.services.settings.home / "jobs").glob("cust-*")
    starts = {one["command"]: one["variables"] for one in map(json.loads, (folder / "starts").read_text().splitlines())}
    assert starts["train"]["CUDA_VISIBLE_DEVICES"] == "a,b"
    assert yaml.safe_load((folder / "spec.yaml").read_text())["parallel"]["processes"] == 2
    link(page, "Edit and run again").click()
    expect(page.get_by_label("GPUs")).to_have_value("2")

    for gpus, cause in {"5": "a job here can have 4", "0": "parallel.processes", "two": "parallel.processes"}.items():
        asked = request(data, "test/large", {"custom_fields": {"tunewright.parallel.processes": gpus}})
        refusal = server.post(JOBS, json=asked)
        assert refusal.status_code == 422 and cause in refusal.text


def test_a_layout_that_is_advised_replaces_the_jobs_own(page, server):
    page.goto(f"#/new?dataset={upload(server)}&config=test/tiny&settings=parallel.tp=2+train.recompute=full")
    expect(page.get_by_role("alert")).to_contain_text("parallel.processes=2 (a job here can have 1)")
    expect(page.get_by_role("alert").get_by_role("link", name="parallel.")).to_have_text(["parallel.shard=1"])
    link(page, "parallel.shard=1").click()
    expect(page.get_by_label("Other settings")).to_have_value("train.recompute=full parallel.shard=1")
    expect(figure(page, "Steps")).to_be_visible()


def test_a_job_that_ran_out_of_memory_runs_again_with_the_advice_and_its_own_settings(page, server, monkeypatch):
    mime_commands(monkeypatch)
    data = upload(server, {"a.jsonl": lines(ROWS), "hold": b""})
    job = submit(server, data, fields={"custom_fields": {"tunewright.train.pack_tokens": "600"}})
    until(server, job, "running")
    (server.services.settings.home / "jobs" / job / "release").write_text(f"Error: {OUT_OF_MEMORY}")
    page.goto(f"#/run?key=job/{job}")
    expect(page.get_by_role("alert")).to_contain_text("Set train.recompute=full, or lower the model's longest row.")
    link(page, "train.recompute=full").click()
    for setting in ("train.recompute=full", "train.pack_tokens=600"):
        expect(page.get_by_role("tabpanel")).to_contain_text(setting)
    expect(button(page, "Start the job")).to_be_enabled()


def test_a_command_line_run_that_was_killed_or_failed_leads_to_a_job_like_it(page, server, runs):
    folder, data = write_run(runs / "mine", step(1)), upload(server)
    given = "model.path=test/tiny-vl data.path=/mine/rows.csv train.max_steps=7 train.batch_size=3 train.lr=0.002"
    own = "lora.init=/mine/first", "train.weight_decay=0.02", "train.pack_tokens=99"
    (folder / "spec.yaml").write_text(Spec().updated(*given.split(), "lora.rank=4", *own).to_yaml())
    with locked(folder):
        page.goto("#/run?key=folder/mine")
    expect(page.get_by_role("alert")).to_contain_text("It leaves out lora.init, so")
    link(page, "Start a job like it").click()
    expect(page.get_by_role("alert")).to_contain_text("rows.csv is not on this server")
    expect(link(page, "Add a dataset")).to_be_visible()
    page.get_by_label("Dataset").select_option(data)
    expect(figure(page, "Steps")).to_have_text("7")
    expect(page.get_by_label("Model", exact=True)).to_have_value("test/tiny-vl")
    for setting in ("train.batch_size=3", "train.lr=0.002", "lora.rank=4", "train.weight_decay=0.02"):
        expect(page.get_by_role("tabpanel")).to_contain_text(setting)

    append(folder, event("error", step=1, message=OUT_OF_MEMORY))
    page.goto("#/run?key=folder/mine")
    expect(page.get_by_role("alert")).not_to_contain_text("--resume")
    link(page, "train.recompute=full").click()
    expect(page.get_by_label("Other settings")).to_have_value("train.recompute=full")
    expect(page.get_by_label("LoRA rank")).to_have_value("4")


# A remedy as the source words it, and a part of the address that it must lead to.
REMEDIES = {
    "Use a machine with more memory, or lower data.max_length.": "#/new",
    "Use a larger device, or lower data.max_length or lora.rank.": "#/models",
    "Use larger ones, or lower data.max_length or train.pack_tokens.": "&settings=",
    "Try model.weights=auto.": "settings=model.weights=auto",
    "Try lora.experts=shared.": "settings=lora.experts=shared",
    "Use train.matmul=bf16.": "settings=train.matmul=bf16",
    "distill.weights quantizes it.": "&settings=",
    "data.image_tokens makes images smaller": "&settings=",
    "To train them, use method=full.": "finetuning=all_weights",
    "Name some linear layers in lora.targets.": "#/new",
    "Leave them out with {keys}.": "#/new",
    "Raise train.batch_size.": "#/new",
    "Lower train.lr.": "#/new",
    "Give parallel.processes alone": "&settings=",
    "so raise grpo.temperature.": "#/new",
    "Try a lower learning_rate or more rows": "#/new",
    "Add rows, or a file under validation/.": "replace=team/rows",
    "`tunewright data check --json` lists": "#/dataset?name=team/rows",
    "Merge with --float32, train for longer or, with method=lora, export the adapter (--to peft or vllm).": "Export",
    "Export --to merged.": "tab=Export",
    "Use --to peft.": "tab=Export",
    "To serve them, export --to vllm or merged.": "tab=Export",
    "GET /v1/customization/targets shows its state.": "#/models",
    'To enable it, PATCH {route} with {{"enabled": true}}': "#/models",
}
LAYERS = "lora.targets, lora.tower or lora.projector"
SERVERS_OWN = ("start the server with HF_TOKEN.", "Install gcc (apt install gcc)", "free some space and try again.")
USERS_OWN = (
    "One answer was 'Install it, and set learning_rate and train.recompute=full'.",
    'The reference "it\'s batch_size" is not valid JSON.',
    "but the row has batch_size, data.system",
    "learning_rate names images, which the model is not shown",
    "the loss starts at {batch_size}",
    "Line 2 of batch_size.csv and of old/learning_rate has min_learning_rate, batch_size_note and max_tokens.",
)
RENDER = """async (text) => {
    const { advice } = await import("./_console/static/advice.js");
    const { h } = await import("./_console/static/dom.js");
    const shown = h("p", advice(text, { dataset: "team/rows" }));
    const links = [...shown.querySelectorAll("a")].map((link) => (link.remove(), link.hash));
    return [links.join(" "), shown.textContent];
}"""


def test_each_remedy_leads_to_its_place_and_leaves_no_flag_or_setting_to_type(page):
    source = "".join(file.read_text() for file in (ROOT / "src/tunewright").rglob("*.py"))
    for remedy, address in REMEDIES.items():
        assert remedy in source
        links, rest = page.evaluate(RENDER, in_api_terms(remedy.format(route="/v1/a", keys=LAYERS), {}))
        assert address in unquote_plus(links) and not re.search(r"--\w|\w[._]\w|/v1", rest), (remedy, links, rest)
    for remedy in SERVERS_OWN:
        assert remedy in source and "for whoever runs it" in page.evaluate(RENDER, remedy)[1]
    for text in USERS_OWN:
        assert page.evaluate(RENDER, text) == ["", text]


def test_columns_that_are_named_like_hyperparameters_keep_their_names(page, server):
    data = upload(server, {"a.csv": b"question,max_tokens,learning_rate,batch_size_note\n" + b"q,1,2,3\n" * 9})
    page.goto(f"#/dataset?name={data}")
    expect(page.get_by_role("alert")).to_contain_text("keys are question, max_tokens, learning_rate, batch_size_note,")
    expect(link(page, "the choices under Columns")).to_be_visible()
    data = upload(server, {"a.jsonl": lines(row | {"max_tokens": 5, "learning_rate": 1} for row in ROWS)})
    page.goto(f"#/dataset?name={data}")
    expect(page.locator(".notes")).to_contain_text("these columns are not read: learning_rate, max_tokens")
