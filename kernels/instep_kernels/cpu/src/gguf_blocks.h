// Quantised blocks, GGUF's and those of integer groups, each read into one column of a strip with
// no bit lost.
#pragma once

#include <cstring>
#include <initializer_list>

#include "strips.h"

namespace instep {

// Stores `code_at(k)` for each of a block's inputs.
template <class Block, class CodeAt>
void put_codes(Block& block, int column, const CodeAt& code_at) {
  uint8_t bytes[kBlock];
  for (int k = 0; k < kBlock; ++k) bytes[k] = uint8_t(code_at(k));
  uint32_t quads[kQuads], planes[Block::kBits] = {};
  std::memcpy(quads, bytes, sizeof quads);
#pragma GCC unroll 24
  for (int i = 0; i < 3 * kQuads; ++i) {
    const Piece piece = piece_of(Block::kBits, i / 3, i % 3);
    planes[piece.plane] |= (quads[i / 3] & piece.mask * 0x01010101u) << piece.shift;
  }
  for (int i = 0; i < Block::kBits; ++i) block.plane(i)[column] = planes[i];
}

// Sixteen bytes of nibbles, the first 16 inputs in the low ones. Fifth bits come before them.
template <int Bits>
void put_nibbles(Codes<Bits>& codes, int column, const uint8_t* bytes) {
  uint32_t fifths = 0;
  if constexpr (Bits == 5) std::memcpy(&fifths, bytes, sizeof fifths);
  const uint8_t* nibbles = bytes + 4 * (Bits - 4);
  uint8_t whole[kBlock];
  for (int k = 0; k < 16; ++k) {
    whole[k] = nibbles[k] & 15;
    whole[k + 16] = nibbles[k] >> 4;
  }
  put_codes(codes, column, [&](int k) { return whole[k] | (fifths & 1u << k ? 16 : 0); });
}

template <class Strip>
struct GgufBlock;

template <int Bits>
struct GgufBlock<CenteredStrip<Bits>> {
  Half scale;
  uint8_t codes[4 * Bits];

  void put(CenteredStrip<Bits>& strip, int column) const {
    strip.scales[column] = scale;
    if constexpr (Bits == 8) {
      put_codes(strip.blocks[0], column, [&](int k) { return codes[k] ^ 128; });
    } else {
      put_nibbles(strip.blocks[0], column, codes);
    }
  }
};

template <int Bits>
struct GgufBlock<OffsetStrip<Bits>> {
  Half scale, min;
  uint8_t codes[4 * Bits];

  void put(OffsetStrip<Bits>& strip, int column) const {
    strip.scales[column] = scale;
    strip.mins[column] = min;
    put_nibbles(strip.blocks[0], column, codes);
  }
};

template <int Bits>
struct GgufBlock<LongOffsetStrip<Bits>> {
  Half scale, negated_min;
  // Six bits each. The first four blocks' lie in the low bits of `scales` and `mins`. The last
  // four have their top two bits above those, and their low four in `rest`.
  uint8_t scales[4], mins[4], rest[4];
  uint8_t codes[32 * Bits];  // Fifth bits, if any, then the nibbles of two blocks at a time.

  void put(LongOffsetStrip<Bits>& strip, int column) const {
    strip.scales[column] = scale;
    strip.mins[column] = {uint16_t(negated_min.bits ^ 0x8000)};
    for (int i = 0; i < 4; ++i) {
      strip.blocks[i].scale_multiples[0][column] = scales[i] & 63;
      strip.blocks[i].min_multiples[0][column] = mins[i] & 63;
      strip.blocks[i + 4].scale_multiples[0][column] = scales[i] >> 6 << 4 | (rest[i] & 15);
      strip.blocks[i + 4].min_multiples[0][column] = mins[i] >> 6 << 4 | rest[i] >> 4;
    }
#pragma GCC unroll 8
    for (int block = 0; block < 8; ++block) {
      const uint8_t* nibbles = codes + kBlock * (Bits - 4 + block / 2);
      put_codes(strip.blocks[block], column, [&](int k) {
        const int fifth = Bits == 5 ? codes[k] >> block & 1 : 0;
        return (nibbles[k] >> block % 2 * 4 & 15) | fifth << 4;
      });
    }
  }
};

template <>
struct GgufBlock<LongCenteredStrip> {
  uint8_t nibbles[2][2][kBlock], top_bits[2][kBlock];  // Each for four blocks, twice.
  int8_t multiples[16];
  Half scale;

  void put(LongCenteredStrip& strip, int column) const {
    strip.scales[column] = scale;
    for (int i = 0; i < 16; ++i) strip.blocks[i / 2].scale_multiples[i % 2][column] = multiples[i];
#pragma GCC unroll 8
    for (int block = 0; block < 8; ++block) {
      const int half = block / 4, i = block % 4;
      put_codes(strip.blocks[block], column, [&](int k) {
        return (nibbles[half][i % 2][k] >> i / 2 * 4 & 15) | (top_bits[half][k] >> 2 * i & 3) << 4;
      });
    }
  }
};

// Q2_K's and Q3_K's low bits: each 32 bytes hold four blocks.
inline int two_bits(const uint8_t (&codes)[2][kBlock], int block, int k) {
  return codes[block / 4][k] >> block % 4 * 2 & 3;
}

template <>
struct GgufBlock<LongOffsetStrip<2>> {
  uint8_t multiples[8][2];  // A scale's in the low bits, and a min's above them.
  uint8_t codes[2][kBlock];
  Half scale, negated_min;

