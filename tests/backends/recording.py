"""Watch what PyTorch is asked to do."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Recording(TorchDispatchMode):
    """The operators that would launch a kernel, and their results."""

    def __init__(self):
        super().__init__()
        self.names, self.results = [], []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        name = operator.overloadpacket.__name__
        if name == "lift_fresh" or not (operator.is_view or "empty" in name or "strided" in name):
            self.names.append(name)
            self.results += [leaf for leaf in tree_leaves(result) if torch.is_tensor(leaf)]
        return result
