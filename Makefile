PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# One -q still prints a warning per package for each index that lacks it; two print only errors.
PIP := $(BIN)/python -m pip install -qq --disable-pip-version-check --no-warn-conflicts \
	--no-compile --only-binary=:all: $(if $(CONSTRAINTS),--constraint $(CONSTRAINTS))
PYTEST := $(BIN)/python -m pytest --quiet --numprocesses=auto --maxprocesses=8 --dist=worksteal

# The test environment has JAX's CUDA plugin, to compile for an H100. Without an NVIDIA driver the
# plugin's start-up check fails, and each process would log the traceback.
ifeq ($(shell command -v nvidia-smi),)
export JAX_PLATFORMS ?= cpu
endif

# Packages are installed without bytecode. If it were never cached, each of the test suite's
# subprocesses would compile JAX and torch from source.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow test-minimum lint bench gpu docs

demo: $(VENV)/.demo
	$(BIN)/python docs/examples/circuits_digits.py

test: lint $(VENV)/.peers
	$(PYTEST) -m "not slow" $(ARGS)

test-slow: $(VENV)/.peers
	$(PYTEST) -m slow $(ARGS)

# The oldest supported Python, jax and torch. It fails if they or OpenFold3 cannot be installed.
# ARGS="-m slow" runs the slow tests on these versions.
test-minimum: MINIMUM_PYTHON ?= python3.12
test-minimum:
	$(MAKE) .venv-minimum/.peers VENV=.venv-minimum PYTHON=$(MINIMUM_PYTHON) \
		CONSTRAINTS=.ci/minimum-versions.txt
	.venv-minimum/bin/python -c "import openfold3.core.model.latent.pairformer"
	$(subst $(BIN),.venv-minimum/bin,$(PYTEST)) -m "not slow" $(ARGS)

lint: $(VENV)/.peers
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/ty check --python $(VENV)
	$(BIN)/lint-imports --no-cache

bench: $(VENV)/.peers
	$(BIN)/python -m benchmarks $(ARGS)

docs: $(VENV)/.peers
	$(BIN)/python docs/tools/reference.py
	$(BIN)/python docs/tools/chart.py

# This uses the CUDA builds of JAX and torch that $(PYTHON) has, and installs nothing.
gpu:
	$(PYTHON) -m benchmarks.gpu $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo $(VENV)/.test: $(VENV)/.%: pyproject.toml | $(BIN)/python
	$(PIP) --editable '.[$*]'
	touch $@

$(VENV)/.peers: $(VENV)/.test $(wildcard benchmarks/peers/*.txt)
	$(PIP) --requirement benchmarks/peers/requirements.txt
	$(PIP) --no-deps --requirement benchmarks/peers/requirements-no-deps.txt
	touch $@
