import copy
from contextlib import nullcontext

import pytest
import torch
from timm.layers import BatchNormAct2d, freeze_batch_norm_2d
from torch import nn
from torch.nn.modules.module import register_module_forward_hook
from torch.nn.utils import fuse_conv_bn_eval
from torch.utils.checkpoint import checkpoint
from torchvision.ops import Conv2dNormActivation

import syncnorm
from syncnorm.conversion.fusion import get_fused_layers
from tests.support.nets import NormThenTanh, assert_same_state, create_small_cnn
from tests.support.oracle import assert_close, create_random_tensor
from tests.support.threads import run_on_threads

X = create_random_tensor(4, 3, 6, 6)
ACTIVATIONS = {"ReluBackward0", "SiluBackward0", "LeakyReluBackward0", "HardswishBackward0"}


def has_separate_activation(y):
    pending = [y.grad_fn]
    while pending and (node := pending.pop()).name() not in ACTIVATIONS:
        pending += [before for before, _ in node.next_functions if before]
    return node.name() in ACTIVATIONS


def assert_same_function(model, plain):
    for training in (True, False):
        assert_close(model.train(training)(X), plain.train(training)(X))
    assert_same_state(model, plain)


def assert_fuses(model, expected):
    plain, modules = copy.deepcopy(model.double()), list(model.modules())
    classes = [type(module) for module in modules]
    syncnorm.convert(syncnorm.convert(model, fuse=True), fuse=True)
    assert list(get_fused_layers(model).values()) == expected
    assert list(model.modules()) == modules
    assert_same_function(model, plain)
    assert [type(module) for module in syncnorm.revert(model).modules()] == classes
    assert_close(model(X), plain(X))


def add_hook(module):
    module.register_forward_hook(lambda module, inputs, output: output - 1)
    return module


class Residual(nn.Sequential):
    def forward(self, x):
        return self[1](self[0](x) + x)


class ShiftedReLU(nn.ReLU):
    def forward(self, x):
        return super().forward(x) - 1


def test_fuses_in_sequences():
    assert_fuses(create_small_cnn(), ["relu", "silu"])
    assert_fuses(Conv2dNormActivation(3, 4, activation_layer=nn.Hardswish), ["hardswish"])
    shared = nn.LeakyReLU(0.3)
    create_sequential = nn.Sequential(nn.BatchNorm2d(3), shared, shared, nn.BatchNorm2d(3), shared)
    assert_fuses(create_sequential, ["leaky_relu"] * 2)
    assert_fuses(nn.Sequential(norm := nn.BatchNorm2d(3), nn.ReLU(), norm), ["relu"])


def test_fuses_timms_layers():
    assert_fuses(BatchNormAct2d(3, act_layer=nn.SiLU), ["silu"])
    assert_fuses(nn.Sequential(BatchNormAct2d(3, act_layer=nn.ReLU6), nn.SiLU()), ["relu6"])


def test_a_fused_timm_layer_does_not_take_a_residual_for_a_mask():
    layer, residual = BatchNormAct2d(3).double(), torch.ones_like(X[:, :1])
    expected = (nn.BatchNorm2d(3).double()(X) + residual).relu()
    assert_close(syncnorm.convert(layer, fuse=True)(X, residual=residual), expected)


@pytest.mark.torchscript
def test_fuses_beside_a_scripted_module():
    model = nn.Sequential(torch.jit.script(nn.Tanh()), nn.BatchNorm2d(3), nn.ReLU()).double()
    expected = model(X)
    assert get_fused_layers(syncnorm.convert(model, fuse=True)) == {model[1]: "relu"}
    assert_close(model(X), expected)
    assert type(syncnorm.revert(model)) is nn.Sequential


def test_fuses_a_lazy_layer():
    model = syncnorm.convert(nn.Sequential(nn.LazyBatchNorm2d(), nn.ReLU()), fuse=True)
    assert model(X.float()).min() == 0 and model[0].activation == "relu"
    assert not has_separate_activation(model(X.float()))


@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.Sequential(nn.BatchNorm2d(3), nn.ELU()),
        lambda: nn.Sequential(nn.BatchNorm2d(3), ShiftedReLU()),
        lambda: nn.Sequential(add_hook(nn.BatchNorm2d(3)), nn.ReLU()),
        lambda: nn.Sequential(nn.BatchNorm2d(3), add_hook(nn.ReLU())),
        lambda: nn.Sequential(NormThenTanh(3), nn.SiLU()),
        lambda: Residual(nn.BatchNorm2d(3), nn.ReLU()),
        lambda: BatchNormAct2d(3, act_layer=nn.ELU),
        lambda: BatchNormAct2d(3, drop_layer=nn.Tanh),
    ],
)
def test_unknown_or_hooked_pairs_are_not_fused(build):
    assert_fuses(build(), [])


def create_sequential():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3), nn.LeakyReLU(0.3)).double()


def create_timm_layer():
    return BatchNormAct2d(3, act_layer=nn.LeakyReLU, inplace=False).double()


def fold_norm(model):
    model[0], model[1] = fuse_conv_bn_eval(model.eval()[0], model[1]), nn.Identity()


