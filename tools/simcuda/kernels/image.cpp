// Loads an image: pairs what a cubin says about its kernels with the PTX that runs them.
#include "image.h"

#include <cfenv>
#include <cstdio>
#include <map>

#include "containers.h"
#include "machine.h"
#include "ptx_store.h"

namespace simcuda::kernels {

void fail(Status status, const std::string& message) { throw Failure{status, message}; }

std::string hex(uint64_t value) {
    char text[24];
    std::snprintf(text, sizeof text, "0x%llx", static_cast<unsigned long long>(value));
    return text;
}

namespace {

constexpr uint32_t most_static_shared_bytes = 48 * 1024;
// PTX leaves this to the assembler. Any block size fits with this many.
constexpr uint32_t registers_assumed_for_ptx = 32;

void check_ptx_suits(const PtxHeader& header, const Target& target) {
    // CUDA 13.n reads PTX up to 9.n.
    const std::pair newest(target.driver_version / 1000 - 4, target.driver_version % 1000 / 10);
    if (std::pair(header.major, header.minor) > newest) {
        fail(Status::unsupported_ptx_version, "ptxas application ptx input, line 1; fatal   : Unsupported .version " +
                                                  std::to_string(header.major) + "." + std::to_string(header.minor) +
                                                  "; current version is '" + std::to_string(newest.first) + "." +
                                                  std::to_string(newest.second) + "'");
    }
    if (header.architecture > target.architecture ||
        (header.exact_architecture && header.architecture != target.architecture)) {
        invalid_ptx(1, "PTX for sm_" + std::to_string(header.architecture) + " cannot be compiled for sm_" +
                           std::to_string(target.architecture));
    }
}

void emit(const std::string& text, std::FILE* stream) {
    if (text.empty()) return;
    std::fwrite(text.data(), 1, text.size(), stream);
    std::fflush(stream);
}

class LoadedImage final : public Image {
public:
    void load_ptx(std::string_view text, const Target& target) {
        const PtxHeader header = parse_header(text);
        check_ptx_suits(header, target);
        const ModuleSyntax module = parse_module(text);
        adopt(decode(module));
        for (const FunctionSyntax& syntax : module.functions) {
            if (!syntax.is_kernel || !syntax.defined) continue;
            Kernel& kernel = kernels_.emplace_back(describe(syntax));
            kernel.ptx_version = header.architecture;
            kernel.binary_version = target.architecture;
        }
    }

    void load_cubin(const void* data, const Target& target, const std::string& bundled_ptx) {
        Cubin cubin = read_cubin(data, target);
        kernels_ = std::move(cubin.kernels);
        try {
            std::string ptx = stored_ptx(data);
            if (ptx.empty()) ptx = bundled_ptx;
            if (ptx.empty()) ptx = cubin.ptx;
            if (ptx.empty()) {
                fail(Status::not_supported,
                     "the simulator runs PTX and has none for this cubin (" + ptx_path(data) +
                         " is missing): compile it with -lineinfo, or "
                         "from Python under scripts/simulate, or call simcuda.nvrtc_shim.register_ptx");
            }
            adopt(decode(parse_module(ptx)));
            for (Kernel& kernel : kernels_) attach(kernel);
        } catch (const Failure& failure) {
            // A GPU would load this cubin, so only its launches fail.
            for (Kernel& kernel : kernels_) kernel.cannot_run = failure.message;
            program_ = {};
            variables_ = std::move(cubin.variables);
            cubin_initial_bytes_ = std::move(cubin.initial_bytes);
        }
    }

    const std::vector<Kernel>& kernels() const override { return kernels_; }
    const std::vector<Variable>& variables() const override { return variables_; }

    void initialize(size_t index, const uint64_t* addresses, void* host) const override {
        char* out = static_cast<char*>(host);
        std::fill_n(out, variables_[index].size, 0);
        if (!cubin_initial_bytes_.empty()) {
            std::copy(cubin_initial_bytes_[index].begin(), cubin_initial_bytes_[index].end(), out);
            return;
        }
        const Declaration& declaration = *declarations_[index];
        for (const auto& [operand, byte_mask] : declaration.initializers) {
            uint64_t bits = operand.kind == Operand::symbol ? address_of(operand.name, addresses) + operand.value
                                                            : literal_bits(operand, declaration.type);
            if (byte_mask) bits = (bits & byte_mask) >> __builtin_ctzll(byte_mask);
            std::memcpy(out, &bits, std::min<size_t>(declaration.type.bytes(), sizeof bits));
            out += declaration.type.bytes();
        }
    }

