"""`even_batches(repeat=True)`. Its switch covers a whole process, so the ranks are processes."""

import copy
import functools
import itertools
import operator
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import syncnorm
from syncnorm import SyncNormError, even_batches
from syncnorm.ops.batches import compact_copy
from tests.support.nets import create_small_cnn
from tests.support.networks import wrap_in_ddp
from tests.support.oracle import assert_close, create_random_tensor

SIZES = {"runs out": ([4], [3, 5, 2]), "never had a batch": ([], [3, 4])}


def create_loaders(sizes, create_sample):
    """For each rank, batches that are lists of samples."""
    seeds = iter(range(1000))
    return [[[create_sample(next(seeds)) for _ in range(n)] for n in local] for local in sizes]


def assert_trains_as_one_process(
    ranks, build_model, sizes, create_sample, collate_samples, compute_summed_loss
):
    """Gradients at every step and the final state, on two ranks under DDP and in plain PyTorch."""
    data = create_loaders(sizes, create_sample)

    def train_model(model, weighted_batches):
        optimizer, gradients = torch.optim.SGD(model.parameters(), lr=1e-3), []
        for batch, weight in weighted_batches:
            optimizer.zero_grad()
            (compute_summed_loss(model, batch) * weight).backward()
            gradients.append(torch.cat([p.grad.flatten() for p in model.parameters()]))
            optimizer.step()
        return gradients

    def run_rank(rank):
        model = syncnorm.convert(build_model())
        batches = even_batches(map(collate_samples, data[rank]), repeat=True)
        return train_model(wrap_in_ddp(model), batches.weighted()), model.state_dict()

    first, second = ranks.run(2, run_rank)
    steps = range(max(map(len, data)))
    joined = [[s for local in data for batch in local[i : i + 1] for s in batch] for i in steps]
    whole = build_model()
    gradients = train_model(
        whole, [(collate_samples(samples), 1 / len(samples)) for samples in joined]
    )
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    torch.testing.assert_close(first, (gradients, whole.state_dict()), rtol=1e-8, atol=1e-8)


def create_image(seed):
    return create_random_tensor(3, 6, 6, seed=seed) + seed / 10


def compute_squared_error(model, x):
    return (model(x).view(len(x), -1) - x.flatten(1)[:, :2].sin()).square().sum()


@pytest.mark.parametrize("own_forward", [False, True])
@pytest.mark.parametrize("case", SIZES)
def test_training_equals_one_process(ranks, case, own_forward):
    build_model = functools.partial(create_small_cnn, own_forward)
    assert_trains_as_one_process(
        ranks, build_model, SIZES[case], create_image, torch.stack, compute_squared_error
    )


@pytest.mark.parametrize("reentrant", [False, True])
def test_with_activation_checkpointing(ranks, reentrant):
    class Checkpointed(nn.Sequential):
        def forward(self, x):
            if not isinstance(self[0][1], syncnorm.SyncBatchNorm):  # PyTorch would update twice
                return self[0](x)
            return checkpoint(self[0], x.clone().requires_grad_(), use_reentrant=reentrant)

    def build_model():
        return Checkpointed(create_small_cnn())

    assert_trains_as_one_process(
        ranks, build_model, SIZES["runs out"], create_image, torch.stack, compute_squared_error
    )


@pytest.mark.parametrize("sizes", [([2], [1, 2]), ([], [2])], ids=SIZES)
def test_a_torchvision_detector(ranks, sizes):
    def build_model():
        from torchvision.models.detection import RetinaNet
        from torchvision.models.detection.anchor_utils import AnchorGenerator
        from torchvision.models.detection.retinanet import RetinaNetHead
        from torchvision.ops import Conv2dNormActivation

        torch.manual_seed(0)
        backbone = Conv2dNormActivation(3, 4, stride=4)
        backbone.out_channels = 4
        anchors = AnchorGenerator(((8, 16),), ((1.0,),))
        head = RetinaNetHead(4, 2, 3, norm_layer=nn.BatchNorm2d)
        return RetinaNet(backbone, 3, 32, 32, anchor_generator=anchors, head=head).double()

    def create_sample(seed):
        boxes = torch.tensor([[2.0, 3, 11, 12], [10, 9, 25, 26]], dtype=torch.float64) + seed
        target = {"boxes": boxes, "labels": torch.tensor([seed % 3, 1])}
        return create_random_tensor(3, 32, 32, seed=seed), target

    def collate_samples(samples):
        return tuple(map(list, zip(*samples, strict=True)))

    def compute_summed_loss(model, batch):
        return sum(model(*batch).values()) * len(batch[0])

    assert_trains_as_one_process(
        ranks, build_model, sizes, create_sample, collate_samples, compute_summed_loss
    )


