"""Splits PTX into tokens, and reads the constants in it."""

import operator
import re
import struct
from collections.abc import Callable

from rtcore._compiler.host.syntax import WIDTHS, Immediate, Place, PtxError, signed

MAX_CHARACTERS = 64 << 20
MAX_NESTING = 64

_TOKEN = re.compile(
    r"""[%$A-Za-z_][\w$]*
    | \.\w+(?:::\w+)*
    | \n
    | \d+\.\d*(?:[eE][-+]?\d+)? | \d+[eE][-+]?\d+ | \d\w*
    | //[^\n]* | /\*(?s:.*?)(?:\*/|\Z)
    | "(?:[^"\\\n]|\\.)*"?
    | << | >> | [^\s\0]""",
    re.X | re.A,
)
_INTEGER = re.compile(r"(?:0[xX]([\da-fA-F]{1,32})|0[bB]([01]{1,64})|(0[0-7]{0,24})|([1-9]\d{0,20}))U?")
_FLOAT_BITS = re.compile(r"0[fF]([\da-fA-F]{8})|0[dD]([\da-fA-F]{16})")
_DECIMAL = re.compile(r"\d+\.\d*(?:[eE][-+]?\d+)?|\d+[eE][-+]?\d+")
# By rising precedence.
_OPERATORS: list[dict[str, Callable[[int, int], int]]] = [
    {"|": operator.or_},
    {"^": operator.xor},
    {"&": operator.and_},
    {"<<": lambda a, b: a << (b & 63), ">>": lambda a, b: a >> (b & 63)},
    {"+": operator.add, "-": operator.sub},
    {"*": operator.mul, "/": lambda a, b: abs(a) // abs(b) * (-1 if (a < 0) != (b < 0) else 1)},
]
_PRECEDENCE = {sign: level for level, signs in enumerate(_OPERATORS) for sign in signs}


class Tokens:
    """A position in a module's tokens. Past the last one, `next` is empty."""

    def __init__(self, text: str, filename: str) -> None:
        if len(text) > MAX_CHARACTERS:
            raise PtxError(f"it is longer than the limit of {MAX_CHARACTERS >> 20} MiB", Place(filename, 1))
        self.filename = filename
        self.words: list[str] = []
        self._lines: list[int] = []
        line = 1
        for token in _TOKEN.findall(text):
            if token == "\n" or token.startswith(("//", "/*")):
                line += token.count("\n")
            else:
                self.words.append(token)
                self._lines.append(line)
        self._end = len(self.words)
        self.words += ["", ""]
        self._lines.append(line)
        self.position = 0

    @property
    def next(self) -> str:
        return self.words[self.position]

    @property
    def place(self) -> Place:
        return Place(self.filename, self._lines[self.position])

    def error(self, message: str) -> PtxError:
        return PtxError(message, self.place)

    def unexpected(self, wanted: str) -> PtxError:
        return self.error(f"expected {wanted}, not {repr(self.next[:40]) if self.next else 'the end'}")

    def take(self) -> str:
        if self.position == self._end:
            raise self.error("it stops in the middle of a statement")
        self.position += 1
        return self.words[self.position - 1]

    def accept(self, token: str) -> bool:
        if self.words[self.position] != token:
            return False
        self.position += 1
        return True

    def expect(self, token: str) -> None:
        if not self.accept(token):
            raise self.unexpected(repr(token))

    def at_name(self) -> bool:
        first = self.next[:1]
        return (first.isascii() and first.isalpha()) or first in ("%", "$", "_")

    def name(self) -> str:
        if not self.at_name():
            raise self.unexpected("a name")
        return self.take()

    def skip_past(self, token: str) -> None:
        while self.take() != token:
            pass

    def skip_line(self) -> list[str]:
        start, line = self.position, self._lines[self.position - 1]
        while self.next and self._lines[self.position] == line:
            self.position += 1
        return self.words[start : self.position]

    def skip_braces(self) -> range:
        """Gives the positions from the opening brace to the closing one."""
        start, depth = self.position, 1
        self.expect("{")
        while depth:
            token = self.take()
            depth += (token == "{") - (token == "}")
        return range(start, self.position)

    def count(self, most: int = (1 << 63) - 1) -> int:
        """One number, with no operators."""
        value, _ = self._primary(0)
        if value.type != "s64" or not 0 <= value.value <= most:
            raise self.error(f"expected a whole number from 0 to {most}")
        return value.value

    def integer(self) -> int:
        value = self.constant()
        if value.type != "s64":
            raise self.error("expected a whole number")
        return value.value

    def constant(self) -> Immediate:
        left, _ = self._expression(0, 0)
        return left

    def _expression(self, level: int, depth: int) -> tuple[Immediate, bool]:
        """The value, and whether it is an unsigned integer."""
        left, is_unsigned = self._primary(depth)
        while (precedence := _PRECEDENCE.get(self.next, -1)) >= level:
            sign = self.take()
            right, other_is_unsigned = self._expression(precedence + 1, depth + 1)
            if left.type != "s64" or right.type != "s64" or (sign == "/" and not right.value):
                raise self.error(f"the operands of {sign} are not valid in a constant")
            is_unsigned |= other_is_unsigned and sign not in ("<<", ">>")
            first, second = (each.value % (1 << 64) if is_unsigned else each.value for each in (left, right))
            left = Immediate(signed(_OPERATORS[precedence][sign](first, second), 64))
        return left, is_unsigned

    def _primary(self, depth: int) -> tuple[Immediate, bool]:
        if depth > MAX_NESTING:
            raise self.error(f"a constant is nested deeper than the limit of {MAX_NESTING}")
        token, is_unsigned = self.next, False
        if match := _INTEGER.fullmatch(token):
            group = match.lastindex or 0
            value = Immediate(signed(int(match[group], (16, 2, 8, 10)[group - 1]), 64))
            is_unsigned = token.endswith("U") or value.value < 0
        elif match := _FLOAT_BITS.fullmatch(token):
            value = Immediate(int(match[1] or match[2], 16), "f32" if match[1] else "f64")
        elif _DECIMAL.fullmatch(token):
            value = Immediate(int.from_bytes(struct.pack("<d", float(token)), "little"), "f64")
        elif token == "WARP_SZ":
            value = Immediate(32)
        elif self.accept("("):
            inner = self._expression(0, depth + 1)
            self.expect(")")
            return inner
        elif token in ("-", "+", "~", "!"):
            self.take()
            (number, kind), is_unsigned = self._primary(depth + 1)
            if kind != "s64":
                return Immediate(number ^ (token == "-") << (WIDTHS[kind] - 1), kind), False
            result = {"-": -number, "+": number, "~": ~number, "!": int(not number)}[token]
            return Immediate(result), token == "~" or (is_unsigned and token != "!")
        else:
            raise self.unexpected("a number")
        self.take()
        return value, is_unsigned


def bits_of(constant: Immediate, type: str) -> int:
    """A constant as an operand of a type. A float is converted to a float type, and otherwise is its bits."""
    if type in ("f32", "f64") and constant.type != type:
        number: float = constant.value
        if constant.type != "s64":
            size, form = (4, "<f") if constant.type == "f32" else (8, "<d")
            (number,) = struct.unpack(form, constant.value.to_bytes(size, "little"))
        try:
            return int.from_bytes(struct.pack("<f" if type == "f32" else "<d", number), "little")
        except OverflowError:
            return 0xFF800000 if number < 0 else 0x7F800000
    return int(constant.value != 0) if type == "pred" else constant.value & ((1 << WIDTHS[type]) - 1)
