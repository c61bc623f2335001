// Attention over paged keys and values.
#pragma once

#include "program.h"
#include "scalar.h"

namespace instep {

constexpr int kPageTokens = 16;

// One layer's share of every page. For each head it holds the keys as [dimension][token], so
// that each lane owns a key, then the values as [token][dimension]. Dimensions are padded to 16.
struct KvLayer {
  uint8_t* data;  // The share in page 0.
  size_t page_stride;
  int pages, group;
  int heads, head_size;
  int window;  // How many keys a query sees, its own included; 0 for all.
  bool half;
  int first_position = 0;  // No query sees the keys before it.
  bool sees_own = true;    // Whether a query sees the key at its own position.

  int padded_size() const { return round_up(head_size, 16); }
  size_t bytes() const { return size_t(heads) * 2 * kPageTokens * padded_size() * (half ? 2 : 4); }
  int first_key(int position) const {
    const int first = window ? position - window + 1 : 0;
    return first > first_position ? first : first_position;
  }
};

struct StoreKv {
  Tensor keys, values;
  KvLayer layer;
};
INSTEP_KERNEL(StoreKv)

struct Attend {
  Tensor queries, out;
  KvLayer layer;
  float scale;
  bool bidirectional;  // Whether rows see as far as Step::visible_ends.
};
INSTEP_KERNEL(Attend)

void store_kv(Program& program, Tensor keys, Tensor values, const KvLayer& layer);
Tensor attend(Program& program, Tensor queries, const KvLayer& layer, float scale,
              bool bidirectional);

}  // namespace instep
