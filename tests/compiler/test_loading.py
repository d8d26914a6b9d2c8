"""What is checked before a binary reaches a driver."""

import pickle
import struct
import sys
from pathlib import Path

import fatbins
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rtcore as rt
from rtcore._compiler.loading import explain_load_error, read_program

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=300)

SOURCE = """
__constant__ float scale[2];
namespace ns { __device__ int count; __global__ void k(double* x) { *x = sin(*x) * scale[count]; } }
__device__ __noinline__ int helper(int x) { return x * x; }
extern "C" __global__ void plain(int* x) { __shared__ int s[4096]; s[*x] = 1; printf("{%d", helper(s[1])); }
template <class T> __global__ void fill(T* x) { *x = 1; }
"""
KERNELS = {"ns::k": "_ZN2ns1kEPd", "plain": "plain", "fill<float>": "_Z4fillIfEvPT_"}


@pytest.fixture(scope="module")
def programs(build):
    archs = ("sm_80", "sm_90", "sm_100a", "compute_90")
    return {arch: build(SOURCE, arch, kernels=["fill<float>"]) for arch in archs}


def make_fatbin(programs, *options):
    return fatbins.make_fatbin([(program.arch, program.binary) for program in programs], *options)


@pytest.fixture(scope="module")
def binaries(programs):
    return {
        "cubin": programs["sm_90"].binary,
        "ptx": programs["compute_90"].binary.rstrip(b"\0"),
        "fatbin": make_fatbin([programs["sm_80"], programs["sm_90"]], "-compress=false"),
        "fatbin of ptx": make_fatbin([programs["compute_90"]], "-compress=false"),
    }


@pytest.mark.parametrize("kind", ["cubin", "ptx", "fatbin", "fatbin of ptx"])
def test_foreign_binaries_give_their_names(binaries, tmp_path, kind):
    data = binaries[kind]
    path = tmp_path / "mon noyau é.bin"
    path.write_bytes(data)
    for source in (data, bytearray(data), memoryview(data), path, str(path)):
        program = read_program(source, "sm_90")
        assert program.binary == data + b"\0" * (kind == "ptx")
        assert {name: program._kernel(name).symbol for name in program.kernels} == KERNELS
        assert sorted(program.variables) == ["ns::count", "scale"]
    assert program.name == "mon noyau é"
    assert program._kernel("_ZN2ns1kEPd").parameters is None
    assert read_program(pickle.loads(pickle.dumps(program)), "sm_90") == program


def test_saved_programs_keep_their_signatures(programs, tmp_path):
    program = programs["sm_90"]
    program.save(tmp_path / "p.rtc")
    assert read_program(program, "sm_90") is program
    assert read_program(tmp_path / "p.rtc", "sm_90") == program
    assert read_program((tmp_path / "p.rtc").read_bytes(), "sm_90") == program


def test_ptx_however_it_was_saved(binaries):
    code = binaries["ptx"].decode()
    windows = code.replace("\n", "\r\n")
    for source in (code, code.encode() + b"\0\0\0", windows.encode("utf-8-sig"), windows.encode("utf-16")):
        assert read_program(source, "sm_90").binary == binaries["ptx"] + b"\0"


@pytest.mark.parametrize(
    ("arch", "fits", "does_not"),
    [
        ("sm_80", ["sm_80", "sm_86"], ["sm_75", "sm_90", "cpu"]),
        ("sm_100a", ["sm_100"], ["sm_103", "sm_120"]),
        ("compute_90", ["sm_90", "sm_120"], ["sm_89"]),
    ],
)
def test_which_devices_a_binary_fits(programs, arch, fits, does_not):
    program = programs[arch]
    for source in (program, program.binary, make_fatbin([program], "-compress=false")):
        for device in fits:
            assert read_program(source, device).arch == arch
        for device in does_not:
            with pytest.raises(
                rt.UnsupportedError, match=f"compiled for {arch}, and this device's architecture is {device}"
            ):
                read_program(source, device)


def test_a_cubin_from_cuda_12_keeps_its_architecture_elsewhere(binaries):
    data = bytearray(binaries["cubin"])
    data[7:9] = b"\x33\x07"
    struct.pack_into("<I", data, 48, 0x560556)
    assert read_program(data, "sm_89").arch == "sm_86"


def test_a_cpu_program_is_refused_by_a_gpu():
    with pytest.raises(
        rt.UnsupportedError, match="compiled for cpu, and this device's architecture is sm_90"
    ):
        read_program(rt.Program(binary=b"", arch="cpu", name="m"), "sm_90")


def test_a_fatbin_gives_the_image_that_the_driver_would_take(programs):
    data = make_fatbin(programs.values(), "-compress=false")
    chosen = [read_program(data, device).arch for device in ("sm_86", "sm_90", "sm_100", "sm_103")]
    assert chosen == ["sm_80", "sm_90", "sm_100a", "compute_90"]
    with pytest.raises(rt.UnsupportedError, match="sm_80, sm_90, sm_100a, compute_90, and this"):
        read_program(data, "sm_75")


