"""fairscale's layer, without the deprecation warnings that it prints.

Its module applies `torch.jit.script` to two helper functions at import. PyTorch 2.16 has no
TorchScript, so there they run eagerly.
"""

import warnings
from unittest import mock

import torch

warnings.filterwarnings("ignore", "non-inplace resize_as")
_script = getattr(torch.jit, "script", lambda function: function)
with warnings.catch_warnings(), mock.patch.object(torch.jit, "script", _script, create=True):
    warnings.simplefilter("ignore", FutureWarning)
    from fairscale.experimental.nn import SyncBatchNorm as Fairscale

__all__ = ["Fairscale"]
