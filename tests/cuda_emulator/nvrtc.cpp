// A stand-in for NVRTC. It has g++ compile a kernel's CUDA C++ into a shared library for the host, and gives
// that library's path in place of PTX. Libraries are kept under the hash of their source, so each is compiled
// once.

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string_view>
#include <unistd.h>

#include "emulator.h"

using namespace emulator;

enum nvrtcResult { NVRTC_SUCCESS = 0, NVRTC_ERROR_INVALID_OPTION = 5, NVRTC_ERROR_COMPILATION = 6 };

struct Program {
    std::string source;
    std::string log;
    std::string code;
};

// CUDA's integers wrap, its code reinterprets memory freely, and NVRTC fuses multiplications with additions.
// A misaligned load is a fault on a card but not on x86-64, so the sanitizer makes it one.
constexpr char COMPILER[] = "g++ -std=c++20 -O1 -march=native -fPIC -shared -pipe -nostdinc -nostartfiles -w "
                            "-fno-exceptions -fno-math-errno -fwrapv -fno-strict-aliasing -ffp-contract=fast "
                            "-fexpensive-optimizations -fvisibility=hidden -fsanitize=alignment "
                            "-fsanitize-undefined-trap-on-error -nodefaultlibs -include cuda_runtime.h";

// The identifier that ends at `end`.
static std::string name_before(const std::string &source, size_t end) {
    size_t start = source.find_last_of(" \n*)", end - 1) + 1;
    return source.substr(start, end - start);
}

// `extern __shared__ char name[];` has no meaning for the host, so it becomes a pointer to the block's
// memory.
static void point_at_shared_memory(std::string &source) {
    for (size_t start; (start = source.find("extern __shared__")) != source.npos;) {
        size_t end = source.find("[];", start);
        std::string pointer = "char *const " + name_before(source, end) + " = emulator::view.shared_memory";
        source.replace(start, end + strlen("[]") - start, pointer);
    }
}

// A description of each `__global__` function, by which the driver calls it.
static std::string describe_kernels(const std::string &source) {
    constexpr std::string_view BOUNDS = "__launch_bounds__(";
    bool synchronizes = false;
    for (const char *call : {"__syncthreads(", "__syncwarp(", "__activemask(", "_sync("}) {
        synchronizes |= source.find(call) != source.npos;
    }
    std::string descriptions;
    for (size_t at = 0; (at = source.find("__global__", at)) != source.npos;) {
        int max_threads = 1024;
        at = source.find('(', at) + 1;
        if (source.compare(at - BOUNDS.size(), BOUNDS.size(), BOUNDS) == 0) {
            max_threads = atoi(&source[at]);
            at = source.find('(', at) + 1;
        }
        std::string name = name_before(source, at - 1);
        descriptions +=
            "\nextern \"C\" [[gnu::visibility(\"default\")]] constinit const emulator::Kernel emulated_" +
            name + " = emulator::Describe<" + name + ">::kernel(" + std::to_string(max_threads) + ", " +
            std::to_string(synchronizes) + ");\n";
    }
    return descriptions;
}

// Compiles `source` into `library`, and returns the compiler's complaints if that fails.
static std::string compile(const std::string &source, const std::string &library) {
    // Other processes may be compiling the same kernel, so each works under its own name and then renames.
    std::string own = library + "." + std::to_string(gettid());
    FILE *file = fopen((own + ".cpp").c_str(), "w");
    if (!file) return "cannot write " + own + ".cpp";
    fwrite(source.data(), 1, source.size(), file);
    fclose(file);

    // The shell expands the folder, so that its name may hold anything.
    std::string name = own.substr(own.rfind('/') + 1);
    std::string command = std::string("cd \"$CUDA_EMULATOR_BUILD/kernels\" && ") + COMPILER +
                          " -I ../toolkit/include -o " + name + " " + name + ".cpp -lm -lc 2>&1";
    FILE *output = popen(command.c_str(), "r");
    if (!output) return "cannot start g++";
    std::string complaints = "g++ failed:\n";
    for (int character; (character = fgetc(output)) != EOF;) {
        complaints += character;
    }
    if (pclose(output) != 0) return complaints;
    rename((own + ".cpp").c_str(), (library + ".cpp").c_str());
    rename(own.c_str(), library.c_str());
    return "";
}

static nvrtcResult give_size(size_t *size, const std::string &text) {
    *size = text.size() + 1;
    return NVRTC_SUCCESS;
}

static nvrtcResult give_text(char *out, const std::string &text) {
    strcpy(out, text.c_str());
    return NVRTC_SUCCESS;
}

extern "C" {

nvrtcResult nvrtcVersion(int *major, int *minor) {
    int version = setting("NVRTC", std::min(driver_version(), 12080));
    *major = version / 1000;
    *minor = version % 1000 / 10;
    return NVRTC_SUCCESS;
}

nvrtcResult nvrtcCreateProgram(Program **program, const char *source, const char *, int, const char **,
                               const char **) {
    *program = new Program{source, "", MODULE_HEADER};
    return NVRTC_SUCCESS;
}

nvrtcResult nvrtcCompileProgram(Program *program, int, const char **) {
    note("compiled", "bytes", program->source.size());
    if (!executes()) return NVRTC_SUCCESS;
    std::string source = program->source + describe_kernels(program->source);
    point_at_shared_memory(source);
    std::string library = std::string(getenv("CUDA_EMULATOR_BUILD")) + "/kernels/" +
                          std::to_string(std::hash<std::string>{}(source)) + ".so";
    if (access(library.c_str(), F_OK) != 0) program->log = compile(source, library);
    program->code += library;
    return program->log.empty() ? NVRTC_SUCCESS : refuse(NVRTC_ERROR_COMPILATION, __func__, program->log);
}

nvrtcResult nvrtcGetProgramLogSize(Program *program, size_t *size) { return give_size(size, program->log); }
nvrtcResult nvrtcGetProgramLog(Program *program, char *log) { return give_text(log, program->log); }
nvrtcResult nvrtcGetPTXSize(Program *program, size_t *size) { return give_size(size, program->code); }
nvrtcResult nvrtcGetPTX(Program *program, char *code) { return give_text(code, program->code); }
}
