"""From the `activation=` argument to what kernels take, and back to a module."""

from typing import Any, NamedTuple

from torch import nn

from syncnorm.backends import activations as kinds
from syncnorm.backends.activations import NO_ACTIVATION, Activation


class _Fusable(NamedTuple):
    kind: int
    module: type[nn.Module]
    options: dict[str, Any] = {}  # noqa: RUF012  # arguments of the module that select this kind


_FUSABLE = {
    "relu": _Fusable(kinds.RELU, nn.ReLU),
    "relu6": _Fusable(kinds.RELU6, nn.ReLU6),
    "leaky_relu": _Fusable(kinds.LEAKY_RELU, nn.LeakyReLU),
    "silu": _Fusable(kinds.SILU, nn.SiLU),
    "swish": _Fusable(kinds.SILU, nn.SiLU),
    "hardswish": _Fusable(kinds.HARDSWISH, nn.Hardswish),
    "gelu": _Fusable(kinds.GELU, nn.GELU, {"approximate": "none"}),
    "gelu_tanh": _Fusable(kinds.GELU_TANH, nn.GELU, {"approximate": "tanh"}),
    "mish": _Fusable(kinds.MISH, nn.Mish),
}
# Of two names for one kind, the first is used.
_NAMES = {kinds.IDENTITY: None, **{each.kind: name for name, each in reversed(_FUSABLE.items())}}
ACTIVATION_CLASSES = {each.module: Activation(each.kind) for each in _FUSABLE.values()}
_GELU_VARIANTS = {"none": Activation(kinds.GELU), "tanh": Activation(kinds.GELU_TANH)}


def get_activation(module: Any) -> Activation | None:
    """What `module` computes, if a kernel can run it. A subclass may differ, so it gives None."""
    cls = type(module)
    if cls not in ACTIVATION_CLASSES or "forward" in module.__dict__:
        return None
    if cls is nn.LeakyReLU:
        return Activation(kinds.LEAKY_RELU, float(module.negative_slope))
    if cls is nn.GELU:
        return _GELU_VARIANTS.get(module.approximate)
    if cls is nn.ReLU6 and (module.min_val, module.max_val) != (0, 6):
        return None
    return ACTIVATION_CLASSES[cls]


def parse_activation(value: str | nn.Module | None) -> Activation:
    if value is None:
        return NO_ACTIVATION
    named = _FUSABLE.get(value) if isinstance(value, str) else None
    activation = get_activation(named.module(**named.options) if named else value)
    if activation is None:
        modules = dict.fromkeys(f"nn.{each.module.__name__}()" for each in _FUSABLE.values())
        raise ValueError(
            f"Cannot fuse the activation {value!r}. Use one of {list(_FUSABLE)}, or one of "
            f"{', '.join(modules)}. Apply any other after the layer."
        )
    return activation


def get_activation_name(activation: Activation) -> str | None:
    return _NAMES[activation.kind]


def create_activation_module(activation: Activation) -> nn.Module:
    name = get_activation_name(activation)
    if name is None:
        return nn.Identity()
    if name == "leaky_relu":
        return nn.LeakyReLU(activation.slope)
    return _FUSABLE[name].module(**_FUSABLE[name].options)
