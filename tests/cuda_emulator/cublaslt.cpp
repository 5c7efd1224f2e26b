// A stand-in for cuBLASLt's matrix product, which takes `bf16` or FP8 operands with sums in `f32`.
//
// It refuses what the documentation of `cublasLtMatmul` forbids, and all that it does not emulate.

#include <cstring>

#include "emulator.h"
#include "matmul.h"

using namespace emulator;

enum cublasStatus_t {
    CUBLAS_STATUS_SUCCESS = 0,
    CUBLAS_STATUS_NOT_INITIALIZED = 1,
    CUBLAS_STATUS_INVALID_VALUE = 7,
    CUBLAS_STATUS_EXECUTION_FAILED = 13,
    CUBLAS_STATUS_NOT_SUPPORTED = 15,
};

enum { CUBLAS_COMPUTE_32F = 68 };
enum { CUBLAS_OP_N = 0, CUBLAS_OP_T = 1 };
enum { CUBLASLT_MATMUL_DESC_TRANSA = 3, CUBLASLT_MATMUL_DESC_TRANSB = 4 };
enum { CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES = 1 };

// What the workspace needs, and what the heuristic assumes of each matrix unless it is told otherwise.
constexpr uintptr_t POINTER_ALIGNMENT = 256;
constexpr size_t FP8_ALIGNMENT = 16;
// The stand-in's algorithms all use this much of the workspace, if they are offered that.
constexpr size_t USED_WORKSPACE_BYTES = 4096;

struct Description {
    int transposes_a = CUBLAS_OP_N;
    int transposes_b = CUBLAS_OP_N;
};

struct Preference {
    uint64_t workspace_bytes = 0;
};

// To its user, this is 64 opaque bytes.
struct Algorithm {
    Problem problem;
    uint64_t workspace_bytes;
    uint64_t unused;
};
static_assert(sizeof(Algorithm) == 64);

struct HeuristicResult {
    Algorithm algorithm;
    size_t workspace_bytes;
    cublasStatus_t state;
    float waves;
    int reserved[4];
};

// The rule for FP8 operands that a product breaks, or null.
static const char *broken_fp8_rule(const Problem &problem, const Layout &a, const Layout &b, const Layout &c,
                                   const Layout &d) {
    if (architecture() < 89) return "FP8 needs sm_89";
    if (!problem.transposes_a || problem.transposes_b) return "FP8 needs A transposed and B not";
    for (const Layout &layout : {a, b, c, d}) {
        // The rows of A and B are the depth.
        if (layout.rows * layout.value_bytes() % FP8_ALIGNMENT) {
            return "FP8 needs the depth and a column of D to be multiples of 16 bytes";
        }
        if (layout.leading_dimension * layout.value_bytes() % FP8_ALIGNMENT) {
            return "FP8 needs leading dimensions that are multiples of 16 bytes";
        }
    }
    return nullptr;
}

static cublasStatus_t check_problem(const char *call, const Description &description, const Layout &a,
                                    const Layout &b, const Layout &c, const Layout &d, Problem *problem) {
    if (a.type == CUDA_R_32F || b.type != a.type) {
        return refuse(CUBLAS_STATUS_NOT_SUPPORTED, call, "A and B must both be bf16, or both be E4M3");
    }
    if (d.type == CUDA_R_8F_E4M3 || c.type != d.type) {
        return refuse(CUBLAS_STATUS_NOT_SUPPORTED, call, "C and D must both be f32, or both be bf16");
    }
    for (const Layout &layout : {a, b, c, d}) {
        if (layout.leading_dimension < int64_t(layout.rows) || !layout.rows || !layout.columns) {
            return refuse(CUBLAS_STATUS_INVALID_VALUE, call, "a matrix is empty, or its columns overlap");
        }
    }
    bool transposes_a = description.transposes_a == CUBLAS_OP_T;
    bool transposes_b = description.transposes_b == CUBLAS_OP_T;
    bool is_fp8 = a.type == CUDA_R_8F_E4M3;
    *problem = {d.rows, d.columns, transposes_a ? a.rows : a.columns, transposes_a, transposes_b, is_fp8};
    bool fits_a = (transposes_a ? a.columns : a.rows) == problem->m;
    bool fits_b = (transposes_b ? b.columns : b.rows) == problem->k &&
                  (transposes_b ? b.rows : b.columns) == problem->n;
    if (!fits_a || !fits_b || c.rows != d.rows || c.columns != d.columns) {
        return refuse(CUBLAS_STATUS_INVALID_VALUE, call, "the matrices' sizes do not fit each other");
    }
    if (const char *rule = is_fp8 ? broken_fp8_rule(*problem, a, b, c, d) : nullptr) {
        return refuse(CUBLAS_STATUS_NOT_SUPPORTED, call, rule);
    }
    return CUBLAS_STATUS_SUCCESS;
}

