"""A plugin's client. It is known by its devices, each of which keeps it alive."""

from libc.stdint cimport int64_t
from libcpp.vector cimport vector

from rtcore._native cimport _pjrt_abi as abi
from rtcore._native._base cimport Deadline, check_caller, new, start_deadline
from rtcore._native._pjrt_abi cimport invoke

cdef enum:
    # XLA admits 32 executions to a device, and blocks the next where Ctrl-C cannot reach it.
    MAX_EXECUTIONS = 30


cdef class Device:

    def __init__(self, *args, **kwargs):
        raise TypeError("a Device comes from client.devices")

    cdef int make_room(self) except -1:
        cdef Deadline deadline
        cdef Completion oldest
        while self.executions:
            oldest = self.executions[0]
            if oldest.outcome.done():
                del self.executions[0]
            elif len(self.executions) < MAX_EXECUTIONS:
                break
            else:
                start_deadline(&deadline, None)
                oldest.wait_ignoring_errors(&deadline)
        return 0

    cdef int note_execution(self, Completion completion) except -1:
        self.executions.append(completion)
        return 0

    cdef Device sibling(self, object device):
        """What a `device=` argument names, where this one is the default."""
        if device is None:
            return self
        if not isinstance(device, Device):
            raise TypeError(f"device must be one of client.devices, not {type(device).__name__}")
        if (<Device>device).client is not self.client:
            raise ValueError(f"device {(<Device>device).id} belongs to another client")
        return <Device>device

    def _sibling(self, device):
        return self.sibling(device)

    def _is_sibling(self, Device device not None):
        return device.client is self.client

    def _platform_version(self):
        cdef abi.Client_PlatformVersion args
        if self.client is None:
            raise TypeError("a Device comes from client.devices")
        args.client = self.client.native
        check(self.table, invoke(self.table.api, &args), args.call)
        return to_text(args.platform_version, args.platform_version_size)


cdef Device describe(Table table, Handle client, void* native, type cls):
    cdef abi.Client_PlatformName platform
    cdef abi.Device_GetDescription description
    cdef abi.Device_LocalHardwareId hardware
    cdef abi.DeviceDescription_Id number
    cdef abi.DeviceDescription_Kind kind
    platform.client = client.native
    description.device = hardware.device = native
    check(table, invoke(table.api, &platform), platform.call)
    check(table, invoke(table.api, &description), description.call)
    check(table, invoke(table.api, &hardware), hardware.call)
    number.device_description = kind.device_description = description.device_description
    check(table, invoke(table.api, &number), number.call)
    check(table, invoke(table.api, &kind), kind.call)

    cdef Device device = <Device?>new(cls)
    device.table, device.client, device.native, device.executions = table, client, native, []
    device.id, device._hardware_id = number.id, hardware.local_hardware_id
    device.kind = to_text(kind.device_kind, kind.device_kind_size)
    device.platform = to_text(platform.platform_name, platform.platform_name_size)
    device.on_host = device.platform == "cpu"
    return device


cdef int set_value(abi.NamedValue* named, object value, vector[int64_t]& numbers) except -1:
    named.value_size = 1
    if isinstance(value, bool):
        named.type, named.bool_value = abi.NamedValue_kBool, value
    elif isinstance(value, int):
        named.type, named.int64_value = abi.NamedValue_kInt64, value
    elif isinstance(value, float):
        named.type, named.float_value = abi.NamedValue_kFloat, value
    elif isinstance(value, bytes):
        named.type, named.value_size = abi.NamedValue_kString, len(value)
        named.string_value = <bytes>value
    else:
        for number in value:
            numbers.push_back(number)
        named.type, named.value_size = abi.NamedValue_kInt64List, numbers.size()
        named.int64_array_value = numbers.data()
    return 0


def create(Table table not None, dict options not None, type device_class not None):
    """Starts a client, and returns its addressable devices. Text in `options` is bytes already."""
    cdef abi.Client_Create args
    cdef abi.Client_AddressableDevices listing
    cdef vector[abi.NamedValue] values
    cdef vector[vector[int64_t]] lists
    cdef void* error
    cdef size_t i
    cdef bytes name
    check_caller()
    note_client_started()
    values.resize(len(options))
    lists.resize(len(options))
    for i, (name, value) in enumerate(options.items()):
        values[i].name = name
        values[i].name_size = len(name)
        set_value(&values[i], value, lists[i])
    args.create_options, args.num_options = values.data(), values.size()
    with nogil:
        error = invoke(table.api, &args)
    check(table, error, args.call)
    cdef Handle client = own_client(table.api, args.client)
    listing.client = client.native
    check(table, invoke(table.api, &listing), listing.call)
    return tuple([
        describe(table, client, listing.addressable_devices[i], device_class)
        for i in range(listing.num_addressable_devices)
    ])
