#include "ops/attention_tasks.h"

#include <algorithm>

namespace instep {
namespace {

// With fewer, some threads would wait long for the last one.
constexpr int kTasksPerThread = 5;

// Only keys before both, which every row of either sees.
int keys_in_common(const Step& step, int group, SpanPiece a, SpanPiece b) {
  const int pages = std::min(step.positions[a.first], step.positions[b.first]) / kPageTokens;
  const int32_t* table = step.page_table(a.span, group).data();
  const int32_t* other = step.page_table(b.span, group).data();
  return int(std::mismatch(table, table + pages, other).first - table) * kPageTokens;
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

}  // namespace instep
