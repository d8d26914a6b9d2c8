"""What `rt.check_kernels()` finds, what it lets pass, and where it applies."""

import asyncio
import pickle
import re
import threading
from pathlib import Path

import numpy as np
import pytest
import triton_kernels

import rtcore as rt
from conformance.support import run_python

FILE = Path(__file__).with_name("checked.cu")
LINES = {
    match[1]: number
    for number, line in enumerate(FILE.read_text().splitlines(), 1)
    if (match := re.search(r"  // (\w+)$", line))
}


@pytest.fixture(scope="module")
def module(cpu):
    return cpu.compile(FILE)


@pytest.fixture
def check(cpu, module):
    """Launches a kernel under the checker, and gives the finding or None."""

    def launch(name, grid, block, *arguments):
        stream = cpu.stream()
        try:
            with rt.check_kernels():
                stream.launch(module[name], grid, block, *arguments)
            stream.synchronize(timeout=60)
        except rt.KernelError as error:
            return error
        finally:
            stream.close()

    return launch


def kind_of(finding):
    return finding and finding.kind


# Bounds


def test_a_finding_says_who_did_what_where(cpu, check):
    out, x = cpu.zeros(1000, "float32"), cpu.zeros(1000, "float32")
    assert check("shift", 4, 256, out, x, 0) is None
    error = check("shift", 4, 256, out, x, 1)
    said = "thread (231,0,0) of block (3,0,0) reads element 1000 of argument 2, which has 1000"
    assert str(error) == f"{error.file}:{LINES['shift']}: {said}" and Path(error.file).name == FILE.name
    for each in (error, pickle.loads(pickle.dumps(error))):
        assert isinstance(each, rt.DeviceFaultError)
        fields = each.kind, each.kernel, each.block, each.thread, each.line
        assert fields == ("out-of-bounds", "shift", (3, 0, 0), (231, 0, 0), LINES["shift"])


@pytest.mark.parametrize("at", [-1, 4, 1 << 40])
def test_a_view_is_the_limit_and_nothing_outside_is_written(cpu, check, at):
    x = np.zeros(16, "int32")
    view = rt.from_dlpack(x)[4:8]
    assert f"writes element {at} of argument 1, which has 4" in str(check("poke", 1, 1, view, at))
    assert not x.any()


def test_an_overrun_into_another_argument_from_the_same_pool(cpu, check, monkeypatch):
    monkeypatch.setattr(cpu, "allocator", rt.PoolAllocator(cpu.allocator))
    x, out = (cpu.empty(1024, "float32") for _ in range(2))
    by = (out.ptr - x.ptr) // 4
    assert abs(by) == 1024
    assert f"reads element {by} of argument 2" in str(check("shift", 4, 256, out, x, by))


@pytest.mark.parametrize(
    ("name", "what"),
    [
        ("poke_in_call", "element 8 of argument 1, which has 8"),
        ("poke_variable", "byte 32 of the variable counters, which has 32"),
        ("poke_heap", "byte 32 of a block from malloc, which has 32"),
        ("poke_shared", "byte 32 of the shared array first, which has 32"),
        ("poke_local", "byte 32 of its local memory, which has 32"),
    ],
)
def test_each_kind_of_memory_has_its_bounds(cpu, check, name, what):
    assert check(name, 1, 1, cpu.zeros(8, "int32"), 7) is None
    error = check(name, 1, 1, cpu.zeros(8, "int32"), 8)
    assert kind_of(error) == "out-of-bounds" and str(error).endswith(f"writes {what}")


def test_a_use_after_free_a_second_free_and_a_free_of_an_argument(cpu, check):
    used, *freed = (str(check("misuse_heap", 1, 1, cpu.zeros(8, "int32"), how)) for how in range(3))
    assert "writes byte 4 of a freed block from malloc" in used
    assert all(each.endswith("frees what is not a live block from malloc") for each in freed)


def test_buffers_in_structs_and_tables(cpu, check):
    whole = cpu.zeros(32, "int32")
    first, second = whole[16:], whole[:8]
    for name, argument in (
        ("poke_field", {"first": first, "second": second}),
        ("poke_table", cpu.pointers([first, second])),
    ):
        assert check(name, 1, 1, argument, 7) is None
        assert re.search("element 8 of .*argument 1, which has 8", str(check(name, 1, 1, argument, 8)))


