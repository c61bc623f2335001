#include <bit>

#include "ops/sampling.h"
#include "simd/simd.h"

namespace instep::INSTEP_ISA {

void run(const FindPeak& op, const Context&) {
  const int size = int(op.x.size());
  F32 peaks = splat(-kInfinity), poison = splat(0);
  for (int i = 0; i < size; i += kLanes) {
    const F32 x = load(&op.x[i], size - i, op.x[i]);
    peaks = max(x, peaks);
    poison = fma(x, splat(0), poison);
  }
  *op.result = {max_lane(peaks), sum_lanes(poison) == 0};
}

void run(const Exponentiate& op, const Context&) {
  const int size = int(op.x.size());
  F32 sums = splat(0);
  for (int i = 0; i < size; i += kLanes) {
    const F32 weights =
        exp((load(&op.x[i], size - i, -kInfinity) - splat(op.peak)) * splat(op.scale));
    store(op.out + i, weights, size - i);
    sums = sums + weights;
  }
  *op.sum = sum_lanes(sums);
}

// These two are plain loops, of a kind that compilers turn into vector code.

void run(const SumMass& op, const Context&) {
  // Few instruction sets convert floats to 64 bits, so each mass is taken in two halves of 20.
  constexpr int kHalfBits = 20, kRun = 1024;
  constexpr float kHalf = 1 << kHalfBits;
  static_assert(kHalf * kHalf == kWholeMass);
  const int size = int(op.weights.size());
  const int32_t floor = std::bit_cast<int32_t>(op.floor);
  uint64_t total = 0;
  for (int first = 0; first < size; first += kRun) {
    int32_t highs = 0, lows = 0;
    for (int i = first, end = std::min(first + kRun, size); i < end; ++i) {
      const int32_t bits = std::bit_cast<int32_t>(op.weights[i]);
      const float scaled = std::bit_cast<float>(bits & -int32_t(bits >= floor)) * kHalf;
      const int32_t high = int32_t(scaled);
      highs += high;
      lows += int32_t((scaled - float(high)) * kHalf);
    }
    total += (uint64_t(highs) << kHalfBits) + uint64_t(lows);
  }
  *op.result = total;
}

void run(const FindAtLeast& op, const Context&) {
  constexpr int kRun = 2 * kLanes;
  const int size = int(op.x.size());
  const float* x = op.x.data();
  const float floor = op.floor;
  int* next = op.indices;
  const auto collect = [&](int first, int end) {
    for (int i = first; i < end; ++i) {
      *next = i;
      next += x[i] >= floor;
    }
  };
  int first = 0;
  for (; first + kRun <= size; first += kRun) {
    int found = 0;
#pragma GCC unroll 1
    for (int k = 0; k < kRun; ++k) found += x[size_t(first) + k] >= floor;
    if (found) collect(first, first + kRun);
  }
  collect(first, size);
  *op.count = int(next - op.indices);
}

}  // namespace instep::INSTEP_ISA
