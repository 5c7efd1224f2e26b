// The self-test of inline PTX.
//
// The layouts of fragments are given here as the strides in CUTLASS's `MMA_Traits` and `Copy_Traits`, which
// is not how the emulator describes them. So a slip in either shows.

#include <bit>
#include <numeric>

#include "self_test.h"

constexpr int LANES = 32;

static bool compiles(const std::string &body, const char *option = "--gpu-architecture=compute_90") {
    return !compile(kernel_with(body), {option}).empty();
}

void test_translation() {
    Queue queue(0);
    Floats swapped = queue.run(R"(
        int line = __builtin_LINE();
        float2 pair = make_float2(0, 0);
        asm volatile("cvt.rn.bf16x2.f32 " // A comment with a ").
                     "%0, %2, %1;\n"
                     : "=r"(words[t])
                     : "f"(pair.x), "f"(fmaxf(pair.y, (3)))
                     : "memory");
        if (t == 1) x[t] = __builtin_LINE() - line;
        #if __CUDA_ARCH__ != 900
        asm("no.such.instruction;");
        #endif)");
    expect(swapped[0] == 3, "operands go where the text of an asm statement puts them");
    expect(swapped[1] == 7, "the lines after it keep their numbers");
    expect(!compiles(R"(asm("no.such.instruction;");)"), "an unknown instruction does not compile");
    expect(!compiles(R"(asm("ex2.approx.ftz.f32 %1, %0;" : "=f"(x[0]) : "f"(x[1]));)"),
           "nor does one that writes an input");
    expect(!compiles(R"(asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(x[0]) : "f"(t));)"),
           "nor does an operand of the wrong type");
    std::string to_fp8 = R"(asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %1;" : "=h"(*(short *)x) : "f"(x[1]));)";
    expect(compiles(to_fp8, "--gpu-architecture=sm_89") && !compiles(to_fp8, "--gpu-architecture=sm_86"),
           "E4M3 needs sm_89");
    expect(compiles("static_assert(DEPTH == 3);", "-DDEPTH=3"), "an option defines a macro");
}

// The bits that `statement` leaves in `result` for each `value`.
static Words results_of(const std::string &type, const std::string &statement, const Floats &values) {
    Queue queue(0);
    float *x = queue.buffer(values);
    queue.launch(x, "float value = x[t]; " + type + " result; " + statement + " words[t] = 0; *(" + type +
                        " *)(x + t) = result;");
    return queue.read<uint32_t>(x, values.size());
}

void test_conversions() {
    std::string to_bf16 = R"(asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(result) : "f"(2.f), "f"(value));)";
    expect(results_of("unsigned", to_bf16, {-1, 0x1.01p0, 0x1.03p0, 0x1.0101p0, INFINITY, NAN}) ==
               Words{0x4000bf80, 0x40003f80, 0x40003f82, 0x40003f81, 0x40007f80, 0x40007fff},
           "bf16 rounds ties to even, with the first source in the upper half");

    auto e4m3 = [](const Floats &values) {
        return results_of(
            "unsigned short",
            R"(asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(result) : "f"(value), "f"(0.f));)",
            values);
    };
    expect(e4m3({1, -2, 0, -0.f, 448}) == Words{0x3800, 0xc000, 0, 0x8000, 0x7e00},
           "E4M3 has the first source in the upper byte");
    expect(e4m3({1.0625, 1.1875, 1.0626, 1.9375, 432}) == Words{0x3800, 0x3a00, 0x3900, 0x4000, 0x7e00},
           "it rounds ties to even");
    expect(e4m3({0x1p-9, 0x1p-10, 0x1.01p-10, 0x3p-10, -0x7p-9, 0xfp-10}) ==
               Words{0x100, 0, 0x100, 0x200, 0x8700, 0x800},
           "it has subnormals");
    expect(e4m3({465, -1e9, INFINITY, NAN}) == Words{0x7e00, 0xfe00, 0x7e00, 0x7f00},
           "it saturates, and keeps NaN");

    expect(results_of("float", R"(asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(value));)",
                      {1, -126, -127, -INFINITY}) == Words{0x40000000, 0x00800000, 0, 0},
           "ex2 flushes subnormal results to zero");
    std::string clamp = R"(asm("max.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(value), "f"(1.f));
                           asm("min.NaN.f32 %0, %1, %0;" : "+f"(result) : "f"(2.f));)";
    Words clamped = results_of("float", clamp, {0, 3, NAN});
    expect(clamped[0] == 0x3f800000 && clamped[1] == 0x40000000 &&
               std::isnan(std::bit_cast<float>(clamped[2])),
           "min.NaN and max.NaN keep NaN");
}

