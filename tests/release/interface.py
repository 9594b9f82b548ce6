"""Describe the public interface of the syncnorm that is imported, as plain values."""

import ast
import contextlib
import inspect
import io
import json
import pkgutil
import re
from pathlib import Path
from types import SimpleNamespace

import torch

import syncnorm
from syncnorm.cli import main

SOURCE = Path(syncnorm.__file__).parent

# Attributes are looked up on an instance, where a property and a buffer look the same.
EXAMPLES = {
    "syncnorm.SyncBatchNorm": lambda cls: cls(3),
    "syncnorm.SyncBatchRenorm": lambda cls: cls(3),
    "syncnorm.SyncGroupNorm": lambda cls: cls(1, 3),
    "syncnorm.SyncInstanceNorm": lambda cls: cls(3),
    "syncnorm.RunningMoments": lambda cls: cls(3),
    "syncnorm.RunningNorm": lambda cls: cls(3),
    "syncnorm.DataParallel": lambda cls: cls(torch.nn.Identity(), ["cpu"]),
    "syncnorm.integrations.lightning.SyncNorm": lambda cls: cls(),
    "syncnorm.integrations.sb3.RunningMeanStd": lambda cls: cls(),
    "syncnorm.integrations.trl.RunningMoments": lambda cls: cls(SimpleNamespace()),
}
# The classes of results, by their own names: the modules that define them differ between releases.
RESULT_EXAMPLES = {
    "EvenBatches": lambda cls: syncnorm.even_batches([]),
    "Patch": lambda cls: _create_undone_patch(),
    "Verification": lambda cls: cls(),
    "LayerReading": lambda cls: cls("norm"),
}


def create_example(name):
    """An instance of the class with this dotted name, or None if there is no example of it."""
    factory = EXAMPLES.get(name) or RESULT_EXAMPLES.get(name.rpartition(".")[2])
    return factory and factory(pkgutil.resolve_name(name))


def get_parameters(function):
    """Each parameter's name, kind and default. The default of a required one is None."""
    return [
        [p.name, p.kind.description, None if p.default is p.empty else repr(p.default)]
        for p in inspect.signature(function).parameters.values()
    ]


def describe_name(name):
    target = pkgutil.resolve_name(name)
    if not inspect.isclass(target):
        return {"parameters": get_parameters(target)}
    ours = [cls for cls in target.__mro__ if cls.__module__.startswith("syncnorm")]
    members = {key: getattr(target, key) for cls in ours for key in vars(cls) if _is_public(key)}
    properties = {key: member for key, member in members.items() if isinstance(member, property)}
    stored = getattr(create_example(name), "__dict__", {})
    return {
        "bases": [f"{c.__module__}.{c.__name__}" for c in target.__mro__ if c not in ours],
        "methods": {key: get_parameters(m) for key, m in members.items() if inspect.isroutine(m)},
        "attributes": sorted({*properties, *filter(_is_public, stored)}),
        "writable": sorted(key for key, member in properties.items() if member.fset),
    }


def run_command(*arguments):
    """The exit status and the output of `syncnorm ARGUMENTS`."""
    with contextlib.redirect_stdout(io.StringIO()) as output:
        try:
            status = main(arguments)
        except SystemExit as stop:
            status = stop.code
    return status, output.getvalue()


def get_flags(*command):
    """The flags in a command's help, each with its choices."""
    _, text = run_command(*command, "--help")
    matches = re.findall(r"^  (?:-\w, )?(--[\w-]+)(?: \{(\S+)\})?", text, re.MULTILINE)
    return {flag: choices.split(",") if choices else [] for flag, choices in matches}


def get_doctor_keys():
    """The path of every key in what `syncnorm doctor --json` prints."""

    def get_key_paths(node, prefix):
        if isinstance(node, list):
            return {path for item in node for path in get_key_paths(item, prefix)}
        if not isinstance(node, dict) or prefix.endswith("environment."):
            return set()
        below = (get_key_paths(child, f"{prefix}{key}.") for key, child in node.items())
        return {prefix + key for key in node}.union(*below)

    return sorted(get_key_paths(json.loads(run_command("doctor", "--json")[1]), ""))


def get_string_constants():
    trees = (ast.parse(path.read_text()) for path in SOURCE.rglob("*.py"))
    nodes = (node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Constant))
    return {node.value for node in nodes if isinstance(node.value, str)}


def _create_undone_patch():
    with syncnorm.patch() as patch:
        return patch


def _is_public(name):
    return not name.startswith("_") or name in ("__init__", "__iter__")
