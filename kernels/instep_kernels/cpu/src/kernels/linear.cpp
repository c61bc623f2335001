#include "ops/linear.h"

#include "kernels/panel_matmul.h"

namespace instep::INSTEP_ISA {

void run(const Linear& op, const Context& context) {
  ThreadPool& pool = context.device.pool;
  Activations x{context[op.x], nullptr};
  if (x.floats.rows == 0) return;

  int panels = 0;
  bool quantized = false;
  for (const Projection& projection : op.projections) {
    panels += projection.weight.panels();
    quantized |= projection.weight.quantized();
  }
  if (quantized) {
    const size_t per_row = ceil_div(x.floats.width, kBlock);
    auto* blocks = context.device.scratch.reserve<QuantizedBlock>(x.floats.rows * per_row);
    pool.for_each(x.floats.rows, x.floats.width, [&](int row) {
      quantize_row(x.floats.row(row), x.floats.width, blocks + row * per_row, op.order);
    });
    x.blocks = blocks;
  }

  pool.for_ranges(panels, [&](int begin, int end) {
    for (const auto& [weight, out] : op.projections) {
      for (int panel = std::max(begin, 0); panel < std::min(end, weight.panels()); ++panel) {
        multiply_panel(x, weight, panel, context[out], context.device.fetching);
      }
      begin -= weight.panels();
      end -= weight.panels();
    }
  });
}

}  // namespace instep::INSTEP_ISA
