"""`syncnorm.functional` on any split, against its definitions in float64 on the whole data."""

import contextlib
import functools
import gc
import math
import threading
import warnings
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import syncnorm
from syncnorm import SyncNormError, functional
from syncnorm.ops import function_context as get_function_context
from syncnorm.sync import modes
from tests.support.oracle import (
    DTYPES,
    assert_close,
    create_random_tensor,
    scatter_unmasked,
    select_unmasked,
    to_channels_last,
    to_float64_leaf,
)
from tests.support.threads import collect_thread_outcomes, run_on_threads

SIZES = [1, 0, 4]


def compute_reference_var_mean(x, dim, correction=1, mask=None):
    mask = torch.ones_like(x, dtype=torch.bool) if mask is None else mask.expand(x.shape)
    count = mask.sum(dim, keepdim=True)
    mean = torch.where(mask, x, 0).sum(dim, keepdim=True) / count
    squares = torch.where(mask, x - mean, 0).square().sum(dim, keepdim=True)
    return squares / (count - correction), mean


def compute_reference_whiten(x, dim, correction=1, mask=None, eps=1e-8):
    var, mean = compute_reference_var_mean(x, dim, correction, mask)
    subtract_mean = x - mean if mask is None else torch.where(mask, x - mean, 0)
    return subtract_mean * (var + eps).rsqrt()


def create_leaf(tensor, device="cpu"):
    return tensor.detach().to(device).clone().requires_grad_()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("layout", "masked"), [(torch.clone, True), (to_channels_last, False)])
def test_batch_norm_with_weights_of_each_rank(kernels, dtype, layout, masked):
    x, grad = (create_random_tensor(5, 3, 4, seed=seed, dtype=dtype) for seed in (0, 1))
    weights, biases = (create_random_tensor(3, 3, seed=seed, dtype=dtype) for seed in (2, 3))
    mask = create_random_tensor(5, 4, seed=4) > -0.5 if masked else None

    def run_rank(rank, group):
        local = (
            create_leaf(layout(x.split(SIZES)[rank])),
            create_leaf(weights[rank]),
            create_leaf(biases[rank]),
        )
        running = torch.zeros(3, dtype=dtype), torch.ones(3, dtype=dtype)
        options = {"mask": mask.split(SIZES)[rank] if masked else None, "process_group": group}
        y = functional.batch_norm(local[0], *running, *local[1:], True, 0.3, 1e-3, **options)
        y.backward(grad.split(SIZES)[rank])
        return y, *(tensor.grad for tensor in local), *running

    y, grad_x, grad_weights, grad_biases, means, variances = zip(
        *run_on_threads(3, run_rank), strict=True
    )
    whole, owner = list(map(to_float64_leaf, (x, weights, biases))), torch.tensor([0, 2, 2, 2, 2])
    running = torch.zeros(3).double(), torch.ones(3).double()
    z = F.batch_norm(select_unmasked(whole[0], mask), *running, None, None, True, 0.3, 1e-3)
    expected = scatter_unmasked(z, x, mask) * whole[1][owner, :, None] + whole[2][owner, :, None]
    expected = expected * mask[:, None] if masked else expected
    expected.backward(grad.double())
    assert_close(torch.cat(y), expected)
    assert_close(torch.cat(grad_x), whole[0].grad)
    assert_close(torch.stack(grad_weights), whole[1].grad)
    assert_close(torch.stack(grad_biases), whole[2].grad)
    for buffers, expected_value in zip((means, variances), running, strict=True):
        assert all(torch.equal(buffer, buffers[0]) and buffer.dtype == dtype for buffer in buffers)
        assert_close(buffers[0], expected_value)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_batch_norm_in_eval_mode_exchanges_nothing(dtype):
    x, mean = create_random_tensor(4, 3, dtype=dtype), create_random_tensor(3, seed=1, dtype=dtype)

    def run_rank(rank, group):
        return rank or functional.batch_norm(x, mean, mean.exp(), process_group=group)

    expected = F.batch_norm(x.double(), mean.double(), mean.exp().double())
    assert_close(run_on_threads(2, run_rank)[0], expected)


