// The environment switches, read once.
#include <cstdio>
#include <cstdlib>

#include "core.h"

namespace simcuda {
namespace {

[[noreturn]] void reject(const char* name, const char* expected) {
    fprintf(stderr, "simcuda: %s=%s is not %s\n", name, getenv(name), expected);
    _Exit(64);
}

uint64_t number(const char* name, uint64_t fallback, uint64_t limit) {
    const char* text = getenv(name);
    if (!text || !*text) return fallback;
    char* end;
    const uint64_t value = strtoull(text, &end, 10);
    const int shift = *end == 'K' ? 10 : *end == 'M' ? 20 : *end == 'G' ? 30 : 0;
    if (end == text || end[shift ? 1 : 0] || value > limit >> shift)
        reject(name, format("a whole number up to %lu (K, M or G may follow)", limit).c_str());
    return value << shift;
}

CUresult init_status() {
    const char* text = getenv("SIMCUDA_INIT");
    const std::string choice = text ? text : "";
    if (choice.empty()) return CUDA_SUCCESS;
    if (choice == "no-device") return CUDA_ERROR_NO_DEVICE;
    if (choice == "stub-library") return CUDA_ERROR_STUB_LIBRARY;
    if (choice == "driver-mismatch") return CUDA_ERROR_SYSTEM_DRIVER_MISMATCH;
    reject("SIMCUDA_INIT", "one of no-device, stub-library and driver-mismatch");
}

}  // namespace

const Settings& settings() {
    constexpr uint64_t gib = uint64_t(1) << 30;
    static const Settings values{
        int(number("SIMCUDA_DRIVER_VERSION", 13000, 99000)),
        int(number("SIMCUDA_DEVICES", 2, 16)),
        number("SIMCUDA_MEMORY", 16 * gib, 128 * gib),
        number("SIMCUDA_PINNED_MEMORY", 16 * gib, 128 * gib),
        number("SIMCUDA_DELAY_MS", 5, 86'400'000),
        init_status(),
        number("SIMCUDA_LEAKS", 0, 1) != 0,
        number("SIMCUDA_TRACE", 0, 1) != 0,
        number("SIMCUDA_POOLS", 256, 1 << 20),
        number("CUDA_DEVICE_MAX_CONNECTIONS", 0, 32),
        int(number("SIMCUDA_PEERS", 16, 16)),
        number("SIMCUDA_LOST_PEER_WRITES", 0, 1) != 0,
        int(number("SIMCUDA_ARCH", 90, 255)),
    };
    return values;
}

}  // namespace simcuda
