# Every target does its own set-up, in .venv and build/. docs/internals/development.md describes them.
PYTHON ?= python3
TORCH ?= torch==2.13.0
VENV ?= .venv
BUILD ?= build
JOBS ?= $(shell nproc)
# The backends that the C++ tests are compiled for.
BACKENDS ?= gloo
BENCHMARKS ?= overhead steady_state training_step record_size sampler real_jobs slow_jobs \
	slowdowns advice budget callbacks causes faults hangs deaths diagnosis watching logs large_runs \
	exports traces large_traces cluster workloads
EMULATED_BENCHMARKS ?= nccl_overhead gpu_jobs advice budget
# What the GPU machine lacks, and its Python.
GPU_KIT_PACKAGES ?= msgspec
GPU_KIT_PYTHON ?= 3.12
# For test-gpu: gloo rehearses it, and no STAGES means all.
GPU_BACKEND ?= nccl
GPU_ARCHIVE ?= $(BUILD)/gpu-visit.tar.gz
STAGES ?=

# The CUDA build of torch that runs on the emulated GPU.
CUDA_TORCH ?= torch==2.14.1
ON_CUDA = TORCH=$(CUDA_TORCH) VENV=$(BUILD)/cuda/venv BUILD=$(BUILD)/cuda 'BACKENDS=gloo;nccl'
WITH_EMULATOR = tests/emulator/with-emulator
# Debian's torch, which has MPI.
IN_DEBIAN = tests/backends/in-debian $(BUILD)/debian \
	OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 \
	OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,sm OMPI_MCA_mpi_yield_when_idle=1 \
	PYTHONPATH=/checkout/python HYPOTHESIS_STORAGE_DIRECTORY=/build/hypothesis
ON_MPI = BACKENDS=mpi BUILD=/build GOOGLETEST=/usr/src/googletest

BIN := $(abspath $(VENV))/bin
GOOGLETEST ?= $(abspath $(BUILD))/googletest
GPU_KIT := $(abspath $(BUILD))/gpu-kit
export BUILD
# pip is told not to compile all of torch, so Python must be free to cache what is imported.
unexport PYTHONDONTWRITEBYTECODE
PIP_INSTALL = $(BIN)/pip install --quiet --no-compile
export GLOO_SOCKET_IFNAME ?= lo