@pytest.mark.parametrize("scale", [1e4, math.inf])
def test_an_update_that_does_not_fit_the_buffers_is_skipped(scale):
    mean, var = torch.zeros(2).half(), torch.ones(2).half()
    functional.batch_norm(
        create_random_tensor(8, 2) * torch.tensor([1, scale]), mean, var, training=True
    )
    assert (mean.tolist(), var.tolist()) == ([0, 0], [1, 1])


def run_reductions(rank, group, x, axis, dim, options, device="cpu", sizes=SIZES, wrap=lambda f: f):
    """The results and gradients of one rank. Each rank weighs the shared results in its own way."""
    mask, local = options.get("mask"), create_leaf(x.split(sizes, axis)[rank], device)
    if mask is not None:
        options = {**options, "mask": mask.expand(x.shape).split(sizes, axis)[rank].to(device)}

    def compute_statistics(local):
        var, mean = functional.var_mean(local, dim, keepdim=True, process_group=group, **options)
        return var, mean, functional.whiten(local, dim, process_group=group, **options)

    results = wrap(compute_statistics)(local)
    weights = [create_random_tensor(*results[0].shape, seed=10 * rank + seed) for seed in (1, 2)]
    weights.append(create_random_tensor(*x.shape, seed=3).split(sizes, axis)[rank])
    torch.autograd.backward(results, [each.to(x.dtype).to(device) for each in weights])
    return [tensor.detach().cpu() for tensor in (*results, local.grad)]


def assert_reductions(outcomes, x, axis, dim, options, scale=1.0):
    whole = to_float64_leaf(x)
    results = (
        *compute_reference_var_mean(whole, dim, **options),
        compute_reference_whiten(whole, dim, **options),
    )
    weights = [
        sum(
            create_random_tensor(*results[0].shape, seed=10 * rank + seed, dtype=x.dtype).double()
            for rank in range(len(outcomes))
        )
        for seed in (1, 2)
    ]
    weights.append(create_random_tensor(*x.shape, seed=3, dtype=x.dtype).double())
    torch.autograd.backward(results, weights)
    variances, means, whitened, grads = zip(*outcomes, strict=True)
    for actual, expected in zip((variances, means), results, strict=False):
        assert all(torch.equal(each, actual[0]) and each.dtype == x.dtype for each in actual)
        assert_close(actual[0], expected)
    assert_close(torch.cat(whitened, axis), results[2])
    assert_close(torch.cat(grads, axis), whole.grad, scale=scale)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("axis", "dim", "options"),
    [
        (0, None, {}),
        (0, 0, {"correction": 0}),
        (2, (-1, 1), {"mask": create_random_tensor(5, 3, 5, seed=5) > -0.5}),
        (0, [0, 2], {"mask": create_random_tensor(5, 1, 5, seed=5) > -0.5, "correction": 1.5}),
    ],
)
def test_var_mean_and_whiten(kernels, dtype, axis, dim, options):
    x = to_channels_last(create_random_tensor(5, 3, 5, dtype=dtype))
    if "mask" in options:
        x = x.masked_fill(~options["mask"], math.nan)
    outcomes = run_on_threads(
        3, lambda rank, group: run_reductions(rank, group, x, axis, dim, options)
    )
    assert_reductions(outcomes, x, axis, dim, options, scale=2)  # two gradients are rounded


def test_a_large_mean_loses_no_precision():
    x = (create_random_tensor(5, 40) + 1e4).float()
    outcomes = run_on_threads(3, lambda rank, group: run_reductions(rank, group, x, 0, None, {}))
    assert_reductions(outcomes, x, 0, None, {})


def test_a_variance_of_zero(kernels):
    x = torch.tensor([[2.0, 0.0]]).double().repeat(5, 1)
    outcomes = run_on_threads(3, lambda rank, group: run_reductions(rank, group, x, 0, 0, {}))
    assert_reductions(outcomes, x, 0, 0, {})
    assert outcomes[0][0].tolist() == [[0, 0]]


def test_too_few_values(kernels):
    x = create_leaf(torch.tensor([[1.0, 5.0], [2.0, 6.0], [3.0, 7.0]]))
    mask = torch.tensor([[False, False], [True, False], [True, True]])
    var, mean = functional.var_mean(x, 1, mask=mask)
    torch.testing.assert_close(var, torch.tensor([math.nan, math.nan, 8]), equal_nan=True)
    torch.testing.assert_close(mean, torch.tensor([math.nan, 2, 5]), equal_nan=True)
    y = functional.whiten(x, 1, mask=mask, eps=0)
    assert_close(y, torch.tensor([[0, 0], [0, 0], [-(0.5**0.5), 0.5**0.5]]))
    (var[2] + mean[1] + y[:2].sum()).backward()
    assert_close(x.grad, torch.tensor([[0, 0], [1, 0], [-4, 4]]))


