"""A pipeline's counts and latencies."""

cimport cython
from libc.stdint cimport uint64_t
from libcpp.vector cimport vector

cdef enum:
    LATENCY_SAMPLES = 4096
    BOUNDS = 22

# The histograms' upper bounds in nanoseconds: 1, 2.5 and 5 times each power of ten, from 10 µs to 100 s.
cdef uint64_t[BOUNDS] upper_bounds = [
    step * 10**power for power in range(3, 11) for step in (10, 25, 50)][:BOUNDS]


cdef struct Counts:
    uint64_t requests, completed, failed, cancelled, timed_out, rejected, rows, padded_rows


cdef struct Latency:
    uint64_t number  # of the request among those completed, from 1; 0: there is none
    uint64_t arrived, started, ended


cdef struct Histogram:
    uint64_t[BOUNDS + 1] counts
    double nanoseconds


cdef inline void observe(Histogram* histogram, uint64_t nanoseconds) noexcept:
    cdef size_t index = 0
    while index < BOUNDS and nanoseconds > upper_bounds[index]:
        index += 1
    histogram.counts[index] += 1
    histogram.nanoseconds += nanoseconds


cdef dict describe_histogram(Histogram histogram):
    cdef uint64_t total = 0
    cdef size_t index
    buckets = {}
    for index in range(BOUNDS):
        total += histogram.counts[index]
        buckets[upper_bounds[index] / 1e9] = total
    return {"buckets": buckets, "sum": histogram.nanoseconds / 1e9, "count": total + histogram.counts[BOUNDS]}


@cython.final
cdef class Statistics:
    cdef Counts counts
    # It is filed later, because after a long wait the tables have left the processor's caches.
    cdef Latency latest
    cdef vector[uint64_t] batches  # by bucket
    cdef vector[uint64_t] latencies
    cdef Histogram queue, device, total

    def __cinit__(self, size_t buckets):
        self.batches.resize(buckets)
        self.latencies.resize(LATENCY_SAMPLES)

    cdef inline void add_batch(self, size_t choice, size_t rows, size_t bucket) noexcept:
        self.file_latest()
        self.batches[choice] += 1
        self.counts.rows += rows
        self.counts.padded_rows += bucket - rows

    cdef inline void add_latency(self, Request request, uint64_t now) noexcept:
        """For a request that is about to be counted as completed."""
        self.file_latest()
        self.latest.number, self.latest.ended = self.counts.completed + 1, now
        self.latest.arrived, self.latest.started = request.arrived, request.started

    cdef inline void file_latest(self) noexcept:
        cdef Latency* latest = &self.latest
        if not latest.number:
            return
        self.latencies[(latest.number - 1) % LATENCY_SAMPLES] = latest.ended - latest.arrived
        observe(&self.queue, latest.started - latest.arrived)
        observe(&self.device, latest.ended - latest.started)
        observe(&self.total, latest.ended - latest.arrived)
        latest.number = 0

    cdef tuple snapshot(self, Py_ssize_t queued, Py_ssize_t in_flight):
        self.file_latest()
        # All is copied before any object is made, as that could let another thread in.
        cdef Counts counts = self.counts
        cdef Histogram queue = self.queue, device = self.device, total = self.total
        cdef vector[uint64_t] batches = self.batches, latencies = self.latencies
        latencies.resize(min(counts.completed, <uint64_t>LATENCY_SAMPLES))
        histograms = {
            "queue": describe_histogram(queue), "device": describe_histogram(device),
            "total": describe_histogram(total),
        }
        return {**<dict>counts, "queued": queued, "in_flight": in_flight}, batches, latencies, histograms
