// What the simulated driver needs to load device code and run it.
//
// Layouts and resource figures come from the real cubin. Results come from interpreting the PTX that
// the cubin was assembled from, so they owe nothing to the way rtcore runs kernels on the CPU.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

namespace simcuda::kernels {

// The values are those of CUresult.
enum class Status : int {
    success = 0,
    invalid_image = 200,
    no_binary_for_gpu = 209,
    invalid_ptx = 218,
    unsupported_ptx_version = 222,
    illegal_address = 700,
    assertion = 710,
    illegal_instruction = 715,
    misaligned_address = 716,
    launch_failed = 719,
    not_supported = 801,  // valid on a GPU, but beyond the simulator
};

struct Outcome {
    Status status = Status::success;
    std::string message;  // the JIT log of a load, or what went wrong in a launch
    std::string printed = {};  // by a launch
    bool ok() const { return status == Status::success; }
};

struct Parameter {
    uint32_t offset = 0;
    uint32_t size = 0;
};

// What a kernel was compiled to demand of its launches.
struct ClusterDemands {
    uint32_t extents[3] = {};  // all zero unless it demands one shape
    uint32_t most_blocks = 0;  // zero for no limit
    bool is_explicit = false;  // it cannot run without a cluster
};

struct Kernel {
    std::string name;
    std::vector<Parameter> parameters;
    uint32_t parameter_bytes = 0;
    uint32_t static_shared_bytes = 0;
    uint32_t local_bytes = 0;
    uint32_t const_bytes = 0;
    uint32_t registers = 0;
    uint32_t max_threads = 1024;        // after __launch_bounds__ and register use
    uint32_t required_block[3] = {};    // all zero unless the kernel demands one block shape
    ClusterDemands cluster;
    int ptx_version = 0;                // as CU_FUNC_ATTRIBUTE_PTX_VERSION, such as 90
    int binary_version = 0;             // as CU_FUNC_ATTRIBUTE_BINARY_VERSION
    std::string cannot_run;             // empty, or why every launch gives not_supported
};

// A __device__, __constant__ or __managed__ variable, or a string literal.
struct Variable {
    std::string name;
    size_t size = 0;
    size_t alignment = 1;  // at most 256 unless the source asks for more
    bool constant = false;
    bool managed = false;
};

// Device addresses [begin, end) that a kernel may touch, and where they are on the host.
struct Range {
    uint64_t begin = 0;
    uint64_t end = 0;
    std::byte* host = nullptr;  // of begin; equal to begin modulo 16
    bool writable = true;
    std::shared_ptr<void> hold;  // optional; kept for as long as the range is cached
};

class Memory {
public:
    virtual ~Memory() = default;

    // Finds the live allocation that holds all of [address, address + size). Returning false ends
    // the launch with illegal_address, and `why` goes into its message.
    virtual bool resolve(uint64_t address, size_t size, bool write, Range& range, std::string& why) = 0;

    // Must change whenever a range stops being valid. A launch drops its cached ranges when it sees
    // a new value, and looks at least at every block, every loop iteration and every sleep.
    virtual const std::atomic<uint64_t>& epoch() const = 0;
};

struct Launch {
    uint32_t grid[3] = {1, 1, 1};
    uint32_t block[3] = {1, 1, 1};
    uint32_t dynamic_shared_bytes = 0;
    const void* parameters = nullptr;     // Kernel::parameter_bytes, packed at the Parameter offsets
    const uint64_t* variables = nullptr;  // the device address of each of Image::variables()
    Memory* memory = nullptr;
    const std::atomic<bool>* cancel = nullptr;  // optional; when set, run() returns launch_failed
    uint32_t cluster[3] = {1, 1, 1};
    bool cooperative = false;
};

struct Target {
    int architecture = 90;        // 10 * major + minor
    int driver_version = 13000;   // as cuDriverGetVersion; PTX newer than this is refused
};

// Immutable once loaded, so any number of threads may run its kernels at once.
class Image {
public:
    virtual ~Image() = default;

    // Reads a cubin, a fatbin or NUL-terminated PTX, and keeps no pointer into it.
    // Returns null unless outcome.ok().
    static std::shared_ptr<const Image> load(const void* data, const Target& target, Outcome& outcome);

    virtual const std::vector<Kernel>& kernels() const = 0;
    virtual const std::vector<Variable>& variables() const = 0;

    // Writes all Variable::size initial bytes of variables()[index]. An initialiser may point at
    // another variable, so this takes the device address of each of them.
    virtual void initialize(size_t index, const uint64_t* variables, void* host) const = 0;

    // Runs kernels()[index] to its end on the calling thread, one block after another unless the
    // launch is cooperative. The caller has checked the launch against the device's and the kernel's
    // limits. What the kernel prints is in the outcome. Failed assertions go to stderr before this
    // returns. Never throws.
    virtual Outcome run(size_t index, const Launch& launch) const = 0;
};

}  // namespace simcuda::kernels
