// Rows times their adapters' two factors.
//
// Each lane sums its own output, block by block in order. So the bits depend on neither a tile's
// rows nor the way tasks are cut. In Q8_0 both products round their rows as any matmul does.
#include "ops/low_rank.h"

#include "kernels/panel_matmul.h"

namespace instep::INSTEP_ISA {
namespace {

static_assert(Factor::kOutputs == kLanes);
constexpr int kUpPanelsPerTask = 32;
// An adapter's factors lie in the order of their use, so reading past one's end is no waste.
constexpr int kStreamDistance = 4096;

INSTEP_INLINE void fetch_ahead(const void* weights, int lines) {
  INSTEP_UNROLL
  for (int line = 0; line < lines; ++line) {
    __builtin_prefetch(static_cast<const char*>(weights) + kStreamDistance + line * kCacheLine, 0,
                       2);
  }
}

// Some rows, in the forms that a product may read.
struct Rows {
  const float* floats;
  size_t stride;
  const QuantizedBlock* blocks;
};

// Within a block, the even and the odd inputs are summed apart, which keeps a lone row's adders
// busy.
template <class Element>
struct FloatProduct {
  static constexpr int kMostRows = std::clamp(kRegisterVectors / 3, 1, LowRankTile::kRows);

  template <int Count>
  INSTEP_INLINE static void multiply(Rows rows, int first_row, int inputs, const uint8_t* panel,
                                     F32 (&totals)[Count]) {
    const Element* weights = reinterpret_cast<const Element*>(panel);
    const float* x = rows.floats + first_row * rows.stride;
    for (int first = 0; first < inputs; first += kBlock) {
      const int end = std::min(first + kBlock, inputs);
      F32 even[Count], odd[Count];
      INSTEP_UNROLL
      for (int r = 0; r < Count; ++r) even[r] = odd[r] = splat(0);
      const auto add = [&](int k, F32(&sums)[Count]) __attribute__((always_inline)) {
        const F32 w = load(weights + size_t(k) * kLanes);
        INSTEP_UNROLL
        for (int r = 0; r < Count; ++r) sums[r] = fma(splat(x[r * rows.stride + k]), w, sums[r]);
      };
      int k = first;
      for (; k + 2 <= end; k += 2) {
        fetch_ahead(weights + size_t(k) * kLanes, sizeof(Element) / 2);
        add(k, even);
        add(k + 1, odd);
      }
      if (k < end) add(k, even);
      INSTEP_UNROLL
      for (int r = 0; r < Count; ++r) totals[r] = totals[r] + (even[r] + odd[r]);
    }
  }
};

struct RoundedProduct {
  static constexpr int kMostRows = std::clamp(kRegisterVectors / 2, 1, LowRankTile::kRows);

