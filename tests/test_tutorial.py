"""The tutorial's commands, as written, with an installed package and outside the checkout."""

import json
import os
import re
import shutil
import site
import subprocess
import sys
import venv
from types import SimpleNamespace

import openpyxl
import pytest
from huggingface_hub import constants

import tunewright
from tunewright.runs.folder import read_exports

from support import llama
from support.outside import ROOT, SMOL_LM, hub_model

pytestmark = pytest.mark.long


def output_of(*command, **options):
    result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


def install(source, folder, environment):
    """A wheel borrows our dependencies. From the last commit's git URL, pip installs all that the package declares."""
    venv.create(folder, symlinks=True)
    pip = [sys.executable, "-m", "pip", "--python", folder / "bin/python"]
    if source == "git":
        output_of(*pip, "install", f"git+{ROOT.as_uri()}", env=environment)
    else:
        output_of(*pip[:3], "wheel", "--no-deps", "--wheel-dir", folder, ROOT, env=environment)
        output_of(*pip, "install", "--no-deps", *folder.glob("*.whl"), env=environment)
        (next(folder.glob("lib/*/site-packages")) / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    found = output_of(folder / "bin/python", "-c", "import tunewright; print(tunewright.__file__)", env=environment)
    assert found.startswith(str(folder))


@pytest.fixture(scope="module", params=["wheel", pytest.param("git", marks=pytest.mark.install)])
def tutorial(request, tmp_path_factory):
    """The folder in which it ran, what it printed, and its Ollama server."""
    hub_model(SMOL_LM, weights=True)
    folder, package, home = (tmp_path_factory.mktemp(name) for name in ("tutorial", "package", "home"))
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    with llama.ollama(home) as ollama:
        install(request.param, package, environment)
        shutil.copytree(ROOT / "docs/tickets", folder, dirs_exist_ok=True)
        (folder / "llama.cpp").symlink_to(llama.CHECKOUT)
        own = ollama.environment
        environment |= own | {"PATH": f"{package}/bin:{own['PATH']}", "CUDA_VISIBLE_DEVICES": ""}
        environment["HF_HOME"] = constants.HF_HOME  # since HOME is Ollama's
        script = "".join(re.findall(r"```sh\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(), re.DOTALL))
        printed = output_of("sh", "-ec", script, cwd=folder, env=environment)
        yield SimpleNamespace(folder=folder, printed=printed, ollama=ollama)
    shutil.rmtree(package)


def test_it_prints_what_it_says(tutorial):
    assert "40 usable rows" in tutorial.printed and "Tuning helped" in tutorial.printed
    assert len(re.findall(r"(?m)(?:^|\x08)billing$", tutorial.printed)) == 3  # llama-cli erases a spinner first
    scores = json.loads((tutorial.folder / "tickets-run/eval/results.json").read_text())["all"]
    assert scores["rows"] == 12 and scores["base"]["em"]["mean"] == 0
    assert 0.8 < scores["model"]["em"]["mean"] <= 1 and len(scores["model"]["label"]["classes"]) == 4
    assert (tutorial.folder / "tickets-run/report.html").exists()


def test_llama_cpp_and_ollama_give_the_runs_answer_to_every_ticket(tutorial, tmp_path):
    run = tunewright.Run(tutorial.folder / "tickets-run")
    _, *rows = openpyxl.load_workbook(tutorial.folder / "test.xlsx").active.values
    chats = [llama.chat(ticket) for _, _, ticket, _ in rows]
    ours = [answer.text for answer in tunewright.generate(run, [{"messages": one} for one in chats], max_new_tokens=8)]
    assert len(set(ours)) >= 4

    assert [llama.ollama_chat(tutorial.ollama, "tickets", one)["message"]["content"] for one in chats] == ours
    with llama.llama_server(read_exports(run)[0]["serve"], tmp_path) as server:
        replies = [llama.post(server, "/v1/chat/completions", messages=one, max_tokens=8) for one in chats]
    assert [reply["choices"][0]["message"]["content"] for reply in replies] == ours
