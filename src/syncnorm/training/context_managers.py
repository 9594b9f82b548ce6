"""The context managers that change how a model's layers run: `local`, `accumulating`, `masked`."""

import contextlib
import functools
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from syncnorm.backends.interface import Running
from syncnorm.conversion.convertible import is_sample_norm
from syncnorm.conversion.listed import ListedModule
from syncnorm.errors import SyncNormError
from syncnorm.messages import HEADER_SIZE, TAG
from syncnorm.nn.context import get_module_context
from syncnorm.nn.layer import SyncLayer
from syncnorm.ops import masks, validation
from syncnorm.ops.context import NormContext
from syncnorm.ops.driver import update_running
from syncnorm.ops.dtensor import is_dtensor
from syncnorm.ops.function_context import local_functions
from syncnorm.sync.context import SyncContext
from syncnorm.sync.modes import Modes, joined
from syncnorm.sync.paths import named_modules
from syncnorm.torch_internals.modules import InstanceNormBase
from syncnorm.training.statistics import check_converted, check_not_listed, create_sample_norm_error

type Resize = Callable[[Tensor, Tensor], Tensor | None]

# Blocks on different threads may end in any order, so they are counted, and nothing is restored
# before the last has ended.
_lock = threading.RLock()
_bypass_counts: Counter[nn.Module] = Counter()  # the open blocks of each DDP wrapper


@contextlib.contextmanager
def local[Model: nn.Module](model: Model) -> Iterator[Model]:
    """Within this block, `model` exchanges nothing and updates no statistics.

    Layers in training mode normalize with this rank's batch. A DDP wrapper in `model` neither
    broadcasts buffers nor averages gradients. Calls to `syncnorm.functional` on this thread are
    local as well. Backward may run after the block, also with activation checkpointing.

    The model is local on every thread, until the last open block has ended.
    """
    modes = [
        context.modes
        for _, module in named_modules(model)
        if (context := get_module_context(module))
    ]
    with local_functions(), bypass_ddp(model):
        _add_local_blocks(modes, 1)
        try:
            yield model
        finally:
            _add_local_blocks(modes, -1)


@contextlib.contextmanager
def bypass_ddp(model: nn.Module) -> Iterator[None]:
    """Within this block, each DDP wrapper in `model` only calls its module."""
    wrappers = [m for m in model.modules() if isinstance(m, nn.parallel.DistributedDataParallel)]
    with _lock:
        for wrapper in wrappers:
            _bypass_counts[wrapper] += 1
            if not _has_bypass_forward(wrapper):
                previous = vars(wrapper).get("forward")
                vars(wrapper)["forward"] = functools.partial(_run_wrapper, wrapper, previous)
    try:
        yield
    finally:
        with _lock:
            for wrapper in wrappers:
                _bypass_counts[wrapper] -= 1
                if not _bypass_counts[wrapper]:
                    del _bypass_counts[wrapper]
                    _restore_forward(wrapper)


def _add_local_blocks(modes: list[Modes], change: int) -> None:
    with _lock:
        for module_modes in modes:
            module_modes.local += change


def _run_wrapper(wrapper: Any, previous: Any, /, *arguments: Any, **options: Any) -> Any:
    if wrapper in _bypass_counts:
        return wrapper.module(*arguments, **options)
    # A copy of the wrapper that was made inside a block has this forward too, but is not local.
    forward = previous or functools.partial(type(wrapper).forward, wrapper)
    return forward(*arguments, **options)


def _has_bypass_forward(wrapper: nn.Module) -> bool:
    return getattr(vars(wrapper).get("forward"), "func", None) is _run_wrapper


def _restore_forward(wrapper: nn.Module) -> None:
    if not _has_bypass_forward(wrapper):
        return  # another tool has replaced it meanwhile
    _, previous = vars(wrapper)["forward"].args
    if previous is None:
        del vars(wrapper)["forward"]
    else:
        vars(wrapper)["forward"] = previous


