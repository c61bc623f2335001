#include "bindings/bindings.h"
#include "ops/spans.h"

namespace instep {

void bind_span_ops(nb::module_& module, nb::class_<Program>& program) {
  using namespace nb::literals;
  nb::enum_<Pooling>(module, "Pooling")
      .value("mean", Pooling::mean)
      .value("mean_sqrt_len", Pooling::mean_sqrt_len)
      .value("weighted_mean", Pooling::weighted_mean)
      .value("max", Pooling::max)
      .value("last", Pooling::last);

  program.def("look_up", &look_up)
      .def("pool", &pool)
      .def(
          "attend_spans",
          [](Program& self, Tensor queries, Tensor keys, Tensor values, int head_size, float scale,
             std::optional<Vector> bias) {
            return attend_spans(self, queries, keys, values, head_size, scale,
                                bias.value_or(Vector{}).values);
          },
          "queries"_a, "keys"_a, "values"_a, "head_size"_a, "scale"_a, "bias"_a.none());
}

}  // namespace instep
