"""One training step on the user's device, compared with the reference before any kernel is used."""

import contextlib
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from syncnorm.backends.activations import RELU, Activation
from syncnorm.backends.interface import NormConfig, Running
from syncnorm.backends.operands import Operands
from syncnorm.backends.reference import ReferenceBackend
from syncnorm.backends.triton.launches import KernelError
from syncnorm.backends.triton.prepared import TritonNorm

# Two blocks of channels and several tiles for each split, the last ones only partly filled.
_SHAPE, _SPLIT_COUNT = (400, 36), 3
_RANK_COUNT, _TAG, _EPS, _MOMENTUM, _TOLERANCE = 2, 2**35 + 1, 0.01, 0.3, 1e-3
_RESULT_NAMES = "output", "grad_x", "grad_weight", "grad_bias", "running_mean", "running_var"


def find_error(device: torch.device) -> str | None:
    """Return why the kernels cannot be used on the current `device`, or None if they can."""
    # NumPy's generator leaves PyTorch's random state as it is.
    generator = np.random.default_rng(0)
    shapes = *[_SHAPE] * 2, *[_SHAPE[1:]] * 4
    inputs = [torch.from_numpy(generator.random(shape, np.float32) + 0.5) for shape in shapes]
    try:
        with _allow_host_waits(), torch.no_grad():
            actual = [result.cpu() for result in _run_kernels(*(t.to(device) for t in inputs))]
            expected = _run_reference(*inputs)
    except torch.OutOfMemoryError:
        raise
    except KernelError as error:
        return str(error)
    except Exception as error:  # a driver or a launcher can fail in any way
        return f"the Triton kernels could not be launched ({type(error).__name__}: {error})"
    for name, result, reference in zip(_RESULT_NAMES, actual, expected, strict=True):
        if not torch.allclose(result, reference, _TOLERANCE, _TOLERANCE):
            return f"the Triton kernels gave a wrong {name} in their self-test"
    return None


def _run_kernels(
    x: Tensor, grad: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, var: Tensor
) -> tuple[Tensor, ...]:
    """One step on ranks that all hold the same data."""
    tensors, running = (x, weight, bias, None, None), Running(mean, var, None, _MOMENTUM)
    config = NormConfig(_EPS, message_count=_RANK_COUNT)
    norm = TritonNorm(
        Operands(*tensors, Activation(RELU)), running, config, split_count=_SPLIT_COUNT
    )
    messages = norm.reduce(tensors, _TAG, False).repeat(_RANK_COUNT, 1)
    y, _, state = norm.apply(tensors, messages, running, True, None, True)
    assert state is not None
    message, grad_weight, grad_bias, grad = norm.reduce_gradients(tensors, grad, state, _TAG)
    assert grad_weight is not None and grad_bias is not None
    grad_x, _ = norm.compute_input_gradient(
        tensors, grad, state, message * _RANK_COUNT, _TAG * _RANK_COUNT, None
    )
    return y, grad_x, grad_weight, grad_bias, mean, var


def _run_reference(
    x: Tensor, grad: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, var: Tensor
) -> tuple[Tensor, ...]:
    backend, operands = ReferenceBackend(), Operands(x, weight, bias, activation=Activation(RELU))
    messages = backend.compute_moments(operands, _TAG, False).repeat(_RANK_COUNT, 1)
    statistics = backend.merge_moments(messages, _EPS, Running(mean, var, None, _MOMENTUM), None)
    message, grad_weight, grad_bias = backend.reduce_gradients(operands, grad, statistics, _TAG)
    assert grad_weight is not None and grad_bias is not None
    grad_x, _ = backend.compute_input_gradient(
        operands, grad, statistics, statistics, message.repeat(_RANK_COUNT, 1), None
    )
    return backend.normalize(operands, statistics), grad_x, grad_weight, grad_bias, mean, var


@contextlib.contextmanager
def _allow_host_waits() -> Iterator[None]:
    """A program that makes PyTorch raise when the host waits must not fail the self-test."""
    if mode := torch.cuda.get_sync_debug_mode():
        torch.cuda.set_sync_debug_mode(0)
    try:
        yield
    finally:
        if mode:
            torch.cuda.set_sync_debug_mode(mode)
