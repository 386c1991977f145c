"""A run survives being killed, stopped and starved of disk, and refuses to continue as something else."""

import errno
import json
import os
import resource
import shutil
import signal
from pathlib import Path

import pytest
from PIL import Image
from safetensors.torch import load_file, save_file

import tunewright
from tunewright import Run
from tunewright.cookbook.rows import write_rows
from tunewright.errors import CheckError, RunError
from tunewright.runs import atomic
from tunewright.training.trainer import Trainer

from support import children, tiny, toy_rewards
from support.oracle import read_all


def outcome(run):
    events = [{key: event.get(key) for key in ("event", "step", "loss", "grad_norm", "lr")} for event in run.events()]
    folder = run.path / f"iter_{run.last_step:07d}"
    files = {file.name: file.read_bytes() for file in folder.iterdir()}
    return [event for event in events if event["loss"] is not None], files


def in_a_child(target, *arguments):
    process = children.FORKS.Process(target=target, args=arguments)
    process.start()
    process.join()
    return process.exitcode


@pytest.fixture(scope="module")
def spec(checkpoint, image_file):
    settings = ("train.max_steps=6", "train.save_every=3", "train.batch_size=3", "data.validation=0.2")
    return tiny.spec_for(checkpoint("vision"), image_file, "lora.projector=true", *settings)


@pytest.fixture(scope="module")
def unbroken(spec, tmp_path_factory):
    return outcome(tunewright.train(spec, tmp_path_factory.mktemp("unbroken")))


def stopped_after(step, spec, folder, number=signal.SIGTERM):
    def stop(event):
        if event["event"] == "step" and event["step"] == step:
            os.kill(os.getpid(), number)

    return tunewright.train(spec, folder, on_event=stop)


def test_sigkill_before_any_write_resumes_to_the_same_result(checkpoint, text_file, tmp_path):
    """The child dies just before its first file operation in the run folder, then its second, and so on to the end."""
    spec = tiny.spec_for(
        checkpoint("dense"), text_file, "train.max_steps=3", "train.save_every=2", "train.batch_size=1"
    )
    want, saved = outcome(tunewright.train(spec, tmp_path / "unbroken")), set()
    for moment in range(1, 999):
        folder = tmp_path / f"killed-{moment}"
        if (code := in_a_child(children.die_at_operation, moment, spec, folder)) == 0:
            break
        assert code == -signal.SIGKILL
        saved.add(Run(folder).last_step)
        assert outcome(tunewright.train(spec, folder, resume=True)) == want, moment
        assert not list(folder.glob(".*partial"))
    assert moment > 40 and saved == {0, 2, 3}


def test_sigkill_in_the_middle_of_a_file_resumes_in_a_new_process(spec, unbroken, tmp_path):
    assert in_a_child(children.die_while_writing, "iter_0000006", spec, tmp_path) == -signal.SIGKILL
    assert Run(tmp_path).last_step == 3 and list(tmp_path.glob(".iter_0000006.partial/*"))
    with (tmp_path / "events.jsonl").open("a") as events:
        events.write('{"event": "st')
    assert in_a_child(children.resume, spec, tmp_path) == 0
    assert outcome(Run(tmp_path)) == unbroken


def test_a_killed_run_of_grpo_resumes_to_the_same_result(spec, tmp_path):
    grpo = {"reward": f"{toy_rewards.__file__}:even", "generations": 2, "max_new_tokens": 4, "beta": 0.1}
    spec, killed = spec.updated("objective=grpo", {"grpo": grpo}), tmp_path / "killed"
    assert in_a_child(children.die_while_writing, "iter_0000006", spec, killed) == -signal.SIGKILL
    assert Run(killed).last_step == 3
    assert outcome(tunewright.train(spec, killed, resume=True)) == outcome(tunewright.train(spec, tmp_path / "whole"))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_stops(spec, unbroken, tmp_path, number):
    handler, run = signal.getsignal(number), stopped_after(2, spec, tmp_path, number)
    assert (run.last_step, run.events()[-1]["signal"], signal.getsignal(number)) == (2, number.name, handler)
    assert outcome(tunewright.train(spec, tmp_path, resume=True)) == unbroken
    assert outcome(tunewright.train(spec, tmp_path, resume=True)) == unbroken  # a finished run stays as it is


