import json

import pytest

from tunewright.service.child_tasks import inspect_dataset
from tunewright.service.console.job_form import DataChecks

from support.browser import PREFIX, TOKEN, chromium, visiting
from support.service import serving


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return tmp_path_factory.mktemp("runs")


@pytest.fixture(scope="module")
def server(tmp_path_factory, runs, tiny_models):
    with serving(tmp_path_factory.mktemp("home"), runs=runs, models=tiny_models, root_path=PREFIX, token=TOKEN) as api:
        api.headers["authorization"] = f"Bearer {TOKEN}"
        yield api


@pytest.fixture(scope="module")
def browser():
    with chromium() as found:
        yield found


@pytest.fixture
def page(browser, server):
    with visiting(browser, f"{server.url}{PREFIX}/", TOKEN) as opened:
        opened.goto("")
        yield opened


@pytest.fixture
def quick_checks(monkeypatch):
    """The real check, in this process, which has already imported torch."""
    monkeypatch.setattr(DataChecks, "_run_child", lambda _, spec, cache: json.loads(json.dumps(inspect_dataset(spec))))
