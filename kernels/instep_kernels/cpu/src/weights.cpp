#include "weights.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "program.h"

namespace instep {
namespace {

template <class Body>
void with_element(Format format, const Body& body) {
  switch (format) {
    case Format::float32:
      return body(float{});
    case Format::float16:
      return body(Half{});
    case Format::bfloat16:
      return body(BFloat{});
    default:
      require(false, "expected a float format");
  }
}

template <class Element>
void quantize_row(const Element* row, int inputs, Q8Block* blocks, int column) {
  for (int first = 0; first < inputs; first += kBlock, ++blocks) {
    float values[kBlock] = {};
    float peak = 0, poison = 0;
    for (int k = 0; k < std::min(kBlock, inputs - first); ++k) {
      values[k] = to_float(row[first + k]);
      peak = std::max(peak, std::fabs(values[k]));
      poison += values[k] * 0;
    }
    const float scale = peak / 127;
    // A weight that is not finite makes the scale NaN, so that the damage is not hidden.
    blocks->scales[column] = to_half(scale + poison);
    const bool usable = poison == 0 && blocks->scales[column].bits != 0;
    const float inverse = usable ? 1 / scale : 0;
    for (int k = 0; k < kBlock; ++k) {
      // Ties go away from zero, as in GGUF's Q8_0.
      const double scaled = usable ? values[k] * inverse : 0;
      blocks->quads[k / 4][column][k % 4] = uint8_t(128 + int(scaled + std::copysign(0.5, scaled)));
    }
  }
}

}  // namespace

size_t Weight::panel_bytes() const {
  if (format == Format::q8_0) return ceil_div(inputs, kBlock) * sizeof(Q8Block);
  return size_t(inputs) * kPanel * (format == Format::float32 ? 4 : 2);
}

void pack(const Weight& weight, const void* rows, Format source, ThreadPool& pool) {
  require(weight.format == source || weight.format == Format::q8_0,
          "cannot convert between floats");
  with_element(source, [&]<class Element>(Element) {
    pool.for_each(weight.panels(), long(kPanel) * weight.inputs, [&](int index) {
      uint8_t* panel = weight.panel(index);
      std::memset(panel, 0, weight.panel_bytes());
      for (int column = 0; column < std::min(kPanel, weight.outputs - index * kPanel); ++column) {
        const Element* row =
            static_cast<const Element*>(rows) + size_t(index * kPanel + column) * weight.inputs;
        if (weight.format == Format::q8_0) {
          quantize_row(row, weight.inputs, reinterpret_cast<Q8Block*>(panel), column);
        } else {
          Element* out = reinterpret_cast<Element*>(panel) + column;
          for (int k = 0; k < weight.inputs; ++k) out[k * kPanel] = row[k];
        }
      }
    });
  });
}

void unpack_row(const Weight& weight, int output, float* out) {
  const uint8_t* panel = weight.panel(output / kPanel);
  const int column = output % kPanel;
  if (weight.format == Format::q8_0) {
    for (int k = 0; k < weight.inputs; ++k) {
      const Q8Block& block = reinterpret_cast<const Q8Block*>(panel)[k / kBlock];
      out[k] = to_float(block.scales[column]) * (block.quads[k % kBlock / 4][column][k % 4] - 128);
    }
    return;
  }
  with_element(weight.format, [&]<class Element>(Element) {
    const Element* elements = reinterpret_cast<const Element*>(panel) + column;
    for (int k = 0; k < weight.inputs; ++k) out[k] = to_float(elements[k * kPanel]);
  });
}

}  // namespace instep
