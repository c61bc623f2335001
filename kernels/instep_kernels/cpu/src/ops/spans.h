// Ops on spans that are whole sequences, as in an embedding model. They use no cache.
#pragma once

#include "program.h"
#include "weights.h"

namespace instep {

// Each row attends to every row of its span. `bias` is empty, or for each head has a score for
// every distance from key to query in (-reach, reach).
struct SpanAttention {
  Tensor queries, keys, values, out;
  int head_size;
  float scale;
  std::span<const float> bias;
  int reach;
};
INSTEP_KERNEL(SpanAttention)

enum class Pooling { mean, mean_sqrt_len, weighted_mean, max, last };

// For each output of the step, reduces the rows from it to the end of its span.
struct Pool {
  Tensor x, out;
  Pooling mode;
};
INSTEP_KERNEL(Pool)

Tensor attend_spans(Program& program, Tensor queries, Tensor keys, Tensor values, int head_size,
                    float scale, std::span<const float> bias);
Tensor pool(Program& program, Tensor x, Pooling mode);
// The table's row for each index, in the one column of `indices`.
Tensor look_up(Program& program, const Weight& table, Tensor indices);

}  // namespace instep
