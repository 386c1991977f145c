"""The command as a user runs it."""

import json
import os
import signal
import subprocess
import sys
import tomllib

import pytest
import typer
from typer.testing import CliRunner

import tunewright
from tunewright import Run, Slurm
from tunewright.cli import app
from tunewright.cookbook.rows import chat_row, write_rows
from tunewright.service.server import Settings

from support.outside import COMMAND, ROOT, command


def test_every_command_and_option_has_help():
    commands = [typer.main.get_command(app)]
    for one in commands:
        commands += getattr(one, "commands", {}).values()
        assert one.help and not [param.name for param in one.params if not param.help], one.name
    assert len(commands) > 20


def test_the_version_is_the_projects_and_help_leads_with_train():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert CliRunner().invoke(app, ["--version"]).stdout == f"tunewright {project['version']}\n"
    assert CliRunner().invoke(app, ["--help"]).stdout.partition("Commands")[2].splitlines()[1].split()[1] == "train"


def test_options_that_are_left_out_have_the_defaults_that_python_has(monkeypatch):
    served = []
    monkeypatch.delenv("TUNEWRIGHT_TOKEN", raising=False)
    monkeypatch.setattr(tunewright, "serve", lambda home, **options: served.append(Settings(home=home, **options)))
    for words in (["serve"], ["slurm", "serve"]):
        assert CliRunner().invoke(app, words).exit_code == 0
    assert served == [Settings(), Settings(slurm=Slurm())]


def test_data_check_and_show(checkpoint, tmp_path):
    file = write_rows(tmp_path / "rows.jsonl", [chat_row("[red]Q\x1b[2J", "[/b]A"), {"asked": "Q"}])
    report = json.loads(command("data", "check", file, "--model", checkpoint("moe"), "--json").stdout)
    shown = command("data", "show", file, "--model", checkpoint("moe"), "--json").stdout
    good, bad = map(json.loads, shown.splitlines())
    assert (report["rows"], report["skipped"]) == (1, [{"line": 2, "reason": bad["skipped"]}])
    assert (report["tokens"], report["supervised_tokens"]) == (len(good["input_ids"]), sum(good["supervised"]))
    text = command("data", "show", file, "--model", checkpoint("moe")).stdout
    assert "[red]Q\\x1b[2J" in text and "</think>⟦[/b]A<|im_end|>⟧" in text
    refused = command("data", "check", file, "--model", checkpoint("moe"), "--json", "data.max_length=5")
    assert (refused.returncode, json.loads(refused.stdout)["rows"]) == (2, 0)
    assert "no row to learn from" in refused.stderr


def test_train_stops_on_sigterm_then_resumes_and_exports(checkpoint, text_file, tmp_path):
    (tmp_path / "job.yaml").write_text("train: {max_steps: 60, lr: 0.5, batch_size: 2}")
    run, files = (
        tmp_path / "run",
        ["--model", checkpoint("moe"), "--data", text_file, "--config", tmp_path / "job.yaml"],
    )
    arguments = map(str, ["train", *files, "--out", run, "train.lr=0.01"])
    with subprocess.Popen([*COMMAND, *arguments], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        assert "left" in next(line for line in process.stderr if line.startswith("step 1/60"))
        process.send_signal(signal.SIGTERM)
        assert "--resume" in process.communicate()[0]
    assert process.returncode == 143 and 0 < Run(run).last_step < 60

    done = command("train", "--out", run, "--resume", "--json", env=os.environ | {"LOG_LEVEL": "debug"})
    assert [json.loads(line) for line in done.stderr.splitlines() if line.startswith("{")][-1] == Run(run).events()[-1]
    result = json.loads(done.stdout)
    assert (result["step"], result["finished"], Run(run).spec.train.lr) == (60, True, 0.01)
    assert [event["step"] for event in Run(run).events("step")] == list(range(1, 61))
    assert "README.md" in command("export", run, "--to", "peft", "--out", tmp_path / "peft").stdout
    assert "PeftModel.from_pretrained" in (tmp_path / "peft/README.md").read_text()


@pytest.mark.parametrize(("level", "shown"), [("", "iw"), ("Warning", "w"), ("ERROR", ""), ("loud", "Liw")])
def test_log_level_chooses_what_is_logged(level, shown):
    script = "import logging, tunewright.cli; tunewright.cli._set_up_process(); log = logging.getLogger('tunewright')\n"
    script += "log.debug('debug'); log.info('info'); log.warning('warning')"
    env = os.environ | {"LOG_LEVEL": level}
    done = subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, text=True, check=True)
    assert "".join(line[0] for line in done.stderr.splitlines()) == shown


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", "--out", "run", "--model", ".", "--data", "rows", "lora.rnak=1"], "Did you mean lora.rank"),
        (["data", "check", "absent.jsonl", "--model", "."], "absent.jsonl does not exist"),
        (["export", ".", "--to", "onnx", "--out", "out"], "merged"),
        (["train", "--out", "typo", "--resume"], "typo is not a run"),
        (["bench", "chess"], "Choose from finance"),
    ],
)
def test_a_mistake_exits_with_2_and_no_traceback(tmp_path, arguments, message):
    result = command(*arguments, cwd=tmp_path)
    assert (result.returncode, result.stdout) == (2, "")
    assert message in result.stderr and "Traceback" not in result.stderr


def test_the_hubs_client_is_imported_only_after_its_telemetry_is_turned_off():
    code = "import sys, tunewright.cli; sys.exit('huggingface_hub.constants' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_a_mistyped_run_and_an_empty_file_are_named(checkpoint, tmp_path):
    done = command("train", "--out", tmp_path / "rnu", "--resume", "train.epochs=3")
    assert done.returncode == 2 and "is not a run" in " ".join(done.stderr.split())
    (empty := tmp_path / "rows.csv").write_text("prompt,completion\n")
    done = command("data", "show", empty, "--model", checkpoint("llama"))
    assert done.returncode == 2 and "has no rows" in " ".join(done.stderr.split())
