// AMX's matmul on `ScalarTiles`, so that its logic can be tested on any CPU. It never serves.
#include "matrix_units/amx_unit.h"
#include "matrix_units/scalar_tiles.h"

namespace instep::INSTEP_ISA {
namespace {

struct EmulatedTiles {
  static void configure(const TileConfig& config) { scalar_tiles().configure(config); }
  static void release() { scalar_tiles().release(); }

  template <int Tile>
  static void zero() {
    scalar_tiles().zero(Tile);
  }
  template <int Tile>
  static void load(const void* rows, long stride) {
    scalar_tiles().load(Tile, rows, stride);
  }
  template <int Tile>
  static void store(void* rows, long stride) {
    scalar_tiles().store(Tile, rows, stride);
  }
  template <int Sums, int Left, int Right>
  static void multiply() {
    scalar_tiles().multiply(Sums, Left, Right);
  }
};

}  // namespace

extern constexpr MatrixUnit kScalarAmx = amx_unit<EmulatedTiles>("scalar-amx");

}  // namespace instep::INSTEP_ISA
