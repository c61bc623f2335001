// A block of attention over a cache of 16-bit codes. Queries and the softmax's weights are rounded
// to 16 bits too, so both products are exact integer sums, of two terms an instruction.
#pragma once

#include "kernels/attention_block.h"
#include "kernels/int16_codes.h"

namespace instep::INSTEP_ISA {

using CodedHead = ReadHead<int16_t>;

// A query's weights for a block, each times its value's scale. The codes add up to `kCodeLength`,
// so their products with any values add up within 32 bits.
struct alignas(kCacheLine) CodedWeights {
  int16_t codes[kKeyBlock];
  float scale;
};

INSTEP_INLINE int16_t* codes_of(QueryTile tile, int query, size_t padded) {
  return reinterpret_cast<int16_t*>(tile.vectors + query * padded);
}

INSTEP_INLINE void load_query(const CodedHead& head, QueryTile at, const float* query,
                              float scale) {
  const Int16Codes rounded(query, head.size);
  for (int d = 0; d < head.padded; d += kLanes) rounded.write(d, codes_of(at, 0, 0) + d);
  at.queries->scale = to_float(rounded.scale) * scale;
}

template <int Queries, int Vectors>
struct PairSums {
  INSTEP_INLINE PairSums() {
    INSTEP_UNROLL
    for (int i = 0; i < Queries * Vectors; ++i) of[i / Vectors][i % Vectors] = splat_integer(0);
  }

  // `factors(q)` points to the two codes by which query q multiplies each pair.
  template <class FactorsOf>
  INSTEP_INLINE void add(const Pairs (&codes)[Vectors], const FactorsOf& factors) {
    INSTEP_UNROLL
    for (int q = 0; q < Queries; ++q) {
      INSTEP_UNROLL
      for (int v = 0; v < Vectors; ++v) of[q][v] = dot_pairs(of[q][v], codes[v], factors(q));
    }
  }

  I32 of[Queries][Vectors];
};

template <int Queries, int Pages, bool Fetch>
INSTEP_INLINE void score_codes(const CodedHead& head, QueryTile tile, int page, Scores* scores) {
  PairSums<Queries, Pages> sums;
  const int16_t* keys[Pages];
  INSTEP_UNROLL
  for (int p = 0; p < Pages; ++p) {
    keys[p] = head.keys(page + p);
    if (Fetch) __builtin_prefetch(head.key_scales(page + p));
  }
  const size_t padded = head.padded, size = head.size;
  for (size_t d = 0; d < size; d += 2) {
    Pairs key[Pages];
    INSTEP_UNROLL
    for (int p = 0; p < Pages; ++p) {
      key[p] = load_pairs(keys[p] + d * kPageTokens);
      // The page's values are next, and pages lie too far apart for the hardware to prefetch.
      if (Fetch) __builtin_prefetch(keys[p] + (padded + d) * kPageTokens, 0, 2);
    }
    sums.add(key, [&](int q) { return codes_of(tile, q, padded) + d; });
  }
  INSTEP_UNROLL
  for (int p = 0; p < Pages; ++p) {
    const F32 scales = load(head.key_scales(page + p));
    INSTEP_UNROLL
    for (int q = 0; q < Queries; ++q) {
      store(scores[q] + size_t(page + p) * kPageTokens % kKeyBlock,
            to_floats(sums.of[q][p]) * (scales * splat(tile.queries[q].scale)));
    }
  }
}

// Turns the queries' scores in the vectors at [from, to) into the codes of their weights.
template <int Queries>
INSTEP_INLINE void weigh_codes(QueryTile tile, int padded, Scores* scores,
                               const Scores& value_scales, int from, int to, CodedWeights* out) {
  raise_peaks<Queries>(tile.queries, scores, from, to, tile.sums, padded);
  float inverses[Queries];
  INSTEP_UNROLL
  for (int q = 0; q < Queries; ++q) {
    Query& query = tile.queries[q];
    const F32 peak = splat(query.peak);
    F32 mass = query.weight_sums, totals = splat(0);
    for (int i = from; i < to; i += kLanes) {
      const F32 weights = short_exp(load(scores[q] + i) - peak);
      const F32 scaled = weights * load(value_scales + i);
      store(scores[q] + i, scaled);
      mass = mass + weights, totals = totals + scaled;
    }
    query.weight_sums = mass;
    const float total = sum_lanes(totals);
    const bool tiny = total < 1e-30f;
    out[q].scale = tiny ? 0 : total * (1 / kCodeLength);
    inverses[q] = tiny ? 0 : kCodeLength / total;
  }
  INSTEP_UNROLL
  for (int q = 0; q < Queries; ++q) {
    for (int i = from; i < to; i += kLanes) {
      store(out[q].codes + i, load(scores[q] + i) * splat(inverses[q]));
    }
  }
}

// For a query that sees only the keys at [first, end) of a block. The others get codes of zero,
// which hide whatever a reused page holds.
inline void weigh_some_codes(QueryTile query, int padded, Scores* scores,
                             const Scores& value_scales, int first, int end, CodedWeights* out) {
  *out = {};
  if (first >= end) return;
  const int from = first / kLanes * kLanes, to = round_up(end, kLanes);
  alignas(kCacheLine) Scores own_scales;
  for (int i = from; i < to; i += kLanes) store(own_scales + i, load(value_scales + i));
  mask_edges(own_scales, first, end, 0);
  mask_edges(*scores, first, end, -kInfinity);
  weigh_codes<1>(query, padded, scores, own_scales, from, to, out);
}

template <int Queries, int Vectors, bool Fetch>
INSTEP_INLINE void add_code_columns(const CodedHead& head, const CodedWeights* weights, int page,
                                    int end_page, int column, int last_page, float* out) {
  const size_t padded = head.padded, width = head.value_width;
  PairSums<Queries, Vectors> sums;
  for (; page < end_page; ++page) {
    const int16_t* values = head.block_values(page) + 2 * column;
    const int16_t* next_keys =
        head.keys(std::min(page + kKeyBlock / kPageTokens, last_page)) + 2 * column;
    const size_t first = size_t(page) * kPageTokens % kKeyBlock;
#pragma GCC unroll 1
    for (size_t key = 0; key < kPageTokens; key += 2) {
      Pairs value[Vectors];
      INSTEP_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        value[v] = load_pairs(values + 2 * v * kLanes);
        if (Fetch) __builtin_prefetch(next_keys + 2 * v * kLanes, 0, 2);
      }
      sums.add(value, [&](int q) { return weights[q].codes + first + key; });
      values += 2 * width, next_keys += 2 * width;
    }
  }
  INSTEP_UNROLL
  for (int q = 0; q < Queries; ++q) {
    INSTEP_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      float* place = out + q * padded + column + v * kLanes;
      store(place, fma(to_floats(sums.of[q][v]), splat(weights[q].scale), load(place)));
    }
  }
}

