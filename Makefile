PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable
IN_PARALLEL := --numprocesses auto --maxprocesses 4 --dist loadgroup

# The tests start hundreds of processes, and each one would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo gpu-check test test-quick recordings traces knobs lint format

install: .venv/installed

# One tensor-parallel linear layer, on a link at which its transfers take about as long as its GEMMs.
demo: .venv/installed
	$(BIN)/overlaptrace run overlapped-linear --set model=fc2 --set sequence=512 \
		--emulate 4 --link 100MB/s --device cpu --repeats 4

# A machine with a GPU tends to have a torch of its own, and may have no network.
GPU_PYTHON ?= $(if $(wildcard .venv/installed-dev),,\
	$(shell $(PYTHON) -c 'import pytest, torch' 2>/dev/null && echo $(PYTHON)))

gpu-check:
	@python='$(strip $(GPU_PYTHON))'; \
	[ -n "$$python" ] || { $(MAKE) .venv/installed-dev && python=$(BIN)/python; } && \
	"$$python" -m pytest -c pyproject.toml tests/gpu \
		--out=runs/gpu-check-$$(date +%Y%m%d-%H%M%S) $(OPTIONS)

test: .venv/installed-dev
	$(BIN)/python -m pytest $(IN_PARALLEL)

test-quick: .venv/installed-dev
	$(BIN)/python -m pytest $(IN_PARALLEL) -m 'not slow'

recordings: .venv/installed-dev
	$(BIN)/python -m tests.recordings.make $(NAMES)

traces:
	$(PYTHON) -m tests.public_traces.fetch

knobs: .venv/installed-dev
	$(BIN)/python -m tests.knobs.check

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/installed-dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) .
	touch $@

.venv/installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) '.[dev]'
	touch $@ .venv/installed