@pytest.mark.parametrize("case", SIZES)
@pytest.mark.torchscript
def test_pytorch_geometric_batches(ranks, case):
    def import_geometric():
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # it uses TorchScript, which is deprecated
            import torch_geometric
        return torch_geometric

    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            layers = import_geometric().nn
            self.conv, self.norm = layers.GCNConv(3, 4), layers.BatchNorm(4)
            self.head = nn.Linear(4, 1)
            self.double()

        def forward(self, graphs):
            nodes = self.norm(self.conv(graphs.x, graphs.edge_index)).tanh()
            return self.head(import_geometric().nn.global_mean_pool(nodes, graphs.batch))

    def create_sample(seed):
        nodes = torch.arange(3 + seed % 4)
        return {
            "x": create_random_tensor(len(nodes), 3, seed=seed),
            "edge_index": torch.stack([nodes, nodes.roll(1)]),
            "y": create_random_tensor(1, 1, seed=seed + 50),
        }

    def collate_samples(samples):
        data = import_geometric().data
        return data.Batch.from_data_list([data.Data(**fields) for fields in samples])

    def compute_summed_loss(model, graphs):
        return (model(graphs) - graphs.y).square().sum()

    assert_trains_as_one_process(
        ranks, Network, SIZES[case], create_sample, collate_samples, compute_summed_loss
    )


@pytest.mark.parametrize("sync", [True, False])
@pytest.mark.parametrize("case", SIZES)
def test_running_moments_count_each_sample_once(ranks, case, sync):
    data = create_loaders(SIZES[case], lambda seed: create_random_tensor(3, seed=seed))

    def run_rank(rank):
        norm, moments = syncnorm.RunningNorm(3, sync=sync), syncnorm.RunningMoments(3)
        for x in even_batches(map(torch.stack, data[rank]), repeat=True):
            assert norm(x).shape == x.shape
            moments.update(x.numpy(), sync=sync)
        syncnorm.sync_moments([norm, moments])
        return [(each.count, each.mean, each.var) for each in (norm.moments, moments)]

    whole = torch.stack([x for local in data for batch in local for x in batch])
    expected = [(len(whole), whole.mean(0), whole.var(0, correction=0))] * 2
    torch.testing.assert_close(ranks.run(2, run_rank), [expected] * 2, rtol=1e-10, atol=1e-10)


def test_a_collector_thread_loses_no_samples_while_a_batch_is_repeated(ranks):
    def run_rank(rank):
        collected, in_lockstep = syncnorm.RunningMoments(), syncnorm.RunningMoments()
        with ThreadPoolExecutor(1) as executor:
            for x in even_batches([torch.ones(2)] * (1 + 2 * rank), repeat=True):
                executor.submit(collected.update, torch.ones(5), sync=False).result()
                executor.submit(in_lockstep.update, x).result()
        collected.sync()
        return collected.count, in_lockstep.count

    assert ranks.run(2, run_rank) == [(30, 8)] * 2


@pytest.mark.parametrize("is_weighted", [False, True])
def test_storing_repeated_batches_in_a_list_raises(ranks, is_weighted):
    def run_rank(rank):
        def create_steps(batch_count):
            batches = even_batches([torch.ones(2)] * batch_count, repeat=True)
            return batches.weighted() if is_weighted else batches

        with pytest.raises(SyncNormError, match="stored in a list"):
            list(create_steps(1 + rank))
        steps = create_steps(1 + rank)
        operator.length_hint(steps)  # as a progress bar does
        return len(list(create_steps(3))), sum(1 for _ in steps)

    assert ranks.run(2, run_rank) == [(3, 2)] * 2


@pytest.mark.parametrize("case", SIZES)
def test_recalibrate(ranks, case):
    data = create_loaders(SIZES[case], lambda seed: create_random_tensor(3, seed=seed))

    def run_rank(rank):
        def forward(model, x):
            model(x.view(len(x), -1))

        layer, batches = nn.BatchNorm1d(3).double(), map(torch.stack, data[rank])
        syncnorm.recalibrate(layer, batches, forward=forward, repeat=True, progress=False)
        return layer.running_mean, layer.running_var

    whole = torch.stack([x for local in data for batch in local for x in batch])
    for mean, var in ranks.run(2, run_rank):
        assert_close(mean, whole.mean(0))
        assert_close(var, whole.var(0))


