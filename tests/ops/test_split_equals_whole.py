import itertools

import pytest
import torch
import torch.distributed as dist
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch import nn

import syncnorm
from syncnorm.transports.threads import ThreadTransport
from tests.support.oracle import (
    DTYPES,
    assert_close,
    compute_reference,
    create_random_tensor,
    to_channels_last,
)
from tests.support.split import Split, create_batches, create_loss_weights, randomize_parameters
from tests.support.threads import run_on_threads

LAYOUTS = {
    "contiguous": lambda x: x,
    "channels last": to_channels_last,
    "reversed": lambda x: (
        x.permute(*reversed(range(x.dim()))).contiguous().permute(*reversed(range(x.dim())))
    ),
    "sliced": lambda x: torch.stack([x, x], -1)[..., 0],
    "sliced channels last": lambda x: to_channels_last(torch.cat([x, x], 1))[:, : x.shape[1]],
}


@st.composite
def draw_splits(draw):
    channels, spatial = draw(st.integers(1, 40)), draw(st.integers(0, 3))
    shape = st.tuples(st.integers(0, 4), st.just(channels), *[st.integers(1, 6)] * spatial)
    shapes = draw(st.lists(shape, min_size=1, max_size=4))
    inputs = create_batches(*shapes, dtype=draw(st.sampled_from(DTYPES)))
    assume(sum(x.numel() for x in inputs) >= 6 * channels)  # fewer amplify rounding without bound
    return [LAYOUTS[draw(st.sampled_from(list(LAYOUTS)))](x) for x in inputs]


@settings(max_examples=150)
@given(draw_splits())
def test_any_split_dtype_and_layout(inputs):
    Split(inputs).check_on_threads()


def test_the_definition_is_pytorchs_layer():
    split = Split(create_batches((2, 3, 4), (3, 3, 4)))
    whole = randomize_parameters(nn.BatchNorm1d(3).double())
    x = torch.cat(split.inputs).requires_grad_()
    y = whole(x)
    y.backward(
        torch.cat([create_loss_weights(part, rank) for rank, part in enumerate(split.inputs)])
    )
    first, second = split.compute_expected()
    assert_close(torch.cat([first["y"], second["y"]]), y)
    assert_close(torch.cat([first["x"], second["x"]]), x.grad)
    assert_close(first["weight"] + second["weight"], whole.weight.grad)
    assert_close(first["running_var"], whole.running_var)


@pytest.mark.parametrize(
    ("layer", "native"),
    [
        (syncnorm.SyncBatchNorm(4, momentum=0.0), nn.BatchNorm1d(4, momentum=0.0)),
        (syncnorm.SyncBatchNorm(4, momentum=None), nn.BatchNorm1d(4, momentum=None)),
        (syncnorm.SyncGroupNorm(2, 4), nn.GroupNorm(2, 4)),
        (
            syncnorm.SyncInstanceNorm(4, 1e-5, 0.1, True, True),
            nn.InstanceNorm1d(4, 1e-5, 0.1, True, True),
        ),
    ],
)
def test_the_definition_follows_pytorch_over_several_steps(layer, native):
    layer, native = (
        randomize_parameters(layer.double()),
        randomize_parameters(native.double()),
    )
    for x in create_batches((3, 4, 5), (2, 4, 6)):
        assert_close(compute_reference(layer, x), native(x))
    torch.testing.assert_close(layer.state_dict(), native.state_dict(), rtol=1e-10, atol=1e-10)


@pytest.mark.parametrize(
    "shapes",
    [
        [(2, 3, 3, 3), (2, 3, 5, 5)],
        [(0, 3, 4, 4), (4, 3, 4, 4)],
        [(1, 8), (1, 8)],
        [(2, 3, 0), (1, 3, 1), (2, 3, 7)],
        [(3, 5000), (2, 5000)],
    ],
    ids=["uneven maps", "empty rank", "one sample each", "empty map", "wide"],
)
def test_on_real_processes(ranks, route, shapes):
    split = Split(create_batches(*shapes))
    split.verify(ranks.run(len(shapes), split.run, env=route))


