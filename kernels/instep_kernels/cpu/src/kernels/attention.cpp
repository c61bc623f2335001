// Each query walks a run of keys in blocks fixed by absolute position, and keeps a running softmax.
// Its runs are folded in order, whether one thread walked them all or each had its own.
// Queries that share a tile share loads but no arithmetic, so one query alone gives the same bits.
#include "ops/attention.h"

#include "ops/attention_tasks.h"
#include "simd/simd.h"

namespace instep::INSTEP_ISA {
namespace {

static_assert(kPageTokens == kLanes, "one vector holds one dimension of a page's keys");
constexpr int kKeyBlock = 128;
static_assert(kKeyRun % kKeyBlock == 0, "no block lies in two runs");
constexpr int kMostPartialFloats = 8 << 20;
constexpr int kTaskQueries = 48;
constexpr int kTileQueries = std::min(kRegisterVectors, 6);

// How many vectors of sums each query keeps. Queries that share keys or values hold those in
// registers too, and with AVX2's few a tile that spills loses a third of its speed.
constexpr int tile_vectors(int queries) {
  constexpr int kUsable = kRegisterVectors * 4 / 3 - 1;
  return std::clamp(kUsable / (queries > 1 ? queries + 1 : 1), 1, 4);
}

// One head of one sequence.
template <class Element>
struct PagedHead {
  PagedHead(const KvLayer& layer, const int32_t* pages, int head)
      : size(layer.head_size),
        padded(layer.padded_size()),
        table(pages),
        stride(layer.page_stride),
        data(layer.data + size_t(head) * 2 * kPageTokens * padded * sizeof(Element)) {}

  Element* keys(int page) const { return reinterpret_cast<Element*>(data + table[page] * stride); }
  Element* values(int page) const { return keys(page) + kPageTokens * padded; }

  int size, padded;
  const int32_t* table;
  size_t stride;
  uint8_t* data;
};

struct Query {
  F32 weight_sums;  // Lane i adds up the keys at positions i modulo 16.
  float peak;
  int first_key, end_key;
};

// Queries that are processed together; their vectors and sums lie `padded` floats apart.
struct Tile {
  Query* queries;
  const float* vectors;
  float* sums;

