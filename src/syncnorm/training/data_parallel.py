"""`DataParallel`: split the batch, run a replica on a thread for each device, join the results."""

import contextlib
import contextvars
import functools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from syncnorm.conversion.convert import convert
from syncnorm.errors import SyncNormError
from syncnorm.nn.batch_norm import SyncBatchNormBase
from syncnorm.nn.context import get_module_context
from syncnorm.nn.layer import RUNNING_BUFFERS, SyncLayer
from syncnorm.nn.portable import Portable, Reduced, reduce_as
from syncnorm.ops import masks
from syncnorm.ops.batches import (
    Batch,
    concatenate_batches,
    iterate_entries,
    pack_arguments,
    unpack_arguments,
)
from syncnorm.ops.containers import flatten, map_leaves
from syncnorm.ops.replicas import Replica
from syncnorm.ops.sample_lists import History, get_length, is_graph_batch
from syncnorm.running.moments import RunningMoments
from syncnorm.running.norm import RunningNorm
from syncnorm.torch_internals.autograd import is_in_backward
from syncnorm.torch_internals.modules import (
    InstanceNormBase,
    create_shallow_replica,
    get_child_table,
    get_compiled_module,
    get_tensor_tables,
)
from syncnorm.training.statistics import name_layers
from syncnorm.transports.base import CollectiveKey
from syncnorm.transports.threads import ThreadGroup

# For each `DataParallel`: how the lists in its arguments and its results were interpreted so far.
_histories: WeakKeyDictionary[nn.Module, tuple[History, History]] = WeakKeyDictionary()


class DataParallel(Portable):
    """Split each batch over `devices`, with the outputs, gradients and buffers of one device.

    It converts `model` in place and leaves it on its device. Tensors and lists with one item for
    each sample are split along dimension 0, and those in the result are joined on the first device;
    a scalar becomes a vector with an entry for each replica. A batch with fewer samples than
    devices uses fewer devices. One `backward` serves all replicas. The model may be on any device.

    It cannot be combined with other ranks. A compiled module that holds batch norm runs eagerly.
    The mask of an open `masked` block is split with the batch. In training, a `RunningNorm` or an
    instance norm with running statistics runs once, on the joined batch and the model's device.
    A portable model is stored inside an `nn.DataParallel` that only calls it.

    Args:
        model: Any module. It is kept as `module`.
        devices: One replica runs on each, in a thread of its own. A device may be repeated.
    """

    def __init__(self, model: nn.Module, devices: Sequence[Any]) -> None:
        if isinstance(devices, str | int | torch.device) or not (devices := list(devices)):
            raise ValueError(
                f"devices must be a list such as ['cuda:0', 'cuda:1'], not {devices!r}."
            )
        super().__init__()
        self.module, self._wraps_module = model, True
        self.devices = [torch.device(device) for device in devices]
        convert(model, warn=False)

    def forward(self, *arguments: Any, **options: Any) -> Any:
        modules = list(self.module.modules())
        _check_no_torchscript(self.module)
        _check_single_process(modules, self.devices[0])
        argument_history, result_history = _histories.setdefault(self, ({}, {}))
        batch = _parse_arguments(arguments, options, argument_history)
        devices = self.devices[: max(1, batch.sample_count)]  # many models fail on an empty batch
        quotient, remainder = divmod(batch.sample_count, len(devices))
        sample_counts = [quotient + (rank < remainder) for rank in range(len(devices))]
        thread_group = ThreadGroup(len(devices))
        calls: list[Callable[[], Any]] = []
        for rank, device in enumerate(devices):
            replica = Replica(thread_group, rank, is_in_backward())
            model = _replicate_modules(modules, device, replica)
            start = sum(sample_counts[:rank])
            inputs = _slice_arguments(batch, start, start + sample_counts[rank], device)
            context = contextvars.copy_context()
            context.run(masks.slice_masks, batch.sample_count, len(devices), rank)
            calls.append(functools.partial(context.run, replica.run, model, *inputs))
        results = run_on_threads(calls, devices, thread_group)
        return _join_results(results, sample_counts, devices[0], result_history)

    def _reduce_portable(self) -> Reduced | None:
        """A portable model loads in an `nn.DataParallel` without devices, which only calls it."""
        contexts = [
            context for context in map(get_module_context, self.modules()) if context is not None
        ]
        is_portable = bool(contexts) and all(context.history.portable for context in contexts)
        if not is_portable or type(self) is not DataParallel:
            return None
        function, arguments, state = reduce_as(nn.DataParallel, self)
        return function, arguments, {**state, "device_ids": [], "dim": 0}


def _check_no_torchscript(model: nn.Module) -> None:
    for path, module in model.named_modules():
        if isinstance(module, torch.jit.ScriptModule):
            raise SyncNormError(
                f"`syncnorm.DataParallel` cannot replicate {name_layers([path])}, which is "
                "TorchScript. Use the module from before scripting, or one process per device."
            )


