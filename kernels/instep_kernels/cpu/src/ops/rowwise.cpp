#include "ops/rowwise.h"

#include <algorithm>

#include "scalar.h"

namespace instep {

namespace {

void require_alike(Tensor a, Tensor b) {
  require(a.width == b.width && a.rows == b.rows, "two activations differ in shape");
}

}  // namespace

Tensor rms_norm(Program& program, Tensor x, std::span<const float> weight, int size,
                float epsilon) {
  const int width = int(weight.size());
  require(size > 0 && x.width % size == 0 && (width == 0 || width == size || width == x.width),
          "a norm does not fit its input");
  const Tensor out = program.new_like(x);
  program.append({x, out}, RmsNorm{x, out, weight, size, epsilon});
  return out;
}

Tensor layer_norm(Program& program, Tensor x, std::span<const float> weight,
                  std::span<const float> bias, float epsilon) {
  require(int(weight.size()) == x.width && int(bias.size()) == x.width,
          "a norm does not fit its input");
  const Tensor out = program.new_like(x);
  program.append({x, out}, LayerNorm{x, out, weight, bias, epsilon});
  return out;
}

Tensor pairwise(Program& program, Tensor a, Tensor b, Pairing pairing) {
  require_alike(a, b);
  const Tensor out = program.new_like(a);
  program.append({a, b, out}, Pairwise{a, b, out, pairing});
  return out;
}

Tensor activate(Program& program, Tensor x, Activation kind) {
  const Tensor out = program.new_like(x);
  program.append({x, out}, Activate{x, out, kind});
  return out;
}

Tensor gate(Program& program, Tensor gate, Tensor x, Activation kind) {
  require_alike(gate, x);
  const Tensor out = program.new_like(x);
  program.append({gate, x, out}, Gate{gate, x, out, kind});
  return out;
}

Tensor scale(Program& program, Tensor x, float factor) {
  const Tensor out = program.new_like(x);
  program.append({x, out}, Scale{x, out, factor});
  return out;
}

Tensor clamp(Program& program, Tensor x, float low, float high) {
  const Tensor out = program.new_like(x);
  program.append({x, out}, Clamp{x, out, low, high});
  return out;
}

// `position(step, row, pair)` is what each frequency is multiplied by.
template <class Position>
static Tensor angles_at(Program& program, std::span<const float> frequencies, float scale,
                        Position position) {
  const int pairs = int(frequencies.size());
  const Tensor result = program.new_tensor(2 * pairs, RowSet::tokens);
  program.append_call({result}, [=](const Context& context) {
    const Matrix out = context[result];
    context.device.pool.for_each(out.rows, 16 * pairs, [&](int row) {
      for (int i = 0; i < pairs; ++i) {
        // The angle is a float product, as it was when the model was trained.
        const SinCos turn = sin_cos(float(position(*context.step, row, i)) * frequencies[i]);
        out.row(row)[i] = turn.cos * scale;
        out.row(row)[pairs + i] = turn.sin * scale;
      }
    });
  });
  return result;
}

Tensor rotary_angles(Program& program, std::span<const float> frequencies, float scale) {
  return angles_at(program, frequencies, scale,
                   [](const Step& step, int row, int) { return step.positions[row]; });
}

Tensor multimodal_angles(Program& program, std::span<const float> frequencies, float scale,
                         int row_pairs, int column_pairs) {
  return angles_at(program, frequencies, scale, [=](const Step& step, int row, int pair) {
    if (step.rotary_shifts.empty()) return step.positions[row];
    const int turn = pair % kRotaryAxes;
    const int axis = pair / kRotaryAxes < (turn == 1 ? row_pairs : column_pairs) ? turn : 0;
    return step.positions[row] + step.rotary_shifts[row * kRotaryAxes + axis];
  });
}

Tensor rotate(Program& program, Tensor x, Tensor angles, int head_size, int axes) {
  require(x.rows == angles.rows && angles.width <= head_size && x.width % head_size == 0 &&
              axes > 0 && head_size % axes == 0 && angles.width % (2 * axes) == 0,
          "rotary angles do not fit the heads");
  const Tensor out = program.new_like(x);
  program.append({x, angles, out}, Rotate{x, angles, out, head_size, axes});
  return out;
}

Tensor concat(Program& program, const std::vector<Tensor>& pieces) {
  int width = 0;
  for (Tensor piece : pieces) {
    require(piece.rows == pieces[0].rows, "joined activations differ in their rows");
    width += piece.width;
  }
  require(width > 0, "there are no activations to join");
  const Tensor result = program.new_tensor(width, pieces[0].rows);
  std::vector<Tensor> touched = pieces;
  touched.push_back(result);
  program.append_call(touched, [=](const Context& context) {
    const Matrix out = context[result];
    context.device.pool.for_each(out.rows, width, [&](int row) {
      float* next = out.row(row);
      for (Tensor piece : pieces) next = std::copy_n(context[piece].row(row), piece.width, next);
    });
  });
  return result;
}

Tensor place_images(Program& program, Tensor x) {
  require(x.rows == RowSet::tokens, "images are placed in a tensor with a row for each token");
  const Tensor result = concat(program, {x});
  program.append_call({result}, [=](const Context& context) {
    const Step& step = *context.step;
    const Matrix out = context[result];
    require(step.image_embeddings.size() == step.image_rows.size() * out.width,
            "image embeddings have the wrong shape");
    for (size_t i = 0; i < step.image_rows.size(); ++i) {
      std::copy_n(&step.image_embeddings[i * out.width], out.width, out.row(step.image_rows[i]));
    }
  });
  return result;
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
