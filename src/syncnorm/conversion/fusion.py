"""`fuse=True`: give containers and known blocks a subclass with a fused forward, and undo that."""

import contextlib
from collections.abc import Container, Iterator
from typing import Literal, TypeGuard

from torch import nn

from syncnorm.conversion.fused_forwards import (
    Pair,
    find_fused_forward,
    get_fusable_activation,
    get_timm_activation,
    has_timm_forward,
)
from syncnorm.nn.activations import get_activation, get_activation_name
from syncnorm.nn.classes import (
    ClassParts,
    get_module_class,
    get_original_class,
    is_generated,
    make_class_factory,
    set_module_class,
)
from syncnorm.nn.context import get_module_context
from syncnorm.nn.layer import SyncLayer
from syncnorm.nn.portable import Portable, Reduced
from syncnorm.nn.sample_norms import SyncInstanceNormBase
from syncnorm.nn.unsynchronized import reduce_as_unsynchronized, set_unsynchronized_class
from syncnorm.torch_internals.modules import create_shallow_replica


class FusingModule(Portable):
    """Mixed into the class of a module whose forward runs activations inside its norms."""

    def extra_repr(self) -> str:
        return "fuse=True"

    def _reduce_portable(self) -> Reduced | None:
        norms = [child for child in self.children() if isinstance(child, SyncLayer)]
        if is_generated(type(self)) and all(norm._sync_context.history.portable for norm in norms):
            return reduce_as_unsynchronized(self, get_original_class(self))
        return None

    def __prepare_scriptable__(self) -> nn.Module:
        """TorchScript cannot compile the fused forward, which stays if a tool folds the norms."""
        replica: nn.Module = create_shallow_replica(self)
        replica.__class__ = get_original_class(self)
        return replica


@make_class_factory
def get_fusing_class(original: type) -> ClassParts:
    """It has the name of `original`, since tools choose what to wrap or split by class name."""
    fused = find_fused_forward(original)  # None if a pickle is loaded beside an unknown version
    namespace = {} if fused is None else {fused.method_name: fused.function}
    return ClassParts(original.__name__, (original, FusingModule), namespace)


def fuse_activations(model: nn.Module) -> None:
    """Enable fusion in each known module that holds a norm and its activation."""
    for module in list(model.modules()):
        if isinstance(module, SyncLayer):
            module._sync_context.history.fusion_requested = True
            if _is_timm_norm(module) and (inner := get_timm_activation(module)):
                _record_fusion(module, "timm", get_activation_name(inner))
        elif pairs := [pair for pair in _get_pairs(module) if _may_fuse(pair)]:
            with contextlib.suppress(TypeError):  # a class that forbids subclasses stays unfused
                if not isinstance(module, FusingModule):
                    set_module_class(module, get_fusing_class(get_module_class(module)))
                for norm, following, _ in pairs:
                    name = get_activation_name(get_activation(following))  # type: ignore[arg-type]
                    _record_fusion(norm, "sequence", name)


def unfuse_activations(model: nn.Module, excluded: Container[object] = ()) -> None:
    """Undo `fuse_activations`, except for the layers whose contexts are in `excluded`."""
    for module in list(model.modules()):
        if isinstance(module, SyncLayer) and module._sync_context not in excluded:
            module._sync_context.history.fusion_requested = False
            _record_fusion(module, None, None)
        if not any(get_module_context(child) in excluded for child in module.children()):
            remove_fused_forward(module)


def remove_fused_forward(module: nn.Module) -> None:
    if isinstance(module, FusingModule) and is_generated(get_module_class(module)):
        set_unsynchronized_class(module, get_original_class(module))


def get_fused_layers(model: nn.Module) -> dict[nn.Module, str | None]:
    """The norms that a call would fuse now, each with the name of its activation."""
    return {norm: name for norm, name, is_enabled in _find_fusable(model) if is_enabled}


def get_fusable_layers(model: nn.Module) -> set[nn.Module]:
    """The norms that a call would fuse after `fuse_activations(model)`."""
    return {norm for norm, _, _ in _find_fusable(model)}


def _find_fusable(model: nn.Module) -> Iterator[tuple[nn.Module, str | None, bool]]:
    for module in model.modules():
        if _is_timm_norm(module) and (activation := get_timm_activation(module)):
            is_enabled = module._sync_context.history.fused == "timm"
            yield module, get_activation_name(activation), is_enabled
        for pair in _get_pairs(module):
            if activation := get_fusable_activation(*pair):
                yield pair.norm, get_activation_name(activation), isinstance(module, FusingModule)


def _get_pairs(module: nn.Module) -> list[Pair]:
    """The norms of `module` that its fused forward would pair with an activation."""
    if "forward" in vars(module) or not any(isinstance(m, SyncLayer) for m in module.children()):
        return []
    cls = get_module_class(module)
    if isinstance(module, FusingModule) and is_generated(cls):
        cls = get_original_class(module)
    elif get_original_class(module) is not None:  # listed in `also=` or `whole_batch=`
        return []
    fused = find_fused_forward(cls)
    return [] if fused is None else fused.get_pairs(module)


def _may_fuse(pair: Pair) -> bool:
    """Like `get_fusable_activation`, but it ignores hooks, which may be removed later."""
    norm, following, between = pair
    return (
        isinstance(norm, SyncLayer)
        and type(norm).forward in (SyncLayer.forward, SyncInstanceNormBase.forward)
        and not norm._sync_context.activation.kind
        and get_activation(following) is not None
        and all(module is None or type(module) is nn.Identity for module in between)
    )


def _is_timm_norm(module: nn.Module) -> TypeGuard[SyncLayer]:
    return isinstance(module, SyncLayer) and has_timm_forward(get_original_class(module))


def _record_fusion(
    norm: SyncLayer, source: Literal["sequence", "timm"] | None, activation_name: str | None
) -> None:
    history = norm._sync_context.history
    history.fused, history.fused_activation = source, activation_name
