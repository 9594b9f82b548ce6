"""`whole_batch` on any split, against the plain function on the joined batch."""

import copy
import itertools
import pickle
import random
import sys
from collections import namedtuple
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import syncnorm
from syncnorm import SyncNormError, functional, whole_batch
from tests.support.oracle import assert_close, create_random_tensor
from tests.support.threads import collect_thread_outcomes, run_on_threads
from tests.test_functional import create_leaf, ignore_dynamo_warnings
from tests.test_reductions import compute_gradient

SIZES = [1, 0, 4]
X, WEIGHTS = create_random_tensor(5, 3), create_random_tensor(5, 3, seed=1)


@dataclass
class Output:
    ranks: torch.Tensor
    covariance: torch.Tensor


def analyse_batch(batch, scale, *, dim, note):
    x, labels = batch["x"].movedim(dim, 0), batch["labels"].movedim(dim, 0)
    y = (scale * x).softmax(0) * labels
    return y.movedim(0, dim), y.std(), note, Output(x.argsort(0).movedim(0, dim), x.T.cov())


@pytest.mark.parametrize("dim", [0, -1])
def test_arguments_are_joined_and_results_sliced(dim):
    x, weights = X.movedim(0, dim), WEIGHTS.movedim(0, dim)
    labels = torch.arange(15).view(x.shape)

    def run_step(function, x, labels, weights, copies):
        x, scale = create_leaf(x), create_leaf(torch.tensor(0.7).double())
        y, loss, note, output = function({"x": x, "labels": labels}, scale, dim=dim, note="text")
        ((y * weights).sum() + copies * (loss + output.covariance.sum())).backward()
        assert note == "text"
        return y, output.ranks, x.grad, scale.grad, loss, output.covariance

    def run_rank(rank, group):
        function = whole_batch(analyse_batch, dim=dim, keep=["[3].covariance"], process_group=group)
        return run_step(
            function, *(each.split(SIZES, dim)[rank] for each in (x, labels, weights)), 1
        )

    y, order, grad, scale_grad, *whole = zip(*run_on_threads(3, run_rank), strict=True)
    actual = [*(torch.cat(each, dim) for each in (y, order, grad)), sum(scale_grad)]
    expected = run_step(analyse_batch, x, labels, weights, 3)
    torch.testing.assert_close(actual, expected[:4])
    torch.testing.assert_close(whole, [[each] * 3 for each in expected[4:]])


@pytest.mark.parametrize("shared", [["weight"], [2]])
def test_shared_arguments_are_not_joined(shared):
    labels, weight = torch.tensor([0, 2, 1, 1, 2]), torch.tensor([1.0, 2, 5]).double()

    def run_rank(rank, group):
        loss = whole_batch(F.cross_entropy, shared=shared, process_group=group)
        local = X.split(SIZES)[rank], labels.split(SIZES)[rank]
        return loss(*local, weight), loss(*local, weight=weight)

    torch.testing.assert_close(
        run_on_threads(3, run_rank), [[F.cross_entropy(X, labels, weight)] * 2] * 3
    )


@pytest.mark.parametrize(
    ("function", "keep"),
    [
        (lambda x: x.mean(0), True),
        (lambda x: (x, x.mean(0)), [1]),
        (lambda x: {"x": x, "mean": x.mean(0), "means": x}, ["mean"]),
        (lambda x: Output(x, x.T.cov()), ["covariance"]),
        (lambda x: [x, [x, x.flatten()]], ["[1][1]"]),
        (lambda x: (x, torch.distributions.Normal(x, 1)), [1]),
    ],
)
def test_a_result_that_does_not_fit_names_the_option_that_keeps_it(function, keep):
    def run_rank(rank, group):
        local = X.split([2, 3])[rank]
        with pytest.raises(ValueError, match="cannot be sliced") as error:
            whole_batch(function, process_group=group)(local)
        assert f"`keep={keep!r}`" in str(error.value)
        return whole_batch(function, keep=keep, process_group=group)(local)

    result = run_on_threads(2, run_rank)[0]
    if isinstance(result, dict):
        torch.testing.assert_close(result, {"x": X[:2], "mean": X.mean(0), "means": X[:2]})


