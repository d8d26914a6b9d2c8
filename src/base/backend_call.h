// A short backend call, which keeps the GIL unless that could deadlock or hold up other threads.
#pragma once

#include <Python.h>

template <class Device, class Slot, class... Arguments>
inline int rt_call_backend(Device* device, Slot slot, Arguments... arguments) {
    if (__builtin_expect(!*device->gil_hazards, 1)) return slot(device->native, arguments...);
    PyThreadState* const thread = PyEval_SaveThread();
    const int status = slot(device->native, arguments...);
    PyEval_RestoreThread(thread);
    return status;
}
