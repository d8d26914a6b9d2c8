// Loads, stores, atomics and address conversion.
#include <algorithm>
#include <cmath>

#include "floats.h"

namespace simcuda::kernels {
namespace {

// A loop that polls memory is probably waiting for another thread, so it gives way sooner.
constexpr int patience_per_poll = 256;

[[noreturn]] void misaligned(const Warp& warp, int lane, u64 address, size_t bytes) {
    warp.fault(lane, Status::misaligned_address,
               "misaligned access of " + std::to_string(bytes) + " bytes at " + hex(address));
}

// Calls visit(lane, host pointer) for the address in each active lane, once that has been checked.
template <class Visit>
inline void for_each_access(Warp& warp, const Instruction& instruction, size_t bytes, bool write, Visit visit) {
    const u64* base = warp[instruction.in[0]];
    const u64 offset = instruction.offset;
    const u64 address_mask = instruction.space == Space::shared ? window_size - 1 : ~u64{0};
    Window window;
    u64 starts = 0;  // how many addresses in the window can start an access
    for (Mask mask = warp.active; mask; mask &= mask - 1) {
        const int lane = first_lane(mask);
        const u64 address = (base[lane] + offset) & address_mask;
        if (__builtin_expect(address & (bytes - 1), 0)) misaligned(warp, lane, address, bytes);
        if (__builtin_expect(address - window.begin >= starts, 0)) {
            window = warp.window(instruction.space, address, bytes, write, lane);
            starts = window.size - bytes + 1;
        }
        visit(lane, window.at(address, lane));
    }
}

// The usual case: a whole warp, aligned and inside one window. The host address of each lane is then its
// base register plus the result. Anything else gives zero, and is left to for_each_access.
uintptr_t displacement(Warp& warp, const Instruction& instruction, size_t bytes, bool write) {
    if (warp.active != all_lanes) return 0;
    const u64* base = warp[instruction.in[0]];
    const u64 address_mask = instruction.space == Space::shared ? window_size - 1 : ~u64{0};
    const u64 first = (base[0] + instruction.offset) & address_mask;
    if (first & (bytes - 1)) return 0;
    const Window window = warp.window(instruction.space, first, bytes, write, 0);
    if (window.lane_stride) return 0;
    const u64 to_position = first - base[0] - window.begin, last_position = window.size - bytes;
    u64 outside = 0, differences = 0;
    for (int lane = 0; lane < warp_size; ++lane) {
        const u64 position = base[lane] + to_position;
        outside |= position | (last_position - position);  // sets the top bit unless it is in the window
        differences |= base[lane] ^ base[0];
    }
    if (outside >> 63 || differences & (bytes - 1)) return 0;
    return reinterpret_cast<uintptr_t>(window.host) + to_position;
}

// As for_each_access, but quicker for the usual case and larger.
template <class Visit>
inline void for_each_plain_access(Warp& warp, const Instruction& instruction, size_t bytes, bool write, Visit visit) {
    const uintptr_t to_host = displacement(warp, instruction, bytes, write);
    if (!to_host) return for_each_access(warp, instruction, bytes, write, visit);
    const u64* base = warp[instruction.in[0]];
#pragma GCC unroll 4
    for (int lane = 0; lane < warp_size; ++lane) visit(lane, reinterpret_cast<std::byte*>(base[lane] + to_host));
}

// Relaxed atomics cost nothing, and other streams and the host may be using the same memory.
template <class T, int count>
void load(Warp& warp, const Instruction& instruction) {
    u64* out[count];
    for (int i = 0; i < count; ++i) out[i] = warp[instruction.out[i]];
    for_each_plain_access(warp, instruction, count * sizeof(T), false, [&](int lane, std::byte* host) {
        for (int i = 0; i < count; ++i)
            out[i][lane] = __atomic_load_n(reinterpret_cast<T*>(host) + i, __ATOMIC_RELAXED);
    });
}

template <class T, int count>
void store(Warp& warp, const Instruction& instruction) {
    const u64* in[count];
    for (int i = 0; i < count; ++i) in[i] = warp[instruction.in[i + 1]];
    for_each_plain_access(warp, instruction, count * sizeof(T), true, [&](int lane, std::byte* host) {
        for (int i = 0; i < count; ++i)
            __atomic_store_n(reinterpret_cast<T*>(host) + i, T(in[i][lane]), __ATOMIC_RELAXED);
    });
}

template <class Make>
Handler for_memory_type(Type type, Make make) {
    if (type.kind == Type::predicate) return nullptr;
    if (type.bytes() == 1) return type.is_signed() ? make(int8_t{}) : make(u8{});
    return for_integer({type.is_signed() ? type.kind : Type::untyped, u8(8 * type.bytes())}, make);
}

void fence(Warp&, const Instruction&) { std::atomic_thread_fence(std::memory_order_seq_cst); }
void note_poll(Warp& warp, const Instruction&) { warp.patience -= patience_per_poll; }

// Returns whether the access is one that threads synchronise through.
bool take_ordering(Decoder& d) {
    d.take_one_of({"cta", "cluster", "gpu", "sys"});
    d.take("mmio");
    d.take("weak");
    return d.take_one_of({"volatile", "relaxed", "acquire", "release", "acq_rel"}) >= 0;
}

void ignore_cache_hints(Decoder& d) {
    d.take("nc");
    d.take_one_of({"ca", "cg", "cs", "lu", "cv", "wb", "wt"});
    if (d.take("L2::cache_hint")) d.operand(d.operand_count() - 1);
    d.ignore_prefixed("L1::");
    d.ignore_prefixed("L2::");
}

std::vector<Operand> take_elements(Decoder& d, size_t position) {
    const size_t count = size_t{1} << (d.take_one_of({"v2", "v4"}) + 1);
    if (d.take("v8")) d.unsupported();
    const Operand& operand = d.operand(position);
    auto elements = operand.kind == Operand::list ? operand.items : std::vector{operand};
    if (elements.size() != count) d.invalid("Argument vector size mismatch");
    return elements;
}

Instruction& emit_access(Decoder& d, Handler handler, Space space, Address address) {
    Instruction& instruction = d.emit(handler, sink_slot, {address.base});
    instruction.space = space;
    instruction.offset = address.offset;
    return instruction;
}

void load_rule(Decoder& d) {
    const bool ordered = take_ordering(d);
    ignore_cache_hints(d);
    const Space space = d.take_space();
    const auto elements = take_elements(d, 0);
    const Handler handler = for_memory_type(d.take_type(), [&](auto tag) {
        using T = decltype(tag);
        return elements.size() == 1 ? load<T, 1> : elements.size() == 2 ? load<T, 2> : load<T, 4>;
    });
    Instruction& instruction = emit_access(d, handler, space, d.address(1, space));
    for (size_t i = 0; i < elements.size(); ++i) instruction.out[i] = d.destination(elements[i]);
    if (!ordered) return;
    d.emit(fence);
    d.emit(note_poll);
}

void store_rule(Decoder& d) {
    if (take_ordering(d)) d.emit(fence);
    ignore_cache_hints(d);
    const Space space = d.take_space();
    if (space == Space::constant) d.invalid("Constant memory cannot be written");
    const Type type = d.take_type();
    std::vector<Slot> values;
    for (const Operand& value : take_elements(d, 1)) values.push_back(d.source(value, type));
    const Handler handler = for_memory_type(type, [&](auto tag) {
        using T = std::make_unsigned_t<decltype(tag)>;
        return values.size() == 1 ? store<T, 1> : values.size() == 2 ? store<T, 2> : store<T, 4>;
    });
    std::copy(values.begin(), values.end(), emit_access(d, handler, space, d.address(0, space)).in + 1);
}

// Replaces the value in memory with update(old, b, c), atomically with respect to the whole host.
template <class T, class Update>
Handler atomically(Update update) {
    static const Update kept = update;
    return [](Warp& warp, const Instruction& instruction) {
        const u64 *b = warp[instruction.in[1]], *c = warp[instruction.in[2]];
        u64* out = warp[instruction.out[0]];
        for_each_access(warp, instruction, sizeof(T), true, [&](int lane, std::byte* host) {
            T* place = reinterpret_cast<T*>(host);
            T old = __atomic_load_n(place, __ATOMIC_RELAXED);
            while (!__atomic_compare_exchange_n(place, &old, T(kept(old, T(b[lane]), T(c[lane]))), true,
                                                __ATOMIC_SEQ_CST, __ATOMIC_RELAXED)) {
            }
            out[lane] = old;
        });
    };
}

u32 add_halves(u32 a, u32 b, Type::Kind kind) {
    return round_to_small(widen_small(a, kind) + widen_small(b, kind), kind, Rounding::nearest, false);
}

template <Type::Kind kind>
Handler atomic_half_add(bool packed) {
    if (!packed) return atomically<u16>([](u16 a, u16 b, u16) { return add_halves(a, b, kind); });
    return atomically<u32>(
        [](u32 a, u32 b, u32) { return add_halves(a, b, kind) | add_halves(a >> 16, b >> 16, kind) << 16; });
}

float flushed(float value) { return std::fpclassify(value) == FP_SUBNORMAL ? std::copysign(0.0f, value) : value; }

Handler atomic_float_add(Type type, Space space) {
    if (type.is(Type::ieee, 16)) return atomic_half_add<Type::ieee>(type.packed);
    if (type.kind == Type::bfloat) return atomic_half_add<Type::bfloat>(type.packed);
    if (type.bits == 64) {
        return atomically<u64>(
            [](u64 a, u64 b, u64) { return to_register(bit_cast<double>(a) + bit_cast<double>(b)); });
    }
    if (space == Space::shared) {
        return atomically<u32>([](u32 a, u32 b, u32) { return to_register(bit_cast<float>(a) + bit_cast<float>(b)); });
    }
    return atomically<u32>([](u32 a, u32 b, u32) {
        return to_register(flushed(flushed(bit_cast<float>(a)) + flushed(bit_cast<float>(b))));
    });
}

enum class Atomic {
    add,
    bit_and,
    bit_or,
    bit_xor,
    increment,
    decrement,
    least,
    greatest,
    exchange,
    compare_and_swap
};

Handler atomic_integer(Type type, Atomic operation) {
    if (operation == Atomic::least || operation == Atomic::greatest) {
        return for_word(type, [&](auto tag) {
            using T = decltype(tag);
            return operation == Atomic::least ? atomically<T>([](T a, T b, T) { return std::min(a, b); })
                                              : atomically<T>([](T a, T b, T) { return std::max(a, b); });
        });
    }
    return for_integer(type, [&](auto tag) {
        using T = std::make_unsigned_t<decltype(tag)>;
        switch (operation) {
        case Atomic::add: return atomically<T>([](T a, T b, T) { return a + b; });
        case Atomic::bit_and: return atomically<T>([](T a, T b, T) { return a & b; });
        case Atomic::bit_or: return atomically<T>([](T a, T b, T) { return a | b; });
        case Atomic::bit_xor: return atomically<T>([](T a, T b, T) { return a ^ b; });
        case Atomic::increment: return atomically<T>([](T a, T b, T) { return a >= b ? 0 : a + 1; });
        case Atomic::decrement: return atomically<T>([](T a, T b, T) { return a == 0 || a > b ? b : a - 1; });
        case Atomic::exchange: return atomically<T>([](T, T b, T) { return b; });
        default: return atomically<T>([](T a, T b, T c) { return a == b ? c : a; });
        }
    });
}

void check_whole_vector(Warp& warp, const Instruction& instruction) {
    for_each_access(warp, instruction, instruction.detail, true, [](int, std::byte*) {});
}

template <bool returns_old>
void atomic_rule(Decoder& d) {
    take_ordering(d);
    ignore_cache_hints(d);
    d.take("noftz");
    const Space space = d.take_space();
    const auto operation = static_cast<Atomic>(
        d.require_one_of({"add", "and", "or", "xor", "inc", "dec", "min", "max", "exch", "cas"}));
    const Type type = d.take_type();
    if (type.is_float() && operation != Atomic::add) d.unsupported();
    const Handler handler = type.is_float() ? atomic_float_add(type, space) : atomic_integer(type, operation);
    const Address address = d.address(returns_old, space);
    // Each element of a vector is atomic by itself.
    const auto values = take_elements(d, returns_old + 1);
    if (values.size() > 1) emit_access(d, check_whole_vector, space, address).detail = values.size() * type.bytes();
    std::vector<Slot> olds;
    for (const Operand& value : values) {
        const Slot b = d.source(value, type), old = d.temporary();
        const Slot c = operation == Atomic::compare_and_swap ? d.source(returns_old + 2, type) : b;
        Instruction& instruction = emit_access(d, handler, space, address);
        instruction.offset += olds.size() * type.bytes();
        instruction.in[1] = b;
        instruction.in[2] = c;
        instruction.out[0] = olds.emplace_back(old);
    }
    if (!returns_old) return;
    const Operand& results = d.operand(0);
    if (olds.size() > 1 && results.items.size() != olds.size()) d.invalid("Argument vector size mismatch");
    for (size_t i = 0; i < olds.size(); ++i)
        d.finish(d.destination(olds.size() > 1 ? results.items[i] : results), olds[i]);
    d.emit(note_poll);
}

u64 window_of(Space space) { return space == Space::shared ? shared_window : space == Space::local ? local_window : 0; }

void convert_address(Decoder& d) {
    const bool to_space = d.take("to");
    const Space space = d.take_space();
    if (space == Space::generic || d.take_type().bits != 64) d.unsupported();
    const u64 window = window_of(space);
    d.emit(add_bits(), d.destination(), {d.source(1), d.literal(to_space ? -window : window)});
}

void is_in_space(Decoder& d) {
    const Space space = d.take_space();
    if (space == Space::generic || space == Space::constant) d.unsupported();
    const Handler handler = space == Space::global
                                ? lanewise([](u64 a) { return a < shared_window; })
                                : lanewise([](u64 a, u64 window) { return a - window < window_size; });
    d.emit(handler, d.destination(),
           {d.source(1), d.literal(space == Space::param ? parameter_window : window_of(space))});
}

void fence_rule(Decoder& d) {
    take_ordering(d);
    d.take_one_of({"sc", "gl"});
    d.emit(fence);
}

void prefetch_rule(Decoder& d) {
    d.take_space();
    d.take_one_of({"L1", "L2"});
    ignore_cache_hints(d);
    d.operand(0);
}

// A cache policy changes no result.
void create_policy(Decoder& d) {
    d.require_one_of({"fractional"});
    d.ignore_prefixed("L2::");
    d.take_type();
    if (d.operand_count() > 1) d.operand(1);
    d.emit(copy_bits(), d.destination(), {d.literal(0)});
}

void copy_to_shared(Warp& warp, const Instruction& instruction) {
    const size_t bytes = instruction.detail;
    for_each_access(warp, instruction, bytes, true, [&](int lane, std::byte* host) {
        const u64 from = warp[instruction.in[1]][lane];
        const size_t present = std::min<size_t>(u32(warp[instruction.in[2]][lane]), bytes);
        std::memset(host, 0, bytes);
        if (present == 0) return;
        if (from % bytes) misaligned(warp, lane, from, bytes);
        std::memcpy(host, warp.locate(Space::global, from, present, false, lane), present);
    });
}

// cp.async copies at once, so there is never anything to wait for.
void asynchronous_copy(Decoder& d) {
    d.require_one_of({"async"});
    if (d.take("commit_group") || d.take("wait_all")) return;
    if (d.take("wait_group")) return static_cast<void>(d.operand(0));
    if (d.take_space() != Space::shared || d.take_space() != Space::global || d.take("bulk")) d.unsupported();
    const size_t operands = d.operand_count() - d.take("L2::cache_hint");
    if (operands < d.operand_count()) d.operand(operands);
    ignore_cache_hints(d);
    const u64 bytes = d.operand(2).value;
    if (bytes != 4 && bytes != 8 && bytes != 16) d.unsupported();
    const Operand& present = d.operand(operands > 3 ? 3 : 2);
    if (const Binding* binding = d.find(present.name); binding && binding->size < 4) d.unsupported();
    const Address from = d.address(1, Space::global);
    const Slot source = d.compute(add_bits(), {from.base, d.literal(from.offset)}), size = d.source(present);
    Instruction& instruction = emit_access(d, copy_to_shared, Space::shared, d.address(0, Space::shared));
    instruction.in[1] = source;
    instruction.in[2] = size;
    instruction.detail = bytes;
}

}  // namespace

void add_memory_rules(Rules& rules) {
    rules["ld"] = rules["ldu"] = load_rule;
    rules["st"] = store_rule;
    rules["atom"] = atomic_rule<true>;
    rules["red"] = atomic_rule<false>;
    rules["cvta"] = convert_address;
    rules["isspacep"] = is_in_space;
    rules["membar"] = rules["fence"] = fence_rule;
    rules["prefetch"] = rules["prefetchu"] = prefetch_rule;
    rules["createpolicy"] = create_policy;
    rules["cp"] = asynchronous_copy;
}

}  // namespace simcuda::kernels
