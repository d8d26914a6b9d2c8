"""The names of ml_dtypes' types work before anything has imported that package."""

import pytest

import rtcore as rt
from conformance.support import run_python


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float4_e2m1fn", "int4"])
def test_a_row_takes_the_name_in_a_new_process(name):
    assert run_python(f"import rtcore as rt; print(rt.Row(2, {name!r}, pad=1).dtype)").stdout == f"{name}\n"


def test_a_row_says_which_package_is_missing():
    source = "import sys, rtcore as rt; sys.modules['ml_dtypes'] = None; rt.Row(2, 'bfloat16')"
    assert "TypeError: dtype 'bfloat16' needs the ml_dtypes package" in run_python(source, check=False).stderr


def test_a_row_refuses_an_unknown_name():
    with pytest.raises(TypeError, match="bfloat17"):
        rt.Row(2, "bfloat17")


@pytest.mark.parametrize(
    "call",
    [
        "dev.empty(2, name)",
        "dev.zeros(2, name)",
        "dev.pinned(2, name)",
        "dev.stream().empty(2, name)",
        "dev.empty(4).view(dtype=name)",
        "dev.wrap((x := dev.empty(4)).ptr, 2, name, owner=x)",
    ],
)
def test_a_buffer_takes_the_name_in_a_new_process(call):
    source = f"import rtcore as rt; dev, name = rt.device('cpu'), 'bfloat16'; print({call}.dtype)"
    assert run_python(source).stdout == "bfloat16\n"


@pytest.mark.parametrize("name", ["float4_e2m1fn", "int4"])
def test_a_buffer_takes_the_narrowest_types_in_a_new_process(name):
    source = f"import rtcore as rt; print(rt.device('cpu').empty(2, {name!r}).dtype)"
    assert run_python(source).stdout == f"{name}\n"
