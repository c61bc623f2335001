// AMX's instructions. GCC 12's intrinsics do not tell the compiler which memory they read, so it
// may drop the stores before them, and they cannot take a tile's number from a template.
#include "matrix_units/amx_unit.h"

namespace instep::INSTEP_ISA {
namespace {

struct HardwareTiles {
  static INSTEP_INLINE void configure(const TileConfig& config) {
    asm volatile("ldtilecfg %0" : : "m"(config));
  }
  static void release() { asm volatile("tilerelease"); }

  template <int Tile>
  static INSTEP_INLINE void zero() {
    asm volatile("tilezero %%tmm%c0" : : "n"(Tile));
  }
  template <int Tile>
  static INSTEP_INLINE void load(const void* rows, long stride) {
    asm volatile("tileloadd (%1,%2,1), %%tmm%c0" : : "n"(Tile), "r"(rows), "r"(stride) : "memory");
  }
  template <int Tile>
  static INSTEP_INLINE void store(void* rows, long stride) {
    asm volatile("tilestored %%tmm%c0, (%1,%2,1)" : : "n"(Tile), "r"(rows), "r"(stride) : "memory");
  }
  template <int Sums, int Left, int Right>
  static INSTEP_INLINE void multiply() {
    asm volatile("tdpbssd %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "n"(Sums), "n"(Left), "n"(Right));
  }
};

}  // namespace

extern constexpr MatrixUnit kAmx = amx_unit<HardwareTiles>("amx");

}  // namespace instep::INSTEP_ISA
