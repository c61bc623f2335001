#include "weights.h"

#include "bindings/bindings.h"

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

}  // namespace

void bind_weights(nb::module_& module) {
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
}

}  // namespace instep
