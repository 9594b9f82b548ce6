"""Scenarios are tests whose bodies run in worker processes, each on its own GPU.

They use the fixture `run_scenario`. `conftest.py` provides it in the ordinary run, and `plugin.py`
in `make test-gpu`.
"""

import contextlib
import functools
import importlib
import inspect
import os
import warnings
from unittest import SkipTest

import pytest
import torch
import torch.distributed as dist

from syncnorm import errors
from tests import emulator


def mark_essential(body):
    """Marks a scenario whose Triton case is in the first part of `make test-gpu`."""
    body.is_essential = True
    return body


def mark_triton_in_ci(body):
    """Marks an essential scenario whose Triton case also runs in CI.

    Each variant of a kernel takes a second to compile, so the other Triton cases count as slow.
    """
    body.runs_triton_in_ci = True
    return mark_essential(body)


def run_on_ranks(body):
    """Runs `body(device, ...)` on every rank, with each backend. All must return the same."""
    return _create_test(body, peers=True)


def run_in_one_process(body):
    """The same in one process that has no process group."""
    return _create_test(body, peers=False)


def require_nccl():
    """Skips a scenario where ranks share a GPU through gloo, which exchanges through the host."""
    if dist.get_backend() != "nccl":
        raise SkipTest("NCCL refused two ranks on this GPU")


def _create_test(body, peers):
    module = f"{__package__}.{inspect.getmodulename(inspect.getfile(body))}"  # whatever the rootdir

    @functools.wraps(body)
    def test(run_scenario, backend_name, **arguments):
        run_rank = functools.partial(_run_body, module, body.__name__, backend_name, arguments)
        first, *others = run_scenario(run_rank, peers)
        if isinstance(first, SkipTest):
            pytest.skip(str(first))
        assert all(other == first for other in others)

    names = ["run_scenario", "backend_name", *list(inspect.signature(body).parameters)[1:]]
    test.has_peers = peers
    keyword = inspect.Parameter.KEYWORD_ONLY
    test.__signature__ = inspect.Signature([inspect.Parameter(name, keyword) for name in names])
    marks = [] if hasattr(body, "runs_triton_in_ci") else [pytest.mark.slow]
    backend_names = [pytest.param("triton", marks=marks), "aten"]
    return pytest.mark.parametrize("backend_name", backend_names)(test)


def _run_body(module, name, backend_name, arguments, device):
    body = getattr(importlib.import_module(module), name).__wrapped__
    os.environ["SYNCNORM_KERNELS"] = backend_name  # A backend that is forced never falls back.
    errors._warned.clear()  # The workers are reused, and some warnings come once in a process.
    torch.manual_seed(0)
    torch.compiler.reset()
    allocations = emulator.use_exact_allocations if emulator.is_active() else contextlib.nullcontext
    with warnings.catch_warnings(), allocations():
        warnings.simplefilter("error")
        for category in (DeprecationWarning, FutureWarning):
            warnings.filterwarnings("default", category=category, module="torch|triton")
        try:
            return body(device, **arguments)
        except SkipTest as reason:  # Raising it would make the workers restart.
            return reason
        except pytest.fail.Exception as failure:  # It cannot be pickled.
            raise AssertionError(str(failure)) from failure


def get_rank_and_size():
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def get_local_rows(step):
    """The size of the whole batch, and this rank's rows. In step 1, rank 0 has none."""
    rank, size = get_rank_and_size()
    counts = [2 + (other + step) % 3 for other in range(size)]
    if step == 1 and size > 1:
        counts[0] = 0
    return sum(counts), slice(sum(counts[:rank]), sum(counts[: rank + 1]))


def sum_over_ranks(tensor):
    total = tensor.clone()
    if dist.is_initialized():
        dist.all_reduce(total)
    return total


def gather_as_float64(tensor):
    """All ranks' tensors of one shape, in float64 on the CPU."""
    parts = [torch.empty_like(tensor.contiguous()) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, tensor.detach().contiguous())
    return torch.cat(parts).cpu().double()
