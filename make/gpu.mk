# These use the packages that $(PYTHON) already has, and no network.
# DEVICE=emulated, or DEVICE=sim, runs them on the CUDA emulator. PART chooses one part of either.
DEVICE ?= cuda
# JOBS=12 runs test-gpu in as many processes, and needs pytest-xdist.
ON_DEVICE_cuda = $(PYTHON)
ON_DEVICE_emulated = $(PYTHON) -m tests.emulator $(PYTHON)
ON_DEVICE_sim = $(ON_DEVICE_emulated)
GPU_PYTHON = PYTHONPATH=src:. $(or $(ON_DEVICE_$(DEVICE)),$(error DEVICE must be cuda or emulated))
GPU_ARGS = $(if $(PART),--part $(PART)) $(ARGS)

.PHONY: test-gpu bench-gpu

test-gpu: ## check the CUDA backends and the public API on this machine's GPUs
	PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 $(GPU_PYTHON) -m pytest -c tests/gpu/gpu.ini \
		$(if $(JOBS),-p xdist -n $(JOBS)) $(GPU_ARGS)

bench-gpu: ## time layers and training steps on one GPU, against PyTorch's layers
	$(GPU_PYTHON) -m benchmarks.gpu $(GPU_ARGS)
