"""The console's pages and private routes, with no browser."""

import itertools
import json
import os
import shlex
import shutil
import subprocess
import threading
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tunewright import Spec, TunewrightError, plan_training
from tunewright.cli.options import changes_from
from tunewright.plan.job import GPUS
from tunewright.service.child_tasks import check_dataset
from tunewright.service.console import job_form
from tunewright.service.console.job_form import estimate
from tunewright.service.console.runs import MAX_POINTS, Curves
from tunewright.service.server import Settings

from support.cluster import wait_for
from support.events import append, event, step, write_run
from support.outside import ROOT
from support.service import serving

PREFIX = "/team/tuning"


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    (folder := tmp_path_factory.mktemp("workspace") / "runs").mkdir()
    return folder


@pytest.fixture(scope="module")
def server(tmp_path_factory, runs, no_models):
    with serving(tmp_path_factory.mktemp("home"), runs=runs, models=no_models, root_path=PREFIX) as client:
        yield client


def view(server, name, route="run"):
    return server.get(f"/_console/{route}", params={"key": f"folder/{name}"})


def listed(server):
    return {run["name"]: run for run in server.get("/_console/runs").json()}


@pytest.mark.parametrize("kept", ["", PREFIX], ids=["a proxy strips the prefix", "it keeps it"])
def test_pages_load_only_our_files_under_the_prefix(server, kept):
    for path, script in (("/", "main.js"), ("/docs", "swagger-ui-bundle.js")):
        page = server.get(kept + path)
        assert f'src="{PREFIX}/_console/static/{script}"' in page.text and "//" not in page.text
        policy = page.headers["content-security-policy"]
        assert "default-src 'none'; script-src 'self';" in policy and "unsafe" not in policy
        file = server.get(f"{kept}/_console/static/{script}")
        assert file.headers["content-type"].startswith("text/javascript")
        assert server.get(file.url, headers={"if-none-match": file.headers["etag"]}).status_code == 304
    for name in ("..%2Fpages.py", "%2Fetc%2Fhostname", "__init__.py", ""):
        assert server.get(f"{kept}/_console/static/{name}").status_code == 404
    assert not [path for path in server.get(f"{kept}/openapi.json").json()["paths"] if "console" in path]


def test_a_stored_run_opens(server, runs):
    shutil.copytree(ROOT / "tests/stored_runs/format-1/run", runs / "old/stored")
    before = sorted((runs / "old").rglob("*"))
    run = view(server, "old/stored").json()
    assert (run["state"], run["step"], run["steps"]) == ("stopped", 2, 4)
    assert [point[:2] for point in run["curves"]["loss"]] == [[1, 5.774452209472656], [2, 6.014120101928711]]
    assert run["tokens_per_s"] == pytest.approx((278 + 247) / (0.0563 + 0.0534))
    assert listed(server)["old/stored"].items() >= {"state": "stopped", "step": 2, "model": "model"}.items()
    assert sorted((runs / "old").rglob("*")) == before


def test_a_run_is_followed_through_a_failure_and_a_resume(server, runs):
    now = time.time()
    folder = write_run(runs / "followed", *(step(n, time=now + 2 * n) for n in range(1, 401)), steps=1000)
    with (folder / "events.jsonl").open("a") as stream:
        stream.write('{"event": "error", "step": 400, "message": "Out of')
        stream.flush()
        for run in (view(server, "followed").json(), listed(server)["followed"]):
            assert (run["state"], run["step"], run["seconds_left"]) == ("running", 400, pytest.approx(1200))
        stream.write(f' memory.", "time": {now}}}\n')
    assert view(server, "followed").json().items() >= {"state": "failed", "error": "Out of memory."}.items()

    shutil.rmtree(folder)
    write_run(folder, step(1), event("resume", step=1, steps=1000), step(2, 7.0, time=now - 3600))
    run = view(server, "followed").json()
    assert (run["state"], run["seconds_left"]) == ("silent", None)
    assert run["curves"]["loss"] == [[1, 1, 1, 1], [2, 7, 7, 7]]


