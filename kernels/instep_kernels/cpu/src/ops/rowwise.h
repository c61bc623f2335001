// Ops whose every output row comes from one input row.
#pragma once

#include "ops/activation.h"
#include "program.h"

namespace instep {

// Normalises each run of `size` columns by itself. The weight is empty, one run wide or as wide
// as `x`.
struct RmsNorm {
  Tensor x, out;
  std::span<const float> weight;
  int size;
  float epsilon;
};
INSTEP_KERNEL(RmsNorm)

struct LayerNorm {
  Tensor x, out;
  std::span<const float> weight, bias;
  float epsilon;
};
INSTEP_KERNEL(LayerNorm)

enum class Pairing { add, multiply };

struct Pairwise {
  Tensor a, b, out;
  Pairing pairing;
};
INSTEP_KERNEL(Pairwise)

struct Activate {
  Tensor x, out;
  Activation kind;
};
INSTEP_KERNEL(Activate)

// The activation of `gate`, times `x`.
struct Gate {
  Tensor gate, x, out;
  Activation kind;
};
INSTEP_KERNEL(Gate)

struct Scale {
  Tensor x, out;
  float factor;
};
INSTEP_KERNEL(Scale)

struct Clamp {
  Tensor x, out;
  float low, high;
};
INSTEP_KERNEL(Clamp)

// Each head and the angles are cut into `axes` equal parts. A part of the angles holds cosines,
// then sines. With n of each, column i of the head's part turns with column i + n.
struct Rotate {
  Tensor x, angles, out;
  int head_size, axes;
};
INSTEP_KERNEL(Rotate)

Tensor rms_norm(Program& program, Tensor x, std::span<const float> weight, int size, float epsilon);
Tensor layer_norm(Program& program, Tensor x, std::span<const float> weight,
                  std::span<const float> bias, float epsilon);
Tensor pairwise(Program& program, Tensor a, Tensor b, Pairing pairing);
Tensor activate(Program& program, Tensor x, Activation kind);
Tensor gate(Program& program, Tensor gate, Tensor x, Activation kind);
Tensor scale(Program& program, Tensor x, float factor);
Tensor clamp(Program& program, Tensor x, float low, float high);
Tensor rotary_angles(Program& program, std::span<const float> frequencies, float scale);
Tensor multimodal_angles(Program& program, std::span<const float> frequencies, float scale,
                         int row_pairs, int column_pairs);
Tensor rotate(Program& program, Tensor x, Tensor angles, int head_size, int axes);
Tensor concat(Program& program, const std::vector<Tensor>& pieces);
Tensor place_images(Program& program, Tensor x);
Tensor select_outputs(Program& program, Tensor x);
Tensor input(Program& program, int index, int width);

}  // namespace instep
