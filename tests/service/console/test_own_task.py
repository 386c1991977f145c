"""A user's own task in the console alone, and the remedies that it offers on the way."""

import gzip
import re

import openpyxl
import pytest
from playwright.sync_api import expect

from support.browser import button, choose, drop, figure, link
from support.jobs import JOBS, ROWS, fork_commands, lines, request, submit, until, upload

pytestmark = pytest.mark.usefixtures("quick_checks")
TEAMS = {"cost rose": "pay", "net fell": "it"}
PAIRS = [{"prompt": f"pair {number}", "chosen": "b", "rejected": "c"} for number in range(6)]


def add_dataset(page, name, files):
    page.goto("#/datasets")
    drop(page, files)
    page.get_by_label("Dataset name").fill(name)
    button(page, "Upload and check").click()


def test_several_columns_make_an_answer_in_json_that_is_scored_by_field(page, tmp_path, monkeypatch):
    fork_commands(monkeypatch)
    sheet = (book := openpyxl.Workbook()).active
    for row in (["Support export, March"], [], ["Ticket No.", "Order", "Customer Message", "Team", "Urgent?"]):
        sheet.append(row)
    for number in range(40):
        message, team = list(TEAMS.items())[number % 2]
        sheet.append([1000 + number, number, message, team, "no"])
    book.save(tmp_path / "tickets.xlsx")

    link(page, "Datasets").click()
    choose(page, button(page, "Choose files"), tmp_path / "tickets.xlsx")
    button(page, "Upload and check").click()
    preview = page.get_by_role("region", name="Preview")
    expect(preview).to_contain_text("Choose a question and an answer")
    for column, role in {"Order": "Question", "Customer Message": "Question", "Team": "Answer"}.items():
        page.get_by_label(f"Role of {column}").select_option(role)
    expect(preview.locator("pre")).to_have_text(["Order: 0\nCustomer Message: cost rose", "pay"])
    page.get_by_label("Role of Urgent?").select_option("Answer")
    page.get_by_label("Question's template").fill("{Order} {Customer Mesage}")
    expect(preview).to_contain_text("names 'customer_mesage', but the row has")
    page.get_by_label("Question's template").fill("{Order} {Customer Message}")
    page.get_by_label("System prompt", exact=True).fill("Route it.")
    page.reload()  # with nothing saved yet
    button(page, "Next row").click()
    expect(preview.locator("pre")).to_have_text(["Route it.", "1 net fell", '{"Team": "it", "Urgent?": "no"}'])
    button(page, "Save and check").click()
    expect(figure(page, "Usable rows")).to_have_text("40")
    expect(page.locator(".notes li")).to_have_text(["With no validation file, a job holds out 4 rows to validate on."])

    link(page, "Start a job").click()
    for label, text in {"Epochs": "10", "Rows a step": "4", "Learning rate": "7e-3", "Name": "Routing <b>"}.items():
        page.get_by_label(label, exact=True).fill(text)
    expect(page.get_by_role("tabpanel")).to_contain_text("data.user_template={Order} {Customer Message}")
    button(page, "Start the job").click()
    expect(page.locator(".heading .state")).to_have_text("Completed")

    page.get_by_role("tab", name="Score").click()
    page.get_by_label("Most new tokens").fill("64")
    button(page, "Score against the base").click()
    expect(page.locator(".notice.good").first).to_contain_text("Tuning helped: exact match went from 0.0% to 100.0%.")
    expect(page.get_by_role("tabpanel")).to_contain_text("validation rows: 4 rows, scored by json")
    expect(page.get_by_role("row", name="Team").locator("td")).to_have_text(["Team", "4", "0.0%", "100.0%"])
    page.get_by_role("tab", name="Report").click()
    expect(page.frame_locator("iframe").locator("h1")).to_have_text("Routing <b>")

    page.get_by_role("tab", name="Export").click()
    expect(button(page, "Export: Merged model")).to_be_visible()
    expect(page.get_by_role("tabpanel")).not_to_contain_text("GGUF")  # this server has no llama.cpp


