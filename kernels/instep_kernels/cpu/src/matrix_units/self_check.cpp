#include "matrix_units/self_check.h"

#include <bit>
#include <random>

#include "matrix_units/unit.h"
#include "ops/linear.h"

namespace instep {
namespace {

// Enough rows for any unit, ending in a part of a tile, and more inputs than it unpacks at once.
constexpr int kRows = 4 * kTileRows + 3, kInputs = 768;

// Any byte is a code. Each odd byte is such that a scale of any type is finite and near one.
void fill_panel(const Weight& weight, std::minstd_rand& random) {
  for (size_t i = 0, bytes = weight.bytes(); i < bytes; ++i) {
    const uint8_t byte = uint8_t(random() >> 8);
    weight.data[i] = i % 2 ? (byte & 0x83) | 0x3c : byte;
  }
}

}  // namespace

std::vector<uint32_t> sample_matmuls(const std::string& isa) {
  std::minstd_rand random;
  std::vector<Buffer> memory;
  std::vector<Weight> weights;
  for (int format = int(Format::q8_0); format <= int(Format::i8z); ++format) {
    Weight& weight = weights.emplace_back(Weight{Format(format), kPanel, kInputs});
    weight.data = memory.emplace_back().reserve<uint8_t>(weight.bytes());
    fill_panel(weight, random);
  }

  Program program;
  const Tensor x = program.new_tensor(kInputs, RowSet::tokens);
  program.append_call({x}, [&](const Context& context) {
    float* values = context[x].data;
    for (int i = 0; i < kRows * kInputs; ++i) values[i] = float(int(random() % 2001) - 1000) / 512;
  });
  program.finish(project(program, x, weights));

  const int32_t zeros[kRows] = {}, spans[] = {0, kRows};
  Step step;
  step.tokens = step.positions = zeros;
  step.span_starts = spans;
  step.page_starts = std::span(zeros, 1);
  Device device(isa, 1);
  std::vector<uint32_t> bits;
  for (const Matrix& out : program.run(device, step)) {
    for (int i = 0; i < kRows * kPanel; ++i) bits.push_back(std::bit_cast<uint32_t>(out.data[i]));
  }
  return bits;
}

}  // namespace instep
