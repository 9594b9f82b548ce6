"""The Triton kernels pass a self-test on each device, and a rank on which they fail uses `aten`."""

import contextlib
import logging
import sys
import tempfile
import threading
import warnings
from unittest import mock

import pytest
import torch

import syncnorm
from syncnorm import errors
from syncnorm.backends import selection
from syncnorm.diagnostics.verify.randomness import hash_non_torch_state
from tests import emulator
from tests.support.norms import NormCase
from tests.support.oracle import create_random_tensor

KERNEL_NAMES = ["reduce_moments", "normalize", "reduce_gradients", "compute_input_gradient"]


def create_case(channel_count=8):
    """The default case needs the same variants as the self-test, so it compiles no others."""
    layer = syncnorm.SyncBatchNorm(channel_count, activation="relu")
    return NormCase(layer, create_random_tensor(9, channel_count, dtype=torch.float32), 0, (4, 5))


def run_step(layer, x):
    return torch.autograd.grad(layer(x), x, x.detach())[0]


def clear_launch_caches():
    from syncnorm.backends.triton import launches

    for name, function in vars(launches).items():
        if name.startswith("prepare_") or name == "_get_binary":
            function.cache_clear()


@contextlib.contextmanager
def simulate_new_process():
    """No device has run the self-test, and no kernel is loaded. Yields the block's warnings."""
    from syncnorm.backends.triton import backend

    with contextlib.ExitStack() as stack:
        for table in (backend._self_test_errors, selection._chosen, errors._warned):
            stack.enter_context(mock.patch.dict(table, clear=True))
        stack.enter_context(mock.patch.object(selection, "_triton_failures", []))
        clear_launch_caches()
        stack.callback(clear_launch_caches)
        caught = stack.enter_context(warnings.catch_warnings(record=True))
        warnings.simplefilter("always")
        yield caught


def disable_launches(kernel_name):
    """The kernel is compiled, but its launches have no effect."""
    from syncnorm.torch_internals.triton import Binary

    bind_grid = Binary.bind_grid

    def bind_unless_disabled(binary, *grid):
        return mock.Mock() if binary.compiled.name == kernel_name else bind_grid(binary, *grid)

    return mock.patch.object(Binary, "bind_grid", bind_unless_disabled)


def check_only_rank_1_falls_back(device_ranks, create_failure, reason, channel_count=8):
    def run_two_steps(rank, device):
        failure = create_failure() if rank else contextlib.nullcontext()
        with simulate_new_process() as caught, failure, emulator.use_exact_allocations():
            results = [create_case(channel_count).run(rank, device=device) for _ in range(2)]
            backend_name = selection.get_backend(device, torch.float32).name
        return results, [str(warning.message) for warning in caught], backend_name

    results, messages, backend_names = zip(*device_ranks.run(2, run_two_steps), strict=True)
    for step_results in zip(*results, strict=True):
        create_case(channel_count).verify(step_results)
    assert backend_names == ("triton", "aten") and not messages[0]
    (message,) = messages[1]
    assert reason in message and "C compiler" in message and "SYNCNORM_KERNELS=aten" in message


@pytest.mark.parametrize("kernel_name", KERNEL_NAMES)
def test_a_rank_with_a_kernel_that_writes_nothing_falls_back(device_ranks, kernel_name):
    check_only_rank_1_falls_back(device_ranks, lambda: disable_launches(kernel_name), "self-test")


def test_a_rank_falls_back_if_a_variant_does_not_compile_after_the_self_test(device_ranks):
    def fail_for_narrow_tiles():
        import triton

        compile_source = triton.compile

        def compile_wide_tiles(source, **options):
            if next(iter(source.constants.values())).channels == 4:
                raise OSError("No space left on device")
            return compile_source(source, **options)

        return mock.patch.object(triton, "compile", compile_wide_tiles)

    check_only_rank_1_falls_back(device_ranks, fail_for_narrow_tiles, "No space left", 4)


def test_a_rank_without_triton_falls_back(device_ranks):
    def hide_triton():
        return mock.patch.dict(selection._MODULES, triton="a_missing_module")

    check_only_rank_1_falls_back(device_ranks, hide_triton, "Triton is unavailable")


def test_a_rank_without_a_c_compiler_falls_back(device_ranks):
    """Triton builds its driver in C, once for each cache."""

    @contextlib.contextmanager
    def hide_compiler():
        import triton

        with (
            tempfile.TemporaryDirectory() as directory,
            mock.patch.dict("os.environ", PATH=directory, TRITON_CACHE_DIR=directory) as variables,
            mock.patch.multiple(triton.runtime.driver, _default=None, _active=None),
        ):
            variables.pop("CC", None)
            yield

    device_ranks.close()  # Triton also remembers where it has found a compiler.
    check_only_rank_1_falls_back(device_ranks, hide_compiler, "Failed to find C compiler")


