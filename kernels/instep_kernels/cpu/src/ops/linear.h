// Matmuls with weight matrices, and embedding lookups.
#pragma once

#include <memory>
#include <optional>

#include "program.h"
#include "weights.h"

namespace instep {

struct Projection {
  Weight weight;
  Tensor out;
};

struct Extent {
  const uint8_t* data;
  size_t bytes;
};

// What a `project` shares with an op that is recorded straight after it.
struct Handover {
  // Set by `project`: the input that it leaves quantised in the device's scratch memory.
  std::optional<Tensor> quantized;
  // Set by the other op: lists what it will read in a step, for the matmul to prefetch.
  std::function<void(const Step&, std::vector<Extent>&)> list_reads;
};

// Several matmuls of one input, which is quantised once. The threads synchronise once.
struct Linear {
  Tensor x;
  std::vector<Projection> projections;
  const int32_t* order;  // That of every weight.
  const Extent* upcoming = nullptr;
  int upcoming_count = 0;
};
INSTEP_KERNEL(Linear)

std::vector<Tensor> project(Program& program, Tensor x, const std::vector<Weight>& weights,
                            std::shared_ptr<Handover> handover = {});
// With `first`, the table starts at that token, and tokens outside it give zeros.
Tensor embed(Program& program, const Weight& table, std::optional<int> first = {});

}  // namespace instep
