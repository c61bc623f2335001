#include "ops/linear.h"

#include <algorithm>

namespace instep {

std::vector<Tensor> project(Program& program, Tensor x, const std::vector<Weight>& weights) {
  Linear op{x, {}};
  std::vector<Tensor> outs;
  for (const Weight& weight : weights) {
    require(weight.inputs == x.width, "a weight's inputs differ from the activation's width");
    outs.push_back(program.new_tensor(weight.outputs, x.rows));
    op.projections.push_back({weight, outs.back()});
  }
  std::vector<Tensor> touched = outs;
  touched.push_back(x);
  program.append(touched, op);
  return outs;
}

Tensor embed(Program& program, const Weight& table, std::optional<int> first) {
  const Tensor result = program.new_tensor(table.inputs, RowSet::tokens);
  program.append_call({result}, [=](const Context& context) {
    const Matrix out = context[result];
    context.device.pool.for_each(out.rows, out.width, [&](int row) {
      const int index = context.step->tokens[row] - first.value_or(0);
      if (index >= 0 && index < table.outputs) return unpack_row(table, index, out.row(row));
      require(first.has_value(), "a token is outside the vocabulary");
      std::fill_n(out.row(row), out.width, 0.0f);
    });
  });
  return result;
}

}  // namespace instep
