"""Every change that `patch` makes to another library."""

import contextlib
import sys
import warnings
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, Protocol

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from syncnorm.conversion import replacing
from syncnorm.conversion.converted import TorchSyncBatchNorm
from syncnorm.conversion.convertible import get_unsupported_reason
from syncnorm.conversion.import_hook import ImportHook
from syncnorm.conversion.revert import ConversionSnapshot
from syncnorm.errors import SyncNormWarning
from syncnorm.nn.batch_norm import StandsInForTorch
from syncnorm.nn.layer import SyncLayer
from syncnorm.torch_internals.modules import DDP_REFUSAL_ON_CPU

Replacements = Iterator[contextlib.AbstractContextManager[None]]


class Converter(Protocol):
    """What the changed libraries call. It applies the options of the patches in effect."""

    def convert(self, model: nn.Module, process_group: Any, cause: str) -> nn.Module: ...

    def convert_for_ddp(self, model: nn.Module, ddp_group: Any) -> None: ...


@contextlib.contextmanager
def patch_libraries(converter: Converter) -> Iterator[None]:
    """Change the libraries that are imported, and each of the others when it is imported."""
    with contextlib.ExitStack() as stack:

        def patch_module(module: ModuleType) -> None:
            for replacement in _PATCHERS[module.__name__](module, converter):
                stack.enter_context(replacement)

        for name in _PATCHERS:
            if sys.modules.get(name) is not None:
                patch_module(sys.modules[name])
        hook = ImportHook(_PATCHERS, patch_module)
        sys.meta_path.insert(0, hook)
        try:
            yield
        finally:
            if hook in sys.meta_path:
                sys.meta_path.remove(hook)


def _patch_pytorch(module: ModuleType, converter: Converter) -> Replacements:
    def convert(original: Any, cls: type, module: nn.Module, process_group: Any = None) -> Any:
        return converter.convert(module, process_group, "PyTorch's converter")

    def build(original: Any, layer: nn.Module, *arguments: Any, **options: Any) -> None:
        original(layer, *arguments, **options)
        if reason := get_unsupported_reason(layer):
            name = type(layer).__name__
            message = f"`syncnorm.patch` leaves {name} as it is: {reason}."
            warnings.warn(message, SyncNormWarning, stacklevel=3)
        else:
            converter.convert(layer, None, "nn.SyncBatchNorm(...)")

    def wrap(original: Any, ddp: DistributedDataParallel, *arguments: Any, **options: Any) -> None:
        original(ddp, *arguments, **options)
        converter.convert_for_ddp(ddp.module, ddp.process_group)

    # The class itself stays, so that subclasses, registries and earlier imports all see the change.
    yield replacing.replace_function(
        vars(nn.SyncBatchNorm)["convert_sync_batchnorm"].__func__, convert
    )
    yield replacing.replace_method(nn.SyncBatchNorm, "__init__", build)
    # Code tests for `nn.SyncBatchNorm` with `isinstance`. That class has no metaclass through which
    # to answer, so our layers must really derive from it for as long as the patch lasts.
    bases = (*StandsInForTorch.__bases__, TorchSyncBatchNorm)
    yield replacing.replace_attribute(StandsInForTorch, "__bases__", bases)
    yield replacing.replace_method(DistributedDataParallel, "__init__", wrap)
    yield replacing.replace_method(DistributedDataParallel, DDP_REFUSAL_ON_CPU, lambda *_: None)


def _patch_timm(module: ModuleType, converter: Converter) -> Replacements:
    def convert(original: Any, module: nn.Module, process_group: Any = None) -> Any:
        return converter.convert(module, process_group, "timm's converter")

    yield replacing.replace_function(module.convert_sync_batchnorm, convert)


def _patch_mmengine(module: ModuleType, converter: Converter) -> Replacements:
    def convert(original: Any, module: nn.Module, implementation: str = "torch") -> Any:
        if implementation != "torch":
            return original(module, implementation)
        return converter.convert(module, None, "mmengine's converter")

    def revert_unless_synchronized(original: Any, module: nn.Module) -> Any:
        # mmengine reverts whenever it runs in one process. Its new layer would drop a forward or
        # an activation, and ours needs no process group.
        return module if isinstance(module, SyncLayer) else original(module)

    yield replacing.replace_function(module.convert_sync_batchnorm, convert)
    yield replacing.replace_function(module.revert_sync_batchnorm, revert_unless_synchronized)


def _patch_lightning(module: ModuleType, converter: Converter) -> Replacements:
    def apply(original: Any, plugin: Any, model: nn.Module) -> Any:
        plugin._syncnorm_before = ConversionSnapshot(model)
        return original(plugin, model)

    def revert(original: Any, plugin: Any, model: nn.Module) -> Any:
        # Lightning would build bare layers, which drops forwards, activations and options.
        if (before := vars(plugin).pop("_syncnorm_before", None)) is not None:
            before.restore(model)
        return model

    yield replacing.replace_method(module.TorchSyncBatchNorm, "apply", apply)
    yield replacing.replace_method(module.TorchSyncBatchNorm, "revert", revert)


_PATCHERS: dict[str, Callable[[ModuleType, Converter], Replacements]] = {
    "torch.nn": _patch_pytorch,
    "timm.layers.norm_act": _patch_timm,
    "mmengine.model.utils": _patch_mmengine,
    "lightning.pytorch.plugins.layer_sync": _patch_lightning,
    "pytorch_lightning.plugins.layer_sync": _patch_lightning,
}
