// Attention's products by Winograd's identity, w0 x0 + w1 x1 = (w0 + x1)(w1 + x0) - w0 w1 - x0 x1.
// Of each four pairs of words, the first two take one multiplication between them. The sums are the
// same modulo 2^32, so the bits are. It pays on AMD's cores, whose adders idle beside their multipliers.

#if defined(__AVX512VNNI__)
constexpr int kCrossedQueries = QueryTile::kMostQueries, kCrossedVectors = 2;
// Fewer queries wait on memory, and do not repay the pass that finds a span's own products.
constexpr int kLeastCrossedQueries = 2 * kCrossedQueries;
constexpr int kTurnWords = 8;  // The four pairs.

// A crossed product adds what each side's two pairs make with each other. These are minus those of
// a span, for each token of a key page and each column of the values.
struct OwnProducts {
  U keys[kSpanPages], values[kMaxHeadDim / kLanes];
};

// The same for a query or for its weights, but not negated.
QSPEC_INLINE uint32_t own_product(const int16_t* words, int count) {
  I sum{};
  for (int i = 0; i < count; i += 2 * kLanes) {
    const I pairs = load<I>(words + i);
    sum = add_word_products(sum, pairs, shuffle<partner<1>>(pairs, Lanes{}));
  }
  // Only the first lane of each four has a crossed pair's product.
  const U halves = U(sum) + shuffle<partner<8>>(U(sum), Lanes{});
  return (halves + shuffle<partner<4>>(halves, Lanes{}))[0];
}

template <bool Bytes>
QSPEC_INLINE I cached_pairs(const char* at) { return Bytes ? bytes_to_words(at) : load<I>(at); }

template <bool Bytes>
void find_own_products(const Span& span, int width, OwnProducts& own) {
  constexpr int kVectorBytes = vector_bytes(Bytes);
  const auto add = [](I sum, const char* at, int stride) {
    return add_word_products(sum, cached_pairs<Bytes>(at), cached_pairs<Bytes>(at + stride));
  };
  for (int page = 0; page < kSpanPages; page++) {
    I sum{};
    for (int pair = 0; 2 * pair < width; pair += kTurnWords / 2)
      sum = add(sum, span.pages[page] + pair * kVectorBytes, kVectorBytes);
    own.keys[page] = -U(sum);
  }
  const int vectors = width / kLanes, stride = vectors * kVectorBytes;
  for (int v = 0; v < vectors; v++) own.values[v] = U{};
  for (int page = 0; page < kSpanPages; page++)
    for (int v = 0; v < vectors; v++) {
      const char* at = span.values()[page] + v * kVectorBytes;
      own.values[v] -= U(add(add(I{}, at, stride), at + kTurnWords / 2 * stride, stride));
    }
}

struct CrossedSums {
  I at[kCrossedQueries][kCrossedVectors];

  QSPEC_INLINE CrossedSums(const U* of_vectors, const uint32_t* of_queries) {
    asm("" ::: "memory");  // Or GCC holds `of_queries` in registers, and spills the sums.
    QSPEC_UNROLL
    for (int q = 0; q < kCrossedQueries; q++) {
      QSPEC_UNROLL
      for (int v = 0; v < kCrossedVectors; v++) at[q][v] = I(of_vectors[v] - of_queries[q]);
    }
  }

  // Takes one turn of four pairs. cached(pair, v) gives a vector of keys or values.
  template <class Cached>
  QSPEC_INLINE void add(const int16_t* factors, int stride, Cached cached) {
    const auto factor = [&](int q, int pair) {
      return splat(load<int32_t>(factors + q * stride + 2 * pair));
    };
    I even[kCrossedVectors], odd[kCrossedVectors];
    QSPEC_UNROLL
    for (int v = 0; v < kCrossedVectors; v++) even[v] = cached(0, v), odd[v] = cached(1, v);
    QSPEC_UNROLL
    for (int q = 0; q < kCrossedQueries; q++) {
      const Words first = Words(factor(q, 0)), second = Words(factor(q, 1));
      QSPEC_UNROLL
      for (int v = 0; v < kCrossedVectors; v++)
        at[q][v] = add_word_products(at[q][v], I(Words(even[v]) + second), I(Words(odd[v]) + first));
    }
    QSPEC_UNROLL
    for (int pair = 2; pair < 4; pair++) {
      QSPEC_UNROLL
      for (int v = 0; v < kCrossedVectors; v++) even[v] = cached(pair, v);
      QSPEC_UNROLL
      for (int q = 0; q < kCrossedQueries; q++) {
        QSPEC_UNROLL
        for (int v = 0; v < kCrossedVectors; v++)
          at[q][v] = add_word_products(at[q][v], even[v], factor(q, pair));
      }
    }
  }
};

