// Reads a strip's codes and scales, for 16 columns at a time.
#pragma once

#include "simd/dots.h"

namespace instep::INSTEP_ISA {

// What is taken from each code before it is multiplied. Five bits fit a run only if they count
// from their middle, and then the min moves with them.
template <class Strip>
constexpr int kCenterOf = Strip::kDotBits == 5 ? 16 : Strip::kZero;

// Whether a product has a second term: a min times the total of the activations.
template <class Strip>
constexpr bool kAddsMins = Strip::kMinsPerBlock > 0 || Strip::kHasZeroPoints;

template <int Quad, int Index = 0, class Block>
INSTEP_INLINE Quads join_pieces(const Block& block, int column) {
  constexpr Piece kPiece = piece_of(Block::kBits, Quad, Index);
  const Quads piece =
      bit_field<kPiece.shift, kPiece.mask>(load_quads(block.plane(kPiece.plane) + column));
  if constexpr (Index < 2 && piece_of(Block::kBits, Quad, (Index + 1) % 3).mask != 0) {
    return piece | join_pieces<Quad, Index + 1>(block, column);
  } else {
    return piece;
  }
}

template <int Quad, class Strip>
INSTEP_INLINE Quads load_codes(const Strip& strip, int block, int column) {
  Quads codes = join_pieces<Quad>(strip.blocks[block], column);
  if constexpr (Strip::kHasLevels) codes = look_up(codes, Strip::kLevels);
  return codes;
}

// Of one of a block's `kScalesPerBlock` groups. `mins` is set only if `kAddsMins`.
template <int Group, class Strip>
INSTEP_INLINE void load_scales(const Strip& strip, int block, int column, F32& scales, F32& mins) {
  constexpr bool kHasMins = Strip::kMinsPerBlock > 0;
  scales = load(Strip::scales_of(strip, block, Group) + column);
  if constexpr (kHasMins) mins = load(strip.mins + column);
  if constexpr (Strip::kHasMultiples) {
    scales = scales * load(Strip::multiples_of(strip, block, Group) + column);
    if constexpr (kHasMins) mins = mins * load(strip.blocks[block].min_multiples[Group] + column);
  }
  if constexpr (Strip::kHasZeroPoints) mins = scales * load(strip.offsets + column);
  if constexpr (kCenterOf<Strip> != Strip::kZero) mins = fma(scales, splat(kCenterOf<Strip>), mins);
}

}  // namespace instep::INSTEP_ISA
