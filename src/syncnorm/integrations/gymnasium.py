"""Gymnasium's `NormalizeObservation` and `NormalizeReward`, synchronized over ranks."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.wrappers import utils

from syncnorm.integrations.mean_std import MeanStd
from syncnorm.running.host_moments import HostMoments, merge_moments
from syncnorm.running.moments import RunningMoments, sync_moments

_ATTRIBUTES = ("obs_rms", "return_rms")


class RunningMeanStd(MeanStd, utils.RunningMeanStd):
    """For a vector wrapper: every `update` makes one exchange.

    Gymnasium starts from a fraction of a sample with mean 0 and variance 1, which keeps the first
    rewards from being divided by almost zero. `prior` is that fraction. It shows in `mean`, `var`
    and `count`, and not in `moments`, whose count is exact.
    """

    def __init__(self, moments: RunningMoments, prior: float = 1e-4) -> None:
        self.moments, self.prior, self.updates = moments, prior, 0

    def update(self, x: np.ndarray) -> None:
        self.moments.update(x)
        self.updates += 1

    def _get_sample_moments(self) -> HostMoments:
        return self.moments._state.copy_history()

    def _get_effective_moments(self) -> HostMoments:
        samples = self._get_sample_moments()
        if not samples.count:
            return dataclasses.replace(samples, count=self.prior)
        empty = self.moments._state.buffers.empty_moments
        return merge_moments(samples, dataclasses.replace(empty, count=self.prior))

    def _set_field(self, name: str, value: Any) -> None:
        super()._set_field(name, value)
        if self.moments.count:  # values that are read and assigned again include the prior
            self.prior = 0.0


class DeferredMeanStd(RunningMeanStd):
    """For the wrapper of a single environment, which shares `moments` with all the others.

    Environments step one after another and reset at different times, so `update` cannot exchange.
    Each normalizes with the samples of all earlier steps and its own latest ones. That does not
    depend on which rank it is on.
    """

    latest: HostMoments | None = None
    _history_count = 0  # the history's count when `latest` got its first sample

    def update(self, x: np.ndarray) -> None:
        self._defer_batch(self.moments._reducer.compute_record(x, None, self.moments.feature_dim))

    def update_from_moments(self, batch_mean: Any, batch_var: Any, batch_count: float) -> None:
        self._defer_batch(self._decode_fields(batch_count, batch_mean, batch_var).pack_record())

    def _defer_batch(self, record: np.ndarray) -> None:
        self._read_history()  # drops `latest` if that has been sent
        batch = self.moments._add_batch(record, sync=False)
        self.latest = batch if self.latest is None else merge_moments(self.latest, batch)

    def _get_sample_moments(self) -> HostMoments:
        history = self._read_history()
        return history if self.latest is None else merge_moments(history, self.latest)

    def _read_history(self) -> HostMoments:
        """This also drops `latest` once the history has it, as after a `sync` or a pickle."""
        history = super()._get_sample_moments()
        if history.count != self._history_count:
            self.latest, self._history_count = None, history.count
        return history


def synchronize[Env: gym.Env[Any, Any] | gym.vector.VectorEnv[Any, Any, Any]](
    env: Env, process_group: Any = None
) -> Env:
    """Synchronize the statistics of the normalizing wrappers in `env`, in place, and return `env`.

    All ranks must then call `step` equally often, and with vector wrappers `reset` too. The
    environments of a `SyncVectorEnv` share their statistics, which must be equal at this call.
    """
    vector: list[tuple[Any, str]] = []
    single = defaultdict(list)
    for wrapper, attribute, position in _find_normalizers(env):
        if isinstance(getattr(wrapper, attribute), RunningMeanStd):
            raise ValueError("This environment is already synchronized.")
        if isinstance(wrapper, gym.vector.VectorEnv):
            vector.append((wrapper, attribute))
        else:
            single[attribute, position].append(wrapper)
    if not vector and not single:
        raise ValueError(
            "This environment has no NormalizeObservation or NormalizeReward. Wrap it first."
        )
    for (attribute, _), wrappers in single.items():
        if len({getattr(wrapper, attribute).mean.shape for wrapper in wrappers}) > 1:
            raise ValueError("The environments differ in the shape of their observations.")
        first, *others = (_get_fields(getattr(wrapper, attribute)) for wrapper in wrappers)
        if any(other != first for other in others):
            raise ValueError(
                f"The environments hold different statistics in `{attribute}`, and they can share "
                "only one set. Call `synchronize` before the first `reset`, or restore the same "
                "statistics in all of them."
            )

    for wrapper, attribute in vector:
        arguments = _import_moments(getattr(wrapper, attribute), attribute, process_group)
        setattr(wrapper, attribute, RunningMeanStd(*arguments))
        if attribute == "return_rms":
            wrapper.step = _RewardStep(wrapper)
    for (attribute, _), wrappers in single.items():
        arguments = _import_moments(getattr(wrappers[0], attribute), attribute, process_group)
        for wrapper in wrappers:
            setattr(wrapper, attribute, DeferredMeanStd(*arguments))
    if single:
        members = [(wrapper, name) for (name, _), group in single.items() for wrapper in group]
        env.step = _StepAndSync(env, members)  # type: ignore[method-assign]
    return env


class _Step:
    """Replaces an environment's `step`. Unlike a closure, it survives a deep copy."""

    def __init__(self, env: Any) -> None:
        self.env, self.replaced = env, vars(env).get("step")

    def step(self, action: Any) -> Any:
        return self.replaced(action) if self.replaced else type(self.env).step(self.env, action)


