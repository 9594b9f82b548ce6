"""What holds for group, instance, ghost batch norm and renorm alike."""

import copy
import itertools
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import syncnorm
from tests.support.norms import NORMS, create_norm_case
from tests.support.oracle import DTYPES, assert_close, to_channels_last
from tests.support.threads import collect_thread_outcomes, run_on_threads

every_norm = pytest.mark.parametrize("name", NORMS)


@every_norm
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("layout", [torch.Tensor.contiguous, to_channels_last])
@pytest.mark.parametrize("dtype", DTYPES)
def test_split_equals_whole(kernels, name, dtype, layout, fused):
    create_norm_case(name, dtype=dtype, fused=fused, layout=layout).check_on_threads()


@every_norm
@given(edges=st.lists(st.integers(0, 12), max_size=4), fused=st.booleans())
def test_any_split(name, edges, fused):
    edges = [0, *sorted(edges), 12]
    sizes = tuple(end - start for start, end in itertools.pairwise(edges))
    create_norm_case(name, sizes, fused=fused).check_on_threads()


@every_norm
@pytest.mark.parametrize("sizes", [(12,), (0, 5, 7)])
@pytest.mark.parametrize("fused", [False, True])
def test_second_derivatives(name, fused, sizes):
    create_norm_case(name, sizes, fused=fused, order=2).check_on_threads()


@every_norm
def test_float32_around_a_large_mean(name):
    case = create_norm_case(name, dtype=torch.float32)
    case.x = case.x + 1e4
    case.check_on_threads()


@every_norm
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(name, reentrant):
    def wrap(layer):
        return lambda *arguments: checkpoint(layer, *arguments, use_reentrant=reentrant)

    create_norm_case(name, fused=True).check_on_threads(wrap=wrap)


def test_real_processes(ranks, route):
    """One exchange each way. Ghost batches count their samples first."""
    cases = {name: create_norm_case(name, fused=True) for name in NORMS}

    def run_rank(rank):
        transport, results = (
            syncnorm.SyncBatchNorm(1)._sync_context.get_transport(torch.device("cpu")),
            [],
        )
        for name, case in cases.items():
            before = transport.sequence_number
            results.append(case.run(rank))
            assert transport.sequence_number - before == 2 + (name == "ghost")
        return results

    for case, *results in zip(cases.values(), *ranks.run(3, run_rank, env=route), strict=True):
        case.verify(results)


def test_compiled_intercepted_and_eager_ranks_together(ranks):
    cases = [create_norm_case(name, (5, 4, 3), fused=True) for name in NORMS]

    def run_rank(rank):

        def wrap(layer):
            torch.compiler.reset()
            return layer if rank else torch.compile(layer, backend="aot_eager", fullgraph=True)

        with FlopCounterMode(display=False) if rank == 1 else torch.enable_grad():
            return [case.run(rank, wrap=wrap) for case in cases]

    for case, *results in zip(cases, *ranks.run(3, run_rank), strict=True):
        case.verify(results)


@pytest.mark.slow
@every_norm
def test_inductor(name):
    case = create_norm_case(name, (12,), torch.float32, fused=True)
    torch.compiler.reset()
    case.verify([case.run(0, wrap=lambda layer: torch.compile(layer, fullgraph=True))])


@every_norm
def test_transforms_inside_local(name):
    case = create_norm_case(name)
    with syncnorm.local(case.layer) as layer:
        expected = torch.stack([layer(case.x), layer(case.x.cos())])
        assert_close(torch.func.vmap(layer)(torch.stack([case.x, case.x.cos()])), expected)


@every_norm
def test_ranks_at_different_layers(name):
    case = create_norm_case(name, (4, 8))

    def run_rank(rank, group):
        model = nn.Sequential(copy.deepcopy(case.layer), copy.deepcopy(case.layer))
        syncnorm.convert(model, group, sample_group=group)[rank](case.get_local_part(case.x, rank))

    for outcome in collect_thread_outcomes(2, run_rank):
        assert isinstance(outcome, syncnorm.SyncNormError)
        assert "'0'" in str(outcome) and "'1'" in str(outcome)


@pytest.mark.parametrize("name", ["tracking instance", "renorm", "ghost"])
def test_a_nan_on_one_rank_changes_no_buffer(name):
    case = create_norm_case(name, (4, 8))
    case.x[-1, 0, -1, 0] = torch.nan

    def run_rank(rank, group):
        layer = copy.deepcopy(case.layer)
        layer.process_group = group
        layer(case.get_local_part(case.x, rank))
        torch.testing.assert_close(layer.state_dict(), case.layer.state_dict(), rtol=0, atol=0)
        return layer.skipped_updates

    assert run_on_threads(2, run_rank) == [1, 1]


@pytest.mark.parametrize("name", ["renorm", "ghost"])
@pytest.mark.parametrize("order", [1, 2])
def test_data_parallel(name, order):
    case = create_norm_case(name, (12,), fused=True, order=order)
    case.verify([case.run(0, wrap=lambda layer: syncnorm.DataParallel(layer, ["cpu"] * 5))])


@every_norm
def test_pickles_and_copies(name):
    case = create_norm_case(name, (12,), fused=True)
    case.verify([case.run(0)])
    twin = pickle.loads(pickle.dumps(case.layer))
    assert repr(twin) == repr(case.layer)
    assert_close(twin(case.x, case.mask), case.layer(case.x, case.mask))


@pytest.mark.parametrize("name", NORMS)
@pytest.mark.parametrize("way", ["second order", "reentrant", "non-reentrant"])
def test_a_call_that_hits_the_cache_and_then_is_intercepted(name, way):
    def wrap_with_warmup(layer):
        def call(x, mask, residual):
            state = copy.deepcopy(layer.state_dict())
            layer(x, mask, residual)
            layer.load_state_dict(state)
            if way == "second order":
                return layer(x, mask, residual)
            return checkpoint(layer, x, mask, residual, use_reentrant=way == "reentrant")

        return call

    create_norm_case(name, (5, 7), order=1 + (way == "second order")).check_on_threads(
        wrap=wrap_with_warmup
    )
