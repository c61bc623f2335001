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

}  // namespace instep::INSTEP_ISA