def count_included_ranks():
    moments = syncnorm.RunningMoments()
    moments.update(torch.ones(1))
    return moments.count


def test_statistics_count_again_however_the_loop_is_left(ranks):
    def run_rank(rank):
        batches, observed = even_batches([torch.ones(2)] * 2 * rank, repeat=True), []
        in_variables = [iter(batches), batches.weighted(), iter(batches), batches.weighted()]
        for steps in (batches, *in_variables[:2]):
            for _ in enumerate(steps):
                observed.append(count_included_ranks())
                break
            observed.append(count_included_ranks())
        for steps in (batches, *in_variables[2:]):
            with pytest.raises(KeyError) as caught:
                for _ in steps:
                    raise KeyError(observed.append(count_included_ranks()))
            observed.append(count_included_ranks())
            del caught
        observed += [count_included_ranks() for _ in batches]
        return [*observed, count_included_ranks()]

    assert ranks.run(2, run_rank) == [[1, 2] * 6 + [1, 1, 2]] * 2


def test_iterating_by_hand_and_nested_loops(ranks):
    def run_rank(rank):
        batches = even_batches([torch.ones(2)] * 2 * rank, repeat=True)
        old, new = iter(batches), iter(batches)
        next(old)
        observed = [count_included_ranks()]
        observed += [count_included_ranks() for _ in even_batches([torch.ones(2)])]
        observed.append(count_included_ranks())
        next(new)
        del old
        observed.append(count_included_ranks())
        del new
        return [*observed, count_included_ranks()]

    assert ranks.run(2, run_rank) == [[1, 2, 1, 1, 2]] * 2


def test_the_repeated_batch_is_the_first_with_samples_as_it_was_loaded(ranks):
    def run_rank(rank):
        loader = [{"x": torch.ones(n)} for n in [[0, 2, 3], [1] * 5][rank]]
        batches, observed = even_batches(loader, repeat=True), []
        for batch, weight in batches.weighted():
            observed.append((batch["x"].tolist(), batches.count, weight, batches.repeated))
            batch.pop("x").zero_()
        return observed

    assert (
        ranks.run(2, run_rank)[0][2:] == [([1, 1, 1], 3, 0.5, False)] + [([1, 1], 0, 0, True)] * 2
    )


@pytest.mark.parametrize("has_subgroups", [False, True])
def test_a_prefetcher_around_the_loop_raises_at_its_start(ranks, has_subgroups):
    def run_rank(rank):
        group = syncnorm.subgroups(1) if has_subgroups else None
        layer = syncnorm.SyncBatchNorm(2, process_group=group)
        batches = even_batches([torch.eye(2)] * (5 + rank), repeat=True)
        with pytest.raises(SyncNormError, match="before the model ran on the first"):
            for x, _ in itertools.pairwise(batches):
                layer(x)
        return layer.num_batches_tracked

    assert ranks.run(2, run_rank) == [1, 1]


def test_a_later_epoch_may_skip_its_first_batch(ranks):
    def run_rank(rank):
        layer = syncnorm.SyncBatchNorm(2)
        for skipped_count in (0, 1):
            batches = even_batches([torch.eye(2)] * (2 + rank), repeat=True)
            for x in itertools.islice(batches, skipped_count, None):
                layer(x)
        return layer.num_batches_tracked

    assert ranks.run(2, run_rank) == [5, 5]


def test_a_copy_of_a_slice_leaves_the_data_set_behind():
    data = torch.ones(1000, 2, requires_grad=True)
    (x,) = copy.deepcopy(compact_copy([data[:3]]))
    assert x.untyped_storage().nbytes() == 3 * 2 * 4
    assert x.requires_grad and torch.equal(x, data[:3])


def test_ranks_must_agree_on_the_mode(ranks):
    def run_rank(rank):
        with pytest.raises(SyncNormError, match=r"(?s)out of step.*repeat=False.*repeat=True"):
            list(even_batches([torch.ones(2)], repeat=bool(rank)))

    ranks.run(2, run_rank)


def test_invalid_arguments():
    with pytest.raises(TypeError, match="`repeat` must be True or False"):
        even_batches([], repeat=nn.Identity())
    with pytest.raises(ValueError, match="Leave out `empty`"):
        even_batches([], repeat=True, empty=list)
