// Translates `asm` statements into calls of the functions in include/ptx_instructions.h.
//
// The arguments follow the `%N` in the instruction's text, so operands in a wrong order give a wrong result,
// as they do on a card.

#include <algorithm>
#include <cctype>
#include <stdexcept>
#include <vector>

#include "source_text.h"

namespace emulator {
namespace {

struct Instruction {
    std::string_view name;
    // The operands, without spaces. A letter is a register of that constraint, in capitals if it is written.
    // `n` is a constant, and anything else must be there as it is.
    std::string_view operands;
    std::string_view function;
    int first_architecture;
};

constexpr Instruction INSTRUCTIONS[] = {
    {"mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32", "{F,F,F,F},{r,r,r,r},{r,r},{f,f,f,f};", "mma",
     80},
    {"ldmatrix.sync.aligned.m8n8.x4.shared.b16", "{R,R,R,R},[r];", "ldmatrix<false>", 75},
    {"ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16", "{R,R,R,R},[r];", "ldmatrix<true>", 75},
    {"cp.async.cg.shared.global", "[r],[l],16;", "cp_async", 80},
    {"cp.async.cg.shared.global", "[r],[l],16,r;", "cp_async", 80},
    {"cp.async.commit_group", ";", "cp_async_commit_group", 80},
    {"cp.async.wait_group", "n;", "cp_async_wait_group", 80},
    {"cp.async.wait_all", ";", "cp_async_wait_all", 80},
    {"cvt.rn.bf16x2.f32", "R,f,f;", "cvt_bf16x2", 80},
    {"cvt.rn.satfinite.e4m3x2.f32", "H,f,f;", "cvt_e4m3x2", 89},
    {"ex2.approx.ftz.f32", "F,f;", "ex2_ftz", 0},
    {"min.NaN.f32", "F,f,f;", "min_nan", 80},
    {"max.NaN.f32", "F,f,f;", "max_nan", 80},
};

// What is wrong with a statement. It becomes a compile error on that statement's line.
using Mistake = std::runtime_error;

struct Operand {
    // The constraint's letter.
    char kind;
    bool is_read;
    bool is_written;
    // With its parentheses.
    std::string expression;
};

struct Statement {
    std::string text;
    std::vector<Operand> operands;
};

// Reads what is between the parentheses of an `asm` statement.
class Parser {
  public:
    explicit Parser(std::string_view source) : rest(source) {}

    Statement statement() {
        Statement statement{literals(), {}};
        if (take(':')) operands(statement, true);
        if (take(':')) operands(statement, false);
        // The clobbers do not matter, as the compiler assumes that a call of the driver changes any memory.
        if (!take(':') && !rest.empty()) throw Mistake("this asm statement cannot be read");
        return statement;
    }

  private:
    std::string_view rest;

    bool is_at(char character) {
        rest.remove_prefix(std::min(rest.find_first_not_of(" \t"), rest.size()));
        return rest.starts_with(character);
    }

    bool take(char character) {
        if (!is_at(character)) return false;
        rest.remove_prefix(1);
        return true;
    }

    // Joins adjacent string literals. The only escapes that PTX has a use for are white space.
    std::string literals() {
        std::string joined;
        while (is_at('"')) {
            size_t end = token_end(rest, 0);
            for (size_t at = 1; at + 1 < end; at++) {
                bool is_escape = rest[at] == '\\';
                joined += is_escape ? ' ' : rest[at];
                if (is_escape) at++;
            }
            rest.remove_prefix(end);
        }
        return joined;
    }

