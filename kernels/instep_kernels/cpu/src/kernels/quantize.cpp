#include "kernels/panel_matmul.h"

namespace instep::INSTEP_ISA {
namespace {

INSTEP_INLINE int32_t sum_half(const int8_t* values) {
  int16_t sum = 0;
#pragma GCC unroll 1
  for (int k = 0; k < kBlock / 2; ++k) sum += values[k];
  return sum;
}

INSTEP_INLINE void round_block(const float* values, float peak, QuantizedBlock& block) {
  const F32 inverse = splat(peak > 1e-30f ? 127 / peak : 0);
  store(block.factors.values, load(values) * inverse);
  store(block.factors.values + kLanes, load(values + kLanes) * inverse);
  // NaN or infinity must make the scale NaN, or the matmul would hide it.
  block.scale = peak / 127 + peak * 0;
}

INSTEP_INLINE void sum_block(QuantizedBlock& block) {
  const int8_t* rounded = block.factors.values;
  const int32_t first = sum_half(rounded), second = sum_half(rounded + kBlock / 2);
  const int32_t sum = first + second;
  block.total = block.scale * float(sum);
  block.first_half_total = block.scale * float(first);
  block.start_4_bits = run_start(8, rounded, kBlock, sum);
  block.start_5_bits = run_start(16, rounded, kBlock, sum);
  block.start_6_bits[0] = run_start(32, rounded, kBlock / 2, first);
  block.start_6_bits[1] = run_start(32, rounded + kBlock / 2, kBlock / 2, second);
  block.start_8_bits = prepare(block.factors, sum);
}

// Stage by stage: one block's stages make a chain too long for the processor to overlap the next.
void quantize_blocks(const float* values, int count, QuantizedBlock* blocks) {
  for (int i = 0; i < count; ++i) blocks[i].scale = largest_magnitude(values + i * kBlock);
  for (int i = 0; i < count; ++i) round_block(values + i * kBlock, blocks[i].scale, blocks[i]);
  for (int i = 0; i < count; ++i) sum_block(blocks[i]);
}

void quantize_permuted(const float* row, int width, QuantizedBlock* blocks, const int32_t* order) {
  constexpr int kAtOnce = 16 * kBlock;
  for (int first = 0; first < width; first += kAtOnce) {
    float values[kAtOnce];
    const int count = std::min(kAtOnce, width - first);
    for (int k = 0; k < count; ++k) values[k] = row[order[first + k]];
    quantize_row(values, count, blocks + first / kBlock);
  }
}

}  // namespace

void quantize_row(const float* row, int width, QuantizedBlock* blocks, const int32_t* order) {
  if (order) return quantize_permuted(row, width, blocks, order);
  const int whole = width / kBlock;
  quantize_blocks(row, whole, blocks);
  if (const int rest = width % kBlock) {
    float padded[kBlock] = {};
    std::memcpy(padded, row + whole * kBlock, rest * sizeof(float));
    quantize_blocks(padded, 1, blocks + whole);
  }
}

}  // namespace instep::INSTEP_ISA
