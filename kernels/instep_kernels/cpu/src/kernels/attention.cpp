// Each query walks a run of keys in blocks fixed by absolute position, and keeps a running softmax.
// Its runs are folded in order, whether one thread walked them all or each had its own.
#include "kernels/attention_floats.h"
#include "kernels/attention_fold.h"
#include "kernels/attention_integers.h"
#include "ops/attention_tasks.h"

namespace instep::INSTEP_ISA {
namespace {

static_assert(kKeyRun % kKeyBlock == 0, "no block lies in two runs");
constexpr int kMostPartialFloats = 8 << 20;
constexpr int kTaskQueries = 48;
constexpr int kTileQueries = std::min(kRegisterVectors, 6);

// Takes `count` queries through those of the keys at [first, end) that lie in one run. `first`
// starts a block.
template <class Element>
void attend_keys(const ReadHead<Element>& head, QueryTile all, int count, int first, int end,
                 int run) {
  const int last_page = (end - 1) / kPageTokens, stop = std::min(end, (run + 1) * kKeyRun);
  for (int block = std::max(first, run * kKeyRun); block < stop; block += kKeyBlock) {
    if (head.latent_values) {
      const int end_page = ceil_div(std::min(stop, block + kKeyBlock), kPageTokens);
      const int first_page = std::max(block, all.queries[0].first_key) / kPageTokens;
      for (int page = first_page; page < end_page; ++page) {
        copy_latent_values(head, page, head.block_values(page));
      }
    }
    for (int q = 0; q < count; q += kTileQueries) {
      const QueryTile tile = all.from(q, head.padded);
      if (q > 0 && count - q >= kTileQueries) {
        attend_block<kTileQueries, false>(head, tile, block, last_page);
      } else {
        with_constant<kTileQueries>(
            count - q, [&](auto size) { attend_block<size, true>(head, tile, block, last_page); });
      }
    }
  }
}

// Calls `body(q, row, query_head)` for each of a team's queries that share one key head.
template <class Body>
void for_queries(const Attend& op, Team team, int kv_head, const Body& body) {
  const int size = op.layer.head_size, sharing = op.queries.width / (op.layer.heads * size);
  int q = 0;
  for (SpanPiece piece : team.members) {
    for (int row = piece.first; row < piece.first + piece.count; ++row) {
      for (int i = 0; i < sharing; ++i) body(q++, row, kv_head * sharing + i);
    }
  }
}

int count_queries(const Attend& op, Team team) {
  int rows = 0;
  for (SpanPiece piece : team.members) rows += piece.count;
  return rows * (op.queries.width / (op.layer.heads * op.layer.head_size));
}

void finish(const Attend& op, const Matrix& out, int row, int query_head, float peak, float mass,
            const float* sums) {
  const int size = op.layer.value_size();
  const float* sink = op.sinks.empty() ? nullptr : &op.sinks[query_head];
  write_result(out.row(row) + query_head * size, size, peak, mass, sums, sink);
}

// Folds all of a team's runs and writes its results, or leaves one run's partials in `stored`.
template <class Element>
void attend_runs(const Attend& op, const Context& context, const TeamRuns& task, int kv_head,
                 Partial stored) {
  const Step& step = *context.step;
  const Matrix in = context[op.queries], out = context[op.out];
  const Team team = task.team;
  const int size = op.layer.head_size, padded = op.layer.padded_size();
  const int sharing = in.width / (op.layer.heads * size), count = count_queries(op, team);

  const size_t floats = 2 * padded + Partial::floats(padded);
  const size_t latent_bytes = size_t(kKeyBlock) * op.layer.latent * sizeof(Element);
  uint8_t* scratch = task_scratch().reserve<uint8_t>(
      latent_bytes + count * (sizeof(Query) + floats * sizeof(float)));
  const auto head_of = [&](SpanPiece piece) {
    return ReadHead<Element>{
        {op.layer, step.page_table(piece.span, op.layer.group).data(), kv_head},
        latent_bytes ? reinterpret_cast<Element*>(scratch) : nullptr};
  };
  Query* queries = reinterpret_cast<Query*>(scratch + latent_bytes);
  float* vectors = reinterpret_cast<float*>(queries + count);
  float* sums = vectors + count * padded;
  const bool whole = task.partials < 0;
  const Partial totals = whole ? Partial{sums + count * padded, padded} : stored[task.partials];
  const QueryTile all{queries, vectors, sums};
  const ReadHead<Element> leader = head_of(team.members[0]);
  for_queries(op, team, kv_head, [&](int q, int row, int query_head) {
    queries[q].first_key = op.layer.first_key(step.positions[row]);
    queries[q].end_key = end_key(op, step, row);
    load_query(leader, all.from(q, padded), in.row(row) + query_head * size, op.scale);
  });

  for (int run = task.first_run; run < task.end_run; ++run) {
    for (int q = 0; q < count; ++q) queries[q].weight_sums = splat(0), queries[q].peak = -kInfinity;
    for (int i = 0; i < count * padded; i += kLanes) store(sums + i, splat(0));

    QueryTile rest = all;
    attend_keys(leader, rest, count, 0, team.shared_keys, run);
    for (SpanPiece piece : team.members) {
      const int own = piece.count * sharing;
      const int first =
          std::max(rest.queries[0].first_key / kKeyBlock * kKeyBlock, team.shared_keys);
      attend_keys(head_of(piece), rest, own, first, rest.queries[own - 1].end_key, run);
      rest = rest.from(own, padded);
    }

    for_queries(op, team, kv_head, [&](int q, int row, int query_head) {
      const RunRange seen = runs_of(queries[q].first_key, queries[q].end_key);
      if (run < seen.first || run >= seen.end) return;
      const float peak = queries[q].peak, mass = sum_lanes(queries[q].weight_sums);
      const float* own = sums + q * padded;
      const Partial total = totals[q];
      const bool first = run == seen.first, last = run == seen.end - 1;
      if (!whole || (first && !last)) return total.assign(peak, mass, own);
      if (first) return finish(op, out, row, query_head, peak, mass, own);
      total.fold(peak, mass, own);
      if (last) finish(op, out, row, query_head, total.peak(), total.mass(), total.sums());
    });
  }
}

// Folds the partials that a split team's tasks stored, and writes its results.
void fold_runs(const Attend& op, const Context& context, const TeamRuns& split, int kv_head,
               Partial stored) {
  const Step& step = *context.step;
  const Matrix out = context[op.out];
  const int count = count_queries(op, split.team);
  for_queries(op, split.team, kv_head, [&](int q, int row, int query_head) {
    const auto of_run = [&](int run) {
      return stored[split.partials + (run - split.first_run) * count + q];
    };
    const RunRange seen = runs_of(op.layer.first_key(step.positions[row]), end_key(op, step, row));
    const Partial total = of_run(seen.first);
    for (int run = seen.first + 1; run < seen.end; ++run) {
      const Partial next = of_run(run);
      total.fold(next.peak(), next.mass(), next.sums());
    }
    finish(op, out, row, query_head, total.peak(), total.mass(), total.sums());
  });
}

}  // namespace

void run(const Attend& op, const Context& context) {
  const int sharing = op.queries.width / (op.layer.heads * op.layer.head_size);
  const auto teams = form_teams(context, op.layer, ceil_div(kTaskQueries, sharing), kKeyBlock);
  const int heads = op.layer.heads, padded = op.layer.padded_size();
  const int floats = Partial::floats(padded);
  const AttentionTasks work =
      split_long_teams(context, op, teams, kMostPartialFloats / (heads * floats));
  const size_t each_head = work.partials;
  const Partial stored{context.device.scratch.reserve<float>(heads * each_head * floats), padded};

  // Head by head, so that neighbouring tasks read the same keys, or the next ones.
  const int tasks = int(work.tasks.size()), folds = int(work.folds.size());
  with_cache_element(op.layer, [&]<class Element>(Element) {
    context.device.pool.for_ranges(tasks * heads, [&](int begin, int end) {
      for (int i = begin; i < end; ++i) {
        const int head = i / tasks;
        attend_runs<Element>(op, context, work.tasks[i % tasks], head, stored[head * each_head]);
      }
    });
  });
  if (folds == 0) return;
  context.device.pool.for_each(folds * heads, long(each_head) * floats / folds, [&](int i) {
    const int head = i / folds;
    fold_runs(op, context, work.folds[i % folds], head, stored[head * each_head]);
  });
}

}  // namespace instep::INSTEP_ISA
