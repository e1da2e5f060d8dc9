// The arguments of every kernel, and the tables that they read. `cargo xtask ptx` turns this header
// into Rust, where a pointer is a device address. No struct may hold padding.
#pragma once

#ifdef __cplusplus
#define PTR(T) Ptr<T>
#else
#define PTR(T) unsigned long long
#endif

// Positions in a page of the KV cache.
#define PAGE_SLOTS 32
// Outputs and rows of one tensor-core multiplication.
#define TILE_OUTPUTS 16
#define GROUP_ROWS 8
// The inputs that a matmul takes at a time, and their bytes for a group of rows.
#define ROUNDED_STEP 256
#define ROUNDED_BYTES 2560
#define FLOAT_STEP 64
#define FLOAT_BYTES 2048
// Matrices in one matmul launch.
#define MOST_PARTS 4
// The groups of rows and the tiles in a block of the wide matmul, which reads prompts.
#define WIDE_GROUPS 8
#define WIDE_TILES 8
// Threads in a block of a row operation. Each takes four columns.
#define ROW_THREADS 256
// The tiles of 32 positions in a row that belong to one split of attention.
#define STRIPE_TILES 4
// The threads in a block of attention, and the queries and most warps of a team there.
#define ATTEND_THREADS 256
#define TEAM_QUERIES 16
#define LARGEST_TEAM 4
// Its shared memory: the pages listed, the teams' scores, the bytes after a key, and the most tiles.
#define LISTED_PAGES 96
#define EXCHANGE_BYTES 8192
#define TILE_PADDING 16
#define MOST_STAGES 4
// The threads that share the splits of one value, and their block's shared memory.
#define MERGE_PARTS 4
#define MERGE_SHARED_BYTES 8192
// The warps that share a head's positions in single-precision attention.
#define F32_SPLITS 8
// The most chunks that a row of logits is summarised in.
#define MOST_CHUNKS 512

// In place of an expert's home: the host runs it. No home is odd.
#define ON_HOST 1
// The threads that turn one of the host's panels into a record.
#define RELAY_THREADS 128
// The most threads that route a pass's rows to their experts.
#define ROUTE_THREADS 1024
// The most that choose one row's groups of keys.
#define CHOOSE_THREADS 1024

// The longest convolution of a recurrent layer.
#define MOST_TAPS 4
// The columns of state in a block of `walk_states`, and its shared memory.
#define DELTA_COLUMNS 16
#define DELTA_SHARED_BYTES 17664
// Marks on a node of a walk: it starts from the saved state, which at first is the committed one; and
// its own state is saved.
#define STEP_RESTARTS 0x40000000
#define STEP_SAVES 0x20000000

#define MATMUL_SET 0
#define MATMUL_ADD 1
#define MATMUL_GATE 2

// Matmuls of one input may run side by side. The first waits for that input before the others start.
#define ORDER_ALONE 0
#define ORDER_FIRST 1
#define ORDER_BESIDE 2

#define THEN_NOTHING 0
#define THEN_GELU 1
#define THEN_GELU_TANH 2
#define THEN_SILU 3

#define KV_F32 0
#define KV_F16 1
#define KV_Q8_0 2
#define KV_Q4_0 3

// What the sampler gives in place of a token.
#define NOT_FINITE 0xFFFFFFFFu
#define ALL_BANNED 0xFFFFFFFEu

// Row-major activations. `rounded`, unless it is null, is their copy for quantized matmuls, which
// has room for `groups` groups of rows.
typedef struct {
    PTR(float) values;
    PTR(unsigned char) rounded;
    int columns;
    int groups;
} Rows;

// The two ends of a norm that has no kernel of its own: see deferred_norm.cuh.
typedef struct {
    Rows out;
    // Null for no norm.
    PTR(const float) gain;
    PTR(float) squares;
} NormStart;

typedef struct {
    // Null for no norm.
    PTR(const float) squares;
    int columns;
    float epsilon;
} NormEnd;

// One row of a pass: a node of its sequence's tree.
typedef struct {
    unsigned token;
    int position;
    int node;
    int segment;
    // Where `Tables.lists` has the nodes from the root down to this one. Chains have no lists.
    int lineage;
    // Where the row's keys and values go.
    int slot;
    PTR(unsigned char) page;
    // Its time, row and column, by which RoPE turns it.
    int coordinates[3];
    int unused;
} RowInfo;

