// As crates/quant/examples/traced.rs, with the repacked kernels that llama.cpp picks for each instruction set.
#include <cstdlib>
#include <map>
#include <string>
#include <vector>

using Kernel = void(int inputs, float* out, size_t stride, const void* weights, const void* x, int rows, int outputs);

extern "C" {
Kernel ggml_gemv_q4_K_8x4_q8_K, ggml_gemm_q4_K_8x4_q8_K, ggml_gemv_q4_K_8x8_q8_K, ggml_gemm_q4_K_8x8_q8_K;
Kernel ggml_gemv_q8_0_4x4_q8_0, ggml_gemm_q8_0_4x4_q8_0, ggml_gemv_q8_0_4x8_q8_0, ggml_gemm_q8_0_4x8_q8_0;
Kernel ggml_gemv_q4_0_4x4_q8_0, ggml_gemm_q4_0_4x4_q8_0, ggml_gemv_q4_0_4x8_q8_0, ggml_gemm_q4_0_4x8_q8_0;

__attribute__((noinline)) void trace_mark() { asm volatile(""); }
}

int main(int, char** args) {
    // For one row, and for more.
    const std::map<std::string, std::pair<Kernel*, Kernel*>> kernels = {
#ifdef __ARM_FEATURE_MATMUL_INT8
        {"Q4_K", {ggml_gemv_q4_K_8x8_q8_K, ggml_gemm_q4_K_8x8_q8_K}},
        {"Q8_0", {ggml_gemv_q8_0_4x8_q8_0, ggml_gemm_q8_0_4x8_q8_0}},
        {"Q4_0", {ggml_gemv_q4_0_4x8_q8_0, ggml_gemm_q4_0_4x8_q8_0}},
#else
        {"Q4_K", {ggml_gemv_q4_K_8x4_q8_K, ggml_gemm_q4_K_8x4_q8_K}},
        {"Q8_0", {ggml_gemv_q8_0_4x4_q8_0, ggml_gemm_q8_0_4x4_q8_0}},
        {"Q4_0", {ggml_gemv_q4_0_4x4_q8_0, ggml_gemm_q4_0_4x4_q8_0}},
#endif
    };
    const int rows = std::atoi(args[3]), inputs = std::atoi(args[4]), few = std::atoi(args[5]), more = std::atoi(args[6]);
    Kernel* kernel = rows == 1 ? kernels.at(args[2]).first : kernels.at(args[2]).second;
    // No format takes a float for each value.
    std::vector<float> weights(more * inputs), x(rows * inputs), out(rows * more);
    for (int outputs : {more, few, more}) {
        kernel(inputs, out.data(), outputs, weights.data(), x.data(), rows, outputs);
        trace_mark();
    }
}
