// Powers below this are zero, which keeps slow denormals out of sums.
constexpr float kLeastExponent = -60;

// 2^x for x up to 64, to about one part in 10^7.
QSPEC_INLINE F exp2_of(F x) {
  const F clamped = greater(splat(-64.0f), x);  // In this order, NaN stays NaN.
  const F shifted = clamped + kRounder;
  const F f = clamped - (shifted - kRounder);
  F p = splat(1.5403530e-4f);
  p = fused(p, f, splat(1.3333558e-3f));
  p = fused(p, f, splat(9.6181291e-3f));
  p = fused(p, f, splat(5.5504109e-2f));
  p = fused(p, f, splat(2.4022651e-1f));
  p = fused(p, f, splat(6.9314718e-1f));
  p = fused(p, f, splat(1.0f));
  const F power = p * F((U(shifted) + 127u) << 23);
  return x < kLeastExponent ? F{} : power;
}

// Turns each x * factor, which is at most 0, into 2 to that power, to three parts in a million:
// enough for what is then rounded to 16 bits. Below kLeastExponent the results mean nothing.
// `whole` gets the nearest integer to each exponent. The vectors take each step together, since one
// alone would mostly wait.
template <int Count>
QSPEC_INLINE void rough_exp2_of(F (&x)[Count], F (&whole)[Count], float factor) {
  F shifted[Count], f[Count];
  QSPEC_UNROLL for (int i = 0; i < Count; i++) shifted[i] = fused(x[i], splat(factor), splat(kRounder));
  QSPEC_UNROLL for (int i = 0; i < Count; i++) whole[i] = shifted[i] - kRounder;
  QSPEC_UNROLL for (int i = 0; i < Count; i++) f[i] = fused(x[i], splat(factor), -whole[i]);
  QSPEC_UNROLL for (int i = 0; i < Count; i++) x[i] = splat(0.0095828534f);
  QSPEC_UNROLL
  for (const float coefficient : {0.055906428f, 0.24024099f, 0.69312419f, 1.0f}) {
    QSPEC_UNROLL for (int i = 0; i < Count; i++) x[i] = fused(x[i], f[i], splat(coefficient));
  }
  QSPEC_UNROLL for (int i = 0; i < Count; i++) x[i] = F(U(x[i]) + (U(shifted[i]) << 23));
}