def test_subgroups_pool_separately(ranks, route):
    draw_splits = [Split(create_batches((2, 3, 4), (size, 3, 5))) for size in (1, 3)]

    def run_rank(rank):
        groups = [dist.new_group([0, 2]), dist.new_group([1, 3])]
        return draw_splits[rank % 2].run(rank // 2, groups[rank % 2])

    results = ranks.run(4, run_rank, env=route)
    draw_splits[0].verify(results[0::2])
    draw_splits[1].verify(results[1::2])


def test_the_group_is_found_at_call_time(ranks):
    x = create_random_tensor(6, 3)

    def run_rank(rank, start_group):
        layer, own = syncnorm.SyncBatchNorm(3).double(), x.chunk(2)[rank]
        alone = layer(own).detach()
        start_group()
        return alone, layer(own).detach()

    plain = nn.BatchNorm1d(3).double()
    for rank, (alone, together) in enumerate(ranks.run(2, run_rank, start_group=False)):
        assert_close(alone, plain(x.chunk(2)[rank]))
        assert_close(together, plain(x).chunk(2)[rank])


@pytest.mark.parametrize(
    ("affine", "bias", "track", "momentum"),
    list(itertools.product([True, False], [True, False], [True, False], [0.3, None])),
)
def test_options(kernels, affine, bias, track, momentum):
    options = {"affine": affine, "bias": bias, "track_running_stats": track, "momentum": momentum}
    Split(create_batches((2, 3, 4), (3, 3, 2)), options).check_on_threads()


@pytest.mark.parametrize("momentum", [0.1, None])
def test_several_steps_then_eval(kernels, momentum):
    steps = [create_random_tensor(5, 3, 4, seed=step) * (1 + step) for step in range(4)]

    def run_eval(layer, part):
        for x in steps:
            layer(x[part])
        return layer.eval()(steps[0])

    def run_rank(rank, group):
        layer = syncnorm.SyncBatchNorm(3, momentum=momentum, process_group=group).double()
        return run_eval(layer, slice(rank, None, 2))

    for y in run_on_threads(2, run_rank):
        assert_close(y, run_eval(nn.BatchNorm1d(3, momentum=momentum).double(), slice(None)))


def test_all_ranks_empty(kernels):
    split = Split(create_batches((0, 3, 4), (0, 3, 4)))
    for result in run_on_threads(2, split.run):
        assert result["y"].shape == result["x"].shape == (0, 3, 4)
        assert result["weight"].tolist() == result["running_mean"].tolist() == [0, 0, 0]
        assert result["running_var"].tolist() == [1, 1, 1]
        assert result["num_batches_tracked"] == 0


def test_cancellation(kernels):
    inputs = [torch.tensor([[10000.0, 0.1]]), torch.tensor([[10001.0, 0.1], [10002.0, 0.1]])]
    for result in run_on_threads(2, Split(inputs, {"momentum": 1.0}).run):
        assert result["running_var"].tolist() == [1.0, 0.0]  # unbiased; the population's is 2/3


@pytest.mark.parametrize("layout", ["contiguous", "channels last"])
@pytest.mark.parametrize("outlier", [None, (0, 0), (0, -1), (1, 0), (1, 777)])
def test_large_mean_and_outliers(layout, outlier):
    inputs = [(x + 1e4).float() for x in create_batches((3, 4, 9000), (2, 4, 1000))]
    if outlier:
        inputs[outlier[0]][0, :, outlier[1]] = torch.tensor([0, -1e6, 1e12, 1.01e4])
    Split([LAYOUTS[layout](x) for x in inputs]).check_on_threads()


def test_backends_agree_on_the_bits_of_the_buffers(ranks):
    """One rank may have had to fall back."""
    split = Split(create_batches((2, 37, 4), (3, 37, 5), (1, 37, 9)))

    def run_rank(rank):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("SYNCNORM_KERNELS", "reference" if rank else "numba")
            return split.run(rank)

    split.verify(ranks.run(3, run_rank))


def test_counts_are_exact_past_what_float32_holds():
    many = 2**24 + 1

    def run_rank(rank, group):
        layer = syncnorm.SyncBatchNorm(1, momentum=1.0, process_group=group).double()
        with torch.no_grad():
            layer(torch.full((1, 1, 2 if rank else many), float(rank), dtype=torch.bfloat16))
        return layer.running_mean.item()

    assert run_on_threads(2, run_rank) == [2 / (many + 2)] * 2


@pytest.mark.parametrize(
    ("options", "training", "expected"),
    [
        ({}, True, (1, 2)),
        ({"statistics": "neighbor"}, True, (1, 2)),
        ({"statistics": "detached"}, True, (1, 1)),
        ({}, False, (0, 0)),
        ({"track_running_stats": False}, False, (0, 0)),
    ],
)
def test_number_of_exchanges(options, training, expected):
    def run_rank(rank, group: ThreadTransport):
        layer = syncnorm.SyncBatchNorm(3, process_group=group, **options).train(training)
        y = layer(torch.randn(4, 3, requires_grad=True))
        after_forward = group.sequence_number
        y.sum().backward()
        return after_forward, group.sequence_number

    assert run_on_threads(2, run_rank) == [expected] * 2
