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
    cdef vector[uint64_t] batches  # by bucket
    cdef vector[uint64_t] latencies
    cdef Histogram queue, device, total

    def __cinit__(self, size_t buckets):
        self.batches.resize(buckets)
        self.latencies.resize(LATENCY_SAMPLES)

    cdef inline void add_batch(self, size_t choice, size_t rows, size_t bucket) noexcept:
        self.batches[choice] += 1
        self.counts.rows += rows
        self.counts.padded_rows += bucket - rows

    cdef inline void add_latency(self, Request request, uint64_t now) noexcept:
        """For a request that is about to be counted as completed."""
        self.latencies[self.counts.completed % LATENCY_SAMPLES] = now - request.arrived
        observe(&self.queue, request.started - request.arrived)
        observe(&self.device, now - request.started)
        observe(&self.total, now - request.arrived)

    cdef tuple snapshot(self, Py_ssize_t queued, Py_ssize_t in_flight):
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
