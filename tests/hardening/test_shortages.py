"""Running out of address space or file descriptors gets an error that says so, and does no lasting harm."""

from importlib.metadata import version

import pytest
from hardening.shortages import CPU, without_address_space, without_descriptors

from conformance.support import needs_simulator

# NVRTC 13.0 cannot compile anything without about 8 GiB of address space. This is in MiB.
RESERVED = 9216 if version("nvidia-cuda-nvrtc").startswith("13.0.") else 0
LAUNCH = "s.launch(kernel, 1, 2, x); s.synchronize()"
KERNEL = CPU + "kernel, x = dev.compile(SOURCE)['pair'], dev.empty(1, 'int32')\n"
RECURSIVE = (
    CPU
    + """
kernel = dev.compile('''__device__ int f(int n) { return n < 2 ? n : f(n - 1) + f(n - 2); }
    __global__ void k(int* x) { if (*x) *x = f(*x); }''')['k']
x = dev.empty(1, 'int32')
"""
)
STREAM = "s = dev.stream(); s.fill(x, 0); s.synchronize()\n"
PROGRAM = CPU + "program = dev.compiler.compile(SOURCE); dev.load(program)"
UNCACHED = "os.environ['RTCORE_CACHE_SIZE'] = '0'; compiler = rt.Compiler()\n"
WARM = UNCACHED + "compiler.compile('')\n"
# glibc reuses the stacks of threads that have ended. These threads take them, and never end.
NO_CACHED_STACKS = """
import _thread, threading
before = len(os.listdir("/proc/self/task"))
dev = rt.device("cpu")
x = dev.empty(4)
while len(os.listdir("/proc/self/task")) > before + _thread._count():  # one is still ending
    time.sleep(0.001)
for _ in range(8):
    threading.Thread(target=threading.Event().wait, daemon=True).start()
"""

ADDRESS_SPACE = {
    "opening the CPU device": ("", "rt.device('cpu')", 0, "DeviceUnavailableError"),
    "a stream's thread": (NO_CACHED_STACKS, STREAM, 4, "OutOfMemoryError"),
    "allocating": (CPU, "dev.empty(64 << 20)", 40, "OutOfMemoryError"),
    "allocating on a stream": (CPU + "s = dev.stream()", "s.empty(64 << 20)", 40, "OutOfMemoryError"),
    "importing the compiler": (CPU, "dev.compiler", 2, "OutOfMemoryError"),
    "importing NVRTC": (UNCACHED, "compiler.compile(SOURCE)", 8, "OutOfMemoryError"),
    "loading NVRTC": (UNCACHED, "compiler.compile(SOURCE)", 100, "OutOfMemoryError"),
    "running NVRTC": (WARM, "compiler.compile(SOURCE)", 8, "OutOfMemoryError"),
    "loading a module": (PROGRAM, "dev.load(program)", 0, "OutOfMemoryError"),
    "a block's stacks": (
        RECURSIVE,
        STREAM + "s.launch(kernel, 1, 256, x); s.synchronize()",
        30,
        "DeviceFaultError",
    ),
}
DESCRIPTORS = {
    "opening the CPU device": ("", "rt.device('cpu')", 0),
    "describing the CPU device": ("import rtcore._native._cpu", "assert rt.device('cpu').attributes.name", 0),
    "listing backends": ("import importlib.metadata", "rt.init()", 0),
    "free memory": (CPU, "assert dev.memory_info()[0]", 0),
    "compiling for a GPU": (WARM, "compiler.compile('#include <cuda_fp16.h>')", 0),
    "compiling for the CPU": (WARM + CPU, "dev.compile(SOURCE)", 3),
    "the cache": (KERNEL, "dev.compile(SOURCE)", 1),
    "writing a module": (PROGRAM, "dev.load(program)", 0),
    "loading a module": (PROGRAM, "dev.load(program)", 1),
}


@pytest.mark.parametrize("case", ADDRESS_SPACE)
def test_running_out_of_address_space(case):
    *arguments, kind = ADDRESS_SPACE[case]
    text = without_address_space(*arguments)
    assert text.startswith(kind) and "has run out of address space" in text and "ulimit -v" in text


