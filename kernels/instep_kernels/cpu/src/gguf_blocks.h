// GGUF's quantised blocks, each read into one column of a strip with no bit lost.
#pragma once

#include <cstring>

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
      strip.blocks[i].min_multiples[column] = mins[i] & 63;
      strip.blocks[i + 4].scale_multiples[0][column] = scales[i] >> 6 << 4 | (rest[i] & 15);
      strip.blocks[i + 4].min_multiples[column] = mins[i] >> 6 << 4 | rest[i] >> 4;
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

}  // namespace instep
