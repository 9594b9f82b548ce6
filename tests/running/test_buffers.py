"""Running moments under tools that load, copy, average, broadcast or cast buffers."""

import copy
import io
import math
import pickle
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    set_model_state_dict,
)
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import syncnorm
from syncnorm import RunningMoments, RunningNorm, SyncNormError
from tests.running.checks import assert_summarizes
from tests.support.oracle import assert_close, create_random_tensor

X = (create_random_tensor(8, 3) * 3 + 100).float()


def create_policy(seen=None, **options):
    torch.manual_seed(0)
    model = nn.Sequential(RunningNorm(3, **options), nn.Linear(3, 2))
    if seen is not None:
        model(seen)
    return model


def assert_has_seen(model, x=X):
    assert_summarizes(model[0].moments, x)
    normalized = (x.double() - x.double().mean(0)) / (x.double().var(0, correction=0) + 1e-8).sqrt()
    assert_close(model.eval()[0](x), normalized)


def get_addresses(module):
    return [buffer.data_ptr() for buffer in module.buffers()]


def cast_like_fsdp(module, dtype):
    for buffer in module.buffers():
        buffer.data = buffer.to(dtype)


@pytest.mark.parametrize("per_feature", [False, True])
def test_state_dict_is_the_buffers(per_feature):
    norm = create_policy(X, per_feature=per_feature)[0]
    state = norm.state_dict(keep_vars=True)
    assert list(state) == [name for name, _ in norm.named_buffers()]
    assert all(norm.get_buffer(name) is tensor for name, tensor in state.items())


def test_addresses_outlast_updates_loads_and_casts():
    model = create_policy()
    before, other = get_addresses(model), create_policy(X).state_dict()
    model(X * 2)
    model[0].moments.update(X.tolist(), sync=False)
    model[0].sync()
    model[0].moments.reset_parameters()
    model.load_state_dict(other)
    model.load_state_dict(copy.deepcopy(other), assign=True)
    model.half().float().cpu()
    cast_like_fsdp(model, torch.bfloat16)
    assert_has_seen(model)
    assert get_addresses(model) == before


@pytest.mark.filterwarnings("ignore:.*TypedStorage")
def test_distributed_checkpoint(ranks, tmp_path):
    def run_on_rank(rank):
        model = torch.compile(create_policy(X.split([3, 5])[rank]), backend="eager")
        state = get_model_state_dict(model)
        dcp.save(state, checkpoint_id=tmp_path)

        compiled = torch.compile(create_policy(), backend="eager")
        loaded = get_model_state_dict(compiled)
        dcp.load(loaded, checkpoint_id=tmp_path)
        set_model_state_dict(compiled, loaded)
        assert_has_seen(compiled._orig_mod)

        for strict in (True, False):
            fresh = create_policy()
            options = StateDictOptions(
                full_state_dict=True, broadcast_from_rank0=True, strict=strict
            )
            set_model_state_dict(fresh, {} if rank else dict(state), options=options)
            assert_has_seen(fresh)
            fresh.train()(X)  # the ranks hold the same bits

    ranks.run(2, run_on_rank)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_transformers(tmp_path, dtype):
    from transformers import PretrainedConfig, PreTrainedModel

    class Config(PretrainedConfig):
        model_type = "policy"

    class Policy(PreTrainedModel):
        config_class = Config

        def __init__(self, config):
            super().__init__(config)
            self.body = create_policy()
            self.post_init()

    model = Policy(Config())
    model.body(X)
    model.save_pretrained(tmp_path)
    loaded = Policy.from_pretrained(tmp_path, dtype=dtype).body
    cast_like_fsdp(loaded[0], torch.bfloat16)
    assert_has_seen(loaded)
    loaded[0].train()(X + 1)
    assert_has_seen(loaded, torch.cat([X, X + 1]))

    model.save_pretrained(tmp_path, state_dict=model.body[1].state_dict(prefix="body.1."))
    without_moments = Policy.from_pretrained(tmp_path, dtype=dtype).body
    assert_close(without_moments[0].eval()(X), X.double())
    assert without_moments[0].moments.to_dict() == RunningMoments(3).to_dict()


