// What all matrix units share: a panel is unpacked a chunk at a time, and every tile of rows then
// multiplies that chunk while it is in the nearest cache. Chunks hide the weights' format.
#pragma once

#include <utility>

#include "kernels/strip_reading.h"
#include "kernels/tiles.h"
#include "matrix_units/unit.h"

namespace instep::INSTEP_ISA {
namespace {

// The weights that share their scales: a block of a panel or, in some formats, half of one.
struct alignas(kCacheLine) Term {
  // Signed codes, from their center. The unit decides the order within a vector of columns.
  int8_t codes[kPanelVectors][kBlock * kLanes];
  float scales[kPanel], mins[kPanel];
};

constexpr int kChunkTerms = 16;

struct Chunk {
  const UnitMatmul& matmul;
  const Term* terms;
  float (*sums)[kPanel];  // For every row, over the chunks so far.
  int tiles, blocks;      // Of the whole matmul.
  bool halved;            // Whether a term is half a block.
  int first_block = 0, count = 0;

  INSTEP_INLINE int depth() const { return kBlock >> halved; }
  INSTEP_INLINE const RowTile* rows(int tile) const {
    return matmul.tiles + size_t(tile) * blocks + first_block;
  }
  INSTEP_INLINE int rows_in(int tile) const {
    return std::min(kTileRows, matmul.out.rows - tile * kTileRows);
  }
  INSTEP_INLINE bool is_last() const { return first_block + (count >> halved) == blocks; }

  // These two surround the work on each tile of rows.
  void begin(int tile) const {
    if (is_last()) fetch_places(matmul.out, tile * kTileRows, rows_in(tile), matmul.panel);
  }
  void end(int tile) const {
    if (!is_last()) return;
    float (*own)[kPanel] = sums + tile * kTileRows;
    if (matmul.weight.format == Format::nvfp4) {
      for (int i = 0; i < rows_in(tile) * kPanel; i += kLanes) {
        float* place = own[i / kPanel] + i % kPanel;
        store(place, load(place) * splat(matmul.weight.scale));
      }
    }
    store_tile(own, rows_in(tile), matmul.weight, matmul.panel, matmul.out, tile * kTileRows);
  }
};

// The float step: adds a term's integer sums to a row's, exactly as `BlockMatmul` does.
template <bool AddsMins>
struct FloatStep {
  // `rows` are those of the chunk's first block.
  INSTEP_INLINE FloatStep(const Term* terms, const RowTile* rows, bool halved, int term, int column)
      : scales(load(terms[term].scales + column)), tile(rows[term >> halved]) {
    if constexpr (AddsMins) {
      mins = load(terms[term].mins + column);
      totals = halved && term % 2 == 0 ? tile.first_half_totals : tile.totals;
    }
  }

  INSTEP_INLINE F32 operator()(int row, I32 dots, F32 sum) const {
    if constexpr (AddsMins) sum = fma(mins, splat(totals[row]), sum);
    return fma(to_floats(dots), scales * splat(tile.scales[row]), sum);
  }

