"""Images too large for one device: torchrun --standalone --nproc-per-node 2 examples/split_image.py

Each rank holds a horizontal strip of the same images. Three things must reach across the cuts:
the norms (`sample_group=`), the convolutions (`StripConv2d`) and the loss (`functional.mean`).
The script compares outputs and gradients with those of one process on the whole images.
"""

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F

import syncnorm
from syncnorm import functional


def add_borders(strip, width):
    """Add `width` lines of pixels from the strips above and below, or zeros at the image's edge.

    `functional.gather` is differentiable, so the borders' gradients return to their owners. It
    sends each border to all ranks, which is cheap while few ranks share an image.
    """
    if strip.shape[2] < width:
        raise ValueError(f"A strip of height {strip.shape[2]} has no border of {width}.")
    borders = torch.cat([strip[:, :, :width], strip[:, :, -width:]], dim=2)
    # The pieces are: zeros, the top and the bottom of each rank in turn, and zeros again.
    pieces = F.pad(functional.gather(borders, dim=2), (0, 0, width, width)).split(width, dim=2)
    top = 1 + 2 * dist.get_rank()
    return torch.cat([pieces[top - 1], strip, pieces[top + 2]], dim=2)


class StripConv2d(nn.Conv2d):
    """A convolution with zero padding of half its kernel, whose input is this rank's strip."""

    def forward(self, strip):
        vertical, horizontal = self.padding
        is_last = dist.get_rank() == dist.get_world_size() - 1
        if strip.shape[2] % self.stride[0] and not is_last:
            raise ValueError(f"The stride does not divide a strip of height {strip.shape[2]}.")
        x = add_borders(strip, vertical) if vertical else strip
        padding = (0, horizontal)
        return F.conv2d(x, self.weight, self.bias, self.stride, padding, self.dilation, self.groups)


def build_network(conv):
    torch.manual_seed(0)
    return nn.Sequential(
        conv(3, 8, 5, padding=2),
        nn.GroupNorm(2, 8),
        nn.SiLU(),
        conv(8, 16, 3, stride=2, padding=1),
        nn.InstanceNorm2d(16, affine=True),
        nn.SiLU(),
        nn.Upsample(scale_factor=2),  # the nearest pixel is always in the same strip
        conv(16, 3, 3, padding=1),
    ).double()


def get_local_strip(images):
    """The cuts fall on even lines, because the network halves the height once."""
    pairs = images.unflatten(2, (-1, 2)).tensor_split(dist.get_world_size(), dim=2)
    return pairs[dist.get_rank()].flatten(2, 3)


def compute_errors(model):
    """How far `model` on strips is from the unconverted network on whole images."""
    unsplit_model = build_network(nn.Conv2d)
    images, targets = torch.randn(2, 2, 3, 22, 16, dtype=torch.float64)
    strip = get_local_strip(images).clone().requires_grad_()

    expected = unsplit_model(images.requires_grad_())
    (expected - targets).square().mean().backward()

    wrapped = nn.parallel.DistributedDataParallel(model)
    output = wrapped(strip)
    functional.mean((output - get_local_strip(targets)).square()).backward()

    def flatten_gradients(module):
        return torch.cat([parameter.grad.flatten() for parameter in module.parameters()])

    def compute_distance(actual, reference):
        return (
            functional.amax((actual - reference).abs()) / functional.amax(reference.abs())
        ).item()

    # Every rank has computed the loss. DDP's average makes up for that in the parameters only.
    input_gradient = strip.grad / dist.get_world_size()
    return {
        "outputs": compute_distance(output, get_local_strip(expected)),
        "parameter gradients": compute_distance(
            flatten_gradients(wrapped), flatten_gradients(unsplit_model)
        ),
        "input gradients": compute_distance(input_gradient, get_local_strip(images.grad)),
    }


dist.init_process_group("gloo")
for name, conv in (("norms alone", nn.Conv2d), ("norms and borders", StripConv2d)):
    model = syncnorm.convert(build_network(conv), sample_group=dist.group.WORLD)
    results = compute_errors(model)
    if dist.get_rank() == 0:
        print(f"{name}:", ", ".join(f"{key} off by {x:.1e}" for key, x in results.items()))
dist.destroy_process_group()
