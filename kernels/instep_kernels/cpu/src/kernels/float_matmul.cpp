// Matmul with a panel of floats.
#include "kernels/tiles.h"

namespace instep::INSTEP_ISA {
namespace {

template <class Element>
struct FloatTile {
  static constexpr int kSums = std::min(kRegisterVectors, 16);
  static constexpr int kMostRows = std::min(kSums, 8), kBestRows = kMostRows;

  template <int Rows>
  __attribute__((noinline)) static void multiply(const Activations& x, int first_row, const Weight&,
                                                 const uint8_t* panel, ReadAhead ahead,
                                                 float (*results)[kPanel]) {
    constexpr int kVectors = Rows * kPanelVectors <= kSums ? kPanelVectors : 1;
    const float* rows = x.floats.row(first_row);
    const size_t stride = x.floats.stride;
    const int width = x.floats.width;
    for (int column = 0; column < kPanel;
         column += kVectors * kLanes, ahead.bytes_per_block = ahead.upcoming_per_block = 0) {
      const Element* weights = reinterpret_cast<const Element*>(panel) + column;
      F32 sums[Rows][kVectors];
      INSTEP_UNROLL
      for (int i = 0; i < Rows * kVectors; ++i) sums[i / kVectors][i % kVectors] = splat(0);
      for (int first = 0; first < width; first += kBlock) {
        ahead.advance();
        for (int k = first, end = std::min(first + kBlock, width); k < end; ++k) {
          F32 w[kVectors];
          INSTEP_UNROLL
          for (int v = 0; v < kVectors; ++v) w[v] = load(weights + k * kPanel + v * kLanes);
          INSTEP_UNROLL
          for (int r = 0; r < Rows; ++r) {
            const F32 a = splat(rows[r * stride + k]);
            INSTEP_UNROLL
            for (int v = 0; v < kVectors; ++v) sums[r][v] = fma(a, w[v], sums[r][v]);
          }
        }
      }
      INSTEP_UNROLL
      for (int r = 0; r < Rows; ++r) {
        INSTEP_UNROLL
        for (int v = 0; v < kVectors; ++v) store(results[r] + column + v * kLanes, sums[r][v]);
      }
    }
  }
};

}  // namespace

void multiply_floats(const Activations& x, const Weight& weight, int panel, const Matrix& out,
                     Fetching fetching) {
  with_element(weight.format, [&]<class Element>(std::type_identity<Element>) {
    multiply_tiles<FloatTile<Element>>(x, weight, panel, out, fetching);
  });
}

}  // namespace instep::INSTEP_ISA
