// Times llama.cpp's passes for gpu-check.
//
//     time-passes MODEL CACHE_FORMAT CONTEXT CHUNK THREADS CARD_LAYERS HOST_FEED_FORWARDS [DEPTH ROWS all|last REPEATS]...
//
// The two that follow THREADS are llama.cpp's `-ngl`, and its `--n-cpu-moe` or `--n-cpu-ffn`.
//
// For each group it grows the context to DEPTH, runs REPEATS passes of ROWS tokens with logits for all
// rows or the last, and prints their seconds on one line. llama-bench would not do: it gives logits
// for the last row only, and restores the whole cache before each pass, so that no graph is replayed.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <string>

#include "llama.h"

[[noreturn]] static void fail(const std::string& why) {
    std::fprintf(stderr, "time-passes: %s\n", why.c_str());
    std::exit(1);
}

static ggml_type cache_format(const std::string& name) {
    for (ggml_type type : {GGML_TYPE_F32, GGML_TYPE_F16, GGML_TYPE_Q8_0, GGML_TYPE_Q4_0}) {
        if (name == ggml_type_name(type)) return type;
    }
    fail("no cache format " + name);
}

struct Sequence {
    llama_context* context;
    llama_batch_ext* batch;
    int vocab;
    llama_pos length = 0;

    // Appends `rows` tokens, and returns the seconds until their logits are on the host.
    double pass(int rows, bool all_logits) {
        const auto started = std::chrono::steady_clock::now();
        llama_batch_ext_clear(batch);
        for (int row = 0; row < rows; row++, length++) {
            const int index = llama_batch_ext_add_token(batch, 0, (length * 7919LL + 13) % vocab);
            if (index < 0) fail("a batch is full");
            llama_batch_ext_set_pos(batch, index, &length);
            llama_batch_ext_set_output_logits(batch, index, all_logits || row == rows - 1);
        }
        if (llama_process(context, LLAMA_PROCESS_TYPE_DECODE, batch) != 0) fail("a pass failed");
        llama_synchronize(context);
        return std::chrono::duration<double>(std::chrono::steady_clock::now() - started).count();
    }
};

int main(int count, char** args) {
    if (count < 8 || (count - 8) % 4 != 0) fail("wrong arguments");
    llama_backend_init();
    llama_model_params loading = llama_model_default_params();
    loading.n_gpu_layers = std::atoi(args[6]);
    std::string on_host;
    for (int layer = std::atoi(args[7]); layer-- > 0;) on_host += std::to_string(layer) + (layer ? "|" : "");
    const std::string pattern = "blk\\.(" + on_host + ")\\.ffn_(gate|up|gate_up|down)(_exps)?\\.";
    const llama_model_tensor_buft_override overrides[] = {{pattern.c_str(), ggml_backend_cpu_buffer_type()}, {}};
    if (!on_host.empty()) loading.tensor_buft_overrides = overrides;
    // Weights that stay in a mapped file are not pinned, and reach the card slowly.
    if (!on_host.empty() || loading.n_gpu_layers >= 0) loading.load_mode = LLAMA_LOAD_MODE_NONE;
    llama_model* model = llama_model_load_from_file(args[1], loading);
    if (!model) fail("cannot load the model");

    const int chunk = std::atoi(args[4]);
    llama_context_params settings = llama_context_default_params();
    settings.type_k = settings.type_v = cache_format(args[2]);
    settings.n_ctx = std::atoi(args[3]);
    settings.n_batch = settings.n_ubatch = chunk;
    settings.n_threads = settings.n_threads_batch = std::atoi(args[5]);
    settings.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_ENABLED;
    settings.swa_full = false;
    llama_context* context = llama_init_from_model(model, settings);
    if (!context) fail("cannot make the context");

    Sequence sequence = {context, llama_batch_ext_init(context), llama_vocab_n_tokens(llama_model_get_vocab(model))};
    for (char** group = args + 8; group < args + count; group += 4) {
        const int depth = std::atoi(group[0]), rows = std::atoi(group[1]);
        while (sequence.length < depth) sequence.pass(std::min(chunk, depth - sequence.length), false);
        for (int left = std::atoi(group[3]); left > 0; left--) std::printf("%.7f ", sequence.pass(rows, std::string(group[2]) == "all"));
        std::printf("\n");
    }
    llama_batch_ext_free(sequence.batch);
    llama_free(context);
    llama_model_free(model);
}
