"""Groups that `new_group` did not create, Python subclasses, and groups whose members change."""

import pickle
from datetime import timedelta
from functools import partial

import pytest
import torch
import torch.distributed as dist

import syncnorm
from syncnorm import SyncNormError, functional
from tests.support.oracle import assert_close, create_random_tensor

TIMEOUT = timedelta(seconds=60)


def create_gloo_backend(directory, rank):
    return dist.ProcessGroupGloo(dist.FileStore(str(directory / "gloo"), 2), rank, 2, TIMEOUT)


def create_unregistered_group(directory, rank):
    group, gloo = dist.ProcessGroup(dist.HashStore(), rank, 2), dist.ProcessGroup.BackendType.GLOO
    group._set_default_backend(gloo)
    group._register_backend(torch.device("cpu"), gloo, create_gloo_backend(directory, rank))
    return group


class PythonGroup(dist.ProcessGroup):
    """It has no store and no backend, and of the all-gathers only the one into a list."""

    def __init__(self, directory, rank):
        super().__init__(rank, 2)
        self._gloo = create_gloo_backend(directory, rank)

    def getBackendName(self):
        return "python"

    def allgather(self, outputs, inputs, options):
        return self._gloo.allgather(outputs, inputs, options)


def create_registrable_group(directory, store, rank, size, timeout):
    """`init_process_group` needs a group with a default backend."""
    group, gloo = PythonGroup(directory, rank), dist.ProcessGroup.BackendType.GLOO
    group._set_default_backend(gloo)
    group._register_backend(torch.device("cpu"), gloo, group._gloo)
    return group


def assert_matches_whole_batch(layer, group, index, member_count):
    """`index` is this rank's position among the members."""
    inputs = create_random_tensor(member_count, 3, 300).requires_grad_()
    expected = torch.nn.BatchNorm1d(300).double()(inputs.flatten(0, 1))
    expected.sin().sum().backward()
    x = inputs.detach()[index].requires_grad_()
    layer(x).sin().sum().backward()
    assert_close(x.grad, inputs.grad[index])
    assert_close(functional.mean(x, process_group=group), inputs.mean())
    assert_close(functional.gather(x, process_group=group), inputs.flatten(0, 1))


@pytest.mark.parametrize("create_group", [create_unregistered_group, PythonGroup])
@pytest.mark.parametrize("has_default_group", [False, True])
def test_an_unregistered_group_synchronizes(ranks, tmp_path, create_group, has_default_group):
    def run_rank(rank, start_group):
        if has_default_group:
            start_group()
        group = create_group(tmp_path, 1 - rank)
        layer = syncnorm.SyncBatchNorm(300, process_group=group).double()
        for _ in range(2):
            assert_matches_whole_batch(layer, group, 1 - rank, 2)
        with pytest.raises(SyncNormError, match="out of step"):
            functional.sum(torch.ones(1, 1 + 999 * rank), dim=0, process_group=group)
        with pytest.raises(SyncNormError, match="could not be saved"):
            pickle.loads(pickle.dumps(layer))(create_random_tensor(2, 300))

    ranks.run(2, run_rank, start_group=False)


def test_a_registered_python_backend_without_a_store_synchronizes(ranks, tmp_path):
    def run_rank(rank, start_group):
        create_group = partial(create_registrable_group, tmp_path)
        dist.Backend.register_backend("python", create_group, devices=["cpu"])
        dist.init_process_group("python", store=dist.HashStore(), rank=rank, world_size=2)
        assert dist.group.WORLD.get_group_store() is None
        assert_matches_whole_batch(syncnorm.SyncBatchNorm(300).double(), None, rank, 2)

    ranks.run(2, run_rank, start_group=False)
    ranks.close()  # a backend cannot be unregistered


def test_a_destroyed_group_is_an_error_without_a_default_group_too(ranks):
    def run_rank(rank):
        layer = syncnorm.SyncBatchNorm(3, process_group=dist.new_group())
        dist.barrier()
        dist.destroy_process_group()
        with pytest.raises(SyncNormError, match="its process group was destroyed"):
            layer(torch.randn(4, 3))
        assert layer.num_batches_tracked == 0

    ranks.run(2, run_rank)


@pytest.mark.skipif(not hasattr(dist.ProcessGroup, "reconfigure"), reason="needs PyTorch 2.16")
def test_a_reconfigured_group_follows_its_members(ranks, tmp_path):
    def run_rank(rank, start_group):
        store = dist.FileStore(str(tmp_path / "store"), 3)
        options = {"rank": rank, "world_size": 3, "timeout": TIMEOUT, "enable_reconfigure": True}
        dist.init_process_group("gloo", store=store, **options)
        layer = syncnorm.SyncBatchNorm(300).double()
        # Rank 0 keeps its rank and the size while its peer is replaced.
        for generation, members in enumerate([(0, 1), (0, 2), (2, 1, 0), (1, 2, 0)], 1):
            store.set(f"{generation}/{rank}", dist.group.WORLD.get_reconfigure_handle())
            handles = [store.get(f"{generation}/{member}").decode() for member in members]
            if rank in members:
                dist.distributed_c10d._reconfigure(generation, handles, timeout=TIMEOUT).wait()
                assert_matches_whole_batch(layer, None, members.index(rank), len(members))

    ranks.run(3, run_rank, start_group=False)


@pytest.mark.skipif(not hasattr(dist.ProcessGroup, "reconfigure"), reason="needs PyTorch 2.16")
def test_reconfiguring_a_fixed_group_raises(ranks, tmp_path):
    def run_rank(rank, start_group):
        store = dist.FileStore(str(tmp_path / "store"), 2)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=TIMEOUT)
        layer = syncnorm.SyncBatchNorm(300).double()
        assert_matches_whole_batch(layer, None, rank, 2)
        store.set(f"handle/{rank}", dist.group.WORLD.get_reconfigure_handle())
        handles = [store.get(f"handle/{member}").decode() for member in (1, 0)]
        dist.distributed_c10d._reconfigure(1, handles, timeout=TIMEOUT).wait()
        with pytest.raises(SyncNormError, match="without `enable_reconfigure=True`"):
            assert_matches_whole_batch(layer, None, 1 - rank, 2)

    ranks.run(2, run_rank, start_group=False)
