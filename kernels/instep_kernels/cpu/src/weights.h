// Weight matrices, repacked so that each vector lane owns one output column.
//
// Outputs are cut into panels of 32, padded with zeros. A float panel holds its 32 outputs'
// weights for input 0, then for input 1, and so on. A quantised panel is a row of strips.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "scalar.h"
#include "strips.h"
#include "thread_pool.h"

namespace instep {

// clang-format off
enum class Format {
  float32, float16, bfloat16,
  q8_0, q4_0, q4_1, q5_0, q5_1, q4_k, q5_k, q6_k, q2_k, q3_k, iq4_nl, iq4_xs, mxfp4, nvfp4,
  i4, i8, i4z, i8z,  // Integer groups, without a zero point and with one.
};
// clang-format on

// Calls `body` with the type of a float format's elements; does nothing for other formats.
template <class Body>
void with_element(Format format, const Body& body) {
  if (format == Format::float32) body(std::type_identity<float>{});
  if (format == Format::float16) body(std::type_identity<Half>{});
  if (format == Format::bfloat16) body(std::type_identity<BFloat>{});
}

// Calls `body` with the type of a quantised format's strips; does nothing for other formats.
template <class Body>
void with_strip(Format format, const Body& body) {
  if (format == Format::q8_0) body(std::type_identity<CenteredStrip<8>>{});
  if (format == Format::q4_0) body(std::type_identity<CenteredStrip<4>>{});
  if (format == Format::q5_0) body(std::type_identity<CenteredStrip<5>>{});
  if (format == Format::q4_1) body(std::type_identity<OffsetStrip<4>>{});
  if (format == Format::q5_1) body(std::type_identity<OffsetStrip<5>>{});
  if (format == Format::q4_k) body(std::type_identity<LongOffsetStrip<4>>{});
  if (format == Format::q5_k) body(std::type_identity<LongOffsetStrip<5>>{});
  if (format == Format::q6_k) body(std::type_identity<LongCenteredStrip>{});
  if (format == Format::q2_k) body(std::type_identity<LongOffsetStrip<2>>{});
  if (format == Format::q3_k) body(std::type_identity<Q3Strip>{});
  if (format == Format::iq4_nl) body(std::type_identity<Iq4Strip>{});
  if (format == Format::iq4_xs) body(std::type_identity<LongIq4Strip>{});
  if (format == Format::mxfp4) body(std::type_identity<Mxfp4Strip>{});
  if (format == Format::nvfp4) body(std::type_identity<Nvfp4Strip>{});
  if (format == Format::i4) body(std::type_identity<GroupStrip<4>>{});
  if (format == Format::i8) body(std::type_identity<GroupStrip<8>>{});
  if (format == Format::i4z) body(std::type_identity<ZeroPointStrip<4>>{});
  if (format == Format::i8z) body(std::type_identity<ZeroPointStrip<8>>{});
}

// A view: whoever packs a weight keeps its memory alive.
struct Weight {
  Format format;
  int outputs, inputs;
  uint8_t* data = nullptr;
  const float* bias = nullptr;
  int group = kBlock;              // How many inputs share a scale, in the integer formats.
  float scale = 1;                 // A factor on every weight of NVFP4.
  const int32_t* order = nullptr;  // The input that each quantised column multiplies, if permuted.

  bool quantized() const { return format >= Format::q8_0; }
  int panels() const { return ceil_div(outputs, kPanel); }
  size_t panel_bytes() const;
  size_t bytes() const { return panels() * panel_bytes(); }
  uint8_t* panel(int index) const { return data + index * panel_bytes(); }
};

// The size of one output's weights before packing: plain floats, or blocks as GGUF stores them.
size_t source_row_bytes(Format source, int inputs, int group = kBlock);

// Fills `weight.data` from rows of format `source`. That is the weight's own format, except that
// Q8_0 can also be rounded from floats.
void pack(const Weight& weight, const void* rows, Format source, ThreadPool& pool);

// One output's weights as floats.
void unpack_row(const Weight& weight, int output, float* out);

}  // namespace instep
