"""The public buffer, and the blocking copy."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Self

import numpy as np

from rtcore import _buffer, _transfer
from rtcore._core import current
from rtcore._errors import ClosedError

if TYPE_CHECKING:
    from numpy.typing import NDArray


class Buffer(_buffer.Buffer):
    """Contiguous memory with a shape and a dtype. Indexing and `view` give views of the same memory."""

    __module__ = "rtcore"
    __slots__ = ("__weakref__",)

    def numpy(self) -> NDArray[Any]:
        """A copy of the contents, once the work queued on them is done."""
        self.synchronize()
        array = np.empty(self.shape, self.dtype)
        copy(array, self)
        return array

    def __enter__(self) -> Self:
        if self.closed:
            raise ClosedError("The buffer is closed.")
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        state = ", closed" if self.closed else ", pinned" if self._pinned else ""
        return f"<rtcore.Buffer {self.dtype}{list(self.shape)} on {self.device}{state}>"


def copy(dst: object, src: object) -> None:
    """Copies between buffers and host arrays, after the work queued on either, and waits."""
    device = _transfer.prepare_blocking_copy(dst, src)
    if device is None:
        from rtcore._core import registry

        device = current.device() or registry.device("cpu")
    stream = current.blocking_stream(device)
    stream.copy(dst, src)
    stream.synchronize()
