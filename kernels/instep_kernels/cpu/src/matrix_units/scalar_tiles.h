// One thread's AMX registers in plain C++, for tests. Where the processor would fault, a function
// throws std::logic_error.
#pragma once

#include <atomic>

#include "matrix_units/tile_config.h"

namespace instep {

class ScalarTiles {
 public:
  void configure(const TileConfig& config);            // ldtilecfg
  void release();                                      // tilerelease
  void zero(int tile);                                 // tilezero
  void load(int tile, const void* rows, long stride);  // tileloadd
  void store(int tile, void* rows, long stride);       // tilestored
  void multiply(int sums, int left, int right);        // tdpbssd

  // A planted fault: while set, the last sum of every product is too large by one.
  static std::atomic<bool> miscounts;

 private:
  // The limits of palette 1.
  static constexpr int kTiles = 8, kMostRows = 16, kMostBytes = 64;

  void check_configured(int tile) const;
  void check_whole_words(int tile) const;

  TileConfig config_{};
  int8_t data_[kTiles][kMostRows][kMostBytes] = {};
};

// The calling thread's.
ScalarTiles& scalar_tiles();

}  // namespace instep
