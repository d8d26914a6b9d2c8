"""Writes random multi-stream programs, as Python source that has no race and no more waits than it needs.

A program finds `dev`, `mix`, `pause`, `allocators`, `np`, `gc` and `seen` in its globals, and appends the
arrays that it reads back to `seen`.
"""

import itertools
import random
from collections import defaultdict
from typing import NamedTuple

STEPS = 60
STREAMS = 3
SIZES = (1, 5, 16, 17, 48, 64, 300)  # of uint32: under, at and over an allocator's alignment
WIDEST_LAUNCH = 64


class Ordering:
    """Vector clocks, which say what a stream must wait for before it touches a buffer."""

    def __init__(self):
        self._known = defaultdict(lambda: defaultdict(int))
        self._writes = {}
        self._reads = defaultdict(dict)

    def snapshot(self, stream):
        return dict(self._known[stream])

    def learn(self, stream, snapshot):
        for other, time in snapshot.items():
            self._known[stream][other] = max(self._known[stream][other], time)

    def unordered(self, stream, reads, writes):
        """One stream with conflicting work that `stream` is not yet behind, or None."""
        earlier = [self._writes[name] for name in (*reads, *writes) if name in self._writes]
        earlier += [use for name in writes for use in self._reads[name].items()]
        return next((other for other, time in earlier if self._known[stream][other] < time), None)

    def touch(self, stream, reads, writes):
        self._known[stream][stream] += 1
        time = self._known[stream][stream]
        for name in reads:
            self._reads[name][stream] = time
        for name in writes:
            self._writes[name], self._reads[name] = (stream, time), {}


class Footprint(NamedTuple):
    reads: list
    writes: list


