#include "ops/rowwise.h"

#include "kernels/activations.h"
#include "simd/simd.h"

namespace instep::INSTEP_ISA {
namespace {

// Fills `out` with `function` of the values at the same place in each input.
template <class Function, class... Inputs>
void map(const Context& context, Matrix out, const Function& function, Inputs... inputs) {
  context.device.pool.for_each(out.rows, out.width, [&](int row) {
    for (int i = 0; i < out.width; i += kLanes) {
      const int left = out.width - i;
      store(out.row(row) + i, function(load(inputs.row(row) + i, left)...), left);
    }
  });
}

// One over the root of the mean square distance from `centre`.
INSTEP_INLINE F32 inverse_spread(const float* in, int size, float centre, float epsilon) {
  F32 squares = splat(0);
  for (int i = 0; i < size; i += kLanes) {
    const F32 value = load(in + i, size - i, centre) - splat(centre);
    squares = fma(value, value, squares);
  }
  return splat(1 / __builtin_sqrtf(sum_lanes(squares) / size + epsilon));
}

}  // namespace

void run(const RmsNorm& op, const Context& context) {
  const Matrix x = context[op.x], out = context[op.out];
  const int size = op.size, weights = int(op.weight.size());
  context.device.pool.for_each(x.rows, x.width, [&](int row) {
    for (int first = 0; first < x.width; first += size) {
      const float* in = x.row(row) + first;
      const float* weight = op.weight.data() + (weights > size ? first : 0);
      const F32 scale = inverse_spread(in, size, 0, op.epsilon);
      for (int i = 0; i < size; i += kLanes) {
        const int left = size - i;
        const F32 normed = load(in + i, left) * scale;
        store(out.row(row) + first + i, weights ? normed * load(weight + i, left) : normed, left);
      }
    }
  });
}

void run(const LayerNorm& op, const Context& context) {
  const Matrix x = context[op.x], out = context[op.out];
  context.device.pool.for_each(x.rows, x.width, [&](int row) {
    const float* in = x.row(row);
    F32 sums = splat(0);
    for (int i = 0; i < x.width; i += kLanes) sums = sums + load(in + i, x.width - i);
    const float mean = sum_lanes(sums) / x.width;
    const F32 scale = inverse_spread(in, x.width, mean, op.epsilon);
    for (int i = 0; i < x.width; i += kLanes) {
      const int left = x.width - i;
      const F32 normed = (load(in + i, left) - splat(mean)) * scale;
      store(out.row(row) + i, fma(normed, load(&op.weight[i], left), load(&op.bias[i], left)),
            left);
    }
  });
}

void run(const Pairwise& op, const Context& context) {
  const Matrix a = context[op.a], b = context[op.b], out = context[op.out];
  switch (op.pairing) {
    case Pairing::add:
      return map(context, out, [](F32 x, F32 y) { return x + y; }, a, b);
    case Pairing::multiply:
      return map(context, out, [](F32 x, F32 y) { return x * y; }, a, b);
  }
}

void run(const Activate& op, const Context& context) {
  with_activation(op.kind,
                  [&](auto function) { map(context, context[op.out], function, context[op.x]); });
}

void run(const Gate& op, const Context& context) {
  with_activation(op.kind, [&](auto function) {
    const auto gated = [=](F32 gate, F32 x) { return function(gate) * x; };
    map(context, context[op.out], gated, context[op.gate], context[op.x]);
  });
}

void run(const Scale& op, const Context& context) {
  const auto scaled = [factor = op.factor](F32 x) { return x * splat(factor); };
  map(context, context[op.out], scaled, context[op.x]);
}

void run(const Clamp& op, const Context& context) {
  const auto clamped = [low = op.low, high = op.high](F32 x) { return clamp(x, low, high); };
  map(context, context[op.out], clamped, context[op.x]);
}

void run(const Rotate& op, const Context& context) {
  const Matrix x = context[op.x], angles = context[op.angles], out = context[op.out];
  const int size = op.head_size / op.axes, pairs = angles.width / op.axes / 2;
  context.device.pool.for_each(x.rows, x.width, [&](int row) {
    for (int part = 0; part * size < x.width; ++part) {
      const float* in = x.row(row) + part * size;
      const float* cosines = angles.row(row) + part % op.axes * 2 * pairs;
      float* turned = out.row(row) + part * size;
      for (int i = 0; i < pairs; i += kLanes) {
        const int left = pairs - i;
        const F32 cos = load(cosines + i, left), sin = load(cosines + pairs + i, left);
        const F32 a = load(in + i, left), b = load(in + pairs + i, left);
        store(turned + i, a * cos - b * sin, left);
        store(turned + pairs + i, b * cos + a * sin, left);
      }
      for (int i = 2 * pairs; i < size; ++i) turned[i] = in[i];
    }
  });
}

}  // namespace instep::INSTEP_ISA
