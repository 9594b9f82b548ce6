"""What the manual says that threads may share."""

import copy
import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import syncnorm
from tests.support.nets import create_small_cnn
from tests.support.networks import create_images, create_network, wrap_in_ddp
from tests.support.oracle import assert_close, create_random_tensor


def on_each_thread(count, work):
    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(work, range(count)))


def test_local_blocks_that_overlap_without_nesting(ranks):
    def work(rank):
        wrapper, (x,) = wrap_in_ddp(syncnorm.convert(create_network())), create_images(rank, [3])
        if rank == 0:
            first, second = syncnorm.local(wrapper), syncnorm.local(wrapper)
            with ThreadPoolExecutor(1) as one, ThreadPoolExecutor(1) as other:
                one.submit(first.__enter__).result()
                other.submit(second.__enter__).result()
                one.submit(first.__exit__, None, None, None).result()
                other.submit(wrapper, x).result(60)  # any exchange would wait for rank 1
                other.submit(second.__exit__, None, None, None).result()
        assert "forward" not in vars(wrapper) and wrapper.module[1].num_batches_tracked == 0
        wrapper(x).square().sum().backward()
        return wrapper.module[0].weight.grad, wrapper.module[1].running_mean

    first, second = ranks.run(2, work)
    assert all(map(torch.equal, first, second))


def test_a_copy_made_inside_local_is_not_local(ranks):
    def work(rank):
        with syncnorm.local(wrap_in_ddp(syncnorm.convert(create_network()))) as wrapper:
            copied = copy.deepcopy(wrapper)
        copied(*create_images(rank, [3])).square().sum().backward()
        return copied.module[0].weight.grad

    assert torch.equal(*ranks.run(2, work))


def test_each_thread_has_its_own_mask():
    layer, x = syncnorm.SyncBatchNorm(3).double().eval(), create_random_tensor(4, 3, 5)
    masks = [create_random_tensor(4, 5, seed=seed) > 0 for seed in range(2)]
    all_inside, all_done = threading.Barrier(3, timeout=60), threading.Barrier(3, timeout=60)

    def run():
        all_inside.wait()
        y = layer(x)
        all_done.wait()
        return y

    def work(index):
        if index == 2:
            return run()
        with syncnorm.masked(layer, masks[index]):
            return run()

    for y, mask in zip(on_each_thread(3, work), [*masks, None], strict=True):
        assert_close(y, layer(x, mask))


@pytest.mark.parametrize("training", [False, True])
def test_threads_share_a_model_that_updates_nothing(training):
    model, plain = (
        syncnorm.convert(create_small_cnn(), fuse=True).train(training),
        create_small_cnn(),
    )
    inputs = [create_random_tensor(4 + seed % 2, 3, 6, 6, seed=seed) for seed in range(4)]

    def step(model, x):
        y = model(x := x.clone().requires_grad_())
        return torch.cat([y.flatten(), torch.autograd.grad(y.sin().sum(), x)[0].flatten()])

    def work(index):
        with syncnorm.local(model):
            return [step(model, inputs[index]) for _ in range(25)]

    for x, results in zip(inputs, on_each_thread(4, work), strict=True):
        expected = step(copy.deepcopy(plain).train(training), x)
        assert_close(torch.stack(results), expected.expand(25, -1))
    model.train()(inputs[0])
    assert model[1].num_batches_tracked == 1


def test_forwards_on_other_threads_join_an_open_accumulation():
    layer, plain = syncnorm.SyncBatchNorm(3).double(), nn.BatchNorm1d(3).double()
    x = create_random_tensor(12, 3)
    with syncnorm.accumulating(layer):
        on_each_thread(3, lambda index: layer(x.chunk(3)[index]))
    plain(x)
    assert_close(layer.running_var, plain.running_var)
    assert layer.num_batches_tracked == 1


def test_finding_a_layers_name_keeps_no_local_of_the_caller_alive():
    class Caller(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = syncnorm.SyncBatchNorm(3)

        def forward(self, x):
            large = torch.empty(1)
            reference = weakref.ref(large)
            with pytest.raises(ValueError, match="batch norm 'norm'"):
                self.norm(x)
            del large
            return reference()

    gc.disable()
    try:
        assert Caller()(torch.ones(2, 4)) is None
    finally:
        gc.enable()
