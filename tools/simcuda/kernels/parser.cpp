// Turns PTX text into a ModuleSyntax.
#include <algorithm>
#include <cctype>
#include <charconv>
#include <cstring>

#include "failure.h"
#include "syntax.h"

namespace simcuda::kernels {
namespace {

constexpr uint64_t largest_variable = uint64_t{1} << 40;

bool is_digit(char c) { return c >= '0' && c <= '9'; }
bool is_word(char c) { return std::isalnum(static_cast<unsigned char>(c)) || c == '_' || c == '$' || c == '%'; }

class Lexer {
public:
    explicit Lexer(std::string_view text) : text_(text) { next(); }

    std::string_view peek() const { return token_; }
    int line() const { return line_; }
    bool done() const { return token_.empty(); }
    bool at_name() const { return !done() && is_word(token_[0]) && !is_digit(token_[0]); }
    bool at_number() const { return !done() && is_digit(token_[0]); }
    bool at_directive() const { return !done() && token_[0] == '.'; }

    std::string_view next() {
        const auto current = token_;
        skip_blanks();
        token_ = text_.substr(at_, token_length());
        at_ += token_.size();
        return current;
    }
    bool accept(std::string_view token) {
        if (token_ != token) return false;
        next();
        return true;
    }
    void expect(std::string_view token) {
        if (!accept(token)) reject();
    }
    void skip_line() {
        at_ = std::min(text_.find('\n', at_), text_.size());
        next();
    }
    void skip_past(std::string_view token) {
        while (!done() && token_ != token) next();
        expect(token);
    }
    [[noreturn]] void reject() const {
        invalid_ptx(line_, "Parsing error near '" + std::string(token_) + "': syntax error");
    }

private:
    char at(size_t index) const { return index < text_.size() ? text_[index] : '\0'; }

    void skip_blanks() {
        for (;;) {
            size_t end = at_;
            if (std::isspace(static_cast<unsigned char>(at(at_)))) {
                end = at_ + 1;
            } else if (at(at_) == '/' && at(at_ + 1) == '/') {
                end = std::min(text_.find('\n', at_), text_.size());
            } else if (at(at_) == '/' && at(at_ + 1) == '*') {
                end = std::min(text_.find("*/", at_ + 2), text_.size() - 2) + 2;
            }
            if (end == at_) return;
            for (; at_ < end; ++at_) line_ += text_[at_] == '\n';
        }
    }

    // An opcode keeps its modifiers (ld.shared::cta.u32), but directives split at each dot (.reg.b32).
    size_t token_length() const {
        const char first = at(at_);
        size_t end = at_ + 1;
        if (first == '"') {
            while (at(end) && at(end) != '"') end += at(end) == '\\' ? 2 : 1;
            return end + 1 - at_;
        }
        if (!is_word(first) && first != '.') return 1;
        const bool decimal = is_digit(first) && (is_digit(at(end)) || at(end) == '.' || at(end) == 'e');
        for (;; ++end) {
            const char c = at(end);
            const bool exponent_sign = decimal && (c == '-' || c == '+') && std::tolower(at(end - 1)) == 'e';
            if (c == ':' && at(end + 1) == ':') {
                ++end;
            } else if (!is_word(c) && !(c == '.' && first != '.') && !exponent_sign) {
                return end - at_;
            }
        }
    }

    std::string_view text_;
    std::string_view token_;
    size_t at_ = 0;
    int line_ = 1;
};

class Parser {
public:
    explicit Parser(std::string_view text) : in_(text) {}

    PtxHeader header() {
        PtxHeader header;
        if (!in_.accept(".version")) invalid_ptx(in_.line(), "Missing .version directive at start of file");
        if (std::sscanf(std::string(in_.peek()).c_str(), "%4d.%4d", &header.major, &header.minor) != 2) in_.reject();
        in_.next();
        in_.expect(".target");
        char suffix = '\0';
        if (std::sscanf(std::string(in_.peek()).c_str(), "sm_%4d%c", &header.architecture, &suffix) < 1) in_.reject();
        in_.next();
        header.exact_architecture = suffix != '\0';
        while (in_.accept(",")) name();
        return header;
    }

