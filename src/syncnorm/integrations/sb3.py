"""Stable-Baselines3's `RunningMeanStd`, synchronized over ranks."""

import copy
from typing import Any

from stable_baselines3.common import running_mean_std
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from syncnorm.integrations.mean_std import MeanStd
from syncnorm.nn.portable import PortableObject, Reduced
from syncnorm.running.moments import RunningMoments
from syncnorm.running.validation import validate_flag


class RunningMeanStd(MeanStd, PortableObject, running_mean_std.RunningMeanStd):
    """Every `update` and `combine` makes one exchange. `moments` is the `RunningMoments` in it.

    The count is exact and starts at 0, so `epsilon`, the original's starting count, is rounded.
    With `portable`, it pickles as the original class.
    """

    portable = False

    def __init__(
        self,
        epsilon: float = 1e-4,
        shape: tuple[int, ...] = (),
        process_group: Any = None,
        *,
        portable: bool = False,
    ) -> None:
        self.moments = RunningMoments(shape, process_group, device="cpu")
        self.portable = validate_flag("portable", portable)
        self.count = epsilon

    def copy(self) -> "RunningMeanStd":
        return copy.deepcopy(self)

    def _reduce_portable(self) -> Reduced | None:
        if not self.portable:
            return None
        state = {"mean": self.mean.copy(), "var": self.var.copy()}
        # The original divides by its count, so it keeps its own starting count for no samples.
        count = {"count": float(self.count)} if self.count else {}
        return running_mean_std.RunningMeanStd, (), {**state, **count}


def synchronize[Env: VecEnv](env: Env, process_group: Any = None, *, portable: bool = False) -> Env:
    """Synchronize the statistics of the `VecNormalize` in `env`, in place, and return `env`.

    They continue from their current values, which must be equal on all ranks. With `portable`, the
    file that `VecNormalize.save` writes loads without syncnorm; call this again after loading it.
    """
    normalize: Any = unwrap_vec_normalize(env)
    if normalize is None:
        raise ValueError("This environment has no VecNormalize. Wrap it in one first.")

    def create_replacement(original: Any, path: str) -> RunningMeanStd:
        shape = original.mean.shape
        replacement = RunningMeanStd(original.count, shape, process_group, portable=portable)
        replacement.mean, replacement.var = original.mean, original.var
        replacement.moments._sync_context.path = path
        return replacement

    returns = create_replacement(normalize.ret_rms, "ret_rms")
    observations = vars(normalize).get("obs_rms")  # absent with `norm_obs=False`
    if isinstance(observations, dict):
        normalize.obs_rms = {
            key: create_replacement(original, f"obs_rms.{key}")
            for key, original in observations.items()
        }
    elif observations is not None:
        normalize.obs_rms = create_replacement(observations, "obs_rms")
    normalize.ret_rms = returns
    return env
