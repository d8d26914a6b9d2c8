"""Compiling, serialising and loading."""

import pickle

import numpy as np
import pytest
from pjrt.support import (
    ADD_AND_SUBTRACT,
    MATRIX,
    VECTOR,
    all_reduce,
    custom_call,
    doubling,
    layout,
    ramp,
    tensor,
    to_bytecode,
    unary,
)

import rtcore as rt
from conformance.support import run_python
from rtcore import pjrt
from rtcore.pjrt import _stored

PERMUTATION = unary(
    VECTOR,
    '%y = "stablehlo.collective_permute"(%x) '
    "{source_target_pairs = dense<[[0, 1], [1, 0]]> : tensor<2x2xi64>}"
    f" : ({VECTOR}) -> {VECTOR}",
)
INFEED = unary(
    VECTOR,
    "%token = stablehlo.create_token : !stablehlo.token\n"
    f'%y, %after = "stablehlo.infeed"(%token) : (!stablehlo.token) -> ({VECTOR}, !stablehlo.token)',
)


def test_text_bytecode_and_files_compile(client, tmp_path):
    text, bytecode = f"// café ((( stablehlo.infeed\n{doubling()}", to_bytecode(doubling())
    files = {
        "Windows é.mlir": text.replace("\n", "\r\n").encode("utf-8-sig"),
        "redirected.mlir": text.encode("utf-16"),
        "wide.mlir": text.encode("utf-32"),
        "program.mlirbc": bytecode,
    }
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    for source in (text, bytecode, memoryview(bytecode), *(tmp_path / name for name in files)):
        program = client.compile(source)
        assert (program.num_outputs, program.num_replicas) == (1, 1)
        assert program(client.upload(ramp(4)))[0].numpy().tolist() == [0, 2, 4, 6]
    assert repr(program) == "<rtcore.pjrt.Executable (float32[4]) -> (float32[4])>"


def test_a_plugin_error_has_its_code_and_message_and_pickles(client):
    with pytest.raises(
        pjrt.PjrtError, match=r"(?s)2:\d+: error.*stablehlo.frobnicate.*does not parse"
    ) as caught:
        client.compile(unary(VECTOR, f"%y = stablehlo.frobnicate %x : {VECTOR}"))
    for error in (caught.value, pickle.loads(pickle.dumps(caught.value))):
        assert isinstance(error, rt.CompileError)
        assert (error.code, error.name, error.call, error.fatal) == (
            2,
            "UNKNOWN",
            "PJRT_Client_Compile",
            False,
        )
        assert "frobnicate" in error.log
        assert str(error) == str(caught.value)


@pytest.mark.parametrize(
    ("program", "cause"),
    [
        ("", "empty"),
        (bytes(range(256)), "does not parse"),
        (b"ML\xefR", "does not parse"),
        ("model.mlir", "pass a pathlib.Path"),
        ("my models/latest (2)", "pass a pathlib.Path"),
        ("HloModule m\nENTRY e { ROOT p = f32[4] parameter(0) }", "is HLO"),
        (b"\x28\0\0\0 a table, then ML\xefR", r"not serialize\(\)"),
        (custom_call("lapack_sgetrf_ffi"), "JAX's own linear algebra"),
        ("module {}", "`main` function"),
        (unary("tensor<?xf32>"), "dynamism"),
        (unary("tensor<4xi7>"), "Invalid element type"),
        (custom_call("unheard_of"), "(?s)unheard_of.*register_custom_call"),
        ("module {" * 100_000, "nest more than 200"),
        # Each of these ends the process that reads it.
        (f"func.func private @main(%x: {VECTOR}) -> {VECTOR}", "crashes the plugin"),
        (unary(VECTOR, f"%y = func.call @main(%x) : ({VECTOR}) -> {VECTOR}"), "crashes the plugin"),
        (unary("tensor<4000000000000x4000000000000xf32>"), "overflow in static extent"),
    ],
    ids=range(16),
)
def test_a_bad_program_is_refused(client, program, cause):
    with pytest.raises(pjrt.PjrtError, match=cause) as caught:
        client.compile(program)
    assert isinstance(caught.value, rt.CompileError)


@pytest.mark.parametrize(
    ("program", "cause"),
    [
        (unary(f"tuple<{VECTOR}>"), "argument 0 is a tuple"),
        (unary("!stablehlo.token"), "argument 0 is a token"),
        (unary("tensor<4xi4>"), "less than a byte"),
        (unary("tensor<?xf32, #stablehlo.bounds<4>>"), "dynamic shape"),
        (INFEED, "infeed"),
    ],
    ids=range(5),
)
def test_a_program_that_could_not_be_called_is_refused(client, program, cause):
    with pytest.raises(rt.UnsupportedError, match=cause):
        client.compile(program)


