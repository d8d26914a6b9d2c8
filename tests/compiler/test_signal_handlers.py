"""A signal handler's exception passes through the compiler's handling of real failures."""

import os
import signal

import pytest

import rtcore as rt
from rtcore._compiler import cache, container
from rtcore._compiler.host import codegen, linker
from rtcore._core import backends

SOURCE = "__global__ void nothing() {}"


@pytest.fixture(params=[TimeoutError, ValueError])
def ring(request, tmp_path, monkeypatch):
    """Stands in for a function during which a signal arrives. Nothing but its exception may come out."""

    def handler(number, frame):
        raise request.param("the handler's")

    monkeypatch.setenv("RTCORE_CACHE_DIR", str(tmp_path))
    previous = signal.signal(signal.SIGUSR1, handler)
    yield lambda *_, **__: signal.raise_signal(signal.SIGUSR1)
    signal.signal(signal.SIGUSR1, previous)


def passes_through():
    return pytest.raises((TimeoutError, ValueError), match=r"^the handler's$")


@pytest.mark.parametrize(
    ("owner", "name"),
    [(container, "unpack"), (container.json, "loads"), (os, "utime"), (cache, "_read_entry")],
)
def test_reading_the_cache(ring, monkeypatch, owner, name):
    rt.Compiler().compile(SOURCE)
    with monkeypatch.context() as patch, passes_through():
        patch.setattr(owner, name, ring)
        rt.Compiler().compile(SOURCE)


@pytest.mark.parametrize(
    ("owner", "name"), [(cache, "_evict"), (codegen, "compile_object"), (linker, "link")]
)
def test_compiling_and_storing(ring, monkeypatch, owner, name):
    with monkeypatch.context() as patch, passes_through():
        patch.setattr(owner, name, ring)
        rt.Compiler("sm_90" if owner is cache else "cpu").compile(SOURCE)


def test_saving(ring, monkeypatch, tmp_path):
    program = rt.Compiler().compile(SOURCE)
    with monkeypatch.context() as patch, passes_through():
        patch.setattr(os, "fsync", ring)
        program.save(tmp_path / "saved")


def test_loading_a_backend(ring, monkeypatch):
    monkeypatch.setitem(backends._loaders, "ringing", ring)
    with passes_through():
        rt.device("ringing", allow_missing=True)
