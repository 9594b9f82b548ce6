import copy
import math

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import syncnorm
from tests.support.nets import NormThenTanh, assert_same_state
from tests.support.norms import NORMS
from tests.support.oracle import assert_close, create_random_tensor
from tests.support.split import randomize_parameters

X = create_random_tensor(4, 6, 8, 3)
MASK = (torch.arange(8) < torch.tensor([[8], [2], [5], [0]]))[..., None].expand(4, 8, 3)


@pytest.mark.parametrize("mask", [MASK, MASK.long(), MASK[:, None].float(), MASK[..., :1]])
@pytest.mark.parametrize("name", NORMS)
def test_block_equals_passing_the_mask(name, mask):
    layer, twin = (NORMS[name][0]().double() for _ in range(2))
    with syncnorm.masked(nn.Sequential(layer), mask) as model:
        assert_close(model(X), twin(X, MASK))
        assert_close(layer(X, ~MASK), twin(X, ~MASK))
    assert_close(model(X), twin(X))
    assert_same_state(layer, twin)


@pytest.mark.parametrize("training", [True, False])
def test_subclass_with_its_own_forward(training):
    layer, twin = syncnorm.convert(NormThenTanh(6)), syncnorm.SyncBatchNorm(6)
    with syncnorm.masked(layer.double().train(training), MASK):
        y = layer(X.masked_fill(~MASK[:, None], math.nan))
    assert_close(y, twin.double().train(training)(X, MASK).tanh())
    assert_same_state(layer, twin)


@pytest.mark.parametrize(
    ("x", "mask", "expected"),
    [
        (X[:, :, ::2], MASK, MASK[:, ::2]),
        (X[:, :, :3], MASK, MASK[:, [0, 2, 5]]),
        (X.repeat(1, 1, 2, 1), MASK, MASK.repeat_interleave(2, 1)),
        (X[:, :, 0, 0], MASK, torch.tensor([True, True, True, False])),
        (X, MASK[:, 4, 0], MASK[:, 4:5, :1]),
    ],
)
def test_rule_for_other_sizes(x, mask, expected):
    layer = syncnorm.SyncBatchNorm(6).double()
    with syncnorm.masked(layer, mask):
        y = layer(x)
    assert_close(y, layer(x, expected))


def test_users_function_decides_for_each_layer():
    def resize(mask, x):
        return mask[:, 1::2] if x.dim() == 4 else None

    layer = syncnorm.SyncBatchNorm(6).double()
    with syncnorm.masked(layer, MASK, resize=resize):
        found = layer(X[:, :, :4]), layer(X[..., 0])
    torch.testing.assert_close(found, (layer(X[:, :, :4], MASK[:, 1::2]), layer(X[..., 0])))


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, backend="aot_eager", fullgraph=True)


WRAPPERS = {
    "reentrant": lambda model: lambda x: checkpoint(model, x, use_reentrant=True),
    "non-reentrant": lambda model: lambda x: checkpoint(model, x, use_reentrant=False),
    "around compiled": lambda model: WRAPPERS["non-reentrant"](compiled(model)),
    "inside compiled": lambda model: compiled(WRAPPERS["non-reentrant"](model)),
}


@pytest.mark.parametrize(
    ("wrapper", "masks"),
    [
        ("reentrant", [None, MASK, None, ~MASK]),
        ("non-reentrant", [None, MASK, None, ~MASK]),
        ("around compiled", [MASK, None, ~MASK]),
        ("inside compiled", [MASK]),
    ],
)
def test_recomputation_outside_the_block_has_the_mask_of_its_forward(wrapper, masks):
    model = nn.Sequential(randomize_parameters(syncnorm.SyncBatchNorm(6).double()), nn.Tanh())
    twin, call = copy.deepcopy(model), WRAPPERS[wrapper](model)
    xs, twin_xs = ([(X + step).requires_grad_() for step in range(len(masks))] for _ in range(2))
    outputs = []
    for x, mask in zip(xs, masks, strict=True):
        with torch.enable_grad() if mask is None else syncnorm.masked(model, mask):
            outputs.append(call(x))
    for y, x, twin_x, mask in zip(outputs, xs, twin_xs, masks, strict=True):
        y.sin().sum().backward()
        twin[0](twin_x, mask).tanh().sin().sum().backward()
        assert_close(x.grad, twin_x.grad)
    assert_same_state(model, twin)


