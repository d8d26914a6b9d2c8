"""Learns the types of kernels and variables with a second run of the compiler.

The first run gives only symbols. To ask for a symbol's type, C++ needs an expression that names it;
each symbol has a few that may, and the compiler confirms the one that does.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from rtcore._compiler import cxxtypes, names
from rtcore._compiler.nvrtc import Output
from rtcore._compiler.signature import CType

# Takes text to put after the source, and name expressions.
Runner = Callable[[str, Sequence[str]], Output]

_FILE = "__rt_probes"
_ERROR_LINE = re.compile(rf'{_FILE}\((\d+)\): |at line (\d+) of "?{_FILE}')
_NAMESPACE_TOKEN = re.compile(r"\bnamespace\s+([\w:]+)\s*\{|[{}]")
_RESTRICT = re.compile(r"(?<= )restrict\b")
_MAX_NAMESPACES = 16


@dataclass
class Subject:
    """A kernel or variable, and what has been learnt of it."""

    symbol: str
    candidates: Iterator[str]  # expressions for its address
    parameter_count: int | None = None  # None for a variable
    expression: str | None = None
    types: list[tuple[CType, tuple[int, ...]]] | None = None  # each with its array extents

    def advance(self) -> bool:
        self.expression = next(self.candidates, None)
        return self.expression is not None


def kernel_candidates(
    symbol: str, overloaded: bool, asked: Sequence[str], sources: Sequence[str]
) -> Iterator[str]:
    yield from (f"&{spelling}" for spelling in asked)
    name, parameters = names.split_function(symbol)
    if parameters is None:
        yield from _c_name_candidates(name, sources)
        return
    if "{" in name:  # a lambda or an unnamed type is among its template arguments
        return
    if not overloaded:
        yield f"&{name}"
    yield f"static_cast<void (*){_RESTRICT.sub('__restrict__', parameters)}>(&{name})"


def variable_candidates(symbol: str, sources: Sequence[str]) -> Iterator[str]:
    name = names.demangle(symbol)
    yield from _c_name_candidates(name, sources) if name == symbol else [f"&{name}"]


def _c_name_candidates(name: str, sources: Sequence[str]) -> Iterator[str]:
    """An extern "C" symbol does not say which namespace it is in, so those around its name are tried."""
    yield f"&{name}"
    scopes = dict.fromkeys(scope for text in sources for scope in _scopes_mentioning(name, text))
    yield from (f"&{scope}::{name}" for scope in list(scopes)[:_MAX_NAMESPACES])


def _scopes_mentioning(name: str, text: str) -> Iterator[str]:
    mention = re.compile(rf"\b{re.escape(name)}\b")
    if not mention.search(text):
        return
    open_scopes: list[str | None] = []
    position = 0
    for token in _NAMESPACE_TOKEN.finditer(text):
        if mention.search(text, position, token.start()) and any(open_scopes):
            yield "::".join(filter(None, open_scopes))
        position = token.end()
        if token[0] != "}":
            open_scopes.append(token[1])
        elif open_scopes:
            open_scopes.pop()


def infer_types(subjects: Sequence[Subject], run: Runner) -> None:
    """Sets `types` and `expression` of each subject that C++ can name. One run is usual."""
    batches = [[subject for subject in subjects if subject.advance()]]
    while batches:
        batch = batches.pop()
        if not batch:
            continue
        lines, questions = zip(*(_probes(s, number) for number, s in enumerate(batch, 1)), strict=True)
        expressions = list(dict.fromkeys(question for group in questions for question in group))
        output = run("\n".join(["\n", f'#line 1 "{_FILE}"', *lines, ""]), expressions)
        if output.succeeded:
            wrong = [
                s for s, group in zip(batch, questions, strict=True) if not _accept(s, group, output.symbols)
            ]
            batches.append([subject for subject in wrong if subject.advance()])
            continue
        failed = {int(first or second) for first, second in _ERROR_LINE.findall(output.log)}
        failed = {1} if len(batch) == 1 else failed & set(range(1, len(batch) + 1))
        if failed:
            batches.append([s for number, s in enumerate(batch, 1) if number not in failed or s.advance()])
        else:
            batches += [batch[: len(batch) // 2], batch[len(batch) // 2 :]]


def _probes(subject: Subject, number: int) -> tuple[str, list[str]]:
    if subject.parameter_count is None:
        return cxxtypes.variable_probes(f"{subject.expression}", number)
    return cxxtypes.kernel_probes(f"{subject.expression}", subject.parameter_count, number)


def _accept(subject: Subject, questions: Sequence[str], answers: Mapping[str, str]) -> bool:
    probes = [answers[question] for question in questions]
    # The scope made up for an anonymous namespace can differ from run to run.
    if subject.parameter_count is not None and names.demangle(probes.pop(0)) != names.demangle(
        subject.symbol
    ):
        return False
    subject.types = [cxxtypes.read_probe(probe) for probe in probes]
    return True
