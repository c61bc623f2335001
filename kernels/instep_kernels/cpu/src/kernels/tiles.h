// Cuts the matmul with one panel into tiles of a few rows, whose sums fit in registers.
#pragma once

#include "kernels/panel_matmul.h"

namespace instep::INSTEP_ISA {

constexpr int kPanelVectors = kPanel / kLanes;

constexpr int kPageBytes = 4096, kInterleavedPages = 8;
constexpr int kInterleavedBytes = kInterleavedPages * kPageBytes;

// Reorders the lines of each aligned run of pages: every page's first, then every page's second.
// A CPU's prefetcher follows each page by itself, so this keeps more reads in flight.
INSTEP_INLINE const void* interleaved_line(const uint8_t* place) {
  const uintptr_t offset = uintptr_t(place) % kInterleavedBytes, line = offset / kCacheLine;
  return reinterpret_cast<const void*>(uintptr_t(place) - offset +
                                       line % kInterleavedPages * kPageBytes +
                                       line / kInterleavedPages * kCacheLine);
}

// Asks for weights before they are needed, at the pace at which a tile consumes them.
struct ReadAhead {
  const uint8_t* next;
  int bytes_per_block, stride;
  Fetching fetching;
  int owed = 0;
  // The same for `Activations::upcoming`.
  const uint8_t* upcoming = nullptr;
  int upcoming_per_block = 0, upcoming_owed = 0;

  INSTEP_INLINE void advance() {
    for (owed += bytes_per_block; owed > 0; owed -= stride, next += stride) {
      if (fetching == Fetching::interleaved) {
        __builtin_prefetch(interleaved_line(next), 0, 3);
      } else if (fetching == Fetching::once) {
        __builtin_prefetch(next, 0, 0);
      } else {
        __builtin_prefetch(next, 0, 2);
      }
    }
    if (upcoming_per_block == 0) [[likely]]
      return;
    for (upcoming_owed += upcoming_per_block; upcoming_owed > 0; upcoming_owed -= kCacheLine) {
      __builtin_prefetch(upcoming, 0, 2);
      upcoming += kCacheLine;
    }
  }
};

// A tile's results go to lines that lie a whole row apart, which no prefetcher follows. Waiting
// for them at the tile's end would cost a wide matmul a quarter of its speed.
INSTEP_INLINE void fetch_places(const Matrix& out, int first_row, int rows, int panel) {
  for (int row = first_row; row < first_row + rows; ++row) {
    for (int column = 0; column < kPanel; column += kLanes) {
      __builtin_prefetch(out.row(row) + panel * kPanel + column, 1);
    }
  }
}

// Adds the bias to `rows` rows of a panel's sums, and stores those that are not padding.
INSTEP_INLINE void store_tile(const float (*sums)[kPanel], int rows, const Weight& weight,
                              int panel, const Matrix& out, int first_row) {
  for (int column = 0; column < kPanel; column += kLanes) {
    const int output = panel * kPanel + column;
    const int left = weight.outputs - output;
    const F32 bias = weight.bias ? load(weight.bias + output, left) : splat(0);
    for (int r = 0; r < rows; ++r) {
      store(out.row(first_row + r) + output, load(sums[r] + column) + bias, left);
    }
  }
}

// `Tile::multiply<Rows>` reads the whole panel, and advances its `ReadAhead` once for each block.
// It reads `unpacked` in the panel's place, if there is one.
template <class Tile>
void multiply_tiles(const Activations& x, const Weight& weight, int panel, const Matrix& out,
                    Fetching fetching, const uint8_t* unpacked = nullptr) {
  if (out.rows == 0) return;
  const int tiles = out.rows <= Tile::kMostRows ? 1 : ceil_div(out.rows, Tile::kBestRows);
  const int blocks = ceil_div(weight.inputs, kBlock);
  const int bytes = int(weight.panel_bytes());
  const uint8_t* weights = weight.data + size_t(panel) * bytes;
  // A lone tile streams its own panel. Several tiles share the fetching of the next one, so that
  // memory stays busy while they reuse this one.
  const int stride = out.rows == 1 && fetching == Fetching::sparse ? 2 * kCacheLine : kCacheLine;
  const int distance = fetching == Fetching::interleaved ? kInterleavedBytes : kPageBytes;
  ReadAhead ahead{weights + (tiles == 1 ? distance : bytes), ceil_div(bytes, blocks * tiles),
                  stride, tiles == 1 ? fetching : Fetching::dense};
  ahead.upcoming = x.upcoming;
  ahead.upcoming_per_block = ceil_div(x.upcoming_bytes, blocks * tiles);
  for (int tile = 0, row = 0; tile < tiles; ++tile) {
    const int rows = ceil_div(out.rows - row, tiles - tile);
    fetch_places(out, row, rows, panel);
    alignas(kCacheLine) float sums[Tile::kMostRows][kPanel];
    with_constant<Tile::kMostRows>(rows, [&](auto count) {
      Tile::template multiply<count>(x, row, weight, unpacked ? unpacked : weights, ahead, sums);
    });
    store_tile(sums, rows, weight, panel, out, row);
    row += rows;
    ahead.next += ahead.bytes_per_block * blocks;
    ahead.upcoming += ahead.upcoming_per_block * blocks;
  }
}

}  // namespace instep::INSTEP_ISA
