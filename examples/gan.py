"""A GAN with a gradient penalty: torchrun --standalone --nproc-per-node 2 examples/gan.py"""

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import softplus

import syncnorm


def build_network(outputs):
    layers = nn.Linear(2, 16, bias=False), nn.BatchNorm1d(16), nn.SiLU(), nn.Linear(16, outputs)
    return nn.parallel.DistributedDataParallel(syncnorm.convert(nn.Sequential(*layers), fuse=True))


def sample_noise():
    """This rank's share of a batch of 16."""
    return torch.randn(16, 2).chunk(dist.get_world_size())[dist.get_rank()]


def run_step(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


dist.init_process_group("gloo")
torch.manual_seed(0)
generator, critic = build_network(2), build_network(1)
generator_optimizer, critic_optimizer = (
    torch.optim.SGD(m.parameters(), lr=0.05) for m in (generator, critic)
)

for _ in range(30):
    real, fake = (sample_noise() / 2 + 1).requires_grad_(), generator(sample_noise())

    # Two forwards and one backward. The penalty differentiates through the synchronized statistics.
    real_scores, fake_scores = critic(real), critic(fake.detach())
    (gradient,) = torch.autograd.grad(real_scores.square().sum(), real, create_graph=True)
    penalty = gradient.square().sum(1).mean()
    critic_loss = softplus(-real_scores).mean() + softplus(fake_scores).mean()
    run_step(critic_optimizer, critic_loss + 0.1 * penalty)

    run_step(generator_optimizer, softplus(-critic(fake)).mean())

if dist.get_rank() == 0:  # the same number on 1, 2 or 4 ranks, up to rounding
    print(f"result {generator.module.eval()(torch.ones(1, 2)).sum().item():.6f}")
dist.destroy_process_group()
