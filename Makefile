PYTHON ?= python3
VENV ?= .venv
KIT_PYTHON ?= 3.12
KIT_PLATFORM ?= manylinux2014_x86_64
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: demo test test-slow test-simulated test-gpu gpu-kit lint docs reference bench

demo: $(VENV)/.base
	$(BIN)/callback-trainer demo

test: $(VENV)/.dev
	$(BIN)/python -m pytest -n 2 --dist loadfile -m 'not slow'

test-slow: $(VENV)/.dev
	$(BIN)/python -m pytest -n 2 --dist loadfile -m slow

test-simulated: $(VENV)/.dev
	HF_HUB_OFFLINE=1 PYTHONPATH=tests $(BIN)/python -m pytest -p simulated_device -m gpu -n 2 --dist loadfile

test-gpu: $(VENV)/.dev
	$(BIN)/python -m pytest -m gpu

gpu-kit:
	$(PYTHON) -m pip download --quiet --dest gpu-kit/wheels --only-binary :all: \
		--python-version $(KIT_PYTHON) --platform $(KIT_PLATFORM) \
		loguru pydantic filelock pytest pytest-timeout

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python docs/reference/check_imports.py

docs: $(VENV)/.dev
	$(BIN)/python docs/reference/generate.py --check
	$(BIN)/mkdocs build

reference: $(VENV)/.dev
	$(BIN)/python docs/reference/generate.py

bench: $(VENV)/.bench
	$(BIN)/python -m benchmarks $(ARGS)

$(VENV)/.base: setup.cfg constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(INSTALL) torch
	$(INSTALL) --editable .
	touch $@

$(VENV)/.dev $(VENV)/.bench: $(VENV)/.%: $(VENV)/.base
	$(INSTALL) --editable '.[$*]'
	touch $@
