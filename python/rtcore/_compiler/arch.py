"""Target architectures, and which code runs where."""

import re
from dataclasses import dataclass

CPU = "cpu"

_NAME = re.compile(r"(sm|compute)_([1-9][0-9]{1,2})([af]?)")


@dataclass(frozen=True)
class GpuArch:
    number: int  # 90 for compute capability 9.0
    suffix: str = ""  # "a": this GPU alone; "f": its family
    virtual: bool = False  # PTX, which the driver compiles

    @classmethod
    def parse(cls, name: str) -> "GpuArch | None":
        match = _NAME.fullmatch(name)
        return cls(int(match[2]), match[3], match[1] == "compute") if match else None

    def __str__(self) -> str:
        return f"{'compute' if self.virtual else 'sm'}_{self.number}{self.suffix}"

    def runs_on(self, device: "GpuArch") -> bool:
        if self.suffix == "a":
            return self.number == device.number
        if self.virtual and not self.suffix:
            return self.number <= device.number
        return self.number // 10 == device.number // 10 and self.number <= device.number


def checked(arch: object) -> str:
    if not isinstance(arch, str):
        raise TypeError(f'arch must be a string such as "sm_90", not {type(arch).__name__}')
    name = arch.strip().lower()
    if name != CPU and GpuArch.parse(name) is None:
        raise ValueError(
            f'{arch!r} is not an architecture. Use "sm_90" or the like for a GPU ("sm_90a" and "sm_100f" '
            'too), "compute_90" for PTX, or "cpu".'
        )
    return name
