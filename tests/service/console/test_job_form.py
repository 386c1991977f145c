"""The job form, as a job or a command-line run fills it."""

import re
from urllib.parse import quote

import pytest
from playwright.sync_api import expect

from tunewright import Spec
from tunewright.service.console.job_form import form_of_run
from tunewright.service.jobs.commands import JobFolder

from support.browser import button, figure, link
from support.events import append, event, step, write_run
from support.jobs import JOBS, ROWS, completed, lines, mime_commands, submit, until, upload

pytestmark = pytest.mark.usefixtures("quick_checks")
GRPO = {
    "reward": ["boxed", "exact"],
    "reward_weights": [1, 0.5],
    "ref_policy_kl_penalty": 0.04,
    "generation_temperature": 0.7,
    "loss": "cispo",
    "normalize_rewards": False,
    "max_new_tokens": 8,
}
LORA = {"adapter_dim": 4, "adapter_dropout": 0.1, "target_modules": ["*_proj"]}
TOOLS = [{"type": "function", "function": {"name": "f", "description": "a = b\nc", "parameters": {}}}]
DATA = {
    "dataset_parameters": {"tools": TOOLS, "max_skipped": 0},
    "custom_fields": {"tunewright.train.offload": "false"},
}
MADE = {
    "grpo": {"grpo": GRPO, "max_steps": 200, "seed": 0},
    "dpo": {"dpo": {"ref_policy_kl_penalty": 0.3, "sft_loss_weight": 0.2}, "lora": LORA, "min_learning_rate": 1e-7},
    "sft": {"sft": {"hidden_dropout": 0.1}, "optimizer": "adam_with_flat_lr", "warmup_steps": 0, "fields": DATA},
    "distillation": {"distillation": {"teacher": "test/tiny-vl"}, "sequence_packing_enabled": False},
}


def cancelled(server, job):
    server.post(f"{JOBS}/{job}/cancel").raise_for_status()
    return until(server, job)


def start(page):
    with page.expect_response(lambda reply: reply.url.endswith(JOBS)) as started:
        page.locator("form").evaluate("form => form.requestSubmit()")  # without waiting for the plan
    return started.value.json()


@pytest.mark.parametrize("training", MADE)
def test_a_job_that_is_run_again_is_the_same_job(page, server, monkeypatch, training):
    mime_commands(monkeypatch)
    data = upload(server, {"a.jsonl": lines(ROWS), "hold": b""})
    first = cancelled(server, submit(server, data, training_type=training, **MADE[training]))
    page.goto(f"#/run?key=job/{first['id']}")
    expect(page.locator(".facts a")).to_have_attribute("href", re.compile(f"training={training}"))
    link(page, "Edit and run again").click()
    expect(page.get_by_label("Other hyperparameters")).to_be_visible()
    page.reload()
    expect(button(page, "Start the job")).to_be_visible()
    second = cancelled(server, start(page)["id"])
    for part in ("hyperparameters", "dataset_parameters", "custom_fields", "config", "dataset"):
        assert second.get(part) == first.get(part)


def test_a_methods_hyperparameters_go_and_return_with_it(page, server):
    given = "warmup_steps=2\nlora.adapter_dropout=0\ngrpo.loss=cispo"
    page.goto(f"#/new?dataset={upload(server)}&training=grpo&others={quote(given)}")
    others = page.get_by_label("Other hyperparameters")
    page.get_by_label("Method").select_option("Supervised, all weights")
    expect(others).to_have_value("warmup_steps=2")
    expect(page.get_by_role("tabpanel")).to_contain_text("train.warmup_steps=2")
    page.get_by_label("Method").select_option("GRPO, LoRA")
    expect(others).to_have_value(given)
    others.fill("epochs=2")
    expect(page.get_by_role("alert")).to_contain_text("epochs has a field of its own")
    others.fill("")
    page.get_by_label("Method").select_option("DPO, LoRA")
    link(page, "Open the dataset").click()  # since its rows are not pairs
    expect(page.get_by_label("Rows", exact=True)).to_have_value("dpo")


