// The quantised matmul on Arm's i8mm. `smmla` multiplies two rows of eight activations by two
// columns of eight codes, and adds the four sums to a register: the first row's, then the second's.
#include "matrix_units/chunks.h"

namespace instep::INSTEP_ISA {
namespace {

constexpr int kRun = 8;   // The inputs that one instruction sums.
constexpr int kRows = 4;  // Their integer sums for 16 columns fill half of the registers.

INSTEP_INLINE int32x4_t first_row(int32x4_t left, int32x4_t right) {
  return vreinterpretq_s32_s64(
      vzip1q_s64(vreinterpretq_s64_s32(left), vreinterpretq_s64_s32(right)));
}
INSTEP_INLINE int32x4_t second_row(int32x4_t left, int32x4_t right) {
  return vreinterpretq_s32_s64(
      vzip2q_s64(vreinterpretq_s64_s32(left), vreinterpretq_s64_s32(right)));
}

// The integer sums of `kRows` rows and 16 columns, over `Runs` runs of inputs.
template <int Runs>
INSTEP_INLINE void multiply_term(const int8_t* values, const int8_t* codes, I32 (&dots)[kRows]) {
  int32x4_t squares[kRows / 2][kLanes / 2] = {};
  INSTEP_UNROLL
  for (int run = 0; run < Runs; ++run) {
    // Or GCC loads all of the codes at once, and spills them.
    asm volatile("" ::: "memory");
    INSTEP_UNROLL
    for (int c = 0; c < kLanes / 2; ++c) {
      const int8x16_t columns = vld1q_s8(codes + (run * kLanes + 2 * c) * kRun);
      INSTEP_UNROLL
      for (int r = 0; r < kRows / 2; ++r) {
        const int8x16_t rows = vld1q_s8(values + 2 * (r * kBlock + run * kRun));
        squares[r][c] = vmmlaq_s32(squares[r][c], rows, columns);
      }
    }
  }
  INSTEP_UNROLL
  for (int r = 0; r < kRows / 2; ++r) {
    INSTEP_UNROLL
    for (int i = 0; i < 4; ++i) {
      dots[2 * r].v[i] = first_row(squares[r][2 * i], squares[r][2 * i + 1]);
      dots[2 * r + 1].v[i] = second_row(squares[r][2 * i], squares[r][2 * i + 1]);
    }
  }
}

template <bool AddsMins, bool Halved>
INSTEP_INLINE void add_term(const Chunk& chunk, int tile, int term, int column) {
  const RowTile* rows = chunk.rows(tile);
  const FloatStep<AddsMins> add(chunk.terms, rows, Halved, term, column);
  const int8_t* values = add.tile.values + (Halved ? term % 2 * kBlock : 0);
  float (*sums)[kPanel] = chunk.sums + tile * kTileRows;
  const int count = chunk.rows_in(tile);
#pragma GCC unroll 1
  for (int first = 0; first < count; first += kRows) {
    I32 dots[kRows];
    multiply_term<(kBlock >> Halved) / kRun>(values + first * kBlock,
                                             chunk.terms[term].codes[column / kLanes], dots);
    INSTEP_UNROLL
    for (int r = 0; r < kRows; ++r) {
      float* place = sums[first + r] + column;
      store(place, add(first + r, dots[r], load(place)));
    }
  }
}

struct I8mmUnit {
  // Joins each column's two quads.
  static INSTEP_INLINE void put_codes(const SignedQuads& first, const SignedQuads& second,
                                      int8_t* out) {
    uint32x4_t low[4], high[4];
    std::memcpy(low, &first, sizeof low);
    std::memcpy(high, &second, sizeof high);
    INSTEP_UNROLL
    for (int i = 0; i < 4; ++i) {
      vst1q_s8(out + 4 * i * kRun, vreinterpretq_s8_u32(vzip1q_u32(low[i], high[i])));
      vst1q_s8(out + (4 * i + 2) * kRun, vreinterpretq_s8_u32(vzip2q_u32(low[i], high[i])));
    }
  }

  // It has no state.
  static void configure(int, int&) {}

  template <bool AddsMins>
  __attribute__((noinline)) static ReadAhead multiply(const Chunk& chunk, ReadAhead ahead) {
    for (int tile = 0; tile < chunk.tiles; ++tile) {
      chunk.begin(tile);
      if (chunk.first_block == 0) {
        std::memset(chunk.sums + tile * kTileRows, 0, kTileRows * sizeof *chunk.sums);
      }
      for (int term = 0; term < chunk.count; ++term) {
#pragma GCC unroll 1
        for (int column = 0; column < kPanel; column += kLanes) {
          ahead.advance();
          chunk.halved ? add_term<AddsMins, true>(chunk, tile, term, column)
                       : add_term<AddsMins, false>(chunk, tile, term, column);
        }
      }
      chunk.end(tile);
    }
    return ahead;
  }
};

}  // namespace

// From a count of instructions, not from a measurement.
constexpr int kFewestRows = 12;

extern constexpr MatrixUnit kI8mm{"i8mm", Isa::INSTEP_ISA,           kFewestRows,
                                  true,   multiply_chunks<I8mmUnit>, nullptr};

}  // namespace instep::INSTEP_ISA
