import itertools
import sys
import threading
import warnings

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import syncnorm
from tests.support.nets import assert_same_state, create_small_cnn
from tests.support.oracle import assert_close, create_random_tensor
from tests.support.split import Split, create_loss_weights
from tests.support.threads import run_on_threads

CPUS = ["cpu"] * 3


class Calls(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, *arguments, **options):
        return self.function(self.layers, *arguments, **options)


@pytest.mark.parametrize("size", [7, 2, 1])
@pytest.mark.parametrize("own_forward", [False, True])
@pytest.mark.parametrize("kernels", ["numba", "reference"])
def test_equals_one_device(kernels, own_forward, size, monkeypatch):
    monkeypatch.setenv("SYNCNORM_KERNELS", kernels)
    whole = create_small_cnn(own_forward, momentum=None)
    parallel = syncnorm.DataParallel(create_small_cnn(own_forward, momentum=None), CPUS)
    for step, training in enumerate([True, True, False]):
        x = create_random_tensor(size, 3, 6, 6, seed=step).requires_grad_()
        outputs = [model.train(training)(x) for model in (parallel, whole)]
        assert_close(*outputs)
        grads = [
            torch.autograd.grad(y.sin().sum(), [x, *model.parameters()])
            for y, model in zip(outputs, (parallel, whole), strict=True)
        ]
        for grad, expected in zip(*grads, strict=True):
            assert_close(grad, expected)
    assert_same_state(parallel.module, whole)


def wrap_in_list(layer):
    stages = [layer]
    return Calls(lambda _, x: stages[0](x), layer)


def wrap_in_bound_method(layer):
    model = nn.Sequential(layer)
    model.forward = model.forward
    return model


def wrap_in_compiled_module(layer):
    return torch.compile(nn.Sequential(layer), backend="eager")


@pytest.mark.parametrize("wrap", [wrap_in_list, wrap_in_bound_method, wrap_in_compiled_module])
def test_replicas_that_reach_the_original_layer_pool(wrap):
    layer, whole = (nn.BatchNorm1d(3, dtype=torch.float64) for _ in range(2))
    x = create_random_tensor(7, 3).requires_grad_()
    outputs = syncnorm.DataParallel(wrap(layer), CPUS)(x), whole(x)
    assert_close(*outputs)
    assert_close(*(torch.autograd.grad(y.sin().sum(), x)[0] for y in outputs))
    assert_same_state(layer, whole)


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("rule", ["pooled", "detached", "neighbor"])
def test_rules_masks_and_fusion(rule, order):
    x, residual = (create_random_tensor(7, 3, 5, seed=seed).requires_grad_() for seed in (0, 1))
    mask = create_random_tensor(7, 5, seed=2) > -0.5
    parts = [list(tensor.detach().tensor_split(3)) for tensor in (x, mask, residual)]
    split = Split(parts[0], {"statistics": rule, "activation": "silu"}, *parts[1:], order)
    layer, expected = split.create_layer(), split.compute_expected()

    y = syncnorm.DataParallel(layer, CPUS)(x, mask=mask, residual=residual)
    weights = torch.cat([create_loss_weights(part, rank) for rank, part in enumerate(parts[0])])
    loss = (y * weights).sum()
    if order == 2:
        loss = loss + (torch.autograd.grad(loss, x, create_graph=True)[0] + weights).square().sum()
    loss.backward()
    for name, actual in {"y": y, "x": x.grad, "residual": residual.grad}.items():
        assert_close(actual, torch.cat([result[name] for result in expected]))
    assert_close(layer.weight.grad, sum(result["weight"] for result in expected))
    assert_close(layer.running_var, expected[0]["running_var"])


def test_structures_and_thread_settings():
    def function(layers, batch, scale):
        y = layers[1](layers[0](batch["x"].mul_(scale)))
        return {"y": y, "loss": y.sum(), "threads": torch.tensor(threading.get_ident()), "n": 1}

    parallel = syncnorm.DataParallel(Calls(function, nn.Linear(3, 3), nn.BatchNorm1d(3)), CPUS)
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        result = parallel({"x": torch.randn(6, 3)}, scale=2.0)
    assert result["y"].dtype == torch.bfloat16 and not result["y"].requires_grad
    assert result["loss"].shape == (3,) and result["n"] == 1
    assert len(set(result["threads"].tolist())) == 3


def test_replicas_compute_on_their_device_and_buffers_stay_on_theirs():
    observed = []
    model = create_small_cnn().eval()
    model[1].register_forward_hook(
        lambda layer, _, y: observed.append((y.is_meta, layer.weight.is_meta))
    )
    syncnorm.DataParallel(model, ["meta", "cpu"])(create_random_tensor(4, 3, 6, 6))
    assert sorted(observed) == [(False, False), (True, True)]
    assert all(tensor.is_cpu for tensor in model.state_dict().values())


