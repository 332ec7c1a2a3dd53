// Replaces each 16-bit half of a vector by the entry of a codebook that it is the index of. Gathers
// would be the slowest way. This is not inlined, since it is called from long unrolled loops.

#ifdef __AVX512BW__
// One permutation chooses among 64 entries, and each further bit of an index between two results.
template <int Bits>
QSPEC_INLINE __m512i permute_entries(const uint16_t* entries, __m512i indices) {
  if constexpr (Bits == 6) {
    return _mm512_permutex2var_epi16(load<__m512i>(entries), indices, load<__m512i>(entries + 32));
  } else {
    constexpr int kHalf = 1 << (Bits - 1);
    return _mm512_mask_blend_epi16(_mm512_test_epi16_mask(indices, _mm512_set1_epi16(kHalf)),
                                   permute_entries<Bits - 1>(entries, indices),
                                   permute_entries<Bits - 1>(entries + kHalf, indices));
  }
}
// With more entries, plain loads are quicker, since they leave the vector units to the products.
constexpr int kMostPermutedBits = 10;
#endif

// The assembly also keeps the compiler from building vectors of these, which is slower than storing each.
QSPEC_INLINE uint32_t joined(const uint16_t& low, uint32_t high) {
  uint32_t both = high << 16;
#ifdef __AVX2__
  asm("movw %1, %w0" : "+r"(both) : "m"(low));  // One instruction loads and merges.
#else
  both |= low;
  asm("" : "+r"(both));
#endif
  return both;
}

template <int Bits>
__attribute__((noinline)) void look_up_entries(const uint16_t* codebook, char* halves) {
#ifdef __AVX512BW__
  if constexpr (Bits <= kMostPermutedBits)
    return store(halves, permute_entries<Bits>(codebook, load<__m512i>(halves)));
#endif
  QSPEC_UNROLL
  for (size_t at = 0; at < sizeof(U); at += sizeof(uint32_t))
    store(halves + at, joined(codebook[load<uint16_t>(halves + at)], codebook[load<uint16_t>(halves + at + 2)]));
}
