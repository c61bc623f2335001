// Exact integer dot products, a column in each lane: of weights' codes with 8-bit activations, and
// of 16-bit codes for attention.
#pragma once

#include "simd/simd.h"
#include "strips.h"

namespace instep::INSTEP_ISA {

INSTEP_INLINE int32_t load_four(const void* bytes) {
  int32_t word;
  std::memcpy(&word, bytes, sizeof word);
  return word;
}

}  // namespace instep::INSTEP_ISA

#if defined(INSTEP_ISA_AVX512)
#include "simd/dots_avx512.h"
#elif defined(INSTEP_ISA_AVX2)
#include "simd/dots_avx2.h"
#elif defined(INSTEP_ISA_NEON) || defined(INSTEP_ISA_NEON_DOT)
#include "simd/dots_neon.h"
#else
#include "simd/dots_portable.h"
#endif
