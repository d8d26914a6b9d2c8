from collections.abc import Callable
from typing import Any

import rtcore as rt

def export_buffer(
    buffer: rt.Buffer, device_type: int, device_id: int, versioned: bool, copied: bool
) -> object: ...
def check_contiguous(shape: tuple[int, ...], strides: tuple[int, ...] | None, step: int) -> None: ...
def import_capsule(
    capsule: object, place_of: Callable[[int, int], tuple[rt.Device, bool]], for_copy: bool
) -> Any: ...
