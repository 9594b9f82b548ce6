"""Tests that need a fresh interpreter: the import, hooks on later imports, and child processes."""

import subprocess
import sys

IMPORT_SCRIPT = """
import sys
import torch, torch.distributed.checkpoint

def take_snapshot():
    snapshot = {}
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == "torch":
            for key, value in list(vars(module).items()):
                snapshot[name, key] = value
                if issubclass(type(value), type):
                    snapshot |= {(name, key, k): v for k, v in vars(value).items()}
                elif "hook" in key and issubclass(type(value), dict):
                    snapshot |= {(name, key, k): v for k, v in value.items()}
    return snapshot

def find_changes(before):
    after = take_snapshot()
    changed = [key for key in before if after.get(key, before) is not before[key]]
    return changed + [key for key in after.keys() - before.keys() if key[:2] in before]

before = take_snapshot()
import syncnorm
assert not find_changes(before), find_changes(before)

layer = syncnorm.convert(torch.nn.BatchNorm1d(6, track_running_stats=False))
assert any("DistributedDataParallel" in key for key in find_changes(before))

from opacus.validators.module_validator import ModuleValidator as validator
assert validator.VALIDATORS[type(layer)] == validator.VALIDATORS[syncnorm.SyncBatchNorm] == "reject"
assert type(layer) in validator.VALIDATORS and syncnorm.SyncGroupNorm not in validator.VALIDATORS
assert validator.FIXERS[type(layer)] == "fix" and syncnorm.SyncBatchNorm not in validator.FIXERS
"""
# `tests/trainers/check_opacus.py` tests the real library.
OPACUS_STUB = """
from torch import nn

class ModuleValidator:
    VALIDATORS, FIXERS = {nn.SyncBatchNorm: "reject"}, {nn.BatchNorm1d: "fix"}
"""
SPAWN_SCRIPT = """
import multiprocessing, sys
import torch.distributed as dist
from torch import nn
import syncnorm

def wrap_model(error_expected):
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        ddp = nn.parallel.DistributedDataParallel(nn.BatchNorm1d(2))
    except syncnorm.SyncNormError as error:
        assert error_expected and "module level" in str(error)
    else:
        assert not error_expected and ddp.module.ghost_batch == 2
    dist.destroy_process_group()

def run_child(method, error_expected):
    child = multiprocessing.get_context(method).Process(target=wrap_model, args=(error_expected,))
    child.start()
    child.join(100)
    assert child.exitcode == 0

if __name__ == "__main__":
    class OnlyInParent(nn.Module):
        pass

    multiprocessing.set_forkserver_preload(["syncnorm"])
    syncnorm.patch(ddp=True, ghost_batch=2)
    run_child("spawn", False)
    with syncnorm.patch(also=[OnlyInParent]):
        run_child("forkserver", True)
    run_child("forkserver", False)
"""


def run_script(directory, source):
    (directory / "script.py").write_text(source)
    subprocess.run([sys.executable, directory / "script.py"], check=True, timeout=300)


def test_first_layer_installs_the_hooks_and_the_import_does_not(tmp_path):
    (tmp_path / "opacus/validators").mkdir(parents=True)
    for package in ("opacus", "opacus/validators"):
        (tmp_path / package / "__init__.py").touch()
    (tmp_path / "opacus/validators/module_validator.py").write_text(OPACUS_STUB)
    run_script(tmp_path, IMPORT_SCRIPT)


def test_child_processes_inherit_the_patch(tmp_path):
    run_script(tmp_path, SPAWN_SCRIPT)
