// 2^x for x up to 64, to about one part in 10^7. It is zero below 2^-60, which keeps slow
// denormals out of sums.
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
  return x < -60.0f ? F{} : power;
}
