"""Running programs on one device and on several, with every argument checked."""

import numpy as np
import pytest
from pjrt.support import ADD_AND_SUBTRACT, VECTOR, all_reduce, doubling, ramp, to_bytecode, unary

import rtcore as rt
from conformance.support import Background
from rtcore import pjrt


@pytest.fixture(scope="module")
def program(client):
    return client.compile(ADD_AND_SUBTRACT)


@pytest.fixture(scope="module")
def reduction(client):
    return client.compile(all_reduce([0, 1, 2, 3]), num_replicas=4)


def test_it_runs_on_the_default_device_and_on_a_chosen_one(client, program):
    assert program.num_outputs == 2
    for device in (None, *client.devices):
        a, b = client.upload(3 * ramp(2, 3), device), client.upload(ramp(2, 3), device)
        results = program(a, b, device=device)
        assert type(results) is list
        assert [result.device for result in results] == [device or client.devices[0]] * 2
        np.testing.assert_array_equal(
            [result.numpy() for result in results], [4 * ramp(2, 3), 2 * ramp(2, 3)]
        )


def test_programs_without_arguments_or_results(client):
    constant = (
        f"func.func @main() -> {VECTOR} {{ %y = stablehlo.iota dim = 0 : {VECTOR} return %y : {VECTOR} }}"
    )
    (result,) = client.compile(constant)(device=client.devices[3])
    assert (result.device.id, result.numpy().tolist()) == (3, [0, 1, 2, 3])
    assert client.compile(f"func.func @main(%x: {VECTOR}) {{ return }}")(client.upload(ramp(4))) == []


@pytest.mark.parametrize("form", [str, to_bytecode])
def test_four_replicas_all_reduce(client, form):
    program = client.compile(form(all_reduce([0, 1, 2, 3])), num_replicas=4)
    assert program.devices == client.devices
    results = program.replicated(
        [[client.upload(10**device.id * ramp(4), device)] for device in client.devices]
    )
    assert [[array.device for array in arrays] for arrays in results] == [
        [device] for device in client.devices
    ]
    assert [result.numpy().tolist() for (result,) in results] == [[0, 1111, 2222, 3333]] * 4
    assert [result.numpy()[1] for (result,) in program.replicated(results)] == [4444] * 4


@pytest.mark.parametrize("count", [1, 3])
def test_replicas_keep_their_own_arguments_and_results(client, count):
    program = client.compile(ADD_AND_SUBTRACT, num_replicas=count)
    arguments = [
        [client.upload(np.full((2, 3), value, "float32"), device) for value in (10 * device.id, 1)]
        for device in program.devices
    ]
    results = [[result.numpy()[0, 0] for result in arrays] for arrays in program.replicated(arguments)]
    assert results == [[1, -1], [11, 9], [21, 19]][:count]


@pytest.mark.parametrize("donation", ["{tf.aliasing_output = 0 : i32}", "{jax.buffer_donor = true}"])
def test_an_argument_is_never_overwritten(client, donation):
    program, host = client.compile(doubling(takes=donation)), ramp(4)
    for runner in (program, client.load(program.serialize())):
        for x in (client.upload(host), client.from_dlpack(host)):
            assert runner(x)[0].numpy().tolist() == [0, 2, 4, 6]
            assert x.numpy().tolist() == host.tolist() == [0, 1, 2, 3]


