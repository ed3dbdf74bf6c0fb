#include "estimates.h"

#include <pybind11/stl.h>

namespace checkpointing {

c10::intrusive_ptr<Estimate> Estimates::of(py::handle policy, const Operator& op,
                                           c10::ArrayRef<c10::IValue> arguments,
                                           const TensorArguments& tensors) {
  Key key{reinterpret_cast<intptr_t>(&op)};
  bool is_on_host = true;
  for (const auto& [tensor, position, index, access] : tensors) {
    is_on_host &= tensor.is_cpu();
    key.append({position, static_cast<int64_t>(tensor.itemsize()), tensor.dim()});
    key.append(tensor.sizes().begin(), tensor.sizes().end());
  }
  std::map<int, std::vector<int64_t>> integers;
  for (int position = 0; position < std::ssize(arguments); ++position) {
    const c10::IValue& argument = arguments[position];
    if (argument.isDevice()) {
      is_on_host &= argument.toDevice().is_cpu();
    } else if (argument.isInt() || argument.isBool() || argument.isIntList()) {
      auto& numbers = integers[position];
      numbers = argument.isIntList()
                    ? argument.toIntVector()
                    : std::vector<int64_t>{argument.isInt() ? argument.toInt() : argument.toBool()};
      key.append({position, std::ssize(numbers)});
      key.append(numbers.begin(), numbers.end());
    }
  }
  key.push_back(is_on_host);
  return known_.get(key, [&] {
    py::list shapes;
    for (const auto& [tensor, position, index, access] : tensors) {
      shapes.append(py::make_tuple(position, tensor.sizes().vec(), tensor.itemsize()));
    }
    auto estimate = c10::make_intrusive<Estimate>();
    std::tie(estimate->cost, estimate->results, estimate->scratch, estimate->backward_scratch) =
        call_method(policy, "estimate", op.facts, shapes, integers, is_on_host)
            .cast<std::tuple<float, int64_t, int64_t, int64_t>>();
    return estimate;
  });
}

}  // namespace checkpointing
