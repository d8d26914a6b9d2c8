import subprocess
import sys
import textwrap

import pytest

import rtcore as rt
from rtcore._compiler import cache


@pytest.fixture(autouse=True)
def cache_dir(tmp_path, monkeypatch):
    """Each test starts with an empty cache of its own."""
    folder = tmp_path / "cache"
    monkeypatch.setenv("RTCORE_CACHE_DIR", str(folder))
    monkeypatch.delenv("RTCORE_CACHE_SIZE", raising=False)
    monkeypatch.setattr(cache, "_warned", set())
    return folder


@pytest.fixture(scope="session")
def build():
    """Compiles past the cache, for fixtures that outlive a test."""

    def compile_once(source, arch="sm_90", **arguments):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("RTCORE_CACHE_SIZE", "0")
            return rt.Compiler(arch).compile(source, **arguments)

    return compile_once


@pytest.fixture
def python():
    """Runs a script in a new interpreter, and gives what it printed."""

    def run(script, *arguments):
        command = [sys.executable, "-c", textwrap.dedent(script), *map(str, arguments)]
        result = subprocess.run(command, capture_output=True, text=True, timeout=120)
        assert result.returncode == 0, result.stderr
        return result.stdout.strip()

    return run
