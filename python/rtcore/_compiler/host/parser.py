"""Parses PTX. A function's body is parsed only on request, so what no kernel reaches cannot fail."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field

from rtcore._compiler.host.syntax import (
    WIDTHS,
    Address,
    Body,
    Function,
    Group,
    Immediate,
    Instruction,
    Label,
    Negated,
    Operand,
    Place,
    PtxError,
    Register,
    Special,
    Symbol,
    UnsupportedPtxError,
    Variable,
)
from rtcore._compiler.host.tokens import MAX_NESTING, Tokens, bits_of

MAX_INSTRUCTIONS = 100_000  # in a function
MAX_REGISTERS = 65_536  # that a function uses
MAX_VARIABLE_BYTES = 1 << 40
MAX_INITIALIZED_BYTES = 64 << 20
MAX_ALIGNMENT = 4096

_SPACES = (".global", ".const", ".shared", ".local", ".param")
_LINKAGES = (".visible", ".weak", ".extern", ".common")
_OPAQUE_TYPES = (".texref", ".surfref", ".samplerref")
_NUMBERED = re.compile(r"(.*\D)(0|[1-9]\d{0,9})")
_ESCAPE = re.compile(rb"\\([0-3][0-7]{2}|.)", re.S)
_ESCAPED = {b"n": b"\n", b"t": b"\t", b"r": b"\r", b"b": b"\b", b"f": b"\f"}


class Module:
    """`name_file` turns a path in the PTX into the name to show, or into None for a library's file."""

    def __init__(self, text: str, filename: str, name_file: Callable[[str], str | None]) -> None:
        # Cooperative groups of several warps keep their barriers in shared memory that a GPU sets aside.
        reserved = Variable("%reserved_smem_offset_1", "shared", 1024, 16)
        self.variables = {reserved.name: reserved}
        self.functions: dict[str, Function] = {}
        self.files: dict[int, str | None] = {}
        self.tokens = tokens = Tokens(text, filename)
        while tokens.next:
            if tokens.accept(".file"):
                number = tokens.count()
                self.files[number] = name_file(unquote(tokens.take()))
                tokens.skip_line()
            else:
                self._declaration()

    def body(self, function: Function) -> Body:
        return _BodyParser(self, function).parse()

    def _declaration(self) -> None:
        tokens = self.tokens
        if tokens.accept(".version"):
            tokens.take()
        elif tokens.accept(".target"):
            while tokens.name() and tokens.accept(","):
                pass
        elif tokens.accept(".address_size"):
            if tokens.count() != 64:
                raise UnsupportedPtxError("addresses that are not 64 bits wide", tokens.place)
        elif tokens.accept(".section"):
            tokens.take()
            tokens.skip_braces()
        elif tokens.accept(".pragma"):
            tokens.skip_past(";")
        elif tokens.accept(".alias"):
            alias = tokens.name()
            tokens.expect(",")
            if (function := self.functions.get(tokens.name())) is None or function.tokens is None:
                raise tokens.error(f"{alias} is an alias of a function that is not defined before it")
            self.functions[alias] = function
            tokens.expect(";")
        else:
            external = tokens.next in _LINKAGES and tokens.take() == ".extern"
            if tokens.next in (".entry", ".func"):
                self._function()
            elif tokens.next in _SPACES[:3]:
                self.variables.update((each.name, each) for each in _variables(tokens, external))
            else:
                raise tokens.unexpected("a declaration")

    def _function(self) -> None:
        tokens = self.tokens
        function = Function("", tokens.take() == ".entry", [], [])
        if tokens.accept(".attribute"):
            _skip_brackets(tokens)
        if not function.is_kernel:
            function.results = self._parameters(function)
        function.name = tokens.name()
        function.parameters = self._parameters(function)
        while tokens.next.startswith("."):
            directive, numbers = tokens.take()[1:], []
            if directive == "pragma":
                tokens.skip_past(";")
            while tokens.next[:1].isdigit() or tokens.accept(","):
                numbers.append(tokens.count(1 << 31))
            function.directives[directive] = tuple(numbers)
        known = self.functions.get(function.name)
        if not tokens.accept(";"):
            if known and known.tokens:
                raise tokens.error(f"{function.name} is defined twice")
            function.tokens = tokens.skip_braces()
        if function.tokens or not known:
            self.functions[function.name] = function

    def _parameters(self, function: Function) -> list[Variable]:
        tokens, parameters = self.tokens, []
        if not tokens.accept("(") or tokens.accept(")"):
            return []
        while True:
            in_register = not function.is_kernel and tokens.accept(".reg")
            if not in_register:
                tokens.expect(".param")
            type, size, alignment = _attributes(tokens)
            name = tokens.name()
            parameters.append(Variable(name, "param", size * math.prod(_extents(tokens)), alignment))
            if in_register:
                function.register_types[name] = type
            if not tokens.accept(","):
                tokens.expect(")")
                return parameters


