// Rows times their adapters' two factors.
//
// Each lane sums its own output: within a block the even and the odd inputs apart, and then the
// blocks in order. So the bits depend on neither a tile's rows nor the way tasks are cut.
#include "ops/low_rank.h"

#include "simd/dots.h"

namespace instep::INSTEP_ISA {
namespace {

static_assert(Factor::kOutputs == kLanes);
constexpr int kRowsAtOnce = std::clamp(kRegisterVectors / 3, 1, LowRankTile::kRows);
constexpr int kUpPanelsPerTask = 32;
// An adapter's factors lie in the order of their use, so reading past one's end is no waste.
constexpr int kStreamDistance = 4096;

template <class Element>
struct Panel {
  static constexpr bool kScaled = std::is_same_v<Element, int8_t>;

  Panel(const Factor& factor, int index)
      : scales(reinterpret_cast<const BFloat*>(factor.data + index * factor.panel_bytes())),
        weights(reinterpret_cast<const Element*>(scales + factor.scale_bytes() / sizeof(BFloat))) {}

  INSTEP_INLINE F32 at(int input) const { return load(weights + size_t(input) * kLanes); }
  INSTEP_INLINE F32 scale(int input) const {
    return kScaled ? load(scales + input / kBlock * kLanes) : splat(1);
  }

  const BFloat* scales;
  const Element* weights;
};

template <int Rows, class Element>
INSTEP_INLINE void multiply(const float* x, size_t stride, int inputs, const Panel<Element>& panel,
                            F32 (&totals)[Rows]) {
  INSTEP_UNROLL
  for (int r = 0; r < Rows; ++r) totals[r] = splat(0);
  for (int first = 0; first < inputs; first += kBlock) {
    const int end = std::min(first + kBlock, inputs);
    F32 even[Rows], odd[Rows];
    INSTEP_UNROLL
    for (int r = 0; r < Rows; ++r) even[r] = odd[r] = splat(0);
    const auto add = [&](int k, F32(&sums)[Rows]) __attribute__((always_inline)) {
      const F32 weights = panel.at(k);
      INSTEP_UNROLL
      for (int r = 0; r < Rows; ++r) sums[r] = fma(splat(x[r * stride + k]), weights, sums[r]);
    };
    int k = first;
    for (; k + 4 <= end; k += 4) {
      const auto* ahead = reinterpret_cast<const char*>(panel.weights + size_t(k) * kLanes);
      INSTEP_UNROLL
      for (size_t line = 0; line < sizeof(Element); ++line) {
        __builtin_prefetch(ahead + kStreamDistance + line * kCacheLine, 0, 2);
      }
      add(k, even), add(k + 1, odd), add(k + 2, even), add(k + 3, odd);
    }
    if (k < end) add(k, even);
    if (k + 1 < end) add(k + 1, odd);
    if (k + 2 < end) add(k + 2, even);
    const F32 scale = panel.scale(first);
    INSTEP_UNROLL
    for (int r = 0; r < Rows; ++r) totals[r] = fma(even[r] + odd[r], scale, totals[r]);
  }
}

// Calls `body(element type, number of rows, first row)` on runs that cover the tile.
template <class Body>
INSTEP_INLINE void for_runs(const LowRankTile& tile, const Body& body) {
  const auto typed = [&](auto element) {
    for (int row = 0; row < tile.y.rows; row += kRowsAtOnce) {
      with_constant<kRowsAtOnce>(std::min(kRowsAtOnce, tile.y.rows - row),
                                 [&](auto rows) { body(element, rows, row); });
    }
  };
  const Format format = tile.update->down.format;
  format == Format::q8_0 ? typed(std::type_identity<int8_t>{}) : with_element(format, typed);
}

// Keeps the scaled products with some panels of `down`.
void shrink(const LowRankTile& tile, int begin, int end, float* scratch) {
  const Factor& down = tile.update->down;
  const size_t width = down.panels() * kLanes;
  end = std::min(end, down.panels());
  for_runs(tile, [&]<class Element>(std::type_identity<Element>, auto rows, int row) {
    for (int index = begin; index < end; ++index) {
      const Panel<Element> panel(down, index);
      float* kept = scratch + tile.kept + row * width + index * kLanes;
      const F32 scale = splat(tile.update->scale);
      if (!tile.x.data) {
        store(kept, panel.at(tile.token) * panel.scale(tile.token) * scale);
        continue;
      }
      F32 totals[rows.value];
      multiply(tile.x.row(row), tile.x.stride, down.inputs, panel, totals);
      INSTEP_UNROLL
      for (int r = 0; r < rows.value; ++r) store(kept + r * width, totals[r] * scale);
    }
  });
}

// Adds the products of what was kept with some panels of `up`.
void expand(const LowRankTile& tile, int begin, int end, const float* scratch) {
  const Factor up = tile.update->up;
  const Matrix y = tile.y;
  const float* affine = tile.update->affine;
  const size_t width = tile.update->down.panels() * kLanes;
  end = std::min(end, up.panels());
  for_runs(tile, [&]<class Element>(std::type_identity<Element>, auto rows, int row) {
    const float* kept = scratch + tile.kept + row * width;
    for (int index = begin; index < end; ++index) {
      F32 totals[rows.value];
      multiply(kept, width, up.inputs, Panel<Element>(up, index), totals);
      const int output = index * kLanes, left = up.outputs - output;
      INSTEP_UNROLL
      for (int r = 0; r < rows.value; ++r) {
        float* place = y.row(row + r) + output;
        // Another core may have written the lines that come next.
        __builtin_prefetch(place + 8 * kLanes, 1);
        F32 sum = load(place, left) + totals[r];
        if (affine) {
          sum = fma(sum, load(affine + output, left), load(affine + up.outputs + output, left));
        }
        store(place, sum, left);
      }
    }
  });
}

}  // namespace

void run(const AddLowRank& op, const Context& context) {
  ThreadPool& pool = context.device.pool;
  float* scratch = context.device.scratch.reserve<float>(op.kept_floats);
  if (op.count >= 2 * pool.size()) {
    // Whole tiles keep every thread busy, with one wait and long runs of memory.
    return pool.for_ranges(op.count, [&](int begin, int end) {
      for (int i = begin; i < end; ++i) {
        shrink(op.tiles[i], 0, op.most_down_panels, scratch);
        expand(op.tiles[i], 0, op.most_up_panels, scratch);
      }
    });
  }
  const int narrow = op.most_down_panels, wide = ceil_div(op.most_up_panels, kUpPanelsPerTask);
  pool.for_ranges(op.count * narrow, [&](int begin, int end) {
    for (int i = begin; i < end; ++i) {
      shrink(op.tiles[i / narrow], i % narrow, i % narrow + 1, scratch);
    }
  });
  pool.for_ranges(op.count * wide, [&](int begin, int end) {
    for (int i = begin; i < end; ++i) {
      const int first = i % wide * kUpPanelsPerTask;
      expand(op.tiles[i / wide], first, first + kUpPanelsPerTask, scratch);
    }
  });
}

}  // namespace instep::INSTEP_ISA