    ModuleSyntax module() {
        header();
        if (!in_.accept(".address_size") || integer() != 64) invalid_ptx(in_.line(), "32-bit code is not supported");
        ModuleSyntax module;
        while (!in_.done()) {
            if (skip_annotation()) continue;
            const bool external = in_.accept(".extern");
            if (in_.peek() == ".visible" || in_.peek() == ".weak" || in_.peek() == ".common") in_.next();
            if (in_.peek() == ".entry" || in_.peek() == ".func") {
                module.functions.push_back(function());
            } else {
                for (Declaration& variable : declarations()) {
                    variable.external = external;
                    module.variables.push_back(std::move(variable));
                }
            }
        }
        return module;
    }

private:
    std::string name() {
        if (!in_.at_name()) in_.reject();
        return std::string(in_.next());
    }

    Operand literal() {
        const bool minus = in_.accept("-");
        if (!in_.at_number()) in_.reject();
        std::string_view text = in_.peek();
        if (text.back() == 'U') text.remove_suffix(1);
        const char prefix = text.size() > 2 && text[0] == '0' ? std::tolower(text[1]) : '\0';
        const char* end = text.data() + text.size();
        Operand result;
        std::from_chars_result parsed;
        if (prefix == 'x' || prefix == 'f' || prefix == 'd' || prefix == 'b') {
            parsed = std::from_chars(text.data() + 2, end, result.value, prefix == 'b' ? 2 : 16);
            if (prefix == 'f') result.kind = Operand::float32;
            if (prefix == 'd') result.kind = Operand::float64;
        } else if (text.find_first_of(".eE") != text.npos) {
            double real = 0;
            parsed = std::from_chars(text.data(), end, real);
            std::memcpy(&result.value, &real, sizeof real);
            result.kind = Operand::float64;
        } else {
            parsed = std::from_chars(text.data(), end, result.value, text[0] == '0' ? 8 : 10);
        }
        if (parsed.ec != std::errc() || parsed.ptr != end) in_.reject();
        in_.next();
        if (minus && result.kind == Operand::integer) result.value = -result.value;
        if (minus && result.kind == Operand::float32) result.value ^= uint64_t{1} << 31;
        if (minus && result.kind == Operand::float64) result.value ^= uint64_t{1} << 63;
        return result;
    }

    uint64_t integer() {
        const Operand number = literal();
        if (number.kind != Operand::integer) in_.reject();
        return number.value;
    }

    uint64_t offset() { return in_.accept("+") || in_.peek() == "-" ? integer() : 0; }

    Operand scalar() {
        const bool negated = in_.accept("!");
        if (!in_.at_name()) return literal();
        Operand result{Operand::symbol, name(), 0, negated, {}};
        result.value = offset();
        return result;
    }

    Operand list_until(std::string_view close) {
        Operand result{Operand::list, {}, 0, false, {}};
        while (!in_.accept(close)) {
            if (!result.items.empty()) in_.expect(",");
            result.items.push_back(scalar());
        }
        return result;
    }

    Operand operand() {
        if (in_.accept("(")) return list_until(")");
        if (in_.accept("[")) {
            Operand result = scalar();
            result.kind = Operand::address;
            if (in_.peek() == ",") {
                in_.skip_past("]");  // texture coordinates: the instruction is refused later, by name
            } else {
                in_.expect("]");
            }
            return result;
        }
        Operand first = in_.accept("{") ? list_until("}") : scalar();
        if (!in_.accept("|")) return first;
        return {Operand::pair, {}, 0, false, {first, scalar()}};
    }

    Operand initial_value() {
        if (!in_.accept("generic")) return scalar();
        in_.expect("(");
        Operand result = scalar();
        in_.expect(")");
        result.value += offset();
        return result;
    }

    void initializers(Declaration& variable) {
        int depth = 0;
        do {
            while (in_.accept("{")) ++depth;
            Initializer item{initial_value()};
            if (in_.accept("(")) {
                item.byte_mask = item.value.value;
                item.value = initial_value();
                in_.expect(")");
            }
            variable.initializers.push_back(std::move(item));
            while (depth > 0 && in_.accept("}")) --depth;
        } while (depth > 0 && in_.accept(","));
        if (depth > 0) in_.reject();
    }

