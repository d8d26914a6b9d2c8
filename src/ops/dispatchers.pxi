"""Dispatchers that are written in Python, as the CPU backend sees them."""

cimport cython

from rtcore._native._backend cimport rt_executor, rt_task
from rtcore._native._base cimport enter_callback, leave_callback, process, to_index

import threading


@cython.final
cdef class Task:
    """A stream's work as a dispatcher sees it. It is safe to call wrongly, twice or too late."""

    cdef rt_task task
    cdef void* argument
    cdef uint32_t threads
    cdef bytearray claimed
    cdef uint64_t unclaimed, running
    cdef object finished  # a lock, released when nothing is left to claim or running

    def __call__(self, index=0, thread_id=0):
        index, thread_id = to_index(index, "index"), to_index(thread_id, "thread_id")
        if self.claimed is None or not 0 <= index < len(self.claimed):
            raise ValueError(f"index {index} is not below the task's parallelism")
        if not 0 <= thread_id < self.threads:
            raise ValueError(f"thread_id {thread_id} is not below the dispatcher's {self.threads} threads")
        cdef uint64_t part = index
        cdef uint32_t thread = thread_id
        if self.claimed[part] or not self.unclaimed:
            raise RuntimeError("this task has run already, or was cancelled when its dispatcher failed")
        if process.exiting:
            return
        self.claimed[part] = 1
        self.unclaimed -= 1
        self.running += 1
        with nogil:
            self.task(self.argument, part, thread)
        self.running -= 1
        if not (self.running or self.unclaimed):
            self.finished.release()


cdef int dispatch(
    DispatcherBridge bridge, rt_task body, void* argument, uint64_t count, bint spread,
) except -1:
    cdef Task task = Task.__new__(Task)
    task.task, task.argument, task.threads = body, argument, bridge.executor.threads
    task.claimed, task.unclaimed, task.finished = bytearray(count), count, threading.Lock()
    task.finished.acquire()
    enter_callback()
    try:
        if spread:
            bridge.dispatcher.dispatch_parallel(task, count)
        else:
            bridge.dispatcher.dispatch(task)
        bridge.dispatcher.sync()
    except BaseException as error:
        bridge.timeline.errors.add_call_error(error, 0)
        task.unclaimed = 0
    finally:
        leave_callback()
    # `argument` dies when this returns, so not even Ctrl-C may cut the wait short.
    while task.running or task.unclaimed:
        try:
            task.finished.acquire()
        except BaseException as error:
            bridge.timeline.errors.add_call_error(error, 0)
            task.unclaimed = 0
    return 0


cdef void dispatch_one(void* bridge, rt_task body, void* argument) noexcept nogil:
    cdef rt_exit_guard guard
    if not process.exiting:
        with gil:
            dispatch(<DispatcherBridge>bridge, body, argument, 1, False)
    guard.returned = True


cdef void dispatch_many(void* bridge, rt_task body, void* argument, uint64_t count) noexcept nogil:
    cdef rt_exit_guard guard
    if not process.exiting:
        with gil:
            dispatch(<DispatcherBridge>bridge, body, argument, count, True)
    guard.returned = True


@cython.final
cdef class DispatcherBridge:
    """Shows a Python dispatcher to the backend as an executor."""

    def __cinit__(self, dispatcher, uint32_t threads):
        self.dispatcher = dispatcher
        self.executor = rt_executor(<void*>self, threads, dispatch_one, dispatch_many)
