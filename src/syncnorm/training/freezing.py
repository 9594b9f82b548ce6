"""`freeze` and `unfreeze`."""

from typing import Any

from torch import nn

from syncnorm.conversion.convertible import check_convertible
from syncnorm.conversion.revert import convert_temporarily, revert_if_temporary
from syncnorm.errors import SyncNormError
from syncnorm.nn.replacement import watch_for_converters
from syncnorm.sync.paths import named_modules
from syncnorm.torch_internals.modules import BatchNormBase
from syncnorm.training.statistics import check_not_listed, is_frozen, name_layers


def freeze[Model: nn.Module](model: Model) -> Model:
    """Fix the statistics and parameters of every batch norm layer, in place; return the model.

    A frozen layer stays in eval mode whatever `train()` says, and exchanges nothing. Its
    parameters lose their `.grad`, so no optimizer moves them. Plain layers can be frozen too.
    Group and instance norms are not frozen.

    Raises:
        SyncNormError: `model` is wrapped in DDP, which cannot follow a change in the parameters
            that train; or a layer has no running statistics, or was converted with `also=`.
            Nothing has changed.
    """
    modules = list(named_modules(model))
    check_convertible(modules)
    check_not_listed("freeze", modules)
    layers: dict[str, Any] = {
        path: module
        for path, module in modules
        if isinstance(module, BatchNormBase) and not is_frozen(module)
    }
    # Layers may share a parameter, so all flags are saved before any is changed.
    flags = {
        path: {name: parameter.requires_grad for name, parameter in _get_parameters(layer).items()}
        for path, layer in layers.items()
    }
    _check_outside_ddp(
        "freeze", model, [layers[path] for path in layers if any(flags[path].values())]
    )
    if untracked := [path for path, layer in layers.items() if layer.running_mean is None]:
        raise SyncNormError(
            f"`freeze` found no running statistics in {name_layers(untracked)}, so nothing was "
            "changed. Pass the parts of the model that have `track_running_stats=True`."
        )
    for path, layer in layers.items():
        convert_temporarily(layer)
        history = layer._sync_context.history
        history.frozen, history.training = flags[path], layer.training
        watch_for_converters(layer)
        layer.training = False
        for parameter in _get_parameters(layer).values():
            parameter.requires_grad, parameter.grad = False, None
    return model


def unfreeze[Model: nn.Module](model: Model) -> Model:
    """Undo `freeze`, in place, and return the model.

    Each layer gets back its class and its `requires_grad`, and takes the mode that `train()` or
    `eval()` last asked of it. A layer that was converted while it was frozen stays converted.
    """
    layers: list[Any] = [module for _, module in named_modules(model) if is_frozen(module)]
    _check_outside_ddp(
        "unfreeze", model, [m for m in layers if any(m._sync_context.history.frozen.values())]
    )
    flags: dict[nn.Parameter, bool] = {}
    for layer in layers:
        saved, layer._sync_context.history.frozen = layer._sync_context.history.frozen, None
        for name, parameter in _get_parameters(layer).items():
            if name in saved:  # another layer may have frozen a shared parameter before
                flags[parameter] = flags.get(parameter, False) or saved[name]
        layer.training = layer._sync_context.history.training
        revert_if_temporary(layer)
    for parameter, flag in flags.items():
        parameter.requires_grad = flag
    return model


def _get_parameters(layer: nn.Module) -> dict[str, nn.Parameter]:
    """Those of the norm itself, and not of a child such as a learned activation."""
    return {
        name: parameter
        for name, parameter in layer.named_parameters()
        if "." not in name or name.startswith("parametrizations.")
    }


def _check_outside_ddp(action: str, model: nn.Module, changing: list[nn.Module]) -> None:
    for wrapper in model.modules():
        is_ddp = isinstance(wrapper, nn.parallel.DistributedDataParallel)
        if is_ddp and not set(changing).isdisjoint(wrapper.modules()):
            raise SyncNormError(
                "DDP decides when it is built which gradients it averages, so nothing was changed. "
                f"Call `syncnorm.{action}(ddp.module)`, and wrap the result in DDP again."
            )
