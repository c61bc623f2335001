// The vector types on AVX-512 with VNNI. portable.h says what each primitive means.
#pragma once

// GCC 12 warns about the undefined lanes in its own intrinsics.
#if !defined(__clang__)
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>

namespace instep::INSTEP_ISA {

constexpr int kRegisterVectors = 24;

struct F32 {
  __m512 v;
};
struct I32 {
  __m512i v;
};

INSTEP_INLINE __m256i load_256(const void* p) { return _mm256_loadu_si256((const __m256i*)p); }

INSTEP_INLINE F32 splat(float x) { return {_mm512_set1_ps(x)}; }
INSTEP_INLINE F32 load(const float* p) { return {_mm512_loadu_ps(p)}; }
INSTEP_INLINE F32 load(const Half* p) { return {_mm512_cvtph_ps(load_256(p))}; }
INSTEP_INLINE F32 load(const BFloat* p) {
  return {_mm512_castsi512_ps(_mm512_slli_epi32(_mm512_cvtepu16_epi32(load_256(p)), 16))};
}
INSTEP_INLINE void store(float* p, F32 a) { _mm512_storeu_ps(p, a.v); }
INSTEP_INLINE void store(Half* p, F32 a) {
  _mm256_storeu_si256((__m256i*)p, _mm512_cvtps_ph(a.v, _MM_FROUND_TO_NEAREST_INT));
}

INSTEP_INLINE F32 operator+(F32 a, F32 b) { return {_mm512_add_ps(a.v, b.v)}; }
INSTEP_INLINE F32 operator-(F32 a, F32 b) { return {_mm512_sub_ps(a.v, b.v)}; }
INSTEP_INLINE F32 operator*(F32 a, F32 b) { return {_mm512_mul_ps(a.v, b.v)}; }
INSTEP_INLINE F32 operator/(F32 a, F32 b) { return {_mm512_div_ps(a.v, b.v)}; }
INSTEP_INLINE F32 fma(F32 a, F32 b, F32 c) { return {_mm512_fmadd_ps(a.v, b.v, c.v)}; }
INSTEP_INLINE F32 max(F32 a, F32 b) { return {_mm512_max_ps(a.v, b.v)}; }
INSTEP_INLINE F32 min(F32 a, F32 b) { return {_mm512_min_ps(a.v, b.v)}; }
INSTEP_INLINE F32 shift_to_exponent(F32 a) {
  return {_mm512_castsi512_ps(_mm512_slli_epi32(_mm512_castps_si512(a.v), 23))};
}

INSTEP_INLINE F32 to_floats(I32 a) { return {_mm512_cvtepi32_ps(a.v)}; }
INSTEP_INLINE void store(int8_t* p, F32 a) {
  _mm_storeu_si128((__m128i*)p, _mm512_cvtepi32_epi8(_mm512_cvtps_epi32(a.v)));
}

INSTEP_INLINE void store(int16_t* p, F32 a) {
  _mm256_storeu_si256((__m256i*)p, _mm512_cvtepi32_epi16(_mm512_cvtps_epi32(a.v)));
}

}  // namespace instep::INSTEP_ISA
