// A model's ops, recorded once and replayed for every step with no Python in between.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "buffer.h"
#include "isa.h"
#include "thread_pool.h"

namespace instep {

// Throws std::invalid_argument unless `holds`.
void require(bool holds, const char* what);

constexpr int kRotaryAxes = 3;

// One step's inputs, as instep_kernels.batch.Batch documents them.
struct Step {
  std::span<const int32_t> tokens, positions, span_starts, outputs, pages, page_starts;
  std::span<const int32_t> state_reads, state_writes, image_rows, visible_ends, rotary_shifts;
  std::span<const int32_t> adapter_slots;
  std::span<const float> image_embeddings;
  std::vector<std::span<const float>> inputs;

  int rows() const { return int(tokens.size()); }
  int spans() const { return int(span_starts.size()) - 1; }
  std::span<const int32_t> page_table(int span, int group) const {
    const int table = span * (int(page_starts.size() - 1) / spans()) + group;
    return pages.subspan(page_starts[table], page_starts[table + 1] - page_starts[table]);
  }
};

// Which rows a tensor has: one for each token of the step, or one for each of its outputs.
enum class RowSet { tokens, outputs };

// Columns [offset, offset + width) of a value that exists while the program runs.
struct Tensor {
  int value, offset, width;
  RowSet rows;

  Tensor columns(int first, int count) const;
};

struct Matrix {
  float* data;
  int rows, width, stride;

  float* row(int index) const { return data + size_t(index) * stride; }
};

// How a matmul of a few rows prefetches its weights. No choice changes a result.
enum class Fetching {
  once,    // Every line, as data that the outer caches need not keep.
  dense,   // Every line.
  sparse,  // For a single row every other line, which leaves the rest to the CPU's own prefetcher.
  interleaved,  // Every line, from several pages in turn.
};

struct Device {
  Device(const std::string& isa_name, int threads) : isa(isa_named(isa_name)), pool(threads) {}

  Isa isa;
  Fetching fetching = Fetching::dense;
  int64_t shared_reads = 0;  // How often rows read a prefix with others, which no result shows.
  int64_t split_teams = 0;   // How often threads shared the keys of some rows. Nor does this show.
  std::atomic<int64_t> ops_run{0};  // Other threads read it, to tell a long step from a hung one.
  ThreadPool pool;
  Buffer scratch;  // Shared by all threads, for the length of one op.
};

class Program;

struct Context {
  Device& device;
  const Step* step = nullptr;
  const Program* program = nullptr;

  Matrix operator[](Tensor tensor) const;
};

class Program {
 public:
  using Call = std::function<void(const Context&)>;

  Program() = default;
  Program(const Program&) = delete;

  Tensor new_tensor(int width, RowSet rows);
  Tensor new_like(Tensor other) { return new_tensor(other.width, other.rows); }

  // `touched` is every tensor that the op reads or writes.
  void append_call(const std::vector<Tensor>& touched, Call call);
  template <class Op>
  void append(const std::vector<Tensor>& touched, Op op) {
    append_call(touched,
                [op](const Context& context) { dispatch(context.device.isa, op, context); });
  }

  // Must follow each op that writes more than its tensors: a cache, or another rank. A step that
  // asks for no output rows ends after the last of them.
  void note_effect() { calls_with_effects_ = calls_.size(); }

  // Ends the recording. Values whose lives do not overlap get the same memory.
  void finish(const std::vector<Tensor>& results);
  // The results are valid until the next run.
  std::vector<Matrix> run(Device& device, const Step& step);

 private:
  friend struct Context;
  struct Value {
    int width;
    RowSet rows;
    size_t first_call, last_call;
    int buffer = -1;
  };

  std::vector<Value> values_;
  std::vector<Call> calls_;
  size_t calls_with_effects_ = 0;
  std::vector<Buffer> buffers_;
  std::vector<Tensor> results_;
};

}  // namespace instep
