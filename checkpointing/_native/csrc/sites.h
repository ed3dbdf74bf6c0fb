// Finds the line of the program that is making a tensor, for the report.
#pragma once

#include <c10/util/flat_hash_map.h>
#include <c10/util/hash.h>

#include <tuple>

#include "operators.h"

namespace checkpointing {

class Sites {
 public:
  // The policy numbers the other sites.
  static constexpr int kSmall = 0;
  static constexpr int kCopy = 1;

  // The site of a result of that size, which `op` is making on this thread.
  int of(py::handle policy, const Operator* op, size_t nbytes);

 private:
  struct Code {
    py::object object;  // This keeps its address from being reused.
    bool is_library;
  };
  using Place = std::tuple<const void*, int, const Operator*>;

  bool is_library(py::handle policy, const py::object& code);

  ska::flat_hash_map<const void*, Code> codes_;
  ska::flat_hash_map<Place, int, c10::hash<Place>> sites_;
};

}  // namespace checkpointing
