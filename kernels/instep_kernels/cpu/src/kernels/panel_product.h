// Rows of activations times one panel of weights.
//
// Each lane sums its own output over the inputs in order, so the bits cannot depend on how many
// rows share a tile, or on which thread has the panel.
#pragma once

#include "program.h"
#include "simd/simd.h"
#include "weights.h"

namespace instep::INSTEP_ISA {

constexpr int kPanelVectors = kPanel / kLanes;

// 32 activations of one row, rounded to 8 bits with a scale of their own.
struct QuantizedBlock {
  int8_t values[kBlock];
  float scale;
  int32_t bias;  // See dot_start.
};

inline void quantize_row(const float* row, int width, QuantizedBlock* blocks) {
  for (int first = 0; first < width; first += kBlock, ++blocks) {
    const F32 a = load(row + first, width - first);
    const F32 b = load(row + first + kLanes, width - first - kLanes);
    const F32 zero = splat(0);
    // NaN or infinity must reach the scale, or the product would hide it.
    const float poison = sum_lanes((a + b) * zero);
    const float peak = max_lane(max(max(a, zero - a), max(b, zero - b)));
    const F32 inverse = splat(peak > 1e-30f ? 127 / peak : 0);
    store(blocks->values, a * inverse);
    store(blocks->values + kLanes, b * inverse);
    int32_t sum = 0;
    for (int8_t value : blocks->values) sum += value;
    blocks->scale = peak / 127 + poison;
    blocks->bias = -128 * sum;
  }
}

struct Activations {
  Matrix floats;
  const QuantizedBlock* blocks;  // The same rows, if a weight needs them quantised.
};

// Asks for weights before they are needed, at the pace at which a tile consumes them.
struct ReadAhead {
  const uint8_t* next;
  int lines_per_block;

  INSTEP_INLINE void advance() {
    for (int i = 0; i < lines_per_block; ++i, next += kCacheLine) __builtin_prefetch(next, 0, 2);
  }
};

template <class Element>
struct FloatTile {
  static constexpr int kSums = std::min(kRegisterVectors, 16);
  static constexpr int kMostRows = std::min(kSums, 8);

  template <int Rows, int Vectors>
  static INSTEP_INLINE void multiply(const Activations& x, int first_row, const uint8_t* panel,
                                     int column, ReadAhead& ahead, F32 (&sums)[Rows][Vectors]) {
    const Element* weights = reinterpret_cast<const Element*>(panel) + column;
    const float* rows = x.floats.row(first_row);
    const size_t stride = x.floats.stride;
    const int width = x.floats.width;
    for (int first = 0; first < width; first += kBlock) {
      ahead.advance();
      for (int k = first, end = std::min(first + kBlock, width); k < end; ++k) {
        F32 w[Vectors];
        INSTEP_UNROLL
        for (int v = 0; v < Vectors; ++v) w[v] = load(weights + k * kPanel + v * kLanes);
        INSTEP_UNROLL
        for (int r = 0; r < Rows; ++r) {
          const F32 a = splat(rows[r * stride + k]);
          INSTEP_UNROLL
          for (int v = 0; v < Vectors; ++v) sums[r][v] = fma(a, w[v], sums[r][v]);
        }
      }
    }
  }
};

struct Q8Tile {
  // Each float sum has an integer sum beside it.
  static constexpr int kSums = kRegisterVectors >= 24 ? 12 : std::min(kRegisterVectors, 4);
  static constexpr int kMostRows = std::min(kSums, 6);