def test_a_pointer_keeps_its_bounds_through_calls(cpu, check):
    whole = cpu.upload(np.arange(16, dtype="int32"))
    x, out = whole[:8], whole[8:]
    assert check("peek_in_calls", 1, 1, out, x, 7) is None and out.numpy()[0] == 7
    assert "reads element 8 of argument 2, which has 8" in str(check("peek_in_calls", 1, 1, out, x, 8))


def test_a_pointer_that_was_stored_and_loaded_must_stay_in_the_launchs_buffers(cpu, check):
    whole = cpu.zeros(64, "int32")
    x, y = whole[:8], whole[32:40]
    assert check("poke_either", 1, 1, x, y, 1, 7) is None and y.numpy()[7] == 1
    assert "writes element 8 of argument 2, which has 8" in str(check("poke_either", 1, 1, x, y, 1, 8))


def test_a_raw_address_in_a_buffer_may_lead_to_any_memory_of_the_process(cpu, check):
    x = np.zeros(4, "int32")
    assert check("poke_raw", 1, 1, cpu.upload(np.uint64([x.ctypes.data])), 3) is None and x[3] == 1
    assert kind_of(check("poke_raw", 1, 1, cpu.upload(np.uint64([1 << 60])), 3)) == "out-of-bounds"


def test_the_strings_that_printf_reads(cpu, check, capfd):
    text = cpu.upload(np.frombuffer(b"ab\0cdef\0", "int8"))[:6]
    for at, precision in ((0, -1), (3, 3), (6, 0)):
        assert check("print", 1, 1, text, at, precision) is None
    assert check("print", 1, 1, None, 0, -1) is None
    for precision in (-1, 4):
        assert "prints element 6 of argument 1, which has 6" in str(check("print", 1, 1, text, 3, precision))
    assert "prints the address 0x8" in str(check("print", 1, 1, None, 8, -1))
    assert capfd.readouterr().out == "[ab][cde][][(null)]"


def test_a_null_pointer(check):
    assert "the address 0x8, which is in no memory" in str(check("poke", 1, 1, None, 2))


def test_a_misaligned_access(cpu, check):
    kinds = [kind_of(check("poke_bytes", 1, 1, cpu.zeros(16, "int8"), at)) for at in (4, 6)]
    assert kinds == [None, "misaligned"]


def test_a_vector_is_misaligned_even_if_part_of_it_is_unused(cpu, check):
    out, x = cpu.zeros(4, "float32"), cpu.zeros(19, "float32")
    assert check("sum_three_of_four", 1, 4, out, x, 4) is None
    assert kind_of(check("sum_three_of_four", 1, 4, out, x, 1)) == "misaligned"


def test_a_write_to_read_only_memory(cpu, check):
    assert kind_of(check("poke_constant", 1, 1, None, 0)) == "read-only"
    source = "__global__ void k(const int* x) { *const_cast<int*>(x) = 1; }"
    frozen = np.zeros(1, "int32")
    frozen.flags.writeable = False
    with rt.check_kernels(), pytest.raises(rt.KernelError, match="argument 1, which is read-only"):
        cpu.default_stream.launch(cpu.compile(source)["k"], 1, 1, rt.from_dlpack(frozen))
        cpu.default_stream.synchronize()
    assert frozen[0] == 0


# Races


@pytest.mark.parametrize("wait", range(5), ids=["nothing", "warp", "block", "two warps", "half a warp"])
@pytest.mark.parametrize("distance", [0, 1, 16, 32, 64])
def test_a_wait_orders_only_the_threads_that_take_part(cpu, check, wait, distance):
    error = check("pass_on", 2, 128, cpu.zeros(256, "int32"), 128, distance, wait)
    assert kind_of(error) == (None if distance < (1, 32, 128, 64, 16)[wait] else "race")
    if error:
        one, other = map(int, re.findall(r"thread \((\d+),0,0\)", str(error)))
        lines = set(map(int, re.findall(r"\.cu:(\d+)", str(error))))
        assert one ^ other == distance and lines == {LINES["fill"], LINES["take"]}


