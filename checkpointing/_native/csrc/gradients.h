// Foresees the memory that backward will work in, from the order of the forward pass's reads.
#pragma once

#include <cstdint>
#include <utility>
#include <vector>

namespace checkpointing {

class Gradients {
 public:
  // A gradient waits while backward goes from the operation at `position` to the one at `since`.
  void add_wait(int64_t since, int64_t position, int64_t nbytes);

  // The node of that operation is given a gradient of that size, and makes that many bytes.
  void add_node(int64_t position, int64_t given, int64_t made);

  // The gradient that this node makes is added to one that waits, in that many more bytes.
  void add_sum(int64_t position, int64_t nbytes);

  // No more is added.
  void finish();

  // The bytes that wait at `last`, and the most that backward holds from there down to `first`.
  std::pair<int64_t, int64_t> during(int64_t first, int64_t last) const;

 private:
  struct Cell {
    int64_t waiting = 0;  // Until `finish`, this is the change from the previous cell.
    int64_t given = 0;
    int64_t made = 0;
    int64_t sum = 0;

    int64_t working() const { return (waiting > given ? waiting : given) + made + sum; }
  };

  Cell& at(int64_t position);

  std::vector<Cell> cells_;
  // A very long record keeps one bound in place of its oldest cells.
  int64_t first_ = 0;
  int64_t most_before_first_ = 0;
};

}  // namespace checkpointing
