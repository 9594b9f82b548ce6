"""The arithmetic of `RunningNorm`, and the `torch.fx` graph of it that a portable pickle holds.

PyTorch has no class that updates running moments, so that graph has fixed ones and raises in train
mode. `convert` turns it back into a `RunningNorm`.
"""

import functools
from typing import Any

import torch
from torch import Tensor, fx, nn

from syncnorm.nn.portable import Reduced

NORM_OPTIONS = ("eps", "clip", "center", "syncs")
VECTOR_ATTRIBUTES = {"running_mean": "mean", "running_var": "var"}  # by the name of the buffer
_FLOAT32_BITS = 24  # of the mantissa
# It avoids the package's import name, which a portable pickle must not contain.
_TRAIN_MODE_ERROR = (
    "A RunningNorm from a reverted or portable pickle cannot update its moments in train mode. "
    "Call `eval()` on it to keep them fixed, or pass the model to SyncNorm's `convert`."
)

# TorchScript compiles the next five functions, and torch.fx traces `normalize` and `denormalize`,
# so these branch on options only. Their `x` is float32 or float64, perhaps on another device.


def normalize(
    x: Tensor,
    mean: Tensor,
    var: Tensor,
    mask: Tensor | None,
    dims: list[int],
    eps: float,
    clip: float | None,
    center: bool,
) -> Tensor:
    """`dims` are the dimensions of `x` that the moments have."""
    last = [i - len(dims) for i in range(len(dims))]
    y = x if dims == last else x.movedim(dims, last)
    if center:
        rounded, remainder = _split_mean(mean, x)
        y = (y - rounded) - remainder
    y = y / _compute_std(var, eps, x)
    if clip is not None:
        y = y.clamp(-clip, clip)
    if mask is not None:
        is_valid = mask.to(x.device) != 0
        for _ in dims:
            is_valid = is_valid.unsqueeze(-1)
        y = torch.where(is_valid, y, 0.0)
    return y if dims == last else y.movedim(last, dims)


def denormalize(
    y: Tensor, mean: Tensor, var: Tensor, dims: list[int], eps: float, center: bool
) -> Tensor:
    last = [i - len(dims) for i in range(len(dims))]
    x = (y if dims == last else y.movedim(dims, last)) * _compute_std(var, eps, y)
    if center:
        rounded, remainder = _split_mean(mean, y)
        x = (x + remainder) + rounded
    return x if dims == last else x.movedim(last, dims)


def list_feature_dims(ndim: int, feature_dim: int | None) -> list[int]:
    """The indices of the moments' `ndim` dimensions in an input."""
    start = -ndim if feature_dim is None else feature_dim
    return [start + i for i in range(ndim)]


def _split_mean(mean: Tensor, like: Tensor) -> tuple[Tensor, Tensor]:
    """The mean in the dtype of `like`, and its rounding error."""
    rounded = mean.to(like.dtype)
    return rounded.to(like.device), (mean - rounded).to(like.dtype).to(like.device)


def _compute_std(var: Tensor, eps: float, like: Tensor) -> Tensor:
    std = (var + eps).sqrt().to(like.dtype)
    return torch.where(std > 0, std, 1.0).to(like.device)


def reduce_norm(norm: Any) -> Reduced:
    """A `torch.fx.GraphModule` with the state dict and the eval-mode output of a `RunningNorm`."""
    # A copy of a GraphModule drops the buffers that its graph does not use, unless they belong to a
    # module that the graph calls. So the moments are an `Identity`, and the graph calls it.
    moments = norm.moments._export_fixed_moments(nn.Identity())
    moments.norm_options = {name: getattr(norm, name) for name in NORM_OPTIONS}
    moments.mode_probe = nn.AlphaDropout(1.0)  # Tools that adjust `nn.Dropout` ignore this class.
    for name in VECTOR_ATTRIBUTES:
        _add_backup(moments, name)
    root = nn.ModuleDict({"moments": moments}).train(norm.training)
    inverse = _ReducedObject(_reduce_graph(root, _build_graph(norm, is_inverse=True)))
    # Its options, its hooks and the user's attributes are kept.
    state = {k: v for k, v in norm.__getstate__().items() if k not in ("_portable", "__module__")}
    return _reduce_graph(root, _build_graph(norm, is_inverse=False), **state, inverse=inverse)