// Only a block's first tile need `Fetch` ahead. The others find its keys and values in the cache.
template <int Queries, bool Fetch>
__attribute__((noinline)) void attend_block(const CodedHead& head, QueryTile tile, int block,
                                            int last_page) {
  const Visible<Queries> seen(tile.queries, block);
  if (seen.any_first >= seen.any_end) return;

  constexpr int kVectors = tile_vectors(Queries);
  const int first_page = seen.any_first / kPageTokens;
  const int end_page = ceil_div(seen.any_end, kPageTokens);
  alignas(kCacheLine) Scores scores[Queries], value_scales;
  int page = first_page;
  for (; page + kVectors <= end_page; page += kVectors) {
    score_codes<Queries, kVectors, Fetch>(head, tile, page, scores);
  }
  for (; page < end_page; ++page) score_codes<Queries, 1, Fetch>(head, tile, page, scores);
  for (page = first_page; page < end_page; ++page) {
    store(value_scales + page * kPageTokens - block, load(head.value_scales(page)));
  }

  CodedWeights weights[Queries];
  if (seen.whole()) {
    weigh_codes<Queries>(tile, head.padded, scores, value_scales, 0, kKeyBlock, weights);
  } else {
    for (int q = 0; q < Queries; ++q) {
      weigh_some_codes(tile.from(q, head.padded), head.padded, scores + q, value_scales,
                       seen.first[q] - block, seen.end[q] - block, weights + q);
    }
  }

  int column = 0;
  for (; column + kVectors * kLanes <= head.value_width; column += kVectors * kLanes) {
    add_code_columns<Queries, kVectors, Fetch>(head, weights, first_page, end_page, column,
                                               last_page, tile.sums);
  }
  for (; column < head.value_width; column += kLanes) {
    add_code_columns<Queries, 1, Fetch>(head, weights, first_page, end_page, column, last_page,
                                        tile.sums);
  }
}

}  // namespace instep::INSTEP_ISA
