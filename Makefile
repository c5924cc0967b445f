PYTHON ?= python3
TORCH ?= torch>=2.11
VENV ?= .venv
RANKS ?= 2

export PATH := $(abspath $(VENV))/bin:$(PATH)
SOURCES := $(shell find csrc -type f) CMakeLists.txt setup.py pyproject.toml
NATIVE := $(shell find csrc tests/cpp -name '*.h' -o -name '*.cpp' -o -name '*.cuh' -o -name '*.cu')

.PHONY: demo test test-long test-torch test-python test-cpp test-verbs bench lint format

demo: $(VENV)/built
	$(VENV)/bin/torchrun --standalone --local-addr=127.0.0.1 --nproc-per-node=$(RANKS) examples/train_moe.py

test: test-cpp test-python test-verbs

test-verbs: test-cpp-address $(VENV)/built
	tests/over-verbs build/test-cpp-address/tests/cpp/crossdock_tests $(VENV)/bin/python

test-python: $(VENV)/built
	$(VENV)/bin/pytest -q

test-long: test-cpp-address $(VENV)/built
	$(VENV)/bin/pytest -q -m long
	tests/over-verbs build/test-cpp-address/tests/cpp/crossdock_tests $(VENV)/bin/python long

test-torch: $(VENV)/built
	$(VENV)/bin/python tests/torch_suite.py --hosts aaa aab

test-cpp: test-cpp-address test-cpp-thread
test-cpp-address: SANITIZER = address,undefined
test-cpp-thread: SANITIZER = thread
# Hundreds of threads would take this sanitizer minutes.
test-cpp-thread: CASES = '~[cluster]~[.]'

test-cpp-%: $(VENV)/ready build/catch2
	$(VENV)/bin/cmake -G Ninja -S . -B build/$@ -DCROSSDOCK_TESTS=ON -DCROSSDOCK_SANITIZER=$(SANITIZER) \
	  -DCMAKE_PREFIX_PATH=$(abspath build/catch2/usr)
	$(VENV)/bin/cmake --build build/$@ --parallel $(shell nproc)
	build/$@/tests/cpp/crossdock_tests $(CASES)

bench: $(VENV)/built
	$(VENV)/bin/python -m crossdock bench

lint: $(VENV)/linters $(VENV)/built build/catch2
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/clang-format --dry-run --Werror $(NATIVE)
	$(VENV)/bin/python .ci/tidy.py

format: $(VENV)/linters
	$(VENV)/bin/ruff format .
	$(VENV)/bin/clang-format -i $(NATIVE)

$(VENV)/ready: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet 'pip>=25.1'
	$(VENV)/bin/pip install --quiet --group test '$(TORCH)'
	touch $@

$(VENV)/linters: $(VENV)/ready
	$(VENV)/bin/pip install --quiet --group lint
	touch $@

$(VENV)/built: $(VENV)/ready $(SOURCES)
	@echo "Compiling Crossdock. The first time, this takes a few minutes."
	$(VENV)/bin/pip install --editable .
	touch $@

# Debian's package, unpacked without root. Where there is none, CMake fetches Catch2 itself.
build/catch2:
	mkdir -p $@/lists/partial
	-cd $@ && apt="apt-get -qq -o Dir::State::Lists=$$PWD/lists -o Dir::Cache=$$PWD -o APT::Sandbox::User=$$(id -un)" && \
	  $$apt update && $$apt download catch2 && dpkg-deb -x catch2*.deb .
