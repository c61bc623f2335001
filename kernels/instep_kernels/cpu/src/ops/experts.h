// Selects a few experts for each row, and runs each expert once over all of its rows.
#pragma once

#include <variant>

#include "ops/activation.h"
#include "program.h"
#include "weights.h"

namespace instep {

enum class Scoring { softmax, sigmoid };

// As instep_kernels.mixer_ops.Routing documents it. `out` holds ids, then weights.
struct Route {
  Tensor logits, out;
  int chosen;
  Scoring scoring;
  std::span<const float> selection_bias;
  int groups, chosen_groups;
  bool renormalize;
  float scale;
  std::span<const float> expert_scales;
};
INSTEP_KERNEL(Route)

// An expert that has work in this step. A visit is one row's use of one expert, and visits are
// numbered so that each expert's are consecutive.
struct BusyExpert {
  int id, first_visit, visits;
};

// As instep_kernels.mixer_ops.ClampedSwiglu documents it.
struct ClampedSwiglu {
  float slope, limit;
};
using ExpertActivation = std::variant<Activation, ClampedSwiglu>;

struct Experts {
  Tensor x, routes, out;
  // Working memory, each as long as all visits together.
  Tensor gathered, raised, activated, lowered;
  // With no gates, an `up` twice as wide as `down` holds the gate's outputs and then its own.
  // With no ups the op starts from `activated`, and with no downs it ends there.
  std::span<const Weight> gates, ups, downs;
  ExpertActivation activation;
  std::span<const BusyExpert> busy;
  std::span<const int> visits;  // For each row, the visit to each of its experts.
};
INSTEP_KERNEL(Experts)

// Checks the op, gives it an `out` and returns that.
Tensor route(Program& program, Route op);
Tensor experts(Program& program, Tensor x, Tensor routes, const std::vector<Weight>& gates,
               const std::vector<Weight>& ups, const std::vector<Weight>& downs,
               ExpertActivation activation);

// The two halves of `experts`, for ranks that gather the activations in between. Those have `inner`
// columns for each visit, in the order of the visits' numbers.
Tensor experts_up(Program& program, Tensor x, Tensor routes, const std::vector<Weight>& gates,
                  const std::vector<Weight>& ups, int inner, ExpertActivation activation);
Tensor experts_down(Program& program, Tensor activated, Tensor routes,
                    const std::vector<Weight>& downs);

}  // namespace instep
