#include <memory>

#include "bindings/bindings.h"

namespace instep {
namespace {

using namespace nb::literals;
using Rows = nb::ndarray<nb::numpy, float, nb::ndim<2>>;

Rows as_array(const Matrix& m, nb::handle owner) {
  return Rows(m.data, {size_t(m.rows), size_t(m.width)}, owner, {m.stride, 1});
}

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
  step.rotary_shifts = ints("rotary_shifts");
  step.adapter_slots = ints("adapter_slots");
  step.image_embeddings = view(nb::cast<Floats>(batch.attr("image_embeddings"), false));
  for (nb::handle input : batch.attr("inputs"))
    step.inputs.push_back(view(nb::cast<Floats>(input, false)));

  std::vector<Matrix> results;
  {
    nb::gil_scoped_release released;
    results = program.p->run(device, step);
  }
  std::vector<Rows> arrays;
  for (const Matrix& m : results) arrays.push_back(as_array(m, program.h));
  return arrays;
}

// Calls `fill(x, result)` in every step, with views that last only as long as the call.
Tensor communicate(Program& program, Tensor x, int width, nb::callable fill) {
  const Tensor result = program.new_tensor(width, x.rows);
  // Copying or dropping a Python object needs the GIL, and a shared pointer does neither.
  const auto function = std::make_shared<nb::callable>(std::move(fill));
  program.append_call({x, result}, [=](const Context& context) {
    const nb::gil_scoped_acquire held;
    (*function)(as_array(context[x], *function), as_array(context[result], *function));
  });
  program.note_effect();
  return result;
}

}  // namespace
}  // namespace instep

NB_MODULE(_native, module) {
  using namespace instep;
  // A worker's engine thread may still hold its program when the interpreter exits.
  nb::set_leak_warnings(false);
  module.def("supported_isas", &supported_isas);
  nb::enum_<Fetching>(module, "Fetching")
      .value("once", Fetching::once)
      .value("dense", Fetching::dense)
      .value("sparse", Fetching::sparse)
      .value("interleaved", Fetching::interleaved);
  nb::class_<Device>(module, "Device")
      .def_rw("fetching", &Device::fetching)
      .def_ro("shared_reads", &Device::shared_reads)
      .def_ro("split_teams", &Device::split_teams)
      .def_prop_ro("ops_run", [](const Device& device) { return device.ops_run.load(); })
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
  program.def("communicate", &instep::communicate, "x"_a, "width"_a, "fill"_a);
  bind_weights(module);
  bind_dense_ops(module, program);
  bind_mixer_ops(module, program);
  bind_span_ops(module, program);
  bind_low_rank(module, program);
  bind_sampling(module);
  bind_matrix_units(module);
}
