PYTHON ?= python3
VENV ?= .venv
WORKERS ?= 2
BIN := $(VENV)/bin

TRL := .trl
OLDEST := .oldest
OLDEST_FILES := $(patsubst %,tests/integration/test_%.py,lightning huggingface wandb versions launcher ncu_launcher live)
# Four whole files, and from the others what leans on Lightning or wandb: the added callback, --deep and live rows.
OLDEST_TESTS := test_lightning or (test_huggingface and not grpo and not the_example) or test_wandb or test_versions or without_the_callback \
	or deep_gives_one_summary or deep_logs_once or server_with_no_run

.PHONY: demo test test-fast test-oldest lint

demo: $(VENV)/installed
	$(BIN)/python examples/demo.py

test: $(VENV)/installed $(TRL)/installed
	$(BIN)/pytest -n $(WORKERS)

test-fast: $(VENV)/installed
	$(BIN)/pytest -n $(WORKERS) tests/unit

# The oldest Lightning, transformers, accelerate and wandb that are supported, in front of the usual environment.
test-oldest: export PYTHONPATH := $(CURDIR)/$(OLDEST):$(CURDIR)/src
test-oldest: export WANDB_ERROR_REPORTING := false
# The usual huggingface_hub declares a pytest plugin, which the older one lacks.
test-oldest: export PYTEST_ADDOPTS := -p no:huggingface_hub
test-oldest: $(VENV)/installed $(OLDEST)/installed
	$(BIN)/python tests/oldest.py
	$(BIN)/pytest -n $(WORKERS) --disable-warnings $(OLDEST_FILES) -k "$(OLDEST_TESTS)"

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(VENV)/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

$(TRL)/installed: constraints-trl.txt | $(VENV)/installed
	rm -rf $(TRL)
	$(BIN)/pip install --quiet --no-deps --target $(TRL) --requirement constraints-trl.txt
	touch $@

$(OLDEST)/installed: constraints-oldest.txt | $(VENV)/installed
	rm -rf $(OLDEST)
	$(BIN)/pip install --quiet --no-deps --target $(OLDEST) --requirement constraints-oldest.txt
	touch $@
