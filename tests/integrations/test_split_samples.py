"""The group and instance norms of real networks, on samples that are split over two ranks.

Splitting the convolutions is the job of the user's halo exchange. Here each norm is handed its
rank's slab, and the slabs of its output are joined again.
"""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import syncnorm
from tests.support.oracle import assert_close, create_random_tensor


class JoinSlabs(torch.autograd.Function):
    """Every rank gets the whole tensor, and will compute the same loss from it."""

    @staticmethod
    def forward(ctx, whole):
        dist.all_reduce(whole := whole.contiguous().clone())
        return whole

    @staticmethod
    def backward(ctx, grad):
        return grad


def split_at_norms(model, rank):
    def select_slab(layer, inputs):
        x, edge = inputs[0].view_as(inputs[0]), inputs[0].shape[2] // 3
        x.register_hook(JoinSlabs.apply)
        layer.padding_sizes = (edge, 0) if rank else (0, x.shape[2] - edge)
        return x.tensor_split([edge], 2)[rank]

    def join_slabs(layer, inputs, y):
        return JoinSlabs.apply(nn.functional.pad(y, (0, 0) * (y.dim() - 3) + layer.padding_sizes))

    layers = [m for m in model.modules() if hasattr(m, "skipped_updates")]
    for layer in layers:
        layer.register_forward_pre_hook(select_slab)
        layer.register_forward_hook(join_slabs)
    return len(layers)


def assert_split_matches_whole(ranks, build_model, call, x):
    def compute_results(model):
        leaf = x.clone().requires_grad_()
        y = call(model, leaf)
        return y.detach(), *torch.autograd.grad(y.sin().sum(), leaf)

    def run_rank(rank):
        model = syncnorm.convert(build_model(), sample_group=dist.group.WORLD)
        assert split_at_norms(model, rank) > 2
        return compute_results(model.eval())

    torch.manual_seed(0)
    for actual, expected in zip(
        ranks.run(2, run_rank)[1], compute_results(build_model().eval()), strict=True
    ):
        assert_close(actual, expected)


@pytest.mark.torchscript
def test_a_monai_unet_on_slabs_of_a_volume(ranks):
    def build_model():
        from monai.networks.nets import UNet

        return UNet(3, 1, 2, channels=(4, 4, 8), strides=(2, 2), norm="instance").double()

    assert_split_matches_whole(
        ranks, build_model, nn.Module.__call__, create_random_tensor(2, 1, 12, 8, 8)
    )


def test_a_diffusers_autoencoder_on_strips_of_an_image(ranks):
    def build_model():
        from diffusers import AutoencoderKL

        return AutoencoderKL(block_out_channels=(8,), norm_num_groups=2).double()

    assert_split_matches_whole(
        ranks, build_model, lambda model, x: model(x).sample, create_random_tensor(2, 3, 8, 8)
    )
