// A block of a panel with whole bytes for codes and floats for scales, for many rows to reuse.
#pragma once

#include "buffer.h"
#include "kernels/strip_reading.h"
#include "weights.h"

namespace instep::INSTEP_ISA {

// It holds what `load_codes` and `load_scales` give for `Packed`, so a matmul's bits are the same.
template <class Packed>
struct alignas(kCacheLine) UnpackedStrip : StripBase<Packed::kDotBits> {
  static constexpr int kZero = Packed::kZero, kScalesPerBlock = Packed::kScalesPerBlock;
  static constexpr int kMinsPerBlock = Packed::kMinsPerBlock;
  static constexpr bool kHasZeroPoints = Packed::kHasZeroPoints;
  Codes<8> blocks[1];
  // For each group, its scales and then any mins.
  float factors[kScalesPerBlock][1 + kAddsMins<Packed>][kPanel];

  template <int Quad = 0>
  INSTEP_INLINE void unpack(const Packed& strip, int block, int column) {
    const Quads codes = load_codes<Quad>(strip, block, column);
    std::memcpy(blocks[0].planes[Quad] + column, &codes, sizeof codes);
    if constexpr (Quad < kScalesPerBlock) {
      F32 scales, mins;
      load_scales<Quad>(strip, block, column, scales, mins);
      store(factors[Quad][0] + column, scales);
      if constexpr (kAddsMins<Packed>) store(factors[Quad][1] + column, mins);
    }
    if constexpr (Quad + 1 < kQuads) unpack<Quad + 1>(strip, block, column);
  }
};

template <int Group, class Packed>
INSTEP_INLINE void load_scales(const UnpackedStrip<Packed>& strip, int /*block*/, int column,
                               F32& scales, F32& mins) {
  scales = load(strip.factors[Group][0] + column);
  if constexpr (kAddsMins<Packed>) mins = load(strip.factors[Group][1] + column);
}

// Into the thread's scratch memory.
template <class Packed>
const uint8_t* unpack_panel(const Weight& weight, int panel) {
  const int blocks = ceil_div(weight.inputs, kBlock);
  const auto* strips = reinterpret_cast<const Packed*>(weight.data + panel * weight.panel_bytes());
  auto* unpacked = task_scratch().reserve<UnpackedStrip<Packed>>(blocks);
  for (int block = 0; block < blocks; ++block) {
    for (int column = 0; column < kPanel; column += kLanes) {
      unpacked[block].unpack(strips[block / Packed::kBlocks], block % Packed::kBlocks, column);
    }
  }
  return reinterpret_cast<const uint8_t*>(unpacked);
}

}  // namespace instep::INSTEP_ISA
