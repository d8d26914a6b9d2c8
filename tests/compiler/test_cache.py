"""The disk cache."""

import errno
import os
import shutil
import stat
import subprocess
import sys

import pytest

import rtcore as rt
from rtcore._compiler import cache, nvrtc, toolkit

KERNEL = 'extern "C" __global__ void k(int* x) { *x = VALUE; }\n'
SOURCE = "#define VALUE 1234\n" + KERNEL


@pytest.fixture
def compiled(monkeypatch):
    """Compiles, and says whether NVRTC had to run."""
    runs = []
    run = nvrtc.run
    monkeypatch.setattr(nvrtc, "run", lambda *arguments: runs.append(1) or run(*arguments))

    def compile_and_tell(source=SOURCE, *, arch="compute_90", value=None, **arguments):
        runs.clear()
        program = rt.Compiler(arch).compile(source, **arguments)
        assert value is None or f", {value};".encode() in program.binary
        return bool(runs)

    return compile_and_tell


def entries(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


def test_a_hit_is_the_same_program(compiled):
    source = "#warning kept\n__device__ float v[3]; template <class T> __global__ void k(const T*, int2) {}"
    first, second = (rt.Compiler().compile(source, kernels=["k<float>"]) for _ in range(2))
    assert first == second and first is not second
    assert first._kernel_infos == second._kernel_infos and "kept" in second.log
    assert not compiled(source, arch="sm_90", kernels=["k<float>"])


@pytest.mark.parametrize("arch", ["sm_90", "cpu"])
def test_a_hit_in_a_new_process_loads_no_compiler(python, arch):
    script = """
        import hashlib, sys, rtcore as rt
        program = rt.Compiler(sys.argv[1]).compile("#include <cuda_fp16.h>\\n__global__ void k(half*) {}")
        loaded = "libnvrtc" in open("/proc/self/maps").read() or "cuda.bindings" in sys.modules
        print(hashlib.sha256(program.binary).hexdigest(), loaded)
    """
    miss, hit = python(script, arch).split(), python(script, arch).split()
    assert (miss[1], hit[1]) == ("True", "False")
    assert miss[0] == hit[0]


def test_every_part_of_the_request_is_in_the_key(compiled, tmp_path):
    source = SOURCE + "template <class T> __global__ void t(T) {}"
    changes = [
        {},
        {"source": source + " "},
        {"arch": "compute_80"},
        {"name": "other"},
        {"kernels": ["t<int>"]},
        {"headers": {"a.h": "1"}},
        {"headers": {"a.h": "2"}},
        {"options": ["-DX"]},
        {"include_dirs": [tmp_path]},
    ]
    assert all(compiled(**{"source": source, **change}) for change in changes)
    assert not any(compiled(**{"source": source, **change}) for change in changes)


def test_an_edit_deep_in_the_includes_is_seen_even_with_the_same_size_and_time(compiled, tmp_path):
    (tmp_path / "lib").mkdir()
    (tmp_path / "k.cu").write_text('#include "lib/outer.h"\n' + KERNEL)
    (tmp_path / "lib/outer.h").write_text('#include "inner.h"')
    inner = tmp_path / "lib/inner.h"
    inner.write_text("#define VALUE 1111")
    assert compiled(tmp_path / "k.cu", value=1111)
    inner.touch()
    assert not compiled(tmp_path / "k.cu", value=1111)
    before = inner.stat()
    inner.write_text("#define VALUE 2222")
    os.utime(inner, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert compiled(tmp_path / "k.cu", value=2222)
    inner.unlink()
    with pytest.raises(rt.CompileError, match=r"inner\.h"):
        compiled(tmp_path / "k.cu")


@pytest.mark.parametrize("header", ["value.h", "a/b/value.h", "stdint.h", "cuda_fp16.h"])
def test_a_new_file_that_shadows_a_header_is_seen(compiled, tmp_path, header):
    first, second = tmp_path / "first", tmp_path / "second"
    if header.endswith("value.h"):
        (second / header).parent.mkdir(parents=True)
        (second / header).write_text("")
    source = f"#include <{header}>\n#ifndef VALUE\n#define VALUE 1111\n#endif\n" + KERNEL
    assert compiled(source, include_dirs=[first, second], value=1111)
    assert not compiled(source, include_dirs=[first, second])
    (first / header).parent.mkdir(parents=True)
    (first / header).write_text("#define VALUE 2222")
    assert compiled(source, include_dirs=[first, second], value=2222)


def test_a_header_that_comes_to_exist_is_seen_by_has_include(compiled, tmp_path):
    source = "#if __has_include(<extra.h>)\n#define VALUE 2222\n#else\n#define VALUE 1111\n#endif\n" + KERNEL
    assert compiled(source, include_dirs=[tmp_path], value=1111)
    (tmp_path / "extra.h").touch()
    assert compiled(source, include_dirs=[tmp_path], value=2222)


@pytest.mark.parametrize("how", ["pre-include", "macro", "link"])
def test_other_routes_to_a_header(compiled, tmp_path, how):
    header = tmp_path / "value.h"
    source, options = {
        "pre-include": (KERNEL, ["--pre-include=value.h"]),
        "macro": ("/* computed */ #include HEADER\n" + KERNEL, ["-DHEADER=<value.h>"]),
        "link": ("#include <value.h>\n" + KERNEL, []),
    }[how]
    for value in (1111, 2222):
        (tmp_path / f"{value}.h").write_text(f"#define VALUE {value}")
        header.unlink(missing_ok=True)
        (os.symlink if how == "link" else shutil.copy)(tmp_path / f"{value}.h", header)
        assert compiled(source, options=options, include_dirs=[tmp_path], value=value)


def test_the_toolkits_headers_are_followed_too(compiled, tmp_path, monkeypatch):
    installed, mine = tmp_path / "toolkit", tmp_path / "mine"
    installed.mkdir()
    mine.mkdir()
    monkeypatch.setattr(toolkit, "include_dirs", lambda: (str(installed),))
    (installed / "outer.h").write_text("#include <inner.h>")
    source = "#include <outer.h>\n" + KERNEL
    for folder, value in [(installed, 111), (installed, 2222), (mine, 3333)]:
        (folder / "inner.h").write_text(f"#define VALUE {value}")
        assert compiled(source, include_dirs=[mine], value=value)
        assert not compiled(source, include_dirs=[mine], value=value)


def test_source_that_reads_the_clock_is_not_cached(compiled, cache_dir):
    assert compiled("__device__ char built[] = __TIME__;")
    assert entries(cache_dir) == []


def test_a_header_saved_during_the_compile_is_not_cached_under_the_wrong_text(
    compiled, tmp_path, monkeypatch
):
    header = tmp_path / "value.h"
    header.write_text("#define VALUE 1111")
    source = "#include <value.h>\n" + KERNEL
    run = nvrtc.run
    with monkeypatch.context() as patch:
        patch.setattr(
            nvrtc, "run", lambda *arguments: header.write_text("#define VALUE 2222") and run(*arguments)
        )
        assert compiled(source, include_dirs=[tmp_path], value=1111)
    assert compiled(source, include_dirs=[tmp_path], value=2222)


def test_another_nvrtc_misses(compiled, monkeypatch):
    assert compiled()
    library, stamp = toolkit.loaded_library()[0], toolkit.stamp
    with monkeypatch.context() as upgraded:
        upgraded.setattr(toolkit, "_loaded", None)
        upgraded.setattr(toolkit, "stamp", lambda path: stamp(path) + "new" * ("libnvrtc" in path))
        assert "libnvrtc" in library
        assert compiled()
        assert not compiled()


def test_another_host_cpu_misses(compiled, monkeypatch):
    from rtcore._compiler import host

    assert compiled(arch="cpu")
    assert not compiled(arch="cpu")
    monkeypatch.setattr(host, "fingerprint", lambda: "another CPU")
    assert compiled(arch="cpu")


def test_where_the_cache_lies(compiled, tmp_path, monkeypatch):
    monkeypatch.delenv("RTCORE_CACHE_DIR")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg é"))
    assert compiled()
    assert len(entries(tmp_path / "xdg é/rtcore")) == 1
    monkeypatch.setenv("XDG_CACHE_HOME", "relative")
    assert compiled()
    assert len(entries(tmp_path / "home/.cache/rtcore")) == 1


@pytest.mark.parametrize("damage", ["empty", "truncated", "flipped", "misnamed", "pipe"])
def test_a_damaged_entry_is_replaced(compiled, cache_dir, damage):
    compiled("#define VALUE 9999\n" + KERNEL)
    [other] = entries(cache_dir)
    compiled()
    [entry] = set(entries(cache_dir)) - {other}
    data = entry.read_bytes()
    if damage == "pipe":
        entry.unlink()
        os.mkfifo(entry)
    else:
        flipped = data.replace(b", 1234;", b", 1235;")
        entry.write_bytes(
            {"empty": b"", "truncated": data[:-40], "flipped": flipped, "misnamed": other.read_bytes()}[
                damage
            ]
        )
    assert compiled(value=1234)
    assert not compiled(value=1234)


def test_the_cache_is_private(compiled, cache_dir):
    usual = os.umask(0)
    try:
        compiled()
    finally:
        os.umask(usual)
    [entry] = entries(cache_dir)
    assert [stat.S_IMODE(path.stat().st_mode) for path in (cache_dir, entry.parent, entry)] == [
        0o700,
        0o700,
        0o600,
    ]
    entry.chmod(0o666)
    assert compiled()
    assert not compiled()


@pytest.mark.parametrize("folder_is", ["writable by others", "another user's"])
def test_a_folder_that_is_not_private_is_not_used(compiled, cache_dir, monkeypatch, folder_is):
    compiled()
    if folder_is == "another user's":
        monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    else:
        entries(cache_dir)[0].parent.chmod(0o777)
    with pytest.warns(RuntimeWarning, match="another user's, or others can write"):
        assert compiled(value=1234)


def test_a_read_only_cache_serves_hits_and_warns_once(compiled, monkeypatch):
    compiled()
    # Permission bits do not stop root, so the file system's answer is given here.
    real_open = os.open

    def refuse(*arguments, **keywords):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    def open_for_reading(path, flags, *arguments, **keywords):
        return (refuse if flags & os.O_CREAT else real_open)(path, flags, *arguments, **keywords)

    monkeypatch.setattr(os, "open", open_for_reading)
    monkeypatch.setattr(os, "utime", refuse)
    assert not compiled(value=1234)
    with pytest.warns(RuntimeWarning, match="Read-only file system.*RTCORE_CACHE_DIR") as caught:
        assert compiled(name="new", value=1234) and compiled(name="new", value=1234)
    assert len(caught) == 1


def test_a_file_in_the_folders_place(compiled, cache_dir):
    cache_dir.write_text("mine")
    with pytest.warns(RuntimeWarning, match="cannot be cached"):
        assert compiled(value=1234)
    assert cache_dir.read_text() == "mine"


def test_a_disk_that_fills_during_the_write_leaves_nothing_behind(python, cache_dir):
    script = """
        import resource, warnings, rtcore as rt
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        with warnings.catch_warnings(record=True) as caught:
            program = rt.Compiler().compile("__global__ void k() {}")
        print(program.kernels, "cannot be cached" in str(caught[0].message))
    """
    assert python(script) == "('k',) True"
    assert entries(cache_dir) == []


def test_the_least_recently_used_entries_go_first(compiled, cache_dir, monkeypatch):
    compiled(name="a")
    compiled(name="b")
    for age, entry in enumerate(entries(cache_dir)):
        os.utime(entry, (age, age))
    size = entries(cache_dir)[0].stat().st_size
    folder = entries(cache_dir)[0].parent
    abandoned, in_progress, foreign = (
        folder / f".{'0' * 16}.tmp",
        folder / f".{'1' * 16}.tmp",
        folder / "notes",
    )
    for path in (abandoned, in_progress, foreign):
        path.touch()
    for path in (abandoned, foreign):
        os.utime(path, (0, 0))

    monkeypatch.setenv("RTCORE_CACHE_SIZE", str(size * 5 // 2))
    assert not compiled(name="a")
    assert compiled(name="c")
    assert len(list(folder.glob("*.rtc"))) == 2
    assert not compiled(name="a") and not compiled(name="c")
    assert (abandoned.exists(), in_progress.exists(), foreign.exists()) == (False, True, True)

    monkeypatch.delenv("RTCORE_CACHE_SIZE")
    monkeypatch.setattr(cache, "MAX_ENTRIES", 1)
    assert compiled(name="b")
    assert len(list(folder.glob("*.rtc"))) == 1


@pytest.mark.parametrize(
    ("setting", "size"), [("0", 0), ("4096", 4096), ("200M", 200 << 20), (" 1.5 GiB", 3 << 29)]
)
def test_size_settings(monkeypatch, setting, size):
    monkeypatch.setenv("RTCORE_CACHE_SIZE", setting)
    assert cache.limit() == size


def test_size_zero_turns_the_cache_off_and_nonsense_is_reported(compiled, cache_dir, monkeypatch):
    monkeypatch.setenv("RTCORE_CACHE_SIZE", "0")
    assert compiled()
    assert not cache_dir.exists()
    monkeypatch.setenv("RTCORE_CACHE_SIZE", "lots")
    with pytest.warns(RuntimeWarning, match="RTCORE_CACHE_SIZE='lots'"):
        assert cache.limit() == cache.DEFAULT_LIMIT


def test_many_processes_share_a_cache_that_keeps_evicting(cache_dir):
    script = f"""if True:
        import rtcore as rt
        for value in [1001, 1002, 1003, 1004] * 2:
            program = rt.Compiler("compute_90").compile({KERNEL!r}, options=[f"-DVALUE={{value}}"])
            assert f", {{value}};".encode() in program.binary
    """
    environment = {**os.environ, "RTCORE_CACHE_SIZE": "4K"}
    command = [sys.executable, "-W", "error::RuntimeWarning", "-c", script]
    processes = [subprocess.Popen(command, env=environment) for _ in range(4)]
    assert [process.wait(120) for process in processes] == [0] * 4
    assert {path.suffix for path in entries(cache_dir)} == {".rtc"}
    assert sum(path.stat().st_size for path in entries(cache_dir)) <= 4096