def test_dropout_resumes_exactly(checkpoint, text_file, tmp_path):
    folder = shutil.copytree(checkpoint("llama"), tmp_path / "model")
    (folder / "config.json").write_text(json.dumps(tiny.CONFIGS["llama"] | {"attention_dropout": 0.5}))
    spec = tiny.spec_for(folder, text_file)
    stopped_after(1, spec, tmp_path / "broken")
    want = outcome(tunewright.train(spec, tmp_path / "unbroken"))
    assert outcome(tunewright.train(spec, tmp_path / "broken", resume=True)) == want


@pytest.mark.parametrize("where", ["in a file", "on flushing"])
def test_a_full_disk_leaves_the_last_checkpoint_whole(spec, unbroken, tmp_path, monkeypatch, where):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def full(path):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def fill_up(event):
        if event.get("step") == 4 and where == "in a file":
            resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
        elif event.get("step") == 4:
            monkeypatch.setattr(atomic, "sync", full)

    try:
        with pytest.raises(RunError, match=r"Cannot write .*iter_0000006: (File too large|No space left)"):
            tunewright.train(spec, tmp_path, on_event=fill_up)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        monkeypatch.undo()
    assert Run(tmp_path).last_step == 3 and [path.name for path in tmp_path.glob("*iter_*")] == ["iter_0000003"]
    assert outcome(tunewright.train(spec, tmp_path, resume=True)) == unbroken


def test_a_folder_in_use_is_refused(spec, unbroken, tmp_path):
    refusals = []

    def intrude(event):
        if event["event"] == "checkpoint":
            for resume in (False, True):
                with pytest.raises(RunError, match="in use by another run") as refusal:
                    tunewright.train(spec, tmp_path, resume=resume)
                refusals.append(refusal)

    assert outcome(tunewright.train(spec, tmp_path, on_event=intrude)) == unbroken and len(refusals) == 4


@pytest.fixture
def paused(spec, tmp_path):
    """A stopped run with its own copies of the model and the data."""
    model = shutil.copytree(spec.model.path, tmp_path / "model")
    data = shutil.copytree(Path(spec.data.path).parent, tmp_path / "data")
    return stopped_after(2, spec.updated({"model.path": model, "data.path": data / "rows.jsonl"}), tmp_path / "run")


def replace_in(file, old, new):
    file.write_text(file.read_text().replace(old, new, 1))


def nudge_a_weight(folder):
    tensors = read_all(folder)
    tensors["language_model.lm_head.weight"][200, 7] += 1e-3
    tiny.write_shards(folder, tensors)


def drop_a_moment(file):
    tensors = load_file(file)
    save_file({name: tensors[name].clone() for name in sorted(tensors)[1:]}, file)
    state = json.loads(file.with_name("state.json").read_text())  # as release 0.1.0 wrote it, with no checksums
    file.with_name("state.json").write_text(json.dumps({key: state[key] for key in ("step", "unproven", "sites")}))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda root: "train.lr=0.02", "train.lr was 0.01 and is now 0.02"),
        (lambda root: "train.max_steps=9", "train.max_steps was 6"),
        (lambda root: "model.weights=fp8", "model.weights was bf16"),
        (lambda root: replace_in(root / "data/rows.jsonl", "cash", "cost"), "data.* changed"),
        (lambda root: Image.new("RGB", (200, 50)).save(root / "data/0.png"), "data.* changed"),
        (lambda root: {"data.template": "{% for m in messages %}{{ m.content }}{% endfor %}"}, "data.template was"),
        (lambda root: replace_in(root / "model/config.json", "2.5", "2.6"), "config.json changed"),
        (lambda root: replace_in(root / "model/preprocessor_config.json", "0.48", "0.5"), "image processor changed"),
        (lambda root: nudge_a_weight(root / "model"), "weights changed"),
        (lambda root: (root / "run/iter_0000002/optimizer.safetensors").unlink(), "not whole.*optimizer"),
        (lambda root: drop_a_moment(root / "run/iter_0000002/optimizer.safetensors"), "exp_avg is missing"),
    ],
)
def test_a_resume_as_something_else_is_refused(paused, tmp_path, change, message):
    before, setting = paused.events(), change(tmp_path)
    with pytest.raises(RunError, match=message):
        tunewright.train(paused.spec.updated(setting or {}), paused.path, resume=True)
    assert paused.events() == before and paused.last_step == 2