template <bool Bytes>
__attribute__((noinline)) void score_keys_crossed(const Span& span, int width, const int16_t* queries,
                                                  const uint32_t* own_queries, const OwnProducts& own,
                                                  QueryTile& tile) {
  constexpr int kVectorBytes = vector_bytes(Bytes);
  for (int page = 0; page < kSpanPages; page += kCrossedVectors) {
    CrossedSums sums(own.keys + page, own_queries);
    int d = 0;
    do {
      sums.add(queries + d, kQueryStride, [&](int pair, int v) {
        return cached_pairs<Bytes>(span.pages[page + v] + d * (kVectorBytes / 2) + pair * kVectorBytes);
      });
    } while ((d += kTurnWords) < width);
    QSPEC_UNROLL
    for (int v = 0; v < kCrossedVectors; v++) {
      const int first = (page + v) * kPageTokens;
      const F scales = load<F>(span.key_scales + first);
      QSPEC_UNROLL
      for (int q = 0; q < kCrossedQueries; q++)
        store(tile.scores[q] + first, to_float(sums.at[q][v]) * scales);
    }
  }
}

template <bool Bytes>
__attribute__((noinline)) void mix_values_crossed(const Span& span, int width, const OwnProducts& own,
                                                  const char* const* next_pages, const QueryTile& tile) {
  constexpr int kVectorBytes = vector_bytes(Bytes);
  const int stride = width / kLanes * kVectorBytes;
  // Each tile fetches an eighth of every page of the next span.
  const int share = tile.first / kCrossedQueries % (kPageTokens / 2);
  uint32_t own_weights[kCrossedQueries];
  for (int q = 0; q < kCrossedQueries; q++) own_weights[q] = own_product(tile.weights[q], kSpanTokens);
  for (int vector = 0; vector < width / kLanes; vector += kCrossedVectors) {
    CrossedSums sums(own.values + vector, own_weights);
    int page = 0;
    do {
      const char* values = span.values()[page] + vector * kVectorBytes;
      const int ahead = share * stride + vector * kVectorBytes;
      for (const int entry : {page, kSpanPages + page})
        fetch_lines(next_pages[entry] + ahead, kCrossedVectors * kVectorBytes, true);
      QSPEC_UNROLL
      for (int token = 0; token < kPageTokens; token += kTurnWords)
        sums.add(tile.weights[0] + page * kPageTokens + token, kSpanTokens, [&](int pair, int v) {
          return cached_pairs<Bytes>(values + (token / 2 + pair) * stride + v * kVectorBytes);
        });
    } while (++page < kSpanPages);
    QSPEC_UNROLL
    for (int q = 0; q < kCrossedQueries; q++) {
      float* out = tile.out[q] + vector * kLanes;
      const F step = splat(tile.steps[q]);
      QSPEC_UNROLL
      for (int v = 0; v < kCrossedVectors; v++) store(out + v * kLanes, to_float(sums.at[q][v]) * step);
    }
  }
}

// Takes whole tiles of queries through whole spans, and leaves the rest to attention_products.h.
class CrossedAttention {
 public:
  CrossedAttention(const AttendJob& job, const Queries& queries) : job_(job), queries_(queries) {
    const int width = job.heads.padded_dim;
    const bool pays = job.query_count >= kLeastCrossedQueries && __builtin_cpu_is("amd");
    tiles_ = pays && width % (kCrossedVectors * kLanes) == 0 ? job.query_count / kCrossedQueries : 0;
    for (int q = 0; q < tiles_ * kCrossedQueries; q++)
      own_queries_[q] = own_product(queries.codes[q], width);
  }

  // Returns how many of the first queries it took.
  int attend(const Span& span, int index, QueryTile& tile) {
    // A slot that has not been written may hold a number too large to add to.
    if (!tiles_ || span.count < kSpanPages ||
        span.first_token[kSpanPages - 1] + kPageTokens - 1 > newest_seen(job_, job_.query_count - 1))
      return 0;
    job_.cache.bytes ? attend<true>(span, index, tile) : attend<false>(span, index, tile);
    return tiles_ * kCrossedQueries;
  }

 private:
  template <bool Bytes>
  void attend(const Span& span, int index, QueryTile& tile) {
    const int width = job_.heads.padded_dim;
    // Where the next span is short, this one's pages stand in, which costs nothing.
    const char* next_pages[2 * kSpanPages];
    for (int i = 0; i < 2 * kSpanPages; i++)
      next_pages[i] = span.pages[i < 2 * span.next_count ? 2 * kSpanPages + i : i];
    OwnProducts own;
    find_own_products<Bytes>(span, width, own);
    tile.count = kCrossedQueries;
    for (int i = 0; i < tiles_; i++) {
      const int first = tile.first = i * kCrossedQueries;
      score_keys_crossed<Bytes>(span, width, queries_.codes[first], own_queries_ + first, own, tile);
      weigh_tile<true>(job_, queries_, span, index, tile);
      mix_values_crossed<Bytes>(span, width, own, next_pages, tile);
    }
  }

  const AttendJob& job_;
  const Queries& queries_;
  int tiles_;
  uint32_t own_queries_[kJobQueries];
};
#else
struct CrossedAttention {
  CrossedAttention(const AttendJob&, const Queries&) {}
  int attend(const Span&, int, QueryTile&) { return 0; }
};
#endif
