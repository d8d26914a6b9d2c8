"""Each layer imports only from those below it, in Python, Cython and C++ alike."""

import ast
import builtins
import gc
import inspect
import os
import re
from asyncio import Future
from collections import deque
from contextvars import ContextVar
from threading import Lock, Thread

import numpy as np
import pytest

import rtcore as rt
from project.support import CHECKOUT

PACKAGE, SOURCES = CHECKOUT / "python/rtcore", CHECKOUT / "src"

# From the bottom up: the entries of src/, and of the package. docs/architecture.md says what each is for.
LAYERS = {
    "table": ["src/include"],
    "backends": ["src/backends"],
    "errors": ["_errors", "_shortage", "_native"],
    "base": ["src/base"],
    "memory": ["src/memory"],
    "interop": ["src/interop"],
    "operations": ["src/ops"],
    "devices and streams": ["src/_rt", "src/shortcuts"],
    "Cython interface": ["src/capi", "capi"],
    "compiler": ["_compiler"],
    "Python layer": ["_core"],
    "public names": ["__init__"],
    "clients": ["src/serving", "src/instrument", "src/pjrt", "_serving", "_observe", "bench", "pjrt"],
    "command line": ["_cli", "__main__"],
}
MAY_NAME_CUDA = ("src/backends", "_compiler", "_core", "bench", "_cli")

COMPILED = sorted(path for path in SOURCES.rglob("*") if path.suffix in (".pyx", ".pxd", ".pxi"))
INTERPRETED = sorted(PACKAGE.rglob("*.py"))


def unit_of(path):
    if path in COMPILED:
        return "src/" + path.relative_to(SOURCES).parts[0].partition(".")[0]
    return path.relative_to(PACKAGE).parts[0].removesuffix(".py")


EXTENSIONS = {"_" + path.stem.lstrip("_"): unit_of(path) for path in COMPILED if path.suffix != ".pxi"}
EXTENSIONS |= {"_cpu": "src/backends", "entering": "_native"}
UNITS = {unit_of(path) for path in INTERPRETED}


def height(unit):
    for index, units in enumerate(LAYERS.values()):
        if unit in units:
            return index
    pytest.fail(f"{unit} has no layer: add it to LAYERS")


def python_imports(node, package):
    """Dotted names, leaving out those imported only for annotations."""
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        base = package[: len(package) + 1 - node.level] if node.level else ()
        yield from (".".join(filter(None, [*base, node.module, alias.name])) for alias in node.names)
    annotations_only = isinstance(node, ast.If) and re.fullmatch(
        r"[\w.]*TYPE_CHECKING", ast.unparse(node.test)
    )
    for child in node.orelse if annotations_only else ast.iter_child_nodes(node):
        yield from python_imports(child, package)


def cython_imports(text):
    text = re.sub(r'(?s:""".*?""")|#.*', "", text)
    for module, names in re.findall(r"^\s*(?:from (\S+) )?c?import (\([^)]*\)|.*)", text, re.MULTILINE):
        for name in filter(str.strip, names.strip("()").split(",")):
            yield f"{module}.{name.split()[0]}".removeprefix(".")


def imports_of(path):
    text = path.read_text("utf-8")
    if path in COMPILED:
        return set(cython_imports(text))
    return set(python_imports(ast.parse(text), path.parent.relative_to(PACKAGE.parent).parts))


def units_used_by(path):
    names = [f"{name}.".split(".") for name in imports_of(path)]
    ours = [name for name in names if name[0] == "rtcore"]
    return {
        EXTENSIONS[name[2]] if name[1] == "_native" else name[1] if name[1] in UNITS else "__init__"
        for name in ours
    }


def test_every_form_of_import_is_seen():
    cython = "from a cimport b, c as d\ncimport e.f\ndef g():\n    from h import (\n  i,  # j\n  k,\n)\n"
    assert list(cython_imports(cython)) == ["a.b", "a.c", "e.f", "h.i", "h.k"]
    source = (
        "import a.b\nif TYPE_CHECKING:\n    import c\ndef f():\n    from .. import d\n    from .e import g"
    )
    assert list(python_imports(ast.parse(source), ("p", "q"))) == ["a.b", "p.d", "p.q.e.g"]


def test_nothing_imports_from_a_layer_above():
    upward = [
        f"{path.relative_to(CHECKOUT)} imports {used}"
        for path in COMPILED + INTERPRETED
        for used in units_used_by(path) | {unit_of(path)}
        if height(used) > height(unit_of(path))
    ]
    assert not upward