# Files go to the workers in the order in which they are named, so the longest can be put first.
SIDE_BY_SIDE = --numprocesses $(JOBS) --maxprocesses 4 --dist loadfile --no-loadscope-reorder
CTEST = ctest --output-on-failure --timeout 300 --no-tests=error
CPP_FILES = $(shell find csrc tests -name '*.cpp' -o -name '*.h')
CMAKE_FILES = CMakeLists.txt $(wildcard tests/*/CMakeLists.txt)
# Unless it is disabled, commlens compiles a hook of its own as soon as torch is imported.
cmake_options = $$(COMMLENS_DISABLE=1 $(1) -c 'from commlens.capture.build import cmake_options as o; print(*o())') \
	-DCOMMLENS_TESTS=ON -DCOMMLENS_GOOGLETEST_DIR=$(GOOGLETEST) \
	'-DCOMMLENS_TEST_BACKENDS=$(BACKENDS)' --log-level=WARNING
# With a Python, a CMake and a folder. The C++ tests and the hook share their objects, so the hook is
# put into the cache from there, and not compiled again at the first import.
define build_hook
$(2) -B $(3) $(call cmake_options,$(1))
$(2) --build $(3) --target _commlens commlens-keeper backend_test
COMMLENS_DISABLE=1 $(1) tests/cpp/cache_hook.py $(3)
endef

.PHONY: demo test test-nccl test-gpu test-all benchmark lint format emulator gpu-kit clean

demo: $(VENV)/.installed
	rm -rf $(BUILD)/demo
	$(BIN)/commlens build
	$(BIN)/commlens run -o $(BUILD)/demo -- $(BIN)/torchrun --standalone --local-addr 127.0.0.1 \
		--nproc-per-node 4 examples/ddp_transformer.py
	$(BIN)/commlens report $(BUILD)/demo

test: hook
	$(BIN)/$(CTEST) --test-dir $(BUILD)/cpp --tests-regex backend_gloo
	$(BIN)/pytest -m smoke

test-nccl:
	$(MAKE) stage-nccl-here $(ON_CUDA)

emulator:
	$(MAKE) emulator-here $(ON_CUDA)

test-gpu: export PYTHONPATH := $(CURDIR)/python:$(GPU_KIT)/site
test-gpu: export GOOGLETEST := $(GPU_KIT)/googletest
test-gpu:
	@test $(GPU_BACKEND) = gloo || \
		$(PYTHON) -c 'import sys, torch; torch.cuda.device_count() or sys.exit("torch sees no GPU")'
	$(PYTHON) tests/gpu/visit.py --backend $(GPU_BACKEND) --archive $(GPU_ARCHIVE) $(STAGES)

# The order keeps two cores busy for as long as no test minds. Downloads go on beside the tests that
# bear any load. Compilers and linters then take what the tests that mostly wait leave of the cores.
# What judges real times comes last, on an idle machine.
test-all:
	tests/stages test extras
	tests/stages parallel --beside downloads
	tests/stages demo system frameworks --beside-when-idle lint compiled
	tests/stages sanitizers mpi other-torch timed nccl

# Each stage of test-all can also be run by itself, as in `make stage-mpi`.
stage-test: test
stage-demo: demo
stage-lint: lint
stage-nccl: test-nccl
stage-extras: $(VENV)/.lint $(VENV)/.frameworks

stage-downloads:
	$(MAKE) $(BUILD)/cuda/venv/.nccl $(ON_CUDA)
	$(IN_DEBIAN) true

stage-compiled: emulator sanitized
	$(IN_DEBIAN) make backend-build $(ON_MPI)

stage-parallel: hook
	$(BIN)/pytest $(SIDE_BY_SIDE) -m 'not (smoke or timed)' \
		tests/slow tests/distributed tests/unit tests/backends

stage-system: hook
	$(BIN)/pytest -m 'not (smoke or frameworks)' tests/system

stage-frameworks: hook $(VENV)/.frameworks
	$(BIN)/pytest -m frameworks tests/frameworks tests/system/test_docs.py

stage-sanitizers: sanitized
	$(BIN)/$(CTEST) --test-dir $(BUILD)/cpp --tests-regex core_ --parallel $(JOBS)

stage-mpi:
	$(IN_DEBIAN) make backend-cpp backend-python $(ON_MPI)

stage-other-torch:
	$(MAKE) stage-other-torch-here $(ON_CUDA)

stage-timed: hook
	$(BIN)/pytest -m 'timed and not smoke' tests/distributed

# Only what depends on the build of torch. Faults meet this one on the emulator, in tests/nccl.
stage-other-torch-here: hook
	$(BIN)/$(CTEST) --test-dir $(BUILD)/cpp --tests-regex backend_gloo
	$(BIN)/pytest $(SIDE_BY_SIDE) -m 'not timed' -k 'not inductor' tests/distributed tests/backends \
		$(patsubst %,--ignore tests/distributed/test_%.py,hangs outside_waits silent_faults)

stage-nccl-here: emulator-here
	$(WITH_EMULATOR) $(BIN)/$(CTEST) --test-dir $(BUILD)/cpp --tests-regex backend_nccl
	$(WITH_EMULATOR) $(BIN)/pytest $(SIDE_BY_SIDE) -m 'not timed' tests/nccl tests/backends -k nccl
	$(WITH_EMULATOR) $(BIN)/pytest -m timed tests/nccl

# One backend's share of the tests, with the torch that $(PYTHON) has. These install nothing.
backend-build: $(GOOGLETEST)
	$(call build_hook,$(PYTHON),cmake,$(BUILD)/$(BACKENDS))

backend-cpp: backend-build
	$(CTEST) --test-dir $(BUILD)/$(BACKENDS) --tests-regex backend_

backend-python: backend-build
	$(PYTHON) -m pytest tests/backends -k '$(BACKENDS)' -p no:cacheprovider

gpu-kit:
	rm -rf $(GPU_KIT)
	tests/cpp/get-googletest $(GPU_KIT)/googletest
	$(PYTHON) -m pip install --quiet --target $(GPU_KIT)/site --only-binary :all: \
		--python-version $(GPU_KIT_PYTHON) $(GPU_KIT_PACKAGES)

benchmark: hook $(VENV)/.frameworks emulator
	failed=; for name in $(BENCHMARKS); do \
		$(BIN)/python benchmarks/$$name.py || failed="$$failed $$name"; \
	done; \
	for name in $(EMULATED_BENCHMARKS); do \
		BUILD=$(BUILD)/cuda $(WITH_EMULATOR) $(BUILD)/cuda/venv/bin/python benchmarks/$$name.py \
			|| failed="$$failed $$name(emulated)"; \
	done; \
	test -z "$$failed" || { echo "failed:$$failed"; exit 1; }

lint: $(VENV)/.lint $(GOOGLETEST)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/clang-format --dry-run --Werror $(CPP_FILES)
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/cmake -B $(BUILD)/tidy $(call cmake_options,$(BIN)/python) -DCMAKE_EXPORT_COMPILE_COMMANDS=ON
	printf '%s\n' $(BUILD)/tidy/UnifiedSource-hook.cpp $(filter-out csrc/hook/% %.h,$(CPP_FILES)) | \
		xargs -P $(JOBS) -n 1 $(BIN)/clang-tidy --quiet --config-file .clang-tidy -p $(BUILD)/tidy

format: $(VENV)/.lint
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format
	$(BIN)/clang-format -i $(CPP_FILES)

hook: $(BUILD)/cpp/.built

$(BUILD)/cpp/.built: $(VENV)/.installed $(CPP_FILES) $(CMAKE_FILES) | $(GOOGLETEST)
	$(call build_hook,$(BIN)/python,$(BIN)/cmake,$(BUILD)/cpp)
	touch $@

sanitized: hook
	$(BIN)/cmake --build $(BUILD)/cpp --target core_asan_ubsan core_tsan

emulator-here: $(VENV)/.nccl hook
	$(BIN)/cmake --build $(BUILD)/cpp --target emulator

$(VENV)/.installed: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(PIP_INSTALL) '$(TORCH)' -e '.[test]'
	touch $@

$(VENV)/.lint: $(VENV)/.installed
	$(PIP_INSTALL) -e '.[lint]'
	touch $@

$(VENV)/.nccl: $(VENV)/.installed
	$(PIP_INSTALL) '$(TORCH)' -e '.[test-nccl]'
	touch $@

$(VENV)/.frameworks: $(VENV)/.installed
	$(PIP_INSTALL) '$(TORCH)' -e '.[test-frameworks]'
	touch $@

$(GOOGLETEST):
	tests/cpp/get-googletest $@

clean:
	rm -rf $(BUILD) $(VENV)