static const char *log_subject(const Problem &problem) {
    constexpr const char *TRANSPOSITIONS[2][2] = {{"NN", "NT"}, {"TN", "TT"}};
    return problem.is_fp8 ? "TN-fp8" : TRANSPOSITIONS[problem.transposes_a][problem.transposes_b];
}

template <typename T> static cublasStatus_t destroy(T *descriptor) {
    delete descriptor;
    return CUBLAS_STATUS_SUCCESS;
}

extern "C" {

size_t cublasLtGetVersion() { return 120800; }

// A handle belongs to the GPU that is current, so that GPU serves as one.
cublasStatus_t cublasLtCreate(Gpu **handle) {
    *handle = current_gpu();
    return *handle ? CUBLAS_STATUS_SUCCESS
                   : refuse(CUBLAS_STATUS_NOT_INITIALIZED, __func__, "no context is current");
}

cublasStatus_t cublasLtMatmulDescCreate(Description **description, int compute_type,
                                        cudaDataType scale_type) {
    if (compute_type != CUBLAS_COMPUTE_32F || scale_type != CUDA_R_32F) {
        return refuse(CUBLAS_STATUS_NOT_SUPPORTED, __func__, "sums and scales must be in f32");
    }
    *description = new Description;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulDescSetAttribute(Description *description, int attribute, const int *value,
                                              size_t size) {
    if (attribute != CUBLASLT_MATMUL_DESC_TRANSA && attribute != CUBLASLT_MATMUL_DESC_TRANSB) {
        return refuse(CUBLAS_STATUS_NOT_SUPPORTED, __func__, "that attribute is not emulated");
    }
    if (size != sizeof(int32_t) || (*value != CUBLAS_OP_N && *value != CUBLAS_OP_T)) {
        return refuse(CUBLAS_STATUS_INVALID_VALUE, __func__,
                      "a transposition is a cublasOperation_t of 4 bytes");
    }
    (attribute == CUBLASLT_MATMUL_DESC_TRANSA ? description->transposes_a : description->transposes_b) =
        *value;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatrixLayoutCreate(Layout **layout, cudaDataType type, uint64_t rows, uint64_t columns,
                                          int64_t leading_dimension) {
    if (type != CUDA_R_32F && type != CUDA_R_16BF && type != CUDA_R_8F_E4M3) {
        return refuse(CUBLAS_STATUS_NOT_SUPPORTED, __func__, "that type is not emulated");
    }
    *layout = new Layout{type, rows, columns, leading_dimension};
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulPreferenceCreate(Preference **preference) {
    *preference = new Preference;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(Preference *preference, int attribute,
                                                    const uint64_t *value, size_t size) {
    if (attribute != CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES || size != sizeof(uint64_t)) {
        return refuse(CUBLAS_STATUS_INVALID_VALUE, __func__,
                      "only the workspace's size, of 8 bytes, is emulated");
    }
    preference->workspace_bytes = *value;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulDescDestroy(Description *description) { return destroy(description); }
cublasStatus_t cublasLtMatrixLayoutDestroy(Layout *layout) { return destroy(layout); }
cublasStatus_t cublasLtMatmulPreferenceDestroy(Preference *preference) { return destroy(preference); }

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(Gpu *, const Description *description, const Layout *a,
                                              const Layout *b, const Layout *c, const Layout *d,
                                              const Preference *preference, int wanted,
                                              HeuristicResult *results, int *found) {
    Problem problem;
    if (cublasStatus_t status = check_problem(__func__, *description, *a, *b, *c, *d, &problem))
        return status;
    if (wanted <= 0) return refuse(CUBLAS_STATUS_INVALID_VALUE, __func__, "it asks for no algorithm");
    if (architecture() < 80) return refuse(CUBLAS_STATUS_NOT_SUPPORTED, __func__, "bf16 needs sm_80");
    size_t workspace_bytes = std::min(preference->workspace_bytes, USED_WORKSPACE_BYTES);
    results[0] = {{problem, workspace_bytes, {}}, workspace_bytes, CUBLAS_STATUS_SUCCESS, 1, {}};
    *found = trigger("decline-matmul").empty() ? 1 : 0;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmul(Gpu *handle, const Description *description, const float *alpha, void *a_values,
                              const Layout *a_layout, void *b_values, const Layout *b_layout,
                              const float *beta, void *c_values, const Layout *c_layout, void *d_values,
                              const Layout *d_layout, const Algorithm *algorithm, void *workspace,
                              size_t workspace_bytes, Stream *stream) {
    Lock lock(driver_mutex);
    if (check_stream(stream, __func__)) return CUBLAS_STATUS_EXECUTION_FAILED;
    if (handle != stream->gpu)
        return refuse(CUBLAS_STATUS_INVALID_VALUE, __func__, "the handle is another GPU's");
    Problem problem;
    if (auto status =
            check_problem(__func__, *description, *a_layout, *b_layout, *c_layout, *d_layout, &problem)) {
        return status;
    }
    if (!algorithm || algorithm->problem != problem || algorithm->workspace_bytes > workspace_bytes) {
        return refuse(CUBLAS_STATUS_INVALID_VALUE, __func__,
                      "the algorithm is not for this product and workspace");
    }
    for (void *pointer : {a_values, b_values, c_values, d_values, workspace}) {
        if (reinterpret_cast<uintptr_t>(pointer) % POINTER_ALIGNMENT) {
            return refuse(CUBLAS_STATUS_NOT_SUPPORTED, __func__, "a pointer is not aligned to 256 bytes");
        }
    }
    if (d_values == a_values || d_values == b_values || (d_values == c_values && *d_layout != *c_layout)) {
        return refuse(CUBLAS_STATUS_INVALID_VALUE, __func__, "D may share memory only with C, in C's layout");
    }
    note("multiplied", log_subject(problem), problem.n);
    if (!executes()) return CUBLAS_STATUS_SUCCESS;

    Matrix a{*a_layout, a_values};
    Matrix b{*b_layout, b_values};
    Matrix c{*c_layout, c_values};
    Matrix d{*d_layout, d_values};
    size_t used_workspace_bytes = algorithm->workspace_bytes;
    enqueue(stream, [=, alpha = *alpha, beta = *beta] {
        // This is checked only now, since a stream that is out of order may find the memory freed.
        bool is_inside = !workspace_bytes || is_allocated(handle, workspace, workspace_bytes);
        for (Matrix matrix : {a, b, beta != 0 ? c : d, d}) {
            is_inside &= is_allocated(handle, matrix.values, matrix.layout.bytes());
        }
        if (!is_inside)
            return set_fault(handle, CUDA_ERROR_ILLEGAL_ADDRESS, "cublasLtMatmul went outside an allocation");
        if (used_workspace_bytes) memset(workspace, POISON, used_workspace_bytes);
        multiply(problem, alpha, a, b, beta, c, d);
    });
    return CUBLAS_STATUS_SUCCESS;
}
}
