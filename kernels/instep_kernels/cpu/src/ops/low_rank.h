// Low-rank updates (LoRA) of matmuls and lookups, by the adapter that each row names.
#pragma once

#include "ops/linear.h"

namespace instep {

// One of an update's two matrices. Its outputs are cut into panels of 16, padded with zeros. A
// float panel holds its outputs' weights for input 0, then for input 1, and so on. One in Q8_0 has,
// for each block of up to 32 inputs, 16 bfloat16 scales and then quads of codes that count from
// 128.
struct Factor {
  static constexpr int kOutputs = 16;

  Format format = Format::float32;
  int outputs = 0, inputs = 0;
  const uint8_t* data = nullptr;

  int panels() const { return ceil_div(outputs, kOutputs); }
  size_t panel_bytes() const {
    if (format != Format::q8_0)
      return size_t(format == Format::float32 ? 4 : 2) * inputs * kOutputs;
    return (ceil_div(inputs, kBlock) * sizeof(BFloat) + round_up(inputs, 4)) * kOutputs;
  }
};

// As instep_kernels.low_rank.LowRank. A view, which has rank zero where there is no update.
struct LowRank {
  static constexpr int kMostRank = 512;

  Factor down, up;
  float scale = 1;
  const float* affine = nullptr;  // A gain for each output, then an offset for each.

  int rank() const { return down.outputs; }
};

// For each slot, an update for each site.
class AdapterTable {
 public:
  AdapterTable(int sites, int slots) : sites_(sites), slots_(slots) {}

  int sites() const { return sites_; }
  // With no updates, it empties the slot.
  void put(int slot, std::vector<LowRank> updates);
  const LowRank& at(int slot, int site) const;

 private:
  int sites_;
  std::vector<std::vector<LowRank>> slots_;
};

// One update, for a few adjacent rows.
struct LowRankTile {
  static constexpr int kRows = 8;

  const LowRank* update;
  Matrix y;
  int first_row;
  int token;    // In a lookup, whose tiles have one row: the input that is one.
  size_t kept;  // Where its products with `down` start in `AddLowRank::kept`.
};

// One step's work for some sites that share their input.
struct AddLowRank {
  Matrix x;           // Without data in a lookup.
  bool has_blocks;    // Whether the device's scratch memory holds `x`, quantised.
  bool reads_blocks;  // Whether some update is in Q8_0.
  const LowRankTile* tiles;
  int count;
  int most_down_panels, most_up_panels;
  float* kept;
};
INSTEP_KERNEL(AddLowRank)

// Both change the results in place. The table must outlive the program. `handover` is that of
// the `project` that computed them, which must be the op before.
void add_low_rank(Program& program, const AdapterTable& table, Tensor x, Handover& handover,
                  const std::vector<int>& sites, const std::vector<Tensor>& results);
void add_low_rank_lookup(Program& program, const AdapterTable& table, int site, int first_token,
                         Tensor result);

}  // namespace instep
