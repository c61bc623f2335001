// Prints what the scalar tiles make of each misuse, and then a small product.
#include "matrix_units/scalar_tiles.h"

#include <cstdio>
#include <stdexcept>

using namespace instep;

// Tile 0 holds two rows of two sums: those of tile 1, two rows of eight bytes, times tile 2.
TileConfig small_config() { return {1, 0, {}, {8, 8, 8}, {2, 2, 2}}; }

void attempt(const char* name, void (*change)(TileConfig&), void (*use)(ScalarTiles&) = nullptr) {
  TileConfig config = small_config();
  if (change) change(config);
  ScalarTiles tiles;
  try {
    tiles.configure(config);
    use ? use(tiles) : tiles.multiply(0, 1, 2);
    std::printf("%s: runs\n", name);
  } catch (const std::logic_error& fault) {
    std::printf("%s: %s\n", name, fault.what());
  }
}

int main() {
  attempt("right", nullptr);
  attempt("palette 0", [](TileConfig& c) { c.palette = 0; });
  attempt("palette 2", [](TileConfig& c) { c.palette = 2; });
  attempt("reserved", [](TileConfig& c) { c.reserved[13] = 1; });
  attempt("ninth tile", [](TileConfig& c) { c.rows[8] = 1, c.row_bytes[8] = 4; });
  attempt("17 rows", [](TileConfig& c) { c.rows[7] = 17, c.row_bytes[7] = 4; });
  attempt("68 bytes", [](TileConfig& c) { c.rows[7] = 1, c.row_bytes[7] = 68; });
  attempt("no bytes", [](TileConfig& c) { c.rows[7] = 1; });
  attempt("odd bytes", [](TileConfig& c) { c.row_bytes[0] = c.row_bytes[2] = 6; });
  attempt("other rows", [](TileConfig& c) { c.rows[1] = 3; });
  attempt("other columns", [](TileConfig& c) { c.row_bytes[2] = 4; });
  attempt("other depth", [](TileConfig& c) { c.rows[2] = 1; });
  attempt("one tile twice", nullptr, [](ScalarTiles& t) { t.multiply(0, 1, 1); });
  attempt("unused tile", nullptr, [](ScalarTiles& t) { t.zero(3); });
  attempt("released", nullptr, [](ScalarTiles& t) { t.release(), t.zero(0); });

  // The second factor's row k has inputs 4k to 4k + 3 of one column, and then of the other.
  const int8_t left[2][8] = {{1, 2, 3, 4, 5, 6, 7, 8}, {-128, 0, 0, 0, 0, 0, 0, 127}};
  const int8_t right[2][8] = {{1, 1, 1, 1, -128, 0, 0, 0}, {1, 1, 1, 1, 0, 0, 0, -1}};
  int32_t sums[2][2] = {{1000, 0}, {0, 0}};
  ScalarTiles tiles;
  tiles.configure(small_config());
  tiles.load(0, sums, 8), tiles.load(1, left, 8), tiles.load(2, right, 8);
  tiles.multiply(0, 1, 2);
  tiles.store(0, sums, 8);
  std::printf("product: %d %d %d %d\n", sums[0][0], sums[0][1], sums[1][0], sums[1][1]);
}
