"""Every layer on DTensors of every sharding."""

import itertools
import math

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor, Partial
from torch.distributed.tensor.debug import CommDebugMode
from torch.utils.checkpoint import checkpoint

import syncnorm
from syncnorm import SyncNormError
from syncnorm.transports.lookup import get_transport
from tests.dtensor.cases import (
    BATCH,
    CHANNEL,
    COLUMN,
    LAYERS,
    OLD_DTENSOR,
    ROW,
    Case,
    R,
    check_all,
    compile_fresh,
    create_mesh,
    distribute_state,
    gather_tensor,
    shard_tensor,
)
from tests.support.oracle import assert_close, create_random_tensor, to_channels_last

SHARDINGS = (R, BATCH, CHANNEL, ROW)


def run(ranks, cases, *shape, **options):
    outcomes = ranks.run(
        math.prod(shape), lambda rank: check_all(cases, create_mesh(*shape)), timeout=500, **options
    )
    assert all(buffers == outcomes[0] for buffers in outcomes)


def test_one_dimension(ranks):
    """Two ranks cut a group of channels and a ghost batch in two, and five rows unevenly."""
    cases = []
    for kind, placement in itertools.product(LAYERS, SHARDINGS):
        cases += [
            Case(kind, [placement], extras="plain"),
            Case(kind, [placement], state=[R], dtype=torch.float32, layout=to_channels_last),
            Case(kind, [placement], state=[BATCH], extras="sharded", training=placement != CHANNEL),
        ]
    cases += [Case("batch", [BATCH], (5, 3), dtype=torch.bfloat16)]
    cases += [Case("renorm", [CHANNEL], state=[BATCH]), Case("batch", [ROW], training=False)]
    run(ranks, cases, 2)


def test_empty_shards(ranks):
    cases = [
        Case(kind, [placement], shape, extras="sharded", state=state)
        for kind in LAYERS
        for placement, shape, state in [
            (BATCH, (2 if kind == "ghost" else 1, 3, 5), None),
            (CHANNEL, (2, 1, 5), None),
            (CHANNEL, (2, 1, 5), [BATCH]),
            (ROW, (2, 3, 1, 5), [R]),
        ]
    ]
    run(ranks, [*cases, Case("batch", [CHANNEL], (2, 1, 5), training=False)], 2)


