"""Pages that follow runs: their figures stay fresh, and an error neither stays nor ends them."""

import re
import shutil

from playwright.sync_api import expect

from tunewright import Run, Spec
from tunewright.runs.folder import locked
from tunewright.training.report import write_run_report

from support.browser import button, expect_errors, figure
from support.events import append, event, step, write_run
from support.jobs import ROWS, completed, lines, mime_commands, submit, until, upload


def held_job(server, monkeypatch, *events):
    """A running job with these events, and its run's folder."""
    mime_commands(monkeypatch)
    job = until(server, submit(server, upload(server, {"a.jsonl": lines(ROWS), "hold": b""})), "running")["id"]
    (run := server.services.settings.home / "jobs" / job / "run").mkdir()
    append(run, event("start", steps=20, rows=18, notes=[]), *events)
    return job, run


def test_runs_are_searched_and_sorted_and_stay_so(page, runs):
    for name, rate, loss in (("sorted-a", 1e-3, 3.0), ("sorted-b", 2e-5, 1.0), ("other", 1e-4, 2.0)):
        folder = write_run(runs / name, step(1, loss))
        (folder / "spec.yaml").write_text(Spec().updated({"model.path": "m", "train.lr": rate}).to_yaml())
    write_run(runs / "sorted-new")
    names = page.locator("tbody a")
    page.get_by_label("Search the runs").fill("SORTED running")
    button(page, "Last loss").click()
    expect(names).to_have_text(["sorted-b", "sorted-a", "sorted-new"])
    button(page, "Last loss").click()
    page.get_by_label("Overlay sorted-b").check()
    names.first.click()
    page.go_back()
    expect(names).to_have_text(["sorted-a", "sorted-b", "sorted-new"])
    expect(page.get_by_label("Overlay sorted-b")).to_be_checked()
    button(page, "Learning rate").click()
    expect(page.locator("tbody td:nth-child(5)")).to_have_text(["2e-5", "1e-4", "0.001"])


def test_a_killed_run_has_no_speed_and_its_resume_is_explained(page, runs):
    folder = write_run(runs / "killed", step(1), step(2), step(3), steps=100_000)
    with locked(folder):
        page.goto("#/run?key=folder/killed")
        expect(figure(page, "Speed")).to_have_text("2,000 tokens/s")
        chart = page.locator(".chart.large:visible")
        assert chart.locator("polyline").bounding_box()["width"] > chart.bounding_box()["width"] / 2
    expect(page.locator(".heading .state")).to_have_text("Killed")
    expect(figure(page, "Speed")).not_to_contain_text("2,000")
    with locked(folder):
        append(folder, event("resume", step=1, steps=100_000), step(2))
        expect(page.get_by_text("It went on from its checkpoint at step 1")).to_be_visible()


def test_a_job_is_followed_through_cut_replies_a_restart_and_a_refused_cancel(page, server, monkeypatch):
    job, run = held_job(server, monkeypatch, step(1, 3.0))
    page.goto(f"#/run?key=job/{job}")
    expect(figure(page, "Last loss")).to_have_text("3.000")
    with page.expect_request("**/_console/run?*"):
        page.route("**/_console/run?*", lambda route: route.fulfill(body='{"state": "runn'), times=1)
    expect(page.get_by_text("Trying again")).to_be_visible()
    append(run, step(2, 2.0))
    expect(figure(page, "Last loss")).to_have_text("2.000")

    with server.services.jobs.editing(job) as (stored, _):
        stored.log("Restarting", "It was killed. It will go on from step 1.")
    expect(page.locator(".notice.warning")).to_contain_text("It will go on from step 1.")

    page.route("**/cancel", lambda route: route.fulfill(status=503), times=1)
    for alerts in (1, 0):
        button(page, "Cancel job").click()
        button(page, "Cancel the job").click()
        expect(page.get_by_role("alert")).to_have_count(alerts)
    expect(page.locator(".heading .state")).to_have_text("Cancelled")
    expect_errors(page, "503")


def test_a_job_that_waits_to_restart_is_not_shown_as_running(page, server, monkeypatch):
    monkeypatch.setattr("tunewright.service.jobs.queue._BACKOFF", (1000,))
    job, run = held_job(server, monkeypatch, step(1))
    (run.parent / "exit-status").write_text("137")
    (run.parent / "release").write_text("Killed")
    expect(page.locator("tbody .state").first).to_have_text("Restarting")
    page.goto(f"#/run?key=job/{job}")
    expect(page.locator(".heading .state")).to_have_text("Restarting")
    expect(figure(page, "Speed")).not_to_contain_text("2,000")
    server.services.queue.cancel(job)


def test_a_running_or_cancelled_job_is_listed_with_its_last_step(page, server, monkeypatch):
    job, run = held_job(server, monkeypatch, step(1, 3.0), event("validation", step=1, loss=2.0), step(2, 2.5))
    expect(page.locator("tbody tr").first).to_contain_text(re.compile("Running2.*2.5002.000"))
    with server.services.jobs.editing(job) as (stored, _):
        stored.end("cancelled", "Cancelled")
    append(run, step(3, 1.25))  # as it stops
    expect(page.locator("tbody tr").first).to_contain_text(re.compile("Cancelled3.*1.250"))


def test_an_early_stop_is_explained_and_deleted_files_are_not_offered(page, server, monkeypatch):
    job, run = held_job(server, monkeypatch, step(11), event("end", step=11, early=True))
    (run.parent / "release").touch()
    repository, branch = completed(server, job)["output_model"].split("@")
    page.goto(f"#/run?key=job/{job}&tab=Export")
    expect(page.get_by_text("Training stopped early, at step 11 of 20, since the validation loss")).to_be_visible()
    expect(page.get_by_role("link", name="Download")).to_have_count(2)
    server.delete(f"/v1/hf/api/models/{repository}/branch/{branch}").raise_for_status()
    page.reload()
    expect(page.get_by_text("Nothing more can be exported")).to_be_visible()
    expect(page.get_by_role("link", name="Download")).to_have_count(0)


def test_a_deleted_run_leaves_the_others_overlaid(page, runs):
    for name in ("kept", "gone"):
        write_run(runs / name, step(1), step(2))
    page.goto("#/overlay?key=folder/kept&key=folder/gone")
    expect(page.locator(".chart.large polyline")).to_have_count(2)
    shutil.rmtree(runs / "gone")
    expect(page.locator(".state")).to_have_text(["Running", "Deleted"])
    expect(page.locator(".chart.large polyline")).to_have_count(1)
    expect_errors(page, "404")


def test_a_report_of_a_folder_named_run_is_titled_by_its_parent(tmp_path):
    report = write_run_report(Run(write_run(tmp_path / "tickets/run", step(1))))
    assert "<h1>tickets/run</h1>" in report.read_text()
