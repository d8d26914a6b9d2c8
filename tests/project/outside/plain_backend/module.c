/* The loader that the entry point names. */
#include <Python.h>
#include <rtcore/backend.h>

extern rt_backend plain_table;

static PyObject* load(PyObject* module, PyObject* unused) {
    return PyCapsule_New(&plain_table, RT_BACKEND_CAPSULE, NULL);
}

static PyMethodDef methods[] = {{"load", load, METH_NOARGS, "The backend's table."}, {NULL}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "plain_backend", NULL, 0, methods};

PyMODINIT_FUNC PyInit_plain_backend(void) { return PyModuleDef_Init(&definition); }
