#include "ops/low_rank.h"

#include "bindings/bindings.h"

namespace instep {
namespace {

using namespace nb::literals;
using Packed = Array<const uint8_t>;

Factor factor(Format format, int outputs, int inputs, const Packed& bytes) {
  const Factor result{format, outputs, inputs, bytes.data()};
  require(outputs > 0 && inputs > 0 && bytes.size() == result.panels() * result.panel_bytes(),
          "an update's factor has the wrong size");
  return result;
}

void describe(LowRank* update, Format format, int outputs, int rank, int inputs, float scale,
              Packed down, Packed up, Packed affine) {
  require(format <= Format::q8_0, "an update is in floats or in Q8_0");
  require(rank <= LowRank::kMostRank, "an update's rank is too large");
  require(affine.size() == 0 || affine.size() == 2 * sizeof(float) * outputs,
          "an update needs a gain and an offset for each output, or none");
  new (update) LowRank{factor(format, rank, inputs, down), factor(format, outputs, rank, up), scale,
                       affine.size() ? reinterpret_cast<const float*>(affine.data()) : nullptr};
}

void put(AdapterTable& table, int slot, const std::vector<std::optional<LowRank>>& given) {
  std::vector<LowRank> updates;
  for (const auto& update : given) updates.push_back(update.value_or(LowRank{}));
  table.put(slot, std::move(updates));
}

}  // namespace

void bind_low_rank(nb::module_& module, nb::class_<Program>& program) {
  nb::class_<LowRank>(module, "LowRank")
      .def("__init__", &describe, "format"_a, "outputs"_a, "rank"_a, "inputs"_a, "scale"_a,
           "down"_a.noconvert(), "up"_a.noconvert(), "affine"_a.noconvert());
  nb::class_<AdapterTable>(module, "AdapterTable")
      .def(nb::init<int, int>(), "sites"_a, "slots"_a)
      .def("put", &put, "slot"_a, "updates"_a);
  program.def("add_low_rank", &add_low_rank, "table"_a, "x"_a, "handover"_a, "sites"_a,
              "results"_a);
  program.def("add_low_rank_lookup", &add_low_rank_lookup, "table"_a, "site"_a, "first_token"_a,
              "result"_a);
}

}  // namespace instep
