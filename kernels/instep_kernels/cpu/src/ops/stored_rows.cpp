#include "ops/stored_rows.h"

#include <algorithm>

namespace instep {
namespace {

// Rounds to nearest, ties to even.
BFloat to_bfloat(float value) {
  const uint32_t bits = std::bit_cast<uint32_t>(value);
  if (value != value) return {0x7fc0};
  return {uint16_t((bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
}

// Calls `body(row, stored)` with what is stored `back` positions before each row, or with null.
template <class Body>
void for_stored(const Context& context, const RowLayer& layer, int back, const Body& body) {
  const Step& step = *context.step;
  require(size_t(layer.group + 1) * step.spans() < step.page_starts.size(),
          "a group has no page table");
  uint8_t** stored = context.device.scratch.reserve<uint8_t*>(step.rows());
  for (int span = 0; span < step.spans(); ++span) {
    const auto table = step.page_table(span, layer.group);
    for (int row = step.span_starts[span]; row < step.span_starts[span + 1]; ++row) {
      require(step.positions[row] >= 0, "a position is negative");
      const int position = step.positions[row] - back;
      stored[row] = nullptr;
      if (position < 0) continue;
      require(size_t(position / kPageTokens) < table.size(),
              "a page table is shorter than its sequence");
      const int page = table[position / kPageTokens];
      require(page >= 0 && page < layer.pages, "a page is outside the cache");
      stored[row] =
          layer.data + page * layer.page_stride + position % kPageTokens * layer.row_bytes();
    }
  }
  context.device.pool.for_each(step.rows(), layer.width, [&](int row) { body(row, stored[row]); });
}

}  // namespace

void store_rows(Program& program, Tensor x, const RowLayer& layer) {
  require(x.width == layer.width && x.rows == RowSet::tokens, "rows do not fit the cache layer");
  program.append_call({x}, [=](const Context& context) {
    const Matrix in = context[x];
    for_stored(context, layer, 0, [&](int row, uint8_t* stored) {
      const float* from = in.row(row);
      if (layer.bfloat) {
        std::transform(from, from + in.width, reinterpret_cast<BFloat*>(stored), to_bfloat);
      } else {
        std::copy_n(from, in.width, reinterpret_cast<float*>(stored));
      }
    });
  });
  program.note_effect();
}

Tensor previous_rows(Program& program, const RowLayer& layer) {
  const Tensor result = program.new_tensor(layer.width, RowSet::tokens);
  program.append_call({result}, [=](const Context& context) {
    const Matrix out = context[result];
    for_stored(context, layer, 1, [&](int row, const uint8_t* stored) {
      if (!stored) {
        std::fill_n(out.row(row), out.width, 0.0f);
      } else if (layer.bfloat) {
        const BFloat* from = reinterpret_cast<const BFloat*>(stored);
        std::transform(from, from + out.width, out.row(row), [](BFloat x) { return to_float(x); });
      } else {
        std::copy_n(reinterpret_cast<const float*>(stored), out.width, out.row(row));
      }
    });
  });
  return result;
}

}  // namespace instep
