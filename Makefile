# The first Python that is new enough, with 3.14 preferred because ONNX Runtime has no build for 3.15 yet. The second
# try is from /, where .python-version cannot make pyenv insist on a version that is not installed.
PYTHON ?= $(shell for name in python3.14 python3 python3.15; do for folder in . /; do \
	(cd $$folder && $$name -c 'import sys; assert sys.version_info >= (3, 14); print(sys.executable)') 2>/dev/null \
	&& exit; done; done)
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadgroup

.PHONY: demo test test-slow test-all test-gpu lint docs bench

demo: $(VENV)/.base
	$(BIN)/vision-cli submit train --plugin resnet_small

test: $(VENV)/.dev
	$(PYTEST) -m "not slow and not gpu"

test-slow: $(VENV)/.dev
	$(PYTEST) -m "slow and not gpu"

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
	"$(or $(PYTHON),$(error Python 3.14 or newer is needed. Install it, or name it with PYTHON=PATH))" -m venv $(VENV)

$(VENV)/.base: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -e .
	touch $@

$(VENV)/.dev $(VENV)/.bench: $(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -e ".[$*]"
	touch $@ $(VENV)/.base
