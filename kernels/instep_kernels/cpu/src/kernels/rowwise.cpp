#include "ops/rowwise.h"

#include "simd/simd.h"

namespace instep::INSTEP_ISA {

void run(const RmsNorm& op, const Context& context) {
  const Matrix x = context[op.x], out = context[op.out];
  const int size = int(op.weight.size());
  context.device.pool.for_each(x.rows, x.width, [&](int row) {
    for (int first = 0; first < x.width; first += size) {
      const float* in = x.row(row) + first;
      F32 squares = splat(0);
      for (int i = 0; i < size; i += kLanes) {
        const F32 value = load(in + i, size - i);
        squares = fma(value, value, squares);
      }
      const F32 scale = splat(1 / __builtin_sqrtf(sum_lanes(squares) / size + op.epsilon));
      for (int i = 0; i < size; i += kLanes) {
        const int left = size - i;
        store(out.row(row) + first + i, load(in + i, left) * scale * load(&op.weight[i], left),
              left);
      }
    }
  });
}

void run(const Pairwise& op, const Context& context) {
  const Matrix a = context[op.a], b = context[op.b], out = context[op.out];
  const auto apply = [&](const auto& join) {
    context.device.pool.for_each(out.rows, out.width, [&](int row) {
      for (int i = 0; i < out.width; i += kLanes) {
        const int left = out.width - i;
        store(out.row(row) + i, join(load(a.row(row) + i, left), load(b.row(row) + i, left)), left);
      }
    });
  };
  switch (op.pairing) {
    case Pairing::add:
      return apply([](F32 x, F32 y) { return x + y; });
    case Pairing::silu_multiply:
      return apply([](F32 x, F32 y) { return silu(x) * y; });
  }
}

void run(const Rotate& op, const Context& context) {
  const Matrix x = context[op.x], angles = context[op.angles], out = context[op.out];
  const int pairs = angles.width / 2;
  context.device.pool.for_each(x.rows, x.width, [&](int row) {
    for (int head = 0; head < x.width; head += op.head_size) {
      const float* in = x.row(row) + head;
      float* turned = out.row(row) + head;
      for (int i = 0; i < pairs; i += kLanes) {
        const int left = pairs - i;
        const F32 cos = load(angles.row(row) + i, left),
                  sin = load(angles.row(row) + pairs + i, left);
        const F32 a = load(in + i, left), b = load(in + pairs + i, left);
        store(turned + i, a * cos - b * sin, left);
        store(turned + pairs + i, b * cos + a * sin, left);
      }
      for (int i = 2 * pairs; i < op.head_size; ++i) turned[i] = in[i];
    }
  });
}

}  // namespace instep::INSTEP_ISA
