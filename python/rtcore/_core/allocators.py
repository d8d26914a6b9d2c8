"""The public allocators."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple, Self

from rtcore._errors import ClosedError
from rtcore._native import _memory
from rtcore._native._base import Closing, Guard, contextmanager
from rtcore._native._memory import ANY

Key = str | int

_HOLDERS_IN_AN_ERROR = 5
_PARTS_IN_AN_ERROR = 3
_UNTAGGED = "-"

Allocator = _memory.Allocator


class PoolAllocator(_memory.PoolAllocator):
    """Keeps freed memory for reuse, in stream order.

    It reserves at most `limit` bytes of `upstream`, `block_size` at a time. With `max_idle`, it gives a
    block back as soon as it holds more than that unused.
    """

    __module__ = "rtcore"
    __slots__ = ("__weakref__",)

    def compact(self) -> int:
        """Moves movable buffers together, after their queued work, and returns the bytes given back."""
        from rtcore._native._memory import compact

        return compact(self)

    def __repr__(self) -> str:
        try:
            return f"<rtcore.PoolAllocator, {_size(self.used_bytes)} used of {_size(self.reserved_bytes)}>"
        except TypeError:
            return "<rtcore.PoolAllocator, not set up>"


class Usage(NamedTuple):
    """A snapshot of one account. `allocations` counts the live ones."""

    current_bytes: int = 0
    peak_bytes: int = 0
    allocations: int = 0
    total_allocations: int = 0


def _size(nbytes: int) -> str:
    for unit, shift in (("TiB", 40), ("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if nbytes >> shift:
            return f"{nbytes / 2**shift:.1f} {unit}"
    return f"{nbytes} B"


def _cell(tag: object) -> str:
    text = _UNTAGGED if tag is None else str(tag)
    return text if text.isprintable() else repr(text)


class TrackingAllocator(_memory.TrackingAllocator):
    """Counts the bytes that pass through it to `upstream`, by key, subkey and semantic."""

    __module__ = "rtcore"
    __slots__ = ("__weakref__",)

    @contextmanager
    def scope(self, key: Key | None, subkey: Key | None = None) -> Iterator[None]:
        """Counts what this thread or task allocates inside a `with` block under a key."""
        with Guard(partial(self._enter, key, subkey), self._current.reset):
            yield

    def set_key(self, key: Key | None, subkey: Key | None = None) -> None:
        """Counts what this thread or task allocates from now on under a key; with None, under none."""
        self._enter(key, subkey)

    def usage(
        self, key: Key | None = None, subkey: Key | None = None, *, semantic: str | None = None
    ) -> Usage:
        """The account of everything, of a key or of one of its subkeys; with `semantic`, of that part."""
        if key is None and subkey is not None:
            raise ValueError("a subkey needs a key")
        tally = self._tallies.get(tuple(ANY if tag is None else tag for tag in (key, subkey, semantic)))
        return Usage() if tally is None else _snapshot(tally)

    def keys(self) -> list[Key]:
        """The keys that have held memory, oldest first."""
        return list(dict.fromkeys(key for (key, _, _), _ in self._accounts() if key is not None))

    def subkeys(self, key: Key) -> list[Key]:
        """The subkeys of a key that have held memory, oldest first."""
        found = (subkey for (owner, subkey, _), _ in self._accounts() if owner == key and subkey is not None)
        return list(dict.fromkeys(found))

    def report(self) -> str:
        """A table of the accounts, the largest first."""
        rows = [("key", "subkey", "semantic", "current", "peak", "live", "made")]
        for tags, usage in [*self._ranked(), (("total", "", ""), self.usage())]:
            sizes = _size(usage.current_bytes), _size(usage.peak_bytes)
            counts = str(usage.allocations), str(usage.total_allocations)
            rows.append((*map(_cell, tags), *sizes, *counts))  # type: ignore[arg-type]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        aligns = "<<<>>>>"
        return "\n".join(
            "  ".join(
                f"{cell:{align}{width}}" for cell, align, width in zip(row, aligns, widths, strict=True)
            )
            for row in rows
        )

    def _accounts(self) -> list[tuple[tuple[Key | None, ...], Usage]]:
        return [
            (tags, _snapshot(tally))
            for tags, tally in dict(self._tallies).items()
            if ANY not in tags and tally.total_allocations
        ]

    def _ranked(self) -> list[tuple[tuple[Key | None, ...], Usage]]:
        return sorted(self._accounts(), key=lambda account: account[1], reverse=True)

    def _largest_holders(self) -> str:
        by_key: dict[Key | None, list[tuple[str, int]]] = {}
        for (key, *rest), usage in self._ranked():
            if usage.current_bytes:
                part = "/".join(_cell(tag) for tag in rest if tag is not None)
                by_key.setdefault(key, []).append((part, usage.current_bytes))
        totals = {key: sum(nbytes for _, nbytes in parts) for key, parts in by_key.items()}
        holders = []
        for key in sorted(totals, key=totals.__getitem__, reverse=True)[:_HOLDERS_IN_AN_ERROR]:
            parts = [f"{part} {_size(nbytes)}" for part, nbytes in by_key[key][:_PARTS_IN_AN_ERROR] if part]
            detail = f" ({', '.join(parts)})" if parts else ""
            holders.append(f"{'no key' if key is None else _cell(key)} {_size(totals[key])}{detail}")
        return f" Largest holders: {', '.join(holders)}." if holders else ""

    def __repr__(self) -> str:
        usage = self.usage()
        return f"<rtcore.TrackingAllocator, {_size(usage.current_bytes)} in {usage.allocations} allocations>"


def _snapshot(tally: _memory.Counters) -> Usage:
    return Usage(tally.current_bytes, tally.peak_bytes, tally.allocations, tally.total_allocations)


class Temporaries(_memory.Temporaries, Closing):
    """Memory that several captures share for `s.empty` and `s.scratch`: pass it to `s.capture`.

    Capture the largest graph first. Their executables must not run at the same time.
    """

    __module__ = "rtcore"
    __slots__ = ("__weakref__",)

    def __enter__(self) -> Self:
        if self.closed:
            raise ClosedError("The temporaries are closed.")
        return self

    def __repr__(self) -> str:
        return f"<rtcore.Temporaries, {'closed' if self.closed else _size(self.reserved_bytes)}>"
