"""A replacement for the `RunningMoments` of TRL's BCO trainer, which does not import TRL."""

import math
from dataclasses import dataclass
from typing import Any

from syncnorm.errors import SyncNormError
from syncnorm.running import formats
from syncnorm.running import moments as running_moments
from syncnorm.running.formats import FilePath
from syncnorm.running.state import has_peers


@dataclass
class RunningMoments:
    """The moments of a stream of scalars, over the processes of an `accelerate.Accelerator`.

    As in TRL, `var` is the population variance and `std` the unbiased deviation, and the fields
    may be assigned. Where TRL's deviation of one sample is not finite, this one is 0.
    """

    accelerator: Any
    mean: float = 0.0
    std: float = 1.0
    var: float = 1.0
    count: float = 0

    def __post_init__(self) -> None:
        self._moments = running_moments.RunningMoments(device="cpu")

    def update(self, xs: Any) -> tuple[float, float]:
        """Add every value of `xs`. Returns the mean and deviation of all processes' values."""
        moments = self._moments
        moments._sync_context.modes.alone = not self.accelerator.use_distributed
        if self.accelerator.num_processes > 1 and not has_peers(moments._sync_context):
            reason = (
                f"the accelerator has {self.accelerator.num_processes} processes, but there is no "
                "torch.distributed group to synchronize over. Start one with `init_process_group`"
            )
            raise SyncNormError(moments._sync_context.format_error(reason))
        if (self.count, self.mean, self.var) != _get_fields(moments):
            state = {"count": self.count, "mean": self.mean, "var": self.var}
            stored = formats.decode_moments(state, "the fields of this object")
            moments._state.load_history(stored.moments)
        try:
            count, mean, var = _get_fields(moments.update(xs))
        finally:  # also when a warning about skipped samples is raised as an error
            self.count, self.mean, self.var = _get_fields(moments)
            self.std = _compute_unbiased_std(self.count, self.var)
        return mean, _compute_unbiased_std(count, var)

    def save_to_json(self, json_path: FilePath) -> None:
        """On the main process, write the four keys that TRL reads, atomically."""
        if self.accelerator.is_main_process:
            keys = ("count", "mean", "std", "var")
            formats.write_json(json_path, {key: float(getattr(self, key)) for key in keys})

    @classmethod
    def load_from_json(cls, accelerator: Any, json_path: FilePath) -> "RunningMoments":
        """Read TRL's file, or any other of scalar moments that `load_json` takes."""
        source = formats.quote_path(json_path)
        shape, moments, *_ = formats.decode_moments(formats.read_json(json_path), source)
        if shape:
            reason = f"it has shape {shape}, and TRL's are scalars"
            raise formats.create_load_error(source, reason)
        mean, var = moments.mean.item(), moments.var.item()
        return cls(accelerator, mean, _compute_unbiased_std(moments.count, var), var, moments.count)


def _get_fields(moments: Any) -> tuple[int, float, float]:
    return moments.count, moments.mean.item(), moments.var.item()


def _compute_unbiased_std(count: float, var: float) -> float:
    return math.sqrt(var * count / (count - 1) if count > 1 else var)
