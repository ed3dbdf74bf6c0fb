#include "constants.h"

#include <torch/csrc/autograd/python_variable.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

#include "sketch.h"
#include "views.h"

namespace checkpointing {
namespace constants {
namespace {

// `_verify/constants.py` and `_verify/readings.py` explain these.
constexpr int64_t kMostSmall = 64;
constexpr int64_t kMostSummed = 1 << 14;
constexpr double kFloor = 1e-2;
constexpr double kFlips = 8;
constexpr double kPermuted = 8;
constexpr size_t kResultBytes = 1 << 16;
constexpr double kSingle = 7e-5;
constexpr double kDouble = 4e-10;

constexpr uint64_t kOther = 0x5555555555555555;  // This is hashed for None, and for a NaN.

template <class Element>
const Element* as(const at::Tensor& tensor) {
  const bool is_readable = tensor.dtype().Match<Element>() && tensor.is_cpu() && is_plain(tensor);
  return is_readable ? tensor.const_data_ptr<Element>() : nullptr;
}

bool holds_indices(const at::Tensor& tensor) {
  const c10::ScalarType dtype = tensor.scalar_type();
  return (dtype == c10::kLong || dtype == c10::kInt) && tensor.numel() > 1;
}

double tolerance_of(c10::ScalarType dtype) {
  switch (c10::toRealValueType(dtype)) {
    case c10::kBFloat16:
      return 5.5e-2;
    case c10::kHalf:
      return 1.6e-2;
    case c10::kFloat:
      return kSingle;
    default:
      return kDouble;
  }
}

// The projection and the root mean square of a sketch of that many elements.
std::pair<double, double> per_element(const HostSketch& sketch, int64_t count) {
  const double root = std::sqrt(static_cast<double>(count));
  return {(sketch[0] + sketch[1] + sketch[2] + sketch[3]) / root, sketch[4] / root};
}

double scale_free(double projection, double magnitude) {
  const double scale = std::max(magnitude, kFloor);
  const double number = projection / scale + std::log(scale);
  return std::isfinite(number) ? number : 0;
}

}  // namespace
}  // namespace constants

Constants::Constants(bool is_double)
    : rounding_(is_double ? constants::kDouble : constants::kSingle) {}

void Constants::add_to(uint64_t& hash, uint64_t word) { hash = scramble(hash + word + 1); }

void Constants::add(py::handle value) {
  PyObject* object = value.ptr();
  if (PyFloat_Check(object)) {
    add_float(PyFloat_AS_DOUBLE(object));
  } else if (PyLong_Check(object)) {
    add_to(exact_, PyLong_AsUnsignedLongLongMask(object));
  } else if (PyUnicode_Check(object)) {
    add_to(exact_, py::hash(value));
  } else if (PyComplex_Check(object)) {
    add_float(PyComplex_RealAsDouble(object));
    add_float(PyComplex_ImagAsDouble(object));
  } else if (PyTuple_Check(object)) {
    for (py::handle item : py::reinterpret_borrow<py::tuple>(value)) {
      add(item);
    }
  } else if (object == Py_Ellipsis) {
    add_unknown();
  } else if (!value.is_none() && THPVariable_Check(object)) {
    add_tensor(THPVariable_Unpack(object));
  } else if (!value.is_none() && py::hasattr(value, "is_listed")) {
    listed_.push_back(py::reinterpret_borrow<py::object>(value));
  } else {
    add_to(exact_, constants::kOther);
  }
}

void Constants::add_scalar(const at::Scalar& scalar) {
  if (scalar.isSymbolic()) {
    add_unknown();
  } else if (scalar.isComplex()) {
    add_float(scalar.toComplexDouble().real());
    add_float(scalar.toComplexDouble().imag());
  } else if (scalar.isFloatingPoint()) {
    add_float(scalar.toDouble());
  } else {
    add_to(exact_, std::bit_cast<uint64_t>(scalar.toDouble()));
  }
}

void Constants::add_float(double number) {
  if (std::isfinite(number)) {
    small_ +=
        random_weight(++small_count_) * constants::scale_free(number, std::abs(number)) / rounding_;
  } else {
    add_to(exact_, std::isnan(number) ? constants::kOther : std::bit_cast<uint64_t>(number));
  }
}

void Constants::add_tensor(const at::Tensor& tensor) {
  if (!tensor.defined() || tensor.requires_grad() || tensor.sym_numel() == 0) {
    return;
  }
  if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) {
    if (const double* number = constants::as<double>(tensor)) {
      return add_float(*number);
    }
    if (const int64_t* number = constants::as<int64_t>(tensor)) {
      return add_to(exact_, *number);
    }
  }
  if (!can_sketch(tensor) || tensor.numel() > constants::kMostSummed || tensor.is_conj() ||
      tensor.is_neg()) {
    listed_.push_back(py::cast(tensor));
    return;
  }
  const double rounding = std::max(rounding_, constants::tolerance_of(tensor.scalar_type()));
  if (tensor.numel() > constants::kMostSmall || constants::holds_indices(tensor) ||
      rounding > constants::kSingle) {
    add_large(tensor, rounding);
    return;
  }
  const HostSketch sketch = sketch_elements(tensor, tensor.sizes(), tensor.strides());
  const auto [projection, magnitude] = constants::per_element(sketch, tensor.numel());
  small_ += random_weight(++small_count_) * constants::scale_free(projection, magnitude) / rounding;
}

