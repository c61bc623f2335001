// Low-rank updates (LoRA) of matmuls and lookups, by the adapter that each row names.
#pragma once

#include "program.h"
#include "weights.h"

namespace instep {

// One of an update's two matrices. Its outputs are cut into panels of 16, padded with zeros. A
// panel holds its outputs' weights for input 0, then for input 1, and so on. In Q8_0 those are
// int8, and follow 16 bfloat16 scales for each block of 32 inputs.
struct Factor {
  static constexpr int kOutputs = 16;

  Format format = Format::float32;
  int outputs = 0, inputs = 0;
  const uint8_t* data = nullptr;

  int panels() const { return ceil_div(outputs, kOutputs); }
  size_t scale_bytes() const {
    return format == Format::q8_0 ? ceil_div(inputs, kBlock) * kOutputs * sizeof(BFloat) : 0;
  }
  size_t panel_bytes() const {
    const size_t element = format == Format::q8_0 ? 1 : format == Format::float32 ? 4 : 2;
    return scale_bytes() + element * inputs * kOutputs;
  }
};

// As instep_kernels.low_rank.LowRank. A view, which has rank zero where there is no update.
struct LowRank {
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
  Matrix x, y;
  int token;    // In a lookup, which has one row and no `x`: the input that is one.
  size_t kept;  // Where its products with `down` lie in the scratch memory, in floats.
};

// One step's work for some sites that share their input.
struct AddLowRank {
  const LowRankTile* tiles;
  int count;
  int most_down_panels, most_up_panels;
  size_t kept_floats;
};
INSTEP_KERNEL(AddLowRank)

// Both change the results in place. The table must outlive the program.
void add_low_rank(Program& program, const AdapterTable& table, Tensor x,
                  const std::vector<int>& sites, const std::vector<Tensor>& results);
void add_low_rank_lookup(Program& program, const AdapterTable& table, int site, int first_token,
                         Tensor result);

}  // namespace instep
