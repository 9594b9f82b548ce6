"""`convert`: change the class of each layer in place."""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn

from syncnorm.conversion import fusion
from syncnorm.conversion.converted import get_converted_class
from syncnorm.conversion.convertible import (
    check_convertible,
    find_listed_modules,
    find_whole_batch_modules,
    get_unsupported_reason,
    is_sample_norm,
)
from syncnorm.conversion.listed import convert_listed, convert_to_whole_batch
from syncnorm.errors import SyncNormWarning
from syncnorm.nn.batch_norm import SyncBatchRenorm, check_ghost_batch
from syncnorm.nn.classes import ClassFactory, get_module_class, set_module_class
from syncnorm.nn.context import ModuleContext, get_module_context
from syncnorm.nn.layer import SyncLayer
from syncnorm.nn.replacement import watch_for_converters
from syncnorm.ops.statistics_modes import get_statistics_mode
from syncnorm.running.portable import restore_running_moments, set_portable
from syncnorm.sync.paths import named_modules
from syncnorm.torch_internals.modules import BatchNormBase
from syncnorm.transports.lookup import check_group


class _Default(str):
    """A default value that `is` can tell from an equal string that the caller passed."""


_POOLED = _Default("pooled")


def convert[Model: nn.Module](
    model: Model,
    process_group: Any = None,
    *,
    fuse: bool = False,
    statistics: str = _POOLED,
    sample_group: Any = None,
    ghost_batch: int | None = None,
    sync_in_eval: bool = False,
    also: Iterable[type[nn.Module]] = (),
    whole_batch: Iterable[type[nn.Module]] | Mapping[type[nn.Module], Mapping[str, Any]] = (),
    portable: bool = False,
    warn: bool = True,
) -> Model:
    """Synchronize every batch norm layer of `model`, in place, and return the model.

    Each layer stays the same object and an instance of its class (`nn.SyncBatchNorm` aside), with
    its parameters, hooks, mode and attributes. Layers that are synchronized already change only
    in the options that are given.

    A subclass with its own forward is first tried on a copy, to see whether it mixes samples in
    another way. That sets and restores PyTorch's CPU generator, so no other thread should draw from
    it meanwhile. If the subclass cannot run on a guessed input, it is accepted when its code calls
    batch norm, and any statistics that it also computes by hand stay local.

    Args:
        model: Any module, or a bare layer.
        process_group: The ranks to pool over. None is the default group at the time of each call.
        fuse: Run an activation inside the norm that precedes it, where the function is the same.
            A `Sequential` or known block with such a pair gets a subclass of its class; residual
            blocks fuse the addition too. A pair runs as two modules while either has a hook, a
            global module hook exists, the input is a tensor subclass or `torch.fx` traces. A
            checkpoint recomputes a pair the way it first ran.
        statistics: "pooled", "detached" or "neighbor"; see `SyncBatchNorm`.
        sample_group: The ranks that hold parts of the same samples. With it, group and instance
            norms are converted too and pool over these ranks. Without it they stay as they are.
        ghost_batch: See `SyncBatchNorm`.
        sync_in_eval: Let batch norms pool in eval mode too, whenever they have no running
            statistics. Modules in `whole_batch` then join the batch in eval mode too.
        also: Classes that are no norm layers. The calls to `F.batch_norm` that their modules make
            in `forward` are synchronized; those of their children are not. In eval mode, a call
            with `training=True` pools only if it updates running statistics or with `sync_in_eval`.
        whole_batch: Classes whose modules run on the joined batch of all ranks in training mode;
            see `syncnorm.whole_batch`. A dict gives each class its `dim`, `keep` and `shared`.
            Inside `local`, such a module sees this rank's batch and its state does not change.
        portable: Pickles of the model, as `torch.save` writes them, hold PyTorch's classes in
            place of ours and load without syncnorm. The model and its copies stay synchronized.
            A directly built layer is stored as the class for the inputs that it has seen, or else
            as `nn.SyncBatchNorm`, with its activation as a hook. Running statistics are narrowed
            as by `revert`.
        warn: Whether to warn if the model has nothing to convert.

    Raises:
        SyncNormError: Some layers cannot be synchronized. It names them all; nothing has changed.
    """
    statistics_mode = get_statistics_mode(statistics)
    check_group(process_group)
    try:
        check_group(sample_group)
    except TypeError:
        raise TypeError(
            "`sample_group` must be the process group of the ranks that share each sample, such as "
            f"`torch.distributed.group.WORLD`, and not {sample_group!r}."
        ) from None
    modules = list(named_modules(model))
    samples = sample_group is not None
    whole_batch_options = find_whole_batch_modules(modules, whole_batch)
    # A norm that cannot be synchronized is right as it is if it always gets the whole batch.
    descendants = {
        each
        for module in whole_batch_options
        for each in module.modules()
        if each not in whole_batch_options
    }
    excluded = {module for module in descendants if get_unsupported_reason(module, samples)}
    remaining = [(p, m) for p, m in modules if m not in whole_batch_options and m not in excluded]
    check_convertible(remaining, samples)
    listed = find_listed_modules(remaining, also)
    for _, module in remaining:
        if isinstance(module, BatchNormBase) or module in listed:
            current_size = getattr(
                module, "_ghost_batch" if module in listed else "ghost_batch", None
            )
            size = current_size if ghost_batch is None else ghost_batch
            context = get_module_context(module)
            check_ghost_batch(
                size,
                context.statistics_mode if context and statistics is _POOLED else statistics_mode,
            )

    restore_running_moments(model)  # the first change; it may add modules
    modules = [(path, module) for path, module in named_modules(model) if module not in excluded]
    if warn and not listed and not whole_batch_options:
        _warn_if_no_norms([module for _, module in modules], samples)
    for path, module in modules:
        if module in whole_batch_options:
            convert_to_whole_batch(module, whole_batch_options[module], sync_in_eval)
        elif isinstance(module, BatchNormBase):
            layer = convert_layer(module)
            if statistics is not _POOLED:
                layer._sync_context.statistics_mode = statistics_mode
            if ghost_batch is not None and not isinstance(layer, SyncBatchRenorm):
                layer.ghost_batch = ghost_batch
            if sync_in_eval:  # a layer may lose its running statistics later
                layer.sync_in_eval = True
            watch_for_converters(layer)
        elif module in listed:
            layer = convert_listed(module, ghost_batch, sync_in_eval)
            if statistics is not _POOLED:
                layer._sync_context.statistics_mode = statistics_mode
        elif samples and is_sample_norm(module):
            convert_layer(module)
        if (context := get_module_context(module)) is not None:
            context.path = path or context.path
            context.history.temporary = None  # `unfreeze` must leave it converted
            context.history.portable |= portable
            if (
                group := sample_group if context.norm.splits_samples else process_group
            ) is not None:
                context.group = group
    if fuse:
        fusion.fuse_activations(model)
    contexts = filter(None, (get_module_context(module) for _, module in modules))
    set_portable(model, any(context.history.portable for context in contexts))
    return model


def _warn_if_no_norms(modules: list[nn.Module], samples: bool) -> None:
    if any(isinstance(module, BatchNormBase) or get_module_context(module) for module in modules):
        return
    if any(map(is_sample_norm, modules)):
        if samples:
            return
        advice = (
            "Its group or instance norms need no synchronization while ranks hold different "
            "samples. If ranks hold parts of the same samples, pass them as `sample_group=`."
        )
    else:
        advice = "`syncnorm.verify(model, batch)` finds modules that mix samples in other ways."
    warnings.warn(
        f"`convert` found nothing to convert: the model has no batch norm layer. {advice}",
        SyncNormWarning,
        stacklevel=3,
    )


def convert_layer(layer: Any, factory: ClassFactory = get_converted_class) -> Any:
    """Synchronize one norm, unless it is synchronized already."""
    if not isinstance(layer, SyncLayer):
        target = factory(get_module_class(layer))
        context = ModuleContext(target._kind)
        if "process_group" in vars(layer):
            context.group, context.history.had_group = vars(layer).pop("process_group"), True
        set_module_class(layer, target)
        layer._attach(context)
    return layer
