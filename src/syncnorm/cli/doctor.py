"""Examine this installation on every rank, gather one JSON-compatible report, and render it.

The report is what `syncnorm doctor --json` prints. It has `ok`, `gathered` and `ranks`. If
`gathered` is false, the ranks could not connect, and each prints a separate report.

Each rank has `rank`, `host`, `versions`, `environment`, `degraded`, `warnings`, `failures` and
`devices`. Only failures make `ok` false. A fallback to slower kernels or to gloo is a warning.
`degraded` is always empty, and remains for programs that read it.

Each device has `device` and `dtype`, and these, which are null if they were not reached:

- `kernels` and `kernels_reason`: the backend in use, and why.
- `transport`: how the ranks exchange, and why.
- `latency_us`: the median time of 100 exchanges of 128 channels. The text shows the slowest rank.
- `self_test`: a training step on an unevenly split batch, contiguous and channels-last, against
  `nn.BatchNorm2d` in float64 on the whole. It compares the output, all gradients and the running
  statistics, which must also have the same bits on all ranks.
"""

import contextlib
import json
import os
import platform
import socket
import statistics
import time
import warnings
from collections import defaultdict
from collections.abc import Iterator
from importlib import metadata
from typing import Any

import torch

import syncnorm
from syncnorm import messages
from syncnorm.backends.selection import select_backend
from syncnorm.cli.self_test import run_self_test
from syncnorm.cli.speed import compare_backends
from syncnorm.errors import SyncNormError
from syncnorm.sync.collectives import gather_bytes, get_host_transport
from syncnorm.transports.base import CollectiveKey, Transport, format_ranks
from syncnorm.transports.lookup import get_transport, get_world_rank

Report = dict[str, Any]

LATENCY_CHANNELS = 128
_TOOL = "doctor"
_WARMUP_COUNT, _TIMED_COUNT = 5, 100
_TOPIC_WIDTH = 16  # of the first column of the text
_PACKAGES = ("numpy", "numba", "triton")


def examine_installation(devices: list[torch.device], dtype: str, speed: bool = False) -> Report:
    rank_report = _create_rank_report(get_world_rank())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", syncnorm.SyncNormWarning)
        with _record_failure(rank_report, "connecting to the other ranks"):
            # The tests are collective, so all ranks stop at the smallest device count.
            device_counts = _all_gather_json(len(devices))
            for device in devices[: min(device_counts)]:
                _examine_device(rank_report, device, dtype)
            if speed and not any(_all_gather_json(rank_report["failures"])):
                # Of several devices, the last is an accelerator if there is one.
                entry, device = rank_report["devices"][-1], devices[min(device_counts) - 1]
                with _record_failure(rank_report, f"timing on {device}"):
                    entry["speed"] = compare_backends(device, dtype, _all_gather_json)
            if len(set(device_counts)) > 1:
                rank_report["failures"].append(
                    "some ranks have an accelerator and others have none"
                )
    rank_report["warnings"] = list(dict.fromkeys(str(warning.message) for warning in caught))
    with _record_failure(rank_report, "gathering the report"):
        return _create_report(_all_gather_json(rank_report), gathered=True)
    return _create_report([rank_report], gathered=False)


def create_startup_failure_report(error: Exception) -> Report:
    rank = os.environ.get("RANK", "")
    rank_report = _create_rank_report(int(rank) if rank.isdecimal() else 0)
    rank_report["failures"].append(f"starting the process group: {type(error).__name__}: {error}")
    return _create_report([rank_report], gathered=False)


def wait_for_all_ranks() -> None:
    with contextlib.suppress(SyncNormError):
        _all_gather_json(None)


def _all_gather_json(value: Any) -> list[Any]:
    texts = gather_bytes(get_host_transport(_TOOL, None), _TOOL, json.dumps(value).encode())
    return [json.loads(text) for text in texts]


def _create_report(ranks: list[Report], gathered: bool) -> Report:
    return {"ok": not any(rank["failures"] for rank in ranks), "gathered": gathered, "ranks": ranks}


