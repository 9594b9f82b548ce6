"""The Triton kernels as a `Backend`, with `aten` as the fallback."""

import contextlib
import math
import threading
from collections.abc import Callable, Iterator
from typing import override

import torch
import triton
from torch import Tensor

from syncnorm.backends import reference
from syncnorm.backends.aten import AtenBackend
from syncnorm.backends.interface import NormConfig, PreparedNorm, Running
from syncnorm.backends.operands import DTYPES, TENSORS, Operands
from syncnorm.backends.triton import forward, launches, self_test
from syncnorm.backends.triton.launches import KernelError, Problem
from syncnorm.backends.triton.prepared import TritonNorm, align_operands, align_tensor
from syncnorm.errors import SyncNormError
from syncnorm.messages import HEADER_SIZE

_ANY_TAG = -1
_NO_OPERANDS = (None,) * (TENSORS + 1)  # nor an output
_NO_MESSAGES = None, 0
_NO_RUNNING: tuple[Tensor | float | None, ...] = None, None, None, 0, 0.0

_self_test_errors: dict[int, str | None] = {}  # for each device that has run the self-test
_self_test_lock = threading.Lock()


def load(
    device: torch.device, dtype: torch.dtype, on_failure: Callable[[str], None]
) -> "TritonBackend":
    if device.type != "cuda" or not isinstance(forward.normalize, triton.JITFunction):
        raise SyncNormError("the Triton kernels need a CUDA device, and TRITON_INTERPRET unset")
    if dtype not in DTYPES:
        raise SyncNormError(f"the Triton kernels take {list(DTYPES)}")
    return TritonBackend(on_failure)