def test_bad_arguments_are_refused(client, program):
    good, closed = client.upload(ramp(2, 3)), client.upload(ramp(2, 3))
    closed.close()
    cases = [
        ((), TypeError, r"takes 2 arguments \(float32\[2, 3\], float32\[2, 3\]\), but was given 0"),
        ((good,) * 3, TypeError, "given 3.*keep_unused"),
        ((good, ramp(2, 3)), TypeError, "argument 1 must be a pjrt.Array .* not ndarray"),
        ((None, good), TypeError, "argument 0 .* not NoneType"),
        (
            (good, client.upload(ramp(2, 3).astype("int32"))),
            TypeError,
            "argument 1 has dtype int32, .* float32",
        ),
        ((good, client.upload(ramp(3, 2))), ValueError, r"argument 1 has shape \(3, 2\), .* \(2, 3\)"),
        ((good, client.upload(ramp(2, 3, 1))), ValueError, "shape"),
        (
            (good, client.upload(good, client.devices[1])),
            ValueError,
            "argument 1 is on device 1, .* device 0",
        ),
        ((good, pjrt.Client(cpu_device_count=1).upload(good)), ValueError, "argument 1 .* another client"),
        ((closed, good), rt.ClosedError, "argument 0 is closed"),
    ]
    for arguments, error, cause in cases:
        with pytest.raises(error, match=cause):
            program(*arguments)
    with pytest.raises(ValueError, match=r"on device 0, but the run is on device 2"):
        program(good, good, device=client.devices[2])
    with pytest.raises(TypeError, match=r"client\.devices"):
        program(good, good, device=1)
    assert not program(good, good)[1].numpy().any()


def test_bad_replicated_arguments_are_refused_before_any_replica_starts(client, reduction):
    good = [[client.upload(ramp(4), device)] for device in client.devices]
    cases = [
        (good[:3], ValueError, "num_replicas=4, but the number of argument lists is 3"),
        ([], ValueError, "lists is 0"),
        (None, TypeError, "not NoneType"),
        ([arrays[0] for arrays in good], TypeError, "arguments of replica 0 must be a list"),
        ([*good[:3], []], TypeError, "replica 3 was given 0"),
        ([*good[:3], good[0]], ValueError, "argument 0 of replica 3 is on device 0, .* device 3"),
    ]
    for arguments, error, cause in cases:
        with pytest.raises(error, match=cause):
            reduction.replicated(arguments)
    with pytest.raises(ValueError, match=r"4 replicas; run it with replicated"):
        reduction(*good[0])
    assert reduction.replicated(good)[3][0].numpy().tolist() == [0, 4, 8, 12]


def test_running_out_of_memory_is_an_error(client):
    huge = "tensor<40000000000000000x4xf32>"
    program = client.compile(f"""func.func @main(%x: {VECTOR}) -> {huge} {{
      %y = stablehlo.broadcast_in_dim %x, dims = [1] : ({VECTOR}) -> {huge}
      return %y : {huge}
    }}""")
    with pytest.raises(rt.OutOfMemoryError) as caught:
        program(client.upload(ramp(4)))[0].synchronize()
    assert isinstance(caught.value, pjrt.PjrtError)
    assert (caught.value.code, caught.value.name) == (8, "RESOURCE_EXHAUSTED")


def test_threads_share_a_client(client, program, reduction):
    def serve(number):
        device, host = client.devices[number], number + ramp(2, 3)
        for _ in range(50):
            x = client.upload(host, device)
            np.testing.assert_array_equal(program(x, x, device=device)[0].numpy(), 2 * host)
            parts = [[client.upload(np.full(4, number, "float32"), each)] for each in client.devices]
            assert reduction.replicated(parts)[number][0].numpy()[0] == 4 * number

    for thread in [Background(serve, number) for number in range(4)]:
        thread.result()


@pytest.mark.parametrize("is_view", [False, True])
def test_an_argument_can_be_closed_by_another_thread(client, cpu, is_view):
    def make():
        return client.from_dlpack(cpu.upload(ramp(4))) if is_view else client.upload(ramp(4))

    program, current = client.compile(unary(VECTOR)), [make()]

    def replace():
        for _ in range(2000):
            current[0].close()
            current[0] = make()

    closer = Background(replace)
    for _ in range(2000):
        try:
            assert program(current[0])[0].numpy().tolist() == [0, 1, 2, 3]
        except rt.ClosedError:
            continue
    closer.result()
