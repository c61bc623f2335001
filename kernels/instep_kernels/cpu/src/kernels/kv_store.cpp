// Rounds a step's keys and values to the cache's type, and writes them to their pages.
#include "kernels/int16_codes.h"
#include "kernels/kv_pages.h"
#include "ops/attention_tasks.h"

namespace instep::INSTEP_ISA {
namespace {

constexpr int kBlockVectors = kScaleBlock / kLanes;

// Up to a block of one head's dimensions, as the cache keeps them.
template <class Element>
struct Rounded {
  Rounded(const float* values, int count) {
    // Values saturate: one infinite key would turn every later score into NaN.
    constexpr float kLargest = kScaled<Element>                ? 127 * 512.0f
                               : std::is_same_v<Element, Half> ? 65504.0f
                                                               : kInfinity;
    F32 parts[kBlockVectors];
    for (int v = 0; v < kBlockVectors; ++v) {
      parts[v] = clamp(load(values + v * kLanes, count - v * kLanes), -kLargest, kLargest);
    }
    if constexpr (kScaled<Element>) divide_by_scale(parts);
    for (int v = 0; v < kBlockVectors; ++v) store(elements + v * kLanes, parts[v]);
  }

  // By the scale as it is stored, so that its own rounding adds no error.
  void divide_by_scale(F32* parts) {
    F32 peaks = splat(0), spoiled = splat(0);
    for (int v = 0; v < kBlockVectors; ++v) {
      peaks = max(max(parts[v], splat(0) - parts[v]), peaks);
      spoiled = fma(parts[v], splat(0), spoiled);
    }
    // No code stands for NaN, so the scale must.
    Half scales[kLanes];
    store(scales, splat(max_lane(peaks) / 127 + sum_lanes(spoiled)));
    scale = scales[0];
    const F32 step = load(scales);
    const bool usable = max_lane(step) > 0;
    for (int v = 0; v < kBlockVectors; ++v) {
      parts[v] = usable ? clamp(parts[v] / step, -127, 127) : splat(0);
    }
  }

  Element elements[kScaleBlock];
  Half scale;
};

template <class Element>
void store_key(const PagedHead<Element>& head, int page, int slot, const float* key) {
  Element* keys = head.keys(page) + slot;
  for (int d = 0; d < head.size; d += kScaleBlock) {
    const Rounded<Element> block(key + d, head.size - d);
    const int count = std::min(kScaleBlock, head.padded - d);
    for (int i = 0; i < count; ++i) keys[(d + i) * kPageTokens] = block.elements[i];
    if constexpr (kScaled<Element>) head.key_scales(page, d)[slot] = block.scale;
  }
}

template <class Element>
void store_value(const PagedHead<Element>& head, int page, int slot, const float* value) {
  Element* values = head.values(page) + slot * head.padded;
  for (int d = 0; d < head.size; d += kScaleBlock) {
    const Rounded<Element> block(value + d, head.size - d);
    for (int i = 0; i < kScaleBlock && d + i < head.padded; i += kLanes) {
      std::memcpy(values + d + i, block.elements + i, kLanes * sizeof(Element));
    }
    if constexpr (kScaled<Element>) head.value_scales(page, d)[slot] = block.scale;
  }
}

void store_key(const PagedHead<int16_t>& head, int page, int slot, const float* key) {
  const Int16Codes rounded(key, head.size);
  int16_t* keys = head.keys(page) + 2 * slot;
  for (int d = 0; d < head.size; d += kLanes) {
    int16_t codes[kLanes];
    rounded.write(d, codes);
    for (int i = 0; i < kLanes; i += 2) {
      std::memcpy(keys + (d + i) * kPageTokens, codes + i, 2 * sizeof(int16_t));
    }
  }
  head.key_scales(page)[slot] = rounded.scale;
}

// One code at a time, since another thread may be storing the other token of the pair.
void store_value(const PagedHead<int16_t>& head, int page, int slot, const float* value) {
  const Int16Codes rounded(value, head.size);
  int16_t* values = head.values(page) + slot / 2 * 2 * head.padded + slot % 2;
  for (int d = 0; d < head.size; d += kLanes) {
    int16_t codes[kLanes];
    rounded.write(d, codes);
    for (int i = 0; i < kLanes; ++i) values[2 * (d + i)] = codes[i];
  }
  head.value_scales(page)[slot] = rounded.scale;
}

}  // namespace

void run(const StoreKv& op, const Context& context) {
  const Step& step = *context.step;
  const Matrix keys = context[op.keys], values = context[op.values];
  // By tokens and not by heads: threads that touch new memory together both wait for it.
  const auto pieces = cut_spans(step, kPageTokens);
  const long cost = 2L * keys.width * step.rows() / long(pieces.size());
  with_cache_element(op.layer, [&]<class Element>(Element) {
    context.device.pool.for_each(int(pieces.size()), cost, [&](int index) {
      const SpanPiece piece = pieces[index];
      const int32_t* pages = step.page_table(piece.span, op.layer.group).data();
      for (int kv_head = 0; kv_head < op.layer.heads; ++kv_head) {
        const PagedHead<Element> head(op.layer, pages, kv_head);
        const int column = kv_head * head.size;
        for (int row = piece.first; row < piece.first + piece.count; ++row) {
          const int position = step.positions[row];
          const int page = position / kPageTokens, slot = position % kPageTokens;
          store_key(head, page, slot, keys.row(row) + column);
          if (!op.layer.latent) store_value(head, page, slot, values.row(row) + column);
        }
      }
    });
  });
}

}  // namespace instep::INSTEP_ISA
