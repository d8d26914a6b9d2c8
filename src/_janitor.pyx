"""rtcore's own threads. Each sleeps until it is rung for, and then does one chore."""

cimport cython

from rtcore._process cimport now_ns, process, sleep_ns
from rtcore._waiting cimport sem_init, sem_post, sem_wait

import threading

# A thread that is still inside the driver after this long is left behind at exit.
cdef double EXIT_GRACE_SECONDS = 1.0

cdef list started = []


@cython.final
cdef class Janitor:
    def __cinit__(self, str name, chore, uint64_t delay_ns):
        sem_init(&self.bell, 0, 0)
        self.name, self.chore, self.delay_ns = name, chore, delay_ns

    cdef int start(self) except -1:
        if self.thread is None and not process.exiting:
            self.thread = threading.Thread(target=self._serve, name=self.name, daemon=True)
            try:
                self.thread.start()
            except RuntimeError:
                self.thread = None
                raise
            started.append(self)
        return 0

    cdef void ring(self) noexcept:
        if not self.rung:
            self.rung = True
            sem_post(&self.bell)

    cdef void stop(self) noexcept:
        self.stopped = True
        sem_post(&self.bell)

    def _serve(self):
        while True:
            with nogil:
                sem_wait(&self.bell)
                if self.delay_ns and not process.exiting:
                    sleep_ns(self.delay_ns)
            self.rung = False
            if process.exiting:
                return
            if self.stopped:
                started.remove(self)
                self.chore = None
                return
            self.chore()


def stop_all() -> None:
    """Called at exit, once `process.exiting` is set."""
    cdef Janitor janitor
    cdef double deadline = now_ns() / 1e9 + EXIT_GRACE_SECONDS
    running = tuple(started)
    for janitor in running:
        sem_post(&janitor.bell)
    for janitor in running:
        janitor.thread.join(max(0.0, deadline - now_ns() / 1e9))
