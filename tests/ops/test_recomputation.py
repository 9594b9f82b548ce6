"""A recomputed call gets the mask and the buffers of its original, under any checkpoint."""

import contextlib
import copy
import gc
import itertools
import weakref

import pytest
import torch
from torch import nn
from torch.distributed._composable import checkpoint as checkpoint_by_hooks
from torch.utils.checkpoint import checkpoint

import syncnorm
from tests.support.nets import assert_same_state
from tests.support.oracle import assert_close, create_random_tensor
from tests.support.threads import collect_thread_outcomes, run_on_threads

pytestmark = pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")

X, MASK = create_random_tensor(4, 3, 6) * 2 + 1, create_random_tensor(4, 6, seed=1) > -0.5


class OwnCheckpoint(torch.autograd.Function):
    """The kind that libraries write for themselves."""

    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu")
    def forward(ctx, function, x):
        ctx.function, ctx.x = function, x.detach().requires_grad_()
        return function(x)

    @staticmethod
    def backward(ctx, grad):
        with torch.enable_grad():
            return None, *torch.autograd.grad(ctx.function(ctx.x), ctx.x, grad)


class CheckpointWithoutContext(OwnCheckpoint):
    forward = staticmethod(lambda function, x: function(x))

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.function, ctx.x = inputs[0], inputs[1].detach().requires_grad_()


def run_offloaded(function, x):
    with torch.autograd.graph.save_on_cpu():
        return function(x)


WRAPPERS = {
    "none": lambda function, x: function(x),
    "reentrant": lambda function, x: checkpoint(function, x, use_reentrant=True),
    "non-reentrant": lambda function, x: checkpoint(function, x, use_reentrant=False),
    "offloaded": run_offloaded,
}
LAYERS = {
    "masked": lambda: syncnorm.SyncBatchNorm(3).double(),
    "renorm": lambda: syncnorm.SyncBatchRenorm(3, momentum=0.5).double(),
}


def compute_input_gradients(layer, call, masks=(None, MASK, ~MASK)):
    """All forwards come before the first backward, which is outside their blocks."""
    xs, outputs = [(X + step).requires_grad_() for step in range(len(masks))], []
    for x, mask in zip(xs, masks, strict=True):
        with contextlib.nullcontext() if mask is None else syncnorm.masked(layer, mask):
            outputs.append(call(x))
    for y in outputs:
        y.sin().sum().backward()
    return torch.stack([x.grad for x in xs])


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize(("outer", "inner"), list(itertools.product(WRAPPERS, repeat=2)))
def test_one_layer_in_two_checkpoints_inside_another(name, outer, inner):
    def run(outer, inner):
        layer = LAYERS[name]()

        def call_twice(x):
            return inner(layer, 3 * inner(layer, x.sin()).sin()).sin()

        return layer, compute_input_gradients(layer, lambda x: outer(call_twice, x))

    layer, actual = run(WRAPPERS[outer], WRAPPERS[inner])
    twin, expected = run(WRAPPERS["none"], WRAPPERS["none"])
    assert_close(actual, expected)
    assert_same_state(layer, twin)


@pytest.mark.parametrize(("outer", "inner"), list(itertools.product(WRAPPERS, repeat=2)))
def test_a_first_block_that_opens_in_the_middle_of_a_checkpoint(outer, inner):
    def run(outer, inner):
        layer = LAYERS["masked"]()

        def call_twice(x):
            x = 3 * inner(layer, x).sin()
            with syncnorm.masked(layer, MASK):
                return inner(layer, x)

        return compute_input_gradients(layer, lambda x: outer(call_twice, x), (None, ~MASK))

    assert_close(run(WRAPPERS[outer], WRAPPERS[inner]), run(WRAPPERS["none"], WRAPPERS["none"]))


@pytest.mark.parametrize("name", LAYERS)
def test_checkpoints_of_other_kinds(name):
    layer, hooked, twin = (nn.Sequential(LAYERS[name](), nn.Tanh()) for _ in range(3))
    expected = compute_input_gradients(twin, twin)
    assert_close(compute_input_gradients(layer, lambda x: OwnCheckpoint.apply(layer, x)), expected)
    assert_close(compute_input_gradients(hooked, checkpoint_by_hooks(hooked)), expected)


@pytest.mark.parametrize("name", LAYERS)
def test_a_checkpoint_that_cannot_be_recognized_raises(name):
    layer = LAYERS[name]()
    with syncnorm.masked(layer, MASK):
        y = CheckpointWithoutContext.apply(layer, X.clone().requires_grad_())
    before = copy.deepcopy(layer)
    with pytest.raises(syncnorm.SyncNormError, match="not on record"):
        y.sum().backward()
    assert_same_state(layer, before)


@pytest.mark.parametrize("tool", [syncnorm.accumulating, syncnorm.monitor])
@pytest.mark.parametrize("affine", [True, False])
def test_a_tool_gives_forward_another_implementation_than_its_recomputation(tool, affine):
    def compute_gradients(wrapper):
        layer = syncnorm.SyncBatchRenorm(3, affine=affine).double()
        x = X.clone().requires_grad_()
        with tool(layer):
            y = WRAPPERS[wrapper](layer, x)
        return torch.autograd.grad(y.sin().sum(), [x, *layer.parameters()])

    torch.testing.assert_close(compute_gradients("non-reentrant"), compute_gradients("none"))


def test_a_backward_through_what_precedes_the_layer():
    layer, x = LAYERS["renorm"](), X.clone().requires_grad_()
    early, _ = checkpoint(lambda x: (x.sin(), layer(x).sin()), x, use_reentrant=False)
    assert_close(*torch.autograd.grad(early.sum(), x), X.cos())


