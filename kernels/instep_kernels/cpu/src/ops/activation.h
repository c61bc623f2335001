// The activation functions that an op may name. kernels/activations.h computes them.
#pragma once

namespace instep {

enum class Activation { silu, gelu_tanh, relu2, sigmoid, tanh, gelu };

}  // namespace instep
