"""The forwards that `fuse=True` substitutes, and the table of the classes that they replace.

Each call decides whether to fuse, and all modules stay in the model. So a model can be edited,
hooked, sliced or folded, and a norm that no longer qualifies runs as a separate module.
"""

import ast
import contextlib
import functools
import hashlib
import inspect
import textwrap
from collections import OrderedDict
from collections.abc import Callable, Iterable
from itertools import pairwise
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from syncnorm.backends.activations import NO_ACTIVATION, RELU, Activation
from syncnorm.nn.activations import ACTIVATION_CLASSES, get_activation
from syncnorm.nn.layer import SyncLayer, forward_with_activation
from syncnorm.nn.sample_norms import SyncInstanceNormBase
from syncnorm.ops.recomputation import NotRecorded
from syncnorm.torch_internals.autograd import is_near_checkpoint
from syncnorm.torch_internals.modules import get_child_table, is_call_only_forward

_RELU_AFTER_RESIDUAL = Activation(RELU, saves_output=True)


class Pair(NamedTuple):
    """A norm, the activation module after it, and the optional modules between the two."""

    norm: Any
    following: Any
    between: tuple[Any, ...] = ()


def get_fusable_activation(norm: Any, following: Any, between: Any = ()) -> Activation | None:
    """The activation of `following`, if `norm` can compute it without calling either module."""
    if not isinstance(norm, SyncLayer) or norm._sync_context.activation.kind:
        return None
    forward = type(norm).forward
    if forward is not SyncLayer.forward and forward is not SyncInstanceNormBase.forward:
        return None
    activation = get_activation(following)
    if activation is None or not is_call_only_forward(norm, following):
        return None
    return activation if not between or _are_identities(between) else None


def get_timm_activation(norm: Any) -> Activation | None:
    """The same for timm's `BatchNormAct2d`, which computes `act(drop(norm(x)))` itself."""
    activation = get_activation(following := norm.act)
    if activation is None or not is_call_only_forward(following):
        return None
    return activation if _are_identities((norm.drop,)) else None


def _are_identities(modules: Iterable[Any]) -> bool:
    for module in modules:
        if module is not None and not (
            type(module) is nn.Identity and is_call_only_forward(module)
        ):
            return False
    return True


def replay_decision(norm: SyncLayer, activation: Activation | None) -> Activation | None:
    """`activation`, or during a checkpoint's recomputation the one of the original call.

    A checkpoint matches saved tensors by their order, and a separate activation saves one more.
    So a hook that is added or removed before backward must not change the decision.
    """
    if is_dynamo_compiling() or not torch.is_grad_enabled():
        return activation
    current = activation or NO_ACTIVATION
    try:
        original = norm._sync_context.records.fusions.remember(current, otherwise=current)
    except NotRecorded:
        return activation
    return original if original.kind else None


def _run_pair(norm: Any, x: Any, following: Any, between: Any = (), residual: Any = None) -> Any:
    """`following(between(norm(x)) + residual)`, in one call of `norm` if the result is equal."""
    if type(x) is Tensor and isinstance(norm, SyncLayer):
        activation = get_fusable_activation(norm, following, between)
        if isinstance(norm, SyncInstanceNormBase) and x.dim() == norm._get_no_batch_dim():
            activation = None
        if activation is not None and residual is not None:
            # `+=` keeps the dtype of `x`, and adds the residual at masked positions too.
            if (
                type(residual) is not Tensor
                or residual.dtype != x.dtype
                or residual.shape != x.shape
                or norm._sync_context.was_masked
            ):
                activation = None
            elif activation.kind == RELU:
                activation = _RELU_AFTER_RESIDUAL
        if not is_dynamo_compiling() and is_near_checkpoint():
            activation = replay_decision(norm, activation)
        if activation is not None:
            return forward_with_activation(norm, x, activation, None, residual)
    x = norm(x)
    for module in between:
        if module is not None:
            x = module(x)
    if residual is not None:
        x += residual
    return following(x)


