// Divides a step's rows among the tasks of attention.
#pragma once

#include <algorithm>

#include "ops/attention.h"

namespace instep {

// Keys are cut into runs at multiples of this position, and the runs' partial results are folded
// in order. It decides the bits; which thread takes a run does not.
constexpr int kKeyRun = 512;

struct RunRange {
  int first, end;
};

// The runs that hold the keys at [first, end). With no key it is one run, whose sums are zero.
static inline RunRange runs_of(int first, int end) {
  return {first / kKeyRun, std::max(ceil_div(end, kKeyRun), first / kKeyRun + 1)};
}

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

// Some runs of a team's keys, for any one key head.
struct TeamRuns {
  Team team;
  int first_run, end_run;
  // Where the first run's partial results go, one for each query; -1 if these are all the runs.
  int partials;
};

struct AttentionTasks {
  std::span<const TeamRuns> tasks;  // Each has all runs of its team, or one.
  std::span<const TeamRuns> folds;  // The teams that were split, with all their runs.
  int partials;                     // How many they store, for each key head.
};

// The position after the last key that a row sees.
static inline int end_key(const Attend& op, const Step& step, int row) {
  const bool looks_ahead = op.bidirectional && !step.visible_ends.empty();
  return looks_ahead ? step.visible_ends[row] : step.positions[row] + op.layer.sees_own;
}

// Each result lasts until the thread's next call of any of these functions.

// Cuts each span into pieces of at most `most_rows`.
std::span<SpanPiece> cut_spans(const Step& step, int most_rows);
// The same pieces, joined where they share whole blocks of `block_keys` and enough tasks are left.
std::span<const Team> form_teams(const Context& context, const KvLayer& layer, int most_rows,
                                 int block_keys);
// Gives each run a task in the teams that would hold up the others, while `most_partials` last.
AttentionTasks split_long_teams(const Context& context, const Attend& op,
                                std::span<const Team> teams, int most_partials);

}  // namespace instep
