// The 64 bytes from which AMX's `ldtilecfg` takes the shapes of its tiles.
#pragma once

#include <cstddef>
#include <cstdint>

namespace instep {

struct alignas(64) TileConfig {
  uint8_t palette, start_row, reserved[14];
  uint16_t row_bytes[16];
  uint8_t rows[16];
};
static_assert(sizeof(TileConfig) == 64 && offsetof(TileConfig, row_bytes) == 16 &&
              offsetof(TileConfig, rows) == 48);

}  // namespace instep
