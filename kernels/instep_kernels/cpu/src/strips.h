// How quantised weights lie in a panel. A strip holds 32 to 256 inputs of all 32 columns.
//
// Every weight is `scale * (code - kZero) + min`, with an unsigned code of 2 to 8 bits, which some
// formats first look up in a table of levels.
// Members lie in the order in which a matmul reads them, which the CPU's prefetcher can follow.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>

#include "scalar.h"

namespace instep {

constexpr int kPanel = 32;
constexpr int kBlock = 32;  // Inputs whose activations share one scale.
constexpr int kQuads = kBlock / 4;

// Of one block. Compared as integers, magnitudes keep their order and NaN is the largest of all.
[[gnu::always_inline]] static inline float largest_magnitude(const float* values) {
  int32_t peak = 0;
#pragma GCC unroll 8  // A block in the narrowest vectors.
  for (int k = 0; k < kBlock; ++k) {
    const int32_t magnitude = std::bit_cast<int32_t>(values[k]) & 0x7fffffff;
    peak = magnitude > peak ? magnitude : peak;
  }
  return std::bit_cast<float>(peak);
}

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
  if (bits == 3 && quad >= 6 && index < 2) {
    return index == 0 ? Piece{quad - 6, 6, 0x03} : Piece{2, quad - 2, 0x04};
  }
  if (index > 0) return {};
  if (bits <= 4) return {quad / (8 / bits), quad % (8 / bits) * bits, (1 << bits) - 1};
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

// What each stored code becomes before it is multiplied.
struct Levels {
  uint8_t of[16];
};

static constexpr Levels plus(int zero, const int8_t (&levels)[16]) {
  Levels table{};
  for (int i = 0; i < 16; ++i) table.of[i] = uint8_t(levels[i] + zero);
  return table;
}

constexpr int8_t kIq4Levels[16] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                   1,    13,   25,  38,  53,  69,  89,  113};
// Doubled, which makes them integers. Their scales are halved.
constexpr int8_t kE2m1Levels[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};

// The constants of a strip, and the usual places of its scales. A strip hides those that differ.
// Its codes are stored in `Bits`, and multiplied as numbers of `DotBits`.
template <int Bits, int DotBits = Bits>
struct StripBase {
  static constexpr int kBits = Bits, kDotBits = DotBits, kZero = 1 << (DotBits - 1);
  static constexpr int kBlocks = 1, kScalesPerBlock = 1, kMinsPerBlock = 0;
  static constexpr bool kHasLevels = DotBits != Bits, kHasMultiples = false;
  static constexpr bool kHasZeroPoints = false;
  // Whether only the first `Weight::group` inputs' blocks are stored.
  static constexpr bool kCutShort = false;

  static const auto* scales_of(const auto& strip, int /*block*/, int /*half*/) {
    return strip.scales;
  }
  static const int8_t* multiples_of(const auto& strip, int block, int half) {
    return strip.blocks[block].scale_multiples[half];
  }
};

// Q4_0, Q5_0 and Q8_0.
template <int Bits>
struct CenteredStrip : StripBase<Bits> {
  Codes<Bits> blocks[1];
  Half scales[kPanel];
};

// Q4_1 and Q5_1.
template <int Bits>
struct OffsetStrip : StripBase<Bits> {
  static constexpr int kZero = 0, kMinsPerBlock = 1;
  Codes<Bits> blocks[1];
  Half scales[kPanel], mins[kPanel];
};

// Q2_K, Q4_K and Q5_K. A block's scale and min are whole multiples of the strip's.
template <int Bits>
struct LongOffsetStrip : StripBase<Bits> {
  static constexpr int kZero = 0, kBlocks = 8, kScalesPerBlock = Bits == 2 ? 2 : 1;
  static constexpr int kMinsPerBlock = kScalesPerBlock;
  static constexpr bool kHasMultiples = true;
  Half scales[kPanel], mins[kPanel];
  struct Block : Codes<Bits> {
    int8_t scale_multiples[kScalesPerBlock][kPanel];
    // The last covers the whole block. Of two, the first is what the first half has beyond that.
    int8_t min_multiples[kMinsPerBlock][kPanel];
  } blocks[kBlocks];
};

// Q6_K, which scales each half of a block.
struct LongCenteredStrip : StripBase<6> {
  static constexpr int kBlocks = 8, kScalesPerBlock = 2;
  static constexpr bool kHasMultiples = true;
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

// Q3_K. Its codes are multiplied as Q6_K's are, so that activations need no further sums.
struct Q3Strip : StripBase<3, 6> {
  static constexpr int kBlocks = 8, kScalesPerBlock = 2;
  static constexpr bool kHasMultiples = true;
  static constexpr Levels kLevels = plus(kZero, {-4, -3, -2, -1, 0, 1, 2, 3});
  Half scales[kPanel];
  struct Block : Codes<3> {
    int8_t scale_multiples[kScalesPerBlock][kPanel];
  } blocks[kBlocks];
};

// IQ4_NL.
struct Iq4Strip : StripBase<4, 8> {
  static constexpr Levels kLevels = plus(kZero, kIq4Levels);
  Codes<4> blocks[1];
  Half scales[kPanel];
};

// IQ4_XS. The multiples lie together, which keeps the planes on whole cache lines.
struct LongIq4Strip : StripBase<4, 8> {
  static constexpr int kBlocks = 8;
  static constexpr bool kHasMultiples = true;
  static constexpr Levels kLevels = plus(kZero, kIq4Levels);
  Half scales[kPanel];
  int8_t multiples[kBlocks][kPanel];
  Codes<4> blocks[kBlocks];

  static const int8_t* multiples_of(const LongIq4Strip& strip, int block, int) {
    return strip.multiples[block];
  }
};

// MXFP4, whose powers of two all fit a bfloat16.
struct Mxfp4Strip : StripBase<4, 5> {
  static constexpr Levels kLevels = plus(kZero, kE2m1Levels);
  Codes<4> blocks[1];
  BFloat scales[kPanel];
};

// NVFP4, whose E4M3 scales all fit a float16.
struct Nvfp4Strip : StripBase<4, 6> {
  static constexpr int kBlocks = 2, kScalesPerBlock = 2;
  static constexpr Levels kLevels = plus(kZero, kE2m1Levels);
  Half scales[kBlocks][kScalesPerBlock][kPanel];
  Codes<4> blocks[kBlocks];

  static const Half* scales_of(const Nvfp4Strip& strip, int block, int half) {
    return strip.scales[block][half];
  }
};

// Integer codes with one scale for a group of 32, 64 or 128 inputs.
template <int Bits>
struct GroupStrip : StripBase<Bits> {
  static constexpr int kBlocks = 4;
  static constexpr bool kCutShort = true;
  float scales[kPanel];
  Codes<Bits> blocks[kBlocks];
};

// The same with a zero point.
template <int Bits>
struct ZeroPointStrip : StripBase<Bits> {
  static constexpr int kBlocks = 4;
  static constexpr bool kCutShort = true, kHasZeroPoints = true;
  float scales[kPanel];
  Half offsets[kPanel];  // Integers that are added to the codes: `kZero` less the zero point.
  Codes<Bits> blocks[kBlocks];
};

// How many blocks a strip has, and how many bytes lie between one strip and the next.
template <class Strip>
static constexpr int strip_blocks(int group) {
  return Strip::kCutShort ? group / kBlock : Strip::kBlocks;
}
template <class Strip>
static constexpr size_t strip_bytes(int group) {
  return sizeof(Strip) - (Strip::kBlocks - strip_blocks<Strip>(group)) * sizeof(Strip::blocks[0]);
}

}  // namespace instep
