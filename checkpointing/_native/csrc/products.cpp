#include "products.h"

#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <ATen/Parallel.h>
#include <ATen/TensorIterator.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/mm.h>

#include <algorithm>

#if defined(__x86_64__) && defined(__linux__)
#include <immintrin.h>

namespace checkpointing::products {
namespace {

// A tile of the result fills 24 of the 32 registers, and a panel of `right` fits in the L1 cache.
constexpr int64_t kLanes = 16, kVectors = 4, kColumns = kLanes * kVectors, kRows = 6, kDepth = 128;
// Fewer rows do not pay for copying the panels, from the L2 cache or from further away.
constexpr int64_t kFewestRows = 8, kFewestRowsUncached = 32, kCachedElements = 1 << 18;
constexpr int64_t kMostRows = 240;        // This many rows of `left` stay in the L2 cache.
constexpr int64_t kThreadWork = 1 << 17;  // Fewer multiplications do not pay for another thread.

using Panel = __m512[kDepth][kVectors];

struct Matrix {
  float* data;
  int64_t down, across;  // These are its strides.

  Matrix from(int64_t row, int64_t column) const {
    return {data ? data + row * down + column * across : nullptr, down, across};
  }
};

struct Sizes {
  int64_t rows, depth, columns;
};

int64_t ceiling(int64_t count, int64_t size) { return (count + size - 1) / size; }

__mmask16 first_lanes(int64_t count) { return (1 << std::clamp<int64_t>(count, 0, kLanes)) - 1; }

// Interleaving the two halves of a square four times transposes it.
[[gnu::target("avx512f")]] inline void transpose(__m512 (&square)[kLanes]) {
  const __m512i low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
  const __m512i high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
#pragma GCC unroll 4
  for (int round = 0; round < 4; ++round) {
    __m512 mixed[kLanes];
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) {
      mixed[i] = _mm512_permutex2var_ps(square[i / 2], i % 2 ? high : low, square[i / 2 + 8]);
    }
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) {
      square[i] = mixed[i];
    }
  }
}

// Copies a part of `right` by rows, and pads the last vector of each with zeros.
[[gnu::target("avx512f")]] void fill(Panel& panel, Matrix right, Sizes sizes) {
  const int64_t vectors = ceiling(sizes.columns, kLanes);
  if (right.across == 1) {
    for (int64_t k = 0; k < sizes.depth; ++k) {
      for (int64_t j = 0; j < vectors; ++j) {
        const __mmask16 lanes = first_lanes(sizes.columns - j * kLanes);
        panel[k][j] = _mm512_maskz_loadu_ps(lanes, right.data + k * right.down + j * kLanes);
      }
    }
    return;
  }
  for (int64_t j = 0; j < vectors; ++j) {
    for (int64_t k = 0; k < sizes.depth; k += kLanes) {
      __m512 square[kLanes];
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) {
        const int64_t column = j * kLanes + i;
        const __mmask16 lanes = column < sizes.columns ? first_lanes(sizes.depth - k) : 0;
        square[i] = _mm512_maskz_loadu_ps(lanes, right.data + column * right.across + k);
      }
      transpose(square);
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) {
        panel[k + i][j] = square[i];
      }
    }
  }
}

// Stores `term + left @ panel` in `out`, one tile at a time. `term` may have no data.
template <int Vectors>
[[gnu::target("avx512f")]] void tiles(Matrix term, Matrix left, const Panel& panel, Matrix out,
                                      Sizes sizes) {
  for (int64_t top = 0; top < sizes.rows; top += kRows) {
    __m512 sums[kRows][Vectors] = {};
    const float* rows[kRows];
#pragma GCC unroll 6
    for (int i = 0; i < kRows; ++i) {  // The last tile repeats the last row, and stores it once.
      rows[i] = left.data + std::min(top + i, sizes.rows - 1) * left.down;
    }
    for (int64_t k = 0; k < sizes.depth; ++k) {
#pragma GCC unroll 6
      for (int i = 0; i < kRows; ++i) {
        const __m512 factor = _mm512_set1_ps(rows[i][k * left.across]);
#pragma GCC unroll 4
        for (int j = 0; j < Vectors; ++j) {
          sums[i][j] = _mm512_fmadd_ps(factor, panel[k][j], sums[i][j]);
        }
      }
    }
#pragma GCC unroll 6
    for (int i = 0; i < kRows; ++i) {
#pragma GCC unroll 4
      for (int j = 0; j < Vectors; ++j) {
        if (const int64_t row = top + i, column = j * kLanes; row < sizes.rows) {
          const __mmask16 lanes = first_lanes(sizes.columns - column);
          __m512 sum = sums[i][j];
          if (term.data) {
            sum += _mm512_maskz_loadu_ps(lanes, term.data + row * term.down + column);
          }
          _mm512_mask_storeu_ps(out.data + row * out.down + column, lanes, sum);
        }
      }
    }
  }
}

