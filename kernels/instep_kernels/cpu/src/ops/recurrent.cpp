#include "ops/recurrent.h"

#include <algorithm>

namespace instep {
namespace {

constexpr int kNoSlot = -1;

// The kernels trust the slots, and threads would race for one that was named twice.
void check_slots(const Step& step, int slots) {
  require(step.state_reads.size() == size_t(step.spans()) &&
              step.state_writes.size() == size_t(step.rows()),
          "a step needs a slot to read for each span, and one to write for each row");
  const auto check_range = [&](int slot) {
    require(slot >= kNoSlot && slot < slots, "a slot is outside the cache");
  };
  std::vector<int> written;
  for (int slot : step.state_writes) {
    check_range(slot);
    if (slot != kNoSlot) written.push_back(slot);
  }
  std::ranges::sort(written);
  require(std::ranges::adjacent_find(written) == written.end(), "a slot is written twice");
  for (int span = 0; span < step.spans(); ++span) {
    check_range(step.state_reads[span]);
    require(!std::ranges::binary_search(written, step.state_reads[span]),
            "a slot is both read and written");
    require(step.state_writes[step.span_starts[span + 1] - 1] != kNoSlot,
            "a span's last row has no slot");
  }
}

template <class Op>
Tensor append_recurrent(Program& program, Op op, int width, std::vector<Tensor> touched) {
  for (Tensor input : touched) {
    require(input.rows == RowSet::tokens, "a recurrent layer needs a row for each token");
  }
  program.append_call(
      {}, [slots = op.state.slots](const Context& context) { check_slots(*context.step, slots); });
  op.out = program.new_tensor(width, RowSet::tokens);
  touched.push_back(op.out);
  program.append(touched, op);
  program.note_effect();
  return op.out;
}

void check_heads(const Decay& decay, Tensor dt, Tensor values, int groups, Tensor keys,
                 const StateLayer& state) {
  const int heads = decay.heads();
  require(dt.width == heads && decay.step_bias.size() == size_t(heads) && values.width % heads == 0,
          "a recurrent layer's inputs do not fit its heads");
  require(groups > 0 && heads % groups == 0 && keys.width % groups == 0,
          "a recurrent layer's heads do not fit its groups");
  require(state.size == int64_t(values.width) * (keys.width / groups),
          "a recurrent layer's state has the wrong size");
}

}  // namespace

Tensor convolve(Program& program, Convolve op) {
  const size_t channels = op.x.width;
  require(op.taps.size() % channels == 0 && (op.bias.empty() || op.bias.size() == channels),
          "a convolution's weights do not fit its input");
  require(op.state.size + channels == op.taps.size(), "a convolution's state has the wrong size");
  return append_recurrent(program, op, op.x.width, {op.x});
}

Tensor mamba2(Program& program, Mamba2 op) {
  check_heads(op.decay, op.dt, op.x, op.groups, op.b, op.state);
  require(op.c.width == op.b.width && op.skip.size() == size_t(op.dt.width),
          "a recurrent layer's inputs do not fit its heads");
  return append_recurrent(program, op, op.x.width, {op.x, op.b, op.c, op.dt});
}

Tensor gated_delta(Program& program, GatedDelta op) {
  check_heads(op.decay, op.dt, op.values, op.key_heads, op.keys, op.state);
  require(op.queries.width == op.keys.width && op.beta.width == op.dt.width,
          "a recurrent layer's inputs do not fit its heads");
  return append_recurrent(program, op, op.values.width,
                          {op.queries, op.keys, op.values, op.dt, op.beta});
}

std::pair<Tensor, Tensor> deinterleave(Program& program, Tensor x, int size) {
  require(size > 0 && x.width % (2 * size) == 0, "the columns are not whole pairs of runs");
  const Tensor even = program.new_tensor(x.width / 2, x.rows), odd = program.new_like(even);
  program.append_call({x, even, odd}, [=](const Context& context) {
    const Matrix in = context[x], first = context[even], second = context[odd];
    context.device.pool.for_each(in.rows, in.width, [&](int row) {
      for (int i = 0; i < first.width; i += size) {
        std::copy_n(in.row(row) + 2 * i, size, first.row(row) + i);
        std::copy_n(in.row(row) + 2 * i + size, size, second.row(row) + i);
      }
    });
  });
  return {even, odd};
}

}  // namespace instep
