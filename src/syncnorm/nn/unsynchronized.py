"""The unsynchronized form of a layer, for `revert` and for portable pickles."""

import copy
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn import functional as F
from torch.nn.parameter import is_lazy

from syncnorm.backends.activations import Activation
from syncnorm.errors import warn_once
from syncnorm.nn.activations import create_activation_module
from syncnorm.nn.classes import get_module_class, get_original_class, is_generated, set_module_class
from syncnorm.nn.portable import Reduced, reduce_as
from syncnorm.torch_internals.modules import (
    BatchNormBase,
    InstanceNormBase,
    create_shallow_replica,
    get_tensor_tables,
)

# By the number of dimensions of the input.
_BATCH_NORMS = {2: nn.BatchNorm1d, 3: nn.BatchNorm1d, 4: nn.BatchNorm2d, 5: nn.BatchNorm3d}
_INSTANCE_NORMS = {3: nn.InstanceNorm1d, 4: nn.InstanceNorm2d, 5: nn.InstanceNorm3d}


def set_unsynchronized_class(module: nn.Module, cls: type) -> None:
    """Give a module this unsynchronized class, and delete the attributes that syncnorm has set."""
    added_names = ["_sync_context", "__module__", *getattr(module, "_added_attributes", ())]
    if isinstance(module, BatchNormBase):  # the options of a group norm are native attributes
        added_names += getattr(module, "_norm_options", ())
    set_module_class(module, cls)
    for name in added_names:
        vars(module).pop(name, None)


def reduce_as_unsynchronized(module: nn.Module, cls: type) -> Reduced:
    """A pickle of `module` as `set_unsynchronized_class` would leave it. `module` is unchanged."""
    replica = create_shallow_replica(module)
    set_unsynchronized_class(replica, cls)
    return reduce_as(cls, replica)


def reduce_portable_layer(layer: Any) -> Reduced | None:
    """`reduce_as_unsynchronized`, or None if `layer` is not portable or has no PyTorch class."""
    context = layer._sync_context
    if not context.history.portable:
        return None
    if (cls := _get_portable_class(layer)) is None:
        error_message = (
            "its pickle needs syncnorm despite `portable=True`. No class of PyTorch can replace "
            "a subclass of syncnorm's layers, a `PlainBatchNorm`, a built layer that is given "
            "a mask or a residual, or an instance norm that has seen no input. Save "
            "`model.state_dict()` instead"
        )
        warn_once(context.format_error(error_message))
        return None
    stored = create_shallow_replica(layer)
    if not is_lazy(layer.weight):
        get_tensor_tables(stored)[1].update(get_narrowed_buffers(layer))
    if context.history.had_group or cls is nn.SyncBatchNorm:
        vars(stored)["process_group"] = None  # a process group cannot be pickled
    if context.activation.kind:  # the new hook must not reach the live layer's tables of hooks
        vars(stored).update({k: copy.copy(v) for k, v in vars(stored).items() if "hook" in k})
        append_activation(stored, context.activation)
    return reduce_as_unsynchronized(stored, cls)


def _get_portable_class(layer: Any) -> type | None:
    if is_user_subclass(layer):
        return None
    input_dims = layer._sync_context.history.input_dims
    cls = get_torch_class(layer, input_dims)
    if cls is not None and cls.__module__ == __name__:  # it was reverted and converted again
        return None
    if cls is None and isinstance(layer, BatchNormBase) and 0 not in input_dims:
        return nn.SyncBatchNorm  # the only one that takes any number of dimensions
    return cls


def is_user_subclass(layer: nn.Module) -> bool:
    """Whether its class derives from one of ours. Such a class has no unsynchronized form."""
    cls = get_module_class(layer)
    return not (is_generated(cls) or cls.__module__.startswith("syncnorm.nn."))


def get_torch_class(layer: Any, input_dims: set[int]) -> type | None:
    """The class that a layer had, or else PyTorch's class for inputs of these dimensions."""
    if (original := get_original_class(layer)) is not None:
        return original
    if 0 in input_dims:  # it was called with a mask or a residual
        return None
    if isinstance(layer, nn.GroupNorm):
        return nn.GroupNorm
    table: dict[int, Any] = _BATCH_NORMS if isinstance(layer, BatchNormBase) else _INSTANCE_NORMS
    classes = {table.get(number) for number in input_dims}
    return classes.pop() if len(classes) == 1 else None


def get_narrowed_buffers(layer: Any) -> dict[str, Tensor]:
    """Beside 16-bit parameters, PyTorch's layers need running statistics of the same dtype."""
    if layer.weight is None or layer.weight.dtype not in (torch.bfloat16, torch.float16):
        return {}
    return {
        name: buffer.data.to(layer.weight.dtype)
        for name, buffer in layer.named_buffers(recurse=False)
        if name in ("running_mean", "running_var")
    }