def unquote(token: str) -> str:
    def unescape(match: re.Match[bytes]) -> bytes:
        return bytes([int(match[1], 8)]) if len(match[1]) == 3 else _ESCAPED.get(match[1], match[1])

    quoted = token[1:-1].encode(errors="surrogateescape")
    return _ESCAPE.sub(unescape, quoted).decode(errors="surrogateescape")


def _skip_brackets(tokens: Tokens) -> None:
    tokens.expect("(")
    depth = 1
    while depth:
        token = tokens.take()
        depth += (token == "(") - (token == ")")


def _attributes(tokens: Tokens) -> tuple[str, int, int]:
    """Gives a declaration's type, the size of an element, and its alignment."""
    type, lanes, alignment, of_pointee = "", 1, 0, False
    while tokens.next.startswith("."):
        token = tokens.take()
        if token == ".align":
            number = tokens.count(MAX_ALIGNMENT)
            if number.bit_count() != 1:
                raise tokens.error(f"{number} is not an alignment")
            alignment = alignment if of_pointee else number
        elif token == ".attribute":
            _skip_brackets(tokens)
        elif token in (".v2", ".v4"):
            lanes = int(token[2])
        elif token == ".ptr" or (of_pointee and token in _SPACES):
            of_pointee = True
        elif token in _OPAQUE_TYPES:
            type = "b64"
        elif token[1:] in WIDTHS:
            type = token[1:]
        else:
            raise tokens.error(f"{token[:40]} is not a type")
    if not type:
        raise tokens.unexpected("a type")
    size = max(WIDTHS[type] // 8, 1) * lanes
    return type, size, alignment or size


def _extents(tokens: Tokens) -> list[int]:
    """An extent that is left open is zero."""
    extents = []
    while tokens.accept("["):
        extents.append(0 if tokens.next == "]" else tokens.count(MAX_VARIABLE_BYTES))
        tokens.expect("]")
        if len(extents) > MAX_NESTING or math.prod(extents) > MAX_VARIABLE_BYTES:
            raise tokens.error(f"an array is larger than the limit of {MAX_VARIABLE_BYTES >> 40} TiB")
    return extents


def _variables(tokens: Tokens, external: bool) -> list[Variable]:
    space = tokens.take()[1:]
    type, size, alignment = _attributes(tokens)
    variables = []
    while True:
        name, extents = tokens.name(), _extents(tokens)
        variable = Variable(name, space, size * math.prod(extents), alignment, external)
        if variable.size > MAX_VARIABLE_BYTES:
            raise tokens.error(f"an array is larger than the limit of {MAX_VARIABLE_BYTES >> 40} TiB")
        if tokens.accept("="):
            content = bytearray()
            _initializer(tokens, variable, content, type, [size * math.prod(extents[1:]), *extents[1:]], 0)
            if len(content) > variable.size and 0 not in extents[:1]:
                raise tokens.error(f"{name} has more initial values than elements")
            variable.content, variable.size = bytes(content), max(variable.size, len(content))
        variables.append(variable)
        if not tokens.accept(","):
            tokens.expect(";")
            return variables


def _initializer(
    tokens: Tokens, variable: Variable, content: bytearray, type: str, shape: list[int], depth: int
) -> None:
    """`shape` is the bytes of an item of this list, and then the extents inside such an item."""
    if depth > MAX_NESTING:
        raise tokens.error(f"initial values are nested deeper than the limit of {MAX_NESTING}")
    if tokens.accept("{"):
        inner = [shape[0] // max(shape[1], 1), *shape[2:]] if len(shape) > 1 else shape
        while tokens.next != "}":
            end = len(content) + (shape[0] if tokens.next == "{" else 0)
            if end > MAX_INITIALIZED_BYTES:
                raise tokens.error(f"initial values pass the limit of {MAX_INITIALIZED_BYTES >> 20} MiB")
            _initializer(tokens, variable, content, type, inner, depth + 1)
            content += bytes(max(end - len(content), 0))
            if not tokens.accept(","):
                break
        tokens.expect("}")
    elif tokens.at_name() and tokens.next != "WARP_SZ" and WIDTHS[type] == 64:
        variable.addresses.append((len(content), *_initial_address(tokens)))
        content += bytes(8)
    elif tokens.words[tokens.position + 1] == "(" and tokens.next[:1].isdigit() and WIDTHS[type] == 8:
        # A packed struct gives an address as eight masked bytes.
        mask = tokens.take().upper()
        tokens.expect("(")
        address = _initial_address(tokens)
        tokens.expect(")")
        if mask == "0XFF":
            variable.addresses.append((len(content), *address))
        content.append(0)
    else:
        content += bits_of(tokens.constant(), type).to_bytes(max(WIDTHS[type] // 8, 1), "little")


def _initial_address(tokens: Tokens) -> tuple[str, int]:
    name = tokens.name()
    if name == "generic" and tokens.accept("("):
        name = tokens.name()
        tokens.expect(")")
    return name, tokens.integer() if tokens.next in ("+", "-") else 0


@dataclass
class _Scope:
    names: dict[str, Register | Variable | Label] = field(default_factory=dict)
    register_types: dict[str, str] = field(default_factory=dict)
    register_ranges: dict[str, tuple[str, int]] = field(default_factory=dict)  # as in %r<100>


class _BodyParser:
    def __init__(self, module: Module, function: Function) -> None:
        self._module, self._tokens, self._function = module, module.tokens, function
        self._body = Body(function)
        formals = (*function.parameters, *function.results)
        in_memory = {each.name: each for each in formals if each.name not in function.register_types}
        self._scopes = [_Scope({**in_memory}, dict(function.register_types))]
        self._source: Place | None = None
        self._in_call = False  # where brackets hold a list, and not a constant
        self._callers: dict[tuple[int, ...], Place | None] = {}

    def parse(self) -> Body:
        assert self._function.tokens
        self._tokens.position = self._function.tokens.start
        self._move_formals("ld", self._function.parameters)
        self._block()
        self._add(Instruction("ret", (), (), self._place()))
        return self._body

    def _place(self) -> Place:
        return self._source or self._tokens.place

    def _block(self) -> None:
        tokens = self._tokens
        if len(self._scopes) > MAX_NESTING:
            raise tokens.error(f"braces are nested deeper than the limit of {MAX_NESTING}")
        self._scopes.append(_Scope(self._labels()))
        tokens.expect("{")
        while not tokens.accept("}"):
            if tokens.next == "{":
                self._block()
            elif tokens.accept(".loc"):
                self._locate(tokens.skip_line())
            elif tokens.accept(".reg"):
                self._declare_registers()
            elif tokens.accept(".pragma"):
                tokens.skip_past(";")
            elif tokens.next in _SPACES or tokens.next == ".extern":
                for variable in _variables(tokens, tokens.accept(".extern")):
                    self._scopes[-1].names[variable.name] = variable
                    self._body.variables.append(variable)
            elif tokens.at_name() and tokens.words[tokens.position + 1] == ":":
                self._label()
            else:
                self._instruction()
        self._scopes.pop()

    def _labels(self) -> dict[str, Register | Variable | Label]:
        """Those of the block that starts here, as a branch may come before its label."""
        words, depth = self._tokens.words, 0
        labels: dict[str, Register | Variable | Label] = {}
        for position in range(self._tokens.position, len(words)):
            token = words[position]
            if token == ":" and depth == 1:
                if (name := words[position - 1]) in labels:
                    raise self._tokens.error(f"the label {name} is defined twice")
                labels[name] = Label(name)
            elif token in ("{", "}"):
                depth += 1 if token == "{" else -1
                if not depth:
                    break
        return labels

    def _label(self) -> None:
        tokens = self._tokens
        label = self._scopes[-1].names.get(tokens.take())
        tokens.expect(":")
        if not isinstance(label, Label):
            raise tokens.error("a label has the name of a variable")
        if tokens.next in (".callprototype", ".calltargets"):
            tokens.skip_past(";")
        elif tokens.accept(".branchtargets"):
            label.targets = self._operands(";", 0)
        else:
            self._body.statements.append(label)

    def _locate(self, words: list[str]) -> None:
        """Code that was inlined from a library belongs to the user's line that called it."""
        try:
            own = tuple(map(int, words[:3]))
            caller = tuple(map(int, words[-3:])) if "inlined_at" in words else None
            file, line, _ = own
        except ValueError:
            raise self._tokens.error("a .loc directive needs a file, a line and a column") from None
        place = None
        if name := self._module.files.get(file):
            place = Place(name, line & 0x7FFFFFFF) if line else None
        elif caller:
            name = self._module.files.get(caller[0])
            place = Place(name, caller[1] & 0x7FFFFFFF) if name else self._callers.get(caller)
        self._callers[own] = place
        self._source = place or self._source

    def _declare_registers(self) -> None:
        tokens, scope = self._tokens, self._scopes[-1]
        type, size, _ = _attributes(tokens)
        if size * 8 > max(WIDTHS[type], 8):
            raise UnsupportedPtxError("vector registers", self._place())
        while True:
            name = tokens.name()
            if tokens.accept("<"):
                scope.register_ranges[name] = type, tokens.count()
                tokens.expect(">")
            else:
                scope.register_types[name] = type
            if not tokens.accept(","):
                return tokens.expect(";")

    def _find(self, name: str) -> Register | Variable | Label | Function | None:
        for scope in reversed(self._scopes):
            if name in scope.names:
                return scope.names[name]
            type = scope.register_types.get(name)
            if not type and (match := _NUMBERED.fullmatch(name)):
                ranged, count = scope.register_ranges.get(match[1], ("", 0))
                type = ranged if int(match[2]) < count else None
            if type:
                if len(self._body.registers) >= MAX_REGISTERS:
                    raise self._tokens.error(
                        f"a function uses more than the limit of {MAX_REGISTERS} registers"
                    )
                scope.names[name] = register = self._body.add_register(name, type)
                return register
        return self._module.variables.get(name) or self._module.functions.get(name)

    def _predicate(self) -> Register | Negated:
        negated = self._tokens.accept("!")
        found = self._find(name := self._tokens.name())
        if not isinstance(found, Register) or found.type != "pred":
            raise self._tokens.error(f"{name} is not a predicate register")
        return Negated(found) if negated else found

    def _instruction(self) -> None:
        tokens, place = self._tokens, self._place()
        guard = self._predicate() if tokens.accept("@") else None
        if not tokens.at_name():
            raise tokens.unexpected("an instruction")
        opcode, modifiers = tokens.take(), []
        while tokens.next.startswith("."):
            modifiers.append(tokens.take()[1:].removesuffix("::entry").removesuffix("::func"))
        self._in_call = opcode == "call"
        instruction = Instruction(opcode, tuple(modifiers), self._operands(";", 0), place, guard)
        if opcode == "call":
            self._call(instruction)
        else:
            self._add(instruction)

    def _add(self, instruction: Instruction) -> None:
        if instruction.opcode == "ret":
            self._move_formals("st", self._function.results)
        self._body.statements.append(instruction)
        if len(self._body.statements) > MAX_INSTRUCTIONS:
            raise self._tokens.error(f"a function has more than the limit of {MAX_INSTRUCTIONS} instructions")

    def _move_formals(self, opcode: str, formals: list[Variable]) -> None:
        for formal in formals:
            is_outermost = len(self._scopes) == 1
            register = self._find(formal.name) if is_outermost else self._scopes[0].names.get(formal.name)
            if isinstance(register, Register):
                self._body.statements.append(self._move(opcode, formal, register, None))

    def _move(
        self, opcode: str, variable: Variable, value: Operand, guard: Register | Negated | None
    ) -> Instruction:
        address = Address(Symbol(variable), 0)
        operands = (value, address) if opcode == "ld" else (address, value)
        return Instruction(opcode, ("param", f"b{variable.size * 8}"), operands, self._place(), guard)

    def _call(self, call: Instruction) -> None:
        """Brings it to the form (results), callee, (arguments), with all of these in variables."""
        operands = list(call.operands)
        results = operands.pop(0) if operands and isinstance(operands[0], Group) else Group(())
        if not operands:
            raise PtxError("a call names no function", call.place)
        arguments = operands[1] if len(operands) > 1 and isinstance(operands[1], Group) else Group(())
        before: list[Instruction] = []
        after: list[Instruction] = []

        def in_memory(group: Operand, opcode: str, moves: list[Instruction]) -> Group:
            assert isinstance(group, Group)
            items = list(group.items)
            for index, item in enumerate(items):
                if not isinstance(item, Symbol):
                    width = item.width if isinstance(item, Register) else 64
                    self._body.variables.append(variable := Variable("", "param", max(width // 8, 1), 8))
                    moves.append(self._move(opcode, variable, item, call.guard))
                    items[index] = Symbol(variable)
            return Group(tuple(items))

        call.operands = (in_memory(results, "ld", after), operands[0], in_memory(arguments, "st", before))
        for instruction in (*before, call, *after):
            self._add(instruction)

    def _operands(self, closing: str, depth: int) -> tuple[Operand, ...]:
        tokens = self._tokens
        operands: list[Operand] = []
        if depth > 2:
            raise tokens.error("an operand is nested too deeply")
        while not tokens.accept(closing):
            if operands:
                tokens.expect(",")
            operand = self._operand(depth)
            operands.append(Group((operand, self._operand(depth))) if tokens.accept("|") else operand)
        return tuple(operands)

    def _operand(self, depth: int) -> Operand:
        tokens = self._tokens
        token, following = tokens.next, tokens.words[tokens.position + 1]
        if tokens.accept("{"):
            return Group(self._operands("}", depth + 1))
        if tokens.accept("["):
            return self._address(depth)
        if token == "(" and self._in_call:
            tokens.take()
            return Group(self._operands(")", depth + 1))
        if token == "!" and not following[:1].isdigit():
            return self._predicate()
        if not tokens.at_name() or token == "WARP_SZ":
            return tokens.constant()
        found = self._find(tokens.take())
        if isinstance(found, Variable | Function):
            return Symbol(found, tokens.integer() if tokens.next in ("+", "-") else 0)
        if found is not None and tokens.next.startswith("."):
            raise UnsupportedPtxError(
                f"the operand {token}{tokens.next[:8]} of SIMD intrinsics", self._place()
            )
        if found is not None or token == "_":
            return found
        if not token.startswith("%"):
            raise tokens.error(f"{token[:200]} is not declared")
        return Special(token + tokens.take() if tokens.next.startswith(".") else token)

    def _address(self, depth: int) -> Operand:
        tokens = self._tokens
        if depth > 1:
            raise tokens.error("an operand is nested too deeply")
        base = self._operand(depth + 1)
        if tokens.accept(","):  # a texture and its coordinates
            return Group((base, *self._operands("]", depth + 1)))
        offset = tokens.integer() if tokens.next in ("+", "-") else 0
        if isinstance(base, Symbol):
            base, offset = Symbol(base.target), base.offset
        if not isinstance(base, Register | Symbol | Immediate):
            raise tokens.error("an address must be a declared register, a variable or a number")
        tokens.expect("]")
        return Address(base, offset)
