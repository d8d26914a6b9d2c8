// The functions that the driver gives to device code: printf and assert.
#include <cstdio>

#include "lanewise.h"

namespace simcuda::kernels {
namespace {

constexpr size_t print_buffer_bytes = 1 << 20;

// One thread's view of a call.
class Call {
public:
    Call(Warp& warp, const Instruction& instruction, int lane)
        : warp_(warp), site_(warp.grid.program.calls[instruction.detail]), lane_(lane) {}

    u64 argument(size_t position) const {
        if (position >= site_.arguments.size()) warp_.fault(lane_, Status::illegal_instruction, "too few arguments");
        u64 value = 0;
        std::memcpy(&value, place(site_.arguments[position]), std::min<size_t>(site_.arguments[position].size, 8));
        return value;
    }
    void set_result(s32 value) const {
        if (!site_.results.empty() && site_.results[0].size >= 4) std::memcpy(place(site_.results[0]), &value, 4);
    }
    template <class T>
    T read(u64 address) const {
        T value;
        std::memcpy(&value, warp_.locate(Space::generic, address, sizeof value, false, lane_), sizeof value);
        return value;
    }
    std::string string(u64 address, size_t longest = SIZE_MAX) const {
        std::string text;
        while (text.size() < longest) {
            const char next = read<char>(address++);
            if (next == '\0') break;
            text += next;
        }
        return text;
    }

private:
    std::byte* place(Extent extent) const {
        return warp_.local_memory(lane_, warp_[local_base_slot][lane_] + extent.offset);
    }

    Warp& warp_;
    const CallSite& site_;
    int lane_;
};

template <class T>
std::string formatted(const std::string& specification, T value) {
    std::string text(std::max(std::snprintf(nullptr, 0, specification.c_str(), value), 0), '\0');
    std::snprintf(text.data(), text.size() + 1, specification.c_str(), value);
    return text;
}

// The arguments of printf lie one after another, each aligned to its size.
class Formatter {
public:
    explicit Formatter(const Call& call) : call_(call), next_(call.argument(1)) {}

    std::string format(const std::string& format) {
        std::string text;
        for (size_t at = 0; at < format.size();) {
            const size_t end =
                format[at] == '%' ? format.find_first_not_of("#0- +123456789.*hlzjt", at + 1) : format.npos;
            if (end == format.npos) {
                text += format[at++];
            } else {
                text += convert(format.substr(at, end - at), format[end]);
                at = end + 1;
            }
        }
        return text;
    }
    int arguments_used() const { return used_; }

private:
    template <class T>
    T take() {
        ++used_;
        next_ = align_up(next_, sizeof(T)) + sizeof(T);
        return call_.read<T>(next_ - sizeof(T));
    }

    std::string convert(const std::string& written, char conversion) {
        std::string prefix, length;
        for (char c : written) {
            if (c == '*')
                prefix += std::to_string(take<s32>());
            else
                (std::strchr("hlzjt", c) ? length : prefix) += c;
        }
        if (conversion == '%') return "%";
        if (conversion == 'c') return formatted(prefix + 'c', take<s32>());
        if (conversion == 'p') return formatted(prefix + 'p', reinterpret_cast<void*>(take<u64>()));
        if (std::strchr("fFeEgGaA", conversion)) return formatted(prefix + conversion, take<double>());
        if (std::strchr("diouxX", conversion)) {
            if (length.find_first_not_of('h') == length.npos)
                return formatted(prefix + length + conversion, take<s32>());
            return formatted(prefix + "ll" + conversion, take<long long>());
        }
        if (conversion != 's') return written + conversion;
        const u64 address = take<u64>();
        const size_t dot = prefix.find('.');
        const size_t longest = dot == prefix.npos ? SIZE_MAX : std::strtoul(prefix.c_str() + dot + 1, nullptr, 10);
        return formatted(prefix + 's', address ? call_.string(address, longest).c_str() : "(null)");
    }

    const Call& call_;
    u64 next_;
    int used_ = 0;
};

void print(Warp& warp, const Instruction& instruction) {
    std::string& printed = warp.grid.printed;
    for_each_lane(warp.active, [&](int lane) {
        const Call call(warp, instruction, lane);
        if (call.argument(0) == 0) return call.set_result(-1);
        Formatter formatter(call);
        printed += formatter.format(call.string(call.argument(0)));
        call.set_result(formatter.arguments_used());
    });
    // The buffer is circular, so the oldest output is lost.
    if (printed.size() > 2 * print_buffer_bytes) printed.erase(0, printed.size() - print_buffer_bytes);
}

// __assertfail(condition, file, line, function, character size)
void fail_assertion(Warp& warp, const Instruction& instruction) {
    for_each_lane(warp.active, [&](int lane) {
        const Call call(warp, instruction, lane);
        warp.grid.failed_assertions += call.string(call.argument(1)) + ":" + std::to_string(call.argument(2)) + ": " +
                                       call.string(call.argument(3)) + ": " + warp.thread_name(lane) + " Assertion `" +
                                       call.string(call.argument(0)) + "` failed.\n";
    });
    const int lane = first_lane(warp.active);
    const Call call(warp, instruction, lane);
    warp.fault(lane, Status::assertion, "assertion `" + call.string(call.argument(0)) + "` failed");
}

}  // namespace

Handler built_in_function(const std::string& name) {
    if (name == "vprintf") return print;
    if (name == "__assertfail") return fail_assertion;
    return nullptr;
}

}  // namespace simcuda::kernels
