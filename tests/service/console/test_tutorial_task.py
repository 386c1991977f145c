"""The tutorial's task in the console alone, with the built-in catalogue's SmolLM2 and real llama.cpp."""

import re
import shlex
import zipfile

import openpyxl
import pytest
from playwright.sync_api import expect

from support import llama
from support.browser import button, choose, figure, link, visiting
from support.jobs import fork_commands
from support.outside import ROOT, SMOL_LM, hub_model
from support.service import serving

pytestmark = [pytest.mark.long, pytest.mark.usefixtures("quick_checks")]
TICKETS = ROOT / "docs/tickets"


@pytest.fixture
def page(browser, tmp_path, monkeypatch):
    hub_model(SMOL_LM, weights=True)
    monkeypatch.setenv("PATH", llama.variables(tmp_path)["PATH"])
    fork_commands(monkeypatch)
    with serving(tmp_path / "home", llama_cpp=llama.CHECKOUT) as server, visiting(browser, f"{server.url}/") as opened:
        opened.goto("")
        yield opened


def test_from_a_workbook_of_tickets_to_a_gguf_file_that_routes_them(page, tmp_path):
    link(page, "Add a dataset").click()
    choose(page, button(page, "Choose files"), [TICKETS / "train.xlsx", TICKETS / "test.xlsx"])
    page.get_by_label("Dataset name").fill("tickets")
    button(page, "Upload and check").click()
    page.get_by_label("Role of ticket").select_option("Question")
    page.get_by_label("Role of team").select_option("Answer")
    page.get_by_label("System prompt", exact=True).fill("Name the team.")
    preview = page.get_by_role("region", name="Preview").locator("pre")
    expect(preview).to_have_text(["Name the team.", "I was charged twice this month.", "billing"])
    button(page, "Save and check").click()
    expect(figure(page, "Usable rows")).to_have_text("40")

    link(page, "Start a job").click()
    expect(page.get_by_label("Model")).to_have_value(SMOL_LM)
    for label, text in {"Epochs": "3", "Rows a step": "4", "Learning rate": "5e-4", "Name": "ticket-router"}.items():
        page.get_by_label(label, exact=True).fill(text)
    button(page, "Start the job").click()
    expect(page.locator(".heading .state")).to_have_text(re.compile("Completed|Did not help|Failed"), timeout=900_000)
    expect(page.locator(".notice").first).to_contain_text("Tuning helped: the validation loss fell")

    page.get_by_role("tab", name="Score").click()
    page.get_by_label("Rows to score").select_option("test")
    page.get_by_label("Metric").select_option("Classes")
    page.get_by_label("Most new tokens").fill("8")
    button(page, "Score against the base").click()
    expect(page.locator(".notice.good").first).to_contain_text("Tuning helped: exact match went from 0.0% to")
    expect(page.get_by_role("tabpanel")).to_contain_text("12 rows, scored by label")
    accuracy = float(figure(page, "Tuned").inner_text().partition("%")[0]) / 100
    _, *rows = openpyxl.load_workbook(TICKETS / "test.xlsx").active.values
    classes = page.get_by_role("table").filter(has_text="F1 of the class").locator("td:first-child")
    expect(classes).to_have_text(sorted({team for *_, team in rows}))
    page.get_by_role("tab", name="Report").click()
    report = page.frame_locator("iframe")
    expect(report.locator("h1")).to_have_text("ticket-router")
    expect(report.locator(".verdict")).to_contain_text(["validation loss fell", "exact match went from"])
    assert not re.search(r"/(tmp|home|root)/", report.locator("body").inner_text() + page.content())

    page.get_by_role("tab", name="Export").click()
    button(page, "Export: GGUF, Q8_0").click()  # `test_tutorial.py` runs the unquantized file
    with page.expect_download() as download:
        link(page, "Download: GGUF, Q8_0").click()
    expect(page.get_by_role("tabpanel")).to_contain_text("Quantizing to Q8_0 may change answers.")
    expect(page.get_by_role("tabpanel")).not_to_contain_text(re.compile("of the form|tunewright eval"))
    with zipfile.ZipFile(download.value.path()) as archive:
        archive.extractall(tmp_path / "download")
    (folder,) = (tmp_path / "download").iterdir()
    assert (folder / "model.gguf").stat().st_size < 1.2 * 135e6  # about a byte for each parameter
    assert "FROM ./model.gguf" in (folder / "Modelfile").read_text()
    assert str(tmp_path) not in (folder / "README.md").read_text()

    command = shlex.join(["llama-server", "--model", str(folder / "model.gguf"), "--temp", "0"])
    with llama.llama_server(command, tmp_path / "llama") as server:
        replies = [
            llama.post(server, "/v1/chat/completions", messages=llama.chat(row[2]), max_tokens=8) for row in rows
        ]
    right = [reply["choices"][0]["message"]["content"] == row[3] for reply, row in zip(replies, rows, strict=True)]
    assert 0.8 < sum(right) / len(rows) == pytest.approx(accuracy, abs=1e-3)
