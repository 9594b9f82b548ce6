"""Normalize observations and rewards alike on ranks whose episodes differ in length.

torchrun --standalone --nproc-per-node 2 examples/rl.py moments.json
"""

import sys

import gymnasium as gym
import torch
import torch.distributed as dist
from torch import nn

import syncnorm


def main(path: str) -> None:
    rank = dist.get_rank()
    env = gym.make("CartPole-v1")
    torch.manual_seed(0)
    # With sync=False the layer only accumulates, so each rank may take any number of steps.
    observations = syncnorm.RunningNorm(4, clip=10, sync=False)
    policy = nn.Sequential(observations, nn.Linear(4, 2))
    returns = syncnorm.RunningMoments()

    for episode in range(5):
        observation, _ = env.reset(seed=100 * rank + episode)
        total, done = 0.0, False
        while not done:
            with torch.no_grad():
                logits = policy(torch.from_numpy(observation))
            action = torch.distributions.Categorical(logits=logits).sample().item()
            observation, reward, terminated, truncated, _ = env.step(action)
            total, done = total + float(reward), terminated or truncated
        returns.update(total, sync=False)
        syncnorm.sync_moments({"observations": observations, "returns": returns})  # one exchange

    observations.moments.save_json(path)  # safe on all ranks at once
    print(f"rank {rank}: {observations.moments.count} steps, mean return {returns.mean:.1f}")


if __name__ == "__main__":
    dist.init_process_group("gloo")
    main(sys.argv[1] if len(sys.argv) > 1 else "moments.json")
    dist.destroy_process_group()
