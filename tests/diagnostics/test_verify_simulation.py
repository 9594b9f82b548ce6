"""Code that calls `torch.distributed` itself, on the ranks that `verify` simulates."""

import threading

import pytest
import torch
import torch.distributed as dist
import torch.distributed.nn.functional as differentiable
from torch import nn
from torch.distributed import all_gather, get_rank, get_world_size, is_initialized
from torch.nn import functional as F

from syncnorm import convert, functional, verify
from syncnorm.diagnostics.verify.simulation import run_ranks
from syncnorm.torch_internals.world import allow_simulation
from tests.diagnostics.modules import wrap_between_norms
from tests.support.networks import assert_identical, clone_state, wrap_in_ddp
from tests.support.oracle import create_random_tensor

X = create_random_tensor(8, 3, dtype=torch.float32)


def gather_without_gradient(x, group=None):
    parts = [torch.empty_like(x) for _ in range(get_world_size(group))]
    all_gather(parts, x.detach(), group=group)
    return parts


def gather_with_local_gradient(x):
    parts = gather_without_gradient(x)
    parts[get_rank()] = x
    return torch.cat(parts)


class Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, group):
        ctx.group = group
        return torch.stack(gather_without_gradient(x, group))

    @staticmethod
    def backward(ctx, gradient):
        gradient = gradient.clone()
        dist.all_reduce(gradient, group=ctx.group)
        return gradient[get_rank(ctx.group)], None


def gather_with_gradient(x, group=None):
    return Gather.apply(x, group).flatten(0, 1) if is_initialized() else x


def contrastive(gather, factor=lambda: 1):
    def loss(model, x):
        features = gather(model(x))
        targets = torch.arange(len(features), device=x.device)
        return F.cross_entropy(features @ features.T, targets) * factor()

    return loss


def create_encoder():
    return convert(wrap_between_norms(nn.Identity()))


CORRECT_LOSSES = {
    "function": contrastive(gather_with_gradient),
    "own gradient, times the ranks": contrastive(gather_with_local_gradient, get_world_size),
    "torch.distributed.nn": contrastive(lambda x: torch.cat(differentiable.all_gather(x))),
}
WRONG_LOSSES = {
    "own gradient only": contrastive(gather_with_local_gradient),
    "a factor too many": contrastive(gather_with_gradient, get_world_size),
}


@pytest.mark.filterwarnings("ignore:torch.distributed.nn.functional")
@pytest.mark.parametrize("kind", CORRECT_LOSSES)
def test_right_gather_passes_on_equal_halves(kind):
    result = verify(create_encoder(), X[:7], loss=CORRECT_LOSSES[kind])
    assert result, result
    assert result.splits == [(3, 3)]
    assert any("equal size" in note for note in result.notes)
    assert not is_initialized()


@pytest.mark.parametrize("kind", WRONG_LOSSES)
def test_wrong_gather_fails(kind):
    result = verify(create_encoder(), X, loss=WRONG_LOSSES[kind])
    assert (result.verdict, result.module) == ("FAILED", "<loss>")
    assert f"off by {'50%' if kind == 'own gradient only' else '100%'}" in result.problem
    assert "calls `torch.distributed` itself" in result.cure


def test_gather_of_equal_sizes_fails_on_the_uneven_split_that_was_asked_for():
    result = verify(create_encoder(), X, loss=CORRECT_LOSSES["function"], splits=[(5, 3)])
    assert "needs equal sizes" in result.problem
    assert "functional.gather" in result.cure


def test_count_that_is_reduced_by_hand_passes_on_any_split():
    def loss(model, x):
        count = torch.tensor(len(x))
        dist.all_reduce(count, async_op=True).wait()
        return model(x).square().sum() * get_world_size() / count

    assert verify(create_encoder(), X, loss=loss, splits=[(6, 2), (5, 0, 3)])


def test_local_mean_beside_a_correct_all_reduce_is_blamed():
    def loss(model, x):
        y, count = model(x), torch.tensor(len(x))
        dist.all_reduce(count)
        return y.square().sum() * get_world_size() / count + y.exp().mean()

    result = verify(create_encoder(), X, loss=loss)
    assert result.problem.startswith("`mean` at test_verify_simulation.py"), result
    assert result.cured_by.startswith("`syncnorm.functional.mean` in place of `mean`")
    assert "torch.distributed" not in result.cure


def test_collective_on_one_rank_fails_without_hanging():
    def loss(model, x):
        if get_rank() == 0:
            dist.barrier()
        return functional.mean(model(x))

    result = verify(create_encoder(), X, loss=loss)
    assert (result.verdict, "barrier" in result.problem) == ("FAILED", True)


def call_functional_collective(x):
    from torch.distributed._functional_collectives import all_reduce

    return all_reduce(x, "sum", dist.group.WORLD)


@pytest.mark.parametrize(
    ("call", "text"),
    [
        (lambda x: dist.send(x, 1), "`send`"),
        (lambda x: dist.new_group([0]), "`new_group`"),
        (call_functional_collective, "all_reduce"),
        (lambda x: all_gather([x.clone(), x.clone()], x), "expects 2 ranks"),
    ],
)
def test_what_is_not_simulated_is_inconclusive(call, text):
    result = verify(create_encoder(), X, forward=lambda model, x: (call(x), model(x))[1])
    assert (result.verdict, text in result.reason) == ("INCONCLUSIVE", True), result


