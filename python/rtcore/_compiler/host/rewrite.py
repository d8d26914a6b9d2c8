"""Rewrites the CUDA constructs that no macro can express, in the preprocessor's output.

Macros are expanded and comments gone by then. No line moves, so diagnostics keep their places.
"""

import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass

PTX_SYMBOL = "rtcore_inline_ptx_"
REACH = 400  # how many tokens an edit looks at, so that generated code does not take quadratic time

_TOKEN = re.compile(
    r"^[ \t]*#[^\n]*"
    r'|(?:u8|[uUL])?R"([^\s()\\]{0,16})\(.*?\)\1"'
    r'|"(?:\\.|[^"\\\n])*"'
    r"|'(?:\\.|[^'\\\n])*'"
    r"|\.?\d(?:[eEpP][+-]|'\w|[\w.])*"
    r"|[\w$]+|::|\S",
    re.M | re.S,
)
_LINE_MARKER = re.compile(r'[ \t]*# (\d+) "((?:\\.|[^"\\])*)"')
_ESCAPE = re.compile(rb"\\([0-7]{3}|.)")
_ASM = ("asm", "__asm", "__asm__")
_OPENERS, _CLOSERS = ("(", "[", "{"), (")", "]", "}")
_STATEMENT_ENDS = (";", "{", "}", ":")
_KEYWORD = re.compile(
    r"if|else|for|while|do|switch|case|return|new|delete|operator|const|constexpr|volatile|noexcept|void|bool"
    r"|char|short|int|long|signed|unsigned|float|double|sizeof|alignof|alignas|decltype|static_assert|asm"
    r"|__attribute__|__asm__|__null|nullptr|template|typename"
)


def is_name(token: str) -> bool:
    return token.isidentifier() and not _KEYWORD.fullmatch(token)


@dataclass(frozen=True)
class Place:
    filename: str
    line: int

    def __str__(self) -> str:
        return f"{self.filename}:{self.line}"


class Source:
    """Preprocessed text as tokens that can be replaced."""

    def __init__(self, text: str, library_folders: tuple[str, ...]) -> None:
        self._text = text
        self._library_folders = library_folders
        self._matches: list[re.Match[str]] = []
        self._markers: list[re.Match[str] | None] = []  # the line marker before each token
        self._replacements: dict[int, str] = {}
        marker = None
        for match in _TOKEN.finditer(text):
            if match[0][0] not in "# \t":
                self._matches.append(match)
                self._markers.append(marker)
            else:
                marker = _LINE_MARKER.match(text, match.start()) or marker
        self.tokens = [match[0] for match in self._matches]
        self._enclosing: list[int | None] = []  # for a closing bracket, that is its partner
        self._closers: dict[int, int] = {}
        opened: list[int] = []
        for index, token in enumerate(self.tokens):
            self._enclosing.append(opened[-1] if opened else None)
            if token in _OPENERS:
                opened.append(index)
            elif token in _CLOSERS and opened:
                self._closers[opened.pop()] = index

    def __getitem__(self, index: int) -> str:
        return self.tokens[index] if 0 <= index < len(self.tokens) else ""

    def replace(self, index: int, text: str) -> None:
        self._replacements[index] = text

    def append(self, index: int, text: str) -> None:
        self._replacements[index] = self._replacements.get(index, self.tokens[index]) + text

    def prepend(self, index: int, text: str) -> None:
        self._replacements[index] = text + self._replacements.get(index, self.tokens[index])

    def undo(self) -> None:
        self._replacements.clear()

    def spelling(self, start: int, end: int) -> str:
        """The original text of some tokens, on one line."""
        return "".join(
            " " * (index > start and self._matches[index - 1].end() < self._matches[index].start())
            + self[index]
            for index in range(start, end)
        )

    def closer(self, opener: int) -> int:
        return self._closers.get(opener, len(self.tokens) - 1)

    def opener(self, closer: int) -> int:
        return self._enclosing[closer] or 0

    def enclosing(self, index: int) -> int | None:
        """The innermost bracket that is open at a token."""
        return self._enclosing[index]

    def skip(self, index: int) -> int:
        """The next token, or the one after all that this one opens."""
        return (self.closer(index) if self[index] in _OPENERS else index) + 1

    def statement_before(self, index: int) -> list[str]:
        """The tokens from the start of a statement or bracket up to `index`, less those in brackets."""
        tokens: list[str] = []
        index -= 1
        while self[index] not in (";", "}", "", *_OPENERS) and len(tokens) < REACH:
            tokens.append(self[index])
            index = (self.opener(index) if self[index] in _CLOSERS else index) - 1
        return tokens[::-1]

    def users_tokens(self) -> Iterator[int]:
        return filter(self.is_users, range(len(self.tokens)))

    def filename(self, index: int) -> str:
        marker = self._markers[index]
        return unescape(marker[2]) if marker else ""

    def is_users(self, index: int) -> bool:
        return not self.filename(index).startswith(self._library_folders)

    def find(self, pattern: str) -> Place | None:
        """Where the user's own code first has such a token."""
        spelling = re.compile(pattern)
        for index, token in enumerate(self.tokens):
            if spelling.fullmatch(token) and self.is_users(index):
                return self.place(index)
        return None

    def place(self, index: int) -> Place:
        marker = self._markers[index]
        if marker is None:
            return Place("", 0)
        lines_below = self._text.count("\n", marker.end(), self._matches[index].start()) - 1
        return Place(self.filename(index), int(marker[1]) + lines_below)

    def text(self) -> str:
        parts, position = [], 0
        for index, replacement in sorted(self._replacements.items()):
            start, end = self._matches[index].span()
            parts += [self._text[position:start], replacement, "\n" * self.tokens[index].count("\n")]
            position = end
        return "".join([*parts, self._text[position:]])


