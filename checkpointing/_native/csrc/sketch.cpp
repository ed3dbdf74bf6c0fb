#include "sketch.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <span>

namespace checkpointing {
namespace {

// The elements are taken as a matrix of this width. Each is weighted by its row and its column.
constexpr size_t kWidth = 512;
// Independent sums of this number let the compiler use vector instructions.
constexpr size_t kLanes = 16;
constexpr size_t kProjections = 4;

uint64_t scramble(uint64_t number) {
  number = (number ^ (number >> 31)) * 0x9E3779B97F4A7C15;
  number = (number ^ (number >> 29)) * 0xD6E8FEB86659FD93;
  return number ^ (number >> 32);
}

// A fixed random number of either sign, with a magnitude between 0.5 and 1.5.
double random_weight(uint64_t index) {
  const uint64_t bits = scramble(index + 1);
  return (0.5 + static_cast<double>(bits >> 40) / (1 << 24)) * (bits & 1 ? 1 : -1);
}

template <class Sum>
const std::array<Sum, kWidth>& column_weights() {
  static const auto weights = [] {
    std::array<Sum, kWidth> made;
    for (size_t column = 0; column < kWidth; ++column) {
      made[column] = static_cast<Sum>(random_weight(column));
    }
    return made;
  }();
  return weights;
}

template <class Sum, class Element, class Convert>
HostSketch project(std::span<const Element> elements, Convert&& convert) {
  const std::array<Sum, kWidth>& weights = column_weights<Sum>();
  HostSketch sketch{};
  for (size_t start = 0; start < elements.size(); start += kWidth) {
    const auto row = elements.subspan(start, std::min(kWidth, elements.size() - start));
    Sum products[kLanes] = {};
    Sum squares[kLanes] = {};
    const auto add = [&](size_t column, size_t lane) {
      const Sum element = convert(row[column]);
      products[lane] += weights[column] * element;
      squares[lane] += element * element;
    };
    size_t column = 0;
    for (; column + kLanes <= row.size(); column += kLanes) {
#pragma omp simd
      for (size_t lane = 0; lane < kLanes; ++lane) {
        add(column + lane, lane);
      }
    }
    for (; column < row.size(); ++column) {
      add(column, column % kLanes);
    }
    const double row_weight = random_weight(kWidth + start);
    for (size_t lane = 0; lane < kProjections; ++lane) {
      const auto total = [&](const Sum* sums) {
        return (sums[lane] + sums[lane + 4]) + (sums[lane + 8] + sums[lane + 12]);
      };
      sketch[lane] += row_weight * total(products);
      sketch[kProjections] += total(squares);
    }
  }
  sketch[kProjections] = std::sqrt(sketch[kProjections]);
  return sketch;
}

template <class Element, class Sum>
HostSketch sketch_floats(const c10::Storage& storage) {
  const std::span elements(static_cast<const Element*>(storage.data()),
                           storage.nbytes() / sizeof(Element));
  HostSketch sketch = project<Sum>(elements, [](Element x) { return static_cast<Sum>(x); });
  if (std::isfinite(sketch[kProjections])) {
    return sketch;
  }
  // An infinity, or a mask of the lowest float, would hide all the other elements.
  constexpr double kHuge = 1e18;
  bool has_nan = false;
  sketch = project<double>(elements, [](Element x) {
    const auto element = static_cast<double>(x);
    return std::abs(element) < kHuge ? element : element > 0 ? 1.3 : -1.9;
  });
  for (Element element : elements) {
    has_nan |= std::isnan(static_cast<Sum>(element));
  }
  sketch.back() = has_nan ? NAN : INFINITY;
  return sketch;
}

HostSketch checksum(const c10::Storage& storage) {
  const auto* bytes = static_cast<const char*>(storage.data());
  uint64_t sum = 0;
  const auto add = [&](size_t start, size_t size) {
    uint64_t word = 0;
    std::memcpy(&word, bytes + start, size);
    sum += scramble(word + start * 0x9E3779B97F4A7C15);
  };
  const size_t rest = storage.nbytes() % sizeof(sum);
  for (size_t start = 0; start < storage.nbytes() - rest; start += sizeof(sum)) {
    add(start, sizeof(sum));
  }
  if (rest) {
    add(storage.nbytes() - rest, rest);
  }
  return {static_cast<double>(sum >> 32), static_cast<double>(sum & 0xFFFFFFFF)};
}

}  // namespace

HostSketch sketch_on_host(const c10::Storage& storage, c10::ScalarType dtype) {
  switch (c10::toRealValueType(dtype)) {
    case c10::kDouble:
      return sketch_floats<double, double>(storage);
    case c10::kFloat:
      return sketch_floats<float, float>(storage);
    case c10::kHalf:
      return sketch_floats<c10::Half, float>(storage);
    case c10::kBFloat16:
      return sketch_floats<c10::BFloat16, float>(storage);
    default:
      return checksum(storage);
  }
}

bool is_identical(const HostSketch& one, const HostSketch& other) {
  return std::memcmp(one.data(), other.data(), sizeof(HostSketch)) == 0;
}

}  // namespace checkpointing