@contextlib.contextmanager
def accumulating[Model: nn.Module](model: Model) -> Iterator[Model]:
    """All forwards inside this block make one running update, as one batch of all their values.

    The update is made when the block ends, and not at all if it ends in an exception. Outputs and
    gradients are still those of the micro-batches. A block inside another joins the outer one.

    The update needs no exchange, and is skipped if any value was not finite. It goes to each
    layer's own buffers, so a subclass whose forward passes other ones raises inside the block, and
    so does a module that trains and was listed in `also`.

    Raises:
        SyncNormError: The model has unconverted norms that would update running statistics.
    """
    if is_dynamo_compiling():  # traced, this block would begin only after the graph has run
        torch.compiler.disable(lambda: None)()  # a graph break
    modules = list(named_modules(model))
    check_converted("accumulating", modules)
    if paths := [path for path, module in modules if _is_unconverted_tracker(module)]:
        raise create_sample_norm_error("accumulating", paths, "each micro-batch would update them")
    check_not_listed(
        "accumulating", [(path, module) for path, module in modules if module.training]
    )
    # The contexts are held separately from the layers, since the block may revert the model.
    pending: list[tuple[Any, NormContext, list[Tensor]]] = [
        (module, module._sync_context, [])
        for _, module in modules
        if isinstance(module, SyncLayer | ListedModule)
        and module._sync_context.modes.deferred is None
    ]
    for _, context, messages in pending:
        context.modes.deferred = messages
    try:
        yield model
    finally:
        for _, context, _ in pending:
            context.modes.deferred = None
    for layer, context, messages in pending:
        if messages:
            _apply_deferred_update(layer, context, messages)


def _is_unconverted_tracker(module: nn.Module) -> bool:
    is_tracking = isinstance(module, InstanceNormBase) and module.track_running_stats
    return is_tracking and module.training and not isinstance(module, SyncLayer)


@torch.no_grad()
def _apply_deferred_update(layer: Any, context: NormContext, messages: list[Tensor]) -> None:
    """The messages are already merged over the ranks, so this exchanges nothing."""
    if is_dynamo_compiling():
        torch.compiler.disable(_apply_deferred_update)(layer, context, messages)
        return
    counter = None if context.norm.splits_samples else layer.num_batches_tracked
    running = Running(layer.running_mean, layer.running_var, counter, layer.momentum)
    if len({message.shape[-1] for message in messages}) > 1:
        reason = "its number of channels changed inside `accumulating`"
        raise SyncNormError(context.format_error(f"{reason}. Prune the model between two blocks"))
    messages = [message.to(messages[0].device) for message in messages]  # those of replicas
    # Per-sample statistics are concatenated, as in the large batch.
    stacked = torch.cat(messages)[None] if context.norm.per_sample else torch.stack(messages)
    # Micro-batches may have different tags. A NaN, which marks desynchronized ranks, must stay.
    stacked[..., TAG] = stacked[..., TAG].sum() * 0
    validation.check_storage(context, running[:3])
    # The layer may have been pruned, cast or given another momentum since its calls were checked.
    validation.check_options(context, layer.eps, layer.momentum)
    validation.check_running(
        context, running, (stacked.shape[-1] - HEADER_SIZE) // 2, running.mean, False
    )
    if not any(map(is_dtensor, running[:3])):
        update_running(context, stacked, running, layer.eps)
        return
    from syncnorm.ops.dtensor import shards

    gathered = shards.gather_running(running)
    update_running(context, stacked, gathered, layer.eps)
    shards.store_shards(running, gathered)