def test_a_compressed_fatbin_takes_its_names_from_the_driver(programs):
    program = read_program(make_fatbin([programs["sm_90"]], "-compress-all"), "sm_90")
    assert program.kernels == ()
    program = program._with_symbols(KERNELS.values())
    assert {name: program._kernel(name).symbol for name in program.kernels} == KERNELS
    for name in ("scale", "ns::count"):
        assert program._variable(name).symbol == programs["sm_90"]._variable(name).symbol


@pytest.mark.parametrize("kind", ["cubin", "fatbin"])
def test_every_truncation_is_named(binaries, kind):
    data = binaries[kind]
    for length in [*range(1, 200), *range(200, len(data), 13), len(data) - 1]:
        with pytest.raises(rt.UnsupportedError, match=f"truncated.* {kind}"):
            read_program(data[:length], "sm_90")


def test_truncated_ptx_is_named(binaries):
    data = binaries["ptx"]
    last_kernel = data.rindex(b".entry")
    for length in (data.index(b".target"), *range(last_kernel + 1, data.rindex(b"}"), 7)):
        with pytest.raises(rt.UnsupportedError, match=r"truncated.* PTX"):
            read_program(data[:length], "sm_90")


def test_a_program_object_is_checked_like_a_file(binaries):
    for arch, binary in [("sm_90", binaries["cubin"][:-1]), ("compute_90", binaries["ptx"])]:
        with pytest.raises(rt.UnsupportedError, match="damaged"):
            read_program(rt.Program(binary=binary, arch=arch, name="m"), "sm_90")


@pytest.mark.parametrize("device", ["sm_90", "cpu"])
@pytest.mark.parametrize(
    ("source", "error", "message"),
    [
        (b"", rt.UnsupportedError, "is empty"),
        (b"\0" * 64, rt.UnsupportedError, "not a saved program, a cubin, a fatbin or PTX"),
        (b"<html>404</html>", rt.UnsupportedError, "starts with b'<html>"),
        (b"PK\x03\x04\0\0", rt.UnsupportedError, "zip archive"),
        (pickle.dumps(["a", "list"], 4), rt.UnsupportedError, "unpickle it first"),
        ("__global__ void k() {}", rt.UnsupportedError, r"source code.*compile\(\)"),
        (Path(sys.executable), rt.UnsupportedError, "ELF file for (x86-64|AArch64), not a cubin"),
        (b"\x50\xed\x55\xba\x01\x00\x10\x00" + bytes(8), rt.UnsupportedError, "no cubin and no PTX"),
        ("/no/such.cubin", FileNotFoundError, r"such\.cubin"),
        (3, TypeError, "a Program, a path or bytes, not int"),
    ],
)
def test_foreign_input_names_its_cause(source, error, message, device):
    with pytest.raises(error, match=message):
        read_program(source, device)


@seeded
@given(
    st.sampled_from(["cubin", "ptx", "fatbin", "fatbin of ptx"]),
    # The tables lie at the two ends.
    st.lists(st.tuples(st.integers(-2500, 200) | st.integers(0, 1 << 16), st.integers(0, 255)), max_size=6),
)
def test_damage_is_refused_or_passed_on_but_breaks_no_parser(binaries, kind, changes):
    data = bytearray(binaries[kind])
    for position, value in changes:
        data[position % len(data)] = value
    try:
        program = read_program(data, "sm_90")
    except rt.UnsupportedError as error:
        assert changes and "The binary" in str(error)
    else:
        assert program.binary.endswith(b"\0") if kind == "ptx" else program.binary == data


def test_ptx_that_is_too_new_names_both_versions(programs):
    code = ".version 9.7\n.target sm_90\n.address_size 64\n.entry k() { ret; }\n"
    message = explain_load_error(read_program(code, "sm_90"), "CUDA_ERROR_UNSUPPORTED_PTX_VERSION", 13000, "")
    assert "PTX 9.7 (CUDA 13.7)" in message and "CUDA 13.0 (PTX 9.0)" in message

    version = programs["compute_90"].binary.split(b".version ")[1].split()[0].decode()
    packed = read_program(make_fatbin([programs["compute_90"]]), "sm_90")
    assert f"holds PTX {version} " in explain_load_error(
        packed, "CUDA_ERROR_UNSUPPORTED_PTX_VERSION", 13000, ""
    )


def test_other_refusals_carry_the_drivers_log(programs):
    message = explain_load_error(
        programs["compute_90"], "CUDA_ERROR_INVALID_PTX", 13020, "line 3: bad opcode\0"
    )
    assert message.endswith("CUDA_ERROR_INVALID_PTX: its PTX does not compile.\nline 3: bad opcode")
    assert "compiled for sm_80" in explain_load_error(
        programs["sm_80"], "CUDA_ERROR_NO_BINARY_FOR_GPU", 13020, ""
    )
