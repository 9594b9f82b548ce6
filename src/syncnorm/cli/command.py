"""Parse the arguments, join the ranks that `torchrun` started, and print."""

import argparse
import contextlib
import json
import os
import sys
from collections.abc import Iterator, Sequence
from datetime import timedelta

import torch
import torch.distributed as dist

import syncnorm
from syncnorm.cli import doctor, run
from syncnorm.cli.self_test import TOLERANCES


def main(arguments: Sequence[str] | None = None) -> int:
    options = run.parse_arguments(
        _create_parser(), sys.argv[1:] if arguments is None else arguments
    )
    if options.command == "run":
        return run.run_program(options, replace_process=arguments is None)
    with contextlib.ExitStack() as stack:
        with _redirect_stdout_to_stderr():
            try:
                devices = stack.enter_context(_init_process_group(options.timeout))
            except Exception as error:
                report = doctor.create_startup_failure_report(error)
            else:
                report = doctor.examine_installation(devices, options.dtype, options.speed)
        # A rank that could not reach the others prints its own report.
        if not report["gathered"] or not dist.is_initialized() or dist.get_rank() == 0:
            text = json.dumps(report, indent=2) if options.json else doctor.render_report(report)
            print(text, flush=True)
        if report["gathered"]:
            doctor.wait_for_all_ranks()  # torchrun ends every rank once one has failed
    return 0 if report["ok"] else 1


def _create_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="syncnorm", description=syncnorm.__doc__)
    parser.add_argument("--version", action="version", version=f"syncnorm {syncnorm.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    run.add_parser(commands)
    command = commands.add_parser(
        "doctor",
        help="show what this installation uses, and test it",
        description="Show versions, kernels and transports, and test on each device that a split "
        "batch gives the result of the whole. For several ranks: torchrun ... -m syncnorm doctor. "
        "The exit status is 1 on failure.",
    )
    command.add_argument("--json", action="store_true", help="print one JSON object")
    command.add_argument(
        "--speed",
        action="store_true",
        help="test and time each backend and peer memory, and say which to choose",
    )
    command.add_argument(
        "--dtype", choices=list(TOLERANCES), default="float32", help="of the input (%(default)s)"
    )
    command.add_argument(
        "--timeout",
        type=_parse_seconds,
        default=120.0,
        metavar="SECONDS",
        help="how long to wait for other ranks (%(default)g)",
    )
    return parser


def _parse_seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) < 1e8:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a positive number of seconds")


@contextlib.contextmanager
def _init_process_group(timeout: float) -> Iterator[list[torch.device]]:
    """Start the process group, if a launcher has asked for one. Yields this rank's devices."""
    devices = _get_local_devices()
    if not _is_launched():
        yield devices
        return
    backend, device = "gloo", devices[-1]
    if device.type not in ("cpu", "mps"):
        torch.accelerator.set_device_index(device.index)
        # NCCL cannot share a device. Where it can run, it runs alone: gloo may fail to connect.
        if int(os.environ.get("LOCAL_WORLD_SIZE", "1")) <= torch.accelerator.device_count():
            backend = dist.get_default_backend_for_device(device)
    dist.init_process_group(backend, timeout=timedelta(seconds=timeout))
    try:
        yield devices
    finally:
        dist.destroy_process_group()


def _is_launched() -> bool:
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ and not dist.is_initialized()


def _get_local_devices() -> list[torch.device]:
    """The CPU, and every accelerator. Under a launcher, each rank has only one accelerator."""
    cpu, kind = torch.device("cpu"), torch.accelerator.current_accelerator(check_available=True)
    if kind is None:
        return [cpu]
    indexes = range(torch.accelerator.device_count())
    if _is_launched():
        return [cpu, torch.device(kind.type, int(os.environ.get("LOCAL_RANK", "0")) % len(indexes))]
    return [cpu, *(torch.device(kind.type, index) for index in indexes)]


@contextlib.contextmanager
def _redirect_stdout_to_stderr() -> Iterator[None]:
    """Gloo and NCCL print to standard output, which would corrupt the JSON."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)
