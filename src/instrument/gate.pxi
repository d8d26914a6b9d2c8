"""Holds a stream still while a benchmark queues a sample, so that its device time leaves out Python.

The gate is a host function that needs no GIL. It has its own timer, so it opens even when the thread
that should open it is stuck behind it, inside the driver or holding the GIL.
"""

cimport cython
from libcpp.memory cimport make_shared, shared_ptr

from rtcore._native._backend cimport RT_OK
from rtcore._native._base cimport Timeline, begin_operation, end_operation, process
from rtcore._native._rt cimport Stream

from rtcore._errors import CaptureError

cdef extern from * nogil:
    """
    #include <atomic>
    #include <chrono>
    #include <condition_variable>
    #include <memory>
    #include <mutex>

    #include "yielding.h"

    struct rt_gate {
        using Seconds = std::chrono::duration<double>;

        double timeout = 0;
        std::atomic<bool> reached{false}, opened{false}, escaped{false};
        std::mutex mutex;
        std::condition_variable changed;

        void set(std::atomic<bool>& flag) {
            {
                std::lock_guard<std::mutex> lock(mutex);
                flag = true;
            }
            changed.notify_all();
        }

        bool await(const std::atomic<bool>& flag, double seconds) {
            // A thread that has slept may wake on another core, with other caches.
            const uint64_t stop = rtcore::now_ns() + 100000;
            for (uint64_t now; !flag && (now = rtcore::now_ns()) < stop && rtcore::try_yield(now);) {}
            if (flag) return true;
            std::unique_lock<std::mutex> lock(mutex);
            return changed.wait_for(lock, Seconds(seconds), [&] { return flag.load(); });
        }

        void open() { set(opened); }
        bool await_stream(double seconds) { return await(reached, seconds); }
        bool has_escaped() const { return escaped; }
    };

    // The stream has its own reference, as it may get here after the Python object has gone.
    static void rt_gate_stall(void* reference) noexcept {
        using Reference = std::shared_ptr<rt_gate>;
        const std::unique_ptr<Reference> owned(static_cast<Reference*>(reference));
        rt_gate& gate = **owned;
        gate.set(gate.reached);
        if (!gate.await(gate.opened, gate.timeout)) gate.escaped = true;
    }
    """
    cppclass rt_gate:
        double timeout
        void open()
        bint await_stream(double seconds)
        bint has_escaped()

    void rt_gate_stall(void* reference) noexcept

cdef double LONGEST_TIMEOUT = 1e6
cdef double LONGEST_LOOK = 0.02


@cython.final
cdef class Gate:
    """Stalls `stream` from here until `open()`, or for `timeout` seconds after the stream gets here."""

    cdef shared_ptr[rt_gate] state

    def __cinit__(self, Stream stream not None, double timeout):
        cdef Timeline timeline = stream.timeline()
        cdef int status = RT_OK
        cdef shared_ptr[rt_gate]* reference
        if not timeout > 0:
            raise ValueError(f"a gate's timeout must be above zero, not {timeout}")
        if timeline.runs_inline:
            raise ValueError("a stream that runs its work inline cannot be held at a gate")
        self.state = make_shared[rt_gate]()
        self.state.get().timeout = min(timeout, LONGEST_TIMEOUT)
        begin_operation(timeline)
        try:
            if timeline.capture is not None:
                raise CaptureError("A capturing stream cannot be held at a gate.")
            # After a fault the function never runs, and this small reference is lost.
            reference = new shared_ptr[rt_gate](self.state)
            with nogil:
                status = timeline.device.table.call(
                    timeline.device.native, timeline.native, rt_gate_stall, reference)
            if status != RT_OK:
                del reference
        finally:
            end_operation(timeline, status, "queue a gate")

    def __dealloc__(self):
        if self.state.get() != NULL and not process.forked:
            self.state.get().open()

    def reached(self) -> bool:
        """Whether the stream has got to the gate, after a short wait for that."""
        cdef bint reached
        with nogil:
            reached = self.state.get().await_stream(LONGEST_LOOK)
        return reached

    def open(self) -> None:
        self.state.get().open()

    @property
    def escaped(self) -> bool:
        """Whether the timer opened it. This is final once the stream has passed the gate."""
        return self.state.get().has_escaped()


def count_operations(Stream stream not None) -> int:
    """A number that grows by one with each operation queued on `stream` through rtcore."""
    return stream.timeline().submitted


def count_held_bytes(Stream stream not None) -> int:
    """The memory that only the stream's unfinished work keeps, which is bounded by making producers wait."""
    return stream.timeline().deferred_bytes
