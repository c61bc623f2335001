// Integer dot products with VNNI. dots_portable.h says what each primitive means.
#pragma once

namespace instep::INSTEP_ISA {

constexpr int kDotRows = 8, kDotVectors = 16;
constexpr int kByteRows = 6, kByteVectors = 16;

struct Quads {
  __m512i v;
};
struct Factors {
  int8_t values[kBlock];
};

INSTEP_INLINE int32_t prepare(Factors&, int32_t sum) { return -128 * sum; }

INSTEP_INLINE F32 load(const int8_t* p) {
  return {_mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128((const __m128i*)p)))};
}
INSTEP_INLINE I32 splat_integer(int32_t x) { return {_mm512_set1_epi32(x)}; }

INSTEP_INLINE Quads load_quads(const uint32_t* p) { return {_mm512_loadu_si512(p)}; }
template <int Shift, int Mask>
INSTEP_INLINE Quads bit_field(Quads a) {
  return {_mm512_and_si512(_mm512_srli_epi32(a.v, Shift), _mm512_set1_epi32(Mask * 0x01010101u))};
}
INSTEP_INLINE Quads operator|(Quads a, Quads b) { return {_mm512_or_si512(a.v, b.v)}; }
INSTEP_INLINE Quads look_up(Quads codes, const Levels& levels) {
  const __m512i table = _mm512_broadcast_i32x4(_mm_loadu_si128((const __m128i*)levels.of));
  return {_mm512_shuffle_epi8(table, codes.v)};
}

using Run = I32;
INSTEP_INLINE int32_t run_start(int center, const int8_t*, int, int32_t sum) {
  return -center * sum;
}
INSTEP_INLINE Run dot(Run run, Quads codes, const Factors& x, int quad) {
  const __m512i four = _mm512_set1_epi32(load_four(x.values + 4 * quad));
  // With the intrinsic, GCC copies every sum to a new register around each instruction.
  asm("vpdpbusd %2, %1, %0" : "+v"(run.v) : "v"(codes.v), "v"(four));
  return run;
}

INSTEP_INLINE I32 dot_bytes(I32 sum, Quads codes, const Factors& x, int quad) {
  return dot(sum, codes, x, quad);
}

struct Pairs {
  __m512i v;
};
INSTEP_INLINE Pairs load_pairs(const int16_t* p) { return {_mm512_loadu_si512(p)}; }
INSTEP_INLINE I32 dot_pairs(I32 sum, Pairs codes, const int16_t* two) {
  asm("vpdpwssd %2, %1, %0" : "+v"(sum.v) : "v"(codes.v), "v"(_mm512_set1_epi32(load_four(two))));
  return sum;
}

}  // namespace instep::INSTEP_ISA