def test_only_the_python_layer_names_a_backend():
    users = {unit_of(path) for path in COMPILED + INTERPRETED if units_used_by(path) & {"src/backends"}}
    assert users == {"_core"}


def test_the_compiled_front_knows_no_vendor():
    for path in COMPILED + INTERPRETED:
        if not unit_of(path).startswith(MAY_NAME_CUDA):
            assert not [name for name in imports_of(path) if name.split(".")[0] == "cuda"], path


def test_backends_see_only_the_table():
    # The CPU backend also shares how to idle.
    shared = {"rtcore/backend.h", "yielding.h"}
    for path in (SOURCES / "backends").glob("*/*"):
        if path in COMPILED:
            assert units_used_by(path) <= {"src/include"}, path
        elif path.suffix in (".cpp", ".h"):
            for header in re.findall(r'^#include "(.+)"', path.read_text("utf-8"), re.MULTILINE):
                assert header in shared or ("/" not in header and (path.parent / header).exists()), path


def test_an_extension_is_assembled_from_its_own_folder():
    included = set()
    for path in COMPILED:
        for name in re.findall(r'^\s*include "(.+)"', path.read_text("utf-8"), re.MULTILINE):
            assert path.suffix == ".pyx", path
            assert "/" not in name or (path.name == "_rt.pyx" and name.startswith("ops/")), path
            included.add(path.parent / name)
    assert included == {path for path in COMPILED if path.suffix == ".pxi"}


def test_few_files_lie_loose():
    assert len([path for folder in (SOURCES, PACKAGE) for path in folder.iterdir() if path.is_file()]) <= 16


def code_of(text):
    """Without comments, docstrings, and the text of strings that are not just a name."""
    return re.sub(r'(?s:""".*?""")|#.*|"(?!\w+")(?:\\.|[^"\\\n])*"', "", text)


def definitions_in(text):
    """The names of its types and functions, and of its methods and fields."""
    text = code_of(text)
    outer = r"^(?:cdef class |class |cdef struct |def |cdef [^=(\n]*?)(\w+)(?=[(:])"
    inner = r"^ +(?:def |async def |cdef [^=(\n]*?)(\w+)\(|^    cdef (?:readonly|public) \w+ (\w+)"
    slots = re.findall(r'"(\w+)"', " ".join(re.findall(r"__slots__ = \((.*?)\)", text, re.DOTALL)))
    members = {name for names in re.findall(inner, text, re.MULTILINE) for name in names if name}
    external = set(re.findall(r"^ +(?:ctypedef struct|cppclass) (\w+)", text, re.MULTILINE))
    return set(re.findall(outer, text, re.MULTILINE)) | external, members | set(slots)


# What compiled code may call on objects that users supply, and on C++'s, Python's and NumPy's.
PROTOCOLS = {"dispatch", "dispatch_parallel", "sync", "begin"}
PROTOCOLS |= {
    name
    for kind in (
        dict,
        list,
        set,
        str,
        deque,
        Future,
        ContextVar,
        Thread,
        type(Lock()),
        np.ndarray,
        np,
        os,
        gc,
    )
    for name in dir(kind)
}


def upward_uses(text, own, below, above):
    """What a compiled file reaches above itself without importing it. Each argument is (outer, members)."""
    code = code_of(text)
    only_above = above[0] - own[0] - below[0]
    # One namespace serves a whole extension, and a cast needs no import at run time.
    yield from only_above & set(re.findall(r"(?<![\w.])[A-Z]\w+", code))
    yield from only_above & set(re.findall(r"(?<![\w.])(\w+)\(", code)) - own[1] - set(dir(builtins))
    code = re.sub(r"\b(hooks|table|executor)\.\w+", "", code)
    by_name = re.findall(r"\.(\w+)\(|\.(_[a-z]\w*)|(?:get|has)attr\([^,]+, \"(\w+)\"", code)
    members_above = above[1] - own[1] - below[1] - PROTOCOLS
    yield from (name for names in by_name for name in names if name in members_above and "__" not in name)
    yield from re.findall(r"__name__ (?:==|!=|in |not in ).*", code)


def union(paths):
    found = [definitions_in(path.read_text("utf-8")) for path in paths]
    return tuple(set().union(*(each[part] for each in found)) for part in (0, 1))


