// Mamba2 and the gated delta rule, token by token.
//
// In both, a head's state is a matrix of `depth` rows whose columns never mix. It is stored in
// strips of 16 columns. A lane owns a column and all sums over it, and a task takes one strip,
// which fits the first cache level, through all of a span's tokens.
#include "kernels/activations.h"
#include "ops/recurrent.h"
#include "simd/simd.h"

namespace instep::INSTEP_ISA {
namespace {

struct Strip {
  int head;
  int column;  // Of the values, counted over all heads.
  int width;
};

// Calls `advance(strip, row, from, to)` for each strip and row, in each span's order. `from` and
// `to` are `depth` whole vectors, and may be the same memory.
template <class Advance>
void scan(const Context& context, const StateLayer& state, int heads, int head_size, int depth,
          const Advance& advance) {
  const Step& step = *context.step;
  const int per_head = ceil_div(head_size, kLanes), strips = heads * per_head;
  const long cost = long(depth) * kLanes * step.rows() / step.spans();
  // Spans vary fastest, so that a long one is spread over all threads.
  context.device.pool.for_each(strips * step.spans(), cost, [&](int task) {
    const int span = task % step.spans(), index = task / step.spans();
    const int head = index / per_head, first = index % per_head * kLanes;
    const Strip strip{head, head * head_size + first, std::min(kLanes, head_size - first)};
    const size_t offset = size_t(strip.column) * depth;
    // A head's last strip may be narrow, and is then padded while it is worked on.
    const bool whole = strip.width == kLanes;

    float* working = task_scratch().reserve<float>(size_t(depth) * kLanes);
    const float* from = working;
    const float* before = state.slot(step.state_reads[span]);
    if (before && whole) {
      from = before + offset;
    } else {
      for (int i = 0; i < depth; ++i) {
        store(working + i * kLanes,
              before ? load(before + offset + i * strip.width, strip.width) : splat(0));
      }
    }
    for (int row = step.span_starts[span]; row < step.span_starts[span + 1]; ++row) {
      float* after = state.slot(step.state_writes[row]);
      float* to = after && whole ? after + offset : working;
      advance(strip, row, from, to);
      from = to;
      if (after && !whole) {
        for (int i = 0; i < depth; ++i) {
          store(after + offset + i * strip.width, load(to + i * kLanes), strip.width);
        }
      }
    }
  });
}

// The sum of `weights[i] * term(i)`, in four chains so that no addition waits for the last one.
template <class Term>
INSTEP_INLINE F32 weighted_sum(const float* weights, int depth, const Term& term) {
  F32 a = splat(0), b = a, c = a, d = a;
  int i = 0;
  for (; i + 4 <= depth; i += 4) {
    a = fma(splat(weights[i]), term(i), a);
    b = fma(splat(weights[i + 1]), term(i + 1), b);
    c = fma(splat(weights[i + 2]), term(i + 2), c);
    d = fma(splat(weights[i + 3]), term(i + 3), d);
  }
  for (; i < depth; ++i) a = fma(splat(weights[i]), term(i), a);
  return (a + b) + (c + d);
}

// Writes `decay * from + outer(key, value)` to `to`, and returns `query` times that.
INSTEP_INLINE F32 update(const float* from, float* to, int depth, F32 decay, const float* key,
                         F32 value, const float* query) {
  return weighted_sum(query, depth, [=](int i) {
    const F32 next = fma(splat(key[i]), value, load(from + i * kLanes) * decay);
    store(to + i * kLanes, next);
    return next;
  });
}

// Rows lie too far apart for the processor to see the next one coming.
INSTEP_INLINE void fetch_next(const Matrix& matrix, int row, int column, int count) {
  if (row + 1 == matrix.rows) return;
  for (int i = 0; i < count; i += kLanes) __builtin_prefetch(matrix.row(row + 1) + column + i);
}

// max(x, 0) + log(1 + e), with e = exp(-|x|). The logarithm is 2 atanh(e / (2 + e)), by its series.
INSTEP_INLINE F32 softplus(F32 x) {
  const F32 e = exp(min(x, splat(0) - x));
  const F32 ratio = e / (splat(2) + e), square = ratio * ratio;
  F32 series = splat(0);
  for (int n = 15; n >= 1; n -= 2) series = fma(series, square, splat(2.0f / n));
  return fma(series, ratio, max(x, splat(0)));
}

INSTEP_INLINE F32 steps_of(const Decay& decay, const float* dt, int head) {
  const int left = decay.heads() - head;
  return softplus(load(dt + head, left) + load(&decay.step_bias[head], left));
}

INSTEP_INLINE F32 decays_of(const Decay& decay, F32 steps, int head) {
  return exp(steps * load(&decay.rates[head], decay.heads() - head));
}

void scale_to_length(const float* in, int size, float length, float* out) {
  F32 squares = splat(0);
  for (int i = 0; i < size; i += kLanes) {
    const F32 value = load(in + i, size - i);
    squares = fma(value, value, squares);
  }
  const F32 scale = splat(length / __builtin_sqrtf(sum_lanes(squares) + 1e-6f));
  for (int i = 0; i < size; i += kLanes) store(out + i, load(in + i, size - i) * scale, size - i);
}

// Hands out matrices from one reservation of the device's scratch memory.
struct Scratch {
  Scratch(const Context& context, int total_width)
      : rows(context.step->rows()),
        next(context.device.scratch.reserve<float>(size_t(rows) * total_width)) {}

