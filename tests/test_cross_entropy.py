"""`functional.cross_entropy` against PyTorch's mean on the joined batch."""

import pytest
import torch
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from syncnorm import functional
from tests.support.oracle import assert_close, create_random_tensor, to_float64_leaf
from tests.support.threads import run_on_threads

SIZES = [1, 0, 2, 3]  # the first rank has only ignored targets
WEIGHT = torch.tensor([0.01, 0.002, 0, 0.05], dtype=torch.float64)


def create_batch(spatial_shape, is_soft=False):
    logits, scores = (create_random_tensor(6, 4, *spatial_shape, seed=seed) for seed in (0, 1))
    if is_soft:
        return logits, scores.softmax(1)
    target = scores.argmax(1).masked_fill(scores[:, 0] < -1, 255)
    target[0] = 255
    return logits, target


def compute_loss_and_gradient(loss_function, logits, target, *args, order=1, **options):
    logits = logits.detach().requires_grad_()
    loss = loss_function(logits, target, *args, **options)
    (grad,) = torch.autograd.grad(loss, logits, create_graph=order == 2)
    if order == 2:
        (grad,) = torch.autograd.grad(grad.square().sum(), logits)
    return loss.detach(), grad


def run_on_ranks(logits, target, sizes, *args, **options):
    def run_rank(rank, group):
        parts = logits.split(sizes)[rank], target.split(sizes)[rank]
        return compute_loss_and_gradient(
            functional.cross_entropy, *parts, *args, process_group=group, **options
        )

    losses, grads = zip(*run_on_threads(len(sizes), run_rank), strict=True)
    torch.testing.assert_close(losses, [losses[0]] * len(sizes), rtol=0, atol=0, equal_nan=True)
    return losses[0], torch.cat(grads) / len(sizes) ** options.get("order", 1)


@pytest.mark.parametrize("label_smoothing", [0.0, 0.2])
@pytest.mark.parametrize("weight", [None, WEIGHT], ids=["unweighted", "weighted"])
@pytest.mark.parametrize("is_soft", [False, True])
@pytest.mark.parametrize("spatial_shape", [(), (5,), (3, 2), (2, 3, 2)], ids=str)
def test_matches_pytorch_on_the_joined_batch(spatial_shape, is_soft, weight, label_smoothing):
    batch = create_batch(spatial_shape, is_soft)
    options = {"label_smoothing": label_smoothing, "ignore_index": -100 if is_soft else 255}
    expected = compute_loss_and_gradient(F.cross_entropy, *batch, weight, **options)
    actual = run_on_ranks(*batch, SIZES, weight, **options)
    torch.testing.assert_close(actual, expected, rtol=1e-12, atol=1e-12)


def test_second_derivative_matches_pytorch():
    batch, options = create_batch((3, 2)), {"ignore_index": 255, "order": 2}
    expected = compute_loss_and_gradient(F.cross_entropy, *batch, **options)
    torch.testing.assert_close(run_on_ranks(*batch, SIZES, **options), expected)


@pytest.mark.parametrize("target", [torch.tensor(3), torch.tensor([0.5, 0, 0, 0.5]).double()])
def test_unbatched_input(target):
    logits = create_random_tensor(4)
    expected = F.cross_entropy(logits, target, WEIGHT)
    assert_close(functional.cross_entropy(logits, target, WEIGHT), expected)


@pytest.mark.parametrize("label_smoothing", [0.0, 0.2])
def test_no_target_on_any_rank_gives_nan_and_a_zero_gradient(label_smoothing):
    logits, target = create_random_tensor(6, 4), torch.full((6,), -100)
    loss, grad = run_on_ranks(logits, target, SIZES, label_smoothing=label_smoothing)
    assert loss.isnan() and not grad.any()


@pytest.mark.parametrize("is_autocast", [False, True])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("options", [{}, {"label_smoothing": 0.1}, {"weight": torch.ones(4) * 3e4}])
def test_sixteen_bit_sums_do_not_overflow(options, dtype, is_autocast):
    logits = (4 * create_random_tensor(2, 4, 300, 300)).to(dtype)
    target = create_random_tensor(2, 4, 300, 300, seed=1).argmax(1)

    def run_rank(rank, group):
        with torch.autocast("cpu", dtype, enabled=is_autocast):
            parts = logits[rank, None], target[rank, None]
            return functional.cross_entropy(*parts, process_group=group, **options)

    loss, _ = run_on_threads(2, run_rank)
    smoothing = options.get("label_smoothing", 0.0)
    assert loss.dtype == (torch.float32 if is_autocast else dtype)
    expected = F.cross_entropy(to_float64_leaf(logits), target, label_smoothing=smoothing)
    torch.testing.assert_close(loss, expected.to(loss.dtype))


