// The vector types on AVX2, two registers each. portable.h says what each primitive means.
#pragma once

#include <immintrin.h>

namespace instep::INSTEP_ISA {

constexpr int kRegisterVectors = 6;

struct F32 {
  __m256 lo, hi;
};
struct I32 {
  __m256i lo, hi;
};

INSTEP_INLINE __m128i load_128(const void* p) { return _mm_loadu_si128((const __m128i*)p); }
INSTEP_INLINE __m256i load_256(const void* p) { return _mm256_loadu_si256((const __m256i*)p); }

INSTEP_INLINE F32 splat(float x) { return {_mm256_set1_ps(x), _mm256_set1_ps(x)}; }
INSTEP_INLINE F32 load(const float* p) { return {_mm256_loadu_ps(p), _mm256_loadu_ps(p + 8)}; }
INSTEP_INLINE F32 load(const Half* p) {
  return {_mm256_cvtph_ps(load_128(p)), _mm256_cvtph_ps(load_128(p + 8))};
}
INSTEP_INLINE F32 load(const BFloat* p) {
  const auto widen = [](const BFloat* eight) {
    return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(load_128(eight)), 16));
  };
  return {widen(p), widen(p + 8)};
}
INSTEP_INLINE void store(float* p, F32 a) {
  _mm256_storeu_ps(p, a.lo);
  _mm256_storeu_ps(p + 8, a.hi);
}
INSTEP_INLINE void store(Half* p, F32 a) {
  _mm_storeu_si128((__m128i*)p, _mm256_cvtps_ph(a.lo, _MM_FROUND_TO_NEAREST_INT));
  _mm_storeu_si128((__m128i*)(p + 8), _mm256_cvtps_ph(a.hi, _MM_FROUND_TO_NEAREST_INT));
}

#define INSTEP_BOTH(op) \
  return { op(a.lo, b.lo), op(a.hi, b.hi) }
INSTEP_INLINE F32 operator+(F32 a, F32 b) { INSTEP_BOTH(_mm256_add_ps); }
INSTEP_INLINE F32 operator-(F32 a, F32 b) { INSTEP_BOTH(_mm256_sub_ps); }
INSTEP_INLINE F32 operator*(F32 a, F32 b) { INSTEP_BOTH(_mm256_mul_ps); }
INSTEP_INLINE F32 operator/(F32 a, F32 b) { INSTEP_BOTH(_mm256_div_ps); }
INSTEP_INLINE F32 max(F32 a, F32 b) { INSTEP_BOTH(_mm256_max_ps); }
INSTEP_INLINE F32 min(F32 a, F32 b) { INSTEP_BOTH(_mm256_min_ps); }
INSTEP_INLINE F32 fma(F32 a, F32 b, F32 c) {
  return {_mm256_fmadd_ps(a.lo, b.lo, c.lo), _mm256_fmadd_ps(a.hi, b.hi, c.hi)};
}
INSTEP_INLINE F32 shift_to_exponent(F32 a) {
  const auto shift = [](__m256 x) {
    return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_castps_si256(x), 23));
  };
  return {shift(a.lo), shift(a.hi)};
}

INSTEP_INLINE F32 to_floats(I32 a) { return {_mm256_cvtepi32_ps(a.lo), _mm256_cvtepi32_ps(a.hi)}; }
INSTEP_INLINE __m256i to_words(F32 a) {
  // Packing works within 128-bit halves, so the middle quarters come out swapped.
  return _mm256_permute4x64_epi64(
      _mm256_packs_epi32(_mm256_cvtps_epi32(a.lo), _mm256_cvtps_epi32(a.hi)), 0xd8);
}
INSTEP_INLINE void store(int16_t* p, F32 a) { _mm256_storeu_si256((__m256i*)p, to_words(a)); }
INSTEP_INLINE void store(int8_t* p, F32 a) {
  const __m256i words = to_words(a);
  _mm_storeu_si128((__m128i*)p, _mm_packs_epi16(_mm256_castsi256_si128(words),
                                                _mm256_extracti128_si256(words, 1)));
}

}  // namespace instep::INSTEP_ISA
