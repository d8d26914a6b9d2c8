from collections.abc import Callable
from typing import Any, TypeVar

_Result = TypeVar("_Result")

def add_observer(observer: Callable[..., Any]) -> None: ...
def remove_observer(observer: Callable[..., Any]) -> None: ...
def is_observed() -> bool: ...
def observe(
    name: str,
    target: object,
    arguments: tuple[Any, ...],
    options: dict[str, Any],
    proceed: Callable[[], _Result],
) -> _Result: ...