def test_what_is_no_program_is_refused(client, tmp_path):
    with pytest.raises(TypeError, match="not int"):
        client.compile(4)
    with pytest.raises(FileNotFoundError):
        client.compile(tmp_path / "absent.mlir")


def test_bytecode_that_is_too_new_says_so(client):
    composite = f'%y = stablehlo.composite "my.op" %x {{decomposition = @inner}} : ({VECTOR}) -> {VECTOR}'
    text = unary(VECTOR, composite) + doubling().replace("@main", "private @inner")
    assert client.compile(to_bytecode(text)).num_outputs == 1
    newer = to_bytecode(text, None)
    with pytest.raises(
        pjrt.PjrtError, match=r"StableHLO 1\.\d+\.\d+, too new .* reads StableHLO up to 1\.13\.3"
    ):
        client.compile(newer)


def test_new_bytecode_is_not_blamed_for_another_fault(client):
    with pytest.raises(pjrt.PjrtError, match=r"Register each custom call [^\n]*$"):
        client.compile(to_bytecode(custom_call("unheard_of"), None))


def test_bytecode_is_validated_like_text(client):
    with pytest.raises(rt.CompileError, match="crashes the plugin"):
        client.compile(to_bytecode(unary(VECTOR, f"%y = func.call @main(%x) : ({VECTOR}) -> {VECTOR}")))
    with pytest.raises(rt.UnsupportedError, match="infeed"):
        client.compile(to_bytecode(INFEED))


def test_truncated_bytecode_is_refused(client):
    bytecode = to_bytecode(doubling())
    for size in range(10, len(bytecode), len(bytecode) // 5):
        with pytest.raises(rt.CompileError):
            client.compile(bytecode[:size])


@pytest.mark.parametrize(
    ("count", "error"),
    [
        (0, ValueError),
        (-1, ValueError),
        (5, ValueError),
        (2**70, ValueError),
        (2.0, TypeError),
        (True, TypeError),
    ],
)
def test_a_bad_number_of_replicas_is_refused(client, count, error):
    with pytest.raises(error, match="num_replicas must be"):
        client.compile(doubling(), num_replicas=count)


def test_a_collective_is_not_run_on_too_few_replicas(client):
    four = all_reduce([0, 1, 2, 3])
    for program, count in (
        (four, 1),
        (four, 2),
        (PERMUTATION, 1),
        (to_bytecode(four), 1),
        (to_bytecode(PERMUTATION), 1),
    ):
        with pytest.raises(ValueError, match=f"but num_replicas is {count}"):
            client.compile(program, num_replicas=count)
    with pytest.raises(rt.CompileError, match="should contain 2 replicas, but found 4"):
        client.compile(to_bytecode(four), num_replicas=2)
    assert client.compile(all_reduce([0]))(client.upload(ramp(4)))[0].numpy().tolist() == [0, 1, 2, 3]


EVERY_REPLICA = "replica_groups = dense<> : tensor<0x0xi64>"
SUM = """({ ^bb0(%a: tensor<f32>, %b: tensor<f32>):
  %sum = "stablehlo.add"(%a, %b) : (tensor<f32>, tensor<f32>) -> tensor<f32>
  stablehlo.return %sum : tensor<f32> })"""


@pytest.mark.parametrize(
    ("name", "body", "attributes", "expected"),
    [
        ("all_gather", "", "all_gather_dim = 0", [0, 1, 2, 3] * 4),
        ("reduce_scatter", SUM, "scatter_dimension = 0", [12]),
    ],
    ids=range(2),
)
def test_a_collective_that_names_no_groups_needs_the_replicas_of_its_shapes(
    client, name, body, attributes, expected
):
    """On one replica, the plugin leaves most of a gather's result unwritten."""
    result = tensor([len(expected)])
    text = f"""func.func @main(%x: {VECTOR}) -> {result} {{
      %y = "stablehlo.{name}"(%x) {body} {{{attributes}, {EVERY_REPLICA}}} : ({VECTOR}) -> {result}
      return %y : {result} }}"""
    for count in (1, 2):
        with pytest.raises(ValueError, match=f"written for 4 replicas, but num_replicas is {count}"):
            client.compile(text, num_replicas=count)
    program = client.compile(text, num_replicas=4)
    results = program.replicated([[client.upload(ramp(4), device)] for device in program.devices])
    assert results[3][0].numpy().tolist() == expected


def test_replica_groups_may_have_unequal_sizes(client):
    program = client.compile(all_reduce([0, 1, 2], [3, -1, -1]), num_replicas=4)
    results = program.replicated([[client.upload(ramp(4), device)] for device in program.devices])
    assert [result.numpy()[1] for (result,) in results] == [3, 3, 3, 1]


def test_the_words_in_a_string_are_not_operations(client):
    where = 'loc("stablehlo.infeed"("mhlo.num_replicas = 9 // my_hlo.outfeed.py":1:1))'
    assert client.compile(unary(VECTOR, f"%y = stablehlo.add %x, %x : {VECTOR} {where}")).num_outputs == 1


def test_mistakes_in_exporting_from_jax_are_named(client):
    jax = pytest.importorskip("jax")
    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("rows, 4"), "float32")
    exported = jax.export.export(jax.jit(lambda x: x * 2), platforms=["cpu"])(rows)
    with pytest.raises(TypeError, match=r"pass its mlir_module\(\)"):
        client.compile(exported)
    with pytest.raises(rt.CompileError, match="Export it with fixed dimensions"):
        client.compile(exported.mlir_module())


