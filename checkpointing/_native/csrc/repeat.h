// Runs the steps of a compiled loop with no Python between them.
//
// `twin/repeat.py` is its twin.

#pragma once

#include <torch/csrc/utils/pybind.h>

#include <tuple>
#include <vector>

namespace checkpointing {

// A function, its arguments and its keyword arguments.
using Launch = std::tuple<py::object, py::tuple, py::dict>;
// A view that is among those arguments, its first storage offset, how far it moves in each step,
// and after how many steps it returns to the first offset.
using Move = std::tuple<at::Tensor, int64_t, int64_t, int64_t>;

void repeat(const std::vector<Launch>& launches, const std::vector<Move>& moves, int64_t count);

}  // namespace checkpointing
