"""`torch.compile(fullgraph=True)` against eager mode."""

import functools
import gc
import math
import weakref

import pytest
import torch
from timm.layers import BatchNormAct2d
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import syncnorm
from syncnorm.ops import context as context_module
from syncnorm.ops import eager
from syncnorm.ops.context import NormContext
from tests.support.compiled import permute_memory
from tests.support.nets import assert_same_state, create_small_cnn
from tests.support.norms import fill_running_statistics
from tests.support.oracle import assert_close, create_random_tensor
from tests.support.split import Split, create_batches, randomize_parameters


def compile_fresh(model, backend="inductor", **options):
    torch.compiler.reset()
    return torch.compile(model, backend=backend, fullgraph=True, **options)


def assert_matches_eager(build, steps, wrap=compile_fresh):
    """Run both on this rank: the eager model is exact, as the other tests show."""
    plain, model = build(), build()
    for each, call in ((plain, plain), (model, wrap(model))):
        each.results = []
        for x, *others in steps:
            x = x.clone().requires_grad_()
            y = call(x, *others)
            y.sin().sum().backward()
            each.results += [y, x.grad]
        each.results += [parameter.grad for parameter in each.parameters()]
    for actual, expected in zip(model.results, plain.results, strict=True):
        assert_close(actual, expected)
    assert_same_state(model, plain)


class Everything(nn.Module):
    def __init__(self):
        super().__init__()
        self.masked = syncnorm.SyncBatchNorm(3, momentum=None, activation="silu")
        self.block = nn.Sequential(nn.BatchNorm2d(3), nn.ReLU())
        self.fused, self.unfused = BatchNormAct2d(3), BatchNormAct2d(3, act_layer=nn.ELU)
        syncnorm.convert(randomize_parameters(self.double()), fuse=True)

    def forward(self, x, mask):
        x = self.masked(x, mask, residual=x)
        x = checkpoint(self.block, x.sin(), use_reentrant=False)
        return self.unfused(self.fused(x).cos())


def forbidding_recompilation():
    """Not inside a worker's closure, with which the config module would have to be pickled."""
    return torch._dynamo.config.patch(error_on_recompile=True)


@pytest.mark.timeout(400)
def test_everything_with_shapes_that_differ_between_ranks_and_steps(ranks):
    def run_rank(rank):
        xs = [
            create_random_tensor(4 + step + rank, 3, 9 + step, 12 + rank, seed=step)
            for step in range(4)
        ]
        steps = [(x, x[:, 0] > -1) for x in xs]
        with forbidding_recompilation():
            assert_matches_eager(
                Everything, steps, lambda model: compile_fresh(model, dynamic=True)
            )

    ranks.run(2, run_rank, timeout=380)


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = (syncnorm.SyncBatchNorm(3).double() for _ in range(2))

    def forward(self, x, cut):
        left, right = self.left(x[:cut].exp()), self.right(x[cut:].sin())
        return left.cos().sum(0) + right.cos().sum(0)


@pytest.mark.timeout(400)
def test_branches_whose_sizes_are_swapped_exchange_in_one_order(ranks):
    def run_rank(rank):
        assert_matches_eager(
            Branches, [(create_random_tensor(500, 3, seed=rank), 497 if rank else 3)]
        )

    ranks.run(2, run_rank, timeout=380)


@pytest.mark.parametrize("statistics_mode", ["pooled", "detached", "neighbor"])
def test_a_compiled_rank_meets_eager_and_empty_ones(ranks, statistics_mode):
    split = Split(create_batches((2, 3, 4), (3, 3, 5), (0, 3, 5)), {"statistics": statistics_mode})

    def run_rank(rank):
        return split.run(
            rank, wrap=lambda layer: layer if rank == 1 else compile_fresh(layer, "aot_eager")
        )

    split.verify(ranks.run(3, run_rank))


def test_under_ddp(ranks):
    x = create_random_tensor(4, 3, 6, 6)

    def run_rank(rank):
        model = syncnorm.convert(create_small_cnn())
        wrapped = DistributedDataParallel(compile_fresh(model, "aot_eager"))
        wrapped(x.chunk(2)[rank]).sin().mean().backward()
        return model[0].weight.grad

    whole = create_small_cnn()
    whole(x).sin().mean().backward()
    assert_close(ranks.run(2, run_rank)[1], whole[0].weight.grad)


def test_one_graph_serves_many_layers():
    counter, layers = (
        CompileCounterWithBackend("aot_eager"),
        nn.ModuleList(create_small_cnn() for _ in range(10)),
    )
    call = compile_fresh(lambda block, x: block(x), counter)
    for block in syncnorm.convert(layers):
        call(block, create_random_tensor(4, 3, 6, 6)).sum().backward()
    assert counter.frame_count == 1
    assert all(block[1].num_batches_tracked == 1 for block in layers)


