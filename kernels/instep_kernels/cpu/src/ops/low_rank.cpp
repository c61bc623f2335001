#include "ops/low_rank.h"

#include <algorithm>

namespace instep {
namespace {

constexpr int kNoSlot = -1;

// Gathers a step's tiles, and runs them.
class Tiles {
 public:
  explicit Tiles(Matrix x = {}, bool has_blocks = false) {
    op_.x = x;
    op_.has_blocks = has_blocks;
  }

  void add(const LowRank& update, Matrix y, int first_row, int rows, int token = 0) {
    const bool rounded = update.down.format == Format::q8_0;
    require(
        update.up.outputs == y.width && (op_.x.data ? update.down.inputs == op_.x.width : !rounded),
        "an adapter's update does not fit its site");
    tiles_.push_back(
        {&update, {y.row(first_row), rows, y.width, y.stride}, first_row, token, kept_});
    kept_ += size_t(rows) * update.down.panels() * Factor::kOutputs;
    op_.reads_blocks |= rounded;
    op_.most_down_panels = std::max(op_.most_down_panels, update.down.panels());
    op_.most_up_panels = std::max(op_.most_up_panels, update.up.panels());
  }

  void run(const Context& context) {
    if (tiles_.empty()) return;
    op_.tiles = tiles_.data();
    op_.count = int(tiles_.size());
    // The op's own tasks do not use it.
    op_.kept = task_scratch().reserve<float>(kept_);
    dispatch(context.device.isa, op_, context);
  }

 private:
  std::vector<LowRankTile> tiles_;
  AddLowRank op_{};
  size_t kept_ = 0;
};

bool has_adapters(const Step& step) {
  require(step.adapter_slots.empty() || step.adapter_slots.size() == step.tokens.size(),
          "a step needs an adapter slot for each token, or none");
  return !step.adapter_slots.empty();
}

int slot_of(const Step& step, RowSet rows, int row) {
  return step.adapter_slots[rows == RowSet::tokens ? row : step.outputs[row]];
}

// The factors for each run of rows with one adapter. Those that lie together are one extent.
void list_reads(const AdapterTable& table, const std::vector<int>& sites, const Step& step,
                RowSet rows, std::vector<Extent>& reads) {
  constexpr size_t kAlignment = 64;
  const int count = rows == RowSet::tokens ? step.rows() : int(step.outputs.size());
  for (int row = 0; row < count; ++row) {
    const int slot = slot_of(step, rows, row);
    if (slot == kNoSlot || (row > 0 && slot == slot_of(step, rows, row - 1))) continue;
    for (int site : sites) {
      const LowRank& update = table.at(slot, site);
      if (!update.rank()) continue;
      const uint8_t* end = update.up.data + update.up.panels() * update.up.panel_bytes();
      const auto gap = [&](Extent last) {
        return uintptr_t(update.down.data) - uintptr_t(last.data + last.bytes);
      };
      if (reads.empty() || gap(reads.back()) >= kAlignment) reads.push_back({update.down.data, 0});
      reads.back().bytes = uintptr_t(end) - uintptr_t(reads.back().data);
    }
  }
}

}  // namespace

void AdapterTable::put(int slot, std::vector<LowRank> updates) {
  require(slot >= 0 && size_t(slot) < slots_.size(), "an adapter slot is out of range");
  require(updates.empty() || updates.size() == size_t(sites_), "an adapter has other sites");
  slots_[slot] = std::move(updates);
}

const LowRank& AdapterTable::at(int slot, int site) const {
  require(slot >= 0 && size_t(slot) < slots_.size() && !slots_[slot].empty(),
          "a row names a slot that holds no adapter");
  return slots_[slot][site];
}

void add_low_rank(Program& program, const AdapterTable& table, Tensor x, Handover& handover,
                  const std::vector<int>& sites, const std::vector<Tensor>& results) {
  require(sites.size() == results.size(), "each site needs a result");
  for (int site : sites) require(site >= 0 && site < table.sites(), "a site is out of range");
  for (Tensor result : results) require(result.rows == x.rows, "a result has other rows");
  const auto& rounded = handover.quantized;
  const bool has_blocks = rounded && rounded->value == x.value && rounded->offset == x.offset &&
                          rounded->width == x.width;
  handover.list_reads = [=, &table](const Step& step, std::vector<Extent>& reads) {
    if (has_adapters(step)) list_reads(table, sites, step, x.rows, reads);
  };
  std::vector<Tensor> touched = results;
  touched.push_back(x);
  program.append_call(touched, [=, &table](const Context& context) {
    const Step& step = *context.step;
    if (!has_adapters(step)) return;
    const Matrix inputs = context[x];
    Tiles tiles(inputs, has_blocks);
    for (int row = 0, count; row < inputs.rows; row += count) {
      const int slot = slot_of(step, x.rows, row),
                most = std::min(inputs.rows - row, LowRankTile::kRows);
      for (count = 1; count < most && slot_of(step, x.rows, row + count) == slot;) ++count;
      for (size_t i = 0; slot != kNoSlot && i < sites.size(); ++i) {
        if (const LowRank& update = table.at(slot, sites[i]); update.rank()) {
          tiles.add(update, context[results[i]], row, count);
        }
      }
    }
    tiles.run(context);
  });
}

void add_low_rank_lookup(Program& program, const AdapterTable& table, int site, int first_token,
                         Tensor result) {
  require(site >= 0 && site < table.sites(), "a site is out of range");
  require(result.rows == RowSet::tokens, "a lookup has a row for each token");
  program.append_call({result}, [=, &table](const Context& context) {
    const Step& step = *context.step;
    if (!has_adapters(step)) return;
    Tiles tiles;
    for (int row = 0; row < step.rows(); ++row) {
      if (step.adapter_slots[row] == kNoSlot) continue;
      const LowRank& update = table.at(step.adapter_slots[row], site);
      const int token = step.tokens[row] - first_token;
      if (token >= 0 && token < update.down.inputs) {
        tiles.add(update, context[result], row, 1, token);
      }
    }
    tiles.run(context);
  });
}

}  // namespace instep
