"""The fused activations on vectors. Comparisons are written so that NaN passes through.

Each returns its value at `z`, and the gradient at `z` given the output's gradient `grad`. A loop
uses one of the two, and the compiler removes the other. The file ends with the sigmoid and the
normal distribution, which are exact to a few rounding errors.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from syncnorm.backends import activations as kinds
from syncnorm.backends.activations import GELU_CUBIC, GELU_LINEAR, NORMAL_PEAK
from syncnorm.backends.numba.vectors import (
    absolute,
    clamp,
    evaluate_polynomial,
    fma,
    is_double,
    shift_to_exponent,
    where,
)
from syncnorm.numba_support.compiling import inlined

ANY = -1  # the loop reads the activation kind from its job at run time

Pair = tuple[Any, Any]


@inlined
def _relu(z: Any, grad: Any, slope: float) -> Pair:
    return where(z < 0, 0, z), where(z <= 0, 0, grad)


@inlined
def _relu6(z: Any, grad: Any, slope: float) -> Pair:
    return clamp(z, 0.0, 6.0), where(z <= 0, 0, where(z >= 6, 0, grad))


@inlined
def _leaky_relu(z: Any, grad: Any, slope: float) -> Pair:
    return where(z > 0, z, z * slope), where(z > 0, grad, grad * slope)


@inlined
def _silu(z: Any, grad: Any, slope: float) -> Pair:
    gate = sigmoid(z)
    return z * gate, grad * gate * fma(z, 1 - gate, 1)


@inlined
def _hardswish(z: Any, grad: Any, slope: float) -> Pair:
    value = z * (clamp(z + 3, 0.0, 6.0) * (1 / 6))
    return value, where(z <= -3, 0, where(z < 3, grad * fma(z, 1 / 3, 0.5), grad))


@inlined
def _gelu(z: Any, grad: Any, slope: float) -> Pair:
    gate, density = compute_normal_cdf_and_pdf(z)
    return z * gate, grad * fma(z, density, gate)


@inlined
def _gelu_tanh(z: Any, grad: Any, slope: float) -> Pair:
    gate = sigmoid(z * fma(z * z, GELU_CUBIC, GELU_LINEAR))
    return z * gate, grad * gate * fma(z * (1 - gate), fma(z * z, 3 * GELU_CUBIC, GELU_LINEAR), 1)


@inlined
def _mish(z: Any, grad: Any, slope: float) -> Pair:
    # With s = sigmoid(z) and u = s (2 - s), tanh(softplus(z)) is u / (2 - u).
    s = sigmoid(z)
    u = s * (2 - s)
    gate = u / (2 - u)
    return z * gate, grad * fma(z * s, 1 - gate * gate, gate)


DEFINITIONS = {
    kinds.RELU: _relu,
    kinds.RELU6: _relu6,
    kinds.LEAKY_RELU: _leaky_relu,
    kinds.SILU: _silu,
    kinds.HARDSWISH: _hardswish,
    kinds.GELU: _gelu,
    kinds.GELU_TANH: _gelu_tanh,
    kinds.MISH: _mish,
}
# For these, storing the gradient takes less time than computing it again.
COSTLY = (kinds.SILU, kinds.GELU, kinds.GELU_TANH, kinds.MISH)


@functools.cache
def get_activation_function(kind: int) -> Callable[[int, Any, Any, float], Pair]:
    """A function of (the job's kind, z, grad, slope) that serves `kind`, which may be ANY."""
    function = _apply_unknown
    for each, definition in DEFINITIONS.items():
        if kind in (each, ANY):
            function = _create_dispatch(each, definition, function)
    return function


def _create_dispatch(handled_kind: int, definition: Any, otherwise: Any) -> Any:
    @inlined
    def dispatch(kind: int, z: Any, grad: Any, slope: float) -> Pair:
        return (
            definition(z, grad, slope) if kind == handled_kind else otherwise(kind, z, grad, slope)
        )

    return dispatch


@inlined
def _apply_unknown(kind: int, z: Any, grad: Any, slope: float) -> Pair:
    """Never reached, because `loops.select_variant` raises for a kind that has no definition."""
    return z * math.nan, z * math.nan


_LOG2_E = math.log2(math.e)
# ln 2 in two parts. The first has so few digits that its product with an exponent is exact.
_LN2_HIGH, _LN2_LOW = 0.693359375, -2.1219444005469058e-4
# r coth(r / 2) as a series in r^2: twice the Bernoulli numbers over their factorials.
_COTH_DOUBLE = (2.0, 1 / 6, -1 / 360, 1 / 15120, -1 / 604800, 1 / 23950080, -691 / 653837184000)
_COTH_SINGLE = _COTH_DOUBLE[:3]


def _fit_tail(degree: int, farthest: float) -> tuple[float, ...]:
    """The polynomial p with P(Z > a) = exp(-a^2 / 2) t p(t - 1/2), where t = 4 / (4 + a)."""

    def evaluate_tail(shifted: float) -> float:
        t = shifted + 0.5
        a = 4 / t - 4
        return math.erfc(a * 0.5**0.5) / 2 * math.exp(a * a / 2) / t

    domain = (4 / (4 + farthest) - 0.5, 0.5)
    fitted = np.polynomial.Chebyshev.interpolate(np.vectorize(evaluate_tail), degree, domain)
    return tuple(map(float, fitted.convert(kind=np.polynomial.Polynomial).coef))


# Farther out than this, the tail is too small for the dtype.
_TAIL_DOUBLE, _TAIL_SINGLE = _fit_tail(20, 37.0), _fit_tail(8, 13.0)


@inlined
def sigmoid(z: Any) -> Any:
    numerator, denominator, power = _compute_exp_fraction(z)
    return numerator / fma(denominator, power, numerator)


@inlined
def compute_normal_cdf_and_pdf(z: Any) -> tuple[Any, Any]:
    """The standard normal distribution function, and the density."""
    numerator, denominator, power = _compute_exp_fraction(z * z * -0.5)
    gaussian = numerator / (denominator * power)
    t = 4 / (absolute(z) + 4)
    fit = (
        evaluate_polynomial(t - 0.5, _TAIL_DOUBLE)
        if is_double(z)
        else evaluate_polynomial(t - 0.5, _TAIL_SINGLE)
    )
    tail = gaussian * t * fit
    return where(z < 0, tail, 1 - tail), gaussian * NORMAL_PEAK


@inlined
def _compute_exp_fraction(z: Any) -> tuple[Any, Any, Any]:
    """e^z as a numerator and two factors of a denominator, so that the sigmoid divides once.

    With z = r - k ln 2 and c = r coth(r / 2), e^z is (c + r) / (2^k (c - r)). The series of c is
    short. At the lowest z, 2^k is infinite and the fraction is zero.
    """
    if is_double(z):
        z, rounder = clamp(z, -710.0, 700.0), 1.5 * 2.0**52 + 1023
    else:
        z, rounder = clamp(z, -89.0, 80.0), 1.5 * 2.0**23 + 127
    # Adding `rounder` drops the fraction, and leaves k plus the exponent bias in the low bits.
    biased = fma(z, -_LOG2_E, rounder)
    k = biased - rounder
    r = fma(k, _LN2_LOW, fma(k, _LN2_HIGH, z))
    c = (
        evaluate_polynomial(r * r, _COTH_DOUBLE)
        if is_double(z)
        else evaluate_polynomial(r * r, _COTH_SINGLE)
    )
    return c + r, c - r, shift_to_exponent(biased)
