// The little of NumPy's C interface that requests use. NumPy 1 and 2 lay it out alike, so the build needs no
// NumPy. It saves a quarter of a request's host time over np.empty and the buffer protocol.
#pragma once

#include <Python.h>

// How every array begins.
struct rt_ndarray {
    PyObject_HEAD
    char* data;
    int ndim;
    Py_ssize_t* shape;
    Py_ssize_t* strides;
    PyObject* base;
    PyObject* dtype;
    int flags;
};

enum { RT_NDARRAY_C_CONTIGUOUS = 1, RT_NUMPY_NEWEST_ABI = 0x02000000 };

// `api` is the table in NumPy's _ARRAY_API capsule.
static inline unsigned rt_numpy_abi(void** api) { return reinterpret_cast<unsigned (*)()>(api[0])(); }

// np.empty(shape, dtype)
static inline PyObject* rt_numpy_empty(void** api, PyObject* dtype, int ndim, const Py_ssize_t* shape) {
    enum { ARRAY_TYPE = 2, NEW_FROM_DESCR = 94 };
    using New = PyObject* (*)(void*, PyObject*, int, const Py_ssize_t*, const Py_ssize_t*, void*, int, PyObject*);
    Py_INCREF(dtype);  // the call takes a reference
    return reinterpret_cast<New>(api[NEW_FROM_DESCR])(api[ARRAY_TYPE], dtype, ndim, shape, NULL, NULL, 0, NULL);
}
