"""Normalize observations or rewards with running moments."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.compiler import disable, is_compiling

from syncnorm.errors import SyncNormError
from syncnorm.messages import get_float64_device
from syncnorm.migrations import upgrade_running_norm
from syncnorm.nn.classes import hide_from_fx
from syncnorm.nn.portable import Portable, Reduced
from syncnorm.ops.recomputation import NotRecorded
from syncnorm.running.batch import check_mask_shape, convert_to_tensor, split_sample_shape
from syncnorm.running.moments import RunningMoments
from syncnorm.running.normalization import denormalize, list_feature_dims, normalize, reduce_norm
from syncnorm.running.validation import validate_clip, validate_eps, validate_flag
from syncnorm.torch_internals.autograd import is_in_backward, is_jit_tracing
from syncnorm.torch_internals.compiler import is_exporting

_NUMPY_TYPES = (np.ndarray, np.generic)


class RunningNorm(Portable):
    """`(x - mean) / sqrt(var + eps)`, after updating the moments with `x` in train mode.

    It takes a tensor or a NumPy array, and returns the same kind. The moments are constants to
    autograd. Narrow input is computed in float32, with the mean split in two floats so that a large
    one costs no digits. Integers are computed in float64, and come out in the default dtype.

    Activation checkpointing updates once, and recomputes with the moments of the first forward.
    Inside `syncnorm.DataParallel` it sees the whole batch; in `nn.DataParallel` an update raises.

    Args:
        shape: The shape of one sample.
        process_group: The ranks that share the moments. None is the default group at each call.
        eps: Added to the variance. Where the sum is zero, values are not scaled.
        clip: Limit the output to plus or minus this.
        center: Subtract the mean. Rewards are often only scaled.
        sync: If false, calls only accumulate, and the moments change at `sync()`.
        feature_dim: See `RunningMoments`.
        per_feature: See `RunningMoments`. A missing value stays missing in the output.
        half_life: See `RunningMoments`.
        device: The device of the buffers.
    """

    _portable = False

    def __init__(
        self,
        shape: int | tuple[int, ...] = (),
        process_group: Any = None,
        *,
        eps: float = 1e-8,
        clip: float | None = None,
        center: bool = True,
        sync: bool = True,
        feature_dim: int | None = None,
        per_feature: bool = False,
        half_life: float | None = None,
        device: Any = None,
    ) -> None:
        super().__init__()
        self.eps, self.clip = validate_eps(eps), validate_clip(clip)
        self.center, self.syncs = validate_flag("center", center), validate_flag("sync", sync)
        self.moments = RunningMoments(
            shape,
            process_group,
            feature_dim=feature_dim,
            per_feature=per_feature,
            half_life=half_life,
            device=device,
        )
        hide_from_fx(self)

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """Samples where `mask` is false or 0 enter no statistic, and come out as zero."""
        if not torch.jit.is_scripting():
            return self._run_eager_forward(x, mask)
        if self.training:
            # This call makes TorchScript compile `inverse`. `jit.export` would make `jit.trace`
            # script it too.
            self.inverse(x)
            raise RuntimeError("A scripted RunningNorm cannot update its moments. Call `eval()`.")
        return self._normalize(x, mask, self.moments.running_mean, self.moments.running_var)

    def inverse(self, y: Tensor) -> Tensor:
        """The values that normalize to `y`, apart from clipping. This never updates."""
        if not torch.jit.is_scripting():
            return self._run_eager_inverse(y)
        return self._denormalize(y, self.moments.running_mean, self.moments.running_var)

    def sync(self) -> None:
        """Merge what every rank has accumulated."""
        self.moments.sync()

    def extra_repr(self) -> str:
        return f"eps={self.eps}, clip={self.clip}, center={self.center}, sync={self.syncs}"

    # TorchScript compiles the next three methods.

    def _normalize(self, x: Tensor, mask: Tensor | None, mean: Tensor, var: Tensor) -> Tensor:
        upcast, dims = _upcast(x), self._get_feature_dims(x, mean)
        return _cast_like(
            x, normalize(upcast, mean, var, mask, dims, self.eps, self.clip, self.center)
        )

    def _denormalize(self, y: Tensor, mean: Tensor, var: Tensor) -> Tensor:
        upcast, dims = _upcast(y), self._get_feature_dims(y, mean)
        return _cast_like(y, denormalize(upcast, mean, var, dims, self.eps, self.center))

    def _get_feature_dims(self, x: Tensor, mean: Tensor) -> list[int]:
        dims = list_feature_dims(mean.dim(), self.moments.feature_dim)
        if torch.jit.is_scripting():
            may_differ = mean.numel() > 1  # trailing ones in the shape match any size
            for index in range(len(dims) - 1, -1, -1):
                may_differ = may_differ and mean.size(index) == 1
                if x.size(dims[index]) != mean.size(index) and not may_differ:
                    raise ValueError(f"RunningNorm has shape {mean.shape}, but got {x.shape}.")
        return dims

    @torch.jit.unused
    def _run_eager_forward(self, x: Any, mask: Any) -> Any:
        tensor, mask = self._validate_input(x, mask)
        mean, var = self._update_moments(tensor, mask) if self.training else self._read_moments()
        y = self._normalize(tensor, mask, mean, var)
        return y.numpy() if isinstance(x, _NUMPY_TYPES) else y

    @torch.jit.unused
    def _run_eager_inverse(self, y: Any) -> Any:
        x = self._denormalize(self._validate_input(y, None)[0], *self._read_moments())
        return x.numpy() if isinstance(y, _NUMPY_TYPES) else x

    def _validate_input(self, values: object, flags: object) -> tuple[Tensor, Tensor | None]:
        moments, x = self.moments, self._convert_input(values, "values")
        mask = None if flags is None else self._convert_input(flags, "mask")
        if is_compiling() or not is_jit_tracing():  # under `jit.trace`, sizes are traced values
            leading, trailing = split_sample_shape(
                moments._sync_context, moments.shape, moments.feature_dim, x
            )
            if mask is not None:
                check_mask_shape(moments._sync_context, leading + trailing, mask)
        return x, mask

    def _convert_input(self, value: object, argument_name: str) -> Tensor:
        if isinstance(value, _NUMPY_TYPES):
            tensor = convert_to_tensor(self.moments._sync_context, value, argument_name)
            # Integers were converted to float64, but their output has the default dtype.
            is_integer = value.dtype.kind in "iu" and value.dtype != np.uint64
            return torch.from_numpy(np.array(value, np.int64)) if is_integer else tensor
        if not isinstance(value, Tensor) or value.is_complex():
            actual = value.dtype if isinstance(value, Tensor) else type(value).__name__
            reason = f"RunningNorm takes real tensors and NumPy arrays, but got {actual}"
            raise TypeError(self.moments._sync_context.format_error(reason))
        return value

    def _update_moments(self, x: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
        if self.moments._sync_context.modes.local or x.is_meta:
            return self._read_moments()
        if is_exporting() or is_jit_tracing():
            reason = "a traced graph cannot update running moments. Export in eval mode"
            raise SyncNormError(self.moments._sync_context.format_error(reason))
        if is_compiling():  # the graph gets copies, which no later update can change
            return disable(RunningNorm._update_moments)(self, x, mask)
        if not is_in_backward():  # checkpointing runs the forward again there
            self.moments.update(x, mask, self.syncs)
        return self._read_moments()

    def _read_moments(self) -> tuple[Tensor, Tensor]:
        moments = self.moments
        if not (is_compiling() or is_jit_tracing()):
            return self._replay_moments(moments._copy_mean_and_var())
        if moments.running_mean.dtype == moments.running_var.dtype == torch.float64:
            return moments.running_mean, moments.running_var
        if is_exporting() or is_jit_tracing():
            reason = "its buffers were cast. Call it once before tracing, which undoes that"
            raise SyncNormError(moments._sync_context.format_error(reason))
        return disable(RunningNorm._read_moments)(self)

    def _replay_moments(self, current: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        """In a checkpoint's recomputation the moments of its forward, and otherwise `current`."""
        try:
            return self.moments._state.checkpointed_moments.remember(current, otherwise=current)
        except NotRecorded:
            if not self.training:
                return current
        reason = (
            "a checkpoint recomputes a call whose forward was not recorded, so its moments are "
            "unknown. Call the RunningNorm outside the checkpoint"
        )
        raise SyncNormError(self.moments._sync_context.format_error(reason))

    def _reduce_portable(self) -> Reduced | None:
        # A pickle of the user's subclass needs syncnorm anyway.
        return reduce_norm(self) if self._portable and type(self) is RunningNorm else None

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(upgrade_running_norm(state))


# TorchScript compiles these functions too.


def _upcast(x: Tensor) -> Tensor:
    if x.is_floating_point():
        return x if x.dtype == torch.float64 else x.float()
    if not torch.jit.is_scripting():
        x = x.to(get_float64_device(x.device))
    return x.double()


def _cast_like(value: Tensor, result: Tensor) -> Tensor:
    dtype = value.dtype if value.is_floating_point() else torch.empty(0).dtype  # the default
    result = result if result.dtype == dtype else result.to(dtype)
    return result if result.device == value.device else result.to(value.device)
