"""rtcore declares the C interfaces itself. The compiler compares them with the installed headers."""

import re
import subprocess

import pytest
from pjrt.support import folder_of

from project.support import CHECKOUT
from rtcore.pjrt import _elements
from rtcore.pjrt._errors import Code

SOURCES = CHECKOUT / "src/pjrt"
STRUCT = re.compile(r"^struct (\w+) \{\n(.*?)^\};", re.MULTILINE | re.DOTALL)
FIELD = re.compile(r"(\w+)(?:\{\})?;$|\(\*(\w+)\)", re.MULTILINE)
CONSTANT = re.compile(r"^constexpr int (\w+)", re.MULTILINE)
LOOSE_PJRT_NAMES = {"bool": "PRED", "bfloat16": "BF16", "complex64": "C64", "complex128": "C128"}


def claims_about(text, namespace, prefix):
    for name in CONSTANT.findall(text):
        yield f"{namespace}::{name} == {prefix}{name}"
    for name, body in STRUCT.findall(text):
        is_function = "RT_PJRT_FUNCTION" in body
        ours, theirs = f"{namespace}::{name}", f"{prefix}{name}{'_Args' if is_function else ''}"
        fields = [plain or pointer for plain, pointer in FIELD.findall(body)]
        if "RT_PJRT_" in body:
            fields += ["struct_size", "extension_start"]
            yield f"{ours}{{}}.struct_size == {theirs}_STRUCT_SIZE"
        if is_function:
            yield f"sizeof(pjrt::Api) + sizeof(void*) * {ours}::slot == offsetof(PJRT_Api, PJRT_{name})"
        assert len(fields) >= body.count(";") - body.count("union"), name
        for field in fields:
            yield f"offsetof({ours}, {field}) == offsetof({theirs}, {field})"
            yield f"sizeof({ours}::{field}) == sizeof({theirs}::{field})"


def compiler_objections(claims, header):
    source = '#include "ffi_abi.h"\n' + "".join(f"static_assert({claim});\n" for claim in claims)
    command = [
        "g++",
        "-std=c++17",
        "-fsyntax-only",
        "-fpermissive",
        "-w",
        f"-I{SOURCES}",
        "-include",
        header,
        "-xc++",
        "-",
    ]
    return subprocess.run(command, input=source, capture_output=True, text=True).stderr


def buffer_type(numpy_name):
    short = numpy_name.replace("uint", "u").replace("int", "s").replace("float", "f").replace("_", "")
    return f"PJRT_Buffer_Type_{LOOSE_PJRT_NAMES.get(numpy_name, short.upper())}"


@pytest.fixture
def pjrt_header(plugin):
    return plugin.path.parent / "include/pjrt_c_api.h"


def test_pjrt_declarations_match_the_installed_header(pjrt_header):
    claims = list(claims_about((SOURCES / "pjrt_abi.h").read_text(), "pjrt", "PJRT_"))
    assert len(claims) > 500
    claims += [f"PJRT_Error_Code_{code.name} == {code.value}" for code in Code]
    claims += [f"{buffer_type(element.numpy)} == {element.pjrt}" for element in _elements.ELEMENTS]
    assert compiler_objections(claims, pjrt_header) == ""


def test_ffi_declarations_match_the_installed_header():
    text = (SOURCES / "ffi_abi.h").read_text().partition("namespace ffi {")[2]
    claims = list(claims_about(text, "ffi", "XLA_FFI_"))
    assert len(claims) > 70
    assert compiler_objections(claims, folder_of("jaxlib") / "include/xla/ffi/api/c_api.h") == ""


def test_a_wrong_offset_would_be_noticed(pjrt_header):
    claim = "offsetof(pjrt::Program, code) == offsetof(PJRT_Program, format)"
    assert "static assertion failed" in compiler_objections([claim], pjrt_header)
