#include "arithmetic.h"

#include <array>
#include <bit>
#include <cfloat>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <numbers>

#if FLT_EVAL_METHOD != 0 || defined(__FAST_MATH__)
#error "QSpec's arithmetic needs each float operation rounded as written: no x87, and no -ffast-math"
#endif

namespace qspec {
namespace {

using std::numbers::ln2, std::numbers::log2e, std::numbers::pi, std::numbers::sqrt2;
using Limits = std::numeric_limits<double>;

constexpr int kMantissaBits = 52, kExponentBias = 1023;
// Adding this leaves a double's nearest integer in the low bits of the sum.
constexpr double kRounder = 0x1.8p52;
// Beyond this, e^x would leave the normal doubles. It has left the floats long before.
constexpr double kLargestExponent = 708;

constexpr double factorial(int n) { return n ? n * factorial(n - 1) : 1; }

template <size_t Terms, class Coefficient>
constexpr std::array<double, Terms> series(Coefficient coefficient) {
  std::array<double, Terms> coefficients{};
  for (size_t i = 0; i < Terms; i++) coefficients[i] = coefficient(int(i));
  return coefficients;
}

// The even and the odd powers are summed apart, which halves the wait for the result.
template <size_t Terms>
double evaluate(const std::array<double, Terms>& coefficients, double x) {
  static_assert(Terms % 2 == 0);
  double even = coefficients[Terms - 2], odd = coefficients[Terms - 1];
  for (size_t i = Terms - 2; i; i -= 2) {
    even = even * (x * x) + coefficients[i - 2];
    odd = odd * (x * x) + coefficients[i - 1];
  }
  return even + odd * x;
}

}  // namespace

double exp_of(double x) {
  constexpr auto kSeries = series<12>([](int i) { return 1 / factorial(i); });
  if (x < -kLargestExponent) return 0;
  if (x > kLargestExponent) return Limits::infinity();
  const double shifted = x * log2e + kRounder;
  const uint64_t power = (std::bit_cast<uint64_t>(shifted) + kExponentBias) << kMantissaBits;
  return evaluate(kSeries, x - (shifted - kRounder) * ln2) * std::bit_cast<double>(power);
}

double log_of(double x) {
  // log(m) = 2 atanh(s), with s = (m - 1) / (m + 1).
  constexpr auto kSeries = series<8>([](int i) { return 2.0 / (2 * i + 1); });
  if (!(x > 0)) return x == 0 ? -Limits::infinity() : Limits::quiet_NaN();
  if (x == Limits::infinity()) return x;
  if (x < Limits::min()) return log_of(x * 0x1p64) - 64 * ln2;
  // x = m * 2^exponent, with m between the roots of 1/2 and of 2.
  const int64_t bits = std::bit_cast<int64_t>(x);
  const int64_t exponent = (bits - std::bit_cast<int64_t>(sqrt2 / 2)) >> kMantissaBits;
  const double m = std::bit_cast<double>(bits - (exponent << kMantissaBits)), s = (m - 1) / (m + 1);
  return double(exponent) * ln2 + s * evaluate(kSeries, s * s);
}

double log1p_of(double x) {
  // The ratio takes out the error of rounding 1 + x.
  const double sum = 1 + x;
  return sum == 1 || sum == Limits::infinity() ? x : log_of(sum) * (x / (sum - 1));
}

double sigmoid_of(double x) { return 1 / (1 + exp_of(-x)); }

SineAndCosine sine_and_cosine_of(double angle) {
  constexpr auto kSines = series<10>([](int i) { return 1 / factorial(2 * i + 1); });
  constexpr auto kCosines = series<10>([](int i) { return 1 / factorial(2 * i); });
  // The series take half of what is left after whole turns, so no quadrant needs a case of its own.
  const double turns = angle * (1 / (2 * pi));
  const double half = (turns - ((turns + kRounder) - kRounder)) * pi;
  const double sine = half * evaluate(kSines, -half * half), cosine = evaluate(kCosines, -half * half);
  return {2 * sine * cosine, 1 - 2 * sine * sine};
}

}  // namespace qspec
