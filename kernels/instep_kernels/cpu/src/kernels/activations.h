// Activation functions on vectors. They use only our own exp, and they keep NaN.
#pragma once

#include "ops/activation.h"
#include "simd/simd.h"

namespace instep::INSTEP_ISA {

INSTEP_INLINE F32 sigmoid(F32 x) { return splat(1) / (splat(1) + exp(splat(0) - x)); }

// The error is about 1e-7 in absolute terms, so it is larger in relative terms near zero.
INSTEP_INLINE F32 tanh(F32 x) {
  const F32 decay = exp(x * splat(-2));
  return (splat(1) - decay) / (splat(1) + decay);
}

// x (1 + tanh u) / 2 equals x sigmoid(2u), where u = sqrt(2 / pi) (x + 0.044715 x^3).
INSTEP_INLINE F32 gelu_tanh(F32 x) {
  constexpr float kSlope = -1.5957691216057308f;
  return x / (splat(1) + exp(x * fma(x * x, splat(kSlope * 0.044715f), splat(kSlope))));
}

// x times the normal distribution's CDF. Its tail is formula 7.1.26 of Abramowitz and Stegun, whose
// error is under 1e-7.
INSTEP_INLINE F32 gelu(F32 x) {
  const F32 size = max(x, splat(0) - x);
  const F32 t = splat(1) / fma(size, splat(0.23164189f), splat(1));
  F32 series = fma(t, splat(1.061405429f), splat(-1.453152027f));
  series = fma(t, series, splat(1.421413741f));
  series = fma(t, series, splat(-0.284496736f));
  series = fma(t, series, splat(0.254829592f));
  const F32 twice_tail = t * series * exp(x * x * splat(-0.5f));
  return fma(size * splat(-0.5f), twice_tail, max(splat(0), x));
}

INSTEP_INLINE F32 relu2(F32 x) {
  const F32 positive = max(splat(0), x);
  return positive * positive;
}

// Calls `body` with the function, so that the choice is made outside its loops.
template <class Body>
INSTEP_INLINE void with_activation(Activation kind, const Body& body) {
  switch (kind) {
    case Activation::silu:
      return body([](F32 x) { return silu(x); });
    case Activation::gelu_tanh:
      return body([](F32 x) { return gelu_tanh(x); });
    case Activation::relu2:
      return body([](F32 x) { return relu2(x); });
    case Activation::sigmoid:
      return body([](F32 x) { return sigmoid(x); });
    case Activation::tanh:
      return body([](F32 x) { return tanh(x); });
    case Activation::gelu:
      return body([](F32 x) { return gelu(x); });
  }
}

}  // namespace instep::INSTEP_ISA