@pytest.mark.parametrize("wrapper", ["reentrant", "non-reentrant"])
def test_block_inside_the_checkpoint(wrapper):
    def block(x):
        with syncnorm.masked(layer, MASK):
            return layer(x)

    layer, x = syncnorm.SyncBatchNorm(6).double(), X.clone().requires_grad_()
    WRAPPERS[wrapper](block)(x).sin().sum().backward()
    assert_close(x.grad, *torch.autograd.grad(layer(x, MASK).sin().sum(), x))


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("norm", [nn.BatchNorm2d, NormThenTanh])
def test_model_that_was_masked_exports_with_no_operator_of_ours(norm, strict):
    model = syncnorm.convert(nn.Sequential(norm(6)).double())
    with syncnorm.masked(model, MASK):
        model(X)
    program = torch.export.export(model.eval(), (X,), strict=strict)
    assert not any("syncnorm" in str(node.target) for node in program.graph.nodes)
    assert_close(program.module()(X), model(X))


def test_block_inside_an_exported_forward():
    class Padded(nn.Sequential):
        def forward(self, x, mask):
            with syncnorm.masked(self, mask):
                return self[0](x)

    model = Padded(syncnorm.SyncBatchNorm(6)).double().eval()
    program = torch.export.export(model, (X, MASK.contiguous()))
    assert_close(program.module()(X, ~MASK), model[0](X, ~MASK))


def test_bad_input():
    model = nn.Sequential(nn.BatchNorm2d(6)).double()
    with pytest.raises(syncnorm.SyncNormError, match="convert"):
        syncnorm.masked(model, MASK).__enter__()
    syncnorm.convert(model)
    with pytest.raises(ValueError, match="0 and 1"):
        syncnorm.masked(model, MASK.float().log()).__enter__()
    for mask in (MASK[..., 0], MASK[:3], MASK[:, :0]):
        with pytest.raises(ValueError, match=r"'0'.*resize="), syncnorm.masked(model, mask):
            model(X)
    assert model[0].num_batches_tracked == 0


@pytest.mark.parametrize("positions", [1, 2])
def test_samples_that_are_padded_on_the_left_stay_real(positions):
    layer, x = syncnorm.SyncBatchNorm(3).double(), create_random_tensor(4, 3, positions)
    mask = torch.arange(8) >= torch.tensor([[0], [3], [7], [8]])
    expected = torch.tensor([[1, 1], [0, 1], [0, 1], [0, 0]])[:, -positions:]
    with syncnorm.masked(layer, mask):
        y = layer(x)
    assert_close(y, layer(x, expected.bool()))


def test_layer_takes_a_mask_of_zeros_and_ones():
    layer = syncnorm.SyncBatchNorm(6).double()
    for dtype in (torch.int64, torch.float32):
        assert_close(layer(X, MASK.to(dtype)), layer(X, MASK))
    with pytest.raises(ValueError, match="other than 0 and 1"):
        layer(X, MASK.float().log())


def test_mask_that_fits_samples_and_positions_raises_at_its_first_use():
    layer, mask = syncnorm.SyncBatchNorm(3), torch.tensor([True, True, False, True])
    with pytest.raises(ValueError, match="both the first and the last dimensions"):
        layer(torch.randn(4, 3, 4), mask)
    assert layer.num_batches_tracked == 0
    for sample_count in (5, 4):
        assert not layer(torch.randn(sample_count, 3, 4), mask)[..., 2].any()


def test_replicas_of_torch_data_parallel_reject_a_block():
    layer = syncnorm.SyncBatchNorm(6).eval()
    with (
        syncnorm.masked(layer, MASK),
        pytest.raises(syncnorm.SyncNormError, match=r"syncnorm.masked"),
    ):
        layer._replicate_for_data_parallel()


@pytest.mark.parametrize("norm", [nn.GroupNorm(2, 6), nn.InstanceNorm2d(6)])
def test_unconverted_sample_norm_raises_only_for_a_mask_of_positions(norm):
    model = syncnorm.convert(nn.Sequential(copy.deepcopy(norm), nn.BatchNorm2d(6))).double()
    error = pytest.raises(syncnorm.SyncNormError, match=r"'0', so padding.*sample_group")
    with error, syncnorm.masked(model, MASK):
        pass
    expected = copy.deepcopy(model)(X[:3])
    with syncnorm.masked(model, torch.arange(4) < 3):
        assert_close(model(X)[:3], expected)
