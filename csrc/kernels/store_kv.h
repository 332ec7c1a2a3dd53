// One row and KV head: norm and rotate its queries and key, and write key and value to the cache.

// Rounded, a key or a query is at most about this long, so that their product fits 32 bits.
constexpr float kLongest = 46000;
// No element of theirs is larger, so that attention_crossed.h can add two in 16 bits.
constexpr float kLargestElement = 16383;
// A 16-bit value leaves two bits spare, which gives the weights that mix values more room.
constexpr float kLargestValue = 8191, kLargestByte = 127;
constexpr float kLeastScale = 1e-20f;

void rotate(const StoreJob& job, float* __restrict x, const float* __restrict norm,
            const float* __restrict rotation) {
  if (norm) {
    const float factor = inverse_rms(x, job.heads.dim, job.eps);
    for (int i = 0; i < job.heads.dim; i++) x[i] = x[i] * factor * norm[i];
  }
  const int half = job.rotary_dim / 2;
  float* __restrict y = x + half;
  for (int i = 0; i < half; i++) {
    const float a = x[i], b = y[i], cosine = rotation[i], sine = rotation[half + i];
    x[i] = a * cosine - b * sine;
    y[i] = b * cosine + a * sine;
  }
}

// Pads a key or a value with zeros, and keeps it finite: NaN in a scale spoils all that reads it.
QSPEC_INLINE void copy_head(const Heads& heads, const float* from, float* to) {
  for (int d = 0; d < heads.padded_dim; d += kLanes)
    store(to + d, greater(splat(-65504.0f), lesser(splat(65504.0f), load_some(from + d, heads.dim - d))));
}

// Spreads the large channels of a key, or of a query, over the largest blocks that fit.
QSPEC_INLINE int spread(const Heads& heads, float* x) {
  const int block = heads.padded_dim & -heads.padded_dim;
  hadamard(x, heads.padded_dim, block);
  return block;
}

QSPEC_INLINE float length_of(const float* x, int n) { return __builtin_sqrtf(sum_of_squares(x, n)); }

QSPEC_INLINE float peak_of(const float* x, int n) { return __builtin_fabsf(extreme_of(x, n)); }

// The least scale of a query, or of a 16-bit key.
QSPEC_INLINE float fitting_words(const float* x, int n) {
  return greater(length_of(x, n) / kLongest, peak_of(x, n) / kLargestElement);
}

QSPEC_INLINE H to_words(F x) { return __builtin_convertvector(U(x + kRounder), H); }

// Rounds to multiples of the next bfloat16 above `fitting`, which it returns.
QSPEC_INLINE uint16_t round_head(const float* x, int n, float fitting, int16_t* codes) {
  fitting = greater(kLeastScale, fitting);
  const uint32_t scale = lesser((load<uint32_t>(&fitting) & 0x7fffffff) >> 16, 0x7ffeu) + 1, bits = scale << 16;
  for (int i = 0; i < n; i += kLanes) store(codes + i, to_words(load<F>(x + i) / load<float>(&bits)));
  return uint16_t(scale);
}

template <class Item>
void write_head(const Heads& heads, const HeadCache& cache, float* key, const float* value, int page,
                int slot) {
  const int n = heads.padded_dim;
  auto* keys = reinterpret_cast<Item*>(key_page(cache, page));
  auto* values = reinterpret_cast<Item*>(value_page(cache, page)) + slot / 2 * 2 * n + slot % 2;
  auto* scales = reinterpret_cast<uint16_t*>(page_scales(cache, page));
  alignas(64) int16_t codes[kMaxHeadDim];
  if (cache.bytes) {
    for (int d = 0; d < heads.dim; d++) key[d] = (key[d] - cache.shift[d]) / cache.sizes[d];
    spread(heads, key);
  }
  const float fitting = cache.bytes ? peak_of(key, n) / kLargestByte : fitting_words(key, n);
  scales[slot] = round_head(key, n, fitting, codes);
  for (int d = 0; d < n; d += 2)
    for (int i = 0; i < 2; i++) keys[d * kPageTokens + 2 * slot + i] = Item(codes[d + i]);
  const float largest = cache.bytes ? kLargestByte : kLargestValue;
  scales[kPageTokens + slot] = round_head(value, n, peak_of(value, n) / largest, codes);
  for (int d = 0; d < n; d++) values[2 * d] = Item(codes[d]);
}

void store_kv(const StoreJob& job, float* qkv, int kv_head, const float* rotation,
              const HeadCache& cache, int page, int slot) {
  const Heads& heads = job.heads;
  const int group = heads.count / heads.kv_count, dim = heads.dim;
  for (int head = kv_head * group; head < (kv_head + 1) * group; head++)
    rotate(job, qkv + head * dim, job.query_norm, rotation);
  if (job.queries_only) return;
  float *key = qkv + (heads.count + kv_head) * dim, *value = key + heads.kv_count * dim;
  rotate(job, key, job.key_norm, rotation);
  if (job.value_norm) {
    const float factor = inverse_rms(value, dim, job.eps);
    for (int i = 0; i < dim; i++) value[i] *= factor;
  }
  alignas(64) float padded[2][kMaxHeadDim];
  copy_head(heads, key, padded[0]);
  copy_head(heads, value, padded[1]);
  (cache.bytes ? write_head<int8_t> : write_head<int16_t>)(heads, cache, padded[0], padded[1], page, slot);
}
