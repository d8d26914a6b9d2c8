# Every target sets up what it needs, in .venv and build/. docs/testing.md describes them.
PYTHON ?= python3
JOBS ?= auto
TESTS ?=

BIN := .venv/bin
PIP := $(BIN)/python -m pip --disable-pip-version-check --quiet
PYTEST := JAX_PLATFORMS=cpu scripts/simulate $(BIN)/python -m pytest
BUILD := --no-build-isolation --no-deps --no-cache-dir
# cuda-bindings compiles only against a cuda.h as new as itself, and PyTorch's CUDA build installs an older one.
HEADERS := $(CURDIR)/.venv/cuda-headers
STUBS := $(subst /,.,$(patsubst python/%.pyi,%,$(shell find python -name '*.pyi')))

export PATH := $(CURDIR)/$(BIN):$(PATH)
.NOTPARALLEL:
.DELETE_ON_ERROR:
.PHONY: demo test pytest lint ruff cython-lint mypy stubtest install-check asan ubsan tsan jitter format install clean

demo: install
	$(BIN)/python examples/mlp.py $${WEIGHTS:+--weights "$$WEIGHTS"} $${INPUTS:+--inputs "$$INPUTS"}

test: lint install-check pytest

pytest: .venv/test.txt install
	$(PYTEST) -n $(JOBS) --maxprocesses 8 --dist loadfile --durations 15 $(TESTS)

lint: ruff cython-lint mypy stubtest

ruff: .venv/test.txt
	$(BIN)/ruff check --output-format concise
	$(BIN)/ruff format --check

cython-lint: .venv/test.txt
	$(BIN)/cython-lint $$(find src tests -name '*.pyx' -o -name '*.px[di]')

mypy: .venv/test.txt
	$(BIN)/mypy

stubtest: .venv/test.txt install
	$(BIN)/stubtest --allowlist tests/project/stubtest-allowlist.txt --mypy-config-file pyproject.toml $(STUBS)

install-check: .venv/test.txt install
	$(BIN)/python scripts/install-check --case wheel oldest --wheel build/wheel/*.whl

asan ubsan tsan: .venv/test.txt
	PYTHONPATH="$(HEADERS)" JAX_PLATFORMS=cpu $(BIN)/python scripts/sanitize $@ $(TESTS)

jitter: .venv/test.txt install
	$(CXX) -O2 -shared -fPIC tools/jitter.cpp -o build/jitter.so -ldl
	LD_PRELOAD="$(CURDIR)/build/jitter.so" $(PYTEST) -n $(JOBS) --dist loadfile $(or $(TESTS),tests/conformance)

format: .venv/test.txt
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format

# The tests run against the installed wheel, so they see what users get.
install: .venv/build.txt
	@echo "Building rtcore. The first time takes about a minute."
	@rm -rf build/wheel
	PYTHONPATH="$(HEADERS)" $(PIP) wheel $(BUILD) --config-settings build-dir=build/native --wheel-dir build/wheel .
	$(PIP) install --no-deps --force-reinstall build/wheel/*.whl

.venv/build.txt: pyproject.toml
	@$(PYTHON) scripts/requirements build >/dev/null
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/python scripts/requirements build tools run >$@
	$(PIP) install --no-compile -r $@
	$(PIP) install --no-deps --upgrade --target "$(HEADERS)" 'nvidia-cuda-runtime>=13,<14'

.venv/test.txt: .venv/build.txt
	$(BIN)/python scripts/requirements build run nvtx pjrt plot test examples lint >$@
	$(PIP) install --no-compile -r $@

clean:
	rm -rf .venv build dist gpu-report
