import copy
import sys

import pytest
import torch
from torch import nn

import syncnorm
from syncnorm import SyncNormError, SyncNormWarning
from tests.support.networks import (
    assert_identical,
    clone_state,
    create_images,
    create_network,
    join_batches,
    wrap_in_ddp,
)
from tests.support.oracle import assert_close, create_random_tensor, select_unmasked
from tests.support.threads import collect_thread_outcomes, run_on_threads

SIZES = ([4, 1, 3], [2, 5, 1, 6, 2], [])


def recalibrate(*arguments, **options):
    return syncnorm.recalibrate(*arguments, progress=False, **options)


def compute_expected_state(batches):
    """By the definition: each norm's inputs in one process, all kept, and summarized at once."""
    model, inputs = create_network(), {"1": [], "5": []}
    state = clone_state(model)
    for path, kept in inputs.items():
        hook = lambda _, arguments, kept=kept: kept.append(select_unmasked(arguments[0]))  # noqa: E731
        model.get_submodule(path).register_forward_pre_hook(hook)
    with torch.no_grad():
        for x in batches:
            model(x)
    for path, kept in inputs.items():
        var, mean = torch.var_mean(torch.cat(kept), 0)
        state[f"{path}.running_mean"], state[f"{path}.running_var"] = mean, var
    return state


def assert_recalibrated(states, loaders):
    for state in states:
        assert_identical(state, states[0])
    torch.testing.assert_close(
        states[0], compute_expected_state(join_batches(loaders)), rtol=1e-10, atol=1e-10
    )


@pytest.mark.parametrize("kind", ["plain", "torch", "pooled", "detached", "neighbor", "fused"])
def test_any_split_gives_the_statistics_of_all_values(kind):
    loaders = [create_images(rank, sizes) for rank, sizes in enumerate(SIZES)]

    def run_on_rank(rank, group):
        model = create_network()
        if kind == "torch":
            model = nn.SyncBatchNorm.convert_sync_batchnorm(model)
        elif kind == "fused":
            syncnorm.convert(model, group, fuse=True)
        elif kind != "plain":
            syncnorm.convert(model, group, statistics=kind)
        before = repr(model), [type(module) for module in model.modules()]
        given = group if kind in ("plain", "torch") else None
        assert recalibrate(model, ((x, "label") for x in loaders[rank]), given) is model
        assert (repr(model), [type(module) for module in model.modules()]) == before
        return clone_state(model)

    assert_recalibrated(run_on_threads(3, run_on_rank), loaders)


def test_under_ddp_and_training_continues(ranks, route):
    loaders = [create_images(rank, SIZES[rank]) for rank in range(2)]

    def run_on_rank(rank):
        model = syncnorm.convert(create_network())
        model.register_buffer("own", torch.tensor(0.0))
        wrapper = wrap_in_ddp(model)
        model.own += rank
        recalibrate(wrapper, loaders[rank])
        state = clone_state(model)
        assert state.pop("own") == rank, "DDP has broadcast its buffers"
        wrapper(loaders[rank][0]).square().sum().backward()
        assert model[1].num_batches_tracked == 1
        return state

    assert_recalibrated(ranks.run(2, run_on_rank, env=route), loaders)


def test_inside_data_parallel():
    batches, model = create_images(0, [5, 2, 4]), create_network()
    recalibrate(syncnorm.DataParallel(model, ["cpu"] * 3), batches)
    assert_recalibrated([clone_state(model)], [batches])


@pytest.mark.parametrize("kernels", ["reference", "numba"])
def test_large_mean_loses_no_precision(kernels, monkeypatch):
    monkeypatch.setenv("SYNCNORM_KERNELS", kernels)
    x = (create_random_tensor(60, 3) + 1e4).float()
    layer = recalibrate(nn.BatchNorm1d(3), x.split(7))
    assert_close(layer.running_var, x.double().var(0))


def test_other_modules_run_in_eval_mode_and_everything_is_restored():
    model = nn.Sequential(nn.Dropout(0.9), nn.BatchNorm1d(3, momentum=0.3), nn.BatchNorm1d(3))
    model[2].eval()
    graphs, x = [], create_random_tensor(8, 3, dtype=torch.float32)
    model.register_forward_hook(lambda module, arguments, y: graphs.append(y.requires_grad))
    attributes = set(vars(model[1]))
    recalibrate(model, [x])
    assert_close(model[1].running_var, x.double().var(0))
    assert_close(model[2].running_mean, torch.zeros(3))
    assert [module.training for module in model.modules()] == [True, True, True, False]
    assert (model[1].momentum, graphs, set(vars(model[1]))) == (0.3, [False], attributes)


