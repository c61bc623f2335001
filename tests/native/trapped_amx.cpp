// Runs the compiled AMX kernel on a CPU with AVX-512 but no AMX. Each tile instruction traps, and
// the handler decodes it and carries it out on the scalar tiles.
#include <signal.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "matrix_units/scalar_tiles.h"
#include "matrix_units/self_check.h"
#include "matrix_units/unit.h"

// These take the place of unit.cpp, which starts no unit that the CPU lacks.
namespace instep {
namespace avx512 {
extern const MatrixUnit kAmx;
}
const MatrixUnit* chosen_unit = nullptr;
const MatrixUnit* matrix_unit_of(Isa) { return chosen_unit; }
std::atomic<int64_t> unit_panels;
TileScratch& tile_scratch() {
  static TileScratch scratch;
  return scratch;
}
}  // namespace instep

using namespace instep;

ScalarTiles tiles;
long products = 0;

// A memory operand. Tile loads and stores take its scaled index as their stride.
struct Operand {
  long base = 0, scaled_index = 0;
};

// Reads on from the byte after `modrm`, to the end of the instruction.
Operand decode_operand(const uint8_t*& at, uint8_t vex, uint8_t modrm, const greg_t* registers) {
  constexpr int kPlaces[] = {REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP,
                             REG_RSI, REG_RDI, REG_R8,  REG_R9,  REG_R10, REG_R11,
                             REG_R12, REG_R13, REG_R14, REG_R15};
  Operand operand;
  const int mod = modrm >> 6;
  int base = modrm & 7;
  const bool is_relative = mod == 0 && base == 5;
  if (base == 4) {
    const int sib = *at++, index = (sib >> 3 & 7) + (vex & 0x40 ? 0 : 8);
    if (index != 4) operand.scaled_index = registers[kPlaces[index]] << (sib >> 6);
    base = sib & 7;
  }
  int32_t displacement = mod == 1 ? int8_t(*at++) : 0;
  if (mod == 2 || is_relative) std::memcpy(&displacement, at, 4), at += 4;
  operand.base = is_relative ? long(at) : registers[kPlaces[base + (vex & 0x20 ? 0 : 8)]];
  operand.base += displacement;
  return operand;
}

void carry_out(int, siginfo_t*, void* context) {
  greg_t* registers = static_cast<ucontext_t*>(context)->uc_mcontext.gregs;
  const uint8_t* code = reinterpret_cast<const uint8_t*>(registers[REG_RIP]);
  if (code[0] != 0xc4 || (code[1] & 0x1f) != 2) std::abort();
  const uint8_t modrm = code[4], *next = code + 5;
  const int tile = modrm >> 3 & 7;
  const auto operand = [&] { return decode_operand(next, code[1], modrm, registers); };
  // The opcode, and then the prefix: 0 for none, 2 for F3 and 3 for F2.
  const int instruction = code[3] << 4 | (code[2] & 3);
  if (instruction == 0x490 && modrm == 0xc0) {
    tiles.release();
  } else if (instruction == 0x490) {
    const auto [base, index] = operand();
    tiles.configure(*reinterpret_cast<const TileConfig*>(base + index));
  } else if (instruction == 0x493) {
    tiles.zero(tile);
  } else if (instruction == 0x4b3) {
    const auto [base, stride] = operand();
    tiles.load(tile, reinterpret_cast<const void*>(base), stride);
  } else if (instruction == 0x4b2) {
    const auto [base, stride] = operand();
    tiles.store(tile, reinterpret_cast<void*>(base), stride);
  } else if (instruction == 0x5e3) {
    tiles.multiply(tile, modrm & 7, ~code[2] >> 3 & 15);
    ++products;
  } else {
    std::abort();
  }
  registers[REG_RIP] = greg_t(next);
}

int main() {
  struct sigaction action = {};
  action.sa_sigaction = carry_out;
  action.sa_flags = SA_SIGINFO;
  sigaction(SIGILL, &action, nullptr);

  const std::vector<uint32_t> expected = sample_matmuls("avx512");
  chosen_unit = &avx512::kAmx;
  const bool same = sample_matmuls("avx512") == expected;
  std::printf("%s bits from %ld products\n", same ? "the same" : "other", products);
}
