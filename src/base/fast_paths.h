// What the hot paths need inline, and Cython cannot express.
#pragma once

#include <Python.h>
#include <pthread.h>

// Marks a branch as rare, so that the compiler lays out the usual path with no jump. Left to itself, it takes
// any `is None` to be false.
__attribute__((cold, noinline)) inline void rt_cold_path() { asm(""); }

inline unsigned long rt_current_thread_id() {
#ifdef __x86_64__
    unsigned long self;
    asm("mov %%fs:0, %0" : "=r"(self));
    return self;
#else
    return pthread_self();
#endif
}

// Reads a Python int of one digit without a call, which is most sizes and counts.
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

// A short backend call, which keeps the GIL unless that could deadlock or hold up other threads.
template <class Device, class Slot, class... Arguments>
inline int rt_call_backend(Device* device, Slot slot, Arguments... arguments) {
    if (__builtin_expect(!*device->gil_hazards, 1)) return slot(device->native, arguments...);
    PyThreadState* const thread = PyEval_SaveThread();
    const int status = slot(device->native, arguments...);
    PyEval_RestoreThread(thread);
    return status;
}

// Calls an unbound method. If that is a C function with no arguments, it saves the interpreter's layers.
inline PyObject* rt_call_unbound(PyObject* method, PyObject* self) {
    if (Py_IS_TYPE(method, &PyMethodDescr_Type)) {
        const PyMethodDef* definition = reinterpret_cast<PyMethodDescrObject*>(method)->d_method;
        if (definition->ml_flags == METH_NOARGS && PyObject_TypeCheck(self, PyDescr_TYPE(method))) return definition->ml_meth(self, nullptr);
    }
    return PyObject_CallOneArg(method, self);
}
