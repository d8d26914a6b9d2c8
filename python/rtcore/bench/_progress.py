"""A progress bar that is drawn between samples, and has no thread to disturb them."""

import shutil
import sys
from time import monotonic
from typing import Protocol, Self

_BAR_WIDTH = 24
_REDRAW_SECONDS = 0.1


class Progress(Protocol):
    """Where a run reports how far it has got."""

    @property
    def is_due(self) -> bool: ...

    def draw(self, share: float, label: str) -> None: ...

    def attend(self) -> None:
        """Called often while a worker process is waited for."""


class ProgressBar:
    """One line on standard error. `shown=None` means: if that is a terminal."""

    def __init__(self, shown: bool | None) -> None:
        self._file = sys.stderr
        self._shown = self._file is not None and (self._file.isatty() if shown is None else shown)
        self._due = 0.0
        self._width = shutil.get_terminal_size().columns - 1

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._shown:
            self._write("")

    @property
    def is_due(self) -> bool:
        return self._shown and monotonic() >= self._due

    def draw(self, share: float, label: str) -> None:
        self._due = monotonic() + _REDRAW_SECONDS
        bar = "#" * int(share * _BAR_WIDTH)
        # In ASCII each character takes one column, so the line cannot wrap.
        self._write(f"[{bar:.<{_BAR_WIDTH}}] {share:4.0%} {label.encode('ascii', 'replace').decode()}")

    def attend(self) -> None:
        pass

    def _write(self, line: str) -> None:
        print(f"\r{line[: self._width]:{self._width}}\r", end="", file=self._file, flush=True)
