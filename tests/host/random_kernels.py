"""Seeded random kernels in PTX. They have no race and nothing undefined, so all devices must agree."""

import math
import random
from typing import NamedTuple

HEAD = """.version 8.0
.target sm_80
.address_size 64
.func (.param .b32 result) collatz(.param .b32 start, .param .b32 steps) {
    .reg .b32 %x, %n, %t; .reg .pred %p; .param .b32 a; .param .b32 b; .param .b32 c;
    ld.param.b32 %x, [start]; ld.param.b32 %n, [steps];
    setp.eq.u32 %p, %n, 0; @%p bra done;
    and.b32 %t, %x, 1; setp.eq.u32 %p, %t, 0; @%p shr.u32 %x, %x, 1; @!%p mad.lo.u32 %x, %x, 3, 1;
    sub.u32 %t, %n, 1; st.param.b32 [a], %x; st.param.b32 [b], %t;
    call (c), collatz, (a, b);
    ld.param.b32 %t, [c]; xor.b32 %x, %x, %t; add.u32 %x, %x, %n;
done: st.param.b32 [result], %x; ret;
}
"""
INPUT_WORDS = 1024
VALUES = [f"%v{index}" for index in range(5)]
OUTPUT_ROWS = len(VALUES) + 7  # each has a word for each thread; the last has the atomics' counters
BLOCKS = [(32,), (64,), (96,), (16, 4), (8, 8), (48,), (33,), (7, 3, 2), (24, 3), (1,), (20,), (32, 2)]
GRID = 2


class Region(NamedTuple):
    """What the statements at one place may do."""

    depth: int
    lanes: str | None  # the register with the mask of the lanes that are here, if one is kept
    whole_block: bool  # whether all threads that have not returned are here
    exits: tuple[str, ...] = ()  # labels to jump to, which only a region without a mask has
    counters: tuple[str, ...] = ()


