// Turns the statements of one function into instructions. The ops_*.cpp files hold the rule for each opcode.
//
// A rule takes the modifiers and operands that it understands. Anything left over makes the function
// unrunnable, so a form that nobody thought of is refused rather than misread.
#pragma once

#include <initializer_list>
#include <map>
#include <unordered_map>

#include "failure.h"
#include "program.h"

namespace simcuda::kernels {

class Decoder;
using Rule = void (*)(Decoder&);
using Rules = std::map<std::string, Rule, std::less<>>;

void add_integer_rules(Rules& rules);
void add_bit_rules(Rules& rules);
void add_float_rules(Rules& rules);
void add_compare_rules(Rules& rules);
void add_convert_rules(Rules& rules);
void add_memory_rules(Rules& rules);
void add_control_rules(Rules& rules);
void add_sync_rules(Rules& rules);

// In special_registers.cpp. Emits a read of %tid.x or the like, if `name` is one.
std::optional<Slot> read_special_register(Decoder& decoder, const std::string& name);

constexpr Type any_integer{Type::untyped, 64};

struct Binding {
    enum Kind { reg, register_range, symbol, local, kernel_parameter, function };

    Kind kind = reg;
    uint32_t index = 0;  // of the slot, symbol or function; the offset in memory; the length of a range
    uint32_t size = 0;
    Space space = Space::reg;
};

struct Address {
    Slot base;
    int64_t offset;
};

class Decoder {
public:
    Decoder(Program& program, const ModuleSyntax& module);
    void define(const FunctionSyntax& syntax);

    // Modifiers.
    bool has(std::string_view modifier) const;
    bool take(std::string_view modifier);
    int take_one_of(std::initializer_list<std::string_view> modifiers);  // its position, or -1
    int require_one_of(std::initializer_list<std::string_view> modifiers);
    void ignore_prefixed(std::string_view prefix);
    Space take_space();
    Type take_type();
    Type take_integer_type();

    // Operands, by position in the statement or as found inside one.
    size_t operand_count() const { return statement_->operands.size(); }
    const Operand& operand(size_t position);
    Slot source(const Operand& operand, Type type = any_integer);
    Slot source(size_t position, Type type = any_integer) { return source(operand(position), type); }
    Slot destination(const Operand& operand);
    Slot destination(size_t position = 0) { return destination(operand(position)); }
    std::pair<Slot, Slot> destination_pair();  // "d|p" or "d"
    Address address(size_t position, Space space);
    const Binding* find(const std::string& name);

    // Output.
    Slot literal(uint64_t value);
    Slot temporary();
    Instruction& emit(Handler handler, Slot out = sink_slot, std::initializer_list<Slot> in = {});
    Slot compute(Handler handler, std::initializer_list<Slot> in);  // into a temporary
    void finish(Slot out, Slot value);                              // makes `value` the statement's result
    void aim_at(const Operand& label);                              // sets the target of the last instruction
    uint32_t jump_table(const Operand& label);
    // Only branches test a predicate. Any other guarded statement is jumped over.
    void emit_branch(bool when_guard_holds);

    Program& program() { return program_; }
    Function& function() { return program_.functions[function_]; }
    uint32_t function_index() const { return function_; }

    [[noreturn]] void unsupported(const std::string& what = "") const;
    [[noreturn]] void invalid(const std::string& why) const;

private:
    struct Scope {
        size_t parent = 0;
        std::unordered_map<std::string, Binding> names;
        std::unordered_map<std::string, uint32_t> labels;
        std::unordered_map<std::string, uint32_t> jump_tables;
    };
    struct LabelUse {
        std::string label;
        size_t scope;
        int line;
        size_t instruction_or_table;
        int table_entry;  // -1 for an instruction
    };

    void declare_function(const FunctionSyntax& syntax);
    Binding declare(const Declaration& declaration);
    void declare_parameters(const FunctionSyntax& syntax);
    void decode_statement(const Statement& statement);
    void decode_instruction();
    void resolve_labels();
    Address address_of(const Binding& binding);

    Program& program_;
    std::unordered_map<uint64_t, uint32_t> literals_;
    std::vector<Scope> scopes_;  // the first is the module's
    size_t scope_ = 0;
    uint32_t variable_count_ = 0;
    uint32_t function_ = 0;
    std::vector<LabelUse> label_uses_;
    std::vector<Slot> temporaries_;

    const Statement* statement_ = nullptr;
    std::vector<std::string_view> modifiers_;
    uint64_t operands_taken_ = 0;
    size_t temporaries_taken_ = 0;
};

// In ops_control.cpp.
Handler branch_handler(bool conditional);
Handler return_handler();

}  // namespace simcuda::kernels