@pytest.mark.parametrize(("reward", "shown"), [("boxed", "Lower learning_rate."), ("mine.py:score", "Lower train.lr.")])
def test_an_error_is_reworded_only_if_a_job_could_be_like_the_run(server, runs, reward, shown):
    folder = write_run(runs / f"reward-{reward}", event("error", step=0, message="Lower train.lr."))
    (folder / "spec.yaml").write_text(Spec().updated("objective=grpo", f"grpo.reward={reward}").to_yaml())
    run = view(server, folder.name).json()
    assert (run["error"], bool(run["form"])) == (shown, reward == "boxed")


@pytest.mark.parametrize(
    "line", [b"not JSON", b"[1]", b"{}", b'{"event": "step"}', b"\xff", b'{"event": "step", "step": 2, "loss": NaN}']
)
def test_a_damaged_run_says_so_and_hides_no_other(server, runs, line):
    folder = write_run(runs / f"damaged{line.hex()}", step(1))
    whole = (folder / "events.jsonl").read_bytes()
    (folder / "events.jsonl").write_bytes(whole + line + b"\n")
    refusal = view(server, folder.name)
    assert refusal.status_code == 422 and "damaged" in refusal.text
    assert listed(server)[folder.name]["state"] == "damaged"
    (folder / "events.jsonl").write_bytes(whole)
    assert view(server, folder.name).json()["step"] == 1


def test_a_long_run_is_judged_by_all_its_validations_even_in_a_list(server, runs):
    losses, events = {500: 1.5, 1000: 2.5}, [event("validation", step=0, loss=2.0)]
    for number in range(1, 1001):
        events += [step(number), *([event("validation", step=number, loss=losses[number])] if number in losses else [])]
    write_run(runs / "judged", *events, event("end"), steps=1000)
    for run in (view(server, "judged").json(), listed(server)["judged"]):
        assert run["verdict"].items() >= {"before": 2.0, "after": 1.5, "step": 500, "helped": True}.items()


def test_a_long_run_is_read_once_whatever_its_text(server, runs):
    steps = [step(n, n) for n in range(1, 4097)]
    write_run(runs / "long", *steps[:3000], event("resume", steps=4096, notes=["\udcff"]), *steps[3000:])
    run = view(server, "long").json()
    assert run["curves"]["loss"] == [[end, end - 7.5, end - 15, end] for end in range(16, 4097, 16)]
    assert run["facts"]["notes"] == ["\udcff"]


def test_no_key_reaches_outside_the_runs(server, runs):
    secret = write_run(runs.parent / "secret", step(1))
    (secret / "report.html").write_text("secret")
    (runs / "linked").symlink_to(secret)
    for name in ("events.jsonl", "report.html", "spec.yaml"):
        (file := write_run(runs / f"with-{name}") / name).unlink(missing_ok=True)
        file.symlink_to(secret / name)
    names = ["../secret", "%2E%2E/secret", secret, "linked", "with-events.jsonl", "with-report.html", "with-spec.yaml"]
    for name, route in itertools.product([*names, "%00", "x" * 5000], ("run", "report")):
        assert view(server, name, route).status_code == 404, name
    assert server.get("/_console/run", params={"key": f"job/../../{secret}"}).status_code == 404
    assert not set(names) & set(listed(server))


def test_any_folder_name_has_a_key(server, runs):
    append(write_run(runs / os.fsdecode(b"50%41 #?&\xff")), step(3))
    key = listed(server)["50%41 #?&\ufffd"]["key"]
    assert server.get("/_console/run", params={"key": key}).json()["step"] == 3


def test_runs_must_be_a_folder(tmp_path):
    with pytest.raises(TunewrightError, match="--runs"):
        Settings(home=tmp_path, runs=tmp_path / "absent")