def test_function_for_other_batches_and_masks():
    x, real = create_random_tensor(4, 3, 5), create_random_tensor(4, 5, seed=1) > 0
    x = torch.where(real[:, None], x, torch.nan)

    def run_on_rank(rank, group):
        layer = syncnorm.SyncBatchNorm(3, process_group=group, dtype=torch.float64)
        batches = [{"input": x[i : i + 2], "mask": real[i : i + 2]} for i in (0, 2)] * rank
        return recalibrate(layer, batches, forward=lambda model, batch: model(**batch)).running_var

    for var in run_on_threads(2, run_on_rank):
        assert_close(var, select_unmasked(x, real).var(0))


@pytest.mark.parametrize("how", ["freeze", "track_running_stats"])
def test_frozen_layers_are_unchanged(how):
    model = nn.Sequential(nn.BatchNorm1d(3, eps=1), nn.BatchNorm1d(3)).double()
    model[0].running_var.fill_(3)
    if how == "freeze":
        syncnorm.freeze(model[0])
    else:
        model[0].track_running_stats = False
    before, x = clone_state(model[0]), create_random_tensor(6, 3)
    recalibrate(model, [x])
    assert_identical(clone_state(model[0]), before)
    assert_close(model[1].running_var, x.var(0) / 4)


def test_layer_without_statistics_is_synchronized_for_the_sake_of_later_ones():
    x = create_random_tensor(6, 3)

    def run_on_rank(rank, group):
        model = nn.Sequential(
            nn.BatchNorm1d(3, track_running_stats=False), nn.ReLU(), nn.BatchNorm1d(3)
        ).double()
        return recalibrate(model, [x.split([2, 4])[rank]], group)[2].running_mean

    expected = nn.BatchNorm1d(3).double()(x).relu().mean(0)
    for mean in run_on_threads(2, run_on_rank):
        assert_close(mean, expected)


class WithActivation(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x).relu()


@pytest.mark.parametrize("make", [WithActivation, lambda _: nn.LazyBatchNorm1d()])
def test_subclassed_lazy_and_shared_layers(make):
    layer, x = make(3), create_random_tensor(8, 3, dtype=torch.float32)
    recalibrate(layer, [x], forward=lambda model, batch: (model(batch), model(batch + 1)))
    assert_close(layer.running_var, torch.cat([x, x + 1]).double().var(0))
    assert type(layer) in (WithActivation, nn.BatchNorm1d)
    assert layer.num_batches_tracked == 0


def test_running_moments_do_not_move():
    model = nn.Sequential(syncnorm.RunningNorm(3), nn.BatchNorm1d(3))
    recalibrate(model, [torch.eye(3)])
    assert model[0].moments.count == 0


@pytest.mark.parametrize("error", [KeyError, KeyboardInterrupt])
def test_exception_leaves_the_model_as_it_was(error):
    model = create_network()
    model[5].eval()
    before, steps = clone_state(model), iter(range(9))

    def forward(model, x):
        model(x)
        if next(steps) == 1:
            raise error

    with pytest.raises(error):
        recalibrate(model, create_images(0, [4, 4, 4]), forward=forward)
    assert_identical(clone_state(model), before)
    assert (type(model[1]), model[1].training, model[5].training) == (nn.BatchNorm2d, True, False)


def test_exception_on_one_rank_reaches_the_others_and_the_group_lives_on():
    def run_on_rank(rank, group):
        model = syncnorm.convert(create_network(), group)
        before, batches = clone_state(model), create_images(rank, [4, 4])
        corrupted = [batches[0], batches[1][:, : 2 - rank]]
        with pytest.raises(RuntimeError, match=["rank 1: recalibrate .failed", "channels"][rank]):
            recalibrate(model, corrupted)
        assert_identical(clone_state(model), before)
        return clone_state(recalibrate(model, batches))

    assert_recalibrated(
        run_on_threads(2, run_on_rank), [create_images(rank, [4, 4]) for rank in range(2)]
    )


def test_values_that_are_not_finite_change_nothing_on_any_rank():
    models = [create_network(), create_network()]
    before = clone_state(models[0])

    def run_on_rank(rank, group):
        batches = create_images(rank, [4, 4])
        batches[1][0] *= [1, torch.inf][rank]
        recalibrate(models[rank], batches, group)

    for model, outcome in zip(models, collect_thread_outcomes(2, run_on_rank), strict=True):
        assert isinstance(outcome, SyncNormError)
        assert "not finite for '1', '5'" in str(outcome)
        assert_identical(clone_state(model), before)


