// Copies, and how long each kind blocks its caller.
#include "transfer.h"

namespace simcuda {
namespace {

constexpr size_t staging_size = 1 << 20;

enum class Side { any, host, device };
enum class Mode { plain, async };

struct End {
    CUdeviceptr address;
    Side side;
    size_t pitch = 0;
};

End host(const void* pointer) { return {CUdeviceptr(pointer), Side::host}; }
End device(CUdeviceptr address) { return {address, Side::device}; }
End any(CUdeviceptr address) { return {address, Side::any}; }

Region region_of(const End& end, size_t width, size_t height) {
    Region region(end.address, end.pitch, width, height);
    require(end.side != Side::device || !region.pageable());
    require(end.side != Side::host || !region.on_device());
    return region;
}

bool overlap(const Region& a, const Region& b, size_t width, size_t height) {
    for (size_t i = 0, j = 0; i < height && j < height;) {
        const CUdeviceptr row_a = a.address + i * a.pitch, row_b = b.address + j * b.pitch;
        if (row_a < row_b + width && row_b < row_a + width) return true;
        ++(row_a < row_b ? i : j);
    }
    return false;
}

// Null if there is nothing to copy.
Ref<CopyWork> plan(const End& to, const End& from, size_t width, size_t height = 1) {
    if (width == 0 || height == 0) return nullptr;
    auto work = std::make_shared<CopyWork>();
    work->to = region_of(to, width, height);
    work->from = region_of(from, width, height);
    work->width = width;
    work->height = height;
    if (overlap(work->to, work->from, width, height))
        violate(CUDA_ERROR_INVALID_VALUE, "the source and the destination overlap");
    return work;
}

void stage(CopyWork& work) {
    const auto* source = reinterpret_cast<const std::byte*>(work.from.address);
    for (size_t row = 0; row < work.height; ++row)
        work.staged.insert(work.staged.end(), source + row * work.from.pitch,
                           source + row * work.from.pitch + work.width);
}

void issue(Stream& stream, Ref<CopyWork> work, Mode mode) {
    if (!work) return;
    work->from_plain_call = mode == Mode::plain && !stream.capture;
    const Region &to = work->to, &from = work->from;
    if (stream.capture) return submit(stream, work);
    if (from.pageable() && to.on_device() && work->width * work->height <= staging_size) {
        // Blocks behind earlier work, then returns before the data has arrived.
        if (mode == Mode::plain)
            synchronize(stream);
        else
            wait(stream.queue->tail().point);
        stage(*work);
        return submit(stream, work);
    }
    const bool host_to_host = !to.on_device() && !from.on_device();
    const bool promised = host_to_host || (mode == Mode::plain && !(to.on_device() && from.on_device()));
    if (!promised && !to.pageable() && !from.pageable()) return submit(stream, work);
    enqueue(stream, work);
    const Mark mark = stream.queue->tail();
    wait(mark.point);
    if (promised) observe(mark);
}

void copy(const End& to, const End& from, size_t size, Mode mode, CUstream handle = nullptr) {
    current_context();
    auto stream = working_stream(handle);
    issue(*stream, plan(to, from, size), mode);
}

void copy_peer(CUdeviceptr to, CUcontext to_context, CUdeviceptr from, CUcontext from_context, size_t size,
               Mode mode, CUstream handle = nullptr) {
    current_context();
    auto stream = working_stream(handle);
    const int to_device = usable_context(to_context)->device,
              from_device = usable_context(from_context)->device;
    auto work = plan(device(to), device(from), size);
    if (!work) return;
    require(work->to.on_device() && work->to.allocation->device == to_device);
    require(work->from.on_device() && work->from.allocation->device == from_device);
    issue(*stream, work, mode);
}

End corner(CUmemorytype type, const void* host_base, CUdeviceptr device_base, size_t pitch, size_t x,
           size_t y, const CUDA_MEMCPY2D& shape) {
    if (type == CU_MEMORYTYPE_ARRAY) not_simulated("a copy with a CUDA array");
    require(type == CU_MEMORYTYPE_HOST || type == CU_MEMORYTYPE_DEVICE || type == CU_MEMORYTYPE_UNIFIED);
    require(pitch <= limits::pitch && (shape.Height <= 1 || (x <= pitch && shape.WidthInBytes <= pitch - x)));
    End end = type == CU_MEMORYTYPE_HOST     ? host(host_base)
              : type == CU_MEMORYTYPE_DEVICE ? device(device_base)
                                             : any(device_base);
    end.address += y * pitch + x;
    end.pitch = pitch;
    return end;
}

void copy_2d(const CUDA_MEMCPY2D* shape, Mode mode, CUstream handle = nullptr) {
    current_context();
    auto stream = working_stream(handle);
    const CUDA_MEMCPY2D& s = out(shape);
    const End to = corner(s.dstMemoryType, s.dstHost, s.dstDevice, s.dstPitch, s.dstXInBytes, s.dstY, s);
    const End from = corner(s.srcMemoryType, s.srcHost, s.srcDevice, s.srcPitch, s.srcXInBytes, s.srcY, s);
    issue(*stream, plan(to, from, s.WidthInBytes, s.Height), mode);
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

Region::Region(CUdeviceptr address, size_t pitch, size_t width, size_t height)
    : allocation(live_allocation_at(address)), address(address), pitch(pitch) {
    size_t span;
    require(address && !__builtin_mul_overflow(pitch, height - 1, &span) &&
            !__builtin_add_overflow(span, width, &span));
    require(span <= SIZE_MAX - address);
    require(allocation ? allocation->holds(address, span) : !overlaps_allocation(address, span));
}

bool Region::same_kind_as(const Region& other) const {
    if (pageable() || other.pageable()) return pageable() == other.pageable();
    return on_device() == other.on_device() &&
           (!on_device() || allocation->device == other.allocation->device);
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
    const size_t source_pitch = staged.empty() ? from.pitch : width;
    if (!target || !source) return;
    run_transfer(operation, width * height, [&] {
        for (size_t row = 0; row < height; ++row)
            memcpy(target + row * to.pitch, source + row * source_pitch, width);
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
            auto work = plan(any(targets[i]), any(sources[i]), sizes[i]);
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
    for (auto work = batch.rbegin(); work != batch.rend(); ++work) enqueue(*stream, *work);
    stream->queue->take_slot();
    if (must_finish) wait(stream->queue->tail().point);
}

}  // namespace simcuda
