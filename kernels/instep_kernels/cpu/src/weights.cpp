#include "weights.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "float_mode.h"
#include "gguf_blocks.h"
#include "program.h"

namespace instep {
namespace {

template <class Element>
void round_row(const Element* row, int inputs, CenteredStrip<8>* strips, int column) {
  for (int first = 0; first < inputs; first += kBlock, ++strips) {
    float values[kBlock] = {};
    for (int k = 0; k < std::min(kBlock, inputs - first); ++k) values[k] = to_float(row[first + k]);
    const float peak = largest_magnitude(values), scale = peak / 127;
    // A weight that is not finite makes the scale NaN, so that the damage is not hidden.
    strips->scales[column] = to_half(std::isfinite(peak) ? scale : NAN);
    if (!std::isfinite(peak) || strips->scales[column].bits == 0) {
      put_codes(strips->blocks[0], column, [](int) { return 128; });
      continue;
    }
    const float inverse = 1 / scale;
    put_codes(strips->blocks[0], column, [&](int k) {
      // Ties go away from zero, as in GGUF's Q8_0. Adding a whole half would round 0.49999997 up.
      const float scaled = values[k] * inverse;
      return 128 + int(scaled + std::copysign(0x1.fffffep-2f, scaled));
    });
  }
}

void pack_row(const Weight& weight, const uint8_t* row, Format source, uint8_t* panel, int column) {
  with_element(source, [&]<class Element>(std::type_identity<Element>) {
    const Element* elements = reinterpret_cast<const Element*>(row);
    if (weight.quantized()) {
      round_row(elements, weight.inputs, reinterpret_cast<CenteredStrip<8>*>(panel), column);
    } else {
      Element* out = reinterpret_cast<Element*>(panel) + column;
      for (int k = 0; k < weight.inputs; ++k) out[k * kPanel] = elements[k];
    }
  });
  with_strip(source, [&]<class Strip>(std::type_identity<Strip>) {
    const int group = weight.group;
    for (int i = 0; i < weight.inputs / (strip_blocks<Strip>(group) * kBlock); ++i) {
      put_source(*reinterpret_cast<Strip*>(panel + i * strip_bytes<Strip>(group)), column,
                 row + i * source_bytes<Strip>(group), group);
    }
  });
}

template <class Strip>
void unpack_block(const Strip& strip, int block, int column, float (&out)[kBlock]) {
  uint32_t quads[kQuads] = {};
#pragma GCC unroll 24
  for (int i = 0; i < 3 * kQuads; ++i) {
    const Piece piece = piece_of(Strip::kBits, i / 3, i % 3);
    const uint32_t plane = strip.blocks[block].plane(piece.plane)[column];
    quads[i / 3] |= plane >> piece.shift & piece.mask * 0x01010101u;
  }
  uint8_t codes[kBlock];
  std::memcpy(codes, quads, sizeof codes);
  if constexpr (Strip::kHasLevels) {
    for (uint8_t& code : codes) code = Strip::kLevels.of[code];
  }
  int zero = Strip::kZero;
  if constexpr (Strip::kHasZeroPoints) zero -= int(to_float(strip.offsets[column]));

  constexpr int kScales = Strip::kScalesPerBlock, kGroup = kBlock / kScales;
  for (int group = 0; group < kScales; ++group) {
    float* values = out + group * kGroup;
    float scale = to_float(Strip::scales_of(strip, block, group)[column]);
    if constexpr (Strip::kHasMultiples) scale *= Strip::multiples_of(strip, block, group)[column];
    for (int k = 0; k < kGroup; ++k) values[k] = scale * (codes[group * kGroup + k] - zero);
    if constexpr (Strip::kMinsPerBlock > 0) {
      float min = to_float(strip.mins[column]);
      if constexpr (Strip::kHasMultiples) {
        int multiple = 0;
        for (int i = group; i < kScales; ++i)
          multiple += strip.blocks[block].min_multiples[i][column];
        min *= multiple;
      }
      for (int k = 0; k < kGroup; ++k) values[k] += min;
    }
  }
}

}  // namespace

size_t Weight::panel_bytes() const {
  size_t bytes = 0;
  with_element(format, [&]<class Element>(std::type_identity<Element>) {
    bytes = sizeof(Element) * kPanel * inputs;
  });
  with_strip(format, [&]<class Strip>(std::type_identity<Strip>) {
    bytes = strip_bytes<Strip>(group) * ceil_div(inputs, strip_blocks<Strip>(group) * kBlock);
  });
  return bytes;
}

size_t source_row_bytes(Format source, int inputs, int group) {
  size_t bytes = 0;
  with_element(source, [&]<class Element>(std::type_identity<Element>) {
    bytes = sizeof(Element) * inputs;
  });
  with_strip(source, [&]<class Strip>(std::type_identity<Strip>) {
    const int each = strip_blocks<Strip>(group) * kBlock;
    require(inputs % each == 0, "a quantised row must be whole blocks");
    bytes = source_bytes<Strip>(group) * (inputs / each);
  });
  return bytes;
}

void pack(const Weight& weight, const void* rows, Format source, ThreadPool& pool) {
  require(weight.format == source || (weight.format == Format::q8_0 && source < Format::q8_0),
          "the only conversion is from floats to Q8_0");
  const DefaultFloatMode mode;
  const size_t row_bytes = source_row_bytes(source, weight.inputs, weight.group);
  pool.for_each(weight.panels(), long(kPanel) * weight.inputs, [&](int index) {
    uint8_t* panel = weight.panel(index);
    std::memset(panel, 0, weight.panel_bytes());
    for (int column = 0; column < std::min(kPanel, weight.outputs - index * kPanel); ++column) {
      const size_t output = index * kPanel + column;
      pack_row(weight, static_cast<const uint8_t*>(rows) + output * row_bytes, source, panel,
               column);
    }
  });
}

void unpack_row(const Weight& weight, int output, float* out) {
  const uint8_t* panel = weight.panel(output / kPanel);
  const int column = output % kPanel;
  with_element(weight.format, [&]<class Element>(std::type_identity<Element>) {
    const Element* elements = reinterpret_cast<const Element*>(panel) + column;
    for (int k = 0; k < weight.inputs; ++k) out[k] = to_float(elements[k * kPanel]);
  });
  with_strip(weight.format, [&]<class Strip>(std::type_identity<Strip>) {
    const int blocks = strip_blocks<Strip>(weight.group);
    for (int block = 0, first = 0; first < weight.inputs; ++block, first += kBlock) {
      float values[kBlock];
      const uint8_t* strip = panel + block / blocks * strip_bytes<Strip>(weight.group);
      unpack_block(*reinterpret_cast<const Strip*>(strip), block % blocks, column, values);
      if (weight.scale != 1) {
        for (float& value : values) value *= weight.scale;
      }
      std::copy_n(values, std::min(kBlock, weight.inputs - first), out + first);
    }
  });
}

}  // namespace instep
