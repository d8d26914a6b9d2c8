"""Writes LLVM IR as text. A value is a scalar or a vector, and an operation on both widens the scalar."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from struct import pack

from rtcore._compiler.host.syntax import signed

WARP = 32
BITS = {"i1": 1, "i8": 8, "i16": 16, "i32": 32, "i64": 64, "half": 16, "float": 32, "double": 64, "ptr": 64}
FLOATS = ("half", "float", "double")
# The metadata that functions refer to.
METADATA = '!0 = !{!"branch_weights", i32 2000, i32 1}\n!1 = !{}\n!2 = !{!"branch_weights", i32 1, i32 2000}'
_NEUTRAL = {"add": 0, "sub": 0, "or": 0, "xor": 0, "shl": 0, "lshr": 0, "ashr": 0, "mul": 1, "and": -1}


class Value:
    """Python's operators work on it. `>>` shifts zeros in."""

    __slots__ = ("builder", "constant", "lanes", "text", "type")

    def __init__(self, builder: "Builder", text: str, type: str, lanes: int = 0, constant: int | None = None):
        self.builder, self.text, self.type = builder, text, type
        self.lanes = lanes  # 0 for a scalar
        self.constant = constant  # the signed value of an integer that is known, and the same in each lane

    @property
    def width(self) -> int:
        return BITS[self.type]

    @property
    def full_type(self) -> str:
        return full_type(self.type, self.lanes)

    def __str__(self) -> str:
        return f"{self.full_type} {self.text}"

    def _arithmetic(self, operation: str, other: "Number") -> "Value":
        return self.builder.binary("f" + operation if self.type in FLOATS else operation, self, other)

    def __add__(self, other: "Number") -> "Value":
        return self._arithmetic("add", other)

    def __sub__(self, other: "Number") -> "Value":
        return self._arithmetic("sub", other)

    def __rsub__(self, other: float) -> "Value":
        return self.builder.constant(self.type, other) - self

    def __mul__(self, other: "Number") -> "Value":
        return self._arithmetic("mul", other)

    def __truediv__(self, other: "Number") -> "Value":
        return self.builder.binary("fdiv", self, other)

    def __rtruediv__(self, other: float) -> "Value":
        return self.builder.constant(self.type, other) / self

    def __and__(self, other: "Number") -> "Value":
        return self.builder.binary("and", self, other)

    def __or__(self, other: "Number") -> "Value":
        return self.builder.binary("or", self, other)

    def __xor__(self, other: "Number") -> "Value":
        return self.builder.binary("xor", self, other)

    def __lshift__(self, other: "Number") -> "Value":
        return self.builder.binary("shl", self, other)

    def __rshift__(self, other: "Number") -> "Value":
        return self.builder.binary("lshr", self, other)

    def __invert__(self) -> "Value":
        return self ^ -1

    def __neg__(self) -> "Value":
        return self.builder.pure(f"fneg {self}", self.type, self.lanes) if self.type in FLOATS else 0 - self

    def compare(self, relation: str, other: "Number") -> "Value":
        left, right = self.builder.matched(self, other)
        kind = "fcmp" if self.type in FLOATS else "icmp"
        return self.builder.pure(f"{kind} {relation} {left}, {right.text}", "i1", left.lanes)

    def select(self, if_true: "Number", if_false: "Number") -> "Value":
        first, second = self.builder.matched(if_true, if_false, lanes=self.lanes)
        return self.builder.pure(f"select {self}, {first}, {second}", first.type, first.lanes)

    def cast(self, operation: str, type: str) -> "Value":
        return self.builder.pure(f"{operation} {self} to {full_type(type, self.lanes)}", type, self.lanes)

    def resize(self, width: int, is_signed: bool = False) -> "Value":
        """An integer of another width."""
        if width == self.width:
            return self
        if self.constant is not None:
            number = self.constant if is_signed else self.constant & ((1 << self.width) - 1)
            return self.builder.constant(f"i{width}", number).spread(self.lanes)
        return self.cast("trunc" if width < self.width else "sext" if is_signed else "zext", f"i{width}")

    def view(self, type: str, lanes: int | None = None) -> "Value":
        """The same bits as another type."""
        lanes = self.lanes if lanes is None else lanes
        if (type, lanes) == (self.type, self.lanes):
            return self
        return self.builder.pure(f"bitcast {self} to {full_type(type, lanes)}", type, lanes)

    @property
    def bits(self) -> "Value":
        return self.view(f"i{self.width}")

    def spread(self, lanes: int = WARP) -> "Value":
        """A scalar in each lane of a vector. A vector stays as it is."""
        if self.lanes or not lanes:
            return self
        if not self.text.startswith("%"):
            return Value(self.builder, f"splat ({self})", self.type, lanes, self.constant)
        if self.type == "i1" and lanes == WARP:  # LLVM would fill the mask with a dozen shifts
            return self.resize(WARP, is_signed=True).view("i1", WARP)
        one = self.builder.pure(f"insertelement <1 x {self.type}> poison, {self}, i32 0", self.type, 1)
        return self.builder.pure(
            f"shufflevector {one}, {one.full_type} poison, <{lanes} x i32> zeroinitializer", self.type, lanes
        )

    def lane(self, index: "Number") -> "Value":
        if not self.lanes:
            return self
        position = index if isinstance(index, Value) else f"i32 {index}"
        return self.builder.pure(f"extractelement {self}, {position}", self.type)

    def shuffle(self, indices: Sequence[int], other: "Value | None" = None) -> "Value":
        """Indices past this vector's lanes are those of `other`."""
        order = self.builder.vector("i32", indices)
        second = other or f"{self.full_type} poison"
        return self.builder.pure(f"shufflevector {self}, {second}, {order}", self.type, len(indices))

    def join(self, other: "Value") -> "Value":
        return self.shuffle(range(2 * self.lanes), other)

    def part(self, first: int, lanes: int) -> "Value":
        return self if lanes == self.lanes else self.shuffle(range(first, first + lanes))

    def apply(self, intrinsic: str, *others: "Number") -> "Value":
        """An intrinsic whose arguments and result all have this type."""
        values = self.builder.matched(self, *others)
        return self.builder.intrinsic(
            f"{intrinsic}.{mangled(values[0])}", values[0].type, values[0].lanes, *values
        )

    def at(self, offset: "Number") -> "Value":
        """A pointer that is so many bytes further on."""
        if offset == 0:
            return self
        distance = offset if isinstance(offset, Value) else f"i64 {offset}"
        return self.builder.pure(f"getelementptr i8, {self}, {distance}", "ptr")