class Writer:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.lines, self.indent = [], ""
        self.numbers = itertools.count()
        self.ordering, self.footprint = Ordering(), None  # the footprint is that of an open capture
        self.buffers, self.executables, self.logs = {}, {}, []
        self.last_events = {}  # of the streams that are gone
        self.streams = [self.open_stream() for _ in range(STREAMS)]

    def write(self):
        weights = {
            self.allocate: 7,
            self.compute: 16,
            self.use_scratch: 2,
            self.upload: 2,
            self.capture: 2,
            self.replay: 7,
            self.drop_buffer: 5,
            self.drop_executable: 1,
            self.replace_stream: 1,
            self.collect: 2,
            self.stall: 2,
            self.wait: 1,
            self.read: 1,
            self.manage_memory: 3,
        }
        self.manage_memory()
        for _ in range(3):
            self.allocate()
        for step in self.random.choices(list(weights), list(weights.values()), k=STEPS):
            step()
        for name in (*self.buffers, *self.logs):
            self.emit(f"seen.append({name}.numpy())")
        return "\n".join(self.lines)

    def emit(self, *lines):
        self.lines += [self.indent + line for line in lines]

    def name(self, prefix):
        return f"{prefix}{next(self.numbers)}"

    def pick(self, choices):
        return self.random.choice(list(choices))

    def word(self):
        return self.random.getrandbits(32)

    def queue(self, stream, line, reads=(), writes=()):
        while other := self.ordering.unordered(stream, reads, writes):
            through = self.pick([other, f"{other}.record()"])
            self.emit(f"{stream}.wait({self.last_events.get(other, through)})")
            self.ordering.learn(stream, self.ordering.snapshot(other))
        self.ordering.touch(stream, reads, writes)
        if self.footprint:
            self.footprint.reads.extend(reads)
            self.footprint.writes.extend(writes)
        self.emit(line)

    def part(self, name, count):
        start = self.random.randint(0, self.buffers[name] - count)
        return name if count == self.buffers[name] else f"{name}[{start}:{start + count}]"

    def let_go(self, name):
        in_a_cycle = f"cycle = [{name}]; cycle.append(cycle); del cycle, {name}"
        self.emit(self.pick([f"{name}.close()", f"del {name}", in_a_cycle]))

    # The steps

    def open_stream(self):
        name = self.name("s")
        self.emit(f"{name} = dev.stream(priority={self.pick([0, -1])})")
        return name

    def replace_stream(self):
        old = self.streams.pop(self.random.randrange(STREAMS))
        self.last_events[old] = self.name("e")
        self.emit(f"{self.last_events[old]} = {old}.record()")
        self.let_go(old)
        self.streams.append(self.open_stream())

    def allocate(self):
        name, size, stream = self.name("b"), self.pick(SIZES), self.pick(self.streams)
        self.buffers[name] = size
        options = self.pick(["", "", ", movable=True", ", alignment=1024"])
        ways = [f"{stream}.empty"] * 3 + ["dev.empty", "dev.pinned"] + ["dev.zeros"] * (not self.footprint)
        way = self.pick(ways)
        self.emit(f"{name} = {way}({size}, 'uint32'{'' if way == 'dev.pinned' else options})")
        if way != "dev.zeros":
            self.queue(stream, f"{stream}.fill({name}, {self.word()})", writes=[name])

    def compute(self):
        stream, (target, source) = self.pick(self.streams), self.random.sample(list(self.buffers), 2)
        most = min(self.buffers[target], self.buffers[source], WIDEST_LAUNCH)
        count = self.pick([most, self.random.randint(0, most)])
        to, start = self.part(target, count), self.part(source, count)
        kind = self.pick(["launch", "launch", "launch", "copy", "fill"])
        if kind == "fill":
            self.queue(stream, f"{stream}.fill({to}, {self.word()})", writes=[target])
        elif kind == "copy":
            self.queue(stream, f"{stream}.copy({to}, {start})", [source], [target])
        else:
            line = f"{stream}.launch(mix, {-(-count // 32)}, 32, {to}, {start}, {count}, {self.word() | 1})"
            self.queue(stream, line, [source], [target])

    def use_scratch(self):
        stream, name = self.pick(self.streams), self.pick(self.buffers)
        count = min(self.buffers[name], WIDEST_LAUNCH)
        line = (
            f"with {stream}.scratch({count}, 'uint32') as t: {stream}.copy(t, {self.part(name, count)}); "
            f"{stream}.launch(mix, 2, 32, {self.part(name, count)}, t, {count}, {self.word() | 1})"
        )
        self.queue(stream, line, writes=[name])

    def upload(self):
        stream, name = self.pick(self.streams), self.pick(self.buffers)
        values = f"np.arange({self.buffers[name]}, dtype='uint32') * {self.random.randint(1, 999)}"
        self.queue(stream, f"{stream}.copy({name}, {values})", writes=[name])

    def capture(self):
        outer = self.ordering, self.streams, set(self.buffers)
        origin, *forks = self.streams = self.random.sample(self.streams, self.random.randint(1, STREAMS))
        graph, executable = self.name("g"), self.name("x")
        # The graph's own name stands for its temporaries.
        self.ordering, self.footprint = Ordering(), Footprint([], [graph])
        mode = self.pick(["global", "thread_local", "relaxed"])
        self.emit(f"with {origin}.capture({mode!r}) as {graph}:")
        self.indent = "    "
        self.emit(*(f"{fork}.wait({origin})" for fork in forks))
        self.compute()
        steps = [self.compute] * 4 + [self.allocate, self.drop_buffer] * 2
        for _ in range(self.random.randint(0, 9)):
            self.pick([*steps, self.use_scratch, self.collect, self.drop_executable])()
        self.emit(*(f"{origin}.wait({fork})" for fork in forks))
        self.indent = ""
        for name in [name for name in self.buffers if name not in outer[2]]:
            del self.buffers[name]
            self.let_go(name)
        self.executables[executable], self.footprint = self.footprint, None
        self.ordering, self.streams, _ = outer
        self.emit(f"{executable} = {graph}.instantiate()")
        self.let_go(graph)
        while len(self.buffers) < 2:
            self.allocate()

    def replay(self):
        if self.executables:
            stream, name = self.pick(self.streams), self.pick(self.executables)
            self.queue(stream, f"{name}.launch({stream})", *self.executables[name])

    def drop_buffer(self):
        if len(self.buffers) <= 2:
            return
        name = self.pick(self.buffers)
        size = self.buffers.pop(name)
        if not self.footprint:  # its last use is then still queued, and its values still count
            stream, log = self.pick(self.streams), self.name("log")
            self.logs.append(log)
            self.emit(f"{log} = dev.pinned({size}, 'uint32')")
            self.queue(stream, f"{stream}.copy({log}, {name})", [name], [log])
        self.let_go(name)

    def drop_executable(self):
        if self.executables:
            name = self.pick(self.executables)
            del self.executables[name]
            self.let_go(name)

    def collect(self):
        self.emit("gc.collect(1)")

    def stall(self):
        """A CPU stream would otherwise keep up with the program, and hide a missing wait."""
        self.emit(f"{self.pick(self.streams)}.launch(pause, 1, 1)")

    def wait(self):
        target = self.pick([*self.streams, *self.buffers, "dev"])
        self.emit(f"{target}.{'synchronize' if target == 'dev' else self.pick(['synchronize', 'query'])}()")

    def read(self):
        self.emit(f"seen.append({self.pick(self.buffers)}.numpy())")

    def manage_memory(self):
        choose = [f"dev.allocator = allocators[{name!r}]" for name in ("default", "pool", "pool")]
        self.emit(self.pick([*choose, "allocators['pool'].trim()", "allocators['pool'].compact()"]))


def generate(seed):
    return Writer(seed).write()
