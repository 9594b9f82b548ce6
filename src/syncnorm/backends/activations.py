"""The activations that kernels can fuse, and their definitions in PyTorch operators."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

IDENTITY, RELU, RELU6, LEAKY_RELU, SILU, HARDSWISH, GELU, GELU_TANH, MISH = range(9)

# GELU's approximation is z * sigmoid(GELU_LINEAR * z + GELU_CUBIC * z^3).
GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
GELU_CUBIC = 0.044715 * GELU_LINEAR
NORMAL_PEAK = 1 / math.sqrt(2 * math.pi)  # the standard normal density at zero


class Activation(NamedTuple):
    """One of the kinds above. Only LEAKY_RELU reads `slope`.

    `saves_output` is for RELU after a residual, without a mask. Backward then reads the derivative
    from the output, as `nn.ReLU` does, so the output is saved instead of the residual.
    """

    kind: int = IDENTITY
    slope: float = 0.0
    saves_output: bool = False


NO_ACTIVATION = Activation()


class _Definition(NamedTuple):
    value: Callable[[Tensor, float], Tensor]  # of z and the slope
    gradient: Callable[[Tensor, Tensor, float], Tensor]  # of the output's gradient, z and the slope


def _compute_silu_gradient(grad: Tensor, z: Tensor, slope: float) -> Tensor:
    sigmoid = z.sigmoid()
    return grad * sigmoid * (1 + z * (1 - sigmoid))


def _compute_gelu_gradient(grad: Tensor, z: Tensor, slope: float) -> Tensor:
    return grad * (0.5 + 0.5 * torch.erf(z * 0.5**0.5) + z * NORMAL_PEAK * torch.exp(-0.5 * z * z))


def _compute_gelu_tanh_gradient(grad: Tensor, z: Tensor, slope: float) -> Tensor:
    sigmoid = (z * (GELU_LINEAR + GELU_CUBIC * z * z)).sigmoid()
    return grad * sigmoid * (1 + z * (1 - sigmoid) * (GELU_LINEAR + 3 * GELU_CUBIC * z * z))


def _compute_mish_gradient(grad: Tensor, z: Tensor, slope: float) -> Tensor:
    tanh = z.exp().log1p().tanh()
    return grad * (tanh + z * z.sigmoid() * (1 - tanh * tanh))


_DEFINITIONS = {
    IDENTITY: _Definition(lambda z, _: z, lambda grad, z, _: grad),
    RELU: _Definition(lambda z, _: F.relu(z), lambda grad, z, _: torch.where(z <= 0, 0, grad)),
    RELU6: _Definition(
        lambda z, _: F.relu6(z), lambda grad, z, _: torch.where((z <= 0) | (z >= 6), 0, grad)
    ),
    LEAKY_RELU: _Definition(
        lambda z, slope: F.leaky_relu(z, slope),
        lambda grad, z, slope: torch.where(z > 0, grad, grad * slope),
    ),
    SILU: _Definition(lambda z, _: F.silu(z), _compute_silu_gradient),
    HARDSWISH: _Definition(
        lambda z, _: F.hardswish(z),
        lambda grad, z, _: torch.where(z <= -3, 0, torch.where(z < 3, grad * (z / 3 + 0.5), grad)),
    ),
    GELU: _Definition(lambda z, _: F.gelu(z), _compute_gelu_gradient),
    GELU_TANH: _Definition(lambda z, _: F.gelu(z, approximate="tanh"), _compute_gelu_tanh_gradient),
    MISH: _Definition(lambda z, _: F.mish(z), _compute_mish_gradient),
}


def activate(z: Tensor, activation: Activation) -> Tensor:
    return _DEFINITIONS[activation.kind].value(z, activation.slope)


def compute_activation_gradient(grad: Tensor, z: Tensor, activation: Activation) -> Tensor:
    """The gradient at `z`, from the gradient at `activate(z)`."""
    return _DEFINITIONS[activation.kind].gradient(grad, z, activation.slope)
