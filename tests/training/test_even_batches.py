import dataclasses
import itertools
import pickle
from collections import OrderedDict, UserDict, namedtuple
from pathlib import Path
from types import MappingProxyType

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import syncnorm
from syncnorm import SyncNormError, even_batches
from syncnorm.ops.batches import count_samples, without_samples
from tests.support.networks import (
    assert_identical,
    clone_state,
    create_images,
    create_network,
    join_batches,
    wrap_in_ddp,
)
from tests.support.threads import collect_thread_outcomes, run_on_threads

Pair = namedtuple("Pair", "x names")


@dataclasses.dataclass(frozen=True)
class Record:
    x: torch.Tensor
    split: str


class Opaque:
    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size


def train_model(model, weighted_batches):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    for x, weight in weighted_batches:
        optimizer.zero_grad()
        ((model(x) - x.flatten(1)[:, :4].sin()).square().sum() * weight).backward()
        optimizer.step()


@pytest.mark.parametrize("sizes", [([4, 2, 3], [3, 3, 5, 4, 2]), ([], [3, 4])], ids=str)
def test_training_under_ddp_equals_one_process(ranks, route, sizes):
    def run_rank(rank):
        model = syncnorm.convert(create_network())
        wrapper, batches = wrap_in_ddp(model), even_batches(create_images(rank, sizes[rank]))
        for _ in range(2):
            train_model(wrapper, batches.weighted())
        return clone_state(model)

    first, second = ranks.run(2, run_rank, env=route)
    whole = create_network()
    for _ in range(2):
        train_model(
            whole,
            [(x, 1 / len(x)) for x in join_batches([create_images(r, sizes[r]) for r in range(2)])],
        )
    assert_identical(first, second)
    torch.testing.assert_close(first, clone_state(whole), rtol=1e-8, atol=1e-8)


def test_counts_and_weights_with_loaders_that_have_no_length():
    def run_rank(rank, group):
        batches = even_batches((torch.ones(n, 2) for n in [[], [4, 0, 2], [2, 0]][rank]), group)
        return [(len(x), batches.count, batches.total, batches.weight) for x in batches]

    assert run_on_threads(3, run_rank) == [
        [(0, 0, 6, 0.5), (0, 0, 0, 0), (0, 0, 2, 1.5)],
        [(4, 4, 6, 0.5), (0, 0, 0, 0), (2, 2, 2, 1.5)],
        [(2, 2, 6, 0.5), (0, 0, 0, 0), (0, 0, 2, 1.5)],
    ]


def test_a_single_rank_yields_the_same_batches():
    loader = [torch.ones(4), torch.ones(2)]
    steps = list(even_batches(loader).weighted())
    assert [id(x) for x, _ in steps] == list(map(id, loader))
    assert [weight for _, weight in steps] == [0.25, 0.5]


def test_no_rank_has_a_batch():
    assert run_on_threads(2, lambda rank, group: list(even_batches([], group))) == [[], []]


X, NO_X = torch.ones(3, 2, dtype=torch.bfloat16), torch.ones(0, 2, dtype=torch.bfloat16)
NAMES = ["a", "b", "c"]
STRUCTURES = {
    "tensor": (X, NO_X),
    "tuple": ((X, torch.arange(3)), (NO_X, torch.arange(0))),
    "list with strings": ([tuple(NAMES), X], [(), NO_X]),
    "namedtuple": (Pair(X, NAMES), Pair(NO_X, [])),
    "nested dict": (
        {"step": torch.tensor(7), "in": {"x": X, "mask": None}, "ids": [1, 2, 3], "task": "qa"},
        {"step": torch.tensor(7), "in": {"x": NO_X, "mask": None}, "ids": [], "task": "qa"},
    ),
    "ordered dict": (OrderedDict(x=X), OrderedDict(x=NO_X)),
    "user dict": (UserDict(x=X), UserDict(x=NO_X)),
    "dataclass": (Record(X, "train"), Record(NO_X, "train")),
    "array": (np.ones((3, 2), np.float32), np.ones((0, 2), np.float32)),
    "strings": (NAMES, []),
    "needs a gradient": (X.clone().requires_grad_(), NO_X.clone().requires_grad_()),
}


@pytest.mark.parametrize("name", STRUCTURES)
def test_empty_batches_have_the_structure_of_real_ones(name):
    batch, empty = STRUCTURES[name]
    before = repr(batch)

    def run_rank(rank, group):  # rank 0 must be sent the structure, and rank 1 knows it
        batches = even_batches([batch] * rank, group)
        return [(type(b), repr(b), batches.count) for b in batches]

    real, padding = (type(batch), before, 3), (type(batch), repr(empty), 0)
    assert run_on_threads(3, run_rank) == [[padding, padding], [real, padding], [real, real]]


