// The CPU backend: backend.h over streams, graphs and modules.
#include "table.h"

#include <cstdio>
#include <cstdlib>

#include "checking.h"
#include "machine.h"
#include "stream.h"

namespace rtcore::cpu {
namespace {

constexpr uint32_t ALIGNMENT = 64;
constexpr uint32_t SUGGESTED_BLOCK = 256;

struct Device {
    std::atomic<uint32_t> flags{0};
    uint32_t cores = 1;
};

thread_local char failure_text[RT_TEXT_SIZE];

rt_status fail(rt_status status, const char* text) {
    std::snprintf(failure_text, sizeof failure_text, "%s", text);
    return status;
}

rt_status report(const FaultPtr& fault) { return fault ? fail(fault->status, fault->text.c_str()) : RT_OK; }

// Makes a slot of a function that may throw.
template <auto Function>
struct Slot;

template <class... Arguments, rt_status (*Function)(Arguments...)>
struct Slot<Function> {
    static rt_status call(Arguments... arguments) {
        try {
            return Function(arguments...);
        } catch (const std::bad_alloc&) {
            return fail(RT_OUT_OF_MEMORY, "out of memory");
        } catch (const std::exception& error) {
            return fail(RT_OPERATING_SYSTEM, error.what());
        }
    }
};

template <auto Function>
constexpr auto slot = Slot<Function>::call;

Stream& as_stream(void* handle) { return *static_cast<Stream*>(handle); }
Event& as_event(void* handle) { return *static_cast<Event*>(handle); }
Graph& as_graph(void* handle) { return *static_cast<Graph*>(handle); }
Executable& as_executable(void* handle) { return *static_cast<Executable*>(handle); }

template <class Object>
rt_status destroy(void*, void* handle) {
    delete static_cast<Object*>(handle);
    return RT_OK;
}

const char* status_name(rt_status status) {
    switch (status) {
    case RT_OUT_OF_MEMORY: return "CPU_ERROR_OUT_OF_MEMORY";
    case RT_INVALID_IMAGE: return "CPU_ERROR_INVALID_IMAGE";
    case RT_OPERATING_SYSTEM: return "CPU_ERROR_OPERATING_SYSTEM";
    case RT_INVALID_HANDLE: return "CPU_ERROR_INVALID_HANDLE";
    case RT_NOT_FOUND: return "CPU_ERROR_NOT_FOUND";
    case 700: return "CPU_ERROR_ILLEGAL_ADDRESS";
    case 716: return "CPU_ERROR_MISALIGNED_ADDRESS";
    case RT_ASSERT: return "CPU_ERROR_ASSERT";
    case RT_CAPTURE_UNJOINED: return "CPU_ERROR_STREAM_CAPTURE_UNJOINED";
    case RT_GRAPH_UPDATE_FAILURE: return "CPU_ERROR_GRAPH_EXEC_UPDATE_FAILURE";
    default: return rt_status_is_fatal(status) ? "CPU_ERROR_LAUNCH_FAILED" : "";
    }
}

void explain(rt_status status, rt_failure* failure) {
    std::snprintf(failure->name, sizeof failure->name, "%s", status_name(status));
    std::snprintf(failure->text, sizeof failure->text, "%s", failure_text);
}

rt_status device_count(int* count) {
    *count = 1;
    return RT_OK;
}

rt_status device_open(int, void** device, rt_device_info* info) {
    describe_machine(*info);
    info->alignment = ALIGNMENT;
    *device = new Device{{0}, info->multiprocessor_count};
    return RT_OK;
}

rt_status device_memory(void*, uint64_t* free_bytes, uint64_t* total_bytes) {
    *free_bytes = available_memory();
    *total_bytes = total_memory();
    return RT_OK;
}

rt_status device_get_flags(void* device, uint32_t* flags) {
    *flags = static_cast<Device*>(device)->flags;
    return RT_OK;
}

rt_status device_set_flags(void* device, uint32_t flags) {
    static_cast<Device*>(device)->flags = flags;
    return RT_OK;
}

rt_status allocate(void*, uint64_t nbytes, uint64_t* pointer) {
    // With overcommit, malloc would promise more than the machine has, and touching it kills the process.
    static const uint64_t limit = total_memory();
    void* memory = nullptr;
    if (nbytes > limit || posix_memalign(&memory, ALIGNMENT, nbytes) != 0) return fail(RT_OUT_OF_MEMORY, "out of memory");
    *pointer = reinterpret_cast<uint64_t>(memory);
    return RT_OK;
}

rt_status deallocate(void*, uint64_t pointer) {
    std::free(reinterpret_cast<void*>(pointer));
    return RT_OK;
}

rt_status stream_create(void*, rt_stream_options* options, void** stream) {
    options->priority = 0;
    *stream = Stream::create(*options);
    return RT_OK;
}

rt_status stream_destroy(void*, void* stream) {
    as_stream(stream).destroy();
    return RT_OK;
}

rt_status stream_query(void*, void* stream, uint64_t timeout_ns) {
    return as_stream(stream).wait_idle(timeout_ns) ? report(as_stream(stream).fault()) : RT_NOT_READY;
}

rt_status stream_wait(void*, void* stream, void* event) {
    as_stream(stream).wait(as_event(event));
    return RT_OK;
}

rt_status stream_recover(void*, void* stream) {
    as_stream(stream).set_fault(nullptr);
    return RT_OK;
}

rt_status event_create(void*, uint32_t flags, void** event) {
    *event = new Event(flags & RT_EVENT_TIMING);
    return RT_OK;
}

rt_status event_record(void*, void* stream, void* event) {
    as_stream(stream).record(as_event(event));
    return RT_OK;
}

rt_status event_query(void*, void* event, uint64_t timeout_ns) {
    const MarkerPtr marker = as_event(event).marker();
    if (!marker) return RT_OK;
    if (!marker->notifier.sleep_until([&] { return marker->reached(); }, timeout_ns)) return RT_NOT_READY;
    return report(marker->fault);
}

rt_status event_notify(void*, void* event, uint64_t, uint64_t, rt_notification notify, void* argument) {
    if (const MarkerPtr marker = as_event(event).marker()) marker->add_callback(notify, argument);
    else notify(argument, RT_OK);
    return RT_OK;
}

rt_status event_elapsed(void*, void* start, void* end, double* milliseconds) {
    const MarkerPtr first = as_event(start).marker(), last = as_event(end).marker();
    if (!first || !last) return fail(RT_INVALID_HANDLE, "an event has not been recorded");
    if (!first->reached() || !last->reached()) return RT_NOT_READY;
    *milliseconds = int64_t(last->time_ns - first->time_ns) / 1e6;
    return report(first->fault ? first->fault : last->fault);
}

rt_status copy(void*, void* stream, uint64_t target, uint64_t source, uint64_t nbytes) {
    as_stream(stream).queue(Copy{reinterpret_cast<void*>(target), reinterpret_cast<void*>(source), nbytes});
    return RT_OK;
}

rt_status fill(void*, void* stream, uint64_t target, const void* pattern, uint32_t size, uint64_t count) {
    as_stream(stream).queue(Fill{reinterpret_cast<char*>(target), {static_cast<const char*>(pattern), size}, count});
    return RT_OK;
}

rt_status copy_strided(void*, void* stream, const rt_strided* layout) {
    as_stream(stream).queue(StridedCopy{reinterpret_cast<char*>(layout->target), reinterpret_cast<char*>(layout->source),
                                        layout->run_bytes, dimensions_of(*layout, true)});
    return RT_OK;
}

rt_status fill_strided(void*, void* stream, const rt_strided* layout, const void* pattern, uint32_t size) {
    as_stream(stream).queue(StridedFill{reinterpret_cast<char*>(layout->target), layout->run_bytes,
                                        dimensions_of(*layout, false), {static_cast<const char*>(pattern), size}});
    return RT_OK;
}

rt_status copy_batch(void*, void* stream, const uint64_t* targets, const uint64_t* sources, const uint64_t* sizes,
                     uint64_t count, uint32_t) {
    std::vector<Copy> copies(count);
    for (uint64_t index = 0; index < count; ++index)
        copies[index] = {reinterpret_cast<void*>(targets[index]), reinterpret_cast<void*>(sources[index]), sizes[index]};
    as_stream(stream).queue(CopyBatch{std::move(copies)});
    return RT_OK;
}

// This device reaches all host memory, so there is nothing to lock.
rt_status host_register(void*, uint64_t, uint64_t, int) { return RT_OK; }
rt_status host_unregister(void*, uint64_t) { return RT_OK; }

rt_status call(void*, void* stream, rt_host_function function, void* argument) {
    as_stream(stream).queue(Call{function, nullptr, argument, 1});
    return RT_OK;
}

rt_status parallel(void*, void* stream, rt_task task, void* argument, uint64_t count) {
    as_stream(stream).queue(Call{nullptr, task, argument, count});
    return RT_OK;
}

rt_status module_load(void*, const void* image, uint64_t nbytes, void** module, char* log) {
    std::string problem;
    if ((*module = Module::load(image, nbytes, problem).release())) return RT_OK;
    std::snprintf(log, RT_TEXT_SIZE, "%s", problem.c_str());
    return fail(RT_INVALID_IMAGE, "the kernels could not be loaded");
}

rt_status module_function(void*, void* module, const char* symbol, void** function, rt_function_info* info) {
    Function* found = static_cast<Module*>(module)->function(symbol);
    if (!found) return fail(RT_NOT_FOUND, "the module has no such kernel");
    info->max_threads_per_block = found->head->max_threads_per_block;
    info->static_shared_bytes = found->head->static_shared_bytes;
    info->max_dynamic_shared_bytes = MAX_SHARED_BYTES - info->static_shared_bytes;
    *function = found;
    return RT_OK;
}

rt_status function_parameter(void*, void* function, uint32_t index, uint64_t* nbytes) {
    const Kernel* kernel = static_cast<Function*>(function)->kernel;
    if (!kernel || index >= kernel->parameter_count) return RT_NOT_FOUND;
    *nbytes = kernel->parameters[2 * index + 1];
    return RT_OK;
}

rt_status module_variable(void*, void* module, const char* symbol, uint64_t* pointer, uint64_t* nbytes) {
    const Variable* found = static_cast<Module*>(module)->variable(symbol);
    if (!found) return fail(RT_NOT_FOUND, "the module has no such variable");
    *pointer = reinterpret_cast<uint64_t>(found->address);
    *nbytes = found->nbytes;
    return RT_OK;
}

// A core runs one block at a time, so any size fills it; this one spreads the cost of starting a block.
rt_status function_block_size(void* device, void*, uint32_t, uint32_t limit, uint32_t* block, uint32_t* min_grid) {
    *block = std::min(limit, SUGGESTED_BLOCK);
    *min_grid = static_cast<Device*>(device)->cores;
    return RT_OK;
}

// A dependent launch may start early but need not, so here it runs in order.
rt_status device_features(void*, uint32_t* features) {
    *features = RT_HAS_PDL;
    return RT_OK;
}

rt_status launch_with(void*, void* stream, void* function, const rt_launch* launch, const rt_launch_options* options) {
    Work made = make_launch(*static_cast<Function*>(function), *launch, options);
    Launch& work = std::get<Launch>(made);
    if (const Instrument prepare = instrument; prepare && !as_stream(stream).is_capturing()) {
        if (const rt_status status = work.function->checked ? RT_OK : prepare(*work.function)) return status;
        work.checked = true;
    }
    Node* node = as_stream(stream).queue(std::move(made));
    if (node && options && options->node) *options->node = node;
    return RT_OK;
}

rt_status launch(void* device, void* stream, void* function, const rt_launch* launch) {
    return launch_with(device, stream, function, launch, nullptr);
}

rt_status capture_begin(void*, void* stream, int) {
    as_stream(stream).begin_capture();
    return RT_OK;
}

rt_status capture_end(void*, void* stream, void** graph) {
    Graph nodes = as_stream(stream).end_capture();
    if (!nodes) return fail(RT_CAPTURE_UNJOINED, "a forked stream has not been joined");
    *graph = new Graph(std::move(nodes));
    return RT_OK;
}

rt_status graph_visit(void*, void* graph, const rt_graph_visitor* visitor) {
    auto& nodes = const_cast<Nodes&>(*as_graph(graph));
    for (Node& node : nodes) {
        const auto* kernel = std::get_if<Launch>(&node.work);
        if (rt_status status = visitor->node(visitor->self, &node, node_kind(node.work), kernel ? kernel->function : nullptr))
            return status;
    }
    for (Node& node : nodes)
        for (size_t earlier : node.after)
            if (rt_status status = visitor->edge(visitor->self, &nodes[earlier], &node)) return status;
    return RT_OK;
}

rt_status graph_clone(void*, void* graph, void** clone) {
    *clone = new Graph(as_graph(graph));
    return RT_OK;
}

rt_status graph_instantiate(void*, void* graph, void** executable, rt_graph_refusal*) {
    *executable = new Executable{std::make_shared<Schedule>(as_graph(graph)), nullptr, nullptr};
    return RT_OK;
}

rt_status executable_update(void*, void* executable, void* graph, rt_graph_refusal* refusal) {
    *refusal = compare(*as_executable(executable).schedule->graph, *as_graph(graph));
    if (refusal->reason) return fail(RT_GRAPH_UPDATE_FAILURE, "the graph does not match the executable");
    as_executable(executable).schedule = std::make_shared<Schedule>(as_graph(graph));
    as_executable(executable).changes = nullptr;
    return RT_OK;
}

rt_status executable_set_launch(void*, void* executable, void* node, void* function, const rt_launch* launch,
                                const rt_launch_options* options) {
    std::shared_ptr<Changes>& changes = as_executable(executable).changes;
    if (!changes) changes = std::make_shared<Changes>();
    changes->insert_or_assign(static_cast<Node*>(node)->index,
                              std::make_shared<const Work>(make_launch(*static_cast<Function*>(function), *launch, options)));
    return RT_OK;
}

// The nodes are in this device's memory from the start.
rt_status executable_upload(void*, void*, void*) { return RT_OK; }

rt_status executable_launch(void*, void* stream, void* executable) {
    const Instrument prepare = instrument;
    // A node that has been changed still has the function that it was captured with.
    if (prepare)
        for (const Node& node : *as_executable(executable).schedule->graph)
            if (const auto* kernel = std::get_if<Launch>(&node.work); kernel && !kernel->function->checked)
                if (const rt_status status = prepare(*kernel->function)) return status;
    as_stream(stream).replay(as_executable(executable), prepare);
    return RT_OK;
}

constexpr rt_backend make_table() {
    rt_backend table{};
    table.size = sizeof table;
    table.abi = RT_BACKEND_ABI;
    table.traits = RT_HOST_DEVICE | RT_QUERIES_CAN_SLEEP | RT_RELEASES_ARE_SAFE;
    table.explain = explain;
    table.device_count = device_count;
    table.device_open = slot<device_open>;
    table.device_memory = slot<device_memory>;
    table.device_get_flags = device_get_flags;
    table.device_set_flags = device_set_flags;
    table.allocate = table.allocate_pinned = allocate;
    table.free = table.free_pinned = deallocate;
    table.stream_create = slot<stream_create>;
    table.stream_destroy = stream_destroy;
    table.stream_query = stream_query;
    table.stream_wait = slot<stream_wait>;
    table.stream_recover = stream_recover;
    table.event_create = slot<event_create>;
    table.event_destroy = destroy<Event>;
    table.event_record = slot<event_record>;
    table.event_query = event_query;
    table.event_elapsed = event_elapsed;
    table.copy = slot<copy>;
    table.fill = slot<fill>;
    table.call = slot<call>;
    table.parallel = slot<parallel>;
    table.module_load = slot<module_load>;
    table.module_unload = destroy<Module>;
    table.module_function = slot<module_function>;
    table.module_variable = slot<module_variable>;
    table.function_parameter = function_parameter;
    table.function_block_size = function_block_size;
    table.launch = slot<launch>;
    table.capture_begin = slot<capture_begin>;
    table.capture_end = slot<capture_end>;
    table.graph_destroy = destroy<Graph>;
    table.graph_visit = graph_visit;
    table.graph_instantiate = slot<graph_instantiate>;
    table.executable_destroy = destroy<Executable>;
    table.executable_update = slot<executable_update>;
    table.executable_upload = executable_upload;
    table.executable_launch = slot<executable_launch>;
    table.event_notify = slot<event_notify>;
    table.graph_clone = slot<graph_clone>;
    table.copy_strided = slot<copy_strided>;
    table.fill_strided = slot<fill_strided>;
    table.copy_batch = slot<copy_batch>;
    table.host_register = host_register;
    table.host_unregister = host_unregister;
    table.device_features = device_features;
    table.launch_with = slot<launch_with>;
    table.executable_set_launch = slot<executable_set_launch>;
    return table;
}

constexpr rt_backend TABLE = make_table();

}  // namespace

const rt_backend* backend_table() { return &TABLE; }

}  // namespace rtcore::cpu
