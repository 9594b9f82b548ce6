# Lightning, Accelerate and transformers import DeepSpeed if it is installed, so these packages get
# an environment of their own.
TRAINERS_VENV ?= .venv-trainers

.PHONY: test-trainers

test-trainers: $(TRAINERS_VENV)/installed ## test with mmengine, Ultralytics, DeepSpeed and Opacus
	$(TRAINERS_VENV)/bin/pytest --timeout=600 tests/trainers/check_*.py $(ARGS)

# OpenCV's usual build needs libGL, which servers lack.
$(TRAINERS_VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(TRAINERS_VENV)
	DS_BUILD_OPS=0 $(TRAINERS_VENV)/bin/pip install --quiet --editable ".[trainers]" \
		cloudpickle hypothesis opacus pytest pytest-timeout
	$(TRAINERS_VENV)/bin/pip uninstall --quiet --yes opencv-python
	$(TRAINERS_VENV)/bin/pip install --quiet --no-deps --force-reinstall opencv-python-headless
	touch $@
