"""`functional.sum`, `mean`, `amax`, `amin` and `gather`, against PyTorch on the joined data."""

import math

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

import syncnorm
from syncnorm import SyncNormError, functional
from tests.support.oracle import DTYPES, assert_close, create_random_tensor, to_float64_leaf
from tests.support.threads import collect_thread_outcomes, run_on_threads
from tests.test_functional import compile_function, create_leaf, ignore_dynamo_warnings

SIZES = [1, 0, 4]
REDUCTIONS = ["sum", "mean", "amax", "amin"]


def compute_reference(name, x, dim=None, keepdim=False, mask=None):
    if name == "gather":
        return x
    mask = torch.ones_like(x, dtype=torch.bool) if mask is None else mask.expand(x.shape) != 0
    if name == "mean":
        return compute_reference("sum", x, dim, keepdim, mask) / mask.sum(dim, keepdim=keepdim)
    padding = {"sum": 0, "amax": -math.inf, "amin": math.inf}[name]
    return getattr(torch, name)(torch.where(mask, x, padding), () if dim is None else dim, keepdim)


def create_rank_weights(rank, result):
    return create_random_tensor(*result.shape, seed=rank + 1).to(result.dtype).to(result.device)


def run_reduction(rank, group, name, x, sizes, axis, dim, mask=None, device="cpu"):
    """The result and this rank's gradient. Each rank weighs the shared result in its own way."""
    local = create_leaf(x.split(sizes, axis)[rank], device)
    if mask is not None:
        mask = mask.expand(x.shape).split(sizes, axis)[rank].to(device)
    result = getattr(functional, name)(local, dim, mask=mask, process_group=group)
    result.backward(create_rank_weights(rank, result))
    return result.detach().cpu(), local.grad.cpu()


def assert_one_process(outcomes, name, x, axis, dim, mask=None):
    whole, (results, grads) = to_float64_leaf(x), zip(*outcomes, strict=True)
    expected = compute_reference(name, whole, dim, mask=mask)
    expected.backward(
        sum(create_rank_weights(rank, results[0]).double() for rank in range(len(results)))
    )
    assert all(torch.equal(each, results[0]) and each.dtype == x.dtype for each in results)
    assert_close(results[0], expected)
    assert_close(torch.cat(grads, axis), whole.grad)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", REDUCTIONS)
@pytest.mark.parametrize(
    ("axis", "dim", "mask"),
    [(0, None, None), (2, (-1, 1), create_random_tensor(5, 3, 5, seed=5) > -0.5), (0, 0, None)],
)
def test_reductions(dtype, name, axis, dim, mask):
    x = (
        (2 * create_random_tensor(5, 3, 5)).round().to(dtype)
    )  # extremes tie within and between ranks
    x = x if mask is None else x.masked_fill(~mask, math.nan)
    outcomes = run_on_threads(
        3, lambda *ranks: run_reduction(*ranks, name, x, SIZES, axis, dim, mask)
    )
    assert_one_process(outcomes, name, x, axis, dim, mask)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("sizes", "dim"), [(SIZES, 0), (SIZES, -1), ([2, 2], 0), ([2, 2], 1)])
def test_gather(dtype, sizes, dim):
    x = create_random_tensor(sum(sizes), 3, 3, dtype=dtype).movedim(0, dim)
    outcomes = run_on_threads(
        len(sizes), lambda *ranks: run_reduction(*ranks, "gather", x, sizes, dim, dim)
    )
    assert_one_process(outcomes, "gather", x, dim, dim)


@pytest.mark.parametrize("dtype", [torch.bool, torch.int16, torch.int64, torch.complex64])
def test_gather_takes_any_dtype_and_a_mask(dtype):
    x, mask = (
        (torch.arange(15).view(3, 5) % 4 * (2**61 - 1)).to(dtype),
        torch.tensor([1, 0, 1, 1, 0]),
    )

    def run_rank(rank, group):
        local, own_mask = x.split(SIZES, 1)[rank], mask.split(SIZES)[rank]
        return [functional.gather(local, 1, mask=m, process_group=group) for m in (None, own_mask)]

    for whole, masked in run_on_threads(3, run_rank):
        assert torch.equal(whole, x) and torch.equal(masked, x[:, mask == 1])


