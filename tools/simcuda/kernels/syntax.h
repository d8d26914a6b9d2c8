// PTX as it is written, before any meaning is given to its instructions.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "image.h"

namespace simcuda::kernels {

enum class Space : uint8_t { generic, reg, global, constant, shared, local, param };

struct Type {
    enum Kind : uint8_t { untyped, unsigned_integer, signed_integer, predicate, ieee, bfloat, tf32, e4m3, e5m2 };

    Kind kind = untyped;
    uint8_t bits = 0;     // of one element
    bool packed = false;  // two elements in a register, as in f16x2

    bool is_float() const { return kind >= ieee; }
    bool is_integer() const { return kind <= signed_integer; }
    bool is_signed() const { return kind == signed_integer; }
    bool is(Kind other_kind, int other_bits) const { return kind == other_kind && bits == other_bits; }
    unsigned bytes() const { return bits / 8 * (packed ? 2 : 1); }
};

// Names come without their leading dot.
std::optional<Type> type_named(std::string_view name);
std::optional<Space> space_named(std::string_view name);

struct Operand {
    enum Kind { symbol, integer, float32, float64, address, list, pair };

    Kind kind = integer;
    std::string name;            // of a symbol or register, also as the base of an address
    uint64_t value = 0;          // the bits of a literal, or the offset from `name`
    bool negated = false;        // !p
    std::vector<Operand> items;  // {a, b}, (a, b) or a|b
};

// The bits of a literal when it is used as `type`.
uint64_t literal_bits(const Operand& literal, Type type);

struct Initializer {
    Operand value;
    uint64_t byte_mask = 0;  // 0xFF00(x) stands for the second byte of x
};

struct Declaration {
    std::string name;
    Space space = Space::reg;
    Type type;
    uint64_t size = 0;
    uint32_t alignment = 1;
    uint32_t register_count = 0;  // %r<5>
    bool external = false;
    bool managed = false;
    std::vector<Initializer> initializers;
};

struct Statement {
    enum Kind { instruction, label, branch_targets, declaration, open_scope, close_scope };

    Kind kind = instruction;
    int line = 0;
    std::string name;  // the label, or the opcode with its modifiers
    std::optional<Operand> guard;
    std::vector<Operand> operands;
    std::optional<Declaration> declared;
};

struct FunctionSyntax {
    std::string name;
    bool is_kernel = false;
    bool defined = false;
    std::vector<Declaration> results;
    std::vector<Declaration> parameters;
    std::vector<Statement> body;
    uint32_t max_threads = 1024;
    uint32_t required_block[3] = {};
    ClusterDemands cluster;
};

struct ModuleSyntax {
    std::vector<Declaration> variables;
    std::vector<FunctionSyntax> functions;
};

struct PtxHeader {
    int major = 0;
    int minor = 0;
    int architecture = 0;
    bool exact_architecture = false;  // sm_90a
};

// Both throw Failure. The header is read apart because PTX that is too new may not parse.
PtxHeader parse_header(std::string_view text);
ModuleSyntax parse_module(std::string_view text);

[[noreturn]] void invalid_ptx(int line, const std::string& why);

}  // namespace simcuda::kernels