@pytest.mark.parametrize("how", ["copy_", "data.copy_", "data", "setattr", "table"])
def test_code_that_copies_buffers(how):
    source, target = create_policy(X), create_policy(X * 5)
    for name, new in source[0].moments.named_buffers():
        moments, old = target[0].moments, target[0].moments.get_buffer(name)
        if how == "copy_":
            old.copy_(new)
        elif how == "data.copy_":
            old.data.copy_(new)
        elif how == "data":
            old.data = new.clone()
        elif how == "setattr":
            setattr(moments, name, new.clone())
        else:
            moments._buffers[name] = new.clone()
    assert_has_seen(target)
    target.train()(X + 1)
    assert_has_seen(target, torch.cat([X, X + 1]))
    assert_has_seen(source)


def create_averagers():
    from timm.utils import ModelEma, ModelEmaV2, ModelEmaV3

    def wrap_torch_averager(**options):
        def create_averager(model):
            average = AveragedModel(model, **options)
            return average.module, average.update_parameters

        return create_averager

    def wrap_timm_averager(kind, attribute):
        def create_averager(model):
            average = kind(model, decay=0.9)
            return getattr(average, attribute), average.update

        return create_averager

    return {
        "copied": wrap_torch_averager(),
        "swa": wrap_torch_averager(use_buffers=True),
        "ema": wrap_torch_averager(use_buffers=True, multi_avg_fn=get_ema_multi_avg_fn(0.9)),
        "timm 1": wrap_timm_averager(ModelEma, "ema"),
        "timm 2": wrap_timm_averager(ModelEmaV2, "module"),
        "timm 3": wrap_timm_averager(ModelEmaV3, "module"),
    }


@pytest.mark.parametrize("name", ["copied", "swa", "ema", "timm 1", "timm 2", "timm 3"])
@pytest.mark.parametrize("count", [8, 2**24 + 1, 10**12 + 7])
def test_averaging_equal_moments_changes_nothing(name, count):
    model = create_policy()
    saved = {**create_policy(X)[0].moments.to_dict(), "count": count}
    model[0].moments.load_state_dict(RunningMoments.from_dict(saved).state_dict())
    average, update = create_averagers()[name](model)
    for _ in range(5):
        update(model)
        assert average[0].moments.count == count
    assert_close(average.eval()(X), model.eval()(X).double())


@pytest.mark.parametrize("name", ["copied", "swa", "ema", "timm 1", "timm 2", "timm 3"])
@pytest.mark.parametrize("unsent", [0, 3])
def test_average_follows_its_source(name, unsent):
    model = create_policy(X[:unsent], sync=False)
    average, update = create_averagers()[name](model)
    model(X[unsent:])
    model[0].sync()
    for _ in range(300 if name.startswith("timm") else 2):
        update(model)
    assert average[0].moments.count == 8 and average[0].moments.unsent == 0
    assert_close(average.eval()(X), model.eval()(X).double())


def test_counts_average_across_their_digits():
    first, second = (
        RunningMoments.from_dict({"count": n, "mean": 0, "var": 1}) for n in (255, 65537)
    )
    first.count_digits.lerp_(second.count_digits, 0.5)
    assert first.count == (255 + 65537) // 2


