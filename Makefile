# Each target first installs what it needs into VENV. PYTHON chooses the interpreter of a new VENV.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
DEMO := $(VENV)/installed-demo
BENCH := $(VENV)/installed-bench
DOCS := $(VENV)/installed-docs
DEV := $(VENV)/installed-dev

# Each worker starts ranks of its own, so more than two gain little on a small machine.
WORKERS ?= 2
PYTEST := $(BIN)/pytest -n $(WORKERS) --dist loadfile
QUICK_TESTS := tests/nn tests/test_imports.py tests/test_torch_internals.py tests/packaging/test_imports.py \
	$(patsubst %,tests/release/test_%.py,migrations programs) \
	$(patsubst %,tests/ops/test_%.py,autograd guards recomputation) \
	$(patsubst %,tests/conversion/test_%.py,fusion portable) \
	tests/training/test_freeze.py tests/running/test_saving.py tests/diagnostics/test_lazy_imports.py

.PHONY: test test-quick lint test-slow test-large demo bench docs

test: lint
	$(PYTEST)

test-quick: $(VENV)/installed-quick
	$(PYTEST) $(QUICK_TESTS)

test-slow: $(DEV) $(VENV)/installed-losses
	$(PYTEST) -m slow

test-large: $(DEV)
	$(BIN)/pytest -m large tests/backends/test_numba.py

lint: $(DEV)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/mkdocs build --strict

demo: $(DEMO)
	OMP_NUM_THREADS=1 $(BIN)/torchrun --nproc-per-node 4 --standalone --local-addr 127.0.0.1 examples/digits.py

# For one part: make bench ONLY="layers models"
bench: $(BENCH)
	$(BIN)/python -m benchmarks $(ONLY)

docs: $(DOCS)
	$(BIN)/mkdocs build --strict

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@

-include make/*.mk