@given(
    st.lists(st.lists(st.integers(-(2**63), 2**63 - 1), max_size=3), min_size=2, max_size=3),
    st.sampled_from([torch.int64, torch.int64, torch.int8, torch.uint8, torch.bool]),
)
def test_integers_are_exact(values, dtype):
    parts = [torch.tensor(each, dtype=torch.int64).to(dtype) for each in values]
    whole = torch.cat(parts)
    names = ["sum", "amax", "amin"] if len(whole) else ["sum"]

    def run_rank(rank, group):
        return [getattr(functional, name)(parts[rank], process_group=group) for name in names]

    expected = [getattr(torch, name)(whole) for name in names]
    for results in run_on_threads(len(parts), run_rank):
        torch.testing.assert_close(results, expected, rtol=0, atol=0)


@pytest.mark.parametrize("name", REDUCTIONS)
@pytest.mark.parametrize(("shape", "dim"), [((), None), ((2, 3, 4), (0, 2)), ((0, 3), 1)])
def test_shapes_are_those_of_torch(name, shape, dim):
    x = create_random_tensor(*shape)
    for keepdim in (False, True):
        actual = getattr(functional, name)(x, dim, keepdim=keepdim)
        torch.testing.assert_close(actual, compute_reference(name, x, dim, keepdim))


@pytest.mark.parametrize(
    ("name", "empty_result"),
    [("sum", 0), ("mean", math.nan), ("amax", -math.inf), ("amin", math.inf)],
)
def test_no_values_and_values_that_are_not_finite(name, empty_result):
    x = torch.tensor([[1, math.inf, -math.inf, math.nan], [2, 3, 4, 5]])

    def run_rank(rank, group):
        local, mask = create_leaf(x[rank, None]), torch.tensor([False, True, True, True])
        result = getattr(functional, name)(local, 0, mask=mask, process_group=group)
        result[0].backward()
        assert not local.grad[:, :3].any()
        return result

    expected = torch.cat([torch.tensor([empty_result]), getattr(torch, name)(x[:, 1:], 0)])
    torch.testing.assert_close(run_on_threads(2, run_rank), [expected] * 2, equal_nan=True)


@pytest.mark.parametrize("name", REDUCTIONS)
def test_a_mask_may_hold_zeros_and_ones(name):
    x, mask = create_random_tensor(2, 3), torch.tensor([[1, 0, 0], [0, 1, 1]])
    for each in (mask, mask.float()):
        assert_close(getattr(functional, name)(x, mask=each), getattr(torch, name)(x[mask == 1]))


def test_sixteen_bit_sums_do_not_overflow_on_the_way():
    x = torch.full((3,), 60000.0).half()
    assert (
        run_on_threads(2, lambda _, group: functional.mean(x, process_group=group)) == [60000] * 2
    )


def compute_statistics(x, group=None):
    """One value for each sample, which depends on all four reductions."""
    total, mean, high, low = (
        getattr(functional, name)(x.sin(), 0, process_group=group, name=name) for name in REDUCTIONS
    )
    return ((x - mean) * total / (high - low)).tanh()


def compute_contrast(x, group=None):
    return (
        compute_statistics(x, group) @ functional.gather(x.cos(), process_group=group).T
    ).logsumexp(1)


def compute_reference_statistics(x):
    total, mean, high, low = (getattr(torch, name)(x.sin(), 0) for name in REDUCTIONS)
    return ((x - mean) * total / (high - low)).tanh()


def compute_reference_contrast(x):
    return (compute_reference_statistics(x) @ x.cos().T).logsumexp(1)


def compute_gradient(function, x, weights, order=1):
    x = create_leaf(x, x.device)
    if order == 1:
        function(x).backward(weights)
    else:
        (grad,) = torch.autograd.grad(function(x), x, weights, create_graph=True)
        grad.square().sum().backward()
    return x.grad.cpu()


X, WEIGHTS = create_random_tensor(5, 3), create_random_tensor(5, seed=1)


