"""`convert(also=...)`: calls to `F.batch_norm` in modules that are not norm layers."""

import copy
import inspect
import pickle
import warnings
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import syncnorm
from syncnorm import SyncNormError
from syncnorm.nn.context import get_module_context
from tests.support.oracle import DTYPES, assert_close, create_random_tensor, to_float64_leaf
from tests.support.threads import collect_thread_outcomes, run_on_threads

X, LABELS, GRAD = (
    create_random_tensor(6, 3, 4),
    create_random_tensor(6, 2, seed=1),
    create_random_tensor(6, 3, 4, seed=2),
)


class StandardizedLinear(nn.Linear):
    """Normalizes its weight as timm's `StdConv2d` does. Its running variance would show pooling."""

    def __init__(self):
        super().__init__(2, 3)
        self.register_buffer("var", torch.ones(3))

    def forward(self, x):
        weight = F.batch_norm(self.weight[None], self.var * 0, self.var, training=True)
        return F.linear(x, weight[0], self.bias)


class Conditional(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain, self.inner = StandardizedLinear(), nn.BatchNorm1d(3)
        self.register_buffer("mean", torch.zeros(3))
        self.register_buffer("var", torch.ones(3))

    def forward(self, x, labels):
        y = self.normalize(self.inner(x).sin()) * self.gain(labels)[..., None]
        return torch.batch_norm(y.tanh(), None, None, None, None, True, 0.1, 1e-5, False)

    def normalize(self, x):
        return F.batch_norm(x, self.mean, self.var, training=self.training)


class Simple(nn.Module):
    def forward(self, x):
        return F.batch_norm(x, None, None, training=True)


def create_model():
    torch.manual_seed(0)
    return Conditional().double()


def run_step(model, rank=0, sizes=(6,), device="cpu"):
    x, labels, grad = (each.split(sizes)[rank].to(device) for each in (X, LABELS, GRAD))
    x = x.clone().requires_grad_()
    y = model(x, labels)
    y.backward(grad)
    return y.detach().cpu(), x.grad.cpu()


def assert_matches_single_process(outcomes):
    plain = create_model()
    outputs, states = zip(*outcomes, strict=True)
    for parts, expected in zip(zip(*outputs, strict=True), run_step(plain), strict=True):
        assert_close(torch.cat(parts), expected)
    for state in states:
        for name, expected in plain.state_dict().items():
            assert_close(state[name], expected, torch.float64)


def test_direct_calls_are_pooled_and_child_calls_are_not():
    models = [create_model() for _ in range(3)]

    def run_rank(rank, group):
        model = syncnorm.convert(models[rank], group, also=[Conditional])
        return run_step(model, rank, (1, 0, 5)), model.state_dict()

    assert_matches_single_process(run_on_threads(3, run_rank))


def test_unlisted_module_stays_local():
    def run_rank(rank, group):
        model = nn.Sequential(Simple(), nn.BatchNorm1d(3, affine=False).double().eval())
        return syncnorm.convert(model, group, also=[Conditional])[0](X.split(3)[rank])

    assert_close(run_on_threads(2, run_rank)[1], Simple()(X[3:]))


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_buffers_keep_their_dtype(dtype):
    class Tracking(nn.Module):
        def forward(self, x):
            return F.batch_norm(x, self.mean, self.var, training=True, momentum=1.0)

    def run_rank(rank, group):
        model = syncnorm.convert(Tracking(), group, also=Tracking)
        model.mean, model.var = torch.zeros(3, dtype=dtype), torch.ones(3, dtype=dtype)
        model(X.to(dtype).split([1, 5])[rank])
        return model.var

    var = run_on_threads(2, run_rank)[0]
    assert var.dtype == dtype
    assert_close(var, X.to(dtype).double().var((0, 2)))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_and_second_derivatives(reentrant):
    def penalty_gradient(model, x, grad):
        (first,) = torch.autograd.grad(model(x), x, grad, create_graph=True)
        return torch.autograd.grad(first.square().sum(), x)[0]

    def run_rank(rank, group):
        model = syncnorm.convert(Simple(), group, also=[Simple])
        x, grad = to_float64_leaf(X.split([1, 5])[rank]), GRAD.split([1, 5])[rank]
        checkpoint(model, x, use_reentrant=reentrant).backward(grad)
        return x.grad, penalty_gradient(model, x, grad)

    first, second = map(torch.cat, zip(*run_on_threads(2, run_rank), strict=True))
    x = to_float64_leaf(X)
    Simple()(x).backward(GRAD)
    assert_close(first, x.grad)
    assert_close(second, penalty_gradient(Simple(), x, GRAD))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoint_inside_forward_raises(reentrant):
    class Checkpointing(Simple):
        def forward(self, x):
            return checkpoint(super().forward, x, use_reentrant=reentrant)

    with pytest.raises(SyncNormError, match="Checkpoint the whole module"):
        syncnorm.convert(Checkpointing(), also=[Simple])(to_float64_leaf(X))


@pytest.mark.parametrize(
    ("options", "training", "expected"),
    [
        ({}, False, torch.cat([Simple()(half) for half in X.split(3)])),
        ({"sync_in_eval": True}, False, Simple()(X)),
        ({"ghost_batch": 2}, True, torch.cat([Simple()(run) for run in X.split(2)])),
    ],
)
def test_options_survive_copies_and_pickles(ranks, options, training, expected):
    def run_rank(rank):
        model = syncnorm.convert(Simple(), also=[Simple], **options).train(training)
        copies = model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))
        return [syncnorm.convert(each)(X.split(3)[rank]) for each in copies]

    for split_values in zip(*ranks.run(2, run_rank), strict=True):
        assert_close(torch.cat(split_values), expected)


