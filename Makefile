PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
NATIVE_SOURCES := CMakeLists.txt $(shell find cmake csrc -type f)
CXX_FILES := $(shell find csrc tests -name '*.cpp' -o -name '*.h' -o -name '*.cu' -o -name '*.cuh')
OTHER_ARCH := $(if $(filter x86_64,$(shell uname -m)),aarch64,x86_64)
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)

export PATH := $(BIN):$(PATH)
# Without CANN, torch_npu would break `import torch`.
export TORCH_DEVICE_BACKEND_AUTOLOAD := 0

.PHONY: test lint format demo install cross-tools

test: lint install cross-tools
	$(BIN)/python -m pytest $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)
	$(BIN)/mypy

format: $(VENV)/requirements.done
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .
	$(BIN)/clang-format -i $(CXX_FILES)

demo: install
	$(BIN)/python examples/demo.py $(ARGS)

install: $(VENV)/install.done

$(VENV)/requirements.done: requirements-dev.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --no-compile -r requirements-dev.txt
	touch $@

$(VENV)/install.done: $(VENV)/requirements.done pyproject.toml setup.py $(NATIVE_SOURCES)
	MINDIESD_WERROR=1 $(BIN)/python -m pip install --quiet --no-build-isolation --editable .
	touch $@

# The tests run the other architecture's CPU kernels under qemu.
cross-tools:
	@command -v $(OTHER_ARCH)-linux-gnu-g++ >/dev/null && command -v qemu-$(OTHER_ARCH) >/dev/null || { \
	  $(SUDO) apt-get update -qq && \
	  $(SUDO) apt-get install -y -qq g++-$(subst _,-,$(OTHER_ARCH))-linux-gnu qemu-user; }
