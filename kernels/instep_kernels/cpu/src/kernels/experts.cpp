// A visit's result depends on its own row alone, and a row's visits are summed in the order of
// its routes, so the other rows of a step cannot change its bits.
#include "ops/experts.h"

#include "kernels/activations.h"
#include "kernels/unit_matmul.h"

namespace instep::INSTEP_ISA {
namespace {

// The input of a matmul, with a row for each visit, in the forms that its weights read.
struct Rows {
  Rows(const Context& context, Matrix memory, const Experts& op, std::span<const Weight> some,
       std::span<const Weight> others = {})
      : floats(memory), per_row(ceil_div(memory.width, kBlock)) {
    bool quantized = false;
    for (const BusyExpert& expert : op.busy) {
      for (std::span<const Weight> weights : {some, others}) {
        if (weights.empty()) continue;
        (weights[expert.id].quantized() ? quantized : read_as_floats) = true;
        permuted |= weights[expert.id].order != nullptr;
      }
    }
    read_as_floats |= permuted;
    const size_t count = (permuted ? 2 : 1) * floats.rows * per_row;
    if (quantized) blocks = context.device.scratch.reserve<QuantizedBlock>(count);
  }

  void set(int visit, const float* values) const {
    if (read_as_floats && values != floats.row(visit)) {
      std::memcpy(floats.row(visit), values, floats.width * sizeof(float));
    }
    if (blocks && !permuted) quantize_row(values, floats.width, blocks + visit * per_row);
  }

  void copy(int from, int to) const {
    if (read_as_floats) std::memcpy(floats.row(to), floats.row(from), floats.width * sizeof(float));
    if (blocks && !permuted) {
      std::memcpy(blocks + to * per_row, blocks + from * per_row, per_row * sizeof *blocks);
    }
  }

  QuantizedBlock* blocks_of(int visit, int matrix) const {
    return blocks + (permuted * matrix * floats.rows + visit) * per_row;
  }

  void permute(const BusyExpert& expert, int matrix, const Weight& weight) const {
    for (int visit = expert.first_visit; visit < expert.first_visit + expert.visits; ++visit) {
      quantize_row(floats.row(visit), floats.width, blocks_of(visit, matrix), weight.order);
    }
  }

  Activations of(const BusyExpert& expert, int matrix) const {
    return {{floats.row(expert.first_visit), expert.visits, floats.width, floats.stride},
            blocks ? blocks_of(expert.first_visit, matrix) : nullptr};
  }

  Matrix floats;
  size_t per_row;
  bool read_as_floats = false;
  bool permuted = false;  // Then each of an expert's matrices has blocks of its own, in its order.
  QuantizedBlock* blocks = nullptr;
};

// Multiplies each busy expert's rows by its weights. Those of `first`, if any, fill the first
// columns of `out`.
void multiply_all(const Context& context, const Experts& op, const Rows& in,
                  std::span<const Weight> first, std::span<const Weight> last, Matrix out) {
  const int panels = last[0].panels(), outputs = last[0].outputs;
  const int matrices = first.empty() ? 1 : 2;
  const auto weight_of = [&](const BusyExpert& expert, int matrix) -> const Weight& {
    return (matrix + 1 < matrices ? first : last)[expert.id];
  };
  if (in.permuted) {
    context.device.pool.for_each(int(op.busy.size()) * matrices, in.floats.width, [&](int task) {
      const BusyExpert& expert = op.busy[task / matrices];
      in.permute(expert, task % matrices, weight_of(expert, task % matrices));
    });
  }
  const int inputs_each = in.permuted ? matrices : 1;
  const TiledInputs tiled(context.device, int(op.busy.size()) * inputs_each, [&](int input) {
    return in.of(op.busy[input / inputs_each], input % inputs_each);
  });
  context.device.pool.for_ranges(int(op.busy.size()) * matrices * panels, [&](int begin, int end) {
    PanelMultiplier multiply(tiled, context.device.fetching);
    for (int task = begin; task < end; ++task) {
      const BusyExpert& expert = op.busy[task / panels / matrices];
      const int matrix = task / panels % matrices;
      multiply(
          task / panels / matrices * inputs_each + matrix % inputs_each, in.of(expert, matrix),
          weight_of(expert, matrix), task % panels,
          {out.row(expert.first_visit) + matrix * outputs, expert.visits, outputs, out.stride});
    }
  });
}

// A NaN passes through both limits.
void clamped_swiglu_row(ClampedSwiglu kind, const float* raised, int width, float* out) {
  const F32 high = splat(kind.limit), low = splat(-kind.limit);
  for (int i = 0; i < width; i += kLanes) {
    const int left = width - i;
    const F32 gate = min(high, load(raised + i, left));
    const F32 up = max(low, min(high, load(raised + width + i, left)));
    store(out + i, gate * sigmoid(gate * splat(kind.slope)) * (up + splat(1)), left);
  }
}

void activate_row(const ExpertActivation& kind, const float* raised, bool gated, int width,
                  float* out) {
  if (const auto* clamped = std::get_if<ClampedSwiglu>(&kind)) {
    return clamped_swiglu_row(*clamped, raised, width, out);
  }
  with_activation(*std::get_if<Activation>(&kind), [&](auto function) {
    for (int i = 0; i < width; i += kLanes) {
      const int left = width - i;
      const F32 value = function(load(raised + i, left));
      store(out + i, gated ? value * load(raised + width + i, left) : value, left);
    }
  });
}

}  // namespace

void run(const Experts& op, const Context& context) {
  ThreadPool& pool = context.device.pool;
  const Matrix routes = context[op.routes];
  const int chosen = routes.width / 2;
  const auto by_visit = [&](Tensor tensor) {
    const int width = tensor.width / chosen;
    return Matrix{context[tensor].data, routes.rows * chosen, width, width};
  };

  Matrix raised{};
  if (!op.ups.empty()) {
    const Matrix x = context[op.x];
    const Rows gathered(context, by_visit(op.gathered), op, op.ups, op.gates);
    pool.for_each(x.rows, op.gathered.width, [&](int row) {
      const int* visits = &op.visits[row * chosen];
      gathered.set(visits[0], x.row(row));
      for (int rank = 1; rank < chosen; ++rank) gathered.copy(visits[0], visits[rank]);
    });
    raised = by_visit(op.raised);
    multiply_all(context, op, gathered, op.gates, op.ups, raised);
  }

  // This takes over the scratch memory of `gathered`.
  const Rows activated(context, by_visit(op.activated), op, op.downs);
  const int inner = activated.floats.width;
  pool.for_each(activated.floats.rows, std::max(raised.width, inner), [&](int visit) {
    float* values = activated.floats.row(visit);
    if (!op.ups.empty()) {
      activate_row(op.activation, raised.row(visit), raised.width > inner, inner, values);
    }
    activated.set(visit, values);
  });
  if (op.downs.empty()) return;

  const Matrix lowered = by_visit(op.lowered), out = context[op.out];
  multiply_all(context, op, activated, {}, op.downs, lowered);
  pool.for_each(out.rows, op.lowered.width, [&](int row) {
    const float* weights = routes.row(row) + chosen;
    for (int i = 0; i < out.width; i += kLanes) {
      F32 sum = splat(0);
      for (int rank = 0; rank < chosen; ++rank) {
        const float* result = lowered.row(op.visits[row * chosen + rank]);
        sum = fma(load(result + i, out.width - i), splat(weights[rank]), sum);
      }
      store(out.row(row) + i, sum, out.width - i);
    }
  });
}

}  // namespace instep::INSTEP_ISA
