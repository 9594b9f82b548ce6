"""Gymnasium's normalizing wrappers on two processes, against one with all the environments."""

import copy
import pickle

import gymnasium as gym
import numpy as np
import pytest
import torch
import torch.distributed as dist
from gymnasium import wrappers
from torch import nn

from syncnorm import RunningMoments
from syncnorm.integrations.gymnasium import synchronize
from tests.running.checks import assert_summarizes, get_sequence_number

STEPS = 40  # several episodes, which end at different times


def create_cart_pole():
    # With this offset the reward of a step that only resets is not zero.
    return wrappers.TransformReward(gym.make("CartPole-v1"), lambda reward: reward + 0.5)


def create_cleanrl_env():
    env = wrappers.NormalizeObservation(create_cart_pole())
    env = wrappers.TransformObservation(env, lambda x: np.clip(x, -10, 10), env.observation_space)
    return wrappers.TransformReward(wrappers.NormalizeReward(env), lambda r: np.clip(r, -10, 10))


def create_vector_env(count, mode=gym.vector.AutoresetMode.NEXT_STEP):
    envs = gym.vector.SyncVectorEnv([create_cart_pole] * count, autoreset_mode=mode)
    envs = wrappers.vector.TransformReward(envs, lambda rewards: rewards + 1)
    if mode is gym.vector.AutoresetMode.NEXT_STEP:  # Gymnasium refuses the other mode
        envs = wrappers.vector.NormalizeObservation(envs)
    return wrappers.vector.NormalizeReward(envs)


def run_episodes(envs, seeds):
    """Normalized observations and rewards, as (step, environment, 5)."""
    steps = [np.column_stack([envs.reset(seed=list(seeds))[0], np.zeros(len(seeds))])]
    for step in range(STEPS):
        actions = np.array([step // (3 * seed + 5) % 2 for seed in seeds])
        steps.append(np.column_stack(envs.step(actions)[:2]))
    return np.stack(steps)


def run_single_env(env, seed):
    steps = [env.reset(seed=seed)[0]]
    for _ in range(STEPS):
        observation, reward, terminated, *_ = env.step(1)
        steps += observation, [reward], *([env.reset()[0]] if terminated else [])
    return np.concatenate(steps)


@pytest.mark.parametrize("mode", ["NEXT_STEP", "SAME_STEP"])
def test_vector_wrappers_equal_gymnasiums_own_with_all_environments(ranks, mode):
    mode = gym.vector.AutoresetMode[mode]

    def run_on_rank(rank):
        seeds = [[0], [1, 2, 3]][rank]  # rank 0 skips its reward update whenever it resets
        envs = synchronize(create_vector_env(len(seeds), mode))
        played = run_episodes(envs, seeds)
        assert get_sequence_number(envs.return_rms.moments) == (
            2 * STEPS + 1 if mode.name == "NEXT_STEP" else STEPS
        )
        return played, envs.return_rms.moments.to_dict()

    (first, returns), (second, same_returns) = ranks.run(2, run_on_rank)
    whole = create_vector_env(4, mode)
    expected = run_episodes(whole, range(4))
    # Gymnasium keeps these observations' moments in float32.
    np.testing.assert_allclose(np.concatenate([first, second], 1), expected, rtol=1e-5, atol=1e-5)
    assert returns == same_returns and returns["count"] == round(whole.return_rms.count)


def test_cleanrl_script_on_two_ranks_equals_one_with_all_environments(ranks):
    def run(seeds):
        envs = synchronize(gym.vector.SyncVectorEnv([create_cleanrl_env] * len(seeds)))
        played = run_episodes(envs, seeds)
        return played, envs.envs[-1].get_wrapper_attr("obs_rms").moments.to_dict()

    (first, state), (second, same_state) = ranks.run(2, lambda rank: run([[0], [1, 2, 3]][rank]))
    expected, whole = run(range(4))
    np.testing.assert_allclose(np.concatenate([first, second], 1), expected, rtol=1e-6, atol=1e-6)
    assert state == same_state and state["count"] == whole["count"] == 4 * (STEPS + 1)


def create_pendulum():
    """The wrappers that PPO scripts for continuous actions commonly use."""
    env = wrappers.FlattenObservation(gym.make("Pendulum-v1", max_episode_steps=7))
    env = wrappers.NormalizeObservation(wrappers.ClipAction(wrappers.RecordEpisodeStatistics(env)))
    env = wrappers.TransformObservation(env, lambda x: np.clip(x, -10, 10), env.observation_space)
    return wrappers.TransformReward(wrappers.NormalizeReward(env), lambda r: np.clip(r, -10, 10))


def train_with_ppo(seeds):
    """The weights of a net whose two outputs are the mean action and the value."""
    envs = synchronize(gym.vector.SyncVectorEnv([create_pendulum] * len(seeds)))
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 2)).double()
    trained = nn.parallel.DistributedDataParallel(net) if dist.is_initialized() else net
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    noises = [np.random.default_rng(seed) for seed in seeds]
    observation = torch.tensor(envs.reset(seed=list(seeds))[0]).double()
    for _ in range(3):
        steps = []
        with torch.no_grad():
            for _ in range(10):
                mean, value = net(observation).unbind(-1)
                action = mean + torch.tensor([noise.normal() for noise in noises])
                after, reward, ended, cut, _ = map(np.asarray, envs.step(action[:, None].numpy()))
                outcome = torch.tensor(reward), torch.tensor(~(ended | cut))
                steps.append((observation, action, mean, value, *outcome))
                observation = torch.tensor(after).double()
            seen, actions, means, values, rewards, alive = map(
                torch.stack, zip(*steps, strict=True)
            )
            returns = [net(observation)[:, 1]]
            for step in reversed(range(len(steps))):
                returns.insert(0, rewards[step] + 0.99 * alive[step] * returns[0])
            returns = torch.stack(returns[:-1])
        batch = RunningMoments().update(returns - values)
        advantages = (returns - values - batch.mean) / batch.std
        for _ in range(2):
            mean, value = trained(seen).unbind(-1)
            ratio = (((actions - means) ** 2 - (actions - mean) ** 2) / 2).exp()
            gain = torch.min(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)
            optimizer.zero_grad()
            (0.1 * (value - returns) ** 2 - gain).mean().backward()
            optimizer.step()
    envs.close()
    return nn.utils.parameters_to_vector(net.parameters()).detach()


