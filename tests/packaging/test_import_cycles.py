"""No source file imports itself through others, even inside a function or for type checking."""

import ast
import graphlib
import importlib.util
from pathlib import Path

import pytest

import syncnorm


def build_import_graph(package_directory):
    """The modules that each module of the package names in an import statement."""
    paths = {
        ".".join(path.relative_to(package_directory.parent).with_suffix("").parts): path
        for path in package_directory.rglob("*.py")
    }
    modules = {name.removesuffix(".__init__") for name in paths}
    graph = {}
    for name, path in paths.items():
        imported = set()
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                imported.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                relative_name = "." * node.level + (node.module or "")
                source = importlib.util.resolve_name(relative_name, name.rpartition(".")[0])
                members = (f"{source}.{alias.name}" for alias in node.names)
                imported.update(member if member in modules else source for member in members)
        graph[name.removesuffix(".__init__")] = imported & modules
    return graph


def test_source_has_no_import_cycle():
    graph = build_import_graph(Path(syncnorm.__file__).parent)
    assert "syncnorm.errors" in graph["syncnorm"]
    graphlib.TopologicalSorter(graph).prepare()  # its error lists the cycle


@pytest.mark.parametrize(
    "source",
    [
        "import package.first",
        "from . import first",
        "def load():\n    from package.first import value",
        "if TYPE_CHECKING:\n    from package import first",
    ],
)
def test_each_form_of_import_closes_a_cycle(tmp_path, source):
    (package := tmp_path / "package").mkdir()
    (package / "first.py").write_text("from package.second import value")
    (package / "second.py").write_text(source)
    with pytest.raises(graphlib.CycleError):
        graphlib.TopologicalSorter(build_import_graph(package)).prepare()
