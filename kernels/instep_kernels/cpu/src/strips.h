// How quantised weights lie in a panel. A strip holds 32 or 256 inputs of all 32 columns.
//
// Every weight is `scale * (code - kZero) + min`, with an unsigned code of 4, 5, 6 or 8 bits.
// Members lie in the order in which a matmul reads them, which the CPU's prefetcher can follow.
#pragma once

#include <cstdint>

#include "scalar.h"

namespace instep {

constexpr int kPanel = 32;
constexpr int kBlock = 32;  // Inputs whose activations share one scale.
constexpr int kQuads = kBlock / 4;

// `(plane >> shift) & mask`, in each byte. A code is the union of up to three pieces.
struct Piece {
  int plane, shift, mask;
};

// Most codes lie whole in the low bits of a plane, where one instruction extracts them. The
// others share the bits left over.
static constexpr Piece piece_of(int bits, int quad, int index) {
  constexpr Piece kLastOfFive[3][3] = {{{0, 5, 0x07}, {3, 2, 0x18}, {}},
                                       {{1, 5, 0x07}, {4, 2, 0x18}, {}},
                                       {{2, 5, 0x07}, {3, 4, 0x08}, {4, 3, 0x10}}};
  if (bits == 5 && quad >= 5) return kLastOfFive[quad - 5][index];
  if (bits == 6 && quad % 4 == 3) return {quad / 4 * 3 + index, 6 - 2 * index, 3 << 2 * index};
  if (index > 0) return {};
  if (bits == 4) return {quad / 2, quad % 2 * 4, 0x0f};
  return {bits == 6 ? quad - quad / 4 : quad, 0, (1 << bits) - 1};
}

// For each column, a byte for each of a quad's four consecutive inputs.
using Plane = uint32_t[kPanel];

// One block's codes.
template <int Bits>
struct Codes {
  static constexpr int kBits = Bits;
  Plane planes[Bits];

  Plane& plane(int index) { return planes[index]; }
  const Plane& plane(int index) const { return planes[index]; }
};

// Q4_0, Q5_0 and Q8_0.
template <int Bits>
struct CenteredStrip {
  static constexpr int kBits = Bits, kZero = 1 << (Bits - 1), kBlocks = 1, kScalesPerBlock = 1;
  static constexpr bool kHasMins = false;
  Codes<Bits> blocks[kBlocks];
  Half scales[kPanel];
};

// Q4_1 and Q5_1.
template <int Bits>
struct OffsetStrip {
  static constexpr int kBits = Bits, kZero = 0, kBlocks = 1, kScalesPerBlock = 1;
  static constexpr bool kHasMins = true;
  Codes<Bits> blocks[kBlocks];
  Half scales[kPanel], mins[kPanel];
};

// Q4_K and Q5_K. A block's scale and min are whole multiples of the strip's.
template <int Bits>
struct LongOffsetStrip {
  static constexpr int kBits = Bits, kZero = 0, kBlocks = 8, kScalesPerBlock = 1;
  static constexpr bool kHasMins = true;
  Half scales[kPanel], mins[kPanel];
  struct Block : Codes<Bits> {
    int8_t scale_multiples[kScalesPerBlock][kPanel], min_multiples[kPanel];
  } blocks[kBlocks];
};

// Q6_K, which scales each half of a block.
struct LongCenteredStrip {
  static constexpr int kBits = 6, kZero = 32, kBlocks = 8, kScalesPerBlock = 2;
  static constexpr bool kHasMins = false;
  Half scales[kPanel];
  struct Block {
    static constexpr int kBits = 6;
    Plane first_half[3];
    int8_t scale_multiples[kScalesPerBlock][kPanel];
    Plane second_half[3];

    Plane& plane(int index) { return (index < 3 ? first_half : second_half)[index % 3]; }
    const Plane& plane(int index) const {
      return (index < 3 ? first_half : second_half)[index % 3];
    }
  } blocks[kBlocks];
};

}  // namespace instep
