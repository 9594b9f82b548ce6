"""Preserve what a layer computes when another tool replaces it with a new module, or raise.

Such tools copy a norm's tensors, and know nothing of its activation and options.
"""

import copy
import functools
import sys
import weakref
from typing import Any

from torch import Tensor, fx, nn
from torch.nn.modules.module import (
    register_module_buffer_registration_hook,
    register_module_module_registration_hook,
)

from syncnorm.backends.activations import Activation
from syncnorm.errors import SyncNormError
from syncnorm.nn.activations import get_activation, get_activation_name
from syncnorm.nn.context import ModuleContext, get_module_context
from syncnorm.nn.portable import Portable
from syncnorm.ops.norms import BATCH
from syncnorm.ops.statistics_modes import POOLED
from syncnorm.torch_internals.modules import (
    create_shallow_replica,
    get_child_table,
    get_forward_hooks,
)

# Batch norms that compute something other than `nn.SyncBatchNorm`, by their `id`.
_watched: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()


def watch_for_converters(layer: Any) -> None:
    """Call this when the options of a batch norm have changed."""
    if _differs_from_torch(layer):
        _watched[id(layer)] = layer
        watch_for_lost_activations()


@functools.cache
def watch_for_lost_activations() -> None:
    """The hooks are global, so they are registered only once a layer needs them."""
    register_module_buffer_registration_hook(_detect_converter)
    register_module_buffer_registration_hook(_detect_freezer)
    register_module_module_registration_hook(_check_replacement)


def _detect_converter(new: nn.Module, name: str, buffer: Tensor | None) -> None:
    """`convert_sync_batchnorm` builds a layer and gives it the old one's tensors, this one last."""
    if name != "num_batches_tracked" or not _is_torch_sync_batch_norm(new) or _has_no_tensors(new):
        return
    for reference in _watched.valuerefs():
        old = reference()
        if old is not None and old.weight is new.weight and old.running_mean is new.running_mean:
            _make_equivalent(old, new)
            return


def detect_converter_without_tensors(old: Any) -> None:
    """`_detect_converter` for a layer that has neither parameters nor buffers.

    That hook recognizes the old layer by the tensors that it shares with the new one. Without any,
    the new layer can be found only in the local variables of PyTorch's converter.
    """
    if id(old) in _watched and _has_no_tensors(old):
        frame = sys._getframe(2)
        is_converter = frame.f_code.co_name == "convert_sync_batchnorm"
        new = frame.f_locals.get("module_output") if is_converter else None
        if new is not None and _is_torch_sync_batch_norm(new):
            _make_equivalent(old, new)


def _make_equivalent(old: Any, new: Any) -> None:
    """Turn the converter's `nn.SyncBatchNorm` into a shallow copy of `old`, with its own group."""
    if get_module_context(old) is None or not _differs_from_torch(old):  # it has changed since
        return
    context = copy.deepcopy(old._sync_context)
    context.history.temporary = None  # `unfreeze` must leave it synchronized
    if (group := vars(new).pop("process_group", None)) is not None:
        context.group = group
    vars(new).update(vars(create_shallow_replica(old)), _sync_context=context)
    new.__class__ = type(old)
    watch_for_converters(new)


def _check_replacement(parent: nn.Module, name: str, new: nn.Module | None) -> None:
    old = get_child_table(parent).get(name)
    context = None if old is None else get_module_context(old)
    if context is None or new is None or not context.activation.kind:
        return
    if not any(_applies_activation(module, context.activation) for module in new.modules()):
        raise _create_lost_activation_error(context, new)


def _detect_freezer(new: nn.Module, name: str, buffer: Tensor | None) -> None:
    """Given a bare layer, `freeze_batch_norm_2d` assigns its replacement to no parent."""
    if name == "running_var" and type(new).__name__ == "FrozenBatchNorm2d":
        frame = sys._getframe(2).f_back  # the caller of the constructor
        if frame is not None and frame.f_code.co_name == "freeze_batch_norm_2d":
            old = frame.f_locals.get("module")
            context = get_module_context(old) if isinstance(old, nn.Module) else None
            if context is not None and context.activation.kind:
                raise _create_lost_activation_error(context, new)


def _create_lost_activation_error(context: ModuleContext, new: nn.Module) -> SyncNormError:
    return SyncNormError(
        context.format_error(
            f"it has activation={get_activation_name(context.activation)!r}, which its "
            f"replacement, a {type(new).__name__}, lacks. For tools that freeze or fold norms, "
            "make the activation a module after the norm and use `syncnorm.convert(model, "
            "fuse=True)`. To drop the activation, set the old layer to None first"
        )
    )


def _differs_from_torch(layer: Any) -> bool:
    context = layer._sync_context
    return bool(
        context.activation.kind
        or context.norm is not BATCH
        or context.statistics_mode is not POOLED
        or context.history.frozen is not None
        or layer.sync_in_eval
    )


def _is_torch_sync_batch_norm(module: nn.Module) -> bool:
    return isinstance(module, nn.SyncBatchNorm) and not isinstance(module, Portable)


def _has_no_tensors(layer: Any) -> bool:
    return layer.weight is None and layer.running_mean is None


def _applies_activation(module: nn.Module, activation: Activation) -> bool:
    """Whether `module` is `activation`, or runs one inside itself or in a forward hook."""
    if (context := get_module_context(module)) is not None and context.activation.kind:
        return True
    hooks = [hook for hook in get_forward_hooks(module) if isinstance(hook, fx.GraphModule)]
    candidates = [module, *(child for hook in hooks for child in hook.children())]
    return activation in map(get_activation, candidates)
