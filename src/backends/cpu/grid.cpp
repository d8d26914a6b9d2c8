#include "grid.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstring>

#include "block.h"
#include "checker.h"

namespace rtcore::cpu {
namespace {

// A thread keeps up to this much for shared and local memory between launches.
constexpr size_t KEPT_BYTES = 16 << 20;
// Unused memory on both sides, so that a small overrun of shared memory harms nothing else.
constexpr size_t MARGIN_BYTES = 4096;

// What a host thread needs to run blocks.
class Workspace {
public:
    ~Workspace() { unmap(); }

    void prepare(const Kernel& kernel, void* const* variables, const Shape& shape, Checker* checker) {
        if (std::memcmp(shape.block, context.block, sizeof context.block)) number_threads(shape.block);
        // An odd number of cache lines keeps the threads' stacks from competing for the same ones.
        context.local_stride = kernel.stack_bytes ? kernel.stack_bytes | 64 : 0;
        const size_t shared_bytes = (kernel.dynamic_offset + shape.dynamic_shared_bytes + 2 * MARGIN_BYTES) & ~(MARGIN_BYTES - 1);
        map(2 * MARGIN_BYTES + shared_bytes + size_t(end - warps_) * WARP * context.local_stride);
        context.shared = memory_ + MARGIN_BYTES, context.local = context.shared + shared_bytes;
        context.params = shape.params, context.variables = variables, context.checker = checker;
        context.services = SERVICES, context.first_warp = warps_;
        context.dynamic_offset = kernel.dynamic_offset, context.dynamic_bytes = shape.dynamic_shared_bytes;
        std::memcpy(context.grid, shape.grid, sizeof context.grid);
    }

    void move_to(uint64_t block) {
        const uint64_t row = block < context.grid[0] ? 0 : block / context.grid[0];
        context.block_index[0] = block - row * context.grid[0];
        context.block_index[2] = row < context.grid[1] ? 0 : row / context.grid[1];
        context.block_index[1] = row - uint64_t(context.block_index[2]) * context.grid[1];
        context.warp = warps_;
    }

    void trim() {
        if (nbytes_ > KEPT_BYTES) unmap();
    }

    RunContext context{};
    Block block{context};
    const Warp* end = nullptr;

private:
    void number_threads(const uint32_t* extents) {
        std::copy_n(extents, 3, context.block);
        const uint32_t threads = extents[0] * extents[1] * extents[2];
        uint32_t index[3] = {0, 0, 0};
        Warp* warp = warps_;
        for (uint32_t first = 0; first < threads; first += WARP, ++warp) {
            *warp = {{}, {1, 1, 1}, threads - first < WARP ? (1u << (threads - first)) - 1 : ~0u, first / WARP};
            for (uint32_t lane = 0; lane < WARP; ++lane) {
                for (uint32_t axis = 0; axis < 3; ++axis) {
                    warp->thread_index[axis][lane] = index[axis];
                    if (lane % 16 && index[axis] != warp->thread_index[axis][lane - 1] + (axis == 0)) warp->regular[axis] = 0;
                }
                if (++index[0] < extents[0] || first + lane + 1 >= threads) continue;
                index[0] = 0;
                if (++index[1] == extents[1]) index[1] = 0, ++index[2];
            }
        }
        end = warp;
    }

    void map(size_t nbytes) {
        if (nbytes <= nbytes_) return;
        unmap();
        void* memory = mmap(nullptr, nbytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
        if (memory == MAP_FAILED)
            throw Fault{RT_LAUNCH_FAILED, format("out of memory for a block's shared memory and stacks, which take %zu bytes", nbytes)};
        memory_ = static_cast<char*>(memory), nbytes_ = nbytes;
    }

    void unmap() {
        if (memory_) munmap(memory_, nbytes_);
        memory_ = nullptr, nbytes_ = 0;
    }

    Warp warps_[MAX_WARPS];
    char* memory_ = nullptr;
    size_t nbytes_ = 0;
};

template <class Body>
FaultPtr with_workspace(Body body) {
    thread_local std::unique_ptr<Workspace> own;
    FaultPtr fault;
    try {
        if (!own) own = std::make_unique<Workspace>();
        Workspace& workspace = *own;
        body(workspace);
        workspace.trim();
        return nullptr;
    } catch (const Fault& thrown) {
        fault = std::make_shared<Fault>(thrown);
    } catch (const std::bad_alloc&) {
        static const auto shortage = std::make_shared<Fault>(Fault{RT_LAUNCH_FAILED, "out of memory for a block's registers"});
        fault = shortage;
    }
    own.reset();  // a stack that overflowed is large
    return fault;
}

FaultPtr run_first_version(const Function& function, const Shape& shape, uint64_t first, uint64_t count) {
    if (!function.fits_this_thread())
        return std::make_shared<Fault>(Fault{
            RT_LAUNCH_FAILED, format("out of memory for the module's shared memory, which takes %zu bytes", function.thread_local_bytes)});
    char text[RT_TEXT_SIZE];
    text[0] = '\0';
    const rt_status status = function.head->run(&shape, first, count, text, sizeof text);
    if (status == RT_OK) return nullptr;
    return std::make_shared<Fault>(Fault{rt_status_is_fatal(status) ? status : RT_LAUNCH_FAILED, text});
}

}  // namespace

FaultPtr run_blocks(const Function& function, const Shape& shape, uint64_t first, uint64_t count) {
    if (!function.kernel) return run_first_version(function, shape, first, count);
    const Kernel& kernel = *function.kernel;
    return with_workspace([&](Workspace& workspace) {
        RunContext& context = workspace.context;
        workspace.prepare(kernel, kernel.program->variables, shape, nullptr);
        while (count) {
            // The kernel runs a whole row of blocks by itself, unless a warp has to wait.
            workspace.move_to(first);
            const uint32_t start = context.block_index[0];
            context.last_x = start + std::min<uint64_t>(count, shape.grid[0] - start) - 1;
            context.last_warp = workspace.end - 1;
            context.others = context.local_offset = 0;
            if (const uint32_t site = kernel.routine.code(&context, workspace.block.first_frame(kernel), 0))
                workspace.block.finish(kernel, workspace.end, site);
            const uint32_t done = context.last_x - start + 1;
            first += done, count -= done;
        }
    });
}

FaultPtr run_checked(const Function& function, const Shape& shape, const std::vector<rt_region>& regions) {
    const Kernel& kernel = *function.checked;
    return with_workspace([&](Workspace& workspace) {
        Checker checker(kernel, workspace.context);
        workspace.prepare(kernel, function.kernel->program->variables, shape, &checker);
        checker.begin_launch(regions);
        const uint64_t blocks = uint64_t{shape.grid[0]} * shape.grid[1] * shape.grid[2];
        for (uint64_t block = 0; block < blocks; ++block) {
            workspace.move_to(block);
            checker.begin_block(block);
            workspace.block.finish(kernel, workspace.end, 0);
            checker.end_block();
        }
    });
}

}  // namespace rtcore::cpu
