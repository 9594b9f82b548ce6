import contextlib
import io
import json
import os
import subprocess
import sys
from importlib import metadata
from unittest import mock

import pytest
import torch

import syncnorm
from syncnorm.backends.reference import ReferenceBackend
from syncnorm.cli import command, main, speed
from syncnorm.transports.hosts import HostTransport


def run_doctor(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        status = main(["doctor", *arguments])
    return status, output.getvalue()


@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16", "float16"])
def test_single_process_passes_the_self_test(dtype):
    status, text = run_doctor("--dtype", dtype)
    assert status == 0, text
    for expected in (
        f"syncnorm {syncnorm.__version__}",
        f"torch {torch.__version__}",
        f"numba for {dtype}: the default on cpu",
        "none, because this process is the only rank",
        "split over 3 replicas equals whole",
    ):
        assert expected in text


def test_rank_0_prints_the_report_of_all_ranks(ranks, route):
    (status, text), *others = ranks.run(3, lambda rank: run_doctor("--json"), env=route)
    assert (status, others) == (0, [(0, "")] * 2)
    report = json.loads(text)
    assert report["ok"]
    assert [rank_report["rank"] for rank_report in report["ranks"]] == [0, 1, 2]
    for rank_report in report["ranks"]:
        cpu = rank_report["devices"][0]
        expected = "shared memory, because" if route["SYNCNORM_SHM"] == "1" else "gloo, because"
        assert cpu["transport"].startswith(expected)
        assert cpu["latency_us"] > 0
        assert (cpu["self_test"]["ok"], cpu["self_test"]["split"]) == (True, "3 ranks")
        assert rank_report["environment"]["SYNCNORM_SHM"] == route["SYNCNORM_SHM"]


def test_a_bad_setting_on_one_rank_fails_all_and_hangs_none(ranks):
    def run_rank(rank):
        if rank == 1:
            os.environ["SYNCNORM_KERNELS"] = "fastest"
        return run_doctor()

    (status, text), other = ranks.run(2, run_rank)
    assert (status, other) == (1, (1, ""))
    (failure,) = [line for line in text.splitlines() if line.startswith("failure")]
    assert "SYNCNORM_KERNELS=fastest names no backend" in failure
    assert failure.endswith("[rank 1]")
    assert text.split()[-2:] == ["result", "FAILED"]


def test_the_self_test_notices_ranks_that_do_not_pool_gradients(ranks):
    def run_rank(rank):
        def skip_backward_exchange(transport, key, message, forward_sequence_number):
            return message[None]

        with mock.patch.object(HostTransport, "all_reduce", skip_backward_exchange):
            return run_doctor()

    (status, text), _ = ranks.run(2, run_rank)
    assert status == 1
    assert "FAILED: input gradient off by" in text


def test_a_result_that_is_not_finite_fails_and_is_valid_json():
    with mock.patch.object(syncnorm.DataParallel, "forward", lambda m, x: m.module(x) * torch.nan):
        status, text = run_doctor("--json")
    report = json.loads(text, parse_constant=pytest.fail)
    assert (status, report["ok"]) == (1, False)
    assert report["ranks"][0]["devices"][0]["self_test"]["errors"]["output"] is None


def test_an_absent_rank_is_reported(ranks):
    def run_rank(rank):
        return run_doctor() if rank == 1 else None

    _, (status, text) = ranks.run(2, run_rank, env={"SYNCNORM_TIMEOUT": "0.3"})
    assert status == 1
    assert "rank 0" in text
    assert "only 1" in text


def test_a_group_that_cannot_start_is_reported(monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.delenv("MASTER_ADDR", raising=False)
    status, text = run_doctor()
    assert status == 1
    assert "starting the process group" in text


@pytest.mark.parametrize("arguments", [[], ["nurse"], ["doctor", "--timeout", "0"]])
def test_bad_arguments(arguments, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    assert "usage: syncnorm" in capsys.readouterr().err


def test_the_console_script_is_installed():
    (script,) = metadata.entry_points(group="console_scripts", name="syncnorm")
    assert script.load() is main


def test_under_torchrun_the_output_is_one_json_object():
    launcher = ["torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    launcher += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    result = subprocess.run(
        [sys.executable, "-m", *launcher, "-m", "syncnorm", "doctor", "--json"],
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=150,
    )
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    assert (report["ok"], len(report["ranks"])) == (True, 2)


def run_quick_speed_test(*arguments):
    with mock.patch.multiple(speed, SHAPES=((2, 3, 4, 4), (2, 5, 2, 2)), ROUNDS=1, STEPS=1):
        return run_doctor("--speed", *arguments)


def test_speed_times_each_backend_and_restores_the_choice(monkeypatch):
    monkeypatch.setenv("SYNCNORM_KERNELS", "reference")
    status, text = run_quick_speed_test()
    assert status == 0, text
    table = text[text.index("cpu speed") : text.index("cpu advice")].splitlines()
    assert table[0].split()[-2:] == ["2x3x4x4", "2x5x2x2"]
    assert [line.split()[0] for line in table[1:]] == ["nn.BatchNorm2d", "numba", "reference"]
    assert "of the time of nn.BatchNorm2d" in text
    assert os.environ["SYNCNORM_KERNELS"] == "reference"


@pytest.mark.parametrize(
    ("times", "expected"),
    [
        ({"aten": 8, "triton": 4}, "set SYNCNORM_KERNELS=triton: triton takes 0.40 of"),
        ({"aten": 8, "triton": 7.9}, "leave SYNCNORM_KERNELS unset: aten takes 0.80 of"),
        ({"reference": 30}, "set SYNCNORM_KERNELS=reference: reference takes 3.00 of"),
        ({}, "no backend passed"),
    ],
)
def test_speed_advice_names_the_fastest_backend(times, expected):
    times = {speed.UNSYNCHRONIZED: 1, speed.SYNCHRONIZED: 10, **times}
    assert speed.format_advice(times, "aten", speed.SYNCHRONIZED).startswith(expected)


# Each dtype has Triton kernels of its own, which take long to compile.
@pytest.mark.parametrize(
    "dtype",
    ["float32", *(pytest.param(d, marks=pytest.mark.slow) for d in ("bfloat16", "float16"))],
)
def test_on_accelerators_whose_group_has_no_cpu_backend(device_ranks, dtype):
    def run_rank(rank, device):
        with mock.patch.object(
            command, "_get_local_devices", lambda: [torch.device("cpu"), device]
        ):
            return run_quick_speed_test("--json", "--dtype", dtype)

    (status, text), other = device_ranks.run(2, run_rank)
    assert (status, other) == (0, (0, "")), text
    entries = [rank_report["devices"][-1] for rank_report in json.loads(text)["ranks"]]
    assert [entry["device"] for entry in entries] == ["cuda:0", "cuda:1"]
    assert entries[0]["kernels"] == "triton" and entries[0]["self_test"]["ok"]
    assert entries[0]["speed"] == entries[1]["speed"]
    timed = [speed.UNSYNCHRONIZED, speed.SYNCHRONIZED, "aten", "triton", "reference", speed.PEER]
    assert list(entries[0]["speed"]["us"]) == timed
    assert "SYNCNORM_TRANSPORT" in entries[0]["speed"]["advice"]


@pytest.mark.parametrize(
    ("peer_time", "expected"),
    [(2, "set SYNCNORM_TRANSPORT=peer: peer memory takes 0.50"), (3.9, "leave SYNCNORM_TRANSPORT")],
)
def test_speed_advice_says_whether_to_use_peer_memory(peer_time, expected):
    times = {speed.SYNCHRONIZED: 10, "triton": 4, speed.PEER: peer_time}
    backend, transport = speed.format_advice(times, "triton", speed.SYNCHRONIZED).splitlines()
    assert backend.startswith("leave SYNCNORM_KERNELS unset") and transport.startswith(expected)


def test_fallback_during_the_self_test_is_reported():
    choices = [(mock.Mock(), "the default"), (ReferenceBackend(), "the first failed its trial")]
    with mock.patch("syncnorm.cli.doctor.select_backend", side_effect=choices):
        assert "reference for float32: the first failed its trial" in run_doctor()[1]


def test_healthy_installation_reports_no_problem():
    (report,) = json.loads(run_doctor("--json")[1])["ranks"]
    assert report["degraded"] == report["warnings"] == report["failures"] == []


def test_a_backend_that_is_wrong_is_neither_timed_nor_advised():
    normalize = ReferenceBackend.normalize
    with mock.patch.object(
        ReferenceBackend, "normalize", lambda *arguments: normalize(*arguments) * 2
    ):
        _, text = run_quick_speed_test("--json")
    result = json.loads(text)["ranks"][0]["devices"][0]["speed"]
    assert result["not_timed"] == {"reference": "FAILED: split does not equal whole"}
    assert "reference" not in result["us"] and "numba takes" in result["advice"]
