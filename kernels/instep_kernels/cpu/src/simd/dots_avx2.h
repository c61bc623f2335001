// Integer dot products on AVX2. dots_portable.h says what each primitive means.
#pragma once

namespace instep::INSTEP_ISA {

constexpr int kDotRows = 6, kDotVectors = 4;
// `dot_bytes` broadcasts twice for each row, so a wide tile beats a tall one.
constexpr int kByteRows = 3, kByteVectors = 6;

struct Quads {
  __m256i lo, hi;
};

// Two products of whole bytes can saturate 16 bits, unless one side is a magnitude of at most 127
// and the other is signed. So `dot_bytes` moves each activation's sign to the weight, with one
// exclusive or that also removes the code's 128. A flipped weight is -w - 1, not -w, and the
// starting sum makes up the difference.
struct Factors {
  int8_t values[kBlock], magnitudes[kBlock], flips[kBlock];
};

INSTEP_INLINE int32_t prepare(Factors& x, int32_t sum) {
  int32_t magnitudes = 0;
  for (int k = 0; k < kBlock; ++k) {
    x.magnitudes[k] = int8_t(x.values[k] < 0 ? -x.values[k] : x.values[k]);
    x.flips[k] = x.values[k] < 0 ? 127 : -128;
    magnitudes += x.magnitudes[k];
  }
  return (magnitudes - sum) / 2;
}

INSTEP_INLINE F32 load(const int8_t* p) {
  const auto widen = [](const int8_t* eight) {
    return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i*)eight)));
  };
  return {widen(p), widen(p + 8)};
}
INSTEP_INLINE I32 splat_integer(int32_t x) { return {_mm256_set1_epi32(x), _mm256_set1_epi32(x)}; }

INSTEP_INLINE Quads load_quads(const uint32_t* p) { return {load_256(p), load_256(p + 8)}; }
template <int Shift, int Mask>
INSTEP_INLINE Quads bit_field(Quads a) {
  const __m256i mask = _mm256_set1_epi32(Mask * 0x01010101u);
  return {_mm256_and_si256(_mm256_srli_epi32(a.lo, Shift), mask),
          _mm256_and_si256(_mm256_srli_epi32(a.hi, Shift), mask)};
}
INSTEP_INLINE Quads operator|(Quads a, Quads b) { INSTEP_BOTH(_mm256_or_si256); }
INSTEP_INLINE Quads look_up(Quads codes, const Levels& levels) {
  const __m256i table = _mm256_broadcastsi128_si256(load_128(levels.of));
  return {_mm256_shuffle_epi8(table, codes.lo), _mm256_shuffle_epi8(table, codes.hi)};
}

// Or GCC regroups the additions of a block, and spills every product.
INSTEP_INLINE __m256i in_order(__m256i sum) {
  asm volatile("" : "+x"(sum));
  return sum;
}
INSTEP_INLINE __m256i add_pairs(__m256i sum, __m256i pairs) {
  return in_order(_mm256_add_epi32(sum, _mm256_madd_epi16(pairs, _mm256_set1_epi16(1))));
}

// Two 16-bit sums for each column. They may wrap on the way, as long as they end within range.
struct Run {
  I32 pairs;
};
INSTEP_INLINE int32_t run_start(int center, const int8_t* values, int count, int32_t) {
  const auto pairs = [](const int8_t* p) {
    return _mm_maddubs_epi16(_mm_set1_epi8(1), load_128(p));
  };
  __m128i sums = count == 16 ? pairs(values) : _mm_add_epi16(pairs(values), pairs(values + 16));
  sums = _mm_add_epi16(sums, _mm_srli_si128(sums, 8));
  sums = _mm_add_epi16(sums, _mm_srli_si128(sums, 4));
  return _mm_cvtsi128_si32(_mm_mullo_epi16(sums, _mm_set1_epi16(int16_t(-center))));
}
INSTEP_INLINE Run dot(Run run, Quads codes, const Factors& x, int quad) {
  const __m256i four = _mm256_set1_epi32(load_four(x.values + 4 * quad));
  return {{in_order(_mm256_add_epi16(run.pairs.lo, _mm256_maddubs_epi16(codes.lo, four))),
           in_order(_mm256_add_epi16(run.pairs.hi, _mm256_maddubs_epi16(codes.hi, four)))}};
}
INSTEP_INLINE F32 to_floats(Run run) {
  const __m256i zero = _mm256_setzero_si256();
  return to_floats(I32{add_pairs(zero, run.pairs.lo), add_pairs(zero, run.pairs.hi)});
}

INSTEP_INLINE I32 dot_bytes(I32 sum, Quads codes, const Factors& x, int quad) {
  const __m256i magnitudes = _mm256_set1_epi32(load_four(x.magnitudes + 4 * quad));
  const __m256i flips = _mm256_set1_epi32(load_four(x.flips + 4 * quad));
  return {add_pairs(sum.lo, _mm256_maddubs_epi16(magnitudes, _mm256_xor_si256(codes.lo, flips))),
          add_pairs(sum.hi, _mm256_maddubs_epi16(magnitudes, _mm256_xor_si256(codes.hi, flips)))};
}

struct Pairs {
  __m256i lo, hi;
};
INSTEP_INLINE Pairs load_pairs(const int16_t* p) { return {load_256(p), load_256(p + kLanes)}; }
INSTEP_INLINE I32 dot_pairs(I32 sum, Pairs codes, const int16_t* two) {
  const __m256i factors = _mm256_set1_epi32(load_four(two));
  // With the intrinsic, GCC copies every sum back to its register in each turn of a loop.
  asm volatile("vpaddd %1, %0, %0" : "+x"(sum.lo) : "x"(_mm256_madd_epi16(codes.lo, factors)));
  asm volatile("vpaddd %1, %0, %0" : "+x"(sum.hi) : "x"(_mm256_madd_epi16(codes.hi, factors)));
  return sum;
}

}  // namespace instep::INSTEP_ISA