def test_shared_memory_that_nothing_wrote(cpu, check):
    error = check("pass_on", 1, 128, cpu.zeros(128, "int32"), 100, 0, 2)
    assert (kind_of(error), error.thread, error.line) == ("uninitialized", (100, 0, 0), LINES["take"])


def test_the_unused_part_of_a_widened_load_does_not_count(cpu, check):
    out = cpu.zeros(1, "int32")
    assert check("three_of_four", 1, 4, out) is None and out.numpy()[0] == 3
    assert kind_of(check("three_of_four", 1, 2, out)) == "uninitialized"


@pytest.mark.parametrize(("reader", "writer"), [(0, 0), (0, 1), (1, 0)])
def test_a_write_races_with_a_read_whichever_runs_first(cpu, check, reader, writer):
    error = check("overwrite_too_soon", 1, 64, cpu.zeros(64, "int32"), reader, writer)
    assert set(map(int, re.findall(r"\.cu:(\d+)", str(error)))) == {LINES["early"], LINES["late"]}


@pytest.mark.parametrize(("grid", "block"), [(1, 4), (4, 1)])
def test_only_plain_writes_of_different_values_race(cpu, check, grid, block):
    x = cpu.zeros(1, "int32")
    for step, how in ((0, 0), (1, 1), (1, 2), (1, 3)):
        assert check("write_together", grid, block, x, step, how) is None
    assert kind_of(check("write_together", grid, block, x, 1, 0)) == "race"
    assert check("write_together", grid, block, rt.unchecked(x), 1, 0) is None


@pytest.mark.parametrize("in_shared", [True, False])
def test_a_counter_must_be_cleared_before_others_add_to_it(cpu, check, in_shared):
    assert check("histogram", 1, 64, cpu.zeros(32, "int32"), in_shared, True) is None
    error = check("histogram", 1, 64, cpu.zeros(32, "int32"), in_shared, False)
    assert error.kind == "race" and f":{LINES['clear']}, with no barrier" in str(error)


def test_adding_zero_only_reads_a_flag(cpu, check):
    assert check("poll_with_zero", 1, 64, cpu.zeros(1, "int32")) is None


@pytest.mark.parametrize("by_warps", [True, False])
def test_order_is_passed_on_from_one_meeting_to_the_next(cpu, check, by_warps):
    assert check("relay", 1, 96, cpu.zeros(96, "int32"), by_warps) is None


def test_a_race_between_blocks(cpu, check):
    error = check("smooth_in_place", 2, 64, cpu.zeros(128, "float32"))
    assert "of block (1,0,0) reads element 0 of argument 1, which thread (0,0,0) of block (0,0,0)" in str(
        error
    )


@pytest.mark.parametrize("fence", [False, True])
def test_a_fence_and_an_atomic_order_two_blocks(cpu, check, fence):
    error = check("hand_over", 2, 1, *(cpu.zeros(1, "int32") for _ in range(3)), fence)
    assert kind_of(error) == (None if fence else "race")


# Barriers


@pytest.mark.parametrize(
    "name",
    [
        "skip_barrier",
        "skip_barrier_beside_a_comment",
        "two_barriers",
        "uneven_loop",
        "skip_barrier_in_call",
        "skip_call_of_barrier",
        "leave_call_before_barrier",
    ],
)
def test_a_barrier_that_part_of_a_warp_reaches(cpu, check, name):
    assert check(name, 1, 64, cpu.zeros(64, "int32"), 64) is None
    assert kind_of(check(name, 1, 64, cpu.zeros(64, "int32"), 40)) == "barrier"


@pytest.mark.parametrize(
    "name", ["return_early", "return_from_loop", "return_after_call", "return_in_macro", "return_a_call"]
)
def test_threads_that_have_returned_miss_no_barrier(cpu, check, name):
    assert check(name, 1, 64, cpu.zeros(64, "int32"), 40) is None