def test_listed_module_keeps_its_interface_and_reverts():
    model = create_model()
    attributes, keys = set(vars(model)), list(model.state_dict())
    syncnorm.convert(model, also=[Conditional], portable=True)
    assert isinstance(model, Conditional)
    assert (type(model).__name__, list(model.state_dict())) == ("Conditional", keys)
    assert list(inspect.signature(model.forward).parameters) == ["x", "labels"]
    stored = pickle.dumps(model)
    assert b"syncnorm" not in stored
    assert get_module_context(copy.deepcopy(model)) is not None
    for each in (pickle.loads(stored), syncnorm.revert(model)):
        assert type(each) is Conditional
        assert set(vars(each)) == attributes


def test_format_2_pickle_loads():
    """It is `convert(nn.Identity(), also=[nn.Identity], ghost_batch=2)`, pickled."""
    module = pickle.loads((Path(__file__).parent / "stored/listed-format-2.pickle").read_bytes())
    assert isinstance(module, nn.Identity)
    assert get_module_context(module).norm.size == 2
    assert type(syncnorm.revert(module)) is nn.Identity


def test_desynchronization_error_names_the_module():
    def run_rank(rank, group):
        model = nn.ModuleDict({"left": Simple(), "right": Simple()})
        syncnorm.convert(model, group, also=[Simple])["right" if rank else "left"](X)

    for error in collect_thread_outcomes(2, run_rank):
        assert "batch norm call 'left'" in str(error)
        assert "batch norm call 'right'" in str(error)


def test_local_and_masked():
    mask = create_random_tensor(6, 4, seed=3) > 0

    def run_rank(rank, group):
        model = syncnorm.convert(Simple(), group, also=[Simple])
        if rank == 0:
            with syncnorm.local(model):
                assert_close(model(X), Simple()(X))
        with syncnorm.masked(model, mask.split(3)[rank]):
            return model(X.split(3)[rank])

    y = torch.cat(run_on_threads(2, run_rank)).movedim(1, -1)
    assert_close(y[mask], Simple()(X.movedim(1, -1)[mask]))
    assert not y[~mask].any()


def test_data_parallel():
    model = syncnorm.convert(create_model(), also=[Conditional])
    assert_matches_single_process(
        [(run_step(syncnorm.DataParallel(model, ["cpu", "cpu"])), model.state_dict())]
    )
    with pytest.raises(SyncNormError, match="can neither pool"):
        model._replicate_for_data_parallel()
    replica = model.eval()._replicate_for_data_parallel()
    assert get_module_context(replica).modes.alone and not get_module_context(model).modes.alone


def test_accumulating_and_recalibrate_raise():
    model = syncnorm.convert(nn.Sequential(Simple()), also=[Simple])
    with pytest.raises(SyncNormError, match=r"`accumulating` cannot tell.* of '0'"):
        syncnorm.accumulating(model).__enter__()
    with pytest.raises(SyncNormError, match="`recalibrate` cannot tell"):
        syncnorm.recalibrate(model, [X])
    assert not syncnorm.check(model)


