// rtcore._cpu: hands the backend's table and its thread pools to Python, as capsules.
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <utility>

#include "checking.h"
#include "table.h"
#include "thread_pool.h"

namespace {

using rtcore::cpu::ThreadPool;
using PoolPtr = std::shared_ptr<ThreadPool>;

PyObject* backend(PyObject*, PyObject*) {
    return PyCapsule_New(const_cast<rt_backend*>(rtcore::cpu::backend_table()), RT_BACKEND_CAPSULE, nullptr);
}

// Takes no lock, so it is safe in a forked child too.
void release_pool(PyObject* capsule) {
    if (auto* pool = static_cast<PoolPtr*>(PyCapsule_GetContext(capsule))) {
        (*pool)->stop();
        delete pool;
    }
}

PyObject* thread_pool(PyObject*, PyObject* argument) {
    const long threads = PyLong_AsLong(argument);
    if (threads < 1 || threads > INT32_MAX)
        return PyErr_Occurred() ? nullptr : PyErr_Format(PyExc_ValueError, "cannot run %ld threads", threads);
    try {
        auto pool = std::make_unique<PoolPtr>(std::make_shared<ThreadPool>(threads));
        PyObject* capsule = PyCapsule_New(const_cast<rt_executor*>((*pool)->executor()), RT_EXECUTOR_CAPSULE, release_pool);
        if (capsule) PyCapsule_SetContext(capsule, pool.release());
        return capsule;
    } catch (const std::bad_alloc&) {
        return PyErr_NoMemory();
    }
}

thread_local PyObject* translator = nullptr;  // borrowed from the innermost call_checked

rt_status instrument_by_translator(rtcore::cpu::Function& function) {
    const PyGILState_STATE state = PyGILState_Ensure();
    const rtcore::cpu::Program* program = function.kernel ? function.kernel->program : nullptr;
    PyObject* image = PyObject_CallFunction(translator, "y#s", program ? program->source : "",
                                            Py_ssize_t(program ? program->source_bytes : 0), function.symbol);
    if (image && PyBytes_Check(image)) {
        try {
            function.module->add_checked(function, PyBytes_AS_STRING(image), PyBytes_GET_SIZE(image));
        } catch (const std::exception& error) {
            PyErr_SetString(PyExc_MemoryError, error.what());
        }
    }
    Py_XDECREF(image);
    const rt_status status = PyErr_Occurred() ? RT_PYTHON_ERROR : RT_OK;
    PyGILState_Release(state);
    return status;
}

PyObject* call_checked(PyObject*, PyObject* arguments) {
    PyObject *given, *function;
    if (!PyArg_ParseTuple(arguments, "OO", &given, &function)) return nullptr;
    PyObject* const outer = std::exchange(translator, given);
    rtcore::cpu::instrument = instrument_by_translator;
    PyObject* const result = PyObject_CallNoArgs(function);
    if (!(translator = outer)) rtcore::cpu::instrument = nullptr;
    return result;
}

PyMethodDef functions[] = {
    {"call_checked", call_checked, METH_VARARGS,
     "Calls a function, and checks the kernels that it queues. translator(source, symbol) gives their checked code."},
    {"backend", backend, METH_NOARGS, "The capsule of this backend's table."},
    {"thread_pool", thread_pool, METH_O, "The capsule of a new executor with this many threads."},
    {},
};

PyModuleDef definition = {PyModuleDef_HEAD_INIT, "rtcore._cpu", "The CPU backend.", 0, functions, {}, {}, {}, {}};

}  // namespace

PyMODINIT_FUNC PyInit__cpu() { return PyModuleDef_Init(&definition); }
