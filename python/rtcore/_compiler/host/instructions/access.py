"""Moves data between memory and a warp's lanes, with plain vector loads and stores where addresses allow."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from rtcore._compiler.host import abi, linear
from rtcore._compiler.host.abi import AccessFlag, Origin, Service, Site, Stop
from rtcore._compiler.host.emitter import Emitter
from rtcore._compiler.host.ir import BITS, FLOATS, WARP, Value, mangled
from rtcore._compiler.host.linear import Integer, Linear
from rtcore._compiler.host.strides import HALF
from rtcore._compiler.host.syntax import (
    Address,
    Operand,
    PtxError,
    Register,
    Symbol,
    UnsupportedPtxError,
    Variable,
)

_PREFETCH_BYTES = 512
_SPACE_FLAGS = {"shared": AccessFlag.SHARED, "local": AccessFlag.LOCAL, "global": AccessFlag.GLOBAL}


def window(e: Emitter, space: str) -> Value | None:
    """The generic address at which a state space starts, unless its addresses are generic already."""
    return e.runtime.fixed(space).cast("ptrtoint", "i64") if space in ("shared", "local") else None


@dataclass
class Access:
    """One instruction's access: `count` elements of an LLVM type for each lane of a mask."""

    e: Emitter
    address: Integer
    offset: int
    type: str
    count: int
    mask: Value
    site: Site | None  # if the checker is to see it
    is_global: bool

    @classmethod
    def at(
        cls, e: Emitter, operand: Operand, space: str, type: str, count: int = 1, flags: int = 0
    ) -> "Access":
        assert isinstance(operand, Address)
        base = operand.base
        is_parameter = space == "param"
        if isinstance(base, Symbol) and isinstance(base.target, Variable):
            space = base.target.space
        if flags & AccessFlag.WRITES and (
            space == "const" or (isinstance(base, Symbol) and base.target in e.kernel_parameters)
        ):
            raise PtxError("constant memory and a kernel's parameters cannot be written")
        if space == "param" and (
            e.divergence.is_per_thread(base) if isinstance(base, Symbol) else not e.function.is_kernel
        ):
            space = "local"
        start = window(e, space)
        if isinstance(base, Register) and base.width == 32:
            if start is None:
                raise UnsupportedPtxError(f"32-bit addresses of {space or 'generic'} memory")
            # Valid offsets are small, so they do not wrap. The register alone may be just below zero.
            address = linear.resize(e.read_integer(base, "b32"), 64, True, may_wrap=False)
        else:
            address = e.read_integer(base, "b64")
        site = None
        if e.origins and not is_parameter:
            sources = sorted(e.origins.of(base))
            details = tuple(number for source in sources for number in source[:3])
            names = [
                source.name for source in sources if source.kind in (Origin.SHARED, Origin.DYNAMIC_SHARED)
            ]
            flags |= _SPACE_FLAGS.get(space, 0)
            is_store = flags & AccessFlag.WRITES and not flags & AccessFlag.ACQUIRES
            if type not in FLOATS and BITS[type] * count >= 64 and not is_store:
                flags |= AccessFlag.POINTERS
            site = Site(Stop.ACCESS, e.place, flags, BITS[type] // 8 * count, 0, details, " or ".join(names))
        address = linear.add(address, start) if start else address
        return cls(e, address, operand.offset, type, count, e.mask, site, space == "global")

    @property
    def size(self) -> int:
        return BITS[self.type] // 8 * self.count

    @property
    def regular(self) -> Value | None:
        """Whether each half of the warp has one address or consecutive ones, if that is expected."""
        address = self.address
        return (
            address.part.regular
            if isinstance(address, Linear) and address.part.stride in (0, self.size)
            else None
        )

    def _choose(
        self, address: Linear, usual: Callable[[], Sequence[Value]], otherwise: Callable[[], Sequence[Value]]
    ) -> list[Value]:
        holds = address.part.regular
        if holds.text in self.e.assumed and self.mask.constant == -1:
            return list(usual())
        if address.part.stride and not self._is_masked():
            holds &= self.mask.compare("eq", -1)
        return self.e.builder.choose(holds, usual, otherwise)

    def element(self, index: int) -> "Access":
        size = self.size // self.count
        site = self.site and replace(self.site, size=size)
        return replace(self, offset=self.offset + index * size, count=1, site=site)

    def addresses(self) -> Value:
        return linear.plain(self.address) + self.offset

    def _pointer(self, address: Value) -> Value:
        return address.cast("inttoptr", "ptr").at(self.offset)

    def _starts(self, address: Linear) -> list[Value]:
        return [address.base + address.part.low, address.base + address.part.high]

    # The checker

    def check(self, values: Value | None = None) -> None:
        """`values` is what the lanes write, or their sizes."""
        if self.site:
            self._ask_checker(Service.CHECK, self.addresses().spread(), values, 0)

    def check_alignment(self) -> None:
        """Of the whole vector, of which only the first element counts as read."""
        first = self.e.builder.constant("i64", self.size // self.count).spread()
        replace(self, site=self.site and replace(self.site, flags=self.site.flags | AccessFlag.SIZED)).check(
            first
        )

    def _check_strided(self, starts: Sequence[Value], stride: int, values: Value | None = None) -> None:
        if self.site:
            self.e.builder.store(self.e.runtime.rows.at(8), starts[1] + self.offset)
            self._ask_checker(Service.CHECK_STRIDED, starts[0] + self.offset, values, stride)

    def _ask_checker(self, service: Service, addresses: Value, values: Value | None, stride: int) -> None:
        assert self.site
        e, builder = self.e, self.e.builder
        builder.store(e.runtime.rows, addresses, 64)
        if values:
            builder.store(e.runtime.rows.at(abi.ROW_BYTES), values, 64)
        site = Site(**{**vars(self.site), "stride": stride})
        found, sound = e.runtime.call(service, e.layout.add_site(site), self.mask, ()), builder.name("sound")
        builder.branch(found.compare("eq", 0), sound, "stopped", likely=True)
        builder.go_on(sound)

    # Loads

    def load(self) -> list[Value]:
        address = self.address
        if isinstance(address, Value) and not address.lanes:
            self._check_strided([address] * 2, 0)
            return self._load_elements(address)
        if isinstance(address, Linear) and address.part.stride == 0:
            return self._choose(
                address,
                lambda: self._broadcast(address),
                lambda: _split(self._gather(), self.count),
            )
        return _split(self.load_packed(), self.count)

    def load_packed(self) -> Value:
        """Each lane's elements in turn."""
        address = self.address
        if not isinstance(address, Linear) or address.part.stride != self.size:
            return self._gather()
        return self._choose(address, lambda: [self._load_contiguous(address)], lambda: [self._gather()])[0]

    def _load_elements(self, address: Value) -> list[Value]:
        pointer, step = self._pointer(address), BITS[self.type] // 8
        return [self.e.builder.load(pointer.at(index * step), self.type) for index in range(self.count)]

    def _broadcast(self, address: Linear) -> list[Value]:
        low, high = self._starts(address)
        self._check_strided([low, high], 0)
        # A half with no active lane may have any address.
        low = (self.mask & 0xFFFF).compare("ne", 0).select(low, high)
        high = self.mask.compare("ugt", 0xFFFF).select(high, low)
        pairs = zip(self._load_elements(low), self._load_elements(high), strict=True)
        return [first.spread(HALF).join(second.spread(HALF)) for first, second in pairs]

    def _is_masked(self) -> bool:
        """Masked moves are slow or missing without AVX-512, so a part of a warp then goes lane by lane."""
        return self.count == 1 and self.mask.constant != -1 and "avx512bw" in self.e.layout.features

    def _prefetch(self, starts: list[Value]) -> None:
        """Later warps will want what follows, and may take turns among more rows than a processor tracks."""
        if not self.is_global or self.site or self.e.strides.walks_in_order:
            return
        builder = self.e.builder
        # To read, as data, into the second level. Rows a power of two apart evict each other from the first.
        hints = [builder.constant("i32", each) for each in (0, 2, 1)]
        for start in starts:
            for line in range(0, HALF * self.size, 64):
                builder.call_intrinsic(
                    "prefetch.p0", "", 0, self._pointer(start).at(_PREFETCH_BYTES + line), *hints
                )

    def _half_masks(self) -> list[Value]:
        return [(self.mask >> first).resize(HALF).view("i1", HALF) for first in (0, HALF)]

    def _load_contiguous(self, address: Linear) -> Value:
        builder, starts = self.e.builder, self._starts(address)
        self._check_strided(starts, self.size)
        self._prefetch(starts)
        if not self._is_masked():
            low, high = (builder.load(self._pointer(start), self.type, HALF * self.count) for start in starts)
            return low.join(high)
        zeros, one = builder.zero(self.type, HALF), builder.constant("i32", 1)
        low, high = (
            builder.call_intrinsic(
                f"masked.load.{mangled(zeros)}.p0", self.type, HALF, self._pointer(start), one, mask, zeros
            )
            for start, mask in zip(starts, self._half_masks(), strict=True)
        )
        return low.join(high)

    def _gather(self) -> Value:
        builder, packed = self.e.builder, self.e.runtime.rows.at(abi.ROW_BYTES)
        self.check()
        # What an inactive lane would keep here might be a subnormal number, which is slow to compute with.
        builder.store(packed, builder.zero(self.type, WARP * self.count), 64)
        self._copy_each_lane(packed, to_memory=False)
        return builder.load(packed, self.type, WARP * self.count, 64)

    def _copy_each_lane(self, packed: Value, to_memory: bool) -> None:
        builder, table = self.e.builder, self.e.runtime.rows
        builder.store(table, linear.plain(self.address).spread(), 64)
        piece = (f"i{8 * self.size}", 0) if self.size <= 8 else ("i64", self.size // 8)

        def copy(lane: Value) -> None:
            outside, own = (
                self._pointer(builder.load(table.at(lane * 8), "i64", alignment=8)),
                packed.at(lane * self.size),
            )
            target, source = (outside, own) if to_memory else (own, outside)
            builder.store(target, builder.load(source, *piece))

        builder.for_each_lane(self.mask, copy)

    # Stores

    def store(self, values: Sequence[Value]) -> None:
        builder, address = self.e.builder, self.address
        if isinstance(address, Value) and not address.lanes:
            if self.site:
                self._check_strided([address] * 2, 0, _interleave(values))
            for index, value in enumerate(values):
                builder.store(self._pointer(address).at(index * value.width // 8), self.e.first_lane(value))
            return
        packed = _interleave(values)
        if not isinstance(address, Linear) or address.part.stride != self.size:
            self._scatter(packed)
            return
        self._choose(
            address,
            lambda: self._store_contiguous(address, packed),
            lambda: self._scatter(packed),
        )

    def _store_contiguous(self, address: Linear, packed: Value) -> list[Value]:
        builder, starts, lanes = self.e.builder, self._starts(address), packed.lanes // 2
        self._check_strided(starts, self.size, packed)
        self._prefetch(starts)
        for index, start in enumerate(starts):
            half, pointer = packed.part(index * lanes, lanes), self._pointer(start)
            if self._is_masked():
                one, mask = builder.constant("i32", 1), self._half_masks()[index]
                builder.call_intrinsic(f"masked.store.{mangled(half)}.p0", "", 0, half, pointer, one, mask)
            else:
                builder.store(pointer, half)
        return []

    def _scatter(self, packed: Value) -> list[Value]:
        staged = self.e.runtime.rows.at(abi.ROW_BYTES)
        self.check(packed)
        self.e.builder.store(staged, packed, 64)
        self._copy_each_lane(staged, to_memory=True)
        return []


def _split(packed: Value, count: int) -> list[Value]:
    """In rounds of even and odd elements, which takes the fewest shuffles."""
    if count == 1:
        return [packed]
    even, odd = (_split(packed.shuffle(range(first, packed.lanes, 2)), count // 2) for first in (0, 1))
    return [value for pair in zip(even, odd, strict=True) for value in pair]


def _interleave(values: Sequence[Value]) -> Value:
    if len(values) == 1:
        return values[0].spread()
    even, odd = _interleave(values[::2]), _interleave(values[1::2])
    return even.shuffle([index // 2 + index % 2 * even.lanes for index in range(2 * even.lanes)], odd)
