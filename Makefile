PYTHON ?= python3
BIN := .venv/bin
PIP_INSTALL = $(BIN)/python -m pip install --quiet $(PIP_FLAGS) --constraint constraints.txt
# Without these, glibc hands large blocks back to the system, and page faults slow the runs with real weights.
export MALLOC_MMAP_MAX_ ?= 0
export MALLOC_TRIM_THRESHOLD_ ?= 4294967296

.PHONY: install demo gpu-check test test-all test-stack test-stacks lint wheel-check install-check

install: .venv/.installed

# The demo needs prefpad alone. `make install` adds the tools for development to the same environment.
.venv/.runnable: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(PIP_INSTALL) --editable .
	touch $@

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(PIP_INSTALL) --editable '.[dev]'
	touch $@ .venv/.runnable

demo: .venv/.runnable
	$(BIN)/accelerate launch --num_processes 1 --num_machines 1 --mixed_precision no --dynamo_backend no recipes/dpo.py

gpu-check: install
	$(BIN)/python benchmarks/gpu_check.py

test: install
	$(BIN)/python -m pytest --numprocesses 2 --dist worksteal -m "not extended" $(PYTEST_FLAGS)

test-all: install
	$(BIN)/python -m pytest --numprocesses 2 --dist worksteal $(PYTEST_FLAGS)

test-stack: install
	bash .ci/test-stack $(STACK)

test-stacks: install
	bash .ci/test-stack oldest
	bash .ci/test-stack mixed
	bash .ci/test-stack newest

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

wheel-check: install
	bash .ci/check-wheel

install-check: install
	bash .ci/check-install
