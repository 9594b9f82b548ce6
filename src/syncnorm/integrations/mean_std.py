"""The `RunningMeanStd` interface of Stable-Baselines3 and Gymnasium, on a `RunningMoments`."""

from typing import Any

import numpy as np

from syncnorm.running.formats import decode_moments
from syncnorm.running.host_moments import HostMoments
from syncnorm.running.moments import RunningMoments


def _create_property(name: str) -> Any:
    def get_value(self: "MeanStd") -> Any:
        value = getattr(self._get_effective_moments(), name)
        if name == "count":
            return value
        array = value.reshape(self.moments.shape)
        array.flags.writeable = False  # only assignment reaches the buffers
        return array

    def set_value(self: "MeanStd", value: Any) -> None:
        self._set_field(name, value)

    return property(get_value, set_value)


class MeanStd:
    """`mean` and `var` are float64 arrays. They and `count` may be assigned, on all ranks alike."""

    moments: RunningMoments
    mean, var, count = _create_property("mean"), _create_property("var"), _create_property("count")

    def update(self, arr: np.ndarray) -> None:
        self.moments.update(arr)

    def update_from_moments(
        self, batch_mean: np.ndarray, batch_var: np.ndarray, batch_count: float
    ) -> None:
        """Add this rank's batch by its moments. This exchanges like `update`."""
        batch = self._decode_fields(batch_count, batch_mean, batch_var)
        self.moments._add_batch(batch.pack_record(), sync=True)

    def _get_effective_moments(self) -> HostMoments:
        """The moments that the library normalizes with."""
        return self.moments._state.copy_history()

    def _set_field(self, name: str, value: Any) -> None:
        old = self.moments._state.copy_history()
        mean, var = (vector.reshape(self.moments.shape) for vector in (old.mean, old.var))
        new = self._decode_fields(**{"count": old.count, "mean": mean, "var": var, name: value})
        history = HostMoments(new.count, old.skipped, new.mean, new.var)
        self.moments._state.load_history(history, keep_unsent=True)

    def _decode_fields(self, count: Any, mean: Any, var: Any) -> HostMoments:
        mean, var = (np.broadcast_to(vector, self.moments.shape) for vector in (mean, var))
        fields = {"count": count, "mean": mean, "var": var}
        return decode_moments(fields, "the provided values").moments