class Kernel:
    """Its parameters are the input, the output and a number. Unless it `cooperates`, no thread waits."""

    def __init__(self, seed, cooperates=True):
        self.cooperates = cooperates
        self.random, self.name, self.lines, self.count = random.Random(seed), f"k{seed}", [], 0
        self.block = self.random.choice(BLOCKS)
        self.threads = math.prod(self.block)
        self.start()
        self.statements(Region(0, "%lanes" if cooperates else None, cooperates), 6)
        self.finish()

    def finish(self):
        for row, value in enumerate(VALUES):
            self.add(f"st.global.u32 [%own+{4 * row * GRID * self.threads}], {value}")
        self.add("ret")

    def __str__(self):
        return f""".visible .entry {self.name}(.param .u64 input, .param .u64 output, .param .u32 number) {{
            .reg .b32 %v<{len(VALUES)}>, %r<{self.count + 1}>, %t, %i, %n, %lanes;
            .reg .b64 %d<{self.count + 1}>, %in, %out, %own; .reg .pred %p<{self.count + 1}>;
            .shared .align 4 .b32 board[{self.threads}]; .local .align 4 .b32 table[4];
            {chr(10).join(self.lines)}
        }}\n"""

    def add(self, *lines):
        self.lines += [line if line.endswith(":") else line + ";" for line in lines]

    def new(self, stem):
        self.count += 1
        return f"{stem}{self.count}"

    def op(self, stem, name, *operands):
        self.add(f"{name} {(result := self.new(stem))}, {', '.join(map(str, operands))}")
        return result

    def pick(self, *options):
        return self.random.choice(options)

    def start(self):
        x, y, z, width, height, block = (
            self.op("%r", "mov.u32", name)
            for name in ("%tid.x", "%tid.y", "%tid.z", "%ntid.x", "%ntid.y", "%ctaid.x")
        )
        row = self.op("%r", "mad.lo.u32", z, height, y) if len(self.block) > 1 else 0
        self.add(f"mad.lo.u32 %t, {width}, {row}, {x}", f"mad.lo.u32 %i, {block}, {self.threads}, %t")
        self.add("ld.param.u64 %in, [input]", "ld.param.u64 %out, [output]", "ld.param.u32 %n, [number]")
        self.add("mad.wide.u32 %own, %i, 4, %out")
        self.fixed = [x, x, y, block, "%t", "%i", "%n"]
        for value in VALUES:
            self.add(f"mov.u32 {value}, {self.pick(*self.fixed, 1)}")
        self.add(*(f"st.local.u32 [table+{4 * index}], {index}" for index in range(4)))
        if self.cooperates:
            self.add(f"st.shared.u32 [{self.slot('%t')}], %i", "bar.sync 0")
        left = self.op("%r", "sub.u32", self.threads, self.op("%r", "and.b32", "%t", -32))
        self.add(f"sub.u32 %lanes, {self.op('%r', 'shl.b32', 1, left)}, 1")

    def slot(self, index):
        return self.op("%r", "mad.lo.u32", index, 4, self.op("%r", "mov.u32", "board"))

    def register(self, region):
        return self.pick(*VALUES, *VALUES, *self.fixed, *region.counters, *region.counters)

    def operand(self, region):
        return self.pick(self.register(region), self.register(region), self.pick(1, 3, 16, 31, 40, -1, -7))

    def condition(self, region):
        left = self.register(region)
        if self.random.random() < 0.6:
            left, right = self.op("%r", "and.b32", left, self.pick(1, 3, 7, 48)), self.pick(0, 1, 2)
        else:
            right = self.operand(region)
        return self.op(
            "%p", f"setp.{self.pick('eq', 'ne', 'lt', 'ge')}.{self.pick('s32', 'u32')}", left, right
        )

    def guard(self, region):
        return f"@{self.pick('', '!')}{self.condition(region)} " if self.random.random() < 0.2 else ""

    def mix(self, value, guard=""):
        target = self.pick(*VALUES)
        self.add(f"{guard}mad.lo.u32 {target}, {target}, {self.pick(0, 1, 3)}, {value}")

    def statements(self, region, most=3):
        kinds = [self.arithmetic] * 3 + [self.load, self.load, self.store, self.other]
        kinds += [self.branch, self.loop] * (3 - region.depth)
        kinds += [self.shuffle] * 2 if region.lanes else [self.jump] * 2
        kinds += [self.exchange, self.exchange, self.leave] * region.whole_block
        for _ in range(self.random.randint(1 + most // 3, most)):
            self.pick(*kinds)(region)

    def arithmetic(self, region):
        names = (
            "add.u32 add.s32 sub.u32 mul.lo.s32 mul.hi.u32 xor.b32 and.b32 shl.b32 shr.s32 min.s32 max.u32"
        )
        name, second = self.pick(*names.split(), "rem.u32", "div.u32"), self.operand(region)
        if name[:3] in ("rem", "div"):
            second = self.op("%r", "or.b32", second, 1)
        self.add(f"{self.guard(region)}{name} {self.pick(*VALUES)}, {self.register(region)}, {second}")

    def load(self, region):
        """The 32-bit index often wraps within a warp, and the lanes on one side of that are in bounds."""
        sign, words = self.pick("s32", "u32"), self.pick(1, 1, 1, 2, 4)
        end = 1 << 31 if sign == "s32" else 0
        offset = self.pick(0, 1, end - 5, end - 16, end - 21, end - 40)
        index = self.op("%r", "mad.lo.u32", self.register(region), self.pick(1, 1, 1, 0, 2, -1), offset)
        if self.random.random() < 0.4:
            index = self.op("%r", "add.u32", index, self.register(region))
        lowest = 0 if offset in (0, 1) else self.pick(-end, (end or 1 << 32) - 64)
        if self.random.random() < 0.5:
            scaled = self.op("%d", f"mul.wide.{sign}", index, 4 * words)
        else:
            scaled = self.op(
                "%d", "shl.b64", self.op("%d", f"cvt.{sign[0]}64.{sign}", index), 1 + words.bit_length()
            )
        distance = self.op("%d", "sub.s64", scaled, lowest * 4 * words)
        address = self.op("%d", "add.s64", "%in", distance)
        inside = self.op("%p", "setp.lt.u64", distance, 4 * INPUT_WORDS)
        targets = ", ".join(self.random.sample(VALUES, words))
        name = self.pick("u32", "u32", "u8", "s16") if words == 1 else f"v{words}.u32"
        self.add(f"@{inside} ld.global.{name} {targets if words == 1 else '{' + targets + '}'}, [{address}]")

    def store(self, region):
        row, size = len(VALUES), 4 * GRID * self.threads
        guard, first, second = self.guard(region), self.register(region), self.register(region)
        if self.random.random() < 0.3:
            address = self.op("%d", "mad.wide.u32", "%i", 8, "%out")
            self.add(f"{guard}st.global.v2.u32 [{address}+{row * size}], {{{first}, {second}}}")
        elif self.random.random() < 0.3:
            address = self.op("%d", "mad.wide.s32", "%i", -4, "%out")
            self.add(f"{guard}st.global.u32 [{address}+{(row + 3) * size - 4}], {first}")
        else:
            self.mix(self.op("%r", "ld.global.u32", f"[%own+{(row + self.pick(3, 4, 5)) * size}]"))
            self.add(f"{guard}st.global.u32 [%own+{(row + self.pick(3, 4, 5)) * size}], {first}")

    def other(self, region):
        call = "call" if self.cooperates else "float"  # a call suspends the kernel, as a barrier does
        kind, value = self.pick("local", "atomic", call, "float"), self.register(region)
        small = self.op("%r", "and.b32", self.register(region), 1 if kind == "atomic" else 3)
        if kind == "local":
            address = self.op("%d", "mad.wide.u32", small, 4, self.op("%d", "mov.u64", "table"))
            self.mix(self.op("%r", "ld.local.u32", f"[{address}]"))
            self.add(f"st.local.u32 [{address}], {value}")
        elif kind == "atomic":
            address = self.op("%d", "mad.wide.u32", small, 4, "%out")
            self.add(f"red.global.add.u32 [{address}+{4 * (OUTPUT_ROWS - 1) * GRID * self.threads}], {value}")
        elif kind == "call":
            self.add(
                f"{{ .param .b32 a; .param .b32 b; .param .b32 c; st.param.b32 [a], {value}",
                f"st.param.b32 [b], {small}; call (c), collatz, (a, b)",
                f"ld.param.b32 {self.pick(*VALUES)}, [c]",
            )
            self.lines.append("}")
        else:
            a, b = (self.op("%r", "cvt.rn.f32.s32", each) for each in (value, small))
            self.mix(self.op("%r", "cvt.rzi.s32.f32", self.op("%r", "fma.rn.f32", a, "0f3FC00001", b)))

    def shuffle(self, region):
        value = self.register(region)
        if self.random.random() < 0.3:
            return self.mix(self.op("%r", "vote.sync.ballot.b32", self.condition(region), region.lanes))
        mode = self.pick("up", "down", "bfly", "idx")
        amount = self.pick(1, 5, 16, self.op("%r", "and.b32", self.register(region), 31))
        named = self.pick(-1, region.lanes) if region.whole_block else region.lanes
        rest = amount, self.pick(0, 0x1800) | (0 if mode == "up" else 31), named
        result = self.op("%r", f"shfl.sync.{mode}.b32", value, *rest)
        # What comes from a lane that is not here is undefined.
        lane = self.op("%r", "mov.u32", "%laneid")
        segment = rest[1] >> 8
        first = self.op("%r", "and.b32", lane, segment)
        if mode == "idx":
            source = self.op("%r", "or.b32", first, self.op("%r", "and.b32", amount, 31 & ~segment))
        else:
            source = self.op(
                "%r", {"up": "sub.u32", "down": "add.u32", "bfly": "xor.b32"}[mode], lane, amount
            )
        present = self.op("%r", "and.b32", self.op("%r", "shr.u32", region.lanes, source), 1)
        self.mix(result, f"@{self.op('%p', 'setp.ne.u32', present, 0)} ")

    def exchange(self, region):
        self.add(
            f"{self.guard(region)}st.shared.u32 [{self.slot('%t')}], {self.register(region)}", "bar.sync 0"
        )
        index = self.op("%r", "add.u32", self.register(region), self.pick(0, 1, 17))
        self.mix(
            self.op("%r", "ld.shared.u32", f"[{self.slot(self.op('%r', 'rem.u32', index, self.threads))}]")
        )
        self.add("bar.sync 0")

    def leave(self, region):
        stays = self.op("%p", "or.pred", self.condition(region), self.condition(region))
        self.add(
            f"vote.sync.ballot.b32 %lanes, {stays}, %lanes", f"@{stays} bra {(after := self.new('after'))}"
        )
        self.finish()
        self.add(f"{after}:")

    def jump(self, region):
        if region.exits:
            self.add(f"@{self.condition(region)} bra {self.pick(*region.exits)}")

    def inner(self, region, keeps_mask, *exits):
        """Lanes that jump out must not miss a vote or a barrier."""
        outer = () if keeps_mask or region.lanes else region.exits
        return Region(region.depth + 1, None, False, () if keeps_mask else (*outer, *exits), region.counters)

    def branch(self, region):
        otherwise, after = self.new("else"), self.new("after")
        keeps_mask, condition = region.lanes and self.random.random() < 0.5, self.condition(region)
        taken = rest = self.inner(region, keeps_mask, after)
        if keeps_mask:
            taken = taken._replace(lanes=self.op("%r", "vote.sync.ballot.b32", condition, region.lanes))
            rest = rest._replace(lanes=self.op("%r", "xor.b32", taken.lanes, region.lanes))
        self.add(f"@!{condition} bra {otherwise}")
        self.statements(taken, 2)
        self.add(f"bra {after}", f"{otherwise}:")
        if self.random.random() < 0.5:
            self.statements(rest, 2)
        self.add(f"{after}:")

    def loop(self, region):
        top, middle, step, after = map(self.new, ("top", "middle", "step", "after"))
        is_uniform = region.whole_block and self.random.random() < 0.4
        keeps_mask = region.lanes and not is_uniform and self.random.random() < 0.5
        if is_uniform:
            body, first, stride = region._replace(depth=region.depth + 1), 0, 1
            limit = self.op("%r", "and.b32", "%n", 3)
        else:
            body, stride = self.inner(region, keeps_mask, step, after), self.pick(1, 32, self.threads)
            first = self.pick(0, self.op("%r", "and.b32", self.register(region), 3)) if stride == 1 else "%t"
            limit = self.op("%r", "rem.u32", self.register(region), 4 * stride + 1)
        counter = self.op("%r", "mov.u32", first)
        body = body._replace(counters=(*body.counters, counter))
        if keeps_mask:
            body = body._replace(lanes=self.op("%r", "mov.u32", region.lanes))
        elif not is_uniform and self.random.random() < 0.15:  # a second way into the loop
            self.add(f"@{self.condition(region)} bra {middle}")
        self.add(f"{top}:")
        self.statements(body, 2)
        self.add(f"{middle}:")
        self.statements(body, 1)
        self.add(f"{step}:", f"add.u32 {counter}, {counter}, {stride}")
        goes_on = self.op("%p", "setp.lt.u32", counter, limit)
        if keeps_mask:
            self.add(f"vote.sync.ballot.b32 {body.lanes}, {goes_on}, {body.lanes}")
        self.add(f"@{goes_on} bra {top}", f"{after}:")
