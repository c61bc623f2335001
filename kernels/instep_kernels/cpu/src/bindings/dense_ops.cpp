#include "bindings/bindings.h"
#include "ops/attention.h"
#include "ops/linear.h"
#include "ops/rowwise.h"

namespace instep {
namespace {

using namespace nb::literals;

void place_kv_layer(KvLayer* self, Bytes pages, size_t offset, int group, int heads, int head_size,
                    int window, bool half) {
  const KvLayer layer{pages.data() + offset,
                      pages.shape(1),
                      int(pages.shape(0)),
                      group,
                      heads,
                      head_size,
                      window,
                      half};
  require(group >= 0 && heads > 0 && head_size > 0 && window >= 0, "a cache layer has no size");
  require(offset + layer.bytes() <= layer.page_stride, "a cache layer does not fit its page");
  new (self) KvLayer(layer);
}

}  // namespace

void bind_dense_ops(nb::module_& module, nb::class_<Program>& program) {
  nb::class_<KvLayer>(module, "KvLayer")
      .def("__init__", &place_kv_layer, "pages"_a.noconvert(), "offset"_a, "group"_a, "heads"_a,
           "head_size"_a, "window"_a, "half"_a);
  nb::enum_<Pairing>(module, "Pairing")
      .value("add", Pairing::add)
      .value("silu_multiply", Pairing::silu_multiply);

  program.def("input", &input)
      .def("embed", &embed)
      .def("project", &project)
      .def("rms_norm", [](Program& self, Tensor x, Vector weight,
                          float epsilon) { return rms_norm(self, x, weight.values, epsilon); })
      .def("pairwise", &pairwise)
      .def("rotary_angles",
           [](Program& self, Vector frequencies, float scale) {
             return rotary_angles(self, frequencies.values, scale);
           })
      .def("rotate", &rotate)
      .def("store_kv", &store_kv)
      .def("attend", &attend)
      .def("select_outputs", &select_outputs);
}

}  // namespace instep
