"""Custom calls from a shared library, through both extensions."""

import ctypes

import pytest
from pjrt.support import custom_call, folder_of, ramp

import rtcore as rt
from conformance.support import run_python
from rtcore import pjrt


def run(client, name):
    return client.compile(custom_call(name))(client.upload(ramp(4)))[0].numpy().tolist()


def test_a_handler_runs_on_the_cpu_plugin(client, handlers):
    client.register_custom_call("twice", handlers)
    client.register_custom_call("renamed", str(handlers), "thrice")
    assert run(client, "twice") == [0, 4, 8, 12]
    assert run(pjrt.Client(cpu_device_count=1), "renamed") == [0, 6, 12, 18]


def test_a_handlers_error_keeps_its_code_and_message(client, handlers):
    client.register_custom_call("gated_failure", handlers)
    with pytest.raises(pjrt.PjrtError, match="the handler gave up") as caught:
        run(client, "gated_failure")
    assert (caught.value.code, caught.value.name) == (11, "OUT_OF_RANGE")


def test_a_name_keeps_its_first_function(client, handlers):
    for register in (client.plugin.register_custom_call, client.register_custom_call):
        register("contested", handlers, "twice")
        with pytest.raises(pjrt.PjrtError, match="already registered") as caught:
            register("contested", handlers, "thrice")
        assert caught.value.name == "ALREADY_EXISTS"
    with pytest.raises(pjrt.PjrtError, match="Duplicate"):
        client.plugin.register_custom_call("contested", handlers, "thrice", platform="Host")
    assert run(client, "contested") == [0, 4, 8, 12]


def test_a_handler_newer_than_the_plugin_is_refused_at_once(client, handlers):
    with pytest.raises(pjrt.PjrtError, match=r"(?s)version \(0\.3\) is incompatible.*FFI version is 0\.2"):
        client.register_custom_call("rebuilt", handlers, "too_new")
    client.register_custom_call("rebuilt", handlers, "twice")
    assert run(client, "rebuilt") == [0, 4, 8, 12]


def test_bad_registrations_are_refused(client, handlers, tmp_path):
    (tmp_path / "text.so").write_text("hello")
    cases = [
        (("absent", handlers), pjrt.PjrtError, "exports no function absent"),
        (("not_a_function", handlers), pjrt.PjrtError, "is a variable"),
        (("twice", tmp_path / "absent.so"), pjrt.PjrtError, "no such file"),
        (("twice", tmp_path / "text.so"), pjrt.PjrtError, "not a 64-bit shared library"),
        (("", handlers, "twice"), ValueError, "name must not be empty"),
        (("name", handlers, "twice\0x"), ValueError, "symbol must not"),
        ((None, handlers), TypeError, "name must be a string"),
        (("twice", ctypes.CDLL(handlers)), TypeError, "PathLike"),
    ]
    for arguments, error, cause in cases:
        with pytest.raises(error, match=cause):
            client.register_custom_call(*arguments)
    with pytest.raises(rt.UnsupportedError, match="Only a GPU plugin"):
        client.register_custom_call("twice", handlers, typed=False)


def test_the_cuda_plugin_registers_without_a_gpu(handlers):
    folder_of("jax_plugins.xla_cuda13")
    source = """
        import ctypes, sys
        from rtcore import pjrt
        from rtcore._native import _pjrt as extensions
        plugin, library = pjrt.Plugin("cuda"), sys.argv[1]
        loaded = ctypes.CDLL(library)
        twice, thrice = (ctypes.cast(loaded[name], ctypes.c_void_p).value for name in ("twice", "thrice"))
        assert plugin.api_version > (0, 81) and extensions.has_gpu_extension(plugin._table)

        # XLA refuses a second function under a name, which shows that each extension alone gave it the first.
        for name, platform in ((b"by_gpu", None), (b"by_ffi", b"CUDA")):
            extensions.register(plugin._table, name, twice, platform, True)
            assert extensions.refusal(plugin._table, name, thrice, b"CUDA")[0].startswith("Duplicate")

        plugin.register_custom_call("twice", library)
        plugin.register_custom_call("thrice", library, platform="CUDA")
        plugin.register_custom_call("untyped", library, "twice", typed=False)
        refused = [("new", "too_new", None), ("twice", "thrice", "CUDA"), ("thrice", "twice", None)]
        for name, symbol, platform in refused:
            try:
                plugin.register_custom_call(name, library, symbol, platform=platform)
            except pjrt.PjrtError as error:
                print(error.name)
        """
    done = run_python(source, handlers, env={"LD_LIBRARY_PATH": None})
    assert done.stdout.split() == ["FAILED_PRECONDITION", "ALREADY_EXISTS", "ALREADY_EXISTS"]