def test_a_result_is_not_sliced_by_a_guess_between_two_splits():
    def run_rank(rank, group):
        whole_batch(torch.add, process_group=group)(X.split([2, 3])[rank], X.split([3, 2])[rank])

    for error in collect_thread_outcomes(2, run_rank):
        assert "fits both argument 0 and argument 1" in str(error)


def test_ranks_with_different_arguments_are_desynchronized():
    def run_rank(rank, group):
        whole_batch(len, process_group=group)(dict.fromkeys(range(rank + 1), X))

    for error in collect_thread_outcomes(2, run_rank):
        with pytest.raises(SyncNormError, match=r"(?s)out of step.*1 tensor.*2 tensors"):
            raise error


class Noisy(nn.Module):
    """It takes its state from samples that it draws with each of the three global generators."""

    def __init__(self):
        super().__init__()
        self.norm = syncnorm.SyncBatchNorm(3).double()
        self.register_buffer("codes", torch.zeros(3, 3).double())

    def forward(self, x):
        picks = [
            torch.randint(len(x), ()).item(),
            np.random.randint(len(x)),
            random.randrange(len(x)),
        ]
        self.codes = 0.5 * self.codes + x.detach()[picks]
        y = checkpoint(self.norm, x, use_reentrant=False)
        return F.dropout(y, 0.3) / functional.sum(x.square())


def set_seeds(number):
    torch.manual_seed(number)
    np.random.seed(number)
    random.seed(number)


def draw_random_numbers():
    return torch.rand(()).item(), np.random.rand(), random.random()


@pytest.mark.parametrize("second_seed", [0, 1])
def test_state_and_random_draws_are_those_of_one_process(ranks, second_seed):
    def train_model(module, x, weights, number):
        set_seeds(number)
        grads = [compute_gradient(module, x + step, weights) for step in range(2)]
        return grads[1], [*module.buffers()], draw_random_numbers()

    def run_rank(rank):
        local = (each.split([2, 3])[rank] for each in (X, WEIGHTS))
        return train_model(whole_batch(Noisy()), *local, rank * second_seed)

    grads, buffers, draws = zip(*ranks.run(2, run_rank), strict=True)
    expected = train_model(Noisy(), X, WEIGHTS, 0)
    assert_close(torch.cat(grads), expected[0])
    torch.testing.assert_close(buffers, [expected[1]] * 2)
    set_seeds(1)
    assert draws == (expected[2], draw_random_numbers() if second_seed else expected[2])


@pytest.mark.parametrize(
    "way",
    [
        "checkpoint",
        "reentrant",
        "second derivative",
        pytest.param("compile", marks=pytest.mark.slow),
    ],
)
def test_under_other_tools(ranks, way):
    def run_block(x, wrap=whole_batch):
        return wrap(lambda x: F.dropout(x.softmax(0), 0.3))(x.sin()).cos()

    order = 2 if way == "second derivative" else 1

    def run_rank(rank):
        ignore_dynamo_warnings()
        torch.manual_seed(rank)
        function = {
            "checkpoint": lambda x: checkpoint(run_block, x, use_reentrant=False),
            "reentrant": lambda x: checkpoint(run_block, x, use_reentrant=True),
            "compile": torch.compile(run_block, backend="aot_eager"),
        }.get(way, run_block)
        return compute_gradient(
            function, *(each.split([2, 3])[rank] for each in (X, WEIGHTS)), order
        )

    torch.manual_seed(0)
    expected = compute_gradient(
        lambda x: run_block(x, lambda function: function), X, WEIGHTS, order
    )
    assert_close(torch.cat(ranks.run(2, run_rank, timeout=400)), expected)


