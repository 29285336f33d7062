PYTHON ?= python3
VENV ?= .venv
PYTEST_FLAGS ?=
BIN := $(VENV)/bin

.PHONY: demo test test-llama test-loaders test-trackers test-install

demo: $(VENV)/.examples
	$(BIN)/python examples/digits.py
	$(BIN)/jaxloop report runs/digits --out runs/digits/report.html

test: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest -q -n 2 --dist worksteal $(PYTEST_FLAGS)

test-llama: $(VENV)/.dev $(VENV)/.transformers
	$(BIN)/pytest -q -s --optimized tests/llama.py

test-loaders: $(VENV)/.dev $(VENV)/.loaders
	$(BIN)/pytest -q -n 2 --dist worksteal tests/differential/loaders.py $(PYTEST_FLAGS)

test-trackers: $(VENV)/.dev $(VENV)/.comet $(VENV)/.mlflow $(VENV)/.wandb
	$(BIN)/pytest -q tests/writers/trackers.py

test-install: $(VENV)/.dev
	$(BIN)/pytest -q -n 2 --optimized tests/install.py

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# The stamp is named after the extra that it installs.
$(VENV)/.%: setup.cfg | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
