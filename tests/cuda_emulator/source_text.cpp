// Finds names and parentheses in preprocessed C++, which has no comments, but may have anything in a literal.

#include <algorithm>
#include <cctype>

#include "source_text.h"

namespace emulator {

bool is_in_name(char character) { return isalnum(static_cast<unsigned char>(character)) || character == '_'; }

size_t token_end(std::string_view source, size_t at) {
    char first = source[at++];
    if (first == '"' || first == '\'') {
        while (at < source.size() && source[at] != first) {
            at += source[at] == '\\' ? 2 : 1;
        }
        return std::min(at + 1, source.size());
    }
    if (!is_in_name(first)) return at;
    // In a number, an apostrophe separates digits.
    bool is_number = isdigit(first);
    while (at < source.size() && (is_in_name(source[at]) || (is_number && source[at] == '\''))) {
        at++;
    }
    return at;
}

size_t find_name(std::string_view source, std::string_view name, size_t at) {
    while (at < source.size()) {
        size_t end = token_end(source, at);
        if (source.substr(at, end - at) == name) return at;
        at = end;
    }
    return source.npos;
}

size_t parentheses_end(std::string_view source, size_t open) {
    int depth = 0;
    for (size_t at = open; at < source.size(); at = token_end(source, at)) {
        if (source[at] == '(') depth++;
        if (source[at] == ')' && --depth == 0) return at + 1;
    }
    return source.npos;
}

} // namespace emulator
