"""The classes of converted layers, and the interception of norm functions in a custom forward."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.nn import functional as F
from torch.nn.modules.lazy import LazyModuleMixin
from torch.overrides import TorchFunctionMode

from syncnorm.backends.interface import Running
from syncnorm.backends.operands import Operands
from syncnorm.conversion.fused_forwards import (
    get_timm_activation,
    has_timm_forward,
    replay_decision,
)
from syncnorm.errors import SyncNormError
from syncnorm.nn import classes
from syncnorm.nn.batch_norm import StandsInForTorch, SyncBatchNorm, SyncBatchNormBase
from syncnorm.nn.classes import ClassParts, make_class_factory
from syncnorm.nn.layer import (
    SyncLayer,
    as_base_tensor,
    forward_with_activation,
    get_replica,
    is_wrapping_subclass,
    through_subclass,
)
from syncnorm.nn.sample_norms import SyncGroupNorm, SyncInstanceNorm, SyncInstanceNormBase
from syncnorm.ops import masks
from syncnorm.ops.pipeline import normalize
from syncnorm.torch_internals.autograd import is_jit_tracing
from syncnorm.torch_internals.modules import BatchNormBase, InstanceNormBase

# For PyTorch's base class of each kind of norm: what is mixed in, and our public class.
_SYNCHRONIZED: dict[Any, tuple[type[SyncLayer], type]] = {
    BatchNormBase: (StandsInForTorch, SyncBatchNorm),
    nn.GroupNorm: (SyncGroupNorm, SyncGroupNorm),
    InstanceNormBase: (SyncInstanceNormBase, SyncInstanceNorm),
}
_STOCK_FORWARDS = [
    *(cls.forward for cls in (*_SYNCHRONIZED, nn.SyncBatchNorm)),
    *(mixin.forward for mixin, _ in _SYNCHRONIZED.values()),
]


class NormCall(NamedTuple):
    """The arguments of `F.batch_norm`, which the other functions are translated to."""

    input: Tensor
    running_mean: Tensor | None = None
    running_var: Tensor | None = None
    weight: Tensor | None = None
    bias: Tensor | None = None
    training: bool = False  # whether the statistics are those of the input
    momentum: float = 0.1
    eps: float = 1e-5
    num_groups: int | None = None


_AFFINE, _RUNNING = ("weight", "bias"), ("running_mean", "running_var")
_OPTIONS = ("training", "momentum", "eps")
_BUILTIN_ORDER = ("input", *_AFFINE, *_RUNNING, *_OPTIONS)
_GROUP_ORDER = ("input", "num_groups", *_AFFINE, "eps")
# For each function: the kind of norm that it computes, and the order of its arguments.
_FUNCTIONS: dict[Any, tuple[str, tuple[str, ...]]] = {
    F.batch_norm: ("batch norm", NormCall._fields),
    torch.batch_norm: ("batch norm", _BUILTIN_ORDER),
    torch.ops.aten.batch_norm: ("batch norm", _BUILTIN_ORDER),
    torch.ops.aten.batch_norm.default: ("batch norm", _BUILTIN_ORDER),  # in exported graphs
    F.instance_norm: ("instance norm", NormCall._fields),
    torch.instance_norm: ("instance norm", _BUILTIN_ORDER),
    torch.ops.aten.instance_norm: ("instance norm", _BUILTIN_ORDER),
    torch.ops.aten.instance_norm.default: ("instance norm", _BUILTIN_ORDER),
    F.group_norm: ("group norm", _GROUP_ORDER),
    torch.group_norm: ("group norm", _GROUP_ORDER),
    torch.ops.aten.group_norm: ("group norm", _GROUP_ORDER),
    torch.ops.aten.group_norm.default: ("group norm", _GROUP_ORDER),
}


class Interceptor(TorchFunctionMode):
    """While it is open, `handler(call, *context)` runs in place of one kind of norm function.

    It never catches syncnorm's own calls. A mode is closed while it handles a function, and the
    pipeline shows itself to open modes as one function.
    """

    def __init__(self, kind: str, handler: Callable[..., Tensor], *context: Any) -> None:
        super().__init__()
        self.kind, self.handler, self.context = kind, handler, context
        self.intercepted_training_call = False

    def should_intercept(self, call: NormCall) -> bool:
        """If not, PyTorch's own function runs."""
        return True

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for function, (kind, order) in _FUNCTIONS.items():  # Dynamo cannot hash every `func`
            if func is function and kind == self.kind:
                arguments = {**dict(zip(order, args, strict=False)), **kwargs}
                arguments.setdefault(
                    "training", arguments.get("use_input_stats", kind != "batch norm")
                )
                call = NormCall(**{k: v for k, v in arguments.items() if k in NormCall._fields})
                if not self.should_intercept(call):
                    break
                self.intercepted_training_call = self.intercepted_training_call or call.training
                if is_wrapping_subclass(call.input):
                    return through_subclass(_call_handler, call.input, call[1:], self)
                return _call_handler(call.input, call[1:], self)
        return func(*args, **kwargs)