@pytest.mark.parametrize(("order", "reentrant"), [(2, None), (1, False), (1, True)])
def test_second_derivatives_and_checkpoints(order, reentrant):
    def run_rank(rank, group):
        def function(x):
            if reentrant is None:
                return compute_contrast(x, group)
            return checkpoint(compute_contrast, x, group, use_reentrant=reentrant)

        return compute_gradient(function, X.split(SIZES)[rank], WEIGHTS.split(SIZES)[rank], order)

    assert_close(
        torch.cat(run_on_threads(3, run_rank)),
        compute_gradient(compute_reference_contrast, X, WEIGHTS, order),
    )


def test_inside_local_they_use_this_rank_alone():
    def run_rank(rank, group):
        with syncnorm.local(nn.Identity()):
            return rank or compute_gradient(lambda x: compute_contrast(x, group), X, WEIGHTS)

    assert_close(
        run_on_threads(2, run_rank)[0], compute_gradient(compute_reference_contrast, X, WEIGHTS)
    )


def test_a_loss_that_all_ranks_compute_excludes_a_repeated_batch(ranks):
    def run_rank(rank):
        for batch in syncnorm.even_batches([X + 7, X][: 2 - rank], repeat=True):
            local = create_leaf(batch)
            loss = functional.mean(compute_contrast(local)) + functional.var_mean(local)[0]
            loss.backward()
        return loss.detach(), local.grad / 2  # as DDP averages

    (loss, real), (same_loss, repeated) = ranks.run(2, run_rank)
    whole = create_leaf(X)
    expected = compute_reference_contrast(whole).mean() + whole.var()
    expected.backward()
    assert_close(loss, expected)
    assert_close(real, whole.grad)
    assert loss == same_loss and not repeated.any()


@pytest.mark.parametrize(("sizes", "dtype"), [([3, 3], torch.float32), ([1, 4], torch.bfloat16)])
def test_large_tensors_go_through_the_group(ranks, route, sizes, dtype):
    x = create_random_tensor(sum(sizes), 20_000, dtype=dtype)

    def run_rank(rank):
        with torch.profiler.profile(acc_events=True) as profile:
            outcome = run_reduction(rank, None, "gather", x, sizes, 0, 0)
        calls = [event.name for event in profile.events() if event.name.startswith("c10d::")]
        assert sum("allgather" in c for c in calls) == sum("scatter" in c for c in calls) == 1
        return outcome

    assert_one_process(ranks.run(2, run_rank, env=route), "gather", x, 0, 0)


def test_gather_serves_a_rank_whose_tensor_needs_no_gradient():
    def run_rank(rank, group):
        local = torch.empty(0, 3).double() if rank else create_leaf(X)
        functional.gather(local, process_group=group).sum().backward()
        return local.grad

    grad, none = run_on_threads(2, run_rank)
    assert (grad == 2).all() and none is None


def test_gather_names_a_rank_under_no_grad():
    def run_rank(rank, group):
        with torch.set_grad_enabled(not rank):
            joined = functional.gather(create_leaf(X), process_group=group)
        return rank or joined.sum().backward()

    with pytest.raises(SyncNormError, match="rank 1 ran this call under `no_grad`"):
        run_on_threads(2, run_rank)


@pytest.mark.parametrize(
    ("first", "second", "text"),
    [
        ("sum", lambda x, **o: functional.amax(x, 0, **o), "functional.amax"),
        ("sum", lambda x, **o: functional.sum(x, **o), "1 values"),
        ("amax", lambda x, **o: functional.amax(x.long(), 0, **o), "values"),
        ("mean", lambda x, **o: functional.mean(x, 0, **o | {"name": "other"}), "mean 'other'"),
        ("mean", functional.gather, "functional.gather"),
        ("gather", lambda x, **o: functional.gather(x.T, **o), r"rank 1: .*shape \(\*, 5\)"),
        ("gather", lambda x, **o: functional.gather(x.float(), **o), "rank 1: .*float32"),
    ],
)
def test_different_calls_are_desynchronized(first, second, text):
    def run_rank(rank, group):
        if rank:
            return second(X, process_group=group, name="call")
        return getattr(functional, first)(X, 0, process_group=group, name="call")

    for error in collect_thread_outcomes(2, run_rank):
        with pytest.raises(SyncNormError, match=f"(?s)out of step.*{text}"):
            raise error


