# Flags for the service or the benchmark go in ARGS: make run ARGS="-m model.gguf"
PYTHON ?= python3
BIN := .venv/bin

.PHONY: run install test lint soak bench test-gpu bench-gpu

run: install
	exec $(BIN)/sessions serve $(ARGS)

install: .venv/installed

# Two files at a time. Threads that spin while they wait would slow the other's model.
test: lint
	OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses 2 --dist loadfile $(ARGS)

lint: .venv/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

soak: .venv/dev-installed
	$(BIN)/pytest tests/slow/test_soak.py --capture=no $(ARGS)

bench: .venv/dev-installed
	$(BIN)/python -m benchmarks $(ARGS)

# These two install nothing and need no network. Without .venv they use PYTHON's own packages.
GPU_PYTHON = $(if $(wildcard .venv/dev-installed),$(BIN)/python,$(PYTHON))

test-gpu:
	$(GPU_PYTHON) -m pytest --gpu $(addprefix tests/backends/test_,conformance.py exllama.py transformers.py) $(ARGS)

bench-gpu:
	$(GPU_PYTHON) -m benchmarks.gpu $(ARGS)

.venv/installed: requirements.txt pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed. Name one: make PYTHON=python3.12")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	@echo "The first install compiles llama.cpp, which takes several minutes."
	$(BIN)/pip install --requirement requirements.txt --editable .
	touch $@

.venv/dev-installed: requirements-dev.txt .venv/installed
	$(BIN)/pip install --constraint requirements.txt --requirement requirements-dev.txt
	touch $@