def test_a_failed_job_leads_to_its_columns_and_back_to_its_form(page, server, monkeypatch):
    fork_commands(monkeypatch)
    data = upload(server, {"rows.csv": b"Questions,Answers\n" + b"".join(b"q%d,a\n" % n for n in range(9))})
    job = until(server, submit(server, data, epochs=7))["id"]
    page.goto(f"#/run?key=job/{job}")
    expect(page.get_by_role("alert")).not_to_contain_text("data.columns")
    link(page, "the choices under Columns").click()
    page.get_by_label("Role of Questions").select_option("Question")
    page.get_by_label("Role of Answers").select_option("Answer")
    button(page, "Save and check").click()
    expect(figure(page, "Usable rows")).to_have_text("9")
    page.go_back()
    link(page, "Edit and run again").click()
    expect(figure(page, "Steps")).to_have_text("14")


def test_a_setting_in_a_message_is_applied_by_following_it(page):
    add_dataset(page, "labelled", {"a.csv": "question,answer,label\n" + "".join(f"q{n},a,{n % 2}\n" for n in range(8))})
    link(page, "data.columns.label=").click()
    expect(page.get_by_label("Role of answer")).to_have_value("completion")
    button(page, "Save and check").click()
    expect(figure(page, "Usable rows")).to_have_text("8")


def test_long_rows_lead_to_the_models_limit(page, server):
    data = upload(server, {"rows.jsonl": lines({"prompt": f"{n}" + "x" * 520, "completion": "y"} for n in range(4))})
    page.goto(f"#/dataset?name={data}&config=test/tiny-vl")
    remedy = page.get_by_role("link", name=re.compile(r"a longest row of \d+"))
    tokens = re.search(r"\d+", remedy.inner_text())[0]
    remedy.click()
    with page.expect_response(lambda reply: reply.request.method == "PATCH"):
        page.get_by_label("Longest row of test/tiny-vl").fill(tokens)
        page.keyboard.press("Enter")
    page.go_back()
    expect(figure(page, "Usable rows")).to_have_text("4")

    server.patch("/v1/customization/targets/test/tiny-vl", json={"enabled": False})
    page.goto("#/models")
    button(page, "Enable test/tiny-vl").click()
    button(page, "Enable it").click()
    expect(page.locator(".state")).to_have_text(["Ready", "Ready"])


def test_mixed_pairs_and_answers_get_their_lines_and_a_way_on(page, server):
    data = upload(server, {"rows.jsonl": lines([*ROWS[:2], *PAIRS])})
    page.goto(f"#/dataset?name={data}")
    expect(page.get_by_label("Rows", exact=True)).to_have_value("dpo")
    expect(page.locator("section td")).to_contain_text(["1", "only one answer", "2", "only one answer"])
    link(page, "Start a job").click()
    expect(button(page, "Start the job")).to_be_disabled()
    link(page, "the bad rows to skip to 25%").click()
    expect(page.get_by_text("2 bad rows will be skipped.")).to_be_visible()
    expect(button(page, "Start the job")).to_be_enabled()


@pytest.mark.parametrize(
    ("training", "validation", "method", "cause"),
    [
        (ROWS, [{"prompt": "no answer"}], "sft", "(validation) has no row to learn from"),
        (PAIRS, ROWS, "dpo", "The validation rows have one answer each"),
        (ROWS, ROWS, "dpo", "so they need training_type sft"),
    ],
)
def test_the_plan_refuses_what_the_job_would(server, training, validation, method, cause):
    data = upload(server, {"training/a.jsonl": lines(training), "validation/b.jsonl": lines(validation)})
    body = {"job": request(data, training_type=method), "url": server.url}
    while "waiting" in (found := server.post("/_console/preview", json=body).json()):
        pass
    assert cause in found["obstacle"]


