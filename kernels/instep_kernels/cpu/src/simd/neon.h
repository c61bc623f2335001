// The vector types on NEON, four registers each. portable.h says what each primitive means.
#pragma once

#include <arm_neon.h>

namespace instep::INSTEP_ISA {

constexpr int kRegisterVectors = 6;

struct F32 {
  float32x4_t v[4];
};
struct I32 {
  int32x4_t v[4];
};

#define INSTEP_PARTS(expression)                                        \
  const auto part = [&]([[maybe_unused]] int i) { return expression; }; \
  return {                                                              \
    {                                                                   \
      part(0), part(1), part(2), part(3)                                \
    }                                                                   \
  }

INSTEP_INLINE F32 splat(float x) { INSTEP_PARTS(vdupq_n_f32(x)); }
INSTEP_INLINE F32 load(const float* p) { INSTEP_PARTS(vld1q_f32(p + 4 * i)); }
INSTEP_INLINE F32 load(const Half* p) {
  INSTEP_PARTS(vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(&p[4 * i].bits))));
}
INSTEP_INLINE F32 load(const BFloat* p) {
  INSTEP_PARTS(vreinterpretq_f32_u32(vshll_n_u16(vld1_u16(&p[4 * i].bits), 16)));
}
INSTEP_INLINE void store(float* p, F32 a) {
  for (int i = 0; i < 4; ++i) vst1q_f32(p + 4 * i, a.v[i]);
}
INSTEP_INLINE void store(Half* p, F32 a) {
  for (int i = 0; i < 4; ++i) vst1_u16(&p[4 * i].bits, vreinterpret_u16_f16(vcvt_f16_f32(a.v[i])));
}

INSTEP_INLINE F32 operator+(F32 a, F32 b) { INSTEP_PARTS(vaddq_f32(a.v[i], b.v[i])); }
INSTEP_INLINE F32 operator-(F32 a, F32 b) { INSTEP_PARTS(vsubq_f32(a.v[i], b.v[i])); }
INSTEP_INLINE F32 operator*(F32 a, F32 b) { INSTEP_PARTS(vmulq_f32(a.v[i], b.v[i])); }
INSTEP_INLINE F32 operator/(F32 a, F32 b) { INSTEP_PARTS(vdivq_f32(a.v[i], b.v[i])); }
INSTEP_INLINE F32 fma(F32 a, F32 b, F32 c) { INSTEP_PARTS(vfmaq_f32(c.v[i], a.v[i], b.v[i])); }
// NEON's own max and min treat NaN and signed zeros differently from x86's.
INSTEP_INLINE F32 max(F32 a, F32 b) {
  INSTEP_PARTS(vbslq_f32(vcgtq_f32(a.v[i], b.v[i]), a.v[i], b.v[i]));
}
INSTEP_INLINE F32 min(F32 a, F32 b) {
  INSTEP_PARTS(vbslq_f32(vcltq_f32(a.v[i], b.v[i]), a.v[i], b.v[i]));
}
INSTEP_INLINE F32 shift_to_exponent(F32 a) {
  INSTEP_PARTS(vreinterpretq_f32_u32(vshlq_n_u32(vreinterpretq_u32_f32(a.v[i]), 23)));
}

INSTEP_INLINE F32 to_floats(I32 a) { INSTEP_PARTS(vcvtq_f32_s32(a.v[i])); }
INSTEP_INLINE void store(int8_t* p, F32 a) {
  const auto narrow = [&](int i) { return vmovn_s32(vcvtnq_s32_f32(a.v[i])); };
  vst1q_s8(p, vcombine_s8(vmovn_s16(vcombine_s16(narrow(0), narrow(1))),
                          vmovn_s16(vcombine_s16(narrow(2), narrow(3)))));
}

INSTEP_INLINE void store(int16_t* p, F32 a) {
  for (int i = 0; i < 4; ++i) vst1_s16(p + 4 * i, vmovn_s32(vcvtnq_s32_f32(a.v[i])));
}

}  // namespace instep::INSTEP_ISA
