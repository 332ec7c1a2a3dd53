// The one arithmetic. Every kernel set follows it, so an answer has the same bits on every CPU.
//
// 1. Sums of integers are exact, so they may run in any order.
// 2. Floats are IEEE 754's, rounded to nearest, with denormals. Each +, -, *, / and square root
//    rounds once, where the source has it. `fused` rounds once too, on every processor, and the
//    compiler fuses nothing else. No instruction that estimates, such as a reciprocal, is used.
// 3. A sum of floats either has a lane to itself and takes its terms in order, or is dealt out to
//    kSumLanes partial sums, which are then folded by halves (kernels/sums.h).
// 4. No result depends on the width of a vector or a tile, on the threads, or on the other rows.
// 5. Nothing comes from libm, whose last bits differ between systems and processors. The functions
//    below and those of kernels/exp.h are polynomials under rule 2.
//
// core/arithmetic.py has Python's part, and the version that any change to a result must raise.
#pragma once

namespace qspec {

// The widest vector that a kernel set may have, in floats.
constexpr int kSumLanes = 16;

// These are good to about one part in 10^12, far more than the floats that are made from them.
double exp_of(double x);
double log_of(double x);
double log1p_of(double x);
double sigmoid_of(double x);

struct SineAndCosine {
  double sine, cosine;
};
// The error is about 10^-12, plus 10^-16 of the angle.
SineAndCosine sine_and_cosine_of(double angle);

}  // namespace qspec
