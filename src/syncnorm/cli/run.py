"""`syncnorm run`: start Python on a script, in an environment that patches every process.

Python itself runs the script, so its arguments, `__main__`, tracebacks and exit code need no care.
The patch comes from `startup/sitecustomize.py`, which Python finds through `PYTHONPATH`.
"""

import argparse
import json
import os
import re
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from syncnorm.cli.options import get_loss_function
from syncnorm.conversion.patch import patch

_HTML_SUFFIXES = (".html", ".htm")
_SWITCHES = {
    "ddp": "also convert every model that is handed to DistributedDataParallel",
    "fuse": "run an activation inside the norm that precedes it",
    "portable": "write pickles that load without syncnorm",
    "sync_in_eval": "let layers without running statistics pool in eval mode too",
}


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "run",
        usage="%(prog)s [options] (SCRIPT | -m MODULE) [ARGS ...]",
        help="run an unchanged script with syncnorm's layers",
        description="Run a script or module, and every Python process that it starts, under "
        "syncnorm.patch(). For several ranks: torchrun ... -m syncnorm run train.py ARGS.",
        allow_abbrev=False,  # An abbreviation could match an argument of the script.
    )
    for name, text in _SWITCHES.items():
        flag = f"--{name.replace('_', '-')}"
        parser.add_argument(flag, action="store_true", default=None, help=text)
    parser.add_argument("--statistics", metavar="MODE", help="pooled, detached or neighbor")
    parser.add_argument("--ghost-batch", type=int, metavar="N", help="samples in a ghost batch")
    parser.add_argument(
        "--whole-batch",
        action="append",
        default=[],
        metavar="CLASS",
        help="run modules of this class (package.module.Class), or a loss function of "
        "torch.nn.functional, on the batch of all ranks; may be repeated",
    )
    parser.add_argument(
        "--group-size", type=int, metavar="N", help="synchronize layers within groups of N ranks"
    )
    parser.add_argument(
        "--report",
        nargs="?",
        metavar="=FILE.html",
        help="after some steps, print what is synchronized, what is wrong, whether it matters and "
        "who is slow; --report=FILE.html also writes a page with a picture",
    )
    parser.add_argument("-m", dest="module", action="store_true", help="run a module by its name")
    parser.add_argument("program", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    parser.set_defaults(exit_with_error=parser.error)


def parse_arguments(parser: argparse.ArgumentParser, argv: Sequence[str]) -> argparse.Namespace:
    """Parse a command line in which `--report` takes a value only after an equals sign.

    argparse would take the next word, which is the script. So a bare `--report` gets an empty
    value, and the script's own arguments are restored afterwards.
    """
    arguments = parser.parse_args(
        ["--report=" if argument == "--report" else argument for argument in argv]
    )
    if getattr(arguments, "program", None):
        arguments.program = list(argv[-len(arguments.program) :])
    return arguments


def run_program(arguments: argparse.Namespace, replace_process: bool) -> int:
    """Returns the program's exit code, unless the program replaces this process."""
    program = arguments.program[1:] if arguments.program[:1] == ["--"] else arguments.program
    if not program:
        arguments.exit_with_error("name a script, or a module with -m")
    if sys.flags.ignore_environment or sys.flags.no_site:
        arguments.exit_with_error(
            "Python's options -E, -I and -S keep the patch from loading. Drop them"
        )
    if program[0].endswith(_HTML_SUFFIXES):
        arguments.exit_with_error(f"{program[0]} is not a script. Write --report={program[0]}")
    provided = {
        name: getattr(arguments, name) for name in (*_SWITCHES, "statistics", "ghost_batch")
    }
    options = {name: value for name, value in provided.items() if value is not None}
    try:
        patch(**options).undo()
        for name in arguments.whole_batch:
            if not re.fullmatch(r"\w+(\.\w+)+", name):
                raise ValueError(f"--whole-batch needs package.module.Class, not {name!r}")
            get_loss_function(name)
        if arguments.group_size is not None and arguments.group_size < 1:
            raise ValueError(f"--group-size must be at least 1, not {arguments.group_size}")
    except ValueError as error:
        arguments.exit_with_error(str(error))

    settings = {
        "options": options,
        "whole_batch": arguments.whole_batch,
        "group_size": arguments.group_size,
        "report": _get_report_path(arguments),
    }
    paths = [str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")]
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        "SYNCNORM_RUN": json.dumps(settings),
    }
    command = ["-m" if arguments.module else "--", *program]
    sys.stdout.flush()
    if replace_process and os.name == "posix":  # The launcher's signals then reach the script.
        os.execve(sys.executable, [sys.executable, *_get_python_options(), *command], environment)
    return subprocess.call([sys.executable, *command], env=environment)


def _get_report_path(arguments: argparse.Namespace) -> str | None:
    """None for no report, "" for one without a page, or else the page's absolute path."""
    if not arguments.report:
        return arguments.report
    path = Path(arguments.report).expanduser().absolute()  # The script may change its directory.
    if path.suffix not in _HTML_SUFFIXES:
        arguments.exit_with_error(f"the report's file must end in .html, unlike {arguments.report}")
    if not path.parent.is_dir():
        arguments.exit_with_error(f"the report's directory {path.parent} does not exist")
    return str(path)


def _get_python_options() -> list[str]:
    """What stood between `python` and `-m syncnorm`, such as the `-u` that torchrun passes."""
    options = sys.orig_argv[1 : -len(sys.argv)]
    if options and re.fullmatch("-[A-Za-z]*m", options[-1]):
        options[-1] = options[-1].removesuffix("m")  # -m, or -um
    return [option for option in options if option != "-"]
