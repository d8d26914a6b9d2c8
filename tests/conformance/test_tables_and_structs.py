"""Tables of pointers, and struct arguments."""

import ctypes
import functools
import weakref

import numpy as np
import pytest

import rtcore as rt
from conformance.peers import Producer, counting
from conformance.support import Gate, eventually, let_releases_happen, replay

SOURCE = """
__global__ void gather(const int* const* rows, int* out) {
    const int* row = rows[threadIdx.x];
    out[threadIdx.x] = row ? row[1] : -1;
}
__global__ void scatter(int** rows, int value) { rows[threadIdx.x][0] = value; }
__global__ void hidden(const long* rows) { *(int*)rows[0] = 1; }

struct Range { short low, high; };
struct Job { float gain; int n; const int* in; float* out; Range range; int taps[2][2]; };
__global__ void run(Job job, char after) {
    for (int i = 0; i < job.n; ++i)
        job.out[i] = job.gain * job.in[i] + job.range.high + job.taps[1][0] + after;
}
struct Pair { float gain; int n; };
__global__ void first(Pair pair, float* out) { *out = pair.gain; }
__global__ void firsts(const Pair* pairs, float* out) { *out = pairs->gain; }
"""


@functools.cache
def compiled(dev):
    module = dev.compile(SOURCE)
    return {name: module[name] for name in module}


def watched(dev, count=4):
    memory = counting(dev, count)
    owner = Producer(memory)
    return dev.wrap(memory.ptr, count, "int32", owner=owner), weakref.ref(owner)


def test_a_table_holds_addresses_and_owns_its_targets(dev, s):
    (row, alive), whole, out = watched(dev), counting(dev, 8), dev.zeros(4, "int32")
    table = dev.pointers([row, None, whole[4:], rt.strided(whole[1::2])])
    assert (table.readonly, table.numpy().tolist()) == (True, [row.ptr, 0, whole.ptr + 16, whole.ptr + 4])
    with s.capture() as graph:
        s.launch(compiled(dev)["gather"], 1, 4, table, out)
    for each in (row, whole, table):
        each.close()
    let_releases_happen()
    replay(graph, s)
    assert (out.numpy().tolist(), alive() is None) == ([1, -1, 5, 2], False)
    graph.close()
    eventually(lambda: alive() is None)


def test_a_use_of_a_table_is_a_use_of_its_targets(dev, s):
    rows, other = [counting(dev), counting(dev)], dev.stream()
    table, scatter, gate = dev.pointers(rows), compiled(dev)["scatter"], Gate(s)
    with rt.check_races():
        s.launch(scatter, 1, 1, table[1:], 9)
        other.fill(rows[0], 0)
        with pytest.raises(rt.RaceError):
            other.fill(rows[1], 0)
        assert gate.holds_up(rows[1].synchronize)
        other.fill(rows[1][1:], 0)
    assert rows[1].numpy().tolist() == [9, 0, 0, 0]


def test_targets_whose_type_the_kernel_does_not_give_count_as_written(dev, s):
    row, frozen, other = counting(dev), counting(dev), dev.stream()
    table = dev.pointers([row, dev.wrap(frozen.ptr, 4, "int32", owner=frozen, readonly=True)])
    with rt.check_races():
        s.launch(compiled(dev)["hidden"], 1, 1, table.view("int64"))
        other.copy(dev.empty(4, "int32"), frozen)
        with pytest.raises(rt.RaceError, match="argument 1, through const long"):
            other.copy(dev.empty(4, "int32"), row)


