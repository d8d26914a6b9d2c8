// Reads a Python int of one digit without a call, which is most sizes and counts.
#pragma once

#include <Python.h>

inline bool rt_read_small_int(PyObject* value, long long* into) {
    if (!PyLong_CheckExact(value)) return false;
    const auto* number = reinterpret_cast<PyLongObject*>(value);
#if PY_VERSION_HEX >= 0x030C0000
    if (!PyUnstable_Long_IsCompact(number)) return false;
    *into = PyUnstable_Long_CompactValue(number);
#else
    const Py_ssize_t sign = Py_SIZE(value);
    if (sign < -1 || sign > 1) return false;
    *into = sign ? sign * static_cast<long long>(number->ob_digit[0]) : 0;
#endif
    return true;
}
