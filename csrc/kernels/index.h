// The products by which an indexer scores blocks of tokens. They are integers, and so exact. Each
// query has a lane of its own, since a page holds too few pooled keys to fill a vector.

// `queries` is [dim / 2][kIndexQueries][2], and `products` is [kIndexKeys][stride].
void index_products(const int16_t* queries, const int16_t* const* keys, int dim, float* products,
                    size_t stride) {
  constexpr int kVectors = kIndexQueries / kLanes, kKeys = kIndexKeys / kVectors;
  for (int first = 0; first < kIndexKeys; first += kKeys) {
    WordPairs sums[kKeys][kVectors];
    for (int column = 0; column < dim; column += 2) {
      QSPEC_UNROLL
      for (int key = 0; key < kKeys; key++) {
        const I pair = splat(load<int32_t>(keys[first + key] + column));
        QSPEC_UNROLL
        for (int v = 0; v < kVectors; v++)
          sums[key][v].add(load<I>(queries + column * kIndexQueries + 2 * v * kLanes), pair);
      }
    }
    QSPEC_UNROLL
    for (int key = 0; key < kKeys; key++) {
      QSPEC_UNROLL
      for (int v = 0; v < kVectors; v++)
        store(products + (first + key) * stride + v * kLanes,
              greater(F{}, to_float(sums[key][v].finish())));
    }
  }
}
