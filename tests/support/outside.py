"""What tests need from outside the repository, and the command as a user runs it."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tunewright import TunewrightError
from tunewright.config.hub import locate
from tunewright.config.spec import ModelSpec

ROOT = Path(__file__).parents[2]
SMOL_LM, SMOL_VLM = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolVLM-256M-Instruct"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
COMMAND = [sys.executable, "-m", "tunewright"]


def absent(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def shared(name):
    """Real configs and data that the repository may not hold. They live in a folder beside it."""
    path = ROOT.parent / "shared" / name
    if not path.exists():
        absent(f"../shared/{name} is absent")
    return path


def hub_model(name, weights=False):
    try:
        return locate(ModelSpec(path=name), weights=weights)
    except TunewrightError as error:
        absent(str(error))


def command(*arguments, **options):
    return subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True, **options)


def command_after(prelude):
    """`tunewright`, in a process that first runs this Python."""
    return [sys.executable, "-c", f"{prelude}\nfrom tunewright.cli import main\nmain()"]
