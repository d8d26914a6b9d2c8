"""When what a kernel has printed appears."""

import ctypes

import pytest
from cuda.bindings import driver as cu

from driver.support import (
    Gpu,
    Semaphore,
    compile_cuda,
    eventually,
    host_function,
    launch,
    ok,
    poll,
    read,
    run_alone,
)

SOURCE = r"""
extern "C" __global__ void greet() { printf("hello\n"); }
extern "C" __global__ void quiet() {}
"""


class Printer:
    """Has run a kernel that prints, and has seen it end through queries alone."""

    def __init__(self, gpu):
        self.gpu, self.stream, self.idle = gpu, gpu.stream(), gpu.stream()
        self.data, self.event = gpu.zeros(), gpu.event()
        self.cubin = compile_cuda(SOURCE, f"sm_{gpu.architecture}")
        module = gpu.own(cu.cuModuleLoadData(self.cubin), cu.cuModuleUnload)
        self.greet, self.quiet = (ok(cu.cuModuleGetFunction(module, name)) for name in (b"greet", b"quiet"))
        ok(launch(self.greet, self.stream))
        ok(cu.cuEventRecord(self.event, self.stream))
        poll(self.stream)

    def call_back(self):
        assert host_function(self.stream, Semaphore.POST, Semaphore().address) == "SUCCESS"
        poll(self.stream)


def output(capfd):
    ctypes.CDLL(None).fflush(None)  # the driver prints through the C library's buffer
    return capfd.readouterr().out


FLUSHES = {
    "launch": lambda p: (ok(launch(p.quiet, p.stream)), poll(p.stream)),
    "stream": lambda p: ok(cu.cuStreamSynchronize(p.stream)),
    "event": lambda p: ok(cu.cuEventSynchronize(p.event)),
    "context": lambda p: ok(cu.cuCtxSynchronize()),
    "copy": lambda p: read(p.data),
    "load": lambda p: p.gpu.own(cu.cuModuleLoadData(p.cubin), cu.cuModuleUnload),
    "callback": Printer.call_back,
}


@pytest.mark.parametrize("cause", FLUSHES)
def test_output_is_flushed_by(gpu, capfd, cause):
    FLUSHES[cause](Printer(gpu))
    assert output(capfd) == "hello\n"


def test_output_is_flushed_by_an_unload(gpu, capfd):
    other = ok(cu.cuModuleLoadData(gpu.cubin))
    Printer(gpu)
    ok(cu.cuModuleUnload(other))
    assert output(capfd) == "hello\n"


@pytest.mark.unconfirmed
def test_synchronising_a_stream_that_never_had_work_flushes_and_does_not_wait(gpu, capfd):
    stalled, started = gpu.stream(), Semaphore()
    printer = Printer(gpu)
    ok(cu.cuCtxSynchronize())
    assert output(capfd) == "hello\n"
    assert host_function(stalled, Semaphore.POST, started.address) == "SUCCESS"
    gate = gpu.gate(stalled)
    eventually(lambda: started.value)
    ok(launch(printer.greet, printer.stream))
    poll(printer.stream)
    ok(cu.cuStreamSynchronize(printer.idle))
    printed = output(capfd)
    gate.open()
    assert printed == "hello\n"


@pytest.mark.unconfirmed
def test_queries_do_not_flush(gpu, capfd):
    printer = Printer(gpu)
    ok(cu.cuEventQuery(printer.event))
    assert output(capfd) == ""


def print_and_exit():
    Printer(Gpu())


@pytest.mark.unconfirmed
def test_exit_does_not_flush():
    result = run_alone(print_and_exit)
    assert (result.returncode, result.stdout) == (0, ""), result.stderr
