"""Tools, copies, pickles, casts and edits in any order, compared with a plain twin of the model."""

import copy
import pickle
from dataclasses import dataclass

import hypothesis
import pytest
import torch
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from timm.layers import BatchNormAct2d
from torch import nn
from torch.nn.utils import fuse_conv_bn_eval

import syncnorm
from syncnorm.nn.unsynchronized import PlainBatchNorm
from syncnorm.torch_internals.modules import BatchNormBase
from tests.support.nets import NormThenTanh
from tests.support.oracle import create_random_tensor
from tests.support.split import randomize_parameters
from tests.support.threads import run_on_threads

X = create_random_tensor(6, 3, 4, 4) + torch.arange(6.0).view(6, 1, 1, 1) / 3
INDEX = st.integers(0, 11)


class NormThenSiLU(nn.BatchNorm2d):
    def forward(self, x):
        return nn.functional.silu(super().forward(x))


# Each builds the same module for the model and the twin, or a pair.
PARTS = {
    "conv": lambda: nn.Conv2d(3, 3, 1),
    "norm": lambda: nn.BatchNorm2d(3),
    "averaging norm": lambda: nn.BatchNorm2d(3, momentum=None),
    "PyTorch's synchronized": lambda: nn.SyncBatchNorm(3),
    "own forward": lambda: NormThenTanh(3),
    "timm": lambda: BatchNormAct2d(3, act_layer=nn.LeakyReLU, inplace=False),
    "built": lambda: (syncnorm.SyncBatchNorm(3), nn.BatchNorm2d(3)),
    "built with activation": lambda: (
        syncnorm.SyncBatchNorm(3, activation="silu"),
        NormThenSiLU(3),
    ),
    "group norm": lambda: (syncnorm.SyncGroupNorm(1, 3), nn.GroupNorm(1, 3)),
    "leaky": lambda: nn.LeakyReLU(0.2),
    "silu": nn.SiLU,
    "tanh": nn.Tanh,
    "identity": nn.Identity,
}
PART = st.sampled_from(list(PARTS))
ACTIVATION = st.sampled_from(["leaky", "silu", "tanh", "identity"])
NORM = st.sampled_from(list(PARTS)[1:9])


@dataclass
class Expected:
    """What should hold for a batch norm of the model. It is kept on the twin's layer."""

    synchronized: bool = False
    portable: bool = False
    frozen: bool = False
    trains_when_unfrozen: bool = True
    learns_when_unfrozen: bool = True


def build(name):
    torch.manual_seed(0)
    made = PARTS[name]()
    ours, twin = made if isinstance(made, tuple) else (made, copy.deepcopy(made))
    if isinstance(twin, BatchNormBase):
        randomize_parameters(twin).expected = Expected(
            synchronized=isinstance(ours, syncnorm.SyncBatchNorm)
        )
        ours.load_state_dict(twin.state_dict())
    return ours.double(), twin.double()


def list_norms(twin):
    return [module for module in twin.modules() if isinstance(module, BatchNormBase)]


def lower(module, inputs, output):
    return output - 0.5


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-6, atol=1e-7)


def step(model):
    x = X.clone().requires_grad_()
    y, learning = model(x), {n: p for n, p in model.named_parameters() if p.requires_grad}
    grads = torch.autograd.grad((y * X.cos()).sum(), [x, *learning.values()])
    return {"output": y, **dict(zip(["input", *learning], grads, strict=True))}


