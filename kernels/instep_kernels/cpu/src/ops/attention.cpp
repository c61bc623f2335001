#include "ops/attention.h"

#include <algorithm>

namespace instep {
namespace {

// The kernels trust the page tables, so a wrong one must not reach them.
void append_page_check(Program& program, const KvLayer& layer) {
  program.append_call({}, [layer](const Context& context) {
    const Step& step = *context.step;
    require(size_t(layer.group + 1) * step.spans() < step.page_starts.size(),
            "a group has no page table");
    for (int span = 0; span < step.spans(); ++span) {
      const int first_row = step.span_starts[span], rows = step.span_starts[span + 1] - first_row;
      const int start = step.positions[first_row];
      require(start >= 0, "a position is negative");
      for (int i = 1; i < rows; ++i) {
        require(step.positions[first_row + i] == start + i,
                "a span's positions are not consecutive");
      }
      const auto table = step.page_table(span, layer.group);
      const int end = ceil_div(start + rows, kPageTokens);
      require(size_t(end) <= table.size(), "a page table is shorter than its sequence");
      bool inside = true;
      for (int i = layer.first_key(start) / kPageTokens; i < end; ++i) {
        inside &= table[i] >= 0 && table[i] < layer.pages;
      }
      require(inside, "a page is outside the cache");
    }
  });
}

void append_store(Program& program, Tensor keys, Tensor values, const KvLayer& layer) {
  for (Tensor tensor : {keys, values}) {
    require(tensor.width == layer.heads * layer.head_size && tensor.rows == RowSet::tokens,
            "keys or values do not fit the cache layer");
  }
  append_page_check(program, layer);
  program.append({keys, values}, StoreKv{keys, values, layer});
  program.note_effect();
}

// Threads divide attention by key heads, and a latent layer has one. So it poses as several that
// lie in one place, each with query heads enough to pay for reading it.
int latent_heads(int query_heads) {
  constexpr int kFewestSharing = 16;
  int heads = std::max(query_heads / kFewestSharing, 1);
  while (query_heads % heads) --heads;
  return heads;
}

}  // namespace

void store_kv(Program& program, Tensor keys, Tensor values, const KvLayer& layer) {
  require(!layer.latent, "a latent layer stores no values");
  append_store(program, keys, values, layer);
}

void store_latent(Program& program, Tensor rows, const KvLayer& layer) {
  require(layer.latent, "the cache layer is not a latent one");
  append_store(program, rows, rows, layer);
}

Tensor attend(Program& program, Tensor queries, const KvLayer& layer, float scale,
              bool bidirectional, std::span<const float> sinks) {
  require(queries.width % (layer.heads * layer.head_size) == 0 && queries.rows == RowSet::tokens,
          "queries do not fit the cache layer");
  const int query_heads = queries.width / layer.head_size;
  require(sinks.empty() || int(sinks.size()) == query_heads, "each query head needs one sink");
  append_page_check(program, layer);
  const Tensor out = program.new_tensor(query_heads * layer.value_size(), RowSet::tokens);
  Attend op{queries, out, layer, scale, bidirectional, sinks};
  if (layer.latent) op.layer.heads = latent_heads(query_heads);
  program.append({queries, out}, op);
  return out;
}

}  // namespace instep
