"""One stream's accesses to one space, which can be found by age and by the bytes that they cover."""

from __future__ import annotations

from bisect import bisect_left
from collections import OrderedDict
from typing import Generic, TypeVar

Entry = TypeVar("Entry")
Key = tuple[int, int, bool, bool, tuple[object, ...]]  # start, stop, exact, writes, layout


class History(Generic[Entry]):
    """The latest entry for each range and kind of access, the oldest first.

    Keys are also kept sorted, in groups whose sizes are within a factor of two. A range that reaches a byte
    starts at most its group's size before it, so a search looks only at neighbours. A key is indexed first
    and unindexed last, so that an interrupt leaves at worst a key with no entry.
    """

    __slots__ = ("_entries", "_groups")

    def __init__(self) -> None:
        self._entries: OrderedDict[Key, Entry] = OrderedDict()
        self._groups: dict[tuple[int, bool], list[Key]] = {}

    def __len__(self) -> int:
        return len(self._entries)

    def get(self, key: Key) -> Entry | None:
        return self._entries.get(key)

    def entries(self) -> list[Entry]:
        return list(self._entries.values())

    def newest(self) -> Entry | None:
        return next(reversed(self._entries.values()), None)

    def put(self, key: Key, entry: Entry) -> Entry | None:
        """Makes it the newest, and returns the entry whose place it took."""
        replaced = self._entries.get(key)
        if replaced is None:
            keys, position = self._place(key)
            if keys[position : position + 1] != [key]:
                keys.insert(position, key)
        self._entries[key] = entry
        self._entries.move_to_end(key)
        return replaced

    def remove(self, key: Key) -> None:
        self._entries.pop(key, None)
        keys, position = self._place(key)
        if keys[position : position + 1] == [key]:
            del keys[position]

    def remove_oldest(self) -> None:
        self.remove(next(iter(self._entries)))

    def overlapping(self, start: int, stop: int, *, reads: bool) -> list[Entry]:
        """The writes that share a byte with the range, and the reads too if asked."""
        found = []
        for (bits, writes), keys in dict(self._groups).items():
            if writes or reads:
                for key in keys[bisect_left(keys, (start - (1 << bits),)) : bisect_left(keys, (stop,))]:
                    if key[1] > start and (entry := self._entries.get(key)) is not None:
                        found.append(entry)
        return found

    def _place(self, key: Key) -> tuple[list[Key], int]:
        start, stop, _, writes, _ = key
        keys = self._groups.setdefault(((stop - start).bit_length(), writes), [])
        return keys, bisect_left(keys, key)