def _forward_sequential(self: nn.Sequential, input: Any) -> Any:
    norm = None  # the previous module, if it is a norm that has not run yet
    for module in self:
        if norm is not None and type(module) in ACTIVATION_CLASSES:
            input, norm = _run_pair(norm, input, module), None
            continue
        if norm is not None:
            input, norm = norm(input), None
        if isinstance(module, SyncLayer):
            norm = module
        else:
            input = module(input)
    return input if norm is None else norm(input)


# The residual blocks call `downsample` before their last norm, fused or not. So the order of
# collectives does not depend on a hook that only one rank has.


def _forward_torchvision_basic(self: Any, x: Tensor) -> Any:
    relu, downsample = self.relu, self.downsample
    y = self.conv2(_run_pair(self.bn1, self.conv1(x), relu))
    return _run_pair(self.bn2, y, relu, (), x if downsample is None else downsample(x))


def _forward_torchvision_bottleneck(self: Any, x: Tensor) -> Any:
    relu, downsample = self.relu, self.downsample
    y = _run_pair(self.bn1, self.conv1(x), relu)
    y = self.conv3(_run_pair(self.bn2, self.conv2(y), relu))
    return _run_pair(self.bn3, y, relu, (), x if downsample is None else downsample(x))


def _forward_torchvision_resnet(self: Any, x: Tensor) -> Any:
    x = self.maxpool(_run_pair(self.bn1, self.conv1(x), self.relu))
    x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
    return self.fc(torch.flatten(self.avgpool(x), 1))


def _forward_layer_getter(self: Any, x: Any) -> Any:
    outputs, skip_next = OrderedDict(), False
    layers: list[tuple[str, Any]] = [*self.items(), ("", None)]
    for (name, module), (_, following) in pairwise(layers):
        if skip_next:  # it ran with the norm before it
            skip_next = False
        elif type(following) in ACTIVATION_CLASSES and name not in self.return_layers:
            x, skip_next = _run_pair(module, x, following), True
        else:
            x = module(x)
        if name in self.return_layers:
            outputs[self.return_layers[name]] = x
    return outputs


def _forward_timm_basic(self: Any, x: Tensor) -> Any:
    y = self.conv2(self.aa(_run_pair(self.bn1, self.conv1(x), self.act1, (self.drop_block,))))
    residual = x if self.downsample is None else self.downsample(x)
    return _run_pair(self.bn2, y, self.act2, (self.se, self.drop_path), residual)


def _forward_timm_bottleneck(self: Any, x: Tensor) -> Any:
    y = _run_pair(self.bn1, self.conv1(x), self.act1)
    y = self.conv3(self.aa(_run_pair(self.bn2, self.conv2(y), self.act2, (self.drop_block,))))
    residual = x if self.downsample is None else self.downsample(x)
    return _run_pair(self.bn3, y, self.act3, (self.se, self.drop_path), residual)


def _forward_timm_resnet(self: Any, x: Tensor) -> Any:
    if self.grad_checkpointing:
        return self._original_class.forward_features(self, x)
    x = self.maxpool(_run_pair(self.bn1, self.conv1(x), self.act1))
    return self.layer4(self.layer3(self.layer2(self.layer1(x))))


def _forward_ultralytics_conv(self: Any, x: Tensor) -> Any:
    if type(x) is Tensor and x.is_mps and self.training:
        x = x.contiguous()
    return _run_pair(self.bn, self.conv(x), self.act)


