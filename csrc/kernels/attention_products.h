// Queries times keys, and weights times values, for one tile of queries and one span.

// How many vectors of sums each of so many queries can keep in registers.
constexpr int vectors_for(int queries) { return 5 * queries < kRegisters ? 4 : 2; }

// Bytes of the cache that make one vector of word pairs.
constexpr int vector_bytes(bool bytes) { return sizeof(I) / (bytes ? 2 : 1); }

// Adds each query's pair of factors times each cached vector. Whichever are fewer are held, and
// the others pass through one register, which is all that AVX2's sixteen leave.
template <bool Bytes, int Count, int Vectors, class Locate>
QSPEC_INLINE void accumulate(WordPairs (&sums)[Count][Vectors], const int16_t* factors, int stride,
                             Locate vector) {
  constexpr bool kByVector = Count < Vectors;
  I factor[Count], cached[Vectors];
  QSPEC_UNROLL
  for (int outer = 0; outer < (kByVector ? Vectors : Count); outer++) {
    QSPEC_UNROLL
    for (int inner = 0; inner < (kByVector ? Count : Vectors); inner++) {
      const int q = kByVector ? inner : outer, v = kByVector ? outer : inner;
      if (q == 0) cached[v] = Bytes ? bytes_to_words(vector(v)) : load<I>(vector(v));
      if (v == 0) factor[q] = splat(load<int32_t>(factors + q * stride));
      sums[q][v].add(cached[v], factor[q]);
    }
  }
}

template <bool Bytes, int Count>
__attribute__((noinline)) void score_keys(const Span& span, int pages, int dim,
                                          const int16_t* queries, Fetcher ahead,
                                          float (*scores)[kSpanTokens]) {
  constexpr int kVectors = vectors_for(Count), kSetPages = kVectors / kPageVectors;
  constexpr int kVectorBytes = vector_bytes(Bytes);
  for (int page = 0; page < pages; page += kSetPages) {
    const char* keys[kSetPages];
    for (int i = 0; i < kSetPages; i++) keys[i] = span.pages[lesser(page + i, pages - 1)];
    WordPairs sums[Count][kVectors];
    int pair = 0;
    do {
      ahead.advance(kVectors * kVectorBytes);
      accumulate<Bytes>(sums, queries + 2 * pair, kQueryStride, [&](int v) {
        return keys[v / kPageVectors] + (pair * kPageVectors + v % kPageVectors) * kVectorBytes;
      });
    } while (2 * ++pair < dim);
    QSPEC_UNROLL
    for (int q = 0; q < Count; q++) {
      QSPEC_UNROLL
      for (int v = 0; v < kVectors; v++) {
        const int at = page * kPageTokens + v * kLanes;
        store(scores[q] + at, to_float(sums[q][v].finish()) * load<F>(span.key_scales + at));
      }
    }
  }
}

template <bool Bytes, int Count, int Vectors>
__attribute__((noinline)) void mix_values(const Span& span, int tokens, int width, int column,
                                          Fetcher& fetcher, const QueryTile& tile) {
  constexpr int kVectorBytes = vector_bytes(Bytes), kColumnBytes = kVectorBytes / kLanes;
  WordPairs sums[Count][Vectors];
  Fetcher ahead = fetcher;
  const char* values = nullptr;
  int token = 0;
  do {
    values = token % kPageTokens ? values + width * kColumnBytes
                                 : span.values()[token / kPageTokens] + column * kColumnBytes;
    ahead.advance(Vectors * kVectorBytes);
    accumulate<Bytes>(sums, tile.weights[0] + token, kSpanTokens,
                      [&](int v) { return values + v * kVectorBytes; });
  } while ((token += 2) < tokens);
  fetcher = ahead;
  QSPEC_UNROLL
  for (int q = 0; q < Count; q++) {
    float* out = tile.out[q] + column;
    const F step = splat(tile.steps[q]);
    QSPEC_UNROLL
    for (int v = 0; v < Vectors; v++) store(out + v * kLanes, to_float(sums[q][v].finish()) * step);
  }
}