def test_a_tables_targets_are_checked_like_arguments(dev, s):
    good, module = counting(dev), compiled(dev)
    frozen = dev.wrap(good.ptr, 4, "int32", owner=good, readonly=True)
    mixed = dev.pointers([good, frozen, good.view("float32")])
    s.launch(module["gather"], 1, 2, mixed[:2], dev.empty(2, "int32"))
    for call, error, message in [
        (lambda: s.launch(module["gather"], 1, 1, mixed, good), TypeError, "table.*got a float32"),
        (lambda: s.launch(module["scatter"], 1, 1, mixed[:2], 1), TypeError, "read-only"),
        (lambda: s.fill(mixed, 0), ValueError, "read-only"),
        (lambda: dev.pointers([good, 4096]), TypeError, "entry 1"),
        (lambda: dev.pointers([good[::2]]), ValueError, r"rt\.strided"),
        (lambda: dev.pointers(good), TypeError, "list"),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert dev.pointers([]).shape == (0,)


def test_tables_nest_only_so_deep(dev):
    table = counting(dev)
    for _ in range(8):
        table = dev.pointers([None, table])
    with pytest.raises(ValueError, match="at most 8 deep"):
        dev.pointers([table])


def test_a_parameter_is_no_field(dev, s):
    with pytest.raises(TypeError, match=r"field gain: an rt\.Parameter must be a whole argument"):
        s.launch(compiled(dev)["run"], 1, 1, job(dev, gain=rt.Parameter(1.0)), 1)


def test_a_pool_does_not_move_a_tables_targets(dev):
    upstream = dev.allocator
    dev.allocator = pool = rt.PoolAllocator(upstream)
    try:
        gap, row = dev.empty(4096, movable=True), dev.empty(4096, movable=True)
        table = dev.pointers([row])
        gap.close()
        pool.compact()
        with row.locked():
            assert table.numpy().tolist() == [row.ptr]
    finally:
        dev.allocator = upstream


def job(dev, **changes):
    usual = {"gain": 2.0, "n": 4, "in": counting(dev), "out": dev.zeros(4, "float32")}
    return usual | {"range": {"low": 0, "high": 10}, "taps": [[0, 0], [100, 0]]} | changes


def test_a_dict_gives_a_structs_fields_and_its_buffers_are_held(dev, s):
    (source, alive), run = watched(dev), compiled(dev)["run"]
    fields = job(dev, **{"in": source})
    with Gate(s):
        s.launch(run, 1, 1, fields, 1)
        source.close()
        let_releases_happen()
        assert alive() is not None
    assert fields["out"].numpy().tolist() == [111, 113, 115, 117]
    with rt.check_races():
        s.launch(run, 1, 1, fields := job(dev), 1)
        dev.stream().copy(dev.empty(4, "int32"), fields["in"])
        with pytest.raises(rt.RaceError):
            dev.stream().fill(fields["out"], 0)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"n": 1.5}, TypeError, "field n: expected int, got float"),
        ({"range": {"low": 0, "high": 1 << 20}}, OverflowError, r"field range\.high"),
        ({"range": {"low": 0}}, TypeError, "'high' is missing"),
        ({"extra": 1}, TypeError, "no field 'extra'"),
        ({"taps": [[1, 2]]}, TypeError, "field taps.*2 values"),
        ({"out": 4096}, TypeError, r"field out: expected float\*"),
    ],
)
def test_each_field_is_checked_as_an_argument_is(dev, s, changes, error, message):
    with pytest.raises(error, match=message):
        s.launch(compiled(dev)["run"], 1, 1, job(dev, **changes), 0)


def structure(*fields):
    return type("Given", (ctypes.Structure,), {"_fields_": fields})


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (
            np.zeros((), [("n", "i4"), ("gain", "f4")]),
            "'gain' is float32, 4 bytes at offset 4.* float, 4 bytes at offset 0",
        ),
        (np.zeros((), [("gain", "i4"), ("n", "i4")]), "'gain' is int32.* has float"),
        (np.zeros((), [("gain", "f2"), ("pad", "f2"), ("n", "i4")]), "'gain' is float16, 2 bytes"),
        (structure(("gain", ctypes.c_float), ("n", ctypes.c_float))(), "'n' is c_float.* has int"),
    ],
)
def test_a_field_that_does_not_fit_is_named_with_both_types(dev, s, value, message):
    out = dev.zeros(1, "float32")
    with pytest.raises(TypeError, match=message):
        s.launch(compiled(dev)["first"], 1, 1, value, out)
    if isinstance(value, np.ndarray):
        with pytest.raises(TypeError, match=message):
            s.launch(compiled(dev)["firsts"], 1, 1, dev.upload(value), out)


@pytest.mark.parametrize(
    "value",
    [
        np.array((2.5, 1), [("gain", "f4"), ("n", "u4")]),
        np.array((2.5, 1), [("scale", "f4"), ("padding", "i4")]),
        structure(("gain", ctypes.c_float), ("n", ctypes.c_int))(2.5, 1),
        np.float32([2.5, 0]).tobytes(),
    ],
)
def test_what_gives_the_right_answer_passes(dev, s, value):
    s.launch(compiled(dev)["first"], 1, 1, value, out := dev.zeros(1, "float32"))
    assert out.numpy()[0] == 2.5


def test_an_integer_passes_for_a_pointer_and_a_nested_field_is_checked(dev, s):
    source, out = counting(dev), dev.zeros(4, "float32")

    def record(*range_fields):
        fields = [("gain", "f4"), ("n", "i4"), ("in", "i8"), ("out", "u8"), ("range", list(range_fields))]
        dtype = np.dtype([*fields, ("taps", "i4", 4)], align=True)
        return np.array((1, 4, source.ptr, out.ptr, (0, 0), 0), dtype)

    s.launch(compiled(dev)["run"], 1, 1, record(("low", "i2"), ("high", "i2")), 0)
    s.synchronize()
    assert out.numpy().tolist() == [0, 1, 2, 3]
    with pytest.raises(TypeError, match=r"'range\.low'"):
        s.launch(compiled(dev)["run"], 1, 1, record(("high", "i2"), ("low", "i2")), 0)