def test_ppo_on_two_ranks_equals_one_process(ranks):
    first, second = ranks.run(2, lambda rank: train_with_ppo([[0, 1], [2, 3]][rank]))
    assert torch.equal(first, second)
    torch.testing.assert_close(first, train_with_ppo(range(4)), rtol=1e-6, atol=1e-6)


def test_statistics_that_are_pickled_after_a_reset_count_it_once():
    env = synchronize(create_cleanrl_env())
    env.reset(seed=0)
    statistics = env.get_wrapper_attr("obs_rms")
    for copied in (pickle.loads(pickle.dumps(statistics)), copy.deepcopy(statistics)):
        assert copied.count == statistics.count == 1 + 1e-4


def test_one_environment_alone_equals_gymnasiums_own():
    expected = run_single_env(create_cleanrl_env(), 0)
    for env in (
        synchronize(create_cleanrl_env()),
        copy.deepcopy(synchronize(create_cleanrl_env())),
    ):
        np.testing.assert_allclose(run_single_env(env, 0), expected, rtol=1e-5, atol=1e-5)


def test_single_environments_reset_at_their_own_times(ranks):
    def run_on_rank(rank):
        seen = []
        env = wrappers.TransformObservation(create_cart_pole(), lambda x: seen.append(x) or x, None)
        env = synchronize(wrappers.NormalizeObservation(env))
        for _ in range(rank * 3):
            env.reset(seed=9)
        run_single_env(env, rank)
        env.step(0)
        if rank == 0:  # one rank may evaluate alone
            env.update_running_mean, trained_on = False, list(seen)
            run_single_env(env, 5)
        return np.stack(seen if rank else trained_on), env.obs_rms.moments.to_dict()

    (first, state), (second, same_state) = ranks.run(2, run_on_rank)
    assert state == same_state and len(first) != len(second)
    assert_summarizes(state, np.concatenate([first, second]))


def test_synchronize_continues_from_present_or_assigned_values():
    plain = create_vector_env(2)
    run_episodes(plain, [0, 1])
    continued, assigned = synchronize(copy.deepcopy(plain)), synchronize(create_vector_env(2))
    for name in ("mean", "var", "count"):
        setattr(assigned.return_rms, name, getattr(plain.return_rms, name))
    for envs in (continued, assigned):
        ours, theirs = envs.return_rms, plain.return_rms
        assert (ours.count, ours.mean, ours.var) == (round(theirs.count), theirs.mean, theirs.var)


def test_what_cannot_be_synchronized_raises():
    with pytest.raises(ValueError, match="no NormalizeObservation"):
        synchronize(create_cart_pole())
    envs = synchronize(create_vector_env(1))
    with pytest.raises(ValueError, match="already"):
        synchronize(envs)
    envs.return_rms = wrappers.utils.RunningMeanStd()
    with pytest.raises(TypeError, match="no longer synchronized"):
        run_episodes(envs, [0])


def test_wrappers_in_worker_processes_raise(ranks):
    def run_on_rank(rank):
        import multiprocessing

        multiprocessing.current_process().daemon = False  # so that it may have children
        envs = gym.vector.AsyncVectorEnv([create_cleanrl_env], context="spawn")
        try:
            with pytest.raises(ValueError, match=r"AsyncVectorEnv.*vector\.NormalizeObservation"):
                synchronize(envs)
        finally:
            envs.close()

    ranks.run(1, run_on_rank)
