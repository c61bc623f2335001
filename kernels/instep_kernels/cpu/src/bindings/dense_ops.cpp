#include "bindings/bindings.h"
#include "ops/attention.h"
#include "ops/linear.h"
#include "ops/rowwise.h"

namespace instep {
namespace {

using namespace nb::literals;

void pack_into(Weight& weight, Device& device, Array<uint8_t> memory, Array<const uint8_t> rows,
               Format source, std::optional<Vector> bias) {
  const size_t element = source == Format::float32 ? 4 : 2;
  require(memory.size() >= weight.bytes(), "too little memory for the weight");
  require(rows.size() == size_t(weight.outputs) * weight.inputs * element,
          "the weight has the wrong size");
  require(!bias || bias->values.size() == size_t(weight.outputs), "the bias has the wrong size");
  weight.data = memory.data();
  weight.bias = bias ? bias->values.data() : nullptr;
  nb::gil_scoped_release released;
  pack(weight, rows.data(), source, device.pool);
}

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
  nb::enum_<Format>(module, "Format")
      .value("float32", Format::float32)
      .value("float16", Format::float16)
      .value("bfloat16", Format::bfloat16)
      .value("q8_0", Format::q8_0);
  nb::class_<Weight>(module, "Weight")
      .def(nb::init<Format, int, int>(), "format"_a, "outputs"_a, "inputs"_a)
      .def_prop_ro("bytes", &Weight::bytes)
      .def("pack", &pack_into, "device"_a, "memory"_a.noconvert(), "rows"_a, "source"_a,
           "bias"_a.none());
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
