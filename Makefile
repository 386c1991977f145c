PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo check test test-install test-layouts test-slow test-vllm lint

demo: .venv/runnable
	$(BIN)/tunewright demo

# The quick tests: they take about two minutes on two cores, and start no server.
QUICK := tests/test_extending.py tests/test_stored_runs.py tests/config/test_spec.py tests/config/test_settings.py \
	tests/runs tests/launch/test_exit_statuses.py tests/weights tests/kernels/test_quantization.py \
	$(addprefix tests/data/test_,columns.py customizer_rows.py encoder.py packing.py readers.py rows.py) \
	$(addprefix tests/models/test_,architectures.py dropout.py families.py) tests/plan/test_offloading.py \
	$(addprefix tests/training/test_,checkpoint_choice.py full.py objectives.py training.py) \
	tests/data/test_metrics.py tests/exporting/test_export.py tests/cookbook/test_config_env.py \
	tests/service/catalogue/test_reading.py tests/service/jobs/test_hyperparameters.py

check: lint
	$(BIN)/pytest --numprocesses 2 --dist loadfile $(QUICK)

# Many tests wait for a server, so four workers keep two cores busy. Each takes a whole file at a time.
test: .venv/installed
	$(BIN)/pytest --numprocesses 4 --dist loadfile --no-loadscope-reorder

test-install: .venv/installed .venv/llama/installed
	$(BIN)/pytest -m install tests/test_tutorial.py

test-layouts: .venv/installed
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m "" tests/distributed/test_layouts.py tests/training/test_objectives.py
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m exhaustive tests/models/test_cuda_graphs.py tests/models/test_video.py tests/cookbook/test_grpo.py tests/training/test_precision.py

test-slow: .venv/installed
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m slow tests/cookbook/test_demo.py tests/training/test_real_model.py tests/kernels/test_kernels.py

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

test: .venv/judges .venv/llama/installed
.venv/judges: tests/support/install-judges tests/support/mlflow.txt | $(BIN)/pip
	$< .venv && touch $@

# Without micromamba, the tests of GGUF files skip, or fail in CI.
.venv/llama/installed: tests/support/install-llama | $(BIN)/pip
	if command -v micromamba > /dev/null; then $< $(BIN)/pip $(@D) && touch $@; fi