@pytest.mark.parametrize(
    ("shape", "dim"), [((), None), ((), 0), ((1, 4), 1), ((2, 3, 4), (0, 2)), ((2, 3), ())]
)
@pytest.mark.parametrize("keepdim", [False, True])
def test_shapes_are_those_of_torch(shape, dim, keepdim):
    x, options = create_random_tensor(*shape), {"correction": 0, "keepdim": keepdim}
    actual, expected = functional.var_mean(x, dim, **options), torch.var_mean(x, dim, **options)
    torch.testing.assert_close(actual, expected)


def test_no_results():
    x = create_leaf(torch.zeros(0, 3))
    var, mean = functional.var_mean(x, 1)
    (var.sum() + functional.whiten(x, 1).sum()).backward()
    assert mean.shape == (0,)
    assert x.grad.shape == (0, 3)


def compute_custom_norm(x, group):
    var, mean = functional.var_mean(x.sin(), 0, process_group=group)
    y = functional.whiten((x - mean) * var, process_group=group).tanh()
    return functional.batch_norm(y, None, None, training=True, process_group=group)


def compute_reference_norm(x):
    var, mean = torch.var_mean(x.sin(), 0)
    return F.batch_norm(
        compute_reference_whiten((x - mean) * var, None).tanh(), None, None, training=True
    )


def test_second_derivatives():
    x, weights = create_random_tensor(5, 3), create_random_tensor(5, 3, seed=1)

    def compute_penalty_gradient(x, y, weights):
        (grad,) = torch.autograd.grad(y, x, weights, create_graph=True)
        return torch.autograd.grad(grad.square().sum(), x)[0]

    def run_rank(rank, group):
        local = create_leaf(x.split(SIZES)[rank])
        return compute_penalty_gradient(
            local, compute_custom_norm(local, group), weights.split(SIZES)[rank]
        )

    whole = create_leaf(x)
    expected = compute_penalty_gradient(whole, compute_reference_norm(whole), weights)
    assert_close(torch.cat(run_on_threads(3, run_rank)), expected)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_updates_once(reentrant):
    x, weights = create_random_tensor(5, 3), create_random_tensor(5, 3, seed=1)

    def run_rank(rank, group):
        local, mean = create_leaf(x.split(SIZES)[rank]), torch.zeros(3).double()

        def run_block(x):
            y = functional.batch_norm(x, mean, mean + 1, training=True, process_group=group)
            return compute_custom_norm(y, group)

        checkpoint(run_block, local, use_reentrant=reentrant).backward(weights.split(SIZES)[rank])
        return local.grad, mean

    grads, means = zip(*run_on_threads(3, run_rank), strict=True)
    whole = create_leaf(x)
    compute_reference_norm(F.batch_norm(whole, None, None, training=True)).backward(weights)
    assert_close(torch.cat(grads), whole.grad)
    assert_close(means[0], 0.1 * x.mean(0))


def test_transforms_work_in_a_single_process():
    x = create_random_tensor(2, 5, 3)
    actual = torch.func.vmap(torch.func.jacfwd(lambda x: compute_custom_norm(x, None)))(x)
    assert_close(actual[1], torch.func.jacrev(compute_reference_norm)(x[1]))


def test_a_tensor_subclass_stays_one():
    class Tagged(torch.Tensor):
        pass

    x = create_random_tensor(4, 2)
    y = compute_custom_norm(x.as_subclass(Tagged), None)
    assert type(y) is Tagged
    assert_close(y.as_subclass(torch.Tensor), compute_reference_norm(x))