@given(st.lists(st.integers(0, 900), max_size=6), st.randoms(use_true_random=False), st.integers())
def test_thinning_keeps_every_extreme_however_the_events_arrive(sizes, choices, seed):
    losses = [(seed * n * n) % 1009 * 1.0 for n in range(sum(sizes))]
    curves, steps = Curves(), iter(step(n, loss) for n, loss in enumerate(losses, 1))
    for size in sizes:
        curves.extend(list(itertools.islice(steps, size)))
        if choices.random() < 0.7:
            curves.points()
    points = curves.points().get("loss", [])
    ends = [0, *(point[0] for point in points)]
    assert min(len(losses), MAX_POINTS // 2) <= len(points) <= MAX_POINTS and ends[-1] == len(losses)
    for (start, end), (_, mean, lowest, highest) in zip(itertools.pairwise(ends), points, strict=True):
        stretch = losses[start:end]
        assert (mean, lowest, highest) == (sum(stretch) / len(stretch), min(stretch), max(stretch))


AWKWARD = st.text(st.sampled_from("ab '\"\\$`!*?~#{}[]%:,;&|<>()\n\té😀"), min_size=1) | st.just("null")


@given(AWKWARD, AWKWARD, AWKWARD)
def test_the_command_gives_the_same_spec_through_a_shell(model, template, words):
    tool = {"type": "function", "function": {"name": words, "limit": 1e-5}}
    changes = {"model.path": model, "data.template": template, "data.tools": [tool], "train.lr": 1e-5}
    spec = Spec().updated(changes, {"data.path": "data/b-123", "lora.targets": ["*_proj"], "data.confined": True})
    text = job_form.shell_commands(spec, "peft", "hf://datasets/a/b@123", f"http://{words}", guarded=True)
    stand_ins = 'hf() { printf "%s\\0" "$HF_ENDPOINT"; }; tunewright() { [ $1 = export ] || printf "%s\\0" "$@"; }\n'
    printed = subprocess.run(["sh", "-c", stand_ins + text], capture_output=True, check=True).stdout.decode()
    endpoint, *arguments = printed.split("\0")[:-1]
    assert endpoint == f"http://{words}/v1/hf"
    assert arguments[:7] == [*shlex.split("train --out run --model"), model, "--data", "data/b-123"]
    assert Spec().updated(*changes_from(arguments[7:], model, "data/b-123", None)) == spec


@given(AWKWARD)
def test_the_code_quotes_any_name(name):
    request = {"name": name, "hyperparameters": {"lora": {}, name: [True, None, 1e-5]}}
    call = job_form.sdk_code(request, "http://localhost", guarded=False).partition("jobs.create")[2]
    assert eval(f"dict{call.rpartition('print')[0]}") == request


def test_checks_are_bounded_and_give_way_when_nobody_waits(tmp_path, monkeypatch):
    class Files:
        def fetch(self, url, folder):
            fetched.append(url)
            allowed.wait()

    fetched, allowed, seen = [], threading.Event(), []
    monkeypatch.setattr(job_form, "MAX_SECONDS", 1)  # far less than importing torch takes
    monkeypatch.setattr(job_form, "UNWANTED_SECONDS", 1000)
    with job_form.DataChecks(tmp_path, Files()) as queue:
        for commit in [*range(job_form.MAX_WAITING), 0]:
            assert queue.result("rows", str(commit), Spec()) is None
        with pytest.raises(Exception, match="already waiting"):
            queue.result("rows", "another", Spec())
        wait_for(lambda: fetched, pause=0.01)
        assert fetched == ["0"]
        monkeypatch.setattr(job_form, "UNWANTED_SECONDS", 0)
        assert queue.result("rows", "another", Spec()) is None
        allowed.set()
        wait_for(lambda: seen.append(queue.result("rows", "another", Spec())) or seen[-1], pause=0.05)
    assert fetched == ["0", "another"] and "passed its limit" in seen[-1]["problem"]
    assert list((tmp_path / "console").iterdir()) == []


@pytest.mark.parametrize("settings", ["train.epochs=1", "train.max_steps=2 method=full", "train.batch_size=5"])
def test_the_estimate_from_a_checks_statistics_is_the_planners(checkpoint, image_file, settings):
    checked = Spec().updated({"model.path": checkpoint("vision"), "data.path": image_file, "data.validation": 0.1})
    spec = checked.updated("train.batch_size=4", "train.epochs=1", *settings.split())
    statistics = json.loads(json.dumps(check_dataset(checked)["statistics"]))
    assert estimate(spec, statistics, GPUS["H200"]) == plan_training(spec, "1xH200")


def test_a_job_that_would_be_refused_is_explained(server):
    job = {"config": "absent", "dataset": "rows", "hyperparameters": {"finetuning_type": "lora"}}
    for route, body in {"check": job, "preview": {"job": job, "url": server.url}}.items():
        assert "no config default/absent" in server.post(f"/_console/{route}", json=body).json()["problem"]
    assert server.get("/_console/jobs/absent/peft").status_code == 404
