// What AVX2 does alike with and without VNNI.
QSPEC_INLINE F fused(F a, F b, F c) { return _mm256_fmadd_ps(a, b, c); }
QSPEC_INLINE F widen(H x) { return _mm256_cvtph_ps(__m128i(x)); }
QSPEC_INLINE F widen_bfloat(H x) { return F(U(_mm256_cvtepu16_epi32(__m128i(x))) << 16); }
QSPEC_INLINE bool any_above(F a, F b) { return _mm256_movemask_ps(F(a > b)); }
QSPEC_INLINE I bytes_to_lanes(const char* from) {
  return I(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load<int64_t>(from))));
}
QSPEC_INLINE I bytes_to_words(const char* from) { return I(_mm256_cvtepi8_epi16(load<__m128i>(from))); }
QSPEC_INLINE I look_up(const uint8_t* table, I nibbles) {
  return I(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load<__m128i>(table)), __m256i(nibbles)));
}
