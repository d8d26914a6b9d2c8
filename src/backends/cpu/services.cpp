#include "services.h"

#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cfenv>
#include <cmath>
#include <cstdlib>
#include <cstring>

#include "checker.h"
#include "threading.h"

namespace rtcore::cpu {
namespace {

template <class To, class From>
To bit_cast(From value) {
    To result{};
    std::memcpy(&result, &value, std::min(sizeof result, sizeof value));
    return result;
}

float from_half(uint32_t bits) {
    const uint32_t size = bits & 0x7fff, sign = (bits & 0x8000) << 16;
    if (size >= 0x7c00) return bit_cast<float>(sign | 0x7f800000 | size << 13);
    if (size < 0x400) return bit_cast<float>(sign | bit_cast<uint32_t>(size * 0x1p-24f));
    return bit_cast<float>(sign | ((size << 13) + (112 << 23)));
}

uint32_t to_half(float value) {
    const uint32_t bits = bit_cast<uint32_t>(value), size = bits & 0x7fffffff, sign = bits >> 16 & 0x8000;
    if (size > 0x7f800000) return 0x7fff;
    if (size >= 0x477ff000) return sign | 0x7c00;
    if (size < 113 << 23) return sign | uint32_t(std::nearbyint(std::fabs(value) * 0x1p24f));
    return sign | (size - (112 << 23) + 0xfff + (size >> 13 & 1)) >> 13;
}

float from_bfloat(uint32_t bits) { return bit_cast<float>(bits << 16); }

uint32_t to_bfloat(float value) {
    const uint32_t bits = bit_cast<uint32_t>(value);
    return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// Atomics. The rows are the addresses, the operands and then the old values, and the new values of a swap.

enum { ADD, MIN, MAX, AND, OR, XOR, EXCHANGE, COMPARE_AND_SWAP, INCREMENT, DECREMENT };

template <class Word, class Update>
void update_each(uint32_t mask, Row* rows, bool is_private, Update update) {
    for_each_lane(mask, [&](uint32_t lane) {
        auto* place = reinterpret_cast<Word*>(rows[0][lane]);
        Word old = __atomic_load_n(place, __ATOMIC_SEQ_CST);
        for (;;) {
            const Word next = update(old, Word(rows[1][lane]), lane);
            if (next == old) break;
            if (is_private) {
                *place = next;
                break;
            }
            if (__atomic_compare_exchange_n(place, &old, next, true, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST)) break;
        }
        rows[1][lane] = old;
    });
}

template <class Word>
void update_integers(uint32_t operation, uint32_t mask, Row* rows, bool is_private) {
    using Unsigned = std::make_unsigned_t<Word>;
    if (operation == ADD)
        return update_each<Unsigned>(mask, rows, is_private, [](Unsigned a, Unsigned b, uint32_t) { return a + b; });
    update_each<Word>(mask, rows, is_private, [=](Word old, Word value, uint32_t lane) -> Word {
        switch (operation) {
        case MIN: return std::min(old, value);
        case MAX: return std::max(old, value);
        case AND: return old & value;
        case OR: return old | value;
        case XOR: return old ^ value;
        case COMPARE_AND_SWAP: return old == value ? Word(rows[2][lane]) : old;
        case INCREMENT: return old >= value ? 0 : Unsigned(old) + 1;
        case DECREMENT: return old == 0 || old > value ? value : Unsigned(old) - 1;
        default: return value;
        }
    });
}

template <class Word, class Add>
void update_floats(uint32_t operation, uint32_t mask, Row* rows, bool is_private, Add add) {
    if (operation != ADD) return update_integers<Word>(operation, mask, rows, is_private);
    update_each<Word>(mask, rows, is_private, [=](Word a, Word b, uint32_t) { return Word(add(a, b)); });
}

template <class Float>
uint64_t add_floats(uint64_t a, uint64_t b) { return bit_cast<uint64_t>(bit_cast<Float>(a) + bit_cast<Float>(b)); }
uint32_t add_halves(uint32_t a, uint32_t b) { return to_half(from_half(a) + from_half(b)); }
uint32_t add_bfloats(uint32_t a, uint32_t b) { return to_bfloat(from_bfloat(a) + from_bfloat(b)); }
template <auto Add>
uint32_t add_pairs(uint32_t a, uint32_t b) { return Add(a, b) | Add(a >> 16, b >> 16) << 16; }

uint32_t atomic(Context*, uint32_t code, uint32_t mask, Row* rows) {
    const uint32_t operation = code & 15;
    const bool is_private = code >> 8;  // only one host thread uses a block's shared memory
    switch (code >> 4 & 15) {
    case 0: update_integers<uint16_t>(operation, mask, rows, is_private); break;
    case 1: update_integers<uint32_t>(operation, mask, rows, is_private); break;
    case 2: update_integers<uint64_t>(operation, mask, rows, is_private); break;
    case 3: update_integers<int32_t>(operation, mask, rows, is_private); break;
    case 4: update_integers<int64_t>(operation, mask, rows, is_private); break;
    case 5: update_floats<uint32_t>(operation, mask, rows, is_private, add_floats<float>); break;
    case 6: update_floats<uint64_t>(operation, mask, rows, is_private, add_floats<double>); break;
    case 7: update_floats<uint16_t>(operation, mask, rows, is_private, add_halves); break;
    case 8: update_floats<uint16_t>(operation, mask, rows, is_private, add_bfloats); break;
    case 9: update_floats<uint32_t>(operation, mask, rows, is_private, add_pairs<add_halves>); break;
    default: update_floats<uint32_t>(operation, mask, rows, is_private, add_pairs<add_bfloats>);
    }
    return 0;
}

// Arithmetic with a rounding mode. The rows are the operands, and the first gets the results.

template <class Float>
__attribute__((noinline)) void compute(uint32_t operation, uint32_t mask, Row* rows) {
    for_each_lane(mask, [&](uint32_t lane) {
        const auto operand = [&](int row) { return bit_cast<Float>(rows[row][lane]); };
        Float result;
        switch (operation) {
        case 0: result = operand(0) + operand(1); break;
        case 1: result = operand(0) * operand(1); break;
        case 2: result = std::fma(operand(0), operand(1), operand(2)); break;
        case 3: result = operand(0) / operand(1); break;
        case 4: result = std::sqrt(operand(0)); break;
        case 5: result = Float(int64_t(rows[0][lane])); break;
        default: result = Float(rows[0][lane]);
        }
        rows[0][lane] = bit_cast<uint64_t>(result);
    });
}

uint32_t rounded(Context*, uint32_t code, uint32_t mask, Row* rows) {
    constexpr int modes[] = {FE_TONEAREST, FE_TOWARDZERO, FE_DOWNWARD, FE_UPWARD};
    const int usual = std::fegetround();
    std::fesetround(modes[code >> 4 & 3]);
    (code >> 8 ? compute<double> : compute<float>)(code & 15, mask, rows);
    std::fesetround(usual);
    return 0;
}

// match and redux. The rows are the values, and the lanes that each one names, which gets its result.
uint32_t collect(Context*, uint32_t operation, uint32_t mask, Row* rows) {
    uint32_t last_named = 0, result = 0;
    for_each_lane(mask, [&](uint32_t lane) {
        const uint32_t named = rows[1][lane];
        if (operation == 0) {
            result = 0;
            for_each_lane(named, [&](uint32_t other) { result |= uint32_t(rows[0][other] == rows[0][lane]) << other; });
        } else if (named != last_named) {
            last_named = named;
            result = rows[0][lane];
            for_each_lane(named & ~(1u << lane), [&](uint32_t other) {
                const uint32_t value = rows[0][other];
                const bool is_less = operation < 7 ? value < result : int32_t(value) < int32_t(result);
                switch (operation) {
                case 1: result += value; break;
                case 2: result &= value; break;
                case 3: result |= value; break;
                case 4: result ^= value; break;
                default: result = is_less == bool(operation & 1) ? value : result;
                }
            });
        }
        rows[1][lane] = result;
    });
    return 0;
}

// mma of 16 rows by 8 columns. The rows are the registers of A, B and C, and the first ones get D.

enum Element { F16, BF16, TF32, S8, U8, F32, S32 };
constexpr uint32_t SATURATES = 1 << 20;

template <class Number>
Number element(uint32_t type, uint32_t word, uint32_t index) {
    if constexpr (std::is_integral_v<Number>) {
        return type == S8 ? int8_t(word >> 8 * index) : type == U8 ? uint8_t(word >> 8 * index) : int32_t(word);
    } else {
        if (type == F16) return from_half(word >> 16 * index);
        return type == BF16 ? from_bfloat(word >> 16 * index) : bit_cast<float>(type == TF32 ? word & ~0x1fffu : word);
    }
}

template <class Number>
void multiply_as(uint32_t code, Row* rows) {
    const uint32_t d_type = code & 15, a_type = code >> 4 & 15, b_type = code >> 8 & 15, c_type = code >> 12 & 15;
    const uint32_t steps = code >> 16 & 15, packed = a_type == TF32 ? 1 : a_type < TF32 ? 2 : 4;
    const Row *a_rows = rows, *b_rows = rows + 2 * steps, *c_rows = rows + 3 * steps;
    Number a[16][32], b[32][8], sums[16][8];
    for (uint32_t lane = 0; lane < WARP; ++lane) {
        const uint32_t group = lane / 4, member = lane % 4;
        for (uint32_t step = 0; step < steps; ++step)
            for (uint32_t index = 0; index < packed; ++index) {
                const uint32_t k = (4 * step + member) * packed + index;
                a[group][k] = element<Number>(a_type, a_rows[2 * step][lane], index);
                a[group + 8][k] = element<Number>(a_type, a_rows[2 * step + 1][lane], index);
                b[k][group] = element<Number>(b_type, b_rows[step][lane], index);
            }
        for (uint32_t index = 0; index < 4; ++index)
            sums[group + index / 2 * 8][2 * member + index % 2] =
                element<Number>(c_type, c_rows[c_type == F16 ? index / 2 : index][lane], index % 2);
    }
    for (uint32_t k = 0; k < 4 * steps * packed; ++k)
        for (uint32_t row = 0; row < 16; ++row)
            for (uint32_t column = 0; column < 8; ++column) sums[row][column] += a[row][k] * b[k][column];
    for (uint32_t lane = 0; lane < WARP; ++lane)
        for (uint32_t half = 0; half < 2; ++half) {
            const Number* pair = &sums[lane / 4 + 8 * half][lane % 4 * 2];
            if (d_type == F16) {
                rows[half][lane] = to_half(pair[0]) | to_half(pair[1]) << 16;
            } else if constexpr (std::is_integral_v<Number>) {
                for (uint32_t index = 0; index < 2; ++index)
                    rows[2 * half + index][lane] = uint32_t(code & SATURATES ? std::clamp<Number>(pair[index], INT32_MIN, INT32_MAX) : pair[index]);
            } else {
                rows[2 * half][lane] = bit_cast<uint32_t>(pair[0]);
                rows[2 * half + 1][lane] = bit_cast<uint32_t>(pair[1]);
            }
        }
}

uint32_t multiply(Context*, uint32_t code, uint32_t, Row* rows) {
    ((code & 15) == S32 ? multiply_as<int64_t> : multiply_as<float>)(code, rows);
    return 0;
}

// cp.async. The rows are the targets, the sources, and how many bytes to read. The rest become zero.
uint32_t copy_async(Context*, uint32_t size, uint32_t mask, Row* rows) {
    for_each_lane(mask, [&](uint32_t lane) {
        auto *target = reinterpret_cast<char*>(rows[0][lane]), *source = reinterpret_cast<char*>(rows[1][lane]);
        if (rows[2][lane] == 16) return void(std::memcpy(target, source, 16));
        std::memset(target, 0, size);
        if (rows[2][lane]) std::memcpy(target, source, rows[2][lane]);
    });
    return 0;
}

uint32_t read_clock(Context*, uint32_t, uint32_t, Row* rows) {
    rows[0][0] = now_ns();
    return 0;
}

Checker& checker_of(Context* context) { return *static_cast<RunContext*>(context)->checker; }

// The first row has the addresses, or only those of lanes 0 and 16. Then come the values to write, or the sizes.
template <bool Strided>
uint32_t check(Context* context, uint32_t site, uint32_t mask, Row* rows) {
    Checker& checker = checker_of(context);
    return !(Strided ? checker.allows_strided(site, mask, rows) : checker.allows(site, mask, rows, false));
}

// A fence, or lanes that have met. With SIZED they have met in groups, and the row has each lane's.
uint32_t check_order(Context* context, uint32_t flags, uint32_t mask, Row* rows) {
    if (flags & RELEASES) return checker_of(context).release(), 0;
    for (uint32_t group; mask; mask &= ~group) {
        group = flags & SIZED ? (rows[0][first_lane(mask)] & mask) | (mask & -mask) : mask;
        checker_of(context).lanes_met(context->warp->index, group, !(context->warp->lanes & ~group));
    }
    return 0;
}

template <class Value>
Value take(const char*& arguments, const ReadCheck& check) {
    arguments += -reinterpret_cast<uintptr_t>(arguments) % sizeof(Value);
    check(arguments, sizeof(Value), false);
    Value value;
    std::memcpy(&value, arguments, sizeof value);
    arguments += sizeof value;
    return value;
}

}  // namespace

const Service SERVICES[] = {atomic, rounded, collect, multiply, copy_async, read_clock, check<false>, check<true>, check_order};

int print(const char* pattern, const char* arguments, const ReadCheck& check) {
    if (!pattern) return -1;
    check(pattern, SIZE_MAX, true);
    std::string text;
    int count = 0;
    while (const char* percent = std::strchr(pattern, '%')) {
        text.append(pattern, percent);
        const char* lengths = percent + 1 + std::strspn(percent + 1, "-+ #0123456789.*");
        const char* letter = lengths + std::strspn(lengths, "hlLzjt");
        pattern = letter + (*letter != '\0');
        if (!*letter || !arguments || !std::strchr("cdiouxXeEfFgGaAsp", *letter)) {
            text.append(*letter == '%' ? letter : percent, pattern);
            continue;
        }
        std::string form;
        for (const char* each = percent; each != lengths; ++each)
            form += *each == '*' ? std::to_string(take<int>(arguments, check)) : std::string(1, *each);
        if (const size_t dot = form.find(".-"); dot != std::string::npos) form.erase(dot);  // a negative precision is none
        ++count;
        if (std::strchr("sp", *letter)) {
            const char* pointer = take<const char*>(arguments, check);
            const size_t dot = form.find('.');
            if (*letter == 's' && pointer) check(pointer, dot == std::string::npos ? SIZE_MAX : std::strtoull(&form[dot + 1], nullptr, 10), true);
            text += format((form + *letter).c_str(), pointer);
        } else if (std::strchr("eEfFgGaA", *letter)) {
            text += format((form + *letter).c_str(), take<double>(arguments, check));
        } else if (lengths != letter && *lengths != 'h' && *letter != 'c') {
            text += format((form + "ll" + *letter).c_str(), take<long long>(arguments, check));
        } else {
            text += format(form.append(lengths, pattern).c_str(), take<int>(arguments, check));
        }
    }
    text += pattern;
    // One write, so that the lines of two blocks do not mix.
    for (size_t done = 0; done < text.size();) {
        const ssize_t written = write(STDOUT_FILENO, text.data() + done, text.size() - done);
        if (written < 0 && errno != EINTR) break;
        done += std::max<ssize_t>(written, 0);
    }
    return count;
}

}  // namespace rtcore::cpu
