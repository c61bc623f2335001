// A vector of 16 floats on every instruction set, and the arithmetic built on it.
//
// Only files under kernels/ include this. They must not instantiate containers or other
// out-of-line templates on types from outside their own namespace: the linker keeps one copy
// of such code, and could keep the one with instructions that this CPU lacks.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>

#include "scalar.h"

#define INSTEP_INLINE inline __attribute__((always_inline))
#if defined(INSTEP_ISA_PORTABLE)
#define INSTEP_UNROLL _Pragma("GCC unroll 1")
#else
#define INSTEP_UNROLL _Pragma("GCC unroll 32")
#endif

namespace instep::INSTEP_ISA {

constexpr int kLanes = 16;
constexpr int kCacheLine = 64;
constexpr float kInfinity = std::numeric_limits<float>::infinity();

}  // namespace instep::INSTEP_ISA

#if defined(INSTEP_ISA_AVX512)
#include "simd/avx512.h"
#elif defined(INSTEP_ISA_AVX2)
#include "simd/avx2.h"
#elif defined(INSTEP_ISA_NEON) || defined(INSTEP_ISA_NEON_DOT)
#include "simd/neon.h"
#else
#include "simd/portable.h"
#endif

namespace instep::INSTEP_ISA {

// The first `count` lanes from memory and `fill` in the rest, so a row's tail takes the same
// instructions as its body.
INSTEP_INLINE F32 load(const float* p, int count, float fill = 0) {
  if (count >= kLanes) [[likely]]
    return load(p);
  float padded[kLanes];
  store(padded, splat(fill));
  if (count > 0) std::memcpy(padded, p, count * sizeof(float));
  return load(padded);
}

INSTEP_INLINE void store(float* p, F32 a, int count) {
  if (count >= kLanes) [[likely]]
    return store(p, a);
  float padded[kLanes];
  store(padded, a);
  if (count > 0) std::memcpy(p, padded, count * sizeof(float));
}

// Joins lane i with lane i + 8, then with i + 4, i + 2 and i + 1.
template <class Join>
INSTEP_INLINE float fold_lanes(F32 a, const Join& join) {
  using Four = float __attribute__((vector_size(16)));
  Four parts[4];
  store(reinterpret_cast<float*>(parts), a);
  const Four four = join(join(parts[0], parts[2]), join(parts[1], parts[3]));
  const Four two = join(four, Four{four[2], four[3], four[2], four[3]});
  return join(two[0], two[1]);
}

INSTEP_INLINE float sum_lanes(F32 a) {
  return fold_lanes(a, [](auto x, auto y) { return x + y; });
}

INSTEP_INLINE float max_lane(F32 a) {
  return fold_lanes(a, [](auto x, auto y) { return x > y ? x : y; });
}

// Keeps NaN.
INSTEP_INLINE F32 clamp(F32 x, float low, float high) {
  return min(splat(high), max(splat(low), x));
}

// Within two units in the last place; exactly 1 at 0, exactly 0 below -88, level above 88.
INSTEP_INLINE F32 exp(F32 x) {
  x = clamp(x, -88.0f, 88.0f);
  // Adding 1.5 * 2^23 rounds to an integer n; with 127 more, the lowest bits are 2^n's exponent.
  const F32 rounder = splat(0x1.8p23f + 127);
  const F32 biased = fma(x, splat(1.44269504f), rounder);
  const F32 n = biased - rounder;
  // ln 2 in two parts, the first short enough for an exact product.
  const F32 rest = fma(n, splat(2.12194440e-4f), fma(n, splat(-0.693359375f), x));
  F32 series = splat(1.0f / 5040);
  series = fma(series, rest, splat(1.0f / 720));
  series = fma(series, rest, splat(1.0f / 120));
  series = fma(series, rest, splat(1.0f / 24));
  series = fma(series, rest, splat(1.0f / 6));
  series = fma(series, rest, splat(0.5f));
  series = fma(series, rest, splat(1.0f));
  series = fma(series, rest, splat(1.0f));
  return series * shift_to_exponent(biased);
}

// For x <= 0 and results that are rounded to 16 bits. Within 1e-5 of `exp`, and the same at 0 and
// below -88.
INSTEP_INLINE F32 short_exp(F32 x) {
  x = max(splat(-88.0f), x);
  const F32 rounder = splat(0x1.8p23f + 127), log2_e = splat(1.44269504f);
  const F32 biased = fma(x, log2_e, rounder);
  const F32 rest = fma(x, log2_e, rounder - biased);
  // A minimax polynomial for 2^rest.
  F32 series = fma(splat(0.00958285322f), rest, splat(0.0559064262f));
  series = fma(series, rest, splat(0.240240986f));
  series = fma(series, rest, splat(0.693124193f));
  return fma(series, rest, splat(1.0f)) * shift_to_exponent(biased);
}

INSTEP_INLINE F32 silu(F32 x) { return x / (splat(1) + exp(splat(0) - x)); }

// Calls `body` with `count`, which is in [1, Most], as a compile-time constant.
template <int Most, class Body>
INSTEP_INLINE void with_constant(int count, const Body& body) {
  if constexpr (Most > 1) {
    if (count < Most) return with_constant<Most - 1>(count, body);
  }
  body(std::integral_constant<int, Most>{});
}

}  // namespace instep::INSTEP_ISA