def _call_handler(x: Tensor, others: tuple[Any, ...], interceptor: Interceptor) -> Tensor:
    return interceptor.handler(NormCall(as_base_tensor(x), *others), *interceptor.context)


class TorchSyncBatchNorm(nn.SyncBatchNorm):
    """A base class whose only purpose is to make a layer an instance of `nn.SyncBatchNorm`.

    It skips the constructor of `nn.SyncBatchNorm`, which sets `process_group` before ours can.
    """

    __init__ = BatchNormBase.__init__


class _OverTorchSyncBatchNorm(StandsInForTorch, TorchSyncBatchNorm):
    """Comes between a subclass of `nn.SyncBatchNorm` and that class's GPU-only forward."""


class _FallbackProperty:
    """One of our properties, unless the user's layer has an attribute or child of that name."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, layer: Any, owner: type) -> Any:
        if layer is None:
            return self
        try:
            return nn.Module.__getattr__(layer, self._name)
        except AttributeError:
            return getattr(SyncBatchNorm, self._name).__get__(layer)


def has_own_forward(original: type) -> bool:
    """Whether a norm class has another forward than PyTorch's or ours."""
    return original.forward not in _STOCK_FORWARDS  # type: ignore[attr-defined]


@make_class_factory
def get_converted_class(original: type) -> ClassParts:
    """The class that `convert` gives to a norm of class `original`."""
    mixin, _ = _get_synchronized_classes(original)
    return _describe_converted_class(original, mixin, get_converted_class)


@make_class_factory
def get_implicitly_converted_class(original: type) -> ClassParts:
    """Like `get_converted_class`, but `patch` does not make it a subclass of `nn.SyncBatchNorm`."""
    return _describe_converted_class(original, SyncBatchNormBase, get_implicitly_converted_class)


def _get_synchronized_classes(original: type) -> tuple[type[SyncLayer], type]:
    return next(pair for base, pair in _SYNCHRONIZED.items() if issubclass(original, base))


def _describe_converted_class(
    original: Any, mixin: type[SyncLayer], factory: classes.ClassFactory
) -> ClassParts:
    namespace: dict[str, Any] = {
        "__doc__": f"A `{original.__name__}` that `syncnorm.convert` has synchronized.",
    }
    for name in ("activation", "statistics"):
        if hasattr(mixin, name) and not hasattr(original, name):
            namespace[name] = _FallbackProperty(name)
    if has_own_forward(original):
        namespace["forward"] = _wrap_own_forward(original)
    if issubclass(original, LazyModuleMixin):
        namespace["initialize_parameters"] = _initialize_lazily
        if original.cls_to_become is not None:
            namespace["cls_to_become"] = factory(original.cls_to_become)

    bases: tuple[type, ...] = (original, mixin)
    if original is nn.SyncBatchNorm:  # DDP refuses a CPU model that holds an instance of it
        bases = (SyncBatchNorm,)
    elif issubclass(original, nn.SyncBatchNorm):
        bases = (original, _OverTorchSyncBatchNorm)
    elif original in _SYNCHRONIZED:
        bases = (mixin,)
    _, public = _get_synchronized_classes(original)
    name = f"Sync{original.__name__.removeprefix('Sync')}"
    return ClassParts(name, bases, namespace, instance_of=public)