// Each lane has ten words: four of A, two of B and four of C, which become D.
constexpr char MMA[] = R"(
    if (t >= 32) return;
    unsigned *own = words + 10 * t;
    float *sums = (float *)own + 6;
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
                 "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
                 : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
                 : "r"(own[0]), "r"(own[1]), "r"(own[2]), "r"(own[3]), "r"(own[4]), "r"(own[5]));)";

void test_mma() {
    struct Fragments {
        uint16_t a[8];
        uint16_t b[4];
        float sums[4];
    };
    // An index is `m + 16 k` in A, `n + 8 k` in B, and `m + 16 n` in C, which has the layout of A's left
    // half.
    auto a_index = [](int lane, int at) {
        return lane % 4 * 32 + lane / 4 + at % 2 * 16 + at / 2 % 2 * 8 + at / 4 * 128;
    };
    auto b_index = [](int lane, int at) { return lane % 4 * 16 + lane / 4 + at % 2 * 8 + at / 2 * 64; };
    auto a = [](int index) { return float(index - 100); };
    auto b = [](int index) { return float(index * index % 131 - 60); };
    std::vector<Fragments> lanes(LANES);
    for (int lane = 0; lane < LANES; lane++) {
        for (int at = 0; at < 8; at++) {
            lanes[lane].a[at] = std::bit_cast<uint32_t>(a(a_index(lane, at))) >> 16;
        }
        for (int at = 0; at < 4; at++) {
            lanes[lane].b[at] = std::bit_cast<uint32_t>(b(b_index(lane, at))) >> 16;
            lanes[lane].sums[at] = a_index(lane, at);
        }
    }
    Queue queue(0);
    float *x = queue.buffer(lanes);
    queue.launch(x, MMA);
    lanes = queue.read<Fragments>(x, LANES);
    bool agrees = true;
    for (int lane = 0; lane < LANES; lane++) {
        for (int at = 0; at < 4; at++) {
            int index = a_index(lane, at);
            float sum = index;
            for (int k = 0; k < 16; k++) {
                sum += a(index % 16 + 16 * k) * b(index / 16 + 8 * k);
            }
            agrees &= lanes[lane].sums[at] == sum;
        }
    }
    expect(agrees, "mma agrees with plain loops");
    queue.launch(x, std::string("if (t == 7) return;") + MMA);
    expect(cuStreamSynchronize(queue.stream) == CUDA_ERROR_ILLEGAL_INSTRUCTION, "it needs all 32 lanes");
}

// The first warp loads from shared memory whose 16-bit values count up, and writes what each lane has got.
static std::string ldmatrix(const std::string &modifier, const std::string &address) {
    return R"(
        ((unsigned *)s)[t] = 2 * t | (2 * t + 1) << 16;
        __syncthreads();
        if (t >= 32) return;
        uint4 got;
        asm volatile("ldmatrix.sync.aligned.m8n8.x4)" +
           modifier + R"(.shared.b16 {%0,%1,%2,%3}, [%4];"
                     : "=r"(got.x), "=r"(got.y), "=r"(got.z), "=r"(got.w) : "r"()" +
           address + R"());
        ((uint4 *)x)[t] = got;)";
}