def test_a_method_that_the_config_lacks_is_never_replaced_by_another(page, server):
    option = {"training_type": "sft", "finetuning_type": "lora", "num_gpus": 1, "micro_batch_size": 1}
    config = {"name": "sft", "namespace": "only", "target": "test/tiny", "max_seq_length": 512}
    server.post("/v1/customization/configs", json=config | {"training_options": [option]}).raise_for_status()
    data = upload(server)
    kinds = {"Prompts, for rewards": "GRPO", "Preference pairs": "DPO", "Answers, for distillation": "Distillation"}
    for kind, method in kinds.items():
        page.goto(f"#/dataset?name={data}&config=only/sft")
        page.get_by_label("Rows", exact=True).select_option(kind)
        expect(page.get_by_role("alert")).to_contain_text(f"config does not offer {method} training. Choose another")
        expect(figure(page, "Usable rows")).to_have_count(0)
        link(page, "Start a job").click()
        expect(page.get_by_role("alert")).to_contain_text(f"config does not offer {method}, LoRA. Choose another")
        expect(button(page, "Start the job")).to_be_disabled()

    page.get_by_label("Model", exact=True).select_option("test/tiny")
    expect(page.get_by_label("Method")).to_have_value("Distillation, LoRA")
    expect(figure(page, "Steps")).to_be_visible()
    page.get_by_label("Model", exact=True).select_option("only/sft")
    expect(page.get_by_role("alert")).to_contain_text("does not offer Distillation")
    page.get_by_label("Method").select_option("Supervised, LoRA")
    expect(figure(page, "Steps")).to_be_visible()
    page.goto(f"#/dataset?name={data}&config=test/tiny&training=distillation")
    expect(figure(page, "Usable rows")).to_have_text("20")


@pytest.mark.parametrize(
    ("given", "others", "left_out"),
    [
        ("train.device=cpu train.recompute=none lora.experts=none parallel.tp=1 train.mtp_weight=0", "", []),
        (
            "objective=grpo grpo.beta=0.1 grpo.scale_rewards=none lora.init=first",
            "grpo.ref_policy_kl_penalty=0.1\ngrpo.normalize_rewards=false",
            ["lora.init"],
        ),
        ("objective=dpo dpo.beta=0.5 train.schedule=wsd", "dpo.ref_policy_kl_penalty=0.5", ["train.schedule"]),
        (
            "train.schedule=constant lora.targets=q_proj train.max_grad_norm=2",
            'optimizer=adamw_with_flat_lr\nlora.target_modules=["q_proj"]',
            ["train.max_grad_norm"],
        ),
        ("lora.dora=true", "lora.use_dora=true", []),
        ("objective=distill distill.teacher=a/b distill.on_policy=true", "", ["distill.on_policy"]),
    ],
)
def test_a_command_line_runs_settings_are_carried_or_named(given, others, left_out):
    form, named = form_of_run(Spec().updated(*given.split()))
    assert (form.get("others", ""), named) == (others, left_out) and "settings" not in form


def test_a_jobs_run_and_report_have_none_of_the_servers_paths(server, monkeypatch):
    mime_commands(monkeypatch)
    job = completed(server, submit(server, data := upload(server)))["id"]
    home, model = server.services.settings.home, server.services.catalogue.folder("test/tiny")
    folder = JobFolder(home, job)
    text = f"Read {folder.data}/a.jsonl for {model}, in {folder.run.path} and {home}/cache."
    run = write_run(folder.run.path, model=str(model))
    append(run, event("resume", notes=[text]), step(1, answers=[{"row": text}]), event("error", message=text))
    (run / "report.html").write_text(f"<p>{text}</p>")
    for route, places in {"run": 3, "report": 1}.items():
        reply = server.get(f"/_console/{route}", params={"key": f"job/{job}"}).text
        assert reply.count(f"Read {data}/a.jsonl for ") == places
        assert str(home) not in reply and str(model) not in reply
