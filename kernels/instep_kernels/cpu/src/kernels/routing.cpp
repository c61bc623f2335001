#include "kernels/activations.h"
#include "ops/experts.h"
#include "simd/simd.h"

namespace instep::INSTEP_ISA {
namespace {

void score(const float* logits, int count, Scoring scoring, float* scores) {
  if (scoring == Scoring::sigmoid) {
    for (int i = 0; i < count; i += kLanes) {
      store(scores + i, sigmoid(load(logits + i, count - i)), count - i);
    }
    return;
  }
  F32 peaks = splat(-kInfinity), sums = splat(0);
  for (int i = 0; i < count; i += kLanes) {
    peaks = max(peaks, load(logits + i, count - i, -kInfinity));
  }
  const F32 peak = splat(max_lane(peaks));
  for (int i = 0; i < count; i += kLanes) {
    const F32 share = exp(load(logits + i, count - i, -kInfinity) - peak);
    store(scores + i, share, count - i);
    sums = sums + share;
  }
  const F32 sum = splat(sum_lanes(sums));
  for (int i = 0; i < count; i += kLanes) {
    store(scores + i, load(scores + i, count - i) / sum, count - i);
  }
}

// The first of the largest. It is a valid index even among NaNs.
int best_of(const float* merits, int count) {
  int best = 0;
  float most = -kInfinity;
  for (int i = 0; i < count; ++i) {
    if (merits[i] > most) {
      most = merits[i];
      best = i;
    }
  }
  return best;
}

// Rules out the experts of all groups but the best.
void close_groups(const Route& op, float* merits, int size, float* group_merits) {
  for (int group = 0; group < op.groups; ++group) {
    float* members = merits + group * size;
    const int best = best_of(members, size);
    const float most = members[best];
    members[best] = -kInfinity;
    group_merits[group] = most + members[best_of(members, size)];
    members[best] = most;
  }
  for (int i = 0; i < op.chosen_groups; ++i) {
    group_merits[best_of(group_merits, op.groups)] = -kInfinity;
  }
  for (int group = 0; group < op.groups; ++group) {
    if (group_merits[group] == -kInfinity) continue;
    for (int i = 0; i < size; ++i) merits[group * size + i] = -kInfinity;
  }
}

}  // namespace

void run(const Route& op, const Context& context) {
  const Matrix logits = context[op.logits], out = context[op.out];
  const int count = logits.width;
  context.device.pool.for_each(out.rows, count * op.chosen, [&](int row) {
    float* scores = task_scratch().reserve<float>(2 * count + op.groups);
    float* merits = scores + count;
    score(logits.row(row), count, op.scoring, scores);
    for (int i = 0; i < count; ++i) {
      merits[i] = op.selection_bias.empty() ? scores[i] : scores[i] + op.selection_bias[i];
    }
    if (op.chosen_groups < op.groups) close_groups(op, merits, count / op.groups, merits + count);

    float *ids = out.row(row), *weights = ids + op.chosen;
    float total = 0;
    for (int rank = 0; rank < op.chosen; ++rank) {
      const int id = best_of(merits, count);
      merits[id] = -kInfinity;
      ids[rank] = float(id);
      total += weights[rank] = scores[id];
    }
    for (int rank = 0; rank < op.chosen; ++rank) {
      if (op.renormalize) weights[rank] /= total + 1e-20f;
      if (!op.expert_scales.empty()) weights[rank] *= op.expert_scales[int(ids[rank])];
      weights[rank] *= op.scale;
    }
  });
}

}  // namespace instep::INSTEP_ISA
