#include "isa.h"

#include <stdexcept>

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <asm/hwcap.h>
#include <sys/auxv.h>
#endif

namespace instep {
namespace {

bool runs_portable() { return true; }

#if defined(__x86_64__)
bool runs_avx2() {
  unsigned a, b, c, d;
  const bool f16c = __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
  return f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
}

bool runs_avx512() {
  return runs_avx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
         __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni");
}
#elif defined(__aarch64__)
bool runs_neon() { return true; }

bool runs_neon_dot() {
#if defined(__linux__)
  return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#elif defined(__APPLE__)
  return true;  // Every Mac with an Arm processor has it.
#else
  return false;
#endif
}
#endif

}  // namespace

std::vector<std::string> supported_isas() {
  std::vector<std::string> names;
#define INSTEP_ADD_IF_SUPPORTED(isa, unused) \
  if (runs_##isa()) names.push_back(#isa);
  INSTEP_EACH_ISA(INSTEP_ADD_IF_SUPPORTED, )
  return names;
}

Isa isa_named(const std::string& name) {
#define INSTEP_RETURN_IF_NAMED(isa, unused) \
  if (name == #isa && runs_##isa()) return Isa::isa;
  INSTEP_EACH_ISA(INSTEP_RETURN_IF_NAMED, )
  throw std::invalid_argument("this CPU does not run the instruction set " + name);
}

}  // namespace instep