class FusedForward(NamedTuple):
    """A replacement for one method of a class."""

    function: Callable[..., Any]
    # For each norm: its name, its activation's name, and the names of the modules between them.
    # Empty for a container that runs its children in order.
    pair_names: tuple[str, ...] = ()
    method_name: str = "forward"

    def get_pairs(self, module: Any) -> list[Pair]:
        if self.pair_names:
            groups = (
                [getattr(module, name, None) for name in names.split()] for names in self.pair_names
            )
            return [Pair(norm, following, tuple(rest)) for norm, following, *rest in groups]
        returned = module.return_layers if self.function is _forward_layer_getter else ()
        neighbors = pairwise(get_child_table(module).items())
        return [Pair(norm, after) for (name, norm), (_, after) in neighbors if name not in returned]


# By `compute_source_digest` of the method that is replaced. So a version that differs in any
# statement runs unfused, and a subclass that inherits the method is fused.
_KNOWN_CLASSES = {
    # torchvision: BasicBlock, Bottleneck, the stem of ResNet, IntermediateLayerGetter
    "766d338b2c56459c": FusedForward(_forward_torchvision_basic, ("bn1 relu", "bn2 relu")),
    "c451e1327f3e1edf": FusedForward(
        _forward_torchvision_bottleneck, ("bn1 relu", "bn2 relu", "bn3 relu")
    ),
    "094af9633333e035": FusedForward(_forward_torchvision_resnet, ("bn1 relu",), "_forward_impl"),
    "ce9b7bc866c68b89": FusedForward(_forward_layer_getter),
    # timm: BasicBlock, Bottleneck, the stem of ResNet
    "3288850d8df1a42e": FusedForward(
        _forward_timm_basic, ("bn1 act1 drop_block", "bn2 act2 se drop_path")
    ),
    "6d54488cae3d17f7": FusedForward(
        _forward_timm_bottleneck, ("bn1 act1", "bn2 act2 drop_block", "bn3 act3 se drop_path")
    ),
    "02fe3f4021ce3b9f": FusedForward(_forward_timm_resnet, ("bn1 act1",), "forward_features"),
    # Ultralytics: Conv, without and with its statement for MPS devices
    "95b32096532e90d3": FusedForward(_forward_ultralytics_conv, ("bn act",)),
    "e7a0349c3bde2c24": FusedForward(_forward_ultralytics_conv, ("bn act",)),
}
_METHOD_NAMES = sorted({each.method_name for each in _KNOWN_CLASSES.values()})
_TIMM_NORM_DIGEST = "aa3a26c5bcdfcb0f"  # of `BatchNormAct2d.forward`


def find_fused_forward(cls: Any) -> FusedForward | None:
    """None unless `cls` has a method that this module can replace."""
    if cls.forward is nn.Sequential.forward:
        return FusedForward(_forward_sequential)
    for name in _METHOD_NAMES:
        known = _KNOWN_CLASSES.get(compute_source_digest(getattr(cls, name, None)))
        if known is not None and known.method_name == name:
            owner = next(base for base in cls.__mro__ if name in vars(base))
            return known if cls.forward is owner.forward else None
    return None


def has_timm_forward(cls: Any) -> bool:
    """Whether `cls` has the known version of the forward of timm's `BatchNormAct2d`."""
    return compute_source_digest(getattr(cls, "forward", None)) == _TIMM_NORM_DIGEST


def compute_source_digest(function: Any) -> str:
    """A hash of the parameter names and statements of `function`; "" if it has no source.

    Comments, docstrings, annotations and formatting do not affect it. A decorated function has the
    digest of its wrapper.
    """
    return _hash_source(function.__code__) if inspect.isfunction(function) else ""


@functools.cache
def _hash_source(code: CodeType) -> str:
    with contextlib.suppress(OSError, SyntaxError):
        definition = ast.parse(textwrap.dedent(inspect.getsource(code))).body[0]
        if isinstance(definition, ast.FunctionDef):
            parameters = [node.arg for node in ast.walk(definition.args) if type(node) is ast.arg]
            statements = [
                ast.unparse(node)
                for node in definition.body
                if not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant))
            ]
            return hashlib.sha256("\n".join(parameters + statements).encode()).hexdigest()[:16]
    return ""
