PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-trackers

demo: $(VENV)/.examples
	$(BIN)/python examples/digits.py
	$(BIN)/jaxloop report runs/digits --out runs/digits/report.html

test: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest -q -n 2

test-trackers: $(VENV)/.trackers
	$(BIN)/pytest -q tests/writers/trackers.py

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# The stamp is named after the extra that it installs.
$(VENV)/.examples $(VENV)/.dev $(VENV)/.trackers: setup.cfg | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$(subst .,,$(@F))]"
	touch $@
