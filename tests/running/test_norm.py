import copy
import functools
import io
import math
import operator

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import syncnorm
from syncnorm import RunningMoments, RunningNorm, SyncNormError
from syncnorm.running import storage as running_storage
from tests.running.checks import assert_summarizes
from tests.support.oracle import DTYPES, assert_close, create_random_tensor

X = create_random_tensor(12, 3) * 3 + 2


def compute_expected(x, seen, eps=1e-8, center=True):
    x, seen = x.double(), seen.double()
    return (x - seen.mean(0) * center) / (seen.var(0, correction=0) + eps).sqrt()


def create_trained_norm(**options):
    norm = RunningNorm(3, **options)
    norm(X)
    return norm.eval()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("center", [True, False])
def test_output_and_inverse(dtype, center):
    x, norm = X.to(dtype), RunningNorm(3, eps=0.1, center=center).to(dtype)
    y = norm(x)
    assert y.dtype == norm.inverse(y).dtype == dtype
    assert_close(y, compute_expected(x, x, 0.1, center))
    assert_close(norm.inverse(y), x, scale=4)
    assert_summarizes(norm.moments, x)


def test_clipping_and_masks():
    mask = torch.arange(12) % 3 > 0
    y = RunningNorm(3, clip=1)(torch.where(mask[:, None], X, math.nan), mask.long())
    assert_close(y, compute_expected(X, X[mask]).clamp(-1, 1) * mask[:, None])


def test_large_mean_loses_no_precision():
    x = (create_random_tensor(50, 3) + 1e4).float()
    torch.testing.assert_close(
        RunningNorm(3)(x).double(), compute_expected(x, x), rtol=0, atol=1e-6
    )
    y = RunningNorm(eps=0)(torch.tensor([2**40 + 1, 2**40 + 3]))
    assert y.dtype == torch.float32 and y.tolist() == [-1, 1]


def test_no_samples_and_zero_variance():
    assert torch.equal(RunningNorm(3, eps=0).eval()(X), X)
    assert RunningNorm(3)(X[:0]).shape == (0, 3)
    assert RunningNorm(eps=0)(torch.full((5,), 0.1)).tolist() == [0] * 5


def test_moments_are_constants_even_after_inference_mode():
    norm, x = RunningNorm(3), X.clone().requires_grad_()
    with torch.inference_mode():
        norm(X)
    y = norm.eval()(x) + norm.inverse(x)
    norm.train()(X * 9)
    y.sum().backward()
    std = (X.var(0, correction=0) + 1e-8).sqrt()
    assert_close(x.grad, (1 / std + std).expand_as(x))


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_counts_once(reentrant):
    norm = RunningNorm(3)
    checkpoint(norm, X.clone().requires_grad_(), use_reentrant=reentrant).sum().backward()
    assert_summarizes(norm.moments, X)


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("training", [True, False])
def test_checkpoint_recomputes_with_the_moments_of_its_forward(reentrant, training):
    def compute_gradients(call):
        norm, inputs = (
            create_trained_norm().train(training),
            [(X * n).requires_grad_() for n in (2, 9)],
        )
        outputs = [call(lambda x: norm(norm(x).sin()).square(), x) for x in inputs]
        norm.moments.update(X * 50)
        sum(outputs).sum().backward()
        return [x.grad for x in inputs], norm.moments.to_dict()

    actual = compute_gradients(functools.partial(checkpoint, use_reentrant=reentrant))
    torch.testing.assert_close(actual, compute_gradients(operator.call), rtol=1e-12, atol=0)


@pytest.mark.parametrize("training", [True, False])
def test_bad_calls(training):
    model = nn.Sequential(RunningNorm(3)).train(training)
    with pytest.raises(ValueError, match=r"'0.moments'.*\(12, 1\)"):
        model(X[:, :1])
    with pytest.raises(ValueError, match="mask of shape"):
        model[0](X, torch.ones(12, 3, dtype=torch.bool))
    with pytest.raises(TypeError, match="got list"):
        model(X.tolist())
    assert model[0].moments.count == 0


BAD_OPTIONS = {
    "eps": [-1, math.nan, math.inf, None, "1e-8", 10**400],
    "clip": [0, -5, (-5, 5), math.nan, "5", False, torch.ones(3)],
    "feature_dim": [1.0, "1", True, (0, 1), 99],
    "half_life": ["9", (1, 2), math.inf],
}


@pytest.mark.parametrize("name", BAD_OPTIONS)
def test_bad_options(name):
    for value in BAD_OPTIONS[name]:
        with pytest.raises(ValueError, match=f"{name} must be"):
            RunningNorm(3, **{name: value})


@pytest.mark.parametrize("value", ["false", "", None, 2, [True]])
def test_flags_must_be_boolean(value):
    moments = RunningMoments(3)
    for name, function in [
        *((name, functools.partial(RunningNorm, 3)) for name in ("center", "sync", "per_feature")),
        ("sync", functools.partial(moments.update, X)),
        ("per_rank", functools.partial(moments.merge, create_trained_norm().moments)),
    ]:
        with pytest.raises(TypeError, match=f"{name} must be True or False"):
            function(**{name: value})
    assert moments.count == moments.unsent == 0


