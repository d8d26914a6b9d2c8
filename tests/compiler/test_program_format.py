"""Saving, loading and pickling programs."""

import copy
import errno
import os
import pickle
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rtcore as rt
from rtcore._compiler import container
from rtcore._compiler.signature import CType, Field, KernelInfo, TritonInfo, VariableInfo

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)

FROZEN = Path(__file__).parent / "data" / "version-2.rtc"
FLOAT = CType("const float", "scalar", 4, 4, "float32", const=True)
SAMPLE_1 = rt.Program(
    binary=b".version 8.0\n.target sm_75\n.address_size 64\n.global .align 16 .b8 table[96];\n"
    b".entry _Z1kIfEvPKT_(.param .u64 x) { ret; }\n.entry raw() { ret; }\n\0",
    arch="compute_75",
    name="échantillon",
    kernels=[
        KernelInfo(
            "k<float>", "_Z1kIfEvPKT_", (CType("const float*", "pointer", 8, 8, pointee=FLOAT),), ("k<real>",)
        ),
        KernelInfo("raw", "raw", None),
    ],
    variables=[VariableInfo("table", "table", CType("int4", "vector", 16, 16, "int32", 4), (2, 3))],
    log="a warning\n",
    target={"key": "value"},
)
ALIGNED = CType("const float*", "pointer", 8, 8, pointee=FLOAT, multiple_of=16)
PAIR = CType("Pair", "struct", 24, 8, fields=(Field("data", 0, ALIGNED), Field("scale", 8, FLOAT, (2, 2))))
SAMPLE = rt.Program(
    binary=b"\x7fELF",
    arch="sm_90a",
    name="second",
    kernels=[
        KernelInfo(
            "k",
            "k",
            (PAIR, CType("8 bytes", "untyped", 8, 1, written=True)),
            block=(128, 1, 1),
            cluster=(2, 1, 1),
            shared=1024,
            cooperative=True,
            pdl=True,
            grid_barrier="some",
            triton=TritonInfo(2, ((256, 128), (0, 1))),
        )
    ],
    variables=SAMPLE_1._variable_infos,
    target={"key": "value"},
    ptx=".version 8.0\n",
)


def fields(program):
    return [getattr(program, name) for name in rt.Program.__slots__ if name != "__weakref__"]


def test_version_1_stays_readable():
    assert fields(rt.Program.load(FROZEN.with_name("version-1.rtc"))) == fields(SAMPLE_1)


def test_version_2_stays_readable_and_unchanged(tmp_path):
    assert fields(rt.Program.load(FROZEN)) == fields(SAMPLE)
    SAMPLE.save(tmp_path / "again")
    assert (tmp_path / "again").read_bytes() == FROZEN.read_bytes()


def test_a_compiled_program_survives_saving_and_pickling(tmp_path):
    program = rt.Compiler().compile(
        "__constant__ int c[2]; __global__ void k(const float4*, short) {}", name="m"
    )
    program.save(str(tmp_path / "é m.rtc"))
    copies = [rt.Program.load(tmp_path / "é m.rtc"), copy.deepcopy(program)]
    copies += [
        pickle.loads(pickle.dumps(program, protocol)) for protocol in range(pickle.HIGHEST_PROTOCOL + 1)
    ]
    assert all(fields(other) == fields(program) for other in copies)
    assert len({program, *copies}) == 1 and program != SAMPLE
    assert b"_compiler" not in pickle.dumps(program)
    assert repr(program) == f"<rtcore.Program 'm' for sm_90, {len(program.binary)} bytes, kernels: k>"


def test_programs_cannot_be_changed():
    with pytest.raises(AttributeError, match="cannot be changed"):
        SAMPLE.arch = "sm_80"
    with pytest.raises(AttributeError, match="cannot be changed"):
        del SAMPLE.binary


