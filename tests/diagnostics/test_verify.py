import copy
import json
import math
import random
import threading
import warnings

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import syncnorm
from syncnorm import SyncNormError, convert, verify
from tests.diagnostics.modules import (
    CallsTheFunction,
    Lambda,
    LocalMeanSubtraction,
    UsesItsChildsTensors,
    wrap_between_norms,
)
from tests.support.networks import assert_identical, clone_state, wrap_in_ddp
from tests.support.oracle import create_random_tensor

X = create_random_tensor(8, 3, dtype=torch.float32)


@pytest.fixture(autouse=True)
def set_seed():
    torch.manual_seed(0)


@pytest.fixture(scope="module")
def geometric():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # it scripts functions on import
        import torch_geometric
    return torch_geometric


def assert_passes(result):
    assert result, result
    assert {each.kind for each in result.comparisons} == {"output", "gradient", "buffer"}


def test_converted_model_passes_on_two_uneven_splits():
    result = verify(convert(wrap_between_norms(nn.Identity()), fuse=True), X)
    assert_passes(result)
    assert (result.module, result.splits, result.notes) == (None, [(6, 2), (7, 1)], [])
    assert str(result).startswith("PASSED: a batch of 8 in float64")
    assert json.loads(json.dumps(result.to_dict()))["ok"] is True


def test_unconverted_model_fails_at_its_first_norm_by_the_right_amount():
    model = wrap_between_norms(nn.Identity()).double()
    result = verify(model, X)
    assert (bool(result), result.module, result.module_type) == (False, "1", "BatchNorm1d")
    whole, parts = model[:2](X.double()), [model[:2](x) for x in X.double().split([6, 2])]
    assert result.difference == pytest.approx((whole - torch.cat(parts)).abs().max().item())
    assert "Cure: Use `syncnorm.convert(model)`. On a copy" in str(result)
    assert "<code>syncnorm.convert(model)</code>" in result._repr_html_()


@pytest.mark.parametrize(
    ("create", "cure"),
    [
        (CallsTheFunction, "also=[CallsTheFunction]"),
        (UsesItsChildsTensors, "also=[UsesItsChildsTensors]"),
        (LocalMeanSubtraction, "functional.mean"),
        (lambda width: Lambda(lambda x: x.softmax(0)), "whole_batch=[Lambda]"),
        (lambda width: Lambda(lambda x: x + 1e-6 * x.sum(0)), "functional.sum"),
    ],
)
def test_innermost_module_that_mixes_samples_is_named(create, cure):
    result = verify(convert(wrap_between_norms(create(4))), X)
    assert result.module == "3.0"
    assert cure in result.cure


def test_batch_renorm_of_sb3_contrib():
    from sb3_contrib.common.torch_layers import BatchRenorm1d

    model = convert(wrap_between_norms(BatchRenorm1d(4)))
    result = verify(model, X)
    assert result.module == "3.0"
    assert "SyncBatchRenorm" in result.cure
    assert [(f.code, f.layer) for f in syncnorm.check(model)] == [("own-statistics", "3.0")]


@pytest.mark.torchscript
def test_hetero_batch_norm_of_geometric(geometric):
    model = nn.ModuleDict({"norm": geometric.nn.HeteroBatchNorm(3, 2)})
    batch = {"x": X, "type_vec": torch.arange(8) % 2}
    result = verify(convert(model, warn=False), batch, forward=lambda model, b: model.norm(**b))
    assert result.module == "norm"
    assert "syncnorm.functional" in result.cure
    assert [(f.code, f.layer) for f in syncnorm.check(model)] == [("own-statistics", "norm")]


@pytest.mark.torchscript
@pytest.mark.parametrize("last", [False, True])
def test_geometric_skips_its_layer_on_a_rank_with_one_row(geometric, last):
    def model(allow):
        built = convert(wrap_between_norms(geometric.nn.BatchNorm(4, allow_single_element=allow)))
        return built[:4] if last else built

    result = verify(model(True), X)
    assert (result.module, result.splits[-1]) == ("3.0", (7, 1))
    assert "rank 1 does not call '3.0.module'" in result.problem
    assert "allow_single_element=False" in result.cure
    assert_passes(verify(model(False), X))