void test_ldmatrix() {
    Queue queue(0);
    for (bool transposes : {false, true}) {
        float *x = queue.buffer();
        // The rows are in reverse, which shows that each lane's address counts.
        queue.launch(x, ldmatrix(transposes ? ".trans" : "", "shared + 16 * (31 - t)"));
        std::vector<uint16_t> values = queue.read<uint16_t>(x, 8 * LANES);
        bool agrees = true;
        for (int lane = 0; lane < LANES; lane++) {
            for (int at = 0; at < 8; at++) {
                int bit = transposes ? lane % 4 * 256 + lane / 4 * 16 + at % 2 * 128 + at / 2 * 1024
                                     : lane * 32 + at % 2 * 16 + at / 2 * 1024;
                agrees &= values[8 * lane + at] == (31 - bit / 128) * 8 + bit % 128 / 16;
            }
        }
        expect(agrees, transposes ? "ldmatrix.trans gives each lane its values"
                                  : "ldmatrix gives each lane its values");
    }
    expect(fails_with(CUDA_ERROR_MISALIGNED_ADDRESS, ldmatrix("", "shared + 8 * t")),
           "its rows must be aligned");
    expect(fails_with(CUDA_ERROR_ILLEGAL_ADDRESS, ldmatrix("", "shared + 16 * (t + 1)")),
           "they must be in shared memory");
    expect(fails_with(CUDA_ERROR_ILLEGAL_ADDRESS, ldmatrix("", "16 * t")), "an offset is not an address");
}

constexpr char COPY_MACROS[] = R"(
    #define COPY(to, from) asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" :: "r"(to), "l"(from))
    #define COMMIT asm volatile("cp.async.commit_group;")
    #define WAIT(groups) asm volatile("cp.async.wait_group %0;" :: "n"(groups) : "memory")
    #define WAIT_ALL asm volatile("cp.async.wait_all;" ::: "memory")
)";

// What shared memory holds after `steps`, for a buffer that counts from 1. It holds -1 before them.
static Floats shared_after(const std::string &steps) {
    Floats counting(THREADS);
    std::iota(counting.begin(), counting.end(), 1);
    Queue queue(0);
    float *x = queue.buffer(counting);
    queue.launch(x, COPY_MACROS + ("s[t] = -1; __syncthreads();\n" + steps) +
                        "\nfloat got = s[t]; __syncthreads(); x[t] = got;");
    return queue.read(x);
}

void test_async_copies() {
    std::string copy_all = "if (t % 4 == 0) COPY(shared + 4 * (124 - t), x + t);";
    Floats copied = shared_after(copy_all + "WAIT_ALL; __syncthreads();");
    expect(!has_nan(copied) && copied[1] == 126, "cp.async copies to shared memory");
    expect(std::isnan(shared_after(copy_all + "COMMIT; __syncthreads();")[1]),
           "without the wait it leaves poison");
    expect(shared_after(copy_all + "WAIT_ALL;") != copied, "other threads need a barrier after the wait");

    Floats groups = shared_after(R"(
        if (t == 0) { COPY(shared, x); COMMIT; COPY(shared + 16, x); COMMIT; WAIT(2 - 1); }
        if (t == 1) { COPY(shared + 32, x); COMMIT; COPY(shared + 48, x); asm("cp.async.wait_group 0;"); }
        __syncthreads();)");
    expect(groups[0] == 1 && std::isnan(groups[4]), "a wait leaves the latest groups");
    expect(groups[8] == 1 && std::isnan(groups[12]), "it also leaves a copy that is in no group");

    Floats filled = shared_after(R"(
        if (t < 2) asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                                :: "r"(shared + 16 * t), "l"(t ? x : x + 1024), "r"(16 * t));
        WAIT_ALL; __syncthreads();)");
    expect(filled[3] == 0 && filled[7] == 4, "a source of no bytes is not read, and gives zeros");

    std::string macros = COPY_MACROS;
    expect(fails_with(CUDA_ERROR_MISALIGNED_ADDRESS, macros + "COPY(shared, x + 2);"),
           "the source must be aligned");
    expect(fails_with(CUDA_ERROR_MISALIGNED_ADDRESS, macros + "COPY(shared + 8, x);"),
           "so must the destination");
    expect(fails_with(CUDA_ERROR_ILLEGAL_ADDRESS, macros + "COPY(shared, x + 128);"),
           "the source must be allocated");
}