    Outcome run(size_t index, const Launch& launch) const override {
        const Kernel& kernel = kernels_[index];
        if (!kernel.cannot_run.empty()) return {Status::not_supported, kernel.name + ": " + kernel.cannot_run};
        std::fenv_t environment;  // the thread may have inherited another rounding mode, or flush-to-zero
        std::fegetenv(&environment);
        std::fesetenv(FE_DFL_ENV);
        Outcome outcome;
        std::vector<std::unique_ptr<Grid>> grids;
        try {
            const uint64_t count = launch.cooperative ? uint64_t{launch.grid[0]} * launch.grid[1] * launch.grid[2] : 1;
            const auto& places = program_.functions[linked_[index].function].parameters;
            while (grids.size() < count) {
                Grid& grid = *grids.emplace_back(std::make_unique<Grid>(program_, linked_[index], launch));
                for (size_t i = 0; i < places.size(); ++i) {
                    std::copy_n(static_cast<const std::byte*>(launch.parameters) + kernel.parameters[i].offset,
                                places[i].size, grid.parameters.data() + places[i].offset);
                }
            }
            launch.cooperative ? Grid::run_together(grids) : grids[0]->run();
        } catch (const Failure& failure) {
            outcome = {failure.status, kernel.name + ": " + failure.message};
        } catch (const std::bad_alloc&) {
            outcome = {Status::launch_failed, kernel.name + ": the simulator ran out of host memory"};
        }
        for (const auto& grid : grids) {
            outcome.printed += grid->printed;
            emit(grid->failed_assertions, stderr);
        }
        std::fesetenv(&environment);
        return outcome;
    }

private:
    void adopt(Program program) {
        program_ = std::move(program);
        for (uint32_t i = 0; i < program_.functions.size(); ++i) function_indices_[program_.functions[i].name] = i;
        for (const Symbol& symbol : program_.symbols) {
            const Declaration& declaration = symbol.declaration;
            if (declaration.space == Space::shared) continue;
            variable_indices_[declaration.name] = symbol.variable;
            declarations_.push_back(&declaration);
            variables_.push_back({declaration.name, declaration.size, declaration.alignment,
                                  declaration.space == Space::constant, declaration.managed});
        }
        for (const Declaration* declaration : declarations_) {
            for (const Initializer& initializer : declaration->initializers) {
                const std::string& name = initializer.value.name;
                if (!name.empty() && !variable_indices_.count(name) && !function_indices_.count(name)) {
                    invalid_ptx(1, "Unknown symbol '" + name + "' in the initializer of '" + declaration->name + "'");
                }
            }
        }
    }

    uint64_t address_of(const std::string& name, const uint64_t* addresses) const {
        const auto variable = variable_indices_.find(name);
        return variable != variable_indices_.end() ? addresses[variable->second]
                                                   : function_window + function_indices_.at(name);
    }

    // Gives a kernel of the cubin its code.
    void attach(Kernel& kernel) {
        const auto found = function_indices_.find(kernel.name);
        auto same_size = [](Parameter a, Extent b) { return a.size == b.size; };
        const Function* function = found == function_indices_.end() ? nullptr : &program_.functions[found->second];
        if (!function || !function->is_kernel ||
            !std::equal(kernel.parameters.begin(), kernel.parameters.end(), function->parameters.begin(),
                        function->parameters.end(), same_size)) {
            fail(Status::not_supported, "the PTX known for this cubin does not match its kernel " + kernel.name);
        }
        kernel.cannot_run = linked_.emplace_back(link(program_, found->second)).cannot_run;
    }

    // What the driver would learn by assembling a kernel that came as PTX.
    Kernel describe(const FunctionSyntax& syntax) {
        const uint32_t index = function_indices_.at(syntax.name);
        const Function& function = program_.functions[index];
        const LinkedKernel& linked = linked_.emplace_back(link(program_, index));
        if (linked.static_shared_bytes > most_static_shared_bytes) {
            invalid_ptx(syntax.body.front().line, "Entry function '" + syntax.name + "' uses too much shared data");
        }
        Kernel kernel;
        kernel.name = syntax.name;
        for (Extent parameter : function.parameters) kernel.parameters.push_back({parameter.offset, parameter.size});
        kernel.parameter_bytes = function.parameter_bytes;
        kernel.static_shared_bytes = linked.static_shared_bytes;
        kernel.local_bytes = function.local_bytes;
        for (const Variable& variable : variables_) kernel.const_bytes += variable.constant ? variable.size : 0;
        kernel.registers = registers_assumed_for_ptx;
        kernel.max_threads = syntax.max_threads;
        std::copy_n(syntax.required_block, 3, kernel.required_block);
        kernel.cluster = syntax.cluster;
        kernel.cannot_run = linked.cannot_run;
        return kernel;
    }

    Program program_;
    std::vector<Kernel> kernels_;
    std::vector<LinkedKernel> linked_;
    std::vector<Variable> variables_;
    std::vector<const Declaration*> declarations_;  // of variables_
    std::vector<std::string> cubin_initial_bytes_;  // in their place, when there is no PTX
    std::map<std::string, uint32_t> function_indices_;
    std::map<std::string, uint32_t> variable_indices_;
};

bool looks_like_text(std::string_view bytes) {
    auto is_control = [](unsigned char c) { return c < '\t' || (c > '\r' && c < ' ') || c == 0x7f; };
    return !bytes.empty() && static_cast<unsigned char>(bytes[0]) < 0x80 &&
           std::none_of(bytes.begin(), bytes.end(), is_control);
}

void load_into(LoadedImage& image, const void* data, const Target& target) {
    if (is_elf(data)) return image.load_cubin(data, target, {});
    if (is_fatbin(data)) {
        const auto [cubin, ptx] = read_fatbin(data, target);
        if (cubin.empty()) return image.load_ptx(ptx, target);
        if (cubin.size() < sizeof(Elf64_Ehdr) || !is_elf(cubin.data()) || cubin_size(cubin.data()) > cubin.size()) {
            fail(Status::invalid_image, "the cubin in the fatbin is truncated or damaged");
        }
        return image.load_cubin(cubin.data(), target, ptx);
    }
    const std::string_view text = static_cast<const char*>(data);
    if (!looks_like_text(text)) fail(Status::invalid_image, "the image is not a cubin, a fatbin or PTX");
    image.load_ptx(text, target);
}

}  // namespace

std::shared_ptr<const Image> Image::load(const void* data, const Target& target, Outcome& outcome) {
    try {
        auto image = std::make_shared<LoadedImage>();
        load_into(*image, data, target);
        outcome = {};
        return image;
    } catch (const Failure& failure) {
        outcome = {failure.status, failure.message};
        return nullptr;
    }
}

}  // namespace simcuda::kernels