def test_a_finished_run_trains_for_longer_as_an_unbroken_one_would_at_a_constant_rate(checkpoint, text_file, tmp_path):
    flat = ("train.schedule=constant", "train.warmup=0", "train.batch_size=5", "train.max_steps=null")
    spec = tiny.spec_for(checkpoint("llama"), text_file, *flat)
    short = tunewright.train(spec, tmp_path / "short")
    longer = tunewright.train(spec.updated("train.epochs=2"), short.path, resume=True)
    unbroken = tunewright.train(spec.updated("train.epochs=2"), tmp_path / "unbroken")
    (events, files), (want_events, want_files) = outcome(longer), outcome(unbroken)
    assert events == want_events and files["adapter.safetensors"] == want_files["adapter.safetensors"]
    for change, message in {
        "train.epochs=1": "has taken 6 steps, and these settings make only 3",
        "train.max_steps=9": "lower of the two",
        "train.epochs=3 train.lr=0.5": "train.lr was",
    }.items():
        with pytest.raises(RunError, match=message):
            tunewright.train(longer.spec.updated(*change.split()), longer.path, resume=True)


def test_the_added_steps_have_their_own_schedule_which_survives_a_stop(checkpoint, text_file, tmp_path):
    spec = tiny.spec_for(checkpoint("llama"), text_file, "train.max_steps=6", "train.warmup=0.34")
    run = tunewright.train(spec, tmp_path / "run")
    before = (run.path / "spec.yaml").read_text()

    def stop(event):
        if event["event"] == "step" and event["step"] == 9:
            os.kill(os.getpid(), signal.SIGTERM)

    tunewright.train(spec.updated("train.max_steps=12"), run.path, resume=True, on_event=stop)
    assert "reaches 0.01 at step 8, and then decays (cosine) to 0." in run.events("resume")[0]["notes"][-1]
    with pytest.raises(RunError, match="Once it has finished"):
        tunewright.train(spec.updated("train.max_steps=20"), run.path, resume=True)
    (run.path / "spec.yaml").write_text(before)  # as if it was killed before it wrote the new one
    tunewright.train(spec.updated("train.max_steps=12"), run.path, resume=True)
    rates = [event["lr"] for event in run.events("step")]
    assert rates[6:] == rates[:6] and rates[:2] == [0.005, 0.01] and run.spec.train.max_steps == 12


def test_a_run_that_stopped_early_gets_new_patience_when_it_is_trained_for_longer(checkpoint, text_file, tmp_path):
    impatient = ("data.validation=0.25", "train.validate_every=1", "train.patience=2", "train.min_gain=99")
    run = tunewright.train(tiny.spec_for(checkpoint("llama"), text_file, "train.max_steps=9", *impatient), tmp_path)
    tunewright.train(run.spec.updated("train.max_steps=20"), tmp_path, resume=True)
    assert [(event["step"], event["early"]) for event in run.events("end")] == [(3, True), (5, True)]


def test_dpo_trains_for_longer_only_if_its_reference_scored_every_pair(checkpoint, tmp_path):
    pairs = [{"prompt": prompt, "chosen": "cash", "rejected": "rose"} for prompt in ("cost", "net")]
    spec = tiny.spec_for(checkpoint("llama"), write_rows(tmp_path / "pairs.jsonl", pairs), "objective=dpo")
    spec = spec.updated("train.batch_size=1", "train.max_steps=3")
    for steps in (1, 2):
        tunewright.train(spec.updated({"train.max_steps": steps}), tmp_path / str(steps))
    assert tunewright.train(spec, tmp_path / "2", resume=True).last_step == 3
    with pytest.raises(RunError, match="only its part of an epoch"):
        tunewright.train(spec, tmp_path / "1", resume=True)


