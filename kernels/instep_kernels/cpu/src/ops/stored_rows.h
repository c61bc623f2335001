// One row of floats for each position, kept in pages beside the keys and values.
#pragma once

#include "ops/attention.h"

namespace instep {

// One layer's share of every page, as [token][column].
struct RowLayer {
  uint8_t* data;  // The share in page 0.
  size_t page_stride;
  int pages, group, width;
  bool bfloat;

  size_t row_bytes() const { return size_t(width) * (bfloat ? 2 : 4); }
};

void store_rows(Program& program, Tensor x, const RowLayer& layer);
// For each token, the row stored at the position before its own; zeros at position 0.
Tensor previous_rows(Program& program, const RowLayer& layer);

}  // namespace instep
