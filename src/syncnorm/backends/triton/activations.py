"""`syncnorm.backends.activations` in Triton. `where` keeps a NaN that `maximum` would drop."""

import triton
import triton.language as tl

from syncnorm.backends import activations

IDENTITY = tl.constexpr(activations.IDENTITY)
RELU = tl.constexpr(activations.RELU)
RELU6 = tl.constexpr(activations.RELU6)
LEAKY_RELU = tl.constexpr(activations.LEAKY_RELU)
SILU = tl.constexpr(activations.SILU)
HARDSWISH = tl.constexpr(activations.HARDSWISH)
GELU = tl.constexpr(activations.GELU)
GELU_TANH = tl.constexpr(activations.GELU_TANH)
MISH = tl.constexpr(activations.MISH)
GELU_LINEAR = tl.constexpr(activations.GELU_LINEAR)
GELU_CUBIC = tl.constexpr(activations.GELU_CUBIC)
NORMAL_PEAK = tl.constexpr(activations.NORMAL_PEAK)


@triton.jit
def activate(
    z: tl.tensor, grad: tl.tensor, slope: tl.tensor, KIND: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The value at `z`, and the gradient at `z` given the output's gradient `grad`.

    A kernel uses one of the two, and the compiler removes the other.
    """
    if KIND == RELU:
        value = tl.where(z < 0, 0.0, z)
        grad = tl.where(z <= 0, 0.0, grad)
    elif KIND == RELU6:
        value = tl.where(z < 0, 0.0, tl.where(z > 6, 6.0, z))
        grad = tl.where((z <= 0) | (z >= 6), 0.0, grad)
    elif KIND == LEAKY_RELU:
        value = tl.where(z > 0, z, z * slope)
        grad = tl.where(z > 0, grad, grad * slope)
    elif KIND == SILU:
        gate = _sigmoid(z)
        value = z * gate
        grad = grad * gate * (1 + z * (1 - gate))
    elif KIND == HARDSWISH:
        value = z * tl.where(z < -3, 0.0, tl.where(z > 3, 1.0, (z + 3) / 6))
        grad = tl.where(z <= -3, 0.0, tl.where(z < 3, grad * (z / 3 + 0.5), grad))
    elif KIND == GELU:
        gate = 0.5 + 0.5 * tl.erf(z * 0.5**0.5)
        value = z * gate
        grad = grad * (gate + z * NORMAL_PEAK * tl.exp(z * z * -0.5))
    elif KIND == GELU_TANH:
        gate = _sigmoid(z * (z * z * GELU_CUBIC + GELU_LINEAR))
        value = z * gate
        grad = grad * gate * (1 + z * (1 - gate) * (z * z * 3 * GELU_CUBIC + GELU_LINEAR))
    elif KIND == MISH:
        # With s = sigmoid(z) and u = s (2 - s), tanh(softplus(z)) is u / (2 - u).
        s = _sigmoid(z)
        u = s * (2 - s)
        gate = u / (2 - u)
        value = z * gate
        grad = grad * (gate + z * s * (1 - gate * gate))
    else:
        tl.static_assert(KIND == IDENTITY, "the Triton kernels have no activation of this kind")
        value = z
    return value, grad


@triton.jit
def _sigmoid(z: tl.tensor) -> tl.tensor:
    return 1 / (1 + tl.exp(-z))