class TritonBackend(AtenBackend):
    """Accumulates in float32 (float64 for float64 input), and merges the splits in float64.

    Both backends read and write the same vectors, so `aten` can take over at any step of a call.
    It does so after a failure, and for a few rare cases that have no kernel.

    Args:
        on_failure: Gets the reason why a kernel does not compile or fails the self-test. It may
            raise.
    """

    name = "triton"

    def __init__(self, on_failure: Callable[[str], None]) -> None:
        self._on_failure = on_failure

    @contextlib.contextmanager
    def _use_kernels(self, tensor: Tensor, sample_count: int = 1) -> Iterator[bool]:
        """Make the tensor's device current, and yield whether the kernels may run on it.

        A `KernelError` is reported and ends the block. The self-test reads its results on the host,
        so it cannot run while a graph is being captured.
        """
        index = tensor.get_device()
        with torch.cuda.device(index):
            if index not in _self_test_errors and not torch.cuda.is_current_stream_capturing():
                with _self_test_lock:
                    if index not in _self_test_errors:
                        _self_test_errors[index] = self_test.find_error(tensor.device)
            if error := _self_test_errors.get(index):
                self._on_failure(error)
            try:
                is_tested = index in _self_test_errors and not error
                yield is_tested and 0 < sample_count <= launches.MAX_SAMPLES
            except KernelError as kernel_error:
                self._on_failure(str(kernel_error))

    def _use_kernels_for(self, operands: Operands) -> contextlib.AbstractContextManager[bool]:
        return self._use_kernels(operands.x, len(operands.x) if operands.per_sample else 1)

    @override
    def prepare(
        self, operands: Operands, running: Running | None, config: NormConfig
    ) -> PreparedNorm | None:
        with self._use_kernels_for(operands) as is_usable:
            # The kernels do not average samples into running statistics.
            if is_usable and not (operands.per_sample and running is not None):
                return TritonNorm(operands, running, config)
        return None

    @override
    def compute_moments(self, operands: Operands, tag: int, without_grad: bool) -> Tensor:
        with self._use_kernels_for(operands) as is_usable:
            if is_usable:
                x, mask = operands.x, operands.mask
                samples = x.shape[: int(operands.per_sample)]
                message = x.new_empty((*samples, HEADER_SIZE + 2 * x.shape[1]), dtype=torch.float64)
                launch = launches.prepare_moments(_describe_operands(operands))
                launch.call(align_tensor(x), align_tensor(mask), message, tag, int(without_grad))
                return message
        return super().compute_moments(operands, tag, without_grad)

    @override
    def merge_moments(
        self, gathered: Tensor, eps: float, running: Running | None, error_counts: Tensor | None
    ) -> Tensor:
        in_place = running is None or (running.mean.is_contiguous() and running.var.is_contiguous())
        with self._use_kernels(gathered) as is_usable:
            if is_usable and in_place and gathered.dim() == 2:
                statistics, running_arguments = gathered.new_empty(gathered.shape[1]), _NO_RUNNING
                if running is not None:
                    momentum = math.nan if running.momentum is None else float(running.momentum)
                    running_arguments = *running[:3], 1, momentum
                launch = launches.prepare_normalize(
                    _describe_empty_input(statistics),
                    forward.FROM_MESSAGES.value,
                    float(eps),
                    launches.get_running_dtypes(running),
                    len(gathered),
                )
                messages = gathered, len(gathered)
                launch.call(*_NO_OPERANDS, statistics, *messages, *running_arguments, error_counts)
                return statistics
        return super().merge_moments(gathered, eps, running, error_counts)

    @override
    def convert_running_statistics(self, mean: Tensor, var: Tensor, eps: float) -> Tensor:
        with self._use_kernels(mean) as is_usable:
            if is_usable:
                statistics = mean.new_empty(HEADER_SIZE + 2 * len(mean), dtype=torch.float64)
                problem, dtypes = _describe_empty_input(statistics), (mean.dtype, var.dtype)
                source = forward.FROM_RUNNING.value
                launch = launches.prepare_normalize(problem, source, float(eps), dtypes)
                running = mean.contiguous(), var.contiguous(), *_NO_RUNNING[2:]
                launch.call(*_NO_OPERANDS, statistics, *_NO_MESSAGES, *running, None)
                return statistics
        return super().convert_running_statistics(mean, var, eps)

    @override
    def normalize(self, operands: Operands, statistics: Tensor) -> Tensor:
        with self._use_kernels_for(operands) as is_usable:
            if is_usable:
                y, source = torch.empty_like(operands.x), forward.FROM_STATE.value
                launch = launches.prepare_normalize(_describe_operands(operands), source)
                launch.call(
                    *_get_tensors(operands), y, statistics, *_NO_MESSAGES, *_NO_RUNNING, None
                )
                return y
        return super().normalize(operands, statistics)

    @override
    def reduce_gradients(
        self, operands: Operands, grad: Tensor, statistics: Tensor, tag: int
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        with self._use_kernels_for(operands) as is_usable:
            if is_usable:
                tensors, message = _get_tensors(operands), torch.empty_like(statistics)
                grad_weight, grad_bias = (
                    None if parameter is None else torch.empty_like(parameter)
                    for parameter in tensors[1:3]
                )
                results = message, grad_weight, grad_bias
                launch = launches.prepare_gradient_sums(_describe_operands(operands))
                launch.call(*tensors, align_tensor(grad), statistics, *results, None, tag)
                return results
        return super().reduce_gradients(operands, grad, statistics, tag)

    @override
    def compute_input_gradient(
        self,
        operands: Operands,
        grad: Tensor,
        statistics: Tensor,
        source: Tensor,
        gathered: Tensor | None,
        error_counts: Tensor | None,
    ) -> tuple[Tensor, Tensor | None]:
        with self._use_kernels_for(operands) as is_usable:
            if is_usable:
                has_source = gathered is not None and source is not statistics
                launch = launches.prepare_input_gradient(
                    _describe_operands(operands), gathered is not None, has_source
                )
                message = None if gathered is None else gathered.contiguous()
                if gathered is not None and (len(gathered) > 1 or operands.per_sample):
                    # A program reads one message, and the tag of one sample.
                    message, error_counts = (
                        reference.sum_checked_messages(gathered, error_counts),
                        None,
                    )
                grad_x = torch.empty_like(operands.x)
                results = grad_x, None if operands.residual is None else torch.empty_like(grad_x)
                inputs = *_get_tensors(operands), align_tensor(grad), statistics, source, message
                launch.call(*inputs, *results, _ANY_TAG, error_counts)
                return results
        return super().compute_input_gradient(
            operands, grad, statistics, source, gathered, error_counts
        )


def _describe_operands(operands: Operands) -> Problem:
    """Only a prepared norm gets the output in place of the residual."""
    activation = operands.activation._replace(saves_output=False)
    return launches.describe_operands(operands._replace(activation=activation))


def _describe_empty_input(statistics: Tensor) -> Problem:
    """On an input without values, `normalize` only computes the statistics."""
    return Problem(statistics.get_device(), (0, (len(statistics) - HEADER_SIZE) // 2, 1))


def _get_tensors(operands: Operands) -> tuple[Tensor | None, ...]:
    x, weight, bias, residual, mask = align_operands(operands[:TENSORS])
    weight, bias = (None if vector is None else vector.contiguous() for vector in (weight, bias))
    return x, weight, bias, residual, mask