def test_a_repeated_batch_is_excluded(ranks):
    def run_rank(rank):
        norm = whole_batch(syncnorm.SyncBatchNorm(3).double())
        loader = [X.repeat(2, 1)] if rank else [X.repeat(2, 1), X]
        for batch in syncnorm.even_batches(loader, repeat=True):
            norm.module.reset_running_stats()
            local = create_leaf(batch)
            y = norm(local)
            assert y.shape == local.shape
            y.backward(WEIGHTS.repeat(len(y) // 5, 1))
        return local.grad, norm.module.running_mean

    (real, repeated), means = zip(*ranks.run(2, run_rank), strict=True)
    assert_close(
        real, compute_gradient(lambda x: F.batch_norm(x, None, None, training=True), X, WEIGHTS)
    )
    assert not repeated.any()
    torch.testing.assert_close(means, [0.1 * X.mean(0)] * 2)


def test_a_function_that_synchronizes_by_itself_raises(ranks):
    def run_rank(rank):
        with pytest.raises(SyncNormError, match=r"'all_reduce'.* collective of its own"):
            whole_batch(dist.all_reduce)(X)

    ranks.run(2, run_rank)


def test_inside_local_and_inside_itself_nothing_is_joined():
    def run_rank(rank, group):
        count = whole_batch(len, process_group=group)
        with syncnorm.local(nn.Identity()):
            assert rank or count(X) == 5
        return whole_batch(count, process_group=group)(X)

    assert run_on_threads(2, run_rank) == [10, 10]


def test_a_wrapped_module_is_a_module():
    wrapped = whole_batch(nn.Linear(3, 2).eval(), keep=[0])
    assert not wrapped.training and len([*wrapped.double().parameters()]) == 2
    for copied in (copy.deepcopy(wrapped), pickle.loads(pickle.dumps(wrapped))):
        assert torch.equal(copied(X), wrapped.module(X))


def test_on_accelerators(device_ranks):
    def run_rank(rank, device):
        torch.manual_seed(rank)
        local = (each.float().split([2, 3])[rank].to(device) for each in (X, WEIGHTS))
        grad = compute_gradient(whole_batch(lambda x: x / x.square().sum(0)), *local)
        states = [torch.cuda.get_rng_state(device)]
        inside = whole_batch(lambda x: torch.cuda.get_rng_state(x.device), keep=True)
        return grad, [*states, inside(X.to(device)), torch.cuda.get_rng_state(device)]

    grads, (first, second) = zip(*device_ranks.run(2, run_rank), strict=True)
    assert_close(torch.cat(grads), compute_gradient(lambda x: x / x.square().sum(0), X, WEIGHTS))
    assert not torch.equal(second[0], first[0])
    torch.testing.assert_close(second[1:], [first[0], second[0]])


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda g: whole_batch(nn.Linear), TypeError, "whole_batch=\\[Class\\]"),
        (lambda g: whole_batch(len, dim=None), TypeError, "`dim` must be"),
        (lambda g: whole_batch(len, keep="loss"), TypeError, "`keep` must be"),
        (lambda g: whole_batch(len, shared=[-1]), ValueError, "cannot be negative"),
        (lambda g: whole_batch(len, keep=[-1]), ValueError, "cannot be negative"),
        (lambda g: whole_batch(len, shared=1), TypeError, "`shared` must be"),
        (lambda g: whole_batch(len, process_group=g)("a"), TypeError, "nothing to join"),
        (lambda g: whole_batch(len, process_group=g)(X.numpy()), TypeError, r"shared=\[0\]"),
        (lambda g: whole_batch(len, dim=2, process_group=g)(X), IndexError, "argument 0 has"),
        (lambda g: whole_batch(F.relu, shared=["w"], process_group=g)(X), ValueError, "names 'w'"),
    ],
)
def test_invalid_input(call, error, text):
    with pytest.raises(error, match=text):
        run_on_threads(2, lambda rank, group: call(group))


def test_samples_in_an_object_that_cannot_be_joined_raise():
    def run_rank(rank, group):
        def loss(x, extra):
            return x.sum() * extra.scale.mean()

        local, extra = X.split(SIZES)[rank], SimpleNamespace(scale=WEIGHTS)
        with pytest.raises(TypeError, match=r"SimpleNamespace, which cannot .* `shared=\[1\]`"):
            whole_batch(loss, process_group=group)(local, extra)
        return whole_batch(loss, shared=[1], process_group=group)(local, extra)

    for result in run_on_threads(3, run_rank):
        assert_close(result, X.sum() * WEIGHTS.mean())


