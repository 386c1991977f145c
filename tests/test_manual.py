"""The manual: its tutorial runs as written, its generated reference is current, and its links resolve."""

import json
import os
import re
import runpy
import shlex
import subprocess

import pytest
import transformers

from support.outside import COMMAND, ROOT, SMOL_LM, hub_model

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def prose(page):
    """The page without its code blocks, in which a comment would look like a heading."""
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    """The anchors that GitHub gives to a page's headings."""
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def resolves(page, link):
    name, _, anchor = link.partition("#")
    target = page.parent / name if name else page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_relative_link_resolves(page):
    links = re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page))
    assert [link for link in links if not resolves(page, link)] == []


def test_the_generated_reference_is_current():
    script = runpy.run_path(ROOT / "scripts/reference.py")
    page = script["PAGE"].read_text()
    assert page == script["render"](page), "Run `python scripts/reference.py`."


@pytest.mark.long
def test_the_tutorial_runs_as_written(tmp_path):
    hub_model(SMOL_LM, weights=True)
    (tmp_path / "docs").symlink_to(ROOT / "docs")
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(), re.DOTALL)
    script = "\n".join([f'tunewright() {{ {shlex.join(COMMAND)} "$@"; }}', *blocks])
    without_gpus = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run(["sh", "-ec", script], cwd=tmp_path, env=without_gpus, capture_output=True, text=True)

    assert result.returncode == 0, result.stderr
    assert "40 usable rows" in result.stdout and "Tuning helped" in result.stdout
    assert result.stdout.splitlines()[-1] == "billing"
    scores = json.loads((tmp_path / "tickets-run/eval/results.json").read_text())["all"]
    assert scores["rows"] == 12 and scores["base"]["em"]["mean"] == 0
    assert 0.8 < scores["model"]["em"]["mean"] <= 1
    assert (tmp_path / "tickets-run/report.html").exists()

    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "tickets-model")
    assert "Name the team." in tokenizer.apply_chat_template([{"role": "user", "content": "Hello"}], tokenize=False)
