import itertools

import pytest
import torch
from torch import nn
from torch.profiler import profile

import syncnorm
from tests.support.nets import create_small_cnn
from tests.support.oracle import DTYPES, assert_close, create_random_tensor, to_channels_last
from tests.support.split import Split, create_batches


@pytest.mark.parametrize(("input_dtype", "layer_dtype"), list(itertools.product(DTYPES, DTYPES)))
def test_any_mix_of_dtypes(input_dtype, layer_dtype):
    Split(
        create_batches((4, 3, 5), (2, 3, 6), dtype=input_dtype), {"dtype": layer_dtype}
    ).check_on_threads()


def test_each_tensor_in_a_dtype_of_its_own():
    layer, plain = syncnorm.SyncBatchNorm(3), nn.BatchNorm1d(3).double()
    layer.weight.data, layer.bias.data = layer.weight.data.half(), layer.bias.data.bfloat16()
    layer.running_var = layer.running_var.double()
    x = create_random_tensor(8, 3).float()
    assert_close(layer(x), plain(x.double()))
    assert_close(layer.running_var, plain.running_var)
    assert_close(layer.eval()(x), plain.eval()(x.double()))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("own_forward", [False, True])
def test_autocast(kernels, dtype, own_forward):
    plain = create_small_cnn(own_forward, torch.float32)
    model, x = (
        syncnorm.convert(create_small_cnn(own_forward, torch.float32)),
        create_random_tensor(4, 3, 6, 6).float(),
    )
    with torch.autocast("cpu", dtype):
        y, expected = model[:2](x), plain[:2](x)
        y.sum().backward()
    assert y.dtype == dtype and model[1].weight.grad.dtype == torch.float32
    assert_close(y, expected)


@pytest.mark.parametrize(
    "narrow",
    [
        lambda: syncnorm.SyncBatchNorm(2, momentum=0.01).bfloat16(),
        lambda: syncnorm.SyncBatchNorm(2, momentum=0.01).type(torch.bfloat16),
        lambda: syncnorm.SyncBatchNorm(2, momentum=0.01, dtype=torch.bfloat16),
        lambda: syncnorm.convert(nn.BatchNorm1d(2, momentum=0.01).bfloat16()),
    ],
)
def test_running_statistics_keep_their_dtype(narrow):
    layer, x = narrow(), torch.tensor([[99.0, 99], [101, 101]], dtype=torch.bfloat16)
    assert layer.weight.dtype == torch.bfloat16 and layer.running_mean.dtype == torch.float32
    for _ in range(1000):
        layer(x)
    assert layer.running_mean.min() > 99.5 and layer.num_batches_tracked == 1000


def test_casting_rounds_nothing_off_the_buffers():
    layer = syncnorm.SyncBatchNorm(1)
    layer.running_var.fill_(1234567.0)
    assert layer.half().running_var == 1234567.0
    assert layer.double().running_var.dtype == torch.float64
    assert layer.to("meta", torch.half).running_var.is_meta


def test_buffers_downcast_directly_are_upcast():
    layer = syncnorm.SyncBatchNorm(2)
    layer.load_state_dict(nn.BatchNorm1d(2).half().state_dict(), assign=True)
    assert layer.running_mean.dtype == torch.float32
    layer.running_var.data = layer.running_var.data.bfloat16()
    layer(torch.randn(4, 2))
    assert layer.running_var.dtype == torch.float32


@pytest.mark.parametrize("shape", [(3, 4, 5), (3, 4, 5, 6), (2, 4, 3, 5, 6), (2, 4, 2, 2, 2, 2)])
@pytest.mark.parametrize("layout", [torch.Tensor.contiguous, to_channels_last])
@pytest.mark.filterwarnings("ignore:.*Profiler clears events")
def test_dense_layouts_are_kept_and_not_copied(layout, shape):
    x = layout(torch.randn(shape)).requires_grad_()
    layer, grad = syncnorm.SyncBatchNorm(4), torch.randn_like(x)
    layer(x)
    with profile() as profiled:
        y = layer(x)
        (grad_x,) = torch.autograd.grad(y, x, grad)
    operations = {event.name for event in profiled.events()}
    assert "NormalizeBackward" in operations and "aten::copy_" not in operations
    assert y.stride() == grad_x.stride() == x.stride()


def test_strided_parameters_and_buffers():
    layer, plain = syncnorm.SyncBatchNorm(3).double(), nn.BatchNorm1d(3).double()
    table = create_random_tensor(3, 4).abs()
    for module, values in ((layer, table.clone().T), (plain, table.T.contiguous())):
        module.weight.data, module.bias.data, module.running_mean, module.running_var = values
    x = create_random_tensor(5, 3).requires_grad_()
    for training in (True, False):
        outputs = [module.train(training)(x) for module in (layer, plain)]
        assert_close(*outputs)
        assert_close(*(torch.autograd.grad(y, x, x.detach().cos())[0] for y in outputs))


class Tagged(torch.Tensor):
    pass


@pytest.mark.parametrize("own_forward", [False, True])
def test_tensor_subclasses_pass_through(own_forward):
    x = create_random_tensor(4, 3, 6, 6)
    model, plain = syncnorm.convert(create_small_cnn(own_forward)), create_small_cnn(own_forward)
    assert type(model[:2](x.as_subclass(Tagged))) is Tagged
    model(x.as_subclass(Tagged)).sin().sum().backward()
    plain(x).sin().sum().backward()
    assert_close(model[0].weight.grad, plain[0].weight.grad)


def test_the_default_device_and_dtype_do_not_matter():
    x, layer = torch.randn(4, 3, requires_grad=True), syncnorm.SyncBatchNorm(3)
    expected = nn.BatchNorm1d(3)(x)
    with torch.device("meta"):
        y = layer(x)
        y.sum().backward()
    assert_close(y, expected)


def test_inference_mode_leaves_the_layer_trainable():
    layer, x = syncnorm.SyncBatchNorm(3), torch.randn(4, 3)
    with torch.inference_mode():
        layer(x)
    layer(x).sum().backward()
    assert layer.num_batches_tracked == 2
