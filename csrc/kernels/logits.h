// Scans over one row of logits, for the sampler.

QSPEC_INLINE void offer(TopTwo& top, int index, float value) {
  if (value > top.best) top = {index, value, top.best};
  else if (value > top.second) top.second = value;
}

int next_above(const float* x, int from, int n, float threshold) {
  for (int i = from; i < n; i++) {
    if (i % kLanes == 0)
      while (i < n && !any_above(load<F>(x + i), splat(threshold))) i += kLanes;
    if (i < n && x[i] > threshold) return i;
  }
  return n;
}

TopTwo top_two(const float* x, int n) {
  TopTwo top{-1, -kInfinity, -kInfinity};
  for (int i = 0; (i = next_above(x, i, n, top.second)) < n; i++) offer(top, i, x[i]);
  return top;
}

float exponentiate(const float* x, int n, float maximum, float temperature, float* out) {
  F total{};
  const float factor = kLog2e / temperature;
  for (int i = 0; i < n; i += kLanes) {
    const F weight = exp2_of((load<F>(x + i) - maximum) * factor);
    store(out + i, weight);
    total += weight;
  }
  return sum_of(total);
}

QSPEC_INLINE U scramble(U x) {
  x = (x ^ x >> 16) * 0x7feb352du;
  x = (x ^ x >> 15) * 0x846ca68bu;
  return x ^ x >> 16;
}

// The Gumbel draw as a race: the largest weight / E wins, with E = -log(1 - u) exponential.
// E is at least u, which rules out nearly every token before a logarithm is taken.
TopTwo race(const float* weights, int n, float cutoff, uint64_t key) {
  TopTwo top{-1, 0, 0};
  for (int i = 0; i < n; i += kLanes) {
    F weight = load<F>(weights + i);
    weight = weight >= cutoff ? weight : F{};
    const U ids = U(i + lane_numbers(Lanes{}));
    const I noise = I(scramble(scramble(ids + uint32_t(key)) ^ uint32_t(key >> 32)) >> 1);
    const F bound = to_float(noise) * (top.second * 0x0.ffp-31f);
    if (!any_above(weight, bound)) continue;
    for (int lane = 0; lane < kLanes; lane++)
      if (weight[lane] > bound[lane])
        offer(top, i + lane, float(weight[lane] / -__builtin_log1p((noise[lane] + 0.5) * -0x1p-31)));
  }
  return top;
}
