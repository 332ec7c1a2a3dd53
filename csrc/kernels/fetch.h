// Fetches weights and cache pages before they are read. No result depends on how.

// AMD's cores read best from one stream, fetched far ahead: a fifth faster than from eight on Zen 4
// and Zen 5.
QSPEC_INLINE bool one_far_stream() {
#ifdef __AVX2__
  return __builtin_cpu_is("amd");
#else
  return false;
#endif
}

// How many cache pages that one stream keeps ahead. Several streams keep a whole span ahead.
constexpr int kNearPages = 6;

// The far stream stops at the L2 cache. Fetched into L1, on Zen 4, it holds up the loads of
// activations, and a pass of a few rows takes a tenth longer.
QSPEC_INLINE void fetch_lines(const char* from, int bytes, bool far) {
  if (far)
    for (int line = 0; line < bytes; line += 64) __builtin_prefetch(from + line, 0, 2);
  else
    for (int line = 0; line < bytes; line += 64) __builtin_prefetch(from + line);
}

constexpr int kPair = 2 * sizeof(I);

// Zen 5 can fetch lines that then take no place in its caches. Weights would otherwise push out
// everything else once a pass: activations, norms, the KV cache and the Python interpreter. Decoding
// is up to 8% faster so. Zen 4 is left out, because such lines pass through L1.
QSPEC_INLINE bool fetches_past_caches() {
#ifdef __AVX512F__
  return one_far_stream() && !__builtin_cpu_is("amdfam19h");
#else
  return false;
#endif
}

// Such lines wait in the L1 cache, so they cannot be fetched further ahead than this.
constexpr uintptr_t kPastCachesLead = 10 << 10;
// That is too near to hide a miss in the TLB, which is slow in a virtual machine.
constexpr uintptr_t kTranslationLead = 128 << 10;

// For weights. Eight streams take the next 32 KiB, a little from each memory page in turn. An Ice
// Lake core reads a quarter faster so; a busy Zen 3 core loses more to working out the addresses
// than it gains.
struct Lookahead {
  uintptr_t at;
  int step;  // For each pair of vectors. Row groups share a tile's fetching, so it may be less.
  // Fetches nearer and into L1, for a reader with no codes to decode, which would outrun the others.
  bool quick = true;
  bool past_caches = false;
  template <bool EightStreams = kEightStreams>
  QSPEC_INLINE void advance(bool whole_pair = true) {
    constexpr uintptr_t kPage = 4096, kWindow = 8 * kPage, kChunk = kPair < 64 ? 64 : kPair;
    if (kEightStreams && past_caches) {
      for (uintptr_t line = 0; line < kChunk; line += 64)
        __builtin_prefetch(reinterpret_cast<char*>(at + kPastCachesLead + line), 0, 0);
    } else if (!EightStreams) {
      // A branch here would make GCC spill sums. With AVX2, far ahead and into L2 is the quickest.
      fetch_lines(reinterpret_cast<char*>(at + (kPairsOnly ? 2 * kPage : 2048)), kChunk, kPairsOnly && !quick);
    } else if (one_far_stream()) {
      fetch_lines(reinterpret_cast<char*>(at + (quick ? 2 : 4) * kPage), kChunk, !quick);
    } else {
      const uintptr_t to = (at | (kWindow - 1)) + 1 + at / kChunk % 8 * kPage + (at / 8 & (kPage - kChunk));
      fetch_lines(reinterpret_cast<char*>(to), kChunk, false);
    }
    at += whole_pair ? step : step / 2;
  }
  QSPEC_INLINE void translate_ahead() const {
    if (kEightStreams && past_caches) fetch_lines(reinterpret_cast<char*>(at + kTranslationLead), 1, true);
  }
};

// For the cache pages that are read next. Several streams take a little from every other page in
// turn, then the rest.
struct Fetcher {
  const char* const* pages;
  int count, page_bytes, index = 0, offset = 0;
  QSPEC_INLINE void advance(int bytes) {
    if (index >= count) return;
    fetch_lines(pages[index] + offset, bytes, one_far_stream());
    if (one_far_stream()) {
      if ((offset += bytes) >= page_bytes) offset = 0, index++;
      return;
    }
    if ((index += 2) < count) return;
    index &= 1;
    if ((offset += bytes) < page_bytes) return;
    offset = 0;
    index = index ? count : 1;
  }
};
