// One row and KV head: norm and rotate its queries and key, and write key and value to the cache.

QSPEC_INLINE uint16_t* key_page(const HeadCache& cache, int page) {
  return cache.base + page / kSlabPages * cache.slab_stride + page % kSlabPages * cache.page_size;
}
QSPEC_INLINE uint16_t* value_page(const HeadCache& cache, int page) {
  return key_page(cache, page) + kSlabPages * cache.page_size;
}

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

// Saturates: an infinite value would spoil even the rows that give it no weight.
QSPEC_INLINE H to_cache(const float* x, int count) {
  return narrow(greater(splat(-65504.0f), lesser(splat(65504.0f), load_some(x, count))));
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
  uint16_t* keys = key_page(cache, page) + slot;
  uint16_t* values = value_page(cache, page) + slot * heads.padded_dim;
  for (int d = 0; d < heads.padded_dim; d += kLanes) {
    const H halves = to_cache(key + d, dim - d);
    for (int i = 0; i < kLanes; i++) keys[(d + i) * kPageTokens] = halves[i];
    store(values + d, to_cache(value + d, dim - d));
  }
}