@pytest.mark.torchscript
def test_batch_of_graphs(geometric):
    ring = torch.tensor([[0, 1, 2], [1, 2, 0]])
    graphs = [geometric.data.Data(X[: 3 + i] + i, ring) for i in range(4)]
    model = nn.ModuleList([geometric.nn.GCNConv(3, 4), nn.Dropout(), nn.BatchNorm1d(4)])

    def forward(model, batch):
        nodes = model[2](model[1](model[0](batch.x, batch.edge_index)))
        return geometric.nn.global_mean_pool(nodes, batch.batch)

    batch = geometric.data.Batch.from_data_list(graphs)
    assert verify(model, batch, forward=forward).module == "2"
    assert_passes(verify(convert(model), batch, forward=forward))


class Recurrent(nn.LSTM):
    def forward(self, x):
        return super().forward(x[None])[0][0]


class Sampling(nn.Module):
    def __init__(self):
        super().__init__()
        self.generator = torch.Generator()

    def forward(self, x):
        return x + torch.rand(x.shape, generator=self.generator)


def stochastic_depth(x):
    return x * (1 + x.new_empty(len(x), 1).bernoulli_(0.5))


RANDOM = {
    "dropout": nn.Dropout,
    "alpha dropout": nn.AlphaDropout,
    "builtin dropout": lambda: Lambda(lambda x: torch.dropout(x, 0.5, True)),
    "rrelu": lambda: nn.Sequential(nn.Linear(4, 4), nn.RReLU()),
    "noise": lambda: Lambda(lambda x: x + torch.randn_like(x)),
    "stochastic depth": lambda: Lambda(stochastic_depth),
    "shared noise": lambda: Lambda(lambda x: stochastic_depth(x) * torch.rand(4)),
    "rsample": lambda: Lambda(lambda x: torch.distributions.Normal(x, 1).rsample()),
    "sample": lambda: Lambda(lambda x: x + torch.bernoulli(x.sigmoid())),
    "gumbel": lambda: Lambda(lambda x: F.gumbel_softmax(x, hard=True)),
    "own generator": Sampling,
    "lstm": lambda: Recurrent(4, 4, 2, dropout=0.5),
    "attention": lambda: nn.Sequential(
        nn.Unflatten(1, (2, 2)), nn.TransformerEncoderLayer(2, 1, 4, batch_first=True), nn.Flatten()
    ),
    "python": lambda: Lambda(lambda x: x * (1 + random.random())),
    "checkpoint": lambda: Lambda(lambda x: checkpoint(stochastic_depth, x, use_reentrant=False)),
    "reentrant": lambda: Lambda(lambda x: checkpoint(F.dropout, x, use_reentrant=True)),
}


@pytest.mark.parametrize("kind", RANDOM)
def test_randomness_passes_and_hides_no_difference(kind):
    model = convert(wrap_between_norms(RANDOM[kind]()))
    assert_passes(verify(model, X))
    syncnorm.revert(model[5])
    assert verify(model, X).module == "5"


def test_sampled_output_does_not_hide_an_earlier_difference():
    model = nn.Sequential(
        nn.Linear(3, 4), LocalMeanSubtraction(4), Lambda(lambda x: x.sigmoid().bernoulli())
    )
    assert verify(model, X).module == "1"


class NumpyNoise(nn.Sequential):
    def __init__(self, generator):
        super().__init__(nn.Linear(4, 4))
        self.generator = generator

    def forward(self, x):
        noise = (self.generator or np.random).standard_normal(x.shape)
        return super().forward(x) + torch.from_numpy(noise)


def add_noise_to_two_views(x):
    views = torch.cat([x, x])
    return sum((views + torch.randn_like(views)).tanh().chunk(2))


UNSHAREABLE_DRAWS = {
    "global NumPy generator": lambda: NumpyNoise(None),
    "own NumPy generator": lambda: NumpyNoise(np.random.default_rng(0)),
    "noise on two views": lambda: Lambda(add_noise_to_two_views),
    "dropout on two views": lambda: Lambda(lambda x: sum(F.dropout(x.repeat(2, 1)).chunk(2))),
}


@pytest.mark.parametrize("kind", UNSHAREABLE_DRAWS)
def test_unshareable_draws_are_inconclusive_and_hide_no_earlier_difference(kind):
    model = convert(wrap_between_norms(UNSHAREABLE_DRAWS[kind]()))
    result = verify(model, X)
    assert (result.verdict, "draws" in result.reason) == ("INCONCLUSIVE", True), result
    syncnorm.revert(model[1])
    assert verify(model, X).module == "1"


@pytest.mark.parametrize("has_gradient", [False, True])
def test_local_mean_that_parametrizes_a_draw_fails(has_gradient):
    def verify_with(mean):
        def sample(x):
            concentration = (x + mean(x if has_gradient else x.detach(), 0)).exp()
            return torch.distributions.Gamma(concentration, 1.0).rsample()

        return verify(nn.Sequential(nn.Linear(3, 4), Lambda(sample), nn.Linear(4, 2)), X)

    result = verify_with(torch.mean)
    assert (result.module, "distribution" in result.problem) == ("1", True), result
    assert verify_with(syncnorm.functional.mean)