def _create_rank_report(rank: int) -> Report:
    versions: dict[str, str | None] = {
        "syncnorm": syncnorm.__version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
    }
    for package in _PACKAGES:
        try:
            versions[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            versions[package] = None
    return {
        "rank": rank,
        "host": socket.gethostname(),
        "versions": versions,
        "environment": {k: v for k, v in sorted(os.environ.items()) if k.startswith("SYNCNORM_")},
        "devices": [],
        "degraded": [],
        "warnings": [],
        "failures": [],
    }


@contextlib.contextmanager
def _record_failure(rank_report: Report, activity: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        rank_report["failures"].append(f"{activity}: {type(error).__name__}: {error}")


def _examine_device(rank_report: Report, device: torch.device, dtype: str) -> None:
    entry: Report = {"device": str(device), "dtype": dtype}
    entry |= dict.fromkeys(["kernels", "kernels_reason", "transport", "latency_us", "self_test"])
    rank_report["devices"].append(entry)

    def record_backend() -> None:
        backend, entry["kernels_reason"] = select_backend(device, getattr(torch, dtype))
        entry["kernels"] = backend.name

    with _record_failure(rank_report, f"choosing kernels for {device}"):
        record_backend()
    with _record_failure(rank_report, f"exchanging on {device}"):
        if (transport := get_transport(None, device)) is None:
            entry["transport"] = "none, because this process is the only rank"
        else:
            entry["latency_us"] = _measure_latency(transport, device)
            entry["transport"] = transport.describe()
    if not all(_all_gather_json(entry["kernels"] and entry["transport"])):
        return  # the other ranks would wait for the failed ones in the self-test

    with _record_failure(rank_report, f"the self-test on {device}"):
        entry["self_test"] = result = run_self_test(device, dtype)
        record_backend()  # Triton tests itself on first use, and may have fallen back by now
        result["same_on_all_ranks"] = len(set(_all_gather_json(result.pop("fingerprint")))) == 1
        result["ok"] = result["ok"] and result["same_on_all_ranks"]
        if not result["ok"]:
            rank_report["failures"].append(f"the self-test on {device}: split does not equal whole")


def _measure_latency(transport: Transport, device: torch.device) -> float:
    """The median time of one layer's exchange, in microseconds."""
    collective_key = CollectiveKey(_TOOL, "timing", f"width {LATENCY_CHANNELS}")
    zeros = torch.zeros(LATENCY_CHANNELS, dtype=torch.float64)
    message = messages.pack(collective_key.tag, 0, 0, zeros, zeros)
    if transport.on_device:
        message = message.to(device)
    times = []
    for _ in range(_WARMUP_COUNT + _TIMED_COUNT):
        start = time.perf_counter()
        transport.all_gather(collective_key, message, messages.merge_messages)
        if not message.is_cpu:
            torch.accelerator.synchronize(device)
        times.append(time.perf_counter() - start)
    return round(statistics.median(times[_WARMUP_COUNT:]) * 1e6, 1)


def render_report(report: Report) -> str:
    """A line on which all ranks agree appears once. Any other line names its ranks."""
    ranks = report["ranks"]
    topics: dict[str, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for rank_report in ranks:
        for topic, text in _format_rank_report(rank_report, ranks):
            topics[topic][text].append(rank_report["rank"])
    topics["ranks"] = {str(len(ranks)) if report["gathered"] else f"only {ranks[0]['rank']}": []}
    topics["result"] = {"ok" if report["ok"] else "FAILED": []}
    lines = []
    for topic, texts in topics.items():
        for text, text_ranks in texts.items():
            rank_suffix = (
                f" [{format_ranks(text_ranks)}]" if 0 < len(text_ranks) < len(ranks) else ""
            )
            lines.append(
                f"{topic:<{_TOPIC_WIDTH - 1}} {text}{rank_suffix}".replace(
                    "\n", "\n" + " " * _TOPIC_WIDTH
                )
            )
    return "\n".join(lines)


def _format_rank_report(rank_report: Report, ranks: list[Report]) -> Iterator[tuple[str, str]]:
    versions = rank_report["versions"].items()
    yield "versions", ", ".join(f"{name} {number or 'absent'}" for name, number in versions)
    yield "host", rank_report["host"]
    for name, value in rank_report["environment"].items():
        yield "environment", f"{name}={value}"
    for index, entry in enumerate(rank_report["devices"]):
        device = entry["device"].partition(":")[0] if len(ranks) > 1 else entry["device"]
        peer_entries = [rank["devices"][index] for rank in ranks if index < len(rank["devices"])]
        if entry["kernels"]:
            backend = f"{entry['kernels']} for {entry['dtype']}: {entry['kernels_reason']}"
            yield f"{device} kernels", backend
        if entry["transport"]:
            yield f"{device} transport", entry["transport"]
        if entry["latency_us"] is not None:
            slowest = max(other["latency_us"] or 0 for other in peer_entries)
            yield f"{device} latency", f"{slowest:g} us an exchange of {LATENCY_CHANNELS} channels"
        yield f"{device} self-test", _format_self_test(entry["self_test"], peer_entries)
        if "speed" in entry:
            yield f"{device} speed", _format_speeds(entry["speed"])
            yield f"{device} advice", entry["speed"]["advice"]
    yield from (("warning", text) for text in rank_report["warnings"])
    yield from (("failure", text) for text in rank_report["failures"])


def _format_speeds(speed: Report) -> str:
    """A table with a column for each shape."""
    rows = [["us a step, with ReLU", *("x".join(map(str, shape)) for shape in speed["shapes"])]]
    rows += [[name, *(f"{us:.0f}" for us in times)] for name, times in speed["us"].items()]
    lines = [f"{name:<22}" + "".join(f"{cell:>14}" for cell in cells) for name, *cells in rows]
    return "\n".join(
        [*lines, *(f"{name:<22}{reason}" for name, reason in speed["not_timed"].items())]
    )


def _format_self_test(test: Report | None, peer_entries: list[Report]) -> str:
    if test is None:
        return "not completed"
    tolerance_text = f"allowed {test['tolerance']:.1e}"
    if test["ok"]:
        passed = [
            other["self_test"] for other in peer_entries if (other["self_test"] or {}).get("ok")
        ]
        worst = max(error for other in passed for error in other["errors"].values())
        return f"split over {test['split']} equals whole (error {worst:.1e}, {tolerance_text})"
    failures = [
        f"{name} not finite" if error is None else f"{name} off by {error:.1e} ({tolerance_text})"
        for name, error in test["errors"].items()
        if error is None or error > test["tolerance"]
    ]
    if not test["same_on_all_ranks"]:
        failures.append("running statistics differ between ranks")
    return f"FAILED: {', '.join(failures)}"