def test_a_way_out_of_a_loop_that_shares_no_code_is_a_return_even_without_the_source(cpu):
    module = cpu.load(""".version 8.0
        .target sm_80
        .address_size 64
        .visible .entry k(.param .u64 out) {
            .reg .b32 %t, %turn; .reg .b64 %out; .reg .pred %p;
            ld.param.u64 %out, [out]; mov.u32 %t, %tid.x; mov.u32 %turn, 0;
        again: bar.sync 0; setp.eq.u32 %p, %t, %turn; @%p bra early;
            add.u32 %turn, %turn, 1; setp.lt.u32 %p, %turn, 3; @%p bra again;
            red.global.add.u32 [%out], 1; ret;
        early: red.global.add.u32 [%out], 100; ret;
        }""")
    out = cpu.zeros(1, "int32")
    with rt.check_kernels():
        cpu.default_stream.launch(module["k"], 1, 32, out)
    assert out.numpy()[0] == 329


# Where it applies


def test_it_is_off_outside_the_block(cpu, module, check):
    assert check("poke", 1, 1, cpu.zeros(16, "int32")[:4], 5)
    x = cpu.zeros(16, "int32")
    cpu.default_stream.launch(module["poke"], 1, 1, x[:4], 5)
    assert x.numpy()[5] == 1


def test_a_graph_is_checked_when_it_is_launched(cpu, module):
    x, at, stream = cpu.zeros(16, "int32"), rt.Parameter(5), cpu.stream()
    view = rt.Parameter(x[:4])
    with stream.capture() as graph:
        stream.launch(module["poke"], 1, 1, view, at)
    executable = graph.instantiate()
    executable.launch(stream)
    executable.set(view, x[:6])
    with rt.check_kernels():
        executable.launch(stream)
        assert x.numpy().nonzero()[0].tolist() == [5]
        executable.set(at, 6)
        executable.launch(stream)
    with pytest.raises(rt.KernelError, match="element 6 of argument 1, which has 6"):
        stream.synchronize(timeout=60)
    stream.close()


def test_other_threads_and_awaits(cpu, module):
    stream = cpu.stream()

    async def wait():
        await stream

    with rt.check_kernels():
        thread = threading.Thread(
            target=stream.launch, args=(module["poke"], 1, 1, cpu.zeros(8, "int32")[:4], 4)
        )
        thread.start()
        thread.join()
    with pytest.raises(rt.KernelError):
        asyncio.run(wait())
    stream.close()


def test_runners_and_pipelines_that_were_made_before(cpu, module):
    def forward(stream, n, x, y):
        stream.launch(module["poke"], 1, 1, y[0, :2], 2)

    rows = {"inputs": {"x": rt.Row(4, "int32")}, "outputs": {"y": rt.Row(4, "int32")}, "buckets": (1,)}
    x, stream = np.zeros((1, 4), "int32"), cpu.stream()
    pipeline, runner = rt.Pipeline(cpu, forward, **rows), rt.GraphRunner(stream, forward, **rows)
    for run in (lambda: pipeline.run(x=x), lambda: runner.submit(x=x).result(timeout=60)):
        assert run()["y"][0, 2] == 1
        with rt.check_kernels(), pytest.raises(rt.KernelError, match="element 2 of argument 1"):
            run()
    for each in (pipeline, runner, stream):
        each.close()


def test_the_environment_switches_it_on(module):
    script = f"""
        import os, pathlib
        os.environ["RTCORE_CHECK_KERNELS"] = "1"
        import rtcore as rt
        cpu = rt.device("cpu")
        try:
            cpu.default_stream.launch(cpu.compile(pathlib.Path({str(FILE)!r}))["poke"], 1, 1, None, 0)
            cpu.default_stream.synchronize()
        except rt.KernelError as error:
            print(error.kind)"""
    assert run_python(script).stdout.strip() == "out-of-bounds"


def test_ptx_without_line_information_is_reported_by_its_own_lines(cpu):
    program = rt.Compiler("compute_80").compile('extern "C" __global__ void k(int* x) { x[3] = 1; }')
    with rt.check_kernels(), pytest.raises(rt.KernelError) as caught:
        cpu.default_stream.launch(cpu.load(program.binary)["k"], 1, 1, cpu.zeros(3, "int32"))
        cpu.default_stream.synchronize()
    assert "st.global" in program.binary.decode().splitlines()[caught.value.line - 1]


@pytest.mark.parametrize("name", ["add", "softmax", "layer_norm", "matmul"])
def test_tritons_kernels_are_clean(cpu, name):
    with rt.check_kernels():
        getattr(triton_kernels, f"check_{name}")(cpu)