class _StepAndSync(_Step):
    """One exchange after each step, for the wrappers of all single environments."""

    def __init__(self, env: Any, wrappers: list[tuple[Any, str]]) -> None:
        super().__init__(env)
        self.wrappers = wrappers

    def __call__(self, action: Any) -> Any:
        result = self.step(action)
        replacements = [
            _get_replacement(wrapper, attribute) for wrapper, attribute in self.wrappers
        ]
        if any(wrapper.update_running_mean for wrapper, _ in self.wrappers):
            sync_moments(list(dict.fromkeys(replacement.moments for replacement in replacements)))
            for replacement in replacements:
                replacement.latest = None
        return result


class _RewardStep(_Step):
    """Makes the exchange that the vector wrapper skips while all of a rank's environments reset.

    The other ranks wait for that exchange, and their samples change the scale of the rewards.
    """

    def __call__(self, action: Any) -> Any:
        wrapper, returns = self.env, _get_replacement(self.env, "return_rms")
        updates = returns.updates
        observations, rewards, *rest = self.step(action)
        if wrapper.update_running_mean and returns.updates == updates:
            previous_var = returns.var + wrapper.epsilon
            returns.moments.sync()
            rewards = rewards * np.sqrt(previous_var / (returns.var + wrapper.epsilon))
        return observations, rewards, *rest


def _get_replacement(wrapper: Any, attribute: str) -> Any:
    if not isinstance(replacement := getattr(wrapper, attribute), RunningMeanStd):
        raise TypeError(
            f"`{attribute}` was replaced after `synchronize`, so it is no longer synchronized. "
            "Restore statistics before `synchronize`, or assign its `count`, `mean` and `var`."
        )
    return replacement


def _find_normalizers(env: Any) -> Iterator[tuple[Any, str, int]]:
    """Each normalizing wrapper, its attribute, and the number of outer wrappers of its kind."""
    outer_counts: dict[str, int] = defaultdict(int)
    while True:
        for attribute in _ATTRIBUTES:
            if attribute in vars(env):
                yield env, attribute, outer_counts[attribute]
                outer_counts[attribute] += 1
        if not isinstance(env, gym.Wrapper | gym.vector.VectorWrapper):
            break
        env = env.env
    if isinstance(env, gym.vector.SyncVectorEnv):
        for inner in env.envs:
            yield from _find_normalizers(inner)
    elif isinstance(env, gym.vector.AsyncVectorEnv) and any(
        any(env.call("has_wrapper_attr", attribute)) for attribute in _ATTRIBUTES
    ):
        raise ValueError(
            "The workers of an AsyncVectorEnv are not ranks, so they cannot be synchronized. "
            "Put `gymnasium.wrappers.vector.NormalizeObservation` and `NormalizeReward` around it."
        )


def _get_fields(original: Any) -> list[object]:
    return [np.asarray(value).tolist() for value in (original.count, original.mean, original.var)]


def _import_moments(original: Any, path: str, process_group: Any) -> tuple[RunningMoments, float]:
    """Moments with the values of `original`, and the prior that is not in them yet."""
    moments = RunningMoments.from_dict(original, process_group).cpu()
    moments._sync_context.path = path
    return moments, 0.0 if moments.count else float(original.count)