def test_an_exception_reaches_the_caller_and_frees_the_others():
    def function(layers, x):
        if x[0, 0] == 2:
            raise KeyError("in the last replica")
        return layers[0](x)

    parallel, threads = (
        syncnorm.DataParallel(Calls(function, nn.BatchNorm1d(1)), CPUS),
        threading.enumerate(),
    )
    with pytest.raises(KeyError, match="last replica"):
        parallel(torch.arange(3.0)[:, None])
    assert set(threading.enumerate()) <= set(threads)
    assert parallel.module.layers[0].num_batches_tracked == 0
    assert parallel(torch.arange(3.0, 6.0)[:, None])[1] == 0


def test_replicas_that_take_different_branches():
    model = Calls(lambda layers, x: layers[int(x[0, 0])](x), nn.BatchNorm1d(1), nn.BatchNorm1d(1))
    with pytest.raises(syncnorm.SyncNormError, match=r"'layers.0'.*'layers.1'"):
        syncnorm.DataParallel(model, CPUS)(torch.arange(2.0)[:, None])


def test_checkpointing_works_around_it_and_raises_inside():
    x = torch.randn(6, 1, requires_grad=True)
    parallel = syncnorm.DataParallel(nn.BatchNorm1d(1), CPUS)
    checkpoint(parallel, x, use_reentrant=True).sum().backward()
    assert parallel.module.num_batches_tracked == 1
    inside = Calls(
        lambda layers, x: checkpoint(layers[0], x, use_reentrant=True), nn.BatchNorm1d(1)
    )
    with pytest.raises(syncnorm.SyncNormError, match="checkpointed"):
        syncnorm.DataParallel(inside, CPUS)(x).sum().backward()


def test_raises_where_other_processes_would_be_excluded(ranks):
    def run_rank(rank):
        with pytest.raises(syncnorm.SyncNormError, match="DDP"):
            syncnorm.DataParallel(nn.BatchNorm1d(1), CPUS)(torch.randn(6, 1))

    ranks.run(2, run_rank)


@pytest.mark.parametrize("devices", [[], "cpu"])
def test_devices_must_be_a_list(devices):
    with pytest.raises(ValueError, match="list"):
        syncnorm.DataParallel(nn.BatchNorm1d(1), devices)


def test_torch_data_parallel_raises_unless_nothing_is_pooled():
    layer = syncnorm.convert(nn.BatchNorm1d(3).double())
    with pytest.raises(syncnorm.SyncNormError, match=r"Use `syncnorm\.DataParallel"):
        layer._replicate_for_data_parallel()  # what `nn.parallel.replicate` calls, given GPUs
    with syncnorm.local(layer):
        replica = layer._replicate_for_data_parallel()
        replica.weight, replica.bias = layer.weight, layer.bias
        replica(create_random_tensor(4, 3))
    assert not layer.running_mean.any()
    assert not layer.eval()._replicate_for_data_parallel().training


def test_a_recurrent_layer_uses_the_weights_of_its_replica():
    lstm, x = nn.LSTM(2, 2, batch_first=True).double(), create_random_tensor(4, 3, 2)
    expected, _ = lstm(x)
    y, _ = syncnorm.DataParallel(lstm, ["meta", "meta"])(x)  # weights left on the CPU would raise
    assert y.is_meta and y.shape == expected.shape
    assert torch.equal(lstm(x)[0], expected)


def test_a_packed_result_raises():
    class Packing(nn.Module):
        def forward(self, x):
            return nn.utils.rnn.pack_sequence(list(x))

    with pytest.raises(TypeError, match="Return it padded"):
        syncnorm.DataParallel(Packing(), CPUS)(create_random_tensor(6, 3, 2))


def test_a_packed_argument_raises():
    packed = nn.utils.rnn.pack_sequence(list(create_random_tensor(6, 3, 2)))
    parallel = syncnorm.DataParallel(Calls(lambda _, packed, x: x + packed.data.sum()), CPUS)
    with pytest.raises(ValueError, match="Pass it padded"):
        parallel(packed, create_random_tensor(6, 2))


def build_all_norms():
    torch.manual_seed(0)
    return nn.Sequential(
        syncnorm.RunningNorm(3, feature_dim=1),
        nn.Conv1d(3, 4, 1),
        nn.BatchNorm1d(4),
        nn.SiLU(),
        syncnorm.SyncBatchRenorm(4, momentum=0.5),
        syncnorm.SyncBatchNorm(4, ghost_batch=2, activation="relu"),
        syncnorm.SyncBatchNorm(4, track_running_stats=False, sync_in_eval=True),
        syncnorm.SyncGroupNorm(2, 4),
        nn.InstanceNorm1d(4, track_running_stats=True),
        nn.Tanh(),
        syncnorm.SyncInstanceNorm(4, affine=True, track_running_stats=True),
    ).double()