    // Everything before the name, such as ".param .align 8 .b8".
    Declaration qualifiers() {
        Declaration result;
        const auto space = in_.at_directive() ? space_named(in_.peek().substr(1)) : std::nullopt;
        if (!space) in_.reject();
        in_.next();
        result.space = *space;
        uint64_t elements = 1, alignment = 0;
        bool describes_pointee = false;
        while (in_.at_directive()) {
            const auto word = in_.next().substr(1);
            if (auto type = type_named(word)) {
                result.type = *type;
            } else if (word == "align") {
                const uint64_t value = integer();
                if (value == 0 || value > 1 << 20 || (value & (value - 1))) in_.reject();
                if (!describes_pointee) alignment = value;
            } else if (word == "v2" || word == "v4") {
                elements = word[1] - '0';
            } else if (word == "attribute") {
                in_.expect("(");
                result.managed = in_.accept(".managed");
                in_.skip_past(")");
            } else if (word == "ptr") {
                describes_pointee = true;
            } else if (!(describes_pointee && space_named(word))) {
                invalid_ptx(in_.line(), "Unknown qualifier '." + std::string(word) + "'");
            }
        }
        if (result.type.bits == 0) in_.reject();
        result.size = elements * std::max(result.type.bytes(), 1u);
        result.alignment = alignment ? alignment : result.size;
        return result;
    }

    Declaration declarator(Declaration result) {
        result.name = name();
        if (in_.accept("<")) {
            result.register_count = integer();
            in_.expect(">");
        }
        while (in_.accept("[")) {
            const uint64_t count = in_.peek() == "]" ? 0 : integer();
            if (count > largest_variable / std::max<uint64_t>(result.size, 1)) in_.reject();
            result.size *= count;
            in_.expect("]");
        }
        if (in_.accept("=")) initializers(result);
        const uint64_t initialized = result.initializers.size() * result.type.bytes();
        if (result.size == 0) result.size = initialized;
        if (initialized > result.size) invalid_ptx(in_.line(), "Too many initializers for '" + result.name + "'");
        return result;
    }

    std::vector<Declaration> declarations() {
        const Declaration common = qualifiers();
        std::vector<Declaration> result;
        do result.push_back(declarator(common));
        while (in_.accept(","));
        in_.expect(";");
        return result;
    }

    std::vector<Declaration> parameter_list() {
        std::vector<Declaration> result;
        if (!in_.accept("(")) return result;
        while (!in_.accept(")")) {
            if (!result.empty()) in_.expect(",");
            result.push_back(declarator(qualifiers()));
        }
        return result;
    }

    // Debug information and hints, which change no result.
    bool skip_annotation() {
        if (in_.peek() == ".loc" || in_.peek() == ".file") {
            in_.skip_line();
        } else if (in_.accept(".section")) {
            in_.skip_past("}");
        } else if (in_.accept(".pragma")) {
            in_.skip_past(";");
        } else {
            return false;
        }
        return true;
    }

    void tuning_directive(FunctionSyntax& function) {
        const auto directive = in_.next();
        uint32_t sizes[3] = {1, 1, 1};
        for (int i = 0; i < 3 && in_.at_number(); ++i) {
            sizes[i] = integer();
            in_.accept(",");
        }
        if (directive == ".reqnctapercluster") std::copy_n(sizes, 3, function.cluster.extents);
        if (directive == ".maxclusterrank") function.cluster.most_blocks = sizes[0];
        if (directive == ".explicitcluster") function.cluster.is_explicit = true;
        if (directive == ".reqntid") std::copy_n(sizes, 3, function.required_block);
        if (directive == ".reqntid" || directive == ".maxntid") {
            function.max_threads = std::min(function.max_threads, sizes[0] * sizes[1] * sizes[2]);
        }
    }

    FunctionSyntax function() {
        FunctionSyntax result;
        result.is_kernel = in_.next() == ".entry";
        result.results = parameter_list();
        result.name = name();
        result.parameters = parameter_list();
        while (in_.at_directive()) {
            if (!skip_annotation()) tuning_directive(result);
        }
        if (in_.accept(";")) return result;
        result.defined = true;
        if (in_.peek() != "{") in_.reject();
        int depth = 0;
        do {
            depth += (in_.peek() == "{") - (in_.peek() == "}");
            if (!skip_annotation()) statement(result.body);
        } while (depth > 0);
        return result;
    }

