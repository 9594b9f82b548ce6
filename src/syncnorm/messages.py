"""Moments, and the one layout of the float64 vectors that kernels write and transports move.

| Vector     | 0     | 1                  | 2     | one value per channel   | one per channel   |
|------------|-------|--------------------|-------|-------------------------|-------------------|
| forward    | tag   | ranks without grad | count | mean                    | m2                |
| backward   | tag   | 0                  | 0     | d loss / d mean         | d loss / d var    |
| statistics | flags | 0                  | count | mean                    | 1 / sqrt(var+eps) |

The tag is an integer that stands for layer, direction and width. A rank without grad records no
autograd graph, and so will not join the backward exchange. Statistics are never sent.

A norm with statistics for each sample has a matrix, a vector for each sample, wherever batch norm
has one vector. Gathered messages are stacked along a new first dimension.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor


class Moments(NamedTuple):
    """A summary of some values. `count` broadcasts against `mean` and `m2`.

    All zeros summarizes no values and is the identity of `merge`.
    """

    count: Tensor  # type: ignore[assignment]  # hides tuple.count
    mean: Tensor
    m2: Tensor


def merge(first: Moments, second: Moments) -> Moments:
    """Summarize the values of both. No square is subtracted, so `m2` is never negative."""
    count = first.count + second.count
    fraction = second.count / torch.where(count > 0, count, 1)
    delta = second.mean - first.mean
    between = delta * (delta * (first.count * fraction))
    return Moments(count, first.mean + delta * fraction, first.m2 + second.m2 + between)


def merge_all(stacked: Moments) -> Moments:
    """Merge along the first dimension: neighbors in pairs, until one is left.

    The order is fixed and every step is elementwise, so equal inputs give equal bits anywhere.
    """
    while (count := len(stacked.mean)) > 1:
        paired = count - count % 2
        merged = merge(
            Moments(*(field[0:paired:2] for field in stacked)),
            Moments(*(field[1:paired:2] for field in stacked)),
        )
        if paired < count:
            fields = zip(merged, stacked, strict=True)
            merged = Moments(*(torch.cat([pairs, field[paired:]]) for pairs, field in fields))
        stacked = merged
    return Moments(*(field[0] for field in stacked))


def has_float64(device: torch.device) -> bool:
    """Whether tensors on `device` can be float64."""
    if device.type == "xpu":
        return bool(torch.xpu.get_device_properties(device).has_fp64)
    return device.type != "mps"


def get_float64_device(device: torch.device) -> torch.device:
    """The device for float64 statistics of data on `device`: that one, or else the CPU."""
    return device if has_float64(device) else torch.device("cpu")


TAG = FLAGS = 0
RANKS_WITHOUT_GRAD = 1
COUNT = 2
HEADER_SIZE = 3

# Bits of the flags. A device counts the first COUNTED_FLAGS of them, in this order.
NON_FINITE = 1
ONE_VALUE = 2
DESYNCHRONIZED = 4
PEER_WITHOUT_GRAD = 8
COUNTED_FLAGS = 3


def pack(
    tag: float | Tensor,
    without_grad: float | Tensor,
    count: float | Tensor,
    first: Tensor,
    second: Tensor,
) -> Tensor:
    """Build a vector, or a matrix of them, on the device of `first` with no copy from the host."""
    shape = (*first.shape[:-1], 1)
    header = [
        word.to(first).reshape(-1).expand(math.prod(shape)).reshape(shape)
        if isinstance(word, Tensor)
        else first.new_full(shape, float(word))
        for word in (tag, without_grad, count)
    ]
    return torch.cat([*header, first, second], -1)


def pack_values(tag: float | Tensor, values: Tensor) -> Tensor:
    """`pack` for both halves at once, with no counts."""
    message = torch.nn.functional.pad(values, (HEADER_SIZE, 0))
    message[..., TAG].fill_(tag)
    return message


def split_values(vectors: Tensor) -> tuple[Tensor, Tensor]:
    """The two per-channel parts of a vector, or of many."""
    middle = (vectors.shape[-1] + HEADER_SIZE) // 2
    return vectors[..., HEADER_SIZE:middle], vectors[..., middle:]


def get_count(vectors: Tensor) -> Tensor:
    """The count, shaped to broadcast against the halves."""
    return vectors[..., COUNT:HEADER_SIZE]


def get_moments(vectors: Tensor) -> Moments:
    """View a forward message, or stacked ones, as moments."""
    return Moments(get_count(vectors), *split_values(vectors))


def get_common_tag(gathered: Tensor) -> Tensor:
    """The tag that all messages carry, or NaN (which equals no tag) if they differ."""
    tags = gathered[..., TAG]
    return torch.where((tags == tags[0]).all(), tags[0], float("nan"))


def merge_messages(gathered: Tensor) -> Tensor:
    """The one forward message that is equivalent to all of `gathered`."""
    without_grad = gathered[..., RANKS_WITHOUT_GRAD].sum(0)
    return pack(get_common_tag(gathered), without_grad, *merge_all(get_moments(gathered)))


def sum_messages(gathered: Tensor) -> Tensor:
    """The one backward message that is equivalent to all of `gathered`."""
    return torch.cat([get_common_tag(gathered)[..., None], gathered[..., TAG + 1 :].sum(0)], -1)
