// Custom calls for the CUDA plugin that run a kernel of rtcore's on XLA's stream: y = 3 * x.
// The test hands over the driver's cuLaunchKernel and the kernel, so no CUDA toolkit is needed.
#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;

using Launch = int (*)(void* kernel, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                       void* stream, void** arguments, void** extra);
using Stream = struct CUstream_st*;

extern "C" {
Launch launch_kernel;
void* kernel;
}

static int triple(Stream stream, void* x, void* y, unsigned count) {
    void* arguments[] = {&x, &y};
    return launch_kernel(kernel, 1, 1, 1, count, 1, 1, 0, stream, arguments, nullptr);
}

static ffi::Error typed(Stream stream, ffi::Buffer<ffi::F32> x, ffi::ResultBuffer<ffi::F32> y) {
    const int status = triple(stream, x.typed_data(), y->typed_data(), x.element_count());
    return status == 0 ? ffi::Error::Success() : ffi::Error::Internal("cuLaunchKernel: " + std::to_string(status));
}

XLA_FFI_DEFINE_HANDLER_SYMBOL(triple_typed, typed,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::PlatformStream<Stream>>()
                                  .Arg<ffi::Buffer<ffi::F32>>()
                                  .Ret<ffi::Buffer<ffi::F32>>());
