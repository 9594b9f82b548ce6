# Horovod has no wheels and is compiled against one PyTorch, so it gets an environment of its own.
# The build needs a C++20 compiler. JOBS=4 makes it quicker.
HOROVOD_VENV ?= .venv-horovod
HOROVOD_TORCH ?= torch==2.13.0

.PHONY: test-horovod

test-horovod: $(HOROVOD_VENV)/built ## build Horovod and test on two real ranks
	$(HOROVOD_VENV)/bin/pytest --confcutdir=tests/horovod tests/horovod/on_real_horovod.py $(ARGS)

$(HOROVOD_VENV)/built: tests/horovod/build.sh
	tests/horovod/build.sh $(PYTHON) $(HOROVOD_VENV) "$(HOROVOD_TORCH)"
	touch $@