class Orders(RuleBasedStateMachine):
    @initialize(
        blocks=st.lists(st.tuples(NORM, ACTIVATION), min_size=2, max_size=4), plain=st.booleans()
    )
    def start(self, blocks, plain):
        names = [name for norm, activation in blocks for name in ("conv", norm, activation)]
        self.model, self.twin = (
            nn.Sequential(*each) for each in zip(*map(build, names), strict=True)
        )
        if not plain:
            self.fuse()

    def both(self):
        return self.model, self.twin

    def part(self, index):
        """One child of both models, or for half of the indices the models themselves."""
        return self.both() if index % 2 else [each[index // 2 % len(each)] for each in self.both()]

    def contains_class(self, *classes):
        return any(isinstance(m, classes) for each in self.both() for m in each.modules())

    # Our tools

    @rule(index=INDEX, fuse=st.booleans(), portable=st.booleans())
    def convert(self, index, fuse, portable):
        ours, twin = self.part(index)
        syncnorm.convert(ours, fuse=fuse, portable=portable, warn=False)
        for norm in list_norms(twin):
            norm.expected.synchronized = True
            norm.expected.portable |= portable

    @rule()
    def fuse(self):
        self.convert(1, True, False)

    @rule(index=INDEX)
    def revert(self, index):
        ours, twin = self.part(index)
        syncnorm.revert(ours)
        for norm in list_norms(twin):
            norm.expected = Expected()

    @rule(index=INDEX)
    def freeze(self, index):
        ours, twin = self.part(index)
        syncnorm.freeze(ours)
        for norm in (norm for norm in list_norms(twin) if not norm.expected.frozen):
            norm.expected.frozen, norm.expected.trains_when_unfrozen = True, norm.training
            norm.expected.learns_when_unfrozen = norm.weight.requires_grad
            norm.requires_grad_(False).training = False

    @rule(index=INDEX)
    def unfreeze(self, index):
        ours, twin = self.part(index)
        syncnorm.unfreeze(ours)
        for norm in (norm for norm in list_norms(twin) if norm.expected.frozen):
            norm.expected.frozen, norm.training = False, norm.expected.trains_when_unfrozen
            norm.requires_grad_(norm.expected.learns_when_unfrozen)

    @rule()
    def recalibrate(self):
        syncnorm.recalibrate(self.model, [X], progress=False)
        measuring, seen = copy.deepcopy(self.twin), {}
        for index, norm in enumerate(list_norms(measuring)):
            norm.training = not norm.expected.frozen
            norm.register_forward_pre_hook(lambda _, x, index=index: seen.update({index: x[0]}))
        measuring(X)
        for index, norm in enumerate(list_norms(self.twin)):
            if not norm.expected.frozen:
                var, mean = torch.var_mean(seen[index].detach(), (0, 2, 3))
                norm.running_mean.copy_(mean), norm.running_var.copy_(var)

    @precondition(lambda self: all(norm.expected.synchronized for norm in list_norms(self.twin)))
    @rule(tool=st.sampled_from(["ranks", "replicas", "local"]))
    def run_in_another_way(self, tool):
        def run_rank(rank, group):
            for layer in list_norms(copies[rank]):
                layer.process_group = group
            return copies[rank](X.split([2, 4])[rank])

        copies = [copy.deepcopy(self.model) for _ in range(2)]
        if tool == "ranks":
            y = torch.cat(run_on_threads(2, run_rank))
        elif tool == "replicas":
            y = syncnorm.DataParallel(copies[0], ["cpu"] * 2)(X)
        else:
            with syncnorm.local(self.model):
                y = self.model(X)
        assert_same(y, copy.deepcopy(self.twin)(X))

    # Copies and casts

    @rule()
    def deep_copy(self):
        self.model = copy.deepcopy(self.model)

    @precondition(lambda self: not self.contains_class(PlainBatchNorm))
    @rule()
    def save_and_load(self):
        self.model = pickle.loads(pickle.dumps(self.model))
        for norm in (norm for norm in list_norms(self.twin) if norm.expected.portable):
            norm.expected = Expected()

    @rule(dtype=st.sampled_from([torch.float32, torch.bfloat16]), revert=st.booleans())
    def cast_and_back(self, dtype, revert):
        self.model.to(dtype)
        if revert:
            self.revert(1)
        assert copy.deepcopy(self.model)(X.to(dtype)).dtype == dtype
        state = self.twin.to(dtype).double().state_dict()
        torch.testing.assert_close(self.model.double().state_dict(), state, rtol=0.01, atol=1e-6)
        self.model.load_state_dict(state)  # ours keeps its running statistics in float32

    # What users and other tools do

    @rule(training=st.booleans())
    def set_mode(self, training):
        for each in self.both():
            each.train(training)
        for norm in (norm for norm in list_norms(self.twin) if norm.expected.frozen):
            norm.expected.trains_when_unfrozen, norm.training = training, False

    @rule(index=INDEX, name=PART, insert=st.booleans())
    def replace_or_insert(self, index, name, insert):
        for each, new in zip(self.both(), build(name), strict=True):
            if not insert:  # or replacing a layer that has an activation would raise
                each[index % len(each)] = None
            (each.insert if insert else each.__setitem__)(index % len(each), new)

    @precondition(lambda self: len(self.twin) > 1)
    @rule(index=INDEX, cut=st.booleans())
    def delete_or_cut(self, index, cut):
        if cut:
            self.model, self.twin = (each[: 1 + index % (len(each) - 1)] for each in self.both())
        else:
            del self.model[index % len(self.model)], self.twin[index % len(self.twin)]

    @rule(index=INDEX)
    def wrap(self, index):
        for each in self.both():
            each[index % len(each)] = nn.Sequential(each[index % len(each)], nn.SiLU())

    @rule(index=INDEX)
    def hook(self, index):
        for each in self.both():
            for module in list(each)[index % len(each) :: 3]:
                module.register_forward_hook(lower)

    @rule(slope=st.sampled_from([-0.5, 0.1, 2.0]))
    def change_slopes(self, slope):
        for module in (*self.model.modules(), *self.twin.modules()):
            if isinstance(module, nn.LeakyReLU):
                module.negative_slope = slope

    @rule(name=ACTIVATION, slot=st.sampled_from(["act", "drop"]))
    def edit_timms_layers(self, name, slot):
        for module in (*self.model.modules(), *self.twin.modules()):
            if isinstance(module, BatchNormAct2d):
                setattr(module, slot, PARTS[name]())

    @rule()
    def fold_norms_into_convolutions(self):
        for at in range(len(self.twin) - 1):
            if (type(self.twin[at]), type(self.twin[at + 1])) == (nn.Conv2d, nn.BatchNorm2d):
                for each in self.both():
                    each[at] = fuse_conv_bn_eval(each[at].eval(), each[at + 1].eval())
                    each[at + 1] = nn.Identity()

    # That converter drops the forward of a subclass, so those twins would lose their activation.
    # It leaves our frozen layers frozen, which the twin cannot follow.
    @precondition(lambda self: not self.contains_class(NormThenSiLU, BatchNormAct2d))
    @precondition(lambda self: not any(norm.expected.frozen for norm in list_norms(self.twin)))
    @rule()
    def apply_pytorch_converter(self):
        for each in self.both():
            nn.SyncBatchNorm.convert_sync_batchnorm(each)
        for norm in list_norms(self.twin):
            norm.expected = Expected()

    @invariant()
    def check_equals_reference(self):
        assert_same(step(self.model), step(self.twin))
        assert_same(self.model.state_dict(), self.twin.state_dict())
        for ours, twin in zip(list_norms(self.model), list_norms(self.twin), strict=True):
            is_ours = twin.expected.synchronized or twin.expected.frozen
            assert isinstance(ours, syncnorm.SyncBatchNorm) == is_ours
            assert ours.training == twin.training


@pytest.mark.timeout(1000)
def test_any_order(full, seed):
    settings = hypothesis.settings(max_examples=1500 if full else 50, stateful_step_count=25)
    run_state_machine_as_test(hypothesis.seed(seed)(Orders), settings=settings)
