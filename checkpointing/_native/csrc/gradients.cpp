#include "gradients.h"

#include <algorithm>

namespace checkpointing {
namespace {

constexpr int64_t kMostCells = 1 << 15;

}  // namespace

Gradients::Cell& Gradients::at(int64_t position) {
  cells_.resize(std::max(std::ssize(cells_), position - first_ + 1));
  if (std::ssize(cells_) > kMostCells) {
    const int64_t count = std::ssize(cells_) - kMostCells / 2;
    for (int64_t index = 0; index < count; ++index) {
      most_before_first_ = std::max(most_before_first_, cells_[index].working());
      cells_[index + 1].waiting += cells_[index].waiting;
    }
    cells_.erase(cells_.begin(), cells_.begin() + count);
    first_ += count;
  }
  return cells_[std::max<int64_t>(0, position - first_)];
}

void Gradients::add_wait(int64_t since, int64_t position, int64_t nbytes) {
  at(position).waiting -= nbytes;
  at(since).waiting += nbytes;
  most_before_first_ += since < first_ ? nbytes : 0;
}

void Gradients::add_node(int64_t position, int64_t given, int64_t made) {
  // Calls that are not recorded share the position of the next one that is.
  Cell& cell = at(position);
  cell.given = std::max(cell.given, given);
  cell.made = std::max(cell.made, made);
}

void Gradients::add_sum(int64_t position, int64_t nbytes) {
  Cell& cell = at(position);
  cell.sum = std::max(cell.sum, nbytes);
}

void Gradients::finish() {
  for (size_t index = 1; index < cells_.size(); ++index) {
    cells_[index].waiting += cells_[index - 1].waiting;
  }
}

std::pair<int64_t, int64_t> Gradients::during(int64_t first, int64_t last) const {
  int64_t waiting = last < first_ ? most_before_first_ : 0;
  int64_t most = first < first_ ? most_before_first_ : 0;
  const int64_t end = std::min(std::ssize(cells_), last - first_ + 1);
  for (int64_t index = std::max<int64_t>(0, first - first_); index < end; ++index) {
    waiting = std::max(cells_[index].waiting, cells_[index].given);
    most = std::max(most, cells_[index].working());
  }
  return {waiting, most};
}

}  // namespace checkpointing
