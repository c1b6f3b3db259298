PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-slow test-all test-gpu lint docs bench

demo: $(VENV)/.base
	$(BIN)/vision-cli submit train --plugin resnet_small

test: $(VENV)/.dev
	$(BIN)/pytest -m "not slow and not gpu"

test-slow: $(VENV)/.dev
	$(BIN)/pytest -m "slow and not gpu"

test-all: test test-slow

test-gpu: $(VENV)/.dev $(VENV)/.bench
	$(BIN)/pytest -m gpu
	$(BIN)/python -m benchmarks gpu

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.dev
	$(BIN)/python docs/reference.py > docs/reference.md

bench: $(VENV)/.bench
	$(BIN)/python -m benchmarks $(JOBS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -e .
	touch $@

$(VENV)/.dev $(VENV)/.bench: $(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -e ".[$*]"
	touch $@ $(VENV)/.base
