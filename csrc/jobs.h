// What the kernels are handed. A function here must always be inlined. Otherwise it is compiled once
// per instruction set, and the linker could keep the copy that an older processor cannot run.
#pragma once
#include <cstddef>
#include <cstdint>

#include "arithmetic.h"
#include "weight_types.h"

namespace qspec {

constexpr int kPageTokens = 16;
constexpr int kSlabPages = 16;  // Pages stored side by side for each layer and head.
constexpr int kSpanPages = 16;  // Attention is split along the context at multiples of this.
constexpr int kUnit = 32;       // Columns in the smallest group, but for half groups.
constexpr int kMaxHeadDim = 512;
constexpr int kJobQueries = 96;  // Queries that share one reading of a head's keys and values.
constexpr int kIndexQueries = 16, kIndexKeys = 8;  // What index_products takes at a time.
constexpr int kUncommittedRows = 16;  // As UNCOMMITTED_ROWS in rows.py.
constexpr int kDeltaRows = 32;      // Rows that one block of a state serves while it is in cache.
constexpr int kDeltaVectors = 4;    // The width of such a block.

// These two have the numbers of their namesakes in ops.py. The epilogue kGate is ours alone: it
// multiplies by the activation of what is there, for a gate and up that differ in format.
enum class Epilogue { kStore = 0, kAdd = 1, kGated = 2, kGate = 3 };
enum class Activation { kSilu = 0, kGelu = 1, kSigmoid = 2, kClampedSilu = 3 };

// Rows of floats that ops hand to one another.
struct Rows {
  float* data;
  size_t stride;

