// A tile of queries against one block of keys: what attention in floats and in integers share.
// Queries that share a tile share loads but no arithmetic, so one query alone gives the same bits.
#pragma once

#include "kernels/kv_pages.h"

namespace instep::INSTEP_ISA {

constexpr int kKeyBlock = 128;

// How many vectors of sums each query keeps. Queries that share keys or values hold those in
// registers too, and with AVX2's few a tile that spills loses a third of its speed.
constexpr int tile_vectors(int queries) {
  constexpr int kUsable = kRegisterVectors * 4 / 3 - 1;
  return std::clamp(kUsable / (queries > 1 ? queries + 1 : 1), 1, 4);
}

struct Query {
  F32 weight_sums;  // Lane i adds up the keys at positions i modulo 16.
  float peak;
  float scale;  // With an int16 cache, the scale of its own 16-bit codes.
  int first_key, end_key;
};

// Queries that are processed together; their vectors and sums lie `padded` floats apart.
// With an int16 cache, each vector is stored as 16-bit codes, in the first half of its floats.
struct QueryTile {
  Query* queries;
  float* vectors;
  float* sums;

  QueryTile from(int query, int padded) const {
    return {queries + query, vectors + query * padded, sums + query * padded};
  }
};

// A head as attention reads it. A latent layer's values are copied out of its keys, a block at a
// time.
template <class Element>
struct ReadHead : PagedHead<Element> {
  Element* block_values(int page) const {
    if (!latent_values) return this->values(page);
    return latent_values + page % (kKeyBlock / kPageTokens) * kPageTokens * this->value_width;
  }

  Element* latent_values;
};

using Scores = float[kKeyBlock];

// The keys of a block that each of a tile's queries sees, that any sees, and that all see.
template <int Queries>
struct Visible {
  INSTEP_INLINE Visible(const Query* queries, int block)
      : any_first(block + kKeyBlock), any_end(block), all_first(block), all_end(block + kKeyBlock) {
    for (int q = 0; q < Queries; ++q) {
      first[q] = std::max(queries[q].first_key, block);
      end[q] = std::min(queries[q].end_key, block + kKeyBlock);
      any_first = std::min(any_first, first[q]), any_end = std::max(any_end, end[q]);
      all_first = std::max(all_first, first[q]), all_end = std::min(all_end, end[q]);
    }
  }

  bool whole() const { return all_end - all_first == kKeyBlock; }

  int first[Queries], end[Queries];
  int any_first, any_end, all_first, all_end;
};

// Fills the rest of the vectors that the keys at [first, end) of a block lie in.
INSTEP_INLINE void mask_edges(Scores& row, int first, int end, float fill) {
  for (int i = first / kLanes * kLanes; i < first; ++i) row[i] = fill;
  for (int i = end; i < round_up(end, kLanes); ++i) row[i] = fill;
}

// Raises each query's peak to its scores in the vectors at [from, to), and rescales what came
// before. Each stage covers all queries, since each is one long chain for a single query.
template <int Queries>
INSTEP_INLINE void raise_peaks(Query* queries, const Scores* scores, int from, int to, float* sums,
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
}

}  // namespace instep::INSTEP_ISA
