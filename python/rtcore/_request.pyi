from typing import Any, final

import numpy as np
from numpy.typing import NDArray

def convert_numbers(value: object, dtype: np.dtype[Any], what: str) -> NDArray[Any]: ...

@final
class Field:
    def __new__(cls, name: str, dtype: np.dtype[Any], shape: tuple[int, ...], pad: bytes) -> Field: ...

@final
class Request: ...

@final
class Line: ...
