"""Ranks on GPUs that run different layers, or different calls of one layer."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import syncnorm
from syncnorm.sync.error_counts import COPY_INTERVAL_CALLS


@pytest.fixture(params=["aten", pytest.param("triton", marks=pytest.mark.slow)])
def backend_name(request):
    return {"SYNCNORM_KERNELS": request.param}


@pytest.mark.parametrize("empty_rank", [None, 0])
def test_ranks_that_recompute_different_forwards_are_desynchronized(
    device_ranks, backend_name, empty_rank
):
    def run_rank(rank, device):
        layer = syncnorm.SyncBatchNorm(3).to(device)
        inputs = torch.randn(3, 0 if rank == empty_rank else 4, 3).to(device).requires_grad_()
        outputs = [checkpoint(layer, x, use_reentrant=True) for x in inputs]
        outputs[2].sum().backward()
        with pytest.raises(syncnorm.SyncNormError, match="different forward calls"):
            outputs[rank].sum().backward()

    device_ranks.run(2, run_rank, env=backend_name)


@pytest.mark.parametrize("direction", ["forward", "backward"])
@pytest.mark.parametrize("empty_rank", [None, 0])
def test_without_the_hosts_check_the_device_detects_desynchronized_ranks(
    device_ranks, backend_name, direction, empty_rank
):
    def run_rank(rank, device):
        model = syncnorm.convert(nn.ModuleList(nn.BatchNorm1d(3) for _ in "ab")).to(device)
        x = torch.randn(0 if rank == empty_rank else 4, 3).to(device).requires_grad_()
        if direction == "forward":
            result = model[rank](x)
        else:
            y = [layer(x) for layer in model][rank]
            (result,) = torch.autograd.grad(y, x, torch.ones_like(y))
        assert result.isnan().all()
        with pytest.raises(syncnorm.SyncNormError, match="different layer in an earlier step"):
            for _ in range(2 * COPY_INTERVAL_CALLS):
                model[rank]._sync_context.poll_error_counts(device)  # as each further call would
        assert model[rank].skipped_updates == 0
        if direction == "forward":
            assert not model[rank].running_mean.any() and model[rank].num_batches_tracked == 0

    device_ranks.run(2, run_rank, env={**backend_name, "SYNCNORM_COMPARE": "off"})