@pytest.fixture(scope="module")
def serialized(client):
    return client.compile(ADD_AND_SUBTRACT).serialize()


def test_an_executable_loads_in_another_process_and_still_checks(serialized, tmp_path):
    (tmp_path / "saved").write_bytes(serialized)
    source = """
        import pathlib, sys, numpy as np
        from rtcore import pjrt
        client = pjrt.Client(cpu_device_count=2)
        program, device = client.load(pathlib.Path(sys.argv[1])), client.devices[1]
        fills = [(5, "f4"), (3, "f4"), (3, "i4")]
        a, b, c = (client.upload(np.full((2, 3), *fill), device) for fill in fills)
        print([int(result.numpy()[1, 2]) for result in program(a, b, device=device)])
        try:
            program(a, c, device=device)
        except TypeError as error:
            print(error)
        """
    assert run_python(source, tmp_path / "saved").stdout.splitlines() == [
        "[8, 2]",
        "argument 1 has dtype int32, but the program takes float32",
    ]


def test_loading_keeps_replicas_and_layouts(client):
    saved = client.compile(all_reduce([0, 1, 2, 3]), num_replicas=4).serialize()
    program = client.load(client.load(saved).serialize())
    results = program.replicated([[client.upload(ramp(4), device)] for device in program.devices])
    assert [result.numpy().tolist() for (result,) in results] == [[0, 4, 8, 12]] * 4
    with pytest.raises(ValueError, match="4 replicas, but the client has 2"):
        pjrt.Client(cpu_device_count=2).load(saved)
    columns = layout([0, 1])
    program = client.load(client.compile(doubling(MATRIX, takes=columns, gives=columns)).serialize())
    np.testing.assert_array_equal(program(client.upload(ramp(2, 3)))[0].numpy(), 2 * ramp(2, 3))


def test_a_damaged_executable_never_reaches_the_plugin(client, serialized):
    for position in range(0, len(serialized), 37):
        flipped = bytearray(serialized)
        flipped[position] ^= 1
        for data in (flipped, serialized[:position]):
            with pytest.raises(pjrt.PjrtError, match=r"damaged|not from Executable\.serialize"):
                client.load(data)
    with pytest.raises(pjrt.PjrtError, match="format version 2"):
        client.load(serialized[:8] + b"\2" + serialized[9:])
    with pytest.raises(pjrt.PjrtError, match=r"client\.load"):
        client.compile(serialized)
    with pytest.raises(TypeError, match="bytes or a path"):
        client.load(None)


def test_a_saved_executable_is_named_by_a_string_too(client, serialized, tmp_path):
    (tmp_path / "saved é").write_bytes(serialized)
    assert client.load(str(tmp_path / "saved é")).num_outputs == 2


def test_an_executable_of_another_plugin_or_processor_is_refused(client, serialized, relay):
    with pytest.raises(pjrt.PjrtError, match=r"compiled for .* API 0\.81 .* this is .* API 0\.90"):
        pjrt.Client(relay(version=(0, 90)).path).load(serialized)
    description, code = _stored.unpack(serialized)
    with pytest.raises(pjrt.PjrtError, match="avx9000, which this one lacks"):
        client.load(_stored.pack(description | {"features": ["avx9000"]}, code))