@pytest.mark.parametrize(
    ("second", "text"),
    [
        (lambda x, **o: functional.var_mean(x, 0, **o), r"functional.var_mean \(forward, 3 res"),
        (lambda x, **o: functional.whiten(x, **o), "1 results"),
        (lambda x, **o: functional.whiten(x, 0, name="returns", **o), "whiten 'returns'"),
    ],
)
def test_different_calls_are_desynchronized(second, text):
    def run_rank(rank, group):
        x = create_random_tensor(4, 3)
        (second if rank else lambda x, **o: functional.whiten(x, 0, **o))(x, process_group=group)

    for error in collect_thread_outcomes(2, run_rank):
        with pytest.raises(SyncNormError, match=f"(?s)out of step.*{text}"):
            raise error


@pytest.mark.parametrize("name", [None, "same"])
def test_lines_that_have_run_are_told_apart_unless_they_share_a_name(name):
    def run_rank(rank, group):
        x, options = create_random_tensor(4), {"process_group": group, "name": name}
        lines = (
            lambda: functional.whiten(x, **options),
            lambda: functional.whiten(x, mask=x < 9, **options),
        )
        for line in (*lines, lines[rank]):
            line()

    for outcome in collect_thread_outcomes(2, run_rank):
        assert outcome is None if name else "first used in exchange" in str(outcome)


def test_inside_local_nothing_is_exchanged_or_stored():
    x, entered, finished = create_random_tensor(5, 3), threading.Event(), threading.Event()

    def run_rank(rank, group):
        if rank:  # another thread's block must not reach this one
            entered.wait(60)
            mean = torch.zeros(3).double()
            functional.batch_norm(x, mean, mean + 1, training=True)
            finished.set()
            return mean, functional.var_mean(x[2:], process_group=group, name="mean")[1]
        local, mean = create_leaf(x), torch.zeros(3).double()
        with syncnorm.local(nn.Identity()):
            with syncnorm.local(nn.Identity()):
                entered.set()
                finished.wait(60)
            functional.batch_norm(x, mean, mean + 1, training=True, process_group=group)
            y = checkpoint(compute_custom_norm, local, group, use_reentrant=False)
            y.sum().backward()
        assert_close(y, compute_reference_norm(x))
        return mean, functional.var_mean(x[:2], process_group=group, name="mean")[1]

    (unchanged, pooled), (updated, _) = run_on_threads(2, run_rank)
    assert unchanged.tolist() == [0, 0, 0]
    assert_close(updated, 0.1 * x.mean(0))
    assert_close(pooled, x.mean())


def test_a_repeated_batch_is_excluded(ranks):
    x, weights = create_random_tensor(5, 3), create_random_tensor(5, 3, seed=1)

    def run_rank(rank):
        local = create_leaf(x + 7 * rank)
        try:
            modes.repeating.active = rank == 1
            compute_custom_norm(local, None).backward(weights * (1 - rank))
            modes.repeating.active = True
            assert compute_custom_norm(local, None).isfinite().all()
        finally:
            modes.repeating.active = False
        return local.grad

    real, repeated = ranks.run(2, run_rank)
    whole = create_leaf(x)
    compute_reference_norm(whole).backward(weights)
    assert_close(real, whole.grad)
    assert not repeated.any()


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.register_buffer("mean", torch.zeros(3).double())

    def forward(self, x):
        return self.function(x, self.mean)


def test_data_parallel_pools_batch_norm_and_rejects_the_others():
    x = create_random_tensor(5, 3)
    model = Calling(lambda x, mean: functional.batch_norm(x, mean, mean + 1, training=True))
    parallel = syncnorm.DataParallel(model, ["cpu", "cpu"])
    assert_close(parallel(x), F.batch_norm(x, None, None, training=True))
    assert_close(model.mean, 0.1 * x.mean(0))
    model.function = lambda x, mean: functional.whiten(x)
    with pytest.raises(SyncNormError, match="cannot pool over the replicas"):
        parallel(x)


def test_a_call_keeps_no_group_alive():
    def run_rank(rank, group):
        functional.whiten(create_random_tensor(3), process_group=group)
        return weakref.ref(group)

    groups = run_on_threads(2, run_rank)
    gc.collect()
    assert [group() for group in groups] == [None, None]


def ignore_dynamo_warnings():
    warnings.filterwarnings("ignore", "The .grad attribute")  # Dynamo reads it at a graph break


