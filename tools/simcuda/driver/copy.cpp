// Copies, and how long each kind blocks its caller.
#include "capture.h"
#include "graph.h"
#include "transfer.h"

namespace simcuda {
namespace {

constexpr size_t staging_size = 1 << 20;

enum class Side { any, host, device };
enum class Mode { plain, async };

struct End {
    CUdeviceptr address;
    Side side;
    size_t pitch = 0, plane_pitch = 0;
};

End host(const void* pointer) { return {CUdeviceptr(pointer), Side::host}; }
End device(CUdeviceptr address) { return {address, Side::device}; }
End any(CUdeviceptr address) { return {address, Side::any}; }

Region region_of(const End& end, size_t width, size_t height, size_t depth) {
    Region region(end.address, end.pitch, width, height, end.plane_pitch, depth);
    require(end.side != Side::device || !region.pageable());
    require(end.side != Side::host || !region.on_device() || region.managed());
    return region;
}

bool overlap(const Region& a, const Region& b, size_t width, size_t rows) {
    for (size_t i = 0, j = 0; i < rows && j < rows;) {
        const CUdeviceptr row_a = a.address + a.offset_of(i), row_b = b.address + b.offset_of(j);
        if (row_a < row_b + width && row_b < row_a + width) return true;
        ++(row_a < row_b ? i : j);
    }
    return false;
}

// Null if there is nothing to copy.
Ref<CopyWork> plan(const End& to, const End& from, size_t width, size_t height = 1, size_t depth = 1) {
    if (width == 0 || height == 0 || depth == 0) return nullptr;
    auto work = std::make_shared<CopyWork>();
    work->to = region_of(to, width, height, depth);
    work->from = region_of(from, width, height, depth);
    require(work->to.writable());
    work->width = width;
    work->rows = height * depth;
    if (overlap(work->to, work->from, width, work->rows))
        violate(CUDA_ERROR_INVALID_VALUE, "the source and the destination overlap");
    return work;
}

void stage(CopyWork& work) {
    const auto* source = reinterpret_cast<const std::byte*>(work.from.address);
    for (size_t row = 0; row < work.rows; ++row) {
        const std::byte* start = source + work.from.offset_of(row);
        work.staged.insert(work.staged.end(), start, start + work.width);
    }
}

// Only the peer forms of a copy reach another device's pool without being given access.
Ref<CopyWork> check_pool_access(Ref<CopyWork> work, const Context& context) {
    const auto allowed = [&](const Region& end, bool write) {
        return end.pageable() || !end.allocation->pool || end.allocation->reachable_from(context.device, write);
    };
    require(!work || (allowed(work->to, true) && allowed(work->from, false)));
    return work;
}

void count_route(const CopyWork& work) {
    if (!work.to.on_device() || !work.from.on_device()) return;
    const Allocation &to = *work.to.allocation, &from = *work.from.allocation;
    if (to.device == from.device) return;
    const bool direct = to.reachable_from(from.device, true) || from.reachable_from(to.device, false);
    ++memory_traffic()[direct ? "direct_copies" : "staged_copies"];
}

void issue(Stream& stream, Ref<CopyWork> work, Mode mode) {
    if (!work) return;
    count_route(*work);
    work->from_plain_call = mode == Mode::plain && !stream.capture;
    const Region &to = work->to, &from = work->from;
    if (stream.capture) return submit(stream, work);
    const FlushOnReturn flushing{mode == Mode::plain ? stream.context->printed : std::make_shared<std::string>()};
    if (from.pageable() && to.on_device() && !to.managed() && work->width * work->rows <= staging_size) {
        // Blocks behind earlier work, then returns before the data has arrived.
        if (mode == Mode::plain)
            synchronize(stream);
        else
            wait(stream.queue->tail().point);
        stage(*work);
        return submit(stream, work);
    }
    const bool host_to_host = !to.on_device() && !from.on_device();
    const bool device_to_device = to.on_device() && from.on_device() && !to.managed() && !from.managed();
    const bool promised = host_to_host || (mode == Mode::plain && !device_to_device);
    if (!promised && !to.pageable() && !from.pageable()) return submit(stream, work);
    enqueue(stream, work);
    const Mark mark = stream.queue->tail();
    wait(mark.point);
    if (promised) observe(mark);
}

void copy(const End& to, const End& from, size_t size, Mode mode, CUstream handle = nullptr) {
    current_context();
    auto stream = working_stream(handle);
    issue(*stream, check_pool_access(plan(to, from, size), *stream->context), mode);
}

Ref<Stream> stream_for_peer_copy(CUstream handle) {
    current_context();
    auto stream = working_stream(handle);
    if (stream->capture) invalidate(*stream->capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    return stream;
}

void issue_as_peer(Stream& stream, Ref<CopyWork> work, CUcontext to_context, CUcontext from_context, Mode mode) {
    const int to_device = usable_context(to_context)->device,
              from_device = usable_context(from_context)->device;
    if (!work) return;
    require(work->to.on_device() && work->to.allocation->device == to_device);
    require(work->from.on_device() && work->from.allocation->device == from_device);
    const Ref<Pool>& pool = work->to.allocation->pool;
    if (settings().loses_peer_writes && pool && pool->readers) return;
    issue(stream, work, mode);
}

void copy_peer(CUdeviceptr to, CUcontext to_context, CUdeviceptr from, CUcontext from_context, size_t size,
               Mode mode, CUstream handle = nullptr) {
    auto stream = stream_for_peer_copy(handle);
    issue_as_peer(*stream, plan(device(to), device(from), size), to_context, from_context, mode);
}

// One end of a 2D or 3D copy, in the order of the fields of CUDA_MEMCPY3D.
struct Box {
    size_t x, y, z;
    CUmemorytype type;
    const void* host_base;
    CUdeviceptr device_base;
    size_t pitch, plane_height;
};

End corner(const Box& box, size_t width, size_t height, size_t depth) {
    if (box.type == CU_MEMORYTYPE_ARRAY) not_simulated("a copy with a CUDA array");
    require(box.type == CU_MEMORYTYPE_HOST || box.type == CU_MEMORYTYPE_DEVICE ||
            box.type == CU_MEMORYTYPE_UNIFIED);
    require(box.pitch <= limits::pitch);
    require((height <= 1 && depth <= 1) || (box.x <= box.pitch && width <= box.pitch - box.x));
    require(depth <= 1 || (box.y <= box.plane_height && height <= box.plane_height - box.y));
    End end = box.type == CU_MEMORYTYPE_HOST     ? host(box.host_base)
              : box.type == CU_MEMORYTYPE_DEVICE ? device(box.device_base)
                                                 : any(box.device_base);
    end.pitch = box.pitch;
    require(!__builtin_mul_overflow(box.pitch, box.plane_height, &end.plane_pitch));
    end.address += box.z * end.plane_pitch + box.y * box.pitch + box.x;
    return end;
}

void copy_box(const Box& to, const Box& from, size_t width, size_t height, size_t depth, Mode mode,
              CUstream handle) {
    current_context();
    auto stream = working_stream(handle);
    const End target = corner(to, width, height, depth), source = corner(from, width, height, depth);
    issue(*stream, check_pool_access(plan(target, source, width, height, depth), *stream->context), mode);
}

void copy_2d(const CUDA_MEMCPY2D* shape, Mode mode, CUstream handle = nullptr) {
    const CUDA_MEMCPY2D& s = out(shape);
    copy_box({s.dstXInBytes, s.dstY, 0, s.dstMemoryType, s.dstHost, s.dstDevice, s.dstPitch, 0},
             {s.srcXInBytes, s.srcY, 0, s.srcMemoryType, s.srcHost, s.srcDevice, s.srcPitch, 0},
             s.WidthInBytes, s.Height, 1, mode, handle);
}

template <class Shape>
Box target_of(const Shape& s) {
    return {s.dstXInBytes, s.dstY, s.dstZ, s.dstMemoryType, s.dstHost, s.dstDevice, s.dstPitch, s.dstHeight};
}

template <class Shape>
Box source_of(const Shape& s) {
    return {s.srcXInBytes, s.srcY, s.srcZ, s.srcMemoryType, s.srcHost, s.srcDevice, s.srcPitch, s.srcHeight};
}

void copy_3d(const CUDA_MEMCPY3D& s, Mode mode, CUstream handle = nullptr) {
    require(s.srcLOD == 0 && s.dstLOD == 0);
    copy_box(target_of(s), source_of(s), s.WidthInBytes, s.Height, s.Depth, mode, handle);
}

// No copy in a batch may read or write what another writes.
void check_independent(const std::vector<Ref<CopyWork>>& batch) {
    std::map<CUdeviceptr, CUdeviceptr> written;
    const auto check = [&](CUdeviceptr start, size_t size) {
        auto next = written.lower_bound(start + size);
        if (next != written.begin() && std::prev(next)->second > start)
            violate(CUDA_ERROR_INVALID_VALUE, "copies in one batch depend on each other");
    };
    for (auto& work : batch) {
        check(work->to.address, work->width);
        written[work->to.address] = work->to.address + work->width;
    }
    for (auto& work : batch) check(work->from.address, work->width);
}

}  // namespace

Region::Region(CUdeviceptr address, size_t pitch, size_t width, size_t height, size_t plane_pitch, size_t depth)
    : allocation(live_allocation_at(address)),
      address(address),
      pitch(pitch),
      plane_pitch(plane_pitch),
      rows_per_plane(height) {
    size_t span, planes;
    require(address && !__builtin_mul_overflow(pitch, height - 1, &span) &&
            !__builtin_mul_overflow(plane_pitch, depth - 1, &planes) &&
            !__builtin_add_overflow(span, planes, &span) && !__builtin_add_overflow(span, width, &span));
    require(span <= SIZE_MAX - address);
    require(allocation ? allocation->holds(address, span) : !overlaps_allocation(address, span));
}

bool Region::same_kind_as(const Region& other) const {
    if (pageable() || other.pageable()) return pageable() == other.pageable();
    const Allocation &mine = *allocation, &theirs = *other.allocation;
    const bool same_context = !mine.context || !theirs.context || mine.context == theirs.context;
    return on_device() == other.on_device() && mine.device == theirs.device && same_context;
}

std::byte* Region::open(const Operation& operation, Ref<Storage>& hold) const {
    if (pageable()) return reinterpret_cast<std::byte*>(address);
    hold = touch(*allocation, operation);
    return hold ? hold->bytes + (address - allocation->address) : nullptr;
}

void CopyWork::run(const Operation& operation) const {
    Ref<Storage> hold_to, hold_from;
    std::byte* target = to.open(operation, hold_to);
    const std::byte* source = staged.empty() ? from.open(operation, hold_from) : staged.data();
    if (!target || !source) return;
    run_transfer(operation, width * rows, [&] {
        for (size_t row = 0; row < rows; ++row)
            memcpy(target + to.offset_of(row), source + (staged.empty() ? from.offset_of(row) : row * width),
                   width);
    });
}

bool CopyWork::can_become(const Work& other) const {
    auto& copy = static_cast<const CopyWork&>(other);
    return to.same_kind_as(copy.to) && from.same_kind_as(copy.from);
}

OFFER(cuMemcpy, 4000, health, (CUdeviceptr to, CUdeviceptr from, size_t size)) {
    copy(any(to), any(from), size, Mode::plain);
}

OFFER(cuMemcpyAsync, 4000, health, (CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream)) {
    copy(any(to), any(from), size, Mode::async, stream);
}

OFFER(cuMemcpyHtoD, 3020, health, (CUdeviceptr to, const void* from, size_t size)) {
    copy(device(to), host(from), size, Mode::plain);
}

OFFER(cuMemcpyHtoDAsync, 3020, health, (CUdeviceptr to, const void* from, size_t size, CUstream stream)) {
    copy(device(to), host(from), size, Mode::async, stream);
}

OFFER(cuMemcpyDtoH, 3020, health, (void* to, CUdeviceptr from, size_t size)) {
    copy(host(to), device(from), size, Mode::plain);
}

OFFER(cuMemcpyDtoHAsync, 3020, health, (void* to, CUdeviceptr from, size_t size, CUstream stream)) {
    copy(host(to), device(from), size, Mode::async, stream);
}

OFFER(cuMemcpyDtoD, 3020, health, (CUdeviceptr to, CUdeviceptr from, size_t size)) {
    copy(device(to), device(from), size, Mode::plain);
}

OFFER(cuMemcpyDtoDAsync, 3020, health, (CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream)) {
    copy(device(to), device(from), size, Mode::async, stream);
}

OFFER(cuMemcpyPeer, 4000, health,
      (CUdeviceptr to, CUcontext to_context, CUdeviceptr from, CUcontext from_context, size_t size)) {
    copy_peer(to, to_context, from, from_context, size, Mode::plain);
}

OFFER(cuMemcpyPeerAsync, 4000, health,
      (CUdeviceptr to, CUcontext to_context, CUdeviceptr from, CUcontext from_context, size_t size,
       CUstream stream)) {
    copy_peer(to, to_context, from, from_context, size, Mode::async, stream);
}

OFFER(cuMemcpy2D, 3020, health, (const CUDA_MEMCPY2D* shape)) { copy_2d(shape, Mode::plain); }

OFFER(cuMemcpy2DUnaligned, 3020, health, (const CUDA_MEMCPY2D* shape)) { copy_2d(shape, Mode::plain); }

OFFER(cuMemcpy2DAsync, 3020, health, (const CUDA_MEMCPY2D* shape, CUstream stream)) {
    copy_2d(shape, Mode::async, stream);
}

OFFER(cuMemcpy3D, 3020, health, (const CUDA_MEMCPY3D* shape)) { copy_3d(out(shape), Mode::plain); }

OFFER(cuMemcpy3DAsync, 3020, health, (const CUDA_MEMCPY3D* shape, CUstream stream)) {
    copy_3d(out(shape), Mode::async, stream);
}

OFFER(cuMemcpy3DPeerAsync, 4000, health, (const CUDA_MEMCPY3D_PEER* shape, CUstream handle)) {
    auto stream = stream_for_peer_copy(handle);
    const CUDA_MEMCPY3D_PEER& s = out(shape);
    const size_t width = s.WidthInBytes, height = s.Height, depth = s.Depth;
    auto work = plan(corner(target_of(s), width, height, depth), corner(source_of(s), width, height, depth),
                     width, height, depth);
    require(s.srcLOD == 0 && s.dstLOD == 0);
    issue_as_peer(*stream, work, s.dstContext, s.srcContext, Mode::async);
}

OFFER(cuGraphAddMemcpyNode, 10000, health,
      (CUgraphNode* node, CUgraph graph, const CUgraphNode* dependencies, size_t count,
       const CUDA_MEMCPY3D* shape, CUcontext context)) {
    const CUDA_MEMCPY3D& s = out(shape);
    const size_t width = s.WidthInBytes, height = s.Height, depth = s.Depth;
    auto work = plan(corner(target_of(s), width, height, depth), corner(source_of(s), width, height, depth),
                     width, height, depth);
    require(node && work && s.srcLOD == 0 && s.dstLOD == 0);
    check_pool_access(work, *usable_context(context));
    count_route(*work);
    *node = add_node(*find_graph(graph), work, dependencies, count);
}

OFFER(cuMemcpyBatchAsync, 13000, health,
      (CUdeviceptr* targets, CUdeviceptr* sources, size_t* sizes, size_t count,
       CUmemcpyAttributes* attributes, size_t* first_copies, size_t attribute_count, CUstream handle)) {
    current_context();
    auto stream = working_stream(handle);
    require(!stream->is_legacy && targets && sources && sizes && attributes && first_copies);
    require(attribute_count > 0 && attribute_count <= count && first_copies[0] == 0);
    if (stream->capture) not_simulated("capturing a batch of copies");

    std::vector<Ref<CopyWork>> batch;
    bool must_finish = false;
    for (size_t k = 0; k < attribute_count; ++k) {
        const size_t end = k + 1 < attribute_count ? first_copies[k + 1] : count;
        const CUmemcpySrcAccessOrder order = attributes[k].srcAccessOrder;
        require(first_copies[k] < end && end <= count);
        require(order >= CU_MEMCPY_SRC_ACCESS_ORDER_STREAM && order <= CU_MEMCPY_SRC_ACCESS_ORDER_ANY);
        for (size_t i = first_copies[k]; i < end; ++i) {
            auto work = check_pool_access(plan(any(targets[i]), any(sources[i]), sizes[i]), *stream->context);
            if (!work) continue;
            batch.push_back(work);
            if (order != CU_MEMCPY_SRC_ACCESS_ORDER_DURING_API_CALL) continue;
            if (work->from.on_device())
                must_finish = true;
            else
                stage(*work);
        }
    }
    check_independent(batch);
    if (batch.empty()) return;
    for (auto& work : batch) count_route(*work);
    for (auto work = batch.rbegin(); work != batch.rend(); ++work) enqueue(*stream, *work);
    stream->queue->take_slot();
    if (must_finish) wait(stream->queue->tail().point);
}

}  // namespace simcuda