@pytest.mark.parametrize("old_keys", [False, True])
def test_state_dict_of_numpy_arrays(old_keys):
    saved = {**create_policy(X)[0].moments.to_dict(), "skipped": 2}
    state = RunningMoments.from_dict(saved).state_dict()
    if old_keys:
        keys = "count", "skipped", "mean", "var"
        state = {k: torch.tensor(saved[k], dtype=float if k in keys[2:] else int) for k in keys}
    arrays, moments = {key: value.numpy() for key, value in state.items()}, RunningMoments(3)
    moments.load_state_dict(arrays)
    assert moments.to_dict() == RunningMoments.from_dict(arrays).to_dict() == saved


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_narrowed_state_dict_keeps_its_count(dtype):
    source = RunningMoments.from_dict({"count": 2**62 + 255, "mean": 1, "var": 2})
    target = RunningMoments()
    target.load_state_dict({k: v.to(dtype) for k, v in source.state_dict().items()}, assign=True)
    assert target.to_dict() == source.to_dict() and target.running_mean.dtype == torch.float64


USES = {
    "forward": lambda model: model.eval()[0](X),
    "compiled": lambda model: torch.compile(model[0].eval(), backend="eager")(X),
    "update": lambda model: model[0].sync(),
    "state dict": lambda model: model.state_dict(),
    "pickle": lambda model: torch.save(model, io.BytesIO()),
    "copy": copy.deepcopy,
    "move": lambda model: model.cpu(),
}


@pytest.mark.parametrize("use", USES)
def test_cast_of_the_buffers_themselves_is_undone(use):
    model = create_policy(X)
    before = copy.deepcopy(model[0].state_dict())
    for dtypes in ([torch.bfloat16], [torch.float32], [torch.float16, torch.float64]):
        if use == "compiled" and len(dtypes) == 2:
            continue  # a graph sees float64 buffers, and nothing else
        for dtype in dtypes:
            cast_like_fsdp(model, dtype)
        USES[use](model)
        torch.testing.assert_close(dict(model[0].named_buffers()), dict(before), rtol=0, atol=0)


@pytest.mark.parametrize("use", USES)
def test_values_written_after_such_a_cast_are_an_error_until_a_load(use):
    model = create_policy(X)
    cast_like_fsdp(model, torch.bfloat16)
    model[0].moments.running_mean.add_(7)
    with pytest.raises(SyncNormError, match=r"'running_mean' was cast to torch\.bfloat16"):
        USES[use](model)
    model.load_state_dict(create_policy(X).state_dict())
    assert_has_seen(model)


@pytest.mark.filterwarnings("ignore")
def test_fsdp_with_narrow_buffers(ranks):
    def run_on_rank(rank):
        import warnings

        from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision

        warnings.simplefilter("ignore")  # it warns of running on the CPU
        inner = create_policy(X.split([3, 5])[rank])
        precision = MixedPrecision(buffer_dtype=torch.bfloat16)
        model = FullyShardedDataParallel(
            inner, mixed_precision=precision, device_id=torch.device("cpu")
        )
        model(X.split(4)[rank] + 1).sum().backward()
        assert_summarizes(inner[0].moments, torch.cat([X, X + 1]))
        assert_summarizes(RunningMoments.from_dict(model.state_dict()), torch.cat([X, X + 1]))

    ranks.run(2, run_on_rank)


def test_fully_shard_from_the_meta_device(ranks):
    saved = create_policy(X[:4]).state_dict()

    def run_on_rank(rank):
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        with torch.device("meta"):
            model = create_policy()
        precision = MixedPrecisionPolicy(torch.bfloat16, cast_forward_inputs=False)
        fully_shard(model[1], mp_policy=MixedPrecisionPolicy(torch.bfloat16))
        fully_shard(model, mp_policy=precision).to_empty(device="cpu")
        options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
        set_model_state_dict(model, {} if rank else dict(saved), options=options)
        model(X[4:].split([1, 3])[rank]).sum().backward()
        assert_summarizes(RunningMoments.from_dict(get_model_state_dict(model)), X)

    ranks.run(2, run_on_rank)


def test_bad_values_in_the_buffers_are_an_error():
    moments = RunningMoments(3)
    moments.running_var.fill_(math.nan)
    with pytest.raises(SyncNormError, match=r"its buffers.*not finite.*reset_parameters"):
        moments.update(X)
    with pytest.raises(SyncNormError, match=r"must be a tensor of shape \(3,\)"):
        moments.running_mean = torch.zeros(2, dtype=torch.float64)
    moments.reset_parameters()
    assert_summarizes(moments.update(X), X)
    assert_summarizes(moments, X)


