import ctypes
import mmap
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import syncnorm
from syncnorm import messages
from syncnorm.backends import selection
from syncnorm.backends.numba import jobs, loops
from syncnorm.backends.operands import Operands
from syncnorm.numba_support.compiling import once
from tests.backends.contract import BackendContract, create_activation, layouts
from tests.support.oracle import ACTIVATIONS, DTYPES, create_random_tensor, to_channels_last

CPU = torch.device("cpu")


@pytest.fixture
def three_threads():
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(1)


@pytest.fixture
def specialized_at_any_size(monkeypatch):
    monkeypatch.setattr(loops, "MIN_SPECIALIZED_ELEMENTS", 0)


def between_guard_pages(values, at_end):
    """A copy that touches an unreadable page at its start or at its end."""
    page = mmap.PAGESIZE
    free_bytes = -(-values.nbytes // page) * page
    memory = mmap.mmap(-1, free_bytes + 2 * page)
    start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    for guard in (start, start + page + free_bytes):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(guard), page, 0) == 0
    offset = page + (free_bytes - values.nbytes) * at_end
    flat = torch.frombuffer(memory, dtype=values.dtype, count=values.numel(), offset=offset)
    return flat.view(values.shape).copy_(values)


class TestNumba(BackendContract):
    name = "numba"
    serves_per_sample = serves_extreme_gradients = True

    @layouts
    @pytest.mark.parametrize("shape", [(5, 37, 400), (40, 2, 999), (1, 1, 70000), (3000, 21, 1)])
    def test_on_several_threads(self, three_threads, shape, layout):
        x = layout(create_random_tensor(*shape).float())
        assert jobs.get_threading(x.numel())[1:] == (3, 3)
        mask = create_random_tensor(shape[0], shape[2], seed=7) > -1
        self.check_passes(x, mask=mask, residual=x.cos(), activation="silu")
        assert (
            torch.equal(self.compute_messages(x), self.compute_messages(x))
            and torch.get_num_threads() == 3
        )

    @layouts
    @pytest.mark.parametrize(
        ("dtype", "activation", "adds", "masked"),
        [
            *((dtype, None, False, False) for dtype in DTYPES),
            *((torch.float32, name, False, False) for name in ACTIVATIONS if name),
            (torch.bfloat16, None, False, True),
            (torch.float32, None, False, True),
            (torch.float32, None, True, False),
            (torch.float32, "silu", True, True),
        ],
    )
    def test_specialized_loops(
        self, specialized_at_any_size, dtype, activation, adds, masked, layout
    ):
        """Runs of one vector exactly, of one more or less than whole vectors, and of many."""
        for shape in [(1, 16, 16), (3, 17, 17), (5, 31, 47), (2, 24, 600), (3, 530, 49)]:
            x = layout(create_random_tensor(*shape, dtype=dtype))
            mask = create_random_tensor(shape[0], shape[2], seed=7) > -1 if masked else None
            x = x if mask is None else layout(x.masked_fill(~mask[:, None], torch.nan))
            residual = create_random_tensor(*shape, seed=4, dtype=dtype) if adds else None
            self.check_passes(x, mask=mask, residual=residual, activation=activation)

    @pytest.mark.parametrize("shape", [(3, 24, 7283), (3, 530, 331)])
    def test_the_short_tiles_of_a_large_channels_last_input(self, shape):
        self.check_passes(to_channels_last(create_random_tensor(*shape, dtype=torch.float32)))

    @layouts
    def test_large_samples_with_statistics_of_their_own(self, three_threads, layout):
        x = layout(create_random_tensor(3, 37, 1500).float())
        mask = create_random_tensor(3, 1500, seed=7) > -1
        self.check_passes(x, mask=mask, residual=x.cos(), activation="silu", per_sample=True)

    @layouts
    def test_a_long_sum_of_equal_gradients_does_not_drift(self, layout):
        x = layout(create_random_tensor(2, 16, 2**17, dtype=torch.float32))
        kernels, operands = self.load_backend(), Operands(x, bias=torch.zeros(16).double())
        statistics = kernels.convert_running_statistics(torch.zeros(16), torch.ones(16), 0.0)
        grad = torch.full_like(x, 0.1)
        sums = kernels.reduce_gradients(operands, grad, statistics, 0)[2]
        torch.testing.assert_close(sums, grad.double().sum((0, 2)), rtol=2.5e-7, atol=0)

    @pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
    def test_16_bit_results_round_as_in_pytorch(self, dtype):
        every_value = torch.arange(-(2**15), 2**15).short().view(dtype).reshape(1, 1, -1)
        kernels, weight = self.load_backend(dtype), torch.tensor([1.5])
        statistics = kernels.convert_running_statistics(torch.zeros(1), torch.ones(1), 0.0)
        y = kernels.normalize(Operands(every_value, weight), statistics)
        expected = (every_value.float() * weight).to(dtype)
        torch.testing.assert_close(y, expected, rtol=0, atol=0, equal_nan=True)

    @layouts
    @pytest.mark.parametrize("case", ["plain", "offset", "outlier", "huge", "tiny", "constant"])
    def test_moments_of_16_bit_input_are_accurate_at_any_scale(self, case, layout):
        x = create_random_tensor(3, 17, 500) * {"huge": 1e37, "tiny": 1e-25, "constant": 0}.get(
            case, 1
        )
        x += 100 * (case in ("offset", "constant"))
        if case == "outlier":
            x[0, 16, 0] = 3e4
        x = layout(x.bfloat16())
        count, mean, m2 = messages.get_moments(self.compute_messages(x)[0])
        var, expected = torch.var_mean(x.double(), (0, 2), correction=0)
        assert ((mean - expected).abs() <= 1e-6 * var.sqrt()).all()
        torch.testing.assert_close(m2 / count, var, rtol=1e-6, atol=0)

    def test_any_nan_in_a_parameter_stays_nan_in_bfloat16(self):
        all_bits_set = torch.tensor([-1, 2**31 - 1], dtype=torch.int32).view(torch.float32)
        kernels, x = self.load_backend(), torch.ones(2, 2, 20, dtype=torch.bfloat16)
        statistics = kernels.convert_running_statistics(torch.zeros(2), torch.ones(2), 0.0)
        for operands in (Operands(x, all_bits_set), Operands(x, None, all_bits_set)):
            assert kernels.normalize(operands, statistics).isnan().all()
        statistics = kernels.convert_running_statistics(all_bits_set, torch.ones(2), 0.0)
        operands = Operands(x, torch.ones(2).bfloat16())
        assert kernels.reduce_gradients(operands, x, statistics, 0)[1].isnan().all()

    @pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 5e-7), (torch.float64, 1e-15)])
    def test_silu_is_accurate_over_its_range(self, dtype, error):
        x = torch.linspace(-80, 80, 100001, dtype=dtype).reshape(1, 1, -1)
        statistics = self.load_backend().convert_running_statistics(
            torch.zeros(1), torch.ones(1), 0.0
        )
        y = self.load_backend().normalize(
            Operands(x, activation=create_activation("silu")), statistics
        )
        torch.testing.assert_close(y.double(), ACTIVATIONS["silu"](x.double()), rtol=error, atol=0)

    @pytest.mark.skipif(sys.platform != "linux", reason="needs mprotect")
    @pytest.mark.parametrize("shape", [(3, 5, 7), (7, 5)])
    @pytest.mark.parametrize("dtype", DTYPES)
    def test_nothing_is_read_past_the_end(self, dtype, shape):
        x = between_guard_pages(create_random_tensor(*shape, dtype=dtype), at_end=True)
        self.check_passes(x, residual=x, activation="silu")

    @pytest.mark.skipif(sys.platform != "linux", reason="needs mprotect")
    @pytest.mark.parametrize("shape", [(3, 5, 17), (7, 17)])
    @pytest.mark.parametrize("at_end", [False, True])
    def test_specialized_loops_stay_inside(self, specialized_at_any_size, at_end, shape):
        x = between_guard_pages(create_random_tensor(*shape, dtype=torch.float32), at_end)
        mask = between_guard_pages(x[:, 0] > -1, at_end)
        self.check_passes(x, residual=x, mask=mask, activation="silu")


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_does_not_wait_for_threads_it_lacks(three_threads):
    kernels, operands = selection.load("numba", CPU, torch.float32), Operands(torch.ones(9, 9, 999))
    kernels.compute_moments(operands, 0, False)
    if (child := os.fork()) == 0:
        os._exit(int(kernels.compute_moments(operands, 0, False)[2]) % 256)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 9 * 999 % 256


