#include <bit>

#include "kernels/panel_product.h"

namespace instep::INSTEP_ISA {
namespace {

// Compared as integers, magnitudes keep their order and NaN is the largest of all.
INSTEP_INLINE float largest_magnitude(const float* values) {
  int32_t peak = 0;
#pragma GCC unroll 1
  for (int k = 0; k < kBlock; ++k) {
    const int32_t magnitude = std::bit_cast<int32_t>(values[k]) & 0x7fffffff;
    peak = magnitude > peak ? magnitude : peak;
  }
  return std::bit_cast<float>(peak);
}

INSTEP_INLINE int32_t sum_half(const int8_t* values) {
  int16_t sum = 0;
#pragma GCC unroll 1
  for (int k = 0; k < kBlock / 2; ++k) sum += values[k];
  return sum;
}

INSTEP_INLINE void quantize_block(const float* values, QuantizedBlock& block) {
  const float peak = largest_magnitude(values);
  const F32 inverse = splat(peak > 1e-30f ? 127 / peak : 0);
  int8_t* rounded = block.factors.values;
  store(rounded, load(values) * inverse);
  store(rounded + kLanes, load(values + kLanes) * inverse);
  const int32_t first = sum_half(rounded), second = sum_half(rounded + kBlock / 2);
  const int32_t sum = first + second;
  // NaN or infinity must make the scale NaN, or the product would hide it.
  block.scale = peak / 127 + peak * 0;
  block.total = block.scale * float(sum);
  block.start_4_bits = run_start(8, rounded, kBlock, sum);
  block.start_5_bits = run_start(16, rounded, kBlock, sum);
  block.start_6_bits[0] = run_start(32, rounded, kBlock / 2, first);
  block.start_6_bits[1] = run_start(32, rounded + kBlock / 2, kBlock / 2, second);
  block.start_8_bits = prepare(block.factors, sum);
}

}  // namespace

void quantize_row(const float* row, int width, QuantizedBlock* blocks) {
  for (; width >= kBlock; width -= kBlock, row += kBlock) quantize_block(row, *blocks++);
  if (width > 0) {
    float padded[kBlock] = {};
    std::memcpy(padded, row, width * sizeof(float));
    quantize_block(padded, *blocks);
  }
}

}  // namespace instep::INSTEP_ISA