    void statement(std::vector<Statement>& body) {
        Statement result;
        result.line = in_.line();
        if (in_.at_directive()) {
            result.kind = Statement::declaration;
            for (Declaration& declared : declarations()) {
                result.declared = std::move(declared);
                body.push_back(result);
            }
            return;
        }
        if (in_.accept("{")) {
            result.kind = Statement::open_scope;
        } else if (in_.accept("}")) {
            result.kind = Statement::close_scope;
        } else {
            if (in_.accept("@")) result.guard = scalar();
            result.name = name();
            if (in_.accept(":")) {
                labelled(result);
            } else {
                while (in_.at_directive()) result.name += in_.next();
                while (!in_.accept(";")) {
                    if (!result.operands.empty()) in_.expect(",");
                    result.operands.push_back(operand());
                }
            }
        }
        body.push_back(std::move(result));
    }

    void labelled(Statement& result) {
        result.kind = Statement::label;
        if (in_.accept(".callprototype") || in_.accept(".calltargets")) {
            in_.skip_past(";");
        } else if (in_.accept(".branchtargets")) {
            result.kind = Statement::branch_targets;
            result.operands = list_until(";").items;
        }
    }

    Lexer in_;
};

}  // namespace

void invalid_ptx(int line, const std::string& why) {
    fail(Status::invalid_ptx, "ptxas application ptx input, line " + std::to_string(line) + "; error   : " + why);
}

std::optional<Type> type_named(std::string_view name) {
    static constexpr std::pair<std::string_view, Type> types[] = {
        {"b8", {Type::untyped, 8}},           {"b16", {Type::untyped, 16}},
        {"b32", {Type::untyped, 32}},         {"b64", {Type::untyped, 64}},
        {"u8", {Type::unsigned_integer, 8}},  {"u16", {Type::unsigned_integer, 16}},
        {"u32", {Type::unsigned_integer, 32}}, {"u64", {Type::unsigned_integer, 64}},
        {"s8", {Type::signed_integer, 8}},    {"s16", {Type::signed_integer, 16}},
        {"s32", {Type::signed_integer, 32}},  {"s64", {Type::signed_integer, 64}},
        {"f32", {Type::ieee, 32}},            {"f64", {Type::ieee, 64}},
        {"f16", {Type::ieee, 16}},            {"f16x2", {Type::ieee, 16, true}},
        {"bf16", {Type::bfloat, 16}},         {"bf16x2", {Type::bfloat, 16, true}},
        {"e4m3x2", {Type::e4m3, 8, true}},    {"e5m2x2", {Type::e5m2, 8, true}},
        {"tf32", {Type::tf32, 32}},           {"pred", {Type::predicate, 1}},
        {"b128", {Type::untyped, 128}},
        {"s16x2", {Type::signed_integer, 16, true}},
        {"u16x2", {Type::unsigned_integer, 16, true}},
    };
    for (const auto& [known, type] : types) {
        if (known == name) return type;
    }
    return std::nullopt;
}

std::optional<Space> space_named(std::string_view name) {
    if (name == "reg") return Space::reg;
    if (name == "global") return Space::global;
    if (name == "const") return Space::constant;
    if (name == "shared" || name == "shared::cta") return Space::shared;
    if (name == "local") return Space::local;
    if (name == "param" || name == "param::entry" || name == "param::func") return Space::param;
    return std::nullopt;
}

uint64_t literal_bits(const Operand& literal, Type type) {
    const bool single = type.is(Type::ieee, 32);
    if (!single && !type.is(Type::ieee, 64)) return literal.value;
    if (literal.kind == (single ? Operand::float32 : Operand::float64)) return literal.value;
    float narrow;
    double wide = static_cast<int64_t>(literal.value);
    std::memcpy(&narrow, &literal.value, sizeof narrow);
    if (literal.kind == Operand::float32) wide = narrow;
    if (literal.kind == Operand::float64) std::memcpy(&wide, &literal.value, sizeof wide);
    narrow = static_cast<float>(wide);
    uint64_t bits = 0;
    single ? std::memcpy(&bits, &narrow, sizeof narrow) : std::memcpy(&bits, &wide, sizeof wide);
    return bits;
}

PtxHeader parse_header(std::string_view text) { return Parser(text).header(); }

ModuleSyntax parse_module(std::string_view text) { return Parser(text).module(); }

}  // namespace simcuda::kernels
