"""The values of `statistics=`: whose moments a rank uses. Backward is the transpose of that."""

import torch
from torch import Tensor

from syncnorm.messages import COUNT, HEADER_SIZE, RANKS_WITHOUT_GRAD, get_common_tag


class StatisticsMode:
    """Every rank uses the moments of all ranks."""

    name = "pooled"
    differentiable = True
    pools_all = True  # all ranks get the same statistics, so a transport may reduce on the way

    def select_moments(self, gathered: Tensor, rank: int) -> Tensor:
        """The forward messages that make up this rank's statistics."""
        return gathered

    def select_source[T](self, used: T, local_part: T) -> T:
        """Of the moments that this rank uses and the local ones, those that its values entered."""
        return used

    def pack_gradients(self, message: Tensor, count: Tensor) -> Tensor:
        """The backward message as it is sent. `count` is that of `select_source`."""
        return message

    def select_gradients(self, gathered: Tensor, rank: int) -> Tensor:
        """The backward messages of the ranks that used this rank's values."""
        return gathered


class Detached(StatisticsMode):
    """Pooled statistics as constants. This is not the gradient of batch norm."""

    name = "detached"
    differentiable = False


class Neighbor(StatisticsMode):
    """Rank r uses the moments of rank r + 1, or of the next one after it that has two values."""

    name = "neighbor"
    pools_all = False

    def select_moments(self, gathered: Tensor, rank: int) -> Tensor:
        chosen = gathered.index_select(0, _find_sources(gathered)[rank : rank + 1])[0]
        header = torch.stack([get_common_tag(gathered), gathered[:, RANKS_WITHOUT_GRAD].sum()])
        return torch.cat([header, chosen[COUNT:]])[None]

    def select_source[T](self, used: T, local_part: T) -> T:
        return local_part

    def pack_gradients(self, message: Tensor, count: Tensor) -> Tensor:
        """With the count of the forward message, from which every rank can tell who used whom."""
        return torch.cat([message[:COUNT], count.view(1), message[HEADER_SIZE:]])

    def select_gradients(self, gathered: Tensor, rank: int) -> Tensor:
        values = torch.where(
            (_find_sources(gathered) == rank)[:, None], gathered[:, HEADER_SIZE:], 0
        )
        return torch.cat([gathered[:, :HEADER_SIZE], values], 1)


def _find_sources(gathered: Tensor) -> Tensor:
    """For each rank, the rank it uses. If none has two values, all pick one with the most."""
    size = len(gathered)
    ranks = torch.arange(size, device=gathered.device)
    distance = (ranks[None, :] - ranks[:, None] - 1) % size
    return (gathered[:, COUNT].clamp(max=2) * size - distance).argmax(1)


POOLED = StatisticsMode()
STATISTICS_MODES = {mode.name: mode for mode in (POOLED, Detached(), Neighbor())}


def get_statistics_mode(name: str) -> StatisticsMode:
    if not isinstance(name, str) or name not in STATISTICS_MODES:
        raise ValueError(f"Unknown statistics={name!r}. Use one of {list(STATISTICS_MODES)}.")
    return STATISTICS_MODES[name]
