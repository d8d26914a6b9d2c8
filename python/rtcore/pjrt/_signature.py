"""What a program takes and returns. PJRT has no call for its parameters, and plugins check only sizes."""

import re
from typing import NamedTuple

from rtcore._native._pjrt import Form
from rtcore.pjrt import _elements
from rtcore.pjrt._errors import Code, PjrtError, PjrtUnsupportedError, make_error
from rtcore.pjrt._protobuf import Message

# Field numbers, from XLA's hlo.proto and xla_data.proto.
_WITH_CONFIG_MODULE = 1
_MODULE_PROGRAM_SHAPE, _MODULE_ALIASES, _MODULE_DONORS = 4, 8, 18
_ALIAS_ENTRIES = 1
_PROGRAM_PARAMETERS, _PROGRAM_RESULT = 1, 2
_SHAPE_ELEMENT, _SHAPE_DIMENSIONS, _SHAPE_MEMBERS, _SHAPE_LAYOUT, _SHAPE_DYNAMIC = 2, 3, 4, 5, 6
_LAYOUT_MINOR_TO_MAJOR = 1
_TUPLE, _TOKEN = 13, 17

_TENSOR = re.compile(r"tensor<((?:\d+x)*)(\w+|complex<\w+>)>")
_MAIN = re.compile(r"func\.func\s+(?:public\s+)?@main\s*\(")
_STRING_OR_COMMENT = re.compile(r'"(?:[^"\\\n]++|\\.)*+"|//.*')


class Signature(NamedTuple):
    parameters: tuple[Form, ...]
    results: tuple[Form, ...]
    # Whether the program asks to overwrite some of its arguments.
    aliases: bool


def _unsupported(what: str, why: str) -> PjrtError:
    return make_error(PjrtUnsupportedError, Code.UNIMPLEMENTED, f"The program's {what} {why}.")


def _from_shape(shape: Message, what: str) -> Form:
    element = shape.integer(_SHAPE_ELEMENT)
    if element == _TUPLE:
        raise _unsupported(what, "is a tuple. Export it with flat arguments and results")
    if element == _TOKEN:
        raise _unsupported(what, "is a token. Export it without ordered side effects")
    if element not in _elements.BY_HLO:
        raise _unsupported(what, "has elements of less than a byte, or of an unknown type. Convert it inside")
    if any(shape.integers(_SHAPE_DYNAMIC)):
        raise _unsupported(what, "has a dynamic shape. Export it with fixed dimensions")
    order = shape.message(_SHAPE_LAYOUT).integers(_LAYOUT_MINOR_TO_MAJOR)
    return _elements.form(_elements.BY_HLO[element], shape.integers(_SHAPE_DIMENSIONS), order)


def from_hlo(kind: str, code: bytearray) -> Signature | None:
    """From the optimised program, which has the layouts that the compiler chose. None: another format."""
    if kind not in ("hlo", "hlo_with_config"):
        return None
    module = Message(code) if kind == "hlo" else Message(code).message(_WITH_CONFIG_MODULE)
    program = module.message(_MODULE_PROGRAM_SHAPE)
    parameters, result = program.messages(_PROGRAM_PARAMETERS), program.message(_PROGRAM_RESULT)
    results = result.messages(_SHAPE_MEMBERS) if result.integer(_SHAPE_ELEMENT) == _TUPLE else [result]
    return Signature(
        tuple(_from_shape(shape, f"argument {index}") for index, shape in enumerate(parameters)),
        tuple(_from_shape(shape, f"result {index}") for index, shape in enumerate(results)),
        any(module.message(field).messages(_ALIAS_ENTRIES) for field in (_MODULE_ALIASES, _MODULE_DONORS)),
    )


def _items(text: str, start: int) -> tuple[list[str], int]:
    """Splits the list in parentheses that opens before `start`, and gives the position after it."""
    items, depth = [], 0
    for mark in re.compile(r"->|[][(){}<>,]").finditer(text, start):
        if depth == 0 and mark[0] in ",)":
            items.append(text[start : mark.start()])
            start = mark.end()
            if mark[0] == ")":
                break
        elif mark[0] not in ("->", ","):
            depth += 1 if mark[0] in "([{<" else -1
    return [item for item in items if item.strip()], start


def _from_type(text: str, what: str) -> Form:
    tensor = _TENSOR.match(re.sub(r"^\s*(%[^:]*:\s*)?", "", text))
    if tensor is None or tensor[2] not in _elements.BY_MLIR:
        raise _unsupported(what, "is not a tensor of a fixed shape and a supported element type")
    return _elements.form(_elements.BY_MLIR[tensor[2]], tuple(map(int, tensor[1].split("x")[:-1])))


def from_text(source: str) -> Signature | None:
    """For plugins that do not show their optimised program. None: `main` is not written the usual way."""
    if re.search(r'layout_mode\s*=\s*"(?!default")', source):
        return None
    text = _STRING_OR_COMMENT.sub("", source)
    main = _MAIN.search(text)
    if main is None:
        return None
    parameters, end = _items(text, main.end())
    arrow = re.compile(r"\s*->\s*(\(?)").match(text, end)
    results = []
    if arrow is not None:
        results = _items(text, arrow.end())[0] if arrow[1] else [text[arrow.end() :].partition("{")[0]]
    return Signature(
        tuple(_from_type(item, f"argument {index}") for index, item in enumerate(parameters)),
        tuple(_from_type(item, f"result {index}") for index, item in enumerate(results)),
        aliases=True,
    )
