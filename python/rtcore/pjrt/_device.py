"""The public device."""

from rtcore._native import _pjrt


class Device(_pjrt.Device):
    """One of a client's devices. It keeps the client alive."""

    __module__ = "rtcore.pjrt"
    __slots__ = ("__weakref__",)

    def __repr__(self) -> str:
        return f"<rtcore.pjrt.Device {self.id}, {self.kind}>"
