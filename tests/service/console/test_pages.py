"""The console in real Chromium, behind a token and a path prefix. Any error in its console fails a test."""

import json
import re
import shutil
import string
import uuid
import zipfile

import datasets
import pytest
from PIL import Image
from playwright.sync_api import expect

import tunewright
from tunewright.runs.folder import Verdict
from tunewright.service.jobs.schemas import Progress

from support import clients, tiny
from support.browser import TOKEN, button, choose, drop, expect_errors, figure, open_tab, press, type_into
from support.cluster import wait_for
from support.events import append, event, step, write_run
from support.jobs import ROWS, completed, fork_commands, lines, mime_commands, submit, upload

MARKUP = "<img src=x onerror=alert(1)>"
ANSWER = "<hr>"


def test_from_a_folder_of_rows_to_an_adapter_by_keyboard(page, server, tmp_path, checkpoint):
    (folder := tmp_path / "my pages").joinpath("images").mkdir(parents=True)
    Image.new("RGB", (64, 48), "teal").save(picture := folder / "images/a #1.png")
    taught = f"<think>\n{ANSWER}</think>ok"
    rows = [tiny.chat_row(f"{MARKUP} {n}", taught, "images/a #1.png" if n < 4 else None) for n in range(20)]
    rows[4] = tiny.chat_row("outside", ANSWER, str(picture))
    rows[6] = {"messages": [{"role": MARKUP, "content": "?"}]}
    tiny.write_rows(folder / "rows.jsonl", rows)

    press(page, page.get_by_role("link", name="Datasets"))
    choose(page, button(page, "Choose a folder"), folder)
    expect(page.get_by_label("Dataset name")).to_be_focused()
    page.keyboard.press("Enter")
    expect(page.get_by_role("heading", name="my-pages")).to_be_visible()
    expect(page.get_by_label("Model")).to_have_value("test/tiny-vl")  # since the rows have images
    for label, value in {"Usable rows": "18", "Bad rows": "2", "Images": "4"}.items():
        expect(figure(page, label)).to_have_text(value)
    expect(page.locator("section td")).to_contain_text(["5", "must be a file of the data set", "7", MARKUP])
    tokens = page.locator(".tokens:visible")
    expect(tokens).to_contain_text(MARKUP)
    expect(tokens.locator("mark")).to_contain_text(ANSWER)
    expect(tokens.locator("mark")).not_to_contain_text(MARKUP)
    expect(page.get_by_alt_text(re.compile("An image of line"))).to_have_js_property("naturalWidth", 64)

    press(page, page.get_by_role("link", name="Start a job"))
    for label, text in {"Epochs": "12", "Rows a step": "4", "Learning rate": "0.007", "Name": MARKUP}.items():
        type_into(page, page.get_by_label(label, exact=True), text)
    press(page, page.get_by_text("More", exact=True))
    type_into(page, page.get_by_label("Most bad rows to skip"), "10")
    expect(page.get_by_role("tabpanel")).to_contain_text("data.max_skipped=0.1")
    expect(figure(page, "Steps")).to_have_text("48")
    expect(figure(page, "Memory")).to_contain_text("GiB")
    expect(page.get_by_role("tabpanel")).to_contain_text("train.lr=0.007")
    expect(open_tab(page, "Python SDK")).to_contain_text(f'name="{MARKUP}"')
    press(page, button(page, "Start the job"))

    expect(page.get_by_role("heading", name=MARKUP)).to_be_visible()
    expect(page.locator(".chart.large polyline").first).to_be_visible()
    expect(page.locator(".heading .state")).to_have_text("Running")
    expect(page.locator(".heading .state")).to_have_text("Completed")
    expect(page.locator(".notice.good")).to_contain_text("Tuning helped: the validation loss fell from")
    job = server.get("/v1/customization/jobs").json()["data"][0]
    run = tunewright.Run(server.services.settings.home / "jobs" / job["id"] / "run")
    press(page, page.get_by_role("group", name=re.compile("^Loss by step")), "End")
    expect(page.locator(".large:visible .readout")).to_contain_text("Step 48")
    shown = page.locator(".large:visible .readout strong").first.inner_text()
    assert float(shown) == pytest.approx(run.events("step")[-1]["loss"], rel=0.01)
    expect(open_tab(page, "Logs")).to_contain_text(MARKUP)

    open_tab(page, "Compare")
    type_into(page, page.get_by_label("Question"), f"{MARKUP} 1")
    choose(page, page.get_by_label("Image"), picture, "Space")
    expect(button(page, "Remove")).to_be_visible()
    press(page, page.get_by_text("More", exact=True))
    type_into(page, page.get_by_label("Longest answer"), "24")
    with page.expect_request("**/chat/completions") as asked:
        page.keyboard.press("Enter")
    assert asked.value.post_data_json["stream"] and "data:image/png" in asked.value.post_data
    base, tuned = (page.get_by_role("region", name=name) for name in ("Base", "Tuned"))
    expect(tuned.locator(".answer")).to_contain_text(ANSWER)
    expect(base).to_contain_text("Cut off")
    expect(base).not_to_contain_text(ANSWER)
    assert page.locator("main :is(hr, img[onerror])").count() == 0

    expect(open_tab(page, "Report").frame_locator("iframe").locator("svg").first).to_be_visible()
    with page.expect_download() as download:
        press(page, page.get_by_role("link", name="Download adapter"))
    with zipfile.ZipFile(download.value.path()) as archive:
        files = {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}
    name, version = job["output_model"].split("@")
    assert json.loads(files["adapter_config.json"])["r"] == 32 and "adapter_model.safetensors" in files
    assert all(server.get(f"/v1/hf/{name}/resolve/{version}/{path}").content == files[path] for path in files)
    with page.expect_download() as download:
        press(page, open_tab(page, "Export").get_by_role("link", name="Download: Adapter for vLLM"))
    with zipfile.ZipFile(download.value.path()) as archive:
        (weights,) = (archive.read(path) for path in archive.namelist() if path.endswith("adapter_model.safetensors"))
    assert b"experts.6.up_proj" in weights and b"experts.6.up_proj" not in files["adapter_model.safetensors"]


