// Scalar arithmetic with the same bits everywhere; a platform's libm gives no such promise.
#pragma once

#include <bit>
#include <cstdint>

namespace instep {

struct Half {
  uint16_t bits;
};

struct BFloat {
  uint16_t bits;
};

float to_float(Half value);
static inline float to_float(BFloat value) {
  return std::bit_cast<float>(uint32_t(value.bits) << 16);
}
static inline float to_float(float value) { return value; }
// Rounds to nearest, ties to even, as the vector instructions do.
Half to_half(float value);

// For positive, finite, normal x.
double natural_log(double x);
// log(1 - x) for x in (0, 1), accurate near zero too.
double log_one_minus(double x);

struct SinCos {
  float sin, cos;
};
SinCos sin_cos(float angle);

static constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
static constexpr int round_up(int a, int b) { return ceil_div(a, b) * b; }

}  // namespace instep
