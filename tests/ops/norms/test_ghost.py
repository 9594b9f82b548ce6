import pytest
import torch
from torch import nn

import syncnorm
from tests.support.oracle import assert_close, create_random_tensor
from tests.support.threads import collect_thread_outcomes, run_on_threads

X = create_random_tensor(12, 3) + torch.arange(12.0)[:, None]


@pytest.mark.parametrize("size", [2, 3, 6, 12])
@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_the_result_does_not_depend_on_the_number_of_ranks(ranks, size):
    def run_rank(rank, group):
        layer = syncnorm.convert(nn.BatchNorm1d(3).double(), group, ghost_batch=size)
        return layer(X.chunk(ranks)[rank]), layer.running_var

    outputs, variances = zip(*run_on_threads(ranks, run_rank), strict=True)
    runs = X.split(size)
    assert_close(torch.cat(outputs), torch.cat([nn.BatchNorm1d(3).double()(x) for x in runs]))
    assert_close(variances[-1], 0.9 + 0.1 * sum(x.var(0) for x in runs) / len(runs))


def test_a_size_that_does_not_divide_names_those_that_do():
    def run_rank(rank, group):
        layer = syncnorm.SyncBatchNorm(3, process_group=group, ghost_batch=5).double()
        with pytest.raises(ValueError, match=r"5 does not divide the 12 .*\[1, 2, 3, 4, 6, 12\]"):
            layer(X.chunk(2)[rank])
        assert layer.num_batches_tracked == 0
        layer.ghost_batch = 4
        return layer(X.chunk(2)[rank])

    assert all(
        isinstance(outcome, torch.Tensor) for outcome in collect_thread_outcomes(2, run_rank)
    )


def test_inside_local_the_last_run_may_be_short():
    with syncnorm.local(syncnorm.SyncBatchNorm(3, ghost_batch=5).double()) as layer:
        assert_close(layer(X), torch.cat([nn.BatchNorm1d(3).double()(x) for x in X.split(5)]))


@pytest.mark.parametrize(
    "options",
    [{"ghost_batch": size} for size in (0, 2.5, True)]
    + [{"ghost_batch": 2, "statistics": "neighbor"}],
)
def test_bad_options_change_nothing(options):
    layer = nn.BatchNorm1d(3)
    with pytest.raises(ValueError, match="ghost_batch"):
        syncnorm.convert(layer, **options)
    assert type(layer) is nn.BatchNorm1d
    with pytest.raises(ValueError, match="ghost_batch"):
        syncnorm.SyncBatchNorm(3, **options)


def test_second_derivatives_need_neither_the_layer_nor_its_present_options():
    x = create_random_tensor(8, 3, 2)

    def compute_gradient(x, group, change):
        layer = syncnorm.SyncBatchNorm(3, process_group=group, ghost_batch=2).double()
        loss = layer(x.requires_grad_()).sin().sum()
        layer.ghost_batch = 4 if change else 2
        (slope,) = torch.autograd.grad(loss, x, create_graph=True)
        del layer, loss
        return torch.autograd.grad(slope.square().sum(), x)[0]

    actual = run_on_threads(2, lambda rank, group: compute_gradient(x.chunk(2)[rank], group, True))
    assert_close(torch.cat(actual), compute_gradient(x.clone(), None, False))