def test_a_job_that_cannot_run_says_why_and_another_is_cancelled(page, server, monkeypatch, quick_checks):
    page.get_by_role("link", name="Datasets").click()
    drop(page, {"table.ods": "?"})
    expect(page.get_by_role("alert")).to_contain_text("No rows to upload")
    button(page, "Start again").click()
    files = {
        f"{MARKUP}.jsonl": lines({"prompt": prompt, "chosen": "b", "rejected": "c"} for prompt in "xyz").decode(),
        "my_val.jsonl": "é" * 2_000_001,
    }
    drop(page, files)
    expect(page.get_by_label(MARKUP)).to_have_value("train")
    page.get_by_label("my_val.jsonl").select_option("Test, or not used")
    page.get_by_label("Dataset name").fill("pairs")
    button(page, "Upload and check").click()
    expect(page.get_by_role("heading", name="pairs")).to_be_visible()
    assert server.get("/v1/hf/datasets/default/pairs/resolve/main/my_val.jsonl").text == files["my_val.jsonl"]
    expect(page.locator(".tokens:visible mark")).to_contain_text(["b", "c"])

    page.get_by_role("link", name="Start a job").click()
    expect(page.get_by_label("Method")).to_have_value("DPO, LoRA")
    expect(button(page, "Start the job")).to_be_enabled()
    page.get_by_label("Method").select_option("Supervised, LoRA")
    expect(page.get_by_role("alert")).to_contain_text("These rows are preference pairs")
    expect(button(page, "Start the job")).to_be_disabled()

    page.get_by_role("tab", name="Python SDK").click()
    clients.sdk()
    monkeypatch.setenv("TUNEWRIGHT_TOKEN", TOKEN)
    exec(page.get_by_role("tabpanel").locator("pre").inner_text(), made := {})
    page.goto(f"#/run?key=job/{made['job'].id}")
    expect(page.get_by_role("alert")).to_contain_text("preference pairs, which need a DPO method")
    expect(page.locator(".heading .state")).to_have_text("Failed")

    page.goto("#/new?dataset=default/pairs&training=dpo")
    page.get_by_label("Epochs", exact=True).fill("100000")
    button(page, "Start the job").click()
    press(page, button(page, "Cancel job"))
    press(page, button(page, "Cancel the job"))
    expect(page.locator(".heading .state")).to_have_text("Cancelled")


def test_a_job_whose_folder_is_gone_shows_what_it_published(page, server, monkeypatch):
    mime_commands(monkeypatch)
    job = completed(server, submit(server, upload(server)))["id"]
    with server.services.jobs.editing(job) as (stored, _):
        stored.progress = Progress(steps_completed=54, best_step=24, train_loss=3.622, val_loss=4.019)
    page.goto(f"#/run?key=job/{job}")
    expect(page.get_by_text("Step 24 was published")).to_be_visible()
    expect(figure(page, "Best validation")).to_have_text("4.019 at step 24")
    expect(page.get_by_role("tabpanel", name="Curves")).to_contain_text("no longer kept")


