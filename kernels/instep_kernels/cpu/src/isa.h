// The instruction sets that kernels are compiled for, and the choice among them at run time.
#pragma once

#include <string>
#include <vector>

#if defined(__x86_64__)
#define INSTEP_EACH_ISA(X, arg) X(avx512, arg) X(avx2, arg) X(portable, arg)
#elif defined(__aarch64__)
#define INSTEP_EACH_ISA(X, arg) X(neon_dot, arg) X(neon, arg) X(portable, arg)
#else
#define INSTEP_EACH_ISA(X, arg) X(portable, arg)
#endif

namespace instep {

#define INSTEP_ISA_MEMBER(name, unused) name,
enum class Isa { INSTEP_EACH_ISA(INSTEP_ISA_MEMBER, ) };

// The names of the sets that this CPU runs, fastest first.
std::vector<std::string> supported_isas();
Isa isa_named(const std::string& name);

struct Context;

// Declares `void run(const Op&, const Context&)` for each set, and `dispatch` to choose one.
#define INSTEP_ISA_DECLARE(name, Op)   \
  namespace name {                     \
  void run(const Op&, const Context&); \
  }
#define INSTEP_ISA_CASE(name, unused) \
  case Isa::name:                     \
    return name::run(op, context);
#define INSTEP_KERNEL(Op)                                               \
  INSTEP_EACH_ISA(INSTEP_ISA_DECLARE, Op)                               \
  inline void dispatch(Isa isa, const Op& op, const Context& context) { \
    switch (isa) { INSTEP_EACH_ISA(INSTEP_ISA_CASE, ) }                 \
  }

}  // namespace instep
