#include "ops/attention_tasks.h"

#include <algorithm>
#include <limits>

namespace instep {
namespace {

// With fewer, some threads would wait long for the last one.
constexpr int kTasksPerThread = 5;
// A team is split if it takes more than one part in this many of a thread's time.
constexpr int kLongestTaskShare = 4;

// Only keys before both, which every row of either sees.
int keys_in_common(const Step& step, int group, SpanPiece a, SpanPiece b) {
  const int pages = std::min(step.positions[a.first], step.positions[b.first]) / kPageTokens;
  const int32_t* table = step.page_table(a.span, group).data();
  const int32_t* other = step.page_table(b.span, group).data();
  return int(std::mismatch(table, table + pages, other).first - table) * kPageTokens;
}

struct TeamSize {
  int rows = 0, first_run = std::numeric_limits<int>::max(), end_run = 0;
  int64_t cost = 0;  // Rows times keys.
};

TeamSize measure(const Attend& op, const Step& step, Team team) {
  TeamSize size;
  for (SpanPiece piece : team.members) {
    const int first = op.layer.first_key(step.positions[piece.first]);
    const int last_row = piece.first + piece.count - 1, end = end_key(op, step, last_row);
    const int last_first = op.layer.first_key(step.positions[last_row]);
    size.rows += piece.count;
    size.first_run = std::min(size.first_run, runs_of(first, end).first);
    size.end_run = std::max(size.end_run, runs_of(last_first, end).end);
    size.cost += int64_t(piece.count) * std::max(end - first, 0);
  }
  return size;
}

}  // namespace

std::span<SpanPiece> cut_spans(const Step& step, int most_rows) {
  thread_local std::vector<SpanPiece> pieces;
  pieces.clear();
  for (int span = 0; span < step.spans(); ++span) {
    const int end = step.span_starts[span + 1];
    for (int row = step.span_starts[span]; row < end; row += most_rows) {
      pieces.push_back({span, row, std::min(most_rows, end - row)});
    }
  }
  return pieces;
}

std::span<const Team> form_teams(const Context& context, const KvLayer& layer, int most_rows,
                                 int block_keys) {
  const Step& step = *context.step;
  const auto pieces = cut_spans(step, most_rows);
  const auto order = [&](SpanPiece rows) {
    return std::pair(step.page_table(rows.span, layer.group)[0], rows.first);
  };
  std::sort(pieces.begin(), pieces.end(),
            [&](SpanPiece a, SpanPiece b) { return order(a) < order(b); });

  const int fewest_tasks = kTasksPerThread * context.device.pool.size();
  // A window has given its first pages back.
  const int team_rows =
      layer.window ? 0 : std::min(most_rows, step.rows() * layer.heads / fewest_tasks);
  thread_local std::vector<Team> teams;
  teams.clear();
  int rows = 0;
  for (const SpanPiece& piece : pieces) {
    rows += piece.count;
    if (!teams.empty() && rows <= team_rows) {
      Team& team = teams.back();
      const int common = keys_in_common(step, layer.group, team.members[0], piece);
      const int shared = common / block_keys * block_keys;
      if (shared > 0 && shared >= team.shared_keys) {
        team = {{team.members.data(), team.members.size() + 1},
                team.shared_keys ? team.shared_keys : shared};
        ++context.device.shared_reads;
        continue;
      }
    }
    teams.push_back({{&piece, 1}, 0});
    rows = piece.count;
  }
  return teams;
}

AttentionTasks split_long_teams(const Context& context, const Attend& op,
                                std::span<const Team> teams, int most_partials) {
  const Step& step = *context.step;
  const int threads = context.device.pool.size();
  const int sharing = op.queries.width / (op.layer.heads * op.layer.head_size);
  int64_t total = 0;
  for (Team team : teams) total += measure(op, step, team).cost * op.layer.heads;

  thread_local std::vector<TeamRuns> tasks, folds;
  tasks.clear();
  folds.clear();
  int partials = 0;
  for (Team team : teams) {
    const auto [rows, first_run, end_run, cost] = measure(op, step, team);
    const int runs = end_run - first_run, queries = rows * sharing;
    const bool holds_up = threads > 1 && runs > 1 && cost * threads * kLongestTaskShare > total;
    if (!holds_up || runs * queries > most_partials - partials) {
      tasks.push_back({team, first_run, end_run, -1});
      continue;
    }
    folds.push_back({team, first_run, end_run, partials});
    for (int run = first_run; run < end_run; ++run, partials += queries) {
      tasks.push_back({team, run, run + 1, partials});
    }
    ++context.device.split_teams;
  }
  return {tasks, folds, partials};
}

}  // namespace instep
