// Weight matrices, repacked so that each vector lane owns one output column.
//
// Outputs are cut into panels of 32, padded with zeros. A float panel holds its 32 outputs'
// weights for input 0, then for input 1, and so on. An 8-bit panel is a row of `Q8Block`s.
#pragma once

#include <cstddef>
#include <cstdint>

#include "scalar.h"
#include "thread_pool.h"

namespace instep {

enum class Format { float32, float16, bfloat16, q8_0 };

constexpr int kPanel = 32;
constexpr int kBlock = 32;  // Inputs that share one scale.

struct Q8Block {
  Half scales[kPanel];
  uint8_t quads[kBlock / 4][kPanel][4];  // Each weight plus 128.
};

// A view: whoever packs a weight keeps its memory alive.
struct Weight {
  Format format;
  int outputs, inputs;
  uint8_t* data = nullptr;
  const float* bias = nullptr;

  int panels() const { return ceil_div(outputs, kPanel); }
  size_t panel_bytes() const;
  size_t bytes() const { return panels() * panel_bytes(); }
  uint8_t* panel(int index) const { return data + index * panel_bytes(); }
};

// Fills `weight.data` from row-major floats of format `source`. A float weight must have its
// source's format; an 8-bit one is rounded from any of them.
void pack(const Weight& weight, const void* rows, Format source, ThreadPool& pool);

// One output's weights as floats.
void unpack_row(const Weight& weight, int output, float* out);

}  // namespace instep
