// Sends the quantised matmuls of many rows to the matrix unit, if there is one.
#pragma once

#include "kernels/panel_matmul.h"
#include "matrix_units/unit.h"

namespace instep::INSTEP_ISA {

// The inputs of an op's matmuls as `RowTile`s, for those that have enough rows.
class TiledInputs {
 public:
  // `input_of(i)` gives the `Activations` for each i below `count`. All have one width.
  TiledInputs(Device& device, int count, const auto& input_of) : unit(matrix_unit_of(device.isa)) {
    if (!unit) return;
    int tiles = 0;
    for (int i = 0; i < count; ++i) tiles += tiles_of(input_of(i));
    if (tiles == 0) return;

    const size_t per_row = ceil_div(input_of(0).floats.width, kBlock);
    TileScratch& scratch = tile_scratch();
    RowTile* memory = scratch.tiles.reserve<RowTile>(tiles * per_row);
    Source* sources = scratch.sources.reserve<Source>(tiles);
    starts_ = scratch.starts.reserve<const RowTile*>(count);
    for (int i = 0, next = 0; i < count; ++i) {
      const Activations x = input_of(i);
      starts_[i] = tiles_of(x) ? memory + next * per_row : nullptr;
      for (int row = 0; row < tiles_of(x) * kTileRows; row += kTileRows) {
        sources[next++] = {x.blocks + row * per_row, std::min(kTileRows, x.floats.rows - row)};
      }
    }
    device.pool.for_each(tiles, kTileRows * kBlock * per_row, [&](int tile) {
      arrange(sources[tile], per_row, memory + tile * per_row);
    });
  }

  // Null if the input stays with the instruction set's own kernel.
  const RowTile* operator[](int input) const { return starts_ ? starts_[input] : nullptr; }

  const MatrixUnit* const unit;

 private:
  struct Source {
    const QuantizedBlock* blocks;
    int rows;
  };

  int tiles_of(const Activations& x) const {
    return x.blocks && x.floats.rows >= unit->fewest_rows ? ceil_div(x.floats.rows, kTileRows) : 0;
  }

  void arrange(Source source, size_t per_row, RowTile* tiles) const {
    constexpr int kPiece = 8;
    const int row_step = unit->pairs_rows ? kPiece : kBlock;
    const int piece_step = unit->pairs_rows ? 2 * kPiece : kPiece;
    if (source.rows < kTileRows) std::memset(tiles, 0, per_row * sizeof *tiles);
    for (int row = 0; row < source.rows; ++row) {
      const int first = row / 2 * 2 * kBlock + row % 2 * row_step;
      for (size_t at = 0; at < per_row; ++at) {
        const QuantizedBlock& block = source.blocks[row * per_row + at];
        RowTile& tile = tiles[at];
        for (int piece = 0; piece < kBlock / kPiece; ++piece) {
          std::memcpy(tile.values + first + piece * piece_step,
                      block.factors.values + piece * kPiece, kPiece);
        }
        tile.scales[row] = block.scale;
        tile.totals[row] = block.total;
        tile.first_half_totals[row] = block.first_half_total;
      }
    }
  }

  const RowTile** starts_ = nullptr;
};

// Multiplies one thread's range of panels. The unit stays configured from one to the next.
class PanelMultiplier {
 public:
  PanelMultiplier(const TiledInputs& inputs, Fetching fetching)
      : inputs_(inputs), fetching_(fetching) {}
  PanelMultiplier(const PanelMultiplier&) = delete;
  ~PanelMultiplier() {
    if (depth_) inputs_.unit->release();
    if (panels_) unit_panels.fetch_add(panels_, std::memory_order_relaxed);
  }

  // As `multiply_panel`. `input` is the index of `x` among the `TiledInputs`.
  void operator()(int input, const Activations& x, const Weight& weight, int panel,
                  const Matrix& out) {
    const RowTile* tiles = inputs_[input];
    if (!tiles || !weight.quantized()) return multiply_panel(x, weight, panel, out, fetching_);
    inputs_.unit->multiply({tiles, weight, panel, out, x.upcoming, x.upcoming_bytes}, depth_);
    ++panels_;
  }

 private:
  const TiledInputs& inputs_;
  Fetching fetching_;
  int depth_ = 0, panels_ = 0;
};

}  // namespace instep::INSTEP_ISA
