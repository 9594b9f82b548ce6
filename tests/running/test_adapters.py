"""The adapters under the real Accelerate, Stable-Baselines3 and Gymnasium."""

import contextlib
import io
import json
import os
import runpy
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.wrappers.utils import RunningMeanStd as GymnasiumMeanStd
from stable_baselines3.common.running_mean_std import RunningMeanStd as OriginalMeanStd
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize, sync_envs_normalization

import syncnorm
from syncnorm.integrations import sb3, trl
from tests.running.checks import STORED, assert_summarizes

ALONE = SimpleNamespace(use_distributed=False, num_processes=1, is_main_process=True)
TRL_FILE = STORED / "trl_running.json"


def test_trl_replacement_under_accelerate(ranks, route, tmp_path):
    def run_on_rank(rank):
        from accelerate import Accelerator
        from accelerate.state import AcceleratorState

        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), OMP_NUM_THREADS="1")
        os.environ.update(WORLD_SIZE="2", LOCAL_WORLD_SIZE="2", MASTER_ADDR="127.0.0.1")
        try:
            accelerator = Accelerator(cpu=True)
            assert accelerator.use_distributed and accelerator.process_index == rank
            running = trl.RunningMoments(accelerator=accelerator)
            first = running.update(torch.tensor([[3.0, 4, 5]] if rank else [[1.0, 2]]))
            running.update(torch.tensor([10.0, 20, 30] if rank else []))
            running.save_to_json(str(tmp_path / f"{rank}.json"))
            accelerator.wait_for_everyone()
            again = trl.RunningMoments.load_from_json(accelerator, str(tmp_path / "0.json"))
            assert again == running
            again.update(torch.tensor([float(rank)]))
            return first, {key: getattr(again, key) for key in ("count", "mean", "var")}
        finally:
            AcceleratorState._reset_state(reset_partial_state=True)  # the process is used again

    results = ranks.run(2, run_on_rank, env=route)
    assert results[0] == results[1]
    assert results[0][0] == pytest.approx((3, 2.5**0.5), rel=1e-15)
    assert_summarizes(results[0][1], [1, 2, 3, 4, 5, 10, 20, 30, 0, 1])
    assert os.listdir(tmp_path) == ["0.json"]
    ours, theirs = (json.loads(path.read_text()) for path in (tmp_path / "0.json", TRL_FILE))
    assert ours == pytest.approx(theirs, rel=1e-7)  # TRL rounds to float32
    assert {type(value) for value in ours.values()} == {float}


def test_trl_replacement_on_one_rank(tmp_path):
    running = trl.RunningMoments(ALONE)
    assert (running.count, running.mean, running.std, running.var) == (0, 0, 1, 1)
    assert running.update(torch.tensor([4.0])) == (4, 0)
    running.mean = 2.0
    running.update(torch.tensor([4.0]))
    assert (running.count, running.mean, running.std, running.var) == (2, 3, 2**0.5, 1)
    by_keywords = trl.RunningMoments(ALONE, **json.loads(TRL_FILE.read_text()))
    by_keywords.update(torch.tensor([0.0]))
    assert (by_keywords.count, by_keywords.mean) == (9, pytest.approx(75 / 9))
    with pytest.raises(syncnorm.SyncNormError, match=r"format1\.json.*scalars"):
        trl.RunningMoments.load_from_json(ALONE, STORED / "format1.json")


def test_trl_replacement_never_runs_unsynchronized():
    accelerator = SimpleNamespace(use_distributed=True, num_processes=8)
    with pytest.raises(syncnorm.SyncNormError, match="8 processes"):
        trl.RunningMoments(accelerator).update([1])


def create_cart_poles(seeds, as_dict=False, **options):
    def make():
        env = gym.make("CartPole-v1")
        if not as_dict:
            return env
        space = gym.spaces.Dict(state=env.observation_space, twice=env.observation_space)
        return gym.wrappers.TransformObservation(env, lambda o: {"state": o, "twice": 2 * o}, space)

    env = DummyVecEnv([make] * len(seeds))
    env.seed(seeds[0])
    return VecNormalize(env, **options)


