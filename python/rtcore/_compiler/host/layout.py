"""What a module's functions share: the numbers of its variables and functions, shared memory, and sites."""

from dataclasses import dataclass, field

from rtcore._compiler.host.abi import Site
from rtcore._compiler.host.syntax import Function, Place, Variable


def lay_out(variables: list[Variable], start: int = 0) -> tuple[dict[Variable, int], int]:
    """Gives each variable's offset, and the end of the last."""
    offsets = {}
    for variable in variables:
        offsets[variable] = start = aligned(start, variable.alignment)
        start += variable.size
    return offsets, start


def aligned(offset: int, alignment: int) -> int:
    return offset + -offset % alignment


@dataclass
class Layout:
    features: frozenset[str]  # of the processor, as LLVM names them
    checked: bool  # whether the code shows each access to the checker
    variables: dict[Variable, int]  # each one's index in the table of addresses
    functions: dict[Function, int]  # a function's address is its number
    returns: frozenset[Place]  # the source's return statements, if they are known and the code is checked
    shared: dict[Variable, int] = field(default_factory=dict)  # offsets, for the function being translated
    sites: list[Site] = field(default_factory=list)
    declarations: dict[str, str] = field(default_factory=dict)  # of LLVM's intrinsics

    def add_site(self, site: Site) -> int:
        """Sites are counted from 1."""
        self.sites.append(site)
        return len(self.sites)