@pytest.mark.parametrize("wrapper", ["reentrant", "non-reentrant"])
def test_around_data_parallel(wrapper):
    layer, twin = LAYERS["masked"](), LAYERS["masked"]()
    model = nn.Sequential(syncnorm.DataParallel(layer, ["cpu"] * 2), nn.Softsign())
    expected = compute_input_gradients(twin, nn.Sequential(twin, nn.Softsign()))
    assert_close(compute_input_gradients(model, lambda x: WRAPPERS[wrapper](model, x)), expected)


@pytest.mark.parametrize("wrapper", ["reentrant", "non-reentrant"])
def test_a_mask_is_kept_as_long_as_the_graph(wrapper):
    layer = LAYERS["masked"]()
    with syncnorm.masked(layer, MASK):
        y = WRAPPERS[wrapper](layer, X.clone().requires_grad_())
    ((call,),) = [each[True].values for each in layer._sync_context.records.calls._calls.values()]
    kept = weakref.ref(call.mask)
    del call
    assert kept() is not None
    del y
    gc.collect()
    assert kept() is None


@pytest.mark.parametrize("wrapper", ["reentrant", "non-reentrant"])
@pytest.mark.parametrize("options", [{}, {"ghost_batch": 2}])
def test_ranks_that_recompute_different_forwards_are_desynchronized(wrapper, options):
    def run_rank(rank, group):
        layer = syncnorm.SyncBatchNorm(3, process_group=group, **options).double()
        outputs = [WRAPPERS[wrapper](layer, (X + step).requires_grad_()) for step in range(3)]
        outputs[2].sin().sum().backward()
        outputs[rank].sin().sum().backward()

    for outcome in collect_thread_outcomes(2, run_rank):
        assert isinstance(outcome, syncnorm.SyncNormError)
        assert "different forward calls" in str(outcome)


CHECKPOINTS = {**WRAPPERS, "own": OwnCheckpoint.apply}


@pytest.mark.parametrize("wrapper", ["reentrant", "non-reentrant", "own"])
@pytest.mark.parametrize("local_in_forward", [True, False])
def test_a_recomputation_is_local_only_if_its_forward_was(wrapper, local_in_forward):
    def run_rank(rank, group, wrapper):
        layer = syncnorm.SyncBatchNorm(3, process_group=group).double()
        x = X.chunk(2)[rank].clone().requires_grad_()
        blocks = [syncnorm.local(layer), contextlib.nullcontext()]
        with blocks[not local_in_forward]:
            y = CHECKPOINTS[wrapper](lambda x: layer(x).sin(), x)
        with blocks[local_in_forward]:
            y.sum().backward()
        return x.grad

    actual, expected = (
        run_on_threads(2, lambda *place, w=w: run_rank(*place, w)) for w in (wrapper, "none")
    )
    assert_close(torch.cat(actual), torch.cat(expected))


@pytest.mark.parametrize("wrapper", ["reentrant", "non-reentrant", "own"])
def test_a_mask_that_is_refilled_before_backward(wrapper):
    layer, mask, x = LAYERS["masked"](), MASK.clone(), X.clone().requires_grad_()
    with syncnorm.masked(layer, mask):
        y = CHECKPOINTS[wrapper](lambda x: layer(x).sin(), x)
    mask.logical_not_()
    y.sum().backward()
    assert_close(x.grad, *torch.autograd.grad(layer(x, MASK).sin().sum(), x))


@pytest.mark.parametrize(("wrapper", "count"), [("reentrant", 2), ("non-reentrant", 2), ("own", 3)])
def test_a_known_checkpoint_exchanges_nothing_when_it_recomputes(wrapper, count):
    def run_rank(rank, group):
        layer = syncnorm.SyncBatchNorm(3, process_group=group).double()
        x = X.chunk(2)[rank].clone().requires_grad_()
        CHECKPOINTS[wrapper](layer, x).sin().sum().backward()
        return group.sequence_number

    assert run_on_threads(2, run_rank) == [count, count]


def test_a_function_whose_backward_calls_the_layer_on_other_data():
    class Equilibrium(OwnCheckpoint):
        @staticmethod
        def forward(ctx, function, x):
            ctx.function, ctx.x = function, x.sin().requires_grad_()
            return function(x)

    layer, x, other = LAYERS["masked"](), X.clone().requires_grad_(), X.sin().requires_grad_()
    Equilibrium.apply(layer, x).backward(X.cos())
    assert_close(x.grad, *torch.autograd.grad(layer(other), other, X.cos()))


def test_a_recomputation_on_another_shape_raises():
    layer, rows = LAYERS["masked"](), iter([4, 3])
    y = WRAPPERS["reentrant"](lambda x: layer(x[: next(rows)]).sum(), X.clone().requires_grad_())
    with pytest.raises(syncnorm.SyncNormError, match=r"on shape \(3, 3, 6\), not \(4, 3, 6\)"):
        y.backward()


@pytest.mark.parametrize("wrapper", ["reentrant", "non-reentrant"])
@pytest.mark.parametrize("grad_enabled", [False, True])
def test_a_call_that_only_the_first_run_makes(wrapper, grad_enabled):
    layer = syncnorm.SyncBatchNorm(3, affine=False).double()
    x, runs = X.clone().requires_grad_(), itertools.count()

    def initialize_once(x):
        if not next(runs):
            with torch.set_grad_enabled(grad_enabled):
                layer(3 * x.detach() + 1)
        return layer(x).sin()

    WRAPPERS[wrapper](initialize_once, x).sum().backward()
    assert_close(x.grad, *torch.autograd.grad(layer(x).sin().sum(), x))
