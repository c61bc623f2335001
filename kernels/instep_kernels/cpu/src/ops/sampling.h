// Sampling and logprobs. instep_kernels.sampling documents the fields and the arithmetic.
#pragma once

#include <utility>

#include "program.h"

namespace instep {

struct Peak {
  float value;
  bool finite;  // Whether every element is.
};

struct FindPeak {
  std::span<const float> x;
  Peak* result;
};
INSTEP_KERNEL(FindPeak)

// out[i] = exp((x[i] - peak) * scale), and their sum.
struct Exponentiate {
  std::span<const float> x;
  float peak, scale;
  float* out;
  float* sum;
};
INSTEP_KERNEL(Exponentiate)

// Probability mass is counted in fixed point, whose sums are the same in any order.
constexpr float kWholeMass = 0x1p40f;

// The mass of those weights, each in [0, 1], that reach `floor`.
struct SumMass {
  std::span<const float> weights;
  float floor;
  uint64_t* result;
};
INSTEP_KERNEL(SumMass)

// The indices of the elements that reach `floor`, in order. `indices` has room for all of `x`.
struct FindAtLeast {
  std::span<const float> x;
  float floor;
  int* indices;
  int* count;
};
INSTEP_KERNEL(FindAtLeast)

struct SampleRequest {
  uint64_t noise_key = 0;
  double temperature = 0;
  int top_k = 0;
  double top_p = 1, min_p = 0;
  double presence_penalty = 0, frequency_penalty = 0, repetition_penalty = 1;
  std::vector<std::pair<int, double>> logit_bias;
  std::vector<int> prompt, answer;
  std::span<const int32_t> allowed;  // Empty allows all.
  int given = -1;
  int alternatives = -1;
};

struct SampledToken {
  int token = -1;  // Stays negative if the logits are not finite, or none is allowed.
  float logprob = 0;
  std::vector<std::pair<int, float>> alternatives;
};

// One request for each row of `logits`.
std::vector<SampledToken> sample(Device& device, const Matrix& logits,
                                 const std::vector<SampleRequest>& requests);

}  // namespace instep
