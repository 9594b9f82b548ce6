"""Change tensors between calls, and between forward and backward, at random.

A harmless change keeps the values, so the results must be those of a twin that nobody touches.
After a harmful one the layer must raise, unless it never reads that tensor again.
"""

import copy
import random

import torch
from torch.autograd.graph import saved_tensors_hooks
from torch.testing._internal.two_tensor import TwoTensor

import syncnorm
from tests.support.norms import NORMS
from tests.support.oracle import create_random_tensor, to_channels_last
from tests.support.split import randomize_parameters

LAYERS = [
    *[lambda **options: syncnorm.SyncBatchNorm(6, **options)] * 4,
    *(make for make, _ in NORMS.values()),
]


def add_stride_gaps(tensor):
    return torch.stack([tensor, torch.zeros_like(tensor)], -1)[..., 0]


def add_storage_offset(tensor):
    return torch.cat([tensor.new_zeros(3), tensor.flatten()])[3:].view(tensor.shape)


def negate_lazily(tensor):
    return torch._neg_view(-tensor) if tensor.is_floating_point() else tensor


def wrap(tensor):
    return TwoTensor(tensor.detach().clone(), tensor.detach().clone())


HARMLESS = [
    torch.clone,
    add_stride_gaps,
    add_storage_offset,
    negate_lazily,
    lambda tensor: to_channels_last(tensor) if tensor.dim() > 2 else tensor,
]
HOOKS = [
    *HARMLESS,
    lambda tensor: tensor.double(),
    wrap,
]
HARMFUL = [
    lambda tensor: tensor.untyped_storage().resize_(0),
    lambda tensor: tensor.untyped_storage().resize_(tensor.nbytes // 2),
    lambda tensor: setattr(tensor, "data", tensor.data.repeat_interleave(3, -1)),
    lambda tensor: setattr(tensor, "data", tensor.data[..., :1]),
]


def run_random_search(seed, cases):
    """How many calls were compared, and how many were rightly refused."""
    draw, outcomes = random.Random(seed), []
    while len(outcomes) < cases:
        dtype = draw.choice([torch.float32, torch.float64])
        layer = randomize_parameters(
            draw.choice(LAYERS)(activation=draw.choice([None, "silu"])).to(dtype)
        )
        twin, options = copy.deepcopy(layer), (dtype, draw.random() < 0.5, draw.random() < 0.5)
        for _ in range(8):
            training = draw.random() < 0.8
            outcomes.append(_call(draw, layer.train(training), twin.train(training), *options))
            if outcomes[-1] != "compared":
                break
    return outcomes.count("compared"), outcomes.count("refused")


def _call(draw, layer, twin, dtype, masked, adds):
    x, residual, grad = create_random_tensor(3, 4, 6, 5, seed=draw.randrange(99), dtype=dtype)
    data = {
        "x": x,
        "mask": x[:, 0] > -1 if masked else None,
        "residual": residual if adds else None,
    }
    expected = _step(twin, {name: t if t is None else t.clone() for name, t in data.items()}, grad)
    data = {name: t if t is None else t.clone() for name, t in data.items()}
    tensors = [t for t in (*data.values(), *layer.parameters(), *layer.buffers()) if t is not None]
    tensors, harmed = [tensor for tensor in tensors if tensor.dim()], []

    def change(candidates, invalid_probability):
        for tensor in draw.sample(candidates, min(len(candidates), draw.choice([0, 0, 1, 2]))):
            tensor.data = draw.choice(HARMLESS)(tensor.data)
        if draw.random() < invalid_probability:
            harmed.append(draw.choice(candidates))
            draw.choice(HARMFUL[: 4 if harmed[-1] is not data["x"] or data.get("ran") else 2])(
                harmed[-1]
            )

    def run_before_backward():
        data["ran"] = True
        if not harmed:
            change(tensors, 0.1)

    # A mask or a residual of one position is valid input, which broadcasts.
    change(tensors, 0)
    change([t for t in tensors if t is not data["mask"] and t is not data["residual"]], 0.05)
    unpack = draw.choice(HOOKS) if draw.random() < 0.3 else None
    grad = draw.choice(HARMLESS)(grad)
    try:
        if unpack is None or harmed:
            actual = _step(layer, data, grad, run_before_backward)
        else:
            actual = _step(
                layer, data, grad, hooks=saved_tensors_hooks(torch.Tensor.detach, unpack)
            )
    except (RuntimeError, ValueError):
        if harmed:
            return "refused"
        raise
    actual = [each.a if isinstance(each, TwoTensor) else each for each in actual]
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
    if harmed:
        return "not read again"
    torch.testing.assert_close(layer.state_dict(), twin.state_dict())
    return "compared"


def _step(layer, data, grad, run_before_backward=lambda: None, hooks=None):
    leaves = [t.requires_grad_() for t in (data["x"], data["residual"]) if t is not None]
    with hooks or torch.enable_grad():
        y = layer(data["x"], data["mask"], data["residual"])
    run_before_backward()
    return [y, *torch.autograd.grad(y, [*leaves, *layer.parameters()], grad)]
