"""Many copies as one operation: `copy_many` and `copy_rows`."""

cimport cython
from libc.stdint cimport uint32_t, uint64_t
from libcpp.algorithm cimport sort
from libcpp.pair cimport pair
from libcpp.vector cimport vector

from rtcore._native._backend cimport (
    RT_HOST_DEVICE, RT_NOT_SUPPORTED, RT_OK, RT_SOURCE_PAGEABLE, RT_TARGET_PAGEABLE,
)
from rtcore._native._base cimport (
    DeviceCore, KeepAlive, Operation, StreamCore, Timeline, begin_operation, drop_owner, end_operation,
    timeline_of,
)
from rtcore._native._memory cimport to_axis, to_element_index
from rtcore._native._interop cimport FOR_COPY, WRITES, Importer, is_tensor_with_table, new_importer

from collections.abc import Iterable

from numpy import ndarray

from rtcore._errors import ClosedError, UnsupportedError

cdef enum:
    MAX_RUNS = 1 << 20

ctypedef pair[uint64_t, uint64_t] Interval


@cython.final
@cython.no_gc
cdef class CopyBatch:
    """Runs of bytes, each at an offset from one of its operands. A pool may move those until it is queued."""

    cdef Timeline timeline
    cdef list operands  # targets at even places, each followed by its source
    cdef vector[Route] routes  # for each of those pairs
    cdef vector[uint32_t] pairs
    cdef vector[uint64_t] target_offsets, source_offsets, sizes, targets, sources
    cdef uint32_t flags
    cdef uint64_t nbytes

    def __cinit__(self, StreamCore stream not None):
        self.timeline, self.operands = timeline_of(stream), []

    cdef int add_operands(self, Operand target, Operand source) except -1:
        cdef DeviceCore device = self.timeline.device, holder
        if not source.direct:
            raise ValueError("the source must be in native byte order, and have no negative stride")
        for holder in (target.device_holding(), source.device_holding()):
            if holder is not None and holder.backend is not device.backend:
                raise UnsupportedError(f"A stream of {device.label} cannot reach memory of {holder.label}.")
        self.routes.push_back(route_for(device, target, source))
        self.flags |= target.reach_from(device, True) | source.reach_from(device, False)
        self.operands += (target, source)
        return 0

    cdef int reserve(self, object count) except -1:
        if self.sizes.size() + count > MAX_RUNS:
            raise ValueError(
                f"one operation copies at most {<int>MAX_RUNS} contiguous pieces. "
                "Use copy() for finely strided "
                "views."
            )
        return 0

    cdef int add_runs(self, Runs* runs, uint64_t target, uint64_t source) except -1:
        """At these offsets from the latest operands."""
        cdef Cursor cursor
        runs.layout.target, runs.layout.source = target, source
        first_run(runs, &cursor)
        while True:
            self.pairs.push_back(self.routes.size() - 1)
            self.target_offsets.push_back(cursor.target)
            self.source_offsets.push_back(cursor.source)
            self.sizes.push_back(runs.layout.run_bytes)
            self.nbytes += runs.layout.run_bytes
            if not next_run(runs, &cursor):
                return 0

    cdef int find_addresses(self) except -1:
        cdef vector[uint64_t] starts
        cdef size_t run
        for operand in self.operands:
            starts.push_back((<Operand>operand).address())
        self.targets.resize(self.sizes.size())
        self.sources.resize(self.sizes.size())
        for run in range(self.sizes.size()):
            self.targets[run] = starts[2 * self.pairs[run]] + self.target_offsets[run]
            self.sources[run] = starts[2 * self.pairs[run] + 1] + self.source_offsets[run]
        return 0

    cdef int check_apart(self) except -1:
        cdef vector[Interval] written, read
        cdef size_t run, next_written = 0
        self.find_addresses()
        for run in range(self.sizes.size()):
            written.push_back(Interval(self.targets[run], self.targets[run] + self.sizes[run]))
            read.push_back(Interval(self.sources[run], self.sources[run] + self.sizes[run]))
        sort(written.begin(), written.end())
        sort(read.begin(), read.end())
        for run in range(1, written.size()):
            if written[run].first < written[run - 1].second:
                raise ValueError("two destinations overlap, and the copies have no order among themselves")
        for run in range(read.size()):
            while next_written < written.size() and written[next_written].second <= read[run].first:
                next_written += 1
            if next_written < written.size() and written[next_written].first < read[run].second:
                raise ValueError(
                    "a source overlaps a destination, and the copies have no order among themselves")
        return 0

    def queue(self) -> None:
        cdef Timeline timeline = self.timeline
        cdef DeviceCore device = timeline.device
        cdef int status = RT_OK
        device.check_usable()
        if self.flags & (RT_TARGET_PAGEABLE | RT_SOURCE_PAGEABLE) and not device.traits & RT_HOST_DEVICE:
            if not timeline.capturing():
                wait_for_stream(timeline)  # as for a single copy
        cdef KeepAlive arrays = keep_host_arrays(device, self.operands)
        try:
            pinned = pinned_parts(device, self.operands)
            begin_operation(timeline)
            try:
                self.find_addresses()
                use_operands(timeline, self.operands, arrays, pinned)
                if not self.sizes.empty():
                    with nogil:
                        status = self.queue_runs(timeline.native)
            finally:
                end_operation(timeline, status, "queue copies")
        finally:
            if arrays is not None:
                drop_owner(arrays)

    cdef int queue_runs(self, void* stream) except? -1 nogil:
        cdef size_t run
        cdef int status = self.routes[0].table.copy_batch(
            self.routes[0].device, stream, self.targets.data(), self.sources.data(), self.sizes.data(),
            self.sizes.size(), self.flags,
        )
        if status != RT_NOT_SUPPORTED:
            return status
        for run in range(self.sizes.size()):
            status = copy_run(
                &self.routes[self.pairs[run]], stream, self.targets[run], self.sources[run], self.sizes[run])
            if status != RT_OK:
                break
        return status


