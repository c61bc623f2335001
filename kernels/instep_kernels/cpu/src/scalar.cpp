#include "scalar.h"

#include <bit>
#include <cmath>
#include <numbers>

namespace instep {
namespace {

// log((1 + s) / (1 - s)) for |s| < 0.18, by its series.
double log_ratio(double s) {
  const double square = s * s;
  double sum = 0;
  for (int n = 21; n >= 1; n -= 2) sum = sum * square + 1.0 / n;
  return 2 * s * sum;
}

}  // namespace

float to_float(Half value) {
  const uint32_t sign = uint32_t(value.bits & 0x8000) << 16;
  const uint32_t magnitude = uint32_t(value.bits & 0x7fff) << 13;
  if ((value.bits & 0x7c00) == 0x7c00) return std::bit_cast<float>(sign | magnitude | 0x7f800000);
  // One multiplication moves the exponent to its new bias, and normalises subnormals.
  return std::bit_cast<float>(sign | magnitude) * 0x1p112f;
}

Half to_half(float value) {
  const uint32_t bits = std::bit_cast<uint32_t>(value);
  const uint32_t sign = (bits >> 16) & 0x8000;
  const float magnitude = std::fabs(value);
  uint32_t half;
  if (value != value) {
    half = 0x7e00;
  } else if (magnitude >= 65520.0f) {
    half = 0x7c00;
  } else if (magnitude < 0x1p-14f) {
    // Floats near 0.5 are 2^-24 apart, as subnormal halves are, so the addition rounds for us.
    half = std::bit_cast<uint32_t>(magnitude + 0.5f) - std::bit_cast<uint32_t>(0.5f);
  } else {
    const uint32_t rebiased = (bits & 0x7fffffff) - (112u << 23);
    half = (rebiased + 0xfff + ((rebiased >> 13) & 1)) >> 13;
  }
  return {uint16_t(sign | half)};
}

double natural_log(double x) {
  int exponent;
  double mantissa = std::frexp(x, &exponent);
  if (mantissa < std::numbers::sqrt2 / 2) {
    mantissa *= 2;
    --exponent;
  }
  return exponent * std::numbers::ln2 + log_ratio((mantissa - 1) / (mantissa + 1));
}

double log_one_minus(double x) { return x < 0.25 ? log_ratio(-x / (2 - x)) : natural_log(1 - x); }

SinCos sin_cos(float angle) {
  constexpr double kQuarterTurn = std::numbers::pi / 2;
  const double quarters = std::floor(angle / kQuarterTurn + 0.5);
  const double rest = angle - quarters * kQuarterTurn;
  const double square = rest * rest;
  double sin = 1, cos = 1;
  for (int n = 12; n >= 2; n -= 2) {
    sin = 1 - sin * square * (1.0 / (n * (n + 1)));
    cos = 1 - cos * square * (1.0 / (n * (n - 1)));
  }
  sin *= rest;
  switch (int64_t(quarters) & 3) {
    case 0:
      return {float(sin), float(cos)};
    case 1:
      return {float(cos), float(-sin)};
    case 2:
      return {float(-sin), float(-cos)};
    default:
      return {float(-cos), float(sin)};
  }
}

}  // namespace instep
