// Each lane reduces its own column over the rows in order.
#include "ops/spans.h"
#include "simd/simd.h"

namespace instep::INSTEP_ISA {
namespace {

// `function(so far, value, row)` for the rows [first, end), and then a division.
template <class Function>
void reduce(const Matrix& x, int first, int end, float start, float divisor, float* out,
            const Function& function) {
  for (int i = 0; i < x.width; i += kLanes) {
    const int left = x.width - i;
    F32 result = splat(start);
    for (int row = first; row < end; ++row) {
      result = function(result, load(x.row(row) + i, left), row);
    }
    store(out + i, result / splat(divisor), left);
  }
}

}  // namespace

void run(const Pool& op, const Context& context) {
  const Step& step = *context.step;
  const Matrix x = context[op.x], out = context[op.out];
  const long cost = long(x.width) * x.rows / step.spans();
  context.device.pool.for_each(out.rows, cost, [&](int output) {
    const int first = step.outputs[output];
    int span = 0;
    while (step.span_starts[span + 1] <= first) ++span;
    const int end = step.span_starts[span + 1];
    float* result = out.row(output);
    const auto add = [](F32 sum, F32 value, int) { return sum + value; };
    switch (op.mode) {
      case Pooling::mean:
        return reduce(x, first, end, 0, float(end - first), result, add);
      case Pooling::mean_sqrt_len:
        return reduce(x, first, end, 0, __builtin_sqrtf(float(end - first)), result, add);
      case Pooling::weighted_mean: {
        int64_t total = 0;
        for (int row = first; row < end; ++row) total += step.positions[row] + 1;
        return reduce(x, first, end, 0, float(total), result, [&](F32 sum, F32 value, int row) {
          return fma(value, splat(float(step.positions[row] + 1)), sum);
        });
      }
      case Pooling::max:
        // A value times zero is NaN unless it is finite, and the peak then stays NaN.
        return reduce(x, first, end, -kInfinity, 1, result, [](F32 peak, F32 value, int) {
          return fma(value, splat(0), max(value, peak));
        });
      case Pooling::last:
        return reduce(x, end - 1, end, 0, 1, result, add);
    }
  });
}

}  // namespace instep::INSTEP_ISA
