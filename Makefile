# Flags for the service or the benchmark go in ARGS: make run ARGS="-m model.gguf"
PYTHON ?= python3
BIN := .venv/bin

.PHONY: run install test test-fast lint soak test-smollm3 bench test-gpu bench-gpu

run: install
	exec $(BIN)/sessions serve $(ARGS)

install: .venv/installed

# Two test files run at once. Passive waiting keeps one's idle threads from slowing the other.
PYTEST = OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses 2 --dist loadfile

test: lint
	$(PYTEST) $(ARGS)

# No download, browser or outside program. tests/support/speed.py says what is left out.
test-fast: .venv/dev-installed
	HF_HUB_OFFLINE=1 $(PYTEST) --fast --timeout 120 $(ARGS)

lint: .venv/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Kills, floods and a full disk. These tests have bounds on time, so run them on idle cores.
SOAK_TESTS = $(wildcard tests/slow/test_bystander_*.py) \
	$(addprefix tests/slow/test_,costly_requests.py full_disk.py soak.py)

soak: .venv/dev-installed
	$(BIN)/pytest $(SOAK_TESTS) --capture=no $(ARGS)

# A real model that thinks and calls tools. It downloads 6 GB, so CI does not run this.
test-smollm3: .venv/dev-installed
	$(BIN)/pytest tests/on_demand/test_smollm3.py $(ARGS)

bench: .venv/dev-installed
	$(BIN)/python -m benchmarks $(ARGS)

# The GPU targets install nothing and need no network. Without .venv they use PYTHON's packages.
GPU_PYTHON = $(if $(wildcard .venv/dev-installed),$(BIN)/python,$(PYTHON))

# The time limit allows for compiling ExLlamaV2's extension.
test-gpu:
	PYTEST_TIMEOUT=3600 $(GPU_PYTHON) -m pytest --gpu $(addprefix tests/backends/test_,conformance.py exllama.py transformers.py) $(ARGS)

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
