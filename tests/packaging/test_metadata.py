"""The versions that pyproject.toml, the Makefile and CI name agree."""

import re
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[2]
SETTINGS = tomllib.loads((ROOT / "pyproject.toml").read_text())


def test_oldest_environment_pins_the_lower_bounds():
    bounds = dict(requirement.split(">=") for requirement in SETTINGS["project"]["dependencies"])
    requirements = (ROOT / "tests/packaging/oldest.txt").read_text()
    assert dict(re.findall(r"^(\w+)==(.+)\.\*$", requirements, re.MULTILINE)) == bounds


def test_ruff_targets_the_python_of_the_oldest_environment():
    minor_version = SETTINGS["tool"]["ruff"]["target-version"].removeprefix("py3")
    assert f"== (3, {minor_version})" in (ROOT / "make/packaging.mk").read_text()


def test_default_python_is_the_oldest_that_the_package_allows():
    version = (ROOT / ".python-version").read_text().strip()
    assert SETTINGS["project"]["requires-python"] == f">={version}"
