#include "ops/headwise.h"

#include <algorithm>

namespace instep {

Tensor project_heads(Program& program, Tensor x, const std::vector<Weight>& weights) {
  const int heads = int(weights.size());
  require(heads > 0 && x.width % heads == 0 && weights[0].inputs <= x.width / heads,
          "the weights do not fit the heads");
  const Weight& first = weights[0];
  for (const Weight& weight : weights) {
    require(weight.format == first.format && weight.inputs == first.inputs &&
                weight.outputs == first.outputs,
            "the heads' weights differ in shape or in format");
    require(!weight.order, "a head's columns cannot be permuted");
  }
  const Tensor out = program.new_tensor(x.width + heads * (first.outputs - first.inputs), x.rows);
  program.append({x, out}, HeadLinear{x, out, weights});
  return out;
}

Tensor rotate_pairs(Program& program, Tensor x, Tensor angles, int head_size) {
  require(x.rows == angles.rows && angles.width % 2 == 0 && head_size > 0 &&
              angles.width <= head_size && x.width % head_size == 0,
          "rotary angles do not fit the heads");
  const Tensor result = program.new_like(x);
  program.append_call({x, angles, result}, [=](const Context& context) {
    const Matrix in = context[x], turns = context[angles], out = context[result];
    const int pairs = angles.width / 2, kept = head_size - angles.width;
    context.device.pool.for_each(in.rows, in.width, [&](int row) {
      const float *cos = turns.row(row), *sin = cos + pairs;
      for (int head = 0; head < in.width; head += head_size) {
        const float* from = in.row(row) + head + kept;
        float* to = std::copy_n(from - kept, kept, out.row(row) + head);
        // In two passes, so that no compiler sees a complex product, which it may fuse.
        for (int i = 0; i < pairs; ++i) to[2 * i] = from[2 * i] * cos[i] - from[2 * i + 1] * sin[i];
        for (int i = 0; i < pairs; ++i) {
          to[2 * i + 1] = from[2 * i + 1] * cos[i] + from[2 * i] * sin[i];
        }
      }
    });
  });
  return result;
}

}  // namespace instep