@pytest.mark.parametrize("is_scripted", [False, pytest.param(True, marks=pytest.mark.torchscript)])
def test_image_statistics_in_the_shape_that_other_libraries_store(is_scripted):
    mean, std = create_random_tensor(3, 1, 1), create_random_tensor(3, 1, 1, seed=1).abs() + 1
    stored = RunningMoments.from_dict({"mean": mean.tolist(), "std": std.tolist(), "count": [9]})
    images, mask = create_random_tensor(4, 3, 5, 6), torch.arange(4) != 1
    broadcasting, by_dimension = (
        RunningNorm((3, 1, 1), eps=0),
        RunningNorm(3, eps=0, feature_dim=-3),
    )
    for norm in (broadcasting, by_dimension):
        norm.moments.load_state_dict(stored.state_dict())
        module = torch.jit.script(norm.eval()) if is_scripted else norm.eval()
        assert_close(module(images), (images - mean) / std)
        assert_close(module.inverse(module(images[0])), images[0])
        norm.moments.reset_parameters()
    y = broadcasting.train()(images, mask)
    pixels = images[mask].movedim(1, -1).reshape(-1, 3)
    assert_summarizes(broadcasting.moments, pixels[..., None, None])
    assert_close(y[mask].movedim(1, -1).reshape(-1, 3), compute_expected(pixels, pixels, eps=0))
    assert not y[1].any()
    with pytest.raises(ValueError, match=r"are \(3, 1, 1\)"):
        broadcasting(images.movedim(1, -1))
    with pytest.raises(ValueError, match=r"are \(1,\)"):
        RunningNorm(1)(X)


def test_options_may_be_numpy_or_torch_scalars():
    norm = RunningNorm(3, eps=np.float32(0.5), clip=torch.tensor(1), center=np.True_, sync=1)
    assert_close(norm(X), compute_expected(X, X, 0.5).clamp(-1, 1))


@pytest.mark.parametrize(
    ("dtype", "result"),
    [("float32",) * 2, ("float64",) * 2, ("float16",) * 2, ("uint8", "float32"), (">f8", "f8")],
)
def test_numpy_in_and_out(dtype, result):
    x, norm, mask = (X.numpy() + 20).astype(dtype)[::-1], RunningNorm(3), np.arange(12) != 4
    x.flags.writeable = False
    y, exact = norm(x, mask), torch.from_numpy(x.astype(float))
    assert type(y) is np.ndarray and y.dtype == result
    expected = compute_expected(exact, exact[mask]) * torch.from_numpy(mask)[:, None]
    assert_close(torch.from_numpy(y), expected)
    back = norm.inverse(y)
    assert type(back) is np.ndarray and back.dtype == result
    assert_close(torch.from_numpy(back[mask]), exact[mask], scale=4)


def test_numpy_scalar():
    norm = RunningNorm(eps=0)
    assert [norm(np.float32(value)).item() for value in (1, 3)] == [0, 1]


@pytest.mark.parametrize(("shape", "feature_dim"), [(3, 1), (3, -3), ((3, 4), 1), (2, 0)])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_feature_dimension(shape, feature_dim, layout):
    x = (create_random_tensor(2, 3, 4, 5) + 2).contiguous(memory_format=layout)
    norm = RunningNorm(shape, feature_dim=feature_dim)
    start = feature_dim % 4
    dims = tuple(range(start, start + len(norm.moments.shape)))
    last = tuple(range(-len(dims), 0))
    samples = x.movedim(dims, last)
    mask = create_random_tensor(*samples.shape[: -len(dims)], seed=1) > -0.5
    y = norm(x, mask)
    assert_summarizes(norm.moments, samples[mask])
    assert_close(y.movedim(dims, last)[mask], compute_expected(samples[mask], samples[mask]))
    assert not y.movedim(dims, last)[~mask].any()
    assert norm.eval()(x).stride() == x.stride()
    assert_close(norm.inverse(norm(x)), x)


def test_missing_value_stays_missing_and_affects_no_other():
    x = X.clone()
    x[0, 1] = math.nan
    y = RunningNorm(3, per_feature=True)(x)
    assert y.isnan().nonzero().tolist() == [[0, 1]]
    assert_close(y[:, ::2], compute_expected(X, X)[:, ::2])
    assert_close(y[1:, 1], compute_expected(X[1:, 1], X[1:, 1]))


@pytest.mark.parametrize("strict", [True, False])
def test_export_in_eval_mode(strict):
    norm, x = create_trained_norm(clip=1.5), X.float()
    program = torch.export.export(
        norm, (x,), dynamic_shapes=({0: torch.export.Dim("batch")},), strict=strict
    )
    assert "syncnorm" not in str(program.graph)
    assert torch.equal(program.module()(x[:5] * 2), norm(x[:5] * 2))


