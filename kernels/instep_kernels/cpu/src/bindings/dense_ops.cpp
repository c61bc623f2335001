#include <nanobind/stl/shared_ptr.h>

#include "bindings/bindings.h"
#include "ops/attention.h"
#include "ops/headwise.h"
#include "ops/linear.h"
#include "ops/rowwise.h"
#include "ops/stored_rows.h"

namespace instep {
namespace {

using namespace nb::literals;

void place_kv_layer(KvLayer* self, Bytes pages, size_t offset, int group, int heads, int head_size,
                    int window, KvFormat format, int first_position, bool sees_own, int latent) {
  const KvLayer layer{pages.data() + offset,
                      pages.shape(1),
                      int(pages.shape(0)),
                      group,
                      heads,
                      head_size,
                      window,
                      format,
                      first_position,
                      sees_own,
                      latent};
  require(group >= 0 && heads > 0 && head_size > 0 && window >= 0 && first_position >= 0,
          "a cache layer has no size");
  require(
      latent == 0 || (heads == 1 && latent > 0 && latent < head_size && latent % kScaleBlock == 0),
      "a latent does not fit its cache layer");
  require(offset + layer.bytes() <= layer.page_stride, "a cache layer does not fit its page");
  new (self) KvLayer(layer);
}

void place_row_layer(RowLayer* self, Bytes pages, size_t offset, int group, int width,
                     bool bfloat) {
  const RowLayer layer{
      pages.data() + offset, pages.shape(1), int(pages.shape(0)), group, width, bfloat};
  require(group >= 0 && width > 0, "a cache layer has no size");
  require(offset + kPageTokens * layer.row_bytes() <= layer.page_stride,
          "a cache layer does not fit its page");
  new (self) RowLayer(layer);
}

}  // namespace

void bind_dense_ops(nb::module_& module, nb::class_<Program>& program) {
  nb::class_<Handover>(module, "Handover").def(nb::init<>());
  nb::enum_<KvFormat>(module, "KvFormat")
      .value("float32", KvFormat::float32)
      .value("float16", KvFormat::float16)
      .value("q8_0", KvFormat::q8_0)
      .value("int16", KvFormat::int16);
  nb::class_<KvLayer>(module, "KvLayer")
      .def("__init__", &place_kv_layer, "pages"_a.noconvert(), "offset"_a, "group"_a, "heads"_a,
           "head_size"_a, "window"_a, "format"_a, "first_position"_a = 0, "sees_own"_a = true,
           "latent"_a = 0);
  nb::class_<RowLayer>(module, "RowLayer")
      .def("__init__", &place_row_layer, "pages"_a.noconvert(), "offset"_a, "group"_a, "width"_a,
           "bfloat"_a);
  nb::enum_<Pairing>(module, "Pairing")
      .value("add", Pairing::add)
      .value("multiply", Pairing::multiply);
  nb::enum_<Activation>(module, "Activation")
      .value("silu", Activation::silu)
      .value("gelu_tanh", Activation::gelu_tanh)
      .value("relu2", Activation::relu2)
      .value("sigmoid", Activation::sigmoid)
      .value("tanh", Activation::tanh)
      .value("gelu", Activation::gelu);

  program.def("input", &input)
      .def("embed", &embed, "table"_a, "first"_a.none() = nb::none())
      .def("project", &project, "x"_a, "weights"_a, "handover"_a = nb::none())
      .def("project_heads", &project_heads)
      .def(
          "rms_norm",
          [](Program& self, Tensor x, std::optional<Vector> weight, float epsilon,
             std::optional<int> size) {
            const auto values = weight.value_or(Vector{}).values;
            return rms_norm(self, x, values, size.value_or(weight ? int(values.size()) : x.width),
                            epsilon);
          },
          "x"_a, "weight"_a.none(), "epsilon"_a, "size"_a.none())
      .def("layer_norm",
           [](Program& self, Tensor x, Vector weight, Vector bias, float epsilon) {
             return layer_norm(self, x, weight.values, bias.values, epsilon);
           })
      .def("pairwise", &pairwise)
      .def("activate", &activate)
      .def("gate", &gate)
      .def("scale", &scale)
      .def("clamp", &clamp)
      .def("concat", &concat)
      .def("place_images", &place_images)
      .def("rotary_angles",
           [](Program& self, Vector frequencies, float scale) {
             return rotary_angles(self, frequencies.values, scale);
           })
      .def("multimodal_angles",
           [](Program& self, Vector frequencies, float scale, int row_pairs, int column_pairs) {
             return multimodal_angles(self, frequencies.values, scale, row_pairs, column_pairs);
           })
      .def("rotate", &rotate)
      .def("rotate_pairs", &rotate_pairs)
      .def("store_kv", &store_kv)
      .def("store_latent", &store_latent)
      .def(
          "attend",
          [](Program& self, Tensor queries, const KvLayer& layer, float scale, bool bidirectional,
             std::optional<Vector> sinks) {
            return attend(self, queries, layer, scale, bidirectional,
                          sinks.value_or(Vector{}).values);
          },
          "queries"_a, "layer"_a, "scale"_a, "bidirectional"_a, "sinks"_a.none() = nb::none())
      .def("store_rows", &store_rows)
      .def("previous_rows", &previous_rows)
      .def("select_outputs", &select_outputs);
}

}  // namespace instep