def test_a_dataset_is_replaced_and_deleted_and_its_name_is_free_again(page, server, tmp_path):
    add_dataset(page, "mine", {"old.csv": "prompt,completion\na,b\nc,d\n", "valid.csv": "prompt,completion\ne,f\n"})
    expect(figure(page, "Usable rows")).to_have_text("2")
    expect(page.get_by_text("Nothing stands out.")).to_be_visible()
    link(page, "Replace files").click()
    (tmp_path / "new.jsonl.gz").write_bytes(gzip.compress(lines(ROWS)))
    choose(page, button(page, "Choose files"), tmp_path / "new.jsonl.gz")
    button(page, "Upload and check").click()
    expect(figure(page, "Usable rows")).to_have_text("20")
    files = server.get("/v1/hf/api/datasets/default/mine").json()["siblings"]
    assert {file["rfilename"] for file in files} == {".roles.json", "new.jsonl.gz"}

    add_dataset(page, "mine", {"rows.jsonl": lines(ROWS[:5]).decode()})
    button(page, "Choose another name").click()
    expect(page.get_by_label("Dataset name")).to_be_enabled()
    server.delete("/v1/datasets/default/mine")  # which leaves its files, as an upload that was cut does
    button(page, "Upload and check").click()
    button(page, "Replace the files").click()
    expect(figure(page, "Usable rows")).to_have_text("5")

    button(page, "Delete").click()
    button(page, "Delete the dataset").click()
    expect(page.get_by_role("heading", name="Datasets")).to_be_visible()
    assert {server.get(f"/v1/{path}/default/mine").status_code for path in ("datasets", "hf/api/datasets")} == {404}
    upload(server)
    page.goto("#/new?dataset=default/mine")
    expect(page.get_by_role("alert")).to_contain_text("mine is not on this server")
    expect(button(page, "Start the job")).to_be_disabled()


def test_a_name_is_taken_only_if_the_hubs_client_takes_it(page):
    from huggingface_hub.utils import HFValidationError, validate_repo_id

    page.goto("#/datasets")
    drop(page, {"x.git.jsonl": "{}"})
    expect(field := page.get_by_label("Dataset name")).to_have_value("x")
    for name in ("a--b", "a..b", "x.git", "a-"):
        field.fill(name)
        expect(page.locator("input:invalid")).to_have_count(1)
        with pytest.raises(HFValidationError):
            validate_repo_id(f"default/{name}")
    field.fill("a-b.git_1")
    expect(page.locator("input:invalid")).to_have_count(0)


def test_back_and_reload_keep_what_was_chosen(page, server):
    page.goto(f"#/dataset?name={upload(server)}")
    page.get_by_label("Model").select_option("test/tiny-vl")
    page.reload()
    expect(page.get_by_label("Model")).to_have_value("test/tiny-vl")
    link(page, "Start a job").click()
    typed = {"Epochs": "5", "Learning rate": "3e-4", "Stop early after": "2", "Name": "a & b?"}
    for label, text in typed.items():
        page.get_by_label(label, exact=True).fill(text)
    page.get_by_label("Learning rate").press("ArrowDown")
    page.get_by_label("Method").select_option("Supervised, all weights")
    link(page, "Runs").click()
    page.go_back()
    for label, text in (typed | {"Model": "test/tiny-vl", "Method": "Supervised, all weights"}).items():
        expect(page.get_by_label(label, exact=True)).to_have_value(text)
    expect(page.get_by_role("tabpanel")).to_contain_text("train.patience_epochs=2")


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"data.confined": "false"}, "not a setting that can be given there"),
        ({"data.user_template": "no column"}, "should name 1 to"),
        ({"data.columns.promt": "a"}, "Did you mean prompt?"),
        ({"data.system": ["a"]}, "data.system"),
    ],
)
def test_a_datasets_bad_setting_refuses_the_job(server, fields, cause):
    data, ours = upload(server), {f"tunewright.{key}": value for key, value in fields.items()}
    server.patch(f"/v1/datasets/{data}", json={"custom_fields": ours})
    refusal = server.post(JOBS, json=request(data))
    assert refusal.status_code == 422 and cause in refusal.text
