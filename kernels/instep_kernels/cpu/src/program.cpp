#include "program.h"

#include <algorithm>
#include <stdexcept>

#include "float_mode.h"

namespace instep {
namespace {

int count_rows(const Step& step, RowSet rows) {
  return rows == RowSet::tokens ? step.rows() : int(step.outputs.size());
}

// A row may look ahead only at keys that this step stores.
void check_visible_ends(const Step& step) {
  const auto& ends = step.visible_ends;
  if (ends.empty()) return;
  require(ends.size() == step.tokens.size(), "a step needs a visible end for each token, or none");
  for (int span = 0; span < step.spans(); ++span) {
    const int first = step.span_starts[span], last = step.span_starts[span + 1] - 1;
    for (int row = first; row <= last; ++row) {
      require(ends[row] > step.positions[row] && ends[row] - 1 <= step.positions[last] &&
                  (row == first || ends[row] >= ends[row - 1]),
              "a visible end must pass its own row, stay in its span and never fall");
    }
  }
}

void check(const Step& step) {
  const auto& starts = step.span_starts;
  require(step.positions.size() == step.tokens.size(), "a step needs a position for each token");
  require(
      starts.size() >= 2 && starts.front() == 0 && starts.back() == step.rows() &&
          std::adjacent_find(starts.begin(), starts.end(), std::greater_equal()) == starts.end(),
      "a step's spans must cover its tokens, and none may be empty");
  for (int row : step.outputs)
    require(row >= 0 && row < step.rows(), "an output row is out of range");
  for (int row : step.image_rows)
    require(row >= 0 && row < step.rows(), "an image row is out of range");
  require(
      step.rotary_shifts.empty() || step.rotary_shifts.size() == kRotaryAxes * step.tokens.size(),
      "a step needs three rotary shifts for each token, or none");
  check_visible_ends(step);
  const auto& tables = step.page_starts;
  require(!tables.empty() && (tables.size() - 1) % step.spans() == 0 && tables.front() == 0 &&
              size_t(tables.back()) == step.pages.size() &&
              std::is_sorted(tables.begin(), tables.end()),
          "a step needs a page table for each span and group");
}

}  // namespace

void require(bool holds, const char* what) {
  if (!holds) throw std::invalid_argument(what);
}

Tensor Tensor::columns(int first, int count) const {
  require(first >= 0 && count > 0 && first + count <= width, "columns are out of range");
  return {value, offset + first, count, rows};
}

Matrix Context::operator[](Tensor tensor) const {
  const auto& value = program->values_[tensor.value];
  float* data = static_cast<float*>(program->buffers_[value.buffer].data());
  return {data + tensor.offset, count_rows(*step, tensor.rows), tensor.width, value.width};
}

Tensor Program::new_tensor(int width, RowSet rows) {
  require(width > 0, "a tensor needs columns");
  values_.push_back({width, rows, calls_.size(), calls_.size()});
  return {int(values_.size()) - 1, 0, width, rows};
}

void Program::append_call(const std::vector<Tensor>& touched, Call call) {
  for (Tensor tensor : touched) values_.at(tensor.value).last_call = calls_.size();
  calls_.push_back(std::move(call));
}

void Program::finish(const std::vector<Tensor>& results) {
  results_ = results;
  for (Tensor tensor : results) values_.at(tensor.value).last_call = calls_.size();
  std::vector<size_t> busy_until;
  for (Value& value : values_) {
    const auto idle = std::find_if(busy_until.begin(), busy_until.end(),
                                   [&](size_t call) { return call < value.first_call; });
    value.buffer = int(idle - busy_until.begin());
    if (idle == busy_until.end()) busy_until.emplace_back();
    busy_until[value.buffer] = value.last_call;
  }
  buffers_.resize(busy_until.size());
}

std::vector<Matrix> Program::run(Device& device, const Step& step) {
  require(!results_.empty(), "the program has no results");
  const DefaultFloatMode mode;
  check(step);
  for (const Value& value : values_) {
    buffers_[value.buffer].reserve<float>(size_t(std::max(count_rows(step, value.rows), 1)) *
                                          value.width);
  }
  const Context context{device, &step, this};
  const bool wants_rows = std::any_of(results_.begin(), results_.end(),
                                      [&](Tensor result) { return count_rows(step, result.rows); });
  const size_t needed = wants_rows ? calls_.size() : calls_with_effects_;
  for (const Call& call : std::span(calls_).first(needed)) {
    call(context);
    device.ops_run.fetch_add(1, std::memory_order_relaxed);
  }
  std::vector<Matrix> results;
  for (Tensor tensor : results_) results.push_back(context[tensor]);
  return results;
}

}  // namespace instep
