// Bidirectional attention inside each span.
//
// Each lane is one query, so scores and results are held transposed and no sum crosses lanes. A
// query adds up its dimensions and its keys in order, whatever the tile or the thread.
#include "ops/spans.h"
#include "simd/simd.h"

namespace instep::INSTEP_ISA {
namespace {

constexpr int kMostVectors = kRegisterVectors >= 16 ? 2 : 1;
constexpr int kTileRows = std::min(kRegisterVectors, 8);
// Queries that share one copy of a head's keys and values.
constexpr int kTaskQueries = 256;

struct Task {
  int start, length;  // The span's first row, and how many it has.
  int first_query;    // Counted from `start`.
};

// Scalars, of which (row, k) lies at `row * row_stride + k * k_stride`.
struct Scalars {
  const float* data;
  int rows, depth, row_stride, k_stride;
};

// Calls `finish(row, vector, sum)` with each sum over k of `a(row, k) * b[k][vector]`.
template <int Vectors, class Finish>
INSTEP_INLINE void multiply(const Scalars& a, const float* b, const Finish& finish) {
  for (int first = 0; first < a.rows; first += kTileRows) {
    // A last tile repeats rows rather than read past them.
    const float* rows[kTileRows];
    F32 sums[kTileRows][Vectors];
    INSTEP_UNROLL
    for (int r = 0; r < kTileRows; ++r) {
      rows[r] = a.data + size_t(std::min(first + r, a.rows - 1)) * a.row_stride;
      INSTEP_UNROLL
      for (int v = 0; v < Vectors; ++v) sums[r][v] = splat(0);
    }
    for (size_t k = 0, at = 0; k < size_t(a.depth); ++k, at += a.k_stride) {
      F32 lanes[Vectors];
      INSTEP_UNROLL
      for (int v = 0; v < Vectors; ++v) lanes[v] = load(b + (k * Vectors + v) * kLanes);
      INSTEP_UNROLL
      for (int r = 0; r < kTileRows; ++r) {
        const F32 scalar = splat(rows[r][at]);
        INSTEP_UNROLL
        for (int v = 0; v < Vectors; ++v) sums[r][v] = fma(scalar, lanes[v], sums[r][v]);
      }
    }
    INSTEP_UNROLL
    for (int r = 0; r < kTileRows; ++r) {
      if (first + r >= a.rows) break;
      INSTEP_UNROLL
      for (int v = 0; v < Vectors; ++v) finish(first + r, v, sums[r][v]);
    }
  }
}

// One head of one span.
struct Head {
  Matrix queries, out;         // This head's columns, from the span's first row.
  const float *keys, *values;  // [row][dimension], with no gaps.
  const float* bias;           // At distance zero. Null if there is none.
  float scale;
  float *transposed, *scores;  // Scratch: [dimension][query] and [key][query].

  template <int Vectors>
  __attribute__((noinline)) void attend(int first, int count) const {
    constexpr int kWidth = Vectors * kLanes;
    const int length = queries.rows, size = queries.width;
    float *const tile = transposed, *const weights = scores;
    for (int q = 0; q < kWidth; ++q) {
      const float* query = queries.row(first + std::min(q, count - 1));
      for (int d = 0; d < size; ++d) tile[d * kWidth + q] = query[d];
    }

    F32 peaks[Vectors], masses[Vectors];
    INSTEP_UNROLL
    for (int v = 0; v < Vectors; ++v) peaks[v] = splat(-kInfinity), masses[v] = splat(0);
    const F32 factor = splat(scale);
    multiply<Vectors>({keys, length, size, size, 1}, tile, [&](int key, int v, F32 sum) {
      store(weights + key * kWidth + v * kLanes, sum * factor);
    });
    for (int key = 0; key < length; ++key) {
      INSTEP_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        float* place = weights + key * kWidth + v * kLanes;
        if (bias) {
          store(place, load(place) + load(bias + first + v * kLanes - key, count - v * kLanes));
        }
        peaks[v] = max(peaks[v], load(place));
      }
    }
    for (int key = 0; key < length; ++key) {
      INSTEP_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        float* place = weights + key * kWidth + v * kLanes;
        const F32 weight = exp(load(place) - peaks[v]);
        store(place, weight);
        masses[v] = masses[v] + weight;
      }
    }

    INSTEP_UNROLL
    for (int v = 0; v < Vectors; ++v) masses[v] = splat(1) / masses[v];
    multiply<Vectors>({values, size, length, 1, size}, weights, [&](int d, int v, F32 sum) {
      store(tile + d * kWidth + v * kLanes, sum * masses[v]);
    });
    for (int q = 0; q < count; ++q) {
      float* result = out.row(first + q);
      for (int d = 0; d < size; ++d) result[d] = tile[d * kWidth + q];
    }
  }
};

// Rows a whole activation apart would compete for the same few sets of the processor's cache.
void copy_head(const Matrix& from, float* to) {
  for (int row = 0; row < from.rows; ++row, to += from.width) {
    for (int d = 0; d < from.width; d += kLanes) {
      store(to + d, load(from.row(row) + d, from.width - d), from.width - d);
    }
  }
}

void run_task(const SpanAttention& op, const Context& context, const Task& task, int index) {
  constexpr int kWidest = kMostVectors * kLanes;
  const size_t size = op.head_size, length = task.length;
  const auto own = [&](Tensor tensor) {
    const Matrix whole = context[tensor];
    return Matrix{whole.row(task.start) + index * size, task.length, op.head_size, whole.stride};
  };
  float* transposed = task_scratch().reserve<float>((size + length) * kWidest + 2 * length * size);
  float* scores = transposed + size * kWidest;
  float *keys = scores + length * kWidest, *values = keys + length * size;
  copy_head(own(op.keys), keys);
  copy_head(own(op.values), values);
  const float* bias = op.reach ? &op.bias[index * (2 * op.reach - 1) + op.reach - 1] : nullptr;
  const Head head{own(op.queries), own(op.out), keys, values, bias, op.scale, transposed, scores};
  const int end = std::min(task.first_query + kTaskQueries, task.length);
  for (int first = task.first_query; first < end; first += kWidest) {
    const int count = std::min(kWidest, end - first);
    count > kLanes ? head.attend<kMostVectors>(first, count) : head.attend<1>(first, count);
  }
}

}  // namespace

void run(const SpanAttention& op, const Context& context) {
  const Step& step = *context.step;
  Task* tasks = context.device.scratch.reserve<Task>(step.spans() + step.rows() / kTaskQueries);
  int count = 0;
  for (int span = 0; span < step.spans(); ++span) {
    const int start = step.span_starts[span], length = step.span_starts[span + 1] - start;
    require(!op.reach || length <= op.reach, "a span is longer than its relative bias reaches");
    for (int first = 0; first < length; first += kTaskQueries) {
      tasks[count++] = {start, length, first};
    }
  }
  const int heads = op.queries.width / op.head_size;
  context.device.pool.for_ranges(count * heads, [&](int begin, int end) {
    for (int i = begin; i < end; ++i) run_task(op, context, tasks[i / heads], i % heads);
  });
}

}  // namespace instep::INSTEP_ISA
