# h5py has no build for a Python newer than .python-version's. There, the tests that need HDF5 skip.
PYTHON ?= $(or $(shell command -v python$$(cat .python-version)),python3)
BIN := .venv/bin
OLDEST ?= .venv-oldest
# Files run in the order of collection. By default those with few tests run last, and they are the slowest.
PYTEST := pytest -n 2 --dist loadfile --no-loadscope-reorder
# The tests start many interpreters, each of which would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-oldest lint bench

demo: .venv/.demo
	$(BIN)/milmd demo --scene indian-pines --overwrite

test: .venv/.dev
	$(BIN)/$(PYTEST)

test-oldest: $(OLDEST)/constraints.txt
	$(OLDEST)/bin/$(PYTEST)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.dev
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(BIN)/python -m benchmarks.speed

# One stamp for each extra, so that the demo does not wait for the test tools.
.venv/.%: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[$*]"
	touch $@

# The constraints take their name last, so that a failed install is tried again.
$(OLDEST)/constraints.txt: pyproject.toml .ci/oldest.py
	test -x $(OLDEST)/bin/pip || $(PYTHON) -m venv $(OLDEST)
	$(OLDEST)/bin/python .ci/oldest.py > $@.new
	$(OLDEST)/bin/pip install --quiet --constraint $@.new --editable ".[dev]"
	mv $@.new $@
