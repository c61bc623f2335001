// Rows of activations times one panel of weights.
//
// Each lane sums its own output over the inputs in order, so the bits cannot depend on how many
// rows share a tile, or on which thread has the panel.
#pragma once

#include "program.h"
#include "simd/dots.h"
#include "weights.h"

namespace instep::INSTEP_ISA {

// 32 activations of one row, rounded to 8 bits with a scale of their own.
struct alignas(kCacheLine) QuantizedBlock {
  Factors factors;
  float scale;
  float total;  // Of the rounded activations, which a weight's min multiplies.
  float first_half_total;
  // Where integer sums start, so that they count codes from the middle of their range.
  int32_t start_4_bits, start_5_bits, start_6_bits[2], start_8_bits;
};

// With an order, of `row[order[0]]`, `row[order[1]]` and so on.
void quantize_row(const float* row, int width, QuantizedBlock* blocks,
                  const int32_t* order = nullptr);

struct Activations {
  Matrix floats;
  const QuantizedBlock* blocks;  // The same rows, if a weight needs them quantised.
  // Memory that the next op reads. A matmul of many rows has the bandwidth to fetch it meanwhile.
  const uint8_t* upcoming = nullptr;
  int upcoming_bytes = 0;
};

void multiply_floats(const Activations& x, const Weight& weight, int panel, const Matrix& out,
                     Fetching fetching);
void multiply_strips(const Activations& x, const Weight& weight, int panel, const Matrix& out,
                     Fetching fetching);

// Writes the 32 columns of `out` that belong to `panel`.
inline void multiply_panel(const Activations& x, const Weight& weight, int panel, const Matrix& out,
                           Fetching fetching) {
  (weight.quantized() ? multiply_strips : multiply_floats)(x, weight, panel, out, fetching);
}

}  // namespace instep::INSTEP_ISA