def test_bare_list_of_images_is_split_by_image():
    class Encoder(nn.Sequential):
        def forward(self, images):
            return super().forward(torch.stack([image.mean((1, 2)) for image in images]))

    images = [torch.randn(3, 4, 4) for _ in range(5)]
    model = Encoder(nn.Linear(3, 4), nn.BatchNorm1d(4))
    result = verify(model, images)
    assert (result.module, result.splits) == ("1", [(3, 2)])
    assert_passes(verify(convert(model), images))


def test_model_gradients_and_random_state_are_unchanged():
    model = convert(wrap_between_norms(nn.Dropout()))
    model(X).sum().backward()
    model[5].eval()

    def state():
        modes = [module.training for module in model.modules()]
        gradients = [parameter.grad.clone() for parameter in model.parameters()]
        drawn = copy.deepcopy(np.random.random.__self__).rand(), hash(random.getstate())
        return clone_state(model), modes, gradients, torch.get_rng_state(), drawn, X.clone()

    before, threads = state(), threading.active_count()
    with torch.inference_mode():
        assert_passes(verify(model, X, forward=lambda m, x: m(x.mul_(np.random.rand()))))
    assert_identical(state(), before)
    assert threading.active_count() == threads


@pytest.mark.torchscript
def test_scripted_part_is_compared_and_keeps_its_gradients():
    model = convert(
        wrap_between_norms(torch.jit.script(nn.Sequential(nn.Linear(4, 4), nn.Dropout())))
    )
    assert_passes(result := verify(model, X))
    assert "3.0.0.weight" in [each.name for each in result.comparisons]
    assert all(parameter.grad is None for parameter in model.parameters())


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = convert(wrap_between_norms(nn.Identity()))

    def forward(self, x, labels, offset=0.0, scale=1):
        logits = self.body(x) * scale + offset
        return {
            "logits": logits.T,
            "loss": syncnorm.functional.mean(F.cross_entropy(logits, labels, reduction="none")),
            "mean": logits.detach().mean(),
            "count": len(logits),
        }


LABELS = torch.tensor([1, 1, 1, 0, 1, 0, 0, 0])


def test_tuples_dicts_and_outputs_without_a_batch_dimension():
    model = TwoInputs()
    result = verify(model, (X, LABELS, torch.ones(2), 3))
    assert_passes(result)
    assert result.compared_loss
    assert len({each.name for each in result.comparisons if each.kind == "output"}) == 4
    assert_passes(verify(model, {"labels": LABELS, "x": X.clone().requires_grad_()}))
    assert_passes(verify(model, (X, LABELS), forward=lambda m, b: m(*b)["loss"]))
    assert_passes(verify(model.body, X, forward=lambda m, x: list(m(x))))


