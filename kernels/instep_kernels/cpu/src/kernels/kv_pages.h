// Finds one head's keys, values and scales in the pages of a sequence.
#pragma once

#include "ops/attention.h"
#include "simd/dots.h"

namespace instep::INSTEP_ISA {

static_assert(kPageTokens == kLanes, "one vector holds one dimension of a page's keys");

// Whether the cache's elements are Q8_0's codes, which their scales turn into floats.
template <class Element>
constexpr bool kScaled = std::is_same_v<Element, int8_t>;

// Whether they are 16-bit codes, which lie in pairs and are multiplied as integers.
template <class Element>
constexpr bool kPaired = std::is_same_v<Element, int16_t>;

// One head of one sequence.
template <class Element>
struct PagedHead {
  using Scale = std::conditional_t<kPaired<Element>, BFloat, Half>;

  PagedHead(const KvLayer& layer, const int32_t* pages, int head)
      : size(layer.head_size),
        padded(layer.padded_size()),
        value_width(round_up(layer.value_size(), kLanes)),
        elements(layer.sides() * kPageTokens * padded),
        value_scales_at(layer.latent ? 0 : layer.scales() * kPageTokens),
        table(pages),
        stride(layer.page_stride),
        data(layer.data + (layer.latent ? 0 : head * layer.head_bytes())) {}

  Element* keys(int page) const { return reinterpret_cast<Element*>(data + table[page] * stride); }
  Element* values(int page) const { return keys(page) + kPageTokens * padded; }

  // Of the block that has this dimension, one for each token.
  Scale* key_scales(int page, int dimension = 0) const {
    return reinterpret_cast<Scale*>(keys(page) + elements) + dimension / kScaleBlock * kPageTokens;
  }
  Scale* value_scales(int page, int dimension = 0) const {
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
  if (layer.format == KvFormat::int16) body(int16_t{});
}

// Interleaves the two halves of `from`, in units of `Unit` elements. Compilers vectorise it.
template <int Count, int Unit = 1, class Element>
INSTEP_INLINE void interleave(const Element* from, Element* to) {
  constexpr size_t kBytes = Unit * sizeof(Element);
  for (int i = 0; i < Count / 2; i += Unit) {
    std::memcpy(to + 2 * i, from + i, kBytes);
    std::memcpy(to + 2 * i + Unit, from + Count / 2 + i, kBytes);
  }
}

// Writes the values that a page of latent keys holds, in the order that values have.
template <class Element>
void copy_latent_values(const PagedHead<Element>& head, int page, Element* values) {
  constexpr int kSquare = kLanes * kLanes;
  for (int d = 0; d < head.value_width; d += kLanes) {
    Element square[kSquare], mixed[kSquare];
    std::memcpy(square, head.keys(page) + d * kPageTokens, sizeof square);
    // Each interleaving halves the number of rows, so a few transpose the square.
    if constexpr (kPaired<Element>) {
      interleave<kSquare, 2>(square, mixed), interleave<kSquare, 2>(mixed, square);
      interleave<kSquare, 2>(square, mixed);
      for (int token = 0; token < kPageTokens; token += 2) {
        interleave<2 * kLanes>(mixed + token * kLanes, values + token * head.value_width + 2 * d);
      }
    } else {
      for (int twice = 0; twice < 2; ++twice) {
        interleave<kSquare>(square, mixed), interleave<kSquare>(mixed, square);
      }
      for (int token = 0; token < kPageTokens; ++token) {
        std::memcpy(values + token * head.value_width + d, square + token * kLanes,
                    kLanes * sizeof(Element));
      }
    }
  }
}

}  // namespace instep::INSTEP_ISA