Number = Value | float


def full_type(type: str, lanes: int) -> str:
    return f"<{lanes} x {type}>" if lanes else type


def mangled(value: Value) -> str:
    element = f"f{value.width}" if value.type in FLOATS else value.type
    return f"v{value.lanes}{element}" if value.lanes else element


class Builder:
    """The body of one function. An operation without effects is written only once in a stretch of code."""

    def __init__(self, declarations: dict[str, str]) -> None:
        self.lines: list[str] = []
        self.allocations: list[str] = []
        self.label = "entry"
        self._declarations = declarations
        self._count = 0
        self._known: dict[object, Value] = {}

    def name(self, stem: str = "v") -> str:
        self._count += 1
        return f"{stem}{self._count}"

    def emit(self, text: str, type: str = "", lanes: int = 0) -> Value:
        result = Value(self, "%" + self.name(), type, lanes)
        self.lines.append(f"{result.text} = {text}" if type else text)
        return result

    def pure(self, text: str, type: str, lanes: int = 0) -> Value:
        if (value := self._known.get(text)) is None:
            value = self._known[text] = self.emit(text, type, lanes)
        return value

    def once(self, compute: Callable[[], Value]) -> Value:
        if (value := self._known.get(compute)) is None:
            value = self._known[compute] = compute()
        return value

    def constant(self, type: str, number: float) -> Value:
        if type in FLOATS:
            form = {"half": "<e", "float": "<f", "double": "<d"}[type]
            return self.from_bits(type, int.from_bytes(pack(form, number), "little"))
        whole = signed(int(number), BITS[type])
        return Value(self, ("true" if whole else "false") if type == "i1" else str(whole), type, 0, whole)

    def from_bits(self, type: str, bits: int) -> Value:
        if type not in FLOATS:
            return self.constant(type, bits)
        return Value(self, f"bitcast (i{BITS[type]} {signed(bits, BITS[type])} to {type})", type)

    def vector(self, type: str, numbers: Sequence[int]) -> Value:
        items = ", ".join(
            f"{type} {signed(number, BITS[type]) if type != 'i1' else number}" for number in numbers
        )
        return Value(self, f"<{items}>", type, len(numbers))

    def zero(self, type: str, lanes: int = 0) -> Value:
        return Value(self, "zeroinitializer", type, lanes, None if type in (*FLOATS, "ptr") else 0)

    def matched(self, *numbers: Number, lanes: int = 0) -> list[Value]:
        """As values of one type and shape. Plain numbers alone are 32-bit integers."""
        given = [number for number in numbers if isinstance(number, Value)]
        type = given[0].type if given else "i32"
        lanes = max([lanes, *(value.lanes for value in given)])
        return [
            (each if isinstance(each, Value) else self.constant(type, each)).spread(lanes) for each in numbers
        ]

    def binary(self, operation: str, first: Value, second: Number) -> Value:
        left, right = self.matched(first, second)
        if operation in _NEUTRAL and right.constant == signed(_NEUTRAL[operation], left.width):
            return left
        if operation in ("add", "or", "xor", "and") and left.constant == _NEUTRAL[operation]:
            return right
        if operation in ("mul", "and", "shl") and left.constant == 0:
            return left
        return self.pure(f"{operation} {left}, {right.text}", left.type, left.lanes)

    def intrinsic(self, name: str, type: str, lanes: int, *arguments: Value) -> Value:
        """One that has no effect, and reads no memory."""
        return self.pure(self._call_text(name, type, lanes, arguments), type, lanes)

    def call_intrinsic(self, name: str, type: str, lanes: int, *arguments: Value) -> Value:
        return self.emit(self._call_text(name, type, lanes, arguments), type, lanes)

    def _call_text(self, name: str, type: str, lanes: int, arguments: Sequence[Value]) -> str:
        callee = f"{full_type(type, lanes) or 'void'} @llvm.{name}"
        if name not in self._declarations:
            self._declarations[name] = f"declare {callee}({', '.join(each.full_type for each in arguments)})"
        return f"call {callee}({', '.join(map(str, arguments))})"

    def allocate(self, type: str) -> Value:
        pointer = Value(self, "%" + self.name("a"), "ptr")
        self.allocations.append(f"{pointer.text} = alloca {type}" + (", align 64" if "[" in type else ""))
        return pointer

    def load(self, pointer: Value, type: str, lanes: int = 0, alignment: int = 1) -> Value:
        return self.emit(f"load {full_type(type, lanes)}, {pointer}, align {alignment}", type, lanes)

    def load_fixed(self, pointer: Value, type: str, lanes: int = 0) -> Value:
        """From memory that does not change while the function runs."""
        return self.pure(
            f"load {full_type(type, lanes)}, {pointer}, align 1, !invariant.load !1", type, lanes
        )

    def store(self, pointer: Value, value: Value, alignment: int = 1) -> None:
        self.lines.append(f"store {value}, {pointer}, align {alignment}")

    # Control flow

    def begin(self, label: str) -> None:
        """Starts a block that may be reached from anywhere."""
        self._known.clear()
        self.go_on(label)

    def go_on(self, label: str) -> None:
        """Starts a block that can use what was computed before it."""
        self.lines.append(f"{label}:")
        self.label = label

    def jump(self, label: str) -> None:
        self.lines.append(f"br label %{label}")

    def branch(self, condition: Value, if_true: str, if_false: str, likely: bool | None = None) -> None:
        weights = {None: "", True: ", !prof !0", False: ", !prof !2"}[likely]
        self.lines.append(f"br {condition}, label %{if_true}, label %{if_false}{weights}")

    @contextmanager
    def side_path(self, label: str) -> Iterator[None]:
        """A block whose values are of no use to the code after it."""
        known = self._known
        count = len(known)
        self.go_on(label)
        yield
        while len(known) > count:
            known.popitem()

    def choose(
        self, condition: Value, usual: Callable[[], Sequence[Value]], otherwise: Callable[[], Sequence[Value]]
    ) -> list[Value]:
        """Runs one of two paths, and gives its values."""
        labels, join = (self.name("fast"), self.name("slow")), self.name("join")
        self.branch(condition, *labels, likely=True)
        results = []
        for label, path in zip(labels, (usual, otherwise), strict=True):
            with self.side_path(label):
                results.append((path(), self.label))
                self.jump(join)
        self.go_on(join)
        (first, first_label), (second, second_label) = results
        return [
            self.emit(
                f"phi {a.full_type} [{a.text}, %{first_label}], [{b.text}, %{second_label}]", a.type, a.lanes
            )
            for a, b in zip(first, second, strict=True)
        ]

    def for_each_lane(self, mask: Value, body: Callable[[Value], None]) -> None:
        """`mask` is never zero, and `body` gets a 64-bit lane number and starts no block."""
        before, loop, after, rest = self.label, self.name("lanes"), self.name("done"), "%" + self.name()
        wide = mask.resize(64)
        self.jump(loop)
        with self.side_path(loop):
            left = self.emit(f"phi i64 [{wide.text}, %{before}], [{rest}, %{loop}]", "i64")
            body(self.intrinsic("cttz.i64", "i64", 0, left, self.constant("i1", 1)))
            self.lines.append(f"{rest} = and {left}, {(left - 1).text}")
            self.branch(Value(self, rest, "i64").compare("ne", 0), loop, after)
        self.go_on(after)
