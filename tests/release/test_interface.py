"""Programs written against an earlier release still run."""

import inspect
import json
import pkgutil
from pathlib import Path

import pytest

import syncnorm
from tests.release import interface

DOCS = Path(__file__).parents[2] / "docs"
RECORDS = {
    path.parent.name: json.loads(path.read_text())
    for path in sorted(Path(__file__).parent.glob("stored/*/interface.json"))
}
NAMES = [(release, name) for release, record in RECORDS.items() for name in record["names"]]


def assert_compatible(function, recorded):
    """A signature may gain optional parameters, where they move no positional one."""
    actual = interface.get_parameters(function)
    known = {name for name, _, _ in recorded}
    assert [parameter for parameter in actual if parameter[0] in known] == recorded, function
    positional = [parameter for parameter in recorded if "positional" in parameter[1]]
    assert actual[: len(positional)] == positional, function
    for name, kind, default in actual:
        assert name in known or default is not None or "variadic" in kind, (function, name)


@pytest.mark.parametrize(
    "changed",
    [
        lambda a, b=1: None,
        lambda a, b=2, *, c=None: None,
        lambda x, b=1, *, c=None: None,
        lambda a, new=0, b=1, *, c=None: None,
        lambda a, *, b=1, c=None: None,
        lambda a, b=1, *, c=None, new: None,
    ],
)
def test_the_comparison_notices_a_breaking_change(changed):
    recorded = interface.get_parameters(lambda a, b=1, *, c=None: None)
    assert_compatible(lambda a, b=1, new=0, *, newer=0, c=None: None, recorded)
    with pytest.raises(AssertionError):
        assert_compatible(changed, recorded)


@pytest.mark.parametrize(("release", "name"), NAMES)
def test_signatures_and_attributes(release, name):
    recorded, target = RECORDS[release]["names"][name], pkgutil.resolve_name(name)
    if "parameters" in recorded:
        assert_compatible(target, recorded["parameters"])
        return
    assert inspect.isclass(target)
    for base in recorded["bases"]:
        assert issubclass(target, pkgutil.resolve_name(base))
    for method, parameters in recorded["methods"].items():
        assert_compatible(getattr(target, method), parameters)
    if recorded["attributes"]:
        instance = interface.create_example(name)
        assert isinstance(instance, target)
        values = {key: getattr(instance, key) for key in recorded["attributes"]}
        for key in recorded["writable"]:
            setattr(instance, key, values[key])


@pytest.mark.parametrize("release", RECORDS)
def test_exported_names(release):
    assert set(RECORDS[release]["all"]) <= set(syncnorm.__all__)


@pytest.mark.parametrize("release", RECORDS)
def test_command_line(release):
    for command, recorded in RECORDS[release]["flags"].items():
        actual = interface.get_flags(*command.split())
        for flag, choices in recorded.items():
            assert set(choices) <= set(actual[flag]), flag
    assert set(RECORDS[release]["doctor keys"]) <= set(interface.get_doctor_keys())


@pytest.mark.parametrize("release", RECORDS)
def test_finding_codes_and_variables_are_in_the_source_and_the_manual(release):
    """The tests of `check`, the kernels and the transports show what each one does."""
    recorded = {*RECORDS[release]["finding codes"], *RECORDS[release]["variables"]}
    assert recorded <= interface.get_string_constants()
    manual = "".join(page.read_text() for page in DOCS.rglob("*.md"))
    assert not {name for name in recorded if f"`{name}" not in manual}