def test_the_run_its_model_and_its_data_may_move(paused, spec, unbroken, tmp_path):
    for name in ("model", "data"):
        shutil.rmtree(tmp_path / name)
    moved = paused.path.rename(tmp_path / "moved")
    assert outcome(tunewright.train(spec.updated("train.save_every=1"), moved, resume=True)) == unbroken


def test_reading_each_step_late_changes_no_event(checkpoint, text_file, tmp_path, monkeypatch):
    """On a GPU, a step is read once the next has been queued, unless it is saved or validated."""
    spec, order = tiny.spec_for(checkpoint("moe"), text_file, "train.max_steps=6", "train.save_every=4"), []

    def events(run):
        return [(one["event"], one.get("step"), one.get("loss"), one.get("grad_norm")) for one in run.events()]

    want = events(tunewright.train(spec, tmp_path / "a"))
    train_step = Trainer.train_step
    monkeypatch.setattr(Trainer, "_runs_ahead", True)
    monkeypatch.setattr("tunewright.training.checks._SHORT_SECONDS", 1000)
    monkeypatch.setattr(
        Trainer, "train_step", lambda one, batch: order.append(f"+{one.step}") or train_step(one, batch)
    )
    run = tunewright.train(
        spec,
        tmp_path / "b",
        on_event=lambda event: event["event"] == "step" and order.append(str(event["step"])),
    )
    assert events(run) == want
    assert " ".join(order) == "+1 1 +2 +3 2 +4 3 4 +5 +6 5 6"


@pytest.mark.parametrize("bad_step", [2, 4])
def test_a_step_that_is_read_late_is_never_saved_unless_it_is_finite(
    checkpoint, text_file, tmp_path, monkeypatch, bad_step
):
    clip = Trainer._reduce_gradients
    monkeypatch.setattr(Trainer, "_runs_ahead", True)
    monkeypatch.setattr(Trainer, "_reduce_gradients", lambda one: clip(one) / (one.step != bad_step))
    with pytest.raises(CheckError, match=f"Step {bad_step}: the gradient norm is inf"):
        tunewright.train(
            tiny.spec_for(checkpoint("llama"), text_file, "train.max_steps=6", "train.save_every=4"), tmp_path
        )
    assert (len(Run(tmp_path).events("step")), Run(tmp_path).saved_steps) == (bad_step - 1, [])
    assert Run(tmp_path).events("error")[0]["step"] == bad_step


@pytest.mark.parametrize("resume", [False, True])
def test_a_users_own_spec_file_does_not_make_a_folder_a_run(checkpoint, text_file, tmp_path, resume):
    spec = tiny.spec_for(checkpoint("llama"), text_file, "train.max_steps=1")
    theirs = {"spec.yaml": f"# mine\n{spec.to_yaml()}", "events.jsonl": '{"event": "launch"}\n'}
    for name, text in theirs.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(RunError, match="neither a run nor an empty folder"):
        tunewright.train(spec, tmp_path, resume=resume)
    assert {name: (tmp_path / name).read_text() for name in theirs} == theirs


@pytest.mark.parametrize(("steps", "can_stop"), [(6, False), (7, True)])
def test_patience_that_cannot_run_out_is_pointed_out(checkpoint, text_file, tmp_path, caplog, steps, can_stop):
    impatient = ("data.validation=0.25", "train.validate_every=2", "train.patience=2", "train.min_gain=99")
    spec = tiny.spec_for(checkpoint("llama"), text_file, f"train.max_steps={steps}", *impatient)
    run = tunewright.train(spec, tmp_path)
    assert (run.last_step < steps) == can_stop == ("too few validations" not in caplog.text)