@pytest.mark.parametrize("case", DESCRIPTORS)
def test_running_out_of_descriptors(case):
    text = without_descriptors(*DESCRIPTORS[case])
    assert "has run out of file descriptors" in text and "ulimit -n" in text


def test_the_cuda_backend_is_not_called_broken(cuda):
    assert "has run out of address space" in without_address_space("", "rt.device('cuda')", 0)
    assert "has run out of file descriptors" in without_descriptors("", "rt.device('cuda')", 0)


@needs_simulator
def test_a_drivers_vague_error_is_traced_to_descriptors(cuda):
    setup = "dev = rt.device('cuda'); dev.empty(1).close(); dev.synchronize()"
    assert "has run out of file descriptors" in without_descriptors(setup, "dev.empty(1 << 28)", 0)


@pytest.mark.parametrize("step", ["dev.compile('')", "dev.load(PATH)"])
def test_importing_the_compiler_needs_a_descriptor(cpu, step, tmp_path):
    cpu.compiler.compile("").save(tmp_path / "empty")
    setup = f"dev, PATH = rt.device('cpu'), {str(tmp_path / 'empty')!r}"
    assert "has run out of file descriptors" in without_descriptors(setup, step, 0)


def test_an_await_needs_a_descriptor():
    setup = CPU + "s, loop = dev.stream(), asyncio.new_event_loop()\nasync def wait(): await s"
    setup += "\nimport threading; gate = threading.Event(); s.call(gate.wait)"
    step = "loop.call_later(0.5, gate.set); loop.run_until_complete(wait())"
    assert "has run out of file descriptors" in without_descriptors(setup, step, 0)


def test_nvrtc_aborting_halfway_does_not_end_the_process():
    setup = WARM + "counts = [1, 6000]"
    body = "''.join(f'x[{i}] = sinf(x[{i + 1}]);' for i in range(counts.pop()))"
    text = without_address_space(
        setup, f"compiler.compile('__global__ void k(float* x) {{' + {body} + '}}')", 85
    )
    assert text.startswith("OutOfMemoryError") and "NVRTC" in text and "run out of address space" in text


def test_shared_memory_that_does_not_fit_is_a_fault(tmp_path):
    # Another process compiles, since a compile's memory is given back at odd moments and would make room.
    path = str(tmp_path / "pair")
    assert without_descriptors(CPU + f"dev.compiler.compile(SOURCE).save({path!r})", "", 64) == ""
    setup = CPU + f"kernel, x = dev.load({path!r})['pair'], dev.empty(1, 'int32')\n" + STREAM
    step = f"try: {LAUNCH}\nfinally: s = dev.stream()"
    # With one arena, a thread has no address space in reserve. The limit is below what is in use, as the
    # kernel needs so little that any memory which Python gives back would do.
    text = without_address_space(setup, step, -8, MALLOC_ARENA_MAX=1, MALLOC_MMAP_THRESHOLD_=65536)
    assert text.startswith("DeviceFaultError") and "has run out of address space" in text


@pytest.mark.parametrize("mebibytes", [200, 420])
def test_a_compile_fits_its_stack_to_the_address_space(mebibytes):
    assert without_address_space(UNCACHED, "compiler.compile(SOURCE)", RESERVED + 100 + mebibytes) == ""


def test_a_limit_is_not_blamed_for_a_mistake():
    step = "try: compiler.compile('static_assert(false, \"out of memory\");')\nexcept rt.CompileError: pass"
    assert without_address_space(WARM, step, RESERVED + 1024) == ""


@pytest.mark.parametrize("before", ["", "rt.Compiler('cpu').compile('')"], ids=["loading", "running"])
def test_llvm_running_out_does_not_end_the_process(before):
    setup = WARM + CPU + f"ptx = rt.Compiler('compute_80').compile(SOURCE)\n{before}"
    text = without_address_space(setup, "dev.load(ptx)", 20)
    assert text.startswith("OutOfMemoryError") and "LLVM" in text and "run out of address space" in text