def _check_single_process(modules: list[nn.Module], device: torch.device) -> None:
    for layer in modules:
        if not isinstance(layer, SyncLayer):
            continue
        context = layer._sync_context
        pools_in_eval = getattr(layer, "sync_in_eval", False) and layer.running_mean is None
        pools = layer.training or context.norm.splits_samples or pools_in_eval
        if pools and context.get_transport(device) is not None:
            raise SyncNormError(
                context.format_error(
                    "`syncnorm.DataParallel` pools within one process, but the layer's "
                    "group has other ranks. Use DDP with one device per process"
                )
            )


def _parse_arguments(args: Sequence[Any], kwargs: dict[str, Any], history: History) -> Batch:
    # A parameter that is passed as an argument is an input that is being optimized.
    arguments = {
        key: value.view_as(value) if isinstance(value, nn.Parameter) else value
        for key, value in pack_arguments(args, kwargs).items()
    }
    batch = Batch(arguments, history=history)
    if batch.ambiguous_paths:
        raise _create_ambiguity_error(f"arguments{batch.ambiguous_paths[0]}")
    for path, constant in batch.constants.items():
        if isinstance(constant, PackedSequence):
            raise ValueError("syncnorm.DataParallel cannot split a PackedSequence. Pass it padded.")
        # Inside a dataclass, such a tensor may belong to a configuration that all replicas share.
        if (
            isinstance(constant, Tensor)
            and get_length(constant, 0) is not None
            and "]." not in path
        ):
            raise ValueError(
                f"syncnorm.DataParallel splits every tensor argument along dimension 0, but their "
                f"sizes there are {[batch.sample_count, len(constant)]}. Make a tensor that all "
                "replicas share a buffer."
            )
    return batch


def _slice_arguments(
    batch: Batch, start: int, stop: int, device: torch.device
) -> tuple[list[Any], dict[str, Any]]:
    arguments = batch.slice_samples(start, stop)
    for key, value in batch.value.items():
        leaves, _ = flatten(value)
        has_fields = any(path.startswith(f"[{key!r}]") for path in batch.fields)
        # Slices share a version counter, so an in-place change of one would break all backwards.
        is_copied = has_fields or any(isinstance(leaf, Tensor) for leaf in leaves)
        arguments[key] = _move_tensors(arguments[key], device, copy=True) if is_copied else value
    return unpack_arguments(arguments)


