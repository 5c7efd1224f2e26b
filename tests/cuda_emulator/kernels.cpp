// The stand-in driver's modules and launches.

#include <cstdio>
#include <cstring>
#include <dlfcn.h>

#include "emulator.h"

using namespace emulator;

struct Module {
    Gpu *gpu;
    // Null unless the emulator executes.
    void *library;
};

struct Function {
    Gpu *gpu;
    std::string name;
    // Null unless the emulator executes.
    const Kernel *kernel;
    // A launch may have more only after it has asked.
    size_t allowed_shared_bytes = 48 << 10;
};

// An argument's value, copied at the launch as a real driver does.
struct alignas(128) Argument {
    char bytes[4096];
};

// What is wrong with a launch's sizes, or null.
static const char *size_problem(const Function &function, Dim3 grid, Dim3 block, size_t shared_bytes) {
    size_t threads = size_t(block.x) * block.y * block.z;
    if (!grid.x || !grid.y || !grid.z || !threads) return "has no threads";
    if (grid.x > INT32_MAX || grid.y > 65535 || grid.z > 65535) return "has too large a grid";
    if (threads > 1024 || block.z > 64) return "has too large a block";
    if (function.kernel && threads > function.kernel->max_threads)
        return "has a block past its launch bounds";
    if (shared_bytes > function.allowed_shared_bytes) return "has more shared memory than it asked for";
    return nullptr;
}

// The trigger `refuse-launch` holds a number of launches. The one after those fails, and leaves the GPU
// sound.
static bool is_to_fail() {
    static long launches_left = -1;
    if (std::string path = trigger("refuse-launch"); !path.empty()) {
        FILE *file = fopen(path.c_str(), "r");
        if (fscanf(file, "%ld", &launches_left) != 1) launches_left = 0;
        fclose(file);
        remove(path.c_str());
    }
    return launches_left >= 0 && launches_left-- == 0;
}

// A kernel could reach the host's memory and the other GPUs' here, which on a card it cannot.
static bool has_stray_pointer(const Gpu *gpu, Parameter parameter, const std::string &value) {
    for (size_t at = 0; at + sizeof(void *) <= value.size(); at += sizeof(void *)) {
        void *word;
        memcpy(&word, &value[at], sizeof word);
        if (parameter.is_pointer) return word && !is_allocated(gpu, word, 0);
        // A struct's fields are unknown, so a word counts as a pointer only if it is an allocation's address.
        const Gpu *owner = owner_of(word);
        if (owner && owner != gpu) return true;
    }
    return false;
}

static void run_launch(const Function &function, Launch launch, const std::vector<std::string> &values) {
    static std::vector<Argument> aligned;
    aligned.resize(std::max(aligned.size(), values.size()));
    std::vector<void *> arguments;
    for (size_t at = 0; at < values.size(); at++) {
        arguments.push_back(memcpy(aligned[at].bytes, values[at].data(), values[at].size()));
    }
    launch.arguments = arguments.data();
    if (Fault fault = run_grid(launch); fault.error) {
        set_fault(function.gpu, fault.error, function.name + " " + fault.cause);
    }
}

extern "C" {

CUresult cuModuleLoadData(Module **module, const char *code) {
    Lock lock(driver_mutex);
    if (CUresult status = context_status()) return status;
    void *library = nullptr;
    if (executes()) {
        if (strncmp(code, MODULE_HEADER, strlen(MODULE_HEADER)) != 0) {
            return refuse(CUDA_ERROR_INVALID_PTX, __func__, "only the stand-in NVRTC's code can be executed");
        }
        library = dlopen(code + strlen(MODULE_HEADER), RTLD_NOW | RTLD_LOCAL);
        if (!library) return refuse(CUDA_ERROR_INVALID_PTX, __func__, dlerror());
    }
    *module = new Module{current_gpu(), library};
    return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(Function **function, Module *module, const char *name) {
    const Kernel *kernel = nullptr;
    if (executes()) {
        kernel =
            static_cast<const Kernel *>(dlsym(module->library, (std::string("emulated_") + name).c_str()));
        if (!kernel) return refuse(CUDA_ERROR_NOT_FOUND, __func__, std::string("there is no kernel ") + name);
    }
    note("loaded", name);
    *function = new Function{module->gpu, name, kernel};
    return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(Function *function, int attribute, int value) {
    constexpr int CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8;
    Lock lock(driver_mutex);
    if (attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES || size_t(value) > max_shared_bytes()) {
        return refuse(CUDA_ERROR_INVALID_VALUE, __func__, function->name + " asks for what this GPU lacks");
    }
    function->allowed_shared_bytes = value;
    return function->gpu->fault;
}

CUresult cuLaunchKernel(Function *function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                        Stream *stream, void **arguments, void **) {
    Lock lock(driver_mutex);
    if (CUresult status = check_stream(stream, __func__)) return status;
    if (function->gpu != stream->gpu) {
        return refuse(CUDA_ERROR_INVALID_HANDLE, __func__, function->name + " was loaded on another GPU");
    }
    Launch launch{
        function->kernel, {grid_x, grid_y, grid_z}, {block_x, block_y, block_z}, shared_bytes, nullptr};
    if (const char *problem = size_problem(*function, launch.grid_size, launch.block_size, shared_bytes)) {
        return refuse(CUDA_ERROR_INVALID_VALUE, __func__, function->name + " " + problem);
    }
    if (is_to_fail()) return CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES;
    note("launched", function->name, size_t(grid_x) * grid_y * grid_z * block_x * block_y * block_z);
    if (!executes()) return CUDA_SUCCESS;

    std::vector<std::string> values;
    bool is_stray = !trigger("fault").empty();
    for (unsigned at = 0; at < function->kernel->parameter_count; at++) {
        Parameter parameter = function->kernel->parameters[at];
        values.emplace_back(static_cast<const char *>(arguments[at]), parameter.size);
        is_stray |= has_stray_pointer(stream->gpu, parameter, values.back());
    }
    enqueue(stream, [=, values = std::move(values)] {
        if (is_stray) {
            set_fault(function->gpu, CUDA_ERROR_ILLEGAL_ADDRESS,
                      function->name + " has a pointer to memory that is not this GPU's");
        } else {
            run_launch(*function, launch, values);
        }
    });
    return CUDA_SUCCESS;
}
}
