// Finds one head's keys, values and scales in the pages of a sequence.
#pragma once

#include "ops/attention.h"
#include "simd/dots.h"

namespace instep::INSTEP_ISA {

static_assert(kPageTokens == kLanes, "one vector holds one dimension of a page's keys");

// Whether the cache's elements are codes, which count only with their scales.
template <class Element>
constexpr bool kScaled = std::is_same_v<Element, int8_t>;

// One head of one sequence.
template <class Element>
struct PagedHead {
  PagedHead(const KvLayer& layer, const int32_t* pages, int head)
      : size(layer.head_size),
        padded(layer.padded_size()),
        value_width(round_up(layer.value_size(), kLanes)),
        elements(layer.sides() * kPageTokens * padded),
        value_scales_at(layer.latent ? 0 : layer.blocks() * kPageTokens),
        table(pages),
        stride(layer.page_stride),
        data(layer.data + (layer.latent ? 0 : head * layer.head_bytes())) {}

  Element* keys(int page) const { return reinterpret_cast<Element*>(data + table[page] * stride); }
  Element* values(int page) const { return keys(page) + kPageTokens * padded; }

  // Of the block that has this dimension, one for each token.
  Half* key_scales(int page, int dimension) const {
    return reinterpret_cast<Half*>(keys(page) + elements) + dimension / kScaleBlock * kPageTokens;
  }
  Half* value_scales(int page, int dimension) const {
    return key_scales(page, dimension) + value_scales_at;
  }

  int size, padded, value_width, elements, value_scales_at;
  const int32_t* table;
  size_t stride;
  uint8_t* data;
};

template <class Body>
void with_cache_element(const KvLayer& layer, const Body& body) {
  if (layer.format == KvFormat::float32) body(float{});
  if (layer.format == KvFormat::float16) body(Half{});
  if (layer.format == KvFormat::q8_0) body(int8_t{});
}

// Writes the values that a page of latent keys holds, as [token][dimension].
template <class Element>
void copy_latent_values(const PagedHead<Element>& head, int page, Element* values) {
  using Bits = std::conditional_t<std::is_same_v<Element, Half>, uint16_t, Element>;
  constexpr int kSquare = kLanes * kLanes;
  for (int d = 0; d < head.value_width; d += kLanes) {
    Bits square[kSquare], mixed[kSquare];
    std::memcpy(square, head.keys(page) + d * kPageTokens, sizeof square);
    // Interleaving the halves four times transposes the square, and compilers vectorise it.
    const auto interleave = [](const Bits* from, Bits* to) {
      for (int i = 0; i < kSquare / 2; ++i) {
        to[2 * i] = from[i], to[2 * i + 1] = from[kSquare / 2 + i];
      }
    };
    for (int twice = 0; twice < 2; ++twice) interleave(square, mixed), interleave(mixed, square);
    for (int token = 0; token < kPageTokens; ++token) {
      std::memcpy(values + token * head.value_width + d, square + token * kLanes,
                  kLanes * sizeof(Bits));
    }
  }
}

}  // namespace instep::INSTEP_ISA