def train_and_evaluate(model, device):
    results = []
    for step, training in enumerate([True, True, False]):
        y = model.train(training)(create_random_tensor(6, 3, 5, seed=step).to(device))
        results += y, *torch.autograd.grad(y.sin().sum(), list(model.parameters()))
    return [tensor.detach().cpu() for tensor in (*results, *model.state_dict().values())]


def assert_as_on_one_device(results):
    for actual, expected in zip(results, train_and_evaluate(build_all_norms(), "cpu"), strict=True):
        torch.testing.assert_close(actual, expected, rtol=1e-8, atol=1e-8)


def test_every_kind_of_norm():
    parallel = syncnorm.DataParallel(syncnorm.convert(build_all_norms(), fuse=True), ["cpu"] * 4)
    assert_as_on_one_device(train_and_evaluate(parallel, "cpu"))


@pytest.mark.parametrize("home", ["cuda:0", "cuda:1", "cpu"])
def test_over_two_accelerators_wherever_the_model_lies(device_ranks, home):
    def run_rank(rank, device):
        # PyTorch 2.11 warns of any parameter whose gradient comes from another device.
        warnings.filterwarnings("ignore", "The AccumulateGrad node's stream")
        model = syncnorm.convert(build_all_norms().to(home), fuse=True)
        results = train_and_evaluate(syncnorm.DataParallel(model, ["cuda:0", "cuda:1"]), home)
        assert {str(tensor.device) for tensor in model.state_dict().values()} == {home}
        return results

    assert_as_on_one_device(device_ranks.run(1, run_rank, backend=None)[0])


def test_the_mask_of_a_block_is_split_with_the_batch():
    x, mask = create_random_tensor(7, 3, 5), create_random_tensor(7, 5, seed=1) > -1

    def run_model(wrap):
        tracking = syncnorm.SyncInstanceNorm(3, track_running_stats=True)
        model = nn.Sequential(syncnorm.SyncBatchNorm(3), tracking).double()
        with syncnorm.masked(model, mask):
            return wrap(model)(x), tracking.running_var

    split = run_model(lambda model: syncnorm.DataParallel(model, CPUS))
    for actual, expected in zip(split, run_model(lambda model: model), strict=True):
        assert_close(actual, expected)


def test_a_group_norm_over_other_ranks_raises_in_eval_mode_too():
    def run_rank(rank, group):
        parallel = syncnorm.DataParallel(syncnorm.SyncGroupNorm(1, 1, process_group=group), CPUS)
        with pytest.raises(syncnorm.SyncNormError, match="DDP"):
            parallel.eval()(torch.randn(6, 1, 2))

    run_on_threads(2, run_rank)


def test_the_cost_is_linear_in_the_number_of_layers():
    def count_python_calls(layers):
        model = nn.Sequential(*(nn.BatchNorm1d(2) for _ in range(layers)))
        parallel, counter = syncnorm.DataParallel(model, ["cpu"]), itertools.count()
        parallel(torch.eye(2))
        threading.setprofile(count := lambda *_: next(counter))
        sys.setprofile(count)
        try:
            parallel(torch.eye(2))
        finally:
            sys.setprofile(None)
            threading.setprofile(None)
        return next(counter)

    assert count_python_calls(100) <= 10 * count_python_calls(10)


@pytest.mark.torchscript
def test_a_scripted_module_raises():
    model = nn.Sequential(nn.BatchNorm1d(3), torch.jit.script(nn.Linear(3, 3)))
    with pytest.raises(syncnorm.SyncNormError, match="'1', which is TorchScript"):
        syncnorm.DataParallel(model, ["cpu", "cpu"])(torch.ones(4, 3))
    assert model[0].num_batches_tracked == 0


def test_lists_with_one_item_for_each_image_are_split_and_concatenated():
    def detect_objects(layers, images, targets, lengths):
        features = layers[0](torch.stack(images)).mean((2, 3))
        triples = zip(features, targets, lengths, strict=True)
        return [{"scores": target["boxes"] @ y * length} for y, target, length in triples]

    model, whole = (Calls(detect_objects, nn.BatchNorm2d(3).double()) for _ in range(2))
    parallel = syncnorm.DataParallel(model, CPUS)
    for count in (7, 6, 3):
        targets = [{"boxes": create_random_tensor(index % 3, 3)} for index in range(count)]
        arguments = list(create_random_tensor(count, 3, 2, 2)), targets, list(range(count))
        torch.testing.assert_close(parallel(*arguments), whole(*arguments))


def test_a_result_that_cannot_be_joined_with_certainty_raises():
    x = create_random_tensor(6, 2)
    for function, text in [(list, "cannot tell"), (lambda x: x.sum().item(), "differs")]:
        with pytest.raises(ValueError, match=text):
            syncnorm.DataParallel(Calls(lambda _, x, f=function: f(x)), CPUS)(x)
    nested = syncnorm.DataParallel(Calls(lambda _, x: {"state": (x, -x)}), CPUS)(x)
    torch.testing.assert_close(nested, {"state": (x, -x)})
