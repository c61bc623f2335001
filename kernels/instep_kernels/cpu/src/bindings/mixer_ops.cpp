#include <nanobind/stl/variant.h>

#include "bindings/bindings.h"
#include "ops/experts.h"
#include "ops/recurrent.h"

namespace instep {
namespace {

using namespace nb::literals;

std::span<const float> values_of(const std::optional<Vector>& vector) {
  return vector ? vector->values : std::span<const float>();
}

void place_state_layer(StateLayer* self, Bytes slots, size_t offset, int size) {
  const size_t slot_bytes = slots.shape(1);
  require(size >= 0 && offset <= slot_bytes && size * sizeof(float) <= slot_bytes - offset &&
              offset % sizeof(float) == 0 && slot_bytes % sizeof(float) == 0,
          "a recurrent layer does not fit its slot");
  new (self) StateLayer{reinterpret_cast<float*>(slots.data() + offset), slot_bytes / sizeof(float),
                        int(slots.shape(0)), size};
}

void bind_recurrent_ops(nb::module_& module, nb::class_<Program>& program) {
  nb::class_<StateLayer>(module, "StateLayer")
      .def("__init__", &place_state_layer, "slots"_a.noconvert(), "offset"_a, "size"_a);
  nb::class_<Decay>(module, "Decay").def("__init__", [](Decay* self, Vector rates, Vector bias) {
    new (self) Decay{rates.values, bias.values};
  });

  program.def(
      "convolve",
      [](Program& self, Tensor x, Vector taps, std::optional<Vector> bias, bool silu,
         StateLayer state) {
        return convolve(self, {x, {}, taps.values, values_of(bias), silu, state});
      },
      "x"_a, "taps"_a, "bias"_a.none(), "silu"_a, "state"_a);
  program.def("mamba2", [](Program& self, Tensor x, Tensor b, Tensor c, Tensor dt, Decay decay,
                           std::pair<float, float> limits, Vector skip, int groups,
                           StateLayer state) {
    return mamba2(
        self, {x, b, c, dt, {}, decay, limits.first, limits.second, skip.values, groups, state});
  });
  program.def("gated_delta", [](Program& self, Tensor queries, Tensor keys, Tensor values,
                                Tensor dt, Tensor beta, Decay decay, int key_heads, bool tiled,
                                StateLayer state) {
    return gated_delta(self, {queries, keys, values, dt, beta, {}, decay, key_heads, tiled, state});
  });
  program.def("deinterleave", &deinterleave);
}

void bind_expert_ops(nb::module_& module, nb::class_<Program>& program) {
  nb::enum_<Scoring>(module, "Scoring")
      .value("softmax", Scoring::softmax)
      .value("sigmoid", Scoring::sigmoid);
  program.def(
      "route",
      [](Program& self, Tensor logits, int chosen, Scoring scoring, std::optional<Vector> bias,
         int groups, int chosen_groups, bool renormalize, float scale,
         std::optional<Vector> expert_scales) {
        return route(self, {logits,
                            {},
                            chosen,
                            scoring,
                            values_of(bias),
                            groups,
                            chosen_groups,
                            renormalize,
                            scale,
                            values_of(expert_scales)});
      },
      "logits"_a, "chosen"_a, "scoring"_a, "selection_bias"_a.none(), "groups"_a, "chosen_groups"_a,
      "renormalize"_a, "scale"_a, "expert_scales"_a.none());
  nb::class_<ClampedSwiglu>(module, "ClampedSwiglu")
      .def(nb::init<float, float>(), "slope"_a, "limit"_a);
  program.def("experts", &experts);
  program.def("experts_up", &experts_up);
  program.def("experts_down", &experts_down);
}

}  // namespace

void bind_mixer_ops(nb::module_& module, nb::class_<Program>& program) {
  bind_recurrent_ops(module, program);
  bind_expert_ops(module, program);
}

}  // namespace instep
