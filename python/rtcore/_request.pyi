from typing import Any, final

import numpy as np
from numpy.typing import NDArray

from rtcore import Buffer, Stream

def uses_elsewhere(buffer: Buffer, stream: Stream) -> set[object]: ...
def convert_numbers(value: object, dtype: np.dtype[Any], what: str) -> NDArray[Any]: ...

@final
class Field:
    def __new__(cls, name: str, dtype: np.dtype[Any], shape: tuple[int, ...], pad: bytes) -> Field: ...

@final
class Request:
    def result(self) -> dict[str, NDArray[Any]]: ...

@final
class Line: ...