@contextlib.contextmanager
def masked[Model: nn.Module](
    model: Model, mask: Tensor, *, resize: Resize | None = None
) -> Iterator[Model]:
    """Inside this block, every synchronized layer of `model` that gets no mask takes this one.

    Padding then enters no statistic, and comes out of each norm as zero. A checkpoint that is
    recomputed later, outside the block, uses the same mask. The block applies to calls on this
    thread, as `torch.no_grad` does.

    Where a layer sees L' positions along a dimension and the mask has L, position i takes the
    mask's value at `i * L // L'`. A short sample with padding on the left keeps the last position.
    For a layer that sees one position or none, a sample is valid if any of its positions is.
    A mask of shape (N,) marks whole samples.

    This also reaches subclasses with a forward of their own, which take no `mask=`. A recomputation
    that syncnorm cannot recognize as a checkpoint raises an error.

    Args:
        model: A converted model, or a part of one.
        mask: True or 1 for valid values. Shaped (N, ...) like the input without its channels, or
            with one channel. A mask that is not boolean is checked, which waits for its device.
        resize: Called as `resize(mask, input)` for each layer, instead of the rule above. It
            returns that layer's mask, or None for no mask.

    Raises:
        SyncNormError: The model has unconverted norms whose statistics would include the padding.
    """
    modules = list(named_modules(model))
    check_converted("masked", modules)
    mask = _convert_mask(mask)
    if mask.dim() > 1 and (paths := [path for path, m in modules if _reads_padding(m)]):
        raise create_sample_norm_error("masked", paths, "padding would enter their statistics")
    contexts = {
        module._sync_context
        for _, module in modules
        if isinstance(module, SyncLayer | ListedModule)
    }
    with masks.open_block(
        masks.Block(contexts, mask, functools.partial(_fit_mask, resize), joined.active)
    ):
        yield model


def _reads_padding(module: nn.Module) -> bool:
    """Whether it is an unconverted group or instance norm that computes statistics of its input."""
    uses_running_stats = not module.training and getattr(module, "track_running_stats", False)
    return is_sample_norm(module) and not (isinstance(module, SyncLayer) or uses_running_stats)


def _convert_mask(mask: Tensor) -> Tensor:
    if is_dtensor(mask):  # resizing needs all positions
        mask = mask.full_tensor()  # type: ignore[attr-defined]
    return validation.to_boolean_mask(mask, lambda reason: f"In `syncnorm.masked`, {reason}.")


def _fit_mask(
    resize: Resize | None, context: SyncContext, mask: Tensor, x: Tensor
) -> Tensor | None:
    if resize is None:
        return _resize_mask(context, mask.to(x.device), x)
    if (resized := resize(mask, x)) is None:
        return None
    return validation.validate_mask(context, x, _convert_mask(resized).to(x.device))


def _resize_mask(context: SyncContext, mask: Tensor, x: Tensor) -> Tensor:
    original_shape, expected_shape = tuple(mask.shape), (x.shape[0], *x.shape[2:])
    if mask.dim() == 1:
        mask = mask.reshape(-1, *[1] * (x.dim() - 2))
    elif mask.dim() > 1 and x.dim() == 2:
        mask = mask.flatten(1).any(1)
    elif mask.dim() == x.dim():
        mask = mask.squeeze(1)
    has_values = mask.numel() or not x.numel()
    if mask.dim() != len(expected_shape) or len(mask) not in (1, len(x)) or not has_values:
        raise ValueError(
            context.format_error(
                f"the mask of `syncnorm.masked` has shape {original_shape}, and there is no rule "
                f"to fit it to input of shape {tuple(x.shape)}. "
                "Pass `resize=lambda mask, input: ...`"
            )
        )
    if not x.numel():
        return mask.new_empty(expected_shape)
    for dim, size in list(enumerate(expected_shape))[1:]:
        if mask.shape[dim] not in (1, size):
            mask = _resize_dimension(mask, dim, size)
    return mask.expand(expected_shape)


def _resize_dimension(mask: Tensor, dim: int, size: int) -> Tensor:
    """Each new position covers a range of the old ones, and takes the value of its first."""
    if size == 1:
        return mask.any(dim, keepdim=True)
    length = mask.shape[dim]
    positions = torch.arange(size, device=mask.device)
    selected = mask.index_select(dim, positions * length // size)
    if size > length:
        return selected
    # With padding on the left, a short sample could be left with no valid position. Its valid
    # values then lie after the last selected index.
    is_last = (positions == size - 1).view(-1, *[1] * (mask.dim() - dim - 1))
    last_index = (size - 1) * length // size
    tail = mask.narrow(dim, last_index, length - last_index)
    return selected | (is_last & tail.any(dim, keepdim=True) & ~selected.any(dim, keepdim=True))