def test_export_and_fx_in_eval_mode():
    model = syncnorm.convert(nn.Sequential(Simple()), also=[Simple]).eval()
    assert_close(torch.export.export(model, (X,)).module()(X), Simple()(X))
    assert get_module_context(torch.fx.symbolic_trace(model).get_submodule("0")) is not None


def export_graph(decomposed=False):
    torch.manual_seed(0)
    program = torch.export.export(nn.BatchNorm1d(3).double(), (X[:3],))
    return (program.run_decompositions() if decomposed else program).module()


def recompile_graph(graph):
    graph.recompile()  # as quantization does when it switches modes
    return graph


@pytest.mark.filterwarnings("ignore:.*LeafSpec")  # PyTorch's own, when it copies the graph
@pytest.mark.parametrize("transform", [lambda graph: graph, recompile_graph, copy.deepcopy])
def test_an_exported_graph(transform):
    graphs, plain = [export_graph() for _ in range(2)], nn.BatchNorm1d(3).double()

    def run_rank(rank, group):
        graph = transform(syncnorm.convert(graphs[rank], group, also=[torch.fx.GraphModule]))
        return graph(X.chunk(2)[rank]), graph

    outputs, converted = zip(*run_on_threads(2, run_rank), strict=True)
    assert_close(torch.cat(outputs), plain(X))
    assert_close(converted[0].running_var, plain.running_var)
    assert_close(syncnorm.revert(converted[0])(X[:3]), plain(X[:3]))


@pytest.mark.filterwarnings("ignore:.*LeafSpec")
def test_low_level_operators_raise():
    class Native(nn.Module):
        def forward(self, x):
            return torch.native_batch_norm(x, None, None, None, None, True, 0.1, 1e-5)[0]

    for module in (Native(), export_graph(decomposed=True)):
        with pytest.raises(SyncNormError, match=r"native_batch_norm.*cannot be intercepted"):
            syncnorm.convert(module, also=[type(module)])


def test_bad_lists_change_nothing():
    model = nn.Sequential(nn.BatchNorm1d(3), Simple(), nn.GroupNorm(1, 3))
    for also in ([model[1]], ["Simple"], [int], [nn.Module], None):
        with pytest.raises(TypeError, match="takes subclasses of torch"):
            syncnorm.convert(model, also=also)
    model[1].forward = model[1].forward
    with pytest.raises(SyncNormError, match=r"(?s)'1'.*replaced on the instance.*'2'.*sample_gr"):
        syncnorm.convert(model, also=[Simple, nn.GroupNorm])
    assert not any(map(get_module_context, model))


class BreakingChild(StandardizedLinear):
    def forward(self, x):
        torch._dynamo.graph_break()
        return super().forward(x)


class Breaking(Conditional):
    def __init__(self):
        super().__init__()
        self.gain.__class__ = BreakingChild

    def normalize(self, x):
        torch._dynamo.graph_break()
        return super().normalize(x)


@pytest.mark.parametrize("cls", [Conditional, Breaking])
def test_compile(ranks, cls):
    def run_rank(rank):
        warnings.filterwarnings("ignore", ".*not a leaf Tensor")  # Dynamo, after a graph break
        torch.compiler.reset()
        torch.manual_seed(0)
        call = model = syncnorm.convert(cls().double(), also=[Conditional])
        if rank == 0:
            call = torch.compile(model, backend="aot_eager", fullgraph=cls is Conditional)
        return run_step(call, rank, (2, 4)), model.state_dict()

    assert_matches_single_process(ranks.run(2, run_rank, timeout=400))


def test_on_accelerators_parameters_may_differ_between_ranks(device_ranks):
    weights = create_random_tensor(2, 3, seed=5)

    class Scaling(nn.Module):
        def forward(self, x, labels):
            return F.batch_norm(x.float(), None, None, self.weight, training=True).double()

    def run_rank(rank, device):
        model = syncnorm.convert(Scaling(), also=[Scaling])
        model.weight = nn.Parameter(weights[rank].float().to(device))
        return run_step(model, rank, (1, 5), device)[1]

    x = to_float64_leaf(X)
    (Simple()(x) * weights[[0, 1, 1, 1, 1, 1], :, None]).backward(GRAD)
    assert_close(torch.cat(device_ranks.run(2, run_rank)), x.grad, torch.float32)