def compile_function(function, backend="aot_eager", **options):
    ignore_dynamo_warnings()
    torch.compiler.reset()
    return torch.compile(function, backend=backend, fullgraph=True, **options)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_one_rank_compiles_after_eager_steps(ranks, backend):
    x, weights = create_random_tensor(5, 3), create_random_tensor(5, 3, seed=1)

    def run_rank(rank):
        alone, _ = dist.new_subgroups(1)
        local, results = x.split([2, 3])[rank], []
        call = (
            compute_custom_norm
            if rank
            else compile_function(compute_custom_norm, backend, dynamic=True)
        )
        for function, group in ((compute_custom_norm, None), (call, None), (call, alone)):
            local = create_leaf(local)
            function(local, group).backward(weights.split([2, 3])[rank])
            results.append(local.grad)
        assert_close(
            call(create_leaf(local), dist.group.WORLD),
            compute_custom_norm(create_leaf(local), None),
        )
        if not rank:
            with syncnorm.local(nn.Identity()):
                assert_close(call(create_leaf(local), None), compute_reference_norm(local))
        return results

    first, second = ranks.run(2, run_rank, timeout=400)
    whole, part = create_leaf(x), create_leaf(x[:2])
    compute_reference_norm(whole).backward(weights)
    compute_reference_norm(part).backward(weights[:2])
    assert_close(torch.cat([first[1], second[1]]), whole.grad)
    assert_close(first[2], part.grad)


def test_two_checkpointed_calls_compile_with_dynamic_shapes():
    def run_block(x, whiten, batch_norm):
        return batch_norm(whiten(x.sin(), 0, correction=0.5).cos(), None, None, training=True)

    def call_twice(x, whiten=functional.whiten, batch_norm=functional.batch_norm):
        for _ in range(2):
            x = checkpoint(run_block, x, whiten, batch_norm, use_reentrant=False)
        return x

    x, whole = (create_leaf(create_random_tensor(5, 3)) for _ in range(2))
    weights = create_random_tensor(5, 3, seed=1)
    compile_function(call_twice, dynamic=True)(x).backward(weights)
    call_twice(whole, compute_reference_whiten, F.batch_norm).backward(weights)
    assert_close(x.grad, whole.grad)


def test_on_accelerators(device_ranks):
    x, mask = create_random_tensor(5, 3, 5).float(), create_random_tensor(5, 1, 5, seed=5) > -0.5
    x[:, 1] = 2  # no variance
    weights, grad = (
        create_random_tensor(2, 3, seed=1).float(),
        create_random_tensor(5, 3, 5, seed=2).float(),
    )

    def run_rank(rank, device):
        from tests import emulator

        outcomes = [
            run_reductions(rank, None, x[:, ::2], 0, (0, 2), options, device, sizes)
            for options, sizes in (({"mask": mask}, [1, 4]), ({}, [0, 5]))
        ]
        local, weight = (
            create_leaf(x.split([1, 4])[rank], device),
            nn.Parameter(weights[rank].to(device)),
        )
        own_grad = grad.split([1, 4])[rank].to(device)
        for _ in range(2):  # the first step waits while each kernel checks itself
            local.grad = None
            with emulator.count_calls() as counts:
                y = functional.batch_norm(local, None, None, weight, None, True, eps=0.1)
                y.backward(own_grad)
                var, _ = functional.var_mean(local, (0, 2))
        assert not counts.host_waits
        return *outcomes, (local.grad.cpu(), var.detach().cpu())

    masked, with_empty_rank, others = zip(*device_ranks.run(2, run_rank), strict=True)
    assert_reductions(masked, x[:, ::2], 0, (0, 2), {"mask": mask})
    assert_reductions(with_empty_rank, x[:, ::2], 0, (0, 2), {})
    whole = to_float64_leaf(x)
    y = F.batch_norm(whole, None, None, training=True, eps=0.1) * weights[[0, 1, 1, 1, 1], :, None]
    y.backward(grad.double())
    assert_close(torch.cat([grad_x for grad_x, _ in others]), whole.grad)
    assert_close(others[0][1], whole.var((0, 2)))


@pytest.mark.slow
def test_compile_on_accelerators(device_ranks):
    x, weights = create_random_tensor(5, 3).float(), create_random_tensor(5, 3, seed=1).float()

    def run_rank(rank, device):
        local = create_leaf(x.split([2, 3])[rank], device)
        y = (compute_custom_norm if rank else compile_function(compute_custom_norm))(local, None)
        y.backward(weights.split([2, 3])[rank].to(device))
        return local.grad.cpu()

    whole = to_float64_leaf(x)
    compute_reference_norm(whole).backward(weights.double())
    assert_close(torch.cat(device_ranks.run(2, run_rank, timeout=400)), whole.grad)


