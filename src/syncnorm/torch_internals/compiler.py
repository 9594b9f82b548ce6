"""The state of `torch.compile` and `torch.export`, and ways to pass values through them."""

import contextlib
import itertools
import sys
import traceback
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointPolicy

# PyTorch 2.16 lacks this flag, and does not need it.
_HAS_EXPORT_FLAG = hasattr(torch.compiler, "_is_exporting_flag")
# PyTorch 2.11's Dynamo cannot take the id of a group, and guards on each group by itself.
_GUARDS_GROUPS = torch.__version__.startswith("2.11.")


def is_exporting() -> bool:
    """Under PyTorch 2.11's Dynamo, the public `is_exporting` is true for `torch.compile` too."""
    if _HAS_EXPORT_FLAG:
        return bool(torch.compiler._is_exporting_flag)  # type: ignore[attr-defined, unused-ignore]
    return torch.compiler.is_exporting()


def assume_constant_result[Function: Callable[..., Any]](function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, which would import Dynamo with syncnorm."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def unwrap_dynamo_proxy(value: Any) -> Any:
    """Unwrap the proxy of a group or mesh that Dynamo may pass to a constant-result function."""
    return value.real_obj if type(value).__name__ == "FakeScriptObject" else value


def get_group_id(group: Any) -> int | None:
    """As an argument of a constant-result function, this guards the graph on the group or mesh.

    PyTorch 2.11 tells meshes apart only by equality. So a graph that is given another mesh of the
    same ranks goes on exchanging over the groups of the first.
    """
    return None if group is None or _GUARDS_GROUPS else id(group)


class TracedFrame(NamedTuple):
    code: CodeType
    line: int
    module_depth: int  # how many traced module calls are open in it or around it


def get_traced_frames() -> list[TracedFrame]:
    """Each function that Dynamo is tracing on this thread, innermost first."""
    tracing = getattr(sys.modules.get("torch._dynamo.symbolic_convert"), "tls", None)
    root = getattr(tracing, "current_tx", None)
    frames, translator = [], root and root.output.current_tx
    while translator is not None:
        depth = len(translator.nn_module_stack)
        frames.append(TracedFrame(translator.f_code, translator.lineno, depth))
        translator = getattr(translator, "parent", None)
    return frames


def create_untraced_property(getter: Callable[[Any], Any]) -> property:
    """A property that compiled code evaluates on each call, as an input of its graph.

    Dynamo traces into a getter written in Python, but not into a built-in one. It would still
    compile the frames below that one while it fetches the inputs, so it is turned off there.
    """

    class Getter(dict[Any, Any]):
        __missing__ = staticmethod(torch.compiler.disable(getter))

    return property(Getter().__getitem__)


def is_reading_graph_inputs() -> bool:
    """Whether compiled code evaluates such a property as an input, and not in a guard."""
    for frame, _ in traceback.walk_stack(None):
        if frame.f_globals.get("__name__") == "torch._dynamo.eval_frame" and frame.f_back:
            # This is the wrapper that disables Dynamo. Its caller has evaluated the property.
            return any(name.startswith("__compiled_fn") for name in frame.f_back.f_code.co_names)
    return False


def mark_static_address(tensor: Tensor) -> None:
    """Make a CUDA graph use `tensor` itself. Otherwise it would change a copy, which is lost."""
    torch._dynamo.mark_static_address(tensor, guard=False)  # the attribute imports Dynamo lazily


def functional_all_gather(tensor: Tensor, size: int, group_name: str) -> Tensor:
    """All ranks' tensors, joined along the first dimension, in operators that can be compiled."""
    ops = torch.ops._c10d_functional
    gathered: Tensor = ops.wait_tensor(ops.all_gather_into_tensor(tensor, size, group_name))
    return gathered


def functional_all_reduce(tensor: Tensor, group_name: str) -> Tensor:
    """The sum of all ranks' tensors, in operators that can be compiled."""
    ops = torch.ops._c10d_functional
    total: Tensor = ops.wait_tensor(ops.all_reduce(tensor, "sum", group_name))
    return total


@contextlib.contextmanager
def disable_recomputation() -> Iterator[None]:
    """Make a compiled graph save the results of the operators that are traced in this block.

    A checkpoint marks all of its operators for recomputation, and offers no way to exempt one
    from the inside. So this overwrites the marks on the nodes of the graph.
    """
    tracing = sys.modules.get("torch.fx.experimental.proxy_tensor")
    mode = tracing and tracing.get_proxy_mode()
    nodes = mode.tracer.graph.nodes if mode else []
    before = len(nodes)
    yield
    for node in itertools.islice(reversed(nodes), len(nodes) - before):
        was_marked = node.meta.pop("recompute", None) is not None
        if was_marked and isinstance(node.meta.get("val"), Tensor):
            node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
