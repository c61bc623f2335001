// Divides a step's rows among the tasks of attention.
#pragma once

#include "ops/attention.h"

namespace instep {

// Some consecutive tokens of one span.
struct SpanPiece {
  int span, first, count;
};

// Rows that one task computes together. Their sequences have the same pages for their first
// `shared_keys` keys, which are then read once for all.
struct Team {
  std::span<const SpanPiece> members;
  int shared_keys;
};

// Both results last until the thread's next call of either function.

// Cuts each span into pieces of at most `most_rows`.
std::span<SpanPiece> cut_spans(const Step& step, int most_rows);
// The same pieces, joined where they share whole blocks of `block_keys` and enough tasks are left.
std::span<const Team> form_teams(const Context& context, const KvLayer& layer, int most_rows,
                                 int block_keys);

}  // namespace instep
