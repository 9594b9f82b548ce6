"""Batch norm and running statistics that are right on any number of devices."""

import importlib
from typing import TYPE_CHECKING

from syncnorm import functional
from syncnorm import migrations as migrations  # it makes the modules of earlier releases importable
from syncnorm.conversion.convert import convert
from syncnorm.conversion.ddp import install_ddp_hooks
from syncnorm.conversion.opacus import install_opacus_hook
from syncnorm.conversion.revert import revert
from syncnorm.errors import SyncNormError, SyncNormWarning
from syncnorm.nn.batch_norm import SyncBatchNorm, SyncBatchRenorm
from syncnorm.nn.context import creation_hooks
from syncnorm.nn.sample_norms import SyncGroupNorm, SyncInstanceNorm
from syncnorm.ops.whole_batch import whole_batch
from syncnorm.running.moments import RunningMoments, sync_moments
from syncnorm.running.norm import RunningNorm
from syncnorm.training.context_managers import accumulating, local, masked
from syncnorm.training.data_parallel import DataParallel
from syncnorm.training.even_batches import even_batches
from syncnorm.training.freezing import freeze, unfreeze
from syncnorm.training.recalibration import recalibrate
from syncnorm.training.statistics import merge_running_stats
from syncnorm.transports.subgroups import subgroups

__version__ = "0.4.0"

__all__ = [
    "DataParallel",
    "RunningMoments",
    "RunningNorm",
    "SyncBatchNorm",
    "SyncBatchRenorm",
    "SyncGroupNorm",
    "SyncInstanceNorm",
    "SyncNormError",
    "SyncNormWarning",
    "accumulating",
    "check",
    "convert",
    "even_batches",
    "freeze",
    "functional",
    "local",
    "masked",
    "merge_running_stats",
    "monitor",
    "patch",
    "recalibrate",
    "revert",
    "subgroups",
    "summary",
    "sync_moments",
    "unfreeze",
    "verify",
    "whole_batch",
]

# The import changes no other library. The first synchronized module installs these hooks.
creation_hooks += [install_ddp_hooks, install_opacus_hook]

# Most training scripts never use these, so each is imported when it is first asked for.
_LAZY = {
    "check": "syncnorm.diagnostics.check",
    "monitor": "syncnorm.diagnostics.monitor",
    "patch": "syncnorm.conversion.patch",
    "summary": "syncnorm.diagnostics.summary",
    "verify": "syncnorm.diagnostics.verify",
}

if TYPE_CHECKING:
    from syncnorm.conversion.patch import patch
    from syncnorm.diagnostics.check import check
    from syncnorm.diagnostics.monitor import monitor
    from syncnorm.diagnostics.summary import summary
    from syncnorm.diagnostics.verify import verify
else:  # hidden from type checkers, which would otherwise accept any misspelled name

    def __getattr__(name: str) -> object:
        for function, module in _LAZY.items():
            # `name` may also be the package, as in `syncnorm.diagnostics.findings.Finding`.
            if name in (function, module.split(".")[1]):
                globals()[function] = getattr(importlib.import_module(module), function)
        if name not in globals():
            raise AttributeError(f"module 'syncnorm' has no attribute {name!r}")
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *_LAZY})
