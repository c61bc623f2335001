#include "bindings/bindings.h"
#include "matrix_units/scalar_tiles.h"
#include "matrix_units/unit.h"

namespace instep {

void bind_matrix_units(nb::module_& module) {
  using namespace nb::literals;
  module.def("detect_matrix_unit", &detect_matrix_unit);
  module.def("start_matrix_unit", &start_matrix_unit, "name"_a, "isa"_a);
  module.def("stop_matrix_unit", &stop_matrix_unit);
  module.def("matrix_unit_of", [](const std::string& isa) -> std::optional<std::string> {
    const MatrixUnit* unit = matrix_unit_of(isa_named(isa));
    return unit ? std::optional(unit->name) : std::nullopt;
  });
  module.def("unit_panels", [] { return unit_panels.load(); });
  module.def("plant_tile_fault", [](bool planted) { ScalarTiles::miscounts = planted; });
}

}  // namespace instep
