"""Off the CPU a step reads no value on the host. The meta device raises if anything tries."""

from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from timm.layers import BatchNormAct2d
from torch.testing._internal.distributed.fake_pg import FakeStore

import syncnorm
from syncnorm import messages
from syncnorm.sync import error_counts as error_counts
from syncnorm.transports.device import DeviceTransport
from syncnorm.transports.lookup import get_transport
from tests.support.split import Split, create_batches

META = torch.device("meta")


@pytest.fixture
def collectives(monkeypatch):
    """Eight fake ranks. Gives the labels of the exchanges that ran on the device."""
    labels = []

    def wrap_collective(collective):
        def record_collective(self, collective_key, *arguments):
            labels.append(collective_key.text)
            return collective(self, collective_key, *arguments)

        return record_collective

    for name in ("all_gather", "all_reduce_in_place"):
        monkeypatch.setattr(DeviceTransport, name, wrap_collective(getattr(DeviceTransport, name)))
    dist.init_process_group("fake", store=FakeStore(), rank=3, world_size=8)
    yield labels
    dist.destroy_process_group()


@pytest.mark.parametrize("size", [0, 1, 4])
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("statistics_mode", ["pooled", "detached", "neighbor"])
def test_a_training_step_on_the_meta_device(collectives, statistics_mode, masked, size):
    layer = syncnorm.SyncBatchNorm(
        3, momentum=None, activation="silu", statistics=statistics_mode
    ).to(META)
    x = torch.empty(size, 3, 1, device=META, dtype=torch.bfloat16, requires_grad=True)
    layer(x, x[:, 0] > 0 if masked else None, residual=x).sum().backward()
    assert x.grad.shape == x.shape and layer.weight.grad.is_meta
    assert len(collectives) == (1 if statistics_mode == "detached" else 2)


def test_a_subclass_and_a_penalty_on_the_meta_device(collectives):
    layer = syncnorm.convert(BatchNormAct2d(3, act_layer=torch.nn.ELU)).to(META)
    x = torch.empty(2, 3, 4, 4, device=META, requires_grad=True)
    (slope,) = torch.autograd.grad(layer(x).sum(), x, create_graph=True)
    slope.square().sum().backward()
    assert any("second order" in collective_key for collective_key in collectives)


def test_shape_inference_under_a_real_group_exchanges_nothing(ranks):
    assert ranks.run(2, lambda rank: get_transport(None, META)) == [None, None]


def test_the_device_transport_with_values(ranks):
    """Over gloo on the CPU, which has values to check. Only the kernels compare the tags."""
    split = Split(create_batches((2, 3, 4), (0, 3, 4), (3, 3, 5)), order=2)

    def run_rank(rank):
        group = DeviceTransport(dist.group.WORLD)
        layers = torch.nn.ModuleList(syncnorm.SyncBatchNorm(3, process_group=group) for _ in "ab")
        with pytest.raises(syncnorm.SyncNormError, match="different layer"):
            syncnorm.convert(layers)[rank % 2](torch.randn(4, 3))
        assert not layers[rank % 2].running_mean.any()
        return split.run(rank, group)

    split.verify(ranks.run(3, run_rank))


@pytest.mark.parametrize(
    ("flag", "error"),
    [(messages.ONE_VALUE, ValueError), (messages.DESYNCHRONIZED, syncnorm.SyncNormError)],
)
def test_errors_counted_on_a_device_are_raised_once_their_copy_arrives(monkeypatch, flag, error):
    event = SimpleNamespace(query=lambda: False)
    stream = SimpleNamespace(record_event=lambda: event)
    monkeypatch.setattr(torch.accelerator, "current_stream", lambda device: stream)
    layer, device = syncnorm.SyncBatchNorm(3), torch.device("cpu")
    counts = layer._sync_context.poll_error_counts(device)
    counts[[0, flag.bit_length() - 1]] += 1
    for _ in range(3 * error_counts.COPY_INTERVAL_CALLS):
        layer._sync_context.poll_error_counts(device)  # the device is busy, and nobody waits for it
    event.query = lambda: True
    with pytest.raises(error, match="in an earlier step"):
        for _ in range(error_counts.COPY_INTERVAL_CALLS + 2):
            layer._sync_context.poll_error_counts(device)
    for _ in range(3 * error_counts.COPY_INTERVAL_CALLS):
        layer._sync_context.poll_error_counts(device)
    assert layer.skipped_updates == 1
