// A block-diagonal matmul: a weight for each head.
#include "kernels/unit_matmul.h"
#include "ops/headwise.h"

namespace instep::INSTEP_ISA {

void run(const HeadLinear& op, const Context& context) {
  ThreadPool& pool = context.device.pool;
  const Matrix x = context[op.x], out = context[op.out];
  if (x.rows == 0) return;
  const Weight& first = op.weights[0];
  const int heads = int(op.weights.size()), panels = first.panels();
  const int size = x.width / heads, out_size = out.width / heads;

  // As [head][row][block].
  const size_t per_row = first.quantized() ? ceil_div(first.inputs, kBlock) : 0;
  auto* blocks = context.device.scratch.reserve<QuantizedBlock>(heads * per_row * x.rows);
  pool.for_each(heads * x.rows, size, [&](int index) {
    const int head = index / x.rows, row = index % x.rows;
    const float* own = x.row(row) + head * size;
    if (per_row) quantize_row(own, first.inputs, blocks + index * per_row);
    std::memcpy(out.row(row) + head * out_size + first.outputs, own + first.inputs,
                (size - first.inputs) * sizeof(float));
  });

  const auto input_of = [&](int head) {
    return Activations{{x.data + head * size, x.rows, first.inputs, x.stride},
                       per_row ? blocks + head * per_row * x.rows : nullptr};
  };
  const TiledInputs tiled(context.device, heads, input_of);
  pool.for_ranges(heads * panels, [&](int begin, int end) {
    PanelMultiplier multiply(tiled, context.device.fetching);
    for (int task = begin; task < end; ++task) {
      const int head = task / panels;
      const Matrix place{out.data + head * out_size, out.rows, first.outputs, out.stride};
      multiply(head, input_of(head), op.weights[head], task % panels, place);
    }
  });
}

}  // namespace instep::INSTEP_ISA
