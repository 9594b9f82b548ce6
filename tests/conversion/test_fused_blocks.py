"""`fuse=True` in the blocks of torchvision, timm and Ultralytics. The oracle is the plain block."""

import copy
import pickle
import sys
from contextlib import nullcontext

import pytest
import torch
from timm import layers as timm_layers
from timm.models import resnet as timm_resnet
from torch import nn
from torch.nn.modules.module import register_module_forward_hook
from torch.utils.checkpoint import checkpoint
from torchvision.models import resnet
from torchvision.models._utils import IntermediateLayerGetter
from torchvision.models.feature_extraction import create_feature_extractor

import syncnorm
from syncnorm.conversion.fusion import get_fused_layers
from tests import emulator
from tests.support.nets import assert_same_state
from tests.support.oracle import assert_close, create_random_tensor
from tests.support.threads import run_on_threads

X = create_random_tensor(4, 8, 6, 6)


class Conv(nn.Module):
    """It has the attributes and the forward of Ultralytics' class."""

    def __init__(self):
        super().__init__()
        self.conv, self.bn, self.act = nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8), nn.SiLU()

    def forward(self, x):
        return self.act(self.bn(self.conv(x)))


class InheritedForward(resnet.BasicBlock):
    pass


class OwnForward(resnet.BasicBlock):
    def forward(self, x):
        return super().forward(x) * 2


class UnknownVersion(Conv):
    def forward(self, x):
        return self.bn(self.act(self.conv(x)))


def create_downsample(channels):
    return nn.Sequential(nn.Conv2d(8, channels, 1, 2), nn.BatchNorm2d(channels))


# For each block: its constructor, and the number of norms that are fused.
BLOCKS = {
    "torchvision basic": (lambda: resnet.BasicBlock(8, 8), 2),
    "torchvision bottleneck": (lambda: resnet.Bottleneck(8, 4, 2, create_downsample(16)), 3),
    "timm basic": (lambda: timm_resnet.BasicBlock(8, 4, 2, create_downsample(4)), 2),
    "timm bottleneck": (lambda: timm_resnet.Bottleneck(8, 2), 3),
    "timm SiLU": (lambda: timm_resnet.Bottleneck(8, 2, act_layer=nn.SiLU), 3),
    "timm SE": (lambda: timm_resnet.Bottleneck(8, 2, attn_layer=timm_layers.SEModule), 2),
    "timm drop_block": (lambda: timm_resnet.BasicBlock(8, 8, drop_block=nn.Softsign), 1),
    "Ultralytics": (Conv, 1),
    "inherited forward": (lambda: InheritedForward(8, 8), 2),
    "own forward": (lambda: OwnForward(8, 8), 0),
    "unknown version": (UnknownVersion, 0),
}


def create_models(build, **options):
    """A plain model with random parameters, and a fused copy."""
    torch.manual_seed(0)
    plain = build().double()
    for parameter in plain.parameters():
        nn.init.normal_(parameter, 0.1, 0.5)
    return plain, syncnorm.convert(copy.deepcopy(plain), fuse=True, **options)


def create_bottlenecks(**options):
    return create_models(BLOCKS["torchvision bottleneck"][0], **options)


def run_step(model, x=X):
    """The output, and the gradients of the input and of the parameters."""
    x = x.clone().requires_grad_()
    y = model(x)
    inputs = [x, *(parameter for parameter in model.parameters() if parameter.requires_grad)]
    return y, *torch.autograd.grad(y, inputs, create_random_tensor(*y.shape, seed=1))


def assert_same_step(model, plain, x=X):
    torch.testing.assert_close(run_step(model, x), run_step(plain, x), rtol=1e-8, atol=1e-8)


def count_separate_operations(y):
    """The activations and additions in the autograd graph of `y`."""
    nodes, pending = set(), [y.grad_fn]
    while pending:
        nodes.add(node := pending.pop())
        pending += [parent for parent, _ in node.next_functions if parent and parent not in nodes]
    return sum(node.name() in ("ReluBackward0", "SiluBackward0", "AddBackward0") for node in nodes)