def rewrite(source: Source) -> list[Place]:
    """Returns where inline PTX stood. Statement N of it now calls the undefined function PTX_SYMBOL + N."""
    inline_ptx: list[Place] = []
    scopes: list[set[str]] = [set()]  # the dynamic shared arrays that each open brace has declared
    for index, token in enumerate(source.tokens):
        if token == "{":
            scopes.append(set())
        elif token == "}" and len(scopes) > 1:
            scopes.pop()
        elif token == "__shared__":
            _rewrite_shared(source, index, scopes[-1])
        elif token == "__noinline__" and source[index - 1] not in ("(", ","):
            source.replace(index, "__attribute__((noinline))")
        elif token in _ASM and _remove_ptx(source, index, f"{PTX_SYMBOL}{len(inline_ptx)}()"):
            inline_ptx.append(source.place(index))
    return inline_ptx


def _rewrite_shared(source: Source, qualifier: int, declared: set[str]) -> None:
    """A block runs on one host thread from start to end, so its memory is that thread's."""
    start = qualifier
    while start and source[start - 1] not in _STATEMENT_ENDS:
        start -= 1
    outermost = [start]
    while source[outermost[-1]] not in (";", ""):
        outermost.append(source.skip(outermost[-1]))

    source.replace(qualifier, "thread_local")
    extern = next((i for i in outermost if source[i] == "extern" and source[i + 1][:1] != '"'), None)
    if extern is None:
        return
    source.replace(extern, "static")
    for name in outermost:
        if (source[name + 1], source[name + 2]) == ("[", "]") and source[name].isidentifier():
            # A declaration may be repeated, but the definition that it becomes may not.
            array = f"rtcore_repeated_{name}" if source[name] in declared else source[name]
            declared.add(array)
            source.replace(name, f"(&{array})")
            end = next(index for index in outermost if index > name and source[index] in (",", ";", ""))
            source.append(end - 1, f" = rtcore_cpu::DynamicShared::as<decltype({array})>()")


def _remove_ptx(source: Source, keyword: int, call: str) -> bool:
    """An unused function may hold inline PTX, so it is left to the linker to say whether it is reached."""
    opener = keyword + 1
    while source[opener].isidentifier():
        opener += 1
    if source[opener] != "(":
        return False
    closer = source.closer(opener)
    is_empty = source[opener + 1] == '""' and source[opener + 2] in (":", "::", ")")
    for index in range(keyword, closer + 1):
        source.replace(index, "")
    source.replace(keyword, "rtcore_cpu::compiler_barrier()" if is_empty else call)
    return not is_empty


@functools.lru_cache(maxsize=64)
def unescape(literal: str) -> str:
    def character(match: re.Match[bytes]) -> bytes:
        return bytes([int(match[1], 8)]) if len(match[1]) == 3 else match[1]

    return _ESCAPE.sub(character, literal.encode(errors="surrogateescape")).decode(errors="replace")