def test_functional_call_uses_the_given_buffers_and_leaves_its_own():
    norm, other = create_policy(X)[0].eval(), create_policy(X * 2)[0].eval()
    before = get_addresses(norm)
    assert torch.equal(torch.func.functional_call(norm, dict(other.named_buffers()), X), other(X))
    stacked = torch.func.stack_module_state([norm, other])[1]
    both = torch.vmap(lambda buffers: torch.func.functional_call(norm, buffers, X))(stacked)
    assert torch.equal(both, torch.stack([norm(X), other(X)]))
    assert_summarizes(norm.moments, X)
    assert get_addresses(norm) == before


@pytest.mark.parametrize("shared", [False, True])
def test_another_process_shares_the_buffers_only_if_asked(shared):
    model = create_policy(X[:3]).share_memory() if shared else create_policy(X[:3])
    received = pickle.loads(ForkingPickler.dumps(model))
    model(X[3:])
    assert_has_seen(model)
    assert_has_seen(received, X if shared else X[:3])


def test_ddp_copies_a_state_that_rank_0_loaded_and_keeps_unsent_samples(ranks):
    saved = create_policy(X[:4]).state_dict()

    def run_on_rank(rank):
        model = create_policy(sync=False)
        if rank == 0:
            model.load_state_dict(saved)
        model(X[4 + rank])
        ddp = nn.parallel.DistributedDataParallel(model)
        ddp(X[6 + rank]).sum().backward()
        syncnorm.sync_moments(ddp)
        assert_has_seen(model)

    ranks.run(2, run_on_rank)


def test_ddp_does_not_overwrite_the_moments_of_a_subgroup(ranks):
    def run_on_rank(rank):
        group = [dist.new_group([0, 1]), dist.new_group([2])][rank // 2]
        model = syncnorm.convert(create_policy(), group)
        ddp = nn.parallel.DistributedDataParallel(model)
        average = AveragedModel(model, use_buffers=True)
        for step in X[:6].view(2, 3, 3):
            ddp(step[rank]).sum().backward()
        seen = X[[2, 5]] if rank == 2 else X[[0, 1, 3, 4]]
        with torch.no_grad():
            assert torch.equal(ddp.eval()(X), copy.deepcopy(model)(X))
        average.update_parameters(model)
        assert_has_seen(model, seen)
        assert_has_seen(average.module, seen)

    ranks.run(3, run_on_rank)


def test_on_accelerators(device_ranks):
    table = X.clone()
    table[0, 1] = math.nan

    def run_on_rank(rank, device):
        from tests import emulator

        model = create_policy().to(device)
        before, own = get_addresses(model), X.split([3, 5])[rank].to(device)
        ddp = nn.parallel.DistributedDataParallel(model)
        ddp(own[:2]).sum().backward()
        ddp(own[2:]).sum().backward()
        model.load_state_dict({k: v.cpu() for k, v in model.state_dict().items()})
        cast_like_fsdp(model, torch.bfloat16)
        assert model[0].moments.count == 8
        assert get_addresses(model) == before and {b.device for b in model.buffers()} == {device}
        assert_summarizes(copy.deepcopy(model[0]).moments.to_dict(), X)
        x = X.to(device)
        with emulator.count_calls() as counts:
            y = model.eval()[0](x)
        assert not counts.host_waits
        gaps = RunningMoments(3, per_feature=True, device=device)
        batch = gaps.update(table.split(4)[rank].to(device))
        assert batch.mean.device == gaps.count.device == device
        assert gaps.count.tolist() == [8, 7, 8]
        assert_has_seen(model.cpu())
        assert_close(y.cpu(), model[0](X).double())

    device_ranks.run(2, run_on_rank, env={"SYNCNORM_KERNELS": "aten"})