def test_blocks_that_are_compiled_one_by_one_with_a_checkpoint_inside():
    def block(layer, x):
        return checkpoint(layer, x.sin(), use_reentrant=False).sin()

    class Blocks(nn.ModuleList):
        def forward(self, x, block=block):
            return block(self[1], block(self[0], x))

    assert_matches_eager(
        lambda: Blocks(syncnorm.SyncBatchNorm(3).double() for _ in range(2)),
        [(create_random_tensor(4, 3, 5),)] * 2,
        lambda model: functools.partial(model, block=compile_fresh(block, "aot_eager")),
    )


@pytest.mark.parametrize("own_forward", [False, True])
def test_guard_local_and_eval(own_forward):
    model, whole = syncnorm.convert(create_small_cnn(own_forward)), create_small_cnn(own_forward)
    call, x = compile_fresh(model, "aot_eager"), create_random_tensor(4, 3, 6, 6)
    assert_close(call(x), whole(x))
    assert call(x * math.inf).isnan().all() and model[1].skipped_updates == 1
    with syncnorm.local(model):
        call(x)
    assert_same_state(model, whole)
    model.eval()
    assert_close(call(x), whole.eval()(x))


def test_the_input_as_its_own_residual():
    class Skipping(syncnorm.SyncBatchNorm):
        def forward(self, x):
            return super().forward(x, residual=x)

    assert_matches_eager(
        lambda: Skipping(3, activation="relu").double(),
        [(create_random_tensor(4, 3, 5),)],
        lambda model: compile_fresh(model, "aot_eager"),
    )


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # Dynamo looks at that of the loss
@pytest.mark.parametrize("statistics_mode", ["pooled", "neighbor"])
def test_an_eager_forward_whose_backward_is_called_from_compiled_code(monkeypatch, statistics_mode):
    layer, x = (
        syncnorm.SyncBatchNorm(3, statistics=statistics_mode),
        torch.randn(4, 3, requires_grad=True),
    )
    (expected,) = torch.autograd.grad(layer(x).sin().sum(), x)
    loss, traced = layer(x).sin().sum(), []

    def record_mode():
        traced.append(torch.compiler.is_dynamo_compiling())
        return False

    monkeypatch.setattr(eager, "is_backward_intercepted", record_mode)
    torch.compiler.reset()
    torch.compile(lambda: loss.backward(), backend="eager")()
    assert torch.equal(x.grad, expected) and traced == [False]


def test_float32_around_a_large_mean():
    split = Split([(create_random_tensor(4, 3, 500) + 1e4).float()])
    split.verify([split.run(0, wrap=compile_fresh)])


def test_a_context_that_was_traced_can_be_freed():
    torch.compiler.reset()
    context = NormContext("batch norm")
    reference = weakref.ref(context)
    name = context_module._register_property(reference)
    assert getattr(context_module._traced, name) is context
    del context
    gc.collect()
    assert reference() is None and not hasattr(context_module._traced, name)


def test_eval_gradient_with_arbitrary_strides_of_unit_dimensions():
    """PyTorch's `native_batch_norm_backward` on the CPU misreads these strides."""
    layer = fill_running_statistics(randomize_parameters(syncnorm.SyncBatchNorm(3).double())).eval()
    shape = (6, 3, 1, 5, 5)
    x = create_random_tensor(450).as_strided(shape, (75, 1, 450, 15, 3)).requires_grad_()
    grad = create_random_tensor(450, seed=1).as_strided(shape, (75, 25, 75, 5, 1))
    inputs = [x, *layer.parameters()]
    reference = nn.functional.batch_norm(
        x.contiguous(), layer.running_mean, layer.running_var, layer.weight, layer.bias
    )
    expected = torch.autograd.grad(reference, inputs, grad.contiguous())
    for run in (layer, compile_fresh(layer, "aot_eager")):
        torch.testing.assert_close(torch.autograd.grad(run(x), inputs, grad), expected)
    torch.testing.assert_close(torch.func.vjp(layer, x)[1](grad)[0], expected[0])


@pytest.mark.parametrize("order", [(0, 1, 3, 2), (1, 0, 2, 3), (3, 2, 1, 0), (0, 2, 3, 1)])
def test_eval_after_whiten_with_transposed_gradient(order):
    layer = fill_running_statistics(randomize_parameters(syncnorm.SyncBatchNorm(3).double())).eval()
    x = create_random_tensor(4, 5, 4, 4).requires_grad_()

    def forward(x):
        return layer(syncnorm.functional.whiten(x[:, :3], (0, 2, 3)))

    grad = permute_memory(create_random_tensor(4, 3, 4, 4, seed=1), order)
    actual = torch.autograd.grad(compile_fresh(forward, "aot_eager")(x), x, grad)
    torch.testing.assert_close(actual, torch.autograd.grad(forward(x), x, grad))
