// Rounds a query, a key or a value to 16-bit codes with one scale.
#pragma once

#include <bit>

#include "simd/simd.h"

namespace instep::INSTEP_ISA {

// The length of a vector of codes, up to its scale's rounding. So no code overflows 16 bits, and
// by Cauchy-Schwarz no dot product overflows 32 bits, whatever the head's size.
constexpr float kCodeLength = 32000;

struct Int16Codes {
  Int16Codes(const float* vector, int count) : values(vector), size(count) {
    F32 squares = splat(0);
    for (int d = 0; d < size; d += kLanes) squares = fma(part(d), part(d), squares);
    const float length = __builtin_sqrtf(sum_lanes(squares));
    // No code stands for NaN, so the scale must. The squares of a tiny vector have underflowed.
    const bool tiny = length < 1e-15f;
    scale = {uint16_t(tiny ? 0 : std::bit_cast<uint32_t>(length / kCodeLength) >> 16)};
    inverse = tiny ? 0 : 1 / to_float(scale);
  }

  // Those of the 16 dimensions from `d` on, with zeros past the last.
  void write(int d, int16_t* codes) const { store(codes, part(d) * splat(inverse)); }

  // Values saturate, so that their squares are finite.
  F32 part(int d) const { return clamp(load(values + d, size - d), -1e12f, 1e12f); }

  const float* values;
  int size;
  BFloat scale;
  float inverse;
};

}  // namespace instep::INSTEP_ISA
