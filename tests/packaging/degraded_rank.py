"""One rank of test_fallbacks.py: RANK STORE CONDITION. Prints the warnings that syncnorm gave."""

import builtins
import json
import os
import sys
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn


def replace_built_ins():
    """As training scripts do, to silence all ranks but one."""
    builtins.print, os.environ = (lambda *values, **options: None), dict(os.environ)


rank, store, condition = int(sys.argv[1]), sys.argv[2], sys.argv[3]
if condition == "numba missing":
    sys.modules["numba"] = sys.modules["llvmlite"] = None
elif condition == "numba disabled":
    os.environ["NUMBA_DISABLE_JIT"] = "1"
elif condition == "replaced before the import":
    replace_built_ins()
elif condition == "not linux":
    import numba  # noqa: F401  (it would look for Windows' own libraries)

    sys.platform, sys.modules["fcntl"] = "win32", None
    del os.posix_fallocate, os.register_at_fork


def run_training_step(model, x, weights):
    x = x.clone().requires_grad_()
    y = model(x)
    (y * weights).sum().backward()
    return y, x.grad


def create_network(dtype):
    return nn.Sequential(nn.BatchNorm2d(3), nn.ReLU(), nn.BatchNorm2d(3)).to(dtype)


with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    import syncnorm

    if condition == "replaced after the import":
        replace_built_ins()
    program_print = print
    dist.init_process_group("gloo", store=dist.FileStore(store, 2), rank=rank, world_size=2)
    torch.manual_seed(0)
    for dtype, group in ((torch.float64, None), (torch.float32, dist.new_group())):
        whole, split = (
            create_network(dtype),
            syncnorm.convert(create_network(dtype), group, fuse=True),
        )
        for x, weights in torch.randn(2, 2, 6, 3, 4, 4, dtype=dtype):
            share = slice(4, 6) if rank else slice(0, 4)
            expected = [tensor[share] for tensor in run_training_step(whole, x, weights)]
            torch.testing.assert_close(run_training_step(split, x[share], weights[share]), expected)
        torch.testing.assert_close(split.state_dict(), whole.state_dict())
    dist.barrier()
    dist.destroy_process_group()

assert print is program_print
if condition.startswith("replaced"):  # the new `os.environ` is the one that counts
    os.environ["SYNCNORM_KERNELS"] = "no such set"
    with pytest.raises(syncnorm.SyncNormError, match="names no backend"):
        split.eval()(x[share])
json.dump([str(w.message) for w in caught if w.category is syncnorm.SyncNormWarning], sys.stdout)
