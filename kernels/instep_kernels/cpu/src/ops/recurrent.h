// Ops that carry a state from each token of a sequence to the next.
#pragma once

#include "program.h"

namespace instep {

// One layer's floats in every slot.
struct StateLayer {
  float* data;
  size_t slot_stride;
  int slots, size;

  // Null where a step names no slot.
  float* slot(int index) const { return index < 0 ? nullptr : data + index * slot_stride; }
};

// The state is the rows that came last, oldest first.
struct Convolve {
  Tensor x, out;
  std::span<const float> taps, bias;
  bool silu;
  StateLayer state;
};
INSTEP_KERNEL(Convolve)

// A head's step is softplus(dt + step_bias), and its state shrinks by exp(step * rate).
struct Decay {
  std::span<const float> rates, step_bias;

  int heads() const { return int(rates.size()); }
};

struct Mamba2 {
  Tensor x, b, c, dt, out;
  Decay decay;
  float least_step, most_step;
  std::span<const float> skip;
  int groups;
  StateLayer state;
};
INSTEP_KERNEL(Mamba2)

struct GatedDelta {
  Tensor queries, keys, values, dt, beta, out;
  Decay decay;
  int key_heads;
  bool tiled;
  StateLayer state;
};
INSTEP_KERNEL(GatedDelta)

// Each checks its op, gives it an `out` and returns that.
Tensor convolve(Program& program, Convolve op);
Tensor mamba2(Program& program, Mamba2 op);
Tensor gated_delta(Program& program, GatedDelta op);

// The even runs of `size` columns, and the odd ones.
std::pair<Tensor, Tensor> deinterleave(Program& program, Tensor x, int size);

}  // namespace instep
