PYTHON ?= python3
VENV ?= .venv
PYTEST_FLAGS ?=
# Draws the samples of the large matrices, so that each commit tests other cases. `SEED=all` runs them whole.
SEED ?= $(shell git rev-parse --short=7 HEAD 2>/dev/null || echo 0)
LOWEST_TESTS ?= tests/test_release.py tests/test_loop.py tests/actions tests/checkpoint/test_files.py tests/step/test_optax.py tests/test_serving.py
NEWEST_TESTS ?= tests/test_release.py tests/test_loop.py tests/test_in_place.py tests/test_debug.py tests/test_serving.py \
	tests/differential/test_draws.py tests/checkpoint/test_files.py tests/partition/test_own_partitioner.py \
	tests/partition/test_memory_options.py::test_host_memory_with_every_way_to_update \
	tests/step/test_existing_updates.py::test_code_for_pmap_is_told_what_to_change
BIN := $(VENV)/bin

.PHONY: demo docs test test-full test-gpu test-llama test-loaders test-lowest test-newest test-trackers test-install

demo: $(VENV)/.examples
	$(BIN)/python examples/digits.py
	$(BIN)/jaxloop report runs/digits --out runs/digits/report.html

docs: $(VENV)/.docs
	$(BIN)/mkdocs build

test: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest -q -n 2 --dist worksteal --tier quick $(PYTEST_FLAGS)

test-full: $(VENV)/.dev
	$(BIN)/pytest -q -n 2 --dist worksteal --tier full --seed $(SEED) $(PYTEST_FLAGS)

test-gpu: $(VENV)/.dev
	$(BIN)/pytest -q tests/gpu $(PYTEST_FLAGS)

test-llama: $(VENV)/.dev $(VENV)/.transformers
	$(BIN)/pytest -q -s --optimized tests/llama.py

test-loaders: $(VENV)/.dev $(VENV)/.loaders
	$(BIN)/pytest -q -n 2 --dist worksteal --most-cases 24 --seed $(SEED) tests/differential/loaders.py tests/run/workers.py $(PYTEST_FLAGS)

# The bounds of the package and of the extra `plot`, as exact versions.
test-lowest:
	$(PYTHON) -m venv .venv-lowest
	sed -n '/^install_requires/,/^$$/p; /matplotlib/p' setup.cfg | sed -n 's/\[.*\]//; s/,!=.*//; s/>=/==/p' > .venv-lowest/bounds.txt
	.venv-lowest/bin/python -m pip install --quiet --constraint .venv-lowest/bounds.txt --editable ".[plot,export]" equinox pytest pytest-xdist
	.venv-lowest/bin/pytest -q -n 2 --dist worksteal --most-cases 2 --seed $(SEED) $(LOWEST_TESTS)

test-newest: $(VENV)/.dev
	$(BIN)/mypy
	$(BIN)/pytest -q -n 2 --dist worksteal --optimized --most-cases 2 --seed $(SEED) $(NEWEST_TESTS)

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
