#include "matrix_units/scalar_tiles.h"

#include <cstring>
#include <memory>
#include <stdexcept>

namespace instep {
namespace {

void fault_unless(bool holds, const char* what) {
  if (!holds) throw std::logic_error(what);
}

}  // namespace

std::atomic<bool> ScalarTiles::miscounts{false};

void ScalarTiles::configure(const TileConfig& config) {
  if (config.palette == 0) return release();
  fault_unless(config.palette == 1, "unknown palette");
  for (uint8_t byte : config.reserved) fault_unless(byte == 0, "a reserved byte is set");
  for (int tile = 0; tile < 16; ++tile) {
    const int rows = config.rows[tile], bytes = config.row_bytes[tile];
    fault_unless(tile < kTiles || (rows == 0 && bytes == 0), "a reserved byte is set");
    fault_unless(rows <= kMostRows && bytes <= kMostBytes, "a tile is too large");
    fault_unless((rows == 0) == (bytes == 0), "a tile has only one dimension");
  }
  release();
  config_ = config;
}

void ScalarTiles::release() {
  config_ = {};
  std::memset(data_, 0, sizeof data_);
}

void ScalarTiles::check_configured(int tile) const {
  fault_unless(tile < kTiles && config_.rows[tile] > 0, "a tile is not configured");
}

void ScalarTiles::check_whole_words(int tile) const {
  check_configured(tile);
  fault_unless(config_.row_bytes[tile] % 4 == 0, "a tile's rows are not whole words");
}

void ScalarTiles::zero(int tile) {
  check_configured(tile);
  std::memset(data_[tile], 0, sizeof data_[tile]);
  config_.start_row = 0;
}

// A load or a store resumes at `start_row`, where an interrupt left it.
void ScalarTiles::load(int tile, const void* rows, long stride) {
  check_whole_words(tile);
  fault_unless(config_.start_row < config_.rows[tile], "the start row is outside the tile");
  for (int row = config_.start_row; row < config_.rows[tile]; ++row) {
    std::memcpy(data_[tile][row], static_cast<const char*>(rows) + row * stride,
                config_.row_bytes[tile]);
  }
  config_.start_row = 0;
}

void ScalarTiles::store(int tile, void* rows, long stride) {
  check_whole_words(tile);
  fault_unless(config_.start_row < config_.rows[tile], "the start row is outside the tile");
  for (int row = config_.start_row; row < config_.rows[tile]; ++row) {
    std::memcpy(static_cast<char*>(rows) + row * stride, data_[tile][row], config_.row_bytes[tile]);
  }
  config_.start_row = 0;
}

void ScalarTiles::multiply(int sums, int left, int right) {
  for (int tile : {sums, left, right}) check_whole_words(tile);
  fault_unless(sums != left && sums != right && left != right, "a product names a tile twice");
  const int rows = config_.rows[sums], bytes = config_.row_bytes[sums], depth = config_.rows[right];
  fault_unless(config_.rows[left] == rows && config_.row_bytes[right] == bytes &&
                   config_.row_bytes[left] == 4 * depth,
               "a product's shapes do not agree");
  for (int m = 0; m < rows; ++m) {
    uint32_t words[kMostBytes / 4];  // Unsigned, since sums wrap around.
    std::memcpy(words, data_[sums][m], sizeof words);
    for (int k = 0; k < depth; ++k) {
      const int8_t *a = data_[left][m] + 4 * k, *b = data_[right][k];
      for (int n = 0; n < bytes / 4; ++n, b += 4) {
        words[n] += a[0] * b[0] + a[1] * b[1] + a[2] * b[2] + a[3] * b[3];
      }
    }
    if (m == rows - 1 && miscounts) ++words[bytes / 4 - 1];
    std::memcpy(data_[sums][m], words, sizeof words);
  }
  config_.start_row = 0;
}

ScalarTiles& scalar_tiles() {
  thread_local const auto tiles = std::make_unique<ScalarTiles>();
  return *tiles;
}

}  // namespace instep
