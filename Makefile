# Every target does its own set-up, in .venv and build/. docs/internals/development.md describes them.
PYTHON ?= python3
TORCH ?= torch==2.13.0
VENV ?= .venv
BUILD ?= build
JOBS ?= $(shell nproc)
# The backends that the C++ tests are compiled for.
BACKENDS ?= gloo
BENCHMARKS ?= overhead steady_state training_step record_size sampler real_jobs slow_jobs \
	slowdowns advice budget callbacks causes faults hangs deaths diagnosis watching logs large_runs cluster workloads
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

BIN := $(abspath $(VENV))/bin
GOOGLETEST ?= $(abspath $(BUILD))/googletest
GPU_KIT := $(abspath $(BUILD))/gpu-kit
export BUILD
# pip is told not to compile all of torch, so Python must be free to cache what is imported.
unexport PYTHONDONTWRITEBYTECODE
PIP_INSTALL = $(BIN)/pip install --quiet --no-compile
export GLOO_SOCKET_IFNAME ?= lo

SIDE_BY_SIDE = -m 'not slow and not timed' --numprocesses $(JOBS) --maxprocesses 4 --dist loadfile
CPP_FILES = $(shell find csrc tests -name '*.cpp' -o -name '*.h')
cmake_options = $$($(1) -c 'from commlens.capture.build import cmake_options as o; print(*o())') \
	-DCOMMLENS_TESTS=ON -DCOMMLENS_GOOGLETEST_DIR=$(GOOGLETEST) \
	'-DCOMMLENS_TEST_BACKENDS=$(BACKENDS)' --log-level=WARNING

.PHONY: demo test test-cpp test-python test-timed test-system test-slow test-frameworks test-mpi test-gpu
.PHONY: test-nccl test-nccl-here emulator emulator-here
.PHONY: test-backend test-backend-cpp test-gpu-records test-torch gpu-kit benchmark lint format hook native-tests clean

demo: hook
	rm -rf $(BUILD)/demo
	$(BIN)/commlens run -o $(BUILD)/demo -- $(BIN)/torchrun --standalone --local-addr 127.0.0.1 \
		--nproc-per-node 4 examples/ddp_transformer.py
	$(BIN)/commlens report $(BUILD)/demo

test: test-cpp test-python

test-cpp: native-tests
	$(BIN)/ctest --test-dir $(BUILD)/cpp --exclude-regex nccl --output-on-failure --timeout 300 \
		--parallel $(JOBS)

test-python: native-tests
	$(BIN)/pytest $(SIDE_BY_SIDE) tests/unit tests/backends tests/distributed

test-timed: hook
	$(BIN)/pytest -m 'not slow and timed' tests/distributed

test-system: hook
	$(BIN)/pytest -m 'not slow and not frameworks' tests/system

# Only what depends on the build of torch.
test-torch: hook $(GOOGLETEST)
	$(BIN)/cmake -B $(BUILD)/cpp $(call cmake_options,$(BIN)/python)
	$(BIN)/cmake --build $(BUILD)/cpp --target backend_test
	$(BIN)/ctest --test-dir $(BUILD)/cpp --tests-regex backend_gloo --output-on-failure --timeout 300
	$(BIN)/pytest $(SIDE_BY_SIDE) tests/backends tests/distributed

test-nccl emulator:
	$(MAKE) $@-here $(ON_CUDA)

emulator-here: $(VENV)/.nccl hook $(GOOGLETEST)
	$(BIN)/cmake -B $(BUILD)/cpp $(call cmake_options,$(BIN)/python)
	$(BIN)/cmake --build $(BUILD)/cpp --target emulator $(ALSO)

test-nccl-here: ALSO = backend_test
test-nccl-here: emulator-here
	$(WITH_EMULATOR) $(BIN)/ctest --test-dir $(BUILD)/cpp --tests-regex backend_nccl \
		--output-on-failure --timeout 300
	$(WITH_EMULATOR) $(BIN)/pytest $(SIDE_BY_SIDE) tests/nccl tests/backends -k nccl
	$(WITH_EMULATOR) $(BIN)/pytest -m timed tests/nccl

test-slow: hook
	$(BIN)/pytest -m slow

test-frameworks: hook $(VENV)/.frameworks
	$(BIN)/pytest -m frameworks tests/frameworks tests/system/test_docs.py

test-mpi:
	tests/backends/in-debian $(BUILD)/debian \
		OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 \
		OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,sm OMPI_MCA_mpi_yield_when_idle=1 \
		PYTHONPATH=/checkout/python HYPOTHESIS_STORAGE_DIRECTORY=/build/hypothesis \
		make test-backend BACKENDS=mpi BUILD=/build GOOGLETEST=/usr/src/googletest

test-gpu: export PYTHONPATH := $(CURDIR)/python:$(GPU_KIT)/site
test-gpu: export GOOGLETEST := $(GPU_KIT)/googletest
test-gpu:
	@test $(GPU_BACKEND) = gloo || \
		$(PYTHON) -c 'import sys, torch; torch.cuda.device_count() or sys.exit("torch sees no GPU")'
	$(PYTHON) tests/gpu/visit.py --backend $(GPU_BACKEND) --archive $(GPU_ARCHIVE) $(STAGES)

test-gpu-records: $(VENV)/.installed
	COMMLENS_TEST_GPU_ARCHIVE=$(GPU_ARCHIVE) $(BIN)/pytest tests/gpu

# One backend's share of both suites, with the torch that $(PYTHON) has. They install nothing.
test-backend: test-backend-cpp
	$(PYTHON) -m commlens build
	$(PYTHON) -m pytest tests/backends -k '$(BACKENDS)' -p no:cacheprovider

test-backend-cpp: $(GOOGLETEST)
	cmake -B $(BUILD)/$(BACKENDS) $(call cmake_options,$(PYTHON))
	cmake --build $(BUILD)/$(BACKENDS) --target backend_test
	ctest --test-dir $(BUILD)/$(BACKENDS) --tests-regex backend_ --output-on-failure --timeout 300

gpu-kit:
	rm -rf $(GPU_KIT)
	tests/cpp/get-googletest $(GPU_KIT)/googletest
	$(PYTHON) -m pip install --quiet --target $(GPU_KIT)/site --only-binary :all: \
		--python-version $(GPU_KIT_PYTHON) $(GPU_KIT_PACKAGES)

benchmark: hook $(VENV)/.frameworks emulator
	failed=; for name in $(BENCHMARKS); do \
		$(BIN)/python benchmarks/$$name.py || failed="$$failed $$name"; \
	done; \
	for name in gpu_jobs advice budget; do \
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
	printf '%s\n' $(filter %.cpp,$(CPP_FILES)) | xargs -P $(JOBS) -n 1 $(BIN)/clang-tidy --quiet -p $(BUILD)/tidy

format: $(VENV)/.lint
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format
	$(BIN)/clang-format -i $(CPP_FILES)

hook: $(VENV)/.installed
	$(BIN)/commlens build

native-tests: hook $(GOOGLETEST)
	$(BIN)/cmake -B $(BUILD)/cpp $(call cmake_options,$(BIN)/python)
	$(BIN)/cmake --build $(BUILD)/cpp --target cpp_tests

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
