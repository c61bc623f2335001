#include "weights.h"

#include "bindings/bindings.h"

namespace instep {
namespace {

using namespace nb::literals;

void pack_into(Weight& weight, Device& device, Array<uint8_t> memory, Array<const uint8_t> rows,
               Format source, std::optional<Vector> bias) {
  require(memory.size() >= weight.bytes(), "too little memory for the weight");
  require(rows.size() == weight.outputs * source_row_bytes(source, weight.inputs),
          "the weight has the wrong size");
  require(!bias || bias->values.size() == size_t(weight.outputs), "the bias has the wrong size");
  weight.data = memory.data();
  weight.bias = bias ? bias->values.data() : nullptr;
  nb::gil_scoped_release released;
  pack(weight, rows.data(), source, device.pool);
}

}  // namespace

void bind_weights(nb::module_& module) {
  nb::enum_<Format>(module, "Format")
      .value("float32", Format::float32)
      .value("float16", Format::float16)
      .value("bfloat16", Format::bfloat16)
      .value("q8_0", Format::q8_0)
      .value("q4_0", Format::q4_0)
      .value("q4_1", Format::q4_1)
      .value("q5_0", Format::q5_0)
      .value("q5_1", Format::q5_1)
      .value("q4_k", Format::q4_k)
      .value("q5_k", Format::q5_k)
      .value("q6_k", Format::q6_k);
  nb::class_<Weight>(module, "Weight")
      .def(nb::init<Format, int, int>(), "format"_a, "outputs"_a, "inputs"_a)
      .def_prop_ro("bytes", &Weight::bytes)
      .def("pack", &pack_into, "device"_a, "memory"_a.noconvert(), "rows"_a, "source"_a,
           "bias"_a.none());
}

}  // namespace instep
