// Joins the partial softmaxes of a query's runs of keys, and turns the last into its result.
#pragma once

#include "simd/simd.h"

namespace instep::INSTEP_ISA {

// One query's softmax over some keys. In memory, a vector that starts with the peak and the sum
// of the weights comes before the weighted sums of the values.
struct Partial {
  static int floats(int padded) { return kLanes + padded; }

  float& peak() const { return data[0]; }
  float& mass() const { return data[1]; }
  float* sums() const { return data + kLanes; }

  void assign(float new_peak, float new_mass, const float* new_sums) const {
    peak() = new_peak, mass() = new_mass;
    for (int d = 0; d < padded; d += kLanes) store(sums() + d, load(new_sums + d));
  }

  // Adds the next run of keys.
  void fold(float run_peak, float run_mass, const float* run_sums) const {
    const float higher = run_peak > peak() ? run_peak : peak();
    const F32 fade = exp(splat(peak() - higher)), run_fade = exp(splat(run_peak - higher));
    store(&mass(), fma(splat(run_mass), run_fade, splat(mass()) * fade), 1);
    for (int d = 0; d < padded; d += kLanes) {
      store(sums() + d, fma(load(run_sums + d), run_fade, load(sums() + d) * fade));
    }
    peak() = higher;
  }

  Partial operator[](size_t index) const { return {data + index * floats(padded), padded}; }

  float* data;
  int padded;
};

// A sink is a score with no value. It is folded in after the last run.
inline void write_result(float* out, int size, float peak, float mass, const float* sums,
                         const float* sink) {
  F32 total = splat(mass), fade = splat(1);
  if (sink) {
    const float higher = *sink > peak ? *sink : peak;
    fade = exp(splat(peak - higher));
    total = fma(total, fade, exp(splat(*sink - higher)));
  }
  for (int d = 0; d < size; d += kLanes) store(out + d, load(sums + d) * fade / total, size - d);
}

}  // namespace instep::INSTEP_ISA
