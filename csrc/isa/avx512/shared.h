// What AVX-512 does alike with and without VNNI.
QSPEC_INLINE F fused(F a, F b, F c) { return _mm512_fmadd_ps(a, b, c); }
QSPEC_INLINE F widen(H x) { return _mm512_maskz_cvtph_ps(0xffff, __m256i(x)); }
QSPEC_INLINE F widen_bfloat(H x) { return F(U(_mm512_maskz_cvtepu16_epi32(0xffff, __m256i(x))) << 16); }
QSPEC_INLINE bool any_above(F a, F b) { return _mm512_cmp_ps_mask(a, b, _CMP_GT_OQ); }
QSPEC_INLINE I bytes_to_lanes(const char* from) {
  return I(_mm512_maskz_cvtepi8_epi32(0xffff, load<__m128i>(from)));
}
QSPEC_INLINE I bytes_to_words(const char* from) { return I(_mm512_cvtepi8_epi16(load<__m256i>(from))); }
QSPEC_INLINE I look_up(const uint8_t* table, I nibbles) {
  return I(_mm512_shuffle_epi8(_mm512_maskz_broadcast_i32x4(0xffff, load<__m128i>(table)), __m512i(nibbles)));
}