def test_first_calls_from_four_threads_at_once():
    program = """
import sys, threading, torch, syncnorm
from concurrent.futures import ThreadPoolExecutor
sys.setswitchinterval(1e-5)
torch.set_num_threads(2)
layer, plain = syncnorm.SyncBatchNorm(8).eval(), torch.nn.BatchNorm2d(8).eval()
barrier = threading.Barrier(4)

def work(samples):
    x = torch.randn(samples, 8, 64, 64)
    barrier.wait()
    for _ in range(20):
        torch.testing.assert_close(layer(x), plain(x))

with ThreadPoolExecutor(4) as pool:
    list(pool.map(work, range(1, 5)))
"""
    subprocess.run([sys.executable, "-W", "error", "-c", program], check=True)


def test_threads_that_ask_at_once_share_one_result():
    barrier = threading.Barrier(4)

    @once
    def build():
        time.sleep(0.05)
        return object()

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: (barrier.wait(), build())[1], range(4)))
    assert len(set(results)) == 1


def test_an_old_cpu_computes_the_same_and_leaves_float16_to_the_reference(tmp_path):
    program = """
import platform, pytest, torch, syncnorm
from tests.backends.test_numba import TestNumba
TestNumba().check_passes(torch.randn(3, 5, 23).bfloat16(), activation="silu")
if platform.machine() == "x86_64":
    with pytest.warns(syncnorm.SyncNormWarning, match="float16"):
        assert syncnorm.SyncBatchNorm(2)(torch.randn(4, 2).half()).isfinite().all()
"""
    environment = {**os.environ, "NUMBA_CPU_NAME": "generic", "NUMBA_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", program], env=environment, check=True)


