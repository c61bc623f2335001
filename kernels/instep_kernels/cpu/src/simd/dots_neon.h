// Integer dot products on NEON. dots_portable.h says what each primitive means.
#pragma once

namespace instep::INSTEP_ISA {

constexpr int kDotRows = 4, kDotVectors = 4;
constexpr int kByteRows = 4, kByteVectors = 4;

struct Quads {
  uint8x16_t v[4];
};
struct Factors {
  int8_t values[kBlock];
};

INSTEP_INLINE int32_t prepare(Factors&, int32_t) { return 0; }

INSTEP_INLINE F32 load(const int8_t* p) {
  const int16x8_t halves[2] = {vmovl_s8(vld1_s8(p)), vmovl_s8(vld1_s8(p + 8))};
  INSTEP_PARTS(vcvtq_f32_s32(i % 2 ? vmovl_high_s16(halves[i / 2])
                                   : vmovl_s16(vget_low_s16(halves[i / 2]))));
}
INSTEP_INLINE I32 splat_integer(int32_t x) { INSTEP_PARTS(vdupq_n_s32(x)); }

INSTEP_INLINE Quads load_quads(const uint32_t* p) {
  INSTEP_PARTS(vreinterpretq_u8_u32(vld1q_u32(p + 4 * i)));
}
template <int Shift, int Mask>
INSTEP_INLINE Quads bit_field(Quads a) {
  INSTEP_PARTS(vandq_u8(a.v[i] >> Shift, vdupq_n_u8(Mask)));
}
INSTEP_INLINE Quads operator|(Quads a, Quads b) { INSTEP_PARTS(vorrq_u8(a.v[i], b.v[i])); }
INSTEP_INLINE Quads look_up(Quads codes, const Levels& levels) {
  INSTEP_PARTS(vqtbl1q_u8(vld1q_u8(levels.of), codes.v[i]));
}

using Run = I32;
INSTEP_INLINE int32_t run_start(int center, const int8_t*, int, int32_t sum) {
  return -center * sum;
}
// Reads the codes as signed bytes.
INSTEP_INLINE Run dot(Run run, Quads codes, const Factors& x, int quad) {
  const int8x16_t four = vreinterpretq_s8_s32(vdupq_n_s32(load_four(x.values + 4 * quad)));
  const auto add = [&](int32x4_t sum, int8x16_t w) {
#if defined(INSTEP_ISA_NEON_DOT)
    return vdotq_s32(sum, w, four);
#else
    // A pair of products is at most 2 * 128 * 127, which fits 16 bits.
    return vpadalq_s16(
        sum, vpaddq_s16(vmull_s8(vget_low_s8(w), vget_low_s8(four)), vmull_high_s8(w, four)));
#endif
  };
  INSTEP_PARTS(add(run.v[i], vreinterpretq_s8_u8(codes.v[i])));
}

INSTEP_INLINE I32 dot_bytes(I32 sum, Quads codes, const Factors& x, int quad) {
  for (uint8x16_t& part : codes.v) part = veorq_u8(part, vdupq_n_u8(128));
  return dot(sum, codes, x, quad);
}

// For each half of the columns, their first codes and then their second.
struct Pairs {
  int16x8x2_t halves[2];
};
INSTEP_INLINE Pairs load_pairs(const int16_t* p) { return {{vld2q_s16(p), vld2q_s16(p + kLanes)}}; }
INSTEP_INLINE I32 dot_pairs(I32 sum, Pairs codes, const int16_t* two) {
  const int16x4_t factors = vreinterpret_s16_s32(vdup_n_s32(load_four(two)));
  const auto add = [&](int32x4_t to, const int16x8x2_t& half, bool high) {
    if (high) {
      to = vmlal_high_lane_s16(to, half.val[0], factors, 0);
      return vmlal_high_lane_s16(to, half.val[1], factors, 1);
    }
    to = vmlal_lane_s16(to, vget_low_s16(half.val[0]), factors, 0);
    return vmlal_lane_s16(to, vget_low_s16(half.val[1]), factors, 1);
  };
  INSTEP_PARTS(add(sum.v[i], codes.halves[i / 2], i % 2));
}

}  // namespace instep::INSTEP_ISA
