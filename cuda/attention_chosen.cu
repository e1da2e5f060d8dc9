// Sparse attention on the tensor cores. Each row has keys of its own, as a tree's nodes have in their tails.
#include "attention_paths.cuh"

KERNEL(attend_64_chosen, AttendArgs, ATTEND_THREADS, 1) { attend_path<64, true>(a); }
KERNEL(attend_128_chosen, AttendArgs, ATTEND_THREADS, 1) { attend_path<128, true>(a); }
KERNEL(attend_256_chosen, AttendArgs, ATTEND_THREADS, 1) { attend_path<256, true>(a); }