def test_a_failed_save_keeps_the_old_file(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    (tmp_path / "p.rtc").write_text("old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"No space left.*p\.rtc"):
        SAMPLE.save(tmp_path / "p.rtc")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("p.rtc", "old")]
    with pytest.raises(FileNotFoundError, match=r"absent/p\.rtc"):
        SAMPLE.save(tmp_path / "absent" / "p.rtc")


def test_saving_writes_through_a_link(tmp_path):
    (tmp_path / "link").symlink_to("real")
    SAMPLE.save(tmp_path / "link")
    assert rt.Program.load(tmp_path / "real") == SAMPLE


def test_every_truncation_is_named():
    data = FROZEN.read_bytes()
    for length in range(1, len(data)):
        with pytest.raises(rt.UnsupportedError, match="truncated"):
            rt.Program._from_bytes(data[:length], "p")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: b"", "is empty"),
        (lambda data: data[:8] + b"\x03" + data[9:], "version 3, and this rtcore reads versions 1 to 2"),
        (lambda data: data.replace(b"\r\n", b"\n"), "line ends were changed"),
        (lambda data: data + b"\n", "checksum"),
        (lambda data: b"\x7fELF" + data, "not a saved rtcore program"),
    ],
)
def test_other_damage_is_named(tmp_path, change, message):
    (tmp_path / "p.rtc").write_bytes(change(FROZEN.read_bytes()))
    with pytest.raises(rt.UnsupportedError, match=rf"p\.rtc .*{message}"):
        rt.Program.load(tmp_path / "p.rtc")


@seeded
@given(st.integers(0, FROZEN.stat().st_size - 1), st.integers(1, 255))
def test_no_changed_byte_goes_unnoticed(position, change):
    data = bytearray(FROZEN.read_bytes())
    data[position] ^= change
    with pytest.raises(rt.UnsupportedError):
        rt.Program._from_bytes(bytes(data), "p")


counts = st.integers(0, 2**40)
ctypes = st.recursive(
    st.builds(CType, st.text(), st.just("struct"), counts, st.sampled_from([1, 8]))
    | st.builds(
        CType, st.text(), st.just("scalar"), st.just(2), st.just(2), st.sampled_from(["int16", "bfloat16"])
    ),
    lambda inner: st.builds(
        CType, st.text(), st.just("pointer"), st.just(8), st.just(8), const=st.booleans(), pointee=inner
    ),
    max_leaves=3,
)
kernels = st.builds(KernelInfo, st.text(), st.text(), st.none() | st.lists(ctypes, max_size=3).map(tuple))
variables = st.builds(
    VariableInfo, st.text(), st.text(), st.none() | ctypes, st.lists(counts, max_size=3).map(tuple)
)


@pytest.mark.parametrize(("dtype", "size"), [("float64", 4), ("int32", 4096), ("object", 8), (None, 4)])
def test_a_number_must_fill_its_type(dtype, size):
    kernel = KernelInfo("k", "k", (CType("T", "scalar", size, 4, dtype),))
    with pytest.raises(rt.UnsupportedError, match="damaged"):
        pickle.loads(pickle.dumps(rt.Program(binary=b"", arch="sm_90", name="p", kernels=[kernel])))


@pytest.mark.parametrize("field", [Field("x", 5, FLOAT), Field("x", 0, FLOAT, (3,))])
def test_a_field_must_lie_inside_its_struct(field):
    kernel = KernelInfo("k", "k", (CType("T", "struct", 8, 4, fields=(field,)),))
    with pytest.raises(rt.UnsupportedError, match="damaged"):
        pickle.loads(pickle.dumps(rt.Program(binary=b"", arch="sm_90", name="p", kernels=[kernel])))


@settings(seeded, max_examples=40)
@given(st.binary(), st.text(st.characters()), st.lists(kernels, max_size=2), st.lists(variables, max_size=2))
def test_any_program_round_trips(binary, name, kernels, variables):
    program = rt.Program(binary=binary, arch="cpu", name=name, kernels=kernels, variables=variables)
    assert fields(pickle.loads(pickle.dumps(program))) == fields(program)


@seeded
@given(st.data(), st.sampled_from([None, -1, 1.5, True, "x", [], [1], {}, {"kind": 1}]))
def test_a_wrong_description_with_a_right_checksum_is_refused_or_read_as_written(data, value):
    description, binary = container.unpack(FROZEN.read_bytes(), "p")
    node = description
    while True:
        key = data.draw(st.sampled_from(sorted(node) if isinstance(node, dict) else range(len(node))))
        if not (isinstance(node[key], dict | list) and node[key] and data.draw(st.integers(0, 3))):
            break
        node = node[key]
    node[key] = value
    packed = container.pack(description, binary)
    try:
        program = rt.Program._from_bytes(packed, "p")
    except rt.UnsupportedError as error:
        assert "damaged" in str(error)
    else:
        assert program.__getstate__() == packed