def test_differences_that_no_module_output_shows():
    class WrongBackward(nn.Linear):
        def forward(self, x):
            y = super().forward(x)
            return y + (y.mean(0) - y.mean(0).detach())

    class Tracks(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("peak", torch.zeros(4))

        def forward(self, x):
            self.peak = x.detach().amax(0)
            return x

    gradient = verify(nn.Sequential(nn.Linear(3, 4), WrongBackward(4, 4), nn.Linear(4, 2)), X)
    assert (gradient.module, "backward" in gradient.problem) == ("1", True)
    buffer = verify(convert(wrap_between_norms(Tracks())), X)
    assert (buffer.module, "`3.0.peak`" in buffer.problem) == ("3.0", True)
    reordered = verify(Lambda(lambda x: x.flip(0)), X)
    assert (reordered.module, "reorders" in reordered.cure) == ("", True)


def test_rank_that_raises_is_reported_where_it_raised():
    model = convert(wrap_between_norms(Lambda(lambda x: x.view(len(x), -1))))
    result = verify(model, X, splits=[(5, 0, 3)])
    assert (result.module, result.difference) == ("3.0", math.inf)
    assert "With 0 of the samples, rank 1 raised RuntimeError" in result.problem
    assert_passes(verify(convert(wrap_between_norms(nn.Identity())), X, splits=[(5, 0, 3)]))
    assert "convert(model)" in verify(wrap_between_norms(nn.Identity()), X[:3]).cure


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_tolerance_fits_the_dtype_and_the_depth(dtype):
    def model(depth):
        blocks = [(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.ReLU()) for _ in range(depth)]
        return nn.Sequential(*(layer for block in blocks for layer in block)).to(dtype)

    x = create_random_tensor(12, 8).to(dtype)
    assert verify(model(20), x, float64=False).module == "1"
    assert_passes(verify(convert(model(1)), x, float64=False))
    deep = verify(convert(model(20)), x, float64=False)
    # In 16 bits, rounding moves the output of 20 layers by more than a real fault might.
    assert deep.verdict == ("PASSED" if dtype == torch.float32 else "INCONCLUSIVE")


def test_models_that_insist_on_float32():
    assert_passes(verify(convert(wrap_between_norms(Lambda(torch.Tensor.float))), X))
    has_a_constant = verify(convert(wrap_between_norms(Lambda(lambda x: x @ torch.eye(4)))), X)
    assert_passes(has_a_constant)
    assert not has_a_constant.float64
    assert "own dtypes" in has_a_constant.notes[0]
    assert_passes(
        verify(convert(wrap_between_norms(Lambda(lambda x: x.float().sin().to(x.dtype)))), X)
    )
    sequences, model = (
        create_random_tensor(50, 8, 3).float(),
        convert(wrap_between_norms(nn.Identity())),
    )
    result = verify(
        model, torch.arange(8), forward=lambda m, i: m(sequences[:, i].mean(0).double())
    )
    assert_passes(result)


def test_eval_mode_does_not_pass_for_nothing():
    model = wrap_between_norms(nn.Identity()).eval()
    assert verify(model, X).module == "1"
    assert verify(model, X, train=False)
    assert not model.training


def test_rules_running_norms_and_lazy_layers():
    assert_passes(verify(convert(wrap_between_norms(nn.Identity()), statistics="detached"), X))
    assert (
        "by design"
        in verify(convert(wrap_between_norms(nn.Identity()), statistics="neighbor"), X).cure
    )
    for sync in (True, False):
        model = convert(wrap_between_norms(syncnorm.RunningNorm(4, sync=sync)))
        model(X + 1)
        assert_passes(verify(model, X))
    lazy = convert(wrap_between_norms(nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d())))
    assert_passes(verify(lazy, X))
    assert lazy[3][0][0].has_uninitialized_params()


def test_one_rank_of_a_job_calls_it_alone_on_a_wrapped_model(ranks):
    def run_rank(rank):
        model = convert(wrap_between_norms(nn.Identity()), dist.new_group([0, 1]))
        wrapper, results = wrap_in_ddp(model), []
        wrapper(X).sum().backward()
        if rank == 0:
            results = [
                verify(wrapper, X),
                verify(wrap_between_norms(nn.SyncBatchNorm(4))[3:], X[:, [0] * 4]),
            ]
            assert results[0].notes == []
        wrapper(X).sum().backward()
        return [result.module for result in results], model[1].num_batches_tracked.item()

    assert ranks.run(2, run_rank) == [([None, "3.0"], 2), ([], 2)]


def test_compiled_models_run_uncompiled_and_stay_as_they_were():
    def raise_on_compile(graph, inputs):
        raise AssertionError("compiled")

    model = convert(wrap_between_norms(LocalMeanSubtraction(4)))
    model[1].forward = torch.compile(model[1].forward, backend=raise_on_compile)
    assert verify(torch.compile(model, backend=raise_on_compile), X).module == "3.0"
    assert model[1].num_batches_tracked == 0


def test_verdicts_on_an_accelerator(device_ranks):
    def run_rank(rank, device):
        model, x = wrap_between_norms(Lambda(stochastic_depth)).to(device), X.to(device)
        results = [verify(model, x), verify(convert(model), x), verify(model, x, float64=False)]
        return [(result.module, result.notes) for result in results]

    assert device_ranks.run(1, run_rank, backend=None, env={"SYNCNORM_KERNELS": "aten"}) == [
        [("1", []), (None, []), (None, [])]
    ]


