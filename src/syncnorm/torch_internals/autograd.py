"""The state of autograd on this thread: backward, checkpoints, transforms and dispatch modes."""

import inspect
import math
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.autograd import forward_ad
from torch.autograd.function import BackwardCFunction

_COMPILED_NODE = "CompiledFunctionBackward"

_get_current_node = torch._C._current_autograd_node
_get_graph_task_id = torch._C._current_graph_task_id  # -1 outside backward
_count_dispatch_modes = torch._C._len_torch_dispatch_stack
# Forward-mode gradients are disabled while the forward of an `autograd.Function` runs.
_is_outside_functions = torch._C._is_fwd_grad_enabled
_get_top_hooks = torch._C._autograd._top_saved_tensors_default_hooks
_pop_hooks = torch._C._autograd._pop_saved_tensors_default_hooks
_push_hooks = torch._C._autograd._push_saved_tensors_default_hooks
_forward_ad_state = vars(forward_ad)

is_func_transform_active: Callable[[], bool] = torch._C._are_functorch_transforms_active
is_jit_tracing: Callable[[], bool] = torch._C._is_tracing
# True for a gradient under `autograd.grad(is_grads_batched=True)`, which does not use `torch.func`.
is_batched_gradient: Callable[[torch.Tensor], bool] = torch._C._functorch.is_legacy_batchedtensor
count_autograd_nodes: Callable[[], int] = torch._C._autograd._get_sequence_nr  # on this thread


def is_in_backward() -> bool:
    """True while autograd runs on this thread. A forward that runs then is a recomputation."""
    return bool(_get_graph_task_id() != -1)


def is_near_checkpoint() -> bool:
    """A cheap test. If it is false, no checkpoint is running or recomputing its function."""
    return (
        _get_top_hooks(True) is not None
        or _get_graph_task_id() != -1
        or not _is_outside_functions()
    )


def _get_open_functions() -> list[Any]:
    """The `ctx` of each `autograd.Function` whose forward is running.

    PyTorch has no hook that tells which function is running, so this reads the call stack. The
    result is [None] if a function is running, but its forward takes no `ctx`.
    """
    if _is_outside_functions() or torch.is_inference_mode_enabled():
        return []
    first_arguments, frame = [], sys._getframe()
    while frame.f_back is not None:
        code = (frame := frame.f_back).f_code
        # Reading a frame's locals keeps them alive, so those of modules are not read.
        if code.co_name == "forward" and code.co_argcount and code.co_varnames[0] != "self":
            first_arguments.append(frame.f_locals.get(code.co_varnames[0]))
    contexts = {id(each): each for each in first_arguments if isinstance(each, BackwardCFunction)}
    if not contexts:
        return [None]
    return [each for each in contexts.values() if type(each).__name__ != _COMPILED_NODE]


def get_open_checkpoints() -> list[Any]:
    """For each checkpoint whose forward is running, an object that lives as long as its graph.

    Any `autograd.Function` may be a reentrant checkpoint. Checkpoints that lie outside a
    recomputation in progress are excluded.
    """
    checkpoints = _get_open_functions()
    for _, unpack in _get_saved_tensors_hooks():
        if _is_defined_in("_recomputation_hook", unpack):
            break
        if _is_defined_in("_checkpoint_hook", unpack):
            checkpoints.append(_get_free_variable(unpack, "frame"))
    return checkpoints


def is_reentrant(checkpoint: Any) -> bool:
    """Whether a result of `get_open_checkpoints` is an autograd function."""
    return isinstance(checkpoint, BackwardCFunction)


class Recomputation(NamedTuple):
    checkpoint: Any  # its entry in `get_open_checkpoints` during forward
    run: Any  # differs each time that the checkpoint is recomputed

    @property
    def repeats_forward(self) -> bool:
        """Whether it is known to run on the same data again.

        Other autograd functions may call a layer on other data in backward, as equilibrium models
        do. The reentrant checkpoints of PyTorch, DeepSpeed, Megatron and fairscale share a name.
        """
        name = type(self.checkpoint).__name__
        return not is_reentrant(self.checkpoint) or name == "CheckpointFunctionBackward"

    @property
    def is_compiled(self) -> bool:
        """Whether it is the backward of a compiled graph."""
        return type(self.checkpoint).__name__ == _COMPILED_NODE


def get_recomputation() -> Recomputation | None:
    """The checkpoint that is running its function again, if one is."""
    for pack, unpack in _get_saved_tensors_hooks():
        if _is_defined_in("_recomputation_hook", unpack):
            frame = _get_free_variable(inspect.unwrap(pack), "target_frame_ref")
            return Recomputation(frame and frame(), pack)
    node = _get_current_node()
    return (
        Recomputation(node, _get_graph_task_id()) if isinstance(node, BackwardCFunction) else None
    )


def _get_saved_tensors_hooks() -> list[tuple[Any, Any]]:
    """All pairs of pack and unpack hook, innermost first. PyTorch exposes only the innermost."""
    pairs = []
    try:
        while (pair := _get_top_hooks(True)) is not None:
            _pop_hooks()
            pairs.append(pair)
    finally:
        for pair in reversed(pairs):
            _push_hooks(*pair)
    return pairs


def _is_defined_in(class_name: str, function: Any) -> bool:
    return getattr(function, "__qualname__", "").partition(".")[0] == class_name


def _get_free_variable(function: Any, name: str) -> Any:
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    return cells[name].cell_contents if name in cells else None


def is_backward_intercepted() -> bool:
    """In a backward: whether autograd records it, or a dispatch mode intercepts it."""
    return torch.is_grad_enabled() or _count_dispatch_modes() > 0


def is_forward_ad_active() -> bool:
    return bool(_forward_ad_state["_current_level"] >= 0)


def are_operators_intercepted() -> bool:
    """Whether a dispatch mode, transform or tracer is active, which raw kernels would bypass."""
    return bool(
        _count_dispatch_modes()
        or is_func_transform_active()
        or is_jit_tracing()
        or _forward_ad_state["_current_level"] >= 0
    )


def get_raw_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without its Python wrapper, which only serves `torch.func` transforms."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def is_function_of(node: Any, package: str) -> bool:
    """Whether `node` of the autograd graph belongs to an `autograd.Function` of `package`."""
    return getattr(node, "_forward_cls", object).__module__.startswith(f"{package}.")


def get_input_shapes(node: Any) -> list[torch.Size]:
    """The shapes of the differentiable inputs of the operation that made `node`."""
    edges = [(child, index) for child, index in node.next_functions if child is not None]
    return [torch.Size(child._input_metadata[index].shape) for child, index in edges]


def get_mean_divisor(node: Any) -> torch.Tensor | int | str | None:
    """For a reduction to a scalar, the count of its mean, or "sum". None for any other node."""
    reduction = {"Mean": 1, "Sum": 2}.get(node.name().partition("Backward")[0])
    reduction = getattr(node, "_saved_reduction", reduction)
    if not reduction or math.prod(node._input_metadata[0].shape) != 1:
        return None
    if reduction == 2:
        return "sum"
    if not hasattr(node, "_raw_saved_total_weight"):
        return get_input_shapes(node)[0].numel()
    # Unpacking through a hook could make a checkpoint recompute.
    return None if node._raw_saved_total_weight.unpack_hook else node._saved_total_weight.detach()