def test_a_repeated_batch_is_excluded_when_the_real_one_is_empty(ranks):
    function = whole_batch(lambda x: (x.exp(), x.sum(), functional.mean(x.detach())))

    def run_rank(rank):
        for batch in syncnorm.even_batches([X.abs(), -X.abs()][: 2 - rank], repeat=True):
            local = create_leaf(batch[batch[:, 0] > 0])
            y, total, mean = function(local)
            (y.sum() + total).backward()
        assert y.shape == local.shape and y.isfinite().all()
        assert total == 0 and mean.isnan() and not local.grad.any()
        return len(local)

    assert ranks.run(2, run_rank) == [0, 5]


@pytest.mark.parametrize(
    "kind", [namedtuple("Pair", "values indices")._make, torch.return_types.max]
)
def test_a_field_of_a_named_tuple_is_kept_even_if_it_is_as_long_as_the_batch(kind):
    def run_rank(rank, group):
        function = whole_batch(
            lambda x: kind((x, x.argmax(0))), keep=["indices"], process_group=group
        )
        return tuple(function(X[:3].split([1, 2])[rank]))

    expected = [(part, X[:3].argmax(0)) for part in X[:3].split([1, 2])]
    torch.testing.assert_close(run_on_threads(2, run_rank), expected)


def test_an_argument_that_is_only_positional_can_be_shared_by_name():
    def run_rank(rank, group):
        function = whole_batch(lambda x, w, /: w.sum(), shared=["w"], process_group=group)
        return function(X, torch.ones(3))

    assert run_on_threads(2, run_rank) == [3, 3]


def test_running_statistics_may_not_have_a_wider_group_than_the_joined_batch(ranks):
    def run_rank(rank):
        pair, _ = dist.new_subgroups_by_enumeration([[0, 1], [2]])
        if rank == 2:
            return
        layer, moments = syncnorm.SyncBatchNorm(3).double(), syncnorm.RunningMoments(3)
        for function in (layer, moments.update, lambda x: moments.update(x, sync=False)):
            with pytest.raises(SyncNormError, match="pool with rank 2, but it runs inside"):
                whole_batch(function, keep=True, process_group=pair)(X)
        assert layer.num_batches_tracked == moments.count == moments.unsent == 0
        moments.process_group = pair
        whole_batch(moments.update, keep=True, process_group=pair)(X)
        assert moments.count == 2 * len(X)

    ranks.run(3, run_rank)


BOXES = [create_random_tensor(count, 3, seed=count) for count in (2, 0, 1, 4, 2)]


def split_list(items, sizes, rank):
    return items[sum(sizes[:rank]) : sum(sizes[: rank + 1])]


def match_boxes(x, targets, lengths):
    errors = [
        (t["boxes"] - row).square() * n for row, t, n in zip(x, targets, lengths, strict=True)
    ]
    names = [target["name"] * len(x) for target in targets]
    return torch.cat(errors).mean(), [each / x.std() for each in errors], names


@pytest.mark.parametrize("sizes", [[1, 0, 4], [2, 2], [1, 1]], ids=str)
def test_lists_of_samples_are_concatenated_and_sliced(sizes):
    def run_step(function, select):
        x, boxes = create_leaf(select(X)), [create_leaf(each) for each in select(BOXES)]
        targets = [{"boxes": b, "name": n} for b, n in zip(boxes, select("abcde"), strict=True)]
        loss, errors, names = function(x, targets, select([3, 1, 4, 1, 5]))
        weight = 1 / len(sizes) if function is not match_boxes else 1
        (weight * loss + sum(each.sin().sum() for each in errors)).backward()
        return loss, names, [*x.grad], errors, [each.grad for each in boxes]

    def run_rank(rank, group):
        function = whole_batch(match_boxes, process_group=group)
        return run_step(function, lambda items: split_list(items, sizes, rank))

    losses, names, *parts = zip(*run_on_threads(len(sizes), run_rank), strict=True)
    expected = run_step(match_boxes, lambda items: items[: sum(sizes)])
    torch.testing.assert_close(losses, [expected[0]] * len(sizes))
    assert [*itertools.chain(*names)] == expected[1]
    torch.testing.assert_close([[*itertools.chain(*each)] for each in parts], expected[2:])


