// A stand-in for NVRTC. It has g++ compile a kernel's CUDA C++ into a shared library for the host, and gives
// that library's path in place of PTX. Libraries are kept under the hash of their source and options, so each
// is compiled once.

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <sstream>
#include <unistd.h>

#include "emulator.h"
#include "source_text.h"

using namespace emulator;

enum nvrtcResult { NVRTC_SUCCESS = 0, NVRTC_ERROR_INVALID_OPTION = 5, NVRTC_ERROR_COMPILATION = 6 };

struct Program {
    std::string source;
    std::string log;
    std::string code;
};

// CUDA's integers wrap, its code reinterprets memory freely, and NVRTC fuses multiplications with additions.
// A misaligned load is a fault on a card but not on x86-64, so the sanitizer makes it one.
constexpr char COMPILER[] =
    "g++ -std=c++20 -O1 -march=native -fPIC -shared -pipe -nostdinc -nostartfiles -w "
    "-fno-exceptions -fno-math-errno -fwrapv -fno-strict-aliasing -ffp-contract=fast "
    "-fexpensive-optimizations -fvisibility=hidden -fsanitize=alignment "
    "-fsanitize-undefined-trap-on-error -fno-threadsafe-statics -nodefaultlibs -include cuda_runtime.h";
// The source is preprocessed before it is translated, so that the translation sees what NVRTC would compile.
constexpr char PREPROCESSOR[] = "g++ -std=c++20 -E -nostdinc -w -imacros cuda_runtime.h";

// The options that change what a source means.
struct Options {
    // By default, that of NVRTC 12.
    int architecture = 52;
    // As `#define` lines.
    std::string macros;
};

// Returns the option that is malformed, or null.
static const char *read_options(int count, const char **texts, Options &options) {
    for (int at = 0; at < count; at++) {
        std::string text = texts[at];
        if (text.starts_with("--gpu-architecture") || text.starts_with("-arch")) {
            const char *target = texts[at] + text.find('=') + 1;
            bool is_known = sscanf(target, "sm_%d", &options.architecture) == 1 ||
                            sscanf(target, "compute_%d", &options.architecture) == 1;
            if (!is_known) return texts[at];
        } else if (text.starts_with("--define-macro=") || text.starts_with("-D")) {
            std::string macro = text.substr(text.starts_with("-D") ? 2 : text.find('=') + 1);
            size_t equals = macro.find('=');
            std::string value = equals == macro.npos ? "1" : macro.substr(equals + 1);
            options.macros += "#define " + macro.substr(0, equals) + " " + value + "\n";
        }
    }
    options.macros += "#define __CUDA_ARCH__ " + std::to_string(options.architecture * 10) + "\n";
    return nullptr;
}

static bool write_file(const std::string &path, const std::string &text) {
    return bool(std::ofstream(path) << text << std::flush);
}

static std::string read_file(const std::string &path) {
    std::ostringstream text;
    text << std::ifstream(path).rdbuf();
    return text.str();
}

// Runs g++ in the folder of kernels, and returns its complaints if it fails.
static std::string run_compiler(const std::string &command) {
    // The shell expands the folder, so that its name may hold anything.
    std::string line = "cd \"$CUDA_EMULATOR_BUILD/kernels\" && " + command + " -I ../toolkit/include 2>&1";
    FILE *output = popen(line.c_str(), "r");
    if (!output) return "cannot start g++";
    std::string complaints = "g++ failed:\n";
    for (int character; (character = fgetc(output)) != EOF;) {
        complaints += character;
    }
    return pclose(output) == 0 ? "" : complaints;
}

// Compiles `source` into `library`, and returns the compiler's complaints if that fails.
static std::string compile(const std::string &source, int architecture, const std::string &library) {
    // Other processes may be compiling the same kernel, so each works under its own name and then renames.
    std::string own = library + "." + std::to_string(gettid());
    std::string name = own.substr(own.rfind('/') + 1);
    if (!write_file(own + ".cu", source)) return "cannot write " + own + ".cu";
    std::string complaints = run_compiler(PREPROCESSOR + (" -o " + name + ".cpp -x c++ " + name + ".cu"));
    if (!complaints.empty()) return complaints;

    std::string translated = source_for_host(read_file(own + ".cpp"), architecture);
    if (!write_file(own + ".cpp", translated)) return "cannot write " + own + ".cpp";
    complaints = run_compiler(COMPILER + (" -o " + name + " " + name + ".cpp -lm -lc"));
    if (!complaints.empty()) return complaints;
    for (const char *suffix : {".cu", ".cpp", ""}) {
        rename((own + suffix).c_str(), (library + suffix).c_str());
    }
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

nvrtcResult nvrtcDestroyProgram(Program **program) {
    delete *program;
    *program = nullptr;
    return NVRTC_SUCCESS;
}

nvrtcResult nvrtcCompileProgram(Program *program, int option_count, const char **option_texts) {
    Options options;
    if (const char *malformed = read_options(option_count, option_texts, options)) {
        program->log = std::string(malformed) + " names no architecture";
        return refuse(NVRTC_ERROR_INVALID_OPTION, __func__, program->log);
    }
    note("compiled", "bytes", program->source.size());
    if (!executes()) return NVRTC_SUCCESS;
    std::string source = options.macros + "#line 1 \"kernel.cu\"\n" + program->source;
    std::string library = std::string(getenv("CUDA_EMULATOR_BUILD")) + "/kernels/" +
                          std::to_string(std::hash<std::string>{}(source)) + ".so";
    if (access(library.c_str(), F_OK) != 0) program->log = compile(source, options.architecture, library);
    program->code += library;
    return program->log.empty() ? NVRTC_SUCCESS : refuse(NVRTC_ERROR_COMPILATION, __func__, program->log);
}

nvrtcResult nvrtcGetProgramLogSize(Program *program, size_t *size) { return give_size(size, program->log); }
nvrtcResult nvrtcGetProgramLog(Program *program, char *log) { return give_text(log, program->log); }
nvrtcResult nvrtcGetPTXSize(Program *program, size_t *size) { return give_size(size, program->code); }
nvrtcResult nvrtcGetPTX(Program *program, char *code) { return give_text(code, program->code); }
}
