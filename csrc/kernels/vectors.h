// Vector types of kLanes lanes and the arithmetic that is the same on every instruction set.
// Each isa/*/kernels.cpp includes the files of this folder inside its own unnamed namespace.

typedef float F __attribute__((vector_size(4 * kLanes)));
typedef int32_t I __attribute__((vector_size(4 * kLanes)));
typedef uint32_t U __attribute__((vector_size(4 * kLanes)));
typedef uint16_t H __attribute__((vector_size(2 * kLanes)));
typedef int8_t B __attribute__((vector_size(kLanes)));

#define QSPEC_INLINE inline __attribute__((always_inline))
#define QSPEC_UNROLL _Pragma("GCC unroll 16")

constexpr float kInfinity = __builtin_inff();
constexpr float kLog2e = 1.44269504f;
// Adding this leaves a small float's nearest integer in the low bits of the sum.
constexpr float kRounder = 12582912.0f;
constexpr int32_t kRounderBits = 0x4b400000;

template <class T>
QSPEC_INLINE T load(const void* from) {
  T value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}
template <class T>
QSPEC_INLINE void store(void* to, T value) {
  __builtin_memcpy(to, &value, sizeof value);
}
template <class T>
QSPEC_INLINE T lesser(T a, T b) { return a < b ? a : b; }
template <class T>
QSPEC_INLINE T greater(T a, T b) { return a > b ? a : b; }

QSPEC_INLINE F load_some(const float* from, int count) {
  if (count >= kLanes) return load<F>(from);
  F values{};
  for (int i = 0; i < count; i++) values[i] = from[i];
  return values;
}
QSPEC_INLINE void store_some(float* to, F values, int count) {
  if (count >= kLanes) store(to, values);
  else for (int i = 0; i < count; i++) to[i] = values[i];
}

QSPEC_INLINE F splat(float x) { return x - F{}; }
QSPEC_INLINE I splat(int32_t x) { return x + I{}; }
QSPEC_INLINE F to_float(I x) { return __builtin_convertvector(x, F); }

using Lanes = std::make_integer_sequence<int, kLanes>;

template <int... L>
QSPEC_INLINE I lane_numbers(std::integer_sequence<int, L...>) { return I{L...}; }

template <int (*Source)(int), class V, int... L>
QSPEC_INLINE V shuffle(V v, std::integer_sequence<int, L...>) {
#ifdef __clang__
  return __builtin_shufflevector(v, v, Source(L)...);
#else
  return __builtin_shuffle(v, I{Source(L)...});
#endif
}
template <int Distance>
constexpr int partner(int lane) { return lane ^ Distance; }

template <int Distance = kLanes / 2, class V, class Combine>
QSPEC_INLINE auto reduce(V v, Combine combine) {
  v = combine(v, shuffle<partner<Distance>>(v, Lanes{}));
  if constexpr (Distance > 1) return reduce<Distance / 2>(v, combine);
  else return v[0];
}
// A sum of floats would depend on kLanes, so those have sums.h.
QSPEC_INLINE uint32_t sum_of(U v) { return reduce(v, [](U a, U b) { return a + b; }); }
QSPEC_INLINE int32_t sum_of(I v) { return int32_t(sum_of(U(v))); }
// Whether a NaN among the lanes comes out depends on its place, so no result may rest on that.
QSPEC_INLINE float max_of(F v) { return reduce(v, [](F a, F b) { return greater(a, b); }); }

// The value farthest from zero, or the negative one of two such, or NaN if any is. With the sign
// rotated to the last place, that is the largest integer, whichever way the lanes are taken.
QSPEC_INLINE float extreme_of(const float* x, int n) {
  U most{};
  for (int i = 0; i < n; i += kLanes) {
    const U bits = load<U>(x + i);
    most = greater(most, bits << 1 | bits >> 31);
  }
  const uint32_t rotated = reduce(most, [](U a, U b) { return greater(a, b); });
  const uint32_t bits = rotated >> 1 | rotated << 31;
  return load<float>(&bits);
}
