"""Jobs with rewards, through the console and NVIDIA's SDK, and the ways by which a user's code must not get in."""

import pytest
import yaml
from playwright.sync_api import expect

from tunewright.service.console.runs import summarize_run

from support import clients, sampling
from support.browser import PREFIX, TOKEN, button, figure, link
from support.jobs import JOBS, completed, fork_commands, lines, request, submit, until, upload
from support.sampling import ANSWERS, MARKUP, ROWS, made_up

pytestmark = pytest.mark.usefixtures("quick_checks")


@pytest.fixture(scope="module")
def tiny_models(checkpoint, tmp_path_factory):
    folder = tmp_path_factory.mktemp("catalogue")
    options = [{"training_type": training, "finetuning_type": "lora", "num_gpus": 1} for training in ("sft", "grpo")]
    model = {"model_uri": str(sampling.write_torn_model(checkpoint("llama"), folder)), "training_options": options}
    (folder / "models.yaml").write_text(yaml.safe_dump({"test/tiny": model | {"max_seq_length": 512}}))
    return folder / "models.yaml"


def test_a_job_from_the_form_learns_to_box_its_answers(page, server, monkeypatch):
    fork_commands(monkeypatch)
    data = upload(server, {"training/a.jsonl": lines([*ROWS, {"prompt": "net"}]), "validation/b.jsonl": lines(ROWS)})
    page.goto(f"#/dataset?name={data}&columns=1")
    page.get_by_label("Rows", exact=True).select_option("Prompts, for rewards")
    expect(figure(page, "Usable prompts")).to_have_text("2")
    expect(page.get_by_text("no reference: give")).to_be_visible()
    expect(page.get_by_role("main")).not_to_contain_text("ith loss")
    page.reload()
    expect(page.get_by_role("region", name="Preview")).to_contain_text("Reference, for the rewardrose")

    link(page, "Start a job").click()
    expect(page.get_by_label("Method")).to_have_value("GRPO, LoRA")
    page.get_by_label("Reward", exact=True).select_option("boxed")
    typed = {"Answers per prompt": "12", "Longest answer, tokens": "16", "Epochs": "10", "Learning rate": "2e-3"}
    for label, text in typed.items():
        page.get_by_label(label, exact=True).fill(text)
    for setting in ("grpo.generations=12", "grpo.max_new_tokens=16", 'grpo.reward=["boxed"]', "train.lr=0.002"):
        expect(page.get_by_role("tabpanel")).to_contain_text(setting)
    expect(figure(page, "Steps")).to_have_text("10")
    button(page, "Start the job").click()
    expect(page.locator(".heading .state")).to_have_text("Completed")
    expect(page.locator(".notice.good")).to_contain_text(
        "the validation reward rose from 0.0000 before training to 1.0"
    )
    expect(page.get_by_role("main")).not_to_contain_text("validation loss")

    page.get_by_role("tab", name="Score").click()
    expect(page.get_by_label("Metric")).to_have_value("boxed")
    button(page, "Score against the base").click()
    for name, base in ("Has a box", "0.0%"), ("Right, boxed or not", "100.0%"):
        expect(page.get_by_role("row", name=name).locator("td")).to_have_text([name, "2", base, "100.0%"])
    link(page, "Edit and run again").click()
    for label, text in (typed | {"Reward": "boxed", "Learning rate": "0.002"}).items():
        expect(page.get_by_label(label, exact=True)).to_have_value(text)

    nemo = clients.sdk()(server.url + PREFIX, default_headers={"authorization": f"Bearer {TOKEN}"})
    job = nemo.customization.jobs.retrieve(next(iter(nemo.customization.jobs.list())).id)
    status = job.status_details
    assert (status.val_loss, status.val_reward, status.metrics.metrics.val_loss) == (None, 1, [])
    assert len(status.metrics.metrics.val_reward) == 10 and status.metrics.metrics.train_entropy
    for model, answer in (job.output_model, "\\boxed{rose}"), ("test/tiny", "rose"):
        question = {"messages": [{"role": "user", "content": "cost"}], "max_tokens": 16, "temperature": 0}
        assert nemo.chat.completions.create(model=model, **question).choices[0].message.content == answer

    page.goto("#/")
    expect(page.get_by_role("row", name="Completed").locator("td").nth(6)).to_have_text("1.000reward")