def test_a_repeated_list_of_samples_is_excluded(ranks):
    def run_rank(rank):
        function = whole_batch(lambda boxes: (len(boxes), [x.exp() for x in boxes]), keep=[0])
        for batch in syncnorm.even_batches([BOXES[2:], BOXES][: 2 - rank], repeat=True):
            boxes = [create_leaf(each) for each in batch]
            count, results = function(boxes)
            torch.cat(results).sum().backward()
        return count, len(results), torch.cat([each.grad for each in boxes])

    real, repeated = ranks.run(2, run_rank)
    torch.testing.assert_close(real, (5, 5, torch.cat(BOXES).exp()))
    assert repeated[:2] == (5, 3) and not repeated[2].any()


@pytest.mark.parametrize(
    ("items", "earlier_items", "joined_length"),
    [
        ([X[:2], X[2:4]], [X[:3], X[2:]], 2),  # two views
        ([X[:2], X[2:4]], BOXES[:3], 4),
        ((8, 8), (8, 8), 2),  # an output size
        ([8, 8], [8, 8], 2),
    ],
)
def test_an_ambiguous_list_raises_unless_an_option_or_an_earlier_call_decides(
    items, earlier_items, joined_length
):
    def get_length(x, items):
        return len(items)

    def run_rank(rank, group):
        function = whole_batch(get_length, process_group=group)
        with pytest.raises(ValueError, match=r"sizes of argument 1 .*`sample_lists=\[\]`"):
            function(X[:2] + rank, items)
        for sample_lists, expected in [([], 2), (["items"], 4)]:
            explicit = whole_batch(get_length, sample_lists=sample_lists, process_group=group)
            assert explicit(X[:2] + rank, items) == expected
        varied = [x + rank if torch.is_tensor(x) else x for x in earlier_items]
        function(X[:3] + rank, type(items)(varied))
        return function(X[:2] + rank, items)

    assert run_on_threads(2, run_rank) == [joined_length] * 2


@pytest.mark.parametrize(
    "create_value",
    [int, float, str, torch.tensor, lambda n: {"n": n}, lambda n: nn.Parameter(X.roll(n))],
)
def test_an_argument_that_is_not_joined_must_be_equal_on_all_ranks(create_value):
    def run_rank(rank, group):
        function = whole_batch(lambda x, value: len(x), process_group=group)
        assert function(X, create_value(7)) == 10
        with pytest.raises(SyncNormError, match=r"argument 1.* must be equal on all ranks"):
            function(X, create_value(7 + rank))
        with pytest.raises(SyncNormError, match="must be equal on all ranks"):
            whole_batch(torch.add, shared=[1], process_group=group)(X, X.roll(rank))

    run_on_threads(2, run_rank)


@pytest.mark.parametrize("class_count", [2, 3])
def test_class_weights_that_are_not_listed_as_shared_raise(class_count):
    def run_rank(rank, group):
        arguments = X[rank : rank + 3], torch.arange(1.0, 1 + class_count)
        with pytest.raises(ValueError, match=r"argument 1 of shape .* `shared=\[\.\.\.\]`"):
            whole_batch(lambda x, weight: len(weight), process_group=group)(*arguments)
        return whole_batch(lambda x, weight: len(weight), shared=[], process_group=group)(
            *arguments
        )

    assert run_on_threads(2, run_rank) == [2 * class_count] * 2


def test_a_result_for_each_class_is_not_sliced_by_a_coincidence_of_sizes():
    def run_rank(rank, group):
        x = create_random_tensor(4, 4).split(2)[rank]
        with pytest.raises(ValueError, match=r"coincidence.*`keep=True`.*`keep=\[\]`"):
            whole_batch(lambda x: x.mean(0), process_group=group)(x)
        assert_close(whole_batch(lambda x: x.mean(1), keep=[], process_group=group)(x), x.mean(1))
        function = whole_batch(lambda x: x.mean(1), process_group=group)
        for batch in (x.repeat(2, 1), x):
            assert_close(function(batch), batch.mean(1))

    run_on_threads(2, run_rank)