def test_invalid_arguments_raise():
    model = convert(wrap_between_norms(nn.Identity()))
    with pytest.raises(ValueError, match="at least 2 samples"):
        verify(model, X[:1])
    with pytest.raises(ValueError, match="samples that differ"):
        verify(model, torch.ones(8, 3))
    with pytest.raises(TypeError, match="pass the inputs alone"):
        verify(model, [X, LABELS])
    for splits in ([(4, 3)], [(8,)], (5, 3), [(9, -1)], [], 4):
        with pytest.raises(ValueError, match="splits must list"):
            verify(model, X, splits=splits)
    with pytest.raises(ValueError, match=r"next\(iter\(loader\)\)"):
        verify(model, torch.utils.data.DataLoader(X, batch_size=4))
    for criterion in (nn.MSELoss(), F.mse_loss, X.sum()):
        with pytest.raises(TypeError, match="loss=lambda model, batch"):
            verify(model, X, loss=criterion)
    with pytest.raises(TypeError, match="not both"):
        verify(model, X, forward=lambda m, x: m(x), loss=lambda m, x: m(x).sum())
    with pytest.raises(ValueError, match=r"must return the scalar .* \[\(8, 2\)\]"):
        verify(model, X, loss=lambda m, x: m(x))
    with pytest.raises(ValueError, match="nothing with a gradient"):
        verify(model, X, loss=lambda m, x: m(x).sum().item())
    with pytest.raises(TypeError, match="Module"):
        verify(X, model)
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        verify(model, X[:, :2])
    with pytest.raises(ValueError, match="holds NaN"):
        verify(model, X * torch.nan)
    with pytest.raises(ValueError, match="no tensor"):
        verify(model, X, forward=lambda model, x: None)
    with pytest.raises(SyncNormError, match="tensor of the original"):
        verify(model, X, forward=lambda _, x, original=model: original(x))
    assert model[1].num_batches_tracked == 0
    model.lock = threading.Lock()
    with pytest.raises(SyncNormError, match="deepcopy"):
        verify(model, X)


def test_renorm_ghost_group_and_instance_norms_are_supported():
    def wrap_norm(norm):
        return convert(
            wrap_between_norms(nn.Sequential(nn.Unflatten(1, (2, 2)), norm, nn.Flatten()))
        )

    assert_passes(verify(wrap_norm(syncnorm.SyncBatchRenorm(2)), X))
    assert_passes(verify(wrap_norm(syncnorm.SyncBatchNorm(2, ghost_batch=4)), X))
    tracking = verify(wrap_norm(nn.InstanceNorm1d(2, track_running_stats=True)), X)
    assert (tracking.module, "track_running_stats=False" in tracking.cure) == ("3.0.1", True)


class Whitens(nn.Module):
    def forward(self, x):
        var, mean = syncnorm.functional.var_mean(x, 0)
        return (x - mean) / var.sqrt() + x.mean(1, keepdim=True)


def test_module_that_uses_functional_passes():
    model = convert(wrap_between_norms(nn.Sequential(nn.Linear(4, 4), Whitens())))
    assert_passes(verify(model, X))
    assert syncnorm.check(model) == []
    assert syncnorm.summary(model)[1][:3] == ("3.0.1", "Whitens", True)


@pytest.mark.parametrize(
    ("kind", "cured"),
    [(CallsTheFunction, True), (UsesItsChildsTensors, True), (LocalMeanSubtraction, False)],
)
def test_all_tools_agree_on_a_module_in_also(kind, cured):
    model = convert(wrap_between_norms(kind(4)), also=[kind])
    assert bool(verify(model, X)) == (syncnorm.check(model) == []) == cured
    assert syncnorm.summary(model)[1][:3] == ("3.0", kind.__name__, cured)
    with syncnorm.monitor(model) as monitor:
        model(X)
    assert ("syncnorm/gap/3.0" in monitor.metrics()) == cured


def test_rank_that_repeats_a_batch_may_call_it(ranks):
    def run_rank(rank):
        model = convert(wrap_between_norms(nn.Identity()))
        batches = syncnorm.even_batches([X] * (1 + rank), repeat=True)
        for x in batches:
            if batches.repeated:
                assert_passes(verify(model, x))
            model(x + batches.repeated)
        return model[1].running_mean

    expected = wrap_between_norms(nn.Identity())
    for _ in range(2):
        expected(X)
    for running_mean in ranks.run(2, run_rank):
        torch.testing.assert_close(running_mean, expected[1].running_mean)


class KeepsFeatures(nn.Sequential):
    def forward(self, x):
        self.features = [x]
        for module in self:
            self.features.append(module(self.features[-1]))
        return self.features[-1]


def test_model_that_keeps_features_of_its_last_step():
    model = convert(KeepsFeatures(nn.Linear(3, 4), nn.BatchNorm1d(4)))
    output = model(X)
    assert_passes(verify(model, X))
    assert model.features[-1] is output


def test_unconverted_part_in_eval_mode_is_noted():
    model = nn.Sequential(wrap_between_norms(nn.Identity()).eval())
    (note,) = verify(model, X).notes
    assert "not converted at '0.1', '0.5'" in note
    assert verify(convert(model), X).notes == []