X, MEAN = torch.zeros(4, 3), torch.zeros(3)


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda: functional.whiten([1.0]), TypeError, "whiten: expected a tensor"),
        (lambda: functional.whiten(X.long()), TypeError, "got torch.int64"),
        (lambda: functional.whiten(X, eps=-1), ValueError, "`eps` must be"),
        (lambda: functional.whiten(X, 2), IndexError, "out of range"),
        (lambda: functional.whiten(X, (1, -1)), ValueError, "twice"),
        (lambda: functional.var_mean(X, True), TypeError, "`dim` must be"),
        (lambda: functional.var_mean(X, correction=None), TypeError, "`correction` must be"),
        (lambda: functional.var_mean(X, mask=[1]), TypeError, "mask must be"),
        (lambda: functional.var_mean(X, mask=X[:, 0] > 0), ValueError, "does not broadcast"),
        (lambda: functional.var_mean(X, process_group=2), TypeError, "must be a process group"),
        (lambda: functional.var_mean(X, name=3), TypeError, "`name` must be"),
        (lambda: functional.batch_norm(X, None, None), ValueError, "must both be tensors"),
        (lambda: functional.batch_norm(X, MEAN, None, training=True), ValueError, "must both"),
        (lambda: functional.batch_norm(X, MEAN, MEAN, None, None, True, None), TypeError, "moment"),
        (lambda: functional.batch_norm(X, MEAN[:2], MEAN, training=True), ValueError, "3 channels"),
        (lambda: functional.batch_norm(X[:1], MEAN, MEAN, training=True), ValueError, "than 1"),
    ],
)
def test_invalid_input(call, error, text):
    with pytest.raises(error, match=text):
        call()
    assert not MEAN.any()


def test_batch_norm_rejects_statistics_that_need_a_gradient():
    """PyTorch does too. Their part of the gradient would be missing."""
    x = create_random_tensor(4, 3).requires_grad_()
    var, mean = functional.var_mean(x, 0)
    with pytest.raises(syncnorm.SyncNormError, match="not differentiable"):
        functional.batch_norm(x, mean, var)


@pytest.mark.parametrize(("scale", "grad_scale"), [(1e15, 1e-15), (1e25, 1), (1e-15, 1e15)])
def test_float32_gradients_of_very_large_and_very_small_values(scale, grad_scale):
    x = (create_random_tensor(50, 3) * scale).float().requires_grad_()
    exact, grad = (
        x.detach().double().requires_grad_(),
        create_random_tensor(50, 3, seed=1) * grad_scale,
    )
    functional.whiten(x, 0, eps=0).backward(grad.float())
    ((exact - exact.mean(0)) / exact.std(0)).backward(grad)
    unit = grad_scale / scale
    assert_close((x.grad.double() / unit).float(), exact.grad / unit)


def test_threads_that_make_a_first_call_at_once_share_its_context(monkeypatch):
    barrier, initialize = threading.Barrier(2), get_function_context.FunctionContext.__init__

    def wait_for_peer(*arguments, **options):
        with contextlib.suppress(threading.BrokenBarrierError):
            barrier.wait(0.2)
        initialize(*arguments, **options)

    monkeypatch.setattr(get_function_context.FunctionContext, "__init__", wait_for_peer)
    first, second = run_on_threads(
        2, lambda *_: get_function_context.get_function_context("f", "race", None)
    )
    assert first is second


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_function_that_is_itself_checkpointed_stays_local_in_backward(reentrant):
    x = create_random_tensor(2, 5, 3)

    def run_rank(rank, group):
        local, whiten = (
            create_leaf(x[rank]),
            functools.partial(functional.whiten, process_group=group),
        )
        with syncnorm.local(nn.Identity()):
            y = checkpoint(whiten, local, use_reentrant=reentrant)
        y.exp().sum().backward()
        return local.grad

    for part, grad in zip(x, run_on_threads(2, run_rank), strict=True):
        alone = create_leaf(part)
        compute_reference_whiten(alone, None).exp().sum().backward()
        assert_close(grad, alone.grad)