@pytest.mark.parametrize(
    ("name", "device", "words"),
    [("fast", "cpu", "reference"), ("numba", "meta", "CPU only")],
)
def test_a_forced_backend_raises_rather_than_falls_back(monkeypatch, name, device, words):
    monkeypatch.setenv("SYNCNORM_KERNELS", name)
    with pytest.raises(syncnorm.SyncNormError, match=words):
        syncnorm.SyncBatchNorm(2, device=device)(torch.ones(4, 2, device=device))


def test_numba_is_the_default_on_the_cpu_only(monkeypatch):
    monkeypatch.delenv("SYNCNORM_KERNELS", raising=False)
    assert {selection.get_backend(CPU, dtype).name for dtype in DTYPES} == {"numba"}
    assert selection.get_backend(torch.device("meta"), torch.float32).name == "reference"


@pytest.mark.large
@pytest.mark.timeout(900)
@pytest.mark.parametrize("last", [False, True])
def test_past_2_to_the_31_elements(last):
    """Needs 14 GB. Only the last sample, which lies past index 2^31, is not zero."""
    samples, channels, length = 33, 4, 2**24
    x = torch.zeros(
        samples, *((length, channels) if last else (channels, length)), dtype=torch.bfloat16
    )
    x = x.movedim(-1, 1) if last else x
    assert (
        x[:-1].numel() == 2**31
        and (to_channels_last(x) if last else x.contiguous()).data_ptr() == x.data_ptr()
    )
    heights = torch.arange(1.0, 5)
    x[-1] = heights[:, None]
    layer = syncnorm.SyncBatchNorm(channels, eps=1e-12, momentum=1.0)
    y = layer(x.requires_grad_())
    torch.testing.assert_close(layer.running_mean, heights / samples)
    assert (y[-1] == 32**0.5).all() and (y[0] == -(32**-0.5)).all()
    y.backward(x.detach())  # a gradient along x only rescales, which batch norm undoes
    torch.testing.assert_close(layer.bias.grad, heights * length)
    assert x.grad[-1].abs().max() < 1e-5 and x.grad[0].abs().max() < 1e-5
