from typing import Any

from numpy.typing import NDArray

from rtcore._pjrt_array import Array

def export(array: Array, device_type: int, device_id: int, versioned: bool, copied: bool) -> Any: ...
def export_host_copy(host: NDArray[Any], versioned: bool) -> Any: ...