@pytest.mark.parametrize("name", ["mean", "gather"])
def test_backward_passes_of_different_calls_are_desynchronized(name):
    def run_rank(rank, group):
        results = [getattr(functional, name)(create_leaf(X), process_group=group) for _ in range(2)]
        results[rank].sum().backward()

    for error in collect_thread_outcomes(2, run_rank):
        assert "belong to different forward calls" in str(error)


def run_with_first_rank_compiled(rank, device, backend):
    """The reductions make one graph. `gather` breaks it, and the other rank runs eagerly."""
    ignore_dynamo_warnings()
    parts = [each.split([2, 3])[rank].to(device) for each in (X, WEIGHTS)]

    def run_checkpointed(x):
        return checkpoint(compute_statistics, x, use_reentrant=False).sum(1)

    def count(x):
        return functional.sum(x > 0), functional.amax((9 * x).long())

    functions = [lambda x: compute_statistics(x).sum(1), compute_contrast]
    if not rank:
        functions = [compile_function(functions[0], backend, dynamic=True)]
        functions.append(torch.compile(compute_contrast, backend=backend))
    functions.append(torch.compile(run_checkpointed, backend=backend, fullgraph=True, dynamic=True))
    counts = torch.compile(count, backend=backend, fullgraph=True)(parts[0])
    assert [each.item() for each in counts] == [(X > 0).sum(), (9 * X).long().max()]
    return [compute_gradient(function, *parts) for function in functions]


def assert_compiled(outcomes):
    summed = compute_gradient(lambda x: compute_reference_statistics(x).sum(1), X, WEIGHTS)
    expected = summed, compute_gradient(compute_reference_contrast, X, WEIGHTS), summed
    for parts, expected_value in zip(zip(*outcomes, strict=True), expected, strict=True):
        assert_close(torch.cat(parts), expected_value)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_compile(ranks, backend):
    assert_compiled(
        ranks.run(2, lambda rank: run_with_first_rank_compiled(rank, "cpu", backend), timeout=400)
    )


@pytest.mark.slow
def test_compile_on_accelerators(device_ranks):
    assert_compiled(
        device_ranks.run(2, lambda *r: run_with_first_rank_compiled(*r, "aot_eager"), timeout=400)
    )


def test_on_accelerators(device_ranks):
    x, mask = create_random_tensor(5, 3).float(), create_random_tensor(5, 3, seed=5) > -0.5
    cases = [(name, [1, 4], mask) for name in REDUCTIONS]
    cases += [("amax", [0, 5], None), ("gather", [1, 4], None), ("gather", [5, 0], None)]

    def run_rank(rank, device):
        from tests import emulator

        outcomes = [
            run_reduction(rank, None, n, x, sizes, 0, 0, m, device) for n, sizes, m in cases
        ]
        local = create_leaf(x, device)
        with emulator.count_calls() as counts:
            functional.mean(compute_contrast(local)).backward()
            count = functional.sum(local > 0)
        assert not counts.host_waits
        assert count.item() == dist.get_world_size() * (x > 0).sum()
        return outcomes

    outcomes = zip(*device_ranks.run(2, run_rank), strict=True)
    for (name, _, case_mask), outcome in zip(cases, outcomes, strict=True):
        assert_one_process(outcome, name, x, 0, 0, case_mask)


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda: functional.sum(3), TypeError, "sum: expected a tensor"),
        (lambda: functional.mean(X.long()), TypeError, "got torch.int64"),
        (lambda: functional.amax(X.cfloat()), TypeError, "got torch.complex64"),
        (lambda: functional.sum(X.to_sparse()), TypeError, "dense"),
        (lambda: functional.amin(X, 2), IndexError, "out of range"),
        (lambda: functional.mean(X, mask=WEIGHTS > 0), ValueError, "does not broadcast"),
        (lambda: functional.gather(X[0, 0]), IndexError, r"input\[None\]"),
        (lambda: functional.gather(X, None), TypeError, "`dim` must be an int"),
        (lambda: functional.gather(X, mask=X > 0), ValueError, r"of shape \(5,\)"),
        (lambda: functional.gather(X, mask=-1e9 * torch.eye(5)[0]), ValueError, "0 and 1"),
    ],
)
def test_invalid_input(call, error, text):
    with pytest.raises(error, match=text):
        call()


