// Matmul with a quantised panel: exact integer sums for as long as the scales stay the
// same, added up as floats in the order of the inputs.
#include "kernels/strip_reading.h"
#include "kernels/tiles.h"
#include "kernels/unpacked_strip.h"

namespace instep::INSTEP_ISA {
namespace {

// One block of `Rows` rows times `Vectors` vectors of columns. Element i of each array of sums
// belongs to row i / Vectors and vector i % Vectors.
template <class Strip, int Rows, int Vectors>
struct BlockMatmul {
  static constexpr int kBits = Strip::kDotBits, kSums = Rows * Vectors;
  static constexpr int kGroupQuads = kQuads / Strip::kScalesPerBlock;

  const Strip& strip;
  int block, column;
  const QuantizedBlock* rows;
  size_t stride;

  INSTEP_INLINE const QuantizedBlock& row_of(int i) const { return rows[i / Vectors * stride]; }
  INSTEP_INLINE int column_of(int i) const { return column + i % Vectors * kLanes; }

  template <int Quad, int End, class Sum>
  INSTEP_INLINE void add_quads(Sum (&sums)[kSums]) const {
    Quads codes[Vectors];
    INSTEP_UNROLL
    for (int v = 0; v < Vectors; ++v) codes[v] = load_codes<Quad>(strip, block, column_of(v));
    INSTEP_UNROLL
    for (int i = 0; i < kSums; ++i) {
      if constexpr (kBits == 8) {
        sums[i] = dot_bytes(sums[i], codes[i % Vectors], row_of(i).factors, Quad);
      } else {
        sums[i] = dot(sums[i], codes[i % Vectors], row_of(i).factors, Quad);
      }
    }
    if constexpr (Quad + 1 < End) add_quads<Quad + 1, End>(sums);
  }

  INSTEP_INLINE int32_t start_of(int i, int group) const {
    if (kCenterOf<Strip> == 0) return 0;
    if (kBits == 4) return row_of(i).start_4_bits;
    if (kBits == 5) return row_of(i).start_5_bits;
    return kBits == 6 ? row_of(i).start_6_bits[group] : row_of(i).start_8_bits;
  }

  template <int Group = 0>
  INSTEP_INLINE void add_to(float (*__restrict sums)[kPanel]) const {
    std::conditional_t<kBits == 8, I32, Run> dots[kSums];
    INSTEP_UNROLL
    for (int i = 0; i < kSums; ++i) dots[i] = {splat_integer(start_of(i, Group))};
    add_quads<Group * kGroupQuads, (Group + 1) * kGroupQuads>(dots);

    F32 scales[Vectors], mins[Vectors];
    INSTEP_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      load_scales<Group>(strip, block, column_of(v), scales[v], mins[v]);
    }
    INSTEP_UNROLL
    for (int i = 0; i < kSums; ++i) {
      float* place = sums[i / Vectors] + column_of(i);
      F32 sum = load(place);
      if constexpr (kAddsMins<Strip>) {
        const float total =
            Group + 1 < Strip::kMinsPerBlock ? row_of(i).first_half_total : row_of(i).total;
        sum = fma(mins[i % Vectors], splat(total), sum);
      }
      store(place, fma(to_floats(dots[i]), scales[i % Vectors] * splat(row_of(i).scale), sum));
    }
    if constexpr (Group + 1 < Strip::kScalesPerBlock) add_to<Group + 1>(sums);
  }
};

template <class Strip>
struct StripTile {
  // A taller tile multiplies more slowly, and pays only if it saves a second pass over the panel.
  static constexpr int kMostRows = kDotRows;
  static constexpr int kBestRows = Strip::kDotBits == 8 ? kByteRows : std::min(kDotRows, 6);
  static constexpr int kMostVectors = Strip::kDotBits == 8 ? kByteVectors : kDotVectors;

  template <int Rows>
  __attribute__((noinline)) static void multiply(const Activations& x, int first_row,
                                                 const Weight& weight, const uint8_t* panel,
                                                 ReadAhead ahead, float (*results)[kPanel]) {
    constexpr int kVectors = Rows * kPanelVectors <= kMostVectors ? kPanelVectors : 1;
    const size_t blocks = ceil_div(x.floats.width, kBlock);
    const int group = weight.group, per_strip = strip_blocks<Strip>(group);
    const QuantizedBlock* rows = x.blocks + first_row * blocks;
    // A tile that spans the panel keeps these in registers. Others leave them in memory.
    alignas(kCacheLine) float sums[Rows][kPanel];
    INSTEP_UNROLL
    for (int i = 0; i < Rows * kPanel; i += kLanes) store(sums[i / kPanel] + i % kPanel, splat(0));
    for (const QuantizedBlock* end = rows + blocks; rows < end;
         panel += strip_bytes<Strip>(group)) {
      const Strip& strip = *reinterpret_cast<const Strip*>(panel);
#pragma GCC unroll 1
      for (int block = 0; block < per_strip; ++block, ++rows) {
        ahead.advance();
#pragma GCC unroll 1
        for (int column = 0; column < kPanel; column += kVectors * kLanes) {
          // Or GCC broadcasts all of a block's activations before this loop and spills them,
          // and keeps a second copy of the sums.
          if constexpr (kVectors < kPanelVectors) asm volatile("" ::: "memory");
          BlockMatmul<Strip, Rows, kVectors>{strip, block, column, rows, blocks}.add_to(sums);
        }
      }
    }
    INSTEP_UNROLL
    for (int i = 0; i < Rows * kPanel; i += kLanes) {
      F32 sum = load(sums[i / kPanel] + i % kPanel);
      if constexpr (std::is_same_v<Strip, Nvfp4Strip>) sum = sum * splat(weight.scale);
      store(results[i / kPanel] + i % kPanel, sum);
    }
  }
};

// The K-quants, which take the most work to unpack. IQ4_XS has multiples too, but gains nothing.
// Other instruction sets have not been measured.
#if defined(INSTEP_ISA_AVX512)
template <class Strip>
constexpr bool kMayUnpack = Strip::kHasMultiples && !std::is_same_v<Strip, LongIq4Strip>;
#else
template <class Strip>
constexpr bool kMayUnpack = false;
#endif

template <class Strip>
bool pays_to_unpack(const Weight& weight, int rows) {
  // A longer panel would not stay in the L2 cache beside the rows.
  constexpr size_t kMostBytes = 512 << 10;
  // Q4_K, which gains least, breaks even near here.
  constexpr int kFewestRows = 128;
  return rows >= kFewestRows && weight.inputs / kBlock * sizeof(UnpackedStrip<Strip>) <= kMostBytes;
}

}  // namespace

void multiply_strips(const Activations& x, const Weight& weight, int panel, const Matrix& out,
                     Fetching fetching) {
  with_strip(weight.format, [&]<class Strip>(std::type_identity<Strip>) {
    if constexpr (kMayUnpack<Strip>) {
      if (pays_to_unpack<Strip>(weight, out.rows)) {
        return multiply_tiles<StripTile<UnpackedStrip<Strip>>>(x, weight, panel, out, fetching,
                                                               unpack_panel<Strip>(weight, panel));
      }
    }
    multiply_tiles<StripTile<Strip>>(x, weight, panel, out, fetching);
  });
}

}  // namespace instep::INSTEP_ISA
