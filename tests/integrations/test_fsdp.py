import pytest
import torch
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard

import syncnorm
from tests.integrations.training import (
    IMAGES,
    assert_states_equal,
    create_batches,
    get_module_types,
    train_model,
    train_single_process,
)
from tests.support.nets import create_small_cnn

ORDERS = pytest.mark.parametrize("order", ["convert first", "shard first"])
UNITS = pytest.mark.parametrize("units", [(), (0, 3), (1, 4)], ids=["root", "convs", "norms"])


def shard_model(model, units, **options):
    mesh = init_device_mesh("cpu", (2,))
    for index in units:
        fully_shard(model[index], mesh=mesh, **options)
    return fully_shard(model, mesh=mesh, **options)


def prepare_model(model, order, units, fuse=False, **options):
    if order == "convert first":
        return shard_model(syncnorm.convert(model, fuse=fuse), units, **options)
    return syncnorm.convert(shard_model(model, units, **options), fuse=fuse)


def get_full_state(model):
    return get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))


@ORDERS
@UNITS
@pytest.mark.parametrize("variant", ["stock", "fused", "own forward"])
def test_two_ranks_train_as_one_process(ranks, order, units, variant):
    own_forward = variant == "own forward"

    def run_rank(rank):
        model = prepare_model(create_small_cnn(own_forward), order, units, fuse=variant == "fused")
        return get_full_state(train_model(model, create_batches(rank)))

    assert_states_equal(
        ranks.run(2, run_rank), train_single_process(own_forward=own_forward).state_dict()
    )


@ORDERS
@UNITS
def test_bfloat16_parameters(ranks, order, units):
    """One step, so that the comparison is of one rounding and not of its growth."""
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)

    def run_rank(rank):
        model = prepare_model(create_small_cnn(dtype=torch.float32), order, units, mp_policy=policy)
        return get_full_state(train_model(model, create_batches(rank)[:1]))

    first, second = ranks.run(2, run_rank)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert first["1.running_var"].dtype == torch.float32
    start = create_small_cnn().state_dict()
    for name, expected_value in (
        train_model(create_small_cnn(), create_batches()[:1]).state_dict().items()
    ):
        if name not in ("0.bias", "3.bias"):  # a norm follows: their gradient is zero
            error, change = first[name] - expected_value, expected_value - start[name]
            assert error.double().norm() <= 0.05 * change.double().norm(), name


@ORDERS
def test_revert_keeps_a_norm_sharded(ranks, order):
    def run_rank(rank):
        model = syncnorm.revert(
            train_model(prepare_model(create_small_cnn(), order, (1, 4)), create_batches(rank))
        )
        assert isinstance(model[1], FSDPModule)
        assert not isinstance(model[1], syncnorm.SyncBatchNorm)
        assert [cls.__name__ for cls in get_module_types(model).values()] == [
            cls.__name__
            for cls in get_module_types(shard_model(create_small_cnn(), (1, 4))).values()
        ]
        with torch.no_grad():
            return model.eval()(IMAGES[0])

    for output in ranks.run(2, run_rank):
        torch.testing.assert_close(output, train_single_process().eval()(IMAGES[0]))


@ORDERS
def test_built_on_the_meta_device(ranks, order):
    def run_rank(rank):
        model = prepare_model(create_small_cnn().to("meta"), order, (1, 4)).to_empty(device="cpu")
        with torch.no_grad():
            for name, value in create_small_cnn().state_dict().items():
                target = model.state_dict()[name]
                if hasattr(target, "to_local"):
                    target, value = target.to_local(), value.chunk(2)[rank]
                target.copy_(value)
        return get_full_state(train_model(model, create_batches(rank)))

    assert_states_equal(ranks.run(2, run_rank), train_single_process().state_dict())
