import gc
import os
import sys

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import pytest
import torch
from hypothesis import settings

from support.interpreter import use_interpreter

if sys.platform == "linux" and not torch.cuda.is_available():
    use_interpreter()

from support import tiny  # it imports Triton, so the interpreter must be chosen first

if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
for name in [name for name in os.environ if name.startswith(("MLFLOW_", "OTEL_", "TENSORBOARD_", "WANDB_"))]:
    del os.environ[name]  # no test run belongs in the developer's own trackers
os.environ["WANDB_MODE"] = "disabled"  # even for a job that is given a key

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    _start_long_files_first(items)
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))


def _start_long_files_first(items):
    """So that no worker is left with one at the end."""
    long = {item.path for item in items if item.get_closest_marker("long")}
    items.sort(key=lambda item: item.path not in long)


@pytest.fixture(scope="module", autouse=True)
def frozen_imports():
    """Every job collects garbage before it measures free memory. This spares it a search of all that is imported."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    os.environ["TUNEWRIGHT_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """A tiny model's folder by name, written once. Tests that change one copy it first."""
    folders = {}

    def get(name, dtype=torch.float32):
        if (name, dtype) not in folders:
            folders[name, dtype] = tiny.write_checkpoint(tmp_path_factory.mktemp(name), name, dtype)
        return folders[name, dtype]

    return get


@pytest.fixture(scope="session")
def text_file(tmp_path_factory):
    return tiny.write_data(tmp_path_factory.mktemp("text"), images=False)


@pytest.fixture(scope="session")
def image_file(tmp_path_factory):
    return tiny.write_data(tmp_path_factory.mktemp("images"), images=True)


@pytest.fixture(scope="session")
def mlflow(tmp_path_factory):
    from support import trackers  # which needs the service's packages

    with trackers.mlflow(tmp_path_factory.mktemp("mlflow")) as server:
        yield server


@pytest.fixture(scope="session")
def kubernetes(tmp_path_factory):
    from support.kubernetes import control_plane  # which needs the kubernetes extra

    with control_plane(tmp_path_factory.mktemp("kubernetes")) as plane:
        yield plane


def pytest_terminal_summary(terminalreporter):
    """Show what the tests measured."""
    for report in terminalreporter.getreports("passed") + terminalreporter.getreports("failed"):
        for name, value in report.user_properties:
            terminalreporter.write_line(f"{report.head_line}: {name} {value}")
