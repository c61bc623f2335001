#include "ops/rowwise.h"

#include <algorithm>

#include "scalar.h"

namespace instep {

Tensor rms_norm(Program& program, Tensor x, std::span<const float> weight, float epsilon) {
  require(!weight.empty() && x.width % weight.size() == 0,
          "a norm's weight does not fit its input");
  const Tensor out = program.new_like(x);
  program.append({x, out}, RmsNorm{x, out, weight, epsilon});
  return out;
}

Tensor pairwise(Program& program, Tensor a, Tensor b, Pairing pairing) {
  require(a.width == b.width && a.rows == b.rows, "two activations differ in shape");
  const Tensor out = program.new_like(a);
  program.append({a, b, out}, Pairwise{a, b, out, pairing});
  return out;
}

Tensor rotary_angles(Program& program, std::span<const float> frequencies, float scale) {
  const int pairs = int(frequencies.size());
  const Tensor result = program.new_tensor(2 * pairs, RowSet::tokens);
  program.append_call({result}, [=](const Context& context) {
    const Matrix out = context[result];
    context.device.pool.for_each(out.rows, 16 * pairs, [&](int row) {
      for (int i = 0; i < pairs; ++i) {
        // The angle is a float product, as it was when the model was trained.
        const SinCos turn = sin_cos(float(context.step->positions[row]) * frequencies[i]);
        out.row(row)[i] = turn.cos * scale;
        out.row(row)[pairs + i] = turn.sin * scale;
      }
    });
  });
  return result;
}

Tensor rotate(Program& program, Tensor x, Tensor angles, int head_size) {
  require(x.rows == angles.rows && angles.width <= head_size && x.width % head_size == 0,
          "rotary angles do not fit the heads");
  const Tensor out = program.new_like(x);
  program.append({x, angles, out}, Rotate{x, angles, out, head_size});
  return out;
}

Tensor select_outputs(Program& program, Tensor x) {
  require(x.rows == RowSet::tokens, "outputs are selected from a tensor with a row for each token");
  const Tensor result = program.new_tensor(x.width, RowSet::outputs);
  program.append_call({x, result}, [=](const Context& context) {
    const Matrix in = context[x], out = context[result];
    for (int row = 0; row < out.rows; ++row) {
      std::copy_n(in.row(context.step->outputs[row]), out.width, out.row(row));
    }
  });
  return result;
}

Tensor input(Program& program, int index, int width) {
  const Tensor result = program.new_tensor(width, RowSet::tokens);
  program.append_call({result}, [=](const Context& context) {
    const Matrix out = context[result];
    const std::span<const float> given = context.step->inputs.at(index);
    require(given.size() == size_t(out.rows) * width, "an input has the wrong shape");
    std::copy(given.begin(), given.end(), out.data);
  });
  return result;
}

}  // namespace instep
