// Ops whose every output row comes from one input row.
#pragma once

#include "program.h"

namespace instep {

// Normalises each run of `weight.size()` columns by itself.
struct RmsNorm {
  Tensor x, out;
  std::span<const float> weight;
  float epsilon;
};
INSTEP_KERNEL(RmsNorm)

enum class Pairing { add, silu_multiply };

struct Pairwise {
  Tensor a, b, out;
  Pairing pairing;
};
INSTEP_KERNEL(Pairwise)

// `angles` holds cosines, then sines. With n of each, column i of a head turns with column i + n.
struct Rotate {
  Tensor x, angles, out;
  int head_size;
};
INSTEP_KERNEL(Rotate)

Tensor rms_norm(Program& program, Tensor x, std::span<const float> weight, float epsilon);
Tensor pairwise(Program& program, Tensor a, Tensor b, Pairing pairing);
Tensor rotary_angles(Program& program, std::span<const float> frequencies, float scale);
Tensor rotate(Program& program, Tensor x, Tensor angles, int head_size);
Tensor select_outputs(Program& program, Tensor x);
Tensor input(Program& program, int index, int width);

}  // namespace instep
