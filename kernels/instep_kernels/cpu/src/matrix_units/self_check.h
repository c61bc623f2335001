// The matmuls on which a matrix unit must repeat its instruction set's bits before it serves.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace instep {

// The bits of random matmuls in every quantised format, as a device with `isa` computes them.
std::vector<uint32_t> sample_matmuls(const std::string& isa);

}  // namespace instep