// One sequence of a pass.
typedef struct {
    int first_row;
    int width;
    int committed;
    int first_page;
    int is_chain;
    int unused;
} SegmentInfo;

typedef struct {
    PTR(const RowInfo) rows;
    PTR(const SegmentInfo) segments;
    // Lineages, and then the addresses of each sequence's pages.
    PTR(const unsigned long long) lists;
} Tables;

// A page has a plane of keys and one of values for each head of each layer. A plane has a row of
// elements for each slot and then, if it is quantized, a row of half-precision scales for each.
typedef struct {
    int format;
    int heads;
    int head_dim;
    int row_bytes;
    int scale_bytes;
    int first_plane;
} KvLayer;

typedef struct {
    PTR(const unsigned char) weights;
    PTR(float) out;
    int outputs;
    int first_block;
    float scale;
    float inverse_scale;
} MatmulPart;

// Rows that go through one expert together, in one block's groups. It may have none.
typedef struct {
    int expert;
    int rows;
} ExpertBatch;

typedef struct {
    // With MATMUL_GATE: the gate and the up matrix.
    MatmulPart parts[MOST_PARTS];
    // The inputs as `stage_rows` leaves them, with room for `groups` groups of rows.
    PTR(const unsigned char) x;
    // For a format that has one.
    PTR(const unsigned char) codebook;
    NormEnd norm;
    // With MATMUL_GATE its rows take the result. With MATMUL_ADD it may start a norm of the sum.
    NormStart next;
    // For that norm: a counter for each 4 rows of 32 columns.
    PTR(unsigned) arrivals;
    // Null unless the matrices are stacks of experts, each of which has a factor in each stack.
    PTR(const ExpertBatch) batches;
    PTR(const float) expert_scales[2];
    // Null if a stack lies whole at `weights`. Else each expert's *home*: the bytes from there to its matrix.
    PTR(const unsigned long long) homes;
    int groups;
    int rows;
    int steps;
    // Steps that shared memory holds at once: 2 or 3.
    int stages;
    int mode;
    int order;
    int splits;
    // Where shared memory has a float for each row, after the stages.
    int row_scales_at;
} MatmulArgs;

// One of the experts that a row goes through.
typedef struct {
    int expert;
    // The row's number among those of all batches.
    int place;
    float weight;
    int unused;
} Choice;

typedef struct {
    // `[rows][score_columns]`: each expert's, and then any for the shared expert's gate.
    PTR(const float) scores;
    // `[rows][chosen]`, best first.
    PTR(Choice) choices;
    int rows;
    int score_columns;
    int experts;
    int chosen;
} Routing;

typedef struct {
    Routing routing;
    PTR(ExpertBatch) batches;
    int batch_count;
    int batch_rows;
    int renormalises;
    int unused;
} RouteArgs;

typedef struct {
    Routing routing;
    Rows out;
    PTR(const float) x;
    NormEnd norm;
} DealArgs;

typedef struct {
    Routing routing;
    Rows sum;
    // The experts' results by place, and the shared one's by row or null.
    PTR(const float) results;
    PTR(const float) shared;
    // Null, or each expert's home. The results of those on the host are in `lent`, by choice.
    PTR(const unsigned long long) homes;
    PTR(const float) lent;
    NormStart next;
    // Whether it adds to `sum`, rather than setting it.
    int adds;
    int unused;
} MixArgs;

// Some bits of a word of a record: those of a word of a panel, turned left.
typedef struct {
    unsigned short word;
    unsigned short turn;
    unsigned mask;
} RelayTerm;

// A word of a record is its terms, which end where the next word's begin, with some bits flipped.
typedef struct {
    unsigned first_term;
    unsigned flips;
} RelayWord;

typedef struct {
    PTR(unsigned char) weights;
    // Those of the matrices to change.
    PTR(const unsigned long long) homes;
    PTR(const RelayWord) words;
    PTR(const RelayTerm) terms;
    int record_words;
    int steps;
    // The words that the host has for a tile's last step, which may be short.
    int last_words;
    int unused;
} RelayArgs;

