// Matrix units: instructions that multiply whole tiles of bytes, as Intel's AMX and Arm's i8mm do.
//
// A unit takes over the quantised matmuls of many rows from one instruction set. Its integer sums
// are exact, and it scales them as that set does, so no bit changes.
#pragma once

#include <optional>
#include <string>

#include "program.h"
#include "weights.h"

namespace instep {

constexpr int kTileRows = 16;

// The `QuantizedBlock`s of 16 rows at one place. Rows past the end of a matrix are zeros.
struct alignas(64) RowTile {
  int8_t values[kTileRows * kBlock];
  float scales[kTileRows], totals[kTileRows], first_half_totals[kTileRows];
};

// Rows of activations times one panel of weights.
struct UnitMatmul {
  const RowTile* tiles;  // As [tile of rows][block].
  const Weight& weight;
  int panel;
  const Matrix& out;
  const uint8_t* upcoming;  // As in `Activations`.
  int upcoming_bytes;
};

struct MatrixUnit {
  const char* name;
  Isa isa;
  // With fewer rows, unpacking the weights takes longer than the unit saves.
  int fewest_rows;
  // Whether two rows' values alternate, eight at a time. Otherwise each row's lie together.
  bool pairs_rows;
  // `depth` is how many inputs the thread's tiles are configured for: 0 before the first call.
  void (*multiply)(const UnitMatmul& matmul, int& depth);
  // Follows a thread's last `multiply`, if that left a depth.
  void (*release)();
};

// The unit that this CPU reports, with the instruction set that it extends.
std::optional<std::pair<std::string, std::string>> detect_matrix_unit();

// Gives a unit to all of this process's devices with that instruction set, since the kernel's
// permission is for a whole process. Throws std::runtime_error, and changes nothing, if the unit
// is refused or its bits differ from the set's own.
void start_matrix_unit(const std::string& name, const std::string& isa);
void stop_matrix_unit();

// Null if the instruction set has none.
const MatrixUnit* matrix_unit_of(Isa isa);

// How many panels units have multiplied, which no result shows.
extern std::atomic<int64_t> unit_panels;

// The calling thread's memory for the `RowTile`s of one op, and for their index.
struct TileScratch {
  Buffer tiles, sources, starts;
};
TileScratch& tile_scratch();

}  // namespace instep