def run_episodes(env, seeds):
    """Normalized observations and rewards, as (step, environment, 5)."""
    env.reset()
    steps = []
    for step in range(40):
        observations, rewards, _, _ = env.step(np.array([step // (s + 1) % 2 for s in seeds]))
        observations = observations["twice"] if isinstance(observations, dict) else observations
        steps.append(np.column_stack([observations, rewards]))
    return np.stack(steps)


@pytest.mark.parametrize("as_dict", [False, True])
def test_vec_normalize_on_two_ranks_equals_one_with_all_environments(
    ranks, route, as_dict, tmp_path
):
    def run_on_rank(rank):
        seeds = [[0], [1, 2, 3]][rank]
        env = sb3.synchronize(create_cart_poles(seeds, as_dict))
        played = run_episodes(env, seeds)
        if rank == 0:  # saving and evaluating are one rank's business
            env.save(tmp_path / "normalize.pkl")
            evaluation = create_cart_poles([9], as_dict, training=False)
            sync_envs_normalization(env, evaluation)
            run_episodes(evaluation, [9])
        return played, env.ret_rms.moments.to_dict()

    (first, returns), (second, same_returns) = ranks.run(2, run_on_rank, env=route)
    whole = create_cart_poles(range(4), as_dict)
    # The original starts from 1e-4 of a made-up sample, and sums float32 input in float32.
    for original in (whole.ret_rms, *(whole.obs_rms.values() if as_dict else [whole.obs_rms])):
        original.count = 0
    expected = run_episodes(whole, range(4))
    np.testing.assert_allclose(np.concatenate([first, second], 1), expected, rtol=1e-5, atol=1e-5)
    assert returns == same_returns and returns["count"] == 160
    resumed = VecNormalize.load(tmp_path / "normalize.pkl", create_cart_poles([0], as_dict).venv)
    assert resumed.ret_rms.moments.to_dict() == returns
    run_episodes(resumed, [0])
    assert resumed.ret_rms.count == 200


def test_rest_of_running_mean_std():
    values = np.arange(12.0).reshape(6, 2) ** 2
    first, second = sb3.RunningMeanStd(shape=(2,)), sb3.RunningMeanStd(shape=(2,))
    first.update(values[:2])
    second.update(values[2:5])
    joined = first.copy()
    joined.combine(second)
    joined.update_from_moments(values[5], np.zeros(2), 1)
    assert_summarizes(joined.moments, values)
    assert first.count == 2 and first.mean.dtype == np.float64
    with pytest.raises(ValueError, match="read-only"):
        first.mean[0] = 1
    with pytest.raises(syncnorm.SyncNormError, match="negative"):
        first.var = -1


def test_synchronize_continues_from_present_values():
    env = create_cart_poles([0], norm_obs=False)
    run_episodes(env, [0])
    before = env.ret_rms
    after = sb3.synchronize(env).ret_rms
    assert (after.count, after.mean, after.var) == (40, before.mean, before.var)
    with pytest.raises(ValueError, match="no VecNormalize"):
        sb3.synchronize(env.venv)


@pytest.mark.parametrize("as_dict", [False, True])
def test_portable_vec_normalize(ranks, as_dict, tmp_path):
    def run_on_rank(rank):
        env, path = (
            sb3.synchronize(create_cart_poles([rank], as_dict), portable=True),
            tmp_path / f"{rank}",
        )
        env.save(path)
        run_episodes(
            VecNormalize.load(path, create_cart_poles([0], as_dict).venv), [0]
        )  # with no samples yet
        run_episodes(env, [rank])
        env.save(path)
        assert b"syncnorm" not in path.read_bytes()
        loaded = VecNormalize.load(path, create_cart_poles([rank], as_dict).venv)
        assert type(loaded.ret_rms) is OriginalMeanStd
        np.testing.assert_equal(loaded.normalize_obs(env.old_obs), env.normalize_obs(env.old_obs))
        assert loaded.normalize_reward(np.ones(1)) == env.normalize_reward(np.ones(1))
        for pooled in (env.ret_rms.copy(), sb3.synchronize(loaded).ret_rms):
            pooled.update(np.ones(1))
            assert pooled.count == 82

    ranks.run(2, run_on_rank)


@pytest.mark.parametrize("original", [OriginalMeanStd, GymnasiumMeanStd])
@pytest.mark.parametrize("shape", [(), (1,), (2, 3)])
def test_their_states_load(original, shape, tmp_path):
    theirs = original(shape=shape)
    theirs.update(np.random.default_rng(0).normal(size=(7, *shape)))
    path = tmp_path / "theirs.json"
    path.write_text(json.dumps(vars(theirs), default=lambda array: array.tolist()))
    from_dict, load_json = syncnorm.RunningMoments.from_dict, syncnorm.RunningMoments.load_json
    for ours in (from_dict(theirs), from_dict(vars(theirs)), load_json(path)):
        assert (ours.count, ours.shape) == (7, shape)
        assert np.array_equal(ours.mean, theirs.mean) and np.array_equal(ours.var, theirs.var)


def test_example(ranks, tmp_path):
    example, path = Path(__file__).parents[2] / "examples" / "rl.py", tmp_path / "moments.json"

    def run_on_rank(rank):
        with contextlib.redirect_stdout(io.StringIO()) as output:
            runpy.run_path(str(example))["main"](str(path))
        return output.getvalue().split(": ")[1]

    first, second = ranks.run(2, run_on_rank)
    steps = syncnorm.RunningMoments.load_json(path).count
    assert first == second == f"{steps} steps, mean return {steps / 10:.1f}\n"  # 1 for each step