def test_no_request_can_name_a_users_code(server, tmp_path, monkeypatch):
    fork_commands(monkeypatch)
    code = f"open({str(mark := tmp_path / 'ran')!r}, 'w')\ndef score(completions, **_): return [1] * len(completions)"
    (file := tmp_path / "mine.py").write_text(code)
    own, rows = f"{file}:score", [row | {"reward": f"{file}:score", "agent_ref": {"name": str(file)}} for row in ROWS]
    data = upload(
        server, {"training/a.jsonl": lines(rows), "validation/b.jsonl": lines(rows), "mine.py": code.encode()}
    )
    marked = upload(server)
    server.patch(f"/v1/datasets/{marked}", json={"custom_fields": {"tunewright.grpo.reward": own}})

    fields = {"grpo.reward": own}, {"grpo": {"reward": own}}, {"data.confined": False}, {"lora.experts": {"x": own}}
    rewards = own, [own], ["boxed", own], f"boxed,{own}", "mine.py:score", "python:score", {"file": own}
    bodies = [request(data, training_type="grpo", grpo={"reward": reward}) for reward in rewards]
    bodies += [request(data, training_type="grpo", grpo={"environment": {"name": own}})]
    bodies += [request(marked, training_type="grpo")]
    for one in fields:
        custom = {"custom_fields": {f"tunewright.{key}": value for key, value in one.items()}}
        bodies += [request(data, fields=custom, training_type="grpo")]
    for body in bodies:
        assert server.post(JOBS, json=body).status_code == 422
        for route, asked in ("check", body), ("preview", {"job": body, "url": server.url}):
            reply = server.post(f"/_console/{route}", json=asked)
            assert reply.status_code == 422 or reply.json().keys() == {"problem"}
    assert "never runs a user's code" in server.post(JOBS, json=bodies[0]).text

    job = completed(server, submit(server, data, training_type="grpo", grpo={"max_new_tokens": 16}))["id"]
    assert server.post(f"/_console/jobs/{job}/score", json={"metric": own}).status_code == 422
    assert not mark.exists()


def test_rows_without_answers_fail_the_job_before_it_trains(server, monkeypatch):
    fork_commands(monkeypatch)
    data = upload(server, {"rows.jsonl": lines({"prompt": f"cost {number}"} for number in range(9))})
    job = until(server, submit(server, data, training_type="grpo"))
    assert job["status"] == "failed" and "no reference" in job["status_details"]["status_logs"][-1]["detail"]


def test_a_run_page_shows_rewards_and_keeps_answers_as_text(page, runs):
    made_up(runs / "worse", (0.5, 0.25))
    page.goto("#/run?key=folder/worse")
    shown = {"Last reward": "0.625 ± 0.400", "Best validation": "0.250 at step 3", "Answer length": "6.5 tokens"}
    for label, text in (shown | {"Cut off": "12.5%", "Entropy": "1.500"}).items():
        expect(figure(page, label)).to_have_text(text)
    expect(page.locator(".notice.bad")).to_contain_text("the validation reward fell")
    titles = page.locator("figure:visible h2").all_inner_texts()
    assert titles[:4] == ["Reward", "Reward: mine.py:<lambda>", "Reward: boxed", "Reward spread"]
    assert "Loss" not in titles and "Divergence from the model as it began" in titles
    assert page.locator("pre:visible").all_text_contents() == ["<b>cost</b>", MARKUP, "fell"] * 2


def test_long_answers_do_not_hide_the_last_step_from_the_list(tmp_path):
    longest = [one | {"prompt": "😀" * 2000, "answer": "😀" * 2000} for one in ANSWERS]
    summary = summarize_run(made_up(tmp_path / "run", answers=longest).path)
    assert (summary["step"], summary["reward"], summary["best_validation"]) == (3, 0.625, 0.75)
