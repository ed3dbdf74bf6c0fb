#include "sketch.h"

#include <ATen/EmptyTensor.h>
#include <ATen/TensorIterator.h>
#include <ATen/core/Tensor.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <functional>
#include <limits>
#include <span>
#include <vector>

#include "views.h"

namespace checkpointing {
namespace {

// The elements are taken as a matrix of this width. Each is weighted by its row and its column.
constexpr size_t kWidth = 512;
// A row is padded to a multiple of this, which fills two vectors.
constexpr size_t kLanes = 16;
constexpr size_t kProjections = 4;
constexpr float kLarge = 32;
// A storage is sketched in chunks of this many bytes, which threads share out.
constexpr size_t kChunk = 1 << 16;

struct Chunk {
  std::span<const char> bytes;
  size_t offset;
  bool is_linear;  // Whether it is sketched as `sketch_elements` says.
};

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

// The bits of a float's magnitude. As an integer they grow like its logarithm.
template <class Float>
auto magnitude_bits(Float number) {
  using Bits = std::conditional_t<sizeof(Float) == 4, int32_t, int64_t>;
  return std::bit_cast<Bits>(number) & std::numeric_limits<Bits>::max();
}

// This is the identity up to `kLarge`, and beyond that it adds 1 for each doubling. Without it, an
// attention mask would hide all the other elements. It is finite even for an infinity and a NaN.
template <class Float>
Float compress(Float number) {
  const auto bits = magnitude_bits(number);
  const auto large = magnitude_bits(Float(kLarge));
  const auto clamped = bits < large ? bits : large;
  const auto doublings = static_cast<Float>(bits - clamped) * std::numeric_limits<Float>::epsilon();
  return std::copysign(std::bit_cast<Float>(clamped) + doublings, number);
}

// This is `finite` of `_tensors.py`.
template <class Float>
Float made_finite(Float number) {
  return std::isfinite(number) ? number : Float(std::isnan(number) ? 0.7 : number > 0 ? 1.3 : -1.9);
}

template <class Sum>
struct RowSums {
  std::array<Sum, kProjections> products;
  Sum squares;
  bool is_small;  // No element is large, and none is a NaN.
};

// The length of `row` is a multiple of `kLanes`.
template <class Sum>
RowSums<Sum> sum_row(std::span<const Sum> row) {
  // Compilers do not reorder sums of floats, so the vectors are spelt out.
  typedef Sum Vector __attribute__((vector_size(32)));
  constexpr size_t kSize = sizeof(Vector) / sizeof(Sum);
  const Sum* weights = column_weights<Sum>().data();
  Vector products[2] = {};
  Vector squares[2] = {};
  const auto add = [&](size_t column, size_t half) {
    Vector elements;
    Vector factors;
    std::memcpy(&elements, row.data() + column, sizeof(Vector));
    std::memcpy(&factors, weights + column, sizeof(Vector));
    products[half] += factors * elements;
    squares[half] += elements * elements;
  };
  for (size_t column = 0; column < row.size(); column += 2 * kSize) {
    add(column, 0);
    add(column + kSize, 1);
  }
  const Vector all_products = products[0] + products[1];
  const Vector all_squares = squares[0] + squares[1];
  RowSums<Sum> sums{{}, 0, true};
#pragma GCC unroll 8
  for (size_t lane = 0; lane < kSize; ++lane) {
    sums.products[lane % kProjections] += all_products[lane];
    sums.squares += all_squares[lane];
    sums.is_small &= all_squares[lane] <= kLarge * kLarge;
  }
  return sums;
}

template <class Element, class Sum>
HostSketch sketch_floats(Chunk chunk) {
  const std::span elements(reinterpret_cast<const Element*>(chunk.bytes.data()),
                           chunk.bytes.size() / sizeof(Element));
  HostSketch sketch{};
  std::array<Sum, kWidth> buffer;
  for (size_t start = 0; start < elements.size(); start += kWidth) {
    const size_t size = std::min(kWidth, elements.size() - start);
    std::span<const Sum> row(buffer.data(), (size + kLanes - 1) / kLanes * kLanes);
    if (std::is_same_v<Element, Sum> && size == row.size()) {
      row = {reinterpret_cast<const Sum*>(&elements[start]), size};
    } else {
#pragma omp simd
      for (size_t column = 0; column < size; ++column) {
        buffer[column] = static_cast<Sum>(elements[start + column]);
      }
      std::fill(buffer.begin() + size, buffer.begin() + row.size(), 0);
    }
    // Compressing takes three times as long, and the squares show that most rows do not need it.
    RowSums<Sum> sums = sum_row(row);
    if (chunk.is_linear && !std::isfinite(sums.squares)) {
      std::ranges::transform(row, buffer.begin(), made_finite<Sum>);
      sums = sum_row<Sum>({buffer.data(), row.size()});
    } else if (!chunk.is_linear && !sums.is_small) {
      sketch.back() += std::isnan(sums.squares) ? NAN : 0;
#pragma omp simd
      for (size_t column = 0; column < row.size(); ++column) {
        buffer[column] = compress(row[column]);
      }
      sums = sum_row<Sum>({buffer.data(), row.size()});
    }
    const double row_weight = random_weight(kWidth + chunk.offset + start);
    for (size_t lane = 0; lane < kProjections; ++lane) {
      sketch[lane] += row_weight * sums.products[lane];
    }
    sketch[kProjections] += sums.squares;
  }
  return sketch;
}

HostSketch checksum(Chunk chunk) {
  uint64_t sum = 0;
  const auto add = [&](size_t start, size_t size) {
    uint64_t word = 0;
    std::memcpy(&word, chunk.bytes.data() + start, size);
    sum += scramble(word + (chunk.offset + start) * 0x9E3779B97F4A7C15);
  };
  const size_t rest = chunk.bytes.size() % sizeof(sum);
  for (size_t start = 0; start < chunk.bytes.size() - rest; start += sizeof(sum)) {
    add(start, sizeof(sum));
  }
  if (rest) {
    add(chunk.bytes.size() - rest, rest);
  }
  return {static_cast<double>(sum >> 32), static_cast<double>(sum & 0xFFFFFFFF)};
}

HostSketch sketch_chunk(Chunk chunk, c10::ScalarType dtype) {
  switch (c10::toRealValueType(dtype)) {
    case c10::kDouble:
      return sketch_floats<double, double>(chunk);
    case c10::kFloat:
      return sketch_floats<float, float>(chunk);
    case c10::kHalf:
      return sketch_floats<c10::Half, float>(chunk);
    case c10::kBFloat16:
      return sketch_floats<c10::BFloat16, float>(chunk);
    case c10::kLong:
      return chunk.is_linear ? sketch_floats<int64_t, double>(chunk) : checksum(chunk);
    case c10::kInt:
      return chunk.is_linear ? sketch_floats<int32_t, double>(chunk) : checksum(chunk);
    case c10::kBool:
    case c10::kByte:
      return chunk.is_linear ? sketch_floats<uint8_t, double>(chunk) : checksum(chunk);
    default:
      return checksum(chunk);
  }
}

#ifdef __x86_64__
// The cache may be shared with an older processor, so wider instructions are chosen at run time.
[[gnu::target("avx2,fma"), gnu::flatten]] HostSketch sketch_chunk_with_avx2(Chunk chunk,
                                                                            c10::ScalarType dtype) {
  return sketch_chunk(chunk, dtype);
}
#endif

HostSketch sketch_nth_chunk(Chunk whole, c10::ScalarType dtype, size_t index) {
  const size_t offset = index * kChunk;
  const Chunk chunk{whole.bytes.subspan(offset, std::min(kChunk, whole.bytes.size() - offset)),
                    offset, whole.is_linear};
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    return sketch_chunk_with_avx2(chunk, dtype);
  }
#endif
  return sketch_chunk(chunk, dtype);
}

// Calls `work` with each index below `count`, on PyTorch's own threads. `at::parallel_for` would
// need this extension to be linked with the same OpenMP library as PyTorch.
void for_each_in_parallel(size_t count, c10::function_ref<void(size_t)> work) {
  constexpr int64_t kFewestForAThread = 2;
  if (count < 2 * kFewestForAThread) {
    for (size_t index = 0; index < count; ++index) {
      work(index);
    }
    return;
  }
  const at::Tensor places = at::detail::empty_cpu({static_cast<int64_t>(count)}, c10::kByte);
  const auto loop = [&](char** data, const int64_t* /*strides*/, int64_t length) {
    for (int64_t step = 0; step < length; ++step) {
      work(data[0] - static_cast<const char*>(places.const_data_ptr()) + step);
    }
  };
  at::TensorIterator::borrowing_nullary_op(places).for_each(loop, kFewestForAThread);
}

HostSketch sketch_in_chunks(Chunk whole, c10::ScalarType dtype) {
  c10::SmallVector<HostSketch, 4> parts((whole.bytes.size() + kChunk - 1) / kChunk);
  for_each_in_parallel(parts.size(),
                       [&](size_t index) { parts[index] = sketch_nth_chunk(whole, dtype, index); });
  HostSketch sketch{};
  for (const HostSketch& part : parts) {
    std::ranges::transform(sketch, part, sketch.begin(), std::plus());
  }
  sketch[kProjections] = std::sqrt(sketch[kProjections]);
  return sketch;
}

// Copies the elements that those sizes and strides reach, in order. Returns where the copy ends.
char* gather_elements(const char* from, char* to, c10::IntArrayRef sizes, c10::IntArrayRef strides,
                      size_t itemsize) {
  if (sizes.empty() || (sizes.size() == 1 && strides[0] == 1)) {
    return std::copy_n(from, itemsize * (sizes.empty() ? 1 : sizes[0]), to);
  }
  for (int64_t index = 0; index < sizes[0]; ++index) {
    to = gather_elements(from + index * strides[0] * itemsize, to, sizes.slice(1), strides.slice(1),
                         itemsize);
  }
  return to;
}

// Unlike `const_data_ptr`, this neither warns nor fails for a tensor without elements.
const char* first_element(const at::Tensor& tensor) {
  return static_cast<const char*>(tensor.storage().data()) +
         tensor.storage_offset() * tensor.itemsize();
}

}  // namespace