@pytest.mark.parametrize("name", BLOCKS)
def test_fused_block_matches_plain_block(name):
    build, fused_count = BLOCKS[name]
    plain, model = create_models(build)
    assert len(get_fused_layers(model)) == fused_count
    assert sum(layer.fused is not None for layer in syncnorm.summary(model)) == fused_count
    assert count_separate_operations(plain(X)) - count_separate_operations(model(X)) >= fused_count
    for training in (True, False):
        assert_same_step(model.train(training), plain.train(training))
    assert_same_state(model, plain)
    assert type(model).__name__ == type(plain).__name__
    assert type(syncnorm.revert(model)) is type(plain)
    assert vars(model).keys() == vars(plain).keys()


@pytest.mark.parametrize("library", [resnet, timm_resnet])
def test_whole_resnet_has_no_separate_relu_or_add(library):
    plain, model = create_models(lambda: library.ResNet(library.BasicBlock, [1] * 4, num_classes=2))
    x = create_random_tensor(3, 3, 36, 36)
    y = model(x)
    assert count_separate_operations(y) == 0
    torch.testing.assert_close(y, plain(x))
    if library is timm_resnet:
        model.set_grad_checkpointing()
        torch.testing.assert_close(model(x), plain(x))


@pytest.mark.parametrize("returned", ["bn", "relu"])
def test_layer_getter_fuses_unless_the_norm_output_is_returned(returned):
    def build():
        layers = {"bn": nn.BatchNorm2d(8), "relu": nn.ReLU(), "conv": nn.Conv2d(8, 2, 1)}
        return IntermediateLayerGetter(nn.ModuleDict(layers), {returned: "first", "conv": "last"})

    plain, model = create_models(build)
    torch.testing.assert_close(outputs := model(X), plain(X))
    assert count_separate_operations(outputs["last"]) == (returned == "bn")
    assert len(get_fused_layers(model)) == (returned == "relu")


def add_hook(module):
    module.register_forward_hook(lambda module, inputs, output: output - 1)


EDITS = {
    "norm hooked": lambda block: add_hook(block.bn3),
    "activation hooked": lambda block: add_hook(block.relu),
    "activation replaced": lambda block: setattr(block, "relu", nn.ELU()),
    "norm replaced": lambda block: setattr(block, "bn3", nn.Identity()),
    "broadcast residual": lambda block: block.downsample.append(nn.AdaptiveAvgPool2d(1)),
    "frozen by timm": timm_layers.freeze_batch_norm_2d,
    "frozen": syncnorm.freeze,
}


@pytest.mark.parametrize("name", EDITS)
def test_edited_block_matches_plain_block(name):
    plain, model = create_bottlenecks()
    EDITS[name](plain), EDITS[name](model)
    assert_same_step(model, plain)


def test_float32_residual_does_not_promote_autocast_output():
    _, model = create_models(BLOCKS["torchvision basic"][0])
    with torch.autocast("cpu", torch.bfloat16):
        assert model.float()(X.float()).dtype == torch.bfloat16


def test_residual_is_added_at_masked_positions():
    plain, model = create_models(BLOCKS["torchvision basic"][0])
    unfused, mask = syncnorm.convert(plain), create_random_tensor(4, 6, 6, seed=2) > 0
    with syncnorm.masked(model, mask), syncnorm.masked(unfused, mask):
        assert_same_step(model, unfused)


def test_hook_on_one_rank_keeps_the_order_of_collectives():
    plain, model = create_bottlenecks()
    replicas = [copy.deepcopy(model) for _ in range(2)]
    replicas[0].bn3.register_forward_hook(lambda *_: None)
    output_grad = create_random_tensor(4, 16, 3, 3, seed=1)

    def run_shard(rank, group):
        x = X.tensor_split([1])[rank].clone().requires_grad_()
        y = syncnorm.convert(replicas[rank], group)(x)
        return y, *torch.autograd.grad(y, x, output_grad.tensor_split([1])[rank])

    actual = [torch.cat(shards) for shards in zip(*run_on_threads(2, run_shard), strict=True)]
    torch.testing.assert_close(actual, list(run_step(plain)[:2]))


