"""Checking arguments and executing: the hot path."""

cimport cython
from cpython.list cimport PyList_New, PyList_SET_ITEM
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from cpython.ref cimport Py_INCREF
from libc.stdint cimport int64_t, uint32_t
from libcpp.vector cimport vector

from rtcore._native cimport _pjrt_abi as abi
from rtcore._native._pjrt_abi cimport invoke
from rtcore._native._base cimport process

from rtcore._errors import ClosedError

cdef enum:
    STACK_POINTERS = 64

cdef uint32_t launches = 0


cdef int next_launch_id() noexcept:
    """XLA's collectives find each other by it, and all clients of a process share their meeting place."""
    global launches
    launches = launches % 0x7fffffff + 1
    return launches


@cython.no_gc
cdef class Executable:
    cdef Compiled compiled  # None once closed
    cdef tuple replicas  # the device of each
    cdef tuple parameters
    cdef tuple results
    cdef Py_ssize_t replica_count
    # Arrays are immutable, so a program that asks for its arguments' memory is refused all of it.
    cdef vector[int64_t] undonated

    def __init__(self, *args, **kwargs):
        raise TypeError("an Executable comes from client.compile or client.load")

    def _attach(self, Compiled compiled not None, tuple devices, tuple parameters, tuple results, aliases):
        self.compiled, self.replicas, self.replica_count = compiled, devices, len(devices)
        self.parameters, self.results = parameters, results
        if aliases:
            self.undonated = range(len(parameters))

    cdef Compiled open(self):
        if self.compiled is None:
            raise ClosedError("The executable is closed.")
        if process.unusual:
            check_caller_of(self.replicas[0])
        return self.compiled

    def __call__(self, *arrays, device=None):
        """Queues one run on `device`, by default the client's first, and returns a list of arrays."""
        cdef Compiled compiled = self.open()
        if self.replica_count != 1:
            raise ValueError(
                f"the program was compiled for {self.replica_count} replicas; run it with replicated()")
        cdef Device target = (<Device>self.replicas[0]).sibling(device)
        return self.execute(compiled, (target,), (arrays,))[0]

    def replicated(self, args_per_device):
        """Queues one run of every replica. Takes and returns a list of arrays for each of `devices`."""
        cdef Compiled compiled = self.open()
        cdef tuple devices = self.replicas
        if not isinstance(args_per_device, (list, tuple)):
            raise TypeError(
                f"replicated takes an argument list for each replica, not {type(args_per_device).__name__}")
        lists = list(args_per_device)
        if len(lists) != self.replica_count:
            raise ValueError(
                f"the program was compiled with num_replicas={self.replica_count}, "
                f"but the number of argument lists is {len(lists)}"
            )
        for replica, arrays in enumerate(lists):
            if not isinstance(arrays, (list, tuple)):
                raise TypeError(
                    f"the arguments of replica {replica} must be a list, not {type(arrays).__name__}")
            lists[replica] = tuple(arrays)
        return self.execute(compiled, devices, tuple(lists))

    cdef list execute(self, Compiled compiled, tuple devices, tuple lists):
        cdef abi.LoadedExecutable_Execute args
        cdef abi.ExecuteOptions options
        cdef void* on_stack[STACK_POINTERS]
        cdef void* error
        cdef Completion completion
        cdef Py_ssize_t replica, count = self.replica_count
        cdef Py_ssize_t inputs = len(self.parameters), outputs = len(self.results)
        cdef Py_ssize_t needed = count * (3 + inputs + outputs)
        # Other threads may close the arguments while the GIL is released.
        cdef list held = []
        cdef void** pointers = on_stack
        if process.captures:
            refuse_captured_inputs(lists)
        if needed > STACK_POINTERS:
            pointers = <void**>PyMem_Malloc(needed * sizeof(void*))
            if pointers == NULL:
                raise MemoryError()
        begin_work()
        try:
            args.argument_lists, args.output_lists = <void***>pointers, <void***>pointers + count
            args.device_complete_events = pointers + 2 * count
            for replica in range(count):
                args.argument_lists[replica] = pointers + 3 * count + replica * (inputs + outputs)
                args.output_lists[replica] = args.argument_lists[replica] + inputs
                self.gather(
                    <tuple>lists[replica], <Device>devices[replica], replica,
                    args.argument_lists[replica], held,
                )
            for replica in range(count):
                (<Device>devices[replica]).make_room()
            options.launch_id = next_launch_id()
            options.non_donatable_input_indices = self.undonated.data()
            options.num_non_donatable_input_indices = self.undonated.size()
            args.executable, args.options = compiled.handle.native, &options
            args.num_devices, args.num_args = count, inputs
            if count == 1:
                args.execute_device = (<Device>devices[0]).native
            with nogil:
                error = invoke(compiled.table.api, &args)
            check(compiled.table, error, args.call)
            completion = watch(compiled.table, args.device_complete_events, count, args.call, compiled)
            return [
                self.wrap(<Device>devices[replica], args.output_lists[replica], completion)
                for replica in range(count)
            ]
        finally:
            end_work()
            if pointers != on_stack:
                PyMem_Free(pointers)

    cdef int gather(
        self, tuple arrays, Device device, Py_ssize_t replica, void** buffers, list held
    ) except -1:
        """The plugin compares only sizes: it would read int32 as float32, or columns as rows."""
        cdef Py_ssize_t i
        cdef Array array
        cdef Form form
        if len(arrays) != len(self.parameters):
            raise TypeError(self.explain_count(len(arrays), replica))
        for i in range(len(arrays)):
            given, form = arrays[i], <Form>self.parameters[i]
            if not isinstance(given, Array):
                raise self.explain(given, i, device, replica)
            array = <Array>given
            if array.home is not device or array.form.code != form.code or array.form.dims != form.dims:
                raise self.explain(given, i, device, replica)
            if array.form.order != form.order:
                array = <Array?>self._rearrange(array, form)
            buffers[i] = array.handle.native
            held.append(array.handle)
            if self.replica_count > 1 and array.completion is not None:
                array.query()  # a replica that cannot start would leave the others waiting for it
        return 0

    cdef list wrap(self, Device device, void** buffers, Completion completion):
        cdef Py_ssize_t i
        cdef Handle handle
        cdef list arrays = PyList_New(len(self.results))
        for i in range(len(self.results)):
            handle = device.client.child(BUFFER, buffers[i])
            array = new_array(device, <Form>self.results[i], handle, completion)
            Py_INCREF(array)
            PyList_SET_ITEM(arrays, i, array)
        if completion is not None:
            device.note_execution(completion)
        return arrays

    cdef str explain_count(self, Py_ssize_t given, Py_ssize_t replica):
        expected = len(self.parameters)
        listed = ", ".join([str(form) for form in self.parameters[:8]]) + (", ..." if expected > 8 else "")
        plural = "" if expected == 1 else "s"
        takes = f"{expected} argument{plural} ({listed})" if expected else "no arguments"
        receiver = "was given" if self.replica_count == 1 else f"replica {replica} was given"
        hint = "; JAX drops unused ones unless jit has keep_unused=True" if given > expected else ""
        return f"the program takes {takes}, but {receiver} {given}{hint}"

    cdef object explain(self, object given, Py_ssize_t position, Device device, Py_ssize_t replica):
        cdef Form form = self.parameters[position]
        name = f"argument {position}" + ("" if self.replica_count == 1 else f" of replica {replica}")
        if not isinstance(given, Array):
            return TypeError(f"{name} must be a pjrt.Array from client.upload, not {type(given).__name__}")
        cdef Array array = <Array>given
        if array.handle is None:
            return ClosedError(f"The array given as {name} is closed.")
        if array.home.client is not device.client:
            return ValueError(f"{name} is an array of another client; copy it with client.upload(array)")
        if array.form.code != form.code:
            return TypeError(f"{name} has dtype {array.form.dtype}, but the program takes {form.dtype}")
        if array.form.dims != form.dims:
            return ValueError(f"{name} has shape {array.form.shape}, but the program takes {form.shape}")
        choose = "pass device=, or " if self.replica_count == 1 else ""
        return ValueError(
            f"{name} is on device {array.home.id}, but the run is on device {device.id}; "
            f"{choose}copy it with client.upload(array, device)"
        )

    def _close(self):
        self.compiled = None
        self.replicas = None

    @property
    def closed(self):
        """Whether `close` was called."""
        return self.compiled is None

    @property
    def num_outputs(self):
        """The number of arrays that one replica returns."""
        return len(self.results)

    @property
    def num_replicas(self):
        """The number of devices that it runs on at once."""
        return self.replica_count

    @property
    def devices(self):
        """The device of each replica. With one replica, the default."""
        self.open()
        return list(self.replicas)

    @property
    def _parameters(self):
        return self.parameters

    @property
    def _results(self):
        return self.results

    @property
    def _compiled(self):
        return self.open()
