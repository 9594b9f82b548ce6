"""The tables, hooks and base classes inside `nn.Module` and PyTorch's norms.

The tables `_parameters`, `_buffers` and `_modules` and those of the hooks are read directly. Every
pickled model holds them by these names, so PyTorch cannot rename them.
"""

from typing import Any

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm as BatchNormBase
from torch.nn.modules.instancenorm import _InstanceNorm as InstanceNormBase
from torch.nn.modules.module import _has_any_global_hook

__all__ = ["BatchNormBase", "InstanceNormBase"]

_PLAIN_CALL = nn.Module.__call__
MODULE_CALL = _PLAIN_CALL.__code__  # a frame with this code is open during every call of a module

DDP_REFUSAL_ON_CPU = "_passing_sync_batchnorm_handle"  # the method that rejects `nn.SyncBatchNorm`


def is_call_only_forward(*modules: nn.Module) -> bool:
    """Whether calling each module runs the `forward` of its class, and no hook or tracer."""
    for module in modules:
        if (
            module._forward_hooks
            or module._forward_pre_hooks
            or module._backward_hooks
            or module._backward_pre_hooks
            or module._compiled_call_impl is not None  # after `module.compile()`
            or "forward" in module.__dict__
            or type(module).__call__ is not _PLAIN_CALL  # torch.fx replaces it while tracing
        ):
            return False
    return not _has_any_global_hook()


def get_forward_hooks(module: nn.Module) -> list[object]:
    return list(module._forward_hooks.values())


def get_call_hooks(module: nn.Module) -> list[object]:
    """The hooks that run before or after the forward or the backward of `module`."""
    before = (module._forward_pre_hooks, module._backward_pre_hooks)
    after = (module._forward_hooks, module._backward_hooks)
    return [hook for table in (*before, *after) for hook in table.values()]


def get_child_table(module: nn.Module) -> dict[str, Any]:
    """The children of `module` by name. Unlike `named_children`, a shared child is repeated."""
    return module._modules


def get_tensor_tables(module: nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """The tables of parameters and of buffers. Unlike the attributes, they take any tensor."""
    return module._parameters, module._buffers


def get_norm_tensors(layer: Any, compiling: bool) -> tuple[Tensor | None, ...]:
    """Weight, bias and the three buffers.

    Read as attributes, each would go through `Module.__getattr__`, which is a good part of the time
    that a small layer takes.
    """
    if not compiling:
        parameters, buffers = layer._parameters, layer._buffers
        try:
            mean, var = buffers["running_mean"], buffers["running_var"]
            counter = buffers["num_batches_tracked"]
            return parameters["weight"], parameters["bias"], mean, var, counter
        except KeyError:  # the layer is parametrized or pruned
            pass
    counter = getattr(layer, "num_batches_tracked", None)
    return layer.weight, layer.bias, layer.running_mean, layer.running_var, counter


def create_shallow_replica(module: nn.Module) -> Any:
    """A copy that shares everything except its tables of parameters, buffers and children."""
    replica = module.__new__(type(module))
    vars(replica).update(vars(module))
    vars(replica).pop("_compiled_call_impl", None)  # it would call the original
    for table in ("_parameters", "_buffers", "_modules"):
        vars(replica)[table] = dict(vars(module)[table])
    return replica


def get_compiled_module(module: nn.Module) -> nn.Module | None:
    """The module inside a wrapper from `torch.compile`; None for any other module."""
    return dict(module._modules.items()).get("_orig_mod")  # TorchScript's table has no `get`


def is_compiled(module: nn.Module) -> bool:
    """Whether it is a wrapper from `torch.compile`, or `module.compile()` was called."""
    in_place = getattr(module, "_compiled_call_impl", None) is not None
    return in_place or get_compiled_module(module) is not None
