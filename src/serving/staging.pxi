"""The pinned memory that a batch passes through, with its padding and the graphs that read and write it."""

cimport cython
from libc.stdint cimport int32_t
from libc.string cimport memcpy
from libcpp.vector cimport vector

from rtcore._native._base cimport Owner, hold
from rtcore._native._memory cimport Buffer
from rtcore._native._rt cimport Executable, Stream

from rtcore._errors import ClosedError


cdef struct Move:
    char* target
    const char* source
    size_t nbytes


cdef struct Stage:
    char* start
    size_t row_bytes
    const char* pad
    size_t pad_bytes
    bint by_element  # it has a row for each element of the bucket, rather than `max_rows`
    size_t dirty     # an input holds padding from this row on


cdef inline int add_move(vector[Move]& moves, char* target, const char* source, size_t nbytes) except -1:
    """It is written in place, as copying a struct that has just been written stalls the processor."""
    moves.emplace_back()
    cdef Move* move = &moves.back()
    move.target, move.source, move.nbytes = target, source, nbytes
    return 0


cdef inline void move_all(vector[Move]& moves) noexcept nogil:
    cdef size_t index
    for index in range(moves.size()):
        memcpy(moves[index].target, moves[index].source, moves[index].nbytes)


cdef inline void pad_rows(Stage* stage, size_t used, size_t size) noexcept nogil:
    """Pads the rows from `used` to `size`, but for those that still hold padding."""
    cdef char* start = stage.start + used * stage.row_bytes
    cdef size_t total, filled = stage.pad_bytes
    if used < min(stage.dirty, size):
        total = (min(stage.dirty, size) - used) * stage.row_bytes
        memcpy(start, stage.pad, filled)
        while filled < total:
            memcpy(start + filled, start, min(filled, total - filled))
            filled *= 2
    if stage.dirty <= size:
        stage.dirty = used


cdef char* host_address(Buffer buffer) except NULL:
    return <char*>(buffer.memory().pointer + buffer.offset)


def holds_for(tuple objects not None) -> list:
    """For a capture to keep what rtcore's objects own, even once they are closed, at no cost per launch."""
    owners = [each for each in objects if isinstance(each, Owner)]
    for owner in owners:
        if (<Owner>owner).resource is None:
            raise ClosedError(f"keep names a closed {type(owner).__name__}.")
    return [hold((<Owner>owner).resource) for owner in owners if (<Owner>owner).resource is not None]


def uses_elsewhere(Buffer buffer not None, Stream stream not None) -> set:
    """Marks of other streams' work on the buffer. Work that a capture records leaves none."""
    return {use for use in buffer.memory().uses() if use[0] is not stream.timeline()}


@cython.final
cdef class Staging:
    """For one batch at a time. Its user must not `stage` the next until the device has finished the last.

    `buffers` are the inputs, the outputs and then any offsets. There is an executable for each bucket.
    """

    cdef Layout layout
    cdef tuple buffers, executables
    cdef vector[Stage] stages
    cdef size_t input_count
    cdef int32_t* offsets

    # The batch
    cdef vector[Move] moves_in, moves_out
    cdef size_t rows, elements, bytes_in
    cdef size_t choice, bucket

    def __cinit__(self, Layout layout not None, tuple buffers not None, tuple executables not None):
        cdef Field field
        cdef bint by_element
        self.layout, self.buffers, self.executables = layout, buffers, executables
        self.input_count = len(layout.inputs)
        for field, buffer in zip(layout.inputs + layout.outputs, buffers):
            by_element = field.ragged or not layout.ragged
            self.stages.push_back(Stage(
                host_address(buffer), field.row_bytes, field.pad, len(field.pad), by_element, len(buffer)))
        if layout.ragged:
            self.offsets = <int32_t*>host_address(buffers[-1])

    cdef inline size_t room_for(self, Request request) noexcept:
        """How many of the request's remaining rows the batch can take."""
        cdef size_t count = 0, first = request.taken
        cdef size_t most = min(<size_t>request.rows - first, self.layout.max_rows - self.rows)
        if not self.layout.ragged:
            return most
        cdef size_t limit = request.starts[first] + self.layout.largest - self.elements
        while count < most and request.starts[first + count + 1] <= limit:
            count += 1
        return count

    cdef inline int add(self, Request request, size_t count) except -1:
        """Plans the copies for the request's next rows. The caller keeps it alive until they are made."""
        cdef size_t index, row, size, first = request.taken
        cdef size_t start = request.start_of(first), elements = request.start_of(first + count) - start
        cdef Stage* stage
        cdef char* ours
        cdef char* theirs
        for index in range(request.array_count):
            stage, theirs = &self.stages[index], request.arrays[index].data
            if theirs == NULL:
                continue
            ours = stage.start + (self.elements if stage.by_element else self.rows) * stage.row_bytes
            theirs += (start if stage.by_element else first) * stage.row_bytes
            size = (elements if stage.by_element else count) * stage.row_bytes
            if index < self.input_count:
                add_move(self.moves_in, ours, theirs, size)
                self.bytes_in += size
            else:
                add_move(self.moves_out, theirs, ours, size)
        if self.offsets != NULL:
            for row in range(1, count + 1):
                self.offsets[self.rows + row] = self.elements + request.starts[first + row] - start
        self.rows += count
        self.elements += elements
        request.taken += count
        return 0

    cdef inline Executable choose_executable(self):
        """Ends the batch, and sets its bucket."""
        self.choice = self.layout.choose(self.elements)
        self.bucket = self.layout.buckets[self.choice]
        return <Executable>self.executables[self.choice]

    cdef inline void stage(self) noexcept nogil:
        cdef size_t index
        move_all(self.moves_in)
        for index in range(self.input_count):
            if self.stages[index].by_element:
                pad_rows(&self.stages[index], self.elements, self.bucket)
            else:
                pad_rows(&self.stages[index], self.rows, self.layout.max_rows)
        if self.offsets != NULL:
            for index in range(self.rows + 1, self.layout.max_rows + 1):
                self.offsets[index] = self.elements

    cdef inline void copy_out(self) noexcept nogil:
        move_all(self.moves_out)

    cdef inline void clear(self) noexcept:
        self.moves_in.clear()
        self.moves_out.clear()
        self.rows = self.elements = self.bytes_in = 0
