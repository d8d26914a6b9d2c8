// Memsets.
#include "transfer.h"

namespace simcuda {
namespace {

void fill(std::byte* row, size_t bytes, unsigned value, size_t element_size) {
    constexpr size_t longest_run = 64 << 10;  // stays in the cache
    memcpy(row, &value, element_size);
    for (size_t done = element_size; done < bytes;) {
        const size_t run = std::min({done, bytes - done, longest_run});
        memcpy(row + done, row, run);
        done += run;
    }
}

template <class Element>
void set(CUdeviceptr address, size_t pitch, Element value, size_t width, size_t height, CUstream handle,
         bool plain = false) {
    current_context();
    auto stream = working_stream(handle);
    if (width == 0 || height == 0) return;
    constexpr size_t element_size = sizeof(Element);
    require(width <= SIZE_MAX / element_size && address % element_size == 0);
    require(height == 1 || (pitch % element_size == 0 && pitch >= width * element_size));
    auto work = std::make_shared<MemsetWork>();
    work->to = Region(address, pitch, width * element_size, height);
    require(!work->to.pageable() && work->to.writable());
    work->width = width;
    work->height = height;
    work->value = value;
    work->element_size = element_size;
    work->from_plain_call = plain && !stream->capture;
    submit(*stream, work);
    if (work->from_plain_call && (!work->to.on_device() || work->to.managed())) synchronize(*stream);
}

template <class Element>
void set_plain(CUdeviceptr address, size_t pitch, Element value, size_t width, size_t height) {
    set(address, pitch, value, width, height, nullptr, true);
}

}  // namespace

void MemsetWork::run(const Operation& operation) const {
    Ref<Storage> hold;
    std::byte* target = to.open(operation, hold);
    if (!target) return;
    const size_t row_bytes = width * element_size;
    run_transfer(operation, row_bytes * height, [&] {
        for (size_t row = 0; row < height; ++row)
            fill(target + row * to.pitch, row_bytes, value, element_size);
    });
}

// Resizing a 1D memset may fail on hardware, so here it always does.
bool MemsetWork::can_become(const Work& other) const {
    auto& next = static_cast<const MemsetWork&>(other);
    return to.same_kind_as(next.to) && width == next.width && height == next.height &&
           element_size == next.element_size && (height == 1 || to.pitch == next.to.pitch);
}

OFFER(cuMemsetD8, 3020, health, (CUdeviceptr to, unsigned char value, size_t count)) {
    set_plain(to, 0, value, count, 1);
}

OFFER(cuMemsetD8Async, 3020, health, (CUdeviceptr to, unsigned char value, size_t count, CUstream stream)) {
    set(to, 0, value, count, 1, stream);
}

OFFER(cuMemsetD2D8, 3020, health,
      (CUdeviceptr to, size_t pitch, unsigned char value, size_t width, size_t height)) {
    set_plain(to, pitch, value, width, height);
}

OFFER(cuMemsetD2D8Async, 3020, health,
      (CUdeviceptr to, size_t pitch, unsigned char value, size_t width, size_t height, CUstream stream)) {
    set(to, pitch, value, width, height, stream);
}

OFFER(cuMemsetD16, 3020, health, (CUdeviceptr to, unsigned short value, size_t count)) {
    set_plain(to, 0, value, count, 1);
}

OFFER(cuMemsetD16Async, 3020, health, (CUdeviceptr to, unsigned short value, size_t count, CUstream stream)) {
    set(to, 0, value, count, 1, stream);
}

OFFER(cuMemsetD2D16, 3020, health,
      (CUdeviceptr to, size_t pitch, unsigned short value, size_t width, size_t height)) {
    set_plain(to, pitch, value, width, height);
}

OFFER(cuMemsetD2D16Async, 3020, health,
      (CUdeviceptr to, size_t pitch, unsigned short value, size_t width, size_t height, CUstream stream)) {
    set(to, pitch, value, width, height, stream);
}

OFFER(cuMemsetD32, 3020, health, (CUdeviceptr to, unsigned value, size_t count)) {
    set_plain(to, 0, value, count, 1);
}

OFFER(cuMemsetD32Async, 3020, health, (CUdeviceptr to, unsigned value, size_t count, CUstream stream)) {
    set(to, 0, value, count, 1, stream);
}

OFFER(cuMemsetD2D32, 3020, health,
      (CUdeviceptr to, size_t pitch, unsigned value, size_t width, size_t height)) {
    set_plain(to, pitch, value, width, height);
}

OFFER(cuMemsetD2D32Async, 3020, health,
      (CUdeviceptr to, size_t pitch, unsigned value, size_t width, size_t height, CUstream stream)) {
    set(to, pitch, value, width, height, stream);
}

}  // namespace simcuda