def test_two_dimensions(ranks):
    pairs = [
        (BATCH, ROW),
        (ROW, COLUMN),
        (CHANNEL, BATCH),
        (ROW, CHANNEL),
        (CHANNEL, CHANNEL),
        (BATCH, BATCH),
        (R, ROW),
    ]
    cases = [
        Case(kind, pair, (2, 3, 5, 3), state=[None, [R, R], [R, BATCH]][index % 3], extras=extras)
        for index, (pair, kind) in enumerate(itertools.product(pairs, LAYERS))
        for extras in [["plain", "sharded"][index // 3 % 2]]
    ]
    cases += [Case("group", pair, (2, 6, 5, 3)) for pair in pairs[2:5]]
    run(ranks, cases, 2, 2)


def wrap_in_checkpoint(layer):
    return lambda *inputs: checkpoint(layer, *inputs, use_reentrant=False)


def test_checkpointing_and_second_derivatives(ranks):
    cases = [
        Case(kind, [placement], **options)
        for kind, placement in itertools.product(LAYERS, (BATCH, CHANNEL, ROW))
        for options in ({"wrap": wrap_in_checkpoint, "state": [BATCH]}, {"second_order": True})
        if not (OLD_DTENSOR and "second_order" in options)
    ]
    run(ranks, cases, 2, env={"SYNCNORM_KERNELS": "reference", "SYNCNORM_SHM": "0"})


def test_compile(ranks):
    cases = [
        Case("renorm", [CHANNEL], state=[R], wrap=compile_fresh),
        Case("batch", [BATCH], extras="plain", wrap=compile_fresh),
    ]
    run(ranks, cases, 2)


@pytest.mark.slow
def test_compile_with_inductor(ranks):
    def wrap(layer):
        return compile_fresh(layer, "inductor")

    cases = [
        Case("group", [CHANNEL], wrap=wrap),
        Case("ghost", [BATCH], state=[BATCH], extras="sharded", wrap=wrap),
    ]
    run(ranks, cases, 2)


def test_only_small_messages_are_sent(ranks):
    length = 4 if OLD_DTENSOR else 5  # The old one gathers the gradient of uneven shards itself.

    def run_rank(rank):
        mesh, counts = create_mesh(2), {}
        transport = get_transport(mesh, torch.device("cpu"))
        for kind, placement in itertools.product(LAYERS, SHARDINGS):
            layer = LAYERS[kind](6).double()
            x = shard_tensor(create_random_tensor(6, 6, length), mesh, [placement]).requires_grad_()
            before = transport.sequence_number
            with CommDebugMode() as forward:
                y = layer(x)
            with CommDebugMode() as backward:
                y.backward(y.detach())
            collectives = {op.__name__: n for op, n in backward.get_comm_counts().items()}
            assert forward.get_total_counts() == 0
            assert collectives == ({} if placement == R else {"all_reduce": 2})  # weight and bias
            counts.setdefault(kind, []).append(transport.sequence_number - before)
        return counts

    # Replicated, by batch, by channel and by position. Channel shards meet for running statistics.
    assert ranks.run(2, run_rank)[0] == {
        **{kind: [0, 2, 1, 2] for kind in ("batch", "ghost", "renorm", "tracked")},
        "group": [0, 0, 3, 2],
        "instance": [0, 0, 0, 2],
    }


def test_one_bad_channel_skips_the_update_on_all_shards(ranks):
    def run_rank(rank):
        x, layer = create_random_tensor(4, 4), syncnorm.SyncBatchNorm(4).double()
        x[0, 3] = math.inf
        y = layer(shard_tensor(x, create_mesh(2), [CHANNEL]))
        assert gather_tensor(y)[:, :3].isfinite().all()
        return layer.running_mean.tolist(), int(layer.num_batches_tracked), layer.skipped_updates

    assert ranks.run(2, run_rank) == [([0, 0, 0, 0], 0, 1)] * 2


def test_partial_input_and_shards_of_any_size(ranks):
    x = create_random_tensor(6, 3, 2)
    expected = nn.functional.batch_norm(x, None, None, training=True)

    def run_rank(rank):
        mesh, layer = create_mesh(2), syncnorm.SyncBatchNorm(3, track_running_stats=False).double()
        y = layer(DTensor.from_local(x * (0.25, 0.75)[rank], mesh, [Partial()]))
        assert y.placements == (R,)
        assert_close(y.to_local(), expected)

        own = x.split([1, 5])[rank]
        uneven = DTensor.from_local(own, mesh, [BATCH], shape=x.shape, stride=x.stride())
        assert_close(layer.eval()(uneven).to_local(), expected.split([1, 5])[rank])
        with pytest.raises(SyncNormError, match="its offset is unknown"):
            LAYERS["ghost"](3).double()(uneven)

    ranks.run(2, run_rank)


def test_tools(ranks):
    x, mask = create_random_tensor(4, 6, 6), torch.tensor([[1, 1, 0]] * 2 + [[1, 0, 0]] * 2)

    def run_rank(rank):
        mesh = create_mesh(2)
        for placement in (BATCH, CHANNEL, ROW):
            layer, plain = syncnorm.SyncBatchNorm(6).double(), nn.BatchNorm1d(6).double()
            distribute_state(layer, mesh, [BATCH])
            with (
                syncnorm.accumulating(layer),
                syncnorm.masked(layer, shard_tensor(mask, mesh, [BATCH])),
            ):
                layer(shard_tensor(x, mesh, [placement]))
                layer(shard_tensor(x + 1, mesh, [placement]))
            real = x.movedim(1, -1)[mask.bool().repeat_interleave(2, 1)]
            plain(torch.cat([real, real + 1]))
            assert_close(gather_tensor(layer.running_var), plain.running_var)
            assert gather_tensor(layer.num_batches_tracked) == 1

        layer, given = syncnorm.SyncBatchNorm(6).double(), shard_tensor(x, mesh, [BATCH])
        if rank == 0:
            with syncnorm.local(layer):
                y = layer(given).to_local()
                y.sum().backward()
                layer(shard_tensor(x, mesh, [CHANNEL]))
            assert_close(y, nn.functional.batch_norm(x[:2], None, None, training=True))
            assert not layer.running_mean.any()

        options = {"forward": lambda model, placement: model(shard_tensor(x, mesh, [placement[0]]))}
        syncnorm.recalibrate(layer, [[ROW]], progress=False, **options)
        assert_close(layer.running_var, x.var((0, 2)))
        with pytest.raises(SyncNormError, match="would count values twice"):
            syncnorm.recalibrate(layer, [[R]], progress=False, **options)

    ranks.run(2, run_rank)


def test_errors(ranks):
    x = create_random_tensor(4, 6, 5).float()

    def run_rank(rank):
        mesh, layer = create_mesh(2), syncnorm.SyncBatchNorm(6)
        given = shard_tensor(x, mesh, [BATCH])
        with pytest.raises(ValueError, match=r"expected 5 channels.*\(4, 6, 5\)"):
            syncnorm.SyncBatchNorm(5)(given)
        with pytest.raises(ValueError, match=r"mask of shape \(2, 5\) does not fit"):
            layer(given, torch.ones(2, 5, dtype=torch.bool))
        with pytest.raises(ValueError, match="does not divide the 4 samples"):
            syncnorm.SyncBatchNorm(6, ghost_batch=3)(given)
        with pytest.raises(SyncNormError, match=r"(?s)out of step.*Shard\(0\).*Shard\(2\)"):
            layer(shard_tensor(x, mesh, [(BATCH, ROW)[rank]]))
        by_channel, group_norm = shard_tensor(x, mesh, [CHANNEL]), LAYERS["group"](6)
        with pytest.raises(SyncNormError, match="incompatible with channel shards"):
            syncnorm.SyncBatchNorm(6, statistics="neighbor")(by_channel)
        with syncnorm.local(group_norm), pytest.raises(SyncNormError, match="span channel shards"):
            group_norm(by_channel)
        layer.process_group = dist.group.WORLD
        assert not layer.running_mean.any()
        assert_close(gather_tensor(layer(given)), nn.BatchNorm1d(6)(x))

    ranks.run(2, run_rank)


def test_on_accelerators(device_ranks):
    cases = [
        Case(kind, [placement], dtype=torch.float32, extras=extras)
        for kind in LAYERS
        for placement, extras in ((BATCH, None), (CHANNEL, "plain"), (ROW, "sharded"))
    ]
    outcomes = device_ranks.run(
        2,
        lambda rank, device: check_all(cases, create_mesh(2, device_type=device.type)),
        timeout=500,
    )
    assert outcomes[0] == outcomes[1]


@pytest.mark.slow
def test_compile_on_accelerators(device_ranks):
    cases = [
        Case("batch", [BATCH], dtype=torch.float32, wrap=compile_fresh),
        Case("group", [CHANNEL], dtype=torch.float32, wrap=compile_fresh),
    ]
    device_ranks.run(
        2,
        lambda rank, device: check_all(cases, create_mesh(2, device_type=device.type)),
        timeout=500,
    )


def test_tensor_input_with_a_dtensor_residual_changes_nothing(ranks):
    def run_rank(rank):
        layer, x = syncnorm.SyncBatchNorm(6).double(), create_random_tensor(4, 6, 2)
        with pytest.raises(TypeError, match="from_local"):
            layer(x, residual=shard_tensor(x, create_mesh(2), [ROW]))
        return int(layer.num_batches_tracked)

    assert ranks.run(2, run_rank) == [0, 0]
