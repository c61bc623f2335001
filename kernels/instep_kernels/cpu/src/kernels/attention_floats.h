// A block of attention in float32, over a cache of floats or of Q8_0: scores, a running softmax and
// the sums of values.
#pragma once

#include "kernels/attention_block.h"

namespace instep::INSTEP_ISA {

template <class Element>
INSTEP_INLINE void load_query(const ReadHead<Element>& head, QueryTile at, const float* query,
                              float scale) {
  for (int d = 0; d < head.padded; d += kLanes) {
    store(at.vectors + d, load(query + d, head.size - d) * splat(scale));
  }
}

template <int Queries, int Pages, bool Fetch, class Element>
INSTEP_INLINE void score_pages(const ReadHead<Element>& head, const float* vectors, int page,
                               Scores* scores) {
  F32 sums[Queries][Pages];
  [[maybe_unused]] F32 scales[Pages] = {};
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
      if constexpr (kScaled<Element>) {
        if (d % kScaleBlock == 0) scales[p] = load(head.key_scales(page + p, d));
        key[p] = key[p] * scales[p];
      }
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

// Turns the queries' scores in the vectors at [from, to) into weights.
template <int Queries>
INSTEP_INLINE void weigh(Query* queries, Scores* scores, int from, int to, float* sums,
                         int padded) {
  raise_peaks<Queries>(queries, scores, from, to, sums, padded);
  for (int i = from; i < to; i += kLanes) {
    INSTEP_UNROLL
    for (int q = 0; q < Queries; ++q) {
      const F32 weights = exp(load(scores[q] + i) - splat(queries[q].peak));
      store(scores[q] + i, weights);
      queries[q].weight_sums = queries[q].weight_sums + weights;
    }
  }
}

// For a query that sees only the keys at [first, end) of a block.
inline void weigh_some(Query* query, Scores* scores, int first, int end, float* sums, int padded) {
  mask_edges(*scores, first, end, -kInfinity);
  weigh<1>(query, scores, first / kLanes * kLanes, round_up(end, kLanes), sums, padded);
}

template <int Queries, int Vectors, bool Fetch, class Element>
INSTEP_INLINE void add_value_columns(const ReadHead<Element>& head, const Scores* weights,
                                     int first, int end, int column, int last_page, float* out) {
  const size_t padded = head.padded, width = head.value_width;
  F32 sums[Queries][Vectors];
  INSTEP_UNROLL
  for (int q = 0; q < Queries; ++q) {
    INSTEP_UNROLL
    for (int v = 0; v < Vectors; ++v) sums[q][v] = load(out + q * padded + column + v * kLanes);
  }
  for (int key = first; key < end;) {
    const int page = key / kPageTokens, stop = std::min(end, (page + 1) * kPageTokens);
    const size_t offset = key % kPageTokens * width + column;
    const Element* values = head.block_values(page) + offset;
    const Element* next_keys =
        head.keys(std::min(page + kKeyBlock / kPageTokens, last_page)) + offset;
    const float* weight = weights[0] + key % kKeyBlock;
    [[maybe_unused]] float scales[Vectors][kPageTokens];
    if constexpr (kScaled<Element>) {
      INSTEP_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        store(scales[v], load(head.value_scales(page, column + v * kLanes)));
      }
    }
    for (; key < stop; ++key, values += width, next_keys += width, ++weight) {
      F32 value[Vectors];
      INSTEP_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        value[v] = load(values + v * kLanes);
        if constexpr (kScaled<Element>) value[v] = value[v] * splat(scales[v][key % kPageTokens]);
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
__attribute__((noinline)) void add_values(const ReadHead<Element>& head, const Scores* weights,
                                          int first, int end, int last_page, float* sums) {
  if (first >= end) return;
  constexpr int kVectors = tile_vectors(Queries);
  int column = 0;
  for (; column + kVectors * kLanes <= head.value_width; column += kVectors * kLanes) {
    add_value_columns<Queries, kVectors, Fetch>(head, weights, first, end, column, last_page, sums);
  }
  for (; column < head.value_width; column += kLanes) {
    add_value_columns<Queries, 1, Fetch>(head, weights, first, end, column, last_page, sums);
  }
}

// Only a block's first tile need `Fetch` ahead. The others find its keys and values in the cache.
template <int Queries, bool Fetch, class Element>
__attribute__((noinline)) void attend_block(const ReadHead<Element>& head, QueryTile tile,
                                            int block, int last_page) {
  const Visible<Queries> seen(tile.queries, block);
  if (seen.any_first >= seen.any_end) return;

  alignas(kCacheLine) Scores scores[Queries];
  constexpr int kPages = tile_vectors(Queries);
  const int end_page = ceil_div(seen.any_end, kPageTokens);
  int page = seen.any_first / kPageTokens;
  for (; page + kPages <= end_page; page += kPages)
    score_pages<Queries, kPages, Fetch>(head, tile.vectors, page, scores);
  for (; page < end_page; ++page) score_pages<Queries, 1, Fetch>(head, tile.vectors, page, scores);

  if (seen.whole()) {
    weigh<Queries>(tile.queries, scores, 0, kKeyBlock, tile.sums, head.padded);
    return add_values<Queries, Fetch>(head, scores, seen.all_first, seen.all_end, last_page,
                                      tile.sums);
  }

  // Keys that only some queries see are added query by query, before and after the common ones.
  // A weight of zero would not do: a reused page may hold NaN.
  const auto add_alone = [&](int q, int from, int to) {
    if (from < to)
      add_values<1, true>(head, scores + q, from, to, last_page, tile.sums + q * head.padded);
  };
  const int common_end = std::max(seen.all_end, seen.all_first);
  for (int q = 0; q < Queries; ++q) {
    if (seen.first[q] >= seen.end[q]) continue;
    weigh_some(tile.queries + q, scores + q, seen.first[q] - block, seen.end[q] - block,
               tile.sums + q * head.padded, head.padded);
    add_alone(q, seen.first[q], std::min(seen.all_first, seen.end[q]));
  }
  add_values<Queries, Fetch>(head, scores, seen.all_first, common_end, last_page, tile.sums);
  for (int q = 0; q < Queries; ++q) add_alone(q, common_end, seen.end[q]);
}

}  // namespace instep::INSTEP_ISA
