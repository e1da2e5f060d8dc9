// llama_passes MODEL TEXT THREADS times llama.cpp's passes over a text, where llama-bench has random
// tokens, which reach more of a mixture's experts. It prints those of llama-bench's fields that
// `cargo xtask bench --text` reads.

#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "llama.h"

enum { DEPTH = 256, MOST_ROWS = 128 };

static void require(int holds, const char *otherwise) {
    if (!holds) {
        fprintf(stderr, "error: %s\n", otherwise);
        exit(1);
    }
}

// Only the last row gets logits, as in llama-bench.
static double pass_ns(struct llama_context *context, llama_token *tokens, int rows) {
    struct timespec start, end;
    clock_gettime(CLOCK_MONOTONIC, &start);
    require(!llama_decode(context, llama_batch_get_one(tokens, rows)), "a pass failed");
    llama_synchronize(context);
    clock_gettime(CLOCK_MONOTONIC, &end);
    return 1e9 * (end.tv_sec - start.tv_sec) + (end.tv_nsec - start.tv_nsec);
}

int main(int count, char **arguments) {
    static char text[1 << 14];
    static llama_token tokens[sizeof text + 1];
    require(count == 4, "usage: llama_passes MODEL TEXT THREADS");
    FILE *file = fopen(arguments[2], "rb");
    require(file != NULL, "cannot open the text");
    int bytes = fread(text, 1, sizeof text, file);

    llama_backend_init();
    struct llama_model_params loading = llama_model_default_params();
    loading.load_mode = LLAMA_LOAD_MODE_NONE;
    struct llama_model *model = llama_model_load_from_file(arguments[1], loading);
    require(model != NULL, "cannot load the model");
    int found = llama_tokenize(llama_model_get_vocab(model), text, bytes, tokens, bytes + 1, false, false);
    require(found >= DEPTH + MOST_ROWS, "the text has fewer than 384 tokens");

    const int widths[] = {1, 8, MOST_ROWS};
    for (int flash = 0; flash < 2; flash++) {
        struct llama_context_params settings = llama_context_default_params();
        settings.n_ctx = DEPTH + MOST_ROWS;
        settings.n_threads = settings.n_threads_batch = atoi(arguments[3]);
        settings.flash_attn_type = flash ? LLAMA_FLASH_ATTN_TYPE_ENABLED : LLAMA_FLASH_ATTN_TYPE_DISABLED;
        struct llama_context *context = llama_init_from_model(model, settings);
        require(context != NULL, "cannot make a context");
        pass_ns(context, tokens, DEPTH);
        for (int width = 0; width < 3; width++) {
            int rows = widths[width], repeats = rows == MOST_ROWS ? 1 : 3;
            printf("%c{\"n_prompt\": %d, \"samples_ns\": ", flash || width ? ',' : '[', rows);
            for (int repeat = 0; repeat < repeats; repeat++) {
                printf("%c%.0f", repeat ? ',' : '[', pass_ns(context, tokens + DEPTH, rows));
                require(llama_memory_seq_rm(llama_get_memory(context), 0, DEPTH, -1), "cannot take a pass back");
            }
            printf("]}");
        }
        llama_free(context);
    }
    puts("]");
}
