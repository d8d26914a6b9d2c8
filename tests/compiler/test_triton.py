"""What `Program.from_triton` learns from real Triton, and what it refuses."""

import pickle
from types import SimpleNamespace

import pytest
import triton
import triton.language as tl
from triton_kernels import add, compile_for, compiled

import rtcore as rt
from rtcore._compiler.signature import TritonInfo


@triton.jit
def kinds(fixed, counts, flags, small, one, n, flag, half, pair, unused):
    tl.atomic_add(counts, n)
    tl.store(
        pair[1], tl.load(fixed) + tl.load(small).to(tl.float32) + half + pair[0] + one, flag & tl.load(flags)
    )


def kernel_of(compiled_kernel):
    [kernel] = rt.Program.from_triton(compiled_kernel)._kernel_infos
    return kernel


def changed(original, *, signature=(), asm=(), drop=(), **metadata):
    """Stands for the output of another release."""
    fields = {name: value for name, value in original.metadata._asdict().items() if name not in drop}
    source = SimpleNamespace(
        **{**vars(original.src), "signature": {**original.src.signature, **dict(signature)}}
    )
    stages = {name: text for name, text in {**original.asm, **dict(asm)}.items() if name not in drop}
    return SimpleNamespace(asm=stages, src=source, metadata=SimpleNamespace(**{**fields, **metadata}))


def test_a_program_has_the_types_promises_and_block():
    program = rt.Program.from_triton(compiled("add"))
    kernel = program._kernel("add")
    assert [(str(each), each.multiple_of) for each in kernel.parameters] == [
        ("const float*", 16),
        ("const float*", 16),
        ("float*", 16),
        ("float", 1),
        ("int32_t", 16),
    ]
    assert (kernel.block, kernel.cluster, kernel.cooperative, kernel.pdl) == ((128, 1, 1), None, False, False)
    assert kernel.triton == TritonInfo(1, ((0, 1), (0, 1)))
    assert (program.arch, program.binary) == ("sm_90a", compiled("add").asm["cubin"])
    assert program._ptx == compiled("add").asm["ptx"]
    assert kernel_of(compiled("softmax")).shared == compiled("softmax").metadata.shared > 0


def test_every_kind_of_argument_and_launch_setting():
    types = ["*kfp32", "*u32", "*i1", "*fp8e4nv", "i32", "u32", "u1", "bf16", ("i64", "*fp64"), "*bf16"]
    options = {"num_warps": 2, "num_ctas": 2, "launch_pdl": True, "launch_cooperative_grid": True}
    kernel = kernel_of(compile_for(90, kinds, types, {"one": 1}, **options))
    found = [
        (each.pointee.dtype, each.pointee.const) if each.pointee else each.dtype for each in kernel.parameters
    ]
    assert found == [
        ("float32", True),
        ("uint32", False),
        ("bool", True),
        ("float8_e4m3fn", True),
        *("uint32", "bool", "bfloat16", "int64"),
        ("float64", False),
        ("bfloat16", True),
    ]
    assert (kernel.block, kernel.cluster, kernel.cooperative, kernel.pdl) == (
        (64, 1, 1),
        (2, 1, 1),
        True,
        True,
    )
    assert kernel.triton.num_ctas == 2


def test_scratch_memory_is_counted_for_each_program():
    assert kernel_of(compiled("tiled_copy")).triton.scratch == ((256, 128), (0, 1))


def test_pipelined_loads_are_reads():
    assert "cp.async" in compiled("matmul", 80).asm["ptx"]
    assert [each.pointee.const for each in kernel_of(compiled("matmul", 80)).parameters[:3]] == [
        True,
        True,
        False,
    ]


def test_a_pickle_holds_nothing_of_triton():
    program = rt.Program.from_triton(compiled("add"))
    data = pickle.dumps(program)
    assert pickle.loads(data) == program and b"triton.compiler" not in data


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"drop": ["profile_scratch_size"], "triton_version": "9.1"},
            r"Triton 9\.1 is not laid out.*expected",
        ),
        ({"signature": {"n": "i64"}}, r"have \[8, 8, 8, 4, 4, 8, 8\] bytes, where \[8, 8, 8, 4, 8, 8, 8\]"),
        ({"num_warps": 8}, r"blocks of \(256, 1, 1\)"),
        ({"cluster_dims": [1, 2, 1]}, "clusters of"),
        ({"name": "other"}, "does not define it"),
        ({"asm": {"ttgir": "module {}"}}, "its IR has 0 parameters"),
        ({"drop": ["ptx"]}, "TRITON_STORE_BINARY_ONLY"),
        ({"target": SimpleNamespace(backend="hip")}, "compiled for hip"),
        ({"signature": {"y": "tensordesc<fp32[32, 32]>"}}, "takes y as tensordesc.*make_tensor_descriptor"),
        ({"signature": {"x": "*fp8e4b15"}}, r"takes x as \*fp8e4b15"),
    ],
)
def test_what_cannot_be_launched_correctly_is_refused(change, message):
    with pytest.raises(rt.UnsupportedError, match=message):
        rt.Program.from_triton(changed(compiled("add"), **change))


@pytest.mark.parametrize("wrong", [add, None, b""])
def test_only_a_compiled_kernel_is_taken(wrong):
    with pytest.raises(TypeError, match="takes a CompiledKernel"):
        rt.Program.from_triton(wrong)


def test_a_wrapped_kernel_is_told_how_to_get_one_configuration():
    tuned = triton.autotune([triton.Config({"BLOCK": 64})], key=["n"])(add)
    for wrong, advice in [
        (tuned, r"\.fn"),
        (triton.heuristics({})(add), r"\.fn"),
        ([compiled("add")], "choose one"),
    ]:
        with pytest.raises(TypeError, match=advice):
            rt.Program.from_triton(wrong)