@pytest.mark.parametrize("portable", [False, True])
def test_pickle_and_copy(portable):
    plain, model = create_bottlenecks(portable=portable)
    data = pickle.dumps(model)
    assert (b"syncnorm" in data) != portable
    assert type(pickle.loads(data)) is type(plain if portable else model)
    assert type(copy.deepcopy(model)) is type(model)
    assert_same_step(pickle.loads(data), plain)


def test_directly_built_norm_reverts_to_batch_norm():
    _, model = create_models(lambda: resnet.BasicBlock(8, 8, norm_layer=syncnorm.SyncBatchNorm))
    model(X)
    assert type(syncnorm.revert(model).bn2) is nn.BatchNorm2d


def test_fused_block_can_be_listed_in_whole_batch():
    plain, model = create_bottlenecks()
    assert_same_step(syncnorm.convert(model, whole_batch=[resnet.Bottleneck], fuse=True), plain)
    assert type(syncnorm.revert(model)) is resnet.Bottleneck


def test_fx_keeps_the_node_names():
    plain, model = create_bottlenecks()
    nodes = ["bn1", "relu_1", "relu_2"]
    expected = create_feature_extractor(plain, nodes)(X)
    torch.testing.assert_close(create_feature_extractor(model, nodes)(X), expected)


@pytest.mark.parametrize("name", ["torchvision bottleneck", "timm basic"])
def test_compiled_block_is_fused_in_one_graph(name):
    torch.compiler.reset()
    plain, model = create_models(BLOCKS[name][0])
    model.compile(backend="aot_eager", fullgraph=True)
    for training in (True, False):
        assert_same_step(model.train(training), plain.train(training))


@pytest.mark.parametrize("hooked_in_forward", [False, True])
def test_checkpoint_replays_the_decision(hooked_in_forward):
    def hook_if(condition):
        return register_module_forward_hook(lambda *_: None) if condition else nullcontext()

    plain, model = create_bottlenecks()
    x = X.clone().requires_grad_()
    with hook_if(hooked_in_forward):
        y = checkpoint(model, x, use_reentrant=False)
    with hook_if(not hooked_in_forward):
        y.backward(create_random_tensor(*y.shape, seed=1))
    assert_close(x.grad, run_step(plain)[1])


def count_python_calls(function, *arguments):
    calls = []
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code.co_name))
    try:
        function(*arguments)
    finally:
        sys.setprofile(None)
    return len(calls)


def test_fusion_decision_takes_few_python_calls():
    built = nn.Sequential(syncnorm.SyncBatchNorm(8, activation="relu")).double()
    _, fused = create_models(lambda: nn.Sequential(nn.BatchNorm2d(8), nn.ReLU()))
    built(X), fused(X)
    assert count_python_calls(fused, X) <= count_python_calls(built, X) + 5


def count_saved_bytes(model, x):
    """The size of the distinct storages that autograd keeps for backward."""
    storages = {}

    def record_storage(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record_storage, lambda tensor: tensor):
        model(x)
    return sum(storage.nbytes() for storage in storages.values())


def measure_resnet50_stage(rank, device):
    """For the unfused and the fused blocks: the forward's kernels, and the saved bytes."""
    stage = nn.Sequential(
        resnet.Bottleneck(8, 4, 2, create_downsample(16)), resnet.Bottleneck(16, 4)
    )
    x, results = X.float().to(device).requires_grad_(), []
    for fuse in (False, True):
        model = syncnorm.convert(copy.deepcopy(stage).to(device), fuse=fuse)
        saved_bytes = count_saved_bytes(model, x)
        with emulator.count_calls() as counts:
            model(x)
        results.append((counts.launches, saved_bytes))
    return results


def test_blocks_launch_no_relu_or_add_and_save_no_more_memory(device_ranks):
    for (unfused, unfused_bytes), (fused, fused_bytes) in device_ranks.run(
        2, measure_resnet50_stage
    ):
        assert (unfused - fused).total() >= 8 and fused.total() == unfused.total() - 6 - 2
        assert not any("clamp" in name or "Functor_add" in name for name in fused)
        assert fused_bytes <= unfused_bytes