  template <int Count>
  INSTEP_INLINE static void multiply(Rows rows, int first_row, int inputs, const uint8_t* panel,
                                     F32 (&totals)[Count]) {
    const int blocks = ceil_div(inputs, kBlock);
    const QuantizedBlock* x = rows.blocks + size_t(first_row) * blocks;
    for (int left = ceil_div(inputs, 4); left > 0; left -= kQuads, ++x) {
      const F32 scale = load(reinterpret_cast<const BFloat*>(panel));
      fetch_ahead(panel, 1);
      panel += kLanes * sizeof(BFloat);
      I32 dots[Count];
      INSTEP_UNROLL
      for (int r = 0; r < Count; ++r) dots[r] = splat_integer(x[r * blocks].start_8_bits);
      const auto add = [&](int quad) __attribute__((always_inline)) {
        const Quads codes = load_quads(reinterpret_cast<const uint32_t*>(panel));
        fetch_ahead(panel, 1);
        panel += sizeof codes;
        INSTEP_UNROLL
        for (int r = 0; r < Count; ++r) {
          dots[r] = dot_bytes(dots[r], codes, x[r * blocks].factors, quad);
        }
      };
      INSTEP_UNROLL
      for (int quad = 0; quad < kQuads; ++quad) {
        if (quad < left) add(quad);
      }
      INSTEP_UNROLL
      for (int r = 0; r < Count; ++r) {
        totals[r] = fma(to_floats(dots[r]), scale * splat(x[r * blocks].scale), totals[r]);
      }
    }
  }
};

// Calls `use(row, panel, product)` for each of the rows, and each panel in [begin, end).
template <class Product, int Count, class Use>
__attribute__((noinline)) void multiply_run(Rows rows, int first_row, Factor factor, int begin,
                                            int end, Use use) {
  const size_t bytes = factor.panel_bytes();
  for (int panel = begin; panel < end; ++panel) {
    F32 totals[Count];
    INSTEP_UNROLL
    for (int r = 0; r < Count; ++r) totals[r] = splat(0);
    Product::multiply(rows, first_row, factor.inputs, factor.data + panel * bytes, totals);
    INSTEP_UNROLL
    for (int r = 0; r < Count; ++r) use(first_row + r, panel, totals[r]);
  }
}

template <class Use>
void multiply(Rows rows, int count, const Factor& factor, int begin, int end, const Use& use) {
  const auto by = [&]<class Product>(Product) {
    for (int row = 0; row < count; row += Product::kMostRows) {
      with_constant<Product::kMostRows>(std::min(Product::kMostRows, count - row), [&](auto run) {
        multiply_run<Product, run>(rows, row, factor, begin, std::min(end, factor.panels()), use);
      });
    }
  };
  if (factor.format == Format::q8_0) return by(RoundedProduct{});
  with_element(factor.format, [&]<class E>(std::type_identity<E>) { by(FloatProduct<E>{}); });
}

// Keeps the scaled products with some panels of `down`.
void shrink(const AddLowRank& op, const LowRankTile& tile, const QuantizedBlock* blocks, int begin,
            int end) {
  const Factor& down = tile.update->down;
  const auto keep = [kept = op.kept + tile.kept, width = down.panels() * kLanes,
                     scale = tile.update->scale](int row, int panel, F32 product) {
    store(kept + row * width + panel * kLanes, product * splat(scale));
  };
  if (op.x.data) {
    if (blocks) blocks += size_t(tile.first_row) * ceil_div(down.inputs, kBlock);
    const Rows rows{op.x.row(tile.first_row), size_t(op.x.stride), blocks};
    return multiply(rows, tile.y.rows, down, begin, end, keep);
  }
  with_element(down.format, [&]<class Element>(std::type_identity<Element>) {
    for (int panel = begin; panel < std::min(end, down.panels()); ++panel) {
      const auto* weights =
          reinterpret_cast<const Element*>(down.data + panel * down.panel_bytes());
      keep(0, panel, load(weights + size_t(tile.token) * kLanes));
    }
  });
}

// Adds the products of what was kept with some panels of `up`.
void expand(const AddLowRank& op, const LowRankTile& tile, int begin, int end) {
  const Factor& up = tile.update->up;
  QuantizedBlock blocks[LowRankTile::kRows * LowRank::kMostRank / kBlock];
  const Rows rows{op.kept + tile.kept, size_t(tile.update->down.panels()) * kLanes, blocks};
  for (int row = 0; up.format == Format::q8_0 && row < tile.y.rows; ++row) {
    quantize_row(rows.floats + row * rows.stride, up.inputs,
                 blocks + row * ceil_div(up.inputs, kBlock));
  }
  const auto add = [y = tile.y, affine = tile.update->affine](
                       int row, int panel, F32 product) __attribute__((always_inline)) {
    const int output = panel * kLanes, left = y.width - output;
    float* place = y.row(row) + output;
    // Another core may have written the lines that come next.
    __builtin_prefetch(place + 8 * kLanes, 1);
    F32 sum = load(place, left) + product;
    if (affine) sum = fma(sum, load(affine + output, left), load(affine + y.width + output, left));
    store(place, sum, left);
  };
  multiply(rows, tile.y.rows, up, begin, end, add);
}

const QuantizedBlock* rounded_rows(const AddLowRank& op, Device& device) {
  if (!op.reads_blocks) return nullptr;
  const size_t per_row = ceil_div(op.x.width, kBlock);
  auto* blocks = device.scratch.reserve<QuantizedBlock>(op.x.rows * per_row);
  if (op.has_blocks) return blocks;
  device.pool.for_each(op.x.rows, op.x.width, [&](int row) {
    quantize_row(op.x.row(row), op.x.width, blocks + row * per_row);
  });
  return blocks;
}

}  // namespace

void run(const AddLowRank& op, const Context& context) {
  ThreadPool& pool = context.device.pool;
  const QuantizedBlock* blocks = rounded_rows(op, context.device);
  if (op.count >= 2 * pool.size()) {
    // Whole tiles keep every thread busy, with one wait and long runs of memory.
    return pool.for_ranges(op.count, [&](int begin, int end) {
      for (int i = begin; i < end; ++i) {
        shrink(op, op.tiles[i], blocks, 0, op.most_down_panels);
        expand(op, op.tiles[i], 0, op.most_up_panels);
      }
    });
  }
  const int narrow = op.most_down_panels, wide = ceil_div(op.most_up_panels, kUpPanelsPerTask);
  pool.for_ranges(op.count * narrow, [&](int begin, int end) {
    for (int i = begin; i < end; ++i) {
      shrink(op, op.tiles[i / narrow], blocks, i % narrow, i % narrow + 1);
    }
  });
  pool.for_ranges(op.count * wide, [&](int begin, int end) {
    for (int i = begin; i < end; ++i) {
      const int first = i % wide * kUpPanelsPerTask;
      expand(op, op.tiles[i / wide], first, first + kUpPanelsPerTask);
    }
  });
}

}  // namespace instep::INSTEP_ISA
