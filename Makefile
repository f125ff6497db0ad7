PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable
IN_PARALLEL := --numprocesses auto --maxprocesses 4 --dist loadfile

.PHONY: install demo gpu-check test test-quick traces lint format

install: .venv/installed

demo: .venv/installed
	$(BIN)/overlaptrace run --variant baseline --variant reordered

gpu-check: .venv/installed
	$(BIN)/python -m gpu_check $(OPTIONS)

test: .venv/installed-dev
	$(BIN)/python -m pytest $(IN_PARALLEL) -m 'not alone'
	$(BIN)/python -m pytest -m alone

test-quick: .venv/installed-dev
	$(BIN)/python -m pytest $(IN_PARALLEL) -m 'not slow'

traces:
	$(PYTHON) -m tests.public_traces.fetch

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
