#include "ops/experts.h"

#include <algorithm>

namespace instep {
namespace {

struct Assignment {
  std::vector<BusyExpert> busy;
  std::vector<int> visits;
};

// A counting sort of all visits by expert.
Assignment assign(const Matrix& routes, int experts) {
  const int chosen = routes.width / 2;
  Assignment result;
  result.visits.reserve(size_t(routes.rows) * chosen);
  std::vector<int> next(experts);
  for (int row = 0; row < routes.rows; ++row) {
    for (float id : std::span(routes.row(row), chosen)) {
      require(id >= 0 && id < experts, "a route leads to no expert");
      ++next[int(id)];
    }
  }
  for (int id = 0, first = 0; id < experts; ++id) {
    const int count = next[id];
    if (count > 0) result.busy.push_back({id, first, count});
    next[id] = first;
    first += count;
  }
  for (int row = 0; row < routes.rows; ++row) {
    for (float id : std::span(routes.row(row), chosen)) result.visits.push_back(next[int(id)]++);
  }
  return result;
}

bool all_like(const std::vector<Weight>& weights, int outputs, int inputs) {
  return std::ranges::all_of(weights, [&](const Weight& weight) {
    return weight.outputs == outputs && weight.inputs == inputs;
  });
}

}  // namespace

Tensor route(Program& program, Route op) {
  const int count = op.logits.width;
  for (std::span<const float> values : {op.selection_bias, op.expert_scales}) {
    require(values.empty() || values.size() == size_t(count),
            "a router needs one bias or scale for each expert");
  }
  require(op.groups > 0 && count % op.groups == 0 && op.chosen_groups <= op.groups &&
              (op.chosen_groups == op.groups || count / op.groups >= 2),
          "the experts do not fit their groups");
  require(op.chosen > 0 && op.chosen <= op.chosen_groups * (count / op.groups),
          "a router must choose at least one expert, and no more than are open to it");
  op.out = program.new_tensor(2 * op.chosen, op.logits.rows);
  program.append({op.logits, op.out}, op);
  return op.out;
}

Tensor experts(Program& program, Tensor x, Tensor routes, const std::vector<Weight>& gates,
               const std::vector<Weight>& ups, const std::vector<Weight>& downs,
               Activation activation) {
  require(
      !ups.empty() && downs.size() == ups.size() && (gates.empty() || gates.size() == ups.size()),
      "every expert needs the same matrices");
  require(routes.rows == x.rows && routes.width % 2 == 0, "routes do not fit their rows");
  const int chosen = routes.width / 2, inner = downs[0].inputs, outputs = downs[0].outputs;
  const bool fused = gates.empty() && ups[0].outputs == 2 * inner;
  require(all_like(gates, inner, x.width) && all_like(ups, fused ? 2 * inner : inner, x.width) &&
              all_like(downs, outputs, inner),
          "an expert's matrices do not fit its input or one another");

  const auto for_visits = [&](int width) { return program.new_tensor(chosen * width, x.rows); };
  const Tensor out = program.new_tensor(outputs, x.rows), gathered = for_visits(x.width),
               raised = for_visits(fused || !gates.empty() ? 2 * inner : inner),
               activated = for_visits(inner), lowered = for_visits(outputs);
  program.append_call(
      {x, routes, out, gathered, raised, activated, lowered}, [=](const Context& context) {
        const auto [busy, visits] = assign(context[routes], int(ups.size()));
        const Experts op{x,     routes, out,   gathered,   raised, activated, lowered,
                         gates, ups,    downs, activation, busy,   visits};
        if (!busy.empty()) dispatch(context.device.isa, op, context);
      });
  return out;
}

}  // namespace instep
