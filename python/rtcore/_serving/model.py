"""The arguments that a pipeline and a graph runner have in common, checked."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import rtcore as rt
from rtcore._core.graph import owners_in
from rtcore._native._base import reraise_interrupt
from rtcore._native._serving import Field, Layout, holds_for
from rtcore._serving.row import Ragged, Row, to_count, to_counts

MAX_BUCKETS = 1024
MAX_BUCKET_ROWS = 2**31 - 1
MAX_RAGGED_ROWS = 1 << 20

Forward = Callable[..., object]
Call = Callable[[rt.Stream, int, Sequence[rt.Buffer]], object]


class Port(NamedTuple):
    """A buffer that `forward` gets."""

    row: Row | Ragged
    is_input: bool
    rows: int | None  # None: as many as the bucket


def _check_rows(rows: Mapping[str, Any], what: str, owner: str) -> dict[str, Row | Ragged]:
    kinds, expected = ((Row, Ragged), "rt.Row or rt.Ragged") if owner == "pipeline" else ((Row,), "rt.Row")
    if not isinstance(rows, Mapping):
        raise TypeError(f"{what}s must map names to {expected}, not be a {type(rows).__name__}")
    for name, row in rows.items():
        if not isinstance(name, str):
            raise TypeError(f"the name of an {what} must be a string, not {type(name).__name__}")
        if not isinstance(row, kinds):
            raise TypeError(f"{what} {name!r} of a {owner} must be an {expected}, not {type(row).__name__}")
    return {sys.intern(str.__str__(name)): row for name, row in rows.items()}


def _check_names(inputs: Mapping[str, Row | Ragged], outputs: Mapping[str, Row | Ragged], owner: str) -> None:
    if not inputs:
        raise ValueError(f"a {owner} needs at least one input")
    for name, row in inputs.items():
        if name == "timeout" or name.startswith("_"):
            raise ValueError(
                f"{name!r} cannot be an input: 'timeout' and names that start with '_' are options"
            )
        if name in outputs:
            raise ValueError(f"{name!r} cannot be both an input and an output")
        if isinstance(row, Ragged) and f"{name}_offsets" in {*inputs, *outputs}:
            raise ValueError(f"'{name}_offsets' is taken: it names the offsets of the ragged input {name!r}")


def _check_max_rows(
    inputs: Mapping[str, Row | Ragged], outputs: Mapping[str, Row | Ragged], max_rows: int | None
) -> int | None:
    if any(isinstance(row, Ragged) for row in inputs.values()):
        if max_rows is None:
            raise ValueError("a ragged input needs max_rows, the most requests that one batch can have")
        return to_count(max_rows, "max_rows", 1, MAX_RAGGED_ROWS)
    if any(isinstance(row, Ragged) for row in outputs.values()):
        raise ValueError("a ragged output needs a ragged input, whose lengths it takes")
    if max_rows is not None:
        raise ValueError("max_rows is for ragged inputs. Without one, the largest bucket limits a batch")
    return None


def _adapt(forward: Forward, places: Mapping[str, int], optional: set[str]) -> Call:
    """`places` gives the index of each parameter's buffer. A `forward` with names may omit the `optional`."""
    if not callable(forward):
        raise TypeError(f"forward must be a function, not {type(forward).__name__}")

    def by_position(stream: rt.Stream, n: int, buffers: Sequence[rt.Buffer]) -> object:
        return forward(stream, n, *(buffers[index] for index in places.values()))

    def by_name(stream: rt.Stream, n: int, buffers: Sequence[rt.Buffer]) -> object:
        return forward(stream, n, **{name: buffers[places[name]] for name in names})

    try:
        signature = inspect.signature(forward)
    except (TypeError, ValueError) as error:
        reraise_interrupt(error)
        return by_position
    parameters = list(signature.parameters.values())
    if not any(parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters):
        for names in ([*places], [name for name in places if name not in optional - {*signature.parameters}]):
            try:
                signature.bind(None, 0, **dict.fromkeys(names))
            except TypeError as error:
                reraise_interrupt(error)
            else:
                return by_name
    expected = f"forward must take (stream, n, {', '.join(places)})"
    try:
        signature.bind(None, 0, *places)
    except TypeError as error:
        reraise_interrupt(error)
        raise TypeError(f"{expected}: {error}") from None
    for parameter, name in zip(parameters[2:], places, strict=False):
        if parameter.kind is parameter.VAR_POSITIONAL:
            break
        if parameter.name != name and parameter.name in places:
            raise TypeError(f"{expected}, but has {parameter.name} in the place of {name}")
    return by_position


def _fields(rows: Mapping[str, Row | Ragged]) -> tuple[Field, ...]:
    return tuple(
        Field(name, row.dtype, row.shape, row._pad_bytes(), isinstance(row, Ragged))
        for name, row in rows.items()
    )


class Model:
    """A forward function, with what it takes and gives. `owner` is "pipeline" or "runner"."""

    def __init__(
        self,
        owner: str,
        forward: Forward,
        inputs: Mapping[str, Any],
        outputs: Mapping[str, Any],
        buckets: Iterable[int],
        keep: Iterable[object],
        max_rows: int | None,
    ) -> None:
        inputs, outputs = _check_rows(inputs, "input", owner), _check_rows(outputs, "output", owner)
        _check_names(inputs, outputs, owner)
        max_rows = _check_max_rows(inputs, outputs, max_rows)
        sizes = to_counts(buckets, "buckets", "a bucket", MAX_BUCKETS, MAX_BUCKET_ROWS)
        if not sizes:
            raise ValueError(f"a {owner} needs at least one bucket")
        self.inputs: Mapping[str, Any] = MappingProxyType(inputs)
        self.outputs: Mapping[str, Any] = MappingProxyType(outputs)
        self.buckets = tuple(sorted(set(sizes)))
        self.layout = Layout(owner, _fields(inputs), _fields(outputs), self.buckets, max_rows)

        # The inputs, the outputs, and then the offsets, which all ragged inputs share.
        self.ports: list[Port] = []
        places: dict[str, int] = {}
        for name, row in (inputs | outputs).items():
            places[name] = len(self.ports)
            self.ports.append(Port(row, name in inputs, None if isinstance(row, Ragged) else max_rows))
            if name in inputs and isinstance(row, Ragged):
                places[f"{name}_offsets"] = len(inputs) + len(outputs)
        if max_rows is not None:
            self.ports.append(Port(Row((), "int32"), True, max_rows + 1))
        self.call = _adapt(forward, places, {*places} - {*inputs, *outputs})

        keep = owners_in(keep)
        self.held, self.kept = holds_for(keep), (forward, keep)