// An element's terms are added in one order, whatever the alignment and the number of threads.
[[gnu::target("avx512f")]] void block(Matrix bias, Matrix left, Matrix right, Matrix out,
                                      Sizes sizes) {
  constexpr decltype(&tiles<1>) by_width[] = {tiles<1>, tiles<2>, tiles<3>, tiles<4>};
  Panel panel;
  for (int64_t k = 0; k < sizes.depth; k += kDepth) {
    const Sizes part{sizes.rows, std::min(kDepth, sizes.depth - k), sizes.columns};
    fill(panel, right.from(k, 0), part);
    by_width[(sizes.columns - 1) / kLanes](k ? out : bias, left.from(0, k), panel, out, part);
  }
}

// `at::parallel_for` is inline, and would need this extension to be built with OpenMP.
void in_parallel(int64_t count, int64_t grain, c10::function_ref<void(int64_t)> work) {
  const at::TensorBase places = at::detail::empty_cpu({count}, at::kByte);
  const auto* first = static_cast<const char*>(places.const_data_ptr());
  const auto loop = [&](char** data, const int64_t*, int64_t size) {
    for (int64_t place = 0; place < size; ++place) {
      work(data[0] - first + place);
    }
  };
  at::TensorIteratorConfig().add_const_input(places).build().for_each(loop, grain);
}

bool is_plain_matrix(const at::Tensor& tensor) {
  const auto others =
      c10::functorch_transforms_ks | c10::python_ks |
      c10::DispatchKeySet({c10::DispatchKey::Negative, c10::DispatchKey::ZeroTensor});
  return tensor.is_cpu() && tensor.scalar_type() == at::kFloat && tensor.has_storage() &&
         !tensor.key_set().has_any(others) && tensor.dim() == 2 && tensor.numel() > 0;
}

Matrix matrix(const at::Tensor& tensor) {
  return {const_cast<float*>(tensor.const_data_ptr<float>()), tensor.stride(0), tensor.stride(1)};
}

// Returns false if that product is left to PyTorch.
bool multiply(const at::Tensor* bias, const at::Tensor& left, const at::Tensor& right,
              const at::Tensor& out) {
  static const bool is_blas_slow =
      at::hasMKL() && __builtin_cpu_is("amd") && __builtin_cpu_supports("avx512f");
  if (!is_blas_slow || !is_plain_matrix(left) || !is_plain_matrix(right) || !is_plain_matrix(out)) {
    return false;
  }
  const Sizes sizes{left.size(0), left.size(1), right.size(1)};
  const auto is_result = [&](const at::Tensor& tensor) {
    return tensor.sizes().equals({sizes.rows, sizes.columns}) && tensor.stride(1) == 1;
  };
  const int64_t fewest = right.numel() <= kCachedElements ? kFewestRows : kFewestRowsUncached;
  const bool is_thin = sizes.rows < fewest || sizes.depth == 1 || sizes.columns == 1;
  if (is_thin || right.size(0) != sizes.depth || !is_result(out) ||
      (right.stride(0) != 1 && right.stride(1) != 1)) {
    return false;
  }
  Matrix term{};
  if (bias) {
    const at::Tensor expanded = bias->expand(out.sizes());
    if (!is_plain_matrix(expanded) || !is_result(expanded)) {
      return false;
    }
    term = matrix(expanded);
  }
  // Threads share out the longer side, so that each keeps its part of the larger factor in cache.
  const int64_t panels = ceiling(sizes.columns, kColumns), threads = at::get_num_threads();
  const int64_t parts = sizes.columns > sizes.rows ? ceiling(threads, panels) : threads;
  const int64_t bands = ceiling(sizes.rows, parts * kMostRows) * parts;
  const int64_t height = std::max(ceiling(sizes.rows, bands), 2 * kRows);
  const int64_t each = height * sizes.depth * std::min(sizes.columns, kColumns);
  const Matrix first = matrix(left), second = matrix(right), result = matrix(out);
  in_parallel(ceiling(sizes.rows, height) * panels, ceiling(kThreadWork, each), [&](int64_t place) {
    const int64_t row = place / panels * height, column = place % panels * kColumns;
    const Sizes part{std::min(height, sizes.rows - row), sizes.depth,
                     std::min(kColumns, sizes.columns - column)};
    block(term.from(row, column), first.from(row, 0), second.from(0, column),
          result.from(row, column), part);
  });
  return true;
}

}  // namespace
}  // namespace checkpointing::products
#else
namespace checkpointing::products {

static bool multiply(const at::Tensor*, const at::Tensor&, const at::Tensor&, const at::Tensor&) {
  return false;
}

}  // namespace checkpointing::products
#endif

namespace checkpointing {

void mm(const at::Tensor& left, const at::Tensor& right, at::Tensor& out) {
  if (!products::multiply(nullptr, left, right, out)) {
    at::mm_out(out, left, right);
  }
}

void addmm(const at::Tensor& bias, const at::Tensor& left, const at::Tensor& right, Scale alpha,
           Scale beta, at::Tensor& out) {
  const Scale one = int64_t{1};
  const auto scalar = [](auto number) { return at::Scalar(number); };
  if (alpha != one || beta != one || !products::multiply(&bias, left, right, out)) {
    at::addmm_out(out, bias, left, right, std::visit(scalar, beta), std::visit(scalar, alpha));
  }
}

}  // namespace checkpointing