  void put(LongOffsetStrip<2>& strip, int column) const {
    strip.scales[column] = scale;
    strip.mins[column] = {uint16_t(negated_min.bits ^ 0x8000)};
#pragma GCC unroll 8
    for (int i = 0; i < 8; ++i) {
      auto& block = strip.blocks[i];
      for (int half : {0, 1}) block.scale_multiples[half][column] = multiples[i][half] & 15;
      block.min_multiples[0][column] = (multiples[i][0] >> 4) - (multiples[i][1] >> 4);
      block.min_multiples[1][column] = multiples[i][1] >> 4;
      put_codes(block, column, [&](int k) { return two_bits(codes, i, k); });
    }
  }
};

template <>
struct GgufBlock<Q3Strip> {
  uint8_t top_bits[kBlock], codes[2][kBlock];
  uint8_t low_multiples[8], high_multiples[4];  // Four bits and two of each, which count from 32.
  Half scale;

  void put(Q3Strip& strip, int column) const {
    strip.scales[column] = scale;
    for (int i = 0; i < 16; ++i) {
      const int low = low_multiples[i % 8] >> i / 8 * 4 & 15;
      const int high = high_multiples[i % 4] >> i / 4 * 2 & 3;
      strip.blocks[i / 2].scale_multiples[i % 2][column] = (high << 4 | low) - 32;
    }
#pragma GCC unroll 8
    for (int i = 0; i < 8; ++i) {
      put_codes(strip.blocks[i], column,
                [&](int k) { return two_bits(codes, i, k) | (top_bits[k] >> i & 1) << 2; });
    }
  }
};

template <>
struct GgufBlock<Iq4Strip> {
  Half scale;
  uint8_t codes[16];

  void put(Iq4Strip& strip, int column) const {
    strip.scales[column] = scale;
    put_nibbles(strip.blocks[0], column, codes);
  }
};

template <>
struct GgufBlock<LongIq4Strip> {
  Half scale;
  uint8_t high_multiples[2], low_multiples[4];  // Two bits and four of each, which count from 32.
  uint8_t codes[8][16];

  void put(LongIq4Strip& strip, int column) const {
    strip.scales[column] = scale;
    for (int i = 0; i < 8; ++i) {
      const int low = low_multiples[i / 2] >> i % 2 * 4 & 15;
      const int high = high_multiples[i / 4] >> i % 4 * 2 & 3;
      strip.multiples[i][column] = (high << 4 | low) - 32;
      put_nibbles(strip.blocks[i], column, codes[i]);
    }
  }
};

template <>
struct GgufBlock<Mxfp4Strip> {
  uint8_t exponent, codes[16];

  void put(Mxfp4Strip& strip, int column) const {
    // 2^(exponent - 128), of which the two smallest are subnormal.
    strip.scales[column] = {uint16_t(exponent < 2 ? 0x20 << exponent : (exponent - 1) << 7)};
    put_nibbles(strip.blocks[0], column, codes);
  }
};

template <>
struct GgufBlock<Nvfp4Strip> {
  uint8_t scales[2][2], codes[2][2][8];

  void put(Nvfp4Strip& strip, int column) const {
    for (int i = 0; i < 2; ++i) {
      for (int half = 0; half < 2; ++half) {
        // Unsigned E4M3, whose fields fit into those of a float16 2^8 times smaller. NaN is zero.
        const int bits = scales[i][half] == 0x7f ? 0 : scales[i][half] & 0x7f;
        strip.scales[i][half][column] = to_half(to_float(Half{uint16_t(bits << 7)}) * 128);
      }
      put_codes(strip.blocks[i], column,
                [&](int k) { return codes[i][k / 16][k % 8] >> k / 8 % 2 * 4 & 15; });
    }
  }
};

// The size of what fills one column of a strip.
template <class Strip>
size_t source_bytes(int group) {
  if constexpr (Strip::kCutShort) {
    return sizeof(float) + Strip::kHasZeroPoints * sizeof(Half) + group * Strip::kBits / 8;
  } else {
    return sizeof(GgufBlock<Strip>);
  }
}

// An integer group is its scale, its zero point if it has one, and its codes.
template <class Strip>
void put_source(Strip& strip, int column, const uint8_t* bytes, int group) {
  if constexpr (Strip::kCutShort) {
    std::memcpy(&strip.scales[column], bytes, sizeof(float));
    bytes += sizeof(float);
    if constexpr (Strip::kHasZeroPoints) {
      Half zero;
      std::memcpy(&zero, bytes, sizeof zero);
      strip.offsets[column] = to_half(Strip::kZero - to_float(zero));
      bytes += sizeof zero;
    }
    for (int i = 0; i < group / kBlock; ++i, bytes += 4 * Strip::kBits) {
      if constexpr (Strip::kBits == 4) {
        put_nibbles(strip.blocks[i], column, bytes);
      } else {
        put_codes(strip.blocks[i], column, [&](int k) { return bytes[k]; });
      }
    }
  } else {
    GgufBlock<Strip> block;
    std::memcpy(&block, bytes, sizeof block);
    block.put(strip, column);
  }
}

}  // namespace instep
