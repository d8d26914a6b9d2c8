"""Generated code's view of the backend: the context, the current warp, and the services."""

from collections.abc import Sequence

from rtcore._compiler.host import abi
from rtcore._compiler.host.ir import WARP, Builder, Value


class Runtime:
    def __init__(self, builder: Builder) -> None:
        self.builder = builder
        self.context = Value(builder, "%context", "ptr")
        self.rows = builder.allocate(f"[{abi.MAX_ROWS * abi.ROW_BYTES} x i8]")
        # A kernel goes on to the next warp and block by itself for as long as it is not suspended.
        self._position = {name: builder.allocate(abi.CONTEXT[name][1]) for name in ("warp", "ctaid.x")}

    def get(self, field: str) -> Value:
        offset, type = abi.CONTEXT[field]
        return self.builder.load(self.context.at(offset), type, alignment=4)

    def fixed(self, field: str) -> Value:
        """A field that the function does not change."""
        offset, type = abi.CONTEXT[field]
        if field in self._position:
            return self.builder.pure(f"load {type}, {self._position[field]}", type)
        return self.builder.load_fixed(self.context.at(offset), type)

    def set(self, field: str, value: Value) -> None:
        self.builder.store(self.context.at(abi.CONTEXT[field][0]), value, 4)

    def move_to(self, warp: Value, block_x: Value) -> None:
        """It must be the last thing in a block of the IR."""
        self.builder.store(self._position["warp"], warp, 8)
        self.builder.store(self._position["ctaid.x"], block_x, 4)

    def warp_field(self, offset: int, lanes: int = 0) -> Value:
        return self.builder.load_fixed(self.fixed("warp").at(offset), "i32", lanes)

    def lane_numbers(self) -> Value:
        return self.builder.vector("i32", range(WARP))

    def lane_bits(self) -> Value:
        return self.builder.vector("i32", [1 << lane for lane in range(WARP)])

    def leave(self, site: int, active: Value) -> None:
        for field in self._position:
            self.set(field, self.fixed(field))
        self.set("active", active)
        self.builder.emit(f"ret i32 {site}")

    def call(self, service: abi.Service, operation: int, mask: Value, operands: Sequence[Value]) -> Value:
        for index, operand in enumerate(operands):
            self.builder.store(self.rows.at(index * abi.ROW_BYTES), operand.bits.resize(64).spread(), 64)
        function = self.builder.load_fixed(self.fixed("services").at(8 * service), "ptr")
        return self.builder.emit(
            f"call i32 {function.text}({self.context}, i32 {int(operation)}, {mask}, {self.rows}) nounwind",
            "i32",
        )

    def row(self, index: int, width: int, lanes: int = WARP) -> Value:
        return self.builder.load(self.rows.at(index * abi.ROW_BYTES), "i64", lanes, 64).resize(width)