  Tile from(int query, int padded) const {
    return {queries + query, vectors + query * padded, sums + query * padded};
  }
};

using Scores = float[kKeyBlock];

template <int Queries, int Pages, bool Fetch, class Element>
INSTEP_INLINE void score_pages(const PagedHead<Element>& head, const float* vectors, int page,
                               Scores* scores) {
  F32 sums[Queries][Pages];
  const Element* keys[Pages];
  INSTEP_UNROLL
  for (int p = 0; p < Pages; ++p) {
    keys[p] = head.keys(page + p);
    INSTEP_UNROLL
    for (int q = 0; q < Queries; ++q) sums[q][p] = splat(0);
  }
  const size_t padded = head.padded;
  for (int d = 0; d < head.size; ++d) {
    F32 key[Pages];
    INSTEP_UNROLL
    for (int p = 0; p < Pages; ++p) {
      key[p] = load(keys[p] + d * kPageTokens);
      // The page's values are next, and pages lie too far apart for the hardware to prefetch.
      if (Fetch) __builtin_prefetch(keys[p] + (padded + d) * kPageTokens, 0, 2);
    }
    INSTEP_UNROLL
    for (int q = 0; q < Queries; ++q) {
      const F32 query = splat(vectors[q * padded + d]);
      INSTEP_UNROLL
      for (int p = 0; p < Pages; ++p) sums[q][p] = fma(query, key[p], sums[q][p]);
    }
  }
  INSTEP_UNROLL
  for (int q = 0; q < Queries; ++q) {
    INSTEP_UNROLL
    for (int p = 0; p < Pages; ++p) {
      store(scores[q] + (page + p) * kPageTokens % kKeyBlock, sums[q][p]);
    }
  }
}

// Turns the queries' scores in the vectors at [from, to) into weights, and rescales what came
// before. Each stage covers all queries, since each is one long chain for a single query.
template <int Queries>
INSTEP_INLINE void weigh(Query* queries, Scores* scores, int from, int to, float* sums,
                         int padded) {
  float peaks[Queries];
  INSTEP_UNROLL
  for (int q = 0; q < Queries; ++q) {
    F32 lanes = splat(queries[q].peak);
    for (int i = from; i < to; i += kLanes) lanes = max(load(scores[q] + i), lanes);
    peaks[q] = max_lane(lanes);
  }
  for (int q = 0; q < Queries; ++q, sums += padded) {
    if (!(peaks[q] > queries[q].peak)) continue;
    const F32 shrink = exp(splat(queries[q].peak - peaks[q]));
    queries[q].weight_sums = queries[q].weight_sums * shrink;
    for (int d = 0; d < padded; d += kLanes) store(sums + d, load(sums + d) * shrink);
    queries[q].peak = peaks[q];
  }
  for (int i = from; i < to; i += kLanes) {
    INSTEP_UNROLL
    for (int q = 0; q < Queries; ++q) {
      const F32 weights = exp(load(scores[q] + i) - splat(peaks[q]));
      store(scores[q] + i, weights);
      queries[q].weight_sums = queries[q].weight_sums + weights;
    }
  }
}

// For a query that sees only the keys at [first, end) of a block.
void weigh_some(Query* query, Scores* scores, int first, int end, float* sums, int padded) {
  const int from = first / kLanes * kLanes, to = round_up(end, kLanes);
  for (int i = from; i < first; ++i) (*scores)[i] = -kInfinity;
  for (int i = end; i < to; ++i) (*scores)[i] = -kInfinity;
  weigh<1>(query, scores, from, to, sums, padded);
}

template <int Queries, int Vectors, bool Fetch, class Element>
INSTEP_INLINE void add_value_columns(const PagedHead<Element>& head, const Scores* weights,
                                     int first, int end, int column, int last_page, float* out) {
  const size_t padded = head.padded;
  F32 sums[Queries][Vectors];
  INSTEP_UNROLL
  for (int q = 0; q < Queries; ++q) {
    INSTEP_UNROLL
    for (int v = 0; v < Vectors; ++v) sums[q][v] = load(out + q * padded + column + v * kLanes);
  }
  for (int key = first; key < end;) {
    const int page = key / kPageTokens, stop = std::min(end, (page + 1) * kPageTokens);
    const size_t offset = key % kPageTokens * padded + column;
    const Element* values = head.values(page) + offset;
    const Element* next_keys =
        head.keys(std::min(page + kKeyBlock / kPageTokens, last_page)) + offset;
    const float* weight = weights[0] + key % kKeyBlock;
    for (; key < stop; ++key, values += padded, next_keys += padded, ++weight) {
      F32 value[Vectors];
      INSTEP_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        value[v] = load(values + v * kLanes);
        if (Fetch && v * kLanes * sizeof(Element) % kCacheLine == 0)
          __builtin_prefetch(next_keys + v * kLanes, 0, 2);
      }
      INSTEP_UNROLL
      for (int q = 0; q < Queries; ++q) {
        const F32 share = splat(weight[q * kKeyBlock]);
        INSTEP_UNROLL
        for (int v = 0; v < Vectors; ++v) sums[q][v] = fma(share, value[v], sums[q][v]);
      }
    }
  }
  INSTEP_UNROLL
  for (int q = 0; q < Queries; ++q) {
    INSTEP_UNROLL
    for (int v = 0; v < Vectors; ++v) store(out + q * padded + column + v * kLanes, sums[q][v]);
  }
}

template <int Queries, bool Fetch, class Element>
__attribute__((noinline)) void add_values(const PagedHead<Element>& head, const Scores* weights,
                                          int first, int end, int last_page, float* sums) {
  if (first >= end) return;
  constexpr int kVectors = tile_vectors(Queries);
  int column = 0;
  for (; column + kVectors * kLanes <= head.padded; column += kVectors * kLanes) {
    add_value_columns<Queries, kVectors, Fetch>(head, weights, first, end, column, last_page, sums);
  }
  for (; column < head.padded; column += kLanes) {
    add_value_columns<Queries, 1, Fetch>(head, weights, first, end, column, last_page, sums);
  }
}

// Only a block's first tile need `Fetch` ahead. The others find its keys and values in the cache.
template <int Queries, bool Fetch, class Element>
__attribute__((noinline)) void attend_block(const PagedHead<Element>& head, Tile tile, int block,
                                            int last_page) {
  int first[Queries], end[Queries];
  int any_first = block + kKeyBlock, any_end = block, all_first = block,
      all_end = block + kKeyBlock;
  for (int q = 0; q < Queries; ++q) {
    first[q] = std::max(tile.queries[q].first_key, block);
    end[q] = std::min(tile.queries[q].end_key, block + kKeyBlock);
    any_first = std::min(any_first, first[q]), any_end = std::max(any_end, end[q]);
    all_first = std::max(all_first, first[q]), all_end = std::min(all_end, end[q]);
  }
  if (any_first >= any_end) return;

  alignas(kCacheLine) Scores scores[Queries];
  constexpr int kPages = tile_vectors(Queries);
  const int end_page = ceil_div(any_end, kPageTokens);
  int page = any_first / kPageTokens;
  for (; page + kPages <= end_page; page += kPages)
    score_pages<Queries, kPages, Fetch>(head, tile.vectors, page, scores);
  for (; page < end_page; ++page) score_pages<Queries, 1, Fetch>(head, tile.vectors, page, scores);

  if (all_end - all_first == kKeyBlock) {
    weigh<Queries>(tile.queries, scores, 0, kKeyBlock, tile.sums, head.padded);
    return add_values<Queries, Fetch>(head, scores, all_first, all_end, last_page, tile.sums);
  }

  // Keys that only some queries see are added query by query, before and after the common ones.
  // A weight of zero would not do: a reused page may hold NaN.
  const auto add_alone = [&](int q, int from, int to) {
    if (from < to)
      add_values<1, true>(head, scores + q, from, to, last_page, tile.sums + q * head.padded);
  };
  all_end = std::max(all_end, all_first);
  for (int q = 0; q < Queries; ++q) {
    if (first[q] >= end[q]) continue;
    weigh_some(tile.queries + q, scores + q, first[q] - block, end[q] - block,
               tile.sums + q * head.padded, head.padded);
    add_alone(q, first[q], std::min(all_first, end[q]));
  }
  add_values<Queries, Fetch>(head, scores, all_first, all_end, last_page, tile.sums);
  for (int q = 0; q < Queries; ++q) add_alone(q, all_end, end[q]);
}

// Takes `count` queries through those of the keys at [first, end) that lie in one run. `first`
// starts a block.
template <class Element>
void attend_keys(const PagedHead<Element>& head, Tile all, int count, int first, int end, int run) {
  const int last_page = (end - 1) / kPageTokens, stop = std::min(end, (run + 1) * kKeyRun);
  for (int block = std::max(first, run * kKeyRun); block < stop; block += kKeyBlock) {
    for (int q = 0; q < count; q += kTileQueries) {
      const Tile tile = all.from(q, head.padded);
      if (q > 0 && count - q >= kTileQueries) {
        attend_block<kTileQueries, false>(head, tile, block, last_page);
      } else {
        with_constant<kTileQueries>(
            count - q, [&](auto size) { attend_block<size, true>(head, tile, block, last_page); });
      }
    }
  }
}

// One query's softmax over some keys. In memory, a vector that starts with the peak and the sum
// of the weights comes before the weighted sums of the values.
struct Partial {
  static int floats(int padded) { return kLanes + padded; }

