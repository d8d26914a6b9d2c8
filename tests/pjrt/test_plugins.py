"""Loading plugins, and starting clients."""

import copy
import os
import pickle

import numpy as np
import pytest
from pjrt.support import (
    ADD_AND_SUBTRACT,
    MATRIX,
    doubling,
    folder_of,
    layout,
    ramp,
    tensor,
    to_bytecode,
    unary,
)

import rtcore as rt
from conformance.support import run_python
from rtcore import pjrt


def test_a_plugin_is_the_same_by_name_and_by_path(plugin, tmp_path):
    link = tmp_path / "my plugin é.so"
    link.symlink_to(plugin.path)
    for spec in ("CPU", plugin.path, str(plugin.path), link, plugin):
        assert pjrt.Client(spec, cpu_device_count=1).plugin is plugin
    assert plugin.api_version == (0, 81)
    assert plugin.attributes["stablehlo_current_version"] > plugin.attributes["stablehlo_minimum_version"]
    assert "API 0.81" in repr(plugin)


@pytest.mark.parametrize("count", [1, 3, np.int64(2)])
def test_options_reach_the_plugin(plugin, count):
    with pytest.warns(RuntimeWarning, match="ignores text, flag, share, numbers") as caught:
        client = pjrt.Client(cpu_device_count=count, text="é", flag=True, share=0.5, numbers=[1, 2])
    assert caught[0].filename == __file__
    assert [(device.id, device.kind) for device in client.devices] == [(i, "cpu") for i in range(count)]
    assert f"{count} device" in repr(client)


@pytest.mark.parametrize(
    ("options", "error"),
    [
        *[({"cpu_device_count": value}, TypeError) for value in ("4", 2.0, True, None, [2])],
        *[({"cpu_device_count": value}, ValueError) for value in (0, -1, 10**6, 2**70)],
        ({"other": object()}, TypeError),
        ({"other": ["a"]}, TypeError),
        ({"other": 2**63}, OverflowError),
    ],
)
def test_bad_options_are_refused(options, error):
    with pytest.raises(error, match=next(iter(options))):
        pjrt.Client(**options)


def test_what_is_no_plugin_is_refused(handlers, relay_library, tmp_path):
    (tmp_path / "text.so").write_text("hello")
    (tmp_path / "empty.so").touch()
    (tmp_path / "cut.so").write_bytes(handlers.read_bytes()[:5000])
    os.mkfifo(tmp_path / "pipe.so")
    causes = {
        tmp_path / "text.so": "not a 64-bit shared library",
        tmp_path / "empty.so": "not a 64-bit shared library",
        tmp_path / "cut.so": "truncated",
        tmp_path / "absent.so": "no such file",
        tmp_path / "pipe.so": "not a file",
        tmp_path: "not a file",
        handlers: "exports no function GetPjrtApi",
        relay_library: "returns no function table",
        "abacus": "No PJRT plugin named 'abacus' is installed",
    }
    for spec, cause in causes.items():
        with pytest.raises(pjrt.PjrtError, match=cause) as caught:
            pjrt.Client(spec)
        assert isinstance(caught.value, rt.DeviceUnavailableError)
        assert str(spec) in str(caught.value)
    with pytest.raises(TypeError, match="name or a path"):
        pjrt.Client(None)


def test_a_newer_minor_version_is_accepted(relay):
    client = pjrt.Client(relay(version=(0, 200)).path)
    assert client.plugin.api_version == (0, 200)
    assert client.compile(doubling())(client.upload(ramp(4)))[0].numpy().tolist() == [0, 2, 4, 6]


@pytest.mark.parametrize(("version", "advice"), [((1, 81), "rtcore"), ((0, 20), "the plugin")])
def test_other_versions_are_refused(relay, version, advice):
    with pytest.raises(pjrt.PjrtError, match=rf"version {version[0]}\.{version[1]}.*Upgrade {advice}"):
        pjrt.Client(relay(version=version).path)


def test_a_plugin_without_the_optional_functions_still_checks_arguments(relay, handlers):
    client = pjrt.Client(relay(minimal=True).path)
    a = client.upload(ramp(2, 3))
    annotated = ADD_AND_SUBTRACT.replace(f"%a: {MATRIX}", f'%a: {MATRIX} {{my.note = "a, (b"}} loc("x")')
    program = client.compile("// func.func @main()\n" + annotated)
    np.testing.assert_array_equal(program(a, a)[0].numpy(), 2 * ramp(2, 3))
    with pytest.raises(TypeError, match="int32"):
        program(a, client.upload(ramp(2, 3).astype("int32")))
    scalar = tensor([], "complex64")
    bare_result = client.compile(f"func.func @main(%x: {scalar}) -> {scalar} {{ return %x : {scalar} }}")
    assert bare_result(client.upload(np.complex64(2j)))[0].numpy() == 2j
    assert client.from_dlpack(ramp(4)).numpy().tolist() == [0, 1, 2, 3]
    for unsupported in (
        program.serialize,
        lambda: client.compile(to_bytecode(doubling())),
        lambda: client.compile(unary(MATRIX, gives=layout([0, 1]))),
        lambda: client.register_custom_call("twice", handlers),
    ):
        with pytest.raises(rt.UnsupportedError):
            unsupported()


def test_objects_cannot_be_forged_or_pickled(client):
    x, program = client.upload(ramp(4)), client.compile(doubling())
    for thing in (client, client.plugin, client.devices[0], x, program):
        for duplicate in (copy.copy, pickle.dumps):
            with pytest.raises(TypeError):
                duplicate(thing)
    for cls in (pjrt.Array, pjrt.Device, pjrt.Executable):
        with pytest.raises(TypeError, match="comes from"):
            cls()
    with pytest.raises(rt.ClosedError):
        program(pjrt.Array.__new__(pjrt.Array))
    with pytest.raises(ValueError, match="another client"):
        program(x, device=pjrt.Device.__new__(pjrt.Device))


def test_importing_loads_nothing_and_a_client_is_silent(plugin):
    run_python(
        """
        import os, sys, threading
        from rtcore import pjrt
        assert "xla_cpu" not in open("/proc/self/maps").read() and threading.active_count() == 1
        pjrt.Client(cpu_device_count=2)
        assert not {"TF_CPP_MIN_LOG_LEVEL", "XLA_FLAGS"} & set(os.environ)
        assert not {"jax", "jaxlib", "cuda.bindings"} & set(sys.modules)
        """,
        env={"TF_CPP_MIN_LOG_LEVEL": None, "XLA_FLAGS": None},
    )


def test_the_cuda_plugin_says_when_it_finds_no_gpu():
    folder_of("jax_plugins.xla_cuda13")
    source = """
        import rtcore as rt
        from rtcore import pjrt
        try:
            pjrt.Client("cuda")
        except rt.DeviceUnavailableError as error:
            print(isinstance(error, pjrt.PjrtError), error.call)
        """
    done = run_python(source, env={"LD_LIBRARY_PATH": None, "CUDA_VISIBLE_DEVICES": ""}, check=False)
    assert (done.returncode, done.stdout) == (0, "True PJRT_Client_Create\n"), done.stderr
