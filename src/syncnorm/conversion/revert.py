"""`revert`, and the conversions that last only as long as a tool or a trainer needs them."""

from itertools import pairwise
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from syncnorm.conversion import fusion
from syncnorm.conversion.convert import convert_layer
from syncnorm.conversion.converted import get_converted_class, get_implicitly_converted_class
from syncnorm.conversion.listed import ListedModuleBase
from syncnorm.errors import SyncNormError
from syncnorm.nn import unsynchronized
from syncnorm.nn.activations import create_activation_module
from syncnorm.nn.batch_norm import StandsInForTorch, SyncBatchNormBase
from syncnorm.nn.classes import get_module_class, get_original_class, is_generated, set_module_class
from syncnorm.nn.context import get_module_context
from syncnorm.nn.layer import SyncLayer
from syncnorm.nn.unsynchronized import PlainBatchNorm, PlainGroupNorm, PlainInstanceNorm
from syncnorm.running.portable import set_portable
from syncnorm.sync.paths import named_modules
from syncnorm.torch_internals.modules import BatchNormBase, get_child_table
from syncnorm.torch_internals.runtime import get_default_group, get_live_groups
from syncnorm.transports.lookup import get_group_ranks

_STATISTICS = ("running_mean", "running_var")


def revert[Model: nn.Module](model: Model) -> Model:
    """Undo `convert`, fusion included, in place, and return the model.

    A layer that was built as `SyncBatchNorm` becomes `nn.BatchNorm1d`, `2d` or `3d`, judged by its
    past inputs or by the layer before it. If that cannot be told, or it has an activation or was
    given a mask or a residual, it becomes an unsynchronized layer that takes the same arguments.
    Group and instance norms are treated alike. Renormalization and ghost batches end. Your own
    subclasses of syncnorm's layers stay as they are. After an exception, nothing has changed.

    Beside 16-bit parameters, the running statistics are narrowed to the same dtype, as PyTorch's
    layers require. An `nn.SyncBatchNorm` gets its process group back. Sharded layers stay sharded.
    `torch.export` takes the unsynchronized layers, but `fuse_modules` and quantization match exact
    classes and skip them.
    """
    modules = [module for _, module in named_modules(model)]
    before = {
        second: first
        for parent in modules
        for first, second in pairwise(get_child_table(parent).values())
    }
    _revert_all(modules, before)
    fusion.unfuse_activations(model)
    set_portable(model, True)
    return model


def _revert_all(modules: list[nn.Module], before: dict[nn.Module, nn.Module]) -> None:
    """`before` maps a layer to the module before it. Nothing changes until all is decided."""
    reversions = [_plan_reversion(module, before.get(module)) for module in modules]
    for module, reversion in zip(modules, reversions, strict=True):
        if reversion is not None:
            unsynchronized.set_unsynchronized_class(module, reversion.cls)
            for name, value in reversion.attributes.items():
                setattr(module, name, value)
            for name, values in reversion.buffers.items():
                getattr(module, name).data = values


class _Reversion(NamedTuple):
    """What a module will become."""

    cls: type
    attributes: dict[str, Any]
    buffers: dict[str, torch.Tensor]


def _plan_reversion(module: nn.Module, previous: nn.Module | None) -> _Reversion | None:
    """None for a module that is not ours, and for a class that the user derived from ours."""
    if isinstance(module, ListedModuleBase) and is_generated(get_module_class(module)):
        return _Reversion(get_original_class(module), {}, {})
    if not isinstance(module, SyncLayer) or unsynchronized.is_user_subclass(module):
        return None
    context = module._sync_context
    attributes: dict[str, Any] = {}
    cls = unsynchronized.get_torch_class(module, _infer_input_dims(module, previous))
    if cls is None or context.activation.kind:
        cls = _get_plain_class(module)
        attributes["activation"] = create_activation_module(context.activation).train(
            module.training
        )
    if context.history.had_group:
        attributes["process_group"] = _get_torch_group(module)
    return _Reversion(cls, attributes, unsynchronized.get_narrowed_buffers(module))


