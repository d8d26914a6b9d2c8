"""Makes a compiled `__enter__` and its `with` block one step for signals.

Python 3.14 looks for signals after it has called a compiled `__enter__`, and before the block has begun. A
handler that raises there skips `__exit__`. It does not look after a Python function, or after a subscript.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any


def uninterrupted(enter: Callable[[Any], Any]) -> Callable[[Any], Any]:
    if sys.version_info < (3, 14):
        return enter

    class Call:
        __getitem__ = staticmethod(enter)

    call = Call()

    @functools.wraps(enter)
    def __enter__(self: object) -> Any:
        return call[self]

    return __enter__
