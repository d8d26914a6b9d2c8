"""Which waiting lanes have gone past a barrier, and which are only on their way out of the kernel."""

import re
from collections.abc import Mapping

from rtcore._compiler.host.flow import Block, members
from rtcore._compiler.host.syntax import Place
from rtcore._compiler.includes import blank_comments_and_literals

_RETURN = r"\breturn\s*(?:;|[\w:]+(?:<[^;()]*>)?\s*\([^;]*\)\s*;)"  # a void function may return a call
_MACRO = re.compile(r"#[ \t]*define[ \t]+(\w+)((?:\\\r?\n|.)*)")


def find_returns(files: Mapping[str, str]) -> list[tuple[str, int]]:
    """The file and line of each return that may have no value, and of each use of a macro that has one."""
    files = {name: blank_comments_and_literals(text) for name, text in files.items()}
    macros = (match for text in files.values() for match in _MACRO.finditer(text))
    pattern = re.compile("|".join([_RETURN, *(rf"\b{m[1]}\b" for m in macros if re.search(_RETURN, m[2]))]))
    return [
        (name, number)
        for name, text in files.items()
        for number, line in enumerate(text.split("\n"), 1)
        if pattern.search(line)
    ]


def blocks_past(blocks: list[Block], barrier: Block, waiting: int, returns: frozenset[Place]) -> int:
    """Those of `waiting` whose lanes have skipped the barrier. `returns` are the source's returns."""
    ahead, past = _reached(barrier), 0
    for target in ahead.intersection(blocks[index] for index in members(waiting)):
        sources = [block for block in blocks if target in block.targets]
        if len(sources) == 1 and _is_side_exit(barrier, target):
            continue
        if not any(_may_return(blocks, source, target, returns) for source in sources):
            past |= 1 << target.index
    return past


def _reached(start: Block, avoided: Block | None = None) -> set[Block]:
    found, pending = {start}, [start]
    while pending:
        new = {each for each in pending.pop().successors if each not in found and each is not avoided}
        found |= new
        pending += new
    return found


def _is_side_exit(barrier: Block, target: Block) -> bool:
    """Whether there is another way to the function's end, which shares no code with this one."""
    others = _reached(barrier, target)
    return others.isdisjoint(_reached(target)) and any(None in (block.targets or [None]) for block in others)


def _may_return(blocks: list[Block], branch: Block, target: Block, returns: frozenset[Place]) -> bool:
    """Whether the source has a return statement between a branch and the next line that has code.

    A compiler merges a store before an early return with the kernel's last one. The PTX is then that of
    threads which skip the barrier, and only the source tells the two apart.
    """
    if branch.place is None:
        return False
    file, first = branch.place
    places = (
        each.place for block in blocks[branch.index + 1 : target.index + 1] for each in block.instructions
    )
    end = min((line for name, line in places if name == file and line > first), default=first + 1)
    return any(name == file and first <= line < end for name, line in returns)
