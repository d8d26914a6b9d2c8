// Names, scopes, operands and labels.
#include "decoder.h"

#include <algorithm>

#include "lanewise.h"

namespace simcuda::kernels {
namespace {

constexpr uint64_t most_local_bytes = 512 * 1024;

const Rules& all_rules() {
    // Never destroyed: a module may be loaded while the process exits.
    static const Rules* rules = [] {
        auto* all = new Rules;
        for (auto add : {add_integer_rules, add_bit_rules, add_float_rules, add_compare_rules, add_convert_rules,
                         add_memory_rules, add_control_rules, add_sync_rules}) {
            add(*all);
        }
        return all;
    }();
    return *rules;
}

// Opcodes that PTX has and the interpreter lacks. Any other without a rule is a mistake in the PTX.
bool is_real_opcode(std::string_view opcode) {
    constexpr std::string_view known =
        " alloca applypriority clusterlaunchcontrol discard elect getctarank istypep"
        " ldmatrix mapa mbarrier mma movmatrix multimem pmevent setmaxnreg stackrestore stacksave stmatrix suld"
        " suq sured sust tcgen05 tensormap tex tld4 txq vabsdiff vadd vadd2 vadd4 vavrg2"
        " vavrg4 vmad vmax vmax2 vmax4 vmin vmin2 vmin4 vset vset2 vset4 vshl vshr vsub vsub2 vsub4 wgmma wmma ";
    return known.find(" " + std::string(opcode) + " ") != known.npos;
}

}  // namespace

Decoder::Decoder(Program& program, const ModuleSyntax& module) : program_(program), scopes_(1) {
    for (const Declaration& variable : module.variables) {
        if (variable.space != Space::global && variable.space != Space::constant && variable.space != Space::shared) {
            invalid("'" + variable.name + "' cannot be declared outside a function");
        }
        if (!variable.external || variable.space == Space::shared) declare(variable);
    }
    for (const FunctionSyntax& function : module.functions) declare_function(function);
}

void Decoder::declare_function(const FunctionSyntax& syntax) {
    const Binding binding{Binding::function, static_cast<uint32_t>(program_.functions.size())};
    const auto [known, is_new] = scopes_[0].names.emplace(syntax.name, binding);
    if (known->second.kind != Binding::function) invalid("Duplicate definition of '" + syntax.name + "'");
    if (!is_new) return;
    Function& function = program_.functions.emplace_back();
    function.name = syntax.name;
    function.is_kernel = syntax.is_kernel;
    function.built_in = built_in_function(syntax.name);
    if (!function.built_in) function.cannot_run = "the simulator has no external function '" + syntax.name + "'";
}

Binding Decoder::declare(const Declaration& declaration) {
    Binding binding{Binding::reg, 0, static_cast<uint32_t>(declaration.size), declaration.space};
    if (declaration.register_count > 0) {
        binding.kind = Binding::register_range;
        binding.index = declaration.register_count;
        return scopes_[scope_].names[declaration.name + "<>"] = binding;
    }
    if (declaration.space == Space::reg) {
        binding.index = function().slots++;
    } else if (declaration.space == Space::local || declaration.space == Space::param) {
        binding.kind = Binding::local;
        binding.index = align_up(function().local_bytes, declaration.alignment);
        if (binding.index + declaration.size > most_local_bytes) invalid("Too much local memory");
        function().local_bytes = binding.index + binding.size;
    } else {
        binding.kind = Binding::symbol;
        binding.index = program_.symbols.size();
        program_.symbols.push_back({declaration, declaration.space == Space::shared ? 0 : variable_count_++});
    }
    return scopes_[scope_].names[declaration.name] = binding;
}

void Decoder::declare_parameters(const FunctionSyntax& syntax) {
    auto place = [&](const Declaration& parameter) -> Extent {
        if (parameter.space != Space::param) unsupported("parameters in registers");
        if (!syntax.is_kernel) return {declare(parameter).index, static_cast<uint32_t>(parameter.size)};
        const uint32_t offset = align_up(function().parameter_bytes, parameter.alignment);
        if (offset + parameter.size > 32764) invalid("Entry function '" + syntax.name + "' has too many parameters");
        const uint32_t size = parameter.size;
        function().parameter_bytes = offset + size;
        scopes_[scope_].names[parameter.name] = {Binding::kernel_parameter, offset, size, Space::param};
        return {offset, size};
    };
    for (const Declaration& result : syntax.results) function().results.push_back(place(result));
    for (const Declaration& parameter : syntax.parameters) function().parameters.push_back(place(parameter));
}

void Decoder::define(const FunctionSyntax& syntax) {
    function_ = scopes_[0].names.at(syntax.name).index;
    scopes_.resize(1);
    scopes_.emplace_back();
    scope_ = 1;
    statement_ = &syntax.body.front();
    label_uses_.clear();
    temporaries_.clear();
    function().built_in = nullptr;
    function().cannot_run.clear();
    function().entry = program_.code.size();
    try {
        declare_parameters(syntax);
        for (const Statement& statement : syntax.body) decode_statement(statement);
        emit(return_handler());
        resolve_labels();
    } catch (const Failure& failure) {
        if (failure.status != Status::not_supported) throw;
        function().cannot_run = failure.message;
    }
    function().local_bytes = align_up(function().local_bytes, 16);
}

void Decoder::decode_statement(const Statement& statement) {
    statement_ = &statement;
    switch (statement.kind) {
    case Statement::open_scope:
        scopes_.emplace_back().parent = scope_;
        scope_ = scopes_.size() - 1;
        break;
    case Statement::close_scope:
        scope_ = scopes_[scope_].parent;
        break;
    case Statement::declaration:
        if (statement.declared->space == Space::reg && statement.declared->size > 8 &&
            statement.declared->type.bits != 128) {
            unsupported("vector registers");
        }
        declare(*statement.declared);
        break;
    case Statement::label:
        if (!scopes_[scope_].labels.emplace(statement.name, program_.code.size()).second) {
            invalid("Duplicate definition of label '" + statement.name + "'");
        }
        break;
    case Statement::branch_targets: {
        const size_t table = program_.jump_tables.size();
        program_.jump_tables.emplace_back(statement.operands.size());
        scopes_[scope_].jump_tables[statement.name] = table;
        int entry = 0;
        for (const Operand& label : statement.operands) {
            label_uses_.push_back({label.name, scope_, statement.line, table, entry++});
        }
        break;
    }
    case Statement::instruction:
        decode_instruction();
        break;
    }
}

void Decoder::decode_instruction() {
    const std::string_view text = statement_->name;
    const std::string_view opcode = text.substr(0, text.find('.'));
    modifiers_.clear();
    for (size_t dot = opcode.size(); dot < text.size(); dot += 1 + modifiers_.back().size()) {
        modifiers_.push_back(text.substr(dot + 1, text.find('.', dot + 1) - dot - 1));
    }
    operands_taken_ = temporaries_taken_ = 0;

    const auto rule = all_rules().find(opcode);
    if (rule == all_rules().end()) {
        if (is_real_opcode(opcode)) unsupported();
        invalid("Not a name of any known instruction: '" + std::string(opcode) + "'");
    }
    const bool jumped_over = statement_->guard && opcode != "bra";
    if (jumped_over) emit_branch(false);
    const size_t jump = program_.code.size() - 1;
    rule->second(*this);
    if (jumped_over) program_.code[jump].detail = program_.code.size();
    if (!modifiers_.empty() || size_t(__builtin_popcountll(operands_taken_)) != operand_count()) unsupported();
}

void Decoder::emit_branch(bool when_guard_holds) {
    if (!statement_->guard) {
        emit(branch_handler(false));
        return;
    }
    Operand predicate = *statement_->guard;
    const bool jumps_on_false = predicate.negated == when_guard_holds;
    predicate.negated = false;
    emit(branch_handler(true), sink_slot, {source(predicate)}).offset = jumps_on_false;
}

void Decoder::aim_at(const Operand& label) {
    label_uses_.push_back({label.name, scope_, statement_->line, program_.code.size() - 1, -1});
}

uint32_t Decoder::jump_table(const Operand& label) {
    for (size_t scope = scope_; scope != 0; scope = scopes_[scope].parent) {
        const auto& tables = scopes_[scope].jump_tables;
        if (auto found = tables.find(label.name); found != tables.end()) return found->second;
    }
    invalid("Unknown symbol '" + label.name + "'");
}

void Decoder::resolve_labels() {
    for (const LabelUse& use : label_uses_) {
        size_t scope = use.scope;
        while (scope != 0 && !scopes_[scope].labels.count(use.label)) scope = scopes_[scope].parent;
        if (scope == 0) invalid_ptx(use.line, "Unknown symbol '" + use.label + "'");
        uint32_t& target = use.table_entry < 0 ? program_.code[use.instruction_or_table].detail
                                               : program_.jump_tables[use.instruction_or_table][use.table_entry];
        target = scopes_[scope].labels[use.label];
    }
}

bool Decoder::has(std::string_view modifier) const {
    return std::find(modifiers_.begin(), modifiers_.end(), modifier) != modifiers_.end();
}

bool Decoder::take(std::string_view modifier) {
    const auto found = std::find(modifiers_.begin(), modifiers_.end(), modifier);
    if (found == modifiers_.end()) return false;
    modifiers_.erase(found);
    return true;
}

int Decoder::take_one_of(std::initializer_list<std::string_view> modifiers) {
    int position = 0;
    for (auto modifier : modifiers) {
        if (take(modifier)) return position;
        ++position;
    }
    return -1;
}

int Decoder::require_one_of(std::initializer_list<std::string_view> modifiers) {
    const int position = take_one_of(modifiers);
    if (position < 0) unsupported();
    return position;
}

void Decoder::ignore_prefixed(std::string_view prefix) {
    auto matches = [&](std::string_view modifier) { return modifier.substr(0, prefix.size()) == prefix; };
    modifiers_.erase(std::remove_if(modifiers_.begin(), modifiers_.end(), matches), modifiers_.end());
}

Space Decoder::take_space() {
    for (auto modifier : modifiers_) {
        if (auto space = space_named(modifier); space && take(modifier)) return *space;
    }
    return Space::generic;
}

Type Decoder::take_type() {
    for (auto modifier : modifiers_) {
        if (auto type = type_named(modifier); type && type->bits <= 64 && take(modifier)) return *type;
    }
    unsupported();
}

Type Decoder::take_integer_type() {
    const Type type = take_type();
    if (!type.is_integer() || type.bits < 16) unsupported();
    return type;
}

const Operand& Decoder::operand(size_t position) {
    if (position >= operand_count()) invalid("Arguments mismatch for instruction '" + statement_->name + "'");
    operands_taken_ |= uint64_t{1} << position;
    return statement_->operands[position];
}

const Binding* Decoder::find(const std::string& name) {
    const size_t digits = name.find_last_not_of("0123456789") + 1;
    const bool numbered = digits < name.size() && name.size() - digits < 10;
    for (size_t scope = scope_;; scope = scopes_[scope].parent) {
        auto& names = scopes_[scope].names;
        if (auto found = names.find(name); found != names.end()) return &found->second;
        // The registers of a range such as %r<100> get their slots as they are used.
        const auto range = numbered ? names.find(name.substr(0, digits) + "<>") : names.end();
        if (range != names.end() && std::stoul(name.substr(digits)) < range->second.index) {
            const Binding binding{Binding::reg, function().slots++, range->second.size};
            return &(names[name] = binding);
        }
        if (scope == 0) return nullptr;
    }
}

Address Decoder::address_of(const Binding& binding) {
    switch (binding.kind) {
    case Binding::symbol:
        function().symbols.insert(binding.index);
        return {{Slot::symbols, binding.index}, 0};
    case Binding::local:
        return {local_base_slot, binding.index};
    case Binding::kernel_parameter:
        return {literal(parameter_window), binding.index};
    case Binding::function:
        return {literal(function_window + binding.index), 0};
    default:
        return {{Slot::frame, binding.index}, 0};
    }
}

Slot Decoder::source(const Operand& operand, Type type) {
    if (operand.kind == Operand::integer || operand.kind == Operand::float32 || operand.kind == Operand::float64) {
        if (type.is_float() && type.bits < 32) unsupported();
        return literal(literal_bits(operand, type));
    }
    if (operand.kind != Operand::symbol) unsupported();
    const Binding* binding = find(operand.name);
    if (!binding) {
        if (find(operand.name.substr(0, operand.name.find('.')))) unsupported();  // a part, such as %r1.b0
        if (auto special = read_special_register(*this, operand.name)) return *special;
        invalid("Unknown symbol '" + operand.name + "'");
    }
    auto [slot, offset] = address_of(*binding);
    offset += operand.value;
    if (offset != 0) slot = compute(add_bits(), {slot, literal(offset)});
    return operand.negated ? compute(xor_bits(), {slot, literal(1)}) : slot;
}

Slot Decoder::destination(const Operand& operand) {
    if (operand.kind != Operand::symbol) unsupported();
    if (operand.name == "_") return sink_slot;
    if (operand.name.find('.') != operand.name.npos) unsupported();
    const Binding* binding = find(operand.name);
    if (!binding) invalid("Unknown symbol '" + operand.name + "'");
    if (binding->kind != Binding::reg) invalid("'" + operand.name + "' is not a register");
    return {Slot::frame, binding->index};
}

std::pair<Slot, Slot> Decoder::destination_pair() {
    const Operand& both = operand(0);
    if (both.kind != Operand::pair) return {destination(both), sink_slot};
    return {destination(both.items[0]), destination(both.items[1])};
}

Address Decoder::address(size_t position, Space space) {
    const Operand& place = operand(position);
    if (place.kind != Operand::address) invalid("Arguments mismatch for instruction '" + statement_->name + "'");
    if (place.name.empty()) return {literal(place.value), 0};
    const Binding* binding = find(place.name);
    if (!binding) invalid("Unknown symbol '" + place.name + "'");
    Address result = address_of(*binding);
    result.offset += place.value;
    if (binding->kind == Binding::reg && binding->size < 8 && space != Space::shared) {
        result.base = compute(extend({Type::unsigned_integer, 32}), {result.base});
    }
    if (space == Space::generic && binding->space == Space::shared) result.offset += shared_window;
    if (space == Space::generic && binding->kind == Binding::local) result.offset += local_window;
    return result;
}

Slot Decoder::literal(uint64_t value) {
    const auto [known, is_new] = literals_.emplace(value, program_.literals.size());
    if (is_new) std::fill_n(program_.literals.emplace_back().lanes, warp_size, value);
    return {Slot::literals, known->second};
}

Slot Decoder::temporary() {
    if (temporaries_taken_ == temporaries_.size()) temporaries_.push_back({Slot::frame, function().slots++});
    return temporaries_[temporaries_taken_++];
}

Instruction& Decoder::emit(Handler handler, Slot out, std::initializer_list<Slot> in) {
    if (!handler) unsupported();
    Instruction& instruction = program_.code.emplace_back();
    instruction.run = handler;
    instruction.out[0] = out;
    instruction.line = statement_->line;
    std::copy(in.begin(), in.end(), instruction.in);
    return instruction;
}

Slot Decoder::compute(Handler handler, std::initializer_list<Slot> in) {
    return emit(handler, temporary(), in).out[0];
}

void Decoder::finish(Slot out, Slot value) {
    auto is_value = [&](Slot slot) { return slot.bank == value.bank && slot.index == value.index; };
    const bool just_computed = std::any_of(temporaries_.begin(), temporaries_.begin() + temporaries_taken_, is_value) &&
                               is_value(program_.code.back().out[0]);
    if (just_computed) {
        program_.code.back().out[0] = out;
    } else {
        emit(copy_bits(), out, {value});
    }
}

void Decoder::unsupported(const std::string& what) const {
    fail(Status::not_supported, "the simulator does not implement " +
                                    (what.empty() ? "the PTX instruction '" + statement_->name + "'" : what) +
                                    " (PTX line " + std::to_string(statement_->line) + ")");
}

void Decoder::invalid(const std::string& why) const { invalid_ptx(statement_ ? statement_->line : 1, why); }

Program decode(const ModuleSyntax& module) {
    Program program;
    Decoder decoder(program, module);
    std::set<std::string> defined;
    for (const FunctionSyntax& function : module.functions) {
        if (!function.defined) continue;
        if (!defined.insert(function.name).second) {
            invalid_ptx(function.body.front().line, "Duplicate definition of function '" + function.name + "'");
        }
        decoder.define(function);
    }
    return program;
}

LinkedKernel link(const Program& program, uint32_t function) {
    LinkedKernel kernel;
    kernel.function = function;
    std::set<uint32_t> reached, symbols;
    // A function that is only a possible target of a pointer is refused if it is ever called.
    auto reach = [&](uint32_t root, bool certain) {
        bool calls_indirectly = false;
        for (std::vector<uint32_t> pending{root}; !pending.empty();) {
            const uint32_t index = pending.back();
            pending.pop_back();
            if (!reached.insert(index).second) continue;
            const Function& next = program.functions[index];
            if (certain && kernel.cannot_run.empty()) kernel.cannot_run = next.cannot_run;
            calls_indirectly |= next.calls_indirectly;
            symbols.insert(next.symbols.begin(), next.symbols.end());
            pending.insert(pending.end(), next.callees.begin(), next.callees.end());
        }
        return calls_indirectly;
    };
    if (reach(function, true)) {
        for (uint32_t index = 0; index < program.functions.size(); ++index) {
            if (!program.functions[index].is_kernel) reach(index, false);
        }
    }

    uint64_t end = first_shared_address, dynamic_alignment = 1;
    std::vector<uint32_t> dynamic;
    for (uint32_t symbol : symbols) {
        const Declaration& declaration = program.symbols[symbol].declaration;
        if (declaration.space != Space::shared) {
            kernel.variables.push_back(symbol);
        } else if (declaration.external) {
            dynamic.push_back(symbol);
            dynamic_alignment = std::max<uint64_t>({dynamic_alignment, declaration.alignment, 16});
        } else {
            kernel.shared.emplace_back(symbol, align_up(end, declaration.alignment));
            end = align_up(end, declaration.alignment) + declaration.size;
        }
    }
    if (end > window_size / 2) invalid_ptx(1, "'" + program.functions[function].name + "' uses too much shared data");
    kernel.static_shared_bytes = end - first_shared_address;
    kernel.dynamic_shared_address = align_up(end, dynamic_alignment);
    for (uint32_t symbol : dynamic) kernel.shared.emplace_back(symbol, kernel.dynamic_shared_address);
    return kernel;
}

}  // namespace simcuda::kernels
