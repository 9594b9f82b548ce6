"""sb3-contrib's CrossQ with `SyncBatchRenorm`: two ranks on half a batch each, against one."""

from unittest import mock

import torch
import torch.distributed as dist

import syncnorm


def average_gradients(optimizer, arguments, options):
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            dist.all_reduce(parameter.grad)
            parameter.grad /= dist.get_world_size()


def train_agent(rank, size):
    from sb3_contrib import CrossQ
    from sb3_contrib.crossq import policies

    def sample_local_noise(shape, dtype, device):
        return torch.randn(shape[0] * size, *shape[1:]).chunk(size)[rank]

    def sample_local_batch(batch_size, env):
        batch = sample(batch_size * size)
        return type(batch)(*(t if t is None else t.chunk(size)[rank] for t in batch))

    options = {"net_arch": [8], "renorm_warmup_steps": 2, "optimizer_class": torch.optim.SGD}
    options["optimizer_kwargs"] = {}
    with mock.patch.object(policies, "BatchRenorm1d", syncnorm.SyncBatchRenorm):
        agent = CrossQ("MlpPolicy", "Pendulum-v1", seed=0, ent_coef=0.1, policy_kwargs=options)
        agent.learn(agent.learning_starts)
        sample, agent.replay_buffer.sample = agent.replay_buffer.sample, sample_local_batch
        for network in (agent.actor, agent.critic) if size > 1 else ():
            network.optimizer.register_step_pre_hook(average_gradients)
        with mock.patch("torch.distributions.normal._standard_normal", sample_local_noise):
            agent.train(gradient_steps=9, batch_size=16 // size)
    return agent.policy.state_dict()


def test_two_ranks_train_as_one(ranks):
    expected = train_agent(0, 1)
    assert {int(v) for name, v in expected.items() if name.endswith("tracked")} == {3, 9}
    for state in ranks.run(2, lambda rank: train_agent(rank, 2)):
        torch.testing.assert_close(state, expected, rtol=1e-4, atol=1e-5)
