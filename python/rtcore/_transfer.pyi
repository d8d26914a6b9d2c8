from typing import Any

from numpy.typing import NDArray

import rtcore as rt

def as_array(operand: object) -> NDArray[Any]: ...
def prepare_blocking_copy(target: object, source: object) -> rt.Device | None: ...
