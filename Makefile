# Flags for the service or the benchmark go in ARGS: make run ARGS="-m model.gguf"
PYTHON ?= python3
BIN := .venv/bin
INSTALLER = @$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and \
	"Python 3.11 or later is needed. Name one: make PYTHON=python3.12")' && $(PYTHON) -u -m installer

.PHONY: run install llama-cpp test test-fast bytecode lint soak test-smollm3 test-systemd bench \
	test-gpu bench-gpu test-gpu-service check-cuda-build check-llama-cuda-build

# torch takes gigabytes, so it is installed only once a model calls for it.
run: .venv/service-installed
	@if test -e .venv/installed || $(BIN)/python -m installer.needs_torch $(ARGS); then \
		$(MAKE) --silent --no-print-directory install; fi
	exec $(BIN)/sessions serve $(ARGS)

install: .venv/installed

# Builds llama.cpp again: for CUDA if there is an NVIDIA card, or as CMAKE_ARGS says.
llama-cpp:
	$(INSTALLER) llama-cpp

# Two test files run at once. Passive waiting keeps one's idle threads from slowing the other.
PYTEST = OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses 2 --dist loadfile

test: lint bytecode
	$(PYTEST) $(ARGS)

# No download, browser or outside program. tests/support/speed.py says what is left out.
test-fast: bytecode
	HF_HUB_OFFLINE=1 $(PYTEST) --fast --timeout 120 $(ARGS)

# The tests start hundreds of processes, which may be set not to keep what they compile.
bytecode: .venv/dev-installed
	@$(BIN)/python -m compileall -q sessions tests/support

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

# Both units in a Debian guest under qemu. It needs root, debootstrap and qemu-system-x86.
test-systemd: .venv/dev-installed
	PYTEST_TIMEOUT=3600 $(BIN)/pytest --capture=no tests/on_demand/test_systemd.py $(ARGS)

bench: .venv/dev-installed
	$(BIN)/python -m benchmarks $(ARGS)

test-gpu-service: .venv/dev-installed
	PYTEST_TIMEOUT=3600 $(BIN)/pytest --gpu --capture=no tests/on_demand/test_gpu_service.py $(ARGS)

# The next two targets install nothing and need no network. Without .venv they use PYTHON's packages.
GPU_PYTHON = $(if $(wildcard .venv/dev-installed),$(BIN)/python,$(PYTHON))

GPU_TESTS = $(addprefix tests/backends/test_,conformance.py exllama.py exllama_quantised.py \
	transformers.py video_memory.py) tests/backends/embedding/test_on_gpu.py \
	$(addprefix tests/slow/test_exllama_,architectures.py cases.py)

# The time limit allows for compiling ExLlamaV2's extension.
test-gpu:
	PYTEST_TIMEOUT=3600 $(GPU_PYTHON) -m pytest --gpu $(GPU_TESTS) $(ARGS)

bench-gpu:
	$(GPU_PYTHON) -m benchmarks.gpu $(ARGS)

# Compiles ExLlamaV2's extension with pip's toolkit. It needs no GPU, but 5 GB and 20 CPU-minutes.
check-cuda-build:
	$(PYTHON) -m venv .venv-cuda
	.venv-cuda/bin/pip install --constraint requirements.txt --constraint requirements-dev.txt \
		$(subst ==,===,$(shell grep ^torch== requirements.txt)) 'cuda-toolkit[nvcc,nvvm,crt,cccl]' \
		exllamav2 pytest pytest-timeout tokenizers
	.venv-cuda/bin/pytest --noconftest --timeout 7200 tests/on_demand/test_cuda_build.py $(ARGS)

# Compiles llama.cpp with pip's toolkit. It needs no GPU, but 30 CPU-minutes.
check-llama-cuda-build: .venv/dev-installed
	$(BIN)/pytest --timeout 7200 --capture=no tests/on_demand/test_llama_cuda_build.py $(ARGS)

.venv/service-installed: requirements.txt pyproject.toml
	$(INSTALLER) service
	@touch $@

.venv/installed: .venv/service-installed
	$(INSTALLER) torch-runtimes
	@touch $@

.venv/dev-installed: requirements-dev.txt .venv/installed
	$(BIN)/pip install --constraint requirements.txt --requirement requirements-dev.txt
	touch $@