@pytest.mark.parametrize("label_smoothing", [0.0, 0.2])
@pytest.mark.parametrize("weight", [None, WEIGHT], ids=["unweighted", "weighted"])
@pytest.mark.parametrize("is_soft", [False, True])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_sixteen_bit_logits_match_pytorch_in_float64(dtype, is_soft, weight, label_smoothing):
    logits, target = create_batch((3, 2), is_soft)
    batch = logits.to(dtype), target.to(dtype) if is_soft else target
    exact_batch = [x.double() if x.is_floating_point() else x for x in batch]
    options = {"label_smoothing": label_smoothing, "ignore_index": -100 if is_soft else 255}
    expected = compute_loss_and_gradient(F.cross_entropy, *exact_batch, weight, **options)
    actual = run_on_ranks(*batch, SIZES, weight, **options)
    for result, exact in zip(actual, expected, strict=True):
        assert result.dtype == dtype
        assert (result - exact).norm() <= 2 * torch.finfo(dtype).eps * exact.norm()


@pytest.mark.parametrize("label_smoothing", [0.0, 0.2])
@pytest.mark.parametrize("is_soft", [False, True])
def test_it_makes_no_more_passes_over_the_input_than_pytorch(is_soft, label_smoothing):
    class PassRecorder(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            has_large_input = any(torch.is_tensor(x) and x.numel() >= 600 for x in args)
            if has_large_input and not operator.is_view:
                operators.append(operator)
            return operator(*args, **(kwargs or {}))

    batch, passes = create_batch((10, 10), is_soft), []
    options = {"label_smoothing": label_smoothing, "ignore_index": -100 if is_soft else 255}
    for loss_function in (F.cross_entropy, functional.cross_entropy):
        passes.append(operators := [])
        with PassRecorder():
            compute_loss_and_gradient(loss_function, *batch, WEIGHT, **options)
    assert 4 <= len(passes[1]) <= len(passes[0])
    assert passes[0] == passes[1] or (label_smoothing and not is_soft)


def compute_two_losses(logits, target, weight, loss_function=functional.cross_entropy):
    plain = loss_function(logits, target, weight, ignore_index=255)
    return plain + loss_function(logits, target, weight, ignore_index=255, label_smoothing=0.1)


def assert_matches_two_losses(outcomes, logits, target):
    loss, grad = compute_loss_and_gradient(
        compute_two_losses, logits, target, WEIGHT, F.cross_entropy
    )
    for (actual_loss, actual_grad), expected_grad in zip(outcomes, grad.split([1, 5]), strict=True):
        assert_close(actual_loss, loss)
        assert_close(actual_grad / 2, expected_grad)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_it_compiles_into_one_graph(ranks, backend):
    batch = create_batch((3, 2))

    def run_rank(rank):
        function = torch.compile(compute_two_losses, backend=backend, fullgraph=True, dynamic=True)
        return compute_loss_and_gradient(function, *(x.split([1, 5])[rank] for x in batch), WEIGHT)

    assert_matches_two_losses(ranks.run(2, run_rank, timeout=400), *batch)


def test_the_host_does_not_wait_for_an_accelerator(device_ranks):
    batch = create_batch((3, 2))

    def run_rank(rank, device):
        from tests import emulator

        inputs = [*(x.split([1, 5])[rank].to(device) for x in batch), WEIGHT.to(device)]
        compute_loss_and_gradient(compute_two_losses, *inputs)
        with emulator.count_calls() as counts:
            results = compute_loss_and_gradient(compute_two_losses, *inputs)
        assert not counts.host_waits
        return [result.cpu() for result in results]

    assert_matches_two_losses(device_ranks.run(2, run_rank), *batch)


@pytest.mark.parametrize(
    ("target", "options", "error", "text"),
    [
        (torch.zeros(5).long(), {}, ValueError, "batch_size"),
        (torch.full((6,), 4), {}, IndexError, "out of bounds"),
        (torch.zeros(6).long(), {"label_smoothing": -0.1}, ValueError, "between 0 and 1"),
        (torch.zeros(6).long(), {"weight": torch.ones(3)}, RuntimeError, "weight tensor"),
        ([0] * 6, {}, TypeError, "expected a tensor"),
    ],
)
def test_invalid_arguments_raise(target, options, error, text):
    with pytest.raises(error, match=text):
        functional.cross_entropy(create_random_tensor(6, 4), target, **options)
