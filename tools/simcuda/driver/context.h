// Devices, contexts, streams and events.
#pragma once

#include "queue.h"

namespace simcuda {

// Clusters, tensor maps and programmatic dependent launch. Every device has cooperative launches.
inline bool has_hopper_features() { return settings().architecture >= 90; }

// The figures of an sm_90 part, whatever architecture the devices claim.
namespace limits {
constexpr int multiprocessors = 132;
constexpr int threads_per_block = 1024;
constexpr int threads_per_multiprocessor = 2048;
constexpr int blocks_per_multiprocessor = 32;
constexpr int registers = 65536;
constexpr unsigned block[3] = {1024, 1024, 64};
constexpr unsigned grid[3] = {INT32_MAX, 65535, 65535};
constexpr int shared_default = 48 << 10;
constexpr int shared_opt_in = 227 << 10;
constexpr int shared_reserved = 1 << 10;
constexpr int shared_per_multiprocessor = 228 << 10;
constexpr size_t pitch = INT32_MAX;
constexpr int greatest_priority = -5;
}  // namespace limits

struct Capture;
struct GreenContext;
struct Node;
struct Pool;

struct Context : Object {
    static constexpr Kind kind = Kind::context;
    int device = 0;
    unsigned flags = 0;
    bool primary = false;
    bool active = false;
    uint64_t id = 0;  // new after each reset
    Ref<Stream> legacy;
    std::vector<Ref<Queue>> queues;
    size_t next_sweep = 0;
    Ref<bool> callback_running;
    Ref<std::string> printed = std::make_shared<std::string>();
    std::vector<Ref<Point>> hardware_tails;
    size_t streams_opened = 0;
    std::weak_ptr<GreenContext> green;  // set if this only stands for a green context
};

// It shares everything with its device's primary context, and only its handles tell the two apart.
struct GreenContext : Object {
    static constexpr Kind kind = Kind::green_context;
    Ref<Context> as_context;
    bool destroyed = false;
};

// Flushes the context's printf output when a call that waits returns, even with a fault.
struct FlushOnReturn {
    Ref<std::string> printed;
    ~FlushOnReturn() { flush(*printed); }
};

struct Device {
    Ref<Context> primary;
    int retains = 0;
    uint64_t bytes_taken = 0;
    uint32_t peers = 0;  // a bit for each device whose cuMemAlloc memory its kernels may touch
    Ref<Pool> default_pool, current_pool;
};

void create_devices();
Device& device_at(CUdevice ordinal);

inline bool can_be_peers(int a, int b) { return a != b && std::max(a, b) < settings().peers; }

void retain_primary(Device& device);
void release_primary(Device& device);

// For a green context, these give the primary context.
Ref<Context> current_context();
Ref<Context> usable_context(CUcontext handle);

// Waits for the work queued so far, without telling the host that it is complete.
void drain(Ref<Context> context);

// As drain, for loading code: other threads' calls on the context block meanwhile.
void drain_for_load(Ref<Context> context);

struct Stream : Object {
    static constexpr Kind kind = Kind::stream;
    Ref<Context> context;
    Ref<GreenContext> green;
    Ref<Queue> queue;
    uint64_t id = 0;
    unsigned flags = 0;
    int priority = 0;
    bool is_legacy = false;

    Ref<Capture> capture;
    std::vector<CUgraphNode> capture_tail;
    std::vector<CUgraphEdgeData> capture_edges;
};

Ref<Stream> open_stream(const Ref<Context>& context, unsigned flags);
Ref<Stream> create_stream(const Ref<Context>& context, unsigned flags, int priority);
void close_stream(Stream& stream);

// Resolves the special handles too.
Ref<Stream> find_stream(CUstream handle);

// As find_stream, for a call that gives the stream work: fails if a capture forbids that.
Ref<Stream> working_stream(CUstream handle);

// Adds work to the stream's queue, with the legacy stream's implicit ordering.
void enqueue(Stream& stream, Ref<const Work> work);

// Captures the work, or queues it and blocks while the queue is full.
void submit(Stream& stream, Ref<const Work> work);

// Waits for the stream, and lets the host count its work as complete. Gives what it waited for.
std::vector<Mark> synchronize(Stream& stream);

struct HostWork : Work {
    HostWork(CUhostFn function, void* data) : function(function), data(data) {}
    CUhostFn function;
    void* data;

    CUgraphNodeType type() const override { return CU_GRAPH_NODE_TYPE_HOST; }
    bool is_callback() const override { return true; }
    void run(const Operation& operation) const override;
};

struct Record {
    Mark mark;
    int64_t time = 0;
};

struct Event : Object {
    static constexpr Kind kind = Kind::event;
    unsigned flags = 0;
    bool destroyed = false;
    Ref<Record> record;
    Ref<std::string> printed;  // its context's

    // Set when its last record was captured.
    Ref<Capture> capture;
    std::vector<CUgraphNode> capture_tail;
};

}  // namespace simcuda
