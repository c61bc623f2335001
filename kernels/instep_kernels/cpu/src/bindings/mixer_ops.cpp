#include "bindings/bindings.h"

namespace instep {

void bind_mixer_ops(nb::module_&, nb::class_<Program>&) {}

}  // namespace instep