# Each changes a model in place, or returns another to use.
SEQUENCE_EDITS = {
    "activation removed": lambda m: m.__setitem__(2, nn.Identity()),
    "activation replaced": lambda m: m.__setitem__(2, nn.SiLU()),
    "activation deleted": lambda m: m.__delitem__(2),
    "activation wrapped": lambda m: m.__setitem__(2, nn.Sequential(nn.Tanh(), m[2])),
    "activation hooked": lambda m: add_hook(m[2]) and m,
    "activation's input hooked": lambda m: m[2].register_forward_pre_hook(lambda _, x: -x[0]) and m,
    "activation's forward replaced": lambda m: setattr(m[2], "forward", torch.sin),
    "slope changed": lambda m: setattr(m[2], "negative_slope", -0.5),
    "norm replaced": lambda m: m.__setitem__(1, nn.GroupNorm(1, 3).double()),
    "norm deleted": lambda m: m.__delitem__(1),
    "norm wrapped": lambda m: m.__setitem__(1, nn.Sequential(m[1], nn.Tanh())),
    "norm hooked": lambda m: add_hook(m[1]) and m,
    "norm alone": lambda m: m[1],
    "norm reverted alone": lambda m: syncnorm.revert(m[1]) and m,
    "norm used again": lambda m: m.append(m[1]),
    "norm folded": fold_norm,
    "inserted between": lambda m: m.insert(2, nn.Tanh()),
    "cut before the activation": lambda m: m[:2],
    "cut after the norm": lambda m: m[2:],
    "rebuilt": lambda m: nn.Sequential(*reversed(m)),
    "frozen by timm": freeze_batch_norm_2d,
    "PyTorch's converter": nn.SyncBatchNorm.convert_sync_batchnorm,
}
TIMM_EDITS = {
    "act removed": lambda m: setattr(m, "act", nn.Identity()),
    "act replaced": lambda m: setattr(m, "act", nn.SiLU()),
    "act hooked": lambda m: add_hook(m.act) and m,
    "act's slope changed": lambda m: setattr(m.act, "negative_slope", 0.5),
    "drop replaced": lambda m: setattr(m, "drop", nn.Tanh()),
    "drop hooked": lambda m: add_hook(m.drop) and m,
}


@pytest.mark.parametrize("name", [*SEQUENCE_EDITS, *TIMM_EDITS])
def test_edited_model_matches_unfused_model(name):
    build, edit = (
        create_sequential if name in SEQUENCE_EDITS else create_timm_layer,
        SEQUENCE_EDITS | TIMM_EDITS,
    )
    plain, model = build(), syncnorm.convert(build(), fuse=True)
    assert has_separate_activation(plain(X)) and not has_separate_activation(model(X))
    plain, model = (edit[name](each) or each for each in (plain, model))
    assert_same_function(model, plain)
    assert_same_function(copy.deepcopy(model), copy.deepcopy(plain))
    assert_same_function(syncnorm.revert(model), plain)


def test_pair_is_unfused_only_while_hooked():
    model, seen = syncnorm.convert(create_sequential(), fuse=True), []
    with register_module_forward_hook(lambda module, *_: seen.append(module)):
        model(X)
    with model[1].register_full_backward_hook(lambda module, *_: seen.append(module)):
        model(X).sum().backward()
    assert seen == [*model, model, model[1]]
    assert not has_separate_activation(model(X))


@pytest.mark.parametrize("build", [create_sequential, create_timm_layer])
def test_a_compiled_model_fuses_and_follows_edits(build):
    torch.compiler.reset()
    plain, model = build(), syncnorm.convert(build(), fuse=True)
    called = set()

    def backend(graph, inputs):
        for node in graph.graph.nodes:
            called.update(cls for _, cls in node.meta.get("nn_module_stack", {}).values())
        return graph.forward

    compiled = torch.compile(model, backend=backend, fullgraph=True)
    edits = [SEQUENCE_EDITS[name] for name in ("slope changed", "inserted between")]
    if build is create_timm_layer:
        edits = [TIMM_EDITS[name] for name in ("act's slope changed", "drop replaced")]
    assert_close(compiled(X), plain(X))
    assert nn.LeakyReLU not in called
    for edit in edits:
        edit(plain), edit(model)
        assert_close(compiled(X), plain(X))
    assert nn.LeakyReLU in called
    assert list(copy.deepcopy(compiled).state_dict()) == list(compiled.state_dict())


@pytest.mark.parametrize("norm", [lambda: nn.GroupNorm(1, 3), lambda: nn.InstanceNorm2d(3)])
def test_group_and_instance_norms_fuse_and_ranks_need_not_agree(norm):
    def build():
        return nn.Sequential(norm(), nn.SiLU()).double()

    def run_rank(rank, group):
        model = syncnorm.convert(build(), sample_group=group, fuse=rank == 0)
        part = X.chunk(2, 2)[rank].clone().requires_grad_()
        y = model(part)
        assert has_separate_activation(y) == (rank == 1)
        return y, model(part[0]) if isinstance(model[0], nn.InstanceNorm2d) else y[0]

    batched, single = zip(*run_on_threads(2, run_rank), strict=True)
    assert_close(torch.cat(batched, 2), build()(X))
    assert_close(torch.cat(single, 1), build()(X)[0])


@pytest.mark.torchscript
def test_folded_model_is_scriptable():
    model = syncnorm.convert(create_sequential(), fuse=True)
    fold_norm(model)
    assert_close(torch.jit.script(model)(X), create_sequential().eval()(X))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("hooked_in_forward", [False, True])
@pytest.mark.parametrize("build", [create_sequential, create_timm_layer])
def test_hook_change_before_recomputation_keeps_gradients(build, hooked_in_forward, reentrant):
    def compute_gradient(model):
        def hook_if(condition):
            return register_module_forward_hook(lambda *_: None) if condition else nullcontext()

        x = X.clone().requires_grad_()
        with hook_if(hooked_in_forward):
            y = checkpoint(lambda x: model(x).tanh(), x, use_reentrant=reentrant)
        with hook_if(not hooked_in_forward):
            y.backward(create_random_tensor(*y.shape, seed=1))
        return x.grad

    plain = build()
    assert_close(
        compute_gradient(syncnorm.convert(copy.deepcopy(plain), fuse=True)), compute_gradient(plain)
    )