  F32 scales, mins;
  const RowTile& tile;
  const float* totals;
};

// Four signed codes for each of 16 columns.
struct SignedQuads {
  typedef uint8_t Bytes __attribute__((vector_size(sizeof(Quads))));
  Bytes bytes;
};

template <int Quad, class Strip>
INSTEP_INLINE void center_codes(const Strip& strip, int block, int column, SignedQuads& out) {
  const Quads codes = load_codes<Quad>(strip, block, column);
  std::memcpy(&out.bytes, &codes, sizeof codes);
  out.bytes -= uint8_t(kCenterOf<Strip>);
}

template <class Unit, class Strip, int Group = 0>
INSTEP_INLINE void unpack_block(const Strip& strip, int block, int column, Term* terms) {
  constexpr int kTermQuads = kQuads / Strip::kScalesPerBlock;
  Term& term = terms[Group];
  int8_t* codes = term.codes[column / kLanes];
  const auto put_pair = [&]<int Quad>() __attribute__((always_inline)) {
    SignedQuads first, second;
    center_codes<Group * kTermQuads + Quad>(strip, block, column, first);
    center_codes<Group * kTermQuads + Quad + 1>(strip, block, column, second);
    Unit::put_codes(first, second, codes + Quad * sizeof(Quads));
  };
  [&]<int... Pair>(std::integer_sequence<int, Pair...>) __attribute__((always_inline)) {
    (put_pair.template operator()<2 * Pair>(), ...);
  }(std::make_integer_sequence<int, kTermQuads / 2>{});

  F32 scales, mins;
  load_scales<Group>(strip, block, column, scales, mins);
  store(term.scales + column, scales);
  if constexpr (kAddsMins<Strip>) store(term.mins + column, mins);
  if constexpr (Group + 1 < Strip::kScalesPerBlock) {
    unpack_block<Unit, Strip, Group + 1>(strip, block, column, terms);
  }
}

template <class Unit, class Strip>
void unpack_blocks(const uint8_t* panel, int group, int first, int count, Term* terms) {
  // `FloatStep` relies on this to choose a total.
  static_assert(!kAddsMins<Strip> || Strip::kScalesPerBlock == std::max(Strip::kMinsPerBlock, 1));
  const int per_strip = strip_blocks<Strip>(group);
  for (int block = first; block < first + count; ++block, terms += Strip::kScalesPerBlock) {
    const auto* strip =
        reinterpret_cast<const Strip*>(panel + block / per_strip * strip_bytes<Strip>(group));
#pragma GCC unroll 1
    for (int column = 0; column < kPanel; column += kLanes) {
      unpack_block<Unit>(*strip, block % per_strip, column, terms);
    }
  }
}

// `MatrixUnit::multiply`. A `Unit` has:
//   put_codes(first, second, out)     stores eight inputs' codes for 16 columns
//   configure(wanted, depth)          prepares the thread for terms of `wanted` inputs
//   multiply<AddsMins>(chunk, ahead)  advances `ahead` once for each tile, term and vector
template <class Unit>
void multiply_chunks(const UnitMatmul& matmul, int& depth) {
  const Weight& weight = matmul.weight;
  void (*unpack)(const uint8_t*, int, int, int, Term*) = nullptr;
  bool halved = false, adds_mins = false;
  with_strip(weight.format, [&]<class Strip>(std::type_identity<Strip>) {
    unpack = unpack_blocks<Unit, Strip>;
    halved = Strip::kScalesPerBlock == 2;
    adds_mins = kAddsMins<Strip>;
  });

  const int tiles = ceil_div(matmul.out.rows, kTileRows), blocks = ceil_div(weight.inputs, kBlock);
  Term terms[kChunkTerms];
  auto* sums = task_scratch().reserve<float[kPanel]>(tiles * kTileRows);
  Chunk chunk{matmul, terms, sums, tiles, blocks, halved};
  Unit::configure(chunk.depth(), depth);

  // The work on a chunk fetches the next one, which may be the next panel's first.
  const int bytes = int(weight.panel_bytes()), per_chunk = std::min(kChunkTerms >> halved, blocks);
  const int steps = tiles * (blocks << halved) * kPanelVectors;
  const uint8_t* panel = weight.data + size_t(matmul.panel) * bytes;
  ReadAhead ahead{panel + bytes / blocks * per_chunk, ceil_div(bytes, steps), kCacheLine,
                  Fetching::dense};
  ahead.upcoming = matmul.upcoming;
  ahead.upcoming_per_block = ceil_div(matmul.upcoming_bytes, steps);

  for (; chunk.first_block < blocks; chunk.first_block += per_chunk) {
    const int count = std::min(per_chunk, blocks - chunk.first_block);
    unpack(panel, weight.group, chunk.first_block, count, terms);
    chunk.count = count << halved;
    ahead = adds_mins ? Unit::template multiply<true>(chunk, ahead)
                      : Unit::template multiply<false>(chunk, ahead);
  }
}

}  // namespace
}  // namespace instep::INSTEP_ISA