  Matrix take(int width) {
    const Matrix taken{next, rows, width, width};
    next += size_t(rows) * width;
    return taken;
  }

  int rows;
  float* next;
};

}  // namespace

void run(const Mamba2& op, const Context& context) {
  const Matrix x = context[op.x], b = context[op.b], c = context[op.c], dt = context[op.dt],
               out = context[op.out];
  const int heads = op.decay.heads(), depth = b.width / op.groups;

  Scratch scratch(context, 2 * heads);
  const Matrix steps = scratch.take(heads), decays = scratch.take(heads);
  context.device.pool.for_each(x.rows, heads, [&](int row) {
    for (int head = 0; head < heads; head += kLanes) {
      const F32 step = clamp(steps_of(op.decay, dt.row(row), head), op.least_step, op.most_step);
      store(steps.row(row) + head, step, heads - head);
      store(decays.row(row) + head, decays_of(op.decay, step, head), heads - head);
    }
  });

  const int sharing = heads / op.groups;
  scan(context, op.state, heads, x.width / heads, depth,
       [&](Strip strip, int row, const float* from, float* to) {
         const int group = strip.head / sharing * depth;
         fetch_next(b, row, group, depth);
         fetch_next(c, row, group, depth);
         fetch_next(x, row, strip.column, 1);
         fetch_next(out, row, strip.column, 1);
         const F32 in = load(x.row(row) + strip.column, strip.width);
         const F32 read =
             update(from, to, depth, splat(decays.row(row)[strip.head]), b.row(row) + group,
                    in * splat(steps.row(row)[strip.head]), c.row(row) + group);
         store(out.row(row) + strip.column, fma(in, splat(op.skip[strip.head]), read), strip.width);
       });
}

void run(const GatedDelta& op, const Context& context) {
  const Matrix raw_queries = context[op.queries], raw_keys = context[op.keys],
               values = context[op.values], dt = context[op.dt], beta = context[op.beta],
               out = context[op.out];
  const int heads = op.decay.heads(), width = raw_keys.width, depth = width / op.key_heads;

  Scratch scratch(context, 2 * width + 2 * heads);
  const Matrix queries = scratch.take(width), keys = scratch.take(width),
               strengths = scratch.take(heads), decays = scratch.take(heads);
  const float query_length = 1 / __builtin_sqrtf(float(depth));
  context.device.pool.for_each(out.rows, 2 * width, [&](int row) {
    for (int i = 0; i < width; i += depth) {
      scale_to_length(raw_queries.row(row) + i, depth, query_length, queries.row(row) + i);
      scale_to_length(raw_keys.row(row) + i, depth, 1, keys.row(row) + i);
    }
    for (int head = 0; head < heads; head += kLanes) {
      const int left = heads - head;
      store(strengths.row(row) + head, sigmoid(load(beta.row(row) + head, left)), left);
      store(decays.row(row) + head,
            decays_of(op.decay, steps_of(op.decay, dt.row(row), head), head), left);
    }
  });

  const int sharing = heads / op.key_heads;
  scan(context, op.state, heads, values.width / heads, depth,
       [&](Strip strip, int row, const float* from, float* to) {
         const int paired = (op.tiled ? strip.head % op.key_heads : strip.head / sharing) * depth;
         fetch_next(queries, row, paired, depth);
         fetch_next(keys, row, paired, depth);
         fetch_next(values, row, strip.column, 1);
         fetch_next(out, row, strip.column, 1);
         const float* key = keys.row(row) + paired;
         const F32 decay = splat(decays.row(row)[strip.head]);
         const F32 recalled =
             decay * weighted_sum(key, depth, [=](int i) { return load(from + i * kLanes); });
         const F32 correction = (load(values.row(row) + strip.column, strip.width) - recalled) *
                                splat(strengths.row(row)[strip.head]);
         store(out.row(row) + strip.column,
               update(from, to, depth, decay, key, correction, queries.row(row) + paired),
               strip.width);
       });
}

}  // namespace instep::INSTEP_ISA
