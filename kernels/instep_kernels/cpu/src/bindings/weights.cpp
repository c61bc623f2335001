#include "weights.h"

#include <algorithm>

#include "bindings/bindings.h"

namespace instep {
namespace {

using namespace nb::literals;

void describe(Weight* weight, Format format, int outputs, int inputs, int group, float scale) {
  require(group == 32 || group == 64 || group == 128, "a group must have 32, 64 or 128 inputs");
  require(scale == 1 || format == Format::nvfp4, "only NVFP4 has a scale for the whole weight");
  new (weight) Weight{format, outputs, inputs, nullptr, nullptr, group, scale};
}

void pack_into(Weight& weight, Device& device, Array<uint8_t> memory, Array<const uint8_t> rows,
               Format source, std::optional<Vector> bias,
               std::optional<Array<const int32_t>> order) {
  require(memory.size() >= weight.bytes(), "too little memory for the weight");
  require(rows.size() == weight.outputs * source_row_bytes(source, weight.inputs, weight.group),
          "the weight has the wrong size");
  require(!bias || bias->values.size() == size_t(weight.outputs), "the bias has the wrong size");
  if (order) {
    require(
        weight.quantized() && order->size() == size_t(weight.inputs) &&
            std::ranges::all_of(view(*order), [&](int k) { return k >= 0 && k < weight.inputs; }),
        "the order does not fit the weight");
    weight.order = order->data();
  }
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
      .value("q6_k", Format::q6_k)
      .value("q2_k", Format::q2_k)
      .value("q3_k", Format::q3_k)
      .value("iq4_nl", Format::iq4_nl)
      .value("iq4_xs", Format::iq4_xs)
      .value("mxfp4", Format::mxfp4)
      .value("nvfp4", Format::nvfp4)
      .value("i4", Format::i4)
      .value("i8", Format::i8)
      .value("i4z", Format::i4z)
      .value("i8z", Format::i8z);
  nb::class_<Weight>(module, "Weight")
      .def("__init__", &describe, "format"_a, "outputs"_a, "inputs"_a, "group"_a = kBlock,
           "scale"_a = 1.0f)
      .def_prop_ro("quantized", &Weight::quantized)
      .def_prop_ro("bytes", &Weight::bytes)
      .def("pack", &pack_into, "device"_a, "memory"_a.noconvert(), "rows"_a, "source"_a,
           "bias"_a.none(), "order"_a.noconvert() = nb::none());
}

}  // namespace instep
