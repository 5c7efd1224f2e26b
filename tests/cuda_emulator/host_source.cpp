// Rewrites the parts of CUDA C++ that no header can give a meaning on the host.

#include "source_text.h"

namespace emulator {

// The identifier that ends at `end`, or at the spaces before it.
static std::string name_before(const std::string &source, size_t end) {
    end = source.find_last_not_of(" \n", end - 1) + 1;
    size_t start = end;
    while (start > 0 && is_in_name(source[start - 1])) {
        start--;
    }
    return source.substr(start, end - start);
}

// `extern __shared__ char name[];` becomes a reference to the driver's pointer to the block's memory. A copy
// of that pointer would not do at file scope, where it would be made before any launch.
static void point_at_shared_memory(std::string &source) {
    constexpr std::string_view START = "extern __shared__";
    for (size_t start = 0; (start = source.find(START, start)) != source.npos;) {
        size_t brackets = source.find("[]", start);
        if (brackets == source.npos) return;
        std::string name = name_before(source, brackets);
        size_t name_start = source.rfind(name, brackets);
        source.replace(name_start, brackets + 2 - name_start,
                       "*const &" + name + " = reinterpret_cast<decltype(" + name +
                           ")>(emulator::view.shared_memory)");
        source.replace(start, START.size(), "static");
    }
}

static bool has_waits(const std::string &source) {
    for (const char *call : {"__syncthreads", "__syncwarp", "__activemask", "_sync", ".sync."}) {
        if (source.find(call) != source.npos) return true;
    }
    return false;
}

// A description of each `__global__` function, by which the driver calls it.
static std::string describe_kernels(const std::string &source) {
    std::string synchronizes = has_waits(source) ? "true" : "false";
    std::string descriptions;
    for (size_t at = 0; (at = find_name(source, "__global__", at)) != source.npos;) {
        std::string bounds = "(1024)";
        at = source.find('(', at);
        if (name_before(source, at) == "__launch_bounds__") {
            size_t end = parentheses_end(source, at);
            bounds = source.substr(at, end - at);
            at = source.find('(', end);
        }
        std::string name = name_before(source, at);
        descriptions += "\nextern \"C\" [[gnu::visibility(\"default\")]] constinit const emulator::Kernel "
                        "emulated_" +
                        name + " = emulator::Describe<" + name + ">::kernel(emulator::max_threads" + bounds +
                        ", " + synchronizes + ");\n";
    }
    return descriptions;
}

std::string source_for_host(const std::string &source, int architecture) {
    // These two are defined only now, so that the preprocessor has left them for `describe_kernels`.
    std::string translated = "#define __global__\n#define __launch_bounds__(...)\n";
    translated += translate_inline_ptx(source, architecture);
    point_at_shared_memory(translated);
    return translated + describe_kernels(source);
}

} // namespace emulator