def run_every_collective(_):
    rank, results = get_rank(), []

    def own(length=4):
        return torch.arange(length, dtype=torch.float64) * (1 - 3 * rank) + rank

    def keep(result, collective, *arguments, **options):
        collective(result, *arguments, **options)
        results.append(result)

    def pair():
        return [own(), own() + 10]

    for op in (dist.ReduceOp.SUM, dist.ReduceOp.PRODUCT, dist.ReduceOp.MIN, dist.ReduceOp.MAX):
        keep(own(), dist.all_reduce, op)
    keep(own(), dist.broadcast, 1)
    dist.reduce(reduced := own(), 1)
    results.append(reduced if rank == 1 else None)
    keep(pair(), dist.all_gather, own())
    keep(own(8), getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor, own())
    keep([None, None], dist.all_gather_object, [rank] * (1 + rank))
    keep([rank], dist.broadcast_object_list, 1)
    dist.gather(own(), gathered := pair() if rank == 1 else None, 1)
    results.append(gathered)
    keep(own(), dist.scatter, pair() if rank == 1 else None, 1)
    keep(own(), dist.reduce_scatter, pair())
    keep(own(2), getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor, own())
    keep(own(), dist.all_to_all_single, own())
    keep(own(2 + 4 * rank), dist.all_to_all_single, own(), [1 + 2 * rank] * 2, [1, 3])
    dist.barrier()
    return results


def test_simulated_collectives_give_what_gloo_gives(ranks):
    simulated = {}
    with allow_simulation():
        failure = run_ranks(
            2, lambda rank: simulated.update({rank.index: run_every_collective(rank)}), {X.device}
        )
    assert failure is None
    torch.testing.assert_close([simulated[0], simulated[1]], ranks.run(2, run_every_collective))


@pytest.mark.parametrize("callers", [(0,), (0, 1, 2)])
def test_inside_a_job_the_real_group_and_other_threads_are_undisturbed(ranks, callers):
    def run_rank(rank):
        world, pair = dist.group.WORLD, dist.new_group([0, 1])
        wrapper, seen, verdicts = wrap_in_ddp(create_encoder()), [], []
        wrapper(X + rank).square().mean().backward()

        def communicate():
            dist.all_reduce(total := torch.tensor(rank))
            seen.append((get_rank(), get_world_size(), int(total)))

        def loss(model, x):
            if not seen:  # Another thread uses the real group while the simulation is running.
                (thread := threading.Thread(target=communicate)).start()
                thread.join()
            return contrastive(lambda y: gather_with_gradient(y, world))(model, x)

        before = clone_state(wrapper), torch.get_rng_state()
        if rank in callers:
            verdicts = [
                verify(wrapper, X, loss=each) for each in (loss, WRONG_LOSSES["own gradient only"])
            ]
        else:
            communicate()
        if rank == 0:
            in_pair = verify(wrapper, X, loss=contrastive(lambda y: gather_with_gradient(y, pair)))
            assert "only some ranks" in in_pair.reason
            assert (
                "only some ranks"
                in verify(convert(wrap_between_norms(nn.Identity()), pair), X).notes[0]
            )
        assert_identical((clone_state(wrapper), torch.get_rng_state()), before)
        wrapper(X + rank).square().mean().backward()
        communicate()
        return [result.verdict for result in verdicts], seen

    assert ranks.run(3, run_rank) == [
        (["PASSED", "FAILED"] if rank in callers else [], [(rank, 3, 3)] * 2) for rank in range(3)
    ]


def test_on_a_gpu_inside_a_job(device_ranks):
    def run_rank(rank, device):
        model, x = create_encoder().to(device), X.to(device)
        of_torch = nn.Sequential(nn.Linear(3, 4), nn.SyncBatchNorm(4)).to(device)
        results = []
        if rank == 1:
            losses = (
                CORRECT_LOSSES["function"],
                WRONG_LOSSES["own gradient only"],
                contrastive(functional.gather),
            )
            results = [*(verify(model, x, loss=each) for each in losses), verify(of_torch, x)]
        dist.all_reduce(total := torch.ones(1, device=device))
        return [result.verdict for result in results], total.item()

    verdicts = ["PASSED", "FAILED", "PASSED", "PASSED"]
    assert device_ranks.run(2, run_rank, env={"SYNCNORM_KERNELS": "aten"}) == [
        ([], 2),
        (verdicts, 2),
    ]


@pytest.mark.parametrize("error", [ZeroDivisionError, SystemExit])
def test_error_leaves_no_simulation_behind(error):
    def get_global_state():
        world = dist.distributed_c10d._world
        return world, dict(vars(dist.ProcessGroup)), set(threading.enumerate())

    def fail(model, x):
        raise error

    before = get_global_state()
    with pytest.raises(error):
        verify(create_encoder(), X, forward=fail)
    assert get_global_state() == before
    assert verify(create_encoder(), X)
