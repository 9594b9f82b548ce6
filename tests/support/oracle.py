"""What the results must be: each norm's definition in float64, on the whole batch.

`tests/ops/test_split_equals_whole.py` pins the definition to PyTorch's own layers.
"""

import torch
from torch.nn import functional as F

import syncnorm

DTYPES = [torch.float64, torch.float32, torch.bfloat16, torch.float16]
# Absolute plus relative. The narrow types are allowed one unit in the last place.
TOLERANCE = {
    torch.float64: 1e-10,
    torch.float32: 1e-5,
    torch.bfloat16: 2**-7,
    torch.float16: 2**-10,
}
ACTIVATIONS = {
    None: lambda z: z,
    "relu": F.relu,
    "relu6": F.relu6,
    "leaky_relu": F.leaky_relu,
    "silu": F.silu,
    "hardswish": F.hardswish,
    "gelu": F.gelu,
    "gelu_tanh": lambda z: F.gelu(z, approximate="tanh"),
    "mish": F.mish,
}


def compute_reference(layer, x, mask=None, residual=None, measured=None):
    """The output of a float64 `layer` on the whole input. Updates the layer's buffers.

    For a batch norm, `measured` can give the (positions, C) values to take the moments of, in place
    of those of `x`. That describes one rank's part of the whole, in any statistics mode.
    """
    x = zero_padding(x, mask)
    if measured is None:
        rows = get_statistics_reshaper(layer, x)
        count, mean, var = compute_moments(x, mask, rows)
        tracked = [rows(each)[:, 0] for each in (count, mean, var)]
    else:
        var, mean = torch.var_mean(measured, 0, correction=0)
        tracked = [torch.full_like(mean, len(measured)), mean, var]
        mean, var = expand_to_channels(mean, x), expand_to_channels(var, x)
    z = (x - mean) / (var + layer.eps).sqrt()
    if (
        isinstance(layer, syncnorm.SyncBatchRenorm)
        and layer.num_batches_tracked >= layer.warmup_steps
    ):
        deviation = expand_to_channels(layer.running_var + layer.eps, x).sqrt()
        r = ((var + layer.eps).sqrt() / deviation).clamp(1 / layer.max_scale, layer.max_scale)
        d = (mean - expand_to_channels(layer.running_mean, x)) / deviation
        z = z * r.detach() + d.clamp(-layer.max_shift, layer.max_shift).detach()
    if getattr(layer, "running_mean", None) is not None:
        update_running(layer, *(each.detach().view(-1, x.shape[1]) for each in tracked))
    z = z if layer.weight is None else z * expand_to_channels(layer.weight, x)
    z = z if layer.bias is None else z + expand_to_channels(layer.bias, x)
    z = z if residual is None else z + zero_padding(residual, mask)
    return zero_padding(ACTIVATIONS[layer.activation](z), mask)


def compute_reference_whitening(x, dims, mask=None):
    """The definition of `functional.whiten`, with a mask that lacks the channels."""
    real = zero_padding(torch.ones_like(x), mask)
    count = real.sum(dims, keepdim=True)
    deviations = (x - (x * real).sum(dims, keepdim=True) / count) * real
    return deviations / (deviations.square().sum(dims, keepdim=True) / (count - 1) + 1e-8).sqrt()


def get_statistics_reshaper(layer, x):
    """A function that reshapes a tensor like `x` to one row for each mean and variance."""
    samples, channels = x.shape[:2]
    if isinstance(layer, syncnorm.SyncGroupNorm):
        return lambda t: t.reshape(samples * layer.num_groups, -1)
    run = 1 if isinstance(layer, syncnorm.SyncInstanceNorm) else layer.ghost_batch or samples
    rows = samples // run * channels
    return lambda t: t.unflatten(0, (-1, run)).transpose(1, 2).reshape(rows, -1)


def compute_moments(x, mask, rows):
    """The count, mean and variance that belong to each element. Padding in `x` must be zero."""
    indices = rows(torch.arange(x.numel()).view(x.shape))
    values, real = x.flatten()[indices], zero_padding(torch.ones_like(x), mask).flatten()[indices]
    count = real.sum(1, keepdim=True)
    mean = values.sum(1, keepdim=True) / count.clamp(min=1)
    var = ((values - mean) ** 2 * real).sum(1, keepdim=True) / count.clamp(min=1)
    inverse_indices = indices.flatten().argsort()
    return [
        each.expand_as(values).flatten()[inverse_indices].view(x.shape)
        for each in (count, mean, var)
    ]


def update_running(layer, count, mean, var):
    """The moments have a row for each ghost batch or instance, and those are averaged."""
    used, momentum = count[:, 0] > 1, layer.momentum
    if momentum is None:
        momentum = 1 / (int(layer.num_batches_tracked) + 1)
    layer.running_mean.lerp_(mean[used].mean(0), momentum)
    layer.running_var.lerp_((var * count / (count - 1))[used].mean(0), momentum)
    layer.num_batches_tracked += isinstance(layer, syncnorm.SyncBatchNorm)


def zero_padding(x, mask):
    return x if mask is None else torch.where(mask.unsqueeze(1), x, 0)


def expand_to_channels(vector, x):
    return vector.view(-1, *[1] * (x.dim() - 2))


def assert_close(actual, expected, dtype=None, scale=1.0):
    """`scale` is the size of the terms behind a sum, which its absolute error follows."""
    tolerance = TOLERANCE[dtype or actual.dtype]
    torch.testing.assert_close(
        actual.detach().cpu().double(),
        expected.detach().cpu().double(),
        rtol=tolerance,
        atol=tolerance * scale,
    )


def to_channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def select_unmasked(x, mask=None):
    """The values of (N, C, ...) as (positions, C), without padding."""
    values = x.movedim(1, -1)
    return values.reshape(-1, x.shape[1]) if mask is None else values[mask]


def scatter_unmasked(values, x, mask=None):
    """The inverse of `select_unmasked`, with zeros for padding."""
    shape = x.movedim(1, -1).shape
    if mask is None:
        return values.reshape(shape).movedim(-1, 1)
    return values.new_zeros(shape).index_put((mask,), values).movedim(-1, 1)


def to_float64_leaf(tensor):
    return None if tensor is None else tensor.detach().cpu().double().requires_grad_()


def create_random_tensor(*shape, seed=0, dtype=torch.float64):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, generator=generator, dtype=torch.float64).to(dtype)