def test_layer_that_nothing_reaches_keeps_its_statistics():
    model = nn.ModuleDict({"body": nn.BatchNorm1d(2), "aux": nn.BatchNorm1d(2)})
    before = copy.deepcopy(model.aux.state_dict())
    with pytest.warns(SyncNormWarning, match="old statistics of 'aux', which"):
        recalibrate(model, [torch.eye(2)], forward=lambda model, x: model.body(x))
    assert_identical(model.aux.state_dict(), before)
    assert model.body.running_mean.tolist() == [0.5, 0.5]


@pytest.mark.parametrize("sample_count", [0, None])
def test_reaching_no_layer_raises(sample_count):
    model, other = nn.BatchNorm1d(2), nn.BatchNorm1d(2)
    forward = (lambda _, x: other(x)) if sample_count is None else None
    with pytest.raises(ValueError, match="changed nothing: fewer than 2 values"):
        recalibrate(model, [torch.eye(2)[:sample_count]], forward=forward)


def test_progress(capsys, monkeypatch):
    def run_on_rank(rank, group):
        syncnorm.recalibrate(create_network(), create_images(rank, [2, 2, 2]), group)

    run_on_threads(2, run_on_rank)
    lines = capsys.readouterr().err.splitlines()
    assert (lines[0], lines[-1]) == ("recalibrate: batch 1 of 3", "recalibrate: batch 3 of 3")
    assert len(lines) == len(set(lines))

    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    syncnorm.recalibrate(create_network(), iter(create_images(0, [2, 2])))
    assert capsys.readouterr().err.endswith("\rrecalibrate: batch 2\x1b[K\n")
    recalibrate(create_network(), create_images(0, [2]))
    assert capsys.readouterr().err == ""


def test_bad_arguments():
    model = syncnorm.convert(create_network())
    with pytest.raises(ValueError, match="no batch on any rank"):
        recalibrate(model, [])
    with pytest.raises(TypeError, match=r"got dict. Pass `forward="):
        recalibrate(model, [{"x": torch.ones(1)}])
    with pytest.raises(TypeError, match="got one tensor"):
        recalibrate(model, torch.ones(4, 2, 2, 2))
    with pytest.raises(TypeError, match=r"Expected a torch\.nn\.Module"):
        recalibrate([], model)
    with syncnorm.local(model), pytest.raises(SyncNormError, match=r"inside `syncnorm\.local`"):
        recalibrate(model, create_images(0, [2]))


def test_group_norms_continues_synchronizing_and_renorm_and_ghost_norm_count_as_batch_norm():
    x = create_random_tensor(4, 2, 6) + torch.arange(6.0)
    plain = nn.Sequential(nn.GroupNorm(1, 2), nn.Tanh(), nn.BatchNorm1d(2), nn.BatchNorm1d(2))
    expected = clone_state(recalibrate(plain.double(), [x]))

    def run_on_rank(rank, group):
        norms = syncnorm.SyncBatchRenorm(2), syncnorm.SyncBatchNorm(2, ghost_batch=2)
        model = nn.Sequential(nn.GroupNorm(1, 2), nn.Tanh(), *norms).double()
        syncnorm.convert(model, group, sample_group=group)
        return clone_state(recalibrate(model, [x.chunk(2, 2)[rank]], group))

    for state in run_on_threads(2, run_on_rank):
        torch.testing.assert_close(state, expected)


def test_other_observers_stay_even_if_they_come_or_go_meanwhile():
    model, early, late = syncnorm.convert(create_network()), lambda *_: None, lambda *_: None
    modes, batches = model[1]._sync_context.modes, create_images(0, [4])
    modes.observers = (early,)

    def forward(model, x):
        modes.observers = (*(each for each in modes.observers if each is not early), late)
        model(x)

    assert_recalibrated([clone_state(recalibrate(model, batches, forward=forward))], [batches])
    assert modes.observers == (late,)


def test_second_call_that_overlaps_raises():
    model, batches = create_network(), create_images(0, [4])

    def forward(model, x):
        with pytest.raises(SyncNormError, match="already running"):
            recalibrate(model[1:], [model[0](x)])
        model(x)

    assert_recalibrated([clone_state(recalibrate(model, batches, forward=forward))], [batches])
    assert all(module.training for module in model.modules())
