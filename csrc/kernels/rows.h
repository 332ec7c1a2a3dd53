// Activations, norms and the other work on one row at a time.

// factor * sigmoid(x)
QSPEC_INLINE F times_sigmoid(F factor, F x) {
  return factor / (1.0f + exp2_of(lesser(splat(64.0f), x * -kLog2e)));
}

QSPEC_INLINE F activate(Activation activation, F x) {
  // GELU's (1 + tanh(u)) / 2 is sigmoid(2u), with u = sqrt(2 / pi) * (x + 0.044715 x^3).
  if (activation == Activation::kGelu)
    return times_sigmoid(x, x * 1.59576912f * (1.0f + 0.044715f * x * x));
  return times_sigmoid(activation == Activation::kSilu ? x : splat(1.0f), x);
}

float inverse_rms(const float* x, int n, float eps) {
  return 1.0f / __builtin_sqrtf(sum_of_squares(x, n) / float(n) + eps);
}

void norm(const float* x, const float* weight, int n, float eps, Epilogue epilogue, float* out) {
  const float factor = inverse_rms(x, n, eps);
  for (int i = 0; i < n; i += kLanes) {
    F y = load_some(x + i, n - i) * factor * load_some(weight + i, n - i);
    if (epilogue == Epilogue::kAdd) y += load_some(out + i, n - i);
    store_some(out + i, y, n - i);
  }
}

void gate(const float* gates, bool one_gate, Activation activation, int n, float* x) {
  for (int i = 0; i < n; i += kLanes) {
    const F factor = activate(activation, one_gate ? splat(gates[0]) : load_some(gates + i, n - i));
    store_some(x + i, load_some(x + i, n - i) * factor, n - i);
  }
}

void soft_cap(float cap, int n, float* x) {
  // tanh(u) = 2 sigmoid(2u) - 1
  for (int i = 0; i < n; i += kLanes)
    store_some(x + i, times_sigmoid(splat(2 * cap), load_some(x + i, n - i) * (2 / cap)) - cap, n - i);
}