  template <int Rows, int Vectors>
  static INSTEP_INLINE void multiply(const Activations& x, int first_row, const uint8_t* panel,
                                     int column, ReadAhead& ahead, F32 (&sums)[Rows][Vectors]) {
    const size_t blocks = ceil_div(x.floats.width, kBlock);
    const Q8Block* weights = reinterpret_cast<const Q8Block*>(panel);
    const QuantizedBlock* rows = x.blocks + first_row * blocks;
    for (const Q8Block* end = weights + blocks; weights < end; ++weights, ++rows) {
      ahead.advance();
      I32 dots[Rows][Vectors];
      INSTEP_UNROLL
      for (int r = 0; r < Rows; ++r) {
        INSTEP_UNROLL
        for (int v = 0; v < Vectors; ++v) dots[r][v] = dot_start(rows[r * blocks].bias);
      }
      INSTEP_UNROLL
      for (int quad = 0; quad < kBlock / 4; ++quad) {
        Quads w[Vectors];
        INSTEP_UNROLL
        for (int v = 0; v < Vectors; ++v) {
          w[v] = load_quads(weights->quads[quad][column + v * kLanes]);
        }
        INSTEP_UNROLL
        for (int r = 0; r < Rows; ++r) {
          INSTEP_UNROLL
          for (int v = 0; v < Vectors; ++v) {
            dots[r][v] = dot(dots[r][v], w[v], rows[r * blocks].values + 4 * quad);
          }
        }
      }
      INSTEP_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        const F32 scales = load(weights->scales + column + v * kLanes);
        INSTEP_UNROLL
        for (int r = 0; r < Rows; ++r) {
          sums[r][v] =
              fma(to_floats(dots[r][v]), scales * splat(rows[r * blocks].scale), sums[r][v]);
        }
      }
    }
  }
};

template <class Tile, int Rows>
__attribute__((noinline)) void multiply_tile(const Activations& x, int first_row,
                                             const Weight& weight, int panel, const Matrix& out,
                                             ReadAhead ahead) {
  constexpr int kVectors = Rows * kPanelVectors <= Tile::kSums ? kPanelVectors : 1;
  const uint8_t* weights = weight.panel(panel);
  for (int column = 0; column < kPanel; column += kVectors * kLanes, ahead.lines_per_block = 0) {
    F32 sums[Rows][kVectors];
    INSTEP_UNROLL
    for (int r = 0; r < Rows; ++r) {
      INSTEP_UNROLL
      for (int v = 0; v < kVectors; ++v) sums[r][v] = splat(0);
    }
    Tile::multiply(x, first_row, weights, column, ahead, sums);
    float results[Rows][kVectors * kLanes];
    INSTEP_UNROLL
    for (int r = 0; r < Rows; ++r) {
      INSTEP_UNROLL
      for (int v = 0; v < kVectors; ++v) store(results[r] + v * kLanes, sums[r][v]);
    }
    for (int i = 0; i < kVectors * kLanes; i += kLanes) {
      const int output = panel * kPanel + column + i;
      const int left = weight.outputs - output;
      const F32 bias = weight.bias ? load(weight.bias + output, left) : splat(0);
#pragma GCC unroll 1
      for (int r = 0; r < Rows; ++r) {
        store(out.row(first_row + r) + output, load(results[r] + i) + bias, left);
      }
    }
  }
}

template <class Tile>
void multiply_tiles(const Activations& x, const Weight& weight, int panel, const Matrix& out) {
  constexpr int kStreamDistance = 4096;
  const int tiles = ceil_div(out.rows, Tile::kMostRows);
  const int blocks = ceil_div(weight.inputs, kBlock);
  const int bytes = int(weight.panel_bytes());
  // A lone tile streams its own panel. Several tiles share the fetching of the next one, so that
  // memory stays busy while they reuse this one.
  ReadAhead ahead{weight.panel(panel) + (tiles == 1 ? kStreamDistance : bytes),
                  ceil_div(bytes, kCacheLine * blocks * tiles)};
  const uint8_t* const enough = ahead.next + bytes;
  for (int tile = 0, row = 0; tile < tiles; ++tile) {
    const int rows = ceil_div(out.rows - row, tiles - tile);
    with_constant<Tile::kMostRows>(
        rows, [&](auto count) { multiply_tile<Tile, count>(x, row, weight, panel, out, ahead); });
    row += rows;
    ahead.next += ahead.lines_per_block * blocks * kCacheLine;
    if (ahead.next >= enough) ahead.lines_per_block = 0;
  }
}

// Writes the 32 columns of `out` that belong to `panel`.
inline void multiply_panel(const Activations& x, const Weight& weight, int panel,
                           const Matrix& out) {
  switch (weight.format) {
    case Format::float32:
      return multiply_tiles<FloatTile<float>>(x, weight, panel, out);
    case Format::float16:
      return multiply_tiles<FloatTile<Half>>(x, weight, panel, out);
    case Format::bfloat16:
      return multiply_tiles<FloatTile<BFloat>>(x, weight, panel, out);
    case Format::q8_0:
      return multiply_tiles<Q8Tile>(x, weight, panel, out);
  }
}

}  // namespace instep::INSTEP_ISA