def test_a_read_only_mapping():
    batch = MappingProxyType({"x": X})
    assert count_samples(batch) == 3
    assert repr(without_samples(batch)) == repr(MappingProxyType({"x": NO_X}))


def test_the_loop_may_change_its_batches():
    def run_rank(rank, group):
        loader = [{"x": X, "y": X} for _ in range(1 + 2 * rank)]
        return [len(batch.pop("y")) for batch in even_batches(loader, group)]

    assert run_on_threads(2, run_rank) == [[3, 0, 0], [3, 3, 3]]


def test_a_data_loader_over_epochs_whose_lengths_change():
    def run_rank(rank, group):
        order = []
        loader = DataLoader(TensorDataset(torch.arange(9.0)), batch_size=2, sampler=order)
        batches, epochs = even_batches(loader, group), []
        for lengths in [(0, 3), (5, 2), (0, 1)]:
            order[:] = range(lengths[rank])
            epochs.append([len(x) for (x,) in batches])
        return epochs

    assert run_on_threads(2, run_rank) == [[[0, 0], [2, 2, 1], [0]], [[2, 1], [2, 0, 0], [1]]]


def test_count_and_empty_can_be_given():
    def run_rank(rank, group):
        options = {"count": lambda batch: 10 * batch.size, "empty": lambda batch: Opaque(0)}
        batches = even_batches([Opaque(2)] * rank, group, **options)
        return [(batch.size, weight) for batch, weight in batches.weighted()]

    assert run_on_threads(2, run_rank) == [[(0, 0.1)], [(2, 0.1)]]


def test_an_unknown_kind_of_batch_matters_only_when_a_rank_runs_out():
    def run_rank(rank, group):
        assert len(list(even_batches([Opaque(2)], group))) == 1
        with pytest.raises(SyncNormError, match=r"cannot make an empty Opaque. Pass `empty=`"):
            list(even_batches([Opaque(2)] * (1 + rank), group))

    run_on_threads(2, run_rank)


def test_a_batch_that_cannot_be_sent_is_an_error_on_all_ranks():
    local_type = namedtuple("local_type", "x")

    def run_rank(rank, group):
        with pytest.raises(SyncNormError, match="can be pickled"):
            list(even_batches([local_type(X)] * rank, group))

    run_on_threads(2, run_rank)


def test_a_failing_loader_does_not_leave_the_others_waiting():
    def loader(rank):
        yield X
        if rank == 1:
            raise OSError("corrupt file")
        yield X

    peer, failed = collect_thread_outcomes(2, lambda r, group: list(even_batches(loader(r), group)))
    assert isinstance(failed, OSError)
    assert isinstance(peer, SyncNormError)
    assert "the loader of rank 1 raised" in str(peer)


def test_a_rank_that_skips_a_step_is_desynchronized():
    def run_rank(rank, group):
        layer = syncnorm.SyncBatchNorm(2, process_group=group)
        with pytest.raises(SyncNormError, match=r"(?s)out of step.*rank 0: even_batches"):
            for x in even_batches([torch.eye(2)] * 2, group):
                if rank == 1:
                    layer(x)

    run_on_threads(2, run_rank)


def test_one_that_release_0_1_pickled(ranks):
    pickled = (Path(__file__).parent / "stored" / "even-batches-0.1.0.pickle").read_bytes()

    def run_rank(rank):
        batches = pickle.loads(pickled)
        assert (batches.loader, batches.total) == ([[1, 2, 3], [4]], 1)
        del batches.loader[2 - rank :]
        steps = list(batches.weighted())
        assert list(pickle.loads(pickle.dumps(batches)).weighted()) == steps
        return steps

    first = ([1, 2, 3], 2 / 6)
    assert ranks.run(2, run_rank) == [[first, ([4], 2)], [first, ([], 2)]]


def test_invalid_arguments():
    with pytest.raises(TypeError, match="iterable of batches, got int"):
        even_batches(3)
    with pytest.raises(TypeError, match="`count` must be a function"):
        even_batches([], count=3)
    with pytest.raises(TypeError, match="process_group must be"):
        even_batches([], "world")
    with pytest.raises(TypeError, match=r"how many samples.*Pass `count=`"):
        list(even_batches([torch.tensor(1.0)]))
    with pytest.raises(ValueError, match="`count` gave -1"):
        list(even_batches([X], count=lambda batch: -1))


@pytest.mark.parametrize(
    "options", [{"empty": lambda x: x[:0]}, {"repeat": True}], ids=["empty", "repeat"]
)
def test_batches_that_were_computed_with_a_graph(options):
    x = torch.ones(4, 2, requires_grad=True) * 2
    x.scale = 2

    def run_rank(rank, group):
        return list(itertools.islice(even_batches([x] * (1 + rank), group, **options), 3))

    _, filler = run_on_threads(2, run_rank)[0]
    assert filler.requires_grad
    assert (len(filler), vars(filler)) == ((4, vars(x)) if "repeat" in options else (0, {}))
