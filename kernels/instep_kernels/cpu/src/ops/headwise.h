// Ops that treat each head of a row by itself, as latent attention needs.
#pragma once

#include "program.h"
#include "weights.h"

namespace instep {

// Each head's first columns times its own weight. The rest of its columns follow unchanged.
struct HeadLinear {
  Tensor x, out;
  std::vector<Weight> weights;
};
INSTEP_KERNEL(HeadLinear)

Tensor project_heads(Program& program, Tensor x, const std::vector<Weight>& weights);
// With n cosines and n sines, turns each head's last 2n columns in adjacent pairs.
Tensor rotate_pairs(Program& program, Tensor x, Tensor angles, int head_size);

}  // namespace instep
