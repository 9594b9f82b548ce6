"""Each private call that the library relies on, so that a change in PyTorch shows here first."""

from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import func, nn
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from syncnorm.torch_internals import autograd, compiler, ddp, modules, runtime, tensors


def test_in_backward():
    x, seen = torch.ones(1, requires_grad=True), []
    x.register_hook(lambda grad: seen.append(autograd.is_in_backward()))
    x.sum().backward()
    assert seen == [True] and not autograd.is_in_backward()


def test_dispatch_modes_and_transforms_are_detected():
    probes = [
        torch.no_grad()(autograd.is_backward_intercepted),
        autograd.is_func_transform_active,
        autograd.is_jit_tracing,
        autograd.is_forward_ad_active,
    ]
    seen = []

    def record_state(x):
        seen.append([int(probe()) for probe in (*probes, autograd.are_operators_intercepted)])
        return x.sum()

    x = torch.ones(1)
    record_state(x)
    with FlopCounterMode(display=False):
        record_state(x)
    func.grad(record_state)(x)
    with forward_ad.dual_level():
        record_state(x)
    assert seen == [[0] * 5, [1, 0, 0, 0, 1], [0, 1, 0, 0, 1], [0, 0, 0, 1, 1]]


@pytest.mark.torchscript
def test_jit_trace_is_detected():
    seen = []

    def record_state(x):
        seen.append((autograd.is_jit_tracing(), autograd.are_operators_intercepted()))
        return x.sum()

    torch.jit.trace(record_state, torch.ones(1), check_trace=False)
    assert seen == [(True, True)]


def test_has_memory():
    seen = []
    func.vmap(lambda x: seen.append(tensors.has_memory(x)) or x)(torch.ones(2, 2))
    assert seen == [False] and tensors.has_memory(nn.Parameter(torch.ones(1)))
    assert not tensors.has_memory(FakeTensorMode().from_tensor(torch.ones(1)))
    assert not tensors.has_memory(torch._efficientzerotensor(1))


def test_raw_apply():
    class Double(torch.autograd.Function):
        forward = backward = staticmethod(lambda ctx, x: 2 * x)

    x = torch.ones(1, requires_grad=True)
    autograd.get_raw_apply(Double)(x).backward()
    assert x.grad == 2


def test_environment_value(monkeypatch):
    values = [runtime.get_environment_value("SYNCNORM_TEST")]
    for text in "ab":
        monkeypatch.setenv("SYNCNORM_TEST", text)
        values.append(runtime.get_environment_value("SYNCNORM_TEST"))
    assert len(set(values)) == 3


def test_groups(ranks):
    def run_rank(rank):
        group = dist.new_group([0, 1], timeout=timedelta(seconds=77))
        assert runtime.get_default_group() is dist.group.WORLD
        assert list(runtime.get_live_groups()[group]) == [0, 1]
        assert runtime.get_group_timeout(group).seconds == 77
        assert runtime.get_group_backend(group, torch.device("cpu")).name() == "gloo"
        assert runtime.get_group_backend(group, torch.device("meta")) is None
        dist.barrier()
        dist.destroy_process_group(group)
        assert group not in runtime.get_live_groups()

    ranks.run(2, run_rank)
    assert runtime.get_default_group() is None


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_a_hook_makes_a_call_more_than_forward(kind):
    module = nn.ReLU()
    assert modules.is_call_only_forward(module)
    getattr(module, f"register_{kind}_hook")(print)
    assert not modules.is_call_only_forward(module)


def test_tables_of_a_module():
    layer = nn.BatchNorm1d(2)
    assert isinstance(layer, modules.BatchNormBase)
    assert modules.get_child_table(nn.Sequential(layer, layer)) == {"0": layer, "1": layer}
    replica = modules.create_shallow_replica(layer)
    parameters, buffers = modules.get_tensor_tables(replica)
    parameters["weight"] = buffers["running_var"] = other = torch.ones(2)
    for compiling in (False, True):
        weight, _, _, var, counter = modules.get_norm_tensors(replica, compiling)
        assert weight is var is other and counter is layer.num_batches_tracked
    assert layer.weight is not other and layer.running_var is not other
    assert replica.bias is layer.bias


def test_ddp_refusal_on_cpu():
    reject = getattr(nn.parallel.DistributedDataParallel, modules.DDP_REFUSAL_ON_CPU)
    wrapper = mock.Mock(device_type="cpu")
    reject(wrapper, nn.SyncBatchNorm(1))
    assert "only work with GPU" in str(wrapper.mock_calls)


def test_exporting():
    class Probe(nn.Module):
        def forward(self, x):
            return x + compiler.is_exporting()

    zero = torch.zeros(1)
    assert Probe()(zero) == torch.compile(Probe(), backend="eager", fullgraph=True)(zero) == 0
    assert torch.export.export(Probe(), (zero,)).module()(zero) == 1


