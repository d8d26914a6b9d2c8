"""What the user asked to have compiled, checked and decoded."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Request:
    text: str  # decoded, with "\n" line ends and no byte order mark
    name: str  # the module's name
    filename: str  # what diagnostics and __FILE__ call the source
    arch: str
    directory: str | None = None  # where a source file lies; quoted includes are sought there first
    headers: Mapping[str, str] = field(default_factory=dict)  # name to decoded text
    include_dirs: tuple[str, ...] = ()  # absolute; those given as -I options are among them
    options: tuple[str, ...] = ()  # NVRTC's, one word each: "-DN=4", "-UN", "--use_fast_math"
    instances: tuple[str, ...] = ()  # template instances, such as "axpy<float>"