def _initialize_lazily(layer: Any, input: Tensor, *others: Any, **options: Any) -> None:
    """PyTorch's lazy layers take the input only, and no mask or residual."""
    if has_own_forward(layer._original_class):
        layer._original_class.initialize_parameters(layer, input, *others, **options)
    else:
        layer._original_class.initialize_parameters(layer, input)


def _wrap_own_forward(original: Any) -> Callable[..., Any]:
    """Wrap a subclass's own forward, so that its calls to the norm are synchronized."""
    own_forward, is_timm = original.forward, has_timm_forward(original)

    @functools.wraps(own_forward, assigned=("__name__", "__doc__"), updated=())
    def forward(self: SyncLayer, *arguments: Any, **options: Any) -> Any:
        context = self._sync_context
        if is_timm and (y := _run_timm_forward(self, *arguments, **options)) is not None:
            return y
        splits_samples = context.norm.splits_samples
        is_local = not (
            splits_samples
            or self.training
            or (self.sync_in_eval and self.running_mean is None)
            or masks.may_have_mask(context)
        )
        if is_local and (is_compiling() or is_jit_tracing()):
            return own_forward(self, *arguments, **options)
        if splits_samples or not self.training or self.num_batches_tracked is None:
            with Interceptor(self._kind, _normalize_call, self, None):
                return own_forward(self, *arguments, **options)

        # The subclass counts the batch itself, before anyone knows whether the running update will
        # be skipped. So the pipeline counts its updates apart, and without any the count is undone.
        counter: Any = self.num_batches_tracked
        before, updates = counter.clone(), torch.zeros_like(counter)
        interceptor, finished = Interceptor(self._kind, _normalize_call, self, updates), False
        try:
            with interceptor:
                y = own_forward(self, *arguments, **options)
            finished = True
            return y
        finally:
            if interceptor.intercepted_training_call or not finished:
                counter = self.num_batches_tracked
                counter.copy_(torch.where(updates > 0, counter, before))

    return forward


def _run_timm_forward(
    layer: SyncLayer, x: Any, mask: Tensor | None = None, residual: Tensor | None = None
) -> Tensor | None:
    """timm's `act(drop(norm(x)))` without the cost of intercepting.

    None for a call that must go through timm's own forward.
    """
    if type(x) is not Tensor:
        return None
    is_fused = layer._sync_context.history.fused == "timm"
    if is_fused and (activation := replay_decision(layer, get_timm_activation(layer))):
        return forward_with_activation(layer, x, activation, mask, residual)
    if mask is not None or residual is not None or x.dim() != 4:
        return None  # timm's forward raises its own error
    y: Tensor = layer.act(layer.drop(SyncLayer.forward(layer, x)))  # type: ignore[operator]
    return y


def _normalize_call(call: NormCall, layer: Any, updates: Tensor | None) -> Tensor:
    context = layer._sync_context
    x, mean, var, weight, bias, use_input_stats, momentum, eps, groups = call
    if groups is not None and groups != layer.num_groups:
        error_message = (
            f"its forward asks for {groups} groups, but `num_groups` is {layer.num_groups}"
        )
        raise SyncNormError(context.format_error(f"{error_message}. Make them agree"))
    in_eval = context.norm.splits_samples or (layer.sync_in_eval and mean is None)
    pooled = bool(use_input_stats) and (layer.training or in_eval)
    running = None
    # In eval mode on batch statistics, nothing is stored.
    if mean is not None and var is not None and (pooled or not use_input_stats):
        running = Running(mean, var, updates if pooled else None, momentum)
        if pooled and context.modes.deferred is not None:
            _check_can_accumulate(layer, running)
    operands = Operands(x, weight, bias, None, None, context.activation)
    return normalize(
        context, operands, running, eps, pooled, layer._check_buffers, get_replica(layer)
    )


def _check_can_accumulate(layer: Any, running: Running) -> None:
    """`accumulating` updates the layer's own buffers, by the layer's own momentum."""
    own_buffers = running.mean is layer.running_mean and running.var is layer.running_var
    if not own_buffers or layer.momentum not in (None, running.momentum):
        error_message = (
            "`accumulating` updates `running_mean` and `running_var` by `momentum`, but its "
            "forward passes other ones to the norm"
        )
        raise SyncNormError(
            layer._sync_context.format_error(f"{error_message}. Leave this layer out of the block")
        )