@pytest.mark.filterwarnings("ignore:.*Profiler clears events")
def test_profiler_running():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]):
        assert runtime.is_profiler_running()
    assert not runtime.is_profiler_running()


def test_forward_hooks():
    module = nn.ReLU()
    module.register_forward_hook(print)
    assert modules.get_forward_hooks(module) == [print]


def test_a_constant_result_is_computed_while_tracing_and_sees_the_traced_frames():
    @compiler.assume_constant_result
    def get_callers():
        return " ".join(each.code.co_name for each in compiler.get_traced_frames())

    def inner():
        return get_callers()

    def outer(x):
        return x + 1, inner()

    assert torch.compile(outer, backend="eager", fullgraph=True)(torch.ones(1))[1] == "inner outer"
    assert compiler.get_traced_frames() == []


def test_storage_references_count_tensors_and_python_names():
    storage = torch.ones(3).untyped_storage()
    alone = runtime.count_storage_references(storage)
    tensor = torch.empty(0).set_(storage)
    assert runtime.count_storage_references(storage)[0] == alone[0] + 1
    del tensor
    names = [storage]
    assert runtime.count_storage_references(storage) == (alone[0], alone[1] + len(names))


@pytest.mark.parametrize("method", ["detach", "untyped_storage"])
def test_storage_references_include_aliases_of_a_tensor(method):
    tensor = torch.empty(1)
    storage = tensor.untyped_storage()
    initial_counts = runtime.count_storage_references(storage)
    alias = getattr(tensor, method)()
    assert runtime.count_storage_references(storage) != initial_counts
    del alias
    assert runtime.count_storage_references(storage) == initial_counts


def test_running_ddp_and_its_ignored_buffers(ranks):
    def run_rank(rank):
        model, seen = nn.BatchNorm1d(2), []
        model.register_forward_hook(lambda *_: seen.append(ddp.is_training_under_ddp()))
        wrapper = nn.parallel.DistributedDataParallel(model)
        ddp.get_ignored_names(wrapper).add("running_mean")
        ddp.relist_buffers(wrapper)
        model.running_mean.fill_(rank)
        model.running_var.fill_(rank + 1)
        collective_count = runtime.count_collectives(dist.group.WORLD)
        wrapper.eval()(torch.ones(2, 2))
        assert runtime.count_collectives(dist.group.WORLD) > collective_count
        assert seen == [True] and not ddp.is_training_under_ddp()
        return model.running_mean[0].item(), model.running_var[0].item()

    assert ranks.run(2, run_rank) == [(0, 1), (1, 1)]


def test_a_metadata_guard_notices_all_that_a_kernel_depends_on():
    x = torch.ones(2, 3)
    guard = tensors.create_metadata_guard(x)
    assert guard(x.clone())
    others = [x[:1], x.double(), x.to("meta"), x.T.contiguous().T, x.to_sparse(), x.tolist()]
    others += [torch._neg_view(x), torch._efficientzerotensor(2, 3), torch.nn.Parameter(x, False)]
    assert not any(map(guard, others))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_recomputation_names_the_checkpoint_that_was_open(reentrant):
    seen = []

    def function(x):
        with torch.autograd.graph.save_on_cpu():
            assert autograd.is_near_checkpoint()
            seen.append((autograd.get_open_checkpoints(), autograd.get_recomputation()))
        return x.sin()

    y = checkpoint(function, torch.ones(1, requires_grad=True), use_reentrant=reentrant)
    y.backward(retain_graph=True)
    y.backward()
    ((opened,), original), (inside, first), (_, second) = seen
    assert not autograd.is_near_checkpoint()
    assert original is None and inside == [] and autograd.get_open_checkpoints() == []
    assert first.checkpoint is second.checkpoint is opened and first.run != second.run


def test_an_untraced_property_is_evaluated_for_each_call_of_one_graph():
    values = {}

    class Holder:
        value = compiler.create_untraced_property(lambda holder: values[holder])

    add = torch.compile(lambda x, holder: x + holder.value, backend="eager", fullgraph=True)
    with torch._dynamo.config.patch(recompile_limit=1):
        for holder, number in zip([Holder(), Holder()] * 2, range(4), strict=True):
            values[holder] = torch.full((2,), float(number))
            assert add(torch.ones(2), holder).tolist() == [number + 1] * 2


def test_the_functional_all_gather_and_static_addresses(ranks):
    def run_rank(rank):
        local = torch.full((2,), float(rank))
        compiler.mark_static_address(local)
        assert local._dynamo_static_input_type == "unguarded"
        name = torch.distributed.group.WORLD.group_name
        return compiler.functional_all_gather(local, 2, name).tolist()

    assert ranks.run(2, run_rank) == [[0, 0, 1, 1]] * 2


def test_compiled_module():
    module = nn.ReLU()
    assert modules.get_compiled_module(torch.compile(module, backend="eager")) is module
    assert modules.get_compiled_module(nn.Sequential(module)) is None
