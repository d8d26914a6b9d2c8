"""Every handle is released, in any order, and nothing before its last use."""

import gc
import itertools
import os
import random
import weakref

import numpy as np
import pytest
from pjrt.support import LONG, custom_call, doubling, ramp, shut_gate, tensor

import rtcore as rt
from conformance.support import eventually, let_releases_happen, run_python
from rtcore import pjrt


@pytest.fixture(scope="module")
def serialized(gated):
    return gated.serialize()


def test_every_handle_is_released_in_any_order(relay, gated, handlers):
    counts = relay()
    with pjrt.Client(counts.path) as first:
        saved = first.compile(custom_call("gated_copy", tensor([LONG]))).serialize()
    eventually(lambda: not counts.alive())
    for seed in range(40):
        chance, client = random.Random(seed), pjrt.Client(counts.path, cpu_device_count=2)
        things = [client, client.devices[1], client.load(saved), client.from_dlpack(ramp(LONG))]
        things += [client.upload(ramp(100_000)), np.from_dlpack(things[3]), things[3].__dlpack__()]
        assert things[4].numpy()[-1] == 99_999
        with shut_gate(handlers):
            things += things[2](things[3])
            things.append(client.upload(things[-1], things[1]))
            assert counts.alive()["buffers"] == 4
            del client
            chance.shuffle(things)
            for _ in range(chance.randrange(len(things) + 1)):
                if hasattr(things[-1], "close") and chance.random() < 0.5:
                    things[-1].close()
                things.pop()
        if seed % 8 == 0:
            things.append(things)
            del things
            gc.collect()
        else:
            while things:
                things.pop()
        eventually(lambda: not counts.alive())


def test_refusals_leak_no_handle(relay):
    counts = relay()
    client = pjrt.Client(counts.path)
    with pytest.raises(rt.UnsupportedError):
        client.compile(doubling("tensor<4xi4>"))
    with pytest.raises(TypeError):
        client.compile(doubling())(client.upload(np.arange(4)))
    assert counts.alive() == {"clients": 1}
    client.close()
    eventually(lambda: not counts.alive())


@pytest.mark.parametrize("order", list(itertools.permutations(["client", "program", "x"])), ids="-".join)
def test_queued_work_and_its_result_outlive_the_rest(serialized, handlers, order):
    things = {"client": pjrt.Client(cpu_device_count=1)}
    things |= {"program": things["client"].load(serialized), "x": things["client"].upload(ramp(LONG))}
    with shut_gate(handlers):
        (y,) = things["program"](things["x"])
        for name in order:
            things.pop(name).close()
        assert not y.query()
    np.testing.assert_array_equal(y.numpy(), 2 * ramp(LONG))


def test_queued_work_holds_shared_memory_and_lets_go_unasked(client, gated, handlers):
    host = ramp(LONG)
    alive = weakref.ref(host.base)
    with shut_gate(handlers):
        (y,) = gated(client.from_dlpack(host, copy=False))
        del host
        let_releases_happen()
        assert alive() is not None
    eventually(lambda: alive() is None)
    assert y.numpy()[-1] == 2 * (LONG - 1)


def test_use_after_close_is_an_error(plugin):
    with pjrt.Client(cpu_device_count=1) as client, client.compile(doubling()) as program:
        live = client.upload(ramp(4))
        with client.upload(ramp(4)) as x:
            pass
    uses = [
        *(x.numpy, x.query, x.synchronize, x.__dlpack__, lambda: x.nbytes, lambda: next(x.__await__())),
        *(program.serialize, lambda: program(live), lambda: program.replicated([[live]])),
        *(lambda: client.devices, lambda: client.upload(1), lambda: client.compile(doubling())),
    ]
    for thing in (client, program, x):
        thing.close()
        assert "closed" in repr(thing)
        uses.append(thing.__enter__)
    for use in uses:
        with pytest.raises(rt.ClosedError):
            use()
    assert live.numpy().tolist() == [0, 1, 2, 3]


def test_releases_wait_for_the_end_of_a_capture(relay, dev):
    counts = relay()
    x = pjrt.Client(counts.path).upload(ramp(4))
    x.synchronize()
    with dev.stream().capture("global"):
        del x
        let_releases_happen()
        assert counts.alive() == {"clients": 1, "buffers": 1}
    eventually(lambda: not counts.alive())


@pytest.mark.parametrize(("length", "count"), [(4, 60_000), (LONG, 9_000)], ids=["inline", "threaded"])
def test_memory_is_flat(plugin, length, count):
    source = f"""
        import ctypes, numpy as np
        from rtcore import pjrt
        client = pjrt.Client(cpu_device_count=1)
        program, x = client.compile({doubling(tensor([length]))!r}), client.upload(np.ones({length}, "f4"))
        def resident_after(count):
            for _ in range(count):
                program(x)[0].synchronize()
            ctypes.CDLL(None).malloc_trim(0)
            return int(open("/proc/self/statm").read().split()[1])
        pages = [resident_after({count // 3}) for _ in range(5)]
        print(min(after - before for before, after in zip(pages, pages[1:])))
        """
    assert int(run_python(source).stdout) * os.sysconf("SC_PAGE_SIZE") < 8 * count // 3


def test_exit_is_silent_with_work_in_flight(plugin):
    matrix = tensor([300, 300])
    endless = f"""func.func @main(%x: {matrix}) -> {matrix} {{
      %y = stablehlo.while(%z = %x) : {matrix} cond {{
        %corner = stablehlo.slice %z [0:1, 0:1] : ({matrix}) -> tensor<1x1xf32>
        %value = stablehlo.reshape %corner : (tensor<1x1xf32>) -> tensor<f32>
        %is_number = stablehlo.is_finite %value : (tensor<f32>) -> tensor<i1>
        stablehlo.return %is_number : tensor<i1>
      }} do {{
        %square = stablehlo.dot %z, %z : ({matrix}, {matrix}) -> {matrix}
        stablehlo.return %square : {matrix}
      }}
      return %y : {matrix}
    }}"""
    source = f"""
        import ctypes, sys, numpy as np
        from rtcore import pjrt
        client = pjrt.Client(cpu_device_count=1)
        (y,) = client.compile({endless!r})(client.from_dlpack(np.eye(300, dtype="f4")))
        print(y.query(), flush=True)
        ctypes.CDLL(None).printf(b"buffered in C")
        sys.exit(7)
        """
    done = run_python(source, check=False)
    assert (done.returncode, done.stdout, done.stderr) == (7, "False\nbuffered in C", "")


def test_a_forked_child_gets_an_error_and_exits_quietly(plugin):
    run_python(f"""
        import os, sys, warnings, numpy as np, rtcore as rt
        from rtcore import pjrt
        warnings.simplefilter("ignore", DeprecationWarning)
        client = pjrt.Client(cpu_device_count=1)
        program, x = client.compile({doubling()!r}), client.upload(np.ones(4, "f4"))
        if os.fork() == 0:
            refused = 0
            for use in (pjrt.Client, x.numpy, x.query, lambda: program(x), lambda: client.upload(1)):
                try:
                    use()
                except rt.DeviceUnavailableError:
                    refused += 1
            del client, program, x, use
            sys.exit(refused)
        assert os.waitstatus_to_exitcode(os.wait()[1]) == 5
        assert program(x)[0].numpy()[0] == 2
        """)
