// rtcore._cpu: hands the backend's table and its thread pools to Python, as capsules.
#include <Python.h>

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

PyMethodDef functions[] = {
    {"backend", backend, METH_NOARGS, "The capsule of this backend's table."},
    {"thread_pool", thread_pool, METH_O, "The capsule of a new executor with this many threads."},
    {},
};

PyModuleDef definition = {PyModuleDef_HEAD_INIT, "rtcore._cpu", "The CPU backend.", 0, functions, {}, {}, {}, {}};

}  // namespace

PyMODINIT_FUNC PyInit__cpu() { return PyModuleDef_Init(&definition); }