cdef int submit_batch(
    StreamCore stream, CopyBatch batch, Importer importer, str name, object pairs,
) except -1:
    """`pairs` are views of what is copied, and are needed only for a record."""
    cdef bint queued = False
    batch.check_apart()
    try:
        importer.wait_for_producers()
        if wants_record(stream):
            perform_work(describe_batch(stream, batch, name, pairs))
        else:
            batch.queue()
        queued = True
    finally:
        importer.finish(queued)
    return 0


cdef Operation describe_batch(StreamCore stream, CopyBatch batch, str name, object pairs):
    accesses = []
    for target, source in pairs:
        accesses += (
            describe_access(target, True, "a destination"), describe_access(source, False, "a source"))
    return Operation(
        "work", f"Stream.{name}", batch.queue, stream=stream, label="copy", node="memcpy", accesses=accesses,
        details=lambda: {"bytes": batch.nbytes, "pieces": batch.sizes.size()},
    )


cdef int copy_many(StreamCore stream, object pairs) except -1:
    cdef CopyBatch batch = CopyBatch(stream)
    cdef Importer importer = new_importer(stream)
    cdef Operand target, source
    cdef Runs runs
    if not isinstance(pairs, Iterable) or hasattr(pairs, "dtype"):
        raise TypeError(f"copy_many takes a list of (dst, src) pairs, not {type(pairs).__name__}")
    imported = []
    for each in pairs:
        try:
            if not isinstance(each, (tuple, list)) or len(each) != 2:
                raise TypeError(f"expected (dst, src), not this {type(each).__name__}")
            if len(imported) == MAX_RUNS:
                raise ValueError(f"one operation takes at most {<int>MAX_RUNS} pairs")
            to, start = importer.take(each[0], FOR_COPY | WRITES), importer.take(each[1], FOR_COPY)
            target, source = Operand(to, True), Operand(start, False)
            check_shapes(target, source)
            batch.add_operands(target, source)
            if target.size:
                plan_copy(&runs, target, source)
                batch.reserve(count_runs(&runs))
                batch.add_runs(&runs, 0, 0)
        except (TypeError, ValueError, BufferError, ClosedError, UnsupportedError) as error:
            error.add_note(f"That is pair {len(imported)} of copy_many, counted from 0. Nothing was queued.")
            raise
        imported.append((to, start))
    return submit_batch(stream, batch, importer, "copy_many", imported)