typedef struct {
    PTR(const unsigned char) weights;
    PTR(const unsigned char) codebook;
    // Row i decodes the row of weights numbered `ids[i * id_stride]`.
    PTR(const unsigned) ids;
    Rows out;
    int id_stride;
    float scale;
} DecodeArgs;

typedef struct {
    PTR(const unsigned char) from;
    PTR(unsigned char) to;
    unsigned long long bytes;
} CopyArgs;

typedef struct {
    Rows x;
    int as_floats;
    int unused;
} StageArgs;

typedef struct {
    Rows out;
    PTR(const float) x;
    // The rows to read, or null for all.
    PTR(const int) picks;
    int columns;
    int first_column;
} CopyRowsArgs;

typedef struct {
    Rows sum;
    PTR(const float) x;
    NormStart next;
} AddRowsArgs;

typedef struct {
    Rows out;
    PTR(const float) x;
    PTR(const float) gain;
    float epsilon;
    int adds;
    NormStart next;
} NormArgs;

typedef struct {
    Rows out;
    PTR(const float) x;
    PTR(const float) gain;
    PTR(const float) bias;
    float epsilon;
    int unused;
} LayerNormArgs;

typedef struct {
    Rows x;
    PTR(const float) bias;
    int activation;
    int unused;
} BiasArgs;

typedef struct {
    Rows out;
    PTR(const float) gate;
    PTR(const float) up;
} GateArgs;

typedef struct {
    Rows out;
    PTR(const float) x;
    PTR(const float) base;
    PTR(const float) offsets;
    PTR(const RowInfo) rows;
    int taps;
    int groups;
    int side;
    int unused;
} ConvolveArgs;

typedef struct {
    Rows x;
    float scale;
    // 0 for none.
    float cap;
} ScaleArgs;

typedef struct {
    PTR(float) out;
    // Each frequency as a float, and then what that left out.
    PTR(const float) frequencies;
    PTR(const RowInfo) rows;
    int pairs;
    float gain;
    // The pairs that turn with an image's rows, and with its columns.
    int image_pairs[2];
} AnglesArgs;

typedef struct {
    PTR(float) x;
    // Null for no norm.
    PTR(const float) gain;
    float epsilon;
    int heads;
} HeadsPart;

typedef struct {
    // Queries, keys and values. Any may have no heads.
    HeadsPart parts[3];
    PTR(const float) angles;
    // Null to store nothing.
    PTR(const RowInfo) rows;
    KvLayer kv;
    int pairs;
    int unused;
} HeadsArgs;

typedef struct {
    PTR(unsigned char) from_page;
    PTR(unsigned char) to_page;
    int from_slot;
    int to_slot;
} SlotMove;

typedef struct {
    // Ends at a null `from_page`.
    PTR(const SlotMove) moves;
    KvLayer kv;
} MoveArgs;

typedef struct {
    Tables tables;
    KvLayer kv;
    PTR(const float) queries;
    // Null for none.
    PTR(const float) gates;
    // Each row's groups, or null unless attention is sparse.
    PTR(const float) chosen;
    // For each row, split and head: the weighted sum of values; the top score and total weight.
    PTR(float) sums;
    PTR(float) totals;
    Rows out;
    int heads;
    int causal;
    int window;
    int splits;
    // The partial results that a row has room for, which is fewer than the splits in a short context.
    int partials;
    // The channels that a partial result has room for.
    int padded_dim;
    // The rows of this launch, and the first one's sequence.
    int first_row;
    int end_row;
    int first_segment;
    // The queries of a block.
    int run_queries;
    // The tiles that shared memory holds at once.
    int stages;
    int group_len;
    int most_groups;
    int unused;
} AttendArgs;

typedef struct {
    Tables tables;
    KvLayer trail;
    PTR(const float) keys;
    PTR(const float) gain;
    PTR(const float) angles;
    float epsilon;
    int key_len;
    int pairs;
    int group_len;
} GroupsArgs;

typedef struct {
    Tables tables;
    KvLayer trail;
    PTR(const float) queries;
    // `[rows of this launch][score_stride]`.
    PTR(float) scores;
    // `[rows][most_groups]`.
    PTR(float) out;
    int heads;
    int key_len;
    int group_len;
    int most_groups;
    int score_stride;
    int first_row;
} ChooseArgs;

