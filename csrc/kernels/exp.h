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

// 2^x for x up to 0, to three parts in a million: enough for what is then rounded to 16 bits.
QSPEC_INLINE F rough_exp2_of(F x) {
  const F shifted = x + kRounder, f = x - (shifted - kRounder);
  F p = splat(0.0095828534f);
  p = fused(p, f, splat(0.055906428f));
  p = fused(p, f, splat(0.24024099f));
  p = fused(p, f, splat(0.69312419f));
  p = fused(p, f, splat(1.0f));
  return x < kLeastExponent ? F{} : F(U(p) + (U(shifted) << 23));
}
