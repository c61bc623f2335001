#include "bindings/bindings.h"

namespace instep {
namespace {

using namespace nb::literals;
using Rows = nb::ndarray<nb::numpy, float, nb::ndim<2>>;

std::vector<Rows> run(nb::pointer_and_handle<Program> program, Device& device, nb::handle batch) {
  // The batch keeps its arrays alive, and none may be converted.
  const auto ints = [&](const char* name) {
    return view(nb::cast<Array<const int32_t>>(batch.attr(name), false));
  };
  Step step;
  step.tokens = ints("tokens");
  step.positions = ints("positions");
  step.span_starts = ints("span_starts");
  step.outputs = ints("outputs");
  step.pages = ints("pages");
  step.page_starts = ints("page_starts");
  step.state_reads = ints("state_reads");
  step.state_writes = ints("state_writes");
  step.image_rows = ints("image_rows");
  step.visible_ends = ints("visible_ends");
  step.image_embeddings = view(nb::cast<Floats>(batch.attr("image_embeddings"), false));
  for (nb::handle input : batch.attr("inputs"))
    step.inputs.push_back(view(nb::cast<Floats>(input, false)));

  std::vector<Matrix> results;
  {
    nb::gil_scoped_release released;
    results = program.p->run(device, step);
  }
  std::vector<Rows> arrays;
  for (const Matrix& m : results) {
    arrays.push_back(Rows(m.data, {size_t(m.rows), size_t(m.width)}, program.h, {m.stride, 1}));
  }
  return arrays;
}

}  // namespace
}  // namespace instep

NB_MODULE(_native, module) {
  using namespace instep;
  // A worker's engine thread may still hold its program when the interpreter exits.
  nb::set_leak_warnings(false);
  module.def("supported_isas", &supported_isas);
  nb::class_<Device>(module, "Device")
      .def(nb::init<const std::string&, int>(), "isa"_a, "threads"_a);
  nb::class_<Tensor>(module, "Tensor")
      .def_ro("width", &Tensor::width)
      .def("columns", &Tensor::columns);
  nb::class_<Vector>(module, "Vector")
      .def(
          "__init__", [](Vector* self, Floats values) { new (self) Vector{view(values)}; },
          "values"_a.noconvert());

  nb::class_<Program> program(module, "Program");
  program.def(nb::init<>()).def("finish", &Program::finish).def("run", &run);
  bind_weights(module);
  bind_dense_ops(module, program);
  bind_mixer_ops(module, program);
  bind_sampling(module);
}
