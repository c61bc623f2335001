// The vector types in plain C++. This file defines what each primitive means; the other
// instruction sets must give the same bits.
#pragma once

#include <bit>
#include <cmath>

namespace instep::INSTEP_ISA {

constexpr int kRegisterVectors = 2;  // How many vectors of sums a kernel may keep in registers.

struct F32 {
  float lane[kLanes];
};
struct I32 {
  int32_t lane[kLanes];
};

template <class Lane>
INSTEP_INLINE F32 lanes(const Lane& lane) {
  F32 out;
#pragma GCC unroll 1
  for (int i = 0; i < kLanes; ++i) out.lane[i] = lane(i);
  return out;
}
#define INSTEP_LANES(expression) return lanes([&]([[maybe_unused]] int i) { return expression; })

inline F32 splat(float x) { INSTEP_LANES(x); }
inline F32 load(const float* p) { INSTEP_LANES(p[i]); }
inline F32 load(const Half* p) { INSTEP_LANES(to_float(p[i])); }
inline F32 load(const BFloat* p) { INSTEP_LANES(to_float(p[i])); }
inline void store(float* p, F32 a) { std::memcpy(p, a.lane, sizeof a); }
inline void store(Half* p, F32 a) {
  for (int i = 0; i < kLanes; ++i) p[i] = to_half(a.lane[i]);
}

inline F32 operator+(F32 a, F32 b) { INSTEP_LANES(a.lane[i] + b.lane[i]); }
inline F32 operator-(F32 a, F32 b) { INSTEP_LANES(a.lane[i] - b.lane[i]); }
inline F32 operator*(F32 a, F32 b) { INSTEP_LANES(a.lane[i] * b.lane[i]); }
inline F32 operator/(F32 a, F32 b) { INSTEP_LANES(a.lane[i] / b.lane[i]); }
// a * b + c, rounded once.
inline F32 fma(F32 a, F32 b, F32 c) {
  INSTEP_LANES(__builtin_fmaf(a.lane[i], b.lane[i], c.lane[i]));
}
// Both give `b` when either is NaN.
inline F32 max(F32 a, F32 b) { INSTEP_LANES(a.lane[i] > b.lane[i] ? a.lane[i] : b.lane[i]); }
inline F32 min(F32 a, F32 b) { INSTEP_LANES(a.lane[i] < b.lane[i] ? a.lane[i] : b.lane[i]); }
// Moves each lane's lowest bits into its exponent.
inline F32 shift_to_exponent(F32 a) {
  INSTEP_LANES(std::bit_cast<float>(std::bit_cast<uint32_t>(a.lane[i]) << 23));
}

inline F32 to_floats(I32 a) { INSTEP_LANES(float(a.lane[i])); }
// Rounds lanes in [-127, 127] to nearest, ties to even.
inline void store(int8_t* p, F32 a) {
  for (int i = 0; i < kLanes; ++i) {
    p[i] = a.lane[i] == a.lane[i] ? int8_t(__builtin_rintf(a.lane[i])) : 0;
  }
}

// The same for lanes in [-32767, 32767].
inline void store(int16_t* p, F32 a) {
  for (int i = 0; i < kLanes; ++i) {
    p[i] = a.lane[i] == a.lane[i] ? int16_t(__builtin_rintf(a.lane[i])) : 0;
  }
}

}  // namespace instep::INSTEP_ISA
