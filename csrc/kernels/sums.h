// Sums of floats across lanes, in the one order that arithmetic.h allows.

static_assert(kSumLanes % kLanes == 0);
constexpr int kSumVectors = kSumLanes / kLanes;

// Term i of a sum goes to partial sum i % kSumLanes, however many vectors those take.
struct PartialSums {
  F at[kSumVectors] = {};

  // Adds the upper half of the partial sums to the lower half, until one is left.
  QSPEC_INLINE float total() const {
    PartialSums folded = *this;
    QSPEC_UNROLL
    for (int half = kSumVectors / 2; half; half /= 2)
      for (int v = 0; v < half; v++) folded.at[v] += folded.at[v + half];
    return reduce(folded.at[0], [](F a, F b) { return a + b; });
  }
};

// Calls body(i, v) for the vector at each i below n, a multiple of kSumLanes. Its terms belong in
// vector v of a PartialSums.
template <class Body>
QSPEC_INLINE void for_terms(int n, Body body) {
  for (int i = 0; i < n; i += kSumLanes) {
    QSPEC_UNROLL
    for (int v = 0; v < kSumVectors; v++) body(i + v * kLanes, v);
  }
}

// step(i, partial) adds the vector of terms at i to `partial`. n is a multiple of kSumLanes.
template <class Step>
QSPEC_INLINE float ordered_sum(int n, Step step) {
  PartialSums sums;
  for_terms(n, [&](int i, int v) { sums.at[v] = step(i, sums.at[v]); });
  return sums.total();
}

QSPEC_INLINE float dot_product(const float* a, const float* b, int n) {
  const int whole = n & -kSumLanes;
  PartialSums sums;
  for_terms(whole, [&](int i, int v) { sums.at[v] = fused(load<F>(a + i), load<F>(b + i), sums.at[v]); });
  if (whole < n)
    for_terms(kSumLanes, [&](int i, int v) {
      const int at = whole + i;
      sums.at[v] = fused(load_some(a + at, n - at), load_some(b + at, n - at), sums.at[v]);
    });
  return sums.total();
}

float sum_of_squares(const float* x, int n) { return dot_product(x, x, n); }