  float& peak() const { return data[0]; }
  float& mass() const { return data[1]; }
  float* sums() const { return data + kLanes; }

  void assign(float new_peak, float new_mass, const float* new_sums) const {
    peak() = new_peak, mass() = new_mass;
    for (int d = 0; d < padded; d += kLanes) store(sums() + d, load(new_sums + d));
  }

  // Adds the next run of keys.
  void fold(float run_peak, float run_mass, const float* run_sums) const {
    const float higher = run_peak > peak() ? run_peak : peak();
    const F32 fade = exp(splat(peak() - higher)), run_fade = exp(splat(run_peak - higher));
    store(&mass(), fma(splat(run_mass), run_fade, splat(mass()) * fade), 1);
    for (int d = 0; d < padded; d += kLanes) {
      store(sums() + d, fma(load(run_sums + d), run_fade, load(sums() + d) * fade));
    }
    peak() = higher;
  }

  Partial operator[](size_t index) const { return {data + index * floats(padded), padded}; }

  float* data;
  int padded;
};

void write_result(float* out, int size, float mass, const float* sums) {
  const F32 total = splat(mass);
  for (int d = 0; d < size; d += kLanes) store(out + d, load(sums + d) / total, size - d);
}

// Calls `body(q, row, column)` for each of a team's queries that share one key head.
template <class Body>
void for_queries(const Attend& op, Team team, int kv_head, const Body& body) {
  const int size = op.layer.head_size, sharing = op.queries.width / (op.layer.heads * size);
  int q = 0;
  for (SpanPiece piece : team.members) {
    for (int row = piece.first; row < piece.first + piece.count; ++row) {
      for (int i = 0; i < sharing; ++i) body(q++, row, (kv_head * sharing + i) * size);
    }
  }
}

int count_queries(const Attend& op, Team team) {
  int rows = 0;
  for (SpanPiece piece : team.members) rows += piece.count;
  return rows * (op.queries.width / (op.layer.heads * op.layer.head_size));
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
  const auto head_of = [&](SpanPiece piece) {
    return PagedHead<Element>(op.layer, step.page_table(piece.span, op.layer.group).data(),
                              kv_head);
  };

  const size_t floats = 2 * padded + Partial::floats(padded);
  Query* queries = reinterpret_cast<Query*>(
      task_scratch().reserve<uint8_t>(count * (sizeof(Query) + floats * sizeof(float))));
  float* vectors = reinterpret_cast<float*>(queries + count);
  float* sums = vectors + count * padded;
  const bool whole = task.partials < 0;
  const Partial totals = whole ? Partial{sums + count * padded, padded} : stored[task.partials];
  for_queries(op, team, kv_head, [&](int q, int row, int column) {
    queries[q].first_key = op.layer.first_key(step.positions[row]);
    queries[q].end_key = end_key(op, step, row);
    for (int d = 0; d < padded; d += kLanes) {
      store(vectors + q * padded + d, load(in.row(row) + column + d, size - d) * splat(op.scale));
    }
  });

  for (int run = task.first_run; run < task.end_run; ++run) {
    for (int q = 0; q < count; ++q) queries[q].weight_sums = splat(0), queries[q].peak = -kInfinity;
    for (int i = 0; i < count * padded; i += kLanes) store(sums + i, splat(0));

    Tile rest{queries, vectors, sums};
    attend_keys(head_of(team.members[0]), rest, count, 0, team.shared_keys, run);
    for (SpanPiece piece : team.members) {
      const int own = piece.count * sharing;
      const int first =
          std::max(rest.queries[0].first_key / kKeyBlock * kKeyBlock, team.shared_keys);
      attend_keys(head_of(piece), rest, own, first, rest.queries[own - 1].end_key, run);
      rest = rest.from(own, padded);
    }

    for_queries(op, team, kv_head, [&](int q, int row, int column) {
      const RunRange seen = runs_of(queries[q].first_key, queries[q].end_key);
      if (run < seen.first || run >= seen.end) return;
      const float peak = queries[q].peak, mass = sum_lanes(queries[q].weight_sums);
      const float* own = sums + q * padded;
      const Partial total = totals[q];
      const bool first = run == seen.first, last = run == seen.end - 1;
      if (!whole || (first && !last)) return total.assign(peak, mass, own);
      if (first) return write_result(out.row(row) + column, size, mass, own);
      total.fold(peak, mass, own);
      if (last) write_result(out.row(row) + column, size, total.mass(), total.sums());
    });
  }
}

// Folds the partials that a split team's tasks stored, and writes its results.
void fold_runs(const Attend& op, const Context& context, const TeamRuns& split, int kv_head,
               Partial stored) {
  const Step& step = *context.step;
  const Matrix out = context[op.out];
  const int count = count_queries(op, split.team);
  for_queries(op, split.team, kv_head, [&](int q, int row, int column) {
    const auto of_run = [&](int run) {
      return stored[split.partials + (run - split.first_run) * count + q];
    };
    const RunRange seen = runs_of(op.layer.first_key(step.positions[row]), end_key(op, step, row));
    const Partial total = of_run(seen.first);
    for (int run = seen.first + 1; run < seen.end; ++run) {
      const Partial next = of_run(run);
      total.fold(next.peak(), next.mass(), next.sums());
    }
    write_result(out.row(row) + column, op.layer.head_size, total.mass(), total.sums());
  });
}

template <class Element>
void store_token(const PagedHead<Element>& head, int position, const float* key,
                 const float* value) {
  // Float16 saturates: one infinite key would turn every later score into NaN.
  constexpr float kLargest = std::is_same_v<Element, Half> ? 65504.0f : kInfinity;
  const int page = position / kPageTokens, slot = position % kPageTokens;
  Element* keys = head.keys(page) + slot;
  Element* values = head.values(page) + slot * head.padded;
  for (int d = 0; d < head.size; d += kLanes) {
    Element rounded[kLanes];
    store(rounded, clamp(load(key + d, head.size - d), -kLargest, kLargest));
    for (int i = 0; i < kLanes; ++i) keys[(d + i) * kPageTokens] = rounded[i];
    store(values + d, clamp(load(value + d, head.size - d), -kLargest, kLargest));
  }
}

template <class Body>
void with_cache_element(const KvLayer& layer, const Body& body) {
  layer.half ? body(Half{}) : body(float{});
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
          store_token(head, step.positions[row], keys.row(row) + column, values.row(row) + column);
        }
      }
    });
  });
}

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
