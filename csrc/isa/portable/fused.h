// a * b + c with one rounding, whether or not the processor has an instruction for it.

#if defined(__FP_FAST_FMAF) || defined(__ARM_FEATURE_FMA)
QSPEC_INLINE F fused(F a, F b, F c) {
  for (int lane = 0; lane < kLanes; lane++) c[lane] = __builtin_fmaf(a[lane], b[lane], c[lane]);
  return c;
}
#else
typedef double Doubles __attribute__((vector_size(16)));
typedef uint64_t DoubleBits __attribute__((vector_size(16)));

// a + b, cut towards zero, with the last bit set if anything was cut. Rounded to nearest instead, the
// sum could land halfway between two floats, and then be rounded a second time the wrong way.
QSPEC_INLINE Doubles sum_rounded_to_odd(Doubles a, Doubles b) {
  const Doubles sum = a + b, part = sum - a, lost = (a - (sum - part)) + (b - part);
  const DoubleBits inexact = DoubleBits(lost * lost > 0) >> 63;
  const DoubleBits too_far = (DoubleBits(lost) ^ DoubleBits(sum)) >> 63 & inexact;
  return Doubles((DoubleBits(sum) - too_far) | inexact);
}

// The product of two floats is exact as a double.
__attribute__((noinline)) F fused(F a, F b, F c) {
  typedef double Wide __attribute__((vector_size(8 * kLanes)));
  const Wide products = __builtin_convertvector(a, Wide) * __builtin_convertvector(b, Wide);
  Wide sums = __builtin_convertvector(c, Wide);
  QSPEC_UNROLL
  for (int i = 0; i < kLanes; i += 2) {
    const Doubles sum = sum_rounded_to_odd(Doubles{products[i], products[i + 1]}, Doubles{sums[i], sums[i + 1]});
    sums[i] = sum[0], sums[i + 1] = sum[1];
  }
  return __builtin_convertvector(sums, F);
}
#endif