  __attribute__((always_inline)) float* operator[](size_t row) const { return data + row * stride; }
  __attribute__((always_inline)) Rows from(size_t row, size_t column = 0) const {
    return {data + row * stride + column, stride};
  }
};

// What a kernel needs beside the codes of one block of one row's activations.
struct BlockMeta {
  float scale;
  int32_t zero[2];  // For each vector of a tile. It cancels the bias of the unsigned weight codes.
  float sum;        // The dequantized block's sum, which multiplies the weights' zero points.
};

// Neighbouring columns that share a format.
struct Run {
  int type;  // An index into kWeightTypes.
  int columns, group, block;  // `group` columns share a weight scale, `block` an activation scale.
  bool wide_scales, zero_points, steps;
  bool exponents;  // Each scale is a byte, the exponent of a 32-bit float.
  // A weight is scale * (unit * (code - centre) + lift) + zero point, with the code decoded.
  int centre;
  float unit, lift;
  uint8_t levels[16];
  // In a compact matrix, the fields above describe a run once it is expanded.
  int compact_type;    // An index into kCompactTypes.
  float compact_unit;  // Expanding multiplies the scales by this.
  const uint16_t* codebook;
  size_t tile_offset, second_offset;  // Bytes from the start of a packed tile, in each plane.
  size_t row_offset;                  // Bytes from the start of a prepared row.
};

// A tile is two vectors of outputs. Per run and group it holds scales, zero points, any high bits,
// then codes, with one output in each 32-bit lane, so that no kernel ever sums across lanes.
// A run with steps has its scales, zero points and steps ahead of every kSteppedColumns instead.
// A second plane holds codes alone, and lies elsewhere, so that a draft streams only the first.
struct Packed {
  const char* const* tile_data;
  const char* const* second_data;
  const Run* runs;
  int run_count, inputs, outputs, tiles;
  size_t tile_bytes, second_bytes, row_bytes;
  bool compact;  // Its tiles are as CompactType describes.
};

struct LinearJob {
  Packed weights;
  int bits;
  const int32_t* permutation;
  const float* gain;  // Norm weight times input scale, after the permutation.
  float eps;          // Negative for no norm.
  int hadamard;
  const float* bias;  // In tile order.
  Epilogue epilogue;
  Activation activation;
  Rows source, target;
  const int32_t* source_rows;  // Which row of the source each row is. Null for all in order.
  char* prepared;
  bool from_memory;  // The model is too large for its weights to stay in a cache until the next pass.
  int rows, row_groups;  // Group g holds rows [g * rows / row_groups, (g + 1) * rows / row_groups).
};

struct Heads {
  int count, kv_count, dim, padded_dim;
};

// One layer and KV head of the pool. A key or a value is integer codes and one bfloat16 scale.
// Whatever a product sums over lies in pairs: a key page is [dim / 2][token][2], and a value page
// [token / 2][dim][2]. A page's scales, the keys' and then the values', are one line elsewhere.
struct HeadCache {
  char *codes, *scales;
  size_t slab_stride, scale_stride, page_bytes;
  bool bytes;                  // Whether codes have 8 bits, or 16.
  const float *shift, *sizes;  // For bytes, as in key_balance.py.
};
constexpr int kPageScaleBytes = 2 * kPageTokens * sizeof(uint16_t);

__attribute__((always_inline)) inline char* key_page(const HeadCache& cache, int page) {
  return cache.codes + page / kSlabPages * cache.slab_stride + page % kSlabPages * cache.page_bytes;
}
__attribute__((always_inline)) inline char* value_page(const HeadCache& cache, int page) {
  return key_page(cache, page) + kSlabPages * cache.page_bytes;
}
__attribute__((always_inline)) inline char* page_scales(const HeadCache& cache, int page) {
  return cache.scales + page / kSlabPages * cache.scale_stride + page % kSlabPages * kPageScaleBytes;
}

struct StoreJob {
  Heads heads;
  int rotary_dim;
  const float *query_norm, *key_norm;
  float eps;
  bool value_norm, queries_only;
};

// Some queries of one sequence against one KV head. Query i is head i % group of row i / group.
struct AttendJob {
  Heads heads;
  HeadCache cache;
  Rows queries, target;
  int first_query, query_count, start, window, first_position;
  int seen_by_all;  // Without a causal mask every query sees up to this position. With one it is 0.
  float factor;  // Turns a product of query and key into an exponent of two.
  // For each head of the group, a logit that joins the softmax and has no value. It may be null.
  const float* sinks;
  const int32_t* pages;
  // The pages read are `blocks`, then every page from `tail` on.
  const int32_t* blocks;
  int block_count, tail, first_span, span_count;
  // Bit t of a word lets the queries see token t of a page read. Null hides nothing.
  const uint16_t* visible;
  float* partials;  // [query][span][padded_dim + kPartialExtra]
  float* scores;    // Per page, or null.
  int first_scored_query;
  bool last_head;
};
constexpr int kPartialExtra = 32;  // The mass of each page, the maximum, the sum, padding.

// What a recurrent layer keeps for one sequence and key head: the states of its `group` value
// heads as [block][key][column], a ring of the convolution's inputs, and the uncommitted updates.
struct DeltaLayout {
  int key_heads, group, key_dim, value_dim, taps;
  int padded_keys, padded_values;
  int channels;  // The query, the key and each value, padded.
  int ring_rows;
  size_t state_size, update_size, ring_at, updates_at, size, scratch_size;  // In floats.
};

// Takes the state from `folded` to `committed`, and gives outputs for the rows from `start` to `end`.
struct DeltaJob {
  DeltaLayout layout;
  int key_head;
  const float* taps;  // [tap][channels]
  const float *decay_rates, *decay_biases, *norm;
  float eps;
  Activation gate;  // It gates the output.
  Rows source, rates, target;
  float *memory, *scratch;
  int folded, start, committed, end;
};

// One group of inputs for the quantizer. The tables are those of `Search` in quantize/grids.py.
struct GridJob {
  int inputs, outputs, grids;
  float centre;
  const float *aims, *totals, *inverses, *shifts, *recurrence, *pivots, *level;
  float *codes, *scales;
  float* scratch;  // [4][inputs][kGridOutputs]
};
constexpr int kGridOutputs = 64;  // The most that a kernel takes at a time.

struct TopTwo {
  int index;
  float best, second;
};

// The kernels of a linear op. All read the same packed weights, but the layout of the prepared
// rows is their own affair, so a kernel set may bring others than those built on a Dot.
struct LinearKernels {
  int tile_rows;                            // The most rows in one of a job's row groups.
  size_t (*prepared_bytes)(const Run&);     // What one prepared row takes for this run.
  void (*prepare)(const LinearJob&, int row, float* scratch);  // The scratch holds one input row.
  void (*multiply)(const LinearJob&, int tile);                // It runs once all rows are prepared.
};

struct Kernels {
  const char* name;
  int lanes;
  LinearKernels linear;
  void (*expand)(const Run&, const char* from, char* to);  // One run of a compact tile.
  void (*store_kv)(const StoreJob&, float* qkv, int kv_head, const float* rotation,
                   const HeadCache&, int page, int slot);
  void (*attend)(const AttendJob&, int first_span, int end_span);
  void (*merge)(const AttendJob&);
  void (*index_products)(const int16_t* queries, const int16_t* const* keys, int dim,
                         float* products, size_t stride);
  void (*delta)(const DeltaJob&);
  void (*norm)(const float* x, const float* weight, int n, float eps, Epilogue, float* out);
  void (*gate)(const float* gates, bool one_gate, Activation, int n, float* x);
  void (*soft_cap)(float cap, int n, float* x);
  // Rows of logits are padded with -inf to a multiple of 32.
  TopTwo (*top_two)(const float* x, int n);
  int (*next_above)(const float* x, int from, int n, float threshold);
  float (*exponentiate)(const float* x, int n, float maximum, float temperature, float* out);
  // The first token from `from` on whose weight and noise may give it more than `score` in the race.
  int (*next_in_race)(const float* weights, int from, int n, float score, uint64_t key);
  TopTwo (*race)(const float* weights, int n, float cutoff, uint64_t key);
  void (*search_grids)(const GridJob&);
  float (*read)(const char* data, size_t bytes);
};

}  // namespace qspec