def _add_backup(moments: nn.Module, name: str) -> None:
    """Keep a buffer's float32 values as integers too, which `.half()` does not cast."""
    limit = torch.finfo(torch.float32).max
    mantissa, exponent = torch.frexp(moments.get_buffer(name).clamp(-limit, limit).float())
    parts = {"mantissa": (mantissa * 2**_FLOAT32_BITS).int(), "exponent": exponent - _FLOAT32_BITS}
    for part, values in parts.items():
        moments.register_buffer(f"{name}_{part}", values, persistent=False)


def _build_graph(norm: Any, is_inverse: bool) -> fx.Graph:
    """The graph of `norm.forward` in eval mode, or of `norm.inverse`.

    It is built from proxies, since `fx.symbolic_trace` patches `nn.Module` for all threads.
    """
    graph = fx.Graph()
    proxy: Any = functools.partial(fx.Proxy, tracer=fx.proxy.GraphAppendingTracer(graph))
    placeholder = graph.placeholder("x", Tensor)
    mask = None if is_inverse else proxy(graph.placeholder("mask", Tensor | None, None))
    x = proxy(graph.call_module("moments", (placeholder,)))

    def read_buffer(name: str) -> Any:
        # A GraphModule is traced again when it loads. Passing a buffer through a module keeps that
        # trace from turning the arithmetic on it into constants.
        return proxy(graph.call_module("moments", (graph.get_attr(f"moments.{name}"),)))

    def read_uncast_buffer(name: str) -> Any:
        values = read_buffer(name)
        backup = (
            read_buffer(f"{name}_mantissa").float() * 2.0 ** read_buffer(f"{name}_exponent").float()
        )
        overflowed = values.isinf() & backup.half().isinf()  # by `.half().float()` too
        return torch.where((backup.to(values) == values) | overflowed, backup, values)

    mean, var = map(read_uncast_buffer, VECTOR_ATTRIBUTES)
    upcast = x + torch.zeros_like(x, dtype=torch.float32)  # at least float32
    dims = list_feature_dims(len(norm.moments.shape), norm.moments.feature_dim)
    if is_inverse:
        y = denormalize(upcast, mean, var, dims, norm.eps, norm.center)
    else:
        # A graph cannot branch on `training`. This dropout returns 0 only in train mode.
        one = x.new_ones((), dtype=torch.float32, device="cpu")
        is_in_eval_mode = graph.call_module("moments.mode_probe", (one.node,))
        graph.call_function(torch._assert_async, (is_in_eval_mode, _TRAIN_MODE_ERROR))
        # A graph cannot branch on `mask is None`. This is 1 without a mask, and else the mask.
        flags = torch.clamp(x.new_ones(()), x.new_zeros(()), mask)
        y = normalize(upcast, mean, var, flags, dims, norm.eps, norm.clip, norm.center)
    result: Any = y.type_as(x.new_zeros(()) * 1.0)  # the dtype of x, or for integers the default
    graph.output(result.node)
    return graph


def _reduce_graph(root: nn.Module, graph: fx.Graph, **attributes: Any) -> Reduced:
    load, arguments = fx.GraphModule(root, graph, "FixedNorm").__reduce__()
    children = {**attributes.get("_modules", {}), **dict(root.named_children())}
    return load, arguments, {**attributes, "_modules": children}


class _ReducedObject:
    """Pickles as the object that a result of `__reduce__` describes."""

    def __init__(self, reduced: Reduced) -> None:
        self.reduced = reduced

    def __reduce__(self) -> Reduced:
        return self.reduced