def test_a_forced_backend_raises_and_changes_nothing(device_ranks):
    def run_rank(rank, device):
        layer = create_case().layer.to(device)
        initial_mean = layer.running_mean.clone()
        with simulate_new_process(), disable_launches("normalize"):
            for _ in range(2):
                with pytest.raises(syncnorm.SyncNormError, match=r"self-test.*unset SYNCNORM_K"):
                    layer(create_case().x.to(device))
        assert torch.equal(layer.running_mean, initial_mean)

    device_ranks.run(1, run_rank, backend=None, env={"SYNCNORM_KERNELS": "triton"})


def test_the_self_test_has_no_side_effect_and_runs_once(device_ranks):
    def get_random_states():
        torch_states = torch.get_rng_state(), torch.cuda.get_rng_state()
        return [state.tolist() for state in torch_states], hash_non_torch_state()

    def run_rank(rank, device):
        layer, x = create_case().layer.to(device), create_case().x.to(device).requires_grad_()
        random_states = get_random_states()
        with simulate_new_process() as caught, torch.autocast("cuda"), torch.device("meta"):
            with mock.patch("warnings.warn"):
                torch.cuda.set_sync_debug_mode("error")
            try:
                run_step(layer, x)
                with emulator.count_calls() as counts:
                    run_step(layer, x[:7])
            finally:
                torch.cuda.set_sync_debug_mode(0)
        assert not [each for each in caught if each.category is syncnorm.SyncNormWarning]
        assert not counts.host_waits and counts.launches["normalize"] == 1
        assert get_random_states() == random_states
        assert (layer.num_batches_tracked, layer.skipped_updates) == (2, 0)

    device_ranks.run(1, run_rank, backend=None)


def test_verify_does_not_take_the_self_test_for_a_random_draw(device_ranks):
    def run_rank(rank, device):
        from syncnorm.backends.triton import backend

        layer, x = create_case().layer.to(device), create_case().x.to(device)
        with simulate_new_process() as caught:
            first = syncnorm.verify(layer, x)
            assert backend._self_test_errors == {device.index: None} and not caught
            assert first and str(first) == str(syncnorm.verify(layer, x))

    device_ranks.run(1, run_rank, backend=None)


@pytest.mark.parametrize("is_warm", [False, True])
def test_a_capture_uses_triton_only_after_the_self_test(device_ranks, is_warm):
    def run_rank(rank, device):
        layer, x = create_case().layer.to(device), create_case().x.to(device).requires_grad_()
        graph = torch.cuda.CUDAGraph()
        with simulate_new_process() as caught:
            with mock.patch.dict("os.environ", SYNCNORM_KERNELS="" if is_warm else "aten"):
                expected = run_step(layer, x)
            with emulator.count_calls() as captured, torch.cuda.graph(graph):
                actual = run_step(layer, x)
            graph.replay()
            with emulator.count_calls() as later:
                run_step(layer, x)
        torch.testing.assert_close(actual, expected)
        assert captured.launches["normalize"] == is_warm
        assert later.launches["normalize"] and not caught

    device_ranks.run(1, run_rank, backend=None)


@pytest.mark.skipif(torch.version.cuda is None or sys.platform != "linux", reason="needs Triton")
def test_a_long_compilation_is_logged_once_while_it_runs(monkeypatch):
    from syncnorm.backends.triton import launches

    lines, logged = [], threading.Event()
    monkeypatch.setattr(launches, "_seconds_spent", launches.QUIET_SECONDS - 1e-3)
    monkeypatch.setattr(
        logging.getLogger("syncnorm"), "warning", lambda text: (lines.append(text), logged.set())
    )
    for _ in range(2):
        with launches._log_if_slow():
            assert logged.wait(60)
    assert len(lines) == 1 and "compiling" in lines[0]


def test_the_aten_probe_makes_the_calls_that_a_step_makes(monkeypatch):
    """A backend may have a primitive and still reject some of its arguments."""
    from syncnorm.backends import aten

    def compute_stats(x, eps):
        return x.mean((0, 2)), torch.ones(x.shape[1])

    def reduce_gradients(grad, x, *others):
        if x.shape[2] in unsupported_sizes:
            raise RuntimeError("unsupported shape")
        return grad.sum((0, 2)), (grad * x).sum((0, 2)), None, None

    cpu = torch.device("cpu")
    with pytest.raises(syncnorm.SyncNormError, match="no batch-norm primitives on cpu"):
        aten.load(cpu, torch.float32)
    monkeypatch.setattr(torch, "batch_norm_stats", compute_stats)
    monkeypatch.setattr(torch, "batch_norm_backward_reduce", reduce_gradients)
    for unsupported_sizes in ([], [1], [2]):
        assert aten.has_primitives(cpu) == (not unsupported_sizes)