    void operands(Statement &statement, bool are_outputs) {
        if (!is_at('"')) return;
        do {
            std::string constraint = literals();
            bool has_modifier = constraint.starts_with('=') || constraint.starts_with('+');
            if (has_modifier != are_outputs || constraint.size() != (are_outputs ? 2 : 1) || !is_at('(')) {
                throw Mistake("the operand with the constraint '" + constraint + "' is malformed");
            }
            size_t end = parentheses_end(rest, 0);
            statement.operands.push_back(
                {constraint.back(), constraint[0] != '=', are_outputs, std::string(rest.substr(0, end))});
            rest.remove_prefix(end);
        } while (take(','));
    }
};

std::string variable(size_t operand) { return "emulated_operand_" + std::to_string(operand); }

// Each operand gets a variable, so that it is evaluated once however often the text names it.
std::string declaration(const Operand &operand, size_t index) {
    if (operand.kind == 'n') return "constexpr auto " + variable(index) + " = " + operand.expression + "; ";
    std::string binding = operand.is_written ? " = emulator::ptx::output<'" : " = emulator::ptx::input<'";
    return "auto &&" + variable(index) + binding + operand.kind + "'>" + operand.expression + "; ";
}

// Takes a `%N` or a number from the start of `text`, and returns it as C++. It returns "" if what is there
// cannot stand for `letter` of an instruction's operands.
std::string take_argument(std::string_view &text, char letter, const std::vector<Operand> &operands) {
    bool takes_constant = letter == 'n' || letter == 'r';
    bool is_operand = text.starts_with('%');
    if (is_operand) text.remove_prefix(1);
    std::string digits(text.substr(0, text.find_first_not_of("0123456789")));
    text.remove_prefix(digits.size());
    if (!is_operand) return takes_constant ? digits : "";

    size_t index = strtoul(digits.c_str(), nullptr, 10);
    if (digits.empty() || index >= operands.size()) return "";
    const Operand &operand = operands[index];
    bool has_kind = operand.kind == tolower(letter) || (operand.kind == 'n' && takes_constant);
    bool has_access = isupper(letter) ? operand.is_written : operand.is_read;
    return has_kind && has_access ? variable(index) : "";
}

// The call that does what `text` says, or "" if those are not operands for this instruction.
std::string call(const Instruction &instruction, std::string_view text,
                 const std::vector<Operand> &operands) {
    std::string arguments;
    for (char wanted : instruction.operands) {
        if (isalpha(wanted)) {
            std::string argument = take_argument(text, wanted, operands);
            if (argument.empty()) return "";
            arguments += (arguments.empty() ? "" : ", ") + argument;
        } else {
            if (!text.starts_with(wanted)) return "";
            text.remove_prefix(1);
        }
    }
    if (!text.empty()) return "";
    return "emulator::ptx::" + std::string(instruction.function) + "(" + arguments + "); ";
}

std::string translate(const Statement &statement, int architecture) {
    const std::string &text = statement.text;
    size_t start = text.find_first_not_of(" \t");
    if (start == text.npos) return "";
    size_t end = std::min(text.find_first_of(" \t;{[", start), text.size());
    std::string name = text.substr(start, end - start);
    std::string operand_text = text.substr(end);
    std::erase_if(operand_text, [](char character) { return character == ' ' || character == '\t'; });

    std::string code;
    for (size_t index = 0; index < statement.operands.size(); index++) {
        code += declaration(statement.operands[index], index);
    }
    std::string forms;
    for (const Instruction &instruction : INSTRUCTIONS) {
        if (instruction.name != name) continue;
        if (std::string found = call(instruction, operand_text, statement.operands); !found.empty()) {
            bool is_missing = architecture < instruction.first_architecture;
            return code + (is_missing ? "emulator::ptx::needs_later_architecture(); " : "") + found;
        }
        forms += (forms.empty() ? "" : " or ") + std::string(instruction.operands);
    }
    if (forms.empty()) throw Mistake("the instruction '" + name + "' is not emulated");
    throw Mistake(name + " takes the constraints " + forms + " and writes those in capitals");
}

// A statement's source, split into its code on one line and what numbers the lines after it.
struct Lines {
    std::string code;
    std::string breaks;
};

Lines join_lines(std::string_view source) {
    Lines lines;
    for (size_t at = 0; at < source.size(); at++) {
        if (source.substr(at).starts_with("\n#")) {
            // The preprocessor has put a line's number in place of many empty lines.
            size_t end = source.find('\n', at + 1);
            lines.breaks += source.substr(at, end - at);
            at = end - 1;
        } else if (source[at] == '\n') {
            lines.breaks += '\n';
            lines.code += ' ';
        } else {
            lines.code += source[at];
        }
    }
    return lines;
}

} // namespace

std::string translate_inline_ptx(std::string_view source, int architecture) {
    std::string translated;
    while (true) {
        size_t start = find_name(source, "asm", 0);
        size_t end = parentheses_end(source, source.find('(', start));
        if (end == source.npos) return translated.append(source);

        Lines lines = join_lines(source.substr(start, end - start));
        size_t inside = lines.code.find('(') + 1;
        std::string body;
        try {
            std::string operands = lines.code.substr(inside, lines.code.size() - 1 - inside);
            body = translate(Parser(operands).statement(), architecture);
        } catch (const Mistake &mistake) {
            body = std::string("static_assert(false, \"") + mistake.what() + "\"); ";
        }
        translated += source.substr(0, start);
        translated += "do { " + body + "} while (false)" + lines.breaks;
        source.remove_prefix(end);
    }
}

} // namespace emulator