void Constants::add_large(const at::Tensor& tensor, double rounding) {
  // It is read in the order of its memory, so only a tensor of the same layout can be compared.
  c10::SmallVector<int64_t, 6> order(tensor.dim());
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(),
                   [&](int64_t a, int64_t b) { return tensor.stride(a) > tensor.stride(b); });
  c10::SmallVector<int64_t, 6> sizes;
  c10::SmallVector<int64_t, 6> strides;
  int64_t count = 1;
  for (const int64_t dim : order) {
    if (tensor.size(dim) > 1 && tensor.stride(dim) > 0) {
      add_to(layouts_, dim);
      sizes.push_back(tensor.size(dim));
      strides.push_back(tensor.stride(dim));
      count *= tensor.size(dim);
    }
  }
  const auto [projection, magnitude] =
      constants::per_element(sketch_elements(tensor, sizes, strides), count);
  const double unit = std::min(rounding, constants::kSingle);
  const double spread = constants::holds_indices(tensor) ? constants::kPermuted : rounding;
  const double flips = constants::kFlips / std::max(magnitude, constants::kFloor) *
                       std::max(magnitude, 1.0) / std::sqrt(static_cast<double>(count));
  large_ += random_weight(++large_count_) * constants::scale_free(projection, magnitude) / unit;
  large_noise_ += (spread * spread + (std::isfinite(flips) ? flips * flips : 0)) / (unit * unit);
}

void Constants::note_results(const std::vector<at::Tensor>& results) {
  if (large_count_ == 0 && listed_.empty()) {
    return;
  }
  for (const at::Tensor& result : results) {
    if (can_sketch(result) && result.is_non_overlapping_and_dense()) {
      const int64_t count =
          std::min<int64_t>(result.numel(), constants::kResultBytes / result.itemsize());
      add_to(result_bits_, checksum_elements(result, count));
    }
  }
}

py::tuple Constants::to_python() {
  py::tuple listed(listed_.size());
  for (size_t index = 0; index < listed_.size(); ++index) {
    listed[index] = listed_[index];
  }
  listed_.clear();
  return py::make_tuple(static_cast<uint32_t>(readable_), static_cast<uint32_t>(layouts_),
                        static_cast<uint32_t>(exact_), static_cast<uint32_t>(result_bits_), small_,
                        large_, small_count_, large_count_, large_noise_, listed);
}

}  // namespace checkpointing
