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

Tensor for_visits(Program& program, Tensor routes, int width) {
  return program.new_tensor(routes.width / 2 * width, routes.rows);
}

// Gives the op its tensors from `x` to `activated`.
void plan_up(Program& program, Experts& op, const std::vector<Weight>& gates,
             const std::vector<Weight>& ups, int inner) {
  require(!ups.empty() && (gates.empty() || gates.size() == ups.size()),
          "every expert needs the same matrices");
  require(op.routes.rows == op.x.rows && op.routes.width % 2 == 0, "routes do not fit their rows");
  const bool fused = gates.empty() && ups[0].outputs == 2 * inner;
  require(
      all_like(gates, inner, op.x.width) && all_like(ups, fused ? 2 * inner : inner, op.x.width),
      "an expert's matrices do not fit its input or one another");
  require(fused || !gates.empty() || std::holds_alternative<Activation>(op.activation),
          "a clamped SwiGLU needs a gate");
  op.gathered = for_visits(program, op.routes, op.x.width);
  op.raised = for_visits(program, op.routes, fused || !gates.empty() ? 2 * inner : inner);
  op.activated = for_visits(program, op.routes, inner);
}

// Gives the op its tensors after `activated`.
void plan_down(Program& program, Experts& op, const std::vector<Weight>& downs) {
  require(!downs.empty(), "every expert needs the same matrices");
  const int inner = downs[0].inputs, outputs = downs[0].outputs;
  require(all_like(downs, outputs, inner) && op.activated.rows == op.routes.rows &&
              op.activated.width == op.routes.width / 2 * inner,
          "an expert's matrices do not fit its input or one another");
  op.lowered = for_visits(program, op.routes, outputs);
  op.out = program.new_tensor(outputs, op.routes.rows);
}

void append(Program& program, const Experts& planned, const std::vector<Weight>& gates,
            const std::vector<Weight>& ups, const std::vector<Weight>& downs) {
  std::vector<Tensor> touched{planned.routes, planned.activated};
  if (!ups.empty()) touched.insert(touched.end(), {planned.x, planned.gathered, planned.raised});
  if (!downs.empty()) touched.insert(touched.end(), {planned.lowered, planned.out});
  const int count = int(std::max(ups.size(), downs.size()));
  program.append_call(touched, [=](const Context& context) {
    const auto [busy, visits] = assign(context[planned.routes], count);
    Experts op = planned;
    op.gates = gates;
    op.ups = ups;
    op.downs = downs;
    op.busy = busy;
    op.visits = visits;
    if (!busy.empty()) dispatch(context.device.isa, op, context);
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
               ExpertActivation activation) {
  require(!downs.empty() && downs.size() == ups.size(), "every expert needs the same matrices");
  Experts op{};
  op.x = x;
  op.routes = routes;
  op.activation = activation;
  plan_up(program, op, gates, ups, downs[0].inputs);
  plan_down(program, op, downs);
  append(program, op, gates, ups, downs);
  return op.out;
}

Tensor experts_up(Program& program, Tensor x, Tensor routes, const std::vector<Weight>& gates,
                  const std::vector<Weight>& ups, int inner, ExpertActivation activation) {
  Experts op{};
  op.x = x;
  op.routes = routes;
  op.activation = activation;
  plan_up(program, op, gates, ups, inner);
  append(program, op, gates, ups, {});
  return op.activated;
}

Tensor experts_down(Program& program, Tensor activated, Tensor routes,
                    const std::vector<Weight>& downs) {
  Experts op{};
  op.activated = activated;
  op.routes = routes;
  plan_down(program, op, downs);
  append(program, op, {}, {}, downs);
  return op.out;
}

}  // namespace instep
