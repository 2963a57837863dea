# Every target does its own set-up, in .venv and build/.
PYTHON ?= python3
TORCH ?= torch==2.13.0
VENV ?= .venv
BUILD ?= build
JOBS ?= $(shell nproc)

BIN := $(abspath $(VENV))/bin
export PATH := $(BIN):$(PATH)
export GLOO_SOCKET_IFNAME ?= lo

CPP_FILES = $(shell find csrc tests -name '*.cpp' -o -name '*.h')
CMAKE_OPTIONS = $$($(BIN)/python -c 'from commlens.capture.build import cmake_options as o; print(*o())') \
	-DCOMMLENS_TESTS=ON -DCOMMLENS_GOOGLETEST_DIR=$(abspath $(BUILD))/googletest

.PHONY: demo test test-cpp test-python test-slow lint format benchmark hook clean

demo: hook
	rm -rf $(BUILD)/demo
	$(BIN)/commlens run -o $(BUILD)/demo -- $(BIN)/torchrun --standalone --local-addr 127.0.0.1 \
		--nproc-per-node 4 examples/ddp_transformer.py
	$(BIN)/commlens report $(BUILD)/demo

test: test-cpp test-python

test-cpp: hook $(BUILD)/googletest
	$(BIN)/cmake -B $(BUILD)/cpp $(CMAKE_OPTIONS) --log-level=WARNING
	$(BIN)/cmake --build $(BUILD)/cpp --target cpp_tests
	$(BIN)/ctest --test-dir $(BUILD)/cpp --output-on-failure --timeout 300

test-python: hook
	$(BIN)/pytest -m 'not slow'

test-slow: hook
	$(BIN)/pytest -m slow

benchmark: hook
	$(BIN)/python benchmarks/overhead.py
	$(BIN)/python benchmarks/record_size.py

lint: $(VENV)/.lint hook $(BUILD)/googletest
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/clang-format --dry-run --Werror $(CPP_FILES)
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/cmake -B $(BUILD)/tidy $(CMAKE_OPTIONS) -DCMAKE_EXPORT_COMPILE_COMMANDS=ON --log-level=WARNING
	printf '%s\n' $(filter %.cpp,$(CPP_FILES)) | xargs -P $(JOBS) -n 1 $(BIN)/clang-tidy --quiet -p $(BUILD)/tidy

format: $(VENV)/.lint
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format
	$(BIN)/clang-format -i $(CPP_FILES)

hook: $(VENV)/.installed
	$(BIN)/commlens build

$(VENV)/.installed: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet '$(TORCH)' -e '.[test]'
	touch $@

$(VENV)/.lint: $(VENV)/.installed
	$(BIN)/pip install --quiet -e '.[lint]'
	touch $@

$(BUILD)/googletest:
	tests/cpp/get-googletest $@

clean:
	rm -rf $(BUILD) $(VENV)
