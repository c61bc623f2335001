// What the files that bind ops to Python share.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "program.h"

namespace instep {

namespace nb = nanobind;

// Arguments of these types are declared `noconvert`: a converted copy would not outlive the call.
template <class T>
using Array = nb::ndarray<T, nb::c_contig, nb::device::cpu>;
using Floats = Array<const float>;
using Bytes = nb::ndarray<uint8_t, nb::ndim<2>, nb::c_contig, nb::device::cpu>;

template <class T>
std::span<T> view(const Array<T>& array) {
  return {array.data(), array.size()};
}

// Floats that a recorded op reads. Python keeps the array alive for as long as the program.
struct Vector {
  std::span<const float> values;
};

void bind_dense_ops(nb::module_& module, nb::class_<Program>& program);
void bind_mixer_ops(nb::module_& module, nb::class_<Program>& program);
void bind_span_ops(nb::module_& module, nb::class_<Program>& program);
void bind_low_rank(nb::module_& module, nb::class_<Program>& program);
void bind_weights(nb::module_& module);
void bind_sampling(nb::module_& module);
void bind_matrix_units(nb::module_& module);

}  // namespace instep
