"""What all synchronized layers have in common."""

from collections.abc import Callable
from typing import Any, ClassVar, NoReturn, Self

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.overrides import handle_torch_function, has_torch_function

from syncnorm.backends.activations import Activation
from syncnorm.backends.interface import Running
from syncnorm.backends.operands import Operands
from syncnorm.errors import SyncNormError
from syncnorm.nn.activations import get_activation_name
from syncnorm.nn.classes import hide_from_fx
from syncnorm.nn.context import ModuleContext
from syncnorm.nn.portable import Portable, Reduced
from syncnorm.nn.replacement import watch_for_lost_activations
from syncnorm.nn.unsynchronized import reduce_portable_layer
from syncnorm.ops import validation
from syncnorm.ops.norms import Norm
from syncnorm.ops.pipeline import normalize
from syncnorm.ops.replicas import Replica, get_current_replica
from syncnorm.torch_internals.autograd import is_jit_tracing
from syncnorm.torch_internals.tensors import has_memory
from syncnorm.transports.lookup import check_group

RUNNING_BUFFERS = ("running_mean", "running_var", "num_batches_tracked")

# Weight, bias, running statistics, and whether the call pools over ranks.
State = tuple[Tensor | None, Tensor | None, Running | None, bool]


class SyncLayer(Portable):
    """A mixin for one of PyTorch's norm classes, which supplies parameters and buffers.

    A subclass names its `_kind`, and gives `_create_norm`, `_get_state` and `_check_shape`.
    """

    _kind: ClassVar[str]
    _norm_options: ClassVar[tuple[str, ...]] = ()  # the attributes that `_create_norm` reads
    _sync_context: ModuleContext
    _replica: Replica | None = None
    eps: float

    def forward(
        self, input: Tensor, mask: Tensor | None = None, residual: Tensor | None = None
    ) -> Tensor:
        """Normalize `input`.

        The output may be changed in place. A rank with empty input gets gradients of zero for
        weight and bias, not None. A tensor subclass sees the layer as one function, and the output
        has its class. A tensor whose storage was freed, or whose shape has changed by the time of
        backward, is an error; a saved-tensor hook may return another dtype, layout or class.

        With a DTensor as input, the placements decide who pools, in one exchange each way for each
        dimension of the mesh:

        - `Partial` input is added up first, and comes out replicated. Placements other than that,
          `Shard` and `Replicate` are errors. Batch norm without running statistics pools in eval
          mode too. Unless the input is a DTensor, no other tensor may be one.
        - The layer's group is ignored if it lies within the mesh, and is pooled with as well if
          it shares only this rank with the mesh. Any other group is an error.
        - The gradients of weight and bias are added up over the mesh, so averaging them again
          changes nothing. Running statistics are whole, which takes an exchange even where the
          output needs none. Sharded buffers are gathered at each call, so replicate them.
        - Shards may be uneven or empty. They need the sizes of `torch.chunk` only where their
          offset matters: for channel shards, for slicing an unsharded mask or residual, and on
          batch shards for ghost batches and instance norm's running statistics.
        - Inside `local`, a shard is normalized alone, and a group norm whose groups span shards
          raises. `Partial` input and sharded parameters or buffers still need all ranks.
        - `recalibrate` needs buffers that are not DTensors, and input that is sharded by batch or
          position on every dimension of the mesh. `statistics="neighbor"` takes no channel shards,
          and `ghost_batch` no group outside the mesh.
        - Under `torch.compile` each layer has its own graph. With ghost batches, or instance norm's
          running statistics on batch shards, so has each batch size.

        Args:
            input: Shaped (N, C, ...), in any memory layout. Contiguous and channels-last input is
                not copied, and the output keeps its layout. The gradient may have another.
            mask: True or 1 for real values. Shaped like `input` without its channels, or
                broadcastable to it with one channel. Padding enters no statistic, comes out as
                zero and gets a zero gradient. A mask that is not boolean is checked, which waits
                for its device. One that fits both the first and the last dimensions raises.
            residual: Added before the activation, with PyTorch's broadcasting and type promotion.
        """
        if type(input) is not Tensor and has_torch_function((input,)):
            return through_subclass(_forward, input, self, mask, residual)
        return _forward(input, self, mask, residual)

    @property
    def process_group(self) -> Any:
        """The ranks that this layer pools over, or None for the default group."""
        return self._sync_context.group

    @process_group.setter
    def process_group(self, group: Any) -> None:
        check_group(group)
        self._sync_context.group = group

    @property
    def activation(self) -> str | None:
        """The name of its `activation` argument, or of the one that `fuse=True` fused with it."""
        return (
            get_activation_name(self._sync_context.activation)
            or self._sync_context.history.fused_activation
        )

    @property
    def skipped_updates(self) -> int:
        """How many running updates this process has skipped for non-finite statistics."""
        return self._sync_context.error_counts.skipped_updates

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self._sync_context.history.frozen is not None:
            self._sync_context.history.training, self.training = mode, False
        return self

    def reset_parameters(self) -> None:
        if hasattr(self, "reset_running_stats"):
            self.reset_running_stats()  # type: ignore[operator]
        for parameter, initialize in ((self.weight, nn.init.ones_), (self.bias, nn.init.zeros_)):
            if isinstance(parameter, Tensor):
                initialize(parameter)

    def extra_repr(self) -> str:
        activation, text = self._sync_context.activation, super().extra_repr()
        return (
            f"{text}, activation={get_activation_name(activation)!r}" if activation.kind else text
        )

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._norm_options and "_sync_context" in vars(self):
            self._update_norm(**{name: value})  # raises for a bad value, before it is stored
        super().__setattr__(name, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if self._sync_context.activation.kind:
            watch_for_lost_activations()
        self._update_norm()

    def _reduce_portable(self) -> Reduced | None:
        return reduce_portable_layer(self)

    def __prepare_scriptable__(self) -> NoReturn:
        reason = "TorchScript cannot compile a synchronized layer"
        advice = "Script `syncnorm.revert(copy.deepcopy(model))` instead"
        raise SyncNormError(self._sync_context.format_error(f"{reason}. {advice}"))

    _create_norm: Callable[..., Norm]  # takes the `_norm_options` by name, and checks them

    def _get_state(self) -> State:
        raise NotImplementedError

    def _check_shape(self, x: Tensor, per_channel: Tensor | None) -> None:
        """`per_channel` is a parameter or buffer: pruning shrinks those, and not `num_features`."""
        raise NotImplementedError

    def _attach(self, context: ModuleContext) -> None:
        """The last step of both construction and conversion."""
        self._sync_context = context
        if context.activation.kind:
            watch_for_lost_activations()
        self._update_norm()
        hide_from_fx(self)
        self._upcast_buffers()

    def _update_norm(self, **changed: Any) -> None:
        options = {option: getattr(self, option) for option in self._norm_options}
        self._sync_context.norm = self._create_norm(**{**options, **changed})

    def _check_call(self, operands: Operands, running: Running | None) -> None:
        x, compiling = operands.x, is_compiling()
        self._check_buffers(operands, running)
        if compiling or not is_jit_tracing():  # comparing sizes would fix them in the trace
            self._check_shape(x, operands.weight if running is None else running.mean)
        if not compiling:
            history = self._sync_context.history  # a fused block passes a residual by itself
            has_only_input = operands.mask is None and (
                operands.residual is None or bool(history.fused)
            )
            history.input_dims.add(x.dim() if has_only_input else 0)

    def _check_buffers(self, operands: Operands, running: Running | None) -> None:
        """Undo a cast of the buffers that did not go through `Module.to`."""
        if running is not None and (
            running.mean.dtype not in validation.RUNNING_DTYPES
            or running.var.dtype not in validation.RUNNING_DTYPES
            or (running.counter is not None and running.counter.dtype != torch.int64)
        ):
            self._upcast_buffers()

    def _upcast_buffers(self) -> None:
        for name, buffer in self.named_buffers(recurse=False):
            dtype = _get_buffer_dtype(name, buffer.dtype)
            if dtype != buffer.dtype:
                buffer.data = buffer.data.to(dtype)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        names = {id(buffer): name for name, buffer in self.named_buffers(recurse=False)}

        def apply_without_downcast(tensor: Tensor) -> Tensor:
            result = fn(tensor)
            dtype = _get_buffer_dtype(names.get(id(tensor), ""), result.dtype)
            if dtype == result.dtype:
                return result
            return tensor.to(dtype).to(result.device)  # from the original: nothing is rounded

        return super()._apply(apply_without_downcast, recurse)

    def _load_from_state_dict(self, *arguments: Any, **options: Any) -> None:
        super()._load_from_state_dict(*arguments, **options)
        self._upcast_buffers()  # `assign=True` brings the checkpoint's dtype


def is_wrapping_subclass(input: Any) -> bool:
    return type(input) is not Tensor and has_torch_function((input,))


def through_subclass(function: Callable[..., Tensor], input: Tensor, *others: Any) -> Tensor:
    """Let a tensor subclass see the call as one function, so that it wraps the result once."""
    result: Tensor = handle_torch_function(function, (input,), input, *others)
    return result


def as_base_tensor(tensor: Any) -> Any:
    """A subclass that only adds Python behavior, as a base `Tensor` over the same memory."""
    if type(tensor) is Tensor or not isinstance(tensor, Tensor) or is_compiling():
        return tensor
    return tensor.as_subclass(Tensor) if has_memory(tensor) else tensor


def forward_with_activation(
    layer: SyncLayer,
    x: Tensor,
    activation: Activation,
    mask: Tensor | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """Call a layer that was built without an activation. `x` is a base `Tensor`."""
    return _forward(x, layer, mask, residual, activation)


def _forward(
    x: Tensor,
    layer: SyncLayer,
    mask: Tensor | None,
    residual: Tensor | None,
    activation: Activation | None = None,
) -> Tensor:
    context = layer._sync_context
    weight, bias, running, pooled = layer._get_state()
    if type(x) is not Tensor or mask is not None or residual is not None:
        x, mask, residual = as_base_tensor(x), as_base_tensor(mask), as_base_tensor(residual)
    operands = Operands(x, weight, bias, residual, mask, activation or context.activation)
    replica = get_replica(layer) if pooled else None
    return normalize(context, operands, running, layer.eps, pooled, layer._check_call, replica)


def get_replica(layer: SyncLayer) -> Replica | None:
    """A replica may reach the original layer, through a Python list or a bound method."""
    return layer._replica or (
        None if layer._sync_context.norm.splits_samples else get_current_replica()
    )


def _get_buffer_dtype(name: str, dtype: torch.dtype) -> torch.dtype:
    """The dtype that a buffer should have instead of `dtype`."""
    if name not in RUNNING_BUFFERS:
        return dtype
    if name == "num_batches_tracked":
        return torch.int64
    return dtype if dtype in validation.RUNNING_DTYPES else torch.float32
