#include "ops/recurrent.h"
#include "simd/simd.h"

namespace instep::INSTEP_ISA {

// An output depends on earlier inputs but on no earlier output, so every row is its own task.
void run(const Convolve& op, const Context& context) {
  const Step& step = *context.step;
  const Matrix x = context[op.x], out = context[op.out];
  const int width = x.width, history = op.state.size / width;
  const size_t row_bytes = width * sizeof(float);

  float* zeros = context.device.scratch.reserve<float>(width);
  std::memset(zeros, 0, row_bytes);

  context.device.pool.for_each(x.rows, op.taps.size(), [&](int row) {
    int span = 0;
    while (step.span_starts[span + 1] <= row) ++span;
    const int start = step.span_starts[span];
    const float* before = op.state.slot(step.state_reads[span]);
    const auto input = [&](int tap) -> const float* {
      const int source = row - history + tap;
      if (source >= start) return x.row(source);
      return before ? before + (history + source - start) * width : zeros;
    };

    float* sums = out.row(row);
    for (int tap = 0; tap <= history; ++tap) {
      const float* so_far = tap > 0 ? sums : op.bias.empty() ? zeros : op.bias.data();
      const float *in = input(tap), *weights = op.taps.data() + tap * width;
      const bool activate = op.silu && tap == history;
      for (int i = 0; i < width; i += kLanes) {
        const int left = width - i;
        const F32 sum = fma(load(in + i, left), load(weights + i, left), load(so_far + i, left));
        store(sums + i, activate ? silu(sum) : sum, left);
      }
    }
    if (float* after = op.state.slot(step.state_writes[row])) {
      for (int i = 0; i < history; ++i) std::memcpy(after + i * width, input(i + 1), row_bytes);
    }
  });
}

}  // namespace instep::INSTEP_ISA
