// Attention over paged keys and values.
#pragma once

#include "program.h"
#include "scalar.h"

namespace instep {

constexpr int kPageTokens = 16;

constexpr int kScaleBlock = 32;  // How many of a head's dimensions share a scale in Q8_0.

enum class KvFormat { float32, float16, q8_0, int16 };

// One layer's share of every page. For each head it holds the keys as [dimension][token], so
// that each lane owns a key, then the values as [token][dimension]. Dimensions are padded to 16.
// In Q8_0 those are codes, and the float16 scales of each follow as [block][token].
// In int16 the keys lie as [dimension pair][token][2] and the values as [token pair][dimension][2],
// and each key and value has one bfloat16 scale. A latent layer stores no values.
struct KvLayer {
  uint8_t* data;  // The share in page 0.
  size_t page_stride;
  int pages, group;
  int heads, head_size;
  int window;  // How many keys a query sees, its own included; 0 for all.
  KvFormat format;
  int first_position = 0;  // No query sees the keys before it.
  bool sees_own = true;    // Whether a query sees the key at its own position.
  int latent = 0;          // If not 0, how many of a key's first dimensions are also its value.

  int sides() const { return latent ? 1 : 2; }
  int value_size() const { return latent ? latent : head_size; }
  // For each key or value.
  int scales() const {
    return format == KvFormat::q8_0 ? ceil_div(head_size, kScaleBlock) : format == KvFormat::int16;
  }
  int padded_size() const { return round_up(head_size, 16); }
  size_t head_bytes() const {
    const int element = format == KvFormat::q8_0 ? 1 : format == KvFormat::float32 ? 4 : 2;
    return size_t(sides()) * kPageTokens * (padded_size() * element + 2 * scales());
  }
  size_t bytes() const { return heads * head_bytes(); }
  int first_key(int position) const {
    const int first = window ? position - window + 1 : 0;
    return first > first_position ? first : first_position;
  }
};

struct StoreKv {
  Tensor keys, values;  // For a latent layer, both are its rows.
  KvLayer layer;
};
INSTEP_KERNEL(StoreKv)

struct Attend {
  Tensor queries, out;
  KvLayer layer;
  float scale;
  bool bidirectional;            // Whether rows see as far as Step::visible_ends.
  std::span<const float> sinks;  // Empty, or a score for each query head.
};
INSTEP_KERNEL(Attend)

void store_kv(Program& program, Tensor keys, Tensor values, const KvLayer& layer);
void store_latent(Program& program, Tensor rows, const KvLayer& layer);
Tensor attend(Program& program, Tensor queries, const KvLayer& layer, float scale,
              bool bidirectional, std::span<const float> sinks = {});

}  // namespace instep
