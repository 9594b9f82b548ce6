# These build environments of their own, each with a copy of PyTorch: allow a few gigabytes.
# Under pyenv, .python-version hides the other interpreters unless PYENV_VERSION names one.
OLDEST_PYTHON ?= PYENV_VERSION=3.12 python3.12
OLDEST_VENV ?= .venv-oldest
CORE_TESTS := tests/backends/test_reference.py tests/backends/test_numba.py \
	tests/ops tests/nn tests/conversion tests/training tests/transports tests/dtensor \
	tests/test_functional.py tests/test_reductions.py tests/test_whole_batch.py

.PHONY: test-install test-oldest

test-install: ## install a wheel and the last commit into new environments, and train in each
	tests/packaging/install_and_train.sh $(PYTHON)

# The package requires a newer Python, so it is not installed: the tests import it from src.
OLDEST_PYTEST = PYTHONPATH=$(CURDIR)/src $(OLDEST_VENV)/bin/pytest -n $(WORKERS) --dist loadfile $(ARGS)
TORCHSCRIPT_TESTS = $(shell grep -rl --include='test_*.py' 'mark\.torchscript' tests)

test-oldest: $(OLDEST_VENV)/installed ## on PyTorch 2.11: the tests that need TorchScript, then the core tests
	$(OLDEST_PYTEST) -m torchscript $(TORCHSCRIPT_TESTS)
	$(OLDEST_PYTEST) -m 'not (torchscript or slow or large)' $(CORE_TESTS)

$(OLDEST_VENV)/installed: tests/packaging/oldest.txt
	$(OLDEST_PYTHON) -c "import sys; assert sys.version_info[:2] == (3, 12), 'set OLDEST_PYTHON to Python 3.12'"
	$(OLDEST_PYTHON) -m venv $(OLDEST_VENV)
	$(OLDEST_VENV)/bin/pip install --quiet --requirement $<
	touch $@