def _move_tensors(value: Any, device: torch.device, copy: bool = False) -> Any:
    def move_leaf(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return leaf.to(device, copy=copy)
        return leaf.to(device) if is_graph_batch(leaf) else leaf

    return map_leaves(move_leaf, value)


def _join_results(
    results: list[Any], sample_counts: list[int], device: torch.device, history: History
) -> Any:
    parts = [_move_tensors(result, device) for result in results]
    joined, ambiguous_paths = concatenate_batches(parts, sample_counts, history)
    entries = dict(iterate_entries(parts[0], ambiguous_paths))
    for path in ambiguous_paths:
        if isinstance(entries.get(path), tuple):  # it groups outputs, as an LSTM's state does
            return _join_results(parts, sample_counts, device, {**history, path: False})
        if len(parts) > 1:
            raise _create_ambiguity_error(f"result{path}")
    return joined


def _create_ambiguity_error(name: str) -> ValueError:
    return ValueError(
        f"syncnorm.DataParallel cannot tell from the sizes of {name} whether it has one item for "
        "each sample. Use a dict if it does not, or make the first call with another batch size."
    )


def _replicate_modules(
    modules: list[nn.Module], device: torch.device, replica: Replica
) -> nn.Module:
    """A shallow copy of `modules[0]`, whose submodules are the rest of `modules`.

    Parameters reach the device through differentiable copies, so the originals get the gradients.
    """
    # Running moments lock their own state, and all replicas must add to the same.
    copies = {m: m if isinstance(m, RunningMoments) else create_shallow_replica(m) for m in modules}
    moved: dict[int, Tensor] = {}
    for module, copy in copies.items():
        if copy is module:
            continue
        is_batch_norm = isinstance(module, SyncBatchNormBase)
        if is_batch_norm:
            vars(copy)["_replica"] = replica
        elif module.training and _needs_whole_batch(module):
            _redirect_to_original(module, copy, replica)
        # A batch norm's running statistics are updated once, on the device where they are.
        unmoved = RUNNING_BUFFERS if is_batch_norm and module.training else ()
        parameters, buffers = get_tensor_tables(copy)
        for table in (parameters, buffers):
            for name, tensor in table.items():
                # A subclass's forward counts the batch on every replica, so each needs a counter.
                has_private_counter = name == "num_batches_tracked" and replica.rank > 0
                if tensor is None or (name in unmoved and not has_private_counter):
                    continue
                if id(tensor) not in moved:
                    # As in PyTorch's DataParallel, only the first replica has the real buffers.
                    private = table is buffers and replica.rank > 0
                    moved[id(tensor)] = tensor.to(device, copy=private)
                table[name] = moved[id(tensor)]
        children = get_child_table(copy)
        for name, child in children.items():
            children[name] = copies.get(child)
        # The `forward` of a `torch.compile` wrapper calls the original, and not its copy.
        inner = get_compiled_module(copy)
        if inner is not None and any(isinstance(m, SyncBatchNormBase) for m in module.modules()):
            vars(copy)["forward"] = inner
    return copies[modules[0]]


def _needs_whole_batch(module: nn.Module) -> bool:
    """Whether it keeps statistics of all samples, and has no way to pool between replicas."""
    tracks_instances = isinstance(module, InstanceNormBase) and module.running_mean is not None
    return tracks_instances or isinstance(module, RunningNorm)


def _redirect_to_original(module: nn.Module, copy: nn.Module, replica: Replica) -> None:
    """Make a call of `copy` run `module` once, on the joined batch of all replicas."""
    if replica.recomputing and isinstance(module, RunningNorm):
        copy.training = False  # the first forward has made the update
    else:
        context = contextvars.copy_context()  # it has the whole mask of `syncnorm.masked`
        vars(copy)["forward"] = functools.partial(_run_on_whole_batch, module, replica, context)


def _run_on_whole_batch(
    module: nn.Module, replica: Replica, context: contextvars.Context, /, *args: Any, **kwargs: Any
) -> Tensor:
    """The first replica runs the original module on the inputs of all, and hands out the parts."""
    name, gather = type(module).__name__, replica.thread_group.all_gather
    if is_in_backward():
        raise SyncNormError(
            f"Inside `syncnorm.DataParallel`, a {name} that updates its statistics cannot be "
            "checkpointed. Leave it out of the checkpoint, or use one process per device."
        )
    collective_key = CollectiveKey(name, "forward", "whole batch")
    message = module, pack_arguments(args, kwargs)
    modules, inputs = zip(*gather(collective_key, replica.rank, message), strict=True)
    if any(other is not module for other in modules):
        raise SyncNormError(f"Replicas are desynchronized at a {name}. They must branch alike.")
    first_inputs = [flatten(each)[0][0] for each in inputs]
    outputs = None
    if replica.rank == 0:
        sample_counts, device = [len(x) for x in first_inputs], next(module.buffers()).device
        all_args, all_kwargs = unpack_arguments(_join_results([*inputs], sample_counts, device, {}))
        whole = context.run(module.forward, *all_args, **all_kwargs)
        outputs = whole.split(sample_counts)
    y: Tensor = gather(collective_key, replica.rank, outputs)[0][replica.rank]
    return y.to(first_inputs[replica.rank].device, copy=True)


def run_on_threads(
    calls: Sequence[Callable[[], Any]],
    devices: Sequence[torch.device],
    thread_group: ThreadGroup,
    every_device: Iterable[torch.device] = (),
) -> list[Any]:
    """Run each call on a thread with the caller's settings. Return the results.

    If calls fail, the earliest exception is raised once all threads have ended.

    Args:
        calls: One for each rank of `thread_group`.
        devices: The current device of each thread.
        thread_group: A rank leaves it when its call ends, so that no other waits for it in vain.
        every_device: Further devices whose streams and autocast are passed on.
    """
    results: list[Any] = [None] * len(calls)
    errors: list[BaseException] = []
    apply_settings = _capture_thread_settings({*devices, *every_device})

    def run_rank(rank: int) -> None:
        try:
            with apply_settings(devices[rank]):
                results[rank] = calls[rank]()
        except BaseException as error:
            errors.append(error)  # before leaving, which makes the other ranks fail
        finally:
            thread_group.leave(rank)

    threads = [threading.Thread(target=run_rank, args=(r,), daemon=True) for r in range(len(calls))]
    for thread in threads:
        thread.start()
    try:
        for thread in threads:
            thread.join()
    except BaseException:  # after Ctrl-C, the ranks stop at their next exchange
        thread_group.leave(0)
        for thread in threads:
            thread.join()
        raise
    if errors:
        raise errors[0]
    return results


def _capture_thread_settings(devices: set[torch.device]) -> Callable[[torch.device], Any]:
    """A context manager that gives a new thread what PyTorch keeps for each thread."""
    inference, grad = torch.is_inference_mode_enabled(), torch.is_grad_enabled()
    default_device = torch.get_default_device()
    kinds = {device.type for device in devices} - {"meta"}
    autocast = {k: torch.get_autocast_dtype(k) for k in kinds if torch.is_autocast_enabled(k)}
    accelerators = [device for device in devices if device.type not in ("cpu", "meta")]
    streams = {device: torch.accelerator.current_stream(device) for device in accelerators}

    @contextlib.contextmanager
    def apply_settings(device: torch.device) -> Iterator[None]:
        for stream in streams.values():
            torch.accelerator.set_stream(stream)
        if device in streams:
            torch.accelerator.set_device_index(streams[device].device_index)
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.inference_mode(inference))
            stack.enter_context(torch.set_grad_enabled(grad))
            for kind, dtype in autocast.items():
                stack.enter_context(torch.autocast(kind, dtype))
            if default_device.type != "cpu":
                stack.enter_context(default_device)
            yield

    return apply_settings
