// Every weight type. Checking, packing, reading rows back and the kernels all go by these traits,
// and never by a type's place in the table. Python names a type by `Run.weight_type`.
#pragma once

namespace qspec {

constexpr int kSteppedColumns = 256;  // As STEPPED_COLUMNS in matrix.py.

enum class FloatFormat { kNone, kHalf, kBfloat, kSingle };

struct WeightType {
  const char* name;
  int stored_bits;  // What a weight takes in the `codes` of a run, as Python hands them over.
  int lane_bits;    // What it takes in the vectors of a tile's first plane.
  int high_bits = 0;  // These lie above the lane's nibble, in one word ahead of each group.
  FloatFormat floats = FloatFormat::kNone;  // Plain floats have no scales, and no other trait.
  int only_group = 0;  // The one group size that it may have, or 0 for any multiple of 32.
  bool half_groups = false;  // Its groups may also have 16 columns.
  int centre = 0;      // The decoded code that stands for zero, unless a run counts from zero.
  float unit = 1;      // What one step of a decoded code is worth, in scales.
  bool may_step = false, may_count_from_zero = false;
  bool levels = false;  // A nibble is an index into the run's table of 16 bytes.
  // With two planes of nibbles, a code is plane_step * first + second. Read alone, the first plane
  // is an int4, and first_plane_lift scales stand in for the second.
  int plane_step = 0;
  float first_plane_lift = 0;
};

constexpr WeightType kWeightTypes[] = {
    {.name = "int4", .stored_bits = 4, .lane_bits = 4, .centre = 8, .may_step = true,
     .may_count_from_zero = true},
    {.name = "int5", .stored_bits = 8, .lane_bits = 4, .high_bits = 1, .only_group = 32, .centre = 16,
     .may_step = true, .may_count_from_zero = true},
    {.name = "int6", .stored_bits = 8, .lane_bits = 4, .high_bits = 2, .only_group = 16, .half_groups = true,
     .centre = 32, .may_step = true, .may_count_from_zero = true},
    {.name = "int8", .stored_bits = 8, .lane_bits = 8, .centre = 128, .may_step = true},
    {.name = "levels", .stored_bits = 4, .lane_bits = 4, .centre = 128, .may_step = true, .levels = true},
    // These levels have seven bits, so that a pair of their products with bytes fits in 16 bits.
    {.name = "small_levels", .stored_bits = 4, .lane_bits = 4, .half_groups = true, .centre = 64,
     .may_step = true, .levels = true},
    // These are int4 codes, and a second plane of finer steps that is stored apart from them.
    {.name = "planes", .stored_bits = 4, .lane_bits = 4, .centre = 128, .unit = 0.125f, .plane_step = 8},
    // These are int8 codes cut in two. A high half stands for the middle of the 16 that share it.
    {.name = "halves", .stored_bits = 8, .lane_bits = 4, .centre = 128, .plane_step = 16,
     .first_plane_lift = 8},
    {.name = "float16", .stored_bits = 16, .lane_bits = 16, .floats = FloatFormat::kHalf},
    {.name = "bfloat16", .stored_bits = 16, .lane_bits = 16, .floats = FloatFormat::kBfloat},
    {.name = "float32", .stored_bits = 32, .lane_bits = 32, .floats = FloatFormat::kSingle},
};
constexpr int kWeightTypeCount = sizeof kWeightTypes / sizeof(WeightType);

// GGUF's types of fewer than four bits stay as small in memory, and are expanded into small levels
// as they are multiplied. A code is two plain bits, or comes from an entry of a codebook. Its
// fourth bit is a sign.
struct CompactType {
  const char* name;
  int group;
  int sign_columns = 0;   // So many columns share a sign. With 0 there are none.
  int index_bits = 0;     // With 0 there is no codebook.
  int entry_columns = 1;  // Eight codes of two bits make an entry, or four of three.
  int step_bits = 4;      // Eight bits are signed. With a codebook, a step n stands for 2n + 1.
  bool zero_points = false;
};

constexpr CompactType kCompactTypes[] = {
    {.name = "Q2_K", .group = 16, .zero_points = true},
    {.name = "Q3_K", .group = 16, .sign_columns = 1, .step_bits = 8},
    {.name = "IQ1_S", .group = 32, .sign_columns = 8, .index_bits = 11, .entry_columns = 8},
    {.name = "IQ1_M", .group = 16, .sign_columns = 8, .index_bits = 11, .entry_columns = 8},
    {.name = "IQ2_XXS", .group = 32, .sign_columns = 1, .index_bits = 8, .entry_columns = 8},
    {.name = "IQ2_XS", .group = 16, .sign_columns = 1, .index_bits = 9, .entry_columns = 8},
    {.name = "IQ2_S", .group = 16, .sign_columns = 1, .index_bits = 10, .entry_columns = 8},
    {.name = "IQ3_XXS", .group = 32, .sign_columns = 1, .index_bits = 8, .entry_columns = 4},
    {.name = "IQ3_S", .group = 32, .sign_columns = 1, .index_bits = 9, .entry_columns = 4},
};
constexpr int kCompactTypeCount = sizeof kCompactTypes / sizeof(CompactType);

// One output's kSteppedColumns hold a 16-bit scale, any zero point, and then these words:
//   the steps, and those of any zero points
//   the signs: bit i of one word for the i-th eight columns, or else bit 4n + i % 4 of word i / 4
//     for nibble n of the i-th word of expanded codes
//   plain codes: each nibble of a word has the code of one expanded word, and above it the next's
//   or for every kSharedIndices indices: a word for each bit above the eighth, then their low bytes.
//     Two neighbours are looked up together, so each lies in its own half of a word.
constexpr int kSharedIndices = 32;
static constexpr int compact_bytes(const CompactType& type) {
  const int codes = kSteppedColumns / type.entry_columns * (type.index_bits ? type.index_bits : 2);
  const int signs = type.sign_columns ? kSteppedColumns / type.sign_columns : 0;
  return (codes + signs + (1 + type.zero_points) * (16 + kSteppedColumns / type.group * type.step_bits)) / 8;
}
static constexpr int expanded_bytes(const CompactType& type) {
  return kSteppedColumns / 2 + (1 + type.zero_points) * kSteppedColumns / type.group * int(sizeof(float));
}
// A compact matrix is cut into runs of at most this width. Expanded, a weight takes at most a byte.
constexpr int kExpandedColumns = 2 * kSteppedColumns, kExpandedLaneBytes = kExpandedColumns;

// These are static, so that each instruction set has its own copy.
static constexpr bool is_float(const WeightType& type) { return type.floats != FloatFormat::kNone; }
// Returns the type's index in the table, or -1 if there is none of that name.
template <class Type, int Count>
static constexpr int find_type(const Type (&table)[Count], const char* name) {
  for (int type = 0; type < Count; type++)
    if (__builtin_strcmp(table[type].name, name) == 0) return type;
  return -1;
}
// Only this type takes 4-bit activations, and a first plane is read as one.
constexpr int kInt4 = find_type(kWeightTypes, "int4");
constexpr int kSmallLevels = find_type(kWeightTypes, "small_levels");

}  // namespace qspec