cdef list to_rows(object rows, object extent, str what):
    if (isinstance(rows, ndarray) or (is_tensor_with_table(rows) and rows.is_cpu)) and rows.ndim == 1:
        rows = rows.tolist()
    if not isinstance(rows, (list, tuple, range)):
        raise TypeError(
            f"{what} must be a list, a range or a 1-D array of host integers, not {type(rows).__name__}")
    if rows[MAX_RUNS:MAX_RUNS + 1]:
        raise ValueError(f"{what} may have at most {<int>MAX_RUNS} indices")
    rows = [to_element_index(row, f"each of {what}") if type(row) is not int else row for row in rows]
    for row in rows:
        # A negative one is refused, as block tables use -1 for a block that is missing.
        if not 0 <= row < extent:
            raise IndexError(f"{what} has index {row}, and there are {extent} rows")
    return rows


def _row_pairs(
    target, list target_rows, Py_ssize_t target_axis, source, list source_rows, Py_ssize_t source_axis,
):
    for to, start in zip(target_rows, source_rows):
        yield row_of(target, to, target_axis), row_of(source, start, source_axis)


cdef object row_of(object array, object row, Py_ssize_t axis):
    return array[(slice(None),) * axis + (row, ...)]


cdef tuple without(tuple values, Py_ssize_t axis):
    return values[:axis] + values[axis + 1:]


cdef int copy_rows(
    StreamCore stream, object dst, object dst_rows, object src, object src_rows, object axis,
) except -1:
    cdef CopyBatch batch = CopyBatch(stream)
    cdef Importer importer = new_importer(stream)
    cdef Runs runs
    cdef Operand target = Operand(importer.take(dst, FOR_COPY | WRITES), True)
    cdef Operand source = Operand(importer.take(src, FOR_COPY), False)
    dst, src = target.buffer or target.array, source.buffer or source.array
    cdef Py_ssize_t dst_axis = to_axis(axis, len(dst.shape)), src_axis = to_axis(axis, len(src.shape))
    shape = without(dst.shape, dst_axis)
    check_match(target.element, 0, source.element, 0)
    if shape != without(src.shape, src_axis) or target.element.size != source.element.size:
        raise ValueError(
            f"cannot copy rows of {src.dtype}{list(without(src.shape, src_axis))} into rows of "
            f"{dst.dtype}{list(shape)}"
        )
    dst_rows = to_rows(dst_rows, dst.shape[dst_axis], "dst_rows")
    src_rows = to_rows(src_rows, src.shape[src_axis], "src_rows")
    if len(dst_rows) != len(src_rows):
        raise ValueError(f"dst_rows has {len(dst_rows)} indices, and src_rows has {len(src_rows)}")
    batch.add_operands(target, source)
    dst_strides, src_strides = target.strides or dst.strides, source.strides or src.strides
    if target.size and source.size:
        plan_runs(
            &runs, shape, target.element.size, without(dst_strides, dst_axis), without(src_strides, src_axis))
        batch.reserve(count_runs(&runs) * len(dst_rows))
        for to, start in zip(dst_rows, src_rows):
            batch.add_runs(&runs, to * dst_strides[dst_axis], start * src_strides[src_axis])
    pairs = _row_pairs(dst, dst_rows, dst_axis, src, src_rows, src_axis)
    return submit_batch(stream, batch, importer, "copy_rows", pairs)