def _infer_input_dims(layer: Any, previous: Any) -> set[int]:
    """The numbers of dimensions of its past inputs, or else that of the previous layer's output."""
    input_dims: set[int] = layer._sync_context.history.input_dims
    if input_dims or isinstance(layer, nn.GroupNorm):
        return input_dims
    if getattr(previous, "out_channels", None) == layer.num_features:
        return {len(previous.kernel_size) + 2} if _is_convolution(previous) else set()
    return {2} if getattr(previous, "out_features", None) == layer.num_features else set()


def _is_convolution(module: nn.Module) -> bool:
    return isinstance(getattr(module, "kernel_size", None), tuple) and hasattr(module, "weight")


def _get_plain_class(layer: nn.Module) -> type:
    if isinstance(layer, BatchNormBase):
        return PlainBatchNorm
    return PlainGroupNorm if isinstance(layer, nn.GroupNorm) else PlainInstanceNorm


def _get_torch_group(layer: SyncLayer) -> Any:
    """The layer's group as `nn.SyncBatchNorm` takes it. After unpickling, it is a list of ranks."""
    group = layer._sync_context.group
    if group is None or (dist.is_available() and isinstance(group, dist.ProcessGroup)):
        return group
    ranks = get_group_ranks(group)
    for candidate, members in get_live_groups().items():
        if tuple(members) == ranks:
            return candidate
    if get_default_group() is not None:
        raise SyncNormError(
            layer._sync_context.format_error(
                f"it was saved with a process group of ranks {list(ranks)}, and this rank is in no "
                "such group. Set its `process_group` before `revert`"
            )
        )
    return None


class ConversionSnapshot:
    """A snapshot from before one call of `convert`, with which `restore` undoes that call.

    `revert` would undo earlier calls as well.
    """

    def __init__(self, model: nn.Module) -> None:
        contexts = [
            context for context in map(get_module_context, model.modules()) if context is not None
        ]
        self._options = {
            context: (context.group, context.statistics_mode, context.history.temporary)
            for context in contexts
        }
        self._implicitly_converted = {
            layer._sync_context
            for layer in model.modules()
            if isinstance(layer, SyncBatchNormBase) and not isinstance(layer, StandsInForTorch)
        }
        self._fused = {
            context
            for context in contexts
            if context.history.fused or context.history.fusion_requested
        }

    def restore(self, model: nn.Module) -> None:
        fusion.unfuse_activations(model, excluded=self._fused)
        for module in list(model.modules()):
            if (context := get_module_context(module)) is not None and context in self._options:
                context.group, context.statistics_mode, context.history.temporary = self._options[
                    context
                ]
                if (
                    context in self._implicitly_converted
                ):  # a patched converter has changed its class
                    set_module_class(
                        module, get_implicitly_converted_class(get_original_class(module))
                    )
            elif get_original_class(module) is not None:
                _revert_all([module], {})


def convert_temporarily(layer: Any) -> None:
    """Convert a batch norm until `revert_if_temporary`. One that is synchronized stays as it is."""
    if not isinstance(layer, SyncLayer):
        before = _get_dtypes(layer)
        is_plain = not isinstance(layer, nn.SyncBatchNorm)
        converted = convert_layer(
            layer, get_implicitly_converted_class if is_plain else get_converted_class
        )
        converted._sync_context.history.temporary = [before, _get_dtypes(layer)]


def revert_if_temporary(layer: Any) -> None:
    """The layer stays converted if it was before, or if `convert` was called on it meanwhile."""
    if layer._sync_context.history.temporary is None:
        return
    before, after = layer._sync_context.history.temporary
    # Converting widens buffers and reverting narrows them. Unless the layer was cast meanwhile,
    # they get exactly the dtypes back that they had.
    uncast = _get_dtypes(layer) == after and not torch.nn.parameter.is_lazy(layer.running_mean)
    saved_buffers = {
        name: getattr(layer, name).data for name in _STATISTICS if uncast and name in before
    }
    _revert_all([layer], {})
    for name, values in saved_buffers.items():
        getattr(layer, name).data = values.to(getattr(torch, before[name]))


def _get_dtypes(layer: Any) -> dict[str, str]:
    tensors = {name: getattr(layer, name) for name in ("weight", *_STATISTICS)}
    return {
        name: str(tensor.dtype).removeprefix("torch.")
        for name, tensor in tensors.items()
        if tensor is not None
    }