@pytest.mark.parametrize(
    "code",
    [
        "(<Stream>owner).resource",
        "cdef Stream stream = owner",
        "helper(1)",
        "(<object>device).stream()",
        "graph._explain",
        'getattr(graph, "_explain")',
        'type(memory).__name__ == "Imported"',
    ],
)
def test_every_way_up_is_seen(code):
    above = definitions_in(
        "cdef class Stream:\n    def stream(self):\n    def _explain(self):\ndef helper():"
    )
    nothing = set(), set()
    assert list(upward_uses(code, nothing, nothing, above))
    assert "__name__" in code or not list(upward_uses(code, nothing, above, above))


def test_compiled_code_casts_to_and_calls_nothing_above_it():
    # Packages that a layer never calls are left out, as their names would be met by chance.
    known = [
        path for path in COMPILED + INTERPRETED if unit_of(path) not in ("src/backends", "src/pjrt", "pjrt")
    ]
    known = [path for path in known if path in COMPILED or unit_of(path) in ("_core", "_serving", "_observe")]
    found = []
    for unit in sorted({unit_of(path) for path in known if path in COMPILED}):
        # _rt.pxd also declares the operations, which are compiled into that extension.
        own = [path for path in known if unit_of(path) == unit]
        level = [path for path in known if path.name != "_rt.pxd" and height(unit_of(path)) <= height(unit)]
        above = [path for path in known if path.name != "_rt.pxd" and height(unit_of(path)) > height(unit)]
        names = union(own), union(level), union(above)
        found += [
            f"{path.name}: {name}" for path in own for name in upward_uses(path.read_text("utf-8"), *names)
        ]
    assert not found


# A public method's name is often also NumPy's, C++'s or a lower class's. So each such call is listed by its
# receiver, which must be of the layer itself or below it.
NAMESAKES = {
    "src/base": "copy.copy deferred.empty other_uses.empty spare_events.empty waiters.empty self.wait "
    "timeline.wait top.set self.activate self.deactivate "
    "self.close",  # `Closing` is a mixin, which any class with `close` may use
    "src/memory": "compactor.fill internal.wait other_uses.empty self.copy self.synchronize table.copy "
    "timeline.wait _current.set",
    "src/interop": "buffer.query imported.synchronize pinned_exports.empty timeline.wait whole.view",
    "src/ops": "Capture.close capture.close graph.close event.wait start.wait end.wait other.wait "
    "timeline.wait handle.query names.update np.empty np.zeros spares.empty table.call table.copy table.fill "
    "table.launch table.parallel whole.synchronize sizes.empty buffer.view view.lock view.unlock",
}


def public_calls(text):
    classes = rt.Device, rt.Stream, rt.Buffer, rt.Event, rt.Graph, rt.Executable
    public = {
        name for cls in classes for name, _ in inspect.getmembers(cls, inspect.isroutine) if name[0] != "_"
    }
    calls = re.findall(r"(\w*)[()\]]*\.(?=(\w+)\()", code_of(text))
    return {f"{receiver}.{name}" for receiver, name in calls if name in public}


@pytest.mark.parametrize("unit", NAMESAKES)
def test_no_public_method_is_called_from_below(unit):
    assert public_calls("(<object>stream).copy(a, b); made().fill(0)") == {"stream.copy", "made.fill"}
    texts = [path.read_text("utf-8") for path in COMPILED if unit_of(path) == unit]
    assert set().union(*map(public_calls, texts)) == set(NAMESAKES[unit].split())


def test_only_the_base_layer_writes_owner_counts_submission_counts_and_lock_holders():
    fields = "owners|address_owners|retired|submitted|completed|query_count|holder|origin|phase|slow_reasons"
    fields += r"|used_on|(?<=timeline\.)current|(?<=fence\.)count|(?<=fences\[-1\]\.)count"
    assignment = re.compile(rf"^[^=(\n]*\.(?:{fields})(?:, [^=(\n]*)? [-+|&]?= .*", re.MULTILINE)
    for written in ("handle.owners += 1", "a.b, timeline.current = 0, 0", "x.lock.holder = 1"):
        assert assignment.search(written)
    assert assignment.search("x.used_on, x.count = t, 1") and assignment.search("t.fences[-1].count = 1")
    for path in COMPILED:
        if unit_of(path) != "src/base":
            code = re.sub(r"\(<\w+>([\w.\[\]-]+)\)", r"\1", code_of(path.read_text("utf-8")))
            assert not assignment.findall(code), path
