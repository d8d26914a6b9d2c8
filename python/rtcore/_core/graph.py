"""The public graphs and executables."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from rtcore._errors import Error, GraphError, OutOfMemoryError
from rtcore._native import _rt

# In the order of CUgraphNodeType. Those past "host" come from other libraries.
_NODE_KINDS = (
    "kernel",
    "memcpy",
    "memset",
    "host",
    "graph",
    "empty",
    "wait_event",
    "event_record",
    "semaphore_signal",
    "semaphore_wait",
    "mem_alloc",
    "mem_free",
    "batch_mem_op",
    "conditional",
)


class GraphNode(NamedTuple):
    """One operation in a graph."""

    kind: str  # "kernel", "memcpy", "memset" or "host", for work queued through rtcore
    name: str | None  # of a kernel that rtcore launched
    handle: int


def _node(handle: int, kind: int, name: str | None) -> GraphNode:
    return GraphNode(_NODE_KINDS[kind] if 0 <= kind < len(_NODE_KINDS) else "unknown", name, handle)


def _quoted(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", " ") + '"'


def owners_in(keep: Iterable[object]) -> tuple[object, ...]:
    # Iterating over an array or a buffer would keep its parts at best.
    if not isinstance(keep, Iterable) or hasattr(keep, "dtype"):
        raise TypeError(f"keep must be a list of objects, not {type(keep).__name__}")
    return tuple(keep)


class Graph(_rt.Graph):
    """Captured work. It owns every buffer, array, kernel and callback that the work uses."""

    __module__ = "rtcore"
    __slots__ = ("__weakref__",)

    @staticmethod
    def adopt(device: _rt.Device, handle: int, *, keep: Iterable[object] = ()) -> Graph:
        """A graph that another library captured. `keep` names the owners of all that it uses.

        The result is a copy, and the handle stays that library's to destroy. A graph with memory or
        conditional nodes cannot be copied, so it is borrowed, and `keep` must name its owner too.
        """
        return _rt.adopt(device, handle, owners_in(keep))  # type: ignore[arg-type]

    @property
    def nodes(self) -> list[GraphNode]:
        """Its operations, each with a `kind`."""
        return [_node(*fields) for fields in self._structure()[0]]

    def to_dot(self) -> str:
        """The nodes and their dependencies, in Graphviz's DOT language."""
        described, edges = self._structure()
        nodes = [_node(*fields) for fields in described]
        number = {node.handle: index for index, node in enumerate(nodes)}
        lines = [
            f"  n{index} [label={_quoted(node.kind if node.name is None else f'{node.kind} {node.name}')}];"
            for index, node in enumerate(nodes)
        ]
        lines += [f"  n{number[source]} -> n{number[target]};" for source, target in edges]
        return "\n".join(["digraph rtcore {", *lines, "}", ""])

    def _explain_error(self, error: Error, handle: int, reason: str | None) -> Error:
        """Adds the node at fault and the reason to a failure to instantiate or update from this graph."""
        node = next((node for node in self.nodes if node.handle == handle), None) if handle else None
        log = reason or str(error)
        if error.fatal or isinstance(error, OutOfMemoryError):
            vars(error).update(node=node, log=log)
            return error
        place = "" if node is None else f" at a {node.kind} node" + (f" ({node.name})" if node.name else "")
        message = f"{error} The reason{place}: {reason}." if reason else str(error)
        return GraphError(message, node=node, log=log, code=error.code, name=error.name, call=error.call)

    def __repr__(self) -> str:
        return f"<rtcore.Graph on {self.device}{', closed' if self.closed else ''} at {id(self):#x}>"


class Parameter(_rt.GraphParameter):
    """A kernel argument or a grid that `Executable.set` can change after the capture."""

    __module__ = "rtcore"
    __slots__ = ("__weakref__",)

    def __repr__(self) -> str:
        return f"rtcore.Parameter({self.value!r})"


class Executable(_rt.Executable):
    """A graph that is ready to launch. It owns what the graph uses, and outlives it."""

    __module__ = "rtcore"
    __slots__ = ("__weakref__",)

    def __repr__(self) -> str:
        return f"<rtcore.Executable on {self.device}{', closed' if self.closed else ''} at {id(self):#x}>"