def test_validation_rows_alone_are_not_uploaded(page, server):
    page.get_by_role("link", name="Datasets").click()
    drop(page, {"hub/data/valid.csv": "prompt,completion\na,b\n"})
    button(page, "Upload and check").click()
    expect(page.get_by_role("alert")).to_contain_text("No file is for training")
    assert server.get("/v1/datasets/default/hub").status_code == 404


def rows_of(name, count):
    if name.endswith(".csv"):
        return "prompt,completion\n" + "".join(f"{name} {number},yes\n" for number in range(count))
    return lines({"prompt": f"{name} {number}", "completion": "yes"} for number in range(count)).decode()


SHARDS = {f"part-{number}.jsonl": ("train", 1) for number in range(13)}


@pytest.mark.parametrize(
    "drops",
    [
        [{"train.csv": ("train", 7), "validation.jsonl": ("validation", 3)}],
        [{"train.jsonl": ("train", 7)}, {"valid.jsonl": ("validation", 3)}],
        [{"all/train/a.jsonl": ("train", 4), "all/train/b.csv": ("train", 3), "all/valid/c.jsonl": ("validation", 2)}],
        [SHARDS | {"z_val.jsonl": ("validation", 2), "z_test.jsonl": ("test", 9)}],
    ],
    ids=["two containers", "two drops", "folders", "fifteen files"],
)
def test_every_file_is_listed_and_read_in_its_role(page, drops, quick_checks):
    page.get_by_role("link", name="Datasets").click()
    files = {}
    for more in drops:
        drop(page, {name: rows_of(name, count) for name, (_, count) in more.items()})
        expect(page.locator("form select")).to_have_count(len(files := files | more))
    for name, (role, _) in files.items():
        expect(page.get_by_label(name.removeprefix("all/"), exact=True)).to_have_value(role)
    page.get_by_label("Dataset name").fill(uuid.uuid4().hex)
    button(page, "Upload and check").click()
    for label, wanted in {"Usable rows": "train", "Validation rows": "validation"}.items():
        expect(figure(page, label)).to_have_text(str(sum(count for role, count in files.values() if role == wanted)))


def test_a_folder_from_save_to_disk_is_read_without_its_notes_and_caches(page, tmp_path, quick_checks):
    splits = {name: datasets.Dataset.from_list(ROWS[:count]) for name, count in {"train": 5, "validation": 2}.items()}
    datasets.DatasetDict(splits).save_to_disk(folder := tmp_path / "saved")
    datasets.load_from_disk(folder).map(lambda row: {"id": 1})
    assert any(folder.glob("train/cache-*.arrow"))
    page.get_by_role("link", name="Datasets").click()
    choose(page, button(page, "Choose a folder"), folder)
    expect(page.locator("form select")).to_have_count(2)
    button(page, "Upload and check").click()
    expect(figure(page, "Usable rows")).to_have_text("5")
    expect(figure(page, "Validation rows")).to_have_text("2")


def test_a_later_drop_replaces_no_file_and_no_choice(page):
    page.get_by_role("link", name="Datasets").click()
    drop(page, {"rows.jsonl": rows_of("first", 2), "table.ods": "?"})
    page.get_by_label("rows.jsonl").select_option("Validation")
    page.get_by_label("Dataset name").fill("mine")
    drop(page, {"rows.jsonl": rows_of("second", 3)})
    expect(page.locator(".notice")).to_contain_text("the new one is rows-2.jsonl")
    for label, value in {"rows.jsonl": "validation", "rows-2.jsonl": "train", "Dataset name": "mine"}.items():
        expect(page.get_by_label(label)).to_have_value(value)
    expect(page.locator("form details")).to_contain_text(re.compile("Not read as rows.*table.ods"))
    button(page, "Start again").click()
    drop(page, {"valid/a.jsonl": "{}"})
    expect(page.locator("form select")).to_have_value("validation")
    drop(page, {"train/a.jsonl": "{}"})
    for label, value in {"valid/a.jsonl": "validation", "train/a.jsonl": "train"}.items():
        expect(page.get_by_label(label)).to_have_value(value)