@pytest.mark.filterwarnings("ignore:The given buffer is not writable")
def test_exported_program_saves():
    norm, file = create_trained_norm(), io.BytesIO()
    torch.export.save(torch.export.export(norm, (X,)), file)
    assert torch.equal(torch.export.load(io.BytesIO(file.getvalue())).module()(X), norm(X))


def test_export_in_train_mode_raises():
    with pytest.raises(SyncNormError, match="eval mode"):
        torch.export.export(RunningNorm(3), (X,), strict=False)


@pytest.mark.torchscript
def test_jit_trace():
    model = nn.Sequential(create_trained_norm())
    assert torch.equal(torch.jit.trace(model, X)(X[:2]), model(X[:2]))


def test_symbolic_trace_keeps_updates():
    model = nn.Sequential(create_trained_norm())
    torch.fx.symbolic_trace(model).train()(X)
    assert model[0].moments.count == 24


def test_compiled_matches_eager_and_does_not_recompile():
    eager, norm = RunningNorm(3), RunningNorm(3)
    compiled = torch.compile(norm, backend="eager")
    for step in range(4):
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            assert torch.equal(compiled(X + step), eager(X + step))
    assert norm.moments.to_dict() == eager.moments.to_dict()
    whole = torch.compile(nn.Sequential(norm).eval(), backend="eager", fullgraph=True)
    for _ in range(2):
        assert torch.equal(whole(X), norm(X))
        norm.moments.update(X * 5)


def test_compiled_backward_uses_the_moments_of_its_own_forward():
    norm, x = RunningNorm(3), X.clone().requires_grad_()
    compiled = torch.compile(norm, backend="aot_eager")
    y = compiled(x)
    compiled(x * 9)
    y.sum().backward()
    assert_close(x.grad, (1 / (X.var(0, correction=0) + 1e-8).sqrt()).expand_as(x))


def test_data_parallel_loses_no_update():
    norm, twin = create_trained_norm().train(), create_trained_norm().train()
    assert_close(syncnorm.DataParallel(nn.Sequential(norm), ["cpu", "cpu"])(X + 1), twin(X + 1))
    assert norm.moments.to_dict() == twin.moments.to_dict()
    with pytest.raises(SyncNormError, match="replica"):  # of `torch.nn.DataParallel`
        norm.moments._replicate_for_data_parallel().update(X)


@pytest.mark.parametrize(
    "cast", [nn.Module.half, nn.Module.bfloat16, nn.Module.float, lambda m: m.type(torch.int8)]
)
def test_casts_round_nothing(cast):
    norm = create_trained_norm()
    before = norm.moments.to_dict()
    moments = cast(norm).moments
    assert moments.to_dict() == before and moments.mean.tolist() == before["mean"]
    assert moments.mean.dtype == moments.var.dtype == moments.std.dtype == torch.float64


def test_narrow_module_keeps_moving():
    norm = RunningNorm(half_life=500).bfloat16()
    norm(torch.zeros(8, dtype=torch.bfloat16))
    for _ in range(1000):
        norm.moments.update(torch.full((8,), 100, dtype=torch.bfloat16))
    assert 99.99 < norm.moments.mean < 100


def test_built_on_meta():
    with torch.device("meta"):
        norm = RunningNorm(3)
    assert norm.moments.mean.is_meta and norm(X.to("meta")).is_meta
    norm.load_state_dict(norm.state_dict())
    assigned = copy.deepcopy(norm)
    assigned.load_state_dict(create_trained_norm().state_dict(), assign=True)
    assert_summarizes(assigned.moments, X)
    assert norm.to_empty(device="cpu").moments.var.tolist() == [1, 1, 1]
    assert_close(norm(X), compute_expected(X, X))


def test_moves_keep_history_and_unsent_samples():
    moments = RunningMoments(3)
    moments.update(X[:5])
    moments.update(X[5:], sync=False)
    assert moments.to("meta").std.is_meta
    moments.to_empty(device="cpu").sync()
    assert_summarizes(moments, X)


def test_device_without_float64(monkeypatch):
    """The meta device plays one."""
    monkeypatch.setattr(running_storage, "get_float64_device", lambda device: torch.device("cpu"))
    norm = create_trained_norm().to("meta")
    assert_summarizes(norm.moments, X)
    y = norm(X.float().to("meta"))
    assert y.is_meta and y.dtype == torch.float32


@pytest.mark.parametrize("kernels", ["numba", "reference"])
def test_changed_defaults(kernels, monkeypatch):
    monkeypatch.setenv("SYNCNORM_KERNELS", kernels)
    norm = RunningNorm(3)
    torch.set_default_dtype(torch.float16)
    try:
        with torch.device("meta"):
            norm.moments.update(X[:4].tolist(), mask=[1] * 4)
            y = norm(X[4:])
            state = norm.moments.state_dict()
    finally:
        torch.set_default_dtype(torch.float32)
    assert_close(y, compute_expected(X[4:], X))
    assert_summarizes(RunningMoments.from_dict(state), X)