typedef struct {
    Rows out;
    PTR(float) x;
    // Both null to add nothing.
    PTR(const float) branch;
    PTR(const float) weights;
    PTR(const float) gain;
    float epsilon;
    int unused;
} StreamsArgs;

typedef struct {
    Rows out;
    PTR(const float) x;
    // Null for none.
    PTR(const float) gates;
    int streams;
    // Those that are averaged.
    int first;
    int end;
    int unused;
} MixStreamsArgs;

typedef struct {
    Tables tables;
    KvLayer trail;
    PTR(float) x;
    PTR(const float) keys;
    PTR(const float) values;
    // For the keys, the streams and the gated values.
    PTR(const float) gains[3];
    PTR(const float) convolution;
    float epsilons[3];
    int columns;
    int taps;
    int dilation;
} NGramArgs;

typedef struct {
    int key_heads;
    int key_dim;
    int value_heads;
    int value_dim;
    int taps;
    int takes_turns;
    int channels;
    int state_len;
    int note_len;
    int has_sigmoid_gate;
} DeltaShape;

// One sequence's part in a pass, or in a commit, of the recurrent layers.
typedef struct {
    PTR(float) state;
    PTR(float) notes;
    // The floats from one layer's notes to the next one's.
    int layer_notes;
    int first_row;
    int committed;
    // Its nodes in `DeltaArgs.steps`, in the order of the walk.
    int first_step;
    int steps;
    int is_chain;
    int keeps;
    int unused;
} DeltaRun;

typedef struct {
    DeltaShape shape;
    Tables tables;
    PTR(const DeltaRun) runs;
    PTR(const int) steps;
    // Null in a commit.
    Rows out;
    PTR(const float) channels;
    PTR(const float) gates;
    PTR(const float) betas;
    PTR(const float) decays;
    PTR(const float) convolution;
    PTR(const float) decay;
    PTR(const float) gain;
    // A counter for each head of each sequence, or null if `gate_heads` follows the walk.
    PTR(unsigned) arrivals;
    float epsilon;
    int layer;
} DeltaArgs;

// The best of a chunk of logits, as a key of select.cuh.
typedef struct {
    unsigned long long best;
    unsigned long long has_nan;
} ChunkSummary;

typedef struct {
    PTR(const float) values;
    PTR(ChunkSummary) summaries;
    int vocab;
    int chunk_len;
} Logits;

typedef struct {
    Logits logits;
    // `k` for each row, best first. A missing one is token 0 with a logit of minus infinity.
    PTR(unsigned) tokens;
    PTR(float) scores;
    int k;
    int unused;
} TopArgs;

typedef struct {
    // Each row's candidates, and then the anchors.
    PTR(const unsigned) tokens;
    PTR(const float) logits;
    PTR(const float) predecessors;
    PTR(const float) successors;
    PTR(const float) projected;
    // For each row: `k` tokens, and then `k` by `k` scores.
    PTR(unsigned) out;
    int k;
    int rank;
    int depth;
    int unused;
} EdgesArgs;

// The logits of a shortlist: a run of tokens from 0, and some listed ones.
typedef struct {
    PTR(float) out;
    // [rows][first].
    PTR(const float) run;
    PTR(const unsigned) tokens;
    // The head's row for each of `tokens`, and its inputs.
    PTR(const float) weights;
    PTR(const float) x;
    int vocab;
    int first;
    int inputs;
    int rows;
} ShortlistArgs;

// How to sample after one node.
typedef struct {
    unsigned long long seed;
    unsigned choice;
    unsigned position;
    unsigned token;
    // A row, or -1.
    int parent;
    int first_adjustment;
    int adjustments;
    float repetition_penalty;
    float presence_penalty;
    float frequency_penalty;
    float temperature;
    int top_k;
    float top_p;
    // Scores at or below this fail min-p.
    float least_score;
    int unused;
} Draw;

// A token with a bias, or one that is in the text so far or in the tree.
typedef struct {
    unsigned token;
    float bias;
    int is_seen;
    int count;
} Adjustment;

typedef struct {
    Logits logits;
    PTR(const Draw) draws;
    PTR(const Adjustment) adjustments;
    PTR(unsigned) tokens;
} SampleArgs;
