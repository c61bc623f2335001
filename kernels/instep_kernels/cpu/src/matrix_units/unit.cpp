#include "matrix_units/unit.h"

#include <algorithm>
#include <cerrno>
#include <stdexcept>
#include <system_error>

#include "matrix_units/self_check.h"

#if defined(__x86_64__) && defined(__linux__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <asm/hwcap.h>
#include <sys/auxv.h>
#endif

namespace instep {

namespace portable {
extern const MatrixUnit kScalarAmx;
}
namespace avx512 {
extern const MatrixUnit kAmx, kScalarAmx;
}
namespace neon_dot {
extern const MatrixUnit kI8mm;
}

namespace {

#if defined(__x86_64__) && defined(__linux__)
const MatrixUnit* const kUnits[] = {&avx512::kAmx, &avx512::kScalarAmx, &portable::kScalarAmx};
const MatrixUnit* const kHardware = &avx512::kAmx;
constexpr char kHardwareIsa[] = "avx512";

bool has_hardware() {
  constexpr unsigned kTileAndInt8 = 3u << 24;
  unsigned a, b, c, d;
  return __get_cpuid_count(7, 0, &a, &b, &c, &d) && (d & kTileAndInt8) == kTileAndInt8;
}

// Linux refuses if it does not save tiles, or if a thread's signal stack is too small for them.
void request_permission() {
  constexpr long kRequestPermission = 0x1023, kTileData = 18;
  if (syscall(SYS_arch_prctl, kRequestPermission, kTileData) != 0) {
    throw std::system_error(errno, std::generic_category(), "Linux refused the permission");
  }
}
#elif defined(__aarch64__) && defined(__linux__)
const MatrixUnit* const kUnits[] = {&neon_dot::kI8mm, &portable::kScalarAmx};
const MatrixUnit* const kHardware = &neon_dot::kI8mm;
constexpr char kHardwareIsa[] = "neon_dot";

bool has_hardware() { return getauxval(AT_HWCAP2) & HWCAP2_I8MM; }
void request_permission() {}
#else
const MatrixUnit* const kUnits[] = {&portable::kScalarAmx};
const MatrixUnit* const kHardware = nullptr;
constexpr char kHardwareIsa[] = "";

bool has_hardware() { return false; }
void request_permission() {}
#endif

std::atomic<const MatrixUnit*> serving{nullptr};
// Replaces `serving` on the thread that runs a self-check, while others may be running steps.
thread_local std::optional<const MatrixUnit*> on_trial;

std::vector<uint32_t> bits_with(const MatrixUnit* unit, const std::string& isa) {
  struct Trial {
    ~Trial() { on_trial.reset(); }
  } trial;
  on_trial = unit;
  return sample_matmuls(isa);
}

}  // namespace

std::atomic<int64_t> unit_panels{0};

std::optional<std::pair<std::string, std::string>> detect_matrix_unit() {
  if (!has_hardware() || supported_isas().front() != kHardwareIsa) return {};
  return std::pair{kHardware->name, kHardwareIsa};
}

void start_matrix_unit(const std::string& name, const std::string& isa) {
  const auto found = std::ranges::find_if(kUnits, [&](const MatrixUnit* unit) {
    return unit->name == name && unit->isa == isa_named(isa);
  });
  require(found != std::end(kUnits), "the instruction set has no such matrix unit");
  if (*found == kHardware) {
    request_permission();
    if (!has_hardware()) throw std::runtime_error("this CPU lacks it");
  }
  if (bits_with(*found, isa) != bits_with(nullptr, isa)) {
    throw std::runtime_error("its results differ from those of " + isa);
  }
  serving = *found;
}

void stop_matrix_unit() { serving = nullptr; }

const MatrixUnit* matrix_unit_of(Isa isa) {
  const MatrixUnit* unit = on_trial.value_or(serving.load());
  return unit && unit->isa == isa ? unit : nullptr;
}

TileScratch& tile_scratch() {
  thread_local TileScratch scratch;
  return scratch;
}

}  // namespace instep
