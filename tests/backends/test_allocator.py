"""Large results use the memory of earlier ones, but only when nothing else can see it."""

import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import syncnorm
from syncnorm.backends.numba import allocator
from tests.support.oracle import to_channels_last

X = torch.zeros(4, 16, 64, 64)  # 1 MiB


@pytest.fixture(autouse=True)
def nothing_remembered(monkeypatch):
    monkeypatch.setattr(allocator, "_cached_storages", [])
    monkeypatch.setattr(allocator, "_RESULTS_OF_ONE_STEP", 0)
    allocator._create_allocator.cache_clear()


def result(x=X):
    return allocator.get_allocator(x)()


def test_only_a_shape_that_repeats_is_cached(monkeypatch):
    monkeypatch.setattr(allocator, "_RESULTS_OF_ONE_STEP", 3)
    layer = syncnorm.SyncBatchNorm(16)
    for tile_rows, remembered in ((64, 0), (65, 0), (66, 0), (66, 1), (66, 2), (66, 2)):
        x = torch.randn(4, 16, tile_rows, 64, requires_grad=True)
        y = layer(x)
        y.backward(x.detach())
        assert len(allocator._cached_storages) == remembered
        del x, y


def test_a_freed_result_gives_its_storage_to_an_ordinary_tensor():
    first = result().add_(1).requires_grad_()
    storage = weakref.ref(first.untyped_storage())
    del first
    second = result()
    assert second.untyped_storage() is storage()
    assert not second.requires_grad and second._base is None and second._version == 0
    assert second.resize_(2 * X.numel()).numel() == 2 * X.numel()


@pytest.mark.parametrize(
    "keep",
    [
        lambda y: y,
        lambda y: y[1, 2],
        lambda y: y.detach(),
        lambda y: y.numpy(),
        lambda y: y.untyped_storage(),
        lambda y: y.untyped_storage()[8:16],
        lambda y: torch.utils.dlpack.to_dlpack(y),
        lambda y: y._lazy_clone(),
        lambda y: y.requires_grad_().sin().grad_fn,
    ],
)
def test_memory_that_is_still_in_use_is_not_reused(keep):
    first = result()
    address, kept = first.data_ptr(), keep(first)
    del first
    assert result().data_ptr() != address
    del kept


@pytest.mark.parametrize(
    "change",
    [torch.Tensor.share_memory_, torch.Tensor.numpy, lambda y: y.untyped_storage().resize_(0)],
)
def test_a_changed_storage_is_not_used_again(change):
    change(result())
    storage = result().untyped_storage()
    assert storage.nbytes() == X.nbytes and storage.resizable() and not storage.is_shared()


def test_results_have_the_requested_metadata_and_mode():
    for x in (X, to_channels_last(X), X.view(16, 4, 64, 64), X.double()):
        for inference in (True, False, True):
            with torch.inference_mode(inference):
                y = result(x)
            assert (y.shape, y.stride(), y.dtype) == (x.shape, x.stride(), x.dtype)
            assert y.is_inference() == inference
            del y


@pytest.mark.parametrize("mebibytes", [1, 20, 40])
def test_cached_memory_is_bounded(mebibytes):
    results = [result(torch.empty(mebibytes * 2**18 + extra)) for extra in range(12)]
    storages = [weakref.ref(each.untyped_storage()) for each in results]
    del results
    alive = [storage().nbytes() for storage in storages if storage() is not None]
    assert len(alive) <= 8 and sum(alive) <= 2**26


def test_a_result_that_has_grown_is_not_cached():
    storage = weakref.ref(result().resize_(2**25).untyped_storage())
    result()
    assert storage() is None


def test_threads_never_get_the_same_memory():
    layer = syncnorm.SyncBatchNorm(16, eps=0.0).eval().requires_grad_(False)

    def compute_dtype(value):
        x = X + value
        return all(torch.equal(layer(x), x) for _ in range(50))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(compute_dtype, range(4)))
