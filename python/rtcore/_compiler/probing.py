"""Learns the types of kernels and variables with a second, syntax-only run of NVRTC.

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
_BLAMED_LINE = re.compile(rf'{_FILE}\((\d+)\): |at line (\d+) of "?{_FILE}')
_NAMESPACE_TOKEN = re.compile(r"\bnamespace\s+([\w:]+)\s*\{|[{}]")
_RESTRICT = re.compile(r"(?<= )restrict\b")
_MOST_NAMESPACES = 16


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


def kernel_candidates(symbol: str, asked: Sequence[str], sources: Sequence[str]) -> Iterator[str]:
    yield from (f"&{spelling}" for spelling in asked)
    name, parameters = names.split_function(symbol)
    if parameters is None:
        yield from _c_name_candidates(name, sources)
    else:
        yield f"static_cast<void (*){_RESTRICT.sub('__restrict__', parameters)}>(&{name})"
        yield f"&{name}"


def variable_candidates(symbol: str, sources: Sequence[str]) -> Iterator[str]:
    name = names.demangle(symbol)
    yield from _c_name_candidates(name, sources) if name == symbol else [f"&{name}"]


def _c_name_candidates(name: str, sources: Sequence[str]) -> Iterator[str]:
    """An extern "C" symbol does not say which namespace it is in, so those around its name are tried."""
    yield f"&{name}"
    scopes = dict.fromkeys(scope for text in sources for scope in _scopes_mentioning(name, text))
    yield from (f"&{scope}::{name}" for scope in list(scopes)[:_MOST_NAMESPACES])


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


def learn(subjects: Sequence[Subject], run: Runner) -> None:
    """Sets `types` and `expression` of each subject that C++ can name. One run is usual."""
    batches = [[subject for subject in subjects if subject.advance()]]
    while batches:
        batch = batches.pop()
        if not batch:
            continue
        questions = [_questions(subject, number) for number, subject in enumerate(batch, 1)]
        declarations = "".join(_declaration(subject, number) for number, subject in enumerate(batch, 1))
        expressions = list(dict.fromkeys(question for group in questions for question in group))
        output = run(f'\n\n#line 1 "{_FILE}"\n{declarations}', expressions)
        if output.succeeded:
            wrong = [
                s for s, group in zip(batch, questions, strict=True) if not _accept(s, group, output.symbols)
            ]
            batches.append([subject for subject in wrong if subject.advance()])
            continue
        blamed = {int(first or second) for first, second in _BLAMED_LINE.findall(output.log)}
        blamed = {1} if len(batch) == 1 else blamed & set(range(1, len(batch) + 1))
        if blamed:
            batches.append([s for number, s in enumerate(batch, 1) if number not in blamed or s.advance()])
        else:
            batches += [batch[: len(batch) // 2], batch[len(batch) // 2 :]]


def _declaration(subject: Subject, number: int) -> str:
    chooser = "__rt_object" if subject.parameter_count is None else "__rt_function"
    return f"typedef decltype({chooser}({subject.expression})) __rt_type{number};\n"


def _questions(subject: Subject, number: int) -> list[str]:
    pointer = f"__rt_type{number}"
    if subject.parameter_count is None:
        return [cxxtypes.variable_probe(pointer)]
    probes = (cxxtypes.parameter_probe(pointer, index) for index in range(subject.parameter_count))
    # Kernels can be overloaded, so the first question asks which one the expression names.
    return [f"static_cast<{pointer}>({subject.expression})", *probes]


def _accept(subject: Subject, questions: Sequence[str], answers: Mapping[str, str]) -> bool:
    probes = [answers[question] for question in questions]
    # The scope made up for an anonymous namespace can differ from run to run.
    if subject.parameter_count is not None and names.demangle(probes.pop(0)) != names.demangle(
        subject.symbol
    ):
        return False
    subject.types = [cxxtypes.read_probe(probe) for probe in probes]
    return True