class ClassCounter(nn.Module):
    def __init__(self, class_count):
        super().__init__()
        self.class_count = class_count

    def forward(self, x, labels):
        return labels.bincount(minlength=self.class_count)


def create_prototype_function(class_count):
    return lambda x, labels: x.new_zeros(class_count, 3).index_add(0, labels, x)


@pytest.mark.parametrize(
    ("function", "labels"),
    [
        (lambda x, labels: labels.bincount(minlength=4), [0, 1, 1, 2]),
        (lambda x, labels: labels.bincount(), [0, 1, 1, 3]),
        (ClassCounter(4), [0, 1, 1, 2]),
        (create_prototype_function(4), [0, 1, 1, 2]),
    ],
)
def test_a_class_count_that_appears_in_no_argument_raises_if_it_equals_the_batch_size(
    function, labels
):
    batch = X[:4], torch.tensor(labels)

    def run_rank(rank, group):
        local = [each.split(2)[rank] for each in batch]
        with pytest.raises(ValueError, match=r"coincidence.*`keep=True`"):
            whole_batch(function, process_group=group)(*local)
        return whole_batch(function, keep=True, process_group=group)(*local)

    torch.testing.assert_close(run_on_threads(2, run_rank), [function(*batch)] * 2)


@pytest.mark.parametrize(
    "arguments",
    [([X[:3], X[1:4]], [X[2:], X[:3]]), ([X],), ([{"boxes": X}, {"boxes": WEIGHTS}],)],
    ids=["predictions and targets", "one image", "dicts"],
)
def test_lists_of_equally_long_tensors_raise_if_they_may_hold_samples(arguments):
    def get_length(*lists):
        return len(lists[0])

    def run_rank(rank, group):
        with pytest.raises(ValueError, match=r"sizes of argument 0 .*`sample_lists=\[\]`"):
            whole_batch(get_length, process_group=group)(*arguments)
        return [
            whole_batch(get_length, sample_lists=keys, process_group=group)(*arguments)
            for keys in ([], [0, 1])
        ]

    assert run_on_threads(2, run_rank) == [[len(arguments[0]), 2 * len(arguments[0])]] * 2


@pytest.mark.parametrize(
    ("arguments", "sample_lists", "expected"),
    [
        (([X, WEIGHTS],), (), [10, 10]),
        (([X, WEIGHTS], [X, X, WEIGHTS]), (), [10, 10]),
        (([X[:2], X],), [], [4, 10]),
        (([X, WEIGHTS], X), [0], [5, 5, 5, 5]),
    ],
)
def test_lists_are_views_unless_sample_lists_selects_them(arguments, sample_lists, expected):
    def get_lengths(items, *_):
        return [len(item) for item in items]

    def run_rank(rank, group):
        options = {"sample_lists": sample_lists, "shared": [], "keep": True}
        return whole_batch(get_lengths, process_group=group, **options)(*arguments)

    assert run_on_threads(2, run_rank) == [expected] * 2


def test_the_cost_is_linear_in_the_number_of_tensors():
    def count_calls(rank, group, tensor_count):
        function = whole_batch(lambda tensors: tensors, process_group=group)
        tensors = {index: create_leaf(X[: 2 + rank]) for index in range(tensor_count)}
        function(tensors)
        counter = itertools.count()
        sys.settrace(trace := lambda *_: next(counter) is None or trace)  # it counts lines
        try:
            sum(each.sum() for each in function(tensors).values()).backward()
        finally:
            sys.settrace(None)
        return next(counter)

    few, many = run_on_threads(2, lambda *ranks: [count_calls(*ranks, n) for n in (10, 100)])[0]
    assert many <= 10 * few


@pytest.mark.slow
def test_a_module_may_gather_its_sharded_parameters(ranks):
    def run_rank(rank):
        from torch.distributed.fsdp import fully_shard

        model = nn.Sequential(nn.Linear(3, 3), nn.Softmax(0)).double()
        expected = model(X).detach().split([2, 3])[rank]
        fully_shard(model, mesh=dist.init_device_mesh("cpu", (2,)))
        assert_close(whole_batch(model)(X.split([2, 3])[rank]), expected)

    ranks.run(2, run_rank)