HostSketch sketch_on_host(const c10::Storage& storage, c10::ScalarType dtype) {
  return sketch_in_chunks({{static_cast<const char*>(storage.data()), storage.nbytes()}, 0, false},
                          dtype);
}

bool can_sketch(const at::Tensor& tensor) {
  constexpr std::array kTypes{c10::kFloat, c10::kDouble, c10::kHalf, c10::kBFloat16,
                              c10::kLong,  c10::kInt,    c10::kBool, c10::kByte};
  // Sharding frees a storage by resizing it, and leaves the tensor's sizes as they were.
  return is_plain(tensor) && tensor.is_cpu() &&
         std::ranges::count(kTypes, c10::toRealValueType(tensor.scalar_type())) &&
         at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize(),
                                          tensor.storage_offset()) <= tensor.storage().nbytes();
}

HostSketch sketch_elements(const at::Tensor& tensor, c10::IntArrayRef sizes,
                           c10::IntArrayRef strides) {
  int64_t count = 1;
  bool is_contiguous = true;
  for (size_t dim = sizes.size(); dim-- > 0; count *= sizes[dim]) {
    is_contiguous &= sizes[dim] == 1 || strides[dim] == count;
  }
  std::span<const char> bytes(first_element(tensor), count * tensor.itemsize());
  std::vector<char> copy;
  if (!is_contiguous && count > 0) {
    copy.resize(bytes.size());
    gather_elements(bytes.data(), copy.data(), sizes, strides, tensor.itemsize());
    bytes = copy;
  }
  return sketch_in_chunks({bytes, 0, true}, tensor.scalar_type());
}

uint64_t checksum_elements(const at::Tensor& tensor, int64_t count) {
  // A plain sum is enough to notice other rounding, and the compiler makes vectors of it.
  const char* bytes = first_element(tensor);
  const size_t size = count * tensor.itemsize();
  uint64_t sum = 0;
  if (size > 0) {
    std::memcpy(&sum, bytes + size - size % sizeof(sum), size % sizeof(sum));
  }
#pragma omp simd reduction(+ : sum)
  for (size_t index = 0; index < size / sizeof(sum); ++index) {
    uint64_t word;
    std::memcpy(&word, bytes + index * sizeof(word), sizeof(word));
    sum += word ^ (word << 29);
  }
  return sum;
}

bool is_identical(const HostSketch& one, const HostSketch& other) {
  return std::memcmp(one.data(), other.data(), sizeof(HostSketch)) == 0;
}

}  // namespace checkpointing
