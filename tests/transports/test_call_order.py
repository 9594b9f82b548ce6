"""Calls with equal keys, which ranks make for the first time in different orders."""

import copy
import gc
import itertools

import pytest
import torch

import syncnorm
from syncnorm import SyncNormError, functional
from tests.transports.training import (
    WIDTH,
    create_batch,
    create_converted_model,
    create_direct_model,
    get_buffer_values,
)

ORDER_PAIRS = [*itertools.combinations(itertools.permutations(range(3)), 2)]


@pytest.mark.parametrize("build", [create_converted_model, create_direct_model])
def test_twin_models_in_different_orders_raise_from_their_first_use(ranks, route, build):
    def run_rank(rank):
        for orders in ORDER_PAIRS:
            models = [first := build(), copy.deepcopy(first), build()]
            with pytest.raises(SyncNormError, match=r"(?s)out of step.*'norms.first'.*ModuleDict"):
                for index in orders[rank]:
                    models[index](create_batch(rank), "first")

    ranks.run(2, run_rank, env=route)


@pytest.mark.parametrize(
    "build",
    [create_converted_model, create_direct_model, lambda: syncnorm.SyncBatchNorm(WIDTH).double()],
)
def test_swapped_twins_raise_before_any_update(ranks, build):
    def run_rank(rank):
        gc.collect()  # the unused layers of earlier tests
        models = build(), build()
        arguments = [] if isinstance(models[0], syncnorm.SyncBatchNorm) else ["first"]
        with pytest.raises(SyncNormError, match=r"(?s)rank 0: .*unused layer \d+ of .*ModuleDict"):
            models[rank](create_batch(rank), *arguments)
        assert get_buffer_values(models[rank]) == get_buffer_values(build())

    ranks.run(2, run_rank)


def test_a_new_twin_is_not_accepted_in_place_of_one_that_is_still_used(ranks):
    def run_rank(rank):
        models = create_converted_model(), create_converted_model()
        models[0](create_batch(rank), "first")
        with pytest.raises(SyncNormError, match="out of step"):
            for model in models[:: 1 - 2 * rank]:
                model(create_batch(rank), "first")

    ranks.run(2, run_rank)


@pytest.mark.parametrize("build", [create_converted_model, create_direct_model])
def test_twin_models_may_be_used_in_any_common_order(ranks, build):
    def run_rank(rank):
        for order in itertools.permutations(range(3)):
            unused_on_rank_0 = [build() for _ in range(1 - rank)]
            models = [build() for _ in order]
            for index in order * 2:
                models[index](create_batch(rank), "first")
            assert all(model.norms.first.num_batches_tracked == 2 for model in models)
            del unused_on_rank_0

    ranks.run(2, run_rank)


def test_unnamed_functions_in_opposite_orders_raise_before_they_mix_values(ranks):
    def run_rank(rank):
        calls = [
            lambda: functional.mean(torch.tensor([1.0])),
            lambda: functional.mean(torch.tensor([100.0])),
        ]
        for call in calls[:: 1 - 2 * rank]:
            with pytest.raises(SyncNormError, match=r"(?s)functional.mean.*`name=`"):
                call()
        return [call().item() for call in calls]

    assert ranks.run(2, run_rank) == [[1, 100]] * 2


def test_ranks_may_reach_a_named_or_repeated_call_from_different_lines(ranks):
    def run_rank(rank):
        results, loss, empty = [], torch.tensor([1.0 + rank]), torch.empty(0)
        for step in range(4):
            if rank:
                results.append(functional.mean(empty, name="loss"))
            else:
                results.append(functional.mean(loss, name="loss"))
            if step % 3 == 1 + rank:  # a data-dependent branch, later in the run
                results.append(functional.sum(empty))
            else:
                results.append(functional.sum(loss))
        return [result.item() for result in results]

    expected = [value for total in (3, 2, 1, 3) for value in (1, total)]
    assert ranks.run(2, run_rank) == [expected] * 2


def test_a_compiled_rank_and_an_eager_rank_agree_on_the_call_site(ranks):
    def average(x):
        return 2 * functional.mean(
            x + 1,
            dim=0,
        )

    def run_rank(rank):
        function = torch.compile(average, backend="eager", fullgraph=True) if rank else average
        return function(torch.tensor([float(rank)])).item()

    assert ranks.run(2, run_rank) == [3, 3]
