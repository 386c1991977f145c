PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-layouts test-vllm lint

demo: .venv/runnable
	$(BIN)/tunewright demo

# Many tests wait for a server, so three workers keep two cores busy. Each takes a whole file at a time.
test: .venv/installed
	$(BIN)/pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder

test-layouts: .venv/installed
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m "" tests/distributed/test_layouts.py tests/training/test_objectives.py

test-vllm: .venv/vllm/installed
	VLLM_NO_USAGE_STATS=1 HF_HUB_OFFLINE=1 .venv/vllm/bin/python -m pytest -m vllm tests/exporting/test_vllm.py

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/runnable: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --editable .
	touch $@

.venv/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --editable '.[dev]'
	touch $@

.venv/vllm/installed: tests/support/install-vllm tests/support/vllm.txt .venv/installed
	$< .venv .venv/vllm && touch $@

test: .venv/judges
.venv/judges: tests/support/install-judges tests/support/mlflow.txt | $(BIN)/pip
	$< .venv && touch $@
