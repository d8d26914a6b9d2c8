"""rtcore's own threads. Each sleeps until it is woken, and then runs its task.

A signal handler can raise or re-enter anywhere inside `Thread.start` and `Thread.join`. So a short-lived
thread, which runs no handlers, does the first, and a flag replaces the second.
"""

cimport cython

import _thread
import threading

from rtcore import _shortage

# A thread that is still inside the driver after this long is left behind at exit.
cdef double EXIT_GRACE_SECONDS = 1.0

cdef set started = set()
cdef object this_thread = threading.local()


@cython.final
@cython.no_gc
cdef class PostOnExit:
    """Posts when the thread that got it lets go, even if that thread never ran its function."""

    cdef sem_t* semaphore

    def __dealloc__(self):
        if self.semaphore != NULL:
            sem_post(self.semaphore)


def _call_and_report(function, list errors, PostOnExit poster):
    try:
        function()
        errors.clear()
    except Exception as error:
        errors[0] = error.with_traceback(None)


def call_uninterrupted(function) -> None:
    """Calls a short function on a thread of its own, where no signal handler runs, and waits for it."""
    cdef sem_t finished
    cdef PostOnExit poster = PostOnExit.__new__(PostOnExit)
    errors = [MemoryError("there is no memory for a new thread")]
    _thread.start_new_thread(_call_and_report, (function, errors, poster))
    sem_init(&finished, 0, 0)
    poster.semaphore = &finished
    poster = None
    with nogil:
        while sem_wait(&finished):
            pass
    sem_destroy(&finished)
    if errors:
        raise errors.pop()


@cython.final
@cython.no_gc
cdef class MarkOnExit:
    """Dies with its thread's state, when `threading` no longer lists the thread."""

    cdef Worker worker

    def __dealloc__(self):
        if self.worker is not None:
            self.worker.running = False


@cython.final
cdef class Worker:
    def __cinit__(self, str name, task, uint64_t delay_ns):
        sem_init(&self.semaphore, 0, 0)
        self.name, self.task, self.delay_ns = name, task, delay_ns

    cdef int start(self) except -1:
        if not self.started:
            # Thread.start waits for ever for a thread that gets its stack and then no more memory.
            room = 2 * _shortage.thread_bytes()
            _shortage.require(f"The thread {self.name} cannot be started", nbytes=room)
        if self.started or process.exiting:
            return 0
        self.started = self.running = True
        try:
            call_uninterrupted(self._start)
        except BaseException:
            self.started = self.running = False
            raise
        started.add(self)
        return 0

    def _start(self):
        threading.Thread(target=self._serve, name=self.name, daemon=True).start()

    cdef void wake(self) noexcept:
        if not self.woken:
            self.woken = True
            sem_post(&self.semaphore)

    cdef void stop(self) noexcept:
        self.stopped = True
        sem_post(&self.semaphore)

    cdef int join(self, Deadline* deadline) except -1:
        """Waits for a stopped thread to end, or until time is up."""
        while self.running and not expired(deadline):
            sleep_briefly(deadline)
        return 0

    def _serve(self):
        cdef MarkOnExit mark = MarkOnExit.__new__(MarkOnExit)
        mark.worker, this_thread.mark = self, mark
        while True:
            with nogil:
                sem_wait(&self.semaphore)
                if self.delay_ns and not process.exiting:
                    sleep_ns(self.delay_ns)
            self.woken = False
            if process.exiting:
                return
            if self.stopped:
                started.discard(self)
                self.task = None
                return
            process.gil_hazards += 1
            try:
                self.task()
            finally:
                process.gil_hazards -= 1


def stop_all() -> None:
    """Called at exit, once `process.exiting` is set."""
    cdef Worker worker
    cdef Deadline deadline
    start_deadline(&deadline, EXIT_GRACE_SECONDS)
    running = list(started)
    for worker in running:
        sem_post(&worker.semaphore)
    for worker in running:
        worker.join(&deadline)
    stop_pollers()
