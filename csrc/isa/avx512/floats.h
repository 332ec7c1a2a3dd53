// What AVX-512 does alike with and without VNNI.
QSPEC_INLINE F fused(F a, F b, F c) { return _mm512_fmadd_ps(a, b, c); }
QSPEC_INLINE F widen(H x) { return _mm512_maskz_cvtph_ps(0xffff, __m256i(x)); }
QSPEC_INLINE H narrow(F x) { return H(_mm512_maskz_cvtps_ph(0xffff, x, 0)); }
QSPEC_INLINE F widen_bfloat(H x) { return F(U(_mm512_maskz_cvtepu16_epi32(0xffff, __m256i(x))) << 16); }
QSPEC_INLINE bool any_above(F a, F b) { return _mm512_cmp_ps_mask(a, b, _CMP_GT_OQ); }
