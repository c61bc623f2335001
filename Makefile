# Needs Python 3.11 or newer, make and a C++20 compiler. Everything else goes into .venv.

PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
ARGS ?=

BIN := .venv/bin
PIP_INSTALL := $(BIN)/python -m pip install --constraint constraints.txt
BUILD_TOOLS := .venv/.build-tools
INSTALLED := .venv/.installed
# The version that comes with torch 2.11, beside the pinned one.
OLDEST_TRITON := build/triton-3.6.0
CLIENTS := build/clients/.installed
# Folders are listed too, so that removing a file also rebuilds.
KERNEL_SOURCES := kernels/CMakeLists.txt $(shell find kernels/instep_kernels/cpu/src)
CPP_FILES := $(shell find kernels tests -name '*.h' -o -name '*.cpp')
# No isolation and a lasting build folder: only what changed is compiled again.
BUILD_FLAGS := --no-build-isolation --config-settings 'build-dir=build/{wheel_tag}'

# A process for each core, up to four. A file's tests share fixtures, and so stay together.
# Torch's own threads would spin while they wait for a core.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

export PATH := $(CURDIR)/$(BIN):$(PATH)
# The tests start hundreds of processes, and each would compile the project again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install install-triton run test lint test-neon test-grpcurl test-redis test-node test-browser test-wheel test-cluster \
	install-clients test-clients test-triton test-deploy test-peers bench proto stubs format

install: $(INSTALLED)

run: $(INSTALLED)
	exec $(BIN)/instep serve "$(MODEL)" $(ARGS)

test: lint
	$(PYTEST) $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run -Werror $(CPP_FILES)
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python proto/generate.py --check
	$(BIN)/python scripts/generate_settings.py --check

# Needs qemu-aarch64 and aarch64-linux-gnu-g++.
test-neon: $(INSTALLED)
	$(BIN)/pytest -m qemu $(ARGS)

# Needs grpcurl.
test-grpcurl: $(INSTALLED)
	$(BIN)/pytest -m grpcurl $(ARGS)

# Needs redis-server.
test-redis: $(INSTALLED)
	$(BIN)/pytest -m redis $(ARGS)

# Needs node and npm.
test-node: $(INSTALLED)
	$(BIN)/pytest -m node $(ARGS)

# Needs chromium.
test-browser: $(INSTALLED)
	$(BIN)/pytest -m browser $(ARGS)

test-wheel: $(INSTALLED)
	$(BIN)/pytest -m wheel $(ARGS)

# Needs root, iproute2 and redis-server.
test-cluster: $(INSTALLED)
	$(PYTEST) -m cluster $(ARGS)

install-clients: $(CLIENTS)

$(CLIENTS): tests/clients/requirements.txt tests/clients/install.sh | $(INSTALLED)
	tests/clients/install.sh
	touch $@

test-clients: $(INSTALLED) $(CLIENTS)
	build/clients/bin/pytest tests/clients $(ARGS)

install-triton: $(INSTALLED) $(OLDEST_TRITON)
	$(PIP_INSTALL) triton flash-attn-4 xformers

$(OLDEST_TRITON): | $(INSTALLED)
	$(BIN)/python -m pip install --no-deps --target $@ triton==3.6.0

# Other tests would import Triton as they are collected, before its interpreter is switched on.
test-triton: install-triton
	$(PYTEST) -m triton tests/gpu $(ARGS)
	PYTHONPATH=$(OLDEST_TRITON) $(PYTEST) -m triton \
		tests/gpu/kernels/test_unpacking_cost.py tests/gpu/kernels/test_attention_loads.py

# Needs micromamba and Debian's apt, to fetch its programs.
test-deploy: $(INSTALLED)
	deploy/install-tools.sh
	PATH="$(CURDIR)/build/tools/bin:$$PATH" $(PYTEST) -m deploy $(ARGS)

test-peers: $(INSTALLED)
	$(BIN)/pytest -m peers $(ARGS)

bench: $(INSTALLED)
	$(BIN)/python -m benchmarks $(ARGS)

proto: $(INSTALLED)
	$(BIN)/python proto/generate.py

stubs: $(INSTALLED)
	$(BIN)/python -m nanobind.stubgen -m instep_kernels.cpu._native \
		-o kernels/instep_kernels/cpu/_native.pyi

format: $(INSTALLED)
	$(BIN)/python scripts/generate_settings.py
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CPP_FILES)

$(BUILD_TOOLS): constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("instep needs Python 3.11 or newer, not " + sys.version.split()[0] + ". Try: make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(PIP_INSTALL) scikit-build-core nanobind cmake ninja
	touch $@

$(INSTALLED): $(BUILD_TOOLS) pyproject.toml $(KERNEL_SOURCES)
	$(PIP_INSTALL) $(BUILD_FLAGS) --editable '.[dev]'
	touch $@
