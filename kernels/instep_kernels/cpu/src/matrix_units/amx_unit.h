// The quantised matmul on AMX's tiles. `Tiles` has a function for each instruction: the real ones
// in amx.cpp, and plain C++ in scalar_amx.cpp.
#pragma once

#include "matrix_units/chunks.h"
#include "matrix_units/tile_config.h"

namespace instep::INSTEP_ISA {
namespace {

// The first register of each kind. Tile registers are not renamed, so products take turns with
// four for their sums, and two for each factor.
constexpr int kDotTiles = 0, kRowTiles = 4, kCodeTiles = 6;
constexpr int kTurns = 4;

// 16 rows of `depth` activations, times `depth / 4` rows of four codes for each of 16 columns.
constexpr TileConfig config_for(int depth) {
  TileConfig config{};
  config.palette = 1;
  for (int tile = 0; tile < 8; ++tile) {
    config.rows[tile] = tile < kCodeTiles ? kTileRows : depth / 4;
    config.row_bytes[tile] = tile >= kRowTiles && tile < kCodeTiles ? depth : 4 * kLanes;
  }
  return config;
}
constexpr TileConfig kWholeBlocks = config_for(kBlock), kHalfBlocks = config_for(kBlock / 2);

using Dots = I32[kTileRows];

// Computes a chunk's integer sums by tile of rows, then by vector of columns, then by term. It
// runs ahead of the float step, so that the tile unit and the vector units work at the same time.
template <class Tiles>
class TilePipeline {
 public:
  // `ring` has room for `kTurns` products.
  INSTEP_INLINE TilePipeline(const Chunk& chunk, Dots* ring)
      : chunk_(chunk), ring_(ring), halved_(chunk.halved) {
    start_pass();
#pragma GCC unroll 1
    while (step_ < kTurns) advance();
  }

  // Valid until the next call.
  INSTEP_INLINE const Dots& next() {
    const Dots& dots = ring_[step_ % kTurns];
    advance();
    return dots;
  }

 private:
  // Starts product n, and stores product n - 2. The caller reads product n - 4.
  INSTEP_INLINE void advance() {
    switch (step_ % kTurns) {
      case 0:
        return take_turn<0>();
      case 1:
        return take_turn<1>();
      case 2:
        return take_turn<2>();
      default:
        return take_turn<3>();
    }
  }

  template <int Turn>
  INSTEP_INLINE void take_turn() {
    constexpr int kRows = kRowTiles + Turn % 2, kCodes = kCodeTiles + Turn % 2;
    constexpr int kFinished = (Turn + 2) % kTurns;
    if (terms_left_ > 0) {
      Tiles::template load<kRows>(values_, kBlock);
      Tiles::template load<kCodes>(codes_, sizeof(Quads));
      Tiles::template zero<kDotTiles + Turn>();
      Tiles::template multiply<kDotTiles + Turn, kRows, kCodes>();
      codes_ += sizeof(Term);
      // Halves come in pairs, so even turns have the first.
      constexpr int kHalfStep = Turn % 2 ? sizeof(RowTile) - kBlock / 2 : kBlock / 2;
      values_ += halved_ ? kHalfStep : sizeof(RowTile);
      if (--terms_left_ == 0) [[unlikely]]
        start_pass();
    }
    // At either end this stores a tile that nobody reads.
    Tiles::template store<kDotTiles + kFinished>(ring_[kFinished], sizeof(I32));
    ++step_;
  }

  // A pass takes one tile of rows and one vector of columns through all of the terms.
  INSTEP_INLINE void start_pass() {
    if (passes_ == chunk_.tiles * kPanelVectors) return;
    values_ = reinterpret_cast<const int8_t*>(chunk_.rows(passes_ / kPanelVectors));
    codes_ = reinterpret_cast<const int8_t*>(chunk_.terms) +
             passes_ % kPanelVectors * sizeof(Term::codes[0]);
    terms_left_ = chunk_.count;
    ++passes_;
  }
  static_assert(offsetof(RowTile, values) == 0 && offsetof(Term, codes) == 0);

  const Chunk& chunk_;
  Dots* const ring_;
  const bool halved_;
  const int8_t *values_ = nullptr, *codes_ = nullptr;
  unsigned step_ = 0;
  int passes_ = 0, terms_left_ = 0;
};

template <class Tiles>
struct AmxUnit {
  // A quad of 16 columns is already a row of a tile.
  static INSTEP_INLINE void put_codes(const SignedQuads& first, const SignedQuads& second,
                                      int8_t* out) {
    std::memcpy(out, &first, sizeof first);
    std::memcpy(out + sizeof first, &second, sizeof second);
  }

  static void configure(int wanted, int& depth) {
    if (depth != wanted) Tiles::configure(wanted == kBlock ? kWholeBlocks : kHalfBlocks);
    depth = wanted;
  }

  template <bool AddsMins>
  __attribute__((noinline)) static ReadAhead multiply(const Chunk& chunk, ReadAhead ahead) {
    alignas(kCacheLine) Dots ring[kTurns];
    TilePipeline<Tiles> pipeline(chunk, ring);
    const Term* terms = chunk.terms;
    const int count = chunk.count;
    const bool halved = chunk.halved;
    for (int tile = 0; tile < chunk.tiles; ++tile) {
      chunk.begin(tile);
      const RowTile* rows = chunk.rows(tile);
#pragma GCC unroll 1
      for (int column = 0; column < kPanel; column += kLanes) {
        float* kept = chunk.sums[tile * kTileRows] + column;
        F32 sums[kTileRows];
        INSTEP_UNROLL
        for (int r = 0; r < kTileRows; ++r) {
          sums[r] = chunk.first_block == 0 ? splat(0) : load(kept + r * kPanel);
        }
#pragma GCC unroll 1
        for (int term = 0; term < count; ++term) {
          ahead.advance();
          const Dots& dots = pipeline.next();
          const FloatStep<AddsMins> add(terms, rows, halved, term, column);
          INSTEP_UNROLL
          for (int r = 0; r < kTileRows; ++r) sums[r] = add(r, dots[r], sums[r]);
        }
        INSTEP_UNROLL
        for (int r = 0; r < kTileRows; ++r) store(kept + r * kPanel, sums[r]);
      }
      chunk.end(tile);
    }
    return ahead;
  }
};

template <class Tiles>
constexpr MatrixUnit amx_unit(const char* name) {
  // On Emerald Rapids, AVX-512 alone is faster up to 32 rows.
  constexpr int kFewestRows = 64;
  return {name,          Isa::INSTEP_ISA, kFewestRows, false, multiply_chunks<AmxUnit<Tiles>>,
          Tiles::release};
}

}  // namespace
}  // namespace instep::INSTEP_ISA
