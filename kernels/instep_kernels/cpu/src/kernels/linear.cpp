#include "ops/linear.h"

#include "kernels/unit_matmul.h"

namespace instep::INSTEP_ISA {
namespace {

// More than this would have left the caches again before it is read.
constexpr size_t kMostUpcomingPerPanel = 64 << 10;

// The panels share the extents out in order, so a thread fetches about those that it will read.
Activations with_upcoming(Activations x, const Linear& op, int panel, int panels) {
  if (op.upcoming_count == 0) return x;
  const int index = int(int64_t(panel) * op.upcoming_count / panels);
  const auto first_of = [&](int i) { return ceil_div(i * panels, op.upcoming_count); };
  const Extent& extent = op.upcoming[index];
  const size_t share = extent.bytes / (first_of(index + 1) - first_of(index));
  x.upcoming_bytes = int(std::min(share, kMostUpcomingPerPanel));
  x.upcoming = extent.data + size_t(panel - first_of(index)) * x.upcoming_bytes;
  return x;
}

}  // namespace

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

  const TiledInputs tiled(context.device, 1, [&](int) { return x; });
  pool.for_ranges(panels, [&](int begin, int end) {
    PanelMultiplier multiply(tiled, context.device.fetching);
    int first = 0;
    for (const auto& [weight, out] : op.projections) {
      for (int at = std::max(begin, first); at < std::min(end, first + weight.panels()); ++at) {
        multiply(0, with_upcoming(x, op, at, panels), weight, at - first, context[out]);
      }
      first += weight.panels();
    }
  });
}

}  // namespace instep::INSTEP_ISA
