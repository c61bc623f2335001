#include "ops/linear.h"

#include <algorithm>

namespace instep {

std::vector<Tensor> project(Program& program, Tensor x, const std::vector<Weight>& weights,
                            std::shared_ptr<Handover> handover) {
  std::vector<Linear> ops;  // One for each order of the inputs.
  std::vector<Tensor> outs;
  for (const Weight& weight : weights) {
    require(weight.inputs == x.width, "a weight's inputs differ from the activation's width");
    outs.push_back(program.new_tensor(weight.outputs, x.rows));
    auto op = std::ranges::find(ops, weight.order, &Linear::order);
    if (op == ops.end()) op = ops.insert(op, {x, {}, weight.order});
    op->projections.push_back({weight, outs.back()});
  }
  for (const Linear& op : ops) {
    std::vector<Tensor> touched;
    for (const Projection& projection : op.projections) touched.push_back(projection.out);
    touched.push_back(x);
    if (!handover || &op != &ops.back()) {
      program.append(touched, op);
      continue;
    }
    const auto quantizes = [](const Projection& each) { return each.weight.quantized(); };
    if (!op.order && std::ranges::any_of(op.projections, quantizes)) handover->quantized = x;
    program.append_call(touched, [op = op, handover,
                                  reads = std::vector<Extent>()](const Context& context) mutable {
      reads.clear();
      if (handover->list_reads) handover->list_reads(*context.step, reads);
      op.upcoming = reads.data();
      op.upcoming_count = int(reads.size());
      dispatch(context.device.isa, op, context);
    });
  }
  return outs;
}

Tensor embed(Program& program, const Weight& table, std::optional<int> first) {
  require(!table.order, "an embedding's columns cannot be permuted");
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
