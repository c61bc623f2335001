// Matmuls with weight matrices, and embedding lookups.
#pragma once

#include <optional>

#include "program.h"
#include "weights.h"

namespace instep {

struct Projection {
  Weight weight;
  Tensor out;
};

// Several matmuls of one input, which is quantised once. The threads synchronise once.
struct Linear {
  Tensor x;
  std::vector<Projection> projections;
  const int32_t* order;  // That of every weight.
};
INSTEP_KERNEL(Linear)

std::vector<Tensor> project(Program& program, Tensor x, const std::vector<Weight>& weights);
// With `first`, the table starts at that token, and tokens outside it give zeros.
Tensor embed(Program& program, const Weight& table, std::optional<int> first = {});

}  // namespace instep
