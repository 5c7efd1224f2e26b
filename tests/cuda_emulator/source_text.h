// How the stand-in NVRTC turns preprocessed CUDA C++ into C++ for the host. Every line keeps its number,
// since barriers and warp-level operations are told apart by their lines.
#pragma once

#include <string>
#include <string_view>

namespace emulator {

// source_text.cpp

bool is_in_name(char character);
// The place after the name, number or literal that starts at `at`, or else after that one character.
size_t token_end(std::string_view source, size_t at);
// The next place from `at` on where `name` is a whole token, or `npos`.
size_t find_name(std::string_view source, std::string_view name, size_t at);
// The place after the parenthesis that closes the one at `open`, or `npos`.
size_t parentheses_end(std::string_view source, size_t open);

// inline_ptx.cpp

// Replaces each `asm` statement with a call of an emulated instruction, or with a compile error.
std::string translate_inline_ptx(std::string_view source, int architecture);

// host_source.cpp

// All of the translation. `architecture` is the target, such as 90 for sm_90.
std::string source_for_host(const std::string &source, int architecture);

} // namespace emulator
