// Integer dot products in plain C++. This file defines what each primitive means.
#pragma once

namespace instep::INSTEP_ISA {

// The tallest tile of a quantised matmul, and how many vectors of integer sums fit in registers.
constexpr int kDotRows = 2, kDotVectors = 2;
// For 8-bit weights, which need no unpacking: the fastest tile's rows, and the sums that fit.
constexpr int kByteRows = 2, kByteVectors = 2;

// Four consecutive codes for each of 16 columns.
struct Quads {
  uint32_t lane[kLanes];
};

// A block of activations in [-127, 127], in whatever forms the instruction set multiplies.
struct Factors {
  int8_t values[kBlock];
};

// Derives the other forms from `values`, which add up to `sum`. Returns the number from which a
// whole block of `dot_bytes` must start to give the product with each code less 128.
inline int32_t prepare(Factors&, int32_t sum) { return -128 * sum; }

inline F32 load(const int8_t* p) { INSTEP_LANES(float(p[i])); }
inline I32 splat_integer(int32_t x) {
  I32 out;
  for (int32_t& lane : out.lane) lane = x;
  return out;
}

inline Quads load_quads(const uint32_t* p) {
  Quads out;
  std::memcpy(out.lane, p, sizeof out);
  return out;
}
// `(byte >> Shift) & Mask` for every byte.
template <int Shift, int Mask>
Quads bit_field(Quads a) {
  for (uint32_t& lane : a.lane) lane = lane >> Shift & Mask * 0x01010101u;
  return a;
}
inline Quads operator|(Quads a, Quads b) {
  for (int i = 0; i < kLanes; ++i) a.lane[i] |= b.lane[i];
  return a;
}
// The level of every byte, which is below 16.
__attribute__((noinline)) inline Quads look_up(Quads codes, const Levels& levels) {
  uint8_t* bytes = reinterpret_cast<uint8_t*>(codes.lane);
  for (size_t i = 0; i < sizeof codes; ++i) bytes[i] = levels.of[bytes[i]];
  return codes;
}

// A run adds up products of codes below 128, less a center. It may work in 16 bits, so a code's
// largest distance from the center, times the number of quads, must not pass 128.
using Run = I32;
// What to splat to start a run over `count` (16 or 32) values that add up to `sum`.
inline int32_t run_start(int center, const int8_t* /*values*/, int /*count*/, int32_t sum) {
  return -center * sum;
}
// Adds, for each column, the dot product of its four codes with one quad of activations.
__attribute__((noinline)) inline Run dot(Run run, const Quads& codes, const Factors& x, int quad) {
  for (int k = 0; k < 4; ++k) {
    const int16_t value = x.values[4 * quad + k];
    for (int i = 0; i < kLanes; ++i) run.lane[i] += int16_t((codes.lane[i] >> 8 * k & 255) * value);
  }
  return run;
}

// The same for codes of eight bits, up to the constant that `prepare` returns.
inline I32 dot_bytes(I32 sum, const Quads& codes, const Factors& x, int quad) {
  return dot(sum, codes, x, quad);
}

// Two consecutive 16-bit codes for each of 16 columns.
struct Pairs {
  int16_t lane[kLanes][2];
};

inline Pairs load_pairs(const int16_t* p) {
  Pairs out;
  std::memcpy(out.lane, p, sizeof out);
  return out;
}
// Adds, for each column, the dot product of its two codes with two factors. Sums wrap around.
__attribute__((noinline)) inline I32 dot_pairs(I32 sum, const Pairs& codes, const int16_t* two) {
  for (int i = 0; i < kLanes; ++i) {
    sum.lane[i] = int32_t(uint32_t(sum.lane[i]) + uint32_t(codes.lane[i][0] * two[0]) +
                          uint32_t(codes.lane[i][1] * two[1]));
  }
  return sum;
}

}  // namespace instep::INSTEP_ISA
