#include "ops/linear.h"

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

Tensor embed(Program& program, const Weight& table) {
  const Tensor result = program.new_tensor(table.inputs, RowSet::tokens);
  program.append_call({result}, [=](const Context& context) {
    const Matrix out = context[result];
    context.device.pool.for_each(out.rows, out.width, [&](int row) {
      const int token = context.step->tokens[row];
      require(token >= 0 && token < table.outputs, "a token is outside the vocabulary");
      unpack_row(table, token, out.row(row));
    });
  });
  return result;
}

}  // namespace instep