def test_a_job_that_is_worse_than_its_base_says_so_as_does_a_copy_of_its_run(page, server, runs, monkeypatch):
    fork_commands(monkeypatch)
    unlike = [{"prompt": row["prompt"], "completion": string.ascii_uppercase} for row in ROWS[:3]]
    data = upload(server, {"training/a.jsonl": lines(ROWS), "validation/b.jsonl": lines(unlike)})
    job = completed(server, submit(server, data, fields={"name": "rash"}, learning_rate=0.05, epochs=4))
    run = tunewright.Run(shutil.copytree(server.services.settings.home / "jobs" / job["id"] / "run", runs / "copy"))
    verdict = Verdict.of(run)
    assert verdict.after > verdict.before and verdict.step < run.last_step

    for name in ("rash", "copy"):
        row = page.get_by_role("row").filter(has=page.get_by_role("link", name=name, exact=True))
        expect(row.locator(".state.bad")).to_have_text("Did not help")
        expect(row).to_contain_text(last := f"{run.events('step')[-1]['loss']:.3f}")
    page.goto(f"#/overlay?key=job/{job['id']}&key=folder/copy")
    expect(page.locator("th")).to_contain_text(["Last loss", "Validation before", "Best validation", "Best step"])
    for row in (page.locator("tbody tr").first, page.locator("tbody tr").last):
        expect(row.locator("td")).to_contain_text([last, f"{verdict.before:.3f}", f"{verdict.after:.3f}"])

    page.goto(f"#/run?key=job/{job['id']}")
    for deleted in (False, True):
        if deleted:
            wait_for(lambda: server.services.jobs.get(job["id"]).stage == "kept", pause=0.05)
            press(page, button(page, "Delete files"))
            press(page, button(page, "Delete the files"))
            expect(page.get_by_role("tabpanel", name="Curves")).to_contain_text("no longer kept")
        expect(page.locator(".notice").first).to_contain_text("worse than the base")
        expect(figure(page, "Validation before")).to_have_text(f"{verdict.before:.3f}")
        expect(figure(page, "Last loss")).to_have_text(last)
        expect(page.locator("main .good")).to_have_count(0)


def test_runs_from_the_command_line_are_followed_and_overlaid(page, runs):
    live = write_run(runs / f"{MARKUP} live", step(1), step(2), model=MARKUP)
    write_run(runs / "long", *(step(n, 50.0 if n == 1234 else 1.0) for n in range(1, 3001)), event("end"), steps=3000)
    press(page, page.get_by_role("link", name=live.name))
    expect(figure(page, "Step")).to_have_text("2 of 100")
    append(live, step(3))
    expect(page.locator(".chart.large polyline")).to_have_attribute("points", re.compile(r"^\S+ \S+ \S+$"))
    expect(figure(page, "Speed")).to_have_text("2,000 tokens/s")
    append(live, event("error", step=3, message=MARKUP))
    expect(page.get_by_role("alert")).to_contain_text(MARKUP)

    page.go_back()
    for name in (live.name, "long"):
        press(page, page.get_by_label(f"Overlay {name}"), "Space")
    press(page, button(page, "Overlay 2 runs"))
    expect(page.locator(".large .legend span:not(.swatch)")).to_have_text([live.name, "long"])
    chart = page.locator(".chart.large:visible")
    band, top = chart.locator(".band").bounding_box(), chart.get_by_text("50", exact=True).bounding_box()
    assert top["y"] < band["y"] < top["y"] + top["height"], "the spike of one step is drawn at its height"


def test_the_report_cannot_act_as_the_console(page, runs):
    script = "<script>document.body.textContent = 'ran'</script>"
    (write_run(runs / "reported", event("end")) / "report.html").write_text(f"<p>inert</p>{script}")
    page.goto("#/run?key=folder/reported&tab=Report")
    expect(page.frame_locator("iframe").locator("body")).to_contain_text("inert")
    assert page.locator("iframe").evaluate("frame => frame.contentDocument") is None
    page.goto("_console/report?key=folder/reported")
    assert (page.evaluate("origin"), page.locator("body").inner_text()) == ("null", "inert")
    expect_errors(page, "Blocked script execution")


def test_pages_fit_a_narrow_screen_and_follow_its_theme(page, runs):
    write_run(runs / ("wide" * 30), step(1), model="m" * 200)
    page.set_viewport_size({"width": 360, "height": 700})
    for address, sign in {"runs": "td", f"run?key=folder/{'wide' * 30}": "polyline", "datasets": ".drop"}.items():
        page.goto(f"#/{address}")
        expect(page.locator(sign).first).to_be_attached()
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
    light = page.evaluate("getComputedStyle(document.body).color")
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).not_to_have_css("color", light)


def test_the_console_outlasts_a_lost_connection(page):
    page.context.set_offline(True)
    expect(page.get_by_text("The server is not answering")).to_be_visible()
    page.context.set_offline(False)
    expect(page.get_by_text("The server is not answering")).to_be_hidden()
    expect_errors(page, "ERR_INTERNET_DISCONNECTED")


def test_the_api_is_documented_offline_and_can_be_tried(page):
    page.get_by_role("link", name="API").click()
    page.locator("[data-path='/v1/health/live']").click()
    button(page, "Try it out").click()
    button(page, "Execute").click()
    expect(page.locator(".live-responses-table")).to_contain_text("healthy")