def test_a_repeated_batch_enters_no_other_ranks_gradient_through_whiten(ranks):
    def run_rank(rank):
        for batch in syncnorm.even_batches([X + 7, X][: 2 - rank], repeat=True):
            local = create_leaf(batch)
            functional.whiten(local, eps=0.0).exp().sum().backward()
        return local.grad

    whole = create_leaf(X)
    ((whole - whole.mean()) / whole.std()).exp().sum().backward()
    assert_close(ranks.run(2, run_rank)[0], whole.grad)


def test_gather_excludes_a_repeated_batch_when_the_real_one_selects_nothing(ranks):
    def run_rank(rank):
        for batch in syncnorm.even_batches([X.abs(), -X.abs()][: 2 - rank], repeat=True):
            positive = functional.gather(batch, mask=batch[:, 0] > 0)
        return positive.shape

    assert ranks.run(2, run_rank) == [(0, 3)] * 2


def test_gather_takes_a_single_value_with_any_stride():
    def run_rank(rank, group):
        views = X[rank, None][:, 0], X[rank, 0].expand(1)
        return [functional.gather(view, process_group=group) for view in views]

    torch.testing.assert_close(run_on_threads(2, run_rank), [[X[:2, 0]] * 2] * 2)


def test_an_extreme_may_be_the_smallest_float64():
    x = torch.full((5,), torch.finfo(torch.float64).min, dtype=torch.float64)
    outcomes = run_on_threads(3, lambda *ranks: run_reduction(*ranks, "amax", x, [1, 2, 2], 0, 0))
    assert_one_process(outcomes, "amax", x, 0, 0)


def test_under_autocast_a_sum_has_the_dtype_that_pytorch_gives_it(device_ranks):
    def run_rank(rank, device):
        x = torch.full((2,), 30000.0).half().to(device)
        with torch.autocast(device.type, torch.float16):
            total = functional.sum(x)
            assert total.dtype == torch.sum(x).dtype
        assert functional.sum(x).dtype == torch.float16
        return total.item()

    assert device_ranks.run(2, run_rank) == [120000] * 2


@pytest.mark.parametrize("name", [*REDUCTIONS, "var_mean", "whiten"])
def test_results_of_equal_size_but_different_shape_raise(name):
    def run_rank(rank, group):
        getattr(functional, name)(torch.ones(1, 2 + rank, 3 - rank), 0, process_group=group)

    for error in collect_thread_outcomes(2, run_rank):
        assert (
            isinstance(error, SyncNormError) and "[2, 3]" in str(error) and "[3, 2]" in str(error)
        )


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_mask_that_fits_rows_and_columns_raises_at_its_first_use(is_compiled):
    def compute_result(x, mask):
        return functional.mean(x, mask=mask, name=f"{is_compiled=}")

    function = torch.compile(compute_result, backend="eager") if is_compiled else compute_result
    mask = torch.tensor([True, False, True])
    with pytest.raises(ValueError, match=r"`mask\[\.\.\., None\]`.*`mask\[None\]`"):
        function(X[:3], mask)
    for x in (X, X[:3]):
        assert_close(function(x, mask), x[:, mask].mean())


def test_an_uneven_gather_keeps_its_dtype_under_cpu_autocast():
    def run_rank(rank, group):
        with torch.autocast("cpu", torch.bfloat16):
            return run_reduction(rank, group, "gather", X.half(), SIZES, 0, 0)

    assert_one_process(run_on_threads(3, run_rank), "gather", X.half(), 0, 0)


@pytest.mark.parametrize("name", ["gather", *REDUCTIONS, "whiten"])
def test_batched_gradients_raise_the_error_of_vmap(name):
    def run_rank(rank, group):
        x = create_leaf(X.split([2, 3])[rank])
        y = getattr(functional, name)(x, 0, process_group=group)
        with pytest.raises(SyncNormError, match="`vmap`"):
            torch.autograd.grad(y, x, y.new_ones(2, *y.shape), is_grads_batched=True)

    run_on_threads(2, run_rank)
