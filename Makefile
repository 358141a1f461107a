PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
# The tests of packaging reuse what the install has compiled.
OBJECTS := $(abspath $(VENV))/objects
NATIVE_SOURCES := CMakeLists.txt $(shell find cmake csrc -type f)
CXX_FILES := $(shell find csrc tests -name '*.cpp' -o -name '*.h' -o -name '*.cu' -o -name '*.cuh')
OTHER_ARCH := $(if $(filter x86_64,$(shell uname -m)),aarch64,x86_64)
SANITIZED := bad_entries or (each_kernel and bfloat16 and (batch or ragged or large_blocks or unselected)) \
  or (backward_on_gpu and (bfloat16 or single or clustered)) or (no_synchronisation and triton) \
  or in_8_bits or while_reordering \
  or (test_compensation and ragged_grid) or (test_sample and (rope-bsnd or adaln_v2-per_token or concat-training))
# The ends of the range in mindiesd/_cuda/support.py. Wheels for aarch64 begin with 3.5.
TRITON_oldest := $(if $(filter x86_64,$(shell uname -m)),3.3.0,3.5.0)
TRITON_newest := 3.9.0
TRITON_3.7 := 3.7.1
TRITON_3.8 := 3.8.0
TRITONS := oldest newest $(if $(TEST_EVERY_KERNEL),3.7 3.8)
OLDEST_TORCH := 2.7.1
# What `make test-quick` and `make test-oldest` run: each part of the package, without compilers and child processes.
CORE := tests/test_layout.py tests/ops/test_steps.py tests/ops/test_attention.py tests/sparse tests/layers/test_attention.py \
  tests/layers/test_cache.py tests/layers/test_layers.py tests/integrations/test_sparsify.py
QUICK := $(CORE) tests/test_reference.py tests/ops/test_records.py tests/quantization \
  $(addprefix tests/integrations/test_,steps.py hosts.py kept_orders.py plans.py families.py text.py)
SERVERS := vllm-omni==0.30.0 sglang==1.0.1
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)

# Without CANN, torch_npu would break `import torch`.
export TORCH_DEVICE_BACKEND_AUTOLOAD := 0
# The tests start many processes, and each would compile torch's Python again.
unexport PYTHONDONTWRITEBYTECODE
# Huge pages spare the compilers and the tests most of their page faults.
test: export GLIBC_TUNABLES := glibc.malloc.hugetlb=1

.PHONY: test test-quick test-oldest reference test-kernels test-device test-comfyui sanitize-cuda lint format demo install tritons servers cross-tools

test:
	$(MAKE) --no-print-directory --jobs 3 install lint tritons servers cross-tools
	PATH="$(BIN):$$PATH" OMP_WAIT_POLICY=passive \
	  $(BIN)/python -m pytest -q -n auto --maxprocesses 8 --dist loadgroup $(ARGS)

test-quick: install
	OMP_WAIT_POLICY=passive $(BIN)/python -m pytest -q -n auto --maxprocesses 8 $(QUICK) -k "not compil and not opcheck" $(ARGS)

# PyPI has the oldest torch only with gigabytes of CUDA, so it comes from conda-forge, through micromamba.
test-oldest: OLD := $(abspath $(VENV))/torch-$(OLDEST_TORCH)
test-oldest:
	test -d $(OLD) || micromamba create -qy -p $(OLD) -c conda-forge python=3.11 pip "pytorch-cpu=$(OLDEST_TORCH)"
	$(OLD)/bin/python -m pip install --quiet . pytest pytest-timeout pytest-xdist hypothesis $$(grep ^diffusers requirements-dev.txt)
	$(OLD)/bin/python -P -m pytest -q -n auto --maxprocesses 8 --import-mode=append $(CORE) \
	  -k "not (compil or one_graph or can_be_trained or transforms or unknown_is_reported)" $(ARGS)

reference: install
	$(BIN)/python -m tests.test_reference > docs/reference.md

# `make test` samples these: every GPU target, head size and dtype, and every case of the backward pass.
# The oldest Triton brings no linker for AMD.
test-kernels:
	@command -v ld.lld-19 >/dev/null || { $(SUDO) apt-get update -qq && $(SUDO) apt-get install -y -qq lld-19; }
	TEST_EVERY_KERNEL=1 TRITON_HIP_LLD_PATH=$$(command -v ld.lld-19) \
	  $(MAKE) --no-print-directory test ARGS="tests/cuda $(ARGS)"

# For a machine with a GPU or an NPU. It uses the torch that $(PYTHON) already has, and needs no network.
test-device:
	$(PYTHON) -m pip install --quiet --no-build-isolation --no-deps --editable .
	OMP_NUM_THREADS=2 $(PYTHON) -m pytest -q -n auto --maxprocesses 8 -m "cuda or npu" $(ARGS)

# `make test-comfyui COMFYUI=path` runs the node in that checkout. $(PYTHON) must have mindiesd and what ComfyUI needs.
test-comfyui:
	$(PYTHON) tests/integrations/real_comfyui.py "$(COMFYUI)"

# Each tensor gets an allocation of its own, so that an access past its end is seen.
sanitize-cuda:
	PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode 1 --report-api-errors no \
	  $(PYTHON) -m pytest -q -m cuda tests/cuda tests/ops/test_records.py tests/sparse -k "$(SANITIZED)"

lint: $(VENV)/requirements.done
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
	rm -rf $(OBJECTS) && mkdir $(OBJECTS)
	MINDIESD_WERROR=1 CMAKE_CXX_COMPILER_LAUNCHER="$(BIN)/python;-IS;$(CURDIR)/tests/native/quick_compiler.py;record;$(OBJECTS)" \
	  $(BIN)/python -m pip install --quiet --no-build-isolation --editable .
	touch $@

tritons: $(foreach end,$(TRITONS),$(VENV)/triton-$(end)/$(TRITON_$(end)).done)

$(VENV)/triton-%.done: | $(VENV)/requirements.done
	rm -rf $(@D)
	$(BIN)/python -m pip install --quiet --no-compile --no-deps --target $(@D) triton==$(basename $(@F))
	touch $@

servers: $(VENV)/servers/$(subst =,,$(subst $() ,_,$(SERVERS))).done

# The tests import a few of their Python modules, so one platform's wheels serve everywhere.
$(VENV)/servers/%.done: | $(VENV)/requirements.done
	rm -rf $(@D)
	$(BIN)/python -m pip install --quiet --no-compile --no-deps --target $(@D) \
	  --python-version 3.11 --platform manylinux_2_34_x86_64 $(SERVERS)
	find $(@D) -type f ! -name '*.py' -delete
	touch $@

# The tests run the other architecture's CPU kernels under qemu.
cross-tools:
	@command -v $(OTHER_ARCH)-linux-gnu-g++ >/dev/null && command -v qemu-$(OTHER_ARCH) >/dev/null || { \
	  $(SUDO) apt-get update -qq && \
	  $(SUDO) apt-get install -y -qq g++-$(subst _,-,$(OTHER_ARCH))-linux-gnu qemu-user; }