def append_activation(norm: nn.Module, activation: Activation) -> None:
    """Make one of PyTorch's norms end in `activation`, and keep its state-dict keys.

    The forward hook is a `GraphModule`, which pickles without naming any function of ours.
    """
    graph = fx.Graph()
    _, _, output = (graph.placeholder(name) for name in ("module", "args", "result"))
    graph.output(graph.call_module("activation", (output,)))
    hook = fx.GraphModule({"activation": create_activation_module(activation)}, graph, "Activation")
    norm.register_forward_hook(hook, prepend=True)


class _PlainNorm(nn.Module):
    """What `revert` makes of a directly built layer that no class of PyTorch can replace.

    It computes `activation(norm(input) + residual)` in operations that TorchScript takes. A
    subclass gives `_normalize` and `_normalize_masked`. `revert` adds the child `activation`.
    TorchScript would not let us annotate any of the three.
    """

    def forward(
        self, input: Tensor, mask: Tensor | None = None, residual: Tensor | None = None
    ) -> Tensor:
        if mask is None:
            z = self._normalize(input)  # type: ignore[operator]
            return self.activation(z if residual is None else z + residual)  # type: ignore[operator]
        valid = mask.squeeze(1) if mask.dim() == input.dim() else mask
        valid = valid.to(torch.bool).expand_as(input[:, 0]).unsqueeze(1)
        z = self._normalize_masked(torch.where(valid, input, 0.0), valid)  # type: ignore[operator]
        if residual is not None:
            z = z + torch.where(valid, residual, 0.0)
        return torch.where(valid, self.activation(z), 0.0)  # type: ignore[operator]


class PlainBatchNorm(_PlainNorm, BatchNormBase):
    """Unsynchronized batch norm that takes the arguments of `SyncBatchNorm.forward`."""

    def _normalize_masked(self, x: Tensor, valid: Tensor) -> Tensor:
        if not self.training and self.running_mean is not None:
            return self._normalize(x)
        values, index = x.movedim(1, -1), valid.squeeze(1)
        normalized = self._normalize(values[index])
        return torch.zeros_like(values).index_put([index], normalized).movedim(-1, 1)

    def _normalize(self, x: Tensor) -> Tensor:
        mean, var, counter = self.running_mean, self.running_var, self.num_batches_tracked
        if mean is None or (self.training and not self.track_running_stats):
            return F.batch_norm(x, None, None, self.weight, self.bias, True, 0.0, self.eps)
        momentum = 0.0 if self.momentum is None else self.momentum
        if self.training and counter is not None:
            counter.add_(1)
            if self.momentum is None:
                momentum = 1.0 / float(counter)
        return F.batch_norm(x, mean, var, self.weight, self.bias, self.training, momentum, self.eps)


class PlainGroupNorm(_PlainNorm, nn.GroupNorm):
    """Unsynchronized group norm that takes a mask and a residual."""

    def _normalize_masked(self, x: Tensor, valid: Tensor) -> Tensor:
        return _normalize_masked_groups(x, valid, self.num_groups, self.weight, self.bias, self.eps)

    def _normalize(self, x: Tensor) -> Tensor:
        return F.group_norm(x, self.num_groups, self.weight, self.bias, self.eps)


class PlainInstanceNorm(_PlainNorm, InstanceNormBase):
    """Unsynchronized instance norm. A call with a mask updates no running statistics."""

    def _normalize_masked(self, x: Tensor, valid: Tensor) -> Tensor:
        if not self.training and self.track_running_stats:
            return self._normalize(x)
        return _normalize_masked_groups(x, valid, x.shape[1], self.weight, self.bias, self.eps)

    def _normalize(self, x: Tensor) -> Tensor:
        mean, var = self.running_mean, self.running_var
        use_input_stats = self.training or not self.track_running_stats
        momentum = 0.0 if self.momentum is None else self.momentum
        return F.instance_norm(
            x, mean, var, self.weight, self.bias, use_input_stats, momentum, self.eps
        )


def _normalize_masked_groups(
    x: Tensor, valid: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float
) -> Tensor:
    """`x` must be zero wherever `valid` is false."""
    upcast = x if x.dtype == torch.float64 else x.float()
    grouped = torch.unflatten(valid.expand_as(x), 1, [groups, -1]).flatten(2)
    values = upcast.reshape_as(grouped)
    count = grouped.sum(2, keepdim=True).clamp(min=1)
    deviations = torch.where(grouped, values - values.sum(2, keepdim=True) / count, 0.0)
    z = deviations * (deviations.square().sum(2, keepdim=True) / count + eps).rsqrt()
    z = z.reshape_as(x).movedim(1, -1)
    if weight is not None:
        z = z * weight
    if bias is not None:
        z = z + bias
    return z.movedim(-1, 1).to(x.dtype)
