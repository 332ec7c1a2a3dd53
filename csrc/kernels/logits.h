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
  const float factor = kLog2e / temperature;
  return ordered_sum(n, [&](int i, F partial) {
    const F weight = exp2_of((load<F>(x + i) - maximum) * factor);
    store(out + i, weight);
    return partial + weight;
  });
}

QSPEC_INLINE U scramble(U x) {
  x = (x ^ x >> 16) * 0x7feb352du;
  x = (x ^ x >> 15) * 0x846ca68bu;
  return x ^ x >> 16;
}

// 31 uniform bits for each token.
QSPEC_INLINE I noise_of(I tokens, uint64_t key) {
  return I(scramble(scramble(U(tokens) + uint32_t(key)) ^ uint32_t(key >> 32)) >> 1);
}

// The Gumbel draw is a race: the largest weight / E wins, with E = -log(1 - u) exponential.
// E is at least u, which rules out nearly every token before a logarithm is taken.
QSPEC_INLINE int next_contender(const float* weights, int from, int n, float cutoff, float score,
                                uint64_t key) {
  for (int i = from & -kLanes; i < n; i += kLanes) {
    F weight = load<F>(weights + i);
    weight = weight >= cutoff ? weight : F{};
    const F bound = to_float(noise_of(i + lane_numbers(Lanes{}), key)) * (score * 0x0.ffp-31f);
    if (!any_above(weight, bound)) continue;
    for (int lane = greater(from - i, 0); lane < kLanes; lane++)
      if (weight[lane] > bound[lane]) return i + lane;
  }
  return n;
}

int next_in_race(const float* weights, int from, int n, float score, uint64_t key) {
  return next_contender(weights, from, n, 0, score, key);
}

TopTwo race(const float* weights, int n, float cutoff, uint64_t key) {
  TopTwo top{-1, 0, 0};
  for (int i = 0; (i = next_contender(weights, i, n, cutoff, top.second, key)) < n; i++) {
    const double uniform = (noise_of(splat(i), key)[0] + 0.5) * 0x1p-31;
    offer(top, i, float(weights[i] / -log_of(1 - uniform)));
  }
  return top;
}
