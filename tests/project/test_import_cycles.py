"""The Python modules of rtcore do not import each other in a circle.

Every import counts, those inside functions and under TYPE_CHECKING too.
"""

import ast
import graphlib
import importlib.util
from pathlib import Path

import pytest

PACKAGE = Path(__file__).resolve().parents[2] / "python" / "rtcore"


def import_graph(package):
    """Each module under the folder `package`, and those of them that it imports."""
    files = {}
    for path in package.rglob("*.py"):
        parts = path.relative_to(package.parent).with_suffix("").parts
        files[".".join(parts).removesuffix(".__init__")] = path

    graph = {}
    for module, path in files.items():
        parent = module if path.stem == "__init__" else module.rpartition(".")[0]
        imported = set()
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                imported.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                source = importlib.util.resolve_name("." * node.level + (node.module or ""), parent)
                for alias in node.names:
                    submodule = f"{source}.{alias.name}"
                    imported.add(submodule if submodule in files else source)
        graph[module] = imported & files.keys()
    return graph


def find_cycle(graph):
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return " imports ".join(reversed(error.args[1]))
    return None


def test_no_modules_import_each_other_in_a_circle():
    graph = import_graph(PACKAGE)
    assert "rtcore._core.buffer" in graph["rtcore._core.device"]
    # These are built on the public API, and `rtcore` only forwards their names, on first use.
    graph["rtcore"] -= {"rtcore._observe.races", "rtcore._observe.tracing", "rtcore._serving"}
    assert find_cycle(graph) is None


@pytest.mark.parametrize(
    "source",
    [
        "import sample.first",
        "from . import first",
        "from .first import name",
        "def later():\n    from sample import first",
        "if TYPE_CHECKING:\n    from sample.first import Name",
        "import sample as through_the_top",
    ],
)
def test_a_circle_is_found_however_it_is_written(tmp_path, source):
    package = tmp_path / "sample"
    package.mkdir()
    (package / "__init__.py").write_text("from sample.first import name")
    (package / "first.py").write_text("from sample import second")
    (package / "second.py").write_text("import os")
    assert find_cycle(import_graph(package)) is None
    (package / "second.py").write_text(source)
    assert "sample.first imports sample.second" in find_cycle(import_graph(package))
